// Dense matrix products by cuBLAS. The operands are bf16, the accumulation is fp32, and the result may be either.
//   A_BT   c = a @ b.T    a (m, k)   b (n, k)   c (m, n)   a layer's forward pass
//   A_B    c = a @ b      a (m, k)   b (k, n)   c (m, n)   the gradient of its input
//   AT_B   c = a.T @ b    a (k, m)   b (k, n)   c (m, n)   the gradient of its weight
#pragma once
#include "moe/base/base.h"
#include "moe/cuda/card.cuh"
#include "moe/cuda/vectors.cuh"
#include <cublas_v2.h>

enum GemmForm { A_BT, A_B, AT_B };

// A row-major matrix, with `pitch` elements from one row to the next.
template <class T> struct Matrix {
    T *at;
    size_t pitch;
};

// The product is multiplied by alpha, and if `add`, added to c. cuBLAS is column-major, so it sees the transposes, and
// computes c.T = b.T @ a.T.
template <class Result>
static void matmul(GemmForm form, Matrix<Result> c, bool add, Matrix<const bf16> a, Matrix<const bf16> b, size_t m,
                   size_t n, size_t k, float alpha = 1) {
    const float beta = add;
    if (!m || !n) return;
    if (!k) { // an empty sum, as for an expert without rows
        assert(add || c.pitch == n);
        if (!add) zero(c.at, m * n);
        return;
    }
    CUDA(cublasGemmEx(gpu.blas, form == A_BT ? CUBLAS_OP_T : CUBLAS_OP_N, form == AT_B ? CUBLAS_OP_T : CUBLAS_OP_N,
                      (int)n, (int)m, (int)k, &alpha, b.at, CUDA_R_16BF, (int)b.pitch, a.at, CUDA_R_16BF, (int)a.pitch,
                      &beta, c.at, sizeof(Result) == 2 ? CUDA_R_16BF : CUDA_R_32F, (int)c.pitch, CUBLAS_COMPUTE_32F,
                      CUBLAS_GEMM_DEFAULT));
    timing.flops += 2. * (double)(m * n * k);
}

// The same for contiguous matrices.
template <class Result>
static void matmul(GemmForm form, Result *c, bool add, const bf16 *a, const bf16 *b, size_t m, size_t n, size_t k,
                   float alpha = 1) {
    matmul<Result>(form, {c, n}, add, {a, form == AT_B ? m : k}, {b, form == A_BT ? k : n}, m, n, k, alpha);
}

// The same for `count` products, whose matrices lie one after another.
template <class Result>
static void batched_matmul(GemmForm form, Result *c, const bf16 *a, const bf16 *b, size_t count, size_t m, size_t n,
                           size_t k) {
    const float alpha = 1, beta = 0;
    const size_t a_pitch = form == AT_B ? m : k, b_pitch = form == A_BT ? k : n;
    CUDA(cublasGemmStridedBatchedEx(gpu.blas, form == A_BT ? CUBLAS_OP_T : CUBLAS_OP_N,
                                    form == AT_B ? CUBLAS_OP_T : CUBLAS_OP_N, (int)n, (int)m, (int)k, &alpha, b,
                                    CUDA_R_16BF, (int)b_pitch, (long long)(n * k), a, CUDA_R_16BF, (int)a_pitch,
                                    (long long)(m * k), &beta, c, sizeof(Result) == 2 ? CUDA_R_16BF : CUDA_R_32F,
                                    (int)n, (long long)(m * n), (int)count, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
    timing.flops += 2. * (double)(count * m * n * k);
}
