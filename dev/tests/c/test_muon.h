// Muon, and balancing over the batch. test_ranks.h has both in several layouts, and
// dev/tests/python/test_experiments.py compares Muon with torch.optim.Muon.
#pragma once
#include "dev/tests/c/runs.h"
#include "dev/tests/c/small_models.h"

// Returns a (m, k) @ b (k, n). Element (i, j) of b is b[i * b_row + j * b_col].
static inline double *slow_product(const double *a, const double *b, size_t b_row, size_t b_col, size_t m, size_t n,
                                   size_t k) {
    double *c = zeros(m * n);
    for (size_t i = 0; i < m * n; i++)
        for (size_t p = 0; p < k; p++) c[i] += a[i / n * k + p] * b[p * b_row + i % n * b_col];
    return c;
}

// Returns the orthogonalised x. It multiplies from the left whatever the shape, which gives the same.
static inline double *slow_newton_schulz(double *x, size_t rows, size_t cols) {
    double squares = 0;
    for (size_t i = 0; i < rows * cols; i++) squares += x[i] * x[i];
    for (size_t i = 0; i < rows * cols; i++) x[i] /= fmax(sqrt(squares), 1e-7);
    for (size_t iteration = 0; iteration < 5; iteration++) {
        const double *s = slow_product(x, x, 1, cols, rows, rows, cols);
        const double *sx = slow_product(s, x, cols, 1, rows, cols, rows);
        const double *ssx = slow_product(s, sx, cols, 1, rows, cols, rows);
        for (size_t i = 0; i < rows * cols; i++) x[i] = 3.4445 * x[i] - 4.7750 * sx[i] + 2.0315 * ssx[i];
    }
    return x;
}

// Updates the moment, and returns how each of a tensor's weights must change, apart from their decay.
static inline double *slow_muon(double *moment, const float *gradient, const Tensor *t, Update u) {
    double *change = zeros(t->size);
    for (size_t i = 0; i < t->size; i++) {
        const double g = gradient[i] * u.clip_scale;
        moment[i] = u.momentum * moment[i] + (1 - u.momentum) * g;
        change[i] = (1 - u.momentum) * g + u.momentum * moment[i];
    }
    FOR_MATRICES(m, t) {
        double *x = slow_newton_schulz(change + m.slice.first, m.rows, t->cols);
        for (size_t i = 0; i < m.slice.count; i++) x[i] *= -u.lr * 0.2 * sqrt((double)max_size(m.rows, t->cols));
    }
    return change;
}

TEST(muon_equals_a_slow_twin) {
    for (size_t v = 0; v <= NUM_VARIANTS; v++) {
        if (v == NUM_VARIANTS) save_model(small_run(""), "base");
        const char *flags = v < NUM_VARIANTS ? variant_flags(v) : "--init base --lora 3";
        Run *run = small_run(text("%s --optimizer muon", flags).s);
        Run *adamw_run = small_run(flags);
        const Tensors tensors = run->setup.plan.tensors;
        double **moments = take(tensors.count, sizeof *moments), **changes = take(tensors.count, sizeof *changes);
        float **before = take(tensors.count, sizeof *before);
        FOR_TENSORS(t, tensors) moments[t->index] = zeros(t->size);

        for (size_t step = 1; step <= 3; step++) {
            const Update u = {
                .step = step, .lr = 0.1, .eps = 1e-8, .weight_decay = 0.5, .momentum = 0.8, .clip_scale = 0.7};
            accumulate(run);
            FOR_TENSORS(t, tensors) {
                before[t->index] = values_of(run, WEIGHTS, t);
                if (t->updater == MUON)
                    changes[t->index] = slow_muon(moments[t->index], state_of(run, GRADIENTS, t), t, u);
            }
            model_optimizer_step(model_of(run), u);
            if (step == 1) {
                accumulate(adamw_run);
                model_optimizer_step(model_of(adamw_run), u);
            }
            FOR_TENSORS(t, tensors) {
                const bool is_projection = strstr(t->parts[0].name, "_proj") && !t->is_vector;
                CHECK((t->updater == MUON) == (is_projection && t->updater != FROZEN));
                float *after = values_of(run, WEIGHTS, t);
                if (t->updater != MUON) {
                    CHECK(step > 1 || same_bits(after, values_of(adamw_run, WEIGHTS, t), t->size));
                    continue;
                }
                for (size_t i = 0; i < t->size; i++) after[i] -= 0.95f * before[t->index][i];
                check_close(name_of(t).s, after, changes[t->index], t->size, 2e-4);
                check_close(name_of(t).s, state_of(run, ADAM_M, t), moments[t->index], t->size, 1e-6);
                CHECK(same_bits(state_of(run, GRADIENTS, t), zeros(t->size), t->size));
            }
        }
    }
}

TEST(muon_saves_four_bytes_a_parameter) {
    const char *flags = "--layers 2 --dim 32 --experts 4 --expert-dim 16";
    const Run *muon_run = bare_run(text("%s --optimizer muon", flags).s);
    size_t matrices = 0;
    FOR_TENSORS(t, muon_run->setup.plan.tensors) matrices += t->updater == MUON ? t->size : 0;
    CHECK(matrices == 2 * (3 * 32 * 32 + 4 * 3 * 16 * 32));
    CHECK(bare_run(flags)->setup.memory.bytes[FOR_OPTIMIZER] - muon_run->setup.memory.bytes[FOR_OPTIMIZER] ==
          4 * matrices);
}

TEST(muon_resumes_and_repeats) {
    TRAIN(TINY "--no-save --export base");
    static const char *const starts[] = {"", "--freeze embedding,norms,router,head", "--init base --lora 2"};
    for (size_t i = 0; i < LENGTH(starts); i++) {
        const Text flags = text(TINY "--schedule constant --warmup 0 --optimizer muon %s", starts[i]);
        succeed("rm -rf whole parts");
        succeed(text("OMP_NUM_THREADS=3 %s", COMMAND("%s --steps 4 --out whole", flags.s)).s);
        TRAIN("%s --steps 2 --out parts", flags.s);
        REFUSED("--optimizer|cannot change", "--out parts --resume --steps 4 --optimizer adamw");
        TRAIN("--out parts --resume --steps 4");
        CHECK(same_files("whole/latest/trainer/adam_m.bin", "parts/latest/trainer/adam_m.bin"));
        CHECK(exists("parts/latest/trainer/adam_v.bin") == (i == 0));
        CHECK(number(records("whole", "val_loss").at[0], "val_loss") ==
              number(records("parts", "val_loss").at[1], "val_loss"));
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// The router's statistics

// Each micro-batch is balanced with those before it. The entropy is taken from the logits again.
TEST(balance_over_the_batch_and_entropy) {
    static const char *const routers[] = {"softmax", "sigmoid"};
    for (size_t r = 0; r < LENGTH(routers); r++) {
        Run *run = small_run(text("--balance-scope batch --micro-batch 2 --router %s", routers[r]).s);
        enum { L = 2, E = 5, K = 2, N = 2 * 9 };
        double counts[L][E] = {{0}}, aux_loss = 0, nats = 0;
        Totals totals = fresh_totals(run);
        for (size_t part = 0; part < 2; part++) {
            model_forward_and_loss(model_of(run), sequences(run, 2 * part, 2), &totals);
            for (size_t layer = 0; layer < L; layer++) {
                const Routing routing = model_of(run)->layers[layer].routing;
                for (size_t slot = 0; slot < N * K; slot++) counts[layer][routing.ids[slot]]++;
                for (size_t n = 0; n < N; n++) {
                    double s[E], sum = 0;
                    for (size_t e = 0; e < E; e++) {
                        const double z = routing.logits[n * E + e];
                        sum += s[e] = r ? 1 / (1 + exp(-z)) : exp(z);
                    }
                    for (size_t e = 0; e < E; e++) {
                        aux_loss += E * counts[layer][e] / (double)((part + 1) * N * K) * s[e] / sum / L;
                        nats -= s[e] / sum * log(s[e] / sum) / L;
                    }
                }
            }
        }
        check_near("aux_loss", totals.aux_loss, aux_loss, 1e-6);
        check_near("entropy", totals.entropy, nats, 1e-6);
    }
    Run *plain = small_run("--balance-scope batch --micro-batch 2");
    Run *redone = small_run("--balance-scope batch --micro-batch 2 --recompute");
    accumulate(plain);
    accumulate(redone);
    check_same_state(redone, plain, GRADIENTS, 0);
}

TEST(log_every_thins_only_the_terminal) {
    const char *out = TRAIN(TINY "--steps 7 --log-every 3 --out run").out;
    for (int step = 1; step <= 7; step++)
        CHECK(!strstr(out, text("step %d/7", step).s) == (step == 2 || step == 4 || step == 5));
    const Records steps = records("run", "router_entropy");
    CHECK(steps.count == 7 && number(steps.at[0], "router_entropy") > 1);
    CHECK(number(steps.at[0], "router_entropy") < log(4));
}
