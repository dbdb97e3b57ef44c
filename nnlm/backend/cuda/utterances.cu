// Kernels that see a lane as one utterance of lengths[lane] frames. `Ops` says what each takes and computes.

KERNEL(reverse) {
    Index lanes = lengths.rows;
    FOR_ROWS(i, out.rows) FOR_COLUMNS(j, out.columns) {
        Index mirror = lengths[i % lanes] - 1 - i / lanes;
        store(out(i, j), mirror >= 0 ? x(mirror * lanes + i % lanes, j) : 0, add);
    }
}

__device__ inline bool in_band(Bits bits, Index widest, Index extent, Index at) {
    Index width = Index(bits >> 32) % (smaller(widest, extent) + 1);
    Index start = Index(bits & 0xFFFFFFFFull) % (extent - width + 1);
    return start <= at && at < start + width;
}

KERNEL(mask_bands) {
    Index lanes = lengths.rows, times = shape[0], bands = shape[3], bins = shape[5];
    FOR_ROWS(i, x.rows) FOR_COLUMNS(j, x.columns) {
        Index length = lengths[i % lanes], index = (first_lane + i % lanes) * (times + bands);
        Index longest = smaller(shape[1], length * shape[2] / 100);
        bool masked = false;
        for (Index k = 0; k < times; k++)
            masked |= in_band(random_bits(random, salt, index + k), longest, length, first_frame + i / lanes);
        for (Index k = 0; k < bands; k++)
            masked |= in_band(random_bits(random, salt, index + times + k), shape[4], bins, j % bins);
        if (masked) x(i, j) = 0;
    }
}

constexpr double NEVER = -1e300;  // the log of zero; sums of it stay finite, and below IMPOSSIBLE
constexpr double IMPOSSIBLE = -1e290;

__device__ inline double log_add(double a, double b) {
    return larger(a, b) + log1p(exp(-fabs(a - b)));
}

// A lane's transcript. Even states are blanks, and odd ones the labels.
struct Transcript {
    Ints targets;
    Index lanes, lane, states;

    __device__ Index label(Index state) const { return state % 2 ? targets[state / 2 * lanes + lane] : 0; }
    __device__ bool may_skip_to(Index state) const {
        return state % 2 == 1 && state > 1 && state < states && label(state) != label(state - 2);
    }
    __device__ double total(Doubles alphas, Index row) const {
        return log_add(alphas(row, states - 1), states > 1 ? alphas(row, states - 2) : NEVER);
    }
};

// For the shape `blocks`. It has no states if the utterance does not count.
__device__ inline Transcript read_transcript(Ints targets, Index lanes, Index lane, Index frames) {
    int labels = 0, ignored = 0;
    FOR_COLUMNS(t, frames) labels += targets[t * lanes + lane] > 0, ignored += targets[t * lanes + lane] < 0;
    labels = row_sum(labels);
    ignored = row_sum(ignored);
    return {targets, lanes, lane, frames && !ignored ? 2 * labels + 1 : 0};
}

KERNEL(ctc_forward) {
    Index lanes = lengths.rows;
    FOR_ROWS(lane, lanes) {
        Index frames = lengths[lane];
        Transcript text = read_transcript(targets, lanes, lane, frames);
        for (Index t = 0; t < frames; t++) {
            Index i = t * lanes + lane;
            FOR_COLUMNS(s, text.states) {
                double paths = s < 2 ? 0 : NEVER;
                if (t) paths = log_add(alphas(i - lanes, s), s ? alphas(i - lanes, s - 1) : NEVER);
                if (t && text.may_skip_to(s)) paths = log_add(paths, alphas(i - lanes, s - 2));
                alphas(i, s) = paths + log_probs(i, text.label(s));
            }
            __syncthreads();
        }
        double total = text.states ? text.total(alphas, (frames - 1) * lanes + lane) : NEVER;
        FOR_COLUMNS(t, losses.rows / lanes) {
            bool counts = !(total < IMPOSSIBLE) && t < frames;
            losses[t * lanes + lane] = counts ? Real(-weight * total / frames) : 0;
            marks[t * lanes + lane] = counts ? 0 : -1;
        }
    }
}

KERNEL(ctc_backward) {
    Index lanes = lengths.rows;
    FOR_ROWS(lane, lanes) {
        Index frames = marks[lane] == 0 ? lengths[lane] : 0;
        for (Index i = frames * lanes + lane; i < log_probs.rows; i += lanes)
            FOR_COLUMNS(j, log_probs.columns) log_probs(i, j) = 0;
        Transcript text = read_transcript(targets, lanes, lane, frames);
        double total = frames ? text.total(alphas, (frames - 1) * lanes + lane) : 0;
        __syncthreads();  // the loop overwrites what total was read from
        for (Index t = frames - 1; t >= 0; t--) {
            Index i = t * lanes + lane, now = t % 2 * lanes + lane, later = (t + 1) % 2 * lanes + lane;
            FOR_COLUMNS(s, text.states) {
                double paths = s >= text.states - 2 ? 0 : NEVER;
                if (t < frames - 1) {
                    paths = log_add(betas(later, s), s + 1 < text.states ? betas(later, s + 1) : NEVER);
                    if (text.may_skip_to(s + 2)) paths = log_add(paths, betas(later, s + 2));
                }
                betas(now, s) = paths + log_probs(i, text.label(s));
                alphas(i, s) = exp(alphas(i, s) + paths - total);  // now the state's posterior
            }
            __syncthreads();
            FOR_COLUMNS(j, log_probs.columns) log_probs(i, j) = weight * exp(log_probs(i, j));
            __syncthreads();
            FOR_COLUMNS(s, text.states) atomicAdd(&log_probs(i, text.label(s)), Real(-weight * alphas(i, s)));
        }
    }
}
