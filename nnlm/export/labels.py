"""Which of a detector's labels make up the one probability that a file for another program gives."""

from typing import NamedTuple, final

from nnlm.data.corpus.schema import FEATURES
from nnlm.detection.stream import WITHOUT_LABELS
from nnlm.errors import InputError, option, suggest
from nnlm.formats.text import as_one_word
from nnlm.network.graph import Graph
from nnlm.requests.inference import EventOptions, ExportRequest


@final
class ChosenLabels(NamedTuple):
    output: str
    names: list[str]
    columns: list[int]  # of that output; their probabilities add up


def choose_labels(graph: Graph, request: ExportRequest) -> ChosenLabels:
    """Without a choice, there must be just one label beside the background."""
    labelling = {
        name: list(map(as_one_word, layer.symbols(graph.schema) or graph.schema[layer.stream].symbols))
        for name, layer in graph.outputs.items()
        if graph.task(name) not in WITHOUT_LABELS
    }
    if not labelling or FEATURES not in graph.needs.inputs:
        raise InputError(
            f"{option('format', request.format)} is for a detector, which reads features and has a softmax "
            "over labels; train one on a corpus from `nnlm prepare audio --regions`"
        )
    given = [request.label] if isinstance(request.label, str) else request.label
    names, background = list(dict.fromkeys(map(as_one_word, given))), str(EventOptions().background)
    sought = names[0] if names else background
    output = next((name for name in labelling if sought in labelling[name]), next(iter(labelling)))
    symbols = labelling[output]
    if not names:
        names = [symbol for symbol in symbols if symbol != background]
        if len(names) > 1:
            raise InputError(
                f"the file gives one probability, and the model has the labels {', '.join(names):.200}; "
                f"give {option('label')} with one or more of them"
            )
    for name in (name for name in names if name not in symbols):
        raise InputError(f"{option('label')}: the model has no label '{name}'; {suggest(name, symbols):.200}")
    if len(names) in (0, len(symbols)):
        raise InputError(f"no label is left to tell apart from {', '.join(symbols):.200}")
    return ChosenLabels(output, names, [symbols.index(name) for name in names])
