// Enough of CUDA to run kernels on the host: a fiber a thread, one block at a time.
//
// A warp runs as far as it can before the next one starts, and the order of warps and lanes alternates
// from block to block, so a missing barrier gives a wrong result. Shuffles are of whole warps only.

#include <math.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <type_traits>
#include <utility>

#define __global__
#define __device__
#define __launch_bounds__(threads, blocks)
#define __grid_constant__ &
#define __shared__ static
#define ASSUME(fact) \
    if (!(fact)) abort()
#define UNWATCHED __attribute__((no_sanitize("thread"), noinline))  // by races.h
#define EXPORTED extern "C" __attribute__((visibility("default")))

struct Dim3 {
    unsigned x, y, z;
};
static Dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace twin {

enum State { FINISHED, AT_BARRIER, AT_SHUFFLE, FAILED };

struct Fiber {
    jmp_buf resume_at;
    bool started;
};

constexpr size_t STACK_BYTES = 65536 + 320;  // not a power of two, or all stacks share cache sets
static char stacks[1024][STACK_BYTES];
static Fiber fibers[1024];
static unsigned long long blocks, barriers, first_block;  // counts so far, and this launch's first block
static jmp_buf scheduler;
static unsigned current;
static State state;  // why the current fiber stopped
static char failure[200];
static unsigned long long offered[32], exchanged[32];
static void (*kernel)(void**);
static void** arguments;

// swapcontext makes a system call, so it only starts fibers; _longjmp switches between them.
UNWATCHED static void suspend(State reason) {
    state = reason;
    if (!_setjmp(fibers[current].resume_at)) _longjmp(scheduler, 1);
}

UNWATCHED static void serve() {
    for (;;) kernel(arguments), suspend(FINISHED);
}

UNWATCHED static void start(unsigned thread) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks[thread];
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, serve, 0);
    fibers[thread].started = true;
    setcontext(&context);
}

UNWATCHED static void resume(unsigned thread) {
    current = thread;
    threadIdx = {thread % blockDim.x, thread / blockDim.x % blockDim.y, thread / blockDim.x / blockDim.y};
    if (_setjmp(scheduler)) return;
    if (fibers[current].started) _longjmp(fibers[current].resume_at, 1);
    start(current);
}

UNWATCHED static State fail(const char* message) {
    snprintf(failure, sizeof failure, "%s", message);
    return FAILED;
}

UNWATCHED static State run_warp(unsigned first, unsigned lanes, bool backwards) {
    for (;;) {
        State common = FINISHED;
        for (unsigned k = 0; k < lanes; k++) {
            resume(first + (backwards ? lanes - 1 - k : k));
            if (state == FAILED) return FAILED;
            if (k && state != common) return fail("only some threads of a warp reach a shuffle or barrier");
            common = state;
        }
        if (common != AT_SHUFFLE) return common;
        if (lanes < 32) return fail("a shuffle in an incomplete warp");
        memcpy(exchanged, offered, sizeof offered);
    }
}

UNWATCHED static State run_block(bool backwards) {
    unsigned threads = blockDim.x * blockDim.y * blockDim.z, warps = (threads + 31) / 32;
    for (blocks++;; barriers++) {
        State common = FINISHED;
        for (unsigned k = 0; k < warps; k++) {
            unsigned first = 32 * (backwards ? warps - 1 - k : k);
            State reached = run_warp(first, threads - first < 32 ? threads - first : 32, backwards);
            if (reached == FAILED) return FAILED;
            if (k && reached != common) return fail("only some warps of a block reach a barrier");
            common = reached;
        }
        if (common == FINISHED) return FINISHED;
    }
}

UNWATCHED __attribute__((cold)) static void out_of_bounds(long long i, long long count) {
    snprintf(failure, sizeof failure, "index %lld is outside 0..%lld", i, count - 1);
    suspend(FAILED);
}

UNWATCHED __attribute__((cold)) static void misaligned() {
    fail("an address is not aligned to its pack");
    suspend(FAILED);
}

template <class... Parameters, size_t... I>
void unpack(void (*function)(Parameters...), void** values, std::index_sequence<I...>) {
    function(*static_cast<std::remove_reference_t<Parameters>*>(values[I])...);
}

template <class... Parameters>
void call(void (*function)(Parameters...), void** values) {
    unpack(function, values, std::index_sequence_for<Parameters...>());
}

}  // namespace twin

// Returns what went wrong, or null.
EXPORTED UNWATCHED const char* launch(void (*kernel)(void**), const Dim3* shape, void** arguments) {
    twin::kernel = kernel, twin::arguments = arguments;
    gridDim = shape[0], blockDim = shape[1];
    twin::first_block = twin::blocks + 1;
    bool backwards = false;
    for (blockIdx.z = 0; blockIdx.z < gridDim.z; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++, backwards = !backwards)
                if (twin::run_block(backwards) == twin::FAILED) {
                    for (twin::Fiber& fiber : twin::fibers) fiber.started = false;
                    return twin::failure;
                }
    return nullptr;
}

#define EXPORT_KERNEL(name) EXPORTED void run_##name(void** values) { twin::call(name, values); }
#define CHECK_INDEX(i, count) if ((i) < 0 || (i) >= (count)) twin::out_of_bounds(i, count)
#define CHECK_ALIGNMENT(pointer) if (size_t(pointer) % alignof(decltype(*(pointer)))) twin::misaligned()

static unsigned __float_as_uint(float value) {
    unsigned bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static float __uint_as_float(unsigned bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static void __syncthreads() { twin::suspend(twin::AT_BARRIER); }

template <class T>
UNWATCHED T __shfl_xor_sync(unsigned, T value, int distance) {
    memcpy(&twin::offered[twin::current % 32], &value, sizeof value);
    twin::suspend(twin::AT_SHUFFLE);
    memcpy(&value, &twin::exchanged[(twin::current % 32) ^ distance], sizeof value);
    return value;
}
