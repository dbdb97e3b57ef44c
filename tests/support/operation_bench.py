"""What the tests of single operations share."""

import numpy as np

from nnlm.backend.ops import Ops


class Bench:
    def __init__(self, device, real):
        self.ops = Ops(device, real)
        self.rng = np.random.default_rng(0)
        self.tolerance = 2e-5 if real == np.float32 else 1e-11

    def normal(self, *shape, scale=1.0):
        """Random values as float64, and the same on the device. Also serves as a dirty output."""
        values = (scale * self.rng.normal(size=shape)).astype(self.ops.real)
        return values.astype(np.float64), self.ops.array(values)

    def garbage(self, *shape):
        return self.ops.array(np.full(shape, np.nan))

    def output(self, add, *shape):
        """What a result should be added to, and a buffer that holds it; without `add`, NaN."""
        return self.normal(*shape) if add else (0, self.garbage(*shape))

    def ints(self, values):
        return self.ops.array(values, np.int32)

    def ids(self, count, limit):
        """Ids with repeats and holes, and the same on the device."""
        ids = np.where(self.rng.random(count) < 0.2, -1, self.rng.integers(limit, size=count))
        ids[:3] = 0, -1, limit - 1
        return ids, self.ints(ids)

    def check(self, array, expected):
        slack = self.tolerance * np.abs(expected).max(initial=0)
        np.testing.assert_allclose(self.ops.read(array), expected, self.tolerance, slack, equal_nan=False)
