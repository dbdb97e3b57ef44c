"""Tuning any number of weights, for the fewest expected errors.

With many weights, the fewest actual errors fit the tuning set's accidents. Here each list's hypotheses have
probabilities, exp(-sharpness * total cost), so that every close contest counts.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy.optimize import minimize

from nnlm.backend.device import HostArray
from nnlm.search.weights import Costs

_RIDGE = 1e-3  # keeps the scale finite where some weights make no error at all
_LEAST_SCALE = 1e-3  # of the acoustic cost, which the other weights are divided by
_SHARPER = (4, 16)
_HOPELESS = 100  # times the usual distance from a list's lowest cost


def _contenders(costs: Costs, rows: HostArray) -> HostArray:
    """Which hypotheses are not far behind in any of the rows. Each list keeps at least one.

    A recognizer's stand-in for log 0, such as 1e10, would otherwise set the scale of its whole term.
    """
    kept = np.ones(rows.shape[1], bool)
    for row in rows:
        behind = row - np.minimum.reduceat(np.where(kept, row, np.inf), costs.starts).repeat(costs.sizes)
        if (behind > 0).any():
            kept &= behind <= _HOPELESS * max(np.median(behind[behind > 0]), 1)
    return kept


def tune_smoothly(
    costs: Costs, errors: HostArray, given: Sequence[float | None], signed: Sequence[bool]
) -> list[float]:
    """A weight for each term. Those `given` stay, and only the `signed` may come out negative."""
    weights = np.array([weight or 0.0 for weight in given])
    is_open = np.array([weight is None for weight in given])
    kept = _contenders(costs, np.vstack([costs.total(weights), costs.terms[is_open]]))
    costs, errors = costs.only(kept), errors[kept]
    free = np.flatnonzero(is_open & costs.informative())
    if not len(free):
        return list(map(float, weights))

    def each_list(reduce: np.ufunc, values: HostArray) -> HostArray:
        return np.repeat(reduce.reduceat(values, costs.starts, axis=-1), costs.sizes, axis=-1)

    # Row 0 is what is not tuned. Only differences within a list matter, and those get unit size.
    rows = np.vstack([costs.total(weights), costs.terms[free]])
    rows -= each_list(np.add, rows) / costs.sizes.repeat(costs.sizes)
    spreads = np.where(rows.std(1) > 1e-9, rows.std(1), 1.0)
    rows /= spreads[:, None]
    excess = errors - each_list(np.minimum, errors)
    best = (excess == 0) / each_list(np.add, (excess == 0) * 1.0)

    def log_shares(scales: HostArray) -> HostArray:
        totals = scales @ rows
        scores = each_list(np.minimum, totals) - totals
        return np.asarray(scores - np.log(each_list(np.add, np.exp(scores))))

    def surprise(scales: HostArray) -> tuple[float, HostArray]:
        logs = log_shares(scales)
        return _RIDGE * scales @ scales - best @ logs, 2 * _RIDGE * scales + rows @ (best - np.exp(logs))

    def expected_errors(scales: HostArray, sharpness: float) -> tuple[float, HostArray]:
        """The totals' spread is held at `sharpness`, or larger weights would win by sharpening alone."""
        size = np.sqrt(scales @ covariance @ scales)
        shares = np.exp(log_shares(scales * sharpness / size))
        slopes = rows @ (shares * (each_list(np.add, shares * excess) - excess))
        along = covariance @ scales * (scales @ slopes) / size**2
        return shares @ excess, (slopes - along) * sharpness / size

    # The likelihood of the best hypotheses is convex. It gives a start, and a sharpness for any unit of cost.
    bounds = [(_LEAST_SCALE, None), *((None if signed[term] else 0, None) for term in free.tolist())]
    lowest = partial(minimize, jac=True, method="L-BFGS-B", bounds=bounds)
    scales, covariance = lowest(surprise, np.ones(len(rows))).x, rows @ rows.T / rows.shape[1]
    likeliest = np.sqrt(scales @ covariance @ scales)
    for factor in _SHARPER:
        scales = lowest(expected_errors, scales, (factor * likeliest,)).x
    scales /= spreads
    weights[free] = [float(f"{weight:.3g}") for weight in scales[1:] / scales[0]]
    return list(map(float, weights))
