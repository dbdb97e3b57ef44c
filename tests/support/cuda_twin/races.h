// Finds data races. With -fsanitize=thread, g++ calls __tsan_read4 and its like at every access to memory, and
// these stand in for its own library. Two accesses to a word race if one writes, they are not both atomic or
// volatile, and they come from different blocks, or from different threads with no barrier between.

// The bounds of this library's static variables, among which is shared memory.
extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];

namespace twin {

struct Access {
    unsigned long long block, barriers;  // counted over all launches; block 0 for no access
    unsigned thread;
    bool atomic;
};

struct Word {
    size_t address;
    Access write, first_read, last_read;
};

// A word is forgotten when another takes its slot, which can hide a race but not invent one.
constexpr size_t WORDS = 1 << 20;
static Word words[WORDS];

UNWATCHED static bool unordered(const Access& earlier, const Access& now, bool shared) {
    if (earlier.block < first_block || (earlier.atomic && now.atomic)) return false;
    if (earlier.block != now.block) return !shared;
    return earlier.thread != now.thread && earlier.barriers == now.barriers;
}

UNWATCHED static void note(const void* pointer, size_t bytes, bool writes, bool atomic = false) {
    const char* start = static_cast<const char*>(pointer);
    if (start >= stacks[0] && start < stacks[0] + sizeof stacks) return;
    bool shared = start >= __bss_start && start < _end;
    Access now = {blocks, barriers, current, atomic};
    for (size_t address = size_t(start); address < size_t(start) + bytes; address += 4) {
        // A bfloat16 in the upper half of a word counts as a word of its own.
        Word& word = words[(address / 4 + address % 4 * WORDS / 4) % WORDS];
        if (word.address != address) word = {address};
        bool read_elsewhere = unordered(word.first_read, now, shared) || unordered(word.last_read, now, shared);
        if (unordered(word.write, now, shared) || (writes && read_elsewhere)) {
            fail(shared ? "a race in shared memory" : "a race in global memory");
            suspend(FAILED);
        }
        if (writes) word.write = now;
        else if (!unordered(word.first_read, now, shared)) word.first_read = now;
        else word.last_read = now;
    }
}

}  // namespace twin

#define HOOK extern "C" UNWATCHED void
#define HOOKS(bytes) \
    HOOK __tsan_read##bytes(void* at) { twin::note(at, bytes, false); } \
    HOOK __tsan_write##bytes(void* at) { twin::note(at, bytes, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
HOOK __tsan_read_range(void* at, long bytes) { twin::note(at, bytes, false); }
HOOK __tsan_write_range(void* at, long bytes) { twin::note(at, bytes, true); }
HOOK __tsan_volatile_read4(void* at) { twin::note(at, 4, false, true); }
HOOK __tsan_volatile_write4(void* at) { twin::note(at, 4, true, true); }
HOOK __tsan_init() {}

template <class T>
UNWATCHED T atomicAdd(T* address, T value) {
    twin::note(address, sizeof value, true, true);
    T old = *address;
    *address = old + value;
    return old;
}

template <class T>
UNWATCHED T atomicCAS(T* address, T expected, T value) {
    twin::note(address, sizeof value, true, true);
    T old = *address;
    if (old == expected) *address = value;
    return old;
}
