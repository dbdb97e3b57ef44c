"""Clipping and the update, with all their state on the device."""

import math
from collections.abc import Iterable, Sequence
from typing import final

import numpy as np

from nnlm.backend.codes import Method, Rule, Status
from nnlm.backend.device import Array, HostArray
from nnlm.backend.ops import Ops
from nnlm.config.run import Adaptive, Muon, OptimizerSettings, Rprop, TrainingSettings
from nnlm.network.checkpoint import NestedArrays
from nnlm.network.graph import Graph
from nnlm.network.parameters import Gradients, Parameters
from nnlm.optim.exchange import SharedDirections, deal_matrices

_PIECE = 8192  # the weights that one thread, or one CUDA block, takes at a time
# Muon has more than a few strands only while a buffer of each holds no more than this, all together.
_FEW_STRANDS, _STRAND_WEIGHTS = 4, 8 << 20


def _cut(places: Iterable[slice]) -> list[tuple[int, int, int]]:
    """Cut a flat vector into rows as in `Piece`, whose parameter is the number of the place."""
    return [
        (start, min(start + _PIECE, place.stop), index)
        for index, place in enumerate(places)
        for start in range(place.start, place.stop, _PIECE)
    ]


def _muon_scale(shape: Sequence[int]) -> float:
    """This scale gives an orthogonal matrix the root mean square of AdamW's steps, so they share a rate."""
    return 0.2 * math.sqrt(max(shape))


@final
class Orthogonalizer:
    """It finds Muon's direction: a matrix's Nesterov momentum, with all singular values brought near to one.

    Its buffers serve each matrix in turn. Its calls are one strand, which may run beside those of others.
    """

    def __init__(self, ops: Ops, shapes: Sequence[Sequence[int]], iterations: int, strand: int) -> None:
        self._ops, self._iterations, self._strand = ops, iterations, strand
        largest, sides = max(map(math.prod, shapes)), set(map(min, shapes))
        self._turns = ops.zeros(largest), ops.zeros(largest)
        self._gram, self._factor = ops.zeros(max(sides) ** 2), ops.zeros(max(sides) ** 2)
        self._pieces = {side: ops.array(_cut([slice(0, side * side)]), np.int64) for side in sides}
        self._squares = ops.zeros(len(self._pieces[max(sides)]), dtype=np.float64)

    def direct(self, gradient: Array, velocity: Array, rule: Array, status: Array) -> None:
        """Ask for the operations that replace a gradient by the direction of its step."""
        ops, side, tall = self._ops, min(gradient.shape), len(gradient) > gradient.shape[1]
        x, spare = (turn.view(*gradient.shape) for turn in self._turns)
        gram, factor = self._gram.view(side, side), self._factor.view(side, side)
        squares = self._squares[: len(self._pieces[side])]
        ops.strand = self._strand
        ops.nesterov(gradient, velocity, rule, status, x)
        for iteration in range(self._iterations):
            ops.gemm(x, x, gram, add=False, transpose_a=tall, transpose_b=not tall)
            ops.gemm(gram, gram, factor, add=False, transpose_a=True)  # which shows that it is symmetric
            if not iteration:
                ops.square_sums(gram.flat, self._pieces[side], squares)
            ops.newton_schulz(gram, None if iteration else squares, factor)
            out = gradient if iteration == self._iterations - 1 else spare
            ops.gemm(*((x, factor) if tall else (factor, x)), out, add=False)
            x, spare = out, x
        ops.strand = None


def _orthogonalizers(ops: Ops, shapes: Sequence[Sequence[int]], iterations: int) -> list[Orthogonalizer]:
    """One for each matrix. Those that share one must wait for each other, so their work is dealt evenly."""
    affordable = max(_FEW_STRANDS, _STRAND_WEIGHTS // max(map(math.prod, shapes)))
    count = min(ops.device.streams, len(shapes), affordable)
    strands, muons = deal_matrices(shapes, count), []
    for strand in range(count):
        own = [shape for shape, dealt in zip(shapes, strands, strict=True) if dealt == strand]
        muons.append(Orthogonalizer(ops, own, iterations, strand))
    return [muons[strand] for strand in strands]


def _rules(graph: Graph, names: list[str], settings: TrainingSettings) -> HostArray:
    chosen, rules = settings.optimizer, np.zeros((len(names), len(Rule)))
    groups: dict[str, int] = {}
    for index, (name, rule) in enumerate(zip(names, rules, strict=True)):
        node = graph.owners[name]
        own = node.layer.overrides()
        rule[Rule.GROUP] = index
        if own.get("frozen"):
            continue
        rule[Rule.RATE_SCALE] = own.get("learning_rate_scale", 1)
        matrix = graph.parameters[name].matrix
        momentum = chosen.matrix_momentum if isinstance(chosen, Muon) and matrix else chosen.momentum
        rule[Rule.MOMENTUM] = own.get("momentum", momentum)
        if graph.parameters[name].decays:
            rule[Rule.DECAY] = own.get("weight_decay", chosen.weight_decay)
        clip = own.get("clip", settings.clip)
        if clip and clip.type == "value":
            rule[Rule.MAX_VALUE] = clip.threshold
        elif clip and clip.type == "norm":
            rule[Rule.MAX_NORM] = clip.threshold
            if clip.scope == "global":
                rule[Rule.GROUP] = groups.setdefault(node.clip_scope, index)
    return rules


def _direction_rules(rules: HostArray, scales: dict[int, float]) -> HostArray:
    """Make the rules under which plain SGD takes Muon's directions, with AdamW's decay."""
    plain = np.zeros_like(rules)
    plain[:, Rule.SCALE] = 1
    for index, scale in scales.items():
        plain[index, Rule.RATE_SCALE] = rules[index, Rule.RATE_SCALE] * scale
        plain[index, Rule.DECAY] = rules[index, Rule.DECAY] / scale
    return plain


def _constants(chosen: OptimizerSettings) -> tuple[float, ...]:
    if isinstance(chosen, Rprop):
        first = chosen.learning_rate
        return chosen.increase, chosen.decrease, chosen.min_step / first, chosen.max_step / first
    return (chosen.betas[1], chosen.epsilon) if isinstance(chosen, Adaptive) else (0, 0)


@final
class Optimizer:
    def __init__(self, parameters: Parameters, gradients: Gradients, settings: TrainingSettings) -> None:
        self.ops = ops = parameters.ops
        self.parameters = parameters
        self.gradients = gradients
        self.status = ops.zeros(len(Status), dtype=np.float64)
        self._names = list(gradients.of)
        rules = _rules(parameters.graph, self._names, settings)
        self._rules = ops.array(rules, np.float64)

        chosen = settings.optimizer
        self._method = Method.ADAMW if isinstance(chosen, Adaptive) else Method[chosen.type.upper()]
        self._constants = _constants(chosen)
        self._control = ops.zeros(1 + len(self._constants), dtype=np.float64)
        moments = int(rules[:, Rule.MOMENTUM].any()) if chosen.type == "sgd" else 2
        self._moments = {name: ops.zeros(parameters.flat.size) for name in ("first", "second")[:moments]}

        pieces = _cut(gradients.places.values())
        self._pieces = ops.array(pieces, np.int64)
        self._sums = ops.zeros(len(pieces), dtype=np.float64)

        specs = [parameters.graph.parameters[name] for name in self._names]
        self._matrices = {
            index: spec.shape
            for index, spec in enumerate(specs)
            if chosen.type == "muon" and spec.matrix and rules[index, Rule.RATE_SCALE]
        }
        dense = [piece for piece in pieces if not specs[piece[2]].rows and piece[2] not in self._matrices]
        self._dense = [(self._method, ops.array(dense, np.int64), self._rules)] if dense else []
        matrices = {index: gradients.of[self._names[index]].gradient for index in self._matrices}
        self._shared = SharedDirections(ops, matrices) if matrices and ops.device.ranks.size > 1 else None
        if isinstance(chosen, Muon) and self._matrices:
            indices = list(self._shared.own if self._shared else matrices)  # a rank may have none
            shapes = [self._matrices[index] for index in indices]
            muons = _orthogonalizers(ops, shapes, chosen.iterations) if shapes else []
            self._muons = dict(zip(indices, muons, strict=True))
            own = ops.array([piece for piece in pieces if piece[2] in self._matrices], np.int64)
            scales = {index: _muon_scale(shape) for index, shape in self._matrices.items()}
            self._dense.append((Method.SGD, own, ops.array(_direction_rules(rules, scales), np.float64)))

    def set_rate(self, learning_rate: float) -> None:
        self.ops.write(self._control, (learning_rate, *self._constants))

    def update(self, random: Array) -> None:
        """Ask for the operations of one update, which also clears the gradients."""
        ops, shared = self.ops, (self._control, self.status)
        ops.square_sums(self.gradients.flat, self._pieces, self._sums)
        if ops.device.ranks.size > 1:  # GPUs order a table's rows differently, so all take the leader's sums
            if not ops.device.ranks.leads:
                ops.clear(self._sums)
            ops.all_reduce(self._sums)
        ops.plan_update(self._sums, self._pieces, self._rules, random, self.status)
        moments = list(self._moments.values())
        unused, nothing = 2 - len(moments), self.parameters.flat[:0]
        for index in sorted(self._matrices, key=lambda index: index in self._muons):  # strands stay together
            name, rule = self._names[index], self._rules[index : index + 1].flat
            inputs = (
                self.gradients.of[name].gradient,
                self.parameters.view(name, moments[0]),
                rule,
                self.status,
            )
            if index in self._muons:
                self._muons[index].direct(*inputs)
            elif self._shared:  # every rank keeps all the momentum, so a checkpoint suits any number of them
                ops.nesterov(*inputs, self._shared.others[index])
        if self._shared:
            self._shared.exchange()
        values, gradient = self.parameters.flat, self.gradients.flat
        first, second = moments + [nothing] * unused
        for method, pieces, rules in self._dense:
            ops.update_dense(method, values, gradient, first, second, pieces, rules, *shared)
        for index, (name, table) in enumerate(self.gradients.of.items()):
            if table.slots:
                views = [self.parameters.view(name, moment) for moment in moments]
                state = table.value, table.gradient, *views, *[nothing.view(0, 0)] * unused
                ops.update_rows(
                    self._method, state, table.slots, self._rules[index : index + 1].flat, *shared
                )

    def reset(self) -> None:
        """Forget momentum and moments."""
        for array in (*self._moments.values(), self.status[Status.UPDATES : Status.UPDATES + 1]):
            self.ops.clear(array)

    def read_state(self) -> NestedArrays:
        moments = {name: self.parameters.read(moment) for name, moment in self._moments.items()}
        status = self.ops.read(self.status)
        return moments | {"status": {entry.name.lower(): status[entry] for entry in Status}}

    def write_state(self, state: NestedArrays) -> None:
        for name, moment in self._moments.items():
            self.parameters.write(state[name], moment)
        self.ops.write(self.status, [state["status"][entry.name.lower()] for entry in Status])
