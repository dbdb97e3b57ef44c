"""What weight a recognizer gave its own language model, as the order of its n-best lists shows it."""

from itertools import pairwise

import numpy as np

from nnlm.formats.nbest import FirstPass, Nbest

_LEAST_IN_ORDER = 0.8  # the share of neighbours that the weight must put in order; chance gives a half
_MOST_DOUBT = 2  # the ratio of the highest weight that fits to the lowest


def has_lm_costs(nbest: Nbest) -> bool:
    return any(each.lm_cost != listed[0].lm_cost for listed in nbest.lists.values() for each in listed)


def find_first_pass(nbest: Nbest) -> FirstPass | None:
    """The weights that the folder states, or else those that explain the ranks. None if there are none."""
    if nbest.first_pass:
        return nbest.first_pass if has_lm_costs(nbest) else nbest.first_pass._replace(lm_weight=0.0)
    steps = [
        (worse.ac_cost - better.ac_cost, worse.lm_cost - better.lm_cost)
        for listed in nbest.lists.values()
        for better, worse in pairwise(listed)
    ]
    acoustic, language = np.array(steps).reshape(-1, 2).T

    # Neighbours are in order if acoustic + weight * language >= 0, which bounds the weight on one side.
    with np.errstate(over="ignore"):
        floors, ceilings = (
            np.sort(-acoustic[side] / language[side]) for side in (language > 0, language < 0)
        )
    bounds = np.concatenate([floors, ceilings])
    weights = np.unique([0.0, *bounds[bounds > 0], np.inf])
    in_order = (
        np.count_nonzero(acoustic[language == 0] >= 0)
        + np.searchsorted(floors, weights, "right")
        + (len(ceilings) - np.searchsorted(ceilings, weights, "left"))
    )
    lowest, highest = weights[in_order == in_order.max()][[0, -1]].tolist()
    if in_order.max() < _LEAST_IN_ORDER * len(steps) or 0 < _MOST_DOUBT * lowest < highest:
        return None
    return FirstPass(lowest and float(f"{(lowest + highest) / 2:.4g}"))
