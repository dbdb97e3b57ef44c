// Kernels that join frames of a lane. `Ops` says what each computes.

KERNEL(tap, cells(x.rows, x.columns))(Reals x, Ints position, Index lag, Reals out, Index column) {
    FOR_ROWS(i, x.rows) FOR_COLUMNS(j, x.columns) out(i, column + j) = position[i] >= lag ? x(i, j) : 0;
}

KERNEL(tap_backward, cells(out.rows, out.columns))(
    Reals error, Index column, Ints position, Index lag, Reals out, Index add
) {
    FOR_ROWS(i, out.rows) FOR_COLUMNS(j, out.columns)
        store(out(i, j), position[i] >= lag ? error(i, column + j) : 0, add);
}

KERNEL(tap_initial, cells(out.rows, width))(
    Reals initial, Index width, Ints position, Index lag, Reals out, Index column
) {
    FOR_ROWS(i, out.rows) FOR_COLUMNS(j, width) {
        if (position[i] < 0 || position[i] >= lag) continue;
        Index first = larger(Index(0), initial.columns - (lag - position[i]) * width);
        out(i, column + j) = initial(i % initial.rows, first + j);
    }
}

__device__ inline bool taught(Real truth, Index position, Index frames) {
    return 0 <= position && position < frames && truth == truth;
}

KERNEL(teach, cells(out.rows, out.columns))(Reals x, Reals truth, Ints position, Index frames, Reals out) {
    FOR_ROWS(i, out.rows) FOR_COLUMNS(j, out.columns)
        out(i, j) = taught(truth(i, j), position[i], frames) ? truth(i, j) : x(i, j);
}

KERNEL(teach_backward, cells(out.rows, out.columns))(
    Reals error, Reals truth, Ints position, Index frames, Reals out, Index add
) {
    FOR_ROWS(i, out.rows) FOR_COLUMNS(j, out.columns)
        store(out(i, j), taught(truth(i, j), position[i], frames) ? 0 : error(i, j), add);
}

// One thread moves all frames of its cell, in order, because source and target may overlap.
KERNEL(carry, cells(advance.rows, x.columns))(Reals x, Index history, Ints advance) {
    Index lanes = advance.rows;
    FOR_ROWS(lane, lanes) FOR_COLUMNS(j, x.columns) {
        Index distance = advance[lane] * lanes;
        for (Index i = lane; i < history * lanes; i += lanes) x(i, j) = x(i + distance, j);
    }
}

__device__ inline Real weight(Reals taps, Index k, Index j) { return taps(k, taps.columns == 1 ? 0 : j); }

// Terms are loaded first and masked afterwards, so that a loop's loads do not wait for one another.
__device__ inline Real masked(bool kept, Real term) { return kept ? term : 0; }

KERNEL(memory, cells(out.rows, out.columns))(
    Reals x, Reals taps, Ints position, Index lanes, Index order, Index stride, Reals out
) {
    Index step = stride * lanes;
    FOR_ROWS(i, out.rows) FOR_COLUMNS(j, out.columns) {
        Index here = i + order * step, known = position[i];
        Index ahead = smaller(taps.rows - order - 1, (out.rows - 1 - i) / step);
        Real sum = 0;
        for (Index k = 0; k <= order; k++)
            sum += masked(known >= k * stride, weight(taps, k, j) * x(here - k * step, j));
        for (Index k = 1; k <= ahead; k++) {
            Real term = weight(taps, order + k, j) * x(here + k * step, j);
            sum += masked(position[i + k * step] >= k * stride, term);
        }
        out(i, j) = sum;
    }
}

KERNEL(memory_backward, cells(out.rows, out.columns))(
    Reals error, Reals taps, Ints position, Index lanes, Index order, Index stride, Reals out
) {
    Index step = stride * lanes;
    FOR_ROWS(target, out.rows) FOR_COLUMNS(j, out.columns) {
        Index i = target - (out.rows - error.rows);  // negative in the history
        Index first = i < 0 ? (step - 1 - i) / step : 0, last = smaller(order, (error.rows - 1 - i) / step);
        Index behind = smaller(taps.rows - order - 1, i / step);
        Real sum = 0;
        for (Index k = first; k <= last; k++)
            sum += masked(position[i + k * step] >= k * stride, weight(taps, k, j) * error(i + k * step, j));
        for (Index k = 1; k <= behind; k++)
            sum += masked(position[i] >= k * stride, weight(taps, order + k, j) * error(i - k * step, j));
        out(target, j) += sum;
    }
}

KERNEL(memory_gradient, strips(error.rows, error.columns, gradient.rows))(
    Reals error, Reals x, Ints position, Index lanes, Index order, Index stride, Reals gradient
) {
    Index step = stride * lanes;
    for (Index k = blockIdx.z; k < gradient.rows; k += gridDim.z) {
        Index shift = k <= order ? -k : k - order;
        Index later = larger(shift, Index(0)) * step, distance = larger(shift, -shift) * stride;
        add_column_sums(error.rows - later, error.columns, gradient.row(k), [&](Index i, Index j) {
            return masked(position[i + later] >= distance, error(i, j) * x(i + (order + shift) * step, j));
        });
    }
}

KERNEL(fofe, cells(z.rows - x.rows, z.columns))(Reals x, Reals alphas, Ints position, Reals z) {
    Index lanes = z.rows - x.rows;
    FOR_ROWS(lane, lanes) FOR_COLUMNS(j, z.columns) {
        Index channel = j % x.columns;
        Real alpha = alphas[j / x.columns], code = z(lane, j);
        for (Index i = lane; i < x.rows; i += lanes)
            z(i + lanes, j) = code = x(i, channel) + masked(position[i] > 0, alpha * code);
    }
}

KERNEL(fofe_backward, cells(error.rows - out.rows, out.columns))(
    Reals error, Reals alphas, Ints position, Reals out, Index add
) {
    Index lanes = error.rows - out.rows;
    FOR_ROWS(lane, lanes) FOR_COLUMNS(j, out.columns) {
        for (Index i = out.rows - lanes + lane; i >= 0; i -= lanes) {
            Real sum = 0;
            for (Index k = 0; k < alphas.rows; k++) {
                Real code = error(i + lanes, k * out.columns + j);
                sum += code;
                if (position[i] > 0) error(i, k * out.columns + j) += alphas[k] * code;
            }
            store(out(i, j), sum, add);
        }
    }
}
