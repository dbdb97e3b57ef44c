// Moving frames between a chunk's buffers and a prefix tree. `Ops` says what each takes and computes.

KERNEL(link_nodes) {
    Index lanes = parents.rows;
    FOR_EACH(lane, lanes) {
        int node = parents[lane];
        for (Index depth = 0; depth < ancestors.rows; depth++) {
            if (depth && node >= 0) node = parent_of[node];
            ancestors(depth, lane) = node;
        }
        for (Index i = lane; i < nodes.rows && nodes[i] >= 0; i += lanes)
            parent_of[nodes[i]] = i < lanes ? parents[lane] : nodes[i - lanes];
    }
}

KERNEL(recall_frames) {
    Index lanes = ancestors.columns;
    FOR_ROWS(i, lags.rows * lanes) {
        Index lag = lags[i / lanes], lane = i % lanes, node = ancestors(lag - 1, lane);
        if (node < 0) continue;
        FOR_COLUMNS(j, history.columns) history(history.rows - lag * lanes + lane, j) = store(node, j);
    }
}

KERNEL(store_frames) {
    FOR_ROWS(i, x.rows) if (nodes[i] >= 0) FOR_COLUMNS(j, x.columns) store(nodes[i], j) = x(i, j);
}
