// The frames at which a max-pooling loss applies. `Ops` says what the kernel takes and computes.

constexpr Real LOWEST_SCORE = -3e38;

// For the shape `blocks`: of a lane's frames that have a target, the first with the highest score.
// NaN passes as the highest, so that divergence shows in the loss.
template <class Score>
__device__ inline int highest_frame(Ints targets, Index lanes, Index lane, Score score) {
    int frames = targets.rows / lanes, first = frames;
    Real highest = LOWEST_SCORE;
    FOR_COLUMNS(t, frames) {
        if (targets[t * lanes + lane] >= 0) highest = larger(highest, score(t * lanes + lane));
    }
    highest = row_reduce(highest, LOWEST_SCORE, [](Real a, Real b) { return larger(a, b); });
    FOR_COLUMNS(t, frames) {
        Index i = t * lanes + lane;
        if (targets[i] >= 0 && !(score(i) < highest)) first = smaller(first, int(t));
    }
    return row_reduce(first, frames, [](int a, int b) { return smaller(a, b); });
}

KERNEL(pool_targets) {
    auto own = [&](Index i) { return log_probs(i, targets[i]); };
    auto timely = [&](Index i) {  // frames before the earliest rank last, and the latest of them first
        return i / lanes < earliest ? Real(1e30) * Real(i / lanes - earliest) : own(i);
    };
    auto rival = [&](Index i) {
        Real highest = LOWEST_SCORE;
        for (Index j = 0; j < log_probs.columns; j++)
            if (j != none && j != targets[i]) highest = larger(highest, log_probs(i, j));
        return highest;
    };
    FOR_ROWS(lane, lanes) {
        int best = highest_frame(targets, lanes, lane, timely);
        int worst = highest_frame(targets, lanes, lane, rival);
        FOR_COLUMNS(t, targets.rows / lanes) {
            Index i = t * lanes + lane;
            int target = targets[i], kept = -1;
            if (target == none) kept = keep_none || t == worst ? target : -1;
            else if (t == best) kept = target;
            else if (t == worst && log_probs.columns > 2) kept = own(i) > log_probs(i, none) ? target : none;
            chosen[i] = kept;
        }
    }
}
