"""Every case's losses and gradients, in float64."""

import numpy as np
import pytest
from case_data import chunks, recordings
from cases import CASES, REAL_CASES, WHOLE_CASES, chunks_of, every_case, for_cases
from network_rig import Rig, assert_close, check_against_oracle, check_finite_differences, random_parameters

from nnlm.errors import InputError
from nnlm.layers.buffers import Span


@every_case
def test_gradients_match_finite_differences(cpu, case):
    check_finite_differences(random_parameters(cpu, case), chunks_of(case))


@every_case
def test_losses_and_gradients_match_pytorch(cpu, case):
    gradients = check_against_oracle(random_parameters(cpu, case), chunks_of(case))
    assert all(gradient.any() for gradient in gradients.values())


@for_cases(REAL_CASES)
def test_input_errors_match_pytorch_when_streamed(cpu, case):
    data = chunks(recordings((9, 2, 14)), "streamed", lanes=2)
    check_against_oracle(random_parameters(cpu, case), data, input_errors=True)


@for_cases(WHOLE_CASES)
def test_input_errors_match_pytorch_on_whole_sequences(device, case):
    data = chunks_of(case, (9, 2, 1, 7, 3), hole_value=1e30)
    assert len({len(chunk.position) for chunk in data}) == 2
    check_against_oracle(random_parameters(device, case), data, input_errors=True)


CLIPPED = (
    "fofe fan-out lstm-words gru cells-on-a-loop filters-on-a-loop narx-with-gaps several-inputs-and-outputs"
    " dfsmn bidirectional"
)


@for_cases({name: CASES[name] for name in CLIPPED.split()})
def test_error_clip_bounds_the_error_of_each_layers_output(cpu, case):
    parameters, data = random_parameters(cpu, case), chunks_of(case, (9, 2, 5), lanes=2)
    tight, loose = (check_against_oracle(parameters, data, error_clip=limit) for limit in (0.1, 1e6))
    assert any(not np.allclose(tight[name], loose[name]) for name in tight)


@pytest.mark.parametrize("other", ["valid", "test"])
def test_without_a_train_mask_the_frames_in_no_other_make_gradient(cpu, other):
    rig, [chunk] = Rig(random_parameters(cpu, CASES["gru"]), frames=32), chunks(recordings(), frames=32)
    rig.run(chunk, 0)
    expected = rig.gradients.take()
    chunk.streams[other] = ~chunk.streams.pop("train")
    rig.run(chunk, 0)
    assert_close(rig.gradients.take(), expected, 0)


@every_case
def test_dirty_buffers_and_the_hole_value_change_nothing(device, case):
    parameters = random_parameters(device, case)
    clean, dirty, ops = Rig(parameters), Rig(parameters), parameters.ops
    # History from before the first reset is stale too.
    dirty.network.write_state({name: rows + 99 for name, rows in dirty.network.read_state().items()})
    data = (chunks_of(case, (10, 2, 3, 4), hole_value=value) for value in (0, -1e300))
    for step, (chunk, filled) in enumerate(zip(*data, strict=True)):
        for value in dirty.network.space.values.values():
            for array in filter(None, (value[Span(0, len(chunk.position))], value.errors)):
                ops.write(array, np.full(array.shape, np.nan if array.dtype.kind == "f" else 99))
        assert_close(dirty.run(filled, step), clean.run(chunk, step))
        assert_close(dirty.gradients.take(), clean.gradients.take())


@every_case
def test_a_second_pass_gives_the_same_and_adds_its_gradient(cpu, case):
    rig, (first, second, *_) = Rig(random_parameters(cpu, case)), chunks_of(case)
    rig.run(first, 0)
    rig.gradients.take()
    rig.load(second, 1)
    losses = rig.losses()
    rig.backward()
    once = rig.gradients.take()
    for _ in range(2):
        assert_close(rig.losses(), losses)
        rig.backward()
    assert any(gradient.any() for gradient in once.values())
    assert_close(rig.gradients.take(), {name: 2 * gradient for name, gradient in once.items()})


AHEAD = (
    "name: e, type: embedding, size: 4",
    "name: last, type: linear, size: 4, activation: tanh",
    "type: nce, noise: 5, tie: true",
    "name: ahead, type: linear, size: 4, from: last@-1",
    "type: nce, noise: 3, tie: true, weight: 0.3",
)
AUXILIARY = (*AHEAD[:-1], f"{AHEAD[-1]}, auxiliary: true")


def test_an_auxiliary_output_gives_the_gradient_of_an_ordinary_one(cpu):
    expected = check_against_oracle(random_parameters(cpu, AHEAD), data := chunks_of(AHEAD))
    rig = Rig(random_parameters(cpu, AUXILIARY), len(data))
    for step, chunk in enumerate(data):
        assert list(rig.run(chunk, step)) == ["output"]
    assert_close(rig.gradients.take(), expected)


def test_an_auxiliary_output_and_its_layers_run_only_in_training(cpu):
    graph = random_parameters(cpu, AUXILIARY).graph
    inference = graph.for_inference()
    assert [node.name for stage in inference.stages for node in stage.nodes] == ["e", "last", "output"]
    assert inference.parameters.keys() == graph.parameters.keys()
    assert inference.for_inference(dense=True).nodes.keys() == inference.nodes.keys()
    with pytest.raises(InputError, match="beside another"):
        random_parameters(cpu, (AHEAD[0], AUXILIARY[-1]))
