"""Dynamic evaluation, token by token, in float64."""

from functools import partial

import numpy as np
import pytest
import torch
from case_data import WORDS, InMemory, sentences
from cases import TEXT_CASES, every_mode, for_cases
from network_rig import assert_close, random_parameters
from oracle import Oracle, _Sequence

from nnlm.lm.dynamic import Dynamic, DynamicEvaluator

SETTINGS = Dynamic(rate=0.02, decay=0.05, segment=4)
LENGTHS = (6, 1, 7)  # segments start within sentences and span them, and the last is short


class _Reading(_Sequence):
    """A frame keeps the values that it got from the weights of its time. Dropout is off."""

    def dropout(self, name, layer, t):
        return self._input(name, t)

    def embedding(self, name, layer, t):
        word = self.streams[self.layers[name].sources[0].name][t]
        self._outputs[f"{name}:vector", t] = layer.scale * self.weights[f"{name}.table"][word]
        vector = partial(self.output, f"{name}:vector")
        return torch.cat([self._earlier(vector, t, lag) for lag in reversed(range(layer.context))])

    def output(self, name, t):
        return self._outputs[name, t] if ":" in name else super().output(name, t)

    def log_prob(self, t):
        for name in self.layers:
            self.output(name, t)
        return self.output(self.outputs[0], t).log_softmax(0)[self.streams["next"][t]]


def by_pytorch(parameters, texts, step_sizes, dynamic):
    """Each of `texts` starts from the initial state."""
    oracle, start, frames = Oracle(parameters.graph, parameters.read()), 0, []
    for streams in texts:
        times = np.arange(len(streams["next"]))
        reading = _Reading(oracle, streams | {"chunk": (start + times) // dynamic.segment}, training=True)
        frames += [(reading, t) for t in times.tolist()]
        start += len(times)
    weights, found = oracle.weights, []
    trained, kept = dict(weights), (1 - dynamic.decay) ** dynamic.segment
    for first in range(0, len(frames), dynamic.segment):
        segment = frames[first : first + dynamic.segment]
        log_probs = torch.stack([reading.log_prob(t) for reading, t in segment])
        found += log_probs.tolist()
        slopes = torch.autograd.grad(log_probs.sum(), list(weights.values()), materialize_grads=True)
        for name, slope in zip(list(weights), slopes, strict=True):
            step = dynamic.rate * torch.tensor(step_sizes[name]) * slope
            moved = trained[name] + kept * (weights[name] - trained[name]) + step
            weights[name] = moved.detach().requires_grad_()
    return np.array(found)


def evaluator_of(parameters, texts, mode="streamed"):
    return DynamicEvaluator(parameters, next(iter(parameters.graph.outputs)), InMemory(texts), mode)


def log_probs(evaluator, dynamic=SETTINGS):
    return np.concatenate(list(evaluator.log_probs(dynamic)))


def check_against_pytorch(parameters, mode):
    texts, before = sentences(LENGTHS), parameters.read()
    evaluator = evaluator_of(parameters, texts, mode)
    apart = texts if mode == "unordered" else [InMemory(texts).streams]
    found = log_probs(evaluator)
    assert_close(found, by_pytorch(parameters, apart, evaluator.step_sizes, SETTINGS))
    assert_close(parameters.read(), before, 0)
    return evaluator, found


@for_cases(TEXT_CASES)
def test_every_language_model_learns_as_in_pytorch(cpu, case):
    check_against_pytorch(random_parameters(cpu, case), "streamed")


@every_mode
def test_each_pass_starts_afresh_and_learns_after_its_first_segment(device, mode, monkeypatch):
    monkeypatch.setattr("nnlm.lm.dynamic._TEXTS", 2)  # the CUDA twin is slow
    monkeypatch.setattr("nnlm.lm.dynamic._FRAMES", 32)
    case = "type: embedding, size: 4", "block: residual", "type: nce, noise: 5, tie: true"
    evaluator, found = check_against_pytorch(random_parameters(device, case), mode)
    changed = ~np.isclose(found, log_probs(evaluator, Dynamic(rate=0, segment=4)), rtol=1e-9)
    assert changed.tolist() == [False] * 4 + [True] * 10


@pytest.mark.parametrize("at", [4, 7])
def test_a_token_changes_no_earlier_score_and_its_alternatives_sum_to_one(cpu, at):
    parameters, text = random_parameters(cpu, TEXT_CASES["nce-tied"]), sentences([10])[0]
    examples, found = InMemory([text]), []
    evaluator, streams = DynamicEvaluator(parameters, "output", examples, "streamed"), examples.streams
    for word in range(WORDS):
        streams["next"][at] = streams["tokens"][at + 1] = word
        found.append(log_probs(evaluator))
    found = np.array(found)
    assert (found[:, :at] == found[0, :at]).all()
    assert np.exp(found[:, at]).sum() == pytest.approx(1, abs=1e-12)
    assert len(set(found[:, -1])) == WORDS


def test_a_layer_keeps_its_own_rate_and_may_be_frozen(cpu):
    def step_sizes(first, second):
        case = f"name: e, type: embedding, size: 4{first}", f"name: a, type: linear, size: 4{second}"
        parameters = random_parameters(cpu, (*case, "type: nce, tie: true"))
        return evaluator_of(parameters, sentences(LENGTHS)).step_sizes

    plain, changed = step_sizes("", ""), step_sizes(", frozen: true", ", learning_rate_scale: 0.25")
    assert plain["e.table"].all() and not changed["e.table"].any()
    assert_close(changed["a.weight"], plain["a.weight"] / 4)
