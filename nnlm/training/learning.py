"""Whether a model has learned: it must beat its priors, and it must need its input to do so."""

import math
from functools import cached_property
from typing import NamedTuple, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.config.run import TrainingSettings
from nnlm.data.batching.examples import Examples
from nnlm.data.batching.excerpts import Excerpts
from nnlm.layers.output import Task
from nnlm.metrics.evaluate import Evaluator, evaluation_lanes
from nnlm.metrics.keywords import as_evaluated
from nnlm.metrics.priors import prior
from nnlm.metrics.reports import Evaluation, PerplexityReport
from nnlm.network.graph import Graph
from nnlm.network.parameters import Parameters
from nnlm.runtime.runtime import Runtime

FEWEST_STEPS = 100  # a shorter run is a trial, which need not learn
SETTLING_STEPS = 20  # in which even a sound run may overshoot
# Shares of the priors' loss. Between the two, noise alone could make a model seem to collapse.
LEAST_GAIN, CLEAR_GAIN = 0.01, 0.05
_BLOWN_UP = 1.1  # times the loss of the priors, or that of the starting weights if it is higher


class Standing(NamedTuple):
    flaw: str = ""  # why the model is not a result
    fits: bool = True  # whether it has learned its training data, whatever it does on others
    blown_up: bool = False
    gain: float = 0.0


def _loss(evaluation: Evaluation, mask: str) -> float | None:
    """For text, in nats a token. OOVs are left out, since they say nothing of what was learned."""
    evaluation = evaluation.masks.get(mask, evaluation)
    loss = evaluation.headline.value
    if evaluation.headline.name == "perplexity" and isinstance(evaluation.first, PerplexityReport):
        perplexity = evaluation.first.perplexity_without_oov
        loss = None if perplexity is None else math.log(perplexity)
    return math.inf if loss is not None and math.isnan(loss) else loss


def _gain(loss: float | None, prior_loss: float | None) -> float:
    return 1 - loss / prior_loss if loss is not None and prior_loss else 0.0


def _sample(graph: Graph, examples: Examples) -> Excerpts:
    """In text every frame is a target, and a slow one; a whole utterance may have a single target."""
    if all(graph.task(name) is Task.TEXT for name in graph.outputs):
        return Excerpts(examples, frames=1 << 11, places=16, may_cut=True)
    may_cut = not any(output.whole_sequences for output in graph.outputs.values())
    return Excerpts(as_evaluated(graph, examples), frames=1 << 14, places=128, may_cut=may_cut)


@final
class LearningCheck:
    """Judges the current weights on a sample of the training data, and by their validation figures."""

    def __init__(
        self, parameters: Parameters, training: Examples, valid: Evaluator | None, settings: TrainingSettings
    ) -> None:
        runtime = Runtime(parameters)
        self._graph = graph = runtime.graph
        self._sample, self._valid = _sample(graph, training), valid
        lanes = min(evaluation_lanes(graph, self._sample), settings.batch_size)
        self._evaluator = Evaluator(runtime, self._sample, settings.mode, lanes)
        self._evaluator.reserve()

        lengths = np.diff(self._sample.offsets)
        sequence = np.repeat(np.arange(len(lengths)), lengths)
        streams = self._sample.fetch(sequence, np.arange(len(sequence)) - self._sample.offsets[sequence])
        trained = streams.get("train", slice(None))
        targets = {name: streams[output.target_key][trained] for name, output in graph.outputs.items()}
        self._priors = {name: prior(graph.outputs[name], graph.schema, targets[name]) for name in targets}
        self._is_telling = any(map(_varies, targets.values()))  # a sample of one class shows nothing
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
        return _loss(self._evaluator.evaluate_priors(self._priors), "train") if self._is_telling else None

    @cached_property
    def _valid_prior_loss(self) -> float | None:
        return _loss(self._valid.evaluate_priors(self._priors), "valid") if self._valid else None

    def sample_loss(self, mismatched: bool = False) -> float | None:
        self._sample.mismatched = self._graph.needs.inputs if mismatched else ()
        return _loss(self._evaluator.evaluate(), "train")

    def judge(self, validation: Evaluation | None, start: float | None, has_learned: bool) -> Standing:
        """`start` is the sample's loss before training.

        Once a run `has_learned`, a good validation figure is enough, so the check costs it nothing more.
        """
        valid_loss = _loss(validation, "valid") if validation else None
        valid_gain = _gain(valid_loss, self._valid_prior_loss)
        if has_learned and valid_gain >= CLEAR_GAIN:
            return Standing(gain=valid_gain)

        gain = 0.0
        if self._prior_loss and (loss := self.sample_loss()) is not None:
            gain = _gain(loss, self._prior_loss)
            if gain < LEAST_GAIN and valid_gain < CLEAR_GAIN:
                blown_up = start is not None and loss > _BLOWN_UP * max(self._prior_loss, start)
                return Standing(self._no_better("training", loss, self._prior_loss), False, blown_up)
            without = self.sample_loss(mismatched=True) if self._needs_input else None
            if without is not None and without < loss * (1 + LEAST_GAIN):
                figures = f"{self._compared(loss, without)} with the input of other frames"
                return Standing(f"the model does not use its input ({figures})", fits=False)
        if valid_loss is not None and self._valid_prior_loss and valid_gain < LEAST_GAIN:
            return Standing(self._no_better("validation", valid_loss, self._valid_prior_loss))
        return Standing(gain=max(gain, valid_gain))

    def _no_better(self, data: str, loss: float, prior_loss: float) -> str:
        return (
            f"on the {data} data, the model is no better than its priors ({self._compared(loss, prior_loss)})"
        )

    def _compared(self, loss: float, other: float) -> str:
        graph = self._graph
        if all(graph.task(name) is Task.TEXT for name in graph.outputs) and not graph.needs.weights:
            return f"perplexity {math.exp(loss):.5g} against {math.exp(other):.5g}"
        return f"loss {loss:.4g} against {other:.4g}"


def _varies(values: HostArray) -> bool:
    """Whether any column has two values, apart from those that mean "don't care"."""
    known = np.ma.masked_invalid(values) if values.dtype.kind == "f" else np.ma.masked_less(values, 0)
    return bool(len(values) and np.ma.filled(known.max(axis=0) > known.min(axis=0), False).any())
