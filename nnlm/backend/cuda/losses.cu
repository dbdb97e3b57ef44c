// Losses with their gradients. `Ops` says what each computes.

struct Normalizer {
    Real maximum, exp_sum;  // the sum is of exp(logit - maximum)
};

// One pass over the row: each thread rescales its sum whenever its maximum rises.
__device__ inline Normalizer row_normalizer(Reals logits, Reals bias) {
    constexpr Real LOWEST = -3e38;  // finite, so that a thread without a logit contributes 0, not NaN
    Real maximum = LOWEST, sum = 0;
    FOR_COLUMNS(j, logits.size()) {
        Real logit = logits[j] + bias[j], ratio = exp(-fabs(logit - maximum));
        sum = logit > maximum ? sum * ratio + 1 : sum + ratio;
        maximum = larger(maximum, logit);
    }
    Real overall = block_reduce(maximum, LOWEST, [](Real a, Real b) { return larger(a, b); });
    return {overall, block_sum(sum * exp(maximum - overall))};
}

KERNEL(softmax_loss, rows(logits.rows, logits.columns))(
    Reals logits, Reals bias, Ints targets, Real weight, Reals losses
) {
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
            Real margin = row.maximum - (logits(i, j) + bias[j]);
            if (j == target) losses[i] = weight * (margin + log(row.exp_sum));
            logits(i, j) = scale * exp(-margin) - (j == target ? weight : 0);
        }
    }
}

KERNEL(summarize_logits, rows(logits.rows, logits.columns))(Reals logits, Reals bias, Index add, Reals out) {
    FOR_ROWS(i, logits.rows) {
        Normalizer row = row_normalizer(logits.row(i), bias);
        if (threadIdx.x) continue;
        Reals summary = out.row(i);
        if (add) {
            Real earlier = summary[Summary::MAXIMUM], maximum = larger(earlier, row.maximum);
            Real earlier_sum = summary[Summary::EXP_SUM] * exp(earlier - maximum);
            row = {maximum, earlier_sum + row.exp_sum * exp(row.maximum - maximum)};
        }
        summary[Summary::MAXIMUM] = row.maximum;
        summary[Summary::EXP_SUM] = row.exp_sum;
    }
}

KERNEL(chosen_logits, rows(pairs.rows, hidden.columns))(
    Reals hidden, Reals table, Reals bias, Ints pairs, Reals out
) {
    FOR_ROWS(p, pairs.rows) {
        Index row = pairs(p, 0), symbol = pairs(p, 1);
        Real sum = 0;
        if (symbol >= 0) FOR_COLUMNS(j, hidden.columns) sum += hidden(row, j) * table(symbol, j);
        sum = block_sum(sum);
        if (threadIdx.x == 0) out[p] = symbol < 0 ? 0 : sum + bias[symbol];
    }
}

KERNEL(log_softmax, rows(logits.rows, logits.columns))(Reals logits, Reals bias) {
    FOR_ROWS(i, logits.rows) {
        Normalizer row = row_normalizer(logits.row(i), bias);
        Real shift = log(row.exp_sum);
        FOR_COLUMNS(j, logits.columns) logits(i, j) = logits(i, j) + bias[j] - row.maximum - shift;
    }
}

KERNEL(regression_loss, cells(y.rows, y.columns))(
    Reals y, Reals targets, Reals units, Index squared, Real weight, Reals losses, Reals slopes, Ints marks
) {
    FOR_ROWS(i, y.rows) FOR_COLUMNS(j, y.columns) {
        bool missing = targets(i, j) != targets(i, j);
        Real error = missing ? 0 : (y(i, j) - targets(i, j)) * units[j];
        losses(i, j) = weight * (squared ? error * error : fabs(error));
        slopes(i, j) = weight * units[j] * (squared ? 2 * error : Real((error > 0) - (error < 0)));
        marks(i, j) = missing ? -1 : 0;
    }
}

KERNEL(draw_noise, each(ids.rows))(Doubles cumulative, Longs random, Index salt, Ints ids, Index even) {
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

KERNEL(noise_offsets, each(noise.rows))(Ints noise, Reals bias, Reals baseline, Reals out) {
    FOR_EACH(k, noise.rows) out[k] = bias[noise[k]] - baseline[noise[k]];
}

struct Softplus {
    Real value, slope;
};

__device__ inline Softplus softplus(Real x) {
    Real small = exp(-fabs(x));
    return {(x > 0 ? x : 0) + log1p(small), (x > 0 ? 1 : small) / (1 + small)};
}

KERNEL(nce_loss, rows(scores.rows, max(scores.columns, hidden.columns)))(
    Reals scores, Reals offsets, Reals hidden, Reals table, Reals bias, Reals baseline, Ints targets,
    Real weight, Reals target_errors, Reals losses
) {
    FOR_ROWS(i, scores.rows) {
        Index target = targets[i];
        if (target < 0) {
            FOR_COLUMNS(k, scores.columns) scores(i, k) = 0;
            if (threadIdx.x == 0) target_errors[i] = losses[i] = 0;
            continue;
        }
        Real score = 0, noise_loss = 0;
        FOR_COLUMNS(j, hidden.columns) score += hidden(i, j) * table(target, j);
        FOR_COLUMNS(k, scores.columns) {
            Softplus noise = softplus(scores(i, k) + offsets[k]);
            noise_loss += noise.value;
            scores(i, k) = weight * noise.slope;
        }
        score = block_sum(score);
        noise_loss = block_sum(noise_loss);
        if (threadIdx.x) continue;
        Softplus own = softplus(baseline[target] - bias[target] - score);
        target_errors[i] = -weight * own.slope;
        losses[i] = weight * (own.value + noise_loss);
    }
}

KERNEL(nce_target_backward, cells(targets.rows, out.columns))(
    Reals target_errors, Ints targets, Reals hidden, Reals table, Reals out, Reals rows
) {
    FOR_ROWS(i, targets.rows) FOR_COLUMNS(j, out.columns) {
        if (targets[i] >= 0) out(i, j) += target_errors[i] * table(targets[i], j);
        rows(i, j) = targets[i] >= 0 ? target_errors[i] * hidden(i, j) : 0;
    }
}

KERNEL(tally, rows(1, losses.rows))(Reals losses, Ints targets, Doubles status) {
    double loss = 0, count = 0;
    FOR_COLUMNS(i, losses.rows) loss += losses[i], count += targets[i] >= 0;
    loss = block_sum(loss);
    count = block_sum(count);
    if (threadIdx.x == 0) status[Status::LOSS] += loss, status[Status::COUNT] += count;
}
