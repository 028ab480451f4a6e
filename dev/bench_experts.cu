// Times the six products of the expert block, under balanced and collapsed loads.
//   bench_experts KERNEL TOKENS DIM EXPERT_DIM EXPERTS TOP_K REPEATS
// prints a line of JSON for each load and method, with the median milliseconds of each product. KERNEL is one of
//   mma     each of its tile shapes, and cuBLAS an expert at a time
//   wgmma   each of its shapes and counts of stages, and cuBLAS's batched GEMM of equal FLOPs
//   once    no timing, for dev/roofline.py: each product runs once, with the tiles that --gemm wgmma chooses, on
//           1 / REPEATS of the tokens and of the experts
#include "../train_moe.cu" // NOLINT(bugprone-suspicious-include)

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>

// Zeros would draw less power, and so run faster than real data does.
static __global__ void noise_kernel(bf16 *x, size_t n, float scale) {
    const size_t i = grid_thread();
    const uint32_t bits = (uint32_t)((i + 1) * 0x9E3779B97F4A7C15 >> 24) * 0x85EBCA6B;
    if (i < n) x[i] = __float2bfloat16((int)bits * 0x1p-31f * scale);
}

static Arena arena;

template <class T> static T *room(size_t count) {
    T *at;
    return arena.take(at, FOR_GRADIENTS, count), at;
}

static bf16 *noise(size_t count, float scale) {
    bf16 *x = room<bf16>(count);
    return launch(noise_kernel, ceil_div(count, BLOCK), BLOCK, x, count, scale), x;
}

// Each token takes K different experts out of the first `among`.
static std::vector<int> choices(size_t N, size_t K, size_t among) {
    std::vector<int> ids, experts(among);
    std::iota(experts.begin(), experts.end(), 0);
    for (size_t slot = 0; slot < N * K; slot++) {
        size_t k = slot % K;
        std::swap(experts[k], experts[k + random_bits(1, slot) % (among - k)]);
        ids.push_back(experts[k]);
    }
    return ids;
}

static double median_ms(const std::function<void()> &work, size_t repeats) {
    std::vector<float> times(repeats);
    std::vector<cudaEvent_t> events(repeats + 1);
    work();
    for (size_t i = 0; i <= repeats; i++) {
        if (i) work();
        CUDA(cudaEventCreate(&events[i]));
        CUDA(cudaEventRecord(events[i], gpu.compute));
    }
    finish_work();
    for (size_t i = 0; i < repeats; i++) CUDA(cudaEventElapsedTime(&times[i], events[i], events[i + 1]));
    for (cudaEvent_t event : events) CUDA(cudaEventDestroy(event));
    std::sort(times.begin(), times.end());
    return times[repeats / 2];
}

// The same FLOPs at their easiest: equal groups that the host knows, no gather and no epilogue.
static void batched(GemmForm form, void *c, const bf16 *a, const bf16 *b, long long m, long long n, long long k,
                    size_t groups) {
    const float alpha = 1, beta = form == AT_B;
    CUDA(cublasGemmStridedBatchedEx(
        gpu.blas, form == A_BT ? CUBLAS_OP_T : CUBLAS_OP_N, form == AT_B ? CUBLAS_OP_T : CUBLAS_OP_N, n, m, k, &alpha,
        b, CUDA_R_16BF, form == A_BT ? k : n, n * k, a, CUDA_R_16BF, form == AT_B ? m : k, m * k, &beta, c,
        form == AT_B ? CUDA_R_32F : CUDA_R_16BF, n, m * n, groups, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
}

using Products = std::array<std::function<void()>, PRODUCTS>;

// Each line is flushed, since the next kernel may never end.
static void print_times(const char *load, const char *method, const Products &products, size_t repeats,
                        const std::function<bool(int)> &chosen) {
    printf("{\"load\": \"%s\", \"method\": \"%s\", \"products\": [", load, method);
    for (int p = 0; p < PRODUCTS; p++)
        printf("%s{\"ms\": %.6g, \"chosen\": %s}", p ? ", " : "", median_ms(products[p], repeats),
               chosen(p) ? "true" : "false");
    puts("]}"), fflush(stdout);
}

struct Variant {
    const char *name;
    Method method;
    size_t stages;
};

static std::vector<Variant> variants(bool wgmma) {
    std::vector<Variant> all;
    if (!wgmma) all = {{"cublas", CUBLAS_LOOP}, {"small", SMALL_TILES}, {"medium", MEDIUM_TILES}};
    if (!wgmma && Large::SHARED <= gpu.card.shared) all.push_back({"large", LARGE_TILES});
    for (size_t s = 3; wgmma && Together::shared(s) <= gpu.card.shared; s++) all.push_back({"together", TOGETHER, s});
    for (size_t s = 3; wgmma && InTurns::shared(s) <= gpu.card.shared; s++) all.push_back({"in turns", IN_TURNS, s});
    return all;
}

int main(int argc, char **argv) {
    size_t sizes[6];
    for (int i = 0; i < 6; i++) sizes[i] = argc == 8 ? strtoull(argv[i + 2], nullptr, 10) : 0;
    const bool once = argc > 1 && equal(argv[1], "once"), wgmma = once || (argc > 1 && equal(argv[1], "wgmma"));
    if (std::count(sizes, sizes + 6, 0) || (!wgmma && !equal(argv[1], "mma")))
        die("usage: bench_experts mma|wgmma|once TOKENS DIM EXPERT_DIM EXPERTS TOP_K REPEATS");
    const size_t part = once ? sizes[5] : 1;
    const size_t N = sizes[0] / part, C = sizes[1], H = sizes[2], E = sizes[3] / part, K = sizes[4], slots = N * K;
    const size_t unit = wgmma ? WGMMA_ROWS : 1, R = padded_rows(slots, E, unit), each = slots / max_size(E, 1);
    if (C % 8 || H % 8 || K > E || !each || E > MAX_GPU_EXPERTS || R > INT32_MAX)
        die("the GPU kernels do not take this shape");
    Host host = {};
    host.time_limit = once ? 3600 : 10;
    if (*card_find(0).problem || *card_open(host).problem) die("%s", gpu.card.problem);
    if (wgmma && !gpu.card.wgmma) die("wgmma needs a Hopper card, and a build for it");

    const bf16 *x = noise(N * C, 1), *dout = noise(N * C, 1);
    bf16 *y = room<bf16>(R * C);
    float *dup = room<float>(E * 2 * H * C), *ddown = room<float>(E * C * H), *gates = room<float>(R);
    int *ids = room<int>(R), *scratch = room<int>(sort_scratch(R));
    Experts e = {{slots, E, room<int>(offsets_size(E)), room<int>(R), room<float>(R), room<int>(R), nullptr, unit},
                 noise(E * 2 * H * C, 2 / sqrtf((float)C)),
                 noise(E * C * H, 2 / sqrtf((float)H)),
                 (int)C,
                 (int)H,
                 room<bf16>(R * 2 * H),
                 room<bf16>(R * H),
                 room<bf16>(R * 2 * H),
                 room<float>(R * ceil_div(H, 32)),
                 room<bf16>(wgmma ? 0 : R * C)};
    arena.pin(e.rows.host_offsets, E + 1);
    copy(gates, std::vector<float>(R, 1 / (float)K).data(), R);
    const Products products = {[&] { experts_up(e, x); },
                               [&] { experts_down(y, e); },
                               [&] { experts_down_backward(dout, e); },
                               [&] { experts_up_backward(y, e); },
                               [&] { experts_down_weights(ddown, dout, e); },
                               [&] { experts_up_weights(dup, x, e); }};

    const Products even = {[&] { batched(A_BT, e.h, y, e.up, each, 2 * H, C, E); },
                           [&] { batched(A_BT, y, e.a, e.down, each, C, H, E); },
                           [&] { batched(A_B, e.a, y, e.down, each, H, C, E); },
                           [&] { batched(A_B, y, e.dh, e.up, each, C, 2 * H, E); },
                           [&] { batched(AT_B, ddown, y, e.a, C, H, each, E); },
                           [&] { batched(AT_B, dup, e.dh, y, 2 * H, C, each, E); }};

    const Methods chosen = e.methods = choose_methods(wgmma, slots * part, E * part, C, H);
    for (const char *load : {"balanced", "collapsed"}) {
        copy(ids, choices(N, K, equal(load, "balanced") ? E : K).data(), slots);
        sort_rows(e.rows, scratch, ids, gates, N, K);
        if (once) {
            for (const auto &product : products) product();
            break;
        }
        for (Variant v : variants(wgmma)) {
            const size_t usual = v.method == TOGETHER ? Together::STAGES : v.method == IN_TURNS ? InTurns::STAGES : 0;
            std::fill(e.methods.of, e.methods.of + PRODUCTS, v.method), e.methods.residence.stages = v.stages;
            print_times(load, v.stages ? text("%s, %zu stages", v.name, v.stages).s : v.name, products, sizes[5],
                        [&](int p) { return chosen.of[p] == v.method && v.stages == usual; });
        }
    }
    if (wgmma && !once) print_times("even", "cuBLAS, batched", even, sizes[5], [](int) { return false; });
    finish_work();
    arena.free_all();
    card_close();
}
