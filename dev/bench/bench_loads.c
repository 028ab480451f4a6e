// Times the CPU's expert block, forward and backward, under loads that it is given. dev/bench/bench.py drives it.
//   bench_loads TOKENS DIM EXPERT_DIM EXPERTS TOP_K < loads
// A load is one line of input, with the number of rows that each expert gets. For each load, one line of output has the
// milliseconds of each operation, as JSON.
#define main train_moe_main
#include "train_moe.c" // NOLINT(bugprone-suspicious-include)
#undef main

static Arena arena;

// Returns random floats. Zeros would draw less power, and so run faster than real data does.
static void *noise(size_t count) {
    float *x = arena_take(&arena, FOR_SCRATCH, count);
    for (size_t i = 0; i < count; i++) x[i] = (float)(int32_t)random_bits(count, i) * 0x1p-34f;
    return x;
}

// Reads a load, and makes ids (N, K) that have it. The experts take the N tokens in a random order, going round K
// times, so that no token gets one expert twice. Returns false at the end of the input.
static bool read_choices(int *ids, size_t N, size_t E, size_t K) {
    char word[32];
    size_t slot = 0;
    for (size_t e = 0; e < E; e++) {
        if (scanf("%31s", word) != 1) return false;
        size_t rows = strtoull(word, NULL, 10);
        if (rows > min_size(N, N * K - slot)) die("expert %zu cannot have %s rows; check the loads", e, word);
        for (; rows--; slot++) ids[permute(slot % N, N, 1) * K + slot / N] = (int)e;
    }
    if (slot < N * K) die("a load has %zu rows, not %zu; check the loads", slot, N * K);
    return true;
}

int main(int argc, char **argv) {
    size_t sizes[5];
    for (size_t i = 0; i < LENGTH(sizes); i++) {
        sizes[i] = argc == 6 ? strtoull(argv[i + 1], NULL, 10) : 0;
        if (!sizes[i]) die("usage: bench_loads TOKENS DIM EXPERT_DIM EXPERTS TOP_K < loads");
    }
    size_t N = sizes[0], C = sizes[1], H = sizes[2], E = sizes[3], K = sizes[4], R = N * K;
    Config config = with_neutral_values((Config){.dim = C, .expert_dim = H, .experts = E, .top_k = K});
    Layer l = {
        .w = {.expert_up = {.data = noise(E * 2 * H * C), .grad = noise(E * 2 * H * C)},
              .expert_down = {.data = noise(E * C * H), .grad = noise(E * C * H)}},
        .expert_h = noise(R * 2 * H),
        .rows = {.experts = E, .offsets = noise(E + 1), .token = noise(R), .gate = noise(R), .of_slot = noise(R)}};
    Model m = {.c = &config,
               .s = {.a = noise(R * H),
                     .dh = noise(R * 2 * H),
                     .y = noise(R * C),
                     .dgate_parts = noise(R * ceil_div(H, GEMM_COLUMNS)),
                     .dgates = noise(R)}};
    TokenBuffers in = {.x = noise(N * C), .gates = noise(R), .ids = noise(R)};
    float *out = noise(N * C);
    float *dout = noise(N * C);

    while (read_choices(in.ids, N, E, K)) {
        memset(profile.laps, 0, sizeof profile.laps);
        profile_run(true);
        routed_up(&m, &l, &l.rows, in, N);
        routed_down(&m, &l, &l.rows, out, NULL, N);
        routed_backward_input(&m, &l, &l.rows, out, NULL, m.s.dgates, dout, N);
        routed_backward_weights(&m, &l, &l.rows, dout, in.x);
        for (const Lap *op = profile.laps; op->name; op++)
            printf("%s\"%s\": %.4f", op == profile.laps ? "{" : ", ", op->name, 1e3 * op->seconds);
        puts("}");
    }
    arena_free(&arena);
}
