"""What is reported about one output, summed over some frames."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.batching.transcripts import Transcripts
from nnlm.data.corpus.schema import TOKENS, StreamSpec
from nnlm.data.text.units import SPACE, spell
from nnlm.layers.ctc import Ctc, collapse
from nnlm.layers.output import Output
from nnlm.layers.regression import Regression

Frames = Mapping[
    str, HostArray
]  # a chunk's streams and an output's findings, a row for each frame that counts


def _ratio(total: float, count: float) -> float | None:
    return total / count if count else None


def perplexity(log_prob: float, tokens: float) -> float | None:
    return (math.inf if -log_prob / tokens > 700 else math.exp(-log_prob / tokens)) if tokens else None


class Figures(ABC):
    def __init__(self, output: Output, target: StreamSpec) -> None:
        self.output, self.target = output, target
        self.sums: dict[str, Any] = Counter()
        self.loss = 0.0  # weighted, as in training
        self.count = 0

    def add_sums(self, **terms: HostArray | np.bool_) -> None:
        for name, values in terms.items():
            self.sums[name] += values.sum().item()

    def add_losses(self, frames: Frames, losses: HostArray, counted: HostArray) -> None:
        weights = frames[self.output.error_weights] if self.output.error_weights else 1
        self.loss += self.output.weight * float((losses * weights).sum(where=counted))
        self.count += int(counted.sum())

    def finish(self, sequences: Iterable[int]) -> None:  # noqa: B027  (most figures need nothing here)
        """These sequences have no more frames."""

    @abstractmethod
    def add(self, frames: Frames) -> None: ...

    @abstractmethod
    def report(self) -> dict[str, Any]: ...


@final
class TextFigures(Figures):
    def add(self, frames: Frames) -> None:
        log_prob, ln_z, oov = frames["log_prob"], frames["ln_z"], frames["oov"]
        self.add_losses(frames, -log_prob[:, None], np.ones((len(oov), 1), bool))
        self.add_sums(oov=oov, log_prob=log_prob, known=log_prob[~oov], ln_z=ln_z, squares=ln_z * ln_z)

    def report(self) -> dict[str, Any]:
        sums, tokens = self.sums, self.count
        mean = sums["ln_z"] / max(tokens, 1)
        return {
            "tokens": tokens,
            "oov": sums["oov"],
            "log_prob": sums["log_prob"],
            "perplexity": perplexity(sums["log_prob"], tokens),
            "perplexity_without_oov": perplexity(sums["known"], tokens - sums["oov"]),
            "ln_z_mean": mean,
            "ln_z_std": math.sqrt(max(0.0, sums["squares"] / max(tokens, 1) - mean * mean)),
        }


class LabelFigures(Figures):
    def add(self, frames: Frames) -> None:
        log_probs, targets = frames["log_probs"], frames["target"]
        losses = -np.take_along_axis(log_probs, targets[:, None], 1).astype(np.float64)
        self.add_losses(frames, losses, targets[:, None] >= 0)
        self.judge(frames)

    def judge(self, frames: Frames) -> None:
        self.add_sums(
            correct=frames["log_probs"].argmax(axis=1) == frames["target"], judged=frames["target"] >= 0
        )

    def report(self) -> dict[str, Any]:
        correct, count = self.sums["correct"], self.sums["judged"]
        errors = _ratio(100 * (count - correct), count)
        return {"targets": count, "accuracy": _ratio(100 * correct, count), "error_rate": errors}


@final
class UtteranceFigures(LabelFigures):
    """An utterance's class is the one with the highest mean log-posterior."""

    def __init__(self, output: Output, target: StreamSpec) -> None:
        super().__init__(output, target)
        self._open: dict[int, tuple[int, HostArray]] = {}  # by sequence: its label and summed log-posteriors

    def judge(self, frames: Frames) -> None:
        for sequence in np.unique(frames["sequence"][frames["target"] >= 0]).tolist():
            rows = frames["sequence"] == sequence
            label, total = self._open.get(sequence, (frames["target"][rows][0], 0))
            self._open[sequence] = label, total + frames["log_probs"][rows].sum(axis=0, dtype=np.float64)

    def finish(self, sequences: Iterable[int]) -> None:
        for label, total in filter(None, (self._open.pop(sequence, None) for sequence in sequences)):
            self.add_sums(correct=total.argmax() == label, judged=np.True_)


@final
class TranscriptFigures(Figures):
    """Each chunk holds whole utterances."""

    def __init__(self, output: Output, target: StreamSpec, references: Transcripts | None) -> None:
        super().__init__(output, target)
        self._references, self._names = references, target.symbols
        self._characters = SPACE in self._names

    def add(self, frames: Frames) -> None:
        from kaldialign import edit_distance

        assert self._references
        self.add_losses(frames, frames["loss"][:, None].astype(np.float64), frames["counts"][:, None])
        best = frames["log_probs"].argmax(axis=1)
        for sequence in np.unique(frames["sequence"]).tolist():
            if (reference := self._references.symbols(sequence)) is None:
                continue
            rows = frames["sequence"] == sequence
            found = [self._names[index] for index in collapse(best[rows])]
            pairs = {"symbol": (reference, found), "word": (spell(reference, True), spell(found, True))}
            for unit in ("symbol", "word") if self._characters else ("symbol",):
                truth, guess = pairs[unit]
                self.sums[f"{unit}s"] += len(truth)
                self.sums[f"{unit}_errors"] += edit_distance(truth, guess)["total"] if truth else len(guess)
            self.add_sums(
                judged=np.True_, wrong=np.bool_(found != reference), without_loss=~frames["counts"][rows][:1]
            )

    def report(self) -> dict[str, Any]:
        sums = self.sums
        words = (
            {"word_error_rate": _ratio(100 * sums["word_errors"], sums["words"])} if self._characters else {}
        )
        return {
            "targets": sums["symbols"],
            "errors": sums["symbol_errors"],
            "error_rate": _ratio(100 * sums["symbol_errors"], sums["symbols"]),
            **words,
            "accuracy": _ratio(100 * (sums["judged"] - sums["wrong"]), sums["judged"]),
            "without_loss": sums["without_loss"],
        }


@final
class RegressionFigures(Figures):
    def add(self, frames: Frames) -> None:
        assert isinstance(self.output, Regression)
        counted = ~np.isnan(frames["target"])
        difference = np.where(counted, np.abs(frames["outputs"] - frames["target"].astype(np.float64)), 0)
        scaled = difference * self.output.units(self.target)
        self.add_losses(frames, scaled * scaled if self.output.type == "mse" else scaled, counted)
        errors = difference if self.target.scale is None else difference * self.target.scale
        self.add_sums(squares=errors * errors, absolute=errors)

    def report(self) -> dict[str, Any]:
        rmse = math.sqrt(self.sums["squares"] / self.count) if self.count else None
        return {"targets": self.count, "rmse": rmse, "mae": _ratio(self.sums["absolute"], self.count)}


def figures_for(output: Output, target: StreamSpec, references: Transcripts | None = None) -> Figures:
    if isinstance(output, Regression):
        return RegressionFigures(output, target)
    if isinstance(output, Ctc):
        return TranscriptFigures(output, target, references)
    if output.stream == TOKENS:
        return TextFigures(output, target)
    return (UtteranceFigures if target.per_sequence else LabelFigures)(output, target)


def headline(report: Mapping[str, Any]) -> str:
    """The name of the figure that models are compared by. Lower is better."""
    return "loss" if "loss" in report else "perplexity"


def summary(report: Mapping[str, Any]) -> str:
    """A report in one line."""
    if not report.get("tokens", report.get("targets")):
        line = "no targets"
    elif "perplexity" in report:
        mode = f", {report['mode']}" if "mode" in report else ""
        line = f"perplexity {report['perplexity']:.2f} over {report['tokens']:,} tokens{mode}; "
        if report["oov"] and report["perplexity_without_oov"]:
            known = report["tokens"] - report["oov"]
            line += (
                f"{report['perplexity_without_oov']:.2f} over the {known:,} without {report['oov']:,} OOVs; "
            )
        if "perplexity_per_word" in report:
            line += f"{report['perplexity_per_word']:.2f} a word, over {report['words']:,}; "
        if "ngram_weight" in report:
            line += f"network {report['perplexity_neural']:.2f}, n-gram {report['perplexity_ngram']:.2f}"
            line += f" at weight {report['ngram_weight']:.3f}"
        else:
            line += f"ln Z {report['ln_z_mean']:.3f} +- {report['ln_z_std']:.3f}"
        if "perplexity_with_cache" in report:
            line += f"; {report['perplexity_with_cache']:.2f} with a cache of {report['cache_size']:,}"
    elif "errors" in report:
        line = f"error rate {report['error_rate']:.2f}% over {report['targets']:,} symbols; "
        if report.get("word_error_rate") is not None:
            line += f"word error rate {report['word_error_rate']:.2f}%; "
        line += f"{report['accuracy']:.2f}% of utterances right"
    elif "rmse" in report:
        line = f"RMSE {report['rmse']:.5g}, MAE {report['mae']:.5g} over {report['targets']:,} targets"
    else:
        line = f"accuracy {report['accuracy']:.2f}%, error rate {report['error_rate']:.2f}%"
        line += f" over {report['targets']:,} targets"
    nested = [f"{name} ({summary(part)})" for name, part in report.items() if isinstance(part, dict)]
    return "; ".join([line, *nested])
