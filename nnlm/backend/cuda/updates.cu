// Clipping and optimizer steps. `Ops` says what each takes and computes.

// A piece of the flat arrays. Its first `packed` elements are whole packs, and the rest go one by one.
struct Run {
    Index start, length, packed;
};

template <class Pack>
__device__ inline Run run_of(Longs pieces, Index p) {
    Index start = pieces(p, Piece::START), length = pieces(p, Piece::STOP) - start;
    return {start, length, start % Pack::SIZE ? 0 : length - length % Pack::SIZE};
}

KERNEL(square_sums) {
    FOR_ROWS(p, pieces.rows) {
        Run run = run_of<Pack>(pieces, p);
        Array<Pack> packs = packs_of<Pack>(gradient, run.start, run.packed);
        Real sum = 0;
        FOR_COLUMNS(j, packs.size()) sum += (packs[j] * packs[j]).sum();
        FOR_COLUMNS(j, run.length - run.packed) {
            Real value = gradient[run.start + run.packed + j];
            sum += value * value;
        }
        sum = row_sum(sum);
        if (threadIdx.x == 0) sums[p] = sum;
    }
}

__device__ inline void close_status(Out<Doubles> status, double squares, Index step) {
    double loss = status[Status::LOSS], count = status[Status::COUNT];
    if (!isfinite(loss + squares) && !status[Status::FAILED_AT]) status[Status::FAILED_AT] = step + 1;
    status[Status::ACTIVE] = count > 0 && !status[Status::FAILED_AT];
    status[Status::UPDATES] += status[Status::ACTIVE];
    status[Status::TOTAL_LOSS] += loss;
    status[Status::TOTAL_COUNT] += count;
    status[Status::LOSS] = status[Status::COUNT] = 0;
}

KERNEL(plan_update) {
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
    squares = row_sum(squares);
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

    __device__ void update(Real& value, Real& first, Real& second, Real gradient) const {
        Real g = gradient * scale;
        if (limit) g = smaller(larger(g, -limit), limit);
        if (adam) {
            first = momentum * first + first_gain * g;
            second = beta * second + second_gain * g * g;
            value -= decay * value + rate * first / (sqrt(second) + epsilon);
        } else if (rprop) {
            Real sign = (g > 0) - (g < 0), agreement = sign * first;
            Real step = (second ? second : 1) * (agreement > 0 ? increase : agreement < 0 ? decrease : 1);
            first = agreement < 0 ? 0 : sign;
            second = smaller(larger(step, least), most);
            value -= rate * second * first;
        } else {
            g += decay * value;
            if (momentum) first = g += momentum * first;
            value -= rate * g;
        }
    }

    // Updates element i of the arrays, and clears its gradient. A moment that is not used may be empty.
    template <class Packs, class Pack>
    __device__ void apply(Packs values, Packs firsts, Packs seconds, Index i, Pack& gradient) const {
        bool has_second = adam || rprop, has_first = has_second || momentum;
        Pack g = gradient;
        if (active) {
            Pack value = values[i], first = has_first ? firsts[i] : 0, second = has_second ? seconds[i] : 0;
            UNROLLED(k, Pack::SIZE) update(value[k], first[k], second[k], g[k]);
            values[i] = value;
            if (has_first) firsts[i] = first;
            if (has_second) seconds[i] = second;
        }
        gradient = 0;
    }

    // The same for `count` elements of the flat arrays, from `start` on.
    template <class Pack>
    __device__ void apply_to_run(
        Out<Reals> values, Out<Reals> gradient, Out<Reals> firsts, Out<Reals> seconds, Index start, Index count
    ) const {
        auto part = [&](Out<Reals> x) { return packs_of<Pack>(x, start, x.size() ? count : 0); };
        FOR_COLUMNS(j, count / Pack::SIZE) apply(part(values), part(firsts), part(seconds), j, part(gradient)[j]);
    }
};

// For the shape `blocks`. One thread does the float64 arithmetic, which is slow on most GPUs.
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

KERNEL(update_dense) {
    FOR_ROWS(p, pieces.rows) {
        Step step = block_step(method, rules.row(pieces(p, Piece::PARAMETER)), control, status);
        Run run = run_of<Pack>(pieces, p);
        step.apply_to_run<Pack>(values, gradient, first, second, run.start, run.packed);
        Index rest = run.length - run.packed;
        step.apply_to_run<PackOf<1>>(values, gradient, first, second, run.start + run.packed, rest);
    }
}

KERNEL(update_rows) {
    if (Index(blockIdx.x) >= count[0]) return;
    Step step = block_step(method, rule, control, status);
    FOR_ROWS(slot, count[0]) {
        Index row = claimed[slot];
        FOR_COLUMNS(j, values.columns)
            step.apply(values, first, second, row * values.columns + j, gradient(slot, j));
        if (threadIdx.x == 0) slot_of[row] = -1;
    }
}

KERNEL(nesterov) {
    if (!status[Status::ACTIVE]) return;
    Real scale = rule[Rule::SCALE], momentum = rule[Rule::MOMENTUM], limit = rule[Rule::MAX_VALUE];
    FOR_EACH(i, out.size()) {
        Real g = gradient[i] * scale;
        if (limit) g = smaller(larger(g, -limit), limit);
        velocity[i] = momentum * velocity[i] + g;
        out[i] = g + momentum * velocity[i];
    }
}

KERNEL(newton_schulz) {
    Real scale = 1;
    if (squares) {
        double total = 0;
        FOR_COLUMNS(p, squares.size()) total += squares[p];
        scale = 1 / sqrt(sqrt(Real(row_sum(total) + 1e-24)));  // keeps the fifth power within float32
    }
    Real square = scale * scale;
    Real a = Real(3.4445) * scale, b = Real(-4.775) * scale * square, c = Real(2.0315) * scale * square * square;
    FOR_ROWS(i, gram.rows) FOR_COLUMNS(j, gram.columns)
        factor(i, j) = b * gram(i, j) + c * factor(i, j) + (i == j ? a : 0);
}
