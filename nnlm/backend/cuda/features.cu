// From samples to a network's input. `Ops` says what each kernel takes and computes.

// A block has a frame. In its row of scratch, x and y are where two arrays of complex numbers start, with
// their real parts first. The steps are those of the CPU's kernel.
KERNEL(filterbank) {
    const Real FLOOR = 1.1920928955078125e-7f;  // of an energy, as in Kaldi
    int length = window.rows, half = bit_reversed.rows, quarter = half / 2, stages = cosines.rows - 1;
    FOR_ROWS(frame, count[0]) {
        Out<Reals> work = scratch.row(frame);
        Index start = frame * shift;
        int x = 0, y = 2 * half;

        // 1. The frame loses its mean, and is emphasized and windowed. Each two samples become a complex
        // number, in bit-reversed order.
        Real total = 0;
        FOR_COLUMNS(at, length) total += samples[start + at];
        Real offset = (1 - preemphasis) * row_sum(total) / length;
        FOR_COLUMNS(at, 2 * half) {
            Real value = 0;
            if (at < length) {
                Real before = samples[start + larger(at - 1, Index(0))];
                value = (samples[start + at] - preemphasis * before - offset) * window[at];
            }
            work[x + at % 2 * half + bit_reversed[at / 2]] = value;
        }
        __syncthreads();

        // 2. Their transform, and from that the powers.
        LOOP(stage, 0, stages, 1) {
            FOR_COLUMNS(j, quarter) {
                Real a = work[x + 2 * j], b = work[x + half + 2 * j];
                Real real = work[x + 2 * j + 1], imaginary = work[x + half + 2 * j + 1];
                Real cosine = cosines(stage, j), sine = sines(stage, j);
                Real c = real * cosine + imaginary * sine, d = imaginary * cosine - real * sine;
                work[y + j] = a + c, work[y + quarter + j] = a - c;
                work[y + half + j] = b + d, work[y + half + quarter + j] = b - d;
            }
            __syncthreads();
            y = x, x = 2 * half - x;
        }
        FOR_COLUMNS(k, half + 1) {
            int own = x + (k & (half - 1)), mirrored = x + ((half - k) & (half - 1));
            Real a = work[own], b = work[own + half], c = work[mirrored], d = work[mirrored + half];
            Real cosine = k < half ? cosines(stages, k) : -1, sine = k < half ? sines(stages, k) : 0;
            Real along = a + c + (b + d) * cosine + (c - a) * sine;
            Real across = b - d + (c - a) * cosine - (b + d) * sine;
            work[y + k] = (along * along + across * across) / 4;
        }
        __syncthreads();

        // 3. The filters' energies.
        FOR_COLUMNS(band, out.columns) {
            Real energy = 0;
            LOOP(k, bands(band, 0), bands(band, 1), 1) energy += filters(band, k) * work[y + k];
            out(frame, band) = log(larger(energy, FLOOR));  // NaN stays
        }
    }
}

KERNEL(splice) {
    Index earlier = position.rows - out.rows;
    FOR_ROWS(row, position.rows) FOR_COLUMNS(j, out.columns) {
        Index i = row - earlier, frame = arrival[Arrival::POSITION] + i;
        bool arrived = i < arrival[Arrival::FRAMES];
        if (j == 0) position[row] = frame >= 0 && arrived ? frame : -1;
        if (i < 0) continue;
        int source = arrival[Arrival::ROW] + i * every + j / x.columns, column = j % x.columns;
        source = smaller(larger(source, arrival[Arrival::OLDEST]), arrival[Arrival::NEWEST]);
        out(i, j) = arrived ? (x(source, column) - shift[column]) / scale[column] : 0;
    }
}
