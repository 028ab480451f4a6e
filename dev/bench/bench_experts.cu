// Times the kernels that the trainer chooses among, with the trainer's own benchmarks, and prints lines of JSON. Each
// time is the best of REPEATS, in milliseconds.
//
//   bench_experts mma|wgmma TOKENS DIM EXPERT_DIM EXPERTS TOP_K REPEATS
//       Times the experts' six products with each tiling of that kernel, under balanced and collapsed loads. The
//       baseline for mma is cuBLAS an expert at a time, and that for wgmma is cuBLAS's batched GEMM of equal FLOPs.
//   bench_experts once TOKENS DIM EXPERT_DIM EXPERTS TOP_K PART
//       Times nothing, and serves dev/bench/roofline.py. Each product runs once on each of wgmma's two schedules, with
//       1 / PART of the tokens and of the experts.
//   bench_experts attention B T HEADS KV_HEADS HEAD_DIM REPEATS
//       Times attention's forward and backward pass, by each route.
//   bench_experts exchange TOKENS DIM
//       Starts two processes on one card, which send each other this many tokens as --exchange copy does. It
//       checks the bytes, but the time is not that of a link between cards.
//   bench_experts ceilings SIZE REPEATS
//       Times the best that the card can do: a square GEMM by cuBLAS, and a copy.
#include "train_moe.cu" // NOLINT(bugprone-suspicious-include)

#include <algorithm>
#include <sys/socket.h>
#include <unistd.h>

constexpr double NO_DEADLINE = INFINITY;

// Each line is flushed, since the next kernel may never end.
static void print_products(const char *load, const char *method, const double *ms) {
    printf("{\"load\": \"%s\", \"method\": \"%s\", \"products\": [", load, method);
    for (int p = 0; p < NUM_PRODUCTS; p++) printf("%s{\"ms\": %.6g}", p ? ", " : "", ms[p]);
    puts("]}");
    fflush(stdout);
}

// This does the same FLOPs in their easiest form: with equal groups that the host knows, no gather and no epilogue.
static void batched(GemmForm form, void *c, const bf16 *a, const bf16 *b, long long m, long long n, long long k,
                    size_t groups) {
    const float alpha = 1;
    const float beta = form == AT_B;
    CUDA(cublasGemmStridedBatchedEx(
        gpu.blas, form == A_BT ? CUBLAS_OP_T : CUBLAS_OP_N, form == AT_B ? CUBLAS_OP_T : CUBLAS_OP_N, n, m, k, &alpha,
        b, CUDA_R_16BF, form == A_BT ? k : n, n * k, a, CUDA_R_16BF, form == AT_B ? m : k, m * k, &beta, c,
        form == AT_B ? CUDA_R_32F : CUDA_R_16BF, n, m * n, groups, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
}

static void time_batched(const ExpertBench &b, size_t repeats) {
    const Experts &e = b.e;
    const size_t E = e.rows.experts;
    const size_t each = e.rows.count / E;
    const size_t C = e.C, H = e.H;
    const std::vector<double> ms = best_times(NUM_PRODUCTS, repeats + 1, NO_DEADLINE, [&](size_t product) {
        if (product == UP) batched(A_BT, e.h, b.y, e.up, each, 2 * H, C, E);
        if (product == DOWN) batched(A_BT, b.y, e.a, e.down, each, C, H, E);
        if (product == DOWN_BACKWARD) batched(A_B, e.a, b.y, e.down, each, H, C, E);
        if (product == UP_BACKWARD) batched(A_B, b.y, e.dh, e.up, each, C, 2 * H, E);
        if (product == DOWN_WEIGHTS) batched(AT_B, b.ddown, b.y, e.a, C, H, each, E);
        if (product == UP_WEIGHTS) batched(AT_B, b.dup, e.dh, b.y, 2 * H, C, each, E);
    });
    print_products("even", "cuBLAS, batched", ms.data());
}

static void check_experts_shape(size_t N, size_t C, size_t H, size_t E, size_t K) {
    if (C % 8 || H % 8 || K > E || N * K < E || E > MAX_GPU_EXPERTS || padded_rows(N * K, E, WGMMA_ROWS) > INT32_MAX)
        die("the GPU kernels do not take this shape");
}

static void bench_gemm(GemmChoice gemm, size_t N, size_t C, size_t H, size_t E, size_t K, size_t repeats) {
    check_experts_shape(N, C, H, E, K);
    ExpertBench bench(gemm, N, C, H, E, K);
    for (const char *load : {"balanced", "collapsed"}) {
        bench.route(equal(load, "balanced") ? E : K);
        const ExpertTimes times = bench.time(gemm, true, repeats, NO_DEADLINE);
        for (int t = 0; t < NUM_TILINGS; t++)
            if (times.ms[t][0] > 0) print_products(load, tilings[t].name, times.ms[t]);
    }
    if (gemm == GEMM_WGMMA) time_batched(bench, repeats);
}

static void run_once(size_t N, size_t C, size_t H, size_t E, size_t K) {
    check_experts_shape(N, C, H, E, K);
    ExpertBench bench(GEMM_WGMMA, N, C, H, E, K);
    bench.route(E);
    for (Tiling tiling : {PING_PONG_6, COOPERATIVE_4})
        for (int product = 0; product < NUM_PRODUCTS; product++) bench.run((Product)product, tiling, true);
}

static void bench_attention(size_t B, size_t T, size_t heads, size_t kv_heads, size_t head_dim, size_t repeats) {
    Config c = with_neutral_values({});
    c.heads = heads;
    c.kv_heads = kv_heads;
    c.head_dim = head_dim;
    c.qk_norm = QK_NORM_HEAD;
    if (*gpu_shape_problem(&c).s || heads % kv_heads) die("the GPU kernels do not take this shape");
    for (AttentionRoute route : {RECOMPUTED_DS, STORED_DS, BY_CUDNN}) {
        if ((route == STORED_DS && !can_store_ds(&c, T)) || (route == BY_CUDNN && !HAS_CUDNN)) continue;
        const std::vector<double> ms = AttentionBench(route, &c, B, T).time(repeats, NO_DEADLINE);
        const char *name = route == BY_CUDNN ? "cudnn" : route == STORED_DS ? "mma, stored dS" : "mma";
        printf("{\"attention\": \"%s\", \"forward_ms\": %.6g, \"backward_ms\": %.6g}\n", name, ms[0], ms[1]);
        fflush(stdout);
    }
}

// The copy is of four such matrices, which is far more than any L2 holds, and counts what it reads and what it writes.
static void bench_ceilings(size_t size, size_t repeats) {
    Workbench bench(false);
    const size_t matrix = size * size;
    bf16 *from = bench.noise(4 * matrix, 1);
    bf16 *to = bench.zeros<bf16>(4 * matrix);
    const std::vector<double> ms = best_times(2, repeats + 1, NO_DEADLINE, [&](size_t i) {
        if (i == 0) matmul(A_BT, to, false, from, from + matrix, size, size, size);
        else copy(to, from, 4 * matrix);
    });
    printf("{\"gemm_tflops\": %.6g, \"copy_gb_per_s\": %.6g}\n", (double)(2 * matrix * size) / ms[0] / 1e9,
           (double)(8 * matrix * sizeof(bf16)) / ms[1] / 1e6);
}

// Forks, and returns the rank. The two talk over a socket, and each dies if the other does.
static size_t become_two_ranks(Host *host) {
    static size_t rank, sent;
    static int sockets[2];
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, sockets)) die("cannot make a socket: %s", strerror(errno));
    const pid_t child = fork();
    if (child < 0) die("cannot start a second process: %s", strerror(errno));
    rank = child == 0;
    close(sockets[1 - rank]);
    host->sent = &sent;
    host->all_gather = [](void *pieces, size_t bytes) {
        if (write(sockets[rank], (char *)pieces + rank * bytes, bytes) != (ssize_t)bytes ||
            recv(sockets[rank], (char *)pieces + (1 - rank) * bytes, bytes, MSG_WAITALL) != (ssize_t)bytes)
            die("the other process is gone");
    };
    host->on_any_rank = [](bool condition) {
        bool both[2] = {condition, condition};
        gpu.host.all_gather(both, sizeof(bool));
        return both[0] || both[1];
    };
    return rank;
}

static void bench_exchange(size_t rank, size_t tokens, size_t C) {
    const ExchangeTrial trial = try_exchange(EXCHANGE_COPY, {.ranks = 2, .rank = rank, .ep = 2}, tokens, C, 2);
    if (*trial.unavailable.s) die("%s", trial.unavailable.s);
    if (gpu.host.on_any_rank(!trial.right)) die("the exchange delivered wrong bytes");
    if (rank == 0) printf("{\"bytes\": %zu, \"ms\": %.4f}\n", tokens * C * sizeof(bf16), trial.ms);
}

int main(int argc, char **argv) {
    std::vector<size_t> n;
    for (int i = 2; i < argc; i++) n.push_back(strtoull(argv[i], nullptr, 10));
    auto asked = [&](const char *mode, size_t numbers) {
        return n.size() == numbers && equal(argv[1], mode) && !std::count(n.begin(), n.end(), 0);
    };
    const bool wgmma = asked("wgmma", 6) || asked("once", 6);
    if (!wgmma && !asked("mma", 6) && !asked("attention", 6) && !asked("ceilings", 2) && !asked("exchange", 2))
        die("usage: bench_experts mma|wgmma|once TOKENS DIM EXPERT_DIM EXPERTS TOP_K REPEATS, or attention B T HEADS "
            "KV_HEADS HEAD_DIM REPEATS, or exchange TOKENS DIM, or ceilings SIZE REPEATS");
    Host host = {};
    host.time_limit = asked("once", 6) ? 3600 : 10;
    const size_t rank = asked("exchange", 2) ? become_two_ranks(&host) : 0;
    if (*card_find(0).problem || *card_open(host).problem) die("%s", gpu.card.problem);
    if (wgmma && !gpu.card.wgmma) die("wgmma needs a Hopper card, and a build for it");

    if (asked("mma", 6))
        for (GemmChoice gemm : {GEMM_CUBLAS, GEMM_MMA}) bench_gemm(gemm, n[0], n[1], n[2], n[3], n[4], n[5]);
    if (asked("wgmma", 6)) bench_gemm(GEMM_WGMMA, n[0], n[1], n[2], n[3], n[4], n[5]);
    if (asked("once", 6)) run_once(n[0] / n[5], n[1], n[2], n[3] / n[5], n[4]);
    if (asked("attention", 6)) bench_attention(n[0], n[1], n[2], n[3], n[4], n[5]);
    if (asked("ceilings", 2)) bench_ceilings(n[0], n[1]);
    if (asked("exchange", 2)) bench_exchange(rank, n[0], n[1]);
    card_close();
}
