"""What the tests of single operations share."""

import numpy as np

from nnlm.backend.device import BFLOAT16, Array
from nnlm.backend.ops import Ops
from nnlm.backend.signature import SIGNATURES, Kind


def nearest_bfloat16(values):
    """By arithmetic, and not by the bits as nnlm does it. It has eight significant bits."""
    fraction, exponent = np.frexp(np.asarray(values, np.float32))
    return np.ldexp(np.rint(256 * fraction), exponent - 8)


def run_on_copies(device, kernel, arguments, contents, narrow=()):
    """Makes a call on these `contents` of its allocations, and returns what they hold afterwards."""
    ops = Ops(device)
    copies = {owner: ops.array(x, BFLOAT16 if owner in narrow else x.dtype) for owner, x in contents.items()}

    def moved(x):
        return copies[x.owner][(x.address - x.owner.address) // x.dtype.itemsize :].view(*x.shape)

    ops.call(kernel, *(moved(x) if isinstance(x, Array) else x for x in arguments))
    return {owner: ops.read(copy) for owner, copy in copies.items()}


def check_in_bfloat16(device, cpu, kernel, arguments):
    """With its signals in bfloat16, a call gives what the CPU does in float32, rounded once.

    It is tried with all of them narrow, and with every other one. Only the first of those two mixes runs
    on the CPU, which compiles a kernel for each.
    """
    arrays = [
        (each, x) for each, x in zip(SIGNATURES[kernel], arguments, strict=True) if isinstance(x, Array)
    ]
    signals = list(dict.fromkeys(x.owner for each, x in arrays if each.kind is Kind.SIGNALS))
    if not signals:
        return
    contents = {}
    for _, x in arrays:
        whole = device.read(Array(x.owner.address, (x.owner.nbytes // x.dtype.itemsize,), x.dtype, x.owner))
        contents[x.owner] = nearest_bfloat16(whole) if x.owner in signals else whole
    exact = run_on_copies(cpu, kernel, arguments, contents)
    mixes = [signals, signals[::2], [] if device is cpu else signals[1::2]]
    if device is not cpu and max(contents[owner].size for owner in signals) > 10_000:
        del mixes[1:]  # the twin is slow, and the small calls try the same code
    for narrow in filter(None, dict.fromkeys(map(tuple, mixes))):
        found = run_on_copies(device, kernel, arguments, contents, narrow)
        names = [each.name for each, x in arrays if x.owner in narrow]
        for each, x in arrays:
            expected, rounding = exact[x.owner], 2**-8 if x.owner in narrow else 0
            if kernel == "softmax_loss":  # the CPU keeps the exponentials in the row until it has their sum
                rounding *= 2
            slack = 4e-5 * np.abs(expected[np.isfinite(expected)]).max(initial=0)
            case = f"{each.name} of {kernel}, with {names} in bfloat16"
            np.testing.assert_allclose(found[x.owner], expected, rounding, slack, err_msg=case)


class Bench:
    """In float32, each call that a test makes is also checked with its signals in bfloat16."""

    def __init__(self, device, real, cpu):
        self.ops = Ops(device, real)
        self.rng = np.random.default_rng(0)
        self.tolerance = 2e-5 if real == np.float32 else 1e-11
        call = self.ops.call

        def checked_call(kernel, *arguments, rows):
            check_in_bfloat16(device, cpu, kernel, arguments)
            call(kernel, *arguments, rows=rows)

        if real == np.float32:
            self.ops.call = checked_call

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
