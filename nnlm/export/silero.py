"""A detector with the signature of Silero VAD's ONNX file: 32 ms of samples in, and a probability out."""

import json
import logging
from typing import Any, NamedTuple, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.corpus.schema import FEATURES
from nnlm.data.speech.frontend import INT16_SCALE, Filterbank, Floats, Frontend
from nnlm.errors import InputError, option
from nnlm.export.labels import choose_labels
from nnlm.export.onnx import audio, check
from nnlm.export.onnx.model import OnnxJob
from nnlm.export.onnx.scopes import Main, Scope

_BLOCKS = {16000: 512, 8000: 256}  # the new samples of a call, by `sr`
_CONTEXTS = {16000: 64, 8000: 32}  # and the earlier ones in front of them
_WIDTH = 128  # of Silero's state, which is [2, batch, width]
_LONGEST_DELAY = 0.25  # seconds; callers know of no delay, and would cut so much off the start of speech

_CHECKED_BLOCKS = 60  # more than it takes to fill the state
_LEVELS = 0.5, 0.02, 3e-4  # the peaks of the checked recordings
_TOLERANCE = 2e-3  # of 1 + the size of a log-probability
_RESAMPLED_TOLERANCE = 0.01  # of the mean, since a few resampled samples are rounded the other way

log = logging.getLogger(__name__)


@final
class SileroFacts(NamedTuple):
    difference: float
    delay: float
    state_width: int


def _filterbank(job: OnnxJob) -> Filterbank:
    saved = job.graph.framing.frontend
    frontend = Frontend.model_validate_json(saved or "{}")
    if not frontend.sample_rate or job.interface.inputs != [FEATURES]:
        raise InputError(
            "a Silero file takes only samples, and this model reads something that `nnlm prepare audio` "
            "did not make from them; use plain ONNX"
        )
    if frontend.sample_rate not in _BLOCKS:
        raise InputError(
            f"a Silero file takes 16,000 or 8,000 Hz, and this model is for {frontend.sample_rate:,}; "
            "train on a corpus from `nnlm prepare audio --sample-rate 16000`"
        )
    if frontend.encoder:
        raise InputError(
            f"the model reads the encoder {frontend.encoder}, which a file in Silero's format cannot hold; "
            f"give {option('format', 'openwakeword')}, or train without {option('encoder')}"
        )
    return Filterbank(frontend)


@final
class _Plan:
    """How a model's rows, which are its subsampled frames, fall into Silero's blocks.

    Row i ends with sample (i + 1) x `step`, so that a frame that is longer than its shift starts before
    the recording. Lengths are in samples at the model's rate.
    """

    def __init__(self, job: OnnxJob) -> None:
        self.output, self.labels, self.columns = choose_labels(job.graph, job.request)
        self.bank = bank = _filterbank(job)
        if not job.interface.streaming:
            raise InputError("a Silero file streams, and this model needs whole recordings; use plain ONNX")
        (self.other_rate,) = _BLOCKS.keys() - {bank.rate}
        self.block, self.step = _BLOCKS[bank.rate], bank.shift * job.interface.subsample
        self.delay = job.interface.delay * self.step / bank.rate
        if self.delay > _LONGEST_DELAY:
            raise InputError(
                f"this model looks {self.delay * 1000:g} ms ahead, and Silero's callers would cut that much "
                f"off the start of speech; train one that looks at most {_LONGEST_DELAY * 1000:g} ms ahead"
            )
        self.rows, self.rest = divmod(self.block, self.step)  # with a rest, some calls have one more row
        self.overlap = bank.length - bank.shift
        self.span = self.block + self.overlap + (self.step if self.rest else 0)  # what a call's rows may read
        earlier = self.span - self.block
        # The state keeps samples at the caller's rate, if the context is too short.
        self.kept = 0 if earlier <= _CONTEXTS[bank.rate] else (earlier + earlier % 2) * 16000 // bank.rate


def _or_fail(scope: Scope, value: HostArray, fault: str, message: str) -> str:
    """Return the value, if the integer `fault` is 0. Otherwise the runtime's error quotes the message."""
    return scope.op("Gather", value[None], fault, label=message)


def _filled_state(main: Main, width: int) -> str:
    """Return [batch, 2 x width]. Callers start with Silero's shape, which may be too small."""
    op = main.op

    def started(scope: Scope) -> str:
        fault = scope.integer(scope.op("Sign", scope.op("ReduceMax", scope.op("Abs", "state"), keepdims=0)))
        message = f"this model's state is [2, batch, {width}]; pass all of stateN back"
        padding = _or_fail(scope, np.array([0, 0, 0, 0, 0, width - _WIDTH]), fault, message)
        return scope.op("Pad", "state", padding)

    state = "state"
    if width > _WIDTH:
        state = main.either(op("Equal", op("Shape", state, start=2), width), lambda _: "state", started)
    return op("Flatten", main.swapped(state))


def _at_own_rate(main: Main, samples: str, plan: _Plan) -> str:
    """Resample if `sr` asks for it. The call fails unless `input` has the right length for that rate."""
    op, bank, other = main.op, plan.bank, plan.other_rate
    sums = [rate + block + _CONTEXTS[rate] for rate, block in _BLOCKS.items()]
    if plan.kept or plan.span == plan.block:  # the context is then not needed, and some callers leave it out
        sums += [rate + block for rate, block in _BLOCKS.items()]
    distances = op("Abs", op("Sub", op("Add", op("Shape", "input", start=1), "sr"), sums))
    message = "give 576 samples a call with sr = 16000, or 288 with sr = 8000"
    own = _or_fail(main, np.array(bank.rate), op("ReduceMin", distances, keepdims=0), message)
    return main.either(
        op("Equal", "sr", own), lambda _: samples, lambda scope: audio.resampled(scope, samples, bank, other)
    )


@final
class _Builder:
    """Its state has these parts, where they are needed: the network's, earlier samples, the samples since
    the last row ended, and that row's probability."""

    def __init__(self, job: OnnxJob, plan: _Plan) -> None:
        self._job, self._plan, self._main = job, plan, Main(stateful=True)
        network = self._advance("features", "state")[2]
        sizes = {"network": network, "samples": plan.kept, "pending": int(plan.rest > 0)}
        self._sizes = {name: size for name, size in (sizes | {"held": int(not plan.rows)}).items() if size}
        self.width = max(_WIDTH, -(-sum(self._sizes.values()) // 2))
        self._main = Main(stateful=True)  # the first only measured the network's state

    def _advance(self, features: str, state: str) -> tuple[str, str, int]:
        """Run the network. Return its last row's probability, and its next state with that state's size."""
        main, plan = self._main, self._plan
        main.unpack_state(state)
        rows = self._job.translate(main, {FEATURES: features}).output(plan.output, no_frame=-np.inf)
        chosen = main.op("Gather", main.cut(rows, -1, axis=1), plan.columns, axis=2)
        return main.op("ReduceSum", main.op("Exp", chosen), [2], keepdims=0), *main.pack_state()

    def _features(self, state: dict[str, str]) -> str:
        """Return those of the most rows that a call can have, and update the state's samples."""
        main, op, plan, bank = self._main, self._main.op, self._plan, self._plan.bank
        samples = "input"
        if plan.kept:
            start = op("Div", op("Mul", op("Reshape", "sr", [1]), -_BLOCKS[16000]), 16000)
            samples = main.joined([state["samples"], op("Slice", samples, start, [2**62], [1])], axis=1)
            state["samples"] = main.cut(samples, -plan.kept, axis=1)
        samples = _at_own_rate(main, samples, plan)
        samples = main.cut(samples, -plan.span, axis=1)
        frames = (plan.rows + (plan.rest > 0)) * self._job.interface.subsample
        places = bank.shift * np.arange(frames)[:, None] + np.arange(bank.length)
        if plan.rest:  # a row that is not complete will be dropped, whatever it reads
            moved = op("Sub", plan.step + places.reshape(1, -1), main.integer(state["pending"]))
            samples = op("GatherElements", samples, op("Min", moved, plan.span - 1), axis=1)
        elif frames > 1:
            samples = op("Gather", samples, places, axis=1)
        return audio.features(main, op("Reshape", samples, [0, frames, bank.length]), bank)

    def _probability(self, features: str, state: dict[str, str]) -> str:
        """Take the features through the network, and update the rest of the state."""
        main, op, plan = self._main, self._main.op, self._plan
        certain, probability = plan.rows * self._job.interface.subsample, state.get("held", "")
        if certain:
            rows = main.cut(features, 0, certain, axis=1) if plan.rest else features
            probability, state["network"], _ = self._advance(rows, state["network"])
        if plan.rest:  # each recording of a batch has its own turn for a further row
            pending = op("Add", state["pending"], float(plan.rest))
            is_complete = op("GreaterOrEqual", pending, float(plan.step))
            further, network, _ = self._advance(main.cut(features, certain, axis=1), state["network"])
            state["pending"] = op("Mod", pending, float(plan.step), fmod=1)
            state["network"] = op("Where", is_complete, network, state["network"])
            state["held"] = probability = op("Where", is_complete, further, probability)
        return probability

    def build(self) -> bytes:
        main, op, plan, sizes = self._main, self._main.op, self._plan, self._sizes
        main.input("input", ["batch", "samples"])
        main.input("state", [2, "batch", _WIDTH if self.width == _WIDTH else "width"])
        main.input("sr", [], integer=True)
        spare = 2 * self.width - sum(sizes.values())
        parts = main.ops(
            "Split", len(sizes) + 1, _filled_state(main, self.width), [*sizes.values(), spare], axis=1
        )
        state = dict(zip(sizes, parts, strict=False))
        main.output("output", self._probability(self._features(state), state), ["batch", 1])
        packed = main.joined([*(state[name] for name in sizes), parts[-1]], axis=1)
        main.output(
            "stateN", main.swapped(op("Reshape", packed, [0, 2, self.width])), [2, "batch", self.width]
        )
        facts = {"labels": plan.labels, "delay": plan.delay, "state_width": self.width}
        return main.finish({key: json.dumps(value) for key, value in facts.items()}, self._job.request.int8)


def _recordings(rate: int, blocks: int) -> Floats:
    """Return [levels, samples] in 16-bit steps: buzzes and noises that change every few blocks."""
    generator, pieces = np.random.default_rng(0), list[HostArray]()
    time = np.arange(rate // 10) / rate
    while len(pieces) * len(time) < len(_LEVELS) * blocks * _BLOCKS[rate]:
        buzz = np.diff(np.floor(time * generator.uniform(90, 300)), prepend=0) * generator.integers(2)
        source = buzz + generator.normal(0, 0.02, len(time))
        formants = np.cos(2 * np.pi * generator.uniform([[300], [900]], [[900], [3000]]) * time).sum(0)
        piece = np.convolve(source, (formants * np.exp(-400 * time))[: rate // 50], "same")
        pieces.append(piece / np.abs(piece).max() * generator.uniform(0.1, 1))
    samples = np.concatenate(pieces)[: len(_LEVELS) * blocks * _BLOCKS[rate]].reshape(len(_LEVELS), -1)
    return np.asarray(np.rint(samples * np.array(_LEVELS)[:, None] * INT16_SCALE) / INT16_SCALE, np.float32)


def _run(session: Any, recordings: Floats, rate: int) -> HostArray:
    """Call the file as Silero's wrapper does. Return [recordings, blocks]."""
    block, context, found = _BLOCKS[rate], _CONTEXTS[rate], []
    padded = np.pad(recordings, [(0, 0), (context, 0)])
    state = np.zeros((2, len(recordings), _WIDTH), np.float32)
    for start in range(0, recordings.shape[1], block):
        samples = padded[:, start : start + context + block]
        probabilities, state = check.run_by_position(session, samples, state, np.array(rate, np.int64))
        found.append(probabilities)
    return np.concatenate(found, 1)


def _whole(plan: _Plan, recording: Floats, rate: int) -> list[Floats]:
    """Return the samples of all rows, at the model's rate."""
    return [np.pad(np.concatenate(list(plan.bank.resampled([recording], rate))), (plan.overlap, 0))]


def _by_call(plan: _Plan, recording: Floats, rate: int) -> list[Floats]:
    """Return the samples of each call's rows, resampled from only those that the call can know."""
    block, earlier, pieces = _BLOCKS[rate], plan.kept or _CONTEXTS[rate], []
    padded = np.pad(recording, (earlier, 0))
    for call in range(len(recording) // block):
        known = padded[call * block :][: earlier + block]
        guessed = np.pad(known, block, "reflect", reflect_type="odd")
        samples = np.concatenate(list(plan.bank.resampled([guessed], rate)))[: -plan.block]
        pending = call * plan.block % plan.step
        rows = (pending + plan.block) // plan.step
        pieces.append(samples[-(plan.overlap + pending + plan.block) :][: plan.overlap + rows * plan.step])
    return pieces


def _own(job: OnnxJob, plan: _Plan, recordings: list[list[Floats]], blocks: int) -> HostArray:
    """Return nnlm's probabilities for each block of the recordings, which are in pieces of whole rows."""
    bank, sequences = plan.bank, []
    for pieces in recordings:
        features = np.concatenate([bank.features(bank.frontend.in_steps(x * INT16_SCALE)) for x in pieces])
        if bank.frontend.dither:
            features = np.log(np.exp(features) + audio.dither_energies(bank))
        sequences.append({FEATURES: features})
    log_probs = np.stack(check.own_outputs(job.runtime, sequences, plan.output))
    rows = plan.block * np.arange(1, blocks + 1) // plan.step - 1 - job.interface.delay
    return np.where(rows < 0, 0, np.exp(log_probs[:, rows.clip(0)][..., plan.columns]).sum(2))


def _log_errors(found: HostArray, own: HostArray) -> HostArray:
    """In logarithms, a model that hears no speech in the recordings is checked as closely as another."""
    found, own = (np.log(np.maximum(each, 1e-30)) for each in (found, own))
    return np.asarray(np.abs(found - own) / (1 + np.abs(own)))


def _check(model: bytes, job: OnnxJob, plan: _Plan) -> tuple[float, float]:
    """Return the probabilities' largest difference from nnlm's, and their mean one after resampling."""
    blocks = _CHECKED_BLOCKS + check.rows_to_check(job.graph) * plan.step // plan.block
    rate, other = plan.bank.rate, plan.other_rate
    recordings = {each: _recordings(each, blocks) for each in _BLOCKS}
    with check.open_session(model) as session:
        found = {each: _run(session, recordings[each], each) for each in _BLOCKS}
    own = {each: _own(job, plan, [_whole(plan, x, each) for x in recordings[each]], blocks) for each in found}
    largest, mean = np.abs(found[rate] - own[rate]).max(), np.abs(found[other] - own[other]).mean()
    if not _log_errors(found[rate], own[rate]).max() <= _TOLERANCE:
        raise check.failure(f"at {rate} Hz, its probabilities differ from nnlm's by up to {largest:.3g}")
    # What the guessed samples change depends on the model, so nnlm is given the same guess for the verdict.
    guessing = _own(job, plan, [_by_call(plan, x, other) for x in recordings[other]], blocks)
    if not _log_errors(found[other], guessing).mean() <= _RESAMPLED_TOLERANCE:
        raise check.failure(f"at {other} Hz, its probabilities differ from nnlm's by {mean:.3g} on average")
    return float(largest), float(mean)


def export_silero(job: OnnxJob) -> SileroFacts:
    plan = _Plan(job)
    builder = _Builder(job, plan)
    model = builder.build()
    difference, resampled = _check(model, job, plan)
    job.write(model, difference)
    log.info("at %d Hz, which it resamples, the mean difference is %.1e", plan.other_rate, resampled)
    if plan.delay:
        log.info("it looks ahead, so its probabilities come %g ms late", plan.delay * 1000)
    if builder.width > _WIDTH:
        log.warning(
            "its state grows to [2, batch, %d] in the first call. That suits callers that pass back what "
            "they get, as silero-vad and sherpa-onnx do, but not those that keep %d numbers, as Silero's "
            "C++ example does",
            builder.width,
            2 * _WIDTH,
        )
    return SileroFacts(difference, plan.delay, builder.width)
