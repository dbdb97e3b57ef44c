"""Outputs over a set of symbols. They differ in how they train; all are evaluated by the full softmax."""

from abc import abstractmethod
from typing import ClassVar, Literal, final

import numpy as np

from nnlm.backend.codes import Activation, Summary
from nnlm.backend.device import Array, HostArray
from nnlm.data.corpus.schema import TOKENS, Schema
from nnlm.errors import option
from nnlm.formats.labels import NO_LABEL
from nnlm.layers.base import ParameterSpec, RowUse, Sizing, SymbolRows, TableUpdate, constant, normal
from nnlm.layers.buffers import LayerIO, OnnxIO, Span, Value
from nnlm.layers.output import Output, Pooling, Task
from nnlm.settings import Count, Natural, NonNegative

BLANK = "<blank>"
TILE_CLASSES = 512  # evaluation holds the logits of this many classes at a time


def distribution(counts: HostArray | None, power: float = 1.0) -> HostArray:
    assert counts is not None
    weights = np.maximum(counts, 1).astype(np.float64) ** power
    return weights / weights.sum()  # type: ignore[no-any-return]


class SymbolOutput(Output):
    """weight: [symbols, inputs], like an embedding table. bias: [symbols, 1]."""

    tie: str | bool = False
    init_std: NonNegative = 0.02

    def task(self, schema: Schema) -> Task:
        if self.stream == TOKENS:
            return Task.TEXT
        return Task.SEQUENCE_LABEL if schema[self.stream].per_sequence else Task.FRAME_LABELS

    def row_use(self) -> RowUse | None:
        return None

    def width(self, sizing: Sizing) -> int:
        if not sizing.schema[self.stream].symbolic:
            raise ValueError(f"'{self.type}' predicts symbols, but '{self.stream}' holds real numbers")
        return sizing.schema[self.stream].width

    def parameters(self, sizing: Sizing) -> dict[str, ParameterSpec]:
        classes, rows = self.width(sizing), self.row_use()
        unigram = np.log(distribution(sizing.schema[self.stream].counts))[:, None] + self.assumed_ln_z()
        shape, initial = (classes, sizing.inputs[0]), normal(self.init_std)
        weight = ParameterSpec(shape, initial, rows=rows, tie=self.tie, by_symbol=SymbolRows.VECTORS)
        bias = ParameterSpec(
            (classes, 1), constant(unigram), decays=False, rows=rows, by_symbol=SymbolRows.BIASES
        )
        return {"weight": weight, "bias": bias}

    def targets(self, io: LayerIO, span: Span) -> Array:
        return io.space.target(self.target_key)[span]

    def losses(self, io: LayerIO, span: Span) -> Array:
        return io.signal("losses")[span]

    def logits(self, io: LayerIO, span: Span) -> Array:
        return io.signal("logits", len(io.weights("weight")))[span]

    def forward(self, io: LayerIO, span: Span) -> None:
        if io.training:
            self.loss_forward(io, span)

    @abstractmethod
    def loss_forward(self, io: LayerIO, span: Span) -> None:
        """Work out each frame's loss. Unless `backward` is replaced, leave each logit's error in `logits`."""

    def marks(self, io: LayerIO, span: Span) -> Array:
        """Return a number for each frame, which is -1 where its loss does not count."""
        return self.targets(io, span)

    def tally(self, io: LayerIO, span: Span, status: Array) -> None:
        io.ops.tally(self.losses(io, span), self.marks(io, span), status)

    def multiply_adds(self, sizing: Sizing) -> int:
        return sizing.inputs[0] * self.width(sizing)

    def backward(self, io: LayerIO, span: Span) -> None:
        if io.input.wants_error:
            io.ops.gemm(self.logits(io, span), io.weights("weight"), *io.input.sink(span))

    def gradients(self, io: LayerIO, span: Span) -> None:
        io.ops.gemm(self.logits(io, span), io.input[span], io.gradient("weight"), add=True, transpose_a=True)
        io.ops.column_sums(self.logits(io, span), io.gradient("bias"))

    def products(self, io: LayerIO, span: Span) -> Value:
        """The logits, still without their bias."""
        io.ops.gemm(io.input[span], io.weights("weight"), self.logits(io, span), add=False, transpose_b=True)
        return io.signal("logits")

    def predict(self, io: LayerIO, span: Span) -> Value:
        logits = self.products(io, span)
        io.ops.log_softmax(logits[span], io.weights("bias"))
        return logits

    def all_scores(self, io: LayerIO, span: Span) -> Value:
        logits = self.products(io, span)
        io.ops.activate(logits[span], io.weights("bias").flat, Activation.NONE, None)
        return logits

    def chosen_scores(self, io: LayerIO, span: Span, pairs: Array, out: Array) -> None:
        io.ops.chosen_logits(io.input[span], io.weights("weight"), io.weights("bias"), pairs, out)

    def summarize(self, io: LayerIO, span: Span) -> Value:
        hidden, table, bias = io.input[span], io.weights("weight"), io.weights("bias")
        tile, summary = io.signal("tile", min(len(table), TILE_CLASSES)), io.signal("summary", len(Summary))

        def add_tile(first: int) -> None:
            symbols = slice(first, min(len(table), first + TILE_CLASSES))
            logits = tile[span].view(len(hidden), symbols.stop - first)
            io.ops.gemm(hidden, table[symbols], logits, add=False, transpose_b=True)
            io.ops.summarize_logits(logits, bias[symbols], first > 0, summary[span])

        # The first tile starts the sum and the last may be narrower. Those between are all alike.
        firsts = range(0, len(table), TILE_CLASSES)
        for alike in (firsts[:1], firsts[1:-1], firsts[1:][-1:]):
            io.ops.repeat(alike, add_tile)
        return summary

    def onnx(self, io: OnnxIO) -> str:
        logits = io.op("MatMul", io.input, io.op("Transpose", io.weights["weight"]))
        return io.op("LogSoftmax", io.op("Add", logits, io.weights["bias"].ravel()), axis=2)


@final
class Softmax(SymbolOutput):
    type: Literal["softmax"] = "softmax"

    def loss_forward(self, io: LayerIO, span: Span) -> None:
        logits, losses = self.products(io, span)[span], self.losses(io, span)
        io.ops.softmax_loss(logits, io.weights("bias"), self.targets(io, span), self.weight, losses)
        self.weigh(io, span, logits, losses)


@final
class Nce(SymbolOutput):
    """Learns to tell each target from `noise` words, which the whole chunk shares."""

    self_normalizing: ClassVar[bool] = True
    type: Literal["nce"] = "nce"
    noise: Count = 256
    power: NonNegative = 0.75
    draw: Literal["independent", "even"] = "independent"
    ln_z: float = 0.0
    update: TableUpdate = "rows"

    def assumed_ln_z(self) -> float:
        return self.ln_z

    def exact(self) -> Softmax:
        shared = {name: getattr(self, name) for name in Softmax.model_fields.keys() - {"type"}}
        return Softmax.model_construct(**shared)

    def row_use(self) -> RowUse | None:
        return RowUse(a_frame=1, a_chunk=self.noise) if self.update == "rows" else None

    def multiply_adds(self, sizing: Sizing) -> int:
        return sizing.inputs[0] * (self.noise + 1)

    def noise_words(self, io: LayerIO) -> Array:
        return io.scratch("noise", self.noise, dtype=np.int32)

    def _buffers(self, io: LayerIO, span: Span) -> tuple[Array, Array, Array]:
        """The noise words' vectors; their scores, then errors; the targets' errors."""
        vectors = io.scratch("vectors", self.noise, io.input.width)
        return vectors, io.signal("scores", self.noise)[span], io.signal("target_errors", 1)[span]

    def loss_forward(self, io: LayerIO, span: Span) -> None:
        ops, table, bias, hidden = io.ops, io.weights("weight"), io.weights("bias"), io.input[span]
        q = distribution(io.space.schema[self.stream].counts, self.power)
        cumulative = io.array("cumulative", lambda: ops.array(np.cumsum(q), np.float64))
        baseline = io.array("baseline", lambda: ops.array(self.ln_z + np.log(self.noise * q)))
        noise, offsets = self.noise_words(io), io.scratch("offsets", self.noise)
        vectors, scores, target_errors = self._buffers(io, span)

        ops.draw_noise(cumulative, io.space.random, io.salt, noise, self.draw == "even")
        ops.gather_rows(table, noise, 1.0, vectors)
        ops.noise_offsets(noise, bias, baseline, offsets)
        ops.gemm(hidden, vectors, scores, add=False, transpose_b=True)
        target_side = hidden, table, bias, baseline, self.targets(io, span)
        ops.nce_loss(scores, offsets, *target_side, self.weight, target_errors, self.losses(io, span))
        self.weigh(io, span, scores, target_errors, self.losses(io, span))

    def backward(self, io: LayerIO, span: Span) -> None:
        vectors, scores, target_errors = self._buffers(io, span)
        width = io.input.width
        error, add = (
            io.input.sink(span) if io.input.wants_error else (io.signal("unused", width)[span], False)
        )
        io.ops.gemm(scores, vectors, error, add)
        target_side = self.targets(io, span), io.input[span], io.weights("weight")
        io.ops.nce_target_backward(target_errors, *target_side, error, io.signal("target_rows", width)[span])

    def gradients(self, io: LayerIO, span: Span) -> None:
        ops, table, bias = io.ops, io.parameters["weight"], io.parameters["bias"]
        _, scores, target_errors = self._buffers(io, span)
        noise_rows = io.scratch("noise_rows", self.noise, io.input.width)
        noise_errors = io.scratch("noise_errors", self.noise, 1)
        ops.gemm(scores, io.input[span], noise_rows, add=False, transpose_a=True)
        ops.clear(noise_errors)
        ops.column_sums(scores, noise_errors)
        table.add_rows(ops, self.targets(io, span), io.signal("target_rows")[span])
        table.add_rows(ops, self.noise_words(io), noise_rows)
        bias.add_rows(ops, self.targets(io, span), target_errors)
        bias.add_rows(ops, self.noise_words(io), noise_errors)


@final
class MaxPool(SymbolOutput):
    """A softmax at every frame, trained where a clip's keyword is likeliest and where a wrong one is.

    Without the second, a model can answer every clip by firing all its keywords, each at another frame.
    """

    whole_sequences: ClassVar[bool] = True
    type: Literal["maxpool"] = "maxpool"
    earliest: Natural = 30  # or a model may settle for guessing at frame 0, before any speech
    negatives: Literal["worst", "all"] = "worst"  # the frames of a clip without a keyword that are targets

    def width(self, sizing: Sizing) -> int:
        target = sizing.schema[self.stream]
        if self.tie:
            raise ValueError("'maxpool' cannot be tied")
        if not (target.symbolic and target.per_sequence):
            raise ValueError(
                f"'maxpool' needs one label a clip in '{self.stream}'; prepare it with {option('labels')}"
            )
        if NO_LABEL not in target.symbols or target.width < 2:
            raise ValueError(
                f"'maxpool' needs clips with keywords and clips labelled {NO_LABEL}, "
                f"and '{self.stream}' has only {', '.join(target.symbols):.80}; label the others so"
            )
        return super().width(sizing)

    def task(self, schema: Schema) -> Task:
        return Task.KEYWORD

    def prior_counts(self, schema: Schema) -> None:
        """The counts are of clips, and say nothing of frames."""

    def pooling(self) -> Pooling:
        return Pooling(self.earliest, self.negatives == "all")

    def marks(self, io: LayerIO, span: Span) -> Array:
        return io.signal("chosen", dtype=np.int32)[span]

    def loss_forward(self, io: LayerIO, span: Span) -> None:
        log_probs, chosen = self.predict(io, span)[span], self.marks(io, span)
        none = io.space.schema[self.stream].symbols.index(NO_LABEL)
        targets, (earliest, keep_none) = self.targets(io, span), self.pooling()
        io.ops.pool_targets(log_probs, targets, io.space.lanes, earliest, none, keep_none, chosen)
        no_bias = io.scratch("no_bias", log_probs.shape[1])  # `predict` has added it
        io.ops.softmax_loss(log_probs, no_bias, chosen, self.weight, self.losses(io, span))
        self.weigh(io, span, log_probs, self.losses(io, span))


def collapse(best: HostArray, before: int = 0) -> HostArray:
    """CTC's greedy decoding: the symbols' ids, from each frame's best class and that of the frame before."""
    return np.asarray(best[(best != np.append(before, best[:-1])) & (best > 0)] - 1)


@final
class Ctc(SymbolOutput):
    """Class 0 is the blank, and the target's symbols follow. A loss is spread over its frames."""

    whole_sequences: ClassVar[bool] = True
    type: Literal["ctc"] = "ctc"

    def width(self, sizing: Sizing) -> int:
        if self.stream == TOKENS or self.tie:
            raise ValueError("'ctc' needs a stream of transcripts other than 'tokens', and cannot be tied")
        return super().width(sizing) + 1

    def parameters(self, sizing: Sizing) -> dict[str, ParameterSpec]:
        classes = self.width(sizing)
        return {
            "weight": ParameterSpec((classes, sizing.inputs[0]), normal(self.init_std)),
            "bias": ParameterSpec((classes, 1), constant(0), decays=False),
        }

    def task(self, schema: Schema) -> Task:
        return Task.TRANSCRIPT

    def symbols(self, schema: Schema) -> list[str] | None:
        vocabulary = super().symbols(schema)
        return [BLANK, *vocabulary] if vocabulary else None

    def columns(self, schema: Schema) -> list[str]:
        return [BLANK, *super().columns(schema)]

    def prior_counts(self, schema: Schema) -> None:
        """No frame has a target of its own."""

    def marks(self, io: LayerIO, span: Span) -> Array:
        return io.signal("marks", dtype=np.int32)[span]

    def _sum_paths(self, io: LayerIO, span: Span, targets: Array, weight: float) -> Array:
        """Work out the losses and the marks, and return the forward variables."""
        alphas = io.signal("alphas", 2 * io.space.labels + 1, dtype=np.float64)[span]
        results = alphas, self.losses(io, span), self.marks(io, span)
        io.ops.ctc_forward(self.logits(io, span), targets, io.space.advance, weight, *results)
        return alphas

    def loss_forward(self, io: LayerIO, span: Span) -> None:
        log_probs, targets = self.predict(io, span)[span], self.targets(io, span)
        alphas, marks = self._sum_paths(io, span, targets, self.weight), self.marks(io, span)
        betas = io.lane_scratch("betas", alphas.shape[1], rows=2, dtype=np.float64)
        io.ops.ctc_backward(log_probs, targets, io.space.advance, self.weight, alphas, marks, betas)
        self.weigh(io, span, log_probs, self.losses(io, span))

    def transcript_losses(self, io: LayerIO, span: Span) -> tuple[Value, Value]:
        self._sum_paths(io, span, io.signal("transcripts", dtype=np.int32)[span], 1.0)
        return io.signal("losses"), io.signal("marks")
