"""A model's figures on a corpus."""

from collections import defaultdict
from typing import Any, final

import numpy as np

from nnlm.data.batching.aligned import AlignedExamples
from nnlm.data.batching.examples import Examples
from nnlm.data.corpus.schema import MASKS
from nnlm.metrics.figures import Figures, TextFigures, figures_for
from nnlm.network.flatten import model_error
from nnlm.network.graph import Graph
from nnlm.runtime.runner import Runner


def check_output_names(graph: Graph) -> None:
    """Further outputs' figures nest under their names, beside those of the first."""
    first, *others = graph.outputs
    figures = figures_for(graph.outputs[first], graph.schema[graph.outputs[first].stream]).report()
    for name in others:
        if name in ("data", "step", "mode", "sequences", "loss", "tokens", "perplexity", *MASKS, *figures):
            raise model_error(name, "reports use this name for something else; choose another")


def _report(figures: dict[str, Figures]) -> dict[str, Any]:
    """The first output's figures, with those of further outputs nested under their names."""
    (_, first), *others = figures.items()
    report = first.report()
    if not all(isinstance(each, TextFigures) and not each.output.error_weights for each in figures.values()):
        count = sum(each.count for each in figures.values())
        report["loss"] = sum(each.loss for each in figures.values()) / count if count else None
    return report | {name: each.report() for name, each in others}


@final
class Evaluator(Runner):
    chunk_frames = 1024  # it keeps few numbers a frame, so it can afford chunks that need less Python

    def evaluate(self, examples: Examples) -> dict[str, Any]:
        """The figures over all frames, with those of each mask nested under its name."""
        outputs, schema = self.graph.outputs, self.graph.schema
        references = examples.transcripts if isinstance(examples, AlignedExamples) else {}
        left = np.diff(examples.offsets)
        figures: dict[str, dict[str, Figures]] = defaultdict(
            lambda: {
                name: figures_for(output, schema[output.stream], references.get(output.stream))
                for name, output in outputs.items()
            }
        )
        with np.errstate(all="ignore"):  # a model that has diverged gives NaN, which the caller reports
            for chunk, found in self.chunks(examples):
                streams = {name: rows.reshape(-1, *rows.shape[2:]) for name, rows in chunk.streams.items()}
                scored = chunk.position.ravel() >= self.graph.warmup
                masks = {"": scored} | {name: scored & streams[name] for name in MASKS if name in streams}
                sequences, counts = np.unique(chunk.sequence[chunk.mask], return_counts=True)
                left[sequences] -= counts
                for name, output in outputs.items():
                    frames = found[name] | {
                        "target": streams[output.target_key],
                        "sequence": chunk.sequence.ravel(),
                    }
                    frames |= {key: streams[key] for key in ("oov", output.error_weights) if key in streams}
                    for mask, rows in masks.items():
                        figures[mask][name].add({key: values[rows] for key, values in frames.items()})
                        figures[mask][name].finish(sequences[left[sequences] == 0].tolist())
        overall = {
            "mode": self.mode,
            "sequences": int(np.count_nonzero(np.diff(examples.offsets))),
        } | _report(figures.pop(""))
        return overall | {mask: _report(each) for mask, each in figures.items()}
