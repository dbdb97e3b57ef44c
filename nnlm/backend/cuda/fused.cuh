// The kernel of fused calls. A block takes a row for each threadIdx.y through all members, and then the next rows.
// Arrays that only pass from member to member stay in shared memory, and so do sums until the block is done.

// A member's code, or one of its arguments. fused.py writes them.
struct Slot {
    Index value;  // a number, a real's bits, an address, or an offset in shared memory
    int step;     // what each row adds to it
    int rows, rows_a_row, columns, shared, unused;
};

// After the members comes a slot for each sum: its address, its offset in shared memory as `step`, and its size.
struct Plan {
    Index rows;
    int member_slots, sums;
    Slot slots[SLOTS];
};

struct alignas(16) Room {
    char bytes[SHARED_BYTES];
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
        A x;
        char* address = slot.shared ? shared + slot.value : reinterpret_cast<char*>(index(slot));
        x.data = reinterpret_cast<typename A::Element*>(address);
        x.rows = slot.rows + count * slot.rows_a_row;
        x.columns = slot.columns;
        return x;
    }
};

// Runs the member that starts at this slot, and returns how many slots it has. source.py writes it.
__device__ inline int run_member(const Slot* slots, Rows rows);

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
#undef __grid_constant__
#define __grid_constant__
#endif

extern "C" __global__ void __launch_bounds__(FUSED_BLOCK, 4) fused(const Plan __grid_constant__ plan) {
    constexpr bool FUSED = true;
    __shared__ Room room;
    char* shared = room.bytes;
    const Slot* sums = plan.slots + plan.member_slots;
    for (int s = 0; s < plan.sums; s++) FOR_EACH(j, sums[s].rows) reinterpret_cast<Real*>(shared + sums[s].step)[j] = 0;
    __syncthreads();

    for (Index first = blockIdx.x * blockDim.y; first < plan.rows; first += gridDim.x * blockDim.y) {
        Rows rows = {shared, first, smaller(Index(blockDim.y), plan.rows - first)};
        for (int at = 0; at < plan.member_slots;) {
            at += run_member(plan.slots + at, rows);
            __syncthreads();  // the next member may share the rows out differently
        }
    }

    for (int s = 0; s < plan.sums; s++)
        FOR_EACH(j, sums[s].rows)
            atomicAdd(reinterpret_cast<Real*>(sums[s].value) + j, reinterpret_cast<Real*>(shared + sums[s].step)[j]);
}
