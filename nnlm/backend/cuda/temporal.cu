// Kernels that join frames of a lane. `Ops` says what each takes and computes.

KERNEL(tap) {
    FOR_ROWS(i, x.rows) FOR_COLUMNS(j, x.columns) out(i, column + j) = position[i] >= lag ? x(i, j) : 0;
}

KERNEL(tap_backward) {
    FOR_ROWS(i, out.rows) FOR_COLUMNS(j, out.columns)
        store(out(i, j), position[i] >= lag ? error(i, column + j) : 0, add);
}

KERNEL(tap_initial) {
    FOR_ROWS(i, out.rows) FOR_COLUMNS(j, width) {
        if (position[i] < 0 || position[i] >= lag) continue;
        Index first = larger(Index(0), initial.columns - (lag - position[i]) * width);
        out(i, column + j) = initial(i % initial.rows, first + j);
    }
}

__device__ inline bool taught(Real truth, Index position, Index frames) {
    return 0 <= position && position < frames && truth == truth;
}

KERNEL(teach) {
    FOR_ROWS(i, out.rows) FOR_COLUMNS(j, out.columns)
        out(i, j) = taught(truth(i, j), position[i], frames) ? truth(i, j) : x(i, j);
}

KERNEL(teach_backward) {
    FOR_ROWS(i, out.rows) FOR_COLUMNS(j, out.columns)
        store(out(i, j), taught(truth(i, j), position[i], frames) ? 0 : error(i, j), add);
}

// Source and target may overlap, so one thread moves a whole chain of frames that lie `advance` apart.
KERNEL(carry) {
    unsigned lanes = advance.rows;
    FOR_ROWS(first, smaller(history * lanes, x.rows - history * lanes)) {
        Index distance = Index(advance[unsigned(first) % lanes]) * lanes;
        if (first >= distance) continue;
        FOR_COLUMNS(j, x.columns)
            for (Index i = first; i < history * lanes; i += distance) x(i, j) = x(i + distance, j);
    }
}

KERNEL(fofe) {
    Index lanes = z.rows - x.rows;
    FOR_ROWS(lane, lanes) FOR_COLUMNS(j, z.columns) {
        Index channel = j % x.columns;
        Real alpha = alphas[j / x.columns], code = z(lane, j);
        for (Index i = lane; i < x.rows; i += lanes)
            z(i + lanes, j) = code = x(i, channel) + (position[i] > 0 ? alpha * code : 0);
    }
}

KERNEL(fofe_backward) {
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
