// Clipping and optimizer steps. `Ops` says what each computes.

// Only the device knows the pieces' lengths, so blocks are sized for the mean.
KERNEL(square_sums, rows(pieces.rows, gradient.size / max(pieces.rows, 1)))(
    Reals gradient, Longs pieces, Doubles sums
) {
    FOR_ROWS(p, pieces.rows) {
        Index start = pieces(p, Piece::START), length = pieces(p, Piece::STOP) - start;
        Real sum = 0;
        FOR_COLUMNS(j, length) sum += gradient[start + j] * gradient[start + j];
        sum = block_sum(sum);
        if (threadIdx.x == 0) sums[p] = sum;
    }
}

__device__ inline void close_status(Doubles status, double squares, Index step) {
    double loss = status[Status::LOSS], count = status[Status::COUNT];
    if (!isfinite(loss + squares) && !status[Status::FAILED_AT]) status[Status::FAILED_AT] = step + 1;
    status[Status::ACTIVE] = count > 0 && !status[Status::FAILED_AT];
    status[Status::UPDATES] += status[Status::ACTIVE];
    status[Status::TOTAL_LOSS] += loss;
    status[Status::TOTAL_COUNT] += count;
    status[Status::LOSS] = status[Status::COUNT] = 0;
}

KERNEL(plan_update, rows(1, pieces.rows))(
    Doubles sums, Longs pieces, Doubles rules, Longs random, Doubles status
) {
    double scale = 1 / larger(status[Status::COUNT], 1.0), squares = 0;
    FOR_COLUMNS(i, rules.rows) rules(i, Rule::SQUARES) = 0;
    __syncthreads();

    // Most pieces share their group with the one before, so a thread adds up a run before its atomic.
    Index group = -1;
    double run = 0;
    FOR_COLUMNS(p, pieces.rows) {
        Index next = Index(rules(pieces(p, Piece::PARAMETER), Rule::GROUP));
        if (group >= 0 && next != group) atomicAdd(&rules(group, Rule::SQUARES), run), run = 0;
        group = next;
        run += sums[p];
        squares += sums[p];
    }
    if (group >= 0) atomicAdd(&rules(group, Rule::SQUARES), run);
    squares = block_sum(squares);
    __syncthreads();

    if (threadIdx.x == 0) close_status(status, squares, random[1]);
    FOR_COLUMNS(i, rules.rows) {
        double norm = sqrt(rules(Index(rules(i, Rule::GROUP)), Rule::SQUARES)) * scale;
        double limit = rules(i, Rule::MAX_NORM);
        rules(i, Rule::SCALE) = 0 < limit && limit < norm ? scale * limit / norm : scale;
    }
}

struct Step {
    bool active, adam, rprop;
    Real scale, limit, rate, decay, epsilon, momentum, first_gain, beta, second_gain;
    Real increase, decrease, least, most;

    // Updates element i, and clears its gradient.
    __device__ void apply(Reals values, Reals first, Reals second, Index i, Real& gradient) const {
        Real g = gradient * scale;
        gradient = 0;
        if (!active) return;
        if (limit) g = smaller(larger(g, -limit), limit);
        Real value = values[i];
        if (adam) {
            Real mean = momentum * first[i] + first_gain * g, square = beta * second[i] + second_gain * g * g;
            first[i] = mean, second[i] = square;
            values[i] = value - (decay * value + rate * mean / (sqrt(square) + epsilon));
        } else if (rprop) {
            Real sign = (g > 0) - (g < 0), agreement = sign * first[i];
            Real step = (second[i] ? second[i] : 1) * (agreement > 0 ? increase : agreement < 0 ? decrease : 1);
            first[i] = agreement < 0 ? 0 : sign;
            second[i] = smaller(larger(step, least), most);
            values[i] = value - rate * second[i] * first[i];
        } else {
            g += decay * value;
            if (momentum) first[i] = g += momentum * first[i];
            values[i] = value - rate * g;
        }
    }
};

// For the shape `rows`. One thread does the float64 arithmetic, which is slow on most GPUs.
__device__ inline Step block_step(Index method, Doubles rule, Doubles control, Doubles status) {
    __shared__ Step shared;
    __syncthreads();  // the last call's result may still be being read
    if (threadIdx.x == 0) {
        double rate = control[0] * rule[Rule::RATE_SCALE], beta = control[1], epsilon = control[2];
        double momentum = rule[Rule::MOMENTUM], decay = rule[Rule::DECAY];
        if (method == Method::ADAMW) {  // fold both bias corrections into the rate and epsilon
            double updates = larger(status[Status::UPDATES], 1.0), root = sqrt(1 - pow(beta, updates));
            decay *= rate;
            rate *= root / (1 - pow(momentum, updates));
            epsilon *= root;
        }
        shared = {
            status[Status::ACTIVE] != 0, method == Method::ADAMW, method == Method::RPROP,
            Real(rule[Rule::SCALE]), Real(rule[Rule::MAX_VALUE]), Real(rate), Real(decay), Real(epsilon),
            Real(momentum), Real(1 - momentum), Real(beta), Real(1 - beta), 0, 0, 0, 0,
        };
        if (shared.rprop) {
            shared.increase = control[1], shared.decrease = control[2];
            shared.least = control[3], shared.most = control[4];
        }
    }
    __syncthreads();
    return shared;
}

KERNEL(update_dense, rows(pieces.rows, gradient.size / max(pieces.rows, 1)))(
    Index method, Reals values, Reals gradient, Reals first, Reals second,
    Longs pieces, Doubles rules, Doubles control, Doubles status
) {
    FOR_ROWS(p, pieces.rows) {
        Step step = block_step(method, rules.row(pieces(p, Piece::PARAMETER)), control, status);
        Index start = pieces(p, Piece::START), length = pieces(p, Piece::STOP) - start;
        FOR_COLUMNS(j, length) step.apply(values, first, second, start + j, gradient[start + j]);
    }
}

KERNEL(update_rows, rows(claimed.rows, values.columns))(
    Index method, Reals values, Reals gradient, Reals first, Reals second,
    Ints slot_of, Ints claimed, Ints count, Doubles rule, Doubles control, Doubles status
) {
    if (Index(blockIdx.x) >= count[0]) return;
    Step step = block_step(method, rule, control, status);
    FOR_ROWS(slot, count[0]) {
        Index row = claimed[slot];
        FOR_COLUMNS(j, values.columns)
            step.apply(values, first, second, row * values.columns + j, gradient(slot, j));
        if (threadIdx.x == 0) slot_of[row] = -1;
    }
}

KERNEL(nesterov, each(out.size))(Reals gradient, Reals velocity, Doubles rule, Doubles status, Reals out) {
    if (!status[Status::ACTIVE]) return;
    Real scale = rule[Rule::SCALE], momentum = rule[Rule::MOMENTUM], limit = rule[Rule::MAX_VALUE];
    FOR_EACH(i, out.size()) {
        Real g = gradient[i] * scale;
        if (limit) g = smaller(larger(g, -limit), limit);
        velocity[i] = momentum * velocity[i] + g;
        out[i] = g + momentum * velocity[i];
    }
}

KERNEL(newton_schulz, rows(gram.rows, gram.columns))(Reals gram, Optional<Doubles> squares, Reals factor) {
    Real scale = 1;
    if (squares) {
        double total = 0;
        FOR_COLUMNS(p, squares.size()) total += squares[p];
        scale = 1 / sqrt(sqrt(Real(block_sum(total) + 1e-24)));  // keeps the fifth power within float32
    }
    Real square = scale * scale;
    Real a = Real(3.4445) * scale, b = Real(-4.775) * scale * square, c = Real(2.0315) * scale * square * square;
    FOR_ROWS(i, gram.rows) FOR_COLUMNS(j, gram.columns)
        factor(i, j) = b * gram(i, j) + c * factor(i, j) + (i == j ? a : 0);
}
