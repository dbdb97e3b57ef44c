// What the kernels of fused calls share. A block takes a row for each threadIdx.y through all members, and then the next rows.
// Arrays that only pass from member to member stay in shared memory, and so do sums until the block is done.

// A member's code, or one of its arguments. fused.py writes them.
struct Slot {
    Index value;  // a number, a real's bits, an address, or an offset in shared memory
    int step;     // what each row adds to it
    int rows, rows_a_row, columns, shared, narrow;
};

// After the members comes a slot for each sum: its address, its offset in shared memory as `step`, and its size.
struct Plan {
    Index rows;
    int member_slots, sums;
    Slot slots[SLOTS];
};

// The rows at hand, which make arguments of slots.
struct Rows {
    char* shared;
    Index first, count;

    __device__ Index index(const Slot& slot) const { return slot.value + first * slot.step; }
    __device__ Real real(const Slot& slot) const {
        union { Index bits; Real real; } value = {slot.value};
        return value.real;
    }
    template <class A>
    __device__ A array(const Slot& slot) const {
        A x = {};
        char* address = slot.shared ? shared + slot.value : reinterpret_cast<char*>(index(slot));
        x.data = reinterpret_cast<decltype(x.data)>(address);
        x.rows = slot.rows + count * slot.rows_a_row;
        x.columns = slot.columns;
        return x;
    }
    template <class A>
    __device__ A signals(const Slot& slot) const {
        A x = array<A>(slot);
        x.in_bfloat16 = slot.narrow;
        return x;
    }
};

// A slot of the plan, with all but its value known to the compiler.
template <int STEP, int ROWS, int ROWS_A_ROW, int COLUMNS, int SHARED, int IN_BFLOAT16>
__device__ inline Slot known(const Slot& slot) {
    return {slot.value, STEP, ROWS, ROWS_A_ROW, COLUMNS, SHARED, IN_BFLOAT16};
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
#undef __grid_constant__
#define __grid_constant__
#endif

template <int BYTES, class Members>
__device__ inline void run_fused(const Plan& plan, Members run_members) {
    constexpr bool FUSED = true;
    struct alignas(16) Room {
        char bytes[BYTES];
    };
    __shared__ Room room;
    char* shared = room.bytes;
    const Slot* sums = plan.slots + plan.member_slots;
    LOOP(s, 0, plan.sums, 1) FOR_EACH(j, sums[s].rows) reinterpret_cast<Real*>(shared + sums[s].step)[j] = 0;
    __syncthreads();

    LOOP(first, blockIdx.x * blockDim.y, plan.rows, gridDim.x * blockDim.y)
        run_members(Rows{shared, first, smaller(Index(blockDim.y), plan.rows - first)});

    LOOP(s, 0, plan.sums, 1) FOR_EACH(j, sums[s].rows)
        atomicAdd(reinterpret_cast<Real*>(sums[s].value) + j, reinterpret_cast<Real*>(shared + sums[s].step)[j]);
}

// Asks for these rows of an array ahead of its member, so that the members' waits for memory overlap.
__device__ inline void prefetch(Slot slot, Rows rows) {
#ifdef __CUDA_ARCH__
    constexpr bool FUSED = true;
    constexpr int LINE = 128;
    const char* start = reinterpret_cast<const char*>(rows.index(slot));
    FOR_EACH(line, (int(rows.count) * slot.step + LINE - 1) / LINE)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(start + line * LINE));
#endif
}
