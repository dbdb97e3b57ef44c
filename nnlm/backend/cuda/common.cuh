// What all kernels share. source.py puts `Real`, the enums of codes.py and the sizes of shapes.py in front.

// A kernel's parameters are those of its operation in ops.py, and launch_table.py lays out its threads.
// The arrays that the table calls packed have elements of type Pack.
// If FUSED, a block works alone, on arrays that hold only its own rows.
#define KERNEL(name) \
    template <class Pack, Storage STORAGE, bool FUSED> __device__ inline void name##_body(PARAMETERS_##name)

// How a kernel's signals are stored: all as reals, all in bfloat16, or each as its argument says.
enum Storage { WIDE, NARROW, MIXED };

#ifndef CHECK_INDEX  // the tests' host build checks every access
#define CHECK_INDEX(i, count)
#define CHECK_ALIGNMENT(pointer)
#define ASSUME(fact) __builtin_assume(fact)
#endif

typedef long long Index;
typedef unsigned long long Bits;

// For reading. A vector has one column.
template <class T>
struct Array {
    typedef T Element;
    T* data;
    Index rows, columns;

    __device__ Index size() const { return rows * columns; }
    __device__ explicit operator bool() const { return data != nullptr; }
    __device__ const T& operator[](Index i) const {
        CHECK_INDEX(i, size());
        CHECK_ALIGNMENT(data);
        return data[i];
    }
    __device__ const T& operator()(Index i, Index j) const {
        CHECK_INDEX(j, columns);
        return (*this)[i * columns + j];
    }
    __device__ Array row(Index i) const { return {const_cast<T*>(&(*this)(i, 0)), columns, 1}; }
};

// For writing too. So a kernel that writes to an array which its operation only reads does not compile.
template <class A>
struct Out : A {
    typedef typename A::Element T;
    __device__ T& operator[](Index i) const { return const_cast<T&>(A::operator[](i)); }
    __device__ T& operator()(Index i, Index j) const { return const_cast<T&>(A::operator()(i, j)); }
    __device__ Out row(Index i) const { return {A::row(i)}; }
};

typedef Array<Real> Reals;
typedef Array<double> Doubles;
typedef Array<int> Ints;
typedef Array<Index> Longs;

// Each loop strides over the grid, so a grid may be smaller than the work. Most take a single turn, and
// to unroll one the compiler would count its turns by a slow division.
#define LOOP(i, start, count, step) _Pragma("unroll 1") for (Index i = (start); i < (count); i += (step))
// For long loops of loads, which then wait for memory together.
#define LONG_LOOP(i, count) _Pragma("unroll 8") for (int i = 0; i < (count); i++)
#define STRIDE(i, count, block, thread, in_block, block_size) \
    LOOP(i, FUSED ? in_block : Index(blockIdx.block) * blockDim.thread + threadIdx.thread, count, \
         FUSED ? block_size : Index(gridDim.block) * blockDim.thread)
constexpr bool FUSED = false;  // for the functions that kernels call
#define FOR_EACH(i, count) /* with the shape `each` */ \
    STRIDE(i, count, x, x, threadIdx.y * blockDim.x + threadIdx.x, FUSED_BLOCK)
#define FOR_ROWS(i, count) STRIDE(i, count, x, y, threadIdx.y, blockDim.y)  // with `cells`, `rows` and `blocks`
#define FOR_COLUMNS(j, count) STRIDE(j, count, y, x, threadIdx.x, blockDim.x)  // with the same
#define FOR_STRIP_ROWS(i, count) STRIDE(i, count, z, y, 0, 1)  // with `strips`
#define UNROLLED(k, count) _Pragma("unroll") for (int k = 0; k < (count); k++)

template <class T>
__device__ inline T larger(T a, T b) { return a < b ? b : a; }

template <class T>
__device__ inline T smaller(T a, T b) { return b < a ? b : a; }

__device__ inline Real sigmoid(Real x) { return 1 / (1 + exp(-x)); }

// N neighboring columns, which are loaded and stored 16 bytes at a time. Arithmetic is column by column.
template <int N>
struct alignas((N < 4 ? N : 4) * sizeof(Real)) PackOf {
    static constexpr int SIZE = N;
    Real values[N];

    PackOf() = default;
    __device__ PackOf(Real value) { UNROLLED(k, N) values[k] = value; }
    __device__ Real& operator[](int k) { return values[k]; }
    __device__ Real operator[](int k) const { return values[k]; }
    __device__ Real sum() const {
        Real total = values[0];
        UNROLLED(k, N - 1) total += values[k + 1];
        return total;
    }
    __device__ void operator+=(PackOf other) { *this = *this + other; }
    __device__ friend PackOf operator+(PackOf a, PackOf b) {
        UNROLLED(k, N) a[k] += b[k];
        return a;
    }
    __device__ friend PackOf operator-(PackOf a, PackOf b) {
        UNROLLED(k, N) a[k] -= b[k];
        return a;
    }
    __device__ friend PackOf operator*(PackOf a, PackOf b) {
        UNROLLED(k, N) a[k] *= b[k];
        return a;
    }
};

// The packs of `count` reals from x[first] on. `first` must be a multiple of the pack's size.
template <class Pack>
__device__ inline Array<Pack> packs_of(Reals x, Index first, Index count) {
    if (count) CHECK_INDEX(first + count - 1, x.size());
    return {reinterpret_cast<Pack*>(x.data + first), count / Pack::SIZE, 1};
}

template <class Pack>
__device__ inline Out<Array<Pack>> packs_of(Out<Reals> x, Index first, Index count) {
    return {packs_of<Pack>(Reals(x), first, count)};
}

// Two numbers in bfloat16, each rounded to the nearest, or to the even one of two. NaN stays NaN.
__device__ inline unsigned rounded_pair(float low, float high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    auto rounded = [](float x) {
        unsigned bits = __float_as_uint(x);
        return x == x ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : 0x7FFF;
    };
    return rounded(low) | rounded(high) << 16;
#endif
}

// A pack T in bfloat16. Copy it whole to or from memory, so that this takes one instruction.
template <class T, int N = sizeof(T) / sizeof(float)>
struct alignas(2 * N) Bfloat16 {
    unsigned pairs[N / 2];

    __device__ static Bfloat16 rounded(T x) {
        Bfloat16 halves;
        UNROLLED(k, N / 2) halves.pairs[k] = rounded_pair(x[2 * k], x[2 * k + 1]);
        return halves;
    }
    __device__ friend T widened(Bfloat16 halves) {
        T x;
        UNROLLED(k, N / 2) {
            x[2 * k] = __uint_as_float(halves.pairs[k] << 16);
            x[2 * k + 1] = __uint_as_float(halves.pairs[k] & 0xFFFF0000u);
        }
        return x;
    }
};

// The same for a real, or a pack of one.
template <class T>
struct Bfloat16<T, 1> {
    unsigned short bits;

    __device__ static Bfloat16 rounded(PackOf<1> x) { return {(unsigned short)rounded_pair(x[0], 0)}; }
    __device__ friend T widened(Bfloat16 half) { return __uint_as_float(unsigned(half.bits) << 16); }
};

// An array that may be stored in bfloat16. Either way, its elements come and go as T.
template <class T, Storage STORAGE>
struct Signals {
    char* data;
    Index rows, columns, in_bfloat16;

    __device__ bool narrow() const { return STORAGE == MIXED ? in_bfloat16 : STORAGE == NARROW; }
    template <class Element>
    __device__ Out<Array<Element>> as() const { return {{reinterpret_cast<Element*>(data), rows, columns}}; }
    __device__ Index index(Index i, Index j) const {
        CHECK_INDEX(j, columns);
        return i * columns + j;
    }

    __device__ Index size() const { return rows * columns; }
    __device__ explicit operator bool() const { return data != nullptr; }
    __device__ const T operator[](Index i) const {
        if constexpr (STORAGE != WIDE) if (narrow()) return widened(as<Bfloat16<T>>()[i]);
        return as<T>()[i];
    }
    __device__ const T operator()(Index i, Index j) const { return (*this)[index(i, j)]; }
    __device__ Signals row(Index i) const {
        CHECK_INDEX(i, rows);
        return {data + i * columns * (narrow() ? sizeof(T) / 2 : sizeof(T)), columns, 1, in_bfloat16};
    }
};

template <class T, Storage STORAGE>
struct Out<Signals<T, STORAGE>> : Signals<T, STORAGE> {
    // Stands in for a reference to x[i].
    struct Cell {
        Signals<T, STORAGE> x;
        Index i;

        __device__ operator T() const { return x[i]; }
        __device__ void operator=(const Cell& other) const { *this = other.x[other.i]; }
        __device__ void operator=(T value) const {
            if constexpr (STORAGE != WIDE) if (x.narrow()) {
                x.template as<Bfloat16<T>>()[i] = Bfloat16<T>::rounded(value);
                return;
            }
            x.template as<T>()[i] = value;
        }
    };

    __device__ Cell operator[](Index i) const { return {*this, i}; }
    __device__ Cell operator()(Index i, Index j) const { return {*this, this->index(i, j)}; }
};

template <class Target, class Value>
__device__ inline void store(Target&& out, Value value, bool add) {
    if (add) value += out;
    out = value;
}

// Reductions. Every thread of the warp or row must take part, and every one gets the result.

template <class T, class Join>
__device__ inline T warp_reduce(T value, Join join) {
    for (int distance = WARP / 2; distance; distance /= 2)
        value = join(value, __shfl_xor_sync(0xffffffffu, value, distance));
    return value;
}

// For the shapes `rows` and `blocks`, where a row has one warp or a whole block.
template <class T, class Join>
__device__ inline T row_reduce(T value, T neutral, Join join) {
    __shared__ T of_warp[WARP];
    value = warp_reduce(value, join);
    if (blockDim.x == WARP) return value;
    unsigned lane = threadIdx.x % WARP;
    if (lane == 0) of_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    value = lane < blockDim.x / WARP ? of_warp[lane] : neutral;
    __syncthreads();  // the next reduction reuses of_warp
    return warp_reduce(value, join);
}

template <class T>
__device__ inline T row_sum(T value) {
    return row_reduce(value, T(0), [](T a, T b) { return a + b; });
}

// For the shape `strips`. Every thread of a block takes each turn, even if its column j is past the last.
#define FOR_STRIP_COLUMNS(j, count) \
    for (Index j = Index(blockIdx.y) * STRIP + threadIdx.x; j - threadIdx.x < (count); \
         j += Index(gridDim.y) * STRIP)

// Adds up the sums that a block's threads have for their columns j. An `out` of one element gets all columns.
template <class Pack>
__device__ inline void add_strip_sums(Pack own, Index j, Out<Reals> out) {
    __shared__ Real sums[STRIP][STRIP * Pack::SIZE];
    UNROLLED(k, Pack::SIZE) sums[threadIdx.y][threadIdx.x * Pack::SIZE + k] = own[k];
    __syncthreads();
    // From here on a thread has one real, so that a warp's atomic additions lie side by side.
    unsigned thread = threadIdx.y * STRIP + threadIdx.x;
    bool has_column = thread < STRIP * Pack::SIZE;
    Real sum = 0;
    if (has_column) for (unsigned y = 0; y < blockDim.y; y++) sum += sums[y][thread];
    __syncthreads();  // the next call reuses sums
    Index column = (j - threadIdx.x) * Pack::SIZE + thread;
    if (out.size() == 1) {
        sum = warp_reduce(sum, [](Real a, Real b) { return a + b; });
        if (has_column && thread % WARP == 0) atomicAdd(&out[0], sum);
    } else if (has_column && column < out.size()) {
        atomicAdd(&out[column], sum);
    }
}

// out[j] += the sum over i of term(i, j), where j counts packs.
template <class Pack, bool FUSED, class Term>
__device__ inline void add_column_sums(Index rows, Index columns, Out<Reals> out, Term term) {
    if constexpr (FUSED) {  // `out` is the block's own
        FOR_EACH(j, columns) {
            Pack sum = 0;
            UNROLLED(i, FUSED_BLOCK / WARP) if (i < rows) sum += term(i, j);
            packs_of<Pack>(out, 0, out.size())[j] += sum;
        }
    } else {
        FOR_STRIP_COLUMNS(j, columns) {
            Pack sum = 0;
            if (j < columns) FOR_STRIP_ROWS(i, rows) sum += term(i, j);
            add_strip_sums(sum, j, out);
        }
    }
}

// Random numbers, bit for bit those of cpu/scalar.py.

__device__ inline Bits mix64(Bits x) {
    x += 0x9E3779B97F4A7C15ull;
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ull;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBull;
    return x ^ (x >> 31);
}

__device__ inline unsigned mix32(unsigned x) {
    x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
    return (x ^ (x >> 13)) * 0xC2B2AE35u;
}

__device__ inline Bits random_bits(Longs random, Index salt, Index index) {
    return mix64(mix64(mix64(mix64(random[0]) + random[1]) + salt) + index);
}
