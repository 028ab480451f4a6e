// The CUDA model, and a way in to each of its kernels for the tests in test_cuda_kernels.h.
#include "train_moe.cu" // NOLINT(bugprone-suspicious-include)

#include "dev/tests/cuda/cuda_kernels.h"
#include <functional>

// Buffers on the card for one call, each of exactly its size. Outputs go back to the host when it ends.
struct Buffers {
    Arena arena = {};
    std::vector<std::function<void()>> returns;

    template <class T> T *scratch(size_t count) {
        T *at;
        arena.take(at, FOR_SCRATCH, count);
        set_bytes(at, 0xFF, count); // as floats, these are NaNs
        return at;
    }

    template <class T, class Host> T *in(const Host *values, size_t count) {
        if (!values) return nullptr;
        std::vector<T> converted(values, values + count);
        T *at = scratch<T>(count);
        copy(at, converted.data(), count);
        return at;
    }

    template <class T, class Host> T *out(Host *values, size_t count) {
        T *at = in<T>(values, count);
        returns.push_back([=] {
            std::vector<T> got(count);
            copy(got.data(), at, count);
            finish_work();
            for (size_t i = 0; i < count; i++) values[i] = (Host)got[i];
        });
        return at;
    }

    ~Buffers() {
        finish_work();
        for (auto &give_back : returns) give_back();
        arena.free_all();
    }
};

void card_sort(CardRows rows, const int *ids, const float *gates, size_t N, size_t K, size_t E) {
    Buffers b;
    const size_t R = N * K;
    const Rows on_card = {.count = R,
                          .experts = E,
                          .offsets = b.out<int>(rows.offsets, offsets_size(E)),
                          .token = b.out<int>(rows.token, R),
                          .gate = b.out<float>(rows.gate, R),
                          .of_slot = b.out<int>(rows.of_slot, R)};
    sort_rows(on_card, b.scratch<int>(sort_scratch(R)), b.in<int>(ids, R), b.in<float>(gates, R), N, K);
}

void card_embedding(float *dw, bool add, const float *dout, const int *tokens, size_t N, size_t V, size_t C) {
    Buffers b;
    embedding_backward(b.out<float>(dw, V * C), add, b.scratch<float>(ceil_div(N, CHUNK) * C),
                       b.scratch<int>(order_scratch(N)), b.in<bf16>(dout, N * C), b.in<int>(tokens, N), N, V, C);
}

void card_rmsnorm(CardNorm t, size_t N, size_t K, size_t C, float eps) {
    Buffers b;
    bf16 *x = b.out<bf16>(t.x, N * C);
    bf16 *dout = b.in<bf16>(t.b, N * C);
    const float *w = b.in<float>(t.w, C);
    LazySum sum = {.a = b.in<bf16>(t.a, N * C),
                   .b = dout,
                   .rows = b.in<bf16>(t.y, N * K * C),
                   .of_slot = b.in<int>(t.of_slot, N * K),
                   .K = (int)K};
    rmsnorm_forward(b.out<bf16>(t.out, N * C), x, sum, w, N, C, eps);
    sum.a = dout;
    sum.b = nullptr;
    rmsnorm_backward(b.out<bf16>(t.dx, N * C), b.out<float>(t.dw, C), true, b.scratch<float>(ceil_div(N, CHUNK) * C),
                     sum, x, w, N, C, eps);
}

// out is (N, Q + KV) if there are gains w, and (N, W) if not.
void card_rope(float *out, float *dout, float *dw, const float *qkv, const float *w, size_t N, size_t T,
               const Config *c) {
    Buffers b;
    const size_t W = qkv_width(c), QK = q_width(c) + k_width(c);
    const size_t gains = qk_norm_width(c, q_width(c)) + qk_norm_width(c, k_width(c));
    std::vector<float> table(T * rotary_width(c));
    fill_rope_table(table.data(), T, c);
    const float *rope_table = b.in<float>(table.data(), table.size());
    const float *gain = b.in<float>(w, gains);
    if (!w) memcpy(out, qkv, N * W * sizeof *out);
    bf16 *rotated = b.out<bf16>(out, N * rotated_width(c));
    bf16 *x = w ? b.in<bf16>(qkv, N * W) : rotated;
    rope_forward(rotated, b.scratch<RowTerms>(2 * N), x, gain, rope_table, nullptr, N, T, c);
    rope_backward(b.out<bf16>(dout, N * W), b.out<float>(dw, gains), true, b.scratch<float>(ceil_div(N, CHUNK) * QK),
                  b.scratch<RowTerms>(2 * N), x, gain, rope_table, nullptr, N, T, c);
}

void card_attention(int route, float *out, float *dqkv, const float *dout, const float *qkv, const int *positions,
                    size_t B, size_t T, const Config *c) {
    Buffers b;
    const size_t N = B * T;
    const size_t rows = B * c->heads * padded_length(T);
    const bf16 *x = b.in<bf16>(qkv, N * qkv_width(c));
    const Attention forward = attention_of(b.out<bf16>(out, N * attended_width(c)), b.scratch<float>(rows), x, x, T, c,
                                           b.in<int>(positions, N));
    const Attention backward = with_gradients(forward, b.out<bf16>(dqkv, N * qkv_width(c)), b.scratch<float>(rows),
                                              b.in<bf16>(dout, N * attended_width(c)), c);
    AttentionPlan plan = plan_attention((AttentionRoute)route, c, route == RECOMPUTED_DS ? B : min_size(B, 2), T);
    plan.workspace = b.scratch<char>(plan.workspace_bytes);
    plan.capacity = B;
    prepare_attention(plan, backward);
    attention_forward(plan, forward, B, true);
    attention_backward(plan, backward, B);
    finish_work();
    free_attention(plan);
}

void card_bias(float *x, float *dbias, bool add, const float *bias, const float *dx, size_t N, size_t W) {
    Buffers b;
    bias_forward(b.out<bf16>(x, N * W), b.in<float>(bias, W), N, W);
    bias_backward(b.out<float>(dbias, W), add, b.scratch<float>(ceil_div(N, CHUNK) * W), b.in<bf16>(dx, N * W), N, W);
}

void card_multiply(float *x, double factor, size_t N, size_t C) {
    Buffers b;
    multiply(b.out<bf16>(x, N * C), factor, N, C);
}

void card_latent(float *qkv, CardLatent dparts, CardLatent parts, const float *dqkv, size_t N, const Config *c) {
    Buffers b;
    const size_t W = qkv_width(c);
    const RowGrid g(W);
    auto on_card = [&](CardLatent t) {
        return latent_parts(b.out<bf16>(t.q, N * q_width(c)), b.out<bf16>(t.expanded, N * expanded_width(c)),
                            b.out<bf16>(t.kr, N * c->rope_dim), c);
    };
    launch(latent_forward_kernel, g.blocks(N), g.threads, b.out<bf16>(qkv, N * W), on_card(parts), g);
    launch(latent_backward_kernel, g.blocks(N), g.threads, on_card(dparts), b.in<bf16>(dqkv, N * W), g);
}

void card_shared_gate(CardSharedGate t, bool add, size_t N, size_t C) {
    Buffers b;
    float *gates = b.out<float>(t.gates, N);
    const bf16 *x = b.in<bf16>(t.x, N * C);
    const float *w = b.in<float>(t.w, C);
    shared_gate_forward(gates, x, w, N, C);
    shared_gate_backward(b.out<bf16>(t.dx, N * C), b.out<float>(t.dw, C), add, b.scratch<float>(ceil_div(N, CHUNK) * C),
                         b.in<float>(t.dgates, N), gates, x, w, N, C);
}

void card_router(CardRouter t, float aux_weight, float z_weight, size_t B, size_t T, const Config *c) {
    double losses[sizeof(GpuTotals) / sizeof(double)] = {};
    {
        Buffers b;
        const size_t N = B * T, C = c->dim, E = c->experts, K = c->top_k;
        const Routing routing = {.logits = b.out<float>(t.logits, N * E),
                                 .lse = b.scratch<float2>(N),
                                 .ids = b.out<int>(t.ids, N * K),
                                 .gates = b.out<float>(t.gates, N * K),
                                 .counts = b.scratch<int>(B * E)};
        const Router r = router_of(routing, B, T, c);
        const bf16 *x = b.in<bf16>(t.x, N * C);
        bf16 *parts = b.scratch<bf16>(WEIGHT_PARTS * r.pitch * C);
        split_router(parts, b.in<float>(t.w, E * C), r, C);
        router_forward(r, b.scratch<float>(N * WEIGHT_PARTS * r.pitch), x, parts, b.in<float>(t.bias, E), C);
        router_losses((GpuTotals *)b.out<double>(losses, LENGTH(losses)), b.out<size_t>(t.totals->load, E),
                      b.scratch<float>(3 * N), r, 0, 1);
        router_backward(b.out<bf16>(t.dx, N * C), false, b.out<float>(t.dw, E * C), true,
                        b.scratch<bf16>(N * GRADIENT_PARTS * r.pitch), b.scratch<float>(GRADIENT_PARTS * r.pitch * C),
                        b.in<float>(t.dgates, N * K), r, aux_weight, z_weight, x, b.in<bf16>(t.w, E * C), C);
    }
    t.totals->aux_loss = losses[1];
    t.totals->z_loss = losses[2];
    t.totals->entropy = losses[3];
}

static __global__ void add_kernel(int *x, int amount, size_t n) {
    if (grid_thread() < n && x[grid_thread()] >= 0) x[grid_thread()] += amount;
}

void card_experts(CardExperts t, CardMethod how, size_t skip, size_t N, const Config *c) {
    Buffers b;
    const size_t C = c->dim, H = c->expert_dim, E = c->experts, K = c->top_k;
    const size_t slots = N * K;
    const size_t alignment = row_alignment(tilings[how.tiling].gemm);
    const size_t R = padded_rows(slots, E, alignment);
    Rows rows = {.count = slots,
                 .experts = E,
                 .offsets = b.scratch<int>(offsets_size(E)),
                 .token = b.scratch<int>(R),
                 .gate = b.scratch<float>(R),
                 .of_slot = b.scratch<int>(slots),
                 .host_offsets = nullptr,
                 .alignment = alignment,
                 .capacity = R};
    b.arena.pin(rows.host_offsets, how.tiling == CUBLAS_LOOP ? E + 1 : 0);
    set_bytes(rows.token, 0x7F, R); // -1 would pass for padding
    sort_rows(rows, b.scratch<int>(sort_scratch(slots)), b.in<int>(t.ids, slots), b.in<float>(t.gates, slots), N, K);
    if (rows.host_offsets) rows.count = rows.host_offsets[E];

    bf16 *x = b.scratch<bf16>((skip + 2 * N) * C);
    bf16 *dout = x + N * C;
    bf16 *y = b.scratch<bf16>(R * C);
    copy(x + skip * C, b.in<bf16>(t.x, N * C), N * C);
    copy(dout + skip * C, b.in<bf16>(t.dout, N * C), N * C);
    launch(add_kernel, ceil_div(R, BLOCK), BLOCK, rows.token, skip, R);
    Experts e = {.rows = rows,
                 .up = b.in<bf16>(t.up, E * 2 * H * C),
                 .down = b.in<bf16>(t.down, E * C * H),
                 .C = (int)C,
                 .H = (int)H,
                 .h = b.scratch<bf16>(R * 2 * H),
                 .a = b.scratch<bf16>(R * H),
                 .dh = b.scratch<bf16>(R * 2 * H),
                 .dgate_parts = b.scratch<float>(R * ceil_div(H, 32)),
                 .copies = b.scratch<bf16>(R * C)};
    for (Tiling &tiling : e.kernels.tiling) tiling = how.tiling;
    e.max_blocks = how.blocks;
    e.scale = (float)c->residual_scale;

    experts_up(e, x);
    experts_down(y, e);
    combine(b.out<bf16>(t.out, N * C), sum_of_rows(y, rows, K), N, C);
    e.a = b.scratch<bf16>(R * H); // backward must not rely on the forward pass's a
    experts_backward_input(y, dout, e);
    combine(b.out<bf16>(t.dx, N * C), sum_of_rows(y, rows, K), N, C);
    experts_backward_gates(b.out<float>(t.dgates, slots), e, slots);
    const size_t of_up = E * count_patches(2 * H, C);
    const size_t patches = of_up + E * count_patches(C, H);
    float *squares = b.scratch<float>(patches);
    const Gradient dup = {.at = b.out<float>(t.dup, E * 2 * H * C), .add = how.add, .squares = squares};
    const Gradient ddown = {.at = b.out<float>(t.ddown, E * C * H), .add = how.add, .squares = squares + of_up};
    experts_backward_weights(dup, ddown, dout, x, e);
    add_to_total(b.out<double>(t.squares, 1), squares, patches);
}

double card_head(float *dx, float *dw, bool add, const float *x, const float *w, const int *targets, float weight,
                 size_t N, size_t V, size_t C) {
    double loss = 0;
    {
        Buffers b;
        const size_t chunk = head_rows(V, false);
        head_loss(b.out<double>(&loss, 1), b.out<bf16>(dx, N * C), b.out<float>(dw, V * C), add,
                  b.scratch<bf16>(min_size(N, chunk) * round_up(V, 8)), b.scratch<float>(N), b.in<bf16>(x, N * C),
                  b.in<bf16>(w, V * C), b.in<int>(targets, N), weight, true, chunk, N, V, C);
    }
    return loss;
}

void card_adamw(float *w, float *rounded, float *gradient, float *m, float *v, size_t n, AdamRates a) {
    Buffers b;
    launch(adamw_kernel, ceil_div(n, 8 * BLOCK), BLOCK, b.out<float>(w, n), b.out<bf16>(rounded, n), nullptr,
           b.out<float>(gradient, n), b.out<float>(m, n), b.out<float>(v, n), n, a);
}

void card_pretend_sms_and_l2(size_t sms, size_t l2) {
    gpu.card.sms = sms;
    gpu.card.l2 = l2;
}
