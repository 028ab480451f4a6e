// Allocates the CUDA model's buffers, and moves values from and to the host. train_moe.cu includes this below its
// types, whose comments say what each buffer is for. moe/model/gpu_buffers.h has their sizes.
#pragma once
#include "moe/base/base.h"
#include "moe/cuda/arena.cuh"
#include "moe/cuda/attention_choice.cuh"
#include "moe/cuda/card.cuh"
#include "moe/cuda/lora.cuh"
#include "moe/cuda/peer_copies.cuh"
#include "moe/model/backend.h"
#include "moe/model/config.h"
#include "moe/model/gpu_buffers.h"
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
    if (state == ADAM_V) return m->buckets[p.bucket].states[ADAM_V] + p.second_moment + (first - p.owned.first);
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

// ---------------------------------------------------------------------------------------------------------------------
// Allocating

template <size_t ELEMENT, class T, class Row> static void take_row(Model *m, T *&pointer, const Row &row) {
    static_assert(sizeof(T) == ELEMENT, "a row of moe/model/gpu_buffers.h has another type than its pointer");
    if (row.bytes) m->arena.take(pointer, row.use, row.bytes / ELEMENT);
}

// Allocates the buffers of a table, at the sizes in `list`. The pointer of one that is not present stays as it was.
#define TAKE_ROW(pointer, element, ...) take_row<element>(m, pointer, sizes.rows[row++]);
#define TAKE_BUFFERS(TABLE, list)      \
    do {                               \
        const BufferList sizes = list; \
        size_t row = 0;                \
        TABLE(TAKE_ROW)                \
    } while (0)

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

static void allocate_parameters(Model *m) {
    const Plan *plan = m->plan;
    m->buckets.resize(plan->sharding.bucket_count);
    m->frozen.resize(plan->tensors.count);
    m->square_count = count_squares(plan, m->buckets.size());
    for (size_t i = 0; i < m->buckets.size(); i++) {
        BucketBuffers &b = m->buckets[i];
        TAKE_BUFFERS(BUCKET_BUFFERS, bucket_buffers(plan, i));
        b.squared_by_gemm = is_squared_by_gemm(plan, i);
        if (m->squares) b.squares = m->squares + count_squares(plan, i);
    }

    FOR_TENSORS(t, plan->tensors) {
        Parameters *p = parameters_of(m, t);
        FrozenBuffers &frozen = m->frozen[t->index];
        float *&fp32 = *tensor_in(&p->fp32, t);
        TAKE_BUFFERS(TENSOR_BUFFERS, tensor_buffers(plan, t));
        if (t->updater != FROZEN) m->buckets[plan->sharding.of[t->index].bucket].tensors.push_back(t);
        if (t->role != BASE) continue;
        const size_t first = local_slice(plan, WEIGHTS, t).first;
        *(bf16 **)((char *)&p->w + t->field) = bf16_copy(m, t, first);
        if (plan->train && t->updater != FROZEN) *tensor_in(&p->dw, t) = element(m, GRADIENTS, t, first);
        if (t->has_adapter) ((Adapter *)&p->lora)[t->field / sizeof(float *)] = adapter_of(m, t);
    }
    if (m->c->tie_embeddings) {
        m->w.head = m->w.embedding;
        m->dw.head = m->dw.embedding;
    }
}

// A layer that shares the first one's activations starts as a copy of it, and then gets the buffers that are its own.
static void allocate_layer(Model *m, size_t i) {
    const Plan *plan = m->plan;
    const size_t ep = plan->layout.ep;
    Layer &l = m->layers[i];
    if (layers_share_activations(plan)) l = m->layers[0];
    TAKE_BUFFERS(LAYER_BUFFERS, layer_buffers(plan, i));
    if (!m->c->qk_norm) l.rotated = l.qkv;
    if (!is_moe_layer(m->c, i)) return;
    l.rows.experts = m->c->experts / ep;
    l.rows.alignment = row_alignment(plan->kernels.gemm);
    l.rows.capacity = row_sizes(plan).rows;
    l.by_rank.experts = destination_count(ep);
    const size_t runs = 1 + EXCHANGE_CHUNKS; // its own rows, and those of each pass
    m->arena.pin(l.rows.host_offsets, plan->kernels.gemm == GEMM_CUBLAS ? runs * (l.rows.experts + 1) : 0);
    m->arena.pin(l.traffic, ep > 1 ? ep * destination_count(ep) : 0);
}

// Under --exchange copy, the peers write straight into every buffer in which something arrives.
static void map_exchange_buffers(Model *m) {
    const ModelScratch &s = m->s;
    std::vector<void *> buffers = {s.received.gates, s.received.ids, s.sent.x, s.sent.gates};
    if (s.received_dout) buffers.push_back(s.received_dout);
    for (const Layer &l : m->layers)
        if (l.received_x && l.received_x != buffers.back()) buffers.push_back(l.received_x);
    const Text problem = map_peers(m->peers, m->plan->layout, buffers);
    if (*problem.s) die("%s; use --exchange nccl", problem.s);
}

// Returns the most ints that send_tokens stages for one sequence.
static size_t staged_length(const Plan *plan, size_t T) { return plan->masked ? 5 * T + 1 : 2 * T; }

static Model *model_build(const Plan *plan) {
    Model *m = new Model();
    const Config *c = &plan->config;
    m->c = c;
    m->plan = plan;
    m->layers.resize(c->layers);
    m->capacity = row_sizes(plan).capacity;
    m->head_chunk = head_rows(c->vocab, plan->roomy);
    m->attention = plan_attention(attention_route(plan), c, plan->micro_batch, plan->seq_len);
    ModelScratch &s = m->s;
    TAKE_BUFFERS(MODEL_BUFFERS, model_buffers(plan));
    for (size_t i = 0; i < c->layers; i++) allocate_layer(m, i);
    allocate_parameters(m);
    assert(m->arena.memory.total == gpu_memory(plan).total); // every buffer must be a row of a table

    m->host.capacity =
        max_size(plan->train ? plan->step_batch : 0, plan->micro_batch) * staged_length(plan, plan->seq_len);
    m->arena.pin(m->host.tokens, m->host.capacity);
    m->arena.pin(m->host.biases, c->layers * c->experts);
    m->arena.pin(m->host.totals, totals_length(c));
    return m;
}

static void *model_create(const Plan *plan) {
    Watchdog watchdog("taking the GPU's memory");
    Model *m = model_build(plan);
    const Layer &l = m->layers[0];
    const Attention a = attention_of(l.attended, l.lse, l.rotated, l.qkv, plan->seq_len, m->c);
    if (plan->train) prepare_attention(m->attention, with_gradients(a, m->s.dqkv, m->s.delta, m->s.dattended, m->c));
    std::vector<float> rope_table(plan->seq_len * rotary_width(m->c));
    fill_rope_table(rope_table.data(), plan->seq_len, m->c);
    copy(m->rope_table, rope_table.data(), rope_table.size());
    zero(m->totals, totals_length(m->c));
    finish_work();
    if (plan->kernels.exchange == EXCHANGE_COPY) map_exchange_buffers(m);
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
    unmap_peers(m->peers);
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
    if (batch.lengths) send_counted(m, batch);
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
        t->entropy += totals->entropy;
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
