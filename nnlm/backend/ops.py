"""The operations that networks are made of. Each is a kernel of the same name on every device.

Matrices have a row a frame, time-major: row `t * lanes + lane`. `position` (int32, one a row) counts
frames since the last reset, and is -1 in holes. An id or target of -1 means none. With `add`, a result is
added to `out`; without it, what `out` held does not matter. Parameter gradients are always added.

An argument declared as `Signals` may be stored in bfloat16. Kernels compute in float32 all the same, and
round what they store. A buffer that is also given as `Reals` anywhere stays float32.

A method marked `@operation` is the one declaration of its kernels' parameters, and needs no body.
"""

import math
import os
from collections.abc import Callable, Iterable
from typing import TypeAlias, final

import numpy as np

from nnlm.backend.codes import Activation, Method
from nnlm.backend.device import Array, Call, Loop, Program
from nnlm.backend.fusion import fuse
from nnlm.backend.recorder import Recorder
from nnlm.backend.signature import (
    AnyArray,
    ByRow,
    Doubles,
    FlatInts,
    FlatReals,
    FlatSignals,
    Ints,
    Longs,
    New,
    Out,
    Reals,
    RowNumber,
    Signals,
    Sum,
    operation,
)

# The most that attention's order, lookahead and a head's width may be: the CPU's tables are on its stack.
ATTENTION_LIMIT = 4096

Temporaries: TypeAlias = Callable[[], Iterable[Array]]


@final
class Ops(Recorder):
    def plan(self, *steps: Callable[[], None], temporary: Temporaries = tuple) -> list[Call | Loop]:
        """The calls that `steps` ask for, fused unless NNLM_FUSION is 0.

        `temporary` then gives the arrays whose contents nobody needs once the calls have run.
        """
        calls = self.collect(*steps)
        if os.environ.get("NNLM_FUSION") == "0":
            return calls
        return fuse(self.device.before_fusion(calls), temporary(), loops=self.device.fuses_loops)

    def record(self, *steps: Callable[[], None], temporary: Temporaries = tuple) -> Program:
        """Those calls as a program to replay.

        Numbers are frozen into the program, so whatever changes between runs must be in an array.
        """
        return self.device.compile(self.plan(*steps, temporary=temporary))

    # Dense arithmetic

    def gemm(
        self, a: Array, b: Array, out: Array, add: bool, transpose_a: bool = False, transpose_b: bool = False
    ) -> None:
        """out = op(a) op(b)."""
        rows, inner = a.shape[::-1] if transpose_a else a.shape
        if (b.shape[::-1] if transpose_b else b.shape) != (inner, out.shape[1]) or rows != len(out):
            raise ValueError(f"cannot multiply {a.shape} and {b.shape} into {out.shape}")
        self._gemm(a, b, out, add, transpose_a, transpose_b)

    @operation
    def _gemm(
        self, a: Signals, b: Signals, out: New[Signals], add: bool, transpose_a: bool, transpose_b: bool
    ) -> None: ...

    def clear(self, x: Array) -> None:
        """Zero an array of any type, whose rows are a multiple of four bytes."""
        shape = (*x.shape[:-1], x.shape[-1] * x.dtype.itemsize // 4)
        self._clear(Array(x.address, shape, np.dtype(np.int32), x.owner))

    @operation
    def _clear(self, x: ByRow[New[FlatInts]]) -> None: ...

    @operation
    def total(
        self, a: ByRow[FlatSignals], b: ByRow[FlatSignals] | None, out: ByRow[New[FlatSignals]], add: bool
    ) -> None:
        """out = a + b, or a alone."""

    @operation
    def product(
        self, a: ByRow[FlatSignals], b: ByRow[FlatSignals], out: ByRow[New[FlatSignals]], add: bool
    ) -> None:
        """out = a * b, element by element."""

    @operation
    def clamp(self, x: ByRow[Out[FlatSignals]], limit: float) -> None:
        """Keep x within +-limit, in place. NaN stays NaN."""

    def weigh(self, x: Array, weights: Array) -> None:
        """x *= weights, which has x's shape or one column."""
        self._weigh(x.view(len(x), math.prod(x.shape[1:])), weights)

    @operation
    def _weigh(self, x: ByRow[Out[Signals]], weights: ByRow[Reals]) -> None: ...

    @operation
    def column_sums(self, x: ByRow[Signals], out: Sum[FlatReals]) -> None:
        """out[j] += sum of x[:, j]."""

    @operation
    def activate(
        self, x: ByRow[Out[Signals]], bias: Reals | None, kind: Activation, before: ByRow[New[Signals]] | None
    ) -> None:
        """x = f(x + bias), in place. GELU needs `before`, and keeps x + bias there."""

    @operation
    def activate_backward(
        self, error: ByRow[Out[FlatSignals]], saved: ByRow[FlatSignals], kind: Activation
    ) -> None:
        """error *= f', from the activation's output or, for GELU, its input."""

    @operation
    def dropout(
        self,
        x: ByRow[Signals],
        out: ByRow[New[Signals]],
        add: bool,
        rate: float,
        random: Longs,
        salt: int,
        first_row: RowNumber,
        lanes: int = 1,
        first_lane: int = 0,
        all_lanes: int = 1,
    ) -> None:
        """out = x * mask / (1 - rate). The mask depends on random = [seed, step], salt, row and column.

        A rank says how many lanes it has, which is its first, and how many there are in all.
        """

    @operation
    def normalize(
        self,
        x: ByRow[Signals],
        gain: Reals,
        bias: Reals | None,
        out: ByRow[New[Signals]],
        moments: ByRow[New[Reals]],
        epsilon: float,
    ) -> None:
        """Layer norm, or RMS norm if there is no bias. moments [rows, 2] gets mean and 1 / deviation."""

    @operation
    def normalize_backward(
        self,
        error: ByRow[Signals],
        x: ByRow[Signals],
        gain: Reals,
        moments: ByRow[Reals],
        centered: bool,
        out: ByRow[New[Signals]],
        add: bool,
    ) -> None:
        """The error of x. `centered` is for layer norm."""

    @operation
    def gain_gradient(
        self, error: ByRow[Signals], x: ByRow[Signals], moments: ByRow[Reals], gradient: Sum[Reals]
    ) -> None:
        """The gradient of normalize's gain."""

    # Across time

    @operation
    def tap(
        self, x: ByRow[Signals], position: ByRow[Ints], lag: int, out: ByRow[Out[Signals]], column: int
    ) -> None:
        """Copy x, already shifted by `lag` frames, into out from `column` on; zero where position < lag."""

    @operation
    def tap_backward(
        self,
        error: ByRow[Signals],
        column: int,
        position: ByRow[Ints],
        lag: int,
        out: ByRow[New[Signals]],
        add: bool,
    ) -> None:
        """The error of a tap's x, from the columns of `error` that it filled."""

    @operation
    def tap_initial(
        self, initial: Reals, width: int, position: Ints, lag: int, out: Out[Reals], column: int
    ) -> None:
        """After a tap, fill in the frames that reach back before the start.

        initial has one row for all frames, or one for each. A row is the last frames before the start, oldest
        first, each `width` wide; its oldest also stands for any before it.
        """

    @operation
    def teach(self, x: Reals, truth: Reals, position: Ints, frames: int, out: Out[Reals]) -> None:
        """out = truth where it is not NaN and 0 <= position < frames, and x elsewhere."""

    @operation
    def teach_backward(
        self, error: Reals, truth: Reals, position: Ints, frames: int, out: Out[Reals], add: bool
    ) -> None:
        """out = error where teach took x, and zero elsewhere."""

    @operation
    def carry(self, x: Out[Signals], history: int, advance: Ints) -> None:
        """Move each lane's frames back by advance[lane] (int32), into the first `history` frames of x."""

    @operation
    def memory(
        self, x: Signals, taps: Reals, position: Ints, lanes: int, order: int, stride: int, out: New[Signals]
    ) -> None:
        """The FSMN filter. x has order * stride frames more than position, in front, and out may end sooner.

        taps is [count] or [count, width]: first those for 0..order strides back, then 1.. strides ahead.
        A tap joins two frames only if the later one's position is at least the distance between them.
        """

    @operation
    def memory_backward(
        self,
        error: Signals,
        taps: Reals,
        position: Ints,
        lanes: int,
        order: int,
        stride: int,
        out: Out[Signals],
    ) -> None:
        """Add the error of x to out, which ends where `error` ends and may start earlier."""

    @operation
    def memory_gradient(
        self,
        error: Signals,
        x: Signals,
        position: Ints,
        lanes: int,
        order: int,
        stride: int,
        gradient: Sum[Reals],
    ) -> None:
        """The gradient of the filter's taps."""

    @operation
    def attention(
        self,
        query: Reals,
        key: Reals,
        value: Reals,
        bias: Reals,
        position: Ints,
        lanes: int,
        order: int,
        out: New[Reals],
    ) -> None:
        """Each head's sum of the values, weighted by softmax(query . key / sqrt(its width) + bias).

        The heads' columns lie side by side. key and value have `order` frames more than query, in front.
        bias is [heads, lookahead + 1 + order], from the furthest frame ahead to the furthest back. Two frames
        are joined only if the later one's position is at least the distance between them. A hole gets zero.
        out may end sooner than query.
        """

    @operation
    def attention_backward(
        self,
        error: Reals,
        query: Reals,
        key: Reals,
        value: Reals,
        bias: Reals,
        position: Ints,
        lanes: int,
        order: int,
        query_error: New[Reals],
        add: bool,
        key_error: Out[Reals],
        value_error: Out[Reals],
        gradient: Sum[Reals],
    ) -> None:
        """The inputs' errors and the bias's gradient.

        key_error and value_error are always added to. They end where `error` ends, and may start earlier.
        """

    @operation
    def fofe(self, x: Reals, alphas: Reals, position: Ints, z: Out[Reals]) -> None:
        """z(t) = alpha z(t-1) + x(t), the alphas side by side. z has one frame more than x, in front."""

    @operation
    def fofe_backward(
        self, error: Out[Reals], alphas: Reals, position: Ints, out: Out[Reals], add: bool
    ) -> None:
        """Pass the error of z (shaped like it) back through time in place, and on to x."""

    # Cells, for one frame. `gates` comes in as sums, a block of columns a gate, and is left activated.

    def lstm_cell(self, gates: Array, position: Array, cell: Array, out: Array) -> None:
        """The gates are input, forget, candidate and output. cell holds the frame before, then this one."""
        self._lstm_cell(gates, position, cell[: len(out)], cell[len(out) :], out)

    @operation
    def _lstm_cell(
        self,
        gates: ByRow[Out[Reals]],
        position: ByRow[Ints],
        last_cell: ByRow[Reals],
        cell: ByRow[New[Reals]],
        out: ByRow[New[Reals]],
    ) -> None: ...

    def lstm_cell_backward(
        self, error: Array, gates: Array, position: Array, cell: Array, cell_error: Array, out: Array
    ) -> None:
        """Write the error of the gates' sums to out, and add to both frames of cell_error."""
        last, now = slice(len(out)), slice(len(out), None)
        self._lstm_cell_backward(
            error, gates, position, cell[last], cell[now], cell_error[last], cell_error[now], out
        )

    @operation
    def _lstm_cell_backward(
        self,
        error: ByRow[Reals],
        gates: ByRow[Reals],
        position: ByRow[Ints],
        last_cell: ByRow[Reals],
        cell: ByRow[Reals],
        last_cell_error: ByRow[Out[Reals]],
        cell_error: ByRow[Out[Reals]],
        out: ByRow[New[Reals]],
    ) -> None: ...

    @operation
    def gru_cell(
        self,
        gates: ByRow[Out[Reals]],
        recurrent: ByRow[Reals],
        previous: ByRow[Reals],
        out: ByRow[New[Reals]],
    ) -> None:
        """The gates are reset, update and candidate; `recurrent` has the last output's part of each."""

    @operation
    def gru_cell_backward(
        self,
        error: ByRow[Reals],
        gates: ByRow[Reals],
        recurrent: ByRow[Reals],
        previous: ByRow[Reals],
        gate_errors: ByRow[Out[Reals]],
        recurrent_errors: ByRow[Out[Reals]],
        previous_error: ByRow[Out[Reals]],
    ) -> None:
        """Write the errors of gru_cell's three inputs."""

    # Utterances. A lane holds one, of lengths[lane] frames (int32).

    @operation
    def reverse(self, x: Signals, lengths: Ints, out: Out[Signals], add: bool) -> None:
        """Each utterance backwards, and zero after its end."""

    @operation
    def mask_bands(
        self,
        x: Out[Signals],
        lengths: Ints,
        first_frame: int,
        shape: Longs,
        random: Longs,
        salt: int,
        first_lane: int = 0,
    ) -> None:
        """Zero random runs of frames and bands of columns, chosen anew for each lane.

        shape is int64: the number of runs, their greatest length, and that as a percentage of the utterance;
        the number of bands, their greatest width, and the number of columns after which they repeat.
        """

    @operation
    def ctc_forward(
        self,
        log_probs: Reals,
        targets: Ints,
        lengths: Ints,
        weight: float,
        alphas: Out[Doubles],
        losses: Out[Reals],
        marks: Out[Ints],
    ) -> None:
        """Spread weight times each utterance's loss over its frames, and mark them for `tally`.

        A lane's targets are its labels and then zeros; class 0 is the blank. An utterance with a -1, or too
        short for its labels, does not count. alphas is float64 [rows, 2 * most labels + 1].
        """

    @operation
    def ctc_backward(
        self,
        log_probs: Out[Reals],
        targets: Ints,
        lengths: Ints,
        weight: float,
        alphas: Out[Doubles],
        marks: Ints,
        betas: Out[Doubles],
    ) -> None:
        """Then overwrite log_probs with the gradient of the logits. betas is scratch for two frames."""

    @operation
    def pool_targets(
        self,
        log_probs: Reals,
        targets: Ints,
        lanes: int,
        earliest: int,
        none: int,
        keep_none: bool,
        chosen: Out[Ints],
    ) -> None:
        """A lane's targets are its one label, or -1. Choose a target at up to two frames, and -1 elsewhere.

        A label other than `none` is the target where it is likeliest from frame `earliest` on or, in a lane
        that ends sooner, at its end. Where some third class is likeliest, the target is the likelier of the
        label and `none`. With `keep_none`, all targets `none` stay.
        """

    # From samples to a network's input

    @operation
    def filterbank(
        self,
        samples: Reals,
        count: Ints,
        shift: int,
        preemphasis: float,
        window: Reals,
        cosines: Reals,
        sines: Reals,
        bit_reversed: Ints,
        filters: Reals,
        bands: Ints,
        scratch: Out[Reals],
        out: Out[Reals],
    ) -> None:
        """Kaldi's log mel energies of count[0] frames, `shift` samples apart, in the first rows of out.

        window to bands are the `tables` of a `Filterbank`. scratch is [rows, 2 * the size of the FFT].
        """

    @operation
    def splice(
        self,
        x: Reals,
        shift: Doubles,
        scale: Doubles,
        arrival: Ints,
        every: int,
        out: New[Reals],
        position: New[Ints],
    ) -> None:
        """Each row of out is consecutive rows of (x - shift) / scale, and starts `every` rows after the last.

        `Arrival` says where the first starts, and which rows repeat at the edges. Holes are zero. position
        gets the frames' positions; it ends where out ends, and may start earlier.
        """

    # A prefix tree. A node is a row number, the same in every store; -1 is none. All ids are int32.

    @operation
    def link_nodes(self, nodes: Ints, parents: Ints, parent_of: Out[Ints], ancestors: Out[Ints]) -> None:
        """Hang each lane's new nodes, one a frame, in a chain from parents[lane], by setting parent_of.

        ancestors [depth, lanes] gets that parent, its parent, and so on.
        """

    @operation
    def recall_frames(self, store: Reals, ancestors: Ints, lags: Ints, history: Out[Reals]) -> None:
        """For each lag, copy the lanes' ancestors so far back into `history`, whose last frame is lag 1."""

    @operation
    def store_frames(self, x: Reals, nodes: Ints, store: Out[Reals]) -> None:
        """store[nodes[i]] = x[i]."""

    # Tables

    @operation
    def gather_rows(self, table: Reals, ids: ByRow[Ints], scale: float, out: ByRow[New[Signals]]) -> None:
        """out[i] = scale * table[ids[i]], or zero."""

    @operation
    def hash_pairs(self, codes: Reals, factor: int, buckets: int, ids: Out[Ints]) -> None:
        """ids[i] = (factor * codes[i, 0] + codes[i, 1]) % buckets, in 64 bits; -1 if the second code is 0."""

    @operation
    def claim_rows(self, ids: Ints, slot_of: Out[Ints], claimed: Out[Ints], count: Out[Ints]) -> None:
        """Give each id a slot, unless it has one: slot_of[id] = count++ and claimed[slot] = id."""

    def release_rows(self, slot_of: Array, claimed: Array, count: Array) -> None:
        """Free all slots. `claimed` keeps the ids that had one, followed by -1."""
        self._release_rows(slot_of, claimed, count)
        self.clear(count)

    @operation
    def _release_rows(self, slot_of: Out[Ints], claimed: Out[Ints], count: Ints) -> None: ...

    @operation
    def scatter_rows(
        self, x: ByRow[Signals], ids: ByRow[Ints], slot_of: Ints | None, scale: float, out: Out[Reals]
    ) -> None:
        """out[slot_of[ids[i]]] += scale * x[i]; without slot_of, an id is its own slot."""

    # Losses. Each writes a loss a row, and overwrites its scores with `weight` times their gradient.

    @operation
    def softmax_loss(
        self,
        logits: ByRow[Out[Signals]],
        bias: FlatReals,
        targets: ByRow[Ints],
        weight: float,
        losses: ByRow[New[Reals]],
    ) -> None:
        """Cross-entropy of the softmax of logits + bias."""

    @operation
    def summarize_logits(self, logits: Reals, bias: FlatReals, add: bool, out: Out[Reals]) -> None:
        """Fold some classes' logits into out [rows, Summary]."""

    @operation
    def chosen_logits(
        self, hidden: Reals, table: Reals, bias: FlatReals, pairs: Ints, out: Out[Reals]
    ) -> None:
        """out[p] = hidden[row] . table[id] + bias[id], for pairs[p] = (row, id); 0 if the id is -1."""

    @operation
    def log_softmax(self, logits: Out[Reals], bias: FlatReals) -> None:
        """Add the bias and normalize, in place."""

    @operation
    def regression_loss(
        self,
        y: Reals,
        targets: Reals,
        units: Reals,
        squared: bool,
        weight: float,
        losses: Out[Reals],
        slopes: Out[Reals],
        marks: Out[Ints],
    ) -> None:
        """For e = (y - target) * units[column], the loss is weight * e^2 or weight * |e|; 0 for a NaN target.

        The losses, their slopes and the marks for `tally` are all shaped like y.
        """

    @operation
    def draw_noise(
        self, cumulative: Doubles, random: Longs, salt: int, ids: Out[Ints], even: bool = False
    ) -> None:
        """Sample ids from a float64 distribution function, as a function of random = [seed, step].

        `even` takes equally spaced quantiles, which each step moves on by 0.618 of their spacing.
        """

    @operation
    def noise_offsets(
        self, noise: ByRow[Ints], bias: FlatReals, baseline: Reals, out: ByRow[New[Reals]]
    ) -> None:
        """out[k] = bias[noise[k]] - baseline[noise[k]]."""

    @operation
    def nce_loss(
        self,
        scores: ByRow[Out[Signals]],
        offsets: Reals,
        hidden: ByRow[Signals],
        table: Reals,
        bias: FlatReals,
        baseline: Reals,
        targets: ByRow[Ints],
        weight: float,
        target_errors: ByRow[New[FlatReals]],
        losses: ByRow[New[Reals]],
    ) -> None:
        """The noise words' logits are scores + offsets; a target's is hidden . table + bias - baseline."""

    @operation
    def nce_target_backward(
        self,
        target_errors: ByRow[FlatReals],
        targets: ByRow[Ints],
        hidden: ByRow[Signals],
        table: Reals,
        out: ByRow[Out[Signals]],
        rows: ByRow[New[Signals]],
    ) -> None:
        """out[i] += target_errors[i] * table[targets[i]], and rows[i] = target_errors[i] * hidden[i]."""

    @operation
    def tally(self, losses: FlatReals, targets: FlatInts, status: Out[Doubles]) -> None:
        """Add the losses, and the number of targets, to Status.LOSS and Status.COUNT."""

    # Between ranks

    @operation
    def all_reduce(self, x: Out[AnyArray]) -> None:
        """x = the sum of every rank's x."""

    @operation
    def all_gather(self, x: AnyArray, out: Out[AnyArray], count: Ints | None = None) -> None:
        """out = every rank's x, end to end. A rank's rows past its count[0] may be left out."""

    # Updates. `codes` gives the layouts of status, rules and pieces.

    @operation
    def square_sums(self, gradient: Reals, pieces: Longs, sums: Out[Doubles]) -> None:
        """The float64 sum of squares of each piece."""

    @operation
    def plan_update(
        self, sums: Doubles, pieces: Longs, rules: Out[Doubles], random: Longs, status: Out[Doubles]
    ) -> None:
        """Decide whether to update, and set each parameter's scale: 1 / count, clipped by norm."""

    @operation
    def update_dense(
        self,
        method: Method,
        values: Out[Reals],
        gradient: Out[Reals],
        first: Out[Reals],
        second: Out[Reals],
        pieces: Longs,
        rules: Doubles,
        control: Doubles,
        status: Doubles,
    ) -> None:
        """Update the pieces of the flat values, and clear their gradient. An unused moment may be empty.

        control holds the learning rate, then AdamW's second beta and epsilon, or Rprop's increase, decrease,
        and least and most step. Rprop's moments are its last sign, and its step in units of the rate.
        """

    @operation
    def nesterov(
        self,
        gradient: FlatReals,
        velocity: Out[FlatReals],
        rule: Doubles,
        status: Doubles,
        out: Out[FlatReals],
    ) -> None:
        """velocity = momentum velocity + g; out = g + momentum velocity, for the scaled, clipped gradient g.

        Nothing is written unless the update is to be made.
        """

    @operation
    def newton_schulz(self, gram: Reals, squares: Doubles | None, factor: Out[Reals]) -> None:
        """Given gram = x x' and factor = gram^2, make the factor that brings x nearer to orthogonal.

        `squares` is gram's sum of squares, in float64 parts. With it, the factor first scales x by that sum's
        inverse fourth root, which leaves no singular value above 1.
        """

    def update_rows(
        self,
        method: Method,
        state: tuple[Array, ...],
        slots: tuple[Array, Array, Array],
        rule: Array,
        control: Array,
        status: Array,
    ) -> None:
        """As `update_dense` for a table's claimed rows, whose slots (slot_of, claimed, count) are then freed.

        state is the values, the gradient, and the first and second moment.
        """
        values, gradient, first, second = state
        self._update_rows(method, values, gradient, first, second, *slots, rule, control, status)
        self.clear(slots[2])

    @operation
    def _update_rows(
        self,
        method: Method,
        values: Out[Reals],
        gradient: Out[Reals],
        first: Out[Reals],
        second: Out[Reals],
        slot_of: Out[Ints],
        claimed: Ints,
        count: Ints,
        rule: Doubles,
        control: Doubles,
        status: Doubles,
    ) -> None: ...
