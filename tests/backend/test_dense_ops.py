import numpy as np
import pytest

from nnlm.backend.codes import Activation
from nnlm.backend.ops import Ops

ADD = pytest.mark.parametrize("add", [False, True])
# A GPU takes widths that divide by four in packs, or by eight in bfloat16.
SHAPES = pytest.mark.parametrize("shape", [(5, 1), (3, 7), (71, 301), (70, 76), (3, 1104)], ids=str)

FUNCTIONS = {
    Activation.NONE: lambda x: x,
    Activation.RELU: lambda x: x * (x.real > 0),
    Activation.SIGMOID: lambda x: 1 / (1 + np.exp(-x)),
    Activation.TANH: np.tanh,
    Activation.GELU: lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
}


@ADD
@pytest.mark.parametrize("flip_a", [False, True])
@pytest.mark.parametrize("flip_b", [False, True])
@pytest.mark.parametrize("rows, inner, columns", [(1, 5, 3), (4, 1, 1), (131, 67, 149), (9, 301, 403)])
def test_gemm(bench, rows, inner, columns, flip_a, flip_b, add):
    a, on_a = bench.normal(*((inner, rows) if flip_a else (rows, inner)))
    b, on_b = bench.normal(*((columns, inner) if flip_b else (inner, columns)))
    before, out = bench.output(add, rows, columns)
    bench.ops.gemm(on_a, on_b, out, add, flip_a, flip_b)
    bench.check(out, before + (a.T if flip_a else a) @ (b.T if flip_b else b))


def test_clear_stays_within_its_view(bench):
    x, on_x = bench.normal(73, 301)
    bench.ops.clear(on_x[1:72])
    x[1:72] = 0
    bench.check(on_x, x)


@ADD
@SHAPES
def test_total_and_product(bench, shape, add):
    (a, on_a), (b, on_b) = bench.normal(*shape), bench.normal(*shape)
    cases = (bench.ops.total, on_b, a + b), (bench.ops.total, None, a), (bench.ops.product, on_b, a * b)
    for operation, second, expected in cases:
        before, out = bench.output(add, *shape)
        operation(on_a, second, out, add)
        bench.check(out, before + expected)


@SHAPES
def test_column_sums(bench, shape):
    (x, on_x), (before, out) = bench.normal(*shape), bench.normal(shape[1])
    bench.ops.column_sums(on_x, out)
    bench.check(out, before + x.sum(0))


@SHAPES
@pytest.mark.parametrize("kind", Activation, ids=lambda kind: kind.name)
def test_activation_and_its_slope(bench, kind, shape):
    (x, on_x), (bias, on_bias) = bench.normal(*shape, scale=3), bench.normal(shape[1])
    before = bench.garbage(*shape) if kind == Activation.GELU else None
    bench.ops.activate(on_x, on_bias, kind, before)
    bench.check(on_x, FUNCTIONS[kind](x + bias))

    error, on_error = bench.normal(*shape)
    bench.ops.activate_backward(on_error, on_x if before is None else before, kind)
    slope = FUNCTIONS[kind](x + bias + 1e-20j).imag / 1e-20  # the complex-step derivative
    bench.check(on_error, error * slope)


@pytest.mark.parametrize("kind", [Activation.RELU, Activation.SIGMOID, Activation.TANH])
def test_activation_saturates_and_passes_nan(bench, kind):
    x = bench.ops.array([[-500, 500, np.nan]])
    bench.ops.activate(x, None, kind, None)
    expected = FUNCTIONS[kind](np.array([-500.0, 500.0]))
    np.testing.assert_allclose(bench.ops.read(x)[0], [*expected, np.nan], atol=1e-6)


def dropout_mask(ops, seed=1, step=2, salt=3, first_row=0, width=301, lanes=(1, 0, 1)):
    out = ops.zeros(71, width)
    random = ops.array([seed, step], np.int64)
    ops.dropout(ops.array(np.ones(out.shape)), out, False, 0.3, random, salt, first_row, *lanes)
    return ops.read(out) != 0


@ADD
@pytest.mark.parametrize("width", [301, 200])
def test_dropout_scales_what_it_keeps(bench, cpu, width, add):
    (x, on_x), (before, out) = bench.normal(71, width), bench.output(add, 71, width)
    bench.ops.dropout(on_x, out, add, 0.3, bench.ops.array([1, 2], np.int64), 3, 0)
    mask = dropout_mask(Ops(cpu), width=width)
    assert mask.mean() == pytest.approx(0.7, abs=0.01)
    bench.check(out, before + x * mask / 0.7)


def test_dropout_depends_on_seed_step_salt_and_row(device):
    ops = Ops(device)
    mask = dropout_mask(ops)
    assert (dropout_mask(ops, first_row=5)[:-5] == mask[5:]).all()
    for change in ("seed", "step", "salt", "first_row"):
        agreement = (dropout_mask(ops, **{change: 9}) == mask).mean()
        assert agreement == pytest.approx(0.7**2 + 0.3**2, abs=0.015), change


@pytest.mark.parametrize("width", [301, 300])
@pytest.mark.parametrize("lanes", [(1, 0, 1), (3, 2, 7)])
def test_devices_drop_the_same_elements(cpu, cuda, width, lanes):
    settings = {"seed": 2**40 + 1, "step": 2**33, "salt": 2**35, "first_row": 11}
    settings |= {"width": width, "lanes": lanes}
    assert (dropout_mask(Ops(cpu), **settings) == dropout_mask(Ops(cuda), **settings)).all()


@ADD
@pytest.mark.parametrize("shape", [(3, 7), (71, 301), (70, 76), (3, 520)], ids=str)
@pytest.mark.parametrize("centered", [False, True])
def test_normalize_and_its_gradients(bench, centered, shape, add):
    ops, (rows, width) = bench.ops, shape
    (x, on_x), (gain, on_gain) = bench.normal(*shape), bench.normal(width)
    bias, on_bias = bench.normal(width) if centered else (0, None)

    def standardize(x):
        deviation = x - centered * x.mean(-1, keepdims=True)
        return deviation / np.sqrt((deviation**2).mean(-1, keepdims=True) + 0.01)

    out, moments = bench.garbage(*shape), bench.garbage(rows, 2)
    ops.normalize(on_x, on_gain, on_bias, out, moments, 0.01)
    bench.check(out, standardize(x) * gain + bias)

    (error, on_error), (before, out) = bench.normal(*shape), bench.output(add, *shape)
    ops.normalize_backward(on_error, on_x, on_gain, moments, centered, out, add)
    slopes = [(standardize(x + 1e-20j * unit).imag / 1e-20 * gain * error).sum(1) for unit in np.eye(width)]
    bench.check(out, before + np.transpose(slopes))

    before, gradient = bench.normal(width)
    ops.gain_gradient(on_error, on_x, moments, gradient)
    bench.check(gradient, before + (error * standardize(x)).sum(0))


@SHAPES
def test_clamp_keeps_nan(bench, shape):
    x, _ = bench.normal(*shape)
    x[:3, 0] = np.nan, np.inf, -np.inf
    on_x = bench.ops.array(x)
    bench.ops.clamp(on_x, 0.5)
    np.testing.assert_array_equal(bench.ops.read(on_x), x.clip(-0.5, 0.5))


@SHAPES
def test_weigh_by_element_and_by_row(bench, shape):
    x, on_x = bench.normal(*shape)
    for columns in shape[1], 1:
        weights, on_weights = bench.normal(shape[0], columns)
        bench.ops.weigh(on_x, on_weights)
        x *= weights
        bench.check(on_x, x)
