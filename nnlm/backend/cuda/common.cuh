// What all kernels share. source.py puts `Real` and the enums of codes.py in front of this file.

// KERNEL(name, shape)(parameters) declares a kernel. source.py reads the parameters, and the shape: a call
// of a function in shapes.py, on the parameters and their .rows, .columns and .size.
#define KERNEL(name, shape) extern "C" __global__ void __launch_bounds__(1024) name

#ifndef CHECK_INDEX  // the tests' host build checks every access
#define CHECK_INDEX(i, count)
#endif

typedef long long Index;
typedef unsigned long long Bits;

// A vector has one column.
template <class T>
struct Array {
    T* data;
    Index rows, columns;

    __device__ Index size() const { return rows * columns; }
    __device__ explicit operator bool() const { return data != nullptr; }
    __device__ T& operator[](Index i) const {
        CHECK_INDEX(i, size());
        return data[i];
    }
    __device__ T& operator()(Index i, Index j) const {
        CHECK_INDEX(j, columns);
        return (*this)[i * columns + j];
    }
    __device__ Array row(Index i) const { return {&(*this)(i, 0), columns, 1}; }
};

typedef Array<Real> Reals;
typedef Array<double> Doubles;
typedef Array<int> Ints;
typedef Array<Index> Longs;
template <class A>
using Optional = A;  // may be None, and is false then

// Each loop strides over the grid, so a grid may be smaller than the work.
#define STRIDE(i, count, block, thread) \
    for (Index i = Index(blockIdx.block) * blockDim.thread + threadIdx.thread; i < (count); \
         i += Index(gridDim.block) * blockDim.thread)
#define FOR_EACH(i, count) STRIDE(i, count, x, x)     // with the shape `each`
#define FOR_ROWS(i, count) STRIDE(i, count, x, y)     // with the other shapes
#define FOR_COLUMNS(j, count) STRIDE(j, count, y, x)

constexpr int WARP = 32;

template <class T>
__device__ inline T larger(T a, T b) { return a < b ? b : a; }

template <class T>
__device__ inline T smaller(T a, T b) { return b < a ? b : a; }

__device__ inline void store(Real& out, Real value, bool add) { out = add ? out + value : value; }

__device__ inline Real sigmoid(Real x) { return 1 / (1 + exp(-x)); }

// Reductions. Every thread of the warp or block must take part, and every one gets the result.

template <class T, class Join>
__device__ inline T warp_reduce(T value, Join join) {
    for (int distance = WARP / 2; distance; distance /= 2)
        value = join(value, __shfl_xor_sync(0xffffffffu, value, distance));
    return value;
}

// For the shape `rows`.
template <class T, class Join>
__device__ inline T block_reduce(T value, T neutral, Join join) {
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
__device__ inline T block_sum(T value) {
    return block_reduce(value, T(0), [](T a, T b) { return a + b; });
}

// For the shape `strips`: out[j] += the sum over i of term(i, j). An `out` of one element gets all columns.
template <class Term>
__device__ inline void add_column_sums(Index rows, Index columns, Reals out, Term term) {
    __shared__ Real partial[WARP][WARP];
    for (Index first = Index(blockIdx.y) * WARP; first < columns; first += Index(gridDim.y) * WARP) {
        Index j = first + threadIdx.x;
        Real sum = 0;
        if (j < columns) FOR_ROWS(i, rows) sum += term(i, j);
        partial[threadIdx.y][threadIdx.x] = sum;
        __syncthreads();
        if (threadIdx.y == 0) {
            for (unsigned k = 1; k < blockDim.y; k++) sum += partial[k][threadIdx.x];
            if (out.size() == 1) sum = warp_reduce(sum, [](Real a, Real b) { return a + b; });
            if (out.size() == 1 ? threadIdx.x == 0 : j < columns) atomicAdd(&out[j % out.size()], sum);
        }
        __syncthreads();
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
