"""Summing up one output, a chunk at a time, into its report."""

import math
import re
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.batching.chunker import Chunk
from nnlm.data.batching.examples import Transcripts
from nnlm.data.corpus.schema import Schema, StreamSpec
from nnlm.data.text.units import SPACE, UNSPACED
from nnlm.formats.labels import NO_LABEL
from nnlm.layers.output import Output, Task
from nnlm.layers.softmax import collapse, distribution
from nnlm.metrics.errors import ErrorRules, edit_errors
from nnlm.metrics.reports import (
    KeywordReport,
    LabelReport,
    OutputReport,
    RegressionReport,
    SpelledTranscriptReport,
    TextReport,
    TranscriptReport,
    ratio,
)
from nnlm.requests.shared import ErrorOptions
from nnlm.runtime.outputs import Outputs

_THRESHOLD = math.log(0.5)
_TOO_EARLY = -1e30  # for each frame, so that the last frame of a short clip is its best


def prior(output: Output, schema: Schema, sample: Mapping[str, HostArray]) -> HostArray:
    """Predict one frame without any input: by how often each symbol occurs, or by the mean of each number.

    `sample` has the streams of some training frames.
    """
    targets = sample[output.target_key]
    if output.task(schema) is Task.VALUES:
        centre = np.median if output.type == "mae" else np.mean
        known = (column[~np.isnan(column)] for column in targets.astype(np.float64).T)
        return np.array([centre(column) if len(column) else 0 for column in known])
    shares = distribution(schema[output.stream].counts)
    if output.error_weights and output.task(schema) is not Task.TRANSCRIPT:
        # A class whose errors weigh more is as good as a commoner one.
        labels, weights = targets[targets >= 0], sample[output.error_weights].ravel()[targets >= 0]
        if weights.any():
            totals, seen = (np.bincount(labels, each, len(shares)) for each in (weights, None))
            shares = shares * np.where(totals > 0, totals / np.maximum(seen, 1), weights.mean())
    log_probs = np.log(shares / shares.sum())
    # Summed over all alignments, blanks cost next to nothing.
    return np.append(0, log_probs) if output.task(schema) is Task.TRANSCRIPT else log_probs


@final
class PriorOutputs:
    """It stands in for a network's outputs on a chunk, with the same prediction at every frame."""

    def __init__(self, prediction: HostArray, chunk: Chunk) -> None:
        self._prediction = prediction
        self.predictions = np.broadcast_to(prediction, (chunk.position.size, len(prediction)))
        self.ln_z = np.zeros(chunk.position.size)

    def log_probs(self, rows: HostArray, symbols: HostArray) -> HostArray:
        return np.asarray(self._prediction[symbols])

    def transcript_losses(self, targets: HostArray) -> tuple[HostArray, HostArray]:
        labels = targets.ravel()
        return -self._prediction[np.maximum(labels, 0)], labels >= 0


def perplexity(log_prob: float, tokens: float) -> float | None:
    if not tokens:
        return None
    return math.inf if -log_prob / tokens > 700 else math.exp(-log_prob / tokens)


@final
class Frames:
    """The rows of a chunk that count."""

    def __init__(self, chunk: Chunk, counted: HostArray) -> None:
        self.chunk, self.rows = chunk, np.flatnonzero(counted)

    @property
    def sequence(self) -> HostArray:
        return self.chunk.sequence.ravel()[self.rows]

    @property
    def position(self) -> HostArray:
        return self.chunk.position.ravel()[self.rows]

    def stream(self, name: str) -> HostArray:
        values = self.chunk.streams[name]
        return values.reshape(-1, *values.shape[2:])[self.rows]


class Figures(ABC):
    """It keeps the running sums of one output. Each kind of output has a subclass."""

    def __init__(self, output: Output, target: StreamSpec) -> None:
        self.output, self.target = output, target
        self.sums: dict[str, Any] = Counter()
        self.loss = 0.0  # weighted, as in training
        self.count = 0

    def add_sums(self, **terms: HostArray | np.bool_) -> None:
        for name, values in terms.items():
            self.sums[name] += values.sum().item()

    def add_losses(self, frames: Frames, losses: HostArray, counted: HostArray) -> None:
        """`losses` and `counted` are [rows, 1], or have a column for each of the output's."""
        weights = frames.stream(self.output.error_weights) if self.output.error_weights else 1
        self.loss += self.output.weight * float((losses.astype(np.float64) * weights).sum(where=counted))
        self.count += int(counted.sum())

    def finish(self, sequences: Iterable[int]) -> None:  # noqa: B027  (most figures need nothing here)
        """These sequences have no more frames."""

    @abstractmethod
    def add(self, found: Outputs | PriorOutputs, frames: Frames) -> None: ...

    @abstractmethod
    def report(self) -> OutputReport: ...


@final
class TextFigures(Figures):
    def add(self, found: Outputs | PriorOutputs, frames: Frames) -> None:
        log_prob = found.log_probs(frames.rows, frames.stream(self.output.target_key))
        ln_z, oov = found.ln_z[frames.rows], frames.stream("oov")
        self.add_losses(frames, -log_prob[:, None], np.ones((len(oov), 1), bool))
        self.add_sums(oov=oov, log_prob=log_prob, known=log_prob[~oov], ln_z=ln_z, squares=ln_z * ln_z)

    def report(self) -> TextReport:
        sums, tokens = self.sums, self.count
        mean = sums["ln_z"] / max(tokens, 1)
        return TextReport(
            tokens=tokens,
            oov=sums["oov"],
            log_prob=sums["log_prob"],
            perplexity=perplexity(sums["log_prob"], tokens),
            perplexity_without_oov=perplexity(sums["known"], tokens - sums["oov"]),
            ln_z_mean=mean,
            ln_z_std=math.sqrt(max(0.0, sums["squares"] / max(tokens, 1) - mean * mean)),
        )


class LabelFigures(Figures):
    def add(self, found: Outputs | PriorOutputs, frames: Frames) -> None:
        log_probs, targets = found.predictions[frames.rows], frames.stream(self.output.target_key)
        self.add_losses(frames, -np.take_along_axis(log_probs, targets[:, None], 1), targets[:, None] >= 0)
        self.judge(log_probs, targets, frames.sequence)

    def judge(self, log_probs: HostArray, targets: HostArray, sequences: HostArray) -> None:
        self.add_sums(correct=log_probs.argmax(axis=1) == targets, judged=targets >= 0)

    def report(self) -> LabelReport:
        correct, count = self.sums["correct"], self.sums["judged"]
        return LabelReport(count, ratio(100 * correct, count), ratio(100 * (count - correct), count))


@final
class SequenceLabelFigures(LabelFigures):
    """A sequence's class is the one with the highest mean log-posterior."""

    def __init__(self, output: Output, target: StreamSpec) -> None:
        super().__init__(output, target)
        self._open: dict[int, tuple[int, HostArray]] = {}  # by sequence: its label and summed log-posteriors

    def judge(self, log_probs: HostArray, targets: HostArray, sequences: HostArray) -> None:
        for sequence in np.unique(sequences[targets >= 0]).tolist():
            rows = sequences == sequence
            label, total = self._open.get(sequence, (targets[rows][0], 0))
            self._open[sequence] = label, total + log_probs[rows].sum(axis=0, dtype=np.float64)

    def finish(self, sequences: Iterable[int]) -> None:
        for label, total in filter(None, (self._open.pop(sequence, None) for sequence in sequences)):
            self.add_sums(correct=total.argmax() == label, judged=np.True_)


def spotted(peaks: HostArray, none: int) -> int:
    """Return the keyword with the highest peak, if that is over one half; otherwise the class `none`.

    `peaks` are each class's highest log-posterior in the clip.
    """
    keywords = peaks.copy()
    keywords[none] = -math.inf
    return int(keywords.argmax()) if keywords.max() > _THRESHOLD else none


class _Choice(NamedTuple):
    score: float  # by which it was chosen
    frame: int
    loss: float  # times the frame's error weight


@final
class PooledClip:
    """It follows a clip as its frames come, and chooses among them as `Ops.pool_targets` does."""

    def __init__(self, label: int, none: int, earliest: int) -> None:
        self.label, self._none, self._earliest = label, none, earliest
        self.peaks: HostArray = np.array(-math.inf)
        self._choices: dict[str, _Choice] = {}

    def add(self, frames: HostArray, log_probs: HostArray, weights: HostArray) -> None:
        self.peaks = np.maximum(self.peaks, log_probs.max(axis=0))
        own, allowed = log_probs[:, self.label], [self.label, self._none]
        if self.label != self._none:
            timely = np.where(frames < self._earliest, _TOO_EARLY * (self._earliest - frames), own)
            self._choose("best", frames, timely, -own * weights)
        if (rivals := np.delete(log_probs, allowed, axis=1)).size:
            self._choose("worst", frames, rivals.max(axis=1), -log_probs[:, allowed].max(axis=1) * weights)

    def _choose(self, role: str, frames: HostArray, scores: HostArray, losses: HostArray) -> None:
        at = int(scores.argmax())
        if role not in self._choices or scores[at] > self._choices[role].score:
            self._choices[role] = _Choice(float(scores[at]), int(frames[at]), float(losses[at]))

    def losses(self) -> list[float]:
        """Return a loss for each chosen frame. One that is both the best and the worst counts as the best."""
        chosen = (self._choices[role] for role in ("worst", "best") if role in self._choices)
        return list({each.frame: each.loss for each in chosen}.values())


@final
class KeywordFigures(Figures):
    """A clip may come in several chunks. `cut_from` gives the recording of each clip of a long negative.

    The rates count such a recording once, or its many easy clips would hide the errors on all others.
    """

    def __init__(self, output: Output, target: StreamSpec, cut_from: Mapping[int, int] = {}) -> None:
        super().__init__(output, target)
        self._none, self._pooling = target.symbols.index(NO_LABEL), output.pooling()
        self._open: dict[int, PooledClip] = {}
        self._cut_from, self._has_alarm = cut_from, defaultdict[int, bool](bool)  # by recording

    def add(self, found: Outputs | PriorOutputs, frames: Frames) -> None:
        log_probs, targets = found.predictions[frames.rows], frames.stream(self.output.target_key)
        unpooled = (targets == self._none) & self._pooling.all_negatives
        self.add_losses(frames, -log_probs[:, [self._none]], unpooled[:, None])
        sequences, positions, named = frames.sequence, frames.position, self.output.error_weights
        weights = frames.stream(named).ravel() if named else np.ones(len(targets))
        for sequence in np.unique(sequences[targets >= 0]).tolist():
            rows = np.flatnonzero(sequences == sequence)
            if sequence not in self._open:
                self._open[sequence] = PooledClip(int(targets[rows[0]]), self._none, self._pooling.earliest)
            self._open[sequence].add(positions[rows], log_probs[rows], weights[rows])

    def finish(self, sequences: Iterable[int]) -> None:
        for sequence in filter(self._open.__contains__, sequences):
            clip = self._open.pop(sequence)
            if clip.label != self._none or not self._pooling.all_negatives:
                self.loss += self.output.weight * sum(clip.losses())
                self.count += len(clip.losses())
            is_wrong = spotted(clip.peaks, self._none) != clip.label
            if sequence in self._cut_from:
                self._has_alarm[self._cut_from[sequence]] |= is_wrong
            else:
                kind = "negative" if clip.label == self._none else "keyword"
                self.sums[f"{kind}s"] += 1
                self.sums[f"{kind}_errors"] += is_wrong

    def report(self) -> KeywordReport:
        sums = self.sums
        negatives = sums["negatives"] + len(self._has_alarm)
        alarms = sums["negative_errors"] + sum(self._has_alarm.values())
        clips, errors = sums["keywords"] + negatives, sums["keyword_errors"] + alarms
        return KeywordReport(
            targets=clips,
            accuracy=ratio(100 * (clips - errors), clips),
            error_rate=ratio(100 * errors, clips),
            miss_rate=ratio(100 * sums["keyword_errors"], sums["keywords"]),
            false_alarm_rate=ratio(100 * alarms, negatives),
        )


def _spellings(options: ErrorOptions) -> re.Pattern[str]:
    """Find the words to ignore in text without spaces, though not in the middle of a Latin word."""
    patterns = (
        f"(?<![a-zA-Z]){word}(?![a-zA-Z])" if word.isascii() and word.isalpha() else re.escape(word)
        for word in sorted(options.ignore, key=len, reverse=True)
    )
    return re.compile("|".join(patterns), re.IGNORECASE if options.fold_case else re.NOFLAG)


@final
class TranscriptFigures(Figures):
    """Each chunk holds whole utterances. Without references, there is only the loss."""

    def __init__(
        self, output: Output, target: StreamSpec, references: Transcripts | None, rules: ErrorRules
    ) -> None:
        super().__init__(output, target)
        self._rules = rules
        self._references, self._symbols = references, target.symbols
        self._units, self._ignored = target.transcript_units, _spellings(rules.options)
        self._seen: set[str] = set()  # the references' units, which tell what the rate is called

    def add(self, found: Outputs | PriorOutputs, frames: Frames) -> None:
        losses, counts = found.transcript_losses(frames.chunk.streams[self.output.target_key])
        losses, counts = losses[frames.rows], counts[frames.rows]
        self.add_losses(frames, losses[:, None], counts[:, None])
        if not self._references:
            return
        best, sequences = found.predictions.argmax(axis=1)[frames.rows], frames.sequence
        for sequence in np.unique(sequences).tolist():
            if (reference := self._references.symbols(sequence)) is None:
                continue
            rows = sequences == sequence
            guess = [self._symbols[index] for index in collapse(best[rows])]
            self._judge(reference, guess)
            self.add_sums(without_loss=~counts[rows][:1])

    def _judge(self, reference: Sequence[str], guess: Sequence[str]) -> None:
        truth, said = (self._rules.units(self._words(each)) for each in (reference, guess))
        self._compare("word", truth, said)
        self._seen.update(truth)
        if self._units.kind == "words":  # the symbols are words, so the rules hold for them too
            reference, guess = (self._rules.units(each, "word") for each in (reference, guess))
        elif self._units.kind == UNSPACED:
            reference, guess = (self._rules.units(self._words(each), "char") for each in (reference, guess))
        self._compare("symbol", reference, guess)
        wrong = guess != reference if self._rules.is_plain else said != truth
        self.add_sums(judged=np.True_, wrong=np.bool_(wrong))

    def _words(self, symbols: Sequence[str]) -> list[str]:
        words = self._units.words(symbols)
        is_unspaced = self._units.kind in ("chars", UNSPACED) and SPACE not in self._symbols
        if self._rules.options.ignore and is_unspaced:
            return [rest for word in words if (rest := self._ignored.sub("", word))]
        return words

    def _compare(self, unit: str, reference: Sequence[str], guess: Sequence[str]) -> None:
        self.sums[f"{unit}s"] += len(reference)
        self.sums[f"{unit}_errors"] += edit_errors(reference, guess)

    def report(self) -> TranscriptReport:
        sums = self.sums
        report = TranscriptReport(
            targets=sums["symbols"],
            errors=sums["symbol_errors"],
            error_rate=ratio(100 * sums["symbol_errors"], sums["symbols"]),
            accuracy=ratio(100 * (sums["judged"] - sums["wrong"]), sums["judged"]),
            without_loss=sums["without_loss"],
        )
        kind, unit = self._units.kind, self._rules.unit_of(self._seen)
        asked = self._rules.options.error_unit
        if (kind == UNSPACED and asked != "char") or (kind == "words" and unit == "word"):
            return report  # the symbols are the right unit
        rate = ratio(100 * sums["word_errors"], sums["words"])
        return SpelledTranscriptReport(**report.plain(), word_error_rate=rate, error_unit=unit)


@final
class RegressionFigures(Figures):
    def add(self, found: Outputs | PriorOutputs, frames: Frames) -> None:
        targets = frames.stream(self.output.target_key).astype(np.float64)
        counted = ~np.isnan(targets)
        differences = np.where(counted, np.abs(found.predictions[frames.rows] - targets), 0)
        self.add_losses(frames, self.output.value_losses(differences, self.target), counted)
        errors = differences if self.target.scale is None else differences * self.target.scale
        self.add_sums(squares=errors * errors, absolute=errors)

    def report(self) -> RegressionReport:
        rmse = math.sqrt(self.sums["squares"] / self.count) if self.count else None
        return RegressionReport(self.count, rmse, ratio(self.sums["absolute"], self.count))


_FIGURES: dict[Task, type[Figures]] = {
    Task.TEXT: TextFigures,
    Task.FRAME_LABELS: LabelFigures,
    Task.SEQUENCE_LABEL: SequenceLabelFigures,
    Task.VALUES: RegressionFigures,
}


def figures_for(
    output: Output,
    schema: Schema,
    references: Transcripts | None = None,
    rules: ErrorRules | None = None,
    cut_from: Mapping[int, int] = {},
) -> Figures:
    target = schema[output.stream]
    if (task := output.task(schema)) is Task.TRANSCRIPT:
        return TranscriptFigures(output, target, references, rules or ErrorRules(ErrorOptions()))
    if task is Task.KEYWORD:
        return KeywordFigures(output, target, cut_from)
    return _FIGURES[task](output, target)
