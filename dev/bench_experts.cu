// Times the six products of the expert block, with each tile shape and with cuBLAS, under balanced and collapsed loads.
//   bench_experts TOKENS DIM EXPERT_DIM EXPERTS TOP_K REPEATS
// prints a line of JSON for each load and method, with the median milliseconds of each product.
#include "../train_moe.cu" // NOLINT(bugprone-suspicious-include)

#include <algorithm>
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

int main(int argc, char **argv) {
    size_t sizes[6];
    for (int i = 0; i < 6; i++) sizes[i] = argc == 7 ? strtoull(argv[i + 1], nullptr, 10) : 0;
    if (std::count(sizes, sizes + 6, 0)) die("usage: bench_experts TOKENS DIM EXPERT_DIM EXPERTS TOP_K REPEATS");
    const size_t N = sizes[0], C = sizes[1], H = sizes[2], E = sizes[3], K = sizes[4], R = N * K;
    if (C % 8 || H % 8 || K > E || E > MAX_GPU_EXPERTS || R > INT32_MAX) die("the GPU kernels do not take this shape");
    Host host = {};
    host.time_limit = 60;
    if (*card_find(0).problem || *card_open(host).problem) die("%s", gpu.card.problem);

    const bf16 *x = noise(N * C, 1), *dout = noise(N * C, 1);
    bf16 *y = room<bf16>(R * C);
    float *dup = room<float>(E * 2 * H * C), *ddown = room<float>(E * C * H), *gates = room<float>(R);
    int *ids = room<int>(R), *scratch = room<int>(sort_scratch(R));
    Experts e = {{R, E, room<int>(offsets_size(E)), room<int>(R), room<float>(R), room<int>(R)},
                 noise(E * 2 * H * C, 2 / sqrtf((float)C)),
                 noise(E * C * H, 2 / sqrtf((float)H)),
                 (int)C,
                 (int)H,
                 room<bf16>(R * 2 * H),
                 room<bf16>(R * H),
                 room<bf16>(R * 2 * H),
                 room<float>(R * ceil_div(H, 32)),
                 room<bf16>(R * C)};
    arena.pin(e.rows.host_offsets, E + 1);
    copy(gates, std::vector<float>(R, 1 / (float)K).data(), R);
    const std::function<void()> products[PRODUCTS] = {[&] { experts_up(e, x); },
                                                      [&] { experts_down(y, e); },
                                                      [&] { experts_down_backward(dout, e); },
                                                      [&] { experts_up_backward(y, e); },
                                                      [&] { experts_down_weights(ddown, dout, e); },
                                                      [&] { experts_up_weights(dup, x, e); }};

    const char *const names[] = {"cublas", "small", "medium", "large"};
    const Methods chosen = choose_methods(R, E, C, H);
    for (size_t among : {E, K}) {
        copy(ids, choices(N, K, among).data(), R);
        sort_rows(e.rows, scratch, ids, gates, N, K);
        for (Method method : {CUBLAS_LOOP, SMALL_TILES, MEDIUM_TILES, LARGE_TILES}) {
            if (method == LARGE_TILES && Large::SHARED > gpu.card.shared) continue;
            printf("{\"load\": \"%s\", \"method\": \"%s\", \"products\": [", among == E ? "balanced" : "collapsed",
                   names[method]);
            for (int p = 0; p < PRODUCTS; p++) {
                e.methods.of[p] = method;
                printf("%s{\"ms\": %.6g, \"chosen\": %s}", p ? ", " : "", median_ms(products[p], sizes[5]),
                       chosen.of[p] == method ? "true" : "false");
            }
            puts("]}");
        }
    }
    arena.free_all();
    card_close();
}
