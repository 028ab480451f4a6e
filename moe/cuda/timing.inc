// Times one layer's experts, and its attention, on random values. moe/run/gpu_tuning.h chooses kernels by these times,
// and dev/bench/bench_experts.cu prints them. train_moe.cu includes this below its layers.
#pragma once
#include "moe/base/base.h"
#include "moe/cuda/arena.cuh"
#include "moe/cuda/attention_choice.cuh"
#include "moe/cuda/card.cuh"
#include "moe/cuda/gemm_choice.cuh"
#include "moe/cuda/sort.cuh"
#include "moe/model/config.h"
#include "moe/model/cuda_api.h"
#include "moe/model/kernel_choices.h"
#include "moe/model/plan.h"
#include <numeric>
#include <vector>

// ---------------------------------------------------------------------------------------------------------------------
// Values and the clock

// Fills x with random values. Zeros would draw less power, and so would run faster than real data does.
static __global__ void noise_kernel(bf16 *x, size_t n, float scale) {
    const size_t i = grid_thread();
    const uint32_t bits = (uint32_t)((i + 1) * 0x9E3779B97F4A7C15 >> 24) * 0x85EBCA6B;
    if (i < n) x[i] = __float2bfloat16((int)bits * 0x1p-31f * scale);
}

// Buffers for one benchmark. With measure_only, it only counts their bytes.
struct Workbench {
    Arena arena;

    explicit Workbench(bool measure_only) : arena{.measure_only = measure_only} {}
    Workbench(const Workbench &) = delete;
    ~Workbench() {
        finish_work();
        arena.free_all();
    }

    template <class T> T *zeros(size_t count) {
        T *at;
        arena.take(at, FOR_GRADIENTS, count); // the arena zeroes gradients
        return at;
    }

    bf16 *noise(size_t count, float scale) {
        bf16 *x = zeros<bf16>(count);
        if (x) launch(noise_kernel, ceil_div(count, BLOCK), BLOCK, x, count, scale);
        return x;
    }
};

// Runs work(0) to work(count - 1), `rounds` times over, and returns each one's best time in milliseconds. They are
// interleaved so that a change of the card's clock affects all alike. A slow card gets fewer rounds, so as to end soon
// after `seconds`. A kernel's first launch also loads it, so the caller should warm it up.
template <class Work> static std::vector<double> best_times(size_t count, size_t rounds, double seconds, Work work) {
    std::vector<double> best(count, INFINITY);
    std::vector<cudaEvent_t> events(count + 1);
    for (cudaEvent_t &event : events) CUDA(cudaEventCreate(&event));
    const double start = now();
    for (size_t round = 0; round < rounds && (round == 0 || now() - start < seconds); round++) {
        for (size_t i = 0; i <= count; i++) {
            CUDA(cudaEventRecord(events[i], gpu.compute));
            if (i < count) work(i);
        }
        for (cudaEvent_t event : events) {
            Watchdog watchdog("timing a kernel"); // each gets its own deadline
            CUDA(cudaEventSynchronize(event));
        }
        finish_work();
        for (size_t i = 0; i < count; i++) {
            float ms;
            CUDA(cudaEventElapsedTime(&ms, events[i], events[i + 1]));
            best[i] = fmin(best[i], ms);
        }
    }
    for (cudaEvent_t event : events) CUDA(cudaEventDestroy(event));
    return best;
}

// ---------------------------------------------------------------------------------------------------------------------
// The experts

// Adds up a hash of each word and its position. Integers add up to the same in any order.
static __global__ void checksum_kernel(unsigned *sum, const unsigned *words, size_t count) {
    unsigned own = 0;
    for (size_t i = grid_thread(); i < count; i += (size_t)gridDim.x * BLOCK)
        own += words[i] * (2 * (unsigned)i + 1) * 0x9E3779B1;
    own = lanes_sum(own);
    if (lane() == 0) atomicAdd(sum, own);
}

struct ExpertBench : Workbench {
    size_t N, K;
    Experts e;
    const bf16 *x, *dout;
    bf16 *y;
    float *dup, *ddown, *gates;
    int *ids, *sort;

    // Each of N tokens with C channels chooses K of E experts of width H.
    ExpertBench(GemmChoice gemm, size_t N, size_t C, size_t H, size_t E, size_t K, bool measure_only = false)
        : Workbench(measure_only), N(N), K(K) {
        const size_t alignment = row_alignment(gemm);
        const size_t R = padded_rows(N * K, E, alignment);
        const Rows rows = {.count = N * K,
                           .experts = E,
                           .offsets = zeros<int>(offsets_size(E)),
                           .token = zeros<int>(R),
                           .gate = zeros<float>(R),
                           .of_slot = zeros<int>(R),
                           .host_offsets = nullptr,
                           .alignment = alignment,
                           .capacity = R};
        e = {.rows = rows,
             .up = noise(E * 2 * H * C, 2 / sqrtf((float)C)),
             .down = noise(E * C * H, 2 / sqrtf((float)H)),
             .C = (int)C,
             .H = (int)H,
             .h = zeros<bf16>(R * 2 * H),
             .a = zeros<bf16>(R * H),
             .dh = zeros<bf16>(R * 2 * H),
             .dgate_parts = zeros<float>(R * ceil_div(H, 32)),
             .copies = zeros<bf16>(gemm == GEMM_CUBLAS ? R * C : 0)};
        arena.pin(e.rows.host_offsets, gemm == GEMM_CUBLAS ? E + 1 : 0);
        x = noise(N * C, 1);
        dout = noise(N * C, 1);
        y = zeros<bf16>(R * C);
        dup = zeros<float>(E * 2 * H * C);
        ddown = zeros<float>(E * C * H);
        gates = zeros<float>(N * K);
        ids = zeros<int>(N * K);
        sort = zeros<int>(sort_scratch(N * K));
    }

    // Each token takes K different experts at random, out of the first `among`.
    void route(size_t among) {
        std::vector<int> chosen, experts(among);
        std::iota(experts.begin(), experts.end(), 0);
        for (size_t slot = 0; slot < N * K; slot++) {
            const size_t k = slot % K;
            std::swap(experts[k], experts[k + random_bits(1, slot) % (among - k)]);
            chosen.push_back(experts[k]);
        }
        copy(ids, chosen.data(), N * K);
        copy(gates, std::vector<float>(N * K, 1 / (float)K).data(), N * K);
        sort_rows(e.rows, sort, ids, gates, N, K);
    }

    void run(Product product, Tiling tiling, bool add) {
        e.kernels.tiling[product] = tiling;
        if (product == UP) experts_up(e, x);
        if (product == DOWN) experts_down(y, e);
        if (product == DOWN_BACKWARD) experts_down_backward(dout, e);
        if (product == UP_BACKWARD) experts_up_backward(y, e);
        if (product == DOWN_WEIGHTS) experts_down_weights({.at = ddown, .add = add}, dout, e);
        if (product == UP_WEIGHTS) experts_up_weights({.at = dup, .add = add}, x, e);
    }

    // Runs all six products, and returns a checksum of four of the results. The other two are inputs to those four.
    unsigned checksum(Tiling tiling) {
        const size_t E = e.rows.experts, C = e.C, H = e.H;
        unsigned *on_card = zeros<unsigned>(1);
        unsigned sum;
        auto add = [&](const void *at, size_t bytes) {
            launch(checksum_kernel, min_size(ceil_div(bytes, 64 * BLOCK), 4096), BLOCK, on_card, (const unsigned *)at,
                   bytes / 4);
        };
        for (int product = 0; product < NUM_PRODUCTS; product++) {
            run((Product)product, tiling, false);
            if (product == DOWN || product == UP_BACKWARD) add(y, e.rows.capacity * C * sizeof *y);
            if (product == DOWN_WEIGHTS) add(ddown, E * C * H * sizeof *ddown);
            if (product == UP_WEIGHTS) add(dup, E * 2 * H * C * sizeof *dup);
            Watchdog watchdog("running a kernel");
            finish_work();
        }
        copy(&sum, on_card, 1);
        finish_work();
        return sum;
    }

    // Times each tiling of a kernel that fits the card. The products run in the order of a training step, so that each
    // finds in L2 what it would find there. First, all tilings must give the same bits. That would show a race which
    // appears only when the whole card is busy.
    ExpertTimes time(GemmChoice gemm, bool add, size_t rounds, double seconds) {
        std::vector<Tiling> timed;
        unsigned agreed = 0;
        for (int tiling = 0; tiling < NUM_TILINGS; tiling++) {
            if (tilings[tiling].gemm != gemm || !fits_card((Tiling)tiling)) continue;
            const unsigned sum = checksum((Tiling)tiling);
            if (!timed.empty() && sum != agreed)
                die("its tiles \"%s\" and \"%s\" give different results", tilings[timed[0]].name, tilings[tiling].name);
            agreed = sum;
            timed.push_back((Tiling)tiling);
        }
        auto work = [&](size_t i) { run((Product)(i % NUM_PRODUCTS), timed[i / NUM_PRODUCTS], add); };
        const std::vector<double> ms = best_times(timed.size() * NUM_PRODUCTS, rounds, seconds, work);
        ExpertTimes times = {};
        for (size_t i = 0; i < ms.size(); i++) times.ms[timed[i / NUM_PRODUCTS]][i % NUM_PRODUCTS] = ms[i];
        return times;
    }
};

// ---------------------------------------------------------------------------------------------------------------------
// Attention

struct AttentionBench : Workbench {
    size_t B;
    AttentionPlan plan;
    Attention forward, backward;

    AttentionBench(AttentionRoute route, const Config *c, size_t B, size_t T, bool measure_only = false)
        : Workbench(measure_only), B(B), plan(plan_attention(route, c, B, T)) {
        arena.take(plan.workspace, FOR_SCRATCH, plan.workspace_bytes);
        const size_t N = B * T;
        const size_t rows = B * c->heads * padded_length(T);
        const bf16 *qkv = noise(N * qkv_width(c), 2);
        const bf16 *rotated = c->qk_norm ? noise(N * rotated_width(c), 2) : qkv;
        forward = attention_of(zeros<bf16>(N * attended_width(c)), zeros<float>(rows), rotated, qkv, T, c);
        const bf16 *dout = noise(N * attended_width(c), 1);
        backward = with_gradients(forward, zeros<bf16>(N * qkv_width(c)), zeros<float>(rows), dout, c);
        if (!measure_only) prepare_attention(plan, backward);
    }
    ~AttentionBench() {
        finish_work();
        free_attention(plan);
    }

    void run(bool backward_pass) const {
        if (backward_pass) attention_backward(plan, backward, B);
        else attention_forward(plan, forward, B, true);
    }

    // Returns the milliseconds of the forward pass, and of the backward pass.
    std::vector<double> time(size_t rounds, double seconds) const {
        for (bool backward_pass : {false, true}) run(backward_pass);
        return best_times(2, rounds, seconds, [&](size_t i) { run(i == 1); });
    }
};

// One warp takes each row. `squares` (2, N) gets each row's squared norm of got - want, and then that of want.
static __global__ void difference_kernel(float *squares, const bf16 *got, const bf16 *want, size_t N, size_t pitch,
                                         int width) {
    const size_t n = grid_warp();
    if (n >= N) return;
    float2 sums = {};
    for (int c = 8 * lane(); c < width; c += 8 * WARP) {
        const Vec8 expected = load(want + n * pitch + c);
        const Vec8 error = load(got + n * pitch + c) - expected;
        sums.x += dot(error, error);
        sums.y += dot(expected, expected);
    }
    sums = lanes_sum(sums);
    squares[n] = sums.x;
    squares[N + n] = sums.y;
}

// Dies unless two routes, each of which has run, agree but for rounding. Rounding makes a relative error of a few parts
// in 2^8, in L2 norm.
static void compare_attention(const AttentionBench &got, AttentionBench &want, const Config *c) {
    const size_t N = got.B * got.forward.T;
    float *squares = want.zeros<float>(2 * N);
    auto compare = [&](const char *name, Heads<bf16> a, Heads<bf16> b, size_t width) {
        double *totals = want.zeros<double>(2);
        double sums[2];
        launch(difference_kernel, ceil_div(N, WARPS), BLOCK, squares, a.at, b.at, N, a.pitch, width);
        for (size_t i = 0; i < 2; i++) add_to_total(totals + i, squares + i * N, N);
        copy(sums, totals, 2);
        finish_work();
        const double error = sqrt(sums[0] / sums[1]);
        if (!(error <= 0x1p-5)) die("its %s differs from that of our kernels by %.2g of its size", name, error);
    };
    compare("output", got.forward.out, want.forward.out, attended_width(c));
    compare("dq", got.backward.dq, want.backward.dq, q_width(c));
    compare("dk", got.backward.dk, want.backward.dk, k_width(c));
    compare("dv", got.backward.dv, want.backward.dv, v_width(c));
}

// ---------------------------------------------------------------------------------------------------------------------
// At a run's shapes

constexpr size_t TUNING_ROUNDS = 3;
constexpr double TUNING_SECONDS = 0.4; // for each kernel

// Returns the run's micro-batch, or fewer sequences if that would take a slow card long or not fit in its free memory.
template <class Bytes> static size_t sequences_to_time(const Plan *plan, size_t flops_per_token, Bytes bytes) {
    const double most_flops = 4e12;
    auto is_too_large = [&](size_t B) {
        return (double)(B * plan->seq_len * flops_per_token) > most_flops || bytes(B) > gpu.card.free / 10 * 9;
    };
    size_t B = plan->micro_batch;
    while (B > 1 && is_too_large(B)) B = ceil_div(B, 2);
    return B;
}

// A rank gets as many rows under --ep as without it, for fewer experts. The times are scaled to the whole micro-batch.
static ExpertTimes time_experts(const Plan *plan) {
    const Config *c = &plan->config;
    const GemmChoice gemm = plan->kernels.gemm;
    const size_t E = c->experts / plan->layout.ep, K = min_size(c->top_k, E), C = c->dim, H = c->expert_dim;
    auto tokens = [&](size_t B) { return B * plan->seq_len * c->top_k / K; };
    const size_t B = sequences_to_time(plan, 18 * c->top_k * C * H, [&](size_t B) {
        return ExpertBench(gemm, tokens(B), C, H, E, K, true).arena.memory.total;
    });
    ExpertBench bench(gemm, tokens(B), C, H, E, K);
    bench.route(E);
    ExpertTimes times = bench.time(gemm, plan->step_batch > plan->micro_batch, TUNING_ROUNDS, TUNING_SECONDS);
    for (auto &row : times.ms)
        for (double &ms : row) ms *= (double)plan->micro_batch / (double)B;
    return times;
}

// cuDNN compiles other kernels for other shapes. So it is checked here, at the one shape that the run will give it,
// against our kernels, which every run checks against the CPU model.
static double time_attention(const Plan *plan) {
    const Config *c = &plan->config;
    const AttentionRoute route = attention_route(plan);
    auto bytes = [&](size_t B) { return AttentionBench(route, c, B, plan->seq_len, true).arena.memory.total; };
    const size_t B = route == BY_CUDNN ? sequences_per_call(route, c, plan->micro_batch, plan->seq_len)
                                       : sequences_to_time(plan, attention_flops(c, plan->seq_len) / c->layers, bytes);
    const AttentionBench bench(route, c, B, plan->seq_len);
    const std::vector<double> ms = bench.time(TUNING_ROUNDS, TUNING_SECONDS);
    if (route == BY_CUDNN) {
        AttentionBench ours(RECOMPUTED_DS, c, B, plan->seq_len);
        for (bool backward_pass : {false, true}) ours.run(backward_pass);
        compare_attention(bench, ours, c);
    }
    return (ms[0] + ms[1]) * (double)plan->micro_batch / (double)B;
}
