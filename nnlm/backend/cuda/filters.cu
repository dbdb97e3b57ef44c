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
        : step(step),
          along_time((rows + TILE * step - 1) / (TILE * step)),
          count(along_time * smaller(step, rows)) {}
    __device__ Tile operator[](unsigned number) const {
        return {int(number / along_time + number % along_time * TILE * step), step};
    }
};

// One column of an array, for reading with little arithmetic. Outside its rows it has a given value.
template <class T>
struct Column {
    const char* top;
    unsigned rows, row_bytes;

    __device__ Column(Array<T> x, Index j)
        : top(reinterpret_cast<const char*>(&x(0, j))), rows(x.rows), row_bytes(x.columns * sizeof(T)) {}
    __device__ T at(unsigned row, T outside) const {
        return row < rows ? *reinterpret_cast<const T*>(top + Bits(row) * row_bytes) : outside;
    }
};

// The same for signals, which are zero outside.
template <class Pack, Storage STORAGE>
struct SignalColumn {
    Signals<Pack, STORAGE> x;
    Index j;

    __device__ Pack at(unsigned row) const {
        if constexpr (STORAGE != WIDE) if (x.narrow())
            return widened(Column<Bfloat16<Pack>>(x.template as<Bfloat16<Pack>>(), j).at(row, {}));
        return Column<Pack>(x.template as<Pack>(), j).at(row, 0);
    }
};

// A column of a signal that has `rows` rows in the chunk, at these positions, and perhaps a history in front.
template <class Pack, Storage STORAGE>
struct Signal {
    SignalColumn<Pack, STORAGE> values;
    Column<int> positions;
    int history, stride;

    __device__ Signal(Signals<Pack, STORAGE> x, Index j, Ints position, Index rows, int stride)
        : values{x, j}, positions({position.data, rows, 1}, 0), history(x.rows - rows), stride(stride) {}
    __device__ Pack value(int row) const { return values.at(history + row); }
    __device__ int position(int row) const { return positions.at(row, -1); }
};

enum Side { EARLIER, LATER };

// What lies `nearest` to `nearest + TAPS - 1` strides to one side of each frame of a tile.
template <Side SIDE, int TAPS, class Pack>
struct Window {
    static constexpr int FRAMES = TILE + TAPS - 1;
    Pack values[FRAMES];
    int positions[FRAMES];  // of the later of two frames: the window's or the tile's
    int nearest, stride;

    template <class Source>
    __device__ Window(Source signal, Tile tile, int nearest) : nearest(nearest), stride(signal.stride) {
        int start = SIDE == LATER ? nearest : -(nearest + TAPS - 1);
        UNROLLED(u, FRAMES) {
            values[u] = signal.value(tile.row(start + u));
            positions[u] = signal.position(tile.row(SIDE == LATER ? start + u : u));
        }
    }
    __device__ Pack value(int t, int tap) const { return values[SIDE == LATER ? t + tap : t + TAPS - 1 - tap]; }
    __device__ bool joins(int t, int tap) const {
        return positions[SIDE == LATER ? t + tap : t] >= (nearest + tap) * stride;
    }
};

// Some consecutive rows of `taps`, for the distances `nearest` to `farthest`, in strides.
struct TapRange {
    int first_row, nearest, farthest;

    __device__ int row(int distance) const { return first_row + distance - nearest; }
    __device__ int groups() const { return (farthest - nearest + GRADIENT_TAPS) / GRADIENT_TAPS; }
};

__device__ inline TapRange taps_back(int order) { return {0, 0, order}; }

__device__ inline TapRange taps_ahead(int order, int count) { return {order + 1, 1, count - order - 1}; }

template <Side SIDE, class Source, class Pack>
__device__ inline void filter(Source signal, Tile tile, Index j, Reals taps, TapRange range, Pack* sums) {
    constexpr int TAPS = 4;  // the weights of more would not fit the registers
    for (int nearest = range.nearest; nearest <= range.farthest; nearest += TAPS) {
        Pack weights[TAPS];
        if (taps.columns == 1) {
            UNROLLED(tap, TAPS) weights[tap] = Column<Real>(taps, 0).at(range.row(nearest + tap), 0);
        } else {
            Array<Pack> packs = {reinterpret_cast<Pack*>(taps.data), taps.rows, taps.columns / Pack::SIZE};
            UNROLLED(tap, TAPS) weights[tap] = Column<Pack>(packs, j).at(range.row(nearest + tap), 0);
        }
        Window<SIDE, TAPS, Pack> window(signal, tile, nearest);
        UNROLLED(tap, TAPS) UNROLLED(t, TILE) {
            bool counts = nearest + tap <= range.farthest && window.joins(t, tap);
            if (counts) sums[t] += weights[tap] * window.value(t, tap);
        }
    }
}

KERNEL(memory) {
    Tiling tiles(out.rows, stride * lanes);
    FOR_ROWS(number, tiles.count) FOR_COLUMNS(j, out.columns) {
        Signal<Pack, STORAGE> signal(x, j, position, position.rows, stride);
        Tile tile = tiles[number];
        Pack sums[TILE] = {};
        filter<EARLIER>(signal, tile, j, taps, taps_back(order), sums);
        filter<LATER>(signal, tile, j, taps, taps_ahead(order, taps.rows), sums);
        UNROLLED(t, TILE) if (tile.row(t) < out.rows) out(tile.row(t), j) = sums[t];
    }
}

// The same filter, mirrored in time.
KERNEL(memory_backward) {
    Tiling tiles(out.rows, stride * lanes);
    FOR_ROWS(number, tiles.count) FOR_COLUMNS(j, out.columns) {
        Signal<Pack, STORAGE> signal(error, j, position, error.rows, stride);
        Tile target = tiles[number], tile = {target.first_row - int(out.rows - error.rows), target.step};
        Pack sums[TILE];
        UNROLLED(t, TILE) sums[t] = SignalColumn<Pack, STORAGE>{out, j}.at(target.row(t));
        filter<LATER>(signal, tile, j, taps, taps_back(order), sums);
        filter<EARLIER>(signal, tile, j, taps, taps_ahead(order, taps.rows), sums);
        UNROLLED(t, TILE) if (target.row(t) < out.rows) out(target.row(t), j) = sums[t];
    }
}

template <Side SIDE, class Pack, Storage STORAGE>
__device__ inline void add_group_gradient(
    Signals<Pack, STORAGE> error, Signals<Pack, STORAGE> x, Ints position, Index lanes, int stride,
    TapRange range, int group, Out<Reals> gradient
) {
    Tiling tiles(error.rows, stride * lanes);
    int nearest = range.nearest + group * GRADIENT_TAPS;
    FOR_STRIP_COLUMNS(j, error.columns) {
        Pack sums[GRADIENT_TAPS] = {};
        // As FOR_STRIP_ROWS, but in 32 bits: no register is left over.
        unsigned count = j < error.columns ? tiles.count : 0, first = blockIdx.z * blockDim.y + threadIdx.y;
#pragma unroll 1
        for (unsigned number = first; number < count; number += gridDim.z * blockDim.y) {
            Signal<Pack, STORAGE> signal(x, j, position, error.rows, stride);
            Tile tile = tiles[number];
            Window<SIDE, GRADIENT_TAPS, Pack> window(signal, tile, nearest);
            UNROLLED(t, TILE) {
                Pack own = SignalColumn<Pack, STORAGE>{error, j}.at(tile.row(t));
                UNROLLED(tap, GRADIENT_TAPS) if (window.joins(t, tap)) sums[tap] += own * window.value(t, tap);
            }
        }
        UNROLLED(tap, GRADIENT_TAPS) {
            if (nearest + tap > range.farthest) break;
            add_strip_sums(sums[tap], j, gradient.row(range.row(nearest + tap)));
        }
    }
}

// A block has one group of taps.
KERNEL(memory_gradient) {
    TapRange back = taps_back(order), ahead = taps_ahead(order, gradient.rows);
    for (int group = blockIdx.x; group < back.groups() + ahead.groups(); group += gridDim.x) {
        if (group < back.groups())
            add_group_gradient<EARLIER>(error, x, position, lanes, stride, back, group, gradient);
        else
            add_group_gradient<LATER>(error, x, position, lanes, stride, ahead, group - back.groups(), gradient);
    }
}
