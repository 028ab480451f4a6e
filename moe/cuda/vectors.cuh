// What the memory-bound kernels are made of: vectors of eight channels, reductions in a fixed order, a grid that gives
// each row a block, and sums of rows that are computed as they are read.
#pragma once
#include "moe/base/base.h"
#include "moe/cuda/card.cuh"
#include <cuda_bf16.h>
#include <type_traits>

typedef __nv_bfloat16 bf16;
#define DEVICE static __device__ __forceinline__
#define UNROLLED _Pragma("unroll")

constexpr int WARP = 32;            // the threads of a warp
constexpr int BLOCK = 256;          // the threads of a block, unless a kernel says otherwise
constexpr int WARPS = BLOCK / WARP; // the warps of such a block
constexpr unsigned ALL_LANES = ~0u; // the mask of a shuffle in which the whole warp takes part

DEVICE int lane() { return threadIdx.x % WARP; }
DEVICE int warp() { return threadIdx.x / WARP; }
DEVICE size_t grid_thread() { return (size_t)blockIdx.x * BLOCK + threadIdx.x; }
DEVICE size_t grid_warp() { return (size_t)blockIdx.x * WARPS + warp(); }

// ---------------------------------------------------------------------------------------------------------------------
// Vec8 is eight floats in one thread's registers. In bf16 they are 16 bytes, which one instruction can load or store.

struct Vec8 {
    float at[8];
    Vec8() = default;
    __device__ __forceinline__ Vec8(float x) : at{x, x, x, x, x, x, x, x} {}
};

// Returns the vector f(0), f(1), ..., f(7).
template <class F> DEVICE Vec8 each(F f) {
    Vec8 x;
    UNROLLED for (int i = 0; i < 8; i++) x.at[i] = f(i);
    return x;
}

// clang-format off
DEVICE Vec8 operator+(Vec8 a, Vec8 b) { return each([&](int i) { return a.at[i] + b.at[i]; }); }
DEVICE Vec8 operator-(Vec8 a, Vec8 b) { return each([&](int i) { return a.at[i] - b.at[i]; }); }
DEVICE Vec8 operator*(Vec8 a, Vec8 b) { return each([&](int i) { return a.at[i] * b.at[i]; }); }
DEVICE void operator+=(Vec8 &a, Vec8 b) { a = a + b; }
// clang-format on

DEVICE float dot(Vec8 a, Vec8 b) {
    float sum = 0;
    UNROLLED for (int i = 0; i < 8; i++) sum += a.at[i] * b.at[i];
    return sum;
}

constexpr float LOG2_E = 1.44269504f;

// Computes 2^x in one instruction, to within 2 ulp.
DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE Vec8 sigmoid(Vec8 x) {
    return each([&](int i) { return __fdividef(1, 1 + fast_exp2(-LOG2_E * x.at[i])); });
}

// `narrow` rounds floats to bf16, two to a word with the first in the low half. `widen` turns them back into floats.
DEVICE uint32_t narrow(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE uint4 narrow(Vec8 x) {
    return {narrow(x.at[0], x.at[1]), narrow(x.at[2], x.at[3]), narrow(x.at[4], x.at[5]), narrow(x.at[6], x.at[7])};
}

DEVICE Vec8 widen(uint4 x) {
    const uint32_t pairs[] = {x.x, x.y, x.z, x.w};
    return each([&](int i) { return __uint_as_float(i % 2 ? pairs[i / 2] & 0xFFFF0000 : pairs[i / 2] << 16); });
}

DEVICE Vec8 load(const bf16 *at) { return widen(*(const uint4 *)at); }

// These store to global memory. They are written in PTX, since nvcc sometimes splits a plain vector store into one
// store for each word.
DEVICE void store(bf16 *at, uint4 x) {
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(at), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w)
                 : "memory");
}
DEVICE void store(float *at, float first, float second) {
    asm volatile("st.global.v2.f32 [%0], {%1, %2};" ::"l"(at), "f"(first), "f"(second) : "memory");
}
DEVICE void store(bf16 *at, Vec8 x) { store(at, narrow(x)); }

// Loads eight bf16 if `valid`, and otherwise returns zeros. It is a predicated load in PTX, since a branch would make
// the warp wait for each load before it starts the next.
DEVICE uint4 load_if(bool valid, const bf16 *at) {
    uint4 x = {};
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%4]; }"
                 : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w)
                 : "l"(at), "r"((int)valid)
                 : "memory");
    return x;
}

DEVICE Vec8 load(const float *at) {
    const float4 a = ((const float4 *)at)[0];
    const float4 b = ((const float4 *)at)[1];
    const float x[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    return each([&](int i) { return x[i]; });
}

DEVICE void store(float *at, Vec8 x) {
    ((float4 *)at)[0] = {x.at[0], x.at[1], x.at[2], x.at[3]};
    ((float4 *)at)[1] = {x.at[4], x.at[5], x.at[6], x.at[7]};
}

// ---------------------------------------------------------------------------------------------------------------------
// Reductions

// Sums over each group of LANES adjacent lanes, where LANES is a power of two. All lanes of a group get the same bits.
// The whole warp must call it.
template <int LANES = WARP, class T> DEVICE T lanes_sum(T x) {
    UNROLLED for (int step = 1; step < LANES; step *= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
    return x;
}

DEVICE float2 lanes_sum(float2 pair) { return {lanes_sum(pair.x), lanes_sum(pair.y)}; }
DEVICE float quad_sum(float x) { return lanes_sum<4>(x); }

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

template <class T> DEVICE T block_sum(T x) { return lanes_sum(across_warps(lanes_sum(x), T{})); }
DEVICE float block_max(float x) { return lanes_max(across_warps(lanes_max(x), -INFINITY)); }

// total += scale * sum(values). The values are few beside the work that made them, so one block is enough, with many
// loads in flight.
constexpr int TOTAL_THREADS = 1024;
static __global__ void add_to_total_kernel(double *total, const float *values, size_t n, double scale) {
    double sum = 0;
    for (size_t first = threadIdx.x; first < n; first += 8 * TOTAL_THREADS) {
        auto value = [&](int i) { return first + i * TOTAL_THREADS < n ? values[first + i * TOTAL_THREADS] : 0; };
        sum += dot(each(value), 1);
    }
    sum = block_sum(sum);
    if (threadIdx.x == 0) *total += sum * scale;
}

static void add_to_total(double *total, const float *values, size_t n, double scale = 1) {
    launch(add_to_total_kernel, 1, TOTAL_THREADS, total, values, n, scale);
}

// A block takes 32 columns, and every gridDim.y-th group of 8 rows. It writes their sum to `out`, or if that is null,
// over the first row that it read.
static __global__ void fold_rows_kernel(float *out, bool add, float *x, size_t rows, size_t cols, size_t row_step) {
    __shared__ float sums[WARPS][WARP];
    size_t col = (size_t)blockIdx.x * WARP + lane();
    size_t first = (size_t)blockIdx.y * WARPS;
    float sum = 0;
    for (size_t row = first + warp(); col < cols && row < rows; row += gridDim.y * WARPS)
        sum += x[row * row_step * cols + col];
    sums[warp()][lane()] = sum;
    __syncthreads();
    if (warp() || col >= cols) return;
    for (int w = 1; w < WARPS; w++) sum += sums[w][lane()];
    if (out) out[col] = add ? out[col] + sum : sum;
    else x[first * cols + col] = sum;
}

// out (cols) = x.sum(0), or += if `add`. It overwrites x. Many rows take two launches, since the columns alone would
// not give enough blocks to fill a card.
static void sum_rows(float *out, bool add, float *x, size_t rows, size_t cols) {
    const size_t slices = min_size(ceil_div(rows, WARPS), 64);
    const size_t across = ceil_div(cols, WARP);
    if (slices <= 1) {
        launch(fold_rows_kernel, across, BLOCK, out, add, x, rows, cols, 1);
        return;
    }
    launch(fold_rows_kernel, dim3(across, slices), BLOCK, nullptr, false, x, rows, cols, 1);
    launch(fold_rows_kernel, across, BLOCK, out, add, x, slices, cols, WARPS);
}

// ---------------------------------------------------------------------------------------------------------------------
// RowGrid gives each row of a matrix a block, and each eight channels a thread. A row of over 4,096 channels is cut
// into slices, each with a block of its own.

constexpr int ROW_THREADS = 512; // the most threads in such a block

struct RowGrid {
    int C, threads, slices;

    explicit RowGrid(size_t width) : C((int)width) {
        slices = (int)ceil_div(width, 8 * ROW_THREADS);
        threads = (int)round_up(ceil_div(width, 8 * slices), WARP);
    }
    size_t blocks(size_t rows) const { return rows * slices; }
    __device__ __forceinline__ size_t row() const { return blockIdx.x / slices; }
    __device__ __forceinline__ int channel() const { return 8 * (blockIdx.x % slices * threads + threadIdx.x); }

    // Calls f(c) for this thread's channels in the row's other slices. Most rows have none.
    template <class F> __device__ __forceinline__ void for_other_slices(F f) const {
#pragma unroll 1
        for (int c = 8 * threadIdx.x; slices > 1 && c < C; c += 8 * threads)
            if (c != channel()) f(c);
    }
};

// ---------------------------------------------------------------------------------------------------------------------
// A LazySum describes a sum of rows that has not been computed yet, so that the next kernel can compute it as it reads:
//   sum[n] = a[n] + b[n] + rows[of_slot[n, 0]] + ... + rows[of_slot[n, K - 1]]
// Any of a, b and rows may be null. Typically they are the residual stream, a dense MLP's output and the experts'
// outputs.

struct LazySum {
    const bf16 *a, *b;  // (N, C)
    const bf16 *rows;   // (R, C)
    const int *of_slot; // (N, K) each slot's row, or -1 if it has none
    int K;

    // Returns eight channels of sum[n]. The loads of SLOTS rows are in flight at once, which for K up to 8 is all of
    // them. The kernel's launch bounds must ask for only one block on an SM, or ptxas saves registers by waiting for
    // each load in turn.
    template <int SLOTS> __device__ __forceinline__ Vec8 at(size_t n, int c, size_t C) const {
        const uint4 own = load_if(a, a + n * C + c);
        const uint4 second = load_if(b, b + n * C + c);
        Vec8 sum = 0;
        if constexpr (SLOTS > 0) {
#pragma unroll 1
            for (int first = 0; first < K; first += SLOTS) {
                int row[SLOTS];
                uint4 x[SLOTS];
                UNROLLED for (int i = 0; i < SLOTS; i++) row[i] = first + i < K ? of_slot[n * K + first + i] : -1;
                UNROLLED for (int i = 0; i < SLOTS; i++) x[i] = load_if(row[i] >= 0, rows + row[i] * C + c);
                UNROLLED for (int i = 0; i < SLOTS; i++) sum += widen(x[i]);
            }
        }
        return sum + widen(second) + widen(own);
    }

    // Calls f with the SLOTS that suits this K, as a compile-time constant.
    template <class F> void with_slots(F f) const {
        if (K == 0) f(std::integral_constant<int, 0>());
        else if (K <= 2) f(std::integral_constant<int, 2>());
        else f(std::integral_constant<int, 8>());
    }
};

// If `count` is set, it points to the true number of tokens, which only the card knows.
template <int SLOTS>
static __global__ __launch_bounds__(ROW_THREADS, 1) void combine_kernel(bf16 *out, LazySum sum, const int *count,
                                                                        float factor, RowGrid g) {
    const size_t n = g.row();
    const int c = g.channel();
    if (c < g.C && (!count || n < *count)) store(out + n * g.C + c, sum.at<SLOTS>(n, c, g.C) * factor);
}

// Writes factor * sum to memory, for a reader that cannot compute it, such as NCCL or cuBLAS.
static void combine(bf16 *out, LazySum sum, size_t N, size_t C, const int *count = nullptr, float factor = 1) {
    const RowGrid g(C);
    sum.with_slots(
        [&](auto slots) { launch(combine_kernel<slots.value>, g.blocks(N), g.threads, out, sum, count, factor, g); });
}

// Returns x[rows], as a sum of one row for each token.
static LazySum gathered(const bf16 *x, const int *rows) { return {.rows = x, .of_slot = rows, .K = 1}; }
