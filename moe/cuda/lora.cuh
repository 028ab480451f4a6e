// Variant: LoRA on the card. moe/cpu/lora.h has the derivation. For a frozen matrix W (O, C) and its A and B:
//   forward     t = scale * x @ A.T        out = x @ W.T + t @ B.T
//   backward    u = scale * dout @ B       dx = dout @ W + u @ A        dA += u.T @ x        dB += dout.T @ t
// Backward computes t again, so an adapter keeps no activation, and needs nothing of --recompute or of a ring.
#pragma once
#include "moe/base/base.h"
#include "moe/cuda/card.cuh"
#include "moe/cuda/gemm_choice.cuh"
#include "moe/cuda/gemm_mma.cuh"
#include "moe/cuda/grouped_gemm.cuh"
#include "moe/cuda/matmul.cuh"
#include "moe/cuda/vectors.cuh"
#include "moe/model/kernel_choices.h"
#include "moe/model/tensors.h"

// A tensor that stacks several matrices, as qkv does, has an A and a B for each of these parts. The As share one
// product, and each part's B then takes its own columns of t. All fields are 0 for a tensor that has no adapter.
struct Adapter {
    const bf16 *a, *b;
    float *da, *db;
    size_t rank, parts;
    size_t rows[MAX_PARTS]; // of each part's B
    float scale;
    bf16 *t, *u;     // (tokens, parts * rank) scratch; u lasts from the input's gradient until the weights'
    bool of_experts; // each expert has its own A and B, of one part
    bool adds_to_da; // other rows of the same matrix have written da already

    size_t width() const { return parts * rank; }

    // Calls f with each part's first column in t, and its channels among the outputs.
    template <class F> void for_parts(F f) const {
        for (size_t part = 0, first = 0; part < parts; first += rows[part++])
            f(part * rank, Slice{.first = first, .count = rows[part]});
    }
};

// Returns the adapter of some rows of a matrix that has one part.
static Adapter adapter_of_rows(Adapter lora, Slice rows) {
    if (lora.b) lora.b += rows.first * lora.rank;
    if (lora.db) lora.db += rows.first * lora.rank;
    lora.rows[0] = rows.count;
    return lora;
}

// ---------------------------------------------------------------------------------------------------------------------
// A linear layer's adapter, by cuBLAS. `factor` multiplies that layer's whole output.
//   out (N, O)    x (N, C)

// out += t @ B.T
static void adapter_forward(bf16 *out, const bf16 *x, const Adapter &lora, size_t N, size_t O, size_t C, float factor) {
    matmul(A_BT, lora.t, false, x, lora.a, N, lora.width(), C, lora.scale * factor);
    lora.for_parts([&](size_t column, Slice outputs) {
        matmul<bf16>(A_BT, {out + outputs.first, O}, true, {lora.t + column, lora.width()},
                     {lora.b + outputs.first * lora.rank, lora.rank}, N, outputs.count, lora.rank);
    });
}

// dx += u @ A
static void adapter_backward_input(bf16 *dx, const bf16 *dout, const Adapter &lora, size_t N, size_t O, size_t C,
                                   float factor) {
    lora.for_parts([&](size_t column, Slice outputs) {
        matmul<bf16>(A_B, {lora.u + column, lora.width()}, false, {dout + outputs.first, O},
                     {lora.b + outputs.first * lora.rank, lora.rank}, N, lora.rank, outputs.count, lora.scale * factor);
    });
    matmul(A_B, dx, true, lora.u, lora.a, N, C, lora.width());
}

// Writes dA and dB, or adds to them.
static void adapter_backward_weights(bool add, const bf16 *dout, const bf16 *x, const Adapter &lora, size_t N, size_t O,
                                     size_t C, float factor) {
    matmul(AT_B, lora.da, add || lora.adds_to_da, lora.u, x, lora.width(), C, N);
    matmul(A_BT, lora.t, false, x, lora.a, N, lora.width(), C, lora.scale * factor);
    lora.for_parts([&](size_t column, Slice outputs) {
        matmul<float>(AT_B, {lora.db + outputs.first * lora.rank, lora.rank}, add, {dout + outputs.first, O},
                      {lora.t + column, lora.width()}, outputs.count, lora.rank, N);
    });
}

// ---------------------------------------------------------------------------------------------------------------------
// The experts' adapters, by grouped GEMMs

// An epilogue that scales the GEMM's result, adds it to c if `add`, and passes that on to the next epilogue.
template <class Next> struct ScaleAndAdd {
    static constexpr bool PAIRED = Next::PAIRED;
    static constexpr bool REPLACES = true;
    Next next;
    bf16 *c;
    int n;
    float scale;
    bool add;

    __device__ auto fetch(size_t r, int j) const { return next.fetch(r, j); }
    template <class Fetched>
    __device__ void operator()(size_t r, int j, bool inside, Fetched fetched, Vec8 first, Vec8 second) const {
        bf16 *at = c + r * n + j;
        first = first * scale + widen(load_if(inside && add, at));
        if (PAIRED) second = second * scale + widen(load_if(inside && add, at + n / 2));
        if (inside && !Next::REPLACES) store(at, first);
        if (inside && !Next::REPLACES && PAIRED) store(at + n / 2, second);
        next(r, j, inside, fetched, first, second);
    }
};

// This is the tile Small, for two blocks on an SM. With three, ScaleAndAdd around SwiGLU's derivative spills registers.
using SmallWithMoreRegisters = Shape<Small::M, Small::N, Small::K, Small::WARP_M, Small::STAGES, 2>;

// Runs an adapter's products over the same groups of rows as a frozen matrix's. One size of each is only the rank, so
// they take the mma kernel's smallest tile, even beside wgmma. Here `add` serves all three forms.
struct ThinProducts {
    const Gemm &frozen;
    Tiling tiling; // of the frozen matrix's product
    bf16 *copies;

    template <GemmForm FORM, class Epilogue = NoEpilogue>
    void run(Gemm g, float scale = 1, Epilogue epilogue = {}) const {
        g.offsets = frozen.offsets;
        g.groups = frozen.groups;
        g.first_row = frozen.first_row;
        if (tiling == CUBLAS_LOOP) {
            looped_gemm<FORM>(g, epilogue, copies, scale);
            return;
        }
        timing.flops += 2. * g.m * g.n * g.k;
        if constexpr (FORM == AT_B) {
            launch_tiles<FORM, Small>(g, epilogue);
        } else {
            g.m = (int)padded_rows(g.m, g.groups, row_alignment(tilings[tiling].gemm));
            const ScaleAndAdd<Epilogue> both = {
                .next = epilogue, .c = (bf16 *)g.c, .n = g.n, .scale = scale, .add = g.add};
            launch_tiles<FORM, SmallWithMoreRegisters>(g, both);
        }
    }
};

// Finishes a forward pass, or the gradient of an input, of which g.c has the frozen matrix's part. It adds the
// adapter's part, and runs the epilogue on the sum.
template <GemmForm FORM, class Epilogue>
static void add_adapter(const Adapter &lora, const ThinProducts &thin, Epilogue epilogue) {
    constexpr bool FORWARD = FORM == A_BT;
    const Gemm &g = thin.frozen;
    if (!lora.of_experts) {
        if (FORWARD) adapter_forward((bf16 *)g.c, g.a, lora, g.m, g.n, g.k, 1);
        else adapter_backward_input((bf16 *)g.c, g.a, lora, g.m, g.k, g.n, 1);
        run_epilogue(epilogue, g);
        return;
    }
    const int rank = (int)lora.rank;
    bf16 *middle = FORWARD ? lora.t : lora.u;
    const bf16 *first = FORWARD ? lora.a : lora.b;
    const bf16 *second = FORWARD ? lora.b : lora.a;
    thin.run<FORM>({.c = middle, .a = g.a, .b = first, .m = g.m, .n = rank, .k = g.k, .a_rows = g.a_rows}, lora.scale);
    thin.run<FORM>({.c = g.c, .a = middle, .b = second, .m = g.m, .n = g.n, .k = rank, .add = true}, 1, epilogue);
}

// Takes the place of the product for a frozen matrix's own gradient, whose operand a is dout, and whose b is x.
static void adapter_gradients(const Adapter &lora, const ThinProducts &thin) {
    const Gemm &g = thin.frozen;
    if (!lora.of_experts) {
        adapter_backward_weights(g.add, g.a, g.b, lora, g.k, g.m, g.n, 1);
        return;
    }
    const int rank = (int)lora.rank;
    thin.run<AT_B>(
        {.c = lora.da, .a = lora.u, .b = g.b, .m = rank, .n = g.n, .k = g.k, .b_rows = g.b_rows, .add = g.add});
    thin.run<A_BT>({.c = lora.t, .a = g.b, .b = lora.a, .m = g.k, .n = rank, .k = g.n, .a_rows = g.b_rows}, lora.scale);
    thin.run<AT_B>(
        {.c = lora.db, .a = g.a, .b = lora.t, .m = g.m, .n = rank, .k = g.k, .a_rows = g.a_rows, .add = g.add});
}

// This is run_gemm for a frozen matrix that has an adapter.
template <GemmForm FORM, Gather GATHER, class Epilogue>
static void run_adapted_gemm(const Adapter &lora, Tiling tiling, size_t max_blocks, Gemm g, Epilogue epilogue,
                             bf16 *copies) {
    const ThinProducts thin = {.frozen = g, .tiling = tiling, .copies = copies};
    if constexpr (FORM == AT_B) {
        adapter_gradients(lora, thin);
    } else {
        run_gemm<FORM, GATHER>(tiling, max_blocks, g, NoEpilogue{}, copies);
        add_adapter<FORM>(lora, thin, epilogue);
    }
}
