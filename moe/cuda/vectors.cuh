// What kernels compute with: eight channels at a time, which is one 16-byte access in bf16, and sums in a fixed order.
#pragma once
#include "card.cuh"
#include <cuda_bf16.h>

typedef __nv_bfloat16 bf16;
#define DEVICE static __device__ __forceinline__
#define UNROLLED _Pragma("unroll")

constexpr int WARP = 32, BLOCK = 256, WARPS = BLOCK / WARP; // threads; a kernel has BLOCK unless it says otherwise
constexpr unsigned ALL_LANES = ~0u;

DEVICE int lane() { return threadIdx.x % WARP; }
DEVICE int warp() { return threadIdx.x / WARP; }
DEVICE size_t grid_thread() { return (size_t)blockIdx.x * BLOCK + threadIdx.x; }
DEVICE size_t grid_warp() { return (size_t)blockIdx.x * WARPS + warp(); }

// ---------------------------------------------------------------------------------------------------------------------
// Eight floats

struct Eight {
    float at[8];
    Eight() = default;
    __device__ __forceinline__ Eight(float x) : at{x, x, x, x, x, x, x, x} {}
};

template <class F> DEVICE Eight each(F f) {
    Eight x;
    UNROLLED for (int i = 0; i < 8; i++) x.at[i] = f(i);
    return x;
}

// clang-format off
DEVICE Eight operator+(Eight a, Eight b) { return each([&](int i) { return a.at[i] + b.at[i]; }); }
DEVICE Eight operator-(Eight a, Eight b) { return each([&](int i) { return a.at[i] - b.at[i]; }); }
DEVICE Eight operator*(Eight a, Eight b) { return each([&](int i) { return a.at[i] * b.at[i]; }); }
DEVICE void operator+=(Eight &a, Eight b) { a = a + b; }
// clang-format on

DEVICE float dot(Eight a, Eight b) {
    float sum = 0;
    UNROLLED for (int i = 0; i < 8; i++) sum += a.at[i] * b.at[i];
    return sum;
}

// 2^x in one instruction, good to 2 ulp.
constexpr float LOG2_E = 1.44269504f;
DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE Eight sigmoid(Eight x) {
    return each([&](int i) { return __fdividef(1, 1 + fast_exp2(-LOG2_E * x.at[i])); });
}

// Two floats as bf16, the first in the low half.
DEVICE uint32_t narrow(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE uint4 narrow(Eight x) {
    return {narrow(x.at[0], x.at[1]), narrow(x.at[2], x.at[3]), narrow(x.at[4], x.at[5]), narrow(x.at[6], x.at[7])};
}

DEVICE Eight widen(uint4 x) {
    const uint32_t pairs[] = {x.x, x.y, x.z, x.w};
    return each([&](int i) { return __uint_as_float(i % 2 ? pairs[i / 2] & 0xFFFF0000 : pairs[i / 2] << 16); });
}

DEVICE Eight load(const bf16 *at) { return widen(*(const uint4 *)at); }

// To global memory, and spelled out, since nvcc sometimes splits a plain vector store into one for each word.
DEVICE void store(bf16 *at, uint4 x) {
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(at), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w)
                 : "memory");
}
DEVICE void store(float *at, float first, float second) {
    asm volatile("st.global.v2.f32 [%0], {%1, %2};" ::"l"(at), "f"(first), "f"(second) : "memory");
}
DEVICE void store(bf16 *at, Eight x) { store(at, narrow(x)); }

// Zeros unless it is `there`. Spelled out, since a branch would make the warp wait for each load before the next.
DEVICE uint4 load_if(bool there, const bf16 *at) {
    uint4 x = {};
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%4]; }"
                 : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w)
                 : "l"(at), "r"((int)there)
                 : "memory");
    return x;
}

DEVICE Eight load(const float *at) {
    const float4 a = ((const float4 *)at)[0], b = ((const float4 *)at)[1];
    const float x[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    return each([&](int i) { return x[i]; });
}

DEVICE void store(float *at, Eight x) {
    ((float4 *)at)[0] = {x.at[0], x.at[1], x.at[2], x.at[3]};
    ((float4 *)at)[1] = {x.at[4], x.at[5], x.at[6], x.at[7]};
}

// ---------------------------------------------------------------------------------------------------------------------
// Sums

// Over each run of `lanes` lanes, a power of two. All get the same bits. The warp's other runs need not take part.
template <class T> DEVICE T lanes_sum(T x, int lanes = WARP) {
    unsigned run = ALL_LANES >> (WARP - lanes) << (lane() & -lanes);
    UNROLLED for (int step = 1; step < WARP; step *= 2) if (step < lanes) x += __shfl_xor_sync(run, x, step);
    return x;
}

// The same over each quad, when the whole warp takes part, which spares a test of who is there.
DEVICE float quad_sum(float x) {
    x += __shfl_xor_sync(ALL_LANES, x, 1);
    return x + __shfl_xor_sync(ALL_LANES, x, 2);
}

DEVICE float lanes_max(float x, int lanes = WARP) {
    UNROLLED for (int step = 1; step < lanes; step *= 2) x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, step));
    return x;
}

// Gives lane i of every warp the value of warp i, and the other lanes `otherwise`.
template <class T> DEVICE T across_warps(T x, T otherwise) {
    __shared__ T of_warp[WARP];
    __syncthreads();
    if (lane() == 0) of_warp[warp()] = x;
    __syncthreads();
    return lane() < blockDim.x / WARP ? of_warp[lane()] : otherwise;
}

template <class T> DEVICE T block_sum(T x) { return lanes_sum(across_warps(lanes_sum(x), T(0))); }
DEVICE float block_max(float x) { return lanes_max(across_warps(lanes_max(x), -INFINITY)); }

// One block: the values are per token at most, and so are few beside what made them.
static __global__ void add_to_total_kernel(double *total, const float *values, size_t n, double scale) {
    double sum = 0;
    for (size_t i = threadIdx.x; i < n; i += BLOCK) sum += values[i];
    sum = block_sum(sum);
    if (threadIdx.x == 0) *total += sum * scale;
}

static void add_to_total(double *total, const float *values, size_t n, double scale = 1) {
    launch(add_to_total_kernel, 1, BLOCK, total, values, n, scale);
}

// A block takes 32 columns of every gridDim.y-th group of 8 rows, and leaves their sum in the first row of all that
// it has read. Given `out`, it adds the sum to that instead.
static __global__ void fold_rows_kernel(float *out, float *x, size_t rows, size_t cols, size_t row_step) {
    __shared__ float sums[WARPS][WARP];
    size_t col = (size_t)blockIdx.x * WARP + lane(), first = (size_t)blockIdx.y * WARPS;
    float sum = 0;
    for (size_t row = first + warp(); col < cols && row < rows; row += gridDim.y * WARPS)
        sum += x[row * row_step * cols + col];
    sums[warp()][lane()] = sum;
    __syncthreads();
    if (warp() || col >= cols) return;
    for (int w = 1; w < WARPS; w++) sum += sums[w][lane()];
    if (out) out[col] += sum;
    else x[first * cols + col] = sum;
}

// out (cols) += the sum of the rows of x, which is used up. Two rounds, since the columns alone would not fill a card.
static void add_rows(float *out, float *x, size_t rows, size_t cols) {
    size_t slices = min_size(ceil_div(rows, WARPS), 64);
    launch(fold_rows_kernel, dim3(ceil_div(cols, WARP), slices), BLOCK, nullptr, x, rows, cols, 1);
    launch(fold_rows_kernel, ceil_div(cols, WARP), BLOCK, out, x, slices, cols, WARPS);
}

// ---------------------------------------------------------------------------------------------------------------------
// A sum of rows that has not been taken yet, so that whichever kernel reads it next can take it on the way:
// token n's row is a[n] + b[n] + its K rows of `rows`. Any of the three may be missing.

struct Sum {
    const bf16 *a, *b; // (N, C)
    const bf16 *rows;
    const int *of_slot; // (N, K) a row, or -1
    int K;

    __device__ __forceinline__ Eight at(size_t n, int c, size_t C) const {
        const uint4 own = load_if(a, a + n * C + c), second = load_if(b, b + n * C + c);
        Eight sum = 0;
        for (int first = 0; first < K; first += 4) { // four loads in flight
            int row[4];
            uint4 x[4];
            UNROLLED for (int i = 0; i < 4; i++) row[i] = first + i < K ? of_slot[n * K + first + i] : -1;
            UNROLLED for (int i = 0; i < 4; i++) x[i] = load_if(row[i] >= 0, rows + row[i] * C + c);
            UNROLLED for (int i = 0; i < 4; i++) sum += widen(x[i]);
        }
        return sum + widen(second) + widen(own);
    }
};

// A warp for each token. If `count` is set, the device knows that there are only that many.
static __global__ void combine_kernel(bf16 *out, Sum sum, const int *count, size_t N, int C) {
    size_t n = grid_warp();
    if (n >= N || (count && n >= *count)) return;
    for (int c = 8 * lane(); c < C; c += 8 * WARP) store(out + n * C + c, sum.at(n, c, C));
}

static void combine(bf16 *out, Sum sum, size_t N, size_t C, const int *count = nullptr) {
    launch(combine_kernel, ceil_div(N, WARPS), BLOCK, out, sum, count, N, C);
}

static Sum gathered(const bf16 *x, const int *rows) { return {nullptr, nullptr, x, rows, 1}; }
