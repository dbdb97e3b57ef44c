"""Choosing the largest model that a device can train well in a given time, by timing real steps."""

import gc
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import count
from time import perf_counter
from typing import NamedTuple, final

from nnlm.backend.device import Device, Precision
from nnlm.backend.ops import Ops
from nnlm.config.load import load_config
from nnlm.config.yaml_text import parse_yaml
from nnlm.data.batching.chunker import Position, ReadAhead
from nnlm.data.batching.mixture import Excerpts
from nnlm.data.corpus.reader import Corpus
from nnlm.data.corpus.schema import TOKENS, Weighted, learn_schema
from nnlm.errors import InputError, option
from nnlm.metrics.evaluate import Evaluator, evaluation_lanes
from nnlm.network.graph import Graph
from nnlm.network.parameters import Parameters
from nnlm.runtime.runtime import Runtime
from nnlm.training.design import Design, most_epochs, sizes_for
from nnlm.training.memory import check_weights_fit
from nnlm.training.step import TrainingStep, training_chunker

FEWEST_STEPS = 200
_FIRST_GUESS = 1e6  # tokens that a run reads, before anything is timed
_GLANCE_SECONDS = 0.3  # of steps, to choose the size by
_TRIAL_SHARE, _TRIAL_SECONDS = 0.03, (1.0, 15.0)  # of the run, to count the steps by
_WARM_STEPS = 3
_MARGIN = 1.3  # on the shortest time that a message advises, since the next timing will differ
_EVALUATED_TOKENS = 2048
_MOST_VALIDATIONS, _VALIDATION_SHARE = 5, 0.03
_SAVE_SECONDS = 300  # between checkpoints, unless they would take over 1% of the time
_SAVED_BYTES_A_SECOND = 5e8
_SAVED_COPIES = 4  # of the weights: best.h5, and last.h5 with the optimizer's two moments


class Costs(NamedTuple):
    """Each is in seconds."""

    step: float
    evaluated_token: float
    save: float


@final
@dataclass(frozen=True)
class Plan:
    design: Design
    steps: int
    validations: int
    saves: int
    seconds: float  # that `train` should take
    step_seconds: float
    parameters: int

    def sections(self) -> str:
        return self.design.model() + self.design.training(self.steps, self.validations, self.saves)


@final
class Planner:
    """`tokens` has the size of each text, by its key in `data`. `corpus` is the training text, or a sample.

    `starting_seconds` pass in `train` before its first step.
    """

    def __init__(
        self,
        device: Device,
        corpus: Corpus,
        tokens: Mapping[str, int],
        minutes: float,
        starting_seconds: float,
    ) -> None:
        self._ops, self._corpus, self._tokens = Ops(device), corpus, tokens
        self._minutes, self._starting_seconds = minutes, starting_seconds
        self._schema = learn_schema([Weighted(corpus)], "none")
        self._precision: Precision = "bfloat16" if device.has("bfloat16") else "float32"

    def choose_size(self) -> Plan:
        """Go up the sizes while there is time to train them. The steps are only roughly right."""
        text, symbols = self._tokens["train"], self._schema[TOKENS].width
        smallest, *others = sizes_for(text)
        first = Design(smallest, text, symbols, min(_FIRST_GUESS, most_epochs(text) * text), self._precision)
        plan = self._timed(self._timed(first, _GLANCE_SECONDS).design, _GLANCE_SECONDS)
        for size in others:
            if plan.design.read_tokens < size.least_read:
                break
            try:
                larger = self._timed(replace(plan.design, size=size), _GLANCE_SECONDS)
            except (MemoryError, InputError):  # it does not fit
                break
            if larger.design.read_tokens < size.least_read:
                break
            plan = larger
        return plan

    def plan(self) -> Plan:
        """Choose the size, and then time it for longer, exactly as it will be trained."""
        rough, (least, most) = self.choose_size(), _TRIAL_SECONDS
        design, seconds = rough.design, min(most, max(least, _TRIAL_SHARE * rough.seconds))
        plan = replace(self._timed(design, seconds), design=design)
        if plan.steps < min(FEWEST_STEPS, self._most_steps(design)):
            shortest = plan.seconds + (FEWEST_STEPS - plan.steps) * plan.step_seconds
            raise InputError(
                f"{option('minutes', self._minutes)} is too short for a model on "
                f"{self._ops.device.description}; give {math.ceil(_MARGIN * shortest / 6) / 10:g} or more"
            )
        return plan

    def _most_steps(self, design: Design) -> int:
        return most_epochs(design.text_tokens) * math.ceil(design.text_tokens / design.step_tokens)

    def _timed(self, design: Design, trial_seconds: float) -> Plan:
        """Count the steps that fit. The plan's design is the one that suits that many."""
        gc.collect()  # the buffers of the design before
        costs, parameters = self._measure(design, trial_seconds)
        validation = self._tokens["valid"] * costs.evaluated_token + costs.save
        seconds = 60 * self._minutes
        validations = min(_MOST_VALIDATIONS, max(1, int(_VALIDATION_SHARE * seconds / validation)))
        # The check that the model learns evaluates three samples.
        other_tokens = self._tokens.get("test", 0) + 3 * _EVALUATED_TOKENS
        fixed = self._starting_seconds + validations * validation + other_tokens * costs.evaluated_token
        longest = min(seconds, self._most_steps(design) * costs.step)
        saves = validations * math.ceil(longest / validations / max(_SAVE_SECONDS, 100 * costs.save))
        fixed += (saves - validations) * costs.save
        steps = max(1, min(self._most_steps(design), int((seconds - fixed) / costs.step)))
        suited = replace(design, read_tokens=steps * design.step_tokens)
        return Plan(suited, steps, validations, saves, fixed + steps * costs.step, costs.step, parameters)

    def _measure(self, design: Design, seconds: float) -> tuple[Costs, int]:
        """Return the design's costs, and its number of parameters."""
        sections = parse_yaml(design.model() + design.training(FEWEST_STEPS, 1, 1), "the design").data
        config = load_config(sections | {"data": {"train": str(self._corpus.path)}})
        graph, settings = Graph(config.model, self._schema), config.training
        check_weights_fit(graph, settings, self._ops.device)
        parameters, examples = Parameters(self._ops, graph), graph.examples(self._corpus)
        parameters.initialize(settings.seed)
        step = TrainingStep(parameters, settings)
        with ReadAhead(training_chunker(graph, examples, settings), Position()) as chunks:

            def seconds_for(steps: int) -> float:
                start = perf_counter()
                for _ in range(steps):
                    step.step(next(chunks), next(numbers), settings.optimizer.learning_rate / 10)
                self._ops.read(step.optimizer.status)  # waits for the device
                return perf_counter() - start

            numbers = count()
            seconds_for(_WARM_STEPS)  # which compiles them
            steps = math.ceil(seconds / seconds_for(1))
            step_seconds = seconds_for(steps) / steps
        sample = Excerpts([examples], [1], _EVALUATED_TOKENS, places=16, may_cut=True)
        evaluator = Evaluator(Runtime(parameters), sample, settings.mode, evaluation_lanes(graph, sample))
        evaluator.evaluate()
        start = perf_counter()
        evaluator.evaluate()
        token_seconds = (perf_counter() - start) / int(sample.offsets[-1])
        save_seconds = 4 * _SAVED_COPIES * graph.parameter_count / _SAVED_BYTES_A_SECOND
        return Costs(step_seconds, token_seconds, save_seconds), graph.parameter_count
