"""A model's settings, checked and sized against its data. Nothing here touches a device."""

from collections.abc import Collection
from dataclasses import replace
from typing import final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.config.model import ModelSettings
from nnlm.data.batching.aligned import AlignedExamples, InitialStream, Needs
from nnlm.data.corpus.reader import Corpus
from nnlm.data.corpus.schema import FEATURES, TOKENS, Schema, StreamSpec
from nnlm.errors import InputError, suggest
from nnlm.layers.base import UNBOUNDED, ParameterSpec, RowUse, Sizing
from nnlm.layers.glue import Dropout
from nnlm.layers.output import Output, Task
from nnlm.network.nodes import Feedback, Node, NodeBuilder, ancestors, blame, model_error, schedule


@final
class Graph:
    """A model's layers, wired, sized and ordered. With `dense`, no table has row updates."""

    def __init__(
        self, model: ModelSettings, schema: Schema, feedback: Feedback | None = None, dense: bool = False
    ) -> None:
        self.model, self.schema = model, schema
        builder = NodeBuilder(model, schema, feedback or Feedback())
        self.nodes, self.warmup, self.taught = builder.nodes, builder.warmup, builder.taught
        self.target_lag = max((builder.lags.get(stream, 0) for stream in builder.predictors), default=0)
        self.losses = {
            name: node.layer for name, node in self.nodes.items() if isinstance(node.layer, Output)
        }
        self.outputs = {name: layer for name, layer in self.losses.items() if not layer.auxiliary}
        self._check_auxiliary()
        self._check_all_used()
        self.stages = schedule(self.nodes)
        self._infer_widths()
        self.lookaheads = self._find_lookaheads()
        self.lookahead = min(UNBOUNDED, max(self.lookaheads.values()))
        self.parameters: dict[str, ParameterSpec] = {}
        self.owners: dict[str, Node] = {}
        self._collect_parameters(dense)
        self.needs = self._find_needs()
        self.initial_states: dict[str, HostArray] = {}  # the constant ones, [1, frames * width]
        for name in model.initial:
            self._add_initial_state(name, builder.lags[name])

    def for_inference(self, closed_after: int | None = None, dense: bool = False) -> "Graph":
        """The same model, reading back its own predictions where past targets are missing or not allowed.

        It has all the parameters, but does not run what only the auxiliary outputs need.
        """
        has_auxiliary = len(self.losses) > len(self.outputs)
        if not self.target_lag and closed_after is None and not dense and not has_auxiliary:
            return self
        graph = Graph(self.model, self.schema, Feedback(fills_gaps=True, closed_after=closed_after), dense)
        idle = graph._with_upstream(graph.losses) - graph._with_upstream(graph.outputs)
        graph.nodes = {name: node for name, node in graph.nodes.items() if name not in idle}
        graph.losses, graph.stages = graph.outputs, schedule(graph.nodes)
        return graph

    def target(self, output: str) -> StreamSpec:
        return self.schema[self.outputs[output].stream]

    def task(self, output: str) -> Task:
        return self.outputs[output].task(self.schema)

    def sizing(self, node: Node) -> Sizing:
        widths = [
            self.schema[s.name].input_width if s.stream else self.nodes[s.name].width for s in node.sources
        ]
        return Sizing(widths, self.schema)

    def upstream(self, name: str) -> set[str]:
        return ancestors(self.nodes, name)

    def switch_off_regularizers(self) -> None:
        """Make layers such as dropout pass their input on, also in training."""
        for node in self.nodes.values():
            if node.layer.regularizes:
                node.layer = Dropout(rate=0)

    def examples(self, corpus: Corpus, scoring: bool = True) -> AlignedExamples:
        return AlignedExamples(corpus, self.schema, self.needs, scoring)

    @property
    def framing(self) -> StreamSpec:
        """The stream whose splicing and subsampling set the network's frames, or one that has neither."""
        return self.schema[FEATURES] if FEATURES in self.needs.inputs else StreamSpec(0)

    @property
    def latency(self) -> int | None:
        """How many input frames after its own an output waits for; None if for the whole sequence."""
        if self.lookahead == UNBOUNDED:
            return None
        return self.lookahead * self.framing.subsample + self.framing.splice_right

    @property
    def embeddings(self) -> dict[str, str]:
        """The name of each embedding's table, by the layer's."""
        return {self.owners[name].name: name for name, spec in self.parameters.items() if spec.embeds}

    @property
    def trains_on_whole_sequences(self) -> bool:
        return self.lookahead > 0 or any(output.whole_sequences for output in self.outputs.values())

    @property
    def parameter_count(self) -> int:
        return sum(spec.size for spec in self.parameters.values())

    @property
    def multiply_adds(self) -> int:
        return sum(node.layer.multiply_adds(self.sizing(node)) for node in self.nodes.values())

    def _with_upstream(self, names: Collection[str]) -> set[str]:
        return set(names).union(*map(self.upstream, names))

    def _check_auxiliary(self) -> None:
        is_language_model = any(output.stream == TOKENS for output in self.outputs.values())
        for name, output in self.losses.items():
            if output.auxiliary and not (is_language_model and output.stream == TOKENS):
                raise model_error(name, f"an auxiliary output predicts '{TOKENS}', beside another that does")

    def _check_all_used(self) -> None:
        used = self._with_upstream(self.losses)
        for name, node in self.nodes.items():
            if name not in used and not node.implied_by:
                raise model_error(name, "no output depends on it; read it in a 'from', or remove it")

    def _infer_widths(self) -> None:
        for nodes, _ in self.stages:
            for _ in range(len(nodes) + 1):  # each round of a loop settles one more; the last only checks
                for node in nodes:
                    with blame(node):
                        node.width = node.layer.width(self.sizing(node))
            if not all(node.width for node in nodes):
                raise model_error(
                    nodes[-1].name, "nothing on its loop sets a width; add a layer with a 'size'"
                )

    def _find_lookaheads(self) -> dict[str, int]:
        """How many frames after its own each layer's output may depend on."""
        ahead = dict.fromkeys(self.nodes, 0)
        for nodes, loop in self.stages:
            sources = [source.name for node in nodes for source in node.sources if not source.stream]
            inherited = max((ahead[name] for name in sources), default=0)
            for node in nodes:
                if loop and node.layer.future():
                    raise model_error(node.name, "a layer on a feedback loop cannot look ahead")
                ahead[node.name] = inherited + node.layer.future()
        for name, output in self.losses.items():
            if output.stream == TOKENS and ahead[name]:
                upstream = self.upstream(name)
                culprit = next(n for n in self.nodes if n in upstream and self.nodes[n].layer.future())
                cause = "it looks ahead, so this language model would see its own target; make it causal"
                raise model_error(culprit, cause)
        return ahead

    def _collect_parameters(self, dense: bool) -> None:
        tied = []
        for node in self.nodes.values():
            for role, spec in node.layer.parameters(self.sizing(node)).items():
                if spec.tie:
                    tied.append((node, role, spec))
                else:
                    name = node.parameters[role] = f"{node.name}.{role}"
                    self.parameters[name] = replace(spec, rows=None) if dense else spec
                    self.owners[name] = node
        for node, role, spec in tied:
            with blame(node):
                node.parameters[role] = self._tie(spec)

    def _tie(self, spec: ParameterSpec) -> str:
        embeddings = list(self.embeddings)
        if spec.tie is True and len(embeddings) != 1:
            raise ValueError(f"the model has {len(embeddings)} embeddings; name one in 'tie'")
        means_the_only_one = spec.tie in (True, "embedding") and len(embeddings) == 1
        chosen = embeddings[0] if means_the_only_one else str(spec.tie)
        if chosen not in embeddings:
            raise ValueError(f"there is no embedding '{chosen}' to tie to; {suggest(chosen, embeddings)}")
        name = self.embeddings[chosen]
        table = self.parameters[name]
        if table.shape != spec.shape:
            raise ValueError(
                f"it needs a table of shape {spec.shape}, but '{chosen}' has {table.shape}; "
                f"put a linear layer of size {table.shape[1]} before it"
            )
        rows = None
        if table.rows and spec.rows:
            rows = RowUse(table.rows.a_frame + spec.rows.a_frame, table.rows.a_chunk + spec.rows.a_chunk)
        self.parameters[name] = replace(table, rows=rows)
        return name

    def _find_needs(self) -> Needs:
        inputs = {source.name: 0 for node in self.nodes.values() for source in node.sources if source.stream}
        for name, output in self.outputs.items():
            weights = self.schema.get(output.error_weights or "")
            allowed = {1, self.nodes[name].width if output.readable else 1}
            if weights and not weights.symbolic and weights.width not in allowed:
                cause = f"its error weights have {weights.width} columns"
                fix = f"give {' or '.join(map(str, allowed))}, or set error_weights: none"
                raise model_error(name, f"{cause}; {fix}")
        targets = {output.stream: 0 for output in self.outputs.values()}
        weights_used = {output.error_weights: 0 for output in self.losses.values() if output.error_weights}
        transcribing = [name for name in self.outputs if self.task(name) is Task.TRANSCRIPT]
        transcripts = [self.outputs[name].stream for name in transcribing]
        for name, output in self.outputs.items():
            other_use = self.warmup or output.stream in inputs or name not in transcribing
            if output.stream in transcripts and other_use:
                raise model_error(name, "a 'ctc' target can have no other use, and the model no 'warmup'")
            if self.schema[output.stream].input_width != self.schema[output.stream].width:
                raise model_error(name, "its target is spliced; remove data.splice")
        return Needs([*inputs], [*targets], [*weights_used], transcripts)

    def _add_initial_state(self, name: str, lag: int) -> None:
        given, key = self.model.initial[name], f"{name}:initial"
        if name in self.outputs or name not in self.nodes:
            units = self.schema[self.outputs[name].stream if name in self.outputs else name]
        else:
            units = StreamSpec(self.nodes[name].width)
        if units.input_width != units.width:
            raise InputError(f"model.initial.{name}: a spliced stream takes no initial state")
        if isinstance(given, str):
            if given not in self.schema:
                raise InputError(
                    f"model.initial.{name}: there is no stream '{given}'; {suggest(given, self.schema)}"
                )
            self.needs.initial[key] = InitialStream(given, lag, units)
            return
        rows = given if isinstance(given, list) and isinstance(given[0], list) else [given]
        if any(np.size(row) not in (1, units.width) for row in rows):
            raise InputError(
                f"model.initial.{name}: give one number, a list of {units.width}, "
                "or a list of such lists, the oldest frame first"
            )
        frames = np.array([np.broadcast_to(row, units.width) for row in rows], np.float64)
        self.initial_states[key] = units.normalized(frames).reshape(1, -1)
