// Sends each of the experts' products to the kernel that was chosen for it.
#pragma once
#include "moe/cuda/card.cuh"
#include "moe/cuda/gemm_mma.cuh"
#include "moe/cuda/gemm_wgmma.cuh"
#include "moe/cuda/grouped_gemm.cuh"
#include "moe/model/kernel_choices.h"

static bool fits_card(Tiling tiling) { return tiling != MMA_128X256 || Large::SHARED <= gpu.card.shared; }

// Scratch: copies, for the rows that cuBLAS cannot gather.
template <GemmForm FORM, Gather GATHER, class Epilogue>
static void run_gemm(Tiling tiling, size_t max_blocks, Gemm g, Epilogue epilogue, bf16 *copies) {
    if (tiling == CUBLAS_LOOP) {
        looped_gemm<FORM>(g, epilogue, copies); // matmul counts its own FLOPs
        return;
    }
    if (tilings[tiling].gemm == GEMM_MMA) mma_gemm<FORM>(tiling, g, epilogue);
    else wgmma_gemm<FORM, GATHER>(tiling, max_blocks, g, epilogue);
    timing.flops += 2. * g.m * g.n * g.k;
}
