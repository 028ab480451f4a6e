// Compares each of the CPU's fast routines with a slow, obvious twin in double precision, at seeded random shapes.
// Outputs and scratch start as NaN, and every buffer has its exact size, so that a sanitizer sees any overrun.
#pragma once
#include "dev/tests/c/harness.h"
#include "dev/tests/c/small_models.h"

TEST(comparison_fails_on_nan) {
    float got[] = {1, NAN, 3};
    double want[] = {1, 2, 3};
    CHECK(error_of(got, want, 1) == 0 && isinf(error_of(got, want, 3)));
    got[1] = 2.3f;
    check_near("error", error_of(got, want, 3), 0.1, 1e-6);
}

static float exp_by_vector(float x) {
    float lanes[VL];
    vstore(lanes, vexp(vsplat(x)));
    return lanes[VL - 1];
}

TEST(exp) {
    for (int i = -8700; i <= 8700; i++) {
        float x = (float)i * 0.01f;
        check_near("exp", exp_by_vector(x), exp((double)x), 0x1p-22);
    }
    CHECK(exp_by_vector(0) == 1 && exp_by_vector(-89) == 0 && exp_by_vector(-INFINITY) == 0);
    CHECK(isnan(exp_by_vector(NAN)) && exp_by_vector(1e30f) > 1e38f);
}

// Replaces x with softmax(x), and returns logsumexp(x).
static double slow_softmax(double *x, size_t n) {
    double top = -INFINITY;
    double sum = 0;
    for (size_t i = 0; i < n; i++) top = fmax(top, x[i]);
    for (size_t i = 0; i < n; i++) x[i] = exp(x[i] - top);
    for (size_t i = 0; i < n; i++) sum += x[i];
    for (size_t i = 0; i < n; i++) x[i] /= sum;
    return top + log(sum);
}

TEST(softmax) {
    for (size_t trial = 0; trial < 60; trial++) {
        size_t n = trial < 40 ? trial + 1 : trial == 40 ? 150001 : random_between(200, 900);
        float *x = random_floats(n), *p = nans(n);
        for (size_t i = 0; i < n; i++) x[i] = 3 * x[i] + (trial % 2 ? 200.f : -200.f);
        double *want = widen(x, n);
        check_near("logsumexp", softmax(p, x, n, 1), slow_softmax(want, n), 2e-7);
        check_close("softmax", p, want, n, 1e-6);
    }
}

TEST(transpose) {
    for (size_t trial = 0; trial < 100; trial++) {
        size_t rows = random_between(1, 39), cols = random_between(1, 39);
        size_t out_stride = rows + trial % 3;
        size_t x_stride = cols + trial % 2;
        float *x = random_floats(rows * x_stride), *out = nans(cols * out_stride);
        transpose(out, out_stride, x, x_stride, rows, cols);
        for (size_t j = 0; j < cols; j++)
            for (size_t i = 0; i < out_stride; i++)
                CHECK(i < rows ? out[j * out_stride + i] == x[i * x_stride + j] : isnan(out[j * out_stride + i]));
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// GEMM

static double operand(const Gemm *g, float x) { return g->bf16 ? bf16_to_float(float_to_bf16(x)) : x; }

static void slow_gemm(double *c, const Gemm *g) {
    for (size_t e = 0; e < g->groups; e++)
        for (size_t r = (size_t)g->offsets[e]; r < (size_t)g->offsets[e + 1]; r++) {
            size_t ra = g->a_rows ? (size_t)g->a_rows[r] : r;
            size_t rb = g->b_rows ? (size_t)g->b_rows[r] : r;
            for (size_t j = 0; j < g->n; j++)
                for (size_t i = 0; i < (g->form == AT_B ? g->m : g->k); i++)
                    if (g->form == AT_B)
                        c[(e * g->m + i) * g->n + j] +=
                            operand(g, g->a[ra * g->m + i]) * operand(g, g->b[rb * g->n + j]);
                    else if (g->form == A_B)
                        c[r * g->n + j] +=
                            operand(g, g->a[ra * g->k + i]) * operand(g, g->b[(e * g->k + i) * g->n + j]);
                    else
                        c[r * g->n + j] +=
                            operand(g, g->a[ra * g->k + i]) * operand(g, g->b[(e * g->n + j) * g->k + i]);
        }
}

typedef struct {
    const Gemm *g;
    float *seen;
} Witness;

// An epilogue that adds up what it is shown, which must be each finished element exactly once.
static void witness(const void *context, size_t row, size_t rows, size_t col, size_t cols) {
    const Witness *w = context;
    for (size_t half = 0; half < (w->g->paired ? 2U : 1U); half++)
        for (size_t i = 0; i < rows * cols; i++) {
            size_t at = (row + i / cols) * w->g->n + half * w->g->n / 2 + col + i % cols;
            w->seen[at] += w->g->c[at];
        }
}

static int *random_rows(size_t count, size_t below) {
    int *rows = take(count, sizeof *rows);
    for (size_t i = 0; i < count; i++) rows[i] = (int)random_between(0, below - 1);
    return rows;
}

// The groups divide one of m, n and k. `x` and `y` are the other two sizes, of which `y` is n, or half of it if paired.
static void check_gemm(GemmForm form, const int *offsets, size_t groups, size_t x, size_t y, bool gather, bool add,
                       bool paired) {
    size_t rows = (size_t)offsets[groups];
    size_t sources = gather ? 17 : rows;
    size_t n = paired ? 2 * y : y;
    size_t size = form == AT_B ? groups * x * n : rows * n;
    Gemm g = {.form = form,
              .c = nans(size),
              .a = random_floats(sources * x),
              .b = random_floats(form == AT_B ? sources * n : groups * x * n),
              .m = form == AT_B ? x : rows,
              .n = n,
              .k = form == AT_B ? rows : x,
              .offsets = offsets,
              .groups = groups,
              .paired = paired,
              .bf16 = testing_bf16};
    if (gather) g.a_rows = random_rows(rows, sources);
    if (gather && form == AT_B) g.b_rows = random_rows(rows, sources);
    if (form == AT_B) g.c = random_floats(size);
    else if (add) g.add = random_floats(size);
    Witness w = {.g = &g, .seen = take(size, sizeof(float))};
    if (form != AT_B) {
        g.epilogue = witness;
        g.context = &w;
    }

    double *want = form == AT_B ? widen(g.c, size) : add ? widen(g.add, size) : zeros(size);
    slow_gemm(want, &g);
    if (groups == 1) g.offsets = NULL;
    size_t before = gemm_flops;
    gemm(g);
    CHECK(gemm_flops - before == 2 * rows * x * n);
    check_close(text("form %d, %zu groups, %zu rows, %zu by %zu", form, groups, rows, x, n).s, g.c, want, size, 3e-6);
    CHECK(form == AT_B || same_bits(w.seen, g.c, size));
}

static void check_gemm_at_random_shapes(void) {
    for (size_t trial = 0; trial < 150; trial++) {
        GemmForm form = (GemmForm)(trial % 3);
        size_t groups = random_between(1, 5);
        int *offsets = take(groups + 1, sizeof *offsets);
        for (size_t g = 0; g < groups; g++)
            offsets[g + 1] = offsets[g] + (int)random_between(0, random_between(0, 2) ? 30 : 1);
        use_threads(random_between(1, 4));
        check_gemm(form, offsets, groups, random_between(1, 70), random_between(1, 70), random_between(0, 1),
                   random_between(0, 1), form == A_BT && random_between(0, 1));
    }
}

// Each size is just past one of the limits MC, KC, NC and TASK_ROWS, or fills KC exactly.
static void check_gemm_blocks(void) {
    const size_t most_k = testing_bf16 ? 2 * KC : KC;
    for (GemmForm form = A_BT; form <= AT_B; form++)
        for (size_t threads = 1; threads <= 3; threads += 2) {
            use_threads(threads);
            check_gemm(form, (int[]){0, 0, 1, 130, 130, 133, 133}, 6, 19, 192, true, false, form == A_BT);
            check_gemm(form, (int[]){0, MC + 1}, 1, 2 * most_k + 1, 9, false, true, false);
            check_gemm(form, (int[]){0, (int)most_k}, 1, 7, 9, false, false, false);
            check_gemm(form, (int[]){0, 7}, 1, 2 * most_k, 9, false, false, false);
            check_gemm(form, (int[]){0, 7}, 1, most_k + 1, NC + 1, true, true, form == A_BT);
            check_gemm(form, (int[]){0, TASK_ROWS + 1}, 1, 5, 17, false, false, false);
            check_gemm(form, (int[]){0, 3}, 1, TASK_ROWS + 1, 5, false, false, false);
        }
}

TEST(gemm) { check_gemm_at_random_shapes(); }
TEST(gemm_blocks) { check_gemm_blocks(); }

// Threads ask in any order, and some never do.
TEST(work_stealing_gives_out_each_task_once) {
    for (size_t trial = 0; trial < 200; trial++) {
        const size_t tasks = random_between(0, 700), threads = random_between(1, trial % 2 ? 5 : MOST_TASK_QUEUES + 9);
        const size_t asking = random_between(1, threads);
        int *times_taken = take(tasks + 1, sizeof *times_taken);
        TaskQueues queues = deal_tasks(tasks, threads);
        for (TaskRange taken; take_tasks(&taken, &queues, random_between(0, asking - 1), 0.25);)
            for (size_t task = taken.from; task < taken.to; task++) times_taken[task]++;
        for (size_t task = 0; task < tasks; task++) CHECK(times_taken[task] == 1);
    }
}

TEST(work_stealing_starts_each_thread_on_its_static_share) {
    TaskQueues queues = deal_tasks(120, 3);
    TaskRange taken;
    CHECK(take_tasks(&taken, &queues, 2, 0.25) && taken.from == 80 && taken.to == 90);
    CHECK(take_tasks(&taken, &queues, 1, 1) && taken.from == 40 && taken.to == 80);
    CHECK(take_tasks(&taken, &queues, 1, 1) && taken.from == 20 && taken.to == 40); // stolen from thread 0
}

static size_t counted_work;
static void count_task(const Gemm *g, GemmBlock task, GemmBlock next) {
    (void)next;
    counted_work += (g->paired ? 2 : 1) * task.rows * task.cols * task.k_count;
}

// Simulates the schedule on threads of equal speed, with time measured in multiply-adds. Returns the share of the time
// for which they would be at work.
static double busy_share(Gemm g, size_t threads) {
    size_t *done_at = take(threads, sizeof *done_at);
    size_t work = 0;
    size_t last = 0;
    GemmSchedule schedule = gemm_schedule(&g, threads);
    size_t first_free = 0;
    for (TaskRange units; take_gemm_chunk(&units, &schedule, first_free);) {
        counted_work = 0;
        for_each_gemm_task(&g, &schedule, units, count_task);
        work += counted_work;
        done_at[first_free] += counted_work;
        last = max_size(last, done_at[first_free]);
        for (size_t i = 0; i < threads; i++)
            if (done_at[i] < done_at[first_free]) first_free = i;
    }
    CHECK(work == g.m * g.n * g.k);
    return (double)work / (double)(last * threads);
}

// Each shape is tried with a collapsed router, which sends all rows to the last K experts, and with a balanced one.
TEST(gemm_keeps_many_threads_busy) {
    // N, C, H, E, K
    const size_t shapes[][5] = {{4096, 512, 1792, 1, 1},
                                {4096, 512, 896, 8, 2},
                                {4096, 512, 128, 56, 14},
                                {4096, 512, 256, 64, 4},
                                {2048, 128, 128, 16, 2}};
    for (size_t trial = 0; trial < 2 * LENGTH(shapes); trial++) {
        const size_t *s = shapes[trial / 2];
        const size_t N = s[0], C = s[1], H = s[2], E = s[3], K = s[4], R = N * K;
        const size_t used = trial % 2 ? E : K;
        int *offsets = take(E + 1, sizeof *offsets);
        for (size_t e = 1; e <= used; e++)
            offsets[E - used + e] = (int)(e * R / used - (e < used) * random_between(0, 30));
        Gemm products[] = {{.form = A_BT, .m = R, .n = 2 * H, .k = C, .paired = true, .epilogue = witness},
                           {.form = A_BT, .m = R, .n = C, .k = H},
                           {.form = A_B, .m = R, .n = H, .k = C, .epilogue = witness},
                           {.form = A_B, .m = R, .n = C, .k = 2 * H},
                           {.form = AT_B, .m = C, .n = H, .k = R},
                           {.form = AT_B, .m = 2 * H, .n = C, .k = R}};
        for (Gemm *g = products; g < products + LENGTH(products); g++) {
            g->offsets = offsets;
            g->groups = E;
            CHECK(busy_share(*g, 2) > 0.98 && busy_share(*g, 64) > (C > 128 ? 0.9 : 0.75));
        }
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// Layers

// Adds to out and dqkv, one query at a time, by the equations in train_moe.c.
static void slow_attention(double *out, double *dqkv, const float *dout, const float *qkv, size_t B, size_t T,
                           const Config *c) {
    size_t D = qk_head_dim(c), Dv = v_head_dim(c), W = qkv_width(c);
    double *p = zeros(T), *dp = zeros(T);
    double scale = c->attention_scale ? c->attention_scale : 1 / sqrt((double)D);
    for (size_t n = 0; n < B * T; n++)
        for (size_t h = 0; h < c->heads; h++) {
            size_t t = n % T;
            size_t key_head = h * c->kv_heads / c->heads;
            size_t q = n * W + h * D;                           // where this query is in qkv,
            size_t k = (n - t) * W + q_width(c) + key_head * D; // and its sequence's first key and value
            size_t v = (n - t) * W + q_width(c) + k_width(c) + key_head * Dv;
            size_t o = (n * c->heads + h) * Dv;
            double delta = 0;
            for (size_t s = 0; s <= t; s++) {
                p[s] = dp[s] = 0;
                for (size_t d = 0; d < D; d++) p[s] += scale * qkv[q + d] * qkv[k + s * W + d];
                for (size_t d = 0; d < Dv; d++) dp[s] += (double)dout[o + d] * qkv[v + s * W + d];
            }
            slow_softmax(p, t + 1);
            for (size_t s = 0; s <= t; s++) delta += p[s] * dp[s];
            for (size_t s = 0; s <= t; s++) {
                for (size_t d = 0; d < Dv; d++) {
                    out[o + d] += p[s] * qkv[v + s * W + d];
                    dqkv[v + s * W + d] += p[s] * dout[o + d];
                }
                for (size_t d = 0; d < D; d++) {
                    dqkv[q + d] += p[s] * (dp[s] - delta) * scale * qkv[k + s * W + d];
                    dqkv[k + s * W + d] += p[s] * (dp[s] - delta) * scale * qkv[q + d];
                }
            }
        }
}

TEST(attention) {
    const size_t lengths[] = {1, 2, 7, LANES - 1, LANES, LANES + 1, SPAN, SPAN + 1, 2 * SPAN + 13, 3 * SPAN + LANES};
    for (size_t trial = 0; trial < LENGTH(lengths); trial++) {
        Config c = {.kv_heads = random_between(1, 2),
                    .head_dim = trial == 7 ? NR + 2 * VL + 2 : 2 * random_between(1, 11),
                    .v_dim = trial % 2 ? random_between(1, 40) : 0,
                    .attention_scale = trial % 4 == 3 ? 0.125 : 0};
        c.heads = c.kv_heads * (1 + trial % 3);
        size_t T = lengths[trial], B = T > LANES ? 1 : 2, N = B * T, A = attended_width(&c), W = qkv_width(&c);
        float *qkv = random_floats(N * W), *dout = random_floats(N * A), *out = nans(N * A), *dqkv = nans(N * W);
        for (size_t i = 0; i < N * W; i++) qkv[i] *= 2; // sharp enough that a later tile often has the top score
        cpu_attention(out, dqkv, dout, qkv, B, T, &c);
        double *want = zeros(N * A), *dwant = zeros(N * W);
        slow_attention(want, dwant, dout, qkv, B, T, &c);
        check_close(text("out, T = %zu", T).s, out, want, N * A, 5e-6);
        check_close(text("dqkv, T = %zu", T).s, dqkv, dwant, N * W, 1e-5);
    }
}

typedef struct {
    double *out, *dx, *dup, *ddown, *dgates;
} SlowExperts;

// Adds one slot's part of the output and of every gradient. The slot is token n's, and its expert is `id`.
static void slow_slot(SlowExperts s, const Experts *e, const float *x, const float *dout, size_t n, size_t slot,
                      size_t id, double gate) {
    size_t C = e->C, H = e->H;
    for (size_t j = 0; j < H; j++) {
        size_t w1 = (id * 2 * H + j) * C; // where hidden unit j's weights start in up, twice, and in down
        size_t w3 = w1 + H * C;
        size_t w2 = id * C * H + j;
        double h1 = 0, h3 = 0, da = 0;
        for (size_t c = 0; c < C; c++) {
            h1 += (double)x[n * C + c] * e->up.data[w1 + c];
            h3 += (double)x[n * C + c] * e->up.data[w3 + c];
            da += (double)dout[n * C + c] * e->down.data[w2 + c * H];
        }
        double sigma = 1 / (1 + exp(-h1));
        double swiglu = h1 * sigma * h3;
        double dh1 = gate * da * h3 * sigma * (1 + h1 * (1 - sigma));
        double dh3 = gate * da * h1 * sigma;
        s.dgates[slot] += da * swiglu;
        for (size_t c = 0; c < C; c++) {
            s.out[n * C + c] += gate * swiglu * e->down.data[w2 + c * H];
            s.ddown[w2 + c * H] += gate * swiglu * dout[n * C + c];
            s.dx[n * C + c] += dh1 * e->up.data[w1 + c] + dh3 * e->up.data[w3 + c];
            s.dup[w1 + c] += dh1 * x[n * C + c];
            s.dup[w3 + c] += dh3 * x[n * C + c];
        }
    }
}

static void check_experts(const int *ids, size_t N, size_t K, size_t E, size_t C, size_t H) {
    size_t R = N * K;
    float *x = random_floats(N * C), *dout = random_floats(N * C), *gates = random_floats(R), *y = nans(R * C);
    float *out = nans(N * C), *dx = nans(N * C), *dgates = nans(R);
    float *dup = random_floats(E * 2 * H * C), *ddown = random_floats(E * C * H);
    Rows rows = {.experts = E,
                 .offsets = (int *)nans(E + 1),
                 .token = (int *)nans(R),
                 .gate = nans(R),
                 .of_slot = (int *)nans(R)};
    Experts e = {.rows = rows,
                 .scale = 1,
                 .up = {.data = random_floats(E * 2 * H * C), .grad = dup},
                 .down = {.data = random_floats(E * C * H), .grad = ddown},
                 .C = C,
                 .H = H,
                 .h = nans(R * 2 * H),
                 .a = nans(R * H),
                 .dh = nans(R * 2 * H),
                 .dgate_parts = nans(R * ceil_div(H, GEMM_COLUMNS))};
    SlowExperts want = {.out = zeros(N * C),
                        .dx = zeros(N * C),
                        .dup = widen(dup, E * 2 * H * C),
                        .ddown = widen(ddown, E * C * H),
                        .dgates = zeros(R)};
    for (size_t slot = 0; slot < R; slot++)
        slow_slot(want, &e, x, dout, slot / K, slot, (size_t)ids[slot], gates[slot]);

    sort_rows(&e.rows, ids, gates, N, K);
    experts_up(&e, x);
    experts_down(y, NULL, &e);
    combine(out, NULL, y, e.rows.of_slot, N, K, C);
    e.a = nans(R * H); // only h is kept for backward
    experts_backward_input(y, dout, &e);
    combine(dx, NULL, y, e.rows.of_slot, N, K, C);
    experts_backward_gates(dgates, &e, R);
    experts_backward_weights(dout, x, &e);
    check_close("out", out, want.out, N * C, 5e-6);
    check_close("dx", dx, want.dx, N * C, 5e-6);
    check_close("dgates", dgates, want.dgates, R, 5e-6);
    check_close("dup", dup, want.dup, E * 2 * H * C, 5e-6);
    check_close("ddown", ddown, want.ddown, E * C * H, 5e-6);
}

TEST(experts) {
    int ids[133]; // six experts, with 0, 1, 129, 0, 3 and 0 rows
    for (size_t i = 0; i < LENGTH(ids); i++) ids[i] = i == 70 ? 1 : i % 50 == 9 ? 4 : 2;
    check_experts(ids, LENGTH(ids), 1, 6, 21, 192);
    for (size_t trial = 0; trial < 30; trial++) {
        size_t N = random_between(1, 25), E = random_between(1, 9), K = random_between(1, E);
        use_threads(random_between(1, 4));
        check_experts(random_rows(N * K, E), N, K, E, random_between(2, 40), random_between(2, trial % 5 ? 40 : 150));
    }
}

// Adds to dx and dw.
static void slow_rmsnorm(double *out, double *dx, double *dw, const double *dout, const float *x, const float *w,
                         size_t C, double eps) {
    double square = eps, along = 0;
    for (size_t c = 0; c < C; c++) {
        square += (double)x[c] * x[c] / (double)C;
        along += dout[c] * w[c] * x[c];
    }
    for (size_t c = 0; c < C; c++) {
        out[c] = (double)w[c] * x[c] / sqrt(square);
        dw[c] += dout[c] * x[c] / sqrt(square);
        dx[c] += dout[c] * w[c] / sqrt(square) - x[c] * along / (double)C / pow(square, 1.5);
    }
}

TEST(rmsnorm) {
    for (size_t trial = 0; trial < 20; trial++) {
        size_t N = random_between(1, 3 * CHUNK), C = random_between(2, 140);
        float *x = random_floats(N * C), *w = random_floats(C), *dout = random_floats(N * C), *out = nans(N * C);
        float *dx = random_floats(N * C), *dw = random_floats(C);
        double *want = zeros(N * C), *want_dx = widen(dx, N * C), *want_dw = widen(dw, C);
        double *wide_dout = widen(dout, N * C);
        for (size_t at = 0; at < N * C; at += C)
            slow_rmsnorm(want + at, want_dx + at, want_dw, wide_dout + at, x + at, w, C, 0.125);
        rmsnorm_forward(out, x, w, N, C, 0.125f);
        rmsnorm_backward(dx, dw, nans(ceil_div(N, CHUNK) * C), dout, x, w, N, C, 0.125f);
        check_close("out", out, want, N * C, 1e-6);
        check_close("dx", dx, want_dx, N * C, 1e-6);
        check_close("dw", dw, want_dw, C, 2e-6);
    }
}

static void slow_rotate(double *x, size_t width, size_t D, double position, double theta) {
    for (size_t i = 0; i < width; i++) {
        if (i % D >= D / 2) continue;
        double angle = position * pow(theta, -2. * (double)(i % D) / (double)D);
        double a = x[i], b = x[i + D / 2];
        x[i] = a * cos(angle) - b * sin(angle);
        x[i + D / 2] = b * cos(angle) + a * sin(angle);
    }
}

TEST(qk_norm_and_rope) {
    for (size_t trial = 0; trial < 18; trial++) {
        Config c = {.heads = 4,
                    .kv_heads = 1 + trial % 2,
                    .head_dim = 2 * random_between(1, 20),
                    .qk_norm = (QkNorm)(trial % 3),
                    .rope_theta = 500,
                    .rotary_fraction = 1,
                    .norm_eps = 0.125};
        size_t T = random_between(1, 30), N = 3 * T;
        size_t Q = q_width(&c), QK = Q + k_width(&c), W = qkv_width(&c), D = c.head_dim;
        size_t q_gains = qk_norm_width(&c, Q), k_gains = qk_norm_width(&c, k_width(&c)), gains = q_gains + k_gains;
        float *qkv = random_floats(N * W), *dout = random_floats(N * W), *out = nans(N * W), *rope_table = nans(T * D);
        float *w = c.qk_norm ? random_floats(gains) : NULL, *dw = random_floats(gains);
        double *want = widen(qkv, N * W), *want_dw = widen(dw, gains), *want_dx = widen(dout, N * W);
        double *dnormed = zeros(QK);
        for (size_t n = 0, at = 0; n < N; n++, at += W) {
            slow_rotate(want_dx + at, QK, D, -(double)(n % T), 500);
            for (size_t i = 0; w && i < QK; i++) {
                dnormed[i] = want_dx[at + i];
                want_dx[at + i] = 0;
            }
            for (size_t i = 0; w && i < QK; i += i < Q ? q_gains : k_gains)
                slow_rmsnorm(want + at + i, want_dx + at + i, want_dw + (i < Q ? 0 : q_gains), dnormed + i,
                             qkv + at + i, w + (i < Q ? 0 : q_gains), i < Q ? q_gains : k_gains, c.norm_eps);
            slow_rotate(want + at, QK, D, (double)(n % T), 500);
        }
        fill_rope_table(rope_table, T, &c);
        rope_forward(out, qkv, w, rope_table, NULL, N, T, &c);
        rope_backward(dout, dw, nans(ceil_div(N, CHUNK) * gains), qkv, w, rope_table, NULL, N, T, &c);
        check_close("out", out, want, N * W, 5e-6); // the angles are floats
        check_close("dqkv", dout, want_dx, N * W, 5e-6);
        check_close("dw", dw, want_dw, gains, 5e-6);
    }
}

TEST(head_and_embedding) {
    for (size_t trial = 0; trial < 6; trial++) {
        size_t N = trial ? random_between(1, 60) : HEAD_ROWS + 3;
        size_t V = random_between(2, trial % 2 ? 70 : 700);
        size_t C = trial == 1 ? 131 : random_between(1, 20);
        const int *targets = random_rows(N, V);
        float *x = random_floats(N * C), *w = random_floats(V * C), *dx = nans(N * C), *dw = random_floats(V * C);
        double loss = 0;
        double *want_dx = zeros(N * C), *want_dw = widen(dw, V * C), *p = zeros(V);
        for (size_t n = 0; n < N; n++) {
            memset(p, 0, V * sizeof *p);
            for (size_t i = 0; i < V * C; i++) p[i / C] += (double)x[n * C + i % C] * w[i];
            slow_softmax(p, V);
            loss -= log(p[targets[n]]);
            p[targets[n]] -= 1;
            for (size_t i = 0; i < V * C; i++) {
                want_dx[n * C + i % C] += p[i / C] / 4 * w[i];
                want_dw[i] += p[i / C] / 4 * x[n * C + i % C];
            }
        }
        check_near("loss",
                   head_loss(dx, nans(min_size(N, HEAD_ROWS) * V), nans(N), x, (Parameter){.data = w, .grad = dw},
                             targets, 0.25f, true, N, V, C),
                   loss, 1e-6);
        check_close("dx", dx, want_dx, N * C, 5e-6);
        check_close("dw", dw, want_dw, V * C, 5e-6);

        embedding_forward(dx, (Parameter){.data = w}, targets, N, C);
        for (size_t n = 0; n < N; n++) CHECK(same_bits(dx + n * C, w + (size_t)targets[n] * C, C));
        for (size_t i = 0; i < N * C; i++) want_dw[(size_t)targets[i / C] * C + i % C] += x[i];
        embedding_backward(dw, (int *)nans(N), x, targets, N, C);
        check_close("the embedding's dw", dw, want_dw, V * C, 5e-6);
    }
}

TEST(sort_and_top_k) {
    for (size_t trial = 0; trial < 200; trial++) {
        size_t n = random_between(1, 40), groups = random_between(1, 9), K = random_between(1, n);
        const int *keys = random_rows(n, groups);
        int *order = (int *)nans(n), *offsets = (int *)nans(groups + 1), *ids = (int *)nans(K);
        float *values = nans(n);
        for (size_t i = 0; i < n; i++) values[i] = (float)-keys[i]; // many ties, and the best have the lowest key
        use_threads(random_between(1, 5));
        sort_by_key(order, offsets, keys, n, groups);
        top_k(ids, values, n, K);
        size_t place = 0;
        for (size_t g = 0; g <= groups; g++) {
            CHECK((size_t)offsets[g] == place);
            for (size_t i = 0; i < n; i++)
                if ((size_t)keys[i] == g) CHECK((size_t)order[place++] == i);
        }
        CHECK(same_bits(ids, order, K));
    }
}

TEST(adamw) {
    for (size_t trial = 0; trial < 4; trial++) {
        size_t n = trial ? random_between(1, 50) : 2 * NORM_CHUNK + 5;
        float *w = random_floats(n), *m = take(n, sizeof *m), *v = take(n, sizeof *v);
        double *want = widen(w, n), *want_m = zeros(n), *want_v = zeros(n);
        for (size_t step = 1; step <= 4; step++) {
            float *g = random_floats(n);
            for (size_t i = 0; i < n; i++) {
                want_m[i] = 0.8 * want_m[i] + 0.2 * (0.5 * g[i]);
                want_v[i] = 0.9 * want_v[i] + 0.1 * pow(0.5 * g[i], 2);
                want[i] -= 0.1 * (trial % 2 ? 0.3 : 0) * want[i];
                want[i] -= 0.1 * want_m[i] / (1 - pow(0.8, (double)step)) /
                           (sqrt(want_v[i] / (1 - pow(0.9, (double)step))) + 0.01);
            }
            Update update = {.step = step,
                             .lr = 0.1,
                             .beta1 = 0.8,
                             .beta2 = 0.9,
                             .eps = 0.01,
                             .weight_decay = 0.3,
                             .clip_scale = 0.5};
            adamw(w, g, m, v, n, adam_rates(update, trial % 2));
            CHECK(dot(g, g, n) == 0);
        }
        check_close("weights", w, want, n, 1e-6);
    }
}
