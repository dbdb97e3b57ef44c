"""Starting a run from another's model: `init_from`."""

import hashlib
import logging
from collections.abc import Iterator
from dataclasses import replace

from nnlm.backend.device import HostArray
from nnlm.data.batching.examples import TextExamples
from nnlm.data.corpus.reader import Corpus
from nnlm.data.corpus.schema import TOKENS, Schema, StreamSpec
from nnlm.data.text.vocabulary import Vocabulary
from nnlm.errors import InputError
from nnlm.network.checkpoint import Checkpoint
from nnlm.network.graph import Graph
from nnlm.network.parameters import initial_values

log = logging.getLogger(__name__)


def _covers(old: StreamSpec, new: StreamSpec) -> bool:
    if old.symbolic and new.symbolic:
        return set(new.vocabulary or range(new.width)) <= set(old.vocabulary or range(old.width))
    return (old.symbolic, old.width) == (new.symbolic, new.width)


def inherit_schema(source: Graph, new: Schema, corpus: Corpus) -> Schema:
    """The weights need the old ids and units. Counts, for noise and priors, are the new data's."""
    old, schema = source.schema, dict(new)
    for name in old.keys() & new.keys():
        spec, counts = old[name], old[name].counts
        if name not in (TOKENS, *source.needs.inputs) and not _covers(spec, new[name]):
            continue  # other targets, for a new output layer
        if name == TOKENS:
            counts = TextExamples(corpus, Vocabulary(spec.vocabulary or ())).counts()
        elif spec.symbolic and (spec.width, spec.vocabulary) == (new[name].width, new[name].vocabulary):
            counts = new[name].counts
        schema[name] = replace(
            spec, counts=counts, missing=new[name].missing, per_sequence=new[name].per_sequence
        )
    return schema


def weights_digest(checkpoint: Checkpoint) -> str:
    digest = hashlib.sha256()
    for _, values in sorted(checkpoint.parameters.items()):
        digest.update(values.tobytes())
    return digest.hexdigest()


def check_fit(source: Checkpoint, graph: Graph) -> None:
    shared = [name for name in graph.parameters if name in source.parameters]
    if not shared:
        raise InputError("init_from: none of its parameters has a name of this model's; see `nnlm info`")
    for name in shared:
        if source.parameters[name].shape != graph.parameters[name].shape:
            raise InputError(
                f"init_from: '{name}' has shape {source.parameters[name].shape} there, and "
                f"{graph.parameters[name].shape} here; undo that, or rename the layer to start it afresh"
            )


def starting_values(graph: Graph, seed: int, source: Checkpoint | None) -> Iterator[tuple[str, HostArray]]:
    """The source's weights, by name; initial values for those that it lacks."""
    own, given = graph.parameters, source.parameters if source else {}
    if source:
        for fate, names in (("start afresh", own.keys() - given), ("are not used", given.keys() - own)):
            if names:
                log.warning("init_from: these parameters %s: %s", fate, ", ".join(sorted(names)))
    return ((name, given.get(name, values)) for name, values in initial_values(graph, seed))
