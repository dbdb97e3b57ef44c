"""What an evaluation finds. Field names are those of `nnlm eval --json`; a figure over no targets is None."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, final

from pydantic import TypeAdapter

from nnlm.data.corpus.schema import MASKS
from nnlm.errors import suggest
from nnlm.layers.output import Task
from nnlm.network.graph import Graph
from nnlm.report import Report

_NO_TARGETS = "no targets"


@dataclass(frozen=True)
class OutputReport(ABC):
    """The figures of one output."""

    def plain(self) -> dict[str, Any]:
        return asdict(self)

    @abstractmethod
    def clauses(self, mode: str | None) -> list[str]:
        """Return its part of the one-line summary."""


@dataclass(frozen=True)
class PerplexityReport(OutputReport):
    tokens: int
    oov: int
    log_prob: float
    perplexity: float | None
    perplexity_without_oov: float | None

    @abstractmethod
    def last_clause(self) -> str: ...

    def clauses(self, mode: str | None) -> list[str]:
        if not self.tokens:
            return [_NO_TARGETS]
        clauses = [
            f"perplexity {self.perplexity:.2f} over {self.tokens:,} tokens" + (f", {mode}" if mode else "")
        ]
        if self.oov and self.perplexity_without_oov:
            known = self.tokens - self.oov
            clauses.append(f"{self.perplexity_without_oov:.2f} over the {known:,} without {self.oov:,} OOVs")
        return [*clauses, self.last_clause()]


@final
@dataclass(frozen=True)
class TextReport(PerplexityReport):
    ln_z_mean: float
    ln_z_std: float

    def last_clause(self) -> str:
        return f"ln Z {self.ln_z_mean:.3f} +- {self.ln_z_std:.3f}"


@final
@dataclass(frozen=True)
class MixtureReport(PerplexityReport):
    """These are the figures of a network mixed with an n-gram."""

    ngram_weight: float
    perplexity_neural: float | None
    perplexity_ngram: float | None
    ngram_left_out: int  # tokens that an n-gram without <unk> cannot score, and perplexity_ngram skips

    def last_clause(self) -> str:
        parts = f"network {self.perplexity_neural:.2f}, n-gram {self.perplexity_ngram:.2f}"
        if self.ngram_left_out:
            parts += f" (without {self.ngram_left_out:,} tokens that it cannot score)"
        return f"{parts} at weight {self.ngram_weight:.3f}"


@dataclass(frozen=True)
class LabelReport(OutputReport):
    targets: int
    accuracy: float | None
    error_rate: float | None

    def clauses(self, mode: str | None) -> list[str]:
        if not self.targets:
            return [_NO_TARGETS]
        return [
            f"accuracy {self.accuracy:.2f}%, error rate {self.error_rate:.2f}% over {self.targets:,} targets"
        ]


@final
@dataclass(frozen=True)
class KeywordReport(LabelReport):
    """Its targets are clips."""

    miss_rate: float | None  # of the clips with a keyword; finding another one is a miss too
    false_alarm_rate: float | None  # of the clips without

    def clauses(self, mode: str | None) -> list[str]:
        clauses = super().clauses(mode)
        if self.miss_rate is not None:
            clauses.append(f"{self.miss_rate:.2f}% of keywords missed")
        if self.false_alarm_rate is not None:
            clauses.append(f"false alarms in {self.false_alarm_rate:.2f}% of the clips without one")
        return clauses


@dataclass(frozen=True)
class TranscriptReport(OutputReport):
    targets: int
    errors: int
    error_rate: float | None
    accuracy: float | None  # of whole utterances
    without_loss: int  # utterances that are too short for their transcript, or have unknown symbols

    def clauses(self, mode: str | None) -> list[str]:
        if not self.targets:
            return [_NO_TARGETS]
        errors = f"error rate {self.error_rate:.2f}% over {self.targets:,} symbols"
        return [errors, f"{self.accuracy:.2f}% of utterances right"]


@final
@dataclass(frozen=True)
class SpelledTranscriptReport(TranscriptReport):
    """The symbols of these transcripts spell words."""

    word_error_rate: float | None
    error_unit: str = "word"  # what that rate counts, as `ErrorRules.unit_of` names it

    def plain(self) -> dict[str, Any]:
        """The two rates stand side by side, and the unit is given only if it is not the word."""
        plain = dict.fromkeys(["targets", "errors", "error_rate", "word_error_rate"]) | super().plain()
        if self.error_unit == "word":
            del plain["error_unit"]
        return plain

    def clauses(self, mode: str | None) -> list[str]:
        clauses = super().clauses(mode)
        if self.word_error_rate is not None:
            unit = "character" if self.error_unit == "char" else self.error_unit
            clauses.insert(1, f"{unit} error rate {self.word_error_rate:.2f}%")
        return clauses


@final
@dataclass(frozen=True)
class RegressionReport(OutputReport):
    targets: int
    rmse: float | None
    mae: float | None

    def clauses(self, mode: str | None) -> list[str]:
        if not self.targets:
            return [_NO_TARGETS]
        return [f"RMSE {self.rmse:.5g}, MAE {self.mae:.5g} over {self.targets:,} targets"]


@final
@dataclass(frozen=True)
class PerWord:
    """A model of characters or pieces has these too. Like tokens, words include one `</s>` a sentence."""

    words: int | None  # None for a text that is not divided into words
    perplexity_per_word: float | None


@final
@dataclass(frozen=True)
class CacheReport:
    cache_size: int
    cache_weight: float
    cache_sharpness: float
    log_prob_with_cache: float
    perplexity_with_cache: float | None


@final
@dataclass(frozen=True)
class DynamicReport:
    dynamic_rate: float
    dynamic_decay: float
    dynamic_segment: int
    log_prob_dynamic: float
    perplexity_dynamic: float | None
    perplexity_per_word_dynamic: float | None = None  # only beside a `PerWord`

    def clause(self) -> str:
        clause = f"{self.perplexity_dynamic:.2f} with dynamic evaluation"
        if self.perplexity_per_word_dynamic:
            clause += f", {self.perplexity_per_word_dynamic:.2f} a word"
        return clause


@final
@dataclass(frozen=True)
class Headline:
    """The figure that models are compared by. Lower is better."""

    name: str
    value: float | None


_REPORTS: dict[Task, Any] = {
    Task.TEXT: TextReport,
    Task.FRAME_LABELS: LabelReport,
    Task.SEQUENCE_LABEL: LabelReport,
    Task.KEYWORD: KeywordReport,
    Task.TRANSCRIPT: SpelledTranscriptReport | TranscriptReport,
    Task.VALUES: RegressionReport,
}


class _KeysAsAttributes(Report):
    """Each key is also an attribute. These are the usual ones, of which a model has those of its task."""

    tokens: int
    oov: int
    log_prob: float
    perplexity: float | None
    perplexity_without_oov: float | None
    perplexity_with_cache: float | None
    perplexity_dynamic: float | None
    perplexity_per_word: float | None
    targets: int
    accuracy: float | None
    error_rate: float | None
    word_error_rate: float | None
    rmse: float | None
    mae: float | None
    loss: float | None

    if not TYPE_CHECKING:  # or a misspelled name would pass as Any

        def __getattr__(self, name: str) -> Any:
            if name not in self:
                raise AttributeError(f"this report has no '{name}'; {suggest(name, self)}")
            return self[name]


@dataclass(frozen=True)
class Evaluation(_KeysAsAttributes):
    """A model's figures over a corpus, or over one of its masks, which has no mode or sequences."""

    outputs: Mapping[str, OutputReport]
    headline: Headline
    mode: str | None = None
    sequences: int | None = None
    masks: Mapping[str, "Evaluation"] = field(default_factory=dict)
    per_word: PerWord | None = None
    cache: CacheReport | None = None
    dynamic: DynamicReport | None = None

    @property
    def first(self) -> OutputReport:
        return next(iter(self.outputs.values()))

    def plain(self) -> dict[str, Any]:
        """Return the first output's figures, with further outputs and masks nested under their names."""
        plain: dict[str, Any] = {"mode": self.mode, "sequences": self.sequences} if self.mode else {}
        plain |= self.first.plain() | {self.headline.name: self.headline.value}
        plain |= {name: report.plain() for name, report in list(self.outputs.items())[1:]}
        plain |= self.masks
        for extra in (self.per_word, self.cache, self.dynamic):
            plain |= asdict(extra) if extra else {}
        if self.dynamic and not self.per_word:
            del plain["perplexity_per_word_dynamic"]
        return plain

    @staticmethod
    def from_plain(plain: Mapping[str, Any], graph: Graph) -> "Evaluation":
        """Read what `plain` gave for a network alone. All else is a KeyError, TypeError or ValueError."""
        first, *further = graph.outputs
        parts = {first: plain} | {name: plain[name] for name in further}
        headline = "loss" if "loss" in plain else "perplexity"
        return Evaluation(
            {name: TypeAdapter(_REPORTS[graph.task(name)]).validate_python(parts[name]) for name in parts},
            Headline(headline, plain[headline]),
            plain.get("mode"),
            plain.get("sequences"),
            {
                name: Evaluation.from_plain(plain[name], graph)
                for name in MASKS
                if name in plain.keys() - parts
            },
            TypeAdapter(PerWord).validate_python(plain) if "perplexity_per_word" in plain else None,
        )

    def summary(self) -> str:
        """Put all the figures in one line."""
        clauses = self.first.clauses(self.mode)
        if self.per_word and self.per_word.perplexity_per_word:
            clauses.insert(
                -1, f"{self.per_word.perplexity_per_word:.2f} a word, over {self.per_word.words:,}"
            )
        if self.cache:
            clauses.append(
                f"{self.cache.perplexity_with_cache:.2f} with a cache of {self.cache.cache_size:,}"
            )
        if self.dynamic:
            clauses.append(self.dynamic.clause())
        for name, report in list(self.outputs.items())[1:]:
            clauses.append(f"{name} ({'; '.join(report.clauses(None))})")
        clauses += [f"{name} ({evaluation.summary()})" for name, evaluation in self.masks.items()]
        return "; ".join(clauses)


@final
@dataclass(frozen=True, kw_only=True)
class EvaluationReport(Evaluation):
    """This is what `nnlm eval` prints and `Model.evaluate` returns."""

    data: str | None  # its path, or None for data in memory

    def plain(self) -> dict[str, Any]:
        return {"data": self.data} | super().plain()

    def summary(self) -> str:
        return f"{self.data or 'the data'}: {super().summary()}"
