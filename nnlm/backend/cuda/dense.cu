// Kernels that treat each frame alone. `Ops` says what each takes and computes.

KERNEL(clear) {
    constexpr int RUN = 4;  // words a thread, each in another part of the array
    Index part = (x.size() + RUN - 1) / RUN;
    FOR_EACH(i, part) UNROLLED(k, RUN) if (k * part + i < x.size()) x[k * part + i] = 0;
}

KERNEL(total) {
    FOR_EACH(i, out.size()) store(out[i], b ? a[i] + b[i] : a[i], add);
}

KERNEL(product) {
    FOR_EACH(i, out.size()) store(out[i], a[i] * b[i], add);
}

KERNEL(column_sums) {
    add_column_sums<Pack, FUSED>(x.rows, x.columns, out, [&](Index i, Index j) { return x(i, j); });
}

// gelu(x) = x sigmoid(a x + b x^3)
constexpr Real GELU_LINEAR = 1.5957691216057308, GELU_CUBIC = 0.07135481627260025;

__device__ inline Real gelu_gate(Real x) { return sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x)); }

__device__ inline Real activation(int kind, Real x) {
    switch (kind) {
        case Activation::RELU: return x < 0 ? 0 : x;  // NaN gets through
        case Activation::SIGMOID: return sigmoid(x);
        case Activation::TANH: return tanh(x);
        case Activation::GELU: return x * gelu_gate(x);
        default: return x;
    }
}

__device__ inline Real activation_slope(int kind, Real saved) {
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

KERNEL(activate) {
    FOR_ROWS(i, x.rows) FOR_COLUMNS(j, x.columns) {
        Pack value = x(i, j);
        if (bias) value += bias[j];
        if (kind == Activation::GELU) before(i, j) = value;
        UNROLLED(k, Pack::SIZE) value[k] = activation(kind, value[k]);
        x(i, j) = value;
    }
}

KERNEL(activate_backward) {
    FOR_EACH(i, error.size()) {
        Pack value = error[i], at = saved[i];
        UNROLLED(k, Pack::SIZE) value[k] *= activation_slope(kind, at[k]);
        error[i] = value;
    }
}

KERNEL(dropout) {
    unsigned threshold = unsigned(double(rate) * 4294967295.0);
    Real scale = 1 / (1 - rate);
    FOR_ROWS(i, x.rows) {
        Index row = first_row + i;  // among all ranks' lanes
        if (lanes != all_lanes) row = row / lanes * all_lanes + row % lanes;
        unsigned key = unsigned(random_bits(random, salt, row + first_lane));
        FOR_COLUMNS(j, x.columns) {
            Pack mask;
            UNROLLED(k, Pack::SIZE) {
                unsigned column = unsigned(j) * Pack::SIZE + k;
                mask[k] = mix32(key + column * 0x9E3779B9u) >= threshold ? scale : 0;
            }
            store(out(i, j), x(i, j) * mask, add);
        }
    }
}

KERNEL(normalize) {
    Real width = x.columns * Pack::SIZE;
    FOR_ROWS(i, x.rows) {
        Real mean = 0, squares = 0;
        if (bias) {
            FOR_COLUMNS(j, x.columns) mean += x(i, j).sum();
            mean = row_sum(mean) / width;
        }
        FOR_COLUMNS(j, x.columns) {
            Pack deviation = x(i, j) - mean;
            squares += (deviation * deviation).sum();
        }
        Real scale = 1 / sqrt(row_sum(squares) / width + epsilon);
        FOR_COLUMNS(j, x.columns) out(i, j) = (x(i, j) - mean) * scale * gain[j] + (bias ? bias[j] : 0);
        if (threadIdx.x == 0) moments(i, 0) = mean, moments(i, 1) = scale;
    }
}

KERNEL(normalize_backward) {
    Real width = x.columns * Pack::SIZE;
    FOR_ROWS(i, x.rows) {
        Real mean = moments(i, 0), scale = moments(i, 1), shift = 0, slope = 0;
        FOR_COLUMNS(j, x.columns) {
            Pack passed = error(i, j) * gain[j];
            shift += passed.sum();
            slope += (passed * (x(i, j) - mean)).sum();
        }
        shift = centered ? row_sum(shift) / width : 0;
        slope = row_sum(slope) * scale * scale / width;
        FOR_COLUMNS(j, x.columns)
            store(out(i, j), scale * (error(i, j) * gain[j] - shift - slope * (x(i, j) - mean)), add);
    }
}

KERNEL(gain_gradient) {
    add_column_sums<Pack, FUSED>(x.rows, x.columns, gradient, [&](Index i, Index j) {
        return error(i, j) * (x(i, j) - moments(i, 0)) * moments(i, 1);
    });
}

KERNEL(clamp) {
    FOR_EACH(i, x.size()) {
        Real value = x[i];
        x[i] = value > limit ? limit : value < -limit ? -limit : value;
    }
}

KERNEL(weigh) {
    FOR_ROWS(i, x.rows) FOR_COLUMNS(j, x.columns) x(i, j) = x(i, j) * weights(i, weights.columns == 1 ? 0 : j);
}
