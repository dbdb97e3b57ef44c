// The FSMN filter and its gradients. `Ops` says what each takes and computes.
//
// A thread has one pack of columns and a tile of frames. It takes the taps in groups, and for each group
// loads the frames that the tile needs into registers once.

// TILE frames of one lane, each a stride after the last. Some may lie outside the chunk.
struct Tile {
    int first_row, step;

    __device__ int row(int t) const { return first_row + t * step; }
};

// Cuts rows into tiles, which are numbered along time first so that a block's tiles share their inputs.
struct Tiling {
    int step;
    unsigned along_time, count;

    __device__ Tiling(int rows, int step)
        : step(step), along_time((rows + TILE * step - 1) / (TILE * step)), count(along_time * smaller(step, rows)) {}
    __device__ Tile operator[](unsigned number) const {
        return {int(number / along_time + number % along_time * TILE * step), step};
    }
};

// A signal with `rows` rows in the chunk, at these positions, and perhaps a history in front.
template <class Pack>
struct Signal {
    Array<Pack> values;
    Ints position;
    int rows, stride;

    __device__ Pack value(int row, Index j) const {
        int history = int(values.rows) - rows;
        return -history <= row && row < rows ? values(history + row, j) : 0;
    }
    __device__ int position_at(int row) const { return 0 <= row && row < rows ? position[row] : -1; }
};

enum Side { EARLIER, LATER };

// What lies `nearest` to `nearest + TAP_GROUP - 1` strides to one side of each frame of a tile.
template <Side SIDE, class Pack>
struct Window {
    static constexpr int FRAMES = TILE + TAP_GROUP - 1;
    Pack values[FRAMES];
    int positions[FRAMES];  // of the later of two frames: the window's or the tile's
    int nearest, stride;

    __device__ Window(Signal<Pack> signal, Tile tile, Index j, int nearest) : nearest(nearest), stride(signal.stride) {
        int start = SIDE == LATER ? nearest : -(nearest + TAP_GROUP - 1);
        UNROLLED(u, FRAMES) {
            values[u] = signal.value(tile.row(start + u), j);
            positions[u] = signal.position_at(tile.row(SIDE == LATER ? start + u : u));
        }
    }
    __device__ Pack value(int t, int tap) const { return values[SIDE == LATER ? t + tap : t + TAP_GROUP - 1 - tap]; }
    __device__ bool joins(int t, int tap) const {
        return positions[SIDE == LATER ? t + tap : t] >= (nearest + tap) * stride;
    }
};

// Some consecutive rows of `taps`, for the distances `nearest` to `farthest`, in strides.
struct TapRange {
    int first_row, nearest, farthest;

    __device__ int row(int distance) const { return first_row + distance - nearest; }
    __device__ int groups() const { return (farthest - nearest + TAP_GROUP) / TAP_GROUP; }
};

__device__ inline TapRange taps_back(int order) { return {0, 0, order}; }

__device__ inline TapRange taps_ahead(int order, int count) { return {order + 1, 1, count - order - 1}; }

template <Side SIDE, class Pack>
__device__ inline void filter(Signal<Pack> signal, Tile tile, Index j, Reals taps, TapRange range, Pack* sums) {
    for (int nearest = range.nearest; nearest <= range.farthest; nearest += TAP_GROUP) {
        Window<SIDE, Pack> window(signal, tile, j, nearest);
        UNROLLED(tap, TAP_GROUP) {
            if (nearest + tap > range.farthest) break;
            Index k = range.row(nearest + tap);
            Pack weight = taps.columns == 1 ? taps[k] : packs_of<Pack>(taps, k * taps.columns, taps.columns)[j];
            UNROLLED(t, TILE) if (window.joins(t, tap)) sums[t] += weight * window.value(t, tap);
        }
    }
}

KERNEL(memory) {
    Signal<Pack> signal{x, position, int(out.rows), int(stride)};
    Tiling tiles(out.rows, stride * lanes);
    FOR_ROWS(number, tiles.count) FOR_COLUMNS(j, out.columns) {
        Tile tile = tiles[number];
        Pack sums[TILE] = {};
        filter<EARLIER>(signal, tile, j, taps, taps_back(order), sums);
        filter<LATER>(signal, tile, j, taps, taps_ahead(order, taps.rows), sums);
        UNROLLED(t, TILE) if (tile.row(t) < signal.rows) out(tile.row(t), j) = sums[t];
    }
}

// The same filter, mirrored in time.
KERNEL(memory_backward) {
    Signal<Pack> signal{error, position, int(error.rows), int(stride)};
    Tiling tiles(out.rows, stride * lanes);
    int history = out.rows - error.rows;
    FOR_ROWS(number, tiles.count) FOR_COLUMNS(j, out.columns) {
        Tile target = tiles[number], tile = {target.first_row - history, target.step};
        Pack sums[TILE];
        UNROLLED(t, TILE) sums[t] = tile.row(t) < signal.rows ? out(target.row(t), j) : 0;
        filter<LATER>(signal, tile, j, taps, taps_back(order), sums);
        filter<EARLIER>(signal, tile, j, taps, taps_ahead(order, taps.rows), sums);
        UNROLLED(t, TILE) if (tile.row(t) < signal.rows) out(target.row(t), j) = sums[t];
    }
}

template <Side SIDE, class Pack>
__device__ inline void add_group_gradient(
    Array<Pack> error, Signal<Pack> signal, Tiling tiles, TapRange range, int group, Out<Reals> gradient
) {
    int nearest = range.nearest + group * TAP_GROUP;
    FOR_STRIP_COLUMNS(j, error.columns) {
        Pack sums[TAP_GROUP] = {};
        if (j < error.columns) FOR_STRIP_ROWS(number, tiles.count) {
            Tile tile = tiles[number];
            Window<SIDE, Pack> window(signal, tile, j, nearest);
            UNROLLED(t, TILE) {
                Pack own = tile.row(t) < signal.rows ? error(tile.row(t), j) : 0;
                UNROLLED(tap, TAP_GROUP) if (window.joins(t, tap)) sums[tap] += own * window.value(t, tap);
            }
        }
        UNROLLED(tap, TAP_GROUP)
            if (nearest + tap <= range.farthest) add_strip_sums(sums[tap], j, gradient.row(range.row(nearest + tap)));
    }
}

// A block has one group of taps.
KERNEL(memory_gradient) {
    Signal<Pack> signal{x, position, int(error.rows), int(stride)};
    Tiling tiles(error.rows, stride * lanes);
    TapRange back = taps_back(order), ahead = taps_ahead(order, gradient.rows);
    for (int group = blockIdx.x; group < back.groups() + ahead.groups(); group += gridDim.x) {
        if (group < back.groups()) add_group_gradient<EARLIER>(error, signal, tiles, back, group, gradient);
        else add_group_gradient<LATER>(error, signal, tiles, ahead, group - back.groups(), gradient);
    }
}
