"""What an evaluation finds. Field names are those of `nnlm eval --json`; a figure over no targets is None."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, final

from pydantic import TypeAdapter

from nnlm.data.corpus.schema import MASKS
from nnlm.errors import suggest
from nnlm.layers.output import Task
from nnlm.network.graph import Graph
from nnlm.report import Report


def ratio(total: float, count: float) -> float | None:
    return total / count if count else None


@dataclass(frozen=True)
class OutputReport:
    """Each kind of output has a subclass with its figures."""

    def plain(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class PerplexityReport(OutputReport):
    tokens: int
    oov: int
    log_prob: float
    perplexity: float | None
    perplexity_without_oov: float | None


@final
@dataclass(frozen=True)
class TextReport(PerplexityReport):
    ln_z_mean: float
    ln_z_std: float


@dataclass(frozen=True)
class MixtureReport(PerplexityReport):
    """These are the figures of a network mixed with an n-gram."""

    ngram_weight: float
    perplexity_neural: float | None  # None at a weight of 1, where the network is not run
    perplexity_ngram: float | None
    ngram_left_out: int  # tokens that an n-gram without <unk> cannot score, and perplexity_ngram skips


@final
class TwoNgramsReport(MixtureReport):
    """Here `perplexity_neural` is that of the n-gram in the network's place."""


@dataclass(frozen=True)
class LabelReport(OutputReport):
    targets: int
    accuracy: float | None
    error_rate: float | None


@final
@dataclass(frozen=True)
class KeywordReport(LabelReport):
    """Its targets are clips."""

    miss_rate: float | None  # of the clips with a keyword; finding another one is a miss too
    false_alarm_rate: float | None  # of the clips without


@dataclass(frozen=True)
class TranscriptReport(OutputReport):
    targets: int
    errors: int
    error_rate: float | None
    accuracy: float | None  # of whole utterances
    without_loss: int  # utterances that are too short for their transcript, or have unknown symbols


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


@final
@dataclass(frozen=True)
class RegressionReport(OutputReport):
    targets: int
    rmse: float | None
    mae: float | None


def _clauses(report: OutputReport, mode: str | None = None) -> Iterator[str]:
    """Word one output's part of the one-line summary."""
    if isinstance(report, PerplexityReport) and report.tokens:
        yield f"perplexity {report.perplexity:.2f} over {report.tokens:,} tokens{f', {mode}' if mode else ''}"
        if report.oov and report.perplexity_without_oov:
            known = report.tokens - report.oov
            yield f"{report.perplexity_without_oov:.2f} over the {known:,} without {report.oov:,} OOVs"
        if isinstance(report, TextReport):
            yield f"ln Z {report.ln_z_mean:.3f} +- {report.ln_z_std:.3f}"
        if isinstance(report, MixtureReport):
            parts = f"n-gram {report.perplexity_ngram:.2f}"
            if report.perplexity_neural is not None:
                main = "main model" if isinstance(report, TwoNgramsReport) else "network"
                parts = f"{main} {report.perplexity_neural:.2f}, {parts}"
            if report.ngram_left_out:
                parts += f" (without {report.ngram_left_out:,} tokens that it cannot score)"
            yield f"{parts} at weight {report.ngram_weight:.3f}"
    elif isinstance(report, LabelReport) and report.targets:
        rates = f"accuracy {report.accuracy:.2f}%, error rate {report.error_rate:.2f}%"
        yield f"{rates} over {report.targets:,} targets"
        if isinstance(report, KeywordReport) and report.miss_rate is not None:
            yield f"{report.miss_rate:.2f}% of keywords missed"
        if isinstance(report, KeywordReport) and report.false_alarm_rate is not None:
            yield f"false alarms in {report.false_alarm_rate:.2f}% of the clips without one"
    elif isinstance(report, TranscriptReport) and report.targets:
        yield f"error rate {report.error_rate:.2f}% over {report.targets:,} symbols"
        if isinstance(report, SpelledTranscriptReport) and report.word_error_rate is not None:
            unit = "character" if report.error_unit == "char" else report.error_unit
            yield f"{unit} error rate {report.word_error_rate:.2f}%"
        yield f"{report.accuracy:.2f}% of utterances right"
    elif isinstance(report, RegressionReport) and report.targets:
        yield f"RMSE {report.rmse:.5g}, MAE {report.mae:.5g} over {report.targets:,} targets"
    else:
        yield "no targets"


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
        masks = [name for name in MASKS if name in plain and name not in parts]
        return Evaluation(
            {name: TypeAdapter(_REPORTS[graph.task(name)]).validate_python(parts[name]) for name in parts},
            Headline(headline, plain[headline]),
            plain.get("mode"),
            plain.get("sequences"),
            {name: Evaluation.from_plain(plain[name], graph) for name in masks},
            TypeAdapter(PerWord).validate_python(plain) if "perplexity_per_word" in plain else None,
        )

    def summary(self) -> str:
        """Put all the figures in one line."""
        clauses, per_word, cache = list(_clauses(self.first, self.mode)), self.per_word, self.cache
        if per_word and per_word.perplexity_per_word:
            at = len(clauses) - isinstance(self.first, TextReport | MixtureReport)  # before their last clause
            clauses.insert(at, f"{per_word.perplexity_per_word:.2f} a word, over {per_word.words:,}")
        if cache:
            clauses.append(f"{cache.perplexity_with_cache:.2f} with a cache of {cache.cache_size:,}")
        if self.dynamic:
            clauses.append(f"{self.dynamic.perplexity_dynamic:.2f} with dynamic evaluation")
            if self.dynamic.perplexity_per_word_dynamic:
                clauses[-1] += f", {self.dynamic.perplexity_per_word_dynamic:.2f} a word"
        for name, report in list(self.outputs.items())[1:]:
            clauses.append(f"{name} ({'; '.join(_clauses(report))})")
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
