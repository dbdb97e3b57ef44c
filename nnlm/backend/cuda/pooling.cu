// The frames at which a max-pooling loss applies. `Ops` says what the kernel takes and computes.

KERNEL(pool_targets) {
    constexpr Real LOWEST = -3e38;
    int frames = targets.rows / lanes;
    auto score = [&](Index i) { return targets[i] == none ? -log_probs(i, none) : log_probs(i, targets[i]); };
    FOR_ROWS(lane, lanes) {
        // 1. The highest score.
        Real highest = LOWEST;
        FOR_COLUMNS(t, frames) {
            if (targets[t * lanes + lane] >= 0) highest = larger(highest, score(t * lanes + lane));
        }
        highest = row_reduce(highest, LOWEST, [](Real a, Real b) { return larger(a, b); });
        // 2. The first frame that has it. NaN passes too, so that divergence shows in the loss.
        int first = frames;
        FOR_COLUMNS(t, frames) {
            Index i = t * lanes + lane;
            if (targets[i] >= 0 && !(score(i) < highest)) first = smaller(first, int(t));
        }
        first = row_reduce(first, frames, [](int a, int b) { return smaller(a, b); });
        // 3. The targets that stay.
        FOR_COLUMNS(t, frames) {
            Index i = t * lanes + lane;
            chosen[i] = t == first || (keep_none && targets[i] == none) ? targets[i] : -1;
        }
    }
}
