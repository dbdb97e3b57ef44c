// Reading rows of a table, and collecting their gradients. `Ops` says what each takes and computes.

KERNEL(gather_rows) {
    FOR_ROWS(i, ids.rows) FOR_COLUMNS(j, out.columns) out(i, j) = ids[i] < 0 ? 0 : scale * table(ids[i], j);
}

KERNEL(hash_pairs) {
    FOR_EACH(i, ids.rows) {
        long long first = codes(i, 0), second = codes(i, 1);
        ids[i] = second ? (factor * first + second) % buckets : -1;
    }
}

// Of the threads that hold an id, the first to mark it gives it a slot. The order of slots varies.
KERNEL(claim_rows) {
    constexpr int FREE = -1, MARKED = -2;
    FOR_EACH(i, ids.rows) {
        if (ids[i] < 0) continue;
        volatile int& own_slot = slot_of[ids[i]];  // other threads use it meanwhile
        if (own_slot != FREE) continue;            // spares a frequent word most of its atomics
        if (atomicCAS(&slot_of[ids[i]], FREE, MARKED) != FREE) continue;
        int slot = atomicAdd(&count[0], 1);
        own_slot = slot;
        claimed[slot] = ids[i];
    }
}

KERNEL(scatter_rows) {
    FOR_ROWS(i, ids.rows) {
        if (ids[i] < 0) continue;
        Index slot = slot_of ? slot_of[ids[i]] : ids[i];
        FOR_COLUMNS(j, out.columns) atomicAdd(&out(slot, j), scale * x(i, j));
    }
}

KERNEL(release_rows) {
    FOR_EACH(slot, claimed.rows) {
        if (slot < count[0]) slot_of[claimed[slot]] = -1;
        else claimed[slot] = -1;
    }
}
