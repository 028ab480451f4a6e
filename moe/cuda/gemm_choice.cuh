// Which kernel, and which of its tiles, computes each of the experts' six products.
#pragma once
#include "gemm_mma.cuh"
#include "gemm_wgmma.cuh"

enum Product { UP, DOWN, DOWN_BACKWARD, UP_BACKWARD, DOWN_WEIGHTS, UP_WEIGHTS, PRODUCTS };
struct Methods {
    Method of[PRODUCTS]; // CUBLAS_LOOP unless set
    Residence residence; // for wgmma
};

static Methods choose_methods(bool wgmma, size_t R, size_t E, size_t C, size_t H) {
    auto choose = [&](GemmForm form, size_t m, size_t n, size_t k, bool epilogue_loads = false) {
        return wgmma ? choose_wgmma(form, m, n, k, E, epilogue_loads) : choose_tiles(m, n, k, E, epilogue_loads);
    };
    size_t rows = ceil_div(R, E);
    return {{choose(A_BT, rows, 2 * H, C), choose(A_BT, rows, C, H), choose(A_B, rows, H, C, true),
             choose(A_B, rows, C, 2 * H), choose(AT_B, C, H, rows), choose(AT_B, 2 * H, C, rows)},
            {gpu.card.sms - gpu.comm_sms}};
}

// Scratch: copies, for the rows that cuBLAS cannot gather.
template <GemmForm FORM, Gather GATHER, class Epilogue>
static void gemm_by(Method method, Residence residence, Gemm g, Epilogue epilogue, bf16 *copies) {
    if (method == CUBLAS_LOOP) return looped_gemm<FORM>(g, epilogue, copies);
    if (method < TOGETHER) mma_gemm<FORM>(method, g, epilogue);
    else wgmma_gemm<FORM, GATHER>(method, residence, g, epilogue);
    timing.flops += 2. * g.m * g.n * g.k;
}
