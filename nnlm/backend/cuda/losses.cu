// Losses with their gradients. `Ops` says what each takes and computes.

struct Normalizer {
    Real maximum, exp_sum;  // the sum is of exp(logit - maximum)
};

// One pass over the row: each thread rescales its sum whenever its maximum rises.
template <class Logits, class Pack>
__device__ inline Normalizer row_normalizer(Logits logits, Array<Pack> bias) {
    constexpr Real LOWEST = -3e38;  // finite, so that a thread without a logit contributes 0, not NaN
    Real maximum = LOWEST, sum = 0;
    FOR_COLUMNS(j, logits.size()) {
        Pack logit = logits[j] + bias[j];
        Real earlier = maximum;
        UNROLLED(k, Pack::SIZE) maximum = larger(maximum, logit[k]);
        sum *= exp(earlier - maximum);
        UNROLLED(k, Pack::SIZE) sum += exp(logit[k] - maximum);
    }
    Real overall = row_reduce(maximum, LOWEST, [](Real a, Real b) { return larger(a, b); });
    return {overall, row_sum(sum * exp(maximum - overall))};
}

KERNEL(softmax_loss) {
    FOR_ROWS(i, logits.rows) {
        Index target = targets[i];
        if (target < 0) {
            FOR_COLUMNS(j, logits.columns) logits(i, j) = 0;
            if (threadIdx.x == 0) losses[i] = 0;
            continue;
        }
        Normalizer row = row_normalizer(logits.row(i), bias);
        Real scale = weight / row.exp_sum;
        FOR_COLUMNS(j, logits.columns) {
            Pack margin = row.maximum - (logits(i, j) + bias[j]), slope;
            UNROLLED(k, Pack::SIZE) {
                bool is_target = j * Pack::SIZE + k == target;
                if (is_target) losses[i] = weight * (margin[k] + log(row.exp_sum));
                slope[k] = scale * exp(-margin[k]) - (is_target ? weight : 0);
            }
            logits(i, j) = slope;
        }
    }
}

KERNEL(summarize_logits) {
    FOR_ROWS(i, logits.rows) {
        Normalizer row = row_normalizer(logits.row(i), bias);
        if (threadIdx.x) continue;
        Out<Reals> summary = out.row(i);
        if (add) {
            Real earlier = summary[Summary::MAXIMUM], maximum = larger(earlier, row.maximum);
            Real earlier_sum = summary[Summary::EXP_SUM] * exp(earlier - maximum);
            row = {maximum, earlier_sum + row.exp_sum * exp(row.maximum - maximum)};
        }
        summary[Summary::MAXIMUM] = row.maximum;
        summary[Summary::EXP_SUM] = row.exp_sum;
    }
}

KERNEL(chosen_logits) {
    FOR_ROWS(p, pairs.rows) {
        Index row = pairs(p, 0), symbol = pairs(p, 1);
        Real sum = 0;
        if (symbol >= 0) FOR_COLUMNS(j, hidden.columns) sum += (hidden(row, j) * table(symbol, j)).sum();
        sum = row_sum(sum);
        if (threadIdx.x == 0) out[p] = symbol < 0 ? 0 : sum + bias[symbol];
    }
}

KERNEL(log_softmax) {
    FOR_ROWS(i, logits.rows) {
        Normalizer row = row_normalizer(logits.row(i), bias);
        Real shift = log(row.exp_sum);
        FOR_COLUMNS(j, logits.columns) logits(i, j) = logits(i, j) + bias[j] - row.maximum - shift;
    }
}

KERNEL(regression_loss) {
    FOR_ROWS(i, y.rows) FOR_COLUMNS(j, y.columns) {
        bool missing = targets(i, j) != targets(i, j);
        Real error = missing ? 0 : (y(i, j) - targets(i, j)) * units[j];
        losses(i, j) = weight * (squared ? error * error : fabs(error));
        slopes(i, j) = weight * units[j] * (squared ? 2 * error : Real((error > 0) - (error < 0)));
        marks(i, j) = missing ? -1 : 0;
    }
}

KERNEL(draw_noise) {
    Bits phase = mix64(mix64(random[0]) + salt) + Bits(random[1]) * 0x9E3779B97F4A7C15ull;
    FOR_EACH(k, ids.rows) {
        double uniform = double((even ? phase : random_bits(random, salt, k)) >> 11) / double(1ull << 53);
        if (even) uniform = (k + uniform) / ids.rows;
        Index low = 0, high = cumulative.rows - 1;
        while (low < high) {
            Index middle = (low + high) / 2;
            if (uniform < cumulative[middle]) high = middle;
            else low = middle + 1;
        }
        ids[k] = int(low);
    }
}

KERNEL(noise_offsets) {
    FOR_EACH(k, noise.rows) out[k] = bias[noise[k]] - baseline[noise[k]];
}

struct Softplus {
    Real value, slope;
};

__device__ inline Softplus softplus(Real x) {
    Real small = exp(-fabs(x));
    return {(x > 0 ? x : 0) + log1p(small), (x > 0 ? 1 : small) / (1 + small)};
}

KERNEL(nce_loss) {
    FOR_ROWS(i, scores.rows) {
        Index target = targets[i];
        if (target < 0) {
            FOR_COLUMNS(j, scores.columns) scores(i, j) = 0;
            if (threadIdx.x == 0) target_errors[i] = losses[i] = 0;
            continue;
        }
        Real score = 0, noise_loss = 0;
        FOR_COLUMNS(j, hidden.columns) score += (hidden(i, j) * table(target, j)).sum();
        FOR_COLUMNS(j, scores.columns) {
            Pack logit = scores(i, j) + offsets[j], slope;
            UNROLLED(k, Pack::SIZE) {
                Softplus noise = softplus(logit[k]);
                noise_loss += noise.value;
                slope[k] = weight * noise.slope;
            }
            scores(i, j) = slope;
        }
        score = row_sum(score);
        noise_loss = row_sum(noise_loss);
        if (threadIdx.x) continue;
        Softplus own = softplus(baseline[target] - bias[target] - score);
        target_errors[i] = -weight * own.slope;
        losses[i] = weight * (own.value + noise_loss);
    }
}

KERNEL(nce_target_backward) {
    FOR_ROWS(i, targets.rows) FOR_COLUMNS(j, out.columns) {
        if (targets[i] < 0) {
            rows(i, j) = 0;
            continue;
        }
        Pack passed = out(i, j) + target_errors[i] * table(targets[i], j);
        rows(i, j) = target_errors[i] * hidden(i, j);
        out(i, j) = passed;
    }
}

KERNEL(tally) {
    double loss = 0, count = 0;
    FOR_EACH(i, losses.rows) loss += losses[i], count += targets[i] >= 0;
    loss = row_sum(loss);
    count = row_sum(count);
    if (threadIdx.x) return;
    atomicAdd(&status[Status::LOSS], loss);
    atomicAdd(&status[Status::COUNT], count);
}
