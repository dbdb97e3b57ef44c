"""What a step would ask of a GPU. It is counted from the recorded calls, and nothing runs."""

from pathlib import Path

import pytest
from case_data import schema
from cuda_twin import TwinDriver

from nnlm.backend.cuda import CudaDevice
from nnlm.backend.cuda.programs import place_in_streams
from nnlm.backend.device import COLLECTIVES, Loop, unrolled
from nnlm.backend.fusion import bytes_moved
from nnlm.backend.ops import Ops
from nnlm.config.load import load_config
from nnlm.network.graph import Graph
from nnlm.network.parameters import Parameters
from nnlm.training.step import TrainingStep

CONFIGS = Path(__file__).parents[2] / "configs"


def recorded_step(name, *settings, ranks=1):
    config, device, recorded = load_config(CONFIGS / f"{name}.yaml", settings), CudaDevice(TwinDriver()), []
    device.compile, device.ranks.size = recorded.append, ranks
    step = TrainingStep(Parameters(Ops(device), Graph(config.model, schema(10_000))), config.training)
    return step, device.launches(recorded[-1])


def launches(name, *settings, ranks=1):
    return recorded_step(name, *settings, ranks=ranks)[1]


def test_in_bfloat16_a_step_of_64000_tokens_moves_about_half_the_bytes():
    """As --profile counts them. In tf32 they are 14.0 GB."""
    step, calls = recorded_step("ptb-fast", "training.batch_size=2000", "training.precision=bfloat16")
    assert step.network.space.rows == 64_000
    assert 6e9 < sum(map(bytes_moved, unrolled(calls))) + step.engine.slider.bytes_moved() <= 7.2e9


def test_in_bfloat16_each_weight_is_rounded_once_a_step():
    step, calls = recorded_step("ptb-gru", "training.precision=bfloat16")
    weights = step.optimizer.parameters.flat.owner
    totals = [each for call in unrolled(calls) for each in call.unfused() if each.kernel == "total"]
    rounded = [each.arguments[0] for each in totals if each.arguments[0].owner is weights]
    assert len(rounded) == len(set(rounded)) > 0


def test_the_gradient_of_a_targets_row_never_reaches_memory():
    (call,) = (call for call in launches("80k-nce") if call.unfused()[0].kernel == "nce_target_backward")
    assert call.members[0].arguments[-1].address in call.unkept


@pytest.mark.parametrize(("name", "most"), [("ptb-fast", 90), ("ptb-lstm", 190)])
def test_a_step_has_few_launches(name, most):
    assert len(list(unrolled(launches(name)))) <= most


def test_a_recurrent_frame_is_one_product_and_one_kernel():
    loops = [item for item in launches("ptb-lstm") if isinstance(item, Loop)]
    assert [sorted(call.kernel for call in loop.first) for loop in loops] == [["fused", "gemm"]] * 4


def test_upper_layers_are_exchanged_while_the_lower_ones_are_still_at_work():
    calls = launches("80k-nce", ranks=2)
    lowest = max(number for number, call in enumerate(calls) if call.label.startswith("fsmn1"))
    last, earlier = {}, []  # for each call, all that must be done before it
    for number, (stream, waits_for) in enumerate(place_in_streams(calls)):
        direct = {*waits_for, last.get(stream)} - {None}
        earlier.append(direct.union(*(earlier[other] for other in direct)))
        last[stream] = number
    early = [call for call, done in zip(calls, earlier, strict=True) if lowest not in done]
    for kernel in COLLECTIVES:
        assert max(call.arguments[0].nbytes for call in early if call.kernel == kernel) > 10**6


def test_many_gpus_exchange_no_more_than_the_table():
    calls = launches("80k-nce", "training.batch_size=4096", ranks=8)
    received = [call.arguments[1].nbytes for call in calls if call.kernel == "all_gather"]
    assert max(received) == 8 * 10_000 * 4  # only the rows' ids


def test_fusion_saves_a_step_many_bytes(monkeypatch):
    fused = sum(map(bytes_moved, launches("ptb-fast", "training.batch_size=64")))
    monkeypatch.setenv("NNLM_FUSION", "0")
    assert fused < 0.8 * sum(map(bytes_moved, launches("ptb-fast", "training.batch_size=64")))


def test_an_array_counts_once_for_reading_and_once_for_writing(cpu):
    ops = Ops(cpu)
    x, between, out = (ops.zeros(5, 5) for _ in range(3))
    steps = lambda: ops.total(x, x, between, False), lambda: ops.product(between, x, out, True)
    assert list(map(bytes_moved, ops.collect(*steps))) == [200, 400]
    assert list(map(bytes_moved, ops.plan(*steps))) == [400]
    assert list(map(bytes_moved, ops.plan(*steps, temporary=lambda: [between]))) == [300]
