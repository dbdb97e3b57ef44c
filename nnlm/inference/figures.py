"""What is reported about one output, summed over some frames."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from typing import Any, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.schema import TOKENS, StreamSpec
from nnlm.layers.output import Output
from nnlm.layers.regression import Regression

Frames = Mapping[
    str, HostArray
]  # a chunk's streams and an output's findings, a row for each frame that counts


def _ratio(total: float, count: float) -> float | None:
    return total / count if count else None


def _perplexity(log_prob: float, tokens: float) -> float | None:
    return (math.inf if -log_prob / tokens > 700 else math.exp(-log_prob / tokens)) if tokens else None


class Figures(ABC):
    def __init__(self, output: Output, target: StreamSpec) -> None:
        self.output, self.target = output, target
        self.sums: dict[str, Any] = Counter()
        self.loss = 0.0  # weighted, as in training
        self.count = 0

    def add_sums(self, **terms: HostArray) -> None:
        for name, values in terms.items():
            self.sums[name] += values.sum().item()

    def add_losses(self, frames: Frames, losses: HostArray, counted: HostArray) -> None:
        weights = frames[self.output.error_weights] if self.output.error_weights else 1
        self.loss += self.output.weight * float((losses * weights).sum(where=counted))
        self.count += int(counted.sum())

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
            "perplexity": _perplexity(sums["log_prob"], tokens),
            "perplexity_without_oov": _perplexity(sums["known"], tokens - sums["oov"]),
            "ln_z_mean": mean,
            "ln_z_std": math.sqrt(max(0.0, sums["squares"] / max(tokens, 1) - mean * mean)),
        }


@final
class LabelFigures(Figures):
    def add(self, frames: Frames) -> None:
        log_probs, targets = frames["log_probs"], frames["target"]
        losses = -np.take_along_axis(log_probs, targets[:, None], 1).astype(np.float64)
        self.add_losses(frames, losses, targets[:, None] >= 0)
        self.add_sums(correct=log_probs.argmax(axis=1) == targets)

    def report(self) -> dict[str, Any]:
        correct, count = self.sums["correct"], self.count
        errors = _ratio(100 * (count - correct), count)
        return {"targets": count, "accuracy": _ratio(100 * correct, count), "error_rate": errors}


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


def figures_for(output: Output, target: StreamSpec) -> Figures:
    if isinstance(output, Regression):
        return RegressionFigures(output, target)
    return (TextFigures if output.stream == TOKENS else LabelFigures)(output, target)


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
        line += f"ln Z {report['ln_z_mean']:.3f} +- {report['ln_z_std']:.3f}"
    elif "rmse" in report:
        line = f"RMSE {report['rmse']:.5g}, MAE {report['mae']:.5g} over {report['targets']:,} targets"
    else:
        line = f"accuracy {report['accuracy']:.2f}%, error rate {report['error_rate']:.2f}%"
        line += f" over {report['targets']:,} targets"
    nested = [f"{name} ({summary(part)})" for name, part in report.items() if isinstance(part, dict)]
    return "; ".join([line, *nested])
