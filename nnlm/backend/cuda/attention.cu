// Attention and its backward pass. `Ops` says what each takes and computes.
//
// A block has TILE consecutive queries of one head and lane, so that each key and value is loaded once for all
// of them. It takes their keys in turns, one a thread. For the sums over keys, a thread has a column instead.
// Frames are counted from the first query's, and all arrays end at the same frame, except that `out` may end sooner.

struct QueryTile {
    Ints position;
    Reals bias;
    int lanes, frames, order, lookahead, depth, lane, head, start, queries, first_key, key_stop;

    __device__ static Index count(Reals query, Reals bias, Index lanes) {
        return (query.rows / lanes + TILE - 1) / TILE * lanes * bias.rows;
    }

    __device__ QueryTile(unsigned number, Reals query, Reals bias_, Ints position_, int lanes_, int order_)
        : position(position_), bias(bias_), lanes(lanes_), order(order_) {
        int heads = bias.rows;
        int wanted = int(query.rows) / lanes;
        frames = int(position.rows) / lanes, depth = int(query.columns) / heads;
        lookahead = bias.columns - 1 - order;
        int tiles = (wanted + TILE - 1) / TILE;  // neighbors share keys, so they run together
        start = number % tiles * TILE, head = number / tiles % heads, lane = number / tiles / heads;
        queries = smaller(TILE, wanted - start);
        first_key = start - smaller(order, larger(0, position[start * lanes + lane]));
        key_stop = smaller(frames, start + queries + lookahead);
    }

    // Of a frame's first column of this head.
    __device__ Index offset(Reals x, int frame) const {
        return (x.rows - Index(frames - frame) * lanes + lane) * x.columns + head * depth;
    }

    __device__ int earliest(Reals x) const { return frames - int(x.rows) / lanes; }

    __device__ bool sees(int k, int key) const {
        int frame = start + k, distance = frame - key;
        if (k >= queries || key >= key_stop || distance > order || -distance > lookahead) return false;
        return position[larger(frame, key) * lanes + lane] >= larger(distance, -distance);
    }

    // out[k] = a[query k] . b[key].
    template <class Pack>
    __device__ void dots(Reals a, Reals b, int key, Real (&out)[TILE]) const {
        UNROLLED(k, TILE) out[k] = 0;
        if (key >= key_stop) return;
        if (depth % Pack::SIZE) return dots<PackOf<1>>(a, b, key, out, depth);
        dots<Pack>(a, b, key, out, depth / Pack::SIZE);
    }

    template <class Pack>
    __device__ void dots(Reals a, Reals b, int key, Real (&out)[TILE], int packs) const {
        Array<Pack> own = packs_of<Pack>(b, offset(b, key), depth);
        Index first = offset(a, start), step = lanes * a.columns;
        _Pragma("unroll 2") for (int j = 0; j < packs; j++) {
            Pack right = own[j];
            UNROLLED(k, TILE) {  // past the last query it repeats that one, so that no load waits for a branch
                Pack left = packs_of<Pack>(a, first + smaller(k, queries - 1) * step, depth)[j];
                UNROLLED(c, Pack::SIZE) out[k] += left[c] * right[c];
            }
        }
    }

    __device__ Real scale() const { return 1 / sqrt(Real(depth)); }

    template <class Pack>
    __device__ void scores(Reals query, Reals keys, int key, Real (&out)[TILE]) const {
        dots<Pack>(query, keys, key, out);
        UNROLLED(k, TILE)
            out[k] = sees(k, key) ? out[k] * scale() + bias(head, lookahead + start + k - key) : UNSEEN;
    }

    static constexpr Real UNSEEN = -3e38f;
};

// One query's softmax over the turns so far.
struct RunningSoftmax {
    Real top = QueryTile::UNSEEN, total = 0;

    __device__ Real weight(Real score) const { return score == QueryTile::UNSEEN ? 0 : exp(score - top) / total; }

    // Takes in each thread's score. Returns the factor by which the earlier weights shrink.
    __device__ Real take(Real score) {
        Real highest = row_reduce(larger(top, score), top, [](Real a, Real b) { return larger(a, b); });
        Real earlier = total * exp(top - highest);
        top = highest;
        total = earlier + row_sum(score == QueryTile::UNSEEN ? 0 : exp(score - top));
        return earlier == 0 ? 0 : earlier / total;
    }
};

// Nothing may come through a weight of zero, not even another sequence's NaN.
__device__ inline Real weighted(Real weight, Real x) { return weight == 0 ? 0 : weight * x; }

// sums[k] = the sum of table[key][k] x[key, column] over the keys of the turn that starts at `first`.
__device__ inline void sum_over_keys(
    const QueryTile& tile, const Real (*table)[TILE], Reals x, int first, Index column, Real (&sums)[TILE]) {
    UNROLLED(k, TILE) sums[k] = 0;
    Index start = tile.offset(x, first) + column, step = tile.lanes * x.columns;
    LONG_LOOP(j, smaller(int(blockDim.x), tile.key_stop - first)) {
        Real number = x[start + j * step];
        UNROLLED(k, TILE) sums[k] += weighted(table[j][k], number);
    }
}

// out[key, column] += the sum of table[key][k] x[query k, column], for those keys that out has.
__device__ inline void sum_over_queries(
    const QueryTile& tile, const Real (*table)[TILE], Reals x, int first, Index column, Out<Reals> out) {
    Real numbers[TILE];
    UNROLLED(k, TILE) numbers[k] = k < tile.queries ? x[tile.offset(x, tile.start + k) + column] : 0;
    Index start = tile.offset(out, first) + column, step = tile.lanes * out.columns;
    int stop = smaller(int(blockDim.x), tile.key_stop - first);
    for (int j = larger(0, tile.earliest(out) - first); j < stop; j++) {
        Real sum = 0;
        UNROLLED(k, TILE) sum += weighted(table[j][k], numbers[k]);
        atomicAdd(&out[start + j * step], sum);
    }
}

KERNEL(attention) {
    alignas(16) __shared__ Real weights[ATTENTION_KEYS][TILE];
    FOR_ROWS(number, QueryTile::count(out, bias, lanes)) {
        QueryTile tile(number, out, bias, position, lanes, order);
        RunningSoftmax softmax[TILE];
        LOOP(first, tile.first_key, tile.key_stop, blockDim.x) {
            Real scores[TILE], fading[TILE], sums[TILE];
            tile.scores<Pack>(query, key, first + threadIdx.x, scores);
            UNROLLED(k, TILE) {
                fading[k] = softmax[k].take(scores[k]);
                weights[threadIdx.x][k] = softmax[k].weight(scores[k]);
            }
            __syncthreads();
            LOOP(column, threadIdx.x, tile.depth, blockDim.x) {
                sum_over_keys(tile, weights, value, first, column, sums);
                UNROLLED(k, TILE) if (k < tile.queries) {
                    Real& result = out[tile.offset(query, tile.start + k) + column];
                    result = first == tile.first_key ? sums[k] : sums[k] + fading[k] * result;
                }
            }
            __syncthreads();
        }
    }
}

KERNEL(attention_backward) {
    alignas(16) __shared__ Real weights[ATTENTION_KEYS][TILE], errors[ATTENTION_KEYS][TILE];
    FOR_ROWS(number, QueryTile::count(query, bias, lanes)) {
        QueryTile tile(number, query, bias, position, lanes, order);
        RunningSoftmax softmax[TILE];
        Real means[TILE] = {};
        auto score_own_key = [&](int first) {  // its scores, and its weights' errors
            Real found[TILE];
            tile.scores<Pack>(query, key, first + threadIdx.x, found);
            UNROLLED(k, TILE) weights[threadIdx.x][k] = found[k];
            tile.dots<Pack>(error, value, first + threadIdx.x, found);
            UNROLLED(k, TILE) errors[threadIdx.x][k] = found[k];
        };

        // 1. Each query's softmax, and the weighted mean of its weights' errors.
        LOOP(first, tile.first_key, tile.key_stop, blockDim.x) {
            score_own_key(first);
            UNROLLED(k, TILE) {
                Real score = weights[threadIdx.x][k];
                means[k] *= softmax[k].take(score);
                means[k] += row_sum(weighted(softmax[k].weight(score), errors[threadIdx.x][k]));
            }
        }

        LOOP(first, tile.first_key, tile.key_stop, blockDim.x) {
            // 2. The weights, and the dot products' errors. A single turn still has its scores.
            if (tile.key_stop - tile.first_key > int(blockDim.x)) score_own_key(first);
            UNROLLED(k, TILE) {
                Real weight = weights[threadIdx.x][k] = softmax[k].weight(weights[threadIdx.x][k]);
                errors[threadIdx.x][k] = weighted(weight, errors[threadIdx.x][k] - means[k]) * tile.scale();
            }
            __syncthreads();

            // 3. The bias's gradient. Each diagonal of the table has one distance.
            int keys = blockDim.x;
            LOOP(diagonal, int(threadIdx.x) + 1 - TILE, keys, keys) {
                Index slot = tile.lookahead + tile.start - first - diagonal;
                if (slot < 0 || slot >= gradient.columns) continue;
                Real sum = 0;
                UNROLLED(k, TILE) if (0 <= diagonal + k && diagonal + k < keys) sum += errors[diagonal + k][k];
                atomicAdd(&gradient(tile.head, slot), sum / tile.scale());
            }

            // 4. The inputs' errors.
            LOOP(column, threadIdx.x, tile.depth, blockDim.x) {
                Real sums[TILE];
                sum_over_keys(tile, errors, key, first, column, sums);
                UNROLLED(k, TILE) if (k < tile.queries) {
                    Real& result = query_error[tile.offset(query_error, tile.start + k) + column];
                    store(result, sums[k], add || first != tile.first_key);
                }
                sum_over_queries(tile, errors, query, first, column, key_error);
                sum_over_queries(tile, weights, error, first, column, value_error);
            }
            __syncthreads();
        }
    }
}
