// Allocates the CPU model's buffers, and reads and writes its tensors. train_moe.c includes this below its types, whose
// comments say what each buffer is for.
#pragma once
#include "moe/base/base.h"
#include "moe/base/threads.h"
#include "moe/cpu/arena.h"
#include "moe/cpu/attention.h"
#include "moe/cpu/gemm.h"
#include "moe/cpu/muon.h"
#include "moe/cpu/parameter.h"
#include "moe/cpu/tensor_collectives.h"
#include "moe/model/backend.h"
#include "moe/model/config.h"
#include "moe/model/dispatch.h"
#include "moe/model/optimizer.h"
#include "moe/model/plan.h"
#include "moe/model/rope.h"
#include "moe/model/sharding.h"
#include "moe/model/tensors.h"

static Parameter *parameter_of(const Model *m, const Tensor *t) {
    const Parameters *all = t->place == OUTER ? &m->w : &m->layers[t->layer].w;
    return (Parameter *)all + t->field / sizeof(float *); // its fields are in the order of those of Weights
}

// Returns the address of element `first` of a tensor. This rank must hold it, or for a moment, own it.
static float *element(const Model *m, State state, const Tensor *t, size_t first) {
    const Placement *p = &m->plan->sharding.of[t->index];
    if (t->updater == FROZEN) return parameter_of(m, t)->data + (first - p->held.first);
    if (state == ADAM_V) return m->buckets[p->bucket][ADAM_V] + p->second_moment + (first - p->owned.first);
    size_t at = p->offset + first - p->held.first;
    if (state == ADAM_M) at -= own_shard(&m->plan->sharding.buckets[p->bucket]).first;
    return m->buckets[p->bucket][state] + at;
}

// Returns the part of a tensor that lies in this thread's share of this rank's shard.
static Slice thread_slice(const Model *m, const Tensor *t) {
    const Placement *p = &m->plan->sharding.of[t->index];
    Slice shard = own_shard(&m->plan->sharding.buckets[p->bucket]);
    Slice share = thread_share(shard.count);
    return tensor_slice_within(p, (Slice){.first = shard.first + share.first, .count = share.count});
}

static void *activation(Model *m, size_t elements) { return arena_take(&m->arena, FOR_ACTIVATIONS, elements); }
static void *scratch(Model *m, size_t elements) { return arena_take(&m->arena, FOR_SCRATCH, elements); }

// ---------------------------------------------------------------------------------------------------------------------
// Variant: the buffers of frozen tensors and adapters, Muon, latent attention, examples and expert parallelism

// A frozen tensor is in no bucket, and has neither a gradient nor moments.
static void allocate_frozen(Model *m, const Tensor *t) {
    size_t count = local_slice(m->plan, WEIGHTS, t).count;
    if (t->stored_in_bf16) parameter_of(m, t)->bf16 = arena_take(&m->arena, FOR_WEIGHTS, ceil_div(count, 2));
    else parameter_of(m, t)->data = arena_take(&m->arena, FOR_WEIGHTS, count);
    if (!t->has_adapter) return;

    const Tensor *a = t + LORA_A;
    const Tuning *tuning = &m->c->tuning;
    size_t rows = t->place == PER_EXPERT ? m->capacity.rows : m->plan->micro_batch * m->plan->seq_len;
    size_t width = a->size / a->count / a->cols;
    m->adapters[t->index] = (Adapter){.of_b = t + LORA_B,
                                      .rank = tuning->lora_rank,
                                      .width = width,
                                      .scale = (float)(tuning->lora_alpha / (double)tuning->lora_rank),
                                      .t = activation(m, rows * width),
                                      .u = activation(m, m->plan->train ? rows * width : 0)};
    parameter_of(m, t)->adapter = &m->adapters[t->index];
}

static void point_adapter(Adapter *adapter, Role role, const float *data, float *grad) {
    if (role == LORA_A) {
        adapter->a = data;
        adapter->da = grad;
    } else {
        adapter->b = data;
        adapter->db = grad;
    }
}

static void allocate_muon_scratch(Model *m) {
    const MuonScratchSize muon = muon_scratch_size(m->plan);
    m->s.muon = (MuonScratch){.x = scratch(m, muon.elements),
                              .gram = scratch(m, muon.grams),
                              .square = scratch(m, muon.grams),
                              .offsets = scratch(m, muon.matrices ? muon.matrices + 1 : 0),
                              .bf16 = m->plan->bf16_products};
}

static void allocate_latents(Model *m, Layer *l, size_t N) {
    l->q_latent = activation(m, N * m->c->q_rank);
    l->q_normed = activation(m, N * m->c->q_rank);
    l->kv_latent = activation(m, N * (m->c->kv_rank + m->c->rope_dim));
    l->kv_normed = activation(m, N * m->c->kv_rank);
}

static size_t widest_latent(const Config *c) { return max_size(c->q_rank, c->kv_rank + c->rope_dim); }

static void allocate_latent_scratch(Model *m, size_t N) {
    m->s.latent_q = scratch(m, N * q_width(m->c));
    m->s.expanded = scratch(m, N * expanded_width(m->c));
    if (!m->plan->train) return;
    m->s.dlatent = scratch(m, N * widest_latent(m->c));
    m->s.dlatent_normed = scratch(m, N * widest_latent(m->c));
}

static void allocate_counted_scratch(Model *m, size_t N) {
    m->s.counted = scratch(m, N);
    m->s.counted_targets = scratch(m, N);
    m->s.counted_x = scratch(m, N * m->c->dim);
    m->s.counted_dx = scratch(m, N * m->c->dim);
}

static void allocate_exchanged_rows(Model *m, Layer *l, size_t N) {
    size_t E = m->c->experts, K = m->c->top_k, F = m->capacity.fan_out, ep = m->plan->layout.ep;
    for (size_t chunk = 0; chunk < EXCHANGE_CHUNKS; chunk++) {
        l->received_rows[chunk] = l->rows;
        l->received_rows[chunk].offsets = activation(m, E / ep + 1);
        l->received_rows[chunk].of_slot = activation(m, m->capacity.received * K);
    }
    l->by_rank = (Rows){.experts = destination_count(ep),
                        .offsets = activation(m, destination_count(ep) + 1),
                        .token = activation(m, N * F),
                        .of_slot = activation(m, N * F)};
    l->received_x = activation(m, m->capacity.received * m->c->dim);
}

static TokenBuffers allocate_token_buffers(Model *m, size_t tokens) {
    size_t C = m->c->dim, K = m->c->top_k;
    return (TokenBuffers){.x = scratch(m, tokens * C), .gates = scratch(m, tokens * K), .ids = scratch(m, tokens * K)};
}

static void allocate_exchange_scratch(Model *m, size_t N) {
    size_t sent_tokens = N * m->capacity.fan_out;
    m->s.destinations = scratch(m, sent_tokens);
    m->s.own_ids = scratch(m, N * m->c->top_k);
    m->s.sent = allocate_token_buffers(m, sent_tokens);
    m->s.received = allocate_token_buffers(m, m->capacity.received);
    if (!m->plan->train) return;
    m->s.sent_dout = scratch(m, sent_tokens * m->c->dim);
    m->s.received_dout = scratch(m, m->capacity.received * m->c->dim);
}

// ---------------------------------------------------------------------------------------------------------------------
// The buffers of every model

// ZeRO-1's saving is here: weights and gradients take a whole bucket, but each moment takes only a shard.
static void allocate_buckets(Model *m) {
    const Plan *plan = m->plan;
    size_t largest_shard = 0;
    m->buckets = allocate(plan->sharding.bucket_count, sizeof *m->buckets);
    for (size_t i = 0; i < plan->sharding.bucket_count; i++) {
        const Bucket *b = &plan->sharding.buckets[i];
        m->buckets[i][WEIGHTS] = arena_take(&m->arena, FOR_WEIGHTS, bucket_size(b));
        if (!plan->train) continue;
        m->buckets[i][GRADIENTS] = arena_take(&m->arena, FOR_GRADIENTS, bucket_size(b));
        m->buckets[i][ADAM_M] = arena_take(&m->arena, FOR_OPTIMIZER, b->shard);
        m->buckets[i][ADAM_V] = arena_take(&m->arena, FOR_OPTIMIZER, b->second_moments);
        largest_shard = max_size(largest_shard, b->shard);
    }
    m->s.squares = scratch(m, ceil_div(largest_shard, NORM_CHUNK));
    m->s.reduced = scratch(m, plan->layout.ranks > 1 ? min_size(largest_shard, REDUCE_CHUNK) : 0);
}

// Points each Parameter and Adapter, in the model and in its layers, at its tensor's place in its bucket.
static void point_into_buckets(Model *m) {
    FOR_TENSORS(t, m->plan->tensors) {
        Parameter *w = parameter_of(m, t);
        if (t->role == BASE) w->multiplies_in_bf16 = m->plan->bf16_products && t->precision == IN_BF16;
        if (t->updater == FROZEN) continue;
        size_t first = local_slice(m->plan, WEIGHTS, t).first;
        float *data = element(m, WEIGHTS, t, first);
        float *grad = m->plan->train ? element(m, GRADIENTS, t, first) : NULL;
        if (t->role == BASE) {
            w->data = data;
            w->grad = grad;
        } else {
            point_adapter(&m->adapters[t->index - t->role], t->role, data, grad);
        }
    }
    if (m->c->tie_embeddings) m->w.head = m->w.embedding;
}

// Allocates an MoE layer's activations, except those that layers never share.
static void allocate_routed(Model *m, Layer *l, size_t B, size_t N) {
    size_t E = m->c->experts, K = m->c->top_k, R = m->capacity.rows;
    size_t ep = m->plan->layout.ep;
    l->routing = (Routing){.logits = activation(m, N * E),
                           .p = activation(m, N * E),
                           .lse = activation(m, N),
                           .gates = activation(m, N * K),
                           .counts = activation(m, B * E)};
    l->rows = (Rows){.experts = E / ep,
                     .offsets = activation(m, E / ep + 1),
                     .token = activation(m, R),
                     .gate = activation(m, R),
                     .of_slot = activation(m, N * K)};
    l->expert_h = activation(m, R * 2 * m->c->expert_dim);
    if (ep > 1) allocate_exchanged_rows(m, l, N);
}

static void allocate_activations(Model *m) {
    const Config *c = m->c;
    size_t B = m->plan->micro_batch, N = B * m->plan->seq_len, C = c->dim;
    size_t ep = m->plan->layout.ep;
    bool share = m->plan->recompute || !m->plan->train; // all layers use the first one's buffers
    for (size_t i = 0; i < c->layers; i++) {
        Layer *l = &m->layers[i];
        if (share && i > 0) {
            *l = m->layers[0];
        } else {
            l->attn_in = activation(m, N * C);
            l->qkv = activation(m, N * qkv_width(c));
            l->rotated = activation(m, N * qkv_width(c));
            l->attended = activation(m, N * attended_width(c));
            l->lse = activation(m, N * c->heads);
            l->middle = activation(m, N * C);
            l->mlp_in = activation(m, N * C);
            l->mlp_h = activation(m, N * 2 * (share ? widest_mlp(c) : mlp_width(c, i)));
            if (share || is_moe_layer(c, i)) allocate_routed(m, l, B, N);
            if (c->shared_gate) l->shared_gates = activation(m, N);
            if (c->kv_rank) allocate_latents(m, l, N);
        }
        if (m->plan->train || i == 0) l->x = activation(m, N * C);
        l->routing.ids = activation(m, N * c->top_k);
        l->routing.batch_counts = m->plan->balances_batch ? activation(m, c->experts + 1) : NULL;
        l->traffic = activation(m, ep * destination_count(ep) * sizeof(Traffic) / sizeof(int));
    }
    m->x = activation(m, N * C);
    m->head_in = activation(m, N * C);
}

static void allocate_scratch(Model *m) {
    const Config *c = m->c;
    size_t N = m->plan->micro_batch * m->plan->seq_len, C = c->dim, K = c->top_k, R = m->capacity.rows;
    size_t hidden = max_size(R * c->expert_dim, N * widest_mlp(c)); // a and dh serve both kinds of MLP
    m->s.a = scratch(m, hidden);
    m->s.y = scratch(m, R * C);
    m->s.tiles = scratch(m, thread_count() * attention_scratch(qk_head_dim(c), v_head_dim(c)));
    m->s.logits = scratch(m, m->plan->only_samples ? 0 : min_size(N, HEAD_ROWS) * c->vocab);
    m->s.per_token = scratch(m, 3 * N);
    if (m->plan->layout.ep > 1) allocate_exchange_scratch(m, N);
    if (m->plan->masked) allocate_counted_scratch(m, N);
    if (c->kv_rank) allocate_latent_scratch(m, N);
    if (c->tuning.muon) allocate_muon_scratch(m);
    if (!m->plan->train) return;

    size_t shared_gates = c->shared_gate ? N : 0;
    m->dstream = scratch(m, N * C);
    m->dnormed = scratch(m, N * C);
    m->s.dh = scratch(m, 2 * hidden);
    m->s.dgate_parts = scratch(
        m, max_size(R * ceil_div(c->expert_dim, GEMM_COLUMNS), shared_gates * ceil_div(shared_width(c), GEMM_COLUMNS)));
    m->s.dgates = scratch(m, N * K);
    m->s.dlogits = scratch(m, N * c->experts);
    m->s.dattended = scratch(m, N * attended_width(c));
    m->s.dqkv = scratch(m, N * qkv_width(c));
    m->s.delta = scratch(m, N * c->heads);
    m->s.dkv = scratch(m, N * (q_width(c) + attended_width(c)));
    m->s.chunk_dw = scratch(m, ceil_div(N, CHUNK) * max_size(max_size(C, widest_latent(c)), qkv_width(c)));
    m->s.order = scratch(m, N);
    m->s.dshared_logits = scratch(m, shared_gates);
}

// ---------------------------------------------------------------------------------------------------------------------
// The Backend's functions for memory

// Measuring and creating share this code, so the estimate of memory is exact.
static Model *model_build(const Plan *plan, bool measure_only) {
    Model *m = allocate(1, sizeof *m);
    *m = (Model){.plan = plan, .c = &plan->config, .arena.measure_only = measure_only};
    m->layers = allocate(m->c->layers, sizeof *m->layers);
    m->capacity = exchange_capacity(m->c, plan->layout.ep, plan->micro_batch * plan->seq_len);
    allocate_activations(m);
    allocate_scratch(m);
    allocate_buckets(m);
    m->adapters = allocate(plan->tensors.count, sizeof *m->adapters);
    FOR_TENSORS(t, plan->tensors)
        if (t->updater == FROZEN) allocate_frozen(m, t);
    m->rope_table = arena_take(&m->arena, FOR_WEIGHTS, plan->seq_len * rotary_width(m->c));
    return m;
}

static void *model_create(const Plan *plan) {
    Model *m = model_build(plan, false);
    point_into_buckets(m);
    fill_rope_table(m->rope_table, plan->seq_len, m->c);
    return m;
}

static void model_destroy(void *model) {
    Model *m = model;
    arena_free(&m->arena);
    free(m->buckets);
    free(m->adapters);
    free(m->layers);
    free(m);
}

static Memory model_measure(const Plan *plan) {
    Model *m = model_build(plan, true);
    Memory memory = m->arena.memory;
    model_destroy(m);
    return memory;
}

static void model_allocate_cache(void *model, size_t tokens) {
    Model *m = model;
    for (size_t i = 0; i < m->c->layers; i++)
        m->layers[i].kv_cache = activation(m, tokens * (k_width(m->c) + v_width(m->c)));
}

static uint16_t *bf16_element(const Model *m, const Tensor *t, size_t first) {
    return parameter_of(m, t)->bf16 + (first - local_slice(m->plan, WEIGHTS, t).first);
}

static void model_read(void *model, State state, const Tensor *t, Slice slice, float *out) {
    if (t->stored_in_bf16) widen_bf16(out, bf16_element(model, t, slice.first), slice.count);
    else memcpy(out, element(model, state, t, slice.first), slice.count * sizeof *out);
}

static void model_write(void *model, State state, const Tensor *t, Slice slice, const float *values) {
    if (!t->stored_in_bf16) {
        memcpy(element(model, state, t, slice.first), values, slice.count * sizeof *values);
        return;
    }
    uint16_t *out = bf16_element(model, t, slice.first);
    for (size_t i = 0; i < slice.count; i++) out[i] = float_to_bf16(values[i]);
}
