// One frame of a gated recurrent cell, after its matrix products. `Ops` says what each takes and computes.

KERNEL(lstm_cell) {
    Index width = out.columns;
    FOR_ROWS(i, out.rows) FOR_COLUMNS(j, width) {
        Real enter = gates(i, j) = sigmoid(gates(i, j));
        Real forget = gates(i, width + j) = sigmoid(gates(i, width + j));
        Real fresh = gates(i, 2 * width + j) = tanh(gates(i, 2 * width + j));
        Real leave = gates(i, 3 * width + j) = sigmoid(gates(i, 3 * width + j));
        Real now = cell(i, j) = enter * fresh + (position[i] > 0 ? forget * last_cell(i, j) : 0);
        out(i, j) = leave * tanh(now);
    }
}

KERNEL(lstm_cell_backward) {
    Index width = error.columns;
    FOR_ROWS(i, error.rows) FOR_COLUMNS(j, width) {
        Real enter = gates(i, j), forget = gates(i, width + j);
        Real fresh = gates(i, 2 * width + j), leave = gates(i, 3 * width + j);
        Real squashed = tanh(cell(i, j)), through = error(i, j) * leave;
        Real now = cell_error(i, j) += through * (1 - squashed * squashed);
        Real back = position[i] > 0 ? now * forget : 0;
        out(i, j) = now * fresh * enter * (1 - enter);
        out(i, width + j) = back * last_cell(i, j) * (1 - forget);
        out(i, 2 * width + j) = now * enter * (1 - fresh * fresh);
        out(i, 3 * width + j) = through * squashed * (1 - leave);
        last_cell_error(i, j) += back;
    }
}

KERNEL(gru_cell) {
    Index width = out.columns;
    FOR_ROWS(i, out.rows) FOR_COLUMNS(j, width) {
        Index k = width + j, n = 2 * width + j;
        Real reset = gates(i, j) = sigmoid(gates(i, j) + recurrent(i, j));
        Real keep = gates(i, k) = sigmoid(gates(i, k) + recurrent(i, k));
        Real fresh = gates(i, n) = tanh(gates(i, n) + reset * recurrent(i, n));
        out(i, j) = fresh + keep * (previous(i, j) - fresh);
    }
}

KERNEL(gru_cell_backward) {
    Index width = error.columns;
    FOR_ROWS(i, error.rows) FOR_COLUMNS(j, width) {
        Index k = width + j, n = 2 * width + j;
        Real reset = gates(i, j), keep = gates(i, k), fresh = gates(i, n), through = error(i, j) * (1 - keep);
        Real candidate = gate_errors(i, n) = through * (1 - fresh * fresh);
        Real recalled = recurrent_errors(i, n) = candidate * reset;
        recurrent_errors(i, k) = gate_errors(i, k) = through * keep * (previous(i, j) - fresh);
        recurrent_errors(i, j) = gate_errors(i, j) = recalled * recurrent(i, n) * (1 - reset);
        previous_error(i, j) = error(i, j) * keep;
    }
}
