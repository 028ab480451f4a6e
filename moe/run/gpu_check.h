// The GPU's self-check, which a run makes as it starts. A small model takes one training step on the GPUs of all ranks,
// and the same step on the CPU of each, and the results must agree. The model has the run's switches, heads, masks,
// frozen parts, adapters, optimiser, kernels and layout of ranks, so the step also uses each of the run's NCCL
// communicators.
#pragma once
#include "moe/base/base.h"
#include "moe/model/backend.h"
#include "moe/model/config.h"
#include "moe/model/optimizer.h"
#include "moe/model/plan.h"
#include "moe/model/sharding.h"
#include "moe/model/tensors.h"
#include "moe/ranks/collectives.h"

// Shrinks the run's model. The sizes are no multiples of a kernel's tile, so that the tiles' edges are tested. A
// sequence spans two blocks of attention, and dim is long enough to use every stage of a GEMM's pipeline.
static Plan small_plan(const Plan *run, Layout layout) {
    Config c = run->config;
    c.vocab = 67;
    c.layers = 2;
    c.kv_heads = c.kv_heads == c.heads ? 2 : 1; // grouped-query attention stays grouped
    c.heads = 2;
    c.dense_layers = c.experts ? min_size(c.dense_layers, 1) : 2;
    c.dense_dim = 72;
    c.top_k = min_size(c.top_k, 3);
    c.shared_experts = min_size(c.shared_experts, 1);
    if (c.shared_dim) c.shared_dim = 56;
    if (c.kv_rank) c.kv_rank = 40;
    if (c.q_rank) c.q_rank = 24;
    if (c.experts) {
        c.experts = round_up(6, run->layout.ep);
        c.expert_dim = 40;
    }
    if (c.expert_groups > 1) {
        c.expert_groups = 4;
        c.top_groups = 2;
        while (c.experts % c.expert_groups) c.experts += run->layout.ep;
    }
    c.routed_scale = fmin(c.routed_scale, 3); // more would drown the routing channels, which are described below
    c.tuning.lora_rank = min_size(c.tuning.lora_rank, 24);
    c.tuning.lora_alpha = 1.5 * (double)c.tuning.lora_rank;
    c.dim = 192 + round_up(c.experts + 1, 8);
    Plan plan = {.config = c,
                 .tensors = list_tensors(&c),
                 .layout = layout,
                 .micro_batch = 2,
                 .seq_len = 131,
                 .train = true,
                 .recompute = run->recompute,
                 .masked = run->trains_masked,
                 .trains_masked = run->trains_masked,
                 .balances_batch = run->balances_batch,
                 .aux_loss = 1,
                 .z_loss = 1,
                 .step_batch = 2,
                 .kernels = run->kernels,
                 .stands_for = run};
    plan.sharding = shard_tensors(&plan.tensors, c.layers, layout);
    return plan;
}

// ---------------------------------------------------------------------------------------------------------------------
// Weights with stable routing
//
// With random weights, bf16 rounding would now and then flip a token's choice of experts, and the two devices would
// then compute different things. So we reserve the first E channels of the residual stream as routing channels. The
// embedding fills them with the token's preference for each expert, no layer writes to them, and the router reads
// little else.

// Under group-limited routing, a token ranks the experts by taking one from each group in turn, starting at its
// favourite. So its best experts are in different groups, and the limit changes its choice. Any of the first places
// may then be the runner-up, so each has a wide margin over the next.
static float preference_among_groups(size_t expert, size_t favourite, const Config *c) {
    const size_t groups = c->expert_groups;
    const size_t size = c->experts / groups;
    const size_t group = (expert / size + groups - favourite / size) % groups;
    const size_t turn = (expert % size + size - favourite % size) % size;
    return fmaxf(2 - 0.5f * (float)(turn * groups + group), -2);
}

// A token prefers K consecutive experts, by a wide margin over the runner-up that follows them. The first of them is
// below `spread`. It is the smaller of two random draws, so that the experts' loads are uneven.
static float expert_preference(size_t token, size_t expert, size_t spread, const Config *c) {
    const size_t favourite = min_size(random_bits(1, token) % spread, random_bits(2, token) % spread);
    if (c->expert_groups > 1) return preference_among_groups(expert, favourite, c);
    const size_t place = (expert + c->experts - favourite) % c->experts;
    if (place < c->top_k) return 1 + 0.5f * (float)(c->top_k - place - 1) / (float)c->top_k;
    return place == c->top_k ? -0.5f : -2;
}

// Element i of a tensor.
static float stable_routing_weight(const Tensor *t, size_t i, size_t spread, const Config *c) {
    const size_t E = c->experts;
    const size_t row = i / t->cols;
    const size_t col = i % t->cols;
    const float normal = random_normal(t->index, i);
    const float scaled_by_fan_in = normal / sqrtf((float)t->cols);
    if (IS_TENSOR(t, router)) return (float)(row == col) + 0.03f * scaled_by_fan_in;

    // A large bias against the last expert, or the last group, sends its tokens to their runner-up, which shows that
    // the bias is applied.
    const size_t shunned = c->expert_groups > 1 ? E / c->expert_groups : 1;
    if (IS_TENSOR(t, router_bias)) return i >= E - shunned && c->top_k <= E - shunned ? -1 : 0;

    // An adapter's B is not zero, or its A would have no gradient. Like its base, it leaves the routing channels alone.
    if (t->role == LORA_B) {
        const bool writes_to_stream = (t - LORA_B)->init == DEPTH_SCALED;
        return writes_to_stream && row % c->dim < E ? 0 : 0.3f * scaled_by_fan_in / (float)fmax(c->residual_scale, 1);
    }

    // Granite's multipliers must not let the layers drown the routing channels.
    switch (t->init) {
    case UNIT_NORMAL: // the embedding
        return (col < E ? expert_preference(row, col, spread, c) : normal) / (float)c->embedding_scale;
    case DEPTH_SCALED: // the matrices that write to the residual stream
        return row % c->dim < E ? 0 : scaled_by_fan_in / (float)fmax(c->residual_scale, 1);
    case ONES: // the norms' gains; a tied head has large weights, so the final norm scales its input down
        return (row < E ? 1 : 1 + 0.1f * normal) * (t->place == OUTER && c->tie_embeddings ? 0.125f : 1);
    case ZEROS: // the biases of q, k and v
        return 0.3f * normal;
    default: return scaled_by_fan_in;
    }
}

static float round_to_bf16(float x) { return bf16_to_float(float_to_bf16(x)); }

// Gives the model those weights, with those that weight decay shrinks multiplied by `scale`. With `rounded`, the
// tensors that a GPU keeps in bf16 are rounded to it.
static void set_steady_weights(Device d, size_t spread, bool rounded, float scale) {
    FOR_TENSORS(t, d.plan->tensors) {
        const Slice held = local_slice(d.plan, WEIGHTS, t);
        const bool decays = t->decay && t->updater != FROZEN;
        float *w = allocate(held.count, sizeof *w);
        for (size_t i = 0; i < held.count; i++) {
            w[i] = stable_routing_weight(t, held.first + i, spread, &d.plan->config) * (decays ? scale : 1);
            if (rounded && t->precision == IN_BF16) w[i] = round_to_bf16(w[i]);
        }
        d.backend->write(d.model, WEIGHTS, t, held, w);
        free(w);
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// The step

// The two arrays have all the tensors end to end, but are filled in only where this rank owns the elements.
typedef struct {
    Totals totals;
    double squared_norm; // of the part of the gradient that this rank owns
    float *gradients;
    float *updates; // the weights after the step, minus those before it
} StepResult;

static void step_result_free(StepResult result) {
    free(result.totals.load);
    free(result.gradients);
    free(result.updates);
}

static size_t count_elements(const Plan *plan) {
    size_t count = 0;
    FOR_TENSORS(t, plan->tensors) count += t->size;
    return count;
}

// Copies the elements that this rank owns to their places in `all`, which has room for all the tensors end to end.
static void read_owned(float *all, Device d, State state) {
    FOR_TENSORS(t, d.plan->tensors) {
        const Slice owned = d.plan->sharding.of[t->index].owned;
        if (state == WEIGHTS || t->updater != FROZEN) d.backend->read(d.model, state, t, owned, all + owned.first);
        all += t->size;
    }
}

// Runs forward and backward on one short sequence of T tokens, which is the same on every rank.
static void train_on_short_batch(Device d, size_t T, float token_weight, bool last, Totals *totals) {
    int tokens[17];
    assert(T < LENGTH(tokens));
    for (size_t n = 0; n <= T; n++) tokens[n] = (int)(random_bits(5, n) % d.plan->config.vocab);
    const Batch batch = {.inputs = tokens,
                         .targets = tokens + 1,
                         .B = 1,
                         .T = T,
                         .train = true,
                         .token_weight = token_weight,
                         .router_weight = token_weight,
                         .last = last};
    d.backend->forward_and_loss(d.model, batch, totals);
    d.backend->backward(d.model, batch);
}

// Under a plan that is masked, each of the two sequences is three documents, whose ends fall inside attention's tiles.
// The second ends in padding, and every third token has no target.
static void mask_full_batch(int *inputs, int *targets, int *positions, int *lengths, const Plan *plan) {
    const size_t T = plan->seq_len;
    const size_t all_ends[2][3] = {{5, 70, T}, {40, 41, 100}};
    for (size_t b = 0; b < 2; b++) {
        const size_t *ends = all_ends[(b + plan->layout.rank) % 2];
        lengths[b] = (int)ends[2];
        for (size_t t = 0; t < T; t++) {
            const size_t start = t >= ends[2] ? t : t >= ends[1] ? ends[1] : t >= ends[0] ? ends[0] : 0;
            positions[b * T + t] = (int)(t - start);
            if (t >= ends[2]) inputs[b * T + t] = 0;
            if (t >= ends[2] || t % 3 == 0) targets[b * T + t] = NO_TARGET;
        }
    }
}

// Runs forward and backward on two sequences of full length, as a step's last micro-batch. Every rank takes the same
// two, which the odd ranks swap, so that the mean over all ranks equals what a single process gets.
static void train_on_full_batch(Device d, float token_weight, Totals *totals) {
    const size_t T = d.plan->seq_len;
    const size_t N = 2 * T;
    int *inputs = allocate(N, sizeof *inputs);
    int *targets = allocate(N, sizeof *targets);
    for (size_t n = 0; n < N; n++) {
        const size_t position = (n + d.plan->layout.rank * T) % N;
        inputs[n] = (int)(random_bits(3, position) % d.plan->config.vocab);
        targets[n] = (int)(random_bits(4, position) % d.plan->config.vocab);
    }
    int *positions = allocate(N, sizeof *positions);
    int lengths[2] = {0};
    if (d.plan->masked) mask_full_batch(inputs, targets, positions, lengths, d.plan);
    const Batch batch = {.inputs = inputs,
                         .targets = targets,
                         .B = 2,
                         .T = T,
                         .train = true,
                         .token_weight = token_weight,
                         .router_weight = token_weight,
                         .last = true,
                         .positions = d.plan->masked ? positions : NULL,
                         .lengths = d.plan->masked ? lengths : NULL};
    d.backend->forward_and_loss(d.model, batch, totals);
    d.backend->backward(d.model, batch);
    free(inputs);
    free(targets);
    free(positions);
}

// This step comes before the one that we compare, and sets two traps for it. It leaves gradients behind, which the next
// step must overwrite. And its update ignores them, and only halves the matrices through weight decay. They start out
// doubled, so the next step is wrong unless the updated weights have reached all ranks.
static void take_preparatory_step(Device d, bool rounded) {
    const Config *c = &d.plan->config;
    set_steady_weights(d, c->experts, rounded, 2);
    Totals ignored = {.load = allocate(c->layers * c->experts, sizeof(size_t))};
    train_on_short_batch(d, 16, 1, true, &ignored);
    d.backend->reduce_gradients(d.model);
    free(ignored.load);
    d.backend->optimizer_step(d.model, (Update){.step = 1, .lr = 1, .eps = 1, .weight_decay = 0.5, .clip_scale = 0});
}

// These few tokens give gradients of low rank, whose rounding errors Muon would magnify several hundred times. So once
// they have been read, it gets random gradients and moments in their place.
static void give_muon_full_rank(Device d) {
    FOR_TENSORS(t, d.plan->tensors) {
        const Slice owned = owned_slice(d.plan, t);
        float *values = allocate(owned.count, sizeof *values);
        for (State s = GRADIENTS; t->updater == MUON && owned.count && s <= ADAM_M; s++) {
            for (size_t i = 0; i < owned.count; i++)
                values[i] = random_normal(random_bits(t->index, s), owned.first + i);
            d.backend->write(d.model, s, t, owned, values);
        }
        free(values);
    }
}

// Builds a model, and returns the results of the step that we compare.
static StepResult take_checked_step(const Backend *backend, const Plan *plan, bool rounded) {
    const size_t all_experts = plan->config.layers * plan->config.experts;
    const size_t elements = count_elements(plan);
    StepResult result = {.totals = {.load = allocate(all_experts, sizeof(size_t))},
                         .gradients = allocate(elements, sizeof(float)),
                         .updates = allocate(elements, sizeof(float))};
    float *weights_before = allocate(elements, sizeof(float));
    const Device d = {.backend = backend, .plan = plan, .model = backend->create(plan)};
    take_preparatory_step(d, rounded);
    read_owned(weights_before, d, WEIGHTS);

    // The first micro-batch is a single token, so some experts get no rows and must still clear their old gradients.
    // That token counts 16 times, so that losing its gradient would show.
    const float token_weight = 1 / (float)(2 * plan->seq_len * plan->layout.ranks);
    train_on_short_batch(d, 1, 16 * token_weight, false, &result.totals);
    train_on_full_batch(d, token_weight, &result.totals);
    result.squared_norm = backend->reduce_gradients(d.model);
    read_owned(result.gradients, d, GRADIENTS);
    give_muon_full_rank(d);

    // With the usual tiny eps, AdamW would magnify the rounding errors of small gradients.
    const Update update = {.step = 2,
                           .lr = 10,
                           .beta1 = 0.9,
                           .beta2 = 0.95,
                           .eps = 0.1,
                           .weight_decay = 0.001,
                           .momentum = 0.5,
                           .clip_scale = 0.5};
    backend->optimizer_step(d.model, update);
    read_owned(result.updates, d, WEIGHTS);
    for (size_t i = 0; i < elements; i++) result.updates[i] -= weights_before[i];

    backend->destroy(d.model);
    free(weights_before);
    return result;
}

// ---------------------------------------------------------------------------------------------------------------------
// Comparing three results:
//   got       the GPU's
//   want      the CPU's, in fp32
//   rounded   the CPU's, with the matrices rounded to bf16
//
// How far bf16 moves a tensor's gradient depends on the tensor, so we measure that with `rounded`. A GPU rounds the
// activations and their gradients too, so it may be a few times as far off. Errors are relative, in the L2 norm.

static double bf16_tolerance(double rounded_error) { return fmax(4 * rounded_error, 0x1p-7); }

// In this check, only the GPU runs Muon's iteration in bf16. That moves torch.optim.Muon's update by up to 1.5%.
#define MUON_TOLERANCE 0x1p-5

// The squared norms of got - want, of rounded - want, and of want.
enum { GOT_ERROR, ROUNDED_ERROR, WANT_NORM, NUM_SQUARES };

static void add_errors(double squares[NUM_SQUARES], const float *got, const float *rounded, const float *want,
                       Slice slice) {
    for (size_t i = slice.first; i < slice.first + slice.count; i++) {
        squares[GOT_ERROR] += pow(got[i] - want[i], 2);
        squares[ROUNDED_ERROR] += pow(rounded[i] - want[i], 2);
        squares[WANT_NORM] += pow(want[i], 2);
    }
}

// This and the next describe a mismatch, or return "" if there is none.
static Text judge_errors(const double squares[NUM_SQUARES], const char *what, const Tensor *t) {
    const double error = sqrt(squares[GOT_ERROR] / squares[WANT_NORM]);
    const bool was_iterated = t->updater == MUON && equal(what, "update");
    const double allowed =
        was_iterated ? MUON_TOLERANCE : bf16_tolerance(sqrt(squares[ROUNDED_ERROR] / squares[WANT_NORM]));
    if (squares[GOT_ERROR] == 0 || error <= allowed) return text("%s", "");
    const char *role = t->role == LORA_A ? "LoRA's A for " : t->role == LORA_B ? "LoRA's B for " : "";
    return text("the %s of %s%s%s is off by %.2g of its size, where bf16 explains %.2g", what, role, t->name,
                t->place == OUTER ? "" : text(" in layer %zu", t->layer).s, error, allowed);
}

// For a sum over many elements, in which rounding errors mostly cancel.
static Text judge_sum(const char *what, double got, double want, double tolerance) {
    if (fabs(got - want) <= tolerance * fabs(want)) return text("%s", "");
    return text("the %s is %.5g, not %.5g", what, got, want);
}

// Compares each whole tensor, to which every rank contributes the part that it owns. It names the last tensor that is
// off, which is about where the backward pass first went wrong.
static Text judge_tensors(const char *what, const Plan *plan, const float *got, const float *rounded,
                          const float *want) {
    const Tensors *tensors = &plan->tensors;
    double(*squares)[NUM_SQUARES] = allocate(tensors->count, sizeof *squares);
    size_t start = 0;
    FOR_TENSORS(t, *tensors) {
        add_errors(squares[t->index], got + start, rounded + start, want + start, plan->sharding.of[t->index].owned);
        start += t->size;
    }
    if (plan->layout.ranks > 1) sum_words(squares, tensors->count * NUM_SQUARES, SUM_DOUBLES);

    Text mismatch = text("%s", "");
    FOR_TENSORS(t, *tensors) {
        const Text of_tensor = judge_errors(squares[t->index], what, t);
        if (*of_tensor.s) mismatch = of_tensor;
    }
    free(squares);
    return mismatch;
}

// Returns the first difference that bf16 does not explain, or "".
static Text compare_steps(const Plan *plan, StepResult got, StepResult rounded, StepResult want) {
    // The collectives come first, since the ranks may differ in what they find below.
    const Text gradients = judge_tensors("gradient", plan, got.gradients, rounded.gradients, want.gradients);
    const Text updates = judge_tensors("update", plan, got.updates, rounded.updates, want.updates);
    const double squared_norm = plan->layout.ranks > 1 ? sum_real(got.squared_norm) : got.squared_norm;

    const size_t load_bytes = plan->config.layers * plan->config.experts * sizeof *got.totals.load;
    if (memcmp(got.totals.load, want.totals.load, load_bytes) != 0) return text("the router chose other experts");
    const Text mismatches[] = {judge_sum("summed loss", got.totals.loss, want.totals.loss, 0x1p-9),
                               judge_sum("summed balancing loss", got.totals.aux_loss, want.totals.aux_loss, 0x1p-9),
                               judge_sum("summed z-loss", got.totals.z_loss, want.totals.z_loss, 0x1p-9),
                               judge_sum("summed entropy", got.totals.entropy, want.totals.entropy, 0x1p-9),
                               gradients,
                               updates,
                               judge_sum("gradient norm", sqrt(squared_norm), sqrt(want.squared_norm), 0x1p-7)};
    for (size_t i = 0; i < LENGTH(mismatches); i++)
        if (*mismatches[i].s) return mismatches[i];
    return text("%s", "");
}

// All ranks of the run's layout call this together. It returns what is wrong on this one, or "".
static Text check_gpu(const Backend *gpu, const Backend *cpu, const Plan *run) {
    Plan distributed = small_plan(run, run->layout);
    Plan in_fp32 = *run; // the CPU's frozen matrices are not rounded either, unless that is asked for
    in_fp32.config.tuning.keeps_bf16 = false;
    Plan single = small_plan(&in_fp32, (Layout){.ranks = 1, .rank = 0, .ep = 1});
    const StepResult got = take_checked_step(gpu, &distributed, false);
    const StepResult rounded = take_checked_step(cpu, &single, true);
    const StepResult want = take_checked_step(cpu, &single, false);
    const Text mismatch = compare_steps(&distributed, got, rounded, want);
    step_result_free(got);
    step_result_free(rounded);
    step_result_free(want);
    plan_free(&distributed);
    plan_free(&single);
    return mismatch;
}
