// The tests. `./test_moe` runs them all, and `./test_moe NAME` one; after a change to the router, try `gradients`.
// `./test_moe cuda` runs all that compare the CUDA model with the CPU's, on a GPU or under dev/gpusim/run.
// This file tests the model as a whole. dev/tests/ has those of the kernels, the data, the files and the command line.
#include "dev/tests/c/harness.h"
#include "dev/tests/c/small_models.h"

#include "dev/tests/c/test_bf16.h"
#include "dev/tests/c/test_checkpoints.h"
#include "dev/tests/c/test_command_line.h"
#include "dev/tests/c/test_corpora.h"
#include "dev/tests/c/test_data.h"
#include "dev/tests/c/test_evaluations.h"
#include "dev/tests/c/test_examples.h"
#include "dev/tests/c/test_formats.h"
#include "dev/tests/c/test_kernels.h"
#include "dev/tests/c/test_launchers.h"
#include "dev/tests/c/test_layout.h"
#include "dev/tests/c/test_limits.h"
#include "dev/tests/c/test_lost_work.h"
#include "dev/tests/c/test_machine.h"
#include "dev/tests/c/test_masks.h"
#include "dev/tests/c/test_mixtures.h"
#include "dev/tests/c/test_muon.h"
#include "dev/tests/c/test_remedies.h"
#include "dev/tests/c/test_switches.h"
#include "dev/tests/c/test_tokenizer.h"
#include "dev/tests/c/test_tuning.h"
#ifdef OPEN_MPI
#include "dev/tests/c/test_ranks.h"
#endif
#ifdef WITH_CUDA
#include "dev/tests/cuda/test_cuda_experiments.h"
#include "dev/tests/cuda/test_cuda_kernels.h"
#include "dev/tests/cuda/test_cuda_runs.h"
#include "dev/tests/cuda/test_cuda_tuning.h"
#endif

// ---------------------------------------------------------------------------------------------------------------------
// Gradients against finite differences

// A finite difference is the mean of the derivative between its two ends:
//   (f(h) - f(-h)) / 2h = the mean of f'(s), for s from -h to h
// The forward pass gives the left side and the backward pass the right. The two are equal for any h, even where f'
// has a kink or jumps, as that of ReLU does at 0. So h can be large, and fp32's rounding of f does not show.
static const double HALF_STEP = 0.04, GRADIENT_TOLERANCE = 5e-3;

// A function of one variable, and what is claimed to be its derivative.
typedef struct {
    double (*value)(const void *context, double s);
    double (*derivative)(const void *context, double s);
    const void *context;
} Curve;

// Returns the gap between the two sides, divided by `scale`. Simpson's rule estimates the mean, on twice as many
// intervals each round, until the verdict is clear. A smooth f needs a few rounds, and one with kinks needs more.
static double derivative_error(Curve f, double scale) {
    enum { MAX_INTERVALS = 1024 };
    const double h = HALF_STEP;
    const double difference = (f.value(f.context, h) - f.value(f.context, -h)) / (2 * h);
    double trapezoid_mean = (f.derivative(f.context, -h) + f.derivative(f.context, h)) / 2;
    double mean = trapezoid_mean;
    double error = INFINITY;
    int steady_rounds = 0; // rounds in a row that moved the estimate by far less than the gap
    for (int intervals = 1; intervals <= MAX_INTERVALS && steady_rounds < 3; intervals *= 2) {
        double midpoint_mean = 0;
        for (int i = 0; i < intervals; i++)
            midpoint_mean += f.derivative(f.context, h * ((2. * i + 1) / intervals - 1)) / intervals;
        const double simpson_mean = (trapezoid_mean + 2 * midpoint_mean) / 3;
        const double moved = fabs(simpson_mean - mean) / scale;
        mean = simpson_mean;
        trapezoid_mean = (trapezoid_mean + midpoint_mean) / 2;
        error = fabs(mean - difference) / scale;
        if (isnan(error)) return INFINITY;
        if (error + moved < GRADIENT_TOLERANCE / 5) break;
        steady_rounds = moved < error / 100 ? steady_rounds + 1 : 0;
    }
    return error;
}

// A sum of ReLUs to some power, whose kinks lie inside the step. Its derivative is multiplied by `factor`.
typedef struct {
    double power, factor;
} Relus;

static const double kinks[] = {-0.031, -0.007, 0, 0.0004, 0.022};

static double relus_value(const void *context, double s) {
    const Relus *relus = context;
    double sum = 0;
    for (size_t i = 0; i < LENGTH(kinks); i++) sum += pow(fmax(s - kinks[i], 0), relus->power);
    return sum;
}

static double relus_derivative(const void *context, double s) {
    const Relus *relus = context;
    double sum = 0;
    for (size_t i = 0; i < LENGTH(kinks); i++)
        if (s > kinks[i]) sum += relus->power * pow(s - kinks[i], relus->power - 1);
    return relus->factor * sum;
}

TEST(gradient_check_tells_a_kink_from_a_mistake) {
    const double factors[] = {1, 1.01, 0.99, NAN};
    for (int power = 1; power <= 2; power++)
        for (size_t i = 0; i < LENGTH(factors); i++) {
            const Relus right = {.power = power, .factor = 1};
            const Relus claimed = {.power = power, .factor = factors[i]};
            const Curve f = {.value = relus_value, .derivative = relus_derivative, .context = &claimed};
            const bool passes = derivative_error(f, relus_derivative(&right, 0)) < GRADIENT_TOLERANCE;
            CHECK(passes == (factors[i] == 1));
        }
}

// The line w + s d through one tensor's weights. Along it each token keeps the experts that it chose at w, since
// another choice would make the objective itself jump.
typedef struct {
    Run *run;
    Batch batch;
    const Tensor *tensor;
    const double *w;
    const float *d;
} Segment;

// Moves the weights to w + s d, runs the forward pass there, and returns the objective.
static double objective_at(const void *segment, double s) {
    const Segment *line = segment;
    Run *run = line->run;
    float *w = state_of(run, WEIGHTS, line->tensor);
    for (size_t i = 0; i < line->tensor->size; i++) w[i] = (float)(line->w[i] + s * line->d[i]);
    Totals totals = fresh_totals(run);
    decoder_forward(model_of(run), line->batch, &totals, false);
    double router_losses = run->setup.plan.aux_loss * totals.aux_loss + run->setup.plan.z_loss * totals.z_loss;
    return line->batch.token_weight * totals.loss + line->batch.router_weight * router_losses;
}

static const float *gradient_at(const Segment *line, double s) {
    float *gradient = state_of(line->run, GRADIENTS, line->tensor);
    memset(gradient, 0, line->tensor->size * sizeof *gradient);
    objective_at(line, s);
    model_backward(model_of(line->run), line->batch);
    return gradient;
}

static double slope_at(const void *segment, double s) {
    const Segment *line = segment;
    return dot(gradient_at(line, s), line->d, line->tensor->size);
}

// Checks one tensor's gradient along itself, which shows a wrong scale, and along random directions, which show a wrong
// or missing term. Each error is relative to the slope that such a direction typically has.
static double gradient_error(Run *run, Batch batch, const Tensor *t) {
    float *d = take(t->size, sizeof *d);
    const Segment line = {
        .run = run, .batch = batch, .tensor = t, .w = widen(state_of(run, WEIGHTS, t), t->size), .d = d};
    const Curve objective = {.value = objective_at, .derivative = slope_at, .context = &line};
    const float *gradient = copy_of(gradient_at(&line, 0), t->size);
    const double norm = sqrtf(dot(gradient, gradient, t->size));
    double worst = 0;
    for (size_t trial = 0; trial < 4 && worst < GRADIENT_TOLERANCE; trial++) {
        const float *direction = trial ? random_floats(t->size) : gradient;
        const float length = sqrtf(dot(direction, direction, t->size));
        for (size_t i = 0; i < t->size; i++) d[i] = direction[i] / length;
        worst = fmax(worst, derivative_error(objective, trial ? norm / sqrt((double)t->size) : norm));
    }
    for (size_t i = 0; i < t->size; i++) state_of(run, WEIGHTS, t)[i] = (float)line.w[i];
    return worst;
}

static void check_gradients(const char *flags, bool language) {
    use_threads(1); // waking others would take longer than these thousands of tiny passes do
    Run *run = small_run(flags);
    Totals totals = fresh_totals(run);
    Batch batch = sequences(run, 0, run->options.batch);
    if (!language) batch.token_weight = 0;
    model_forward_and_loss(model_of(run), batch, &totals); // chooses the experts

    printf("    %s", flags);
    size_t printed = 0, wrong = 0;
    FOR_TENSORS(t, run->setup.plan.tensors) {
        if (t->updater != ADAMW || (!language && !equal(t->name, "router"))) continue;
        double error = gradient_error(run, batch, t);
        bool ok = error < GRADIENT_TOLERANCE;
        printf("%s%-14s %.0e%s", printed++ % 4 ? "   " : "\n      ", name_of(t).s, error, ok ? "" : " WRONG");
        wrong += !ok;
    }
    putchar('\n');
    CHECK(printed && !wrong);
}

TEST(gradients) {
    for (size_t i = 0; i < NUM_VARIANTS; i++) check_gradients(variant_flags(i), true);
}

TEST(adapter_gradients) {
    const size_t variants[] = {family_named("granitemoe"), family_named("deepseek_v3"), MIXED_VARIANT};
    for (size_t i = 0; i < LENGTH(variants); i++) {
        save_model(small_run(variant_flags(variants[i])), text("base%zu", i).s);
        check_gradients(text("--init base%zu --lora 3 --lora-alpha 2", i).s, true);
    }
}

// Each of the router's losses alone, with the language loss off.
TEST(router_loss_gradients) {
    static const char *const routers[] = {"--router softmax", "--router softmax --renormalize=false --bias-rate 0.1",
                                          "--router sigmoid --renormalize=false", "--family glm4_moe"};
    for (size_t i = 0; i < LENGTH(routers); i++) {
        check_gradients(text("%s --aux-loss 0.7 --z-loss 0", routers[i]).s, false);
        check_gradients(text("%s --aux-loss 0 --z-loss 0.7", routers[i]).s, false);
    }
    check_gradients("--aux-loss 0.7 --z-loss 0 --balance-scope batch", false);
}

// ---------------------------------------------------------------------------------------------------------------------
// Against transformers, from the fixtures of dev/tools/make_fixtures.py

// Returns the flags that repeat the fixture's steps, with the model linked as `name` and the tokens in name.bin.
static Text prepare_fixture(const char *name, const Json **expected) {
    CHECK(symlink(text("%s/%s", fixtures.s, name).s, name) == 0);
    *expected = parse(contents(text("%s/expected.json", name).s).at);
    int tokens[256];
    size_t count = 0;
    for (const Json *j = json_get(*expected, "tokens")->first; j; j = j->next) tokens[count++] = (int)j->number;
    put_shard(text("%s.bin", name).s, tokens, count, 2);
    return text("%s --init %s --data %s.bin --val-data %s.bin", json_text(json_get(*expected, "flags")), name, name,
                name);
}

static void check_fixture(const char *name) {
    const Json *expected;
    Text flags = prepare_fixture(name, &expected);

    Run *run = bare_run(flags.s);
    Run *gradients = fixture_state(name, "gradients.safetensors");
    checkpoint_load(run->device, &run->model.stored, name, false);
    open_run_data(run);
    load_batch(run->inputs, run->targets, &run->data.sources->loader, 0, run->options.batch);
    accumulate(run);
    FOR_TENSORS(t, run->setup.plan.tensors)
        if (t->updater == ADAMW)
            check_close(text("%s: gradient of %s", name, name_of(t).s).s, state_of(run, GRADIENTS, t),
                        widen(state_of(gradients, WEIGHTS, t), t->size), t->size, 2e-5);

    TRAIN("%s --out %s.run", flags.s, name);
    Records steps = records(text("%s.run", name).s, "loss");
    const Json *want = json_get(expected, "steps")->first;
    CHECK(steps.count == 3);
    for (size_t i = 0; i < steps.count; i++, want = want->next)
        for (const Json *field = want->first; field; field = field->next)
            check_near(text("%s: %s of step %zu", name, field->key, i + 1).s, number(steps.at[i], field->key),
                       field->number, 1e-5);
    // A step moves a weight by about 1e-2 of the largest, so this holds the updates to a part in a thousand.
    check_same_state(fixture_state(text("%s.run/latest", name).s, "model.safetensors"),
                     fixture_state(name, "stepped.safetensors"), WEIGHTS, 2e-5);
}

// Each model type that we save has a fixture of its name, and some have more.
TEST(transformers) {
    const Names names = list_folder(fixtures.s);
    for (size_t i = 0; i < names.count; i++)
        if (exists(text("%s/%s/expected.json", fixtures.s, names.at[i]).s)) check_fixture(names.at[i]);
    names_free(names);
    FOR_MODEL_TYPES(type)
        if (type->architecture && !exists(type->name))
            skip(text("dev/fixtures/%s, which dev/tools/make_fixtures.py writes", type->name).s);
}

// ---------------------------------------------------------------------------------------------------------------------
// FLOPs

TEST(flops_equal_the_gemm_counter) {
    for (size_t i = 0; i < NUM_VARIANTS; i++) {
        Run *run = small_run(variant_flags(i));
        size_t before = gemm_flops;
        accumulate(run);
        CHECK(gemm_flops - before == weight_flops(&run->setup.plan.config) * run->options.batch * run->options.seq_len);
    }
}

TEST(flops_by_hand) {
    Config c =
        small_run(
            "--family deepseek_moe --layers 3 --heads 4 --kv-heads 2 --head-dim 6 --shared-experts 2 --dense-dim 11")
            ->setup.plan.config;
    size_t attention = 12 * 24 + 2 * 12 * 12 + 24 * 12, dense = 3 * 12 * 11, moe = 5 * 12 + (2 + 2) * 3 * 12 * 7;
    size_t weights = 6 * (3 * attention + dense + 2 * moe + 19 * 12);
    CHECK(weight_flops(&c) == weights);

    // Query t meets t earlier keys and, by convention, half of its own. A meeting is two products of 6 multiply-adds,
    // in each of 4 heads and 3 layers, once forward and twice backward.
    double flops = 0;
    for (size_t t = 0; t < 10; t++) flops += ((double)t + 0.5) * (2 * 6 * 2) * 4 * 3 * 3;
    CHECK((double)attention_flops(&c, 10) * 10 == flops);

    c.experts *= 2;
    CHECK(weight_flops(&c) == weights + 6 * 2 * 5 * 12); // only the two routers grow
}

// ---------------------------------------------------------------------------------------------------------------------
// What must not change the result

static void poison(Run *run) {
    const Arena *arena = &model_of(run)->arena;
    for (const Buffer *b = arena->buffers.at; b < arena->buffers.at + arena->buffers.count; b++)
        if (b->use == FOR_ACTIVATIONS || b->use == FOR_SCRATCH) memset(b->at, 0xFF, b->bytes);
}

TEST(recompute_and_stale_memory_change_nothing) {
    for (size_t i = 0; i < NUM_VARIANTS; i++) {
        Run *plain = small_run(variant_flags(i));
        Run *poisoned = small_run(variant_flags(i));
        Run *redone = small_run(text("%s --recompute", variant_flags(i)).s);
        CHECK(redone->setup.memory.bytes[FOR_ACTIVATIONS] < plain->setup.memory.bytes[FOR_ACTIVATIONS]);
        for (size_t number = 1; number <= 2; number++) {
            poison(poisoned);
            poison(redone);
            step(plain, number);
            step(poisoned, number);
            step(redone, number);
        }
        check_same_totals(accumulate(redone), accumulate(plain), &plain->setup.plan.config, 0);
        check_same_state(redone, plain, GRADIENTS, 0);
        check_same_state(redone, plain, WEIGHTS, 0);
        check_same_state(poisoned, plain, WEIGHTS, 0);
    }
}

TEST(same_bits_on_any_threads) {
    const char *flags =
        "--family glm4_moe --dim 20 --experts 6 --top-k 4 --expert-dim 70 --seq-len 135 --batch 2 --vocab 900";
    Run *first = NULL;
    for (size_t repeat = 0; repeat < 20; repeat++) {
        use_threads(repeat == 19 ? 64 : 1 + repeat % 7);
        Run *run = small_run(flags);
        step(run, 1);
        if (!first) first = run;
        check_same_state(run, first, ADAM_M, 0);
        check_same_state(run, first, WEIGHTS, 0);
    }
}

// The balancing loss is taken per sequence, so it too is the same however the batch is split.
TEST(micro_batches) {
    for (size_t i = 0; i < NUM_VARIANTS; i++) {
        Run *whole = small_run(variant_flags(i));
        Totals totals = accumulate(whole);
        for (size_t size = 1; size <= 3; size++) {
            Run *parts = small_run(text("%s --micro-batch %zu", variant_flags(i), size).s);
            check_same_totals(accumulate(parts), totals, &whole->setup.plan.config, 1e-12);
            check_same_state(parts, whole, GRADIENTS, 2e-6);
        }
    }
}

TEST(equal_micro_batches_average_to_one) {
    Run *once = small_run("--batch 1");
    Run *often = small_run("--batch 1");
    Totals want = accumulate(once);
    Totals sum = fresh_totals(often);
    Batch batch = sequences(often, 0, 1);
    batch.token_weight /= 512;
    batch.router_weight /= 512;
    for (size_t i = 0; i < 512; i++) {
        model_forward_and_loss(model_of(often), batch, &sum);
        model_backward(model_of(often), batch);
    }
    check_near("aux_loss", sum.aux_loss / 512, want.aux_loss, 1e-12);
    check_same_state(often, once, GRADIENTS, 512 * 0x1p-24); // each addition rounds once
}

TEST(idle_expert) {
    for (size_t idle = 0; idle < 5; idle += 2) {
        Run *run = small_run("--family glm4_moe --dense-layers 0");
        const Layer *l = &model_of(run)->layers[1];
        const size_t up = 2 * 7 * 12, down = 12 * 7;
        const float *dup = l->w.expert_up.grad + idle * up, *ddown = l->w.expert_down.grad + idle * down;
        l->w.router_bias.data[idle] = 10;
        accumulate(run);
        double *busy_up = widen(dup, up);
        double *busy_down = widen(ddown, down);
        CHECK(dot(dup, dup, up) > 0 && dot(ddown, ddown, down) > 0);

        l->w.router_bias.data[idle] = -10;
        CHECK(accumulate(run).load[5 + idle] == 0);
        check_close("an earlier micro-batch's dup", dup, busy_up, up, 0);
        check_close("an earlier micro-batch's ddown", ddown, busy_down, down, 0);
        step(run, 1);
        accumulate(run);
        CHECK(dot(dup, dup, up) == 0 && dot(ddown, ddown, down) == 0);
    }
}

TEST(initial_weights) {
    Run *run = bare_run(SMALL "--family glm4_moe --dim 64 --expert-dim 64 --layers 3");
    Run *other = bare_run(SMALL "--family glm4_moe --dim 64 --expert-dim 64 --layers 3");
    initialize_weights(run->device, 1);
    initialize_weights(other->device, 2);
    FOR_TENSORS(t, run->setup.plan.tensors) {
        const float *w = state_of(run, WEIGHTS, t);
        float *part = nans(2);
        initial_values(part, &run->setup.plan.config, t, 3, 2, 1);
        CHECK(same_bits(part, w + 3, 2));
        CHECK(!t->is_vector ? w[0] != state_of(other, WEIGHTS, t)[0] : w[0] == (t->init == ONES));
        for (size_t e = 1; e < t->count; e++) CHECK(!same_bits(w, w + e * t->size / t->count, 4));
        if (t->place == PER_EXPERT)
            check_near("variance", dot(w, w, t->size) / (double)t->size, 0.4 / 64 / (t->init == DEPTH_SCALED ? 6 : 1),
                       0.03);
    }
    const float *embedding = model_of(run)->w.embedding.data;
    check_near("the embedding's variance", dot(embedding, embedding, 19 * 64) / (19 * 64), 1, 0.15);
    const Layer *layers = model_of(run)->layers;
    CHECK(!same_bits(layers[1].w.expert_up.data, layers[2].w.expert_up.data, 4) &&
          !same_bits(layers[1].w.expert_up.data, layers[1].w.mlp_up.data, 4));
}

// ---------------------------------------------------------------------------------------------------------------------
// The router

// Routes N tokens that all have these logits.
static Routing route(const float *logits, const float *bias, size_t N, const Config *c) {
    size_t E = c->experts, K = c->top_k;
    Routing r = {.logits = nans(N * E),
                 .p = nans(N * E),
                 .lse = nans(N),
                 .ids = (int *)nans(N * K),
                 .gates = nans(N * K),
                 .counts = (int *)nans(E)};
    for (size_t n = 0; n < N; n++) memcpy(r.logits + n * E, logits, E * sizeof *logits);
    router_choose(r, bias, N, c);
    router_forward(r, 1, N, c);
    return r;
}

static double balance_of(Routing r, size_t N, const Config *c) {
    Totals totals = {0};
    router_losses(&totals, take(c->experts, sizeof(size_t)), nans(3 * N), r, 1, N, c);
    return totals.aux_loss / (double)N;
}

TEST(balancing_loss) {
    const float zero[6] = {0};
    for (int family = 0; family < NUM_FAMILIES; family++)
        for (size_t K = 1; K <= 6; K++) {
            Config c = router_config(family, 1, 6, K);
            check_near("with equal logits it", balance_of(route(zero, c.selection_bias ? zero : NULL, 5, &c), 5, &c), 1,
                       1e-6);
        }
    // Two layers that collapse onto opposite experts do not cancel: each scores 2, and so does their mean.
    Config c = router_config(family_named("olmoe"), 2, 2, 1);
    check_near("it",
               balance_of(route((float[]){30, -30}, NULL, 5, &c), 5, &c) +
                   balance_of(route((float[]){-30, 30}, NULL, 5, &c), 5, &c),
               2, 1e-6);
    // Nor can sigmoid scores hide by all being tiny.
    c = router_config(family_named("glm4_moe"), 1, 3, 1);
    check_near("it", balance_of(route((float[]){-50, -200, -200}, zero, 5, &c), 5, &c), 3, 1e-6);
    check_near("it", balance_of(route((float[]){-200, -300, -300}, zero, 5, &c), 5, &c), 3, 1e-6);
}

TEST(router_ties_and_extremes) {
    Config c = router_config(family_named("qwen3_moe"), 1, 4, 2);
    CHECK(same_bits(route((float[]){1, 1, 1, 1}, NULL, 1, &c).ids, (int[]){0, 1}, 2));
    CHECK(same_bits(route((float[]){1, 1 + 0x1p-23f, 1, 1 + 0x1p-22f}, NULL, 1, &c).ids, (int[]){3, 1}, 2));
    CHECK(same_bits(route((float[]){-300, 0, -250, -200}, NULL, 1, &c).ids, (int[]){1, 3}, 2));

    const float values[] = {NAN, INFINITY, -INFINITY, -50, -200, 0}, zero[4] = {0};
    for (size_t trial = 0; trial < 400; trial++) {
        c = router_config(trial % 2 ? family_named("glm4_moe") : family_named("mixtral"), 1, 4, 3);
        float logits[4];
        for (size_t e = 0; e < 4; e++) logits[e] = values[random_between(trial % 4 < 2 ? 0 : 3, 5)];
        Routing r = route(logits, trial % 2 ? zero : NULL, 1, &c);
        for (size_t k = 0; k < 3; k++) CHECK(r.ids[k] >= 0 && r.ids[k] < 4 && r.ids[k] != r.ids[(k + 1) % 3]);
        float *dz = nans(4);
        router_backward(dz, (float[]){1, 2, 3}, r, 1, 1, 1, 1, &c);
        CHECK(trial % 4 < 2 || isfinite(dot(r.gates, r.gates, 3) + dot(dz, dz, 4)));
    }
}

TEST(top_1_router_learns_from_the_text) {
    Run *run = small_run("--family olmoe --top-k 1 --aux-loss 0 --z-loss 0");
    accumulate(run);
    const float *g = model_of(run)->layers[0].w.router.grad;
    CHECK(dot(g, g, 5 * 12) > 1e-8f);
}

TEST(selection_bias) {
    Config c = router_config(family_named("glm4_moe"), 1, 4, 2);
    Routing r = route((float[]){2, 1, 0, -1}, (float[]){0, 0, 0, 5}, 1, &c);
    CHECK(same_bits(r.ids, (int[]){3, 0}, 2));
    check_near("its gate", r.gates[0], sigmoid(-1) / (sigmoid(-1) + sigmoid(2)), 1e-6);

    Run *run = bare_run(SMALL "--family glm4_moe");
    const size_t many = (size_t)1 << 33, load[] = {many + 1, many, many - 1, 0, 2 * many};
    update_selection_bias(run->device, load, 0.25f);
    CHECK(same_bits(model_of(run)->layers[1].w.router_bias.data, (float[]){-0.25f, 0, 0.25f, 0.25f, -0.25f}, 5));
}

// Of these four groups, the third has the best expert, the first the best pair, and the second is second in both.
TEST(group_limited_routing) {
    const float logits[] = {1.9f, 1.8f, 2, 1, 3, -9, 0, 0};
    Config c = router_config(family_named("deepseek_v2"), 1, 8, 3);
    c.expert_groups = 4;
    c.top_groups = 2;
    CHECK(same_bits(route(logits, NULL, 1, &c).ids, (int[]){4, 2, 3}, 3));
    c.router = SIGMOID_SCORES;
    CHECK(same_bits(route(logits, NULL, 1, &c).ids, (int[]){2, 0, 1}, 3));

    // A bias counts in the choice of groups too. Even a value below 0 beats those of a group that was left out.
    const float bias[] = {-9, -9, -9, -9, -2, -2, -2, -2};
    CHECK(same_bits(route(logits, bias, 1, &c).ids, (int[]){4, 6, 7}, 3));
}

// ---------------------------------------------------------------------------------------------------------------------
// The loop

TEST(schedules) {
    const char *flags = SMALL "--steps 110 --warmup 10 --decay-steps 20 --lr 1 --min-lr 0.2 --schedule constant";
    Options o = bare_run(flags)->options;
    CHECK(learning_rate(&o, 1) == 0.1 && learning_rate(&o, 10) == 1 && learning_rate(&o, 110) == 1);
    o.schedule = COSINE;
    check_near("half-way", learning_rate(&o, 60), 0.6, 1e-12);
    check_near("a quarter of the way", learning_rate(&o, 35), 0.6 + 0.4 * sqrt(0.5), 1e-12);
    CHECK(learning_rate(&o, 5) == 0.5 && learning_rate(&o, 110) == 0.2);
    o.schedule = WSD;
    check_near("the fall", learning_rate(&o, 105), 0.4, 1e-12);
    CHECK(learning_rate(&o, 90) == 1 && learning_rate(&o, 91) < 1 && learning_rate(&o, 110) == 0.2);
    o.decay_steps = 1000;
    check_near("a fall that is longer than the run", learning_rate(&o, 60), 0.6, 1e-12);
}

TEST(step_that_is_not_finite_changes_nothing) {
    succeed("cp \"$TEST_TEXT\" a.txt");
    const float faults[] = {NAN, INFINITY, 1e30f};
    for (size_t i = 0; i < LENGTH(faults); i++) {
        Run *runs[2];
        for (size_t r = 0; r < 2; r++) {
            Run *run = runs[r] = small_run("--family glm4_moe --vocab 257 --data a.txt");
            open_run_data(run);
            CHECK(train_step(run).finite);
        }
        model_of(runs[0])->layers[1].w.expert_down.grad[3] = faults[i];
        CHECK(!train_step(runs[0]).finite && runs[0]->progress.step == 1 && runs[0]->progress.position == 4);
        for (State s = WEIGHTS; s < NUM_STATES; s++)
            if (s != GRADIENTS) check_same_state(runs[0], runs[1], s, 0);
    }
}

int main(int argc, char **argv) {
    setvbuf(stdout, NULL, _IOLBF, 0); // or each fork would print again what was waiting
#ifndef OPEN_MPI
    puts("This build has no Open MPI, and so no tests that start ranks.");
#endif
    return run_tests(argc, argv);
}
