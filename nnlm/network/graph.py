"""A model's settings, checked and sized against its data. Nothing here touches a device."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import final

from nnlm.config.model import ModelSettings
from nnlm.data.schema import TOKENS, Schema
from nnlm.errors import InputError, suggest
from nnlm.layers.base import Layer, ParameterSpec, Reads, RowUse, Site
from nnlm.layers.embedding import Embedding
from nnlm.layers.output import Output
from nnlm.layers.taps import Taps
from nnlm.network.flatten import Placed, Source, flatten, model_error
from nnlm.network.schedule import ancestors, schedule


@final
@dataclass
class Node:
    name: str  # nodes that the user did not write have a colon in theirs
    layer: Layer
    sources: list[Source]
    clip_scope: str = ""
    width: int = 0
    parameters: dict[str, str] = field(default_factory=dict)  # the layer's word for each, and its full name


@contextmanager
def _blame(node: Node) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise model_error(node.name, error) from None


@final
class Graph:
    def __init__(self, model: ModelSettings, schema: Schema) -> None:
        self.schema = schema
        self.nodes: dict[str, Node] = {}
        for placed in flatten(model, schema, TOKENS):
            self._add(placed)
        self.outputs = {
            name: node.layer for name, node in self.nodes.items() if isinstance(node.layer, Output)
        }
        self._sources = {name: node.sources for name, node in self.nodes.items()}
        self._check_outputs()
        self.stages = schedule(self._sources)
        self._infer_widths()
        self.lookahead = self._find_lookahead()
        self.parameters: dict[str, ParameterSpec] = {}
        self.owners: dict[str, Node] = {}
        self._collect_parameters()

    def site(self, node: Node) -> Site:
        widths = [
            (self.schema if source.stream else self.nodes)[source.name].width for source in node.sources
        ]
        return Site(widths, self.schema)

    def upstream(self, name: str) -> set[str]:
        return ancestors(self._sources, name)

    @property
    def parameter_count(self) -> int:
        return sum(spec.size for spec in self.parameters.values())

    @property
    def multiply_adds(self) -> int:
        return sum(node.layer.multiply_adds(self.site(node)) for node in self.nodes.values())

    def _add(self, placed: Placed) -> None:
        """Add a layer, behind the nodes that delay and concatenate its sources."""
        name, reads, sources = placed.name, placed.layer.reads, placed.sources
        symbols = [source for source in sources if source.stream and self.schema[source.name].symbolic]
        delayed = any(source.lag for source in sources)
        if reads is Reads.SYMBOLS:
            if len(sources) != 1 or not symbols or delayed:
                cause = "it reads one stream of symbols, such as 'tokens'; for earlier words, set 'context'"
                raise model_error(name, cause)
        elif symbols:
            raise model_error(name, f"'{symbols[0].name}' holds symbols; read it through an embedding")
        elif reads is Reads.APART:
            sources = [self._tap(f"{name}:in{at}", [s]) if s.lag else s for at, s in enumerate(sources, 1)]
        elif delayed or (reads is Reads.JOINED and len(sources) > 1):
            sources = [self._tap(f"{name}:in", sources)]
        self.nodes[name] = Node(name, placed.layer, sources, placed.clip_scope)

    def _tap(self, name: str, sources: list[Source]) -> Source:
        self.nodes[name] = Node(name, Taps(lags=[source.lag for source in sources]), sources)
        return Source(name)

    def _check_outputs(self) -> None:
        if not self.outputs:
            raise InputError("model: it has no output; end it with a layer such as {type: softmax}")
        for name, output in self.outputs.items():
            if output.target not in self.schema:
                raise model_error(
                    name, f"there is no stream '{output.target}'; {suggest(output.target, self.schema)}"
                )
        used = set(self.outputs).union(*map(self.upstream, self.outputs))
        for name, node in self.nodes.items():
            written = name.partition(":")[0]
            for source in node.sources:
                if source.name in self.outputs and not source.stream:
                    raise model_error(written, f"it cannot read the output '{source.name}'; set its 'from'")
            if name not in used:
                raise model_error(written, "no output depends on it; read it in a 'from', or remove it")

    def _infer_widths(self) -> None:
        for stage in self.stages:
            nodes = [self.nodes[name] for name in stage.names]
            for _ in range(len(nodes) + 1):  # each round of a loop settles one more; the last only checks
                for node in nodes:
                    with _blame(node):
                        node.width = node.layer.width(self.site(node))
            if not all(node.width for node in nodes):
                raise model_error(
                    nodes[-1].name, "nothing on its loop sets a width; add a layer with a 'size'"
                )

    def _find_lookahead(self) -> int:
        """How many frames after its own an output may depend on."""
        ahead = dict.fromkeys(self.nodes, 0)
        for stage in self.stages:
            nodes = [self.nodes[name] for name in stage.names]
            inherited = max(
                (ahead[s.name] for node in nodes for s in node.sources if not s.stream), default=0
            )
            for node in nodes:
                if stage.loop and node.layer.future():
                    raise model_error(node.name, "a layer on a feedback loop cannot look ahead")
                ahead[node.name] = inherited + node.layer.future()
        for name, output in self.outputs.items():
            if output.target == TOKENS and ahead[name]:
                upstream = self.upstream(name)
                culprit = next(n for n in self.nodes if n in upstream and self.nodes[n].layer.future())
                cause = "it looks ahead, so this language model would see its own target; remove 'lookahead'"
                raise model_error(culprit, cause)
        return max(ahead.values())

    def _collect_parameters(self) -> None:
        tied = []
        for node in self.nodes.values():
            for role, spec in node.layer.parameters(self.site(node)).items():
                if spec.tie:
                    tied.append((node, role, spec))
                else:
                    name = node.parameters[role] = f"{node.name}.{role}"
                    self.parameters[name], self.owners[name] = spec, node
        for node, role, spec in tied:
            with _blame(node):
                node.parameters[role] = self._tie(spec)

    def _tie(self, spec: ParameterSpec) -> str:
        embeddings = [name for name, node in self.nodes.items() if isinstance(node.layer, Embedding)]
        if spec.tie is True and len(embeddings) != 1:
            raise ValueError(f"the model has {len(embeddings)} embeddings; name one in 'tie'")
        chosen = (
            embeddings[0]
            if spec.tie is True or (spec.tie == "embedding" and len(embeddings) == 1)
            else spec.tie
        )
        if chosen not in embeddings:
            raise ValueError(
                f"there is no embedding '{chosen}' to tie to; {suggest(str(chosen), embeddings)}"
            )
        name = f"{chosen}.table"
        table = self.parameters[name]
        if table.shape != spec.shape:
            raise ValueError(
                f"it needs a table of shape {spec.shape}, but '{chosen}' has {table.shape}; "
                f"put a linear layer of size {table.shape[1]} before it"
            )
        rows = (
            table.rows
            and spec.rows
            and RowUse(table.rows.a_frame + spec.rows.a_frame, table.rows.a_chunk + spec.rows.a_chunk)
        )
        self.parameters[name] = replace(table, rows=rows)
        return name
