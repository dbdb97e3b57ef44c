"""How each kernel's threads are laid out, and which of its arrays it takes several columns at a time."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from nnlm.backend.cuda.shapes import (
    ATTENTION_KEYS,
    GRADIENT_TAPS,
    LARGEST_BLOCK,
    TILE,
    Shape,
    blocks,
    cells,
    each,
    rows,
    strips,
)

PACK = 4  # float32 columns in one 16-byte load


class Layout(NamedTuple):
    """`shape` gets the arguments as attributes; an array has .rows, .columns and .size.

    `packed` names the arrays whose elements are packs, and any column numbers in them; their columns are
    counted in packs. A pack is PACK reals if all of those divide by it and the call's reals are aligned, and
    otherwise one real. It is "" if the kernel makes its own packs, and None if it uses none.

    With bfloat16 signals, `mixed_pack` takes the place of PACK. If all are so, twice that is tried first.
    """

    shape: Callable[[Any], Shape]
    packed: str | None = None
    most_threads: int = LARGEST_BLOCK  # in a block; fewer leave each more registers
    mixed_pack: int = PACK

    def is_packed(self, name: str) -> bool:
        return name in (self.packed or "").split()


def _cells_of(x: Any) -> Shape:
    return cells(x.rows, x.columns)


def _rows_of(x: Any) -> Shape:
    return rows(x.rows, x.columns)


def _tiles(a: Any, rows: int) -> int:
    """As `Tiling` of filters.cu counts them."""
    step: int = a.stride * a.lanes
    return min(step, rows) * math.ceil(rows / (TILE * step))


def _filter_gradient(a: Any) -> Shape:
    back, ahead = a.order + 1, a.gradient.rows - a.order - 1
    groups = math.ceil(back / GRADIENT_TAPS) + math.ceil(ahead / GRADIENT_TAPS)
    return strips(_tiles(a, a.error.rows), a.error.columns, groups)


def _query_tiles(a: Any) -> Shape:
    """As `QueryTile` of attention.cu counts them, with a thread for each key."""
    frames = a.query.rows // a.lanes
    keys = min(ATTENTION_KEYS, a.bias.columns + min(frames, TILE) - 1)
    return blocks(math.ceil(frames / TILE) * a.lanes * a.bias.rows, 4 * keys)


def _pieces(a: Any) -> Shape:
    """Only the device knows the pieces' lengths, so blocks are sized for the mean."""
    return blocks(a.pieces.rows, a.gradient.size / max(a.pieces.rows, 1) / PACK)


def _carried_rows(a: Any) -> int:
    history: int = a.history * a.advance.rows
    return min(history, int(a.x.rows) - history)


LAYOUTS = {
    # dense.cu
    "clear": Layout(lambda a: each(a.x.size / 4)),
    "total": Layout(lambda a: each(a.out.size), "a b out"),
    "product": Layout(lambda a: each(a.out.size), "a b out"),
    "column_sums": Layout(lambda a: strips(a.x.rows / 2, a.x.columns), "x"),
    "activate": Layout(lambda a: _cells_of(a.x), "x bias before"),
    "activate_backward": Layout(lambda a: each(a.error.size), "error saved"),
    "dropout": Layout(lambda a: _rows_of(a.x), "x out"),
    "normalize": Layout(lambda a: _rows_of(a.x), "x gain bias out"),
    "normalize_backward": Layout(lambda a: _rows_of(a.x), "error x gain out"),
    "gain_gradient": Layout(lambda a: strips(a.x.rows / 2, a.x.columns), "error x"),
    "clamp": Layout(lambda a: each(a.x.size)),
    "weigh": Layout(lambda a: _cells_of(a.x)),
    # temporal.cu
    "tap": Layout(lambda a: _cells_of(a.x), "x out column"),
    "tap_backward": Layout(lambda a: _cells_of(a.out), "error column out"),
    "tap_initial": Layout(lambda a: cells(a.out.rows, a.width)),
    "teach": Layout(lambda a: _cells_of(a.out)),
    "teach_backward": Layout(lambda a: _cells_of(a.out)),
    "carry": Layout(lambda a: cells(_carried_rows(a), a.x.columns), "x"),
    "fofe": Layout(lambda a: cells(a.z.rows - a.x.rows, a.z.columns)),
    "fofe_backward": Layout(lambda a: cells(a.error.rows - a.out.rows, a.out.columns)),
    # filters.cu. The registers hold no wider packs
    "memory": Layout(lambda a: cells(_tiles(a, a.out.rows), a.out.columns), "x out", mixed_pack=2),
    "memory_backward": Layout(
        lambda a: cells(_tiles(a, a.out.rows), a.out.columns), "error out", mixed_pack=2
    ),
    "memory_gradient": Layout(_filter_gradient, "error x", mixed_pack=2),
    # attention.cu
    "attention": Layout(_query_tiles, "", ATTENTION_KEYS),
    "attention_backward": Layout(_query_tiles, "", ATTENTION_KEYS),
    # cells.cu
    "lstm_cell": Layout(lambda a: _cells_of(a.out)),
    "lstm_cell_backward": Layout(lambda a: _cells_of(a.error)),
    "gru_cell": Layout(lambda a: _cells_of(a.out)),
    "gru_cell_backward": Layout(lambda a: _cells_of(a.error)),
    # utterances.cu
    "reverse": Layout(lambda a: _cells_of(a.out)),
    "mask_bands": Layout(lambda a: _cells_of(a.x)),
    "ctc_forward": Layout(lambda a: blocks(a.lengths.rows, 4 * a.alphas.columns)),
    "ctc_backward": Layout(lambda a: blocks(a.lengths.rows, max(4 * a.alphas.columns, a.log_probs.columns))),
    # pooling.cu
    "pool_targets": Layout(lambda a: blocks(a.lanes, a.targets.rows // a.lanes)),
    # features.cu
    "filterbank": Layout(lambda a: blocks(a.out.rows, 2 * a.bit_reversed.rows)),
    "splice": Layout(lambda a: cells(a.position.rows, a.out.columns)),
    # tree.cu
    "link_nodes": Layout(lambda a: each(a.parents.rows)),
    "recall_frames": Layout(lambda a: cells(a.lags.rows * a.ancestors.columns, a.history.columns)),
    "store_frames": Layout(lambda a: _cells_of(a.x)),
    # tables.cu
    "gather_rows": Layout(lambda a: cells(a.ids.rows, a.out.columns), "table out"),
    "hash_pairs": Layout(lambda a: each(a.ids.rows)),
    "claim_rows": Layout(lambda a: each(a.ids.rows)),
    "scatter_rows": Layout(lambda a: cells(a.ids.rows, a.out.columns)),
    "release_rows": Layout(lambda a: each(a.claimed.rows)),
    # losses.cu
    "softmax_loss": Layout(lambda a: _rows_of(a.logits), "logits bias"),
    "summarize_logits": Layout(lambda a: _rows_of(a.logits), "logits bias"),
    "chosen_logits": Layout(lambda a: rows(a.pairs.rows, a.hidden.columns), "hidden table"),
    "log_softmax": Layout(lambda a: _rows_of(a.logits), "logits bias"),
    "regression_loss": Layout(lambda a: _cells_of(a.y)),
    "draw_noise": Layout(lambda a: each(a.ids.rows)),
    "noise_offsets": Layout(lambda a: each(a.noise.rows)),
    "nce_loss": Layout(
        lambda a: rows(a.scores.rows, max(a.scores.columns, a.hidden.columns)), "scores offsets hidden table"
    ),
    "nce_target_backward": Layout(lambda a: cells(a.targets.rows, a.out.columns), "hidden table out rows"),
    "tally": Layout(lambda a: each(a.losses.rows / 4)),
    # updates.cu
    "square_sums": Layout(_pieces, ""),
    "plan_update": Layout(lambda a: blocks(1, 4 * a.pieces.rows)),
    "update_dense": Layout(_pieces, ""),
    "update_rows": Layout(
        lambda a: blocks(min(a.claimed.rows, 4096), 4 * a.values.columns), "values gradient first second"
    ),
    "nesterov": Layout(lambda a: each(a.out.size)),
    "newton_schulz": Layout(lambda a: _rows_of(a.gram)),
}
