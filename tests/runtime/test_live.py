"""Live audio against one pass over the whole recording, for every layer type and every feature setting."""

import re
from typing import ClassVar
from unittest.mock import Mock

import numpy as np
import pytest
from case_data import REAL_SCHEMA
from cases import CASES, for_cases, graph_of, is_text, model

from nnlm.backend.device import unrolled
from nnlm.backend.ops import Ops
from nnlm.config.model import ModelSettings
from nnlm.data.corpus.schema import StreamSpec
from nnlm.data.speech.frontend import NO_SAMPLES, Filterbank, Frontend, SampleStream
from nnlm.layers import Layer, Reads, Span
from nnlm.layers.implied import Reverse, Teacher
from nnlm.network.graph import Graph
from nnlm.network.network import Network
from nnlm.network.parameters import Parameters
from nnlm.runtime.live import LiveNetwork, LiveStream

TINY = Frontend(sample_rate=600, mel_bins=3)
HEARD = StreamSpec(3, shift=np.array([13, 15, 16]), scale=np.array([1, 2, 1.5]))
# It takes the stream's name, so that the layers after it all run late, and meet holes at both ends.
AHEAD = "name: features, type: memory, order: 1, lookahead: 2, from: input"
LABELS = "type: softmax, target: labels"


@pytest.fixture(autouse=True)
def _small_replays(monkeypatch):
    monkeypatch.setattr("nnlm.runtime.live._FEATURES_AT_ONCE", 20)


def hearing(case):
    """The case's graph, with a linear layer on the features for each embedding of a text."""
    if not is_text(case):
        lines = [re.sub(r"\binput\b", "features", line) for line in case]
        return Graph(model(AHEAD, *lines), REAL_SCHEMA | {"features": HEARD})
    embedding = r"type: (?:embedding|bigram), (size: \d+).*"
    lines = [re.sub(embedding, r"type: linear, \1, from: features", line) for line in case]
    schema = {"features": HEARD, "targets": REAL_SCHEMA["labels"], "by_frame": REAL_SCHEMA["by_frame"]}
    return Graph(model(AHEAD, *(re.sub(r", tie: \w+", "", line) for line in lines)), schema)


def listens(graph):
    needs = graph.needs
    return graph.latency is not None and needs.inputs == ["features"] and not (needs.initial or graph.taught)


LIVE_CASES = {name: case for name, case in CASES.items() if listens(hearing(case).for_inference())}


def with_weights(device, graph):
    parameters, random = Parameters(Ops(device, np.float32), graph), np.random.default_rng(1)
    parameters.write({name: random.normal(0, 0.4, spec.shape) for name, spec in graph.parameters.items()})
    return parameters


def whole(parameters, output, features):
    graph, ops, spec = parameters.graph, parameters.ops, parameters.graph.framing
    if not len(features):
        return np.empty((0, graph.nodes[output].width))
    inputs = spec.spliced(spec.normalized(features), np.arange(0, len(features), spec.subsample))
    network = Network(parameters, len(inputs), 1)
    ops.write(network.space.position.data, np.arange(len(inputs)))
    ops.write(network.space.streams["features"].data, inputs)
    ops.record(network.forward)()
    return ops.read(graph.outputs[output].predict(network.ios[output], network.span)[network.span])


def listen(network, blocks, rate):
    """Yield the outputs after each block, and then those at the end. None may come later than it must."""
    samples, stream, answered = SampleStream(network.featurizer, rate, 0), LiveStream(network), 0
    latency = network.delay * network.spec.subsample + network.spec.splice_right
    for block in blocks:
        outputs = stream.feed(samples.feed(block))
        answered += len(outputs)
        assert answered == len(range(0, stream.received - latency, network.spec.subsample))
        yield outputs
    yield np.concatenate([stream.feed(samples.feed(NO_SAMPLES, last=True)), stream.finish()])


def check(parameters, frontend=TINY, rate=None, lengths=(0, 1, 4, 60)):
    """Recordings of about so many frames take turns on one network, in blocks of many sizes."""
    bank, random, output = Filterbank(frontend), np.random.default_rng(0), list(parameters.graph.outputs)[-1]
    network, rate = LiveNetwork(parameters, output, bank), rate or bank.rate
    recordings, streams, step = [], [], bank.shift * rate / bank.rate
    for frames in lengths:
        count = int(bank.samples_of(frames) * rate / bank.rate)
        recordings.append(np.float32(random.normal(0, 0.03, count)))
        cuts = np.int64(step * np.cumsum([0, 0.3, 1, 1, 1, 2.5, 0, 27, 1, 0.1, 11]))
        streams.append(listen(network, np.split(recordings[-1], cuts), rate))
    for samples, found in zip(recordings, zip(*zip(*streams, strict=True), strict=True), strict=True):
        expected = whole(parameters, output, np.concatenate(list(bank.extract([samples], rate, 0))))
        np.testing.assert_allclose(np.concatenate(found), expected, 1e-4, 1e-5, equal_nan=False)


@for_cases(LIVE_CASES)
def test_every_case_gives_the_whole_recordings_outputs(cpu, case):
    check(with_weights(cpu, hearing(case).for_inference()), lengths=(1, 50))


def test_those_cases_have_every_layer_that_can_run_on_live_audio():
    every = {type(node.layer) for case in CASES.values() for node in graph_of(case).nodes.values()}
    covered = {type(node.layer) for case in LIVE_CASES.values() for node in hearing(case).nodes.values()}
    assert {kind for kind in every - covered if kind.reads is not Reads.SYMBOLS} == {Reverse, Teacher}


def framed(frontend, left=0, right=0, subsample=1, normalized=True):
    units = np.random.default_rng(0).uniform([[14], [2]], [[18], [3]], (2, frontend.mel_bins))
    framing = {"splice_left": left, "splice_right": right, "subsample": subsample}
    shift, scale = units if normalized else (None, None)
    features = StreamSpec(frontend.mel_bins, shift=shift, scale=scale, **framing)
    layers = AHEAD, "type: layernorm", "type: attention, size: 4, heads: 2, order: 2, lookahead: 1", LABELS
    return Graph(model(*layers), REAL_SCHEMA | {"features": features})


SETTINGS = {
    "sample_rate": [8000, 11_025],
    "mel_bins": [5, 23],
    "frame_length": [25, 32],
    "frame_shift": [3.2, 10, 25],
    "low_frequency": [20, 100],
    "high_frequency": [0, -400],
    "preemphasis": [0, 0.97],
    "window": ["povey", "hamming", "rectangular"],
    "snip_edges": [True, False],
    "dither": [0, 30],
    "round_samples": [True, False],
}


@pytest.mark.parametrize("seed", range(12))
def test_any_features_splice_and_rate(cpu, seed):
    random = np.random.default_rng(seed)
    frontend = Frontend(**{name: random.choice(SETTINGS[name]).item() for name in SETTINGS})
    left, right, subsample = (random.choice(each).item() for each in ([0, 1, 5], [0, 2, 23], [1, 2, 3, 25]))
    graph = framed(frontend, left, right, subsample, normalized=seed % 4)
    check(with_weights(cpu, graph), frontend, random.choice([0, 16_000]).item())


def test_a_stream_is_not_spoiled_by_another_that_has_nan_or_is_interrupted(cpu, monkeypatch):
    bank, parameters = Filterbank(TINY), with_weights(cpu, framed(TINY, 2, 1))
    network, nan = LiveNetwork(parameters, "output", bank), np.full(bank.samples_of(30), np.nan, np.float32)
    samples = np.float32(np.random.default_rng(0).normal(0, 0.03, bank.samples_of(40)))
    assert np.isnan(LiveStream(network).feed(nan)).all()
    stream = listen(network, np.array_split(samples, 2), bank.rate)
    found = [next(stream)]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Network, "read_state", Mock(side_effect=KeyboardInterrupt))
        LiveStream(network).feed(nan)
    LiveStream(network).feed(nan)
    expected = whole(parameters, "output", np.concatenate(list(bank.extract([samples], bank.rate, 0))))
    np.testing.assert_allclose(np.concatenate([*found, *stream]), expected, 1e-4, 1e-5, equal_nan=False)


def test_on_a_gpu(cuda):
    check(with_weights(cuda, framed(TINY, 2, 1, 2)), lengths=(4, 40))


class NextAndSum(Layer):
    """Another package's layer, which knows nothing of streams: y(t) = x(t + 2) + x(t) + y(t - 1) / 2."""

    own_history: ClassVar[int] = 1
    type: str = "next-and-sum"

    def future(self):
        return 2

    def forward(self, io, span):
        later = io.signal("later", io.input.width)
        io.ops.clear(later[span])
        if span.stop > 2:
            ahead = Span(2, span.stop)
            io.ops.tap(io.input[ahead], io.position(ahead), 2, later[ahead.shifted(2)], 0)
        io.ops.total(io.input[span], None, later[span], add=True)
        alpha = io.array("alpha", lambda: io.ops.array([0.5]))
        io.ops.fofe(later[span], alpha, io.space.position[span], io.output[span.with_history(1)])

    def backward(self, io, span):
        raise NotImplementedError


def test_a_layer_that_looks_ahead_needs_no_code_for_it(cpu):
    first, last = model(AHEAD, LABELS).layers
    settings = ModelSettings.model_construct(layers=[first, NextAndSum(), NextAndSum(), last])
    check(with_weights(cpu, Graph(settings, REAL_SCHEMA | {"features": HEARD})))


def test_a_frame_is_computed_once_in_one_replay_and_sizes_do_not_pile_up(cpu, monkeypatch):
    recorded, replayed, compile_calls = [], [], type(cpu).compile

    def spy(device, calls):
        recorded.append(members := [each for call in unrolled(calls) for each in call.unfused()])
        program = compile_calls(device, calls)
        return lambda: (replayed.append(members), program())

    monkeypatch.setattr("nnlm.runtime.live._FEATURES_AT_ONCE", 128)
    bank, parameters = Filterbank(TINY), with_weights(cpu, framed(TINY))
    monkeypatch.setattr(type(cpu), "compile", spy)
    stream = LiveStream(LiveNetwork(parameters, "output", bank))
    stream.feed(np.zeros(bank.samples_of(1), np.float32))
    (calls,) = replayed
    results = [call.arguments[2] for call in calls if call.kernel == "gemm"]
    results += [call.arguments[-1] for call in calls if call.kernel in ("memory", "attention")]
    assert [len(each) for each in results] == [1] * 7
    for frames in range(300):
        stream.feed(np.zeros(bank.samples_of(frames), np.float32))
    assert len(recorded) < 30
