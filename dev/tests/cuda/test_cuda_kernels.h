// Each CUDA kernel against the CPU's, at ragged and empty shapes. Inputs are such that bf16 holds them exactly.
#pragma once
#include "dev/tests/c/harness.h"
#include "dev/tests/c/small_models.h"
#include "dev/tests/cuda/cuda_kernels.h"
#include "dev/tests/cuda/cuda_settings.h"

static Card open_card(void) {
    cuda_model()->find(0);
    Card card = cuda_model()->open((Host){.die = die_with,
                                          .broadcast = broadcast,
                                          .watch = watch,
                                          .charge = profile_charge,
                                          .waited = &world.waited,
                                          .sent = &world.sent,
                                          .time_limit = 600});
    if (*card.problem) fail("%s", card.problem);
    if (testing_wgmma() && !card.wgmma) fail("CUDA_GEMM=wgmma needs a Hopper card, and a build for it");
    if (testing_cudnn() && !cuda_model()->cudnn) fail("CUDA_ATTENTION=cudnn needs a build with cuDNN");
    return card;
}

static float *random_bf16(size_t count, float deviation) {
    float *x = random_floats(count);
    for (size_t i = 0; i < count; i++) x[i] = round_to_bf16(x[i] * deviation);
    return x;
}

static void check_like(const char *what, const float *got, const float *want, size_t count, double tolerance) {
    check_close(what, got, widen(want, count), count, tolerance);
}

static Rows cpu_rows(const int *ids, const float *gates, size_t N, size_t K, size_t E) {
    Rows rows = {.count = 0,
                 .experts = E,
                 .offsets = take(E + 1, sizeof(int)),
                 .token = take(N * K, sizeof(int)),
                 .gate = nans(N * K),
                 .of_slot = take(N * K, sizeof(int))};
    sort_rows(&rows, ids, gates, N, K);
    return rows;
}

TEST(cuda_sort) {
    static const size_t shapes[][3] = {{0, 2, 5},      {1, 1, 1},   {11, 3, 7},   {171, 3, 33},
                                       {600, 16, 512}, {700, 2, 2}, {17000, 8, 3}};
    open_card();
    for (size_t i = 0; i < LENGTH(shapes); i++) {
        size_t N = shapes[i][0], K = shapes[i][1], E = shapes[i][2], R = N * K;
        int *ids = random_ints(R, E + 1);
        for (size_t slot = 0; slot < R; slot++) ids[slot]--;
        float *gates = random_floats(R);
        Rows want = cpu_rows(ids, gates, N, K, E);
        CardRows got = {
            .offsets = (int *)nans(2 * E + 1), .token = (int *)nans(R), .of_slot = (int *)nans(R), .gate = nans(R)};
        card_sort(got, ids, gates, N, K, E);
        CHECK(same_bits(got.offsets, want.offsets, E + 1) && same_bits(got.of_slot, want.of_slot, R));
        CHECK(same_bits(got.token, want.token, want.count) && same_bits(got.gate, want.gate, want.count));
        for (const int *e = got.offsets + E + 1; e < got.offsets + 2 * E; e++) { // the busiest first
            int fewer = want.offsets[e[0] + 1] - want.offsets[e[0]] - (want.offsets[e[1] + 1] - want.offsets[e[1]]);
            CHECK(fewer > 0 || (fewer == 0 && e[0] < e[1]));
        }
    }
}

// The vocabularies take one, two and three passes of the sort. The commonest token's run spans many chunks.
TEST(cuda_embedding) {
    static const size_t shapes[][3] = {{0, 5, 8},       {1, 1, 8},  {90, 3, 264}, {600, 513, 24},
                                       {70, 300000, 8}, {64, 1, 8}, {20, 2, 4104}};
    open_card();
    for (size_t i = 0; i < LENGTH(shapes); i++) {
        size_t N = shapes[i][0], V = shapes[i][1], C = shapes[i][2];
        int *tokens = random_ints(N, V);
        for (size_t n = 0; n < N; n += 3) tokens[n] = (int)(V - 1 - (n % 2 && V > 1 << 18 ? 1 << 18 : 0));
        float *dout = random_bf16(N * C, 1);
        float *want = random_floats(V * C);
        float *got = copy_of(want, V * C);
        const bool add = i % 2 == 0;
        if (!add) memset(want, 0, V * C * sizeof *want);
        embedding_backward(want, take(N, sizeof(int)), dout, tokens, N, C);
        card_embedding(got, add, dout, tokens, N, V, C);
        check_like("dw", got, want, V * C, FP32);
    }
}

TEST(cuda_rmsnorm) {
    static const size_t shapes[][3] = {{0, 2, 8},    {1, 0, 8},    {37, 3, 72}, {17, 5, 2056},
                                       {8300, 0, 8}, {3, 16, 264}, {2, 2, 8200}};
    open_card();
    for (size_t i = 0; i < LENGTH(shapes); i++) {
        size_t N = shapes[i][0], K = shapes[i][1], C = shapes[i][2];
        int *of_slot = random_ints(N * K, N * K + 1);
        for (size_t slot = 0; slot < N * K; slot++) of_slot[slot] = slot % 4 ? of_slot[slot] - 1 : -1;
        float *dx = random_bf16(N * C, 1);
        float *dw = random_floats(C);
        float *out = nans(N * C);
        float *x = nans(N * C);
        float *dout = nans(N * C);
        CardNorm t = {.out = nans(N * C),
                      .x = nans(N * C),
                      .dx = copy_of(dx, N * C),
                      .dw = copy_of(dw, C),
                      .a = random_bf16(N * C, 1),
                      .b = random_bf16(N * C, 1),
                      .y = random_bf16(N * K * C, 1),
                      .w = random_floats(C),
                      .of_slot = of_slot};
        card_rmsnorm(t, N, K, C, 0.1f);

        combine(dout, t.b, t.y, of_slot, N, K, C);
        for (size_t j = 0; j < N * C; j++) x[j] = dout[j] + t.a[j];
        rmsnorm_forward(out, x, t.w, N, C, 0.1f);
        rmsnorm_backward(dx, dw, nans(N * C), dout, x, t.w, N, C, 0.1f);
        check_like("x", t.x, x, N * C, BF16);
        check_like("out", t.out, out, N * C, 2 * BF16);
        check_like("dx", t.dx, dx, N * C, 3 * BF16);
        check_like("dw", t.dw, dw, C, 2 * BF16);
    }
}

// The last four have a partial rotary, and then latent attention's three sizes of head.
TEST(cuda_rope) {
    static const struct {
        size_t B, T;
        Config c;
    } shapes[] = {
        {0, 3, {.heads = 2, .kv_heads = 1, .head_dim = 32}},
        {1, 1, {.heads = 1, .kv_heads = 1, .head_dim = 32}},
        {3, 7, {.heads = 3, .kv_heads = 1, .head_dim = 64}},
        {2, 9, {.heads = 30, .kv_heads = 6, .head_dim = 128}},
        {2, 9, {.heads = 4, .kv_heads = 2, .head_dim = 64, .rotary_fraction = 0.25}},
        {3, 7, {.heads = 9, .kv_heads = 3, .kv_rank = 8, .head_dim = 32, .rope_dim = 16, .v_dim = 32}},
        {1, 5, {.heads = 2, .kv_heads = 2, .kv_rank = 8, .head_dim = 16, .rope_dim = 80, .v_dim = 64}},
        {2, 9, {.heads = 3, .kv_heads = 3, .kv_rank = 8, .head_dim = 128, .rope_dim = 64, .v_dim = 128}},
    };
    open_card();
    for (size_t i = 0; i < 3 * LENGTH(shapes); i++) {
        const size_t T = shapes[i / 3].T, N = shapes[i / 3].B * T;
        Config c = with_neutral_values(shapes[i / 3].c);
        c.rope_theta = 500;
        c.norm_eps = 0.1;
        c.qk_norm = (QkNorm)(i % 3);
        size_t W = qkv_width(&c);
        size_t QK = q_width(&c) + k_width(&c);
        size_t gains = qk_norm_width(&c, q_width(&c)) + qk_norm_width(&c, k_width(&c));
        float *qkv = random_bf16(N * W, 1);
        float *w = c.qk_norm ? random_floats(gains) : NULL;
        float *turns = nans(T * rotary_width(&c));
        float *out = nans(N * W);
        float *dout = random_bf16(N * W, 1);
        float *dw = random_floats(gains);
        float *got = nans(N * W);
        float *got_dout = copy_of(dout, N * W);
        float *got_dw = copy_of(dw, gains);
        card_rope(got, got_dout, got_dw, qkv, w, N, T, &c);

        fill_rope_table(turns, T, &c);
        rope_forward(out, qkv, w, turns, NULL, N, T, &c);
        rope_backward(dout, dw, nans(N * gains), qkv, w, turns, NULL, N, T, &c);
        for (size_t n = 0; n < N; n++) check_like("out", got + n * (w ? QK : W), out + n * W, QK, BF16);
        check_like("dqkv", got_dout, dout, N * W, BF16);
        check_like("dw", got_dw, dw, gains, FP32);
    }
}

static void check_attention_within(int route, const float *qkv, const int *positions, size_t B, size_t T,
                                   const Config *c) {
    size_t N = B * T;
    size_t W = qkv_width(c);
    size_t A = attended_width(c);
    float *dout = random_bf16(N * A, 1);
    float *got = nans(N * A);
    float *got_dqkv = nans(N * W);
    card_attention(route, got, got_dqkv, dout, qkv, positions, B, T, c);

    float *out = nans(N * A);
    float *dqkv = nans(N * W);
    cpu_attention_within(out, dqkv, dout, qkv, positions, B, T, c);
    for (size_t n = 0; n < N; n++) check_like("out", got + n * A, out + n * A, A, 2 * BF16); // P, and out
    check_like("dqkv", got_dqkv, dqkv, N * W, 3 * BF16);                                     // out, dS, and dqkv
}

static void check_card_attention(int route, const float *qkv, size_t B, size_t T, const Config *c) {
    check_attention_within(route, qkv, NULL, B, T, c);
}

TEST(cuda_attention) {
    static const size_t shapes[][4] = {{0, 5, 2, 1},   {2, 1, 2, 2},   {3, 33, 3, 1}, {3, 12, 3, 1},
                                       {1, 128, 1, 1}, {1, 129, 4, 2}, {1, 300, 1, 1}};
    open_card();
    for (size_t i = 0; i < 3 * LENGTH(shapes); i++) {
        const size_t *s = shapes[i / 3], B = s[0], T = s[1];
        Config c = {.heads = s[2], .kv_heads = s[3], .head_dim = (size_t)32 << i % 3};
        const float *qkv = random_bf16(B * T * qkv_width(&c), 1.2f);
        if (!testing_cudnn()) check_card_attention(RECOMPUTED_DS, qkv, B, T, &c);
        if (!testing_cudnn() && c.head_dim == 128) check_card_attention(STORED_DS, qkv, B, T, &c);
        if (testing_cudnn() && T > 1 && c.heads * T % 4 == 0) check_card_attention(BY_CUDNN, qkv, B, T, &c);
    }
}

// Latent attention's heads of (48, 32), (96, 64) and (192, 128), with a scale that is not 1 / sqrt(D).
TEST(cuda_attention_with_narrower_values) {
    static const size_t shapes[][4] = {{3, 12, 3, 1}, {1, 162, 2, 2}};
    open_card();
    for (size_t i = 0; i < 3 * LENGTH(shapes); i++) {
        const size_t *s = shapes[i / 3], B = s[0], T = s[1], D = (size_t)32 << i % 3;
        const Config c = {
            .heads = s[2], .kv_heads = s[3], .head_dim = D, .rope_dim = D / 2, .v_dim = D, .attention_scale = 0.06};
        const float *qkv = random_bf16(B * T * qkv_width(&c), 1.2f);
        check_card_attention(testing_cudnn() ? BY_CUDNN : RECOMPUTED_DS, qkv, B, T, &c);
    }
}

// Documents end inside tiles and on their edges, and one spans several blocks. Each size of a head has its own tiles.
TEST(cuda_attention_within_documents) {
    enum { T = 270 };
    static const int starts[] = {0, 1, 37, 64, 65, 128, 259, T, T + 3, 2 * T - 1};
    int positions[2 * T];
    for (size_t i = 0; i < LENGTH(starts); i++)
        for (int n = starts[i]; n < 2 * T; n++) positions[n] = n - starts[i];
    open_card();
    for (size_t i = 0; i < 6; i++) {
        const size_t D = (size_t)32 << i % 3, B = i ? 1 : 2;
        const Config c = {.heads = i ? 1 : 2, .kv_heads = 1, .head_dim = D, .rope_dim = i < 3 ? 0 : D / 2, .v_dim = D};
        check_attention_within(RECOMPUTED_DS, random_bf16(B * T * qkv_width(&c), 1.2f), positions, B, T, &c);
    }
}

// On so small a card, five heads are two sections of three, with one too many.
TEST(cuda_attention_in_sections) {
    const Config c = {.heads = 1, .kv_heads = 1, .head_dim = 32};
    open_card();
    card_pretend_sms_and_l2(1, 0);
    check_card_attention(RECOMPUTED_DS, random_bf16(5 * 130 * qkv_width(&c), 1.2f), 5, 130, &c);
}

// Through the first channel, every other query's scores rise by 11 in base 2 for each 64 keys, and the others' fall.
// In all that is more than a float spans, so it overflows unless the top moves.
TEST(cuda_attention_whose_top_score_keeps_rising) {
    const Config c = {.heads = 1, .kv_heads = 1, .head_dim = 64};
    const size_t T = 900, W = qkv_width(&c);
    float *qkv = random_bf16(T * W, 1);
    float *got = nans(T * 64);
    float *out = nans(T * 64);
    for (size_t t = 0; t < T; t++) {
        qkv[t * W] = t % 2 ? 8 : -8;
        qkv[t * W + 64] = round_to_bf16((float)t / 8);
    }
    open_card();
    card_attention(RECOMPUTED_DS, got, nans(T * W), random_bf16(T * 64, 1), qkv, NULL, 1, T, &c);
    cpu_attention(out, NULL, NULL, qkv, 1, T, &c);
    for (size_t t = 0; t < T; t++) check_like("out", got + t * 64, out + t * 64, 64, 2 * BF16);
}

TEST(cuda_bias_and_multiply) {
    static const size_t shapes[][2] = {{0, 8}, {1, 8}, {37, 264}, {3, 4104}};
    open_card();
    for (size_t i = 0; i < LENGTH(shapes); i++) {
        const size_t N = shapes[i][0], W = shapes[i][1];
        const bool add = i % 2 == 0;
        const float *bias = random_floats(W);
        const float *dx = random_bf16(N * W, 1);
        float *x = random_bf16(N * W, 1);
        float *dbias = random_floats(W);
        float *got = copy_of(x, N * W);
        float *got_dbias = copy_of(dbias, W);
        if (!add) memset(dbias, 0, W * sizeof *dbias);
        card_bias(got, got_dbias, add, bias, dx, N, W);
        bias_forward(x, bias, N, W);
        bias_backward(dbias, dx, N, W);
        check_like("x", got, x, N * W, BF16);
        check_like("dbias", got_dbias, dbias, W, FP32);

        x = copy_of(got, N * W);
        card_multiply(got, 1.7, N, W);
        multiply(x, 1.7, N, W, W);
        check_like("x * factor", got, x, N * W, BF16);
    }
}

static void check_rounded(const char *what, const float *got, const float *want, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (got[i] != round_to_bf16(want[i])) fail("%s[%zu] is %g, not %g", what, i, got[i], want[i]);
}

// The CPU keeps kr, and its gradient, at the end of each token's latent.
static float *kr_of(const float *latents, size_t N, const Config *c) {
    const size_t R = c->rope_dim;
    float *kr = nans(N * R);
    for (size_t n = 0; n < N; n++) memcpy(kr + n * R, latents + n * (c->kv_rank + R) + c->kv_rank, R * sizeof *kr);
    return kr;
}

// These kernels only copy, but for kr's gradient, so each value must be the CPU's own after rounding.
TEST(cuda_latent_attention) {
    static const char *const shapes[] = {"--heads 6 --kv-heads 3 --head-dim 32 --rope-dim 16 --v-dim 32",
                                         "--heads 9 --kv-heads 9 --head-dim 128 --rope-dim 64 --v-dim 128",
                                         "--heads 1 --head-dim 16 --rope-dim 48 --v-dim 64"};
    const size_t N = 5;
    open_card();
    for (size_t i = 0; i < 2 * LENGTH(shapes); i++) {
        Run *run = small_run(text("--kv-rank 8 %s", shapes[i / 2]).s);
        Config *c = &run->setup.plan.config;
        c->rope_interleaved = i % 2;
        Model *m = model_of(run);
        Layer *l = &m->layers[0];
        const size_t W = qkv_width(c), Q = q_width(c), X = expanded_width(c), R = c->rope_dim;
        memcpy(l->attn_in, random_floats(N * c->dim), N * c->dim * sizeof(float));
        memcpy(m->s.dqkv, random_bf16(N * W, 1), N * W * sizeof(float));

        latent_forward(m, l, N);
        const CardLatent parts = {.q = copy_of(m->s.latent_q, N * Q),
                                  .expanded = copy_of(m->s.expanded, N * X),
                                  .kr = kr_of(l->kv_latent, N, c)};
        const CardLatent dparts = {.q = nans(N * Q), .expanded = nans(N * X), .kr = nans(N * R)};
        float *qkv = nans(N * W);
        card_latent(qkv, dparts, parts, m->s.dqkv, N, c);
        latent_backward(m, l, N);
        check_rounded("qkv", qkv, l->qkv, N * W);
        check_rounded("dq", dparts.q, m->s.latent_q, N * Q);
        check_rounded("dexpanded", dparts.expanded, m->s.expanded, N * X);
        check_rounded("dkr", dparts.kr, kr_of(m->s.dlatent, N, c), N * R);
    }
}

TEST(cuda_shared_gate) {
    static const size_t shapes[][2] = {{0, 8}, {1, 8}, {37, 264}, {3, 4104}};
    open_card();
    for (size_t i = 0; i < LENGTH(shapes); i++) {
        const size_t N = shapes[i][0], C = shapes[i][1];
        const bool add = i % 2 == 0;
        const Parameter w = {.data = random_floats(C), .grad = random_floats(C)};
        Layer l = {.w = {.shared_gate = w}, .mlp_in = random_bf16(N * C, 1 / sqrtf((float)C)), .shared_gates = nans(N)};
        Model m = {.dnormed = random_bf16(N * C, 0.2f), .s = {.dshared_logits = nans(N)}};
        const Experts mlp = {.C = C, .H = 1, .dgate_parts = random_floats(N)};
        const CardSharedGate got = {.gates = nans(N),
                                    .dx = copy_of(m.dnormed, N * C),
                                    .dw = copy_of(w.grad, C),
                                    .x = l.mlp_in,
                                    .w = w.data,
                                    .dgates = mlp.dgate_parts};
        if (!add) memset(w.grad, 0, C * sizeof(float));
        card_shared_gate(got, add, N, C);
        shared_gate_forward(&l, N, C);
        shared_gate_backward(&m, &l, &mlp, N);
        check_like("gates", got.gates, l.shared_gates, N, FP32);
        check_like("dx", got.dx, m.dnormed, N * C, BF16);
        check_like("dw", got.dw, w.grad, C, FP32);
    }
}

static CardRouter route_on_card(const float *x, const float *w, const float *bias, size_t B, size_t T,
                                const Config *c) {
    size_t N = B * T, C = c->dim, E = c->experts, K = c->top_k;
    CardRouter t = {.logits = nans(N * E),
                    .gates = nans(N * K),
                    .dx = nans(N * C),
                    .dw = take(E * C, sizeof(float)),
                    .ids = (int *)nans(N * K),
                    .totals = take(1, sizeof(Totals)),
                    .x = x,
                    .w = w,
                    .bias = bias,
                    .dgates = random_floats(N * K)};
    t.totals->load = take(E, sizeof(size_t));
    card_router(t, 0.7f, 0.1f, B, T, c);
    return t;
}

// Whether this family's router differs from those of all the families before it.
static bool has_a_new_router(int family) {
    const Config *f = &families[family].defaults;
    for (const Family *earlier = families; earlier < families + family; earlier++)
        if (earlier->defaults.router == f->router && earlier->defaults.renormalize == f->renormalize &&
            earlier->defaults.selection_bias == f->selection_bias)
            return false;
    return true;
}

// The weights are not rounded: logits, gates and the weights' gradient are as good as fp32's.
TEST(cuda_router) {
    static const size_t shapes[][4] = {{0, 3, 4, 2}, {1, 1, 2, 2}, {3, 7, 6, 2}, {2, 5, 33, 7}, {2, 3, 512, 16}};
    int routers[NUM_FAMILIES];
    size_t kinds = 0;
    for (int family = 0; family < NUM_FAMILIES; family++)
        if (has_a_new_router(family)) routers[kinds++] = family;
    open_card();
    for (size_t i = 0; i < kinds * LENGTH(shapes); i++) {
        const size_t *s = shapes[i / kinds], B = s[0], T = s[1], N = B * T, E = s[2], K = s[3], C = 24;
        Config c = router_config(routers[i % kinds], 1, E, K);
        c.dim = C;
        c.routed_scale = c.selection_bias ? 2.5 : 1;
        float *bias = c.selection_bias ? random_bf16(E, 0.1f) : NULL;
        CardRouter t = route_on_card(random_bf16(N * C, 0.3f), random_floats(E * C), bias, B, T, &c);

        Routing r = {.logits = nans(N * E),
                     .p = nans(N * E),
                     .lse = nans(N),
                     .ids = (int *)nans(N * K),
                     .gates = nans(N * K),
                     .counts = (int *)nans(B * E)};
        Totals totals = {.load = take(E, sizeof(size_t))};
        float *dlogits = nans(N * E);
        float *dx = nans(N * C);
        float *dw = take(E * C, sizeof(float));
        linear_forward(r.logits, NULL, t.x, (Parameter){.data = (float *)t.w, .grad = dw}, N, E, C);
        router_choose(r, bias, N, &c);
        router_forward(r, B, T, &c);
        router_losses(&totals, totals.load, nans(3 * N), r, B, T, &c);
        router_backward(dlogits, t.dgates, r, 0.7f, 0.1f, B, T, &c);
        linear_backward(dx, NULL, dlogits, t.x, (Parameter){.data = (float *)t.w, .grad = dw}, N, E, C);
        CHECK(same_bits(t.ids, r.ids, N * K));
        check_same_totals(*t.totals, totals, &c, FP32);
        check_like("logits", t.logits, r.logits, N * E, 1e-6);
        check_like("gates", t.gates, r.gates, N * K, FP32);
        check_like("dw", t.dw, dw, E * C, FP32);
        check_like("dx", t.dx, dx, N * C, 3 * BF16);
    }
}

// Under both kinds of score, with and without a bias. The groups are of one expert, of several, and more than a warp.
TEST(cuda_router_with_groups_and_bias) {
    static const size_t shapes[][4] = {// experts, top-k, groups, top groups
                                       {6, 2, 1, 1},
                                       {12, 3, 4, 2},
                                       {5, 2, 5, 3},
                                       {256, 8, 8, 4},
                                       {140, 5, 70, 3}};
    const size_t N = 19, C = 24;
    open_card();
    for (size_t i = 0; i < 4 * LENGTH(shapes); i++) {
        const size_t *s = shapes[i / 4], E = s[0], K = s[1];
        Config c = router_config(family_named(i % 2 ? "glm4_moe" : "mixtral"), 1, E, K);
        c.dim = C;
        c.expert_groups = s[2];
        c.top_groups = s[3];
        const float *bias = i % 4 < 2 ? random_bf16(E, 0.1f) : NULL;
        const CardRouter t = route_on_card(random_bf16(N * C, 0.3f), random_floats(E * C), bias, 1, N, &c);
        const Routing r = {.logits = t.logits, .ids = (int *)nans(N * K)};
        router_choose(r, bias, N, &c);
        CHECK(same_bits(t.ids, r.ids, N * K));
    }
}

// One token, whose logits are these.
static CardRouter route_logits(const float *logits, int family, size_t E, size_t K) {
    Config c = router_config(family, 1, E, K);
    float *w = take(E * 8, sizeof *w);
    float *x = take(8, sizeof *x);
    for (size_t e = 0; e < E; e++) w[8 * e] = logits[e];
    x[0] = 1;
    c.dim = 8;
    return route_on_card(x, w, c.selection_bias ? take(E, sizeof(float)) : NULL, 1, 1, &c);
}

TEST(cuda_router_ties_and_extremes) {
    open_card();
    float equal_logits[70] = {[33] = -0.f, [69] = 1};
    CHECK(same_bits(route_logits(equal_logits, family_named("mixtral"), 70, 4).ids, (int[]){69, 0, 1, 2}, 4));
    CHECK(same_bits(route_logits((float[]){1, 1 + 0x1p-23f, 1, 1 + 0x1p-22f}, family_named("mixtral"), 4, 2).ids,
                    (int[]){3, 1}, 2));
    CHECK(same_bits(route_logits((float[]){-300, 0, -250, -200}, family_named("mixtral"), 4, 2).ids, (int[]){1, 3}, 2));
    check_near("aux_loss", route_logits((float[]){-50, -200, -200}, family_named("glm4_moe"), 3, 1).totals->aux_loss, 3,
               1e-6);

    const float values[] = {NAN, -NAN, INFINITY, -INFINITY, -50, -200, 0};
    for (size_t trial = 0; trial < 40; trial++) {
        float logits[4];
        for (size_t e = 0; e < 4; e++) logits[e] = values[random_between(trial % 4 < 2 ? 0 : 4, 6)];
        CardRouter t = route_logits(logits, trial % 2 ? family_named("glm4_moe") : family_named("mixtral"), 4, 3);
        for (size_t k = 0; k < 3; k++) CHECK(t.ids[k] >= 0 && t.ids[k] < 4 && t.ids[k] != t.ids[(k + 1) % 3]);
        CHECK(trial % 4 < 2 || isfinite(dot(t.gates, t.gates, 3) + dot(t.dw, t.dw, 32)));
    }
}

// With few blocks, each goes through many tiles and round its ring.
static const CardMethod mma_methods[] = {{CUBLAS_LOOP}, {MMA_64X128}, {MMA_128X128}, {MMA_128X256}},
                        wgmma_methods[] = {{COOPERATIVE_4, 1}, {COOPERATIVE_3, 2}, {COOPERATIVE_4, 132},
                                           {PING_PONG_6, 1},   {PING_PONG_4, 3},   {PING_PONG_5, 2},
                                           {PING_PONG_6, 132}};

static double sum_of_squares(const float *x, size_t count) {
    double sum = 0;
    for (size_t i = 0; i < count; i++) sum += (double)x[i] * x[i];
    return sum;
}

// Expert e gets loads[e] rows, and three slots are for another rank. A kernel gives the same bits with any tiles.
// Without `add`, the gradients of the weights start as NaN, and must not be read.
static void check_card_experts(bool add, const size_t *loads, size_t E, size_t C, size_t H, size_t far, size_t shared) {
    size_t K = 2, R = 0, up = 2 * H * C, down = C * H;
    for (size_t e = 0; e < E; e++) R += loads[e];
    size_t N = R ? (R + 4) / K : 0;
    int *ids = (int *)nans(N * K);
    for (size_t e = 0; e < E; e++)
        for (size_t left = loads[e]; left;) {
            size_t slot = random_between(0, N * K - 1);
            if (ids[slot] < 0) {
                ids[slot] = (int)e;
                left--;
            }
        }
    const Config c = {.dim = C, .expert_dim = H, .experts = E, .top_k = K, .residual_scale = add ? 1 : 0.6};
    CardExperts want = {.out = nans(N * C),
                        .dx = nans(N * C),
                        .dgates = nans(N * K),
                        .dup = add ? random_floats(E * up) : nans(E * up),
                        .ddown = add ? random_floats(E * down) : nans(E * down),
                        .x = random_bf16(N * C, 1),
                        .dout = random_bf16(N * C, 1),
                        .up = random_bf16(E * up, 1 / sqrtf((float)C)),
                        .down = random_bf16(E * down, 1 / sqrtf((float)H)),
                        .gates = random_floats(N * K),
                        .ids = ids};
    const float *old_dup = copy_of(want.dup, E * up);
    const float *old_ddown = copy_of(want.ddown, E * down);
    if (!add) {
        want.dup = take(E * up, sizeof(float));
        want.ddown = take(E * down, sizeof(float));
    }
    Experts e = {.rows = cpu_rows(ids, want.gates, N, K, E),
                 .scale = (float)c.residual_scale,
                 .up = {.data = (float *)want.up, .grad = want.dup},
                 .down = {.data = (float *)want.down, .grad = want.ddown},
                 .C = C,
                 .H = H,
                 .h = nans(R * 2 * H),
                 .a = nans(R * H),
                 .dh = nans(R * 2 * H),
                 .dgate_parts = nans(R * ceil_div(H, GEMM_COLUMNS))};
    float *y = nans(R * C);
    experts_up(&e, want.x);
    experts_down(y, NULL, &e);
    combine(want.out, NULL, y, e.rows.of_slot, N, K, C);
    experts_backward_input(y, want.dout, &e);
    combine(want.dx, NULL, y, e.rows.of_slot, N, K, C);
    experts_backward_gates(want.dgates, &e, N * K);
    experts_backward_weights(want.dout, want.x, &e);

    CardExperts before = {0};
    for (size_t which = 0; which < (testing_wgmma() ? LENGTH(wgmma_methods) : LENGTH(mma_methods)); which++) {
        CardMethod how = (testing_wgmma() ? wgmma_methods : mma_methods)[which];
        if (how.tiling == MMA_128X256 && shared < 144 << 10) break; // this card has no room for large tiles
        if (far && which != 2 && which != 3) continue;              // two shapes of either kernel
        CardExperts got = want;
        got.out = nans(N * C);
        got.dx = nans(N * C);
        got.dgates = nans(N * K);
        got.dup = copy_of(old_dup, E * up);
        got.ddown = copy_of(old_ddown, E * down);
        got.squares = zeros(1);
        how.add = add;
        card_experts(got, how, far / C, N, &c);
        check_like("out", got.out, want.out, N * C, 4 * BF16); // h, a, y and the sum
        check_like("dx", got.dx, want.dx, N * C, 5 * BF16);    // h, g, dh, y and the sum
        check_like("dgates", got.dgates, want.dgates, N * K, 2 * BF16);
        for (size_t i = 0; i < E; i++) { // an idle expert's gradient stays as it was, or becomes 0
            check_like("dup", got.dup + i * up, want.dup + i * up, up, loads[i] ? 3 * BF16 : 0);
            check_like("ddown", got.ddown + i * down, want.ddown + i * down, down, loads[i] ? 3 * BF16 : 0);
        }
        CHECK(!before.dx || (same_bits(got.dx, before.dx, N * C) && same_bits(got.dup, before.dup, E * up)));
        if (how.tiling == CUBLAS_LOOP) continue;
        check_near("squares", *got.squares, sum_of_squares(got.dup, E * up) + sum_of_squares(got.ddown, E * down),
                   FP32);
        CHECK(!before.dx || *got.squares == *before.squares);
        before = got;
    }
}

TEST(cuda_experts) {
    size_t many[512] = {[0] = 2, [31] = 1, [32] = 65, [511] = 3}, shared = open_card().shared;
    check_card_experts(false, (size_t[]){0, 0}, 2, 8, 8, 0, shared);
    check_card_experts(true, (size_t[]){1}, 1, 8, 8, 0, shared);
    check_card_experts(false, (size_t[]){0, 1, 129, 0, 63, 0}, 6, 192, 40, 0, shared);
    check_card_experts(true, (size_t[]){128, 0, 64, 270}, 4, 264, 136, 0, shared);
    check_card_experts(false, (size_t[]){5, 20}, 2, 40, 264, 0, shared);
    check_card_experts(true, many, LENGTH(many), 8, 8, 0, shared);
}

TEST(cuda_rows_past_two_billion_elements) {
    Card card = open_card();
    if (card.free < 5000000000) skip("5 GB");
    check_card_experts(true, (size_t[]){3, 9}, 2, 64, 8, (size_t)1 << 31, card.shared);
}

// The largest vocabulary does not fit in shared memory.
TEST(cuda_head) {
    static const size_t shapes[][3] = {{0, 9, 8},    {1, 1, 8},    {5, 3, 16},    {9, 64, 24},
                                       {3, 4099, 8}, {4099, 9, 8}, {2, 120001, 8}};
    open_card();
    for (size_t i = 0; i < LENGTH(shapes); i++) {
        size_t N = shapes[i][0], V = shapes[i][1], C = shapes[i][2];
        float *x = random_bf16(N * C, 1);
        float *w = random_bf16(V * C, 0.5f / sqrtf((float)C));
        float *dx = nans(N * C);
        float *got_dx = nans(N * C);
        float *dw = random_bf16(V * C, 0.01f);
        float *got_dw = copy_of(dw, V * C);
        int *targets = random_ints(N, V);
        if (N) targets[N - 1] = (int)V - 1;
        const bool add = i % 2 == 0;
        if (!add) memset(dw, 0, V * C * sizeof *dw);
        double want = head_loss(dx, nans(HEAD_ROWS * V), nans(N), x, (Parameter){.data = w, .grad = dw}, targets, 0.3f,
                                true, N, V, C);
        double got = card_head(got_dx, got_dw, add, x, w, targets, 0.3f, N, V, C);
        CHECK(fabs(got - want) <= BF16 * (double)N);              // logits are about 1
        if (V > 1) check_like("dx", got_dx, dx, N * C, 4 * BF16); // logits, their gradient, and dx twice
        check_like("dw", got_dw, dw, V * C, 2 * BF16);
    }
}

TEST(cuda_adamw) {
    const size_t n = 2056;
    float *w = random_floats(n);
    float *m = take(n, sizeof *m);
    float *v = take(n, sizeof *v);
    float *got_w = copy_of(w, n);
    float *got_m = copy_of(m, n);
    float *got_v = copy_of(v, n);
    float *rounded = nans(n);
    open_card();
    for (size_t step = 1; step <= 3; step++) {
        float *g = random_floats(n);
        float *got_g = copy_of(g, n);
        AdamRates rates = adam_rates((Update){.step = step,
                                              .lr = 0.1,
                                              .beta1 = 0.8,
                                              .beta2 = 0.9,
                                              .eps = 0.01,
                                              .weight_decay = 0.3,
                                              .clip_scale = 0.5},
                                     step % 2);
        adamw(w, g, m, v, n, rates);
        card_adamw(got_w, rounded, got_g, got_m, got_v, n, rates);
        check_like("w", got_w, w, n, 1e-6);
        check_like("m", got_m, m, n, 1e-6);
        check_like("v", got_v, v, n, 1e-6);
        for (size_t i = 0; i < n; i++) CHECK(rounded[i] == round_to_bf16(got_w[i]));
    }
}
