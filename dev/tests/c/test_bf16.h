// --precision bf16 on a CPU. The products must be those of the rounded operands, as exactly as fp32's are.
#pragma once
#include "dev/tests/c/runs.h"
#include "dev/tests/c/test_kernels.h"

TEST(bf16_pairs_are_rounded_to_nearest_even) {
    const float values[] = {1 + 0x1p-8f, 1 + 0x3p-8f, 1 + 0x1.01p-8f, -0.f, FLT_MAX, -INFINITY, 1e-30f, -3.14159f};
    uint32_t pairs[VL];
    for (size_t i = 0; i < LENGTH(values); i++) {
        const Vec both = vpair(vsplat(values[i]), vsplat(-values[i]));
        memcpy(pairs, &both, sizeof both);
        CHECK(pairs[VL - 1] == (float_to_bf16(values[i]) | (uint32_t)float_to_bf16(-values[i]) << 16));
    }
    const uint32_t nan_bits[] = {0x7FFFFFFF, 0xFF800001};
    for (size_t i = 0; i < LENGTH(nan_bits); i++) {
        float x;
        memcpy(&x, &nan_bits[i], sizeof x);
        CHECK(isnan(vsum(vdot(vpair(vsplat(x), vsplat(1)), vpair(vsplat(1), vsplat(1)), vsplat(0)))));
    }
}

TEST(gemm_in_bf16) {
    testing_bf16 = true;
    check_gemm_at_random_shapes();
    check_gemm_blocks();
}

// Weights that are kept in bf16 give the bits that their fp32 copy does.
TEST(gemm_of_bf16_weights) {
    for (size_t trial = 0; trial < 40; trial++) {
        const size_t m = random_between(1, 20), n = random_between(1, 90), k = random_between(1, trial % 5 ? 70 : 600);
        float *b = random_floats(n * k);
        uint16_t *narrow = take(n * k, sizeof *narrow);
        for (size_t i = 0; i < n * k; i++) b[i] = bf16_to_float(narrow[i] = float_to_bf16(b[i]));
        Gemm wide = {
            .form = trial % 2 ? A_B : A_BT, .a = random_floats(m * k), .m = m, .n = n, .k = k, .bf16 = trial % 4 < 2};
        Gemm kept = wide;
        wide.b = b;
        wide.c = nans(m * n);
        kept.b_in_bf16 = narrow;
        kept.c = nans(m * n);
        gemm(wide);
        gemm(kept);
        CHECK(same_bits(wide.c, kept.c, m * n));
    }
}

TEST(gemm_in_cache_in_bf16) {
    for (size_t trial = 0; trial < 60; trial++) {
        const size_t m = random_between(1, SPAN), n = random_between(1, 2 * NR + 9);
        const size_t k = random_between(1, trial % 5 ? 70 : 3 * KC);
        const bool turned = trial % 2, add = trial % 3;
        const Gemm g = {.form = turned ? AT_B : A_B,
                        .a = random_floats(m * k),
                        .b = random_floats(k * n),
                        .m = m,
                        .n = n,
                        .k = k,
                        .offsets = (int[]){0, (int)(turned ? k : m)},
                        .groups = 1,
                        .bf16 = true};
        float *c = add ? random_floats(m * n) : nans(m * n);
        double *want = add ? widen(c, m * n) : zeros(m * n);
        slow_gemm(want, &g);
        const Strided a = {.at = g.a, .row_stride = turned ? 1 : k, .col_stride = turned ? m : 1};
        gemm_in_cache((Tile){
            .c = c, .add = add ? c : NULL, .ldc = n, .a = a, .b = g.b, .ldb = n, .m = m, .n = n, .k = k, .bf16 = true});
        check_close(text("%zu by %zu by %zu", m, n, k).s, c, want, m * n, 3e-6);
    }
}

// Each of attention's results has gone through three roundings at least.
TEST(attention_in_bf16) {
    const Config c = {.heads = 2, .kv_heads = 1, .head_dim = 22, .v_dim = 17};
    const size_t T = 2 * SPAN + 13, A = attended_width(&c), W = qkv_width(&c);
    float *qkv = random_floats(T * W), *dout = random_floats(T * A), *out = nans(T * A), *dqkv = nans(T * W);
    testing_bf16 = true;
    cpu_attention(out, dqkv, dout, qkv, 1, T, &c);
    double *want = zeros(T * A), *dwant = zeros(T * W);
    slow_attention(want, dwant, dout, qkv, 1, T, &c);
    check_close("out", out, want, T * A, 3 * 0x1p-8);
    check_close("dqkv", dqkv, dwant, T * W, 3 * 0x1p-8);
    CHECK(error_of(out, want, T * A) > 1e-4 && error_of(dqkv, dwant, T * W) > 1e-4);
}

// The squares of the backward pass get smaller as the threads get more.
TEST(attention_is_the_same_on_any_threads) {
    const Config c = {.heads = 4, .kv_heads = 2, .head_dim = 4};
    const size_t T = 9 * SPAN + 7, A = attended_width(&c), W = qkv_width(&c);
    float *qkv = random_floats(T * W), *dout = random_floats(T * A), *out = nans(T * A), *first = nans(T * W);
    for (size_t trial = 0; trial < 6; trial++) {
        testing_bf16 = trial >= 3;
        use_threads((size_t[]){1, 2, 5}[trial % 3]);
        float *dqkv = trial % 3 ? nans(T * W) : first;
        cpu_attention(out, dqkv, dout, qkv, 1, T, &c);
        CHECK(same_bits(dqkv, first, T * W));
    }
}

TEST(bf16_leaves_the_router_in_fp32) {
    Run *run = small_run("--precision bf16 --shared-experts 1 --shared-gate --tie-embeddings");
    const Parameters w = model_of(run)->layers[0].w;
    CHECK(w.qkv.multiplies_in_bf16 && w.expert_up.multiplies_in_bf16 && model_of(run)->w.head.multiplies_in_bf16);
    CHECK(!w.router.multiplies_in_bf16 && !w.shared_gate.multiplies_in_bf16);
}

// The adapter's input and A are just above 1, and round to it.
TEST(bf16_rounds_an_adapters_products) {
    const float x = 1 + 0x1p-10f;
    float t;
    adapter_forward((Gemm){.a = &x, .m = 1, .k = 1, .bf16 = true},
                    &(Adapter){.rank = 1, .width = 1, .scale = 1, .a = &x, .t = &t});
    CHECK(t == 1);
}

// Both runs take one step from the same gradient, so only the iteration can make them differ.
TEST(bf16_rounds_muons_products) {
    Run *wide = small_run("--optimizer muon"), *narrow = small_run("--optimizer muon --precision bf16");
    const Update u = {.step = 1, .lr = 0.1, .eps = 1e-8, .momentum = 0.8, .clip_scale = 1};
    accumulate(wide);
    FOR_TENSORS(t, wide->setup.plan.tensors)
        memcpy(state_of(narrow, GRADIENTS, t), state_of(wide, GRADIENTS, t), t->size * sizeof(float));
    model_optimizer_step(model_of(wide), u);
    model_optimizer_step(model_of(narrow), u);
    FOR_TENSORS(t, wide->setup.plan.tensors)
        CHECK(same_bits(values_of(wide, WEIGHTS, t), values_of(narrow, WEIGHTS, t), t->size) == (t->updater != MUON));
}

TEST(bf16_repeats_and_changes_in_mid_run) {
    TRAIN(TINY "--no-save --export base");
    static const char *const starts[] = {"--family deepseek_v3 --optimizer muon", "--init base --lora 3 --doc-mask"};
    for (size_t i = 0; i < LENGTH(starts); i++) {
        const Text flags = text(TINY "--seq-len 70 --schedule constant --warmup 0 --lr 0.003 %s", starts[i]);
        succeed("rm -rf whole parts fp32");
        succeed(text("OMP_NUM_THREADS=3 %s", COMMAND("%s --precision bf16 --steps 4 --out whole", flags.s)).s);
        succeed(text("OMP_NUM_THREADS=1 %s", COMMAND("%s --precision bf16 --steps 2 --out parts", flags.s)).s);
        const char *out = TRAIN("--out parts --resume --steps 4 --recompute").out;
        CHECK(strstr(out, ", bf16, ") && (MULTIPLIES_BF16 || strstr(out, "gains nothing")));
        CHECK(same_files("whole/latest/trainer/adam_m.bin", "parts/latest/trainer/adam_m.bin"));

        TRAIN("%s --steps 5 --out fp32", flags.s);
        TRAIN("--out parts --resume --steps 5 --precision fp32");
        const Records got = records("parts", "loss"), want = records("fp32", "loss");
        for (size_t step = 0; step < 5; step++) {
            CHECK(number(got.at[step], "loss") != number(want.at[step], "loss"));
            check_near("loss", number(got.at[step], "loss"), number(want.at[step], "loss"), 0x1p-8);
        }
    }
}
