"""Whether a model has learned: it must beat its priors, and it must need its input to do so."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.config.run import TrainingSettings
from nnlm.data.batching.aligned import AlignedExamples
from nnlm.data.batching.mixture import Excerpts
from nnlm.layers.output import Task
from nnlm.metrics.evaluate import Evaluator, as_evaluated, evaluation_lanes, goes_by_perplexity
from nnlm.metrics.figures import prior
from nnlm.metrics.reports import Evaluation, PerplexityReport
from nnlm.network.graph import Graph
from nnlm.network.parameters import Parameters
from nnlm.runtime.runtime import Runtime
from nnlm.training.progress import Progress

SETTLING_STEPS = 20  # in which even a sound run may overshoot
# Shares of the priors' loss. Between the two, noise alone could make a model seem to collapse.
LEAST_GAIN, CLEAR_GAIN = 0.01, 0.05
_RARE_TARGETS_SCALE = 16  # of the sample, if the usual one has only one class
_BLOWN_UP = 1.1  # times the loss of the priors, or that of the starting weights if it is higher


class Standing(NamedTuple):
    flaw: str = ""  # why the model is not a result
    fits: bool = True  # whether it has learned its training data, whatever it does on others
    blown_up: bool = False
    gain: float = 0.0
    loss: float | None = None  # on the sample, if that is what it fails on


def _loss(evaluation: Evaluation, mask: str) -> float | None:
    """Return the loss. That of text is in nats a token, without OOVs, which say nothing of learning."""
    evaluation = evaluation.masks.get(mask, evaluation)
    loss = evaluation.headline.value
    if evaluation.headline.name == "perplexity" and isinstance(evaluation.first, PerplexityReport):
        perplexity = evaluation.first.perplexity_without_oov
        loss = None if perplexity is None else math.log(perplexity)
    return math.inf if loss is not None and math.isnan(loss) else loss


def _gain(loss: float | None, prior_loss: float | None) -> float:
    return 1 - loss / prior_loss if loss is not None and prior_loss else 0.0


def _sample(graph: Graph, parts: Sequence[AlignedExamples], sizes: Sequence[int], scale: int) -> Excerpts:
    """In text every frame is a target, and a slow one; a whole utterance may have a single target."""
    shares = [size / sum(sizes) for size in sizes]
    if all(graph.task(name) is Task.TEXT for name in graph.outputs):
        return Excerpts(parts, shares, scale << 11, scale * 16, may_cut=True)
    may_cut = not any(output.whole_sequences for output in graph.outputs.values())
    return Excerpts(
        [as_evaluated(graph, part)[0] for part in parts], shares, scale << 14, scale * 128, may_cut
    )


def _trained_frames(sample: Excerpts) -> dict[str, HostArray]:
    lengths = np.diff(sample.offsets)
    sequence = np.repeat(np.arange(len(lengths)), lengths)
    streams = sample.fetch(sequence, np.arange(len(sequence)) - sample.offsets[sequence])
    return {name: values[streams.get("train", slice(None))] for name, values in streams.items()}


@final
class LearningCheck:
    """It judges the current weights on a sample of the training data, and by their validation figures.

    `sizes` has the frames that each of the training corpora gives an epoch.
    """

    def __init__(
        self,
        parameters: Parameters,
        parts: Sequence[AlignedExamples],
        sizes: Sequence[int],
        valid: Evaluator | None,
        settings: TrainingSettings,
    ) -> None:
        runtime = Runtime(parameters)
        self._graph = graph = runtime.graph
        self._valid = valid
        # Such a run may follow data that drifts, so its last weights need not suit the past.
        self._is_online = settings.gradient == "rtrl" or settings.batch_size == 1
        for scale in 1, _RARE_TARGETS_SCALE:
            self._sample = _sample(graph, parts, sizes, scale)
            streams = _trained_frames(self._sample)
            self.is_telling = any(_varies(streams[each.target_key]) for each in graph.outputs.values())
            if self.is_telling:  # a sample of one class shows nothing
                break
        else:
            self._sample = _sample(graph, parts, sizes, 1)
        lanes = min(evaluation_lanes(graph, self._sample), settings.batch_size)
        self._evaluator = Evaluator(runtime, self._sample, settings.mode, lanes)
        self._evaluator.reserve()
        self._priors = {name: prior(output, graph.schema, streams) for name, output in graph.outputs.items()}
        # A model that reads past targets or an initial state may rightly need nothing else.
        has_other_sources = graph.target_lag or graph.taught or graph.needs.initial
        target_keys = {output.target_key for output in graph.outputs.values()}
        self._needs_input = (
            not has_other_sources
            and target_keys.isdisjoint(graph.needs.inputs)
            and any(_varies(streams[name]) for name in graph.needs.inputs)
        )

    @cached_property
    def _prior_loss(self) -> float | None:
        return _loss(self._evaluator.evaluate(self._priors), "train") if self.is_telling else None

    @cached_property
    def _valid_prior_loss(self) -> float | None:
        return _loss(self._valid.evaluate(self._priors), "valid") if self._valid else None

    def sample_loss(self, mismatched: bool = False) -> float | None:
        self._sample.mismatched = self._graph.needs.inputs if mismatched else ()
        return _loss(self._evaluator.evaluate(), "train")

    def judge(self, validation: Evaluation | None, running: float, progress: Progress) -> Standing:
        """`running` is the training loss since the last validation.

        Once a run has clearly learned, a good validation figure is enough, and the check costs nothing more.
        """
        valid_loss = _loss(validation, "valid") if validation else None
        valid_gain = _gain(valid_loss, self._valid_prior_loss)
        if progress.best_gain >= CLEAR_GAIN and valid_gain >= CLEAR_GAIN:
            return Standing(gain=valid_gain)

        # The running loss is of other frames each time, so it can spare a run, but sets no mark to fall from.
        is_tracking, gain = self._is_online and _gain(running, self._prior_loss) >= CLEAR_GAIN, 0.0
        if not is_tracking and self._prior_loss and (loss := self.sample_loss()) is not None:
            gain = _gain(loss, self._prior_loss)
            if gain < LEAST_GAIN and valid_gain < CLEAR_GAIN:
                start = progress.starting_loss
                blown_up = start is not None and loss > _BLOWN_UP * max(self._prior_loss, start)
                flaw = self._no_better("training", loss, self._prior_loss)
                return Standing(flaw, fits=False, blown_up=blown_up, loss=loss)
            without = self.sample_loss(mismatched=True) if self._needs_input else None
            if without is not None and without < loss * (1 + LEAST_GAIN):
                figures = f"{self._compared(loss, without)} with the input of other frames"
                return Standing(f"the model does not use its input ({figures})", fits=False, loss=loss)
        if valid_loss is not None and self._valid_prior_loss and valid_gain < LEAST_GAIN:
            return Standing(self._no_better("validation", valid_loss, self._valid_prior_loss))
        return Standing(gain=max(gain, valid_gain))

    def _no_better(self, data: str, loss: float, prior_loss: float) -> str:
        figures = self._compared(loss, prior_loss)
        return f"on the {data} data, the model is not clearly better than its priors ({figures})"

    def _compared(self, loss: float, other: float) -> str:
        if goes_by_perplexity(self._graph):
            return f"perplexity {math.exp(loss):.5g} against {math.exp(other):.5g}"
        return f"loss {loss:.4g} against {other:.4g}"


def _varies(values: HostArray) -> bool:
    """Whether any column has two values, apart from those that mean "don't care"."""
    known = np.ma.masked_invalid(values) if values.dtype.kind == "f" else np.ma.masked_less(values, 0)
    return bool(len(values) and np.ma.filled(known.max(axis=0) > known.min(axis=0), False).any())
