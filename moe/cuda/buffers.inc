// Allocates the CUDA model's buffers, and moves values from and to the host. train_moe.cu includes this below its
// types, whose comments say what each buffer is for.
#pragma once
#include "moe/base/base.h"
#include "moe/cuda/arena.cuh"
#include "moe/cuda/attention_choice.cuh"
#include "moe/cuda/card.cuh"
#include "moe/cuda/gemm_choice.cuh"
#include "moe/cuda/lora.cuh"
#include "moe/cuda/sort.cuh"
#include "moe/model/backend.h"
#include "moe/model/config.h"
#include "moe/model/dispatch.h"
#include "moe/model/plan.h"
#include "moe/model/rope.h"
#include "moe/model/sharding.h"
#include "moe/model/tensors.h"
#include <vector>

// ---------------------------------------------------------------------------------------------------------------------
// Where things are

static Parameters *parameters_of(Model *m, const Tensor *t) {
    return t->place == OUTER ? static_cast<Parameters *>(m) : &m->layers[t->layer];
}

// Returns the address of an element in the whole fp32 copy, which only a tensor whose precision is IN_FP32 has.
static float *fp32_copy(Model *m, const Tensor *t, size_t first) {
    return *tensor_in(&parameters_of(m, t)->fp32, t) + first;
}

// Returns the address of element `first` of a tensor's master weights, gradients or moments. This rank must own that
// element, or for a gradient, hold it.
static float *element(Model *m, State state, const Tensor *t, size_t first) {
    const Placement &p = m->plan->sharding.of[t->index];
    if (t->updater == FROZEN && t->precision == IN_FP32) return fp32_copy(m, t, first);
    if (t->updater == FROZEN) return m->frozen[t->index].exact + (first - p.owned.first);
    size_t origin = state == GRADIENTS ? 0 : own_shard(&m->plan->sharding.buckets[p.bucket]).first;
    return m->buckets[p.bucket].states[state] + (p.offset + first - p.held.first - origin);
}

// Returns the address of the same element among the bf16 weights.
static bf16 *bf16_copy(Model *m, const Tensor *t, size_t first) {
    const Placement &p = m->plan->sharding.of[t->index];
    if (t->updater == FROZEN) return m->frozen[t->index].weights + (first - p.held.first);
    return m->buckets[p.bucket].weights + (p.offset + first - p.held.first);
}

// The experts' loads (MoE layers, E) follow the totals, so that one copy fetches both.
static size_t *loads(GpuTotals *totals) { return (size_t *)(totals + 1); }

// Returns the length of both together, in units of GpuTotals.
static size_t totals_length(const Config *c) {
    return 1 + ceil_div(moe_layers(c) * c->experts * sizeof(size_t), sizeof(GpuTotals));
}

// ---------------------------------------------------------------------------------------------------------------------
// Allocating

static size_t row_capacity(const Model *m) {
    return padded_rows(m->capacity.rows, m->c->experts / m->plan->layout.ep, row_alignment(m->plan->kernels.gemm));
}

// Allocates the partial sums of the gradient's squared norm. Our GEMMs can write those of the experts, unless their
// gradient has yet to be summed over ranks.
static void allocate_squares(Model *m) {
    const size_t C = m->c->dim, H = m->c->expert_dim;
    const size_t experts_per_rank = m->c->experts / m->plan->layout.ep;
    std::vector<size_t> firsts;
    for (size_t i = 0; i < m->buckets.size(); i++) {
        const Bucket *b = &m->plan->sharding.buckets[i];
        BucketBuffers &s = m->buckets[i];
        const bool of_experts = !s.tensors.empty() && IS_TENSOR(s.tensors[0], expert_up);
        s.squared_by_gemm = of_experts && b->group.size == 1 && m->plan->kernels.gemm != GEMM_CUBLAS;
        firsts.push_back(m->square_count);
        m->square_count += s.squared_by_gemm ? experts_per_rank * (count_patches(2 * H, C) + count_patches(C, H))
                                             : ceil_div(b->shard, NORM_CHUNK);
    }
    m->arena.take(m->squares, FOR_SCRATCH, m->square_count);
    for (size_t i = 0; m->squares && i < m->buckets.size(); i++) m->buckets[i].squares = m->squares + firsts[i];
}

static bool has_exact_copy(const Tensor *t) {
    return t->updater == FROZEN && t->precision == IN_BF16 && !t->stored_in_bf16;
}

static void allocate_frozen(Model *m, const Tensor *t) {
    const Placement &p = m->plan->sharding.of[t->index];
    m->arena.take(m->frozen[t->index].weights, FOR_WEIGHTS, p.held.count);
    m->arena.take(m->frozen[t->index].exact, FOR_WEIGHTS, has_exact_copy(t) ? p.owned.count : 0);
}

// Returns the adapter of tensor t, whose A and B are in its bucket.
static Adapter adapter_of(Model *m, const Tensor *t) {
    const Tuning &tuning = m->c->tuning;
    const Tensor *a = t + LORA_A;
    const Tensor *b = t + LORA_B;
    auto held = [&](const Tensor *of) { return local_slice(m->plan, WEIGHTS, of).first; };
    auto gradient = [&](const Tensor *of) { return m->plan->train ? element(m, GRADIENTS, of, held(of)) : nullptr; };
    Adapter lora = {.a = bf16_copy(m, a, held(a)),
                    .b = bf16_copy(m, b, held(b)),
                    .da = gradient(a),
                    .db = gradient(b),
                    .rank = tuning.lora_rank,
                    .scale = (float)(tuning.lora_alpha / (double)tuning.lora_rank),
                    .t = m->s.lora_t,
                    .u = IS_TENSOR(t, mlp_down) || IS_TENSOR(t, expert_down) ? m->s.lora_down_u : m->s.lora_u,
                    .of_experts = t->place == PER_EXPERT};
    for (const auto &part : b->parts)
        if (part.name) lora.rows[lora.parts++] = part.rows;
    return lora;
}

// ZeRO-1's saving is here: the bf16 weights and the gradients take a whole bucket, but the master weights and each
// moment take only a shard.
static void allocate_parameters(Model *m) {
    const Plan *plan = m->plan;
    Arena &arena = m->arena;
    m->buckets.resize(plan->sharding.bucket_count);
    m->frozen.resize(plan->tensors.count);
    for (size_t i = 0; i < m->buckets.size(); i++) {
        const Bucket *b = &plan->sharding.buckets[i];
        BucketBuffers &s = m->buckets[i];
        arena.take(s.weights, FOR_WEIGHTS, bucket_size(b));
        arena.take(s.states[WEIGHTS], FOR_WEIGHTS, b->shard);
        if (!plan->train) continue;
        arena.take(s.states[GRADIENTS], FOR_GRADIENTS, bucket_size(b));
        for (State moment : {ADAM_M, ADAM_V}) arena.take(s.states[moment], FOR_OPTIMIZER, b->shard);
    }
    arena.take(m->rope_table, FOR_WEIGHTS, plan->seq_len * rotary_width(m->c));

    FOR_TENSORS(t, plan->tensors) {
        Parameters *p = parameters_of(m, t);
        size_t first = local_slice(plan, WEIGHTS, t).first;
        if (t->updater == FROZEN) allocate_frozen(m, t);
        else m->buckets[plan->sharding.of[t->index].bucket].tensors.push_back(t);
        if (t->precision == IN_FP32) arena.take(*tensor_in(&p->fp32, t), FOR_WEIGHTS, t->size);
        if (IS_TENSOR(t, router))
            arena.take(m->layers[t->layer].router_parts, FOR_WEIGHTS,
                       WEIGHT_PARTS * round_up(m->c->experts, 8) * m->c->dim);
        if (arena.measure_only || t->role != BASE) continue;
        *(bf16 **)((char *)&p->w + t->field) = bf16_copy(m, t, first);
        if (plan->train && t->updater != FROZEN) *tensor_in(&p->dw, t) = element(m, GRADIENTS, t, first);
        if (t->has_adapter) ((Adapter *)&p->lora)[t->field / sizeof(float *)] = adapter_of(m, t);
    }
    if (m->c->tie_embeddings) {
        m->w.head = m->w.embedding;
        m->dw.head = m->dw.embedding;
    }
}

static void allocate_activations(Model *m) {
    const Config *c = m->c;
    const size_t B = m->plan->micro_batch, N = B * m->plan->seq_len, C = c->dim, E = c->experts, K = c->top_k;
    const size_t ep = m->plan->layout.ep;
    const size_t R = row_capacity(m);
    const size_t sent = ep > 1 ? N * m->capacity.fan_out : 0; // the most tokens that this rank sends
    const bool share = m->plan->recompute || !m->plan->train; // all layers use the first one's activations
    auto keep = [&](auto *&at, size_t count) { m->arena.take(at, FOR_ACTIVATIONS, count); };
    for (size_t i = 0; i < c->layers; i++) {
        Layer &l = m->layers[i];
        if (share && i > 0) {
            l = m->layers[0];
        } else {
            for (bf16 **stream : {&l.attn_in, &l.middle, &l.mlp_in}) keep(*stream, N * C);
            keep(l.qkv, N * qkv_width(c));
            l.rotated = l.qkv;
            if (c->qk_norm) keep(l.rotated, N * rotated_width(c));
            keep(l.attended, N * attended_width(c));
            keep(l.lse, B * c->heads * padded_length(m->plan->seq_len));
            keep(l.mlp_h, N * 2 * (share ? widest_mlp(c) : mlp_width(c, i)));
            keep(l.shared_gates, c->shared_gate ? N : 0);
            for (bf16 **latent : {&l.q_latent, &l.q_normed}) keep(*latent, N * c->q_rank);
            for (bf16 **latent : {&l.kv_latent, &l.kv_normed}) keep(*latent, N * c->kv_rank);
        }
        if (share ? i == 0 && E : is_moe_layer(c, i)) {
            l.rows.experts = E / ep;
            l.rows.alignment = row_alignment(m->plan->kernels.gemm);
            l.rows.capacity = R;
            l.by_rank.experts = ep;
            keep(l.rows.offsets, offsets_size(E / ep));
            keep(l.rows.of_slot, m->capacity.received * K);
            keep(l.rows.token, R);
            keep(l.rows.gate, R);
            keep(l.expert_h, R * 2 * c->expert_dim);
            keep(l.by_rank.offsets, offsets_size(ep));
            keep(l.by_rank.token, sent);
            keep(l.by_rank.of_slot, sent);
            keep(l.received_x, ep > 1 ? m->capacity.received * C : 0);
            m->arena.pin(l.rows.host_offsets, m->plan->kernels.gemm == GEMM_CUBLAS ? E / ep + 1 : 0);
        }
        if (m->plan->train || i == 0) keep(l.x, N * C);
        if (!is_moe_layer(c, i)) continue;
        Routing &r = l.routing;
        keep(r.logits, N * E);
        keep(r.lse, N);
        keep(r.ids, N * K);
        keep(r.gates, N * K);
        keep(r.counts, B * E);
        m->arena.pin(l.traffic, ep > 1 ? ep * ep : 0);
    }
    keep(m->inputs, N);
    keep(m->targets, N);
    keep(m->positions, m->plan->masked ? N : 0);
    keep(m->lengths, m->plan->masked ? B : 0);
    keep(m->x, N * C);
    keep(m->head_in, N * C);
}

static void allocate_scratch(Model *m) {
    const Config *c = m->c;
    const size_t B = m->plan->micro_batch;
    const size_t N = B * m->plan->seq_len;
    const size_t C = c->dim;
    const size_t K = c->top_k;
    const size_t R = row_capacity(m);
    const size_t ep = m->plan->layout.ep;
    const size_t sent = ep > 1 ? N * m->capacity.fan_out : 0;  // the most tokens that this rank sends
    const size_t received = ep > 1 ? m->capacity.received : 0; // and the most that it receives in one pass
    const size_t hidden = max_size(R * c->expert_dim, N * widest_mlp(c));
    const size_t pitch = round_up(c->experts, 8);
    const size_t larger_rank = max_size(c->q_rank, c->kv_rank);
    auto take = [&](auto *&at, size_t count) { m->arena.take(at, FOR_SCRATCH, count); };
    auto &s = m->s;
    take(m->totals, totals_length(c));
    const size_t params = max_size(m->plan->tensors.params, c->tuning.lora_rank ? m->plan->tensors.trained_params : 0);
    take(s.staging, max_size(min_size(SLICE_LIMIT, params), c->vocab));
    take(s.branch, N * C);
    take(s.a, hidden);
    take(s.y, R * C);
    take(s.copies, m->plan->kernels.gemm == GEMM_CUBLAS ? R * C : 0);
    take(s.partial_logits, N * WEIGHT_PARTS * pitch);
    take(m->router_terms, 2 * N);
    take(s.whole_terms, c->qk_norm == QK_NORM_WHOLE ? 2 * N : 0);
    take(s.sort, max_size(sort_scratch(max_size(N, received) * K), order_scratch(N)));
    m->head_chunk = head_rows(c->vocab, m->plan->roomy);
    take(s.logits, min_size(N, m->head_chunk) * round_up(c->vocab, 8));
    take(s.losses, N);

    take(s.latent_q, c->kv_rank ? N * q_width(c) : 0);
    take(s.expanded, c->kv_rank ? N * expanded_width(c) : 0);
    take(s.kr, N * c->rope_dim);
    take(s.latent, N * larger_rank);

    const size_t counted = m->plan->masked ? N : 0;
    const size_t thin = max_size(R, MAX_PARTS * N) * c->tuning.lora_rank; // the largest t or u of an adapter
    take(s.counted, counted);
    take(s.place_in_counted, counted);
    take(s.counted_x, counted * C);
    take(s.lora_t, thin);

    take(s.destinations, sent);
    take(s.traffic, ep > 1 ? ep * ep : 0);
    take(s.sent.x, sent * C);
    take(s.sent.gates, sent * K);
    take(s.sent.ids, sent * K);
    take(s.received.x, received * C);
    take(s.received.gates, received * K);
    take(s.received.ids, received * K);

    // The small plan of the check at start must take the same route as the real one.
    const Plan *real = m->plan->stands_for ? m->plan->stands_for : m->plan;
    const AttentionRoute route = m->plan->train ? attention_route(m->plan->kernels.attention, real) : RECOMPUTED_DS;
    m->attention = plan_attention(m->arena, route, c, B, m->plan->seq_len);

    if (!m->plan->train) return;
    const size_t gated_rows = c->shared_gate ? N : 0;
    const size_t widest_vector =
        max_size(max_size(C, larger_rank), c->qkv_bias ? qkv_width(c) : q_width(c) + k_width(c));
    take(s.sent_dout, sent * C);
    take(s.received_dout, received * C);
    take(m->dstream, N * C);
    take(m->dnormed, N * C);
    take(s.dh, 2 * hidden);
    take(s.dgate_parts, max_size(R * ceil_div(c->expert_dim, 32), gated_rows * ceil_div(shared_width(c), 32)));
    take(s.dshared_gates, gated_rows);
    take(s.counted_dx, counted * C);
    take(s.lora_u, thin);
    take(s.lora_down_u, thin);
    take(s.dlatent_normed, N * larger_rank);
    take(s.dgates, N * K);
    take(s.dlogits, N * GRADIENT_PARTS * pitch);
    take(s.partial_dw, GRADIENT_PARTS * pitch * C);
    take(s.dattended, N * attended_width(c));
    take(s.dqkv, N * qkv_width(c));
    take(s.delta, B * c->heads * padded_length(m->plan->seq_len));
    take(s.chunk_dw, ceil_div(N, CHUNK) * widest_vector);
}

// Returns the most ints that send_tokens stages for one sequence.
static size_t staged_length(const Plan *plan, size_t T) { return plan->masked ? 5 * T + 1 : 2 * T; }

static Model *model_build(const Plan *plan, bool measure_only) {
    Model *m = new Model();
    const Config *c = &plan->config;
    m->c = c;
    m->plan = plan;
    m->arena.measure_only = measure_only;
    m->layers.resize(c->layers);
    m->capacity = exchange_capacity(c, plan->layout.ep, plan->micro_batch * plan->seq_len);
    allocate_activations(m);
    allocate_scratch(m);
    allocate_parameters(m);
    if (plan->train) allocate_squares(m);
    m->host.capacity =
        max_size(plan->train ? plan->step_batch : 0, plan->micro_batch) * staged_length(plan, plan->seq_len);
    m->arena.pin(m->host.tokens, m->host.capacity);
    m->arena.pin(m->host.biases, c->layers * c->experts);
    m->arena.pin(m->host.totals, totals_length(c));
    return m;
}

static Memory model_measure(const Plan *plan) {
    Model *m = model_build(plan, true);
    Memory memory = m->arena.memory;
    delete m;
    return memory;
}

static void *model_create(const Plan *plan) {
    Watchdog watchdog("taking the GPU's memory");
    Model *m = model_build(plan, false);
    const Layer &l = m->layers[0];
    const Attention a = attention_of(l.attended, l.lse, l.rotated, l.qkv, plan->seq_len, m->c);
    if (plan->train) prepare_attention(m->attention, with_gradients(a, m->s.dqkv, m->s.delta, m->s.dattended, m->c));
    std::vector<float> rope_table(plan->seq_len * rotary_width(m->c));
    fill_rope_table(rope_table.data(), plan->seq_len, m->c);
    copy(m->rope_table, rope_table.data(), rope_table.size());
    zero(m->totals, totals_length(m->c));
    finish_work();
    return m;
}

static void model_allocate_cache(void *model, size_t tokens) {
    Model *m = (Model *)model;
    Watchdog watchdog("taking the GPU's memory");
    for (Layer &l : m->layers) m->arena.take(l.kv_cache, FOR_ACTIVATIONS, tokens * (k_width(m->c) + v_width(m->c)));
}

static void model_destroy(void *model) {
    Model *m = (Model *)model;
    Watchdog watchdog("freeing the GPU's memory");
    finish_work();
    host_wait(gpu.comm);
    free_attention(m->attention);
    m->arena.free_all();
    delete m;
}

// ---------------------------------------------------------------------------------------------------------------------
// To and from the host

// After this, the card has copied all the staged tokens.
static void wait_for_card(Model *m) {
    finish_work();
    m->host.staged = 0;
}

// The copy to the card is asynchronous. So a whole step's tokens are staged in pinned memory, and the host may run
// ahead of the card. This returns room there for `count` ints.
static int *stage(Model *m, size_t count) {
    m->host.staged += count;
    return m->host.tokens + m->host.staged - count;
}

// Lists the tokens that have a target, for counted_head_loss.
static void send_counted(Model *m, Batch batch) {
    const size_t N = batch.B * batch.T;
    int *counted = stage(m, N);
    int *targets = stage(m, N);
    int *places = stage(m, N);
    int count = 0;
    for (size_t n = 0; n < N; n++) {
        places[n] = batch.targets[n] == NO_TARGET ? -1 : count;
        if (batch.targets[n] == NO_TARGET) continue;
        counted[count] = (int)n;
        targets[count++] = batch.targets[n];
    }
    assert((size_t)count == m->work.targets);
    copy(m->s.counted, counted, count);
    copy(m->targets, targets, count);
    copy(m->s.place_in_counted, places, N);
}

static void send_tokens(Model *m, Batch batch) {
    const size_t N = batch.B * batch.T;
    if (m->host.staged + batch.B * staged_length(m->plan, batch.T) > m->host.capacity) wait_for_card(m);
    auto send = [&](int *to, const int *from, size_t count) {
        if (from) copy(to, (const int *)memcpy(stage(m, count), from, count * sizeof(int)), count);
    };
    m->work = batch_work(batch);
    send(m->inputs, batch.inputs, N);
    send(m->positions, batch.positions, N);
    send(m->lengths, batch.lengths, batch.B);
    if (m->plan->masked && batch.targets) send_counted(m, batch);
    else send(m->targets, batch.targets, N);
}

// Returns a batch that has been sent, with the card's copies in place of the host's positions and lengths.
static Batch on_card(const Model *m, Batch batch) {
    if (batch.positions) batch.positions = m->positions;
    if (batch.lengths) batch.lengths = m->lengths;
    return batch;
}

// Waits for the card, and moves what it has counted into the caller's totals.
static GpuTotals collect_totals(Model *m) {
    GpuTotals *totals = m->host.totals;
    copy(totals, m->totals, totals_length(m->c));
    zero(m->totals, totals_length(m->c));
    wait_for_card(m);
    if (Totals *t = m->host.caller_totals) {
        t->loss += totals->loss;
        t->aux_loss += totals->aux_loss;
        t->z_loss += totals->z_loss;
        for (size_t i = 0; i < moe_layers(m->c) * m->c->experts; i++) t->load[i] += loads(totals)[i];
    }
    m->host.caller_totals = nullptr;
    return *totals;
}

// A copy to pageable memory would block with no time limit, so this first calls wait_for_card, which has one.
static void read_floats(Model *m, float *out, const float *from, size_t count) {
    wait_for_card(m);
    copy(out, from, count);
    wait_for_card(m);
}

// The training loop reads and writes a selection bias in every step. Nothing else changes it, so the host keeps a copy,
// and need not wait for the card. Returns that copy, or null for any other tensor.
static float *host_bias(Model *m, State state, const Tensor *t) {
    return state == WEIGHTS && t->updater == LOAD_BALANCING ? m->host.biases + t->layer * m->c->experts : nullptr;
}

static __global__ void widen_kernel(float *out, const bf16 *x, size_t n) {
    if (size_t i = grid_thread(); i < n) out[i] = __bfloat162float(x[i]);
}

static void read_bf16(Model *m, const Tensor *t, Slice slice, float *out) {
    for (Slice rest = slice; rest.count;) {
        const Slice part = take_slice(&rest);
        launch(widen_kernel, ceil_div(part.count, BLOCK), BLOCK, m->s.staging, bf16_copy(m, t, part.first), part.count);
        read_floats(m, out + (part.first - slice.first), m->s.staging, part.count);
    }
}

static void model_read(void *model, State state, const Tensor *t, Slice slice, float *out) {
    Model *m = (Model *)model;
    if (const float *bias = host_bias(m, state, t)) memcpy(out, bias + slice.first, slice.count * sizeof *out);
    else if (t->stored_in_bf16) read_bf16(m, t, slice, out);
    else if (slice.count) read_floats(m, out, element(m, state, t, slice.first), slice.count);
}

static __global__ void round_kernel(bf16 *out, const float *x, size_t n) {
    if (size_t i = grid_thread(); i < n) out[i] = __float2bfloat16(x[i]);
}

static void model_write(void *model, State state, const Tensor *t, Slice slice, const float *values) {
    Model *m = (Model *)model;
    if (float *bias = host_bias(m, state, t)) {
        memcpy(bias + slice.first, values, slice.count * sizeof *values);
        copy(fp32_copy(m, t, slice.first), bias + slice.first, slice.count);
        return;
    }
    if (state != WEIGHTS) {
        copy(element(m, state, t, slice.first), values, slice.count);
        return;
    }

    // Weights go to the bf16 copy, to the fp32 copy if there is one, and to the master weights that this rank owns.
    if (IS_TENSOR(t, router)) m->layers[t->layer].is_split = false;
    for (Slice rest = slice; rest.count;) {
        const Slice part = take_slice(&rest);
        const Slice owned = intersect(part, owned_slice(m->plan, t));
        copy(m->s.staging, values + (part.first - slice.first), part.count);
        launch(round_kernel, ceil_div(part.count, BLOCK), BLOCK, bf16_copy(m, t, part.first), m->s.staging, part.count);
        if (t->precision == IN_FP32) copy(fp32_copy(m, t, part.first), m->s.staging, part.count);
        if (owned.count && (t->updater != FROZEN || has_exact_copy(t)))
            copy(element(m, WEIGHTS, t, owned.first), m->s.staging + (owned.first - part.first), owned.count);
    }
}
