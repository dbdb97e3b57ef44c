"""The operations that networks are made of. Each is a kernel of the same name on every device.

Matrices have a row a frame, time-major: row `t * lanes + lane`. `position` (int32, one a row) counts
frames since the last reset, and is -1 in holes. An id or target of -1 means none. With `add`, a result is
added to `out`; without it, what `out` held does not matter. Parameter gradients are always added.
"""

import math
from typing import final

import numpy as np

from nnlm.backend.codes import Activation, Method
from nnlm.backend.device import (
    ALL_GATHER,
    ALL_REDUCE,
    Array,
)
from nnlm.backend.recorder import Recorder


@final
class Ops(Recorder):
    # Dense arithmetic

    def gemm(
        self, a: Array, b: Array, out: Array, add: bool, transpose_a: bool = False, transpose_b: bool = False
    ) -> None:
        """out = op(a) op(b)."""
        rows, inner = a.shape[::-1] if transpose_a else a.shape
        if (b.shape[::-1] if transpose_b else b.shape) != (inner, out.shape[1]) or rows != len(out):
            raise ValueError(f"cannot multiply {a.shape} and {b.shape} into {out.shape}")
        self._call("gemm", a, b, out, add, transpose_a, transpose_b)

    def clear(self, x: Array) -> None:
        """Zero an array of any type of four or eight bytes."""
        self._call("clear", Array(x.address, (x.nbytes // 4,), np.dtype(np.int32), x.owner))

    def total(self, a: Array, b: Array | None, out: Array, add: bool) -> None:
        """out = a + b, or a alone."""
        self._call("total", a.flat, None if b is None else b.flat, out.flat, add)

    def product(self, a: Array, b: Array, out: Array, add: bool) -> None:
        """out = a * b, element by element."""
        self._call("product", a.flat, b.flat, out.flat, add)

    def clamp(self, x: Array, limit: float) -> None:
        """Keep x within +-limit, in place. NaN stays NaN."""
        self._call("clamp", x.flat, float(limit))

    def weigh(self, x: Array, weights: Array) -> None:
        """x *= weights, which has x's shape or one column."""
        self._call("weigh", x.view(len(x), math.prod(x.shape[1:])), weights)

    def column_sums(self, x: Array, out: Array) -> None:
        """out[j] += sum of x[:, j]."""
        self._call("column_sums", x, out.flat)

    def activate(self, x: Array, bias: Array | None, kind: Activation, before: Array | None) -> None:
        """x = f(x + bias), in place. GELU needs `before`, and keeps x + bias there."""
        self._call("activate", x, bias, kind, before)

    def activate_backward(self, error: Array, saved: Array, kind: Activation) -> None:
        """error *= f', from the activation's output or, for GELU, its input."""
        self._call("activate_backward", error.flat, saved.flat, kind)

    def dropout(
        self,
        x: Array,
        out: Array,
        add: bool,
        rate: float,
        random: Array,
        salt: int,
        first_row: int,
        lanes: tuple[int, int, int] = (1, 0, 1),
    ) -> None:
        """out = x * mask / (1 - rate). The mask depends on random = [seed, step], salt, row and column.

        A rank gives `lanes`: how many it has, its first, and how many there are in all.
        """
        self._call("dropout", x, out, add, float(rate), random, salt, first_row, *lanes)

    def normalize(
        self, x: Array, gain: Array, bias: Array | None, out: Array, moments: Array, epsilon: float
    ) -> None:
        """Layer norm, or RMS norm if there is no bias. moments [rows, 2] gets mean and 1 / deviation."""
        self._call("normalize", x, gain, bias, out, moments, float(epsilon))

    def normalize_backward(
        self, error: Array, x: Array, gain: Array, moments: Array, centered: bool, out: Array, add: bool
    ) -> None:
        self._call("normalize_backward", error, x, gain, moments, centered, out, add)

    def gain_gradient(self, error: Array, x: Array, moments: Array, gradient: Array) -> None:
        self._call("gain_gradient", error, x, moments, gradient)

    # Across time

    def tap(self, x: Array, position: Array, lag: int, out: Array, column: int) -> None:
        """Copy x, already shifted by `lag` frames, into out from `column` on; zero where position < lag."""
        self._call("tap", x, position, lag, out, column)

    def tap_backward(
        self, error: Array, column: int, position: Array, lag: int, out: Array, add: bool
    ) -> None:
        self._call("tap_backward", error, column, position, lag, out, add)

    def tap_initial(
        self, initial: Array, width: int, position: Array, lag: int, out: Array, column: int
    ) -> None:
        """After a tap, fill in the frames that reach back before the start.

        initial has one row for all frames, or one for each. A row is the last frames before the start, oldest
        first, each `width` wide; its oldest also stands for any before it.
        """
        self._call("tap_initial", initial, width, position, lag, out, column)

    def teach(self, x: Array, truth: Array, position: Array, frames: int, out: Array) -> None:
        """out = truth where it is not NaN and 0 <= position < frames, and x elsewhere."""
        self._call("teach", x, truth, position, frames, out)

    def teach_backward(
        self, error: Array, truth: Array, position: Array, frames: int, out: Array, add: bool
    ) -> None:
        self._call("teach_backward", error, truth, position, frames, out, add)

    def carry(self, x: Array, history: int, advance: Array) -> None:
        """Move each lane's frames back by advance[lane] (int32), into the first `history` frames of x."""
        self._call("carry", x, history, advance)

    def memory(
        self, x: Array, taps: Array, position: Array, lanes: int, order: int, stride: int, out: Array
    ) -> None:
        """The FSMN filter. x has order * stride frames more than out, in front.

        taps is [count] or [count, width]: first those for 0..order strides back, then 1.. strides ahead.
        A tap joins two frames only if the later one's position is at least the distance between them.
        """
        self._call("memory", x, taps, position, lanes, order, stride, out)

    def memory_backward(
        self, error: Array, taps: Array, position: Array, lanes: int, order: int, stride: int, out: Array
    ) -> None:
        """Add the error of x to out, which ends where `error` ends and may start earlier."""
        self._call("memory_backward", error, taps, position, lanes, order, stride, out)

    def memory_gradient(
        self, error: Array, x: Array, position: Array, lanes: int, order: int, stride: int, gradient: Array
    ) -> None:
        self._call("memory_gradient", error, x, position, lanes, order, stride, gradient)

    def fofe(self, x: Array, alphas: Array, position: Array, z: Array) -> None:
        """z(t) = alpha z(t-1) + x(t), the alphas side by side. z has one frame more than x, in front."""
        self._call("fofe", x, alphas, position, z)

    def fofe_backward(self, error: Array, alphas: Array, position: Array, out: Array, add: bool) -> None:
        """Pass the error of z (shaped like it) back through time in place, and on to x."""
        self._call("fofe_backward", error, alphas, position, out, add)

    # Cells, for one frame. `gates` comes in as sums, a block of columns a gate, and is left activated.

    def lstm_cell(self, gates: Array, position: Array, cell: Array, out: Array) -> None:
        """The gates are input, forget, candidate and output. cell holds the frame before, then this one."""
        self._call("lstm_cell", gates, position, cell, out)

    def lstm_cell_backward(
        self, error: Array, gates: Array, position: Array, cell: Array, cell_error: Array, out: Array
    ) -> None:
        """Write the error of the gates' sums to out, and add to both frames of cell_error."""
        self._call("lstm_cell_backward", error, gates, position, cell, cell_error, out)

    def gru_cell(self, gates: Array, recurrent: Array, previous: Array, out: Array) -> None:
        """The gates are reset, update and candidate; `recurrent` has the last output's part of each."""
        self._call("gru_cell", gates, recurrent, previous, out)

    def gru_cell_backward(
        self, error: Array, saved: tuple[Array, Array, Array], errors: tuple[Array, Array, Array]
    ) -> None:
        """Write the errors of gru_cell's three inputs."""
        self._call("gru_cell_backward", error, *saved, *errors)

    # Utterances. A lane holds one, of lengths[lane] frames (int32).

    def reverse(self, x: Array, lengths: Array, out: Array, add: bool) -> None:
        """Each utterance backwards, and zero after its end."""
        self._call("reverse", x, lengths, out, add)

    def mask_bands(
        self,
        x: Array,
        lengths: Array,
        first_frame: int,
        shape: Array,
        random: Array,
        salt: int,
        first_lane: int = 0,
    ) -> None:
        """Zero random runs of frames and bands of columns, chosen anew for each lane.

        shape is int64: the number of runs, their greatest length, and that as a percentage of the utterance;
        the number of bands, their greatest width, and the number of columns after which they repeat.
        """
        self._call("mask_bands", x, lengths, first_frame, shape, random, salt, first_lane)

    def ctc_forward(
        self,
        log_probs: Array,
        targets: Array,
        lengths: Array,
        weight: float,
        alphas: Array,
        losses: Array,
        marks: Array,
    ) -> None:
        """Spread weight times each utterance's loss over its frames, and mark them for `tally`.

        A lane's targets are its labels and then zeros; class 0 is the blank. An utterance with a -1, or too
        short for its labels, does not count. alphas is float64 [rows, 2 * most labels + 1].
        """
        self._call("ctc_forward", log_probs, targets, lengths, float(weight), alphas, losses, marks)

    def ctc_backward(
        self,
        log_probs: Array,
        targets: Array,
        lengths: Array,
        weight: float,
        alphas: Array,
        marks: Array,
        betas: Array,
    ) -> None:
        """Then overwrite log_probs with the gradient of the logits. betas is scratch for two frames."""
        self._call("ctc_backward", log_probs, targets, lengths, float(weight), alphas, marks, betas)

    # A prefix tree. A node is a row number, the same in every store; -1 is none. All ids are int32.

    def link_nodes(self, nodes: Array, parents: Array, parent_of: Array, ancestors: Array) -> None:
        """Hang each lane's new nodes, one a frame, in a chain from parents[lane], by setting parent_of.

        ancestors [depth, lanes] gets that parent, its parent, and so on.
        """
        self._call("link_nodes", nodes, parents, parent_of, ancestors)

    def recall_frames(self, store: Array, ancestors: Array, lags: Array, history: Array) -> None:
        """For each lag, copy the lanes' ancestors so far back into `history`, whose last frame is lag 1."""
        self._call("recall_frames", store, ancestors, lags, history)

    def store_frames(self, x: Array, nodes: Array, store: Array) -> None:
        """store[nodes[i]] = x[i]."""
        self._call("store_frames", x, nodes, store)

    # Tables

    def gather_rows(self, table: Array, ids: Array, scale: float, out: Array) -> None:
        """out[i] = scale * table[ids[i]], or zero."""
        self._call("gather_rows", table, ids, float(scale), out)

    def claim_rows(self, ids: Array, slot_of: Array, claimed: Array, count: Array) -> None:
        """Give each id a slot, unless it has one: slot_of[id] = count++ and claimed[slot] = id."""
        self._call("claim_rows", ids, slot_of, claimed, count)

    def release_rows(self, slot_of: Array, claimed: Array, count: Array) -> None:
        """Free all slots. `claimed` keeps the ids that had one, followed by -1."""
        self._call("release_rows", slot_of, claimed, count)
        self.clear(count)

    def scatter_rows(self, x: Array, ids: Array, slot_of: Array | None, scale: float, out: Array) -> None:
        """out[slot_of[ids[i]]] += scale * x[i]; without slot_of, an id is its own slot."""
        self._call("scatter_rows", x, ids, slot_of, float(scale), out)

    # Losses. Each writes a loss a row, and overwrites its scores with `weight` times their gradient.

    def softmax_loss(self, logits: Array, bias: Array, targets: Array, weight: float, losses: Array) -> None:
        self._call("softmax_loss", logits, bias.flat, targets, float(weight), losses)

    def summarize_logits(self, logits: Array, bias: Array, add: bool, out: Array) -> None:
        """Fold some classes' logits into out [rows, Summary]."""
        self._call("summarize_logits", logits, bias.flat, add, out)

    def chosen_logits(self, hidden: Array, table: Array, bias: Array, pairs: Array, out: Array) -> None:
        """out[p] = hidden[row] . table[id] + bias[id], for pairs[p] = (row, id); 0 if the id is -1."""
        self._call("chosen_logits", hidden, table, bias.flat, pairs, out)

    def log_softmax(self, logits: Array, bias: Array) -> None:
        """Add the bias and normalize, in place."""
        self._call("log_softmax", logits, bias.flat)

    def regression_loss(
        self, y: Array, targets: Array, units: Array, squared: bool, weight: float, out: tuple[Array, ...]
    ) -> None:
        """For e = (y - target) * units[column], write weight * e^2 or weight * |e|; 0 for a NaN target.

        out is three arrays shaped like y: the losses, their slopes, and int32 marks for `tally`.
        """
        self._call("regression_loss", y, targets, units, squared, float(weight), *out)

    def draw_noise(self, cumulative: Array, random: Array, salt: int, ids: Array, even: bool = False) -> None:
        """Sample ids from a float64 distribution function, as a function of random = [seed, step].

        `even` takes equally spaced quantiles, which each step moves on by 0.618 of their spacing.
        """
        self._call("draw_noise", cumulative, random, salt, ids, even)

    def noise_offsets(self, noise: Array, bias: Array, baseline: Array, out: Array) -> None:
        """out[k] = bias[noise[k]] - baseline[noise[k]]."""
        self._call("noise_offsets", noise, bias.flat, baseline, out)

    def nce_loss(
        self,
        scores: Array,
        offsets: Array,
        hidden: Array,
        table: Array,
        bias: Array,
        baseline: Array,
        targets: Array,
        weight: float,
        target_errors: Array,
        losses: Array,
    ) -> None:
        """The noise words' logits are scores + offsets; a target's is hidden . table + bias - baseline."""
        arrays = scores, offsets, hidden, table, bias.flat, baseline, targets
        self._call("nce_loss", *arrays, float(weight), target_errors.flat, losses)

    def nce_target_backward(
        self, target_errors: Array, targets: Array, hidden: Array, table: Array, out: Array, rows: Array
    ) -> None:
        """out[i] += target_errors[i] * table[targets[i]], and rows[i] = target_errors[i] * hidden[i]."""
        self._call("nce_target_backward", target_errors.flat, targets, hidden, table, out, rows)

    def tally(self, losses: Array, targets: Array, status: Array) -> None:
        """Add the losses, and the number of targets, to Status.LOSS and Status.COUNT."""
        self._call("tally", losses.flat, targets.flat, status)

    # Between ranks

    def all_reduce(self, x: Array) -> None:
        """x = the sum of every rank's x."""
        self._call(ALL_REDUCE, x)

    def all_gather(self, x: Array, out: Array) -> None:
        """out = every rank's x, end to end."""
        self._call(ALL_GATHER, x, out)

    # Updates. `codes` gives the layouts of status, rules and pieces.

    def square_sums(self, gradient: Array, pieces: Array, sums: Array) -> None:
        """The float64 sum of squares of each piece."""
        self._call("square_sums", gradient, pieces, sums)

    def plan_update(self, sums: Array, pieces: Array, rules: Array, random: Array, status: Array) -> None:
        """Decide whether to update, and set each parameter's scale: 1 / count, clipped by norm."""
        self._call("plan_update", sums, pieces, rules, random, status)

    def update_dense(
        self,
        method: Method,
        state: tuple[Array, ...],
        pieces: Array,
        rules: Array,
        control: Array,
        status: Array,
    ) -> None:
        """Update the pieces and clear their gradient.

        state is the flat values, gradient, first and second moment; a moment that is not used may be empty.
        control is float64: the learning rate, then AdamW's second beta and epsilon, or Rprop's increase,
        decrease, and least and most step. Rprop keeps its last sign, and its step in units of the rate.
        """
        self._call("update_dense", method, *state, pieces, rules, control, status)

    def nesterov(self, gradient: Array, velocity: Array, rule: Array, status: Array, out: Array) -> None:
        """velocity = momentum velocity + g; out = g + momentum velocity, for the scaled, clipped gradient g.

        Nothing is written unless the update is to be made.
        """
        self._call("nesterov", gradient.flat, velocity.flat, rule, status, out.flat)

    def newton_schulz(self, gram: Array, squares: Array | None, factor: Array) -> None:
        """Given gram = x x' and factor = gram^2, make the factor that brings x nearer to orthogonal.

        `squares` is gram's sum of squares, in float64 parts. With it, the factor first scales x by that sum's
        inverse fourth root, which leaves no singular value above 1.
        """
        self._call("newton_schulz", gram, squares, factor)

    def update_rows(
        self,
        method: Method,
        state: tuple[Array, ...],
        slots: tuple[Array, Array, Array],
        rule: Array,
        control: Array,
        status: Array,
    ) -> None:
        """The same for a table's claimed rows, whose slots (slot_of, claimed, count) are then released."""
        self._call("update_rows", method, *state, *slots, rule, control, status)
        self.clear(slots[2])
