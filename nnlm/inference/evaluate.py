"""A model's figures on a corpus."""

import math
from collections.abc import Iterator
from typing import Any, Literal, final

import numpy as np
from tqdm import tqdm

from nnlm.backend.device import HostArray
from nnlm.data.chunker import Chunk, Chunker
from nnlm.data.examples import Examples
from nnlm.layers.buffers import Purpose
from nnlm.network.network import Network
from nnlm.network.parameters import Parameters

Mode = Literal["unordered", "streamed"]

_LANES, _FRAMES = 16, 32


def _perplexity(log_prob: float, tokens: float) -> float:
    return math.exp(-log_prob / tokens) if -log_prob / tokens < 700 else math.inf


@final
class _TextFigures:
    def __init__(self) -> None:
        self.tokens = self.oov = 0
        self.log_prob = self.oov_log_prob = self.ln_z = self.ln_z_squares = 0.0

    def add(self, chunk: Chunk, found: dict[str, HostArray]) -> None:
        real, oov = chunk.mask.ravel(), chunk.streams["oov"].ravel()
        self.tokens += int(real.sum())
        self.oov += int(oov.sum())
        self.log_prob += float(found["log_prob"][real].sum())
        self.oov_log_prob += float(found["log_prob"][oov].sum())
        self.ln_z += float(found["ln_z"][real].sum())
        self.ln_z_squares += float(np.square(found["ln_z"][real]).sum())

    def report(self) -> dict[str, Any]:
        mean = self.ln_z / self.tokens
        return {
            "tokens": self.tokens,
            "oov": self.oov,
            "log_prob": self.log_prob,
            "perplexity": _perplexity(self.log_prob, self.tokens),
            "perplexity_without_oov": _perplexity(self.log_prob - self.oov_log_prob, self.tokens - self.oov),
            "ln_z_mean": mean,
            "ln_z_std": math.sqrt(max(0.0, self.ln_z_squares / self.tokens - mean * mean)),
        }


@final
class Evaluator:
    """Streamed data is read on one lane, so that no figure depends on where lanes would start."""

    def __init__(
        self, parameters: Parameters, mode: Mode, lanes: int | None = None, frames: int | None = None
    ) -> None:
        self.mode = mode
        lanes = 1 if mode == "streamed" else lanes or _LANES
        self.network = Network(
            parameters, frames or max(_FRAMES, _LANES * _FRAMES // lanes), lanes, Purpose.EVALUATE
        )
        self._step = parameters.ops.record(self.network.forward, self.network.carry)

    def chunks(self, examples: Examples) -> Iterator[tuple[Chunk, dict[str, dict[str, HostArray]]]]:
        """Each chunk, with what each output found at its frames."""
        network, space = self.network, self.network.space
        chunker = Chunker(examples, lanes=space.lanes, frames=space.frames, mode=self.mode, seed=None)
        with tqdm(
            total=int(examples.offsets[-1]), unit="frame", unit_scale=True, disable=None, leave=False
        ) as bar:
            for chunk in chunker.epoch(0):
                network.load(chunk)
                self._step()
                outputs = network.graph.outputs.items()
                yield (
                    chunk,
                    {name: layer.measure(network.wirings[name], network.span) for name, layer in outputs},
                )
                bar.update(int(chunk.advance.sum()))

    def evaluate(self, examples: Examples) -> dict[str, Any]:
        """The first output's figures, with those of further outputs nested under their names."""
        figures = {name: _TextFigures() for name in self.network.graph.outputs}
        with np.errstate(all="ignore"):  # a model that has diverged gives NaN, which the caller reports
            for chunk, found in self.chunks(examples):
                for name, figure in figures.items():
                    figure.add(chunk, found[name])
        reports = {name: figure.report() for name, figure in figures.items()}
        sequences = int(np.count_nonzero(np.diff(examples.offsets)))
        return {"mode": self.mode, "sequences": sequences} | reports.pop(next(iter(reports))) | reports


def headline(report: dict[str, Any]) -> str:
    """The name of the figure that models are compared by. Lower is better."""
    return "perplexity"


def summary(report: dict[str, Any]) -> str:
    known = report["tokens"] - report["oov"]
    return (
        f"perplexity {report['perplexity']:.2f} over {report['tokens']:,} tokens, {report['mode']}; "
        f"{report['perplexity_without_oov']:.2f} over the {known:,} without {report['oov']:,} OOVs; "
        f"ln Z {report['ln_z_mean']:.3f} +- {report['ln_z_std']:.3f}"
    )
