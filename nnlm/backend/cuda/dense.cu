// Kernels that treat each frame alone. `Ops` says what each computes.

KERNEL(clear, each(x.size))(Ints x) {
    FOR_EACH(i, x.size()) x[i] = 0;
}

KERNEL(total, each(out.size))(Reals a, Optional<Reals> b, Reals out, Index add) {
    FOR_EACH(i, out.size()) store(out[i], b ? a[i] + b[i] : a[i], add);
}

KERNEL(product, each(out.size))(Reals a, Reals b, Reals out, Index add) {
    FOR_EACH(i, out.size()) store(out[i], a[i] * b[i], add);
}

KERNEL(column_sums, strips(x.rows, x.columns))(Reals x, Reals out) {
    add_column_sums(x.rows, x.columns, out, [&](Index i, Index j) { return x(i, j); });
}

// gelu(x) = x sigmoid(a x + b x^3)
constexpr Real GELU_LINEAR = 1.5957691216057308, GELU_CUBIC = 0.07135481627260025;

__device__ inline Real gelu_gate(Real x) { return sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x)); }

__device__ inline Real activation(Index kind, Real x) {
    switch (kind) {
        case Activation::RELU: return x < 0 ? 0 : x;  // NaN gets through
        case Activation::SIGMOID: return sigmoid(x);
        case Activation::TANH: return tanh(x);
        case Activation::GELU: return x * gelu_gate(x);
        default: return x;
    }
}

__device__ inline Real activation_slope(Index kind, Real saved) {
    switch (kind) {
        case Activation::RELU: return saved > 0;
        case Activation::SIGMOID: return saved * (1 - saved);
        case Activation::TANH: return 1 - saved * saved;
        case Activation::GELU: {
            Real gate = gelu_gate(saved);
            return gate * (1 + saved * (1 - gate) * (GELU_LINEAR + 3 * GELU_CUBIC * saved * saved));
        }
        default: return 1;
    }
}

KERNEL(activate, cells(x.rows, x.columns))(
    Reals x, Optional<Reals> bias, Index kind, Optional<Reals> before
) {
    FOR_ROWS(i, x.rows) FOR_COLUMNS(j, x.columns) {
        Real value = bias ? x(i, j) + bias[j] : x(i, j);
        if (kind == Activation::GELU) before(i, j) = value;
        x(i, j) = activation(kind, value);
    }
}

KERNEL(activate_backward, each(error.size))(Reals error, Reals saved, Index kind) {
    FOR_EACH(i, error.size()) error[i] *= activation_slope(kind, saved[i]);
}

KERNEL(dropout, rows(x.rows, x.columns))(
    Reals x, Reals out, Index add, Real rate, Longs random, Index salt,
    Index first_row, Index lanes, Index first_lane, Index all_lanes
) {
    unsigned threshold = unsigned(double(rate) * 4294967295.0);
    Real scale = 1 / (1 - rate);
    FOR_ROWS(i, x.rows) {
        Index frame = (first_row + i) / lanes, lane = (first_row + i) % lanes;
        unsigned key = unsigned(random_bits(random, salt, frame * all_lanes + first_lane + lane));
        FOR_COLUMNS(j, x.columns) {
            bool kept = mix32(key + unsigned(j) * 0x9E3779B9u) >= threshold;
            store(out(i, j), x(i, j) * (kept ? scale : 0), add);
        }
    }
}

KERNEL(normalize, rows(x.rows, x.columns))(
    Reals x, Reals gain, Optional<Reals> bias, Reals out, Reals moments, Real epsilon
) {
    FOR_ROWS(i, x.rows) {
        Real mean = 0, squares = 0;
        if (bias) {
            FOR_COLUMNS(j, x.columns) mean += x(i, j);
            mean = block_sum(mean) / x.columns;
        }
        FOR_COLUMNS(j, x.columns) squares += (x(i, j) - mean) * (x(i, j) - mean);
        Real scale = 1 / sqrt(block_sum(squares) / x.columns + epsilon);
        FOR_COLUMNS(j, x.columns) out(i, j) = (x(i, j) - mean) * scale * gain[j] + (bias ? bias[j] : 0);
        if (threadIdx.x == 0) moments(i, 0) = mean, moments(i, 1) = scale;
    }
}

KERNEL(normalize_backward, rows(x.rows, x.columns))(
    Reals error, Reals x, Reals gain, Reals moments, Index centered, Reals out, Index add
) {
    FOR_ROWS(i, x.rows) {
        Real mean = moments(i, 0), scale = moments(i, 1), shift = 0, slope = 0;
        FOR_COLUMNS(j, x.columns) {
            shift += error(i, j) * gain[j];
            slope += error(i, j) * gain[j] * (x(i, j) - mean);
        }
        shift = centered ? block_sum(shift) / x.columns : 0;
        slope = block_sum(slope) * scale * scale / x.columns;
        FOR_COLUMNS(j, x.columns)
            store(out(i, j), scale * (error(i, j) * gain[j] - shift - slope * (x(i, j) - mean)), add);
    }
}

KERNEL(gain_gradient, strips(x.rows, x.columns))(Reals error, Reals x, Reals moments, Reals gradient) {
    add_column_sums(x.rows, x.columns, gradient, [&](Index i, Index j) {
        return error(i, j) * (x(i, j) - moments(i, 0)) * moments(i, 1);
    });
}

KERNEL(clamp, each(x.size))(Reals x, Real limit) {
    FOR_EACH(i, x.size()) x[i] = x[i] > limit ? limit : x[i] < -limit ? -limit : x[i];
}

KERNEL(weigh, cells(x.rows, x.columns))(Reals x, Reals weights) {
    FOR_ROWS(i, x.rows) FOR_COLUMNS(j, x.columns) x(i, j) *= weights(i, weights.columns == 1 ? 0 : j);
}
