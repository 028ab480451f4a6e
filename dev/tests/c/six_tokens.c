// Follows six tokens through one MoE layer with the trainer's own functions, and prints the tables of
// docs/six-tokens.md, with a blank line after each. It is one process: the all-to-all's messages are memcpy calls.
//   make build/six_tokens && build/six_tokens
#define main train_moe_main
#include "train_moe.c" // NOLINT(bugprone-suspicious-include)
#undef main

// The first five are train_moe.c's N, C, E, K and H. EP is the number of ranks in the all-to-all.
enum { NUM_TOKENS = 6, DIM = 3, EXPERTS = 4, TOP_K = 2, HIDDEN = 1, EP = 2, SLOTS = NUM_TOKENS * TOP_K };

static const Config layer_shape = {.layers = 1,
                                   .dim = DIM,
                                   .experts = EXPERTS,
                                   .top_k = TOP_K,
                                   .residual_scale = 1,
                                   .expert_dim = HIDDEN,
                                   .routed_scale = 1,
                                   .renormalize = true};

static const char *const words[NUM_TOKENS] = {"the", "cat", "sat", "on", "my", "mat"};
// clang-format off
static const float inputs[NUM_TOKENS * DIM] = {
     2,  1,    0,
    -1,  2,    1.5f,
     0, -1,    2.5f,
     1, -2,    0,
    -1, -1.5f, 1,
     2,  0,    0.5f,
};
static const float router_weights[EXPERTS * DIM] = {
    1,  0, 0,
    0,  1, 0,
    0,  0, 1,
    0, -1, 0,
};
static const float up_weights[EXPERTS * 2 * HIDDEN * DIM] = {
    1,  0, 0,    0,  1, 1,
    0,  1, 0,    1,  0, 0,
    0,  0, 1,    1, -1, 0,
    0, -1, 0,    1,  0, 2,
};
static const float down_weights[EXPERTS * DIM * HIDDEN] = {
     1,  0, 1,
     0,  2, 1,
     1, -2, 0,
    -1,  1, 1,
};
// clang-format on

// ---------------------------------------------------------------------------------------------------------------------
// One rank, with only those parts of a Model that the router and the routed experts use

typedef struct {
    Model model;
    Layer layer;
} ExampleRank;

static Arena example_arena;

// Returns zeroed floats or ints, enough for any buffer here.
static void *new_buffer(void) { return arena_take(&example_arena, FOR_SCRATCH, (size_t)SLOTS * DIM); }

static float *copy_of(const float *values, size_t count) {
    return memcpy(new_buffer(), values, count * sizeof *values);
}

static Rows new_rows(size_t groups) {
    return (Rows){.experts = groups,
                  .offsets = new_buffer(),
                  .token = new_buffer(),
                  .gate = new_buffer(),
                  .of_slot = new_buffer()};
}

static TokenBuffers new_token_buffers(void) {
    return (TokenBuffers){.x = new_buffer(), .gates = new_buffer(), .ids = new_buffer()};
}

// Rank `me` of `ep` has its share of the tokens and of the experts. Its tokens have been through the router.
static ExampleRank routed_rank(size_t me, size_t ep) {
    const size_t N = NUM_TOKENS / ep;
    const size_t up_size = LENGTH(up_weights) / ep;
    const size_t down_size = LENGTH(down_weights) / ep;
    Layer l = {.w = {.expert_up = {.data = copy_of(up_weights + me * up_size, up_size), .grad = new_buffer()},
                     .expert_down = {.data = copy_of(down_weights + me * down_size, down_size), .grad = new_buffer()}},
               .mlp_in = copy_of(inputs + me * N * DIM, N * DIM),
               .expert_h = new_buffer(),
               .routing = {.logits = new_buffer(),
                           .p = new_buffer(),
                           .lse = new_buffer(),
                           .ids = new_buffer(),
                           .gates = new_buffer(),
                           .counts = new_buffer()},
               .rows = new_rows(EXPERTS / ep),
               .by_rank = new_rows(destination_count(ep))};
    ModelScratch s = {.a = new_buffer(),
                      .dh = new_buffer(),
                      .dgate_parts = new_buffer(),
                      .y = new_buffer(),
                      .dgates = new_buffer(),
                      .dlogits = new_buffer(),
                      .destinations = new_buffer(),
                      .own_ids = new_buffer(),
                      .sent = new_token_buffers(),
                      .received = new_token_buffers()};
    linear_forward(l.routing.logits, NULL, l.mlp_in, (Parameter){.data = (float *)router_weights}, N, EXPERTS, DIM);
    router_choose(l.routing, NULL, N, &layer_shape);
    router_forward(l.routing, 1, N, &layer_shape);
    return (ExampleRank){.model = {.c = &layer_shape, .s = s}, .layer = l};
}

// ---------------------------------------------------------------------------------------------------------------------
// Printing

// Prints row i of a matrix that is `width` wide. A value that rounds to zero gets no sign, since that would vary by
// machine.
static void print_floats(const float *matrix, size_t i, size_t width) {
    printf("  ");
    for (size_t j = 0; j < width; j++) {
        float value = matrix[i * width + j];
        printf("%6.2f", fabsf(value) < 0.005f ? 0 : value);
    }
}

static void print_ints(const int *matrix, size_t i, size_t width) {
    printf("  ");
    for (size_t j = 0; j < width; j++) printf("%3d", matrix[i * width + j]);
}

// Names a token by its input, so that a table shows what really arrived in a buffer.
static const char *word_of(const float *x) {
    for (size_t n = 0; n < NUM_TOKENS; n++)
        if (x[0] == inputs[n * DIM] && x[1] == inputs[n * DIM + 1] && x[2] == inputs[n * DIM + 2]) return words[n];
    return "?";
}

static size_t expert_of_row(const Rows *rows, size_t r) {
    size_t e = 0;
    while ((size_t)rows->offsets[e + 1] <= r) e++;
    return e;
}

static void print_row_name(const Rows *rows, size_t r) {
    printf("%3zu  %6zu  %-5s", r, expert_of_row(rows, r), words[rows->token[r]]);
}

// ---------------------------------------------------------------------------------------------------------------------
// On one rank

static void show_weights(void) {
    printf("expert%20s%20s%20s%20s\n", "router[e]", "up[e], for h1", "up[e], for h3", "down[e].T");
    for (size_t e = 0; e < EXPERTS; e++) {
        printf("%6zu", e);
        print_floats(router_weights, e, DIM);
        print_floats(up_weights, 2 * e, DIM);
        print_floats(up_weights, 2 * e + 1, DIM);
        print_floats(down_weights, e, DIM);
        puts("");
    }
    puts("");
}

static void show_router(const Layer *l) {
    printf("n  token%20s%26s%26s%8s%14s\n", "x", "z", "s", "ids", "gates");
    for (size_t n = 0; n < NUM_TOKENS; n++) {
        printf("%zu  %-5s", n, words[n]);
        print_floats(l->mlp_in, n, DIM);
        print_floats(l->routing.logits, n, EXPERTS);
        print_floats(l->routing.p, n, EXPERTS);
        print_ints(l->routing.ids, n, TOP_K);
        print_floats(l->routing.gates, n, TOP_K);
        puts("");
    }
    puts("");
}

static void show_sort(const Layer *l) {
    const struct {
        const char *name;
        const int *values;
        size_t count;
    } lines[] = {{.name = "ids, by slot", .values = l->routing.ids, .count = SLOTS},
                 {.name = "offsets, by expert", .values = l->rows.offsets, .count = EXPERTS + 1},
                 {.name = "token, by row", .values = l->rows.token, .count = SLOTS},
                 {.name = "of_slot, by slot", .values = l->rows.of_slot, .count = SLOTS}};
    for (size_t i = 0; i < LENGTH(lines); i++) {
        printf("%-18s", lines[i].name);
        print_ints(lines[i].values, 0, lines[i].count);
        puts("");
    }
    puts("");
}

static void show_forward(Model *m, Layer *l, float *out) {
    TokenBuffers in = {.x = l->mlp_in, .gates = l->routing.gates, .ids = l->routing.ids};
    routed_up(m, l, &l->rows, in, NUM_TOKENS);
    routed_down(m, l, &l->rows, out, NULL, NUM_TOKENS);
    show_sort(l);

    printf("row  expert  token%8s%14s%8s%20s\n", "gate", "h1    h3", "a", "y");
    for (size_t r = 0; r < SLOTS; r++) {
        print_row_name(&l->rows, r);
        print_floats(l->rows.gate, r, 1);
        print_floats(l->expert_h, r, 2 * (size_t)HIDDEN);
        print_floats(m->s.a, r, HIDDEN);
        print_floats(m->s.y, r, DIM);
        puts("");
    }

    printf("\ntoken%8s%20s\n", "rows", "out");
    for (size_t n = 0; n < NUM_TOKENS; n++) {
        printf("%-5s", words[n]);
        print_ints(l->rows.of_slot, n, TOP_K);
        print_floats(out, n, DIM);
        puts("");
    }
    puts("");
}

// The objective is out.sum(), without the router's two losses.
static void show_backward(Model *m, Layer *l) {
    float *dout = new_buffer();
    float *dx = new_buffer();
    for (size_t i = 0; i < LENGTH(inputs); i++) dout[i] = 1;
    routed_backward_input(m, l, &l->rows, dx, NULL, m->s.dgates, dout, NUM_TOKENS);
    routed_backward_weights(m, l, &l->rows, dout, l->mlp_in);
    router_backward(m->s.dlogits, m->s.dgates, l->routing, 0, 0, 1, NUM_TOKENS, &layer_shape);
    linear_backward(dx, dx, m->s.dlogits, l->mlp_in, (Parameter){.data = (float *)router_weights}, NUM_TOKENS, EXPERTS,
                    DIM);

    printf("row  expert  token%8s%14s%20s\n", "dgate", "dh1   dh3", "dh @ up[e]");
    for (size_t r = 0; r < SLOTS; r++) {
        print_row_name(&l->rows, r);
        print_floats(m->s.dgate_parts, r, 1);
        print_floats(m->s.dh, r, 2 * (size_t)HIDDEN);
        print_floats(m->s.y, r, DIM);
        puts("");
    }

    printf("\ntoken%14s%26s%20s\n", "dgates", "dz", "dx");
    for (size_t n = 0; n < NUM_TOKENS; n++) {
        printf("%-5s", words[n]);
        print_floats(m->s.dgates, n, TOP_K);
        print_floats(m->s.dlogits, n, EXPERTS);
        print_floats(dx, n, DIM);
        puts("");
    }
    puts("");
}

// ---------------------------------------------------------------------------------------------------------------------
// On two ranks

// Does for both ranks and all passes what post_all_to_all does for one.
static void all_to_all_by_copying(Direction direction, void *received[EP], void *sent[EP], size_t width,
                                  const Exchange plans[EP]) {
    for (size_t pass = 0; pass < plans->passes; pass++)
        for (size_t from = 0; from < EP; from++) {
            const size_t to = 1 - from;
            const Payload payload = {
                .received = received[from], .sent = sent[from], .token_bytes = width * sizeof(float)};
            const Transfer transfer = exchange_transfer(&plans[from], pass, to, direction, payload);
            char *target = direction == DISPATCH ? received[to] : sent[to];
            memcpy(target + transfer.lands_at, transfer.from, transfer.out);
        }
}

static void show_traffic(const ExampleRank ranks[EP], const Traffic *traffic) {
    puts("from  chunk  to  rows  tokens sent");
    for (size_t from = 0; from < EP; from++)
        for (size_t to = 0; to < destination_count(EP); to++) {
            const Traffic t = traffic[from * destination_count(EP) + to];
            const int *offsets = ranks[from].layer.by_rank.offsets;
            printf("%4zu%7zu%4zu%6d%3d", from, to / EP, to % EP, t.rows, t.tokens);
            for (int i = offsets[to]; i < offsets[to + 1]; i++)
                printf(" %s", word_of(ranks[from].model.s.sent.x + (size_t)i * DIM));
            puts("");
        }
    puts("");
}

// Runs a rank's experts on some tokens, and prints a line for each.
static void show_experts(ExampleRank *rank, size_t me, const char *work, float *out, TokenBuffers in, Slice tokens) {
    in = (TokenBuffers){
        .x = in.x + tokens.first * DIM, .gates = in.gates + tokens.first * TOP_K, .ids = in.ids + tokens.first * TOP_K};
    out += tokens.first * DIM;
    routed_up(&rank->model, &rank->layer, &rank->layer.rows, in, tokens.count);
    routed_down(&rank->model, &rank->layer, &rank->layer.rows, out, NULL, tokens.count);
    for (size_t i = 0; i < tokens.count; i++) {
        printf("%4zu  %-7s %-5s", me, work, word_of(in.x + i * DIM));
        print_ints(in.ids, i, TOP_K);
        print_floats(in.gates, i, TOP_K);
        print_floats(out, i, DIM);
        puts("");
    }
}

// These are the steps of ep_forward, with the two ranks in lockstep, and nothing overlapped.
static void show_expert_parallelism(void) {
    const size_t N = NUM_TOKENS / EP;
    const Capacity capacity = exchange_capacity(&layer_shape, EP, N);
    ExampleRank ranks[EP];
    Group groups[EP];
    Traffic traffic[EP * EXCHANGE_CHUNKS * EP];
    for (size_t me = 0; me < EP; me++) {
        ranks[me] = routed_rank(me, EP);
        groups[me] = expert_group((Layout){.ranks = EP, .rank = me, .ep = EP});
        Model *m = &ranks[me].model;
        Layer *l = &ranks[me].layer;
        const Sender sender = sender_of(&layer_shape, groups[me], N);
        find_destinations(m->s.destinations, m->s.own_ids, traffic + me * destination_count(EP), l->routing.ids,
                          sender);
        sort_rows(&l->by_rank, m->s.destinations, NULL, N, capacity.fan_out);
        pack_tokens(m, l, sender);
    }
    show_traffic(ranks, traffic);

    const Exchange plans[EP] = {exchange_plan(groups[0], traffic, capacity),
                                exchange_plan(groups[1], traffic, capacity)};
    assert(!plans->ring);
    const ModelScratch *s0 = &ranks[0].model.s;
    const ModelScratch *s1 = &ranks[1].model.s;
    void *sent_x[EP] = {s0->sent.x, s1->sent.x};
    all_to_all_by_copying(DISPATCH, (void *[]){s0->received.x, s1->received.x}, sent_x, DIM, plans);
    all_to_all_by_copying(DISPATCH, (void *[]){s0->received.ids, s1->received.ids},
                          (void *[]){s0->sent.ids, s1->sent.ids}, TOP_K, plans);
    all_to_all_by_copying(DISPATCH, (void *[]){s0->received.gates, s1->received.gates},
                          (void *[]){s0->sent.gates, s1->sent.gates}, TOP_K, plans);

    void *results[EP] = {new_buffer(), new_buffer()};
    float *outs[EP] = {new_buffer(), new_buffer()};
    printf("rank  work    token%8s%14s%20s\n", "ids", "gates", "sum of its rows");
    for (size_t me = 0; me < EP; me++) {
        ExampleRank *rank = &ranks[me];
        const TokenBuffers own = {
            .x = rank->layer.mlp_in, .gates = rank->layer.routing.gates, .ids = rank->model.s.own_ids};
        show_experts(rank, me, "own", outs[me], own, (Slice){.first = 0, .count = N});
        for (size_t pass = 0; pass < plans->passes; pass++)
            show_experts(rank, me, text("pass %zu", pass).s, results[me], rank->model.s.received,
                         arrival_of(&plans[me], pass).tokens);
    }

    all_to_all_by_copying(COMBINE, results, sent_x, DIM, plans);
    printf("\nrank  token%20s\n", "out");
    for (size_t me = 0; me < EP; me++) {
        combine(outs[me], outs[me], sent_x[me], ranks[me].layer.by_rank.of_slot, N, capacity.fan_out, DIM);
        for (size_t n = 0; n < N; n++) {
            printf("%4zu  %-5s", me, words[me * N + n]);
            print_floats(outs[me], n, DIM);
            puts("");
        }
    }
    puts("");
}

int main(void) {
    ExampleRank alone = routed_rank(0, 1);
    show_weights();
    show_router(&alone.layer);
    show_forward(&alone.model, &alone.layer, new_buffer());
    show_backward(&alone.model, &alone.layer);
    show_expert_parallelism();
    return 0;
}
