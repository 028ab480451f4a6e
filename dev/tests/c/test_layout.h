// The arithmetic of ranks: shards, the exchange plan, threads and --dry-run. None of it needs MPI.
#pragma once
#include "dev/tests/c/harness.h"
#include "dev/tests/c/small_models.h"

TEST(every_element_has_one_owner) {
    for (size_t trial = 0; trial < 40; trial++) {
        size_t ep = random_between(1, 4);
        size_t ranks = ep * random_between(1, 4);
        Run *run = bare_run(
            text(SMALL "%s --experts 12 --expert-dim %zu", variant_flags(trial % NUM_FAMILIES), random_between(1, 9))
                .s);
        const Tensors *tensors = &run->setup.plan.tensors;
        int **owners = take(tensors->count, sizeof *owners);
        FOR_TENSORS(t, run->setup.plan.tensors) owners[t->index] = take(t->size, sizeof(int));
        for (size_t rank = 0; rank < ranks; rank++) {
            Sharding s =
                shard_tensors(tensors, run->setup.plan.config.layers, (Layout){.ranks = ranks, .rank = rank, .ep = ep});
            size_t moments = 0;
            for (size_t b = 0; b < s.bucket_count; b++) moments += s.buckets[b].shard;
            CHECK(moments < tensors->params / ranks + 2 * TENSOR_ALIGNMENT * tensors->count);
            FOR_TENSORS(t, run->setup.plan.tensors) {
                Placement p = s.of[t->index];
                CHECK(p.held.count == (t->place == PER_EXPERT ? t->size / ep : t->size));
                CHECK(intersect(p.held, p.owned).count == p.owned.count &&
                      p.offset + p.held.count <= bucket_size(&s.buckets[p.bucket]));
                for (size_t i = 0; i < p.owned.count; i++) owners[t->index][p.owned.first + i]++;
            }
            free(s.buckets);
            free(s.of);
        }
        FOR_TENSORS(t, run->setup.plan.tensors)
            for (size_t i = 0; i < t->size; i++) CHECK(owners[t->index][i] == 1);
    }
}

// Each token chooses K of the first `among` experts, and must be sent once to each other rank that has any of them.
static void random_traffic(Traffic *ours, size_t N, size_t among, const Config *c, Group group) {
    const size_t K = c->top_k, ep = group.size, F = min_size(K, ep - 1), local = c->experts / ep;
    int *ids = take(N * K, sizeof *ids);
    int *own_ids = take(N * K, sizeof *own_ids);
    int *destinations = take(N * F, sizeof *destinations);
    for (size_t n = 0; n < N; n++) top_k(ids + n * K, random_floats(among), among, K);
    find_destinations(destinations, own_ids, ours, ids, sender_of(c, group, N));
    for (size_t slot = 0; slot < N * K; slot++)
        CHECK(own_ids[slot] == ((size_t)ids[slot] / local == group.me ? ids[slot] % (int)local : -1));
    for (size_t to = 0; to < 2 * ep; to++) {
        Traffic want = {0, 0};
        for (size_t n = 0; n < N; n++) {
            int rows = 0, trips = 0;
            const size_t chunk = n >= ceil_div(N, 2);
            for (size_t k = 0; k < K; k++) rows += chunk * ep + (size_t)ids[n * K + k] / local == to;
            for (size_t f = 0; f < F; f++) trips += destinations[n * F + f] == (int)to;
            CHECK(trips == (rows > 0 && to % ep != group.me));
            want.tokens += trips;
            want.rows += rows;
        }
        CHECK(ours[to].tokens == want.tokens && ours[to].rows == want.rows);
    }
}

// Every token that is sent arrives once, and the passes that a rank holds at a time lie end to end within its buffers.
static void check_passes(const Traffic *traffic, size_t ep, size_t N, Capacity room) {
    int *deliveries = take(ep * N * room.fan_out, sizeof *deliveries);
    for (size_t to = 0; to < ep; to++) {
        const Exchange e = exchange_plan((Group){.first = 0, .stride = 1, .size = ep, .me = to}, traffic, room);
        size_t tokens = 0, rows = own_row_count(&e), all_rows = rows;
        for (size_t pass = 0; pass < e.passes; pass++) {
            if (e.ring) tokens = 0;
            if (e.ring) rows = own_row_count(&e);
            const Arrival arrival = arrival_of(&e, pass);
            CHECK(arrival.tokens.first == tokens && arrival.rows.first == rows);
            for (size_t from = 0; from < ep; from++) {
                const Message m = message_of(&e, pass, from, to);
                CHECK(!m.count || (from != to && m.in_received == tokens && m.in_sent + m.count <= N * room.fan_out));
                for (size_t i = 0; i < m.count; i++) deliveries[from * N * room.fan_out + m.in_sent + i]++;
                tokens += m.count;
            }
            rows += arrival.rows.count;
            all_rows += arrival.rows.count;
            CHECK(tokens == arrival.tokens.first + arrival.tokens.count && tokens <= room.received &&
                  rows <= room.rows);
        }
        for (size_t i = to; i < 2 * ep * ep; i += ep) all_rows -= (size_t)traffic[i].rows;
        CHECK(all_rows == 0);
    }
    for (size_t from = 0; from < ep; from++) {
        size_t sent = 0;
        for (size_t to = 0; to < 2 * ep; to++) sent += (size_t)traffic[from * 2 * ep + to].tokens;
        for (size_t i = 0; i < N * room.fan_out; i++) CHECK(deliveries[from * N * room.fan_out + i] == (i < sent));
    }
}

TEST(exchange_always_fits_and_drops_nothing) {
    size_t rings = 0;
    for (size_t trial = 0; trial < 300; trial++) {
        size_t ep = random_between(2, 5);
        size_t N = random_between(1, 20);
        Config c = {.experts = ep * random_between(1, 3)};
        c.top_k = random_between(1, c.experts);
        size_t among = random_between(c.top_k, c.experts);
        Capacity room = exchange_capacity(&c, ep, N);
        Traffic *traffic = take(ep * destination_count(ep), sizeof *traffic);
        Group group = {.first = 0, .stride = 1, .size = ep};
        for (group.me = 0; group.me < ep; group.me++)
            random_traffic(traffic + group.me * destination_count(ep), trial % 3 ? N : random_between(0, N), among, &c,
                           group);
        CHECK(2 * room.rows <= (3 * N + N % 2) * c.top_k);
        check_passes(traffic, ep, N, room);
        rings += exchange_plan(group, traffic, room).ring;
    }
    CHECK(rings > 30 && rings < 270);
}

TEST(ranks_share_their_machine) {
    const Limits sharing = {.of = {{.amount = 900}, {.amount = 700, .owner = 1}}, .count = 2};
    const Limits apart = {.of = {{.amount = 900}, {.amount = 310, .owner = 2}}, .count = 2};
    const RankInfo ranks[] = {
        {.host = 1, .cores = {.bits = {0x0F}, .count = 4}, .memory = sharing},
        {.host = 1, .cores = {.bits = {0x0F}, .count = 4}, .memory = sharing},
        {.host = 1, .cores = {.bits = {0xF0}, .count = 4}, .memory = apart},
        {.host = 2, .cores = {.bits = {0x0F}, .count = 4}, .memory = apart},
    };
    CHECK(threads_of_rank(ranks, 4, 0) == 2 && threads_of_rank(ranks, 4, 2) == 4);
    CHECK(neighbours(ranks, 4, 0).on_machine == 3 && neighbours(ranks, 4, 0).on_cores == 2);
    CHECK(neighbours(ranks, 4, 2).on_cores == 1 && neighbours(ranks, 4, 3).on_machine == 1 &&
          memory_per_rank(ranks, 4) == 300);
    CHECK(group_spans_machines(ranks, 4, 2) && !group_spans_machines(ranks, 4, 1) &&
          !group_spans_machines(ranks, 3, 3));
}

TEST(dry_run_of_many_ranks) {
    const char *huge = "--family glm4_moe --layers 61 --dim 7168 --heads 56 --vocab 129280 --experts 256 --top-k 8 "
                       "--expert-dim 2048 --seq-len 4096 --batch 4096 --dry-run --device cpu --gpus 2048";
    const Json *whole = parse(TRAIN("%s", huge).out);
    const Json *spread = parse(TRAIN("%s --ep 64", huge).out);
    double params = number(whole, "params"), experts = 60. * 256 * 3 * 7168 * 2048;
    CHECK(params > 6e11 && number(whole, "all_to_all_bytes_per_step") == 0);
    check_near("ZeRO's bytes", number(whole, "exchanged_bytes_per_step"), 8 * params * 2047 / 2048, 1e-4);
    check_near("gradients", number(json_get(spread, "memory_per_rank"), "gradients"),
               4 * (params - experts + experts / 64), 1e-3);
    check_near("optimizer", number(json_get(spread, "memory_per_rank"), "optimizer"), 8 * params / 2048, 1e-3);
}

TEST(layouts_that_do_not_divide) {
    REFUSED("--ep 2|mpirun", "--ep 2");
    REFUSED("mpirun -np 4|--dry-run --device cpu", "--gpus 4");
    REFUSED("--ep 3|ranks, 4", "--dry-run --device cpu --gpus 4 --ep 3 --experts 6");
    REFUSED("--ep 6|--experts 8|--ep 2", "--dry-run --device cpu --gpus 6 --ep 6");
    REFUSED("3 ranks|--batch 18", "--dry-run --device cpu --gpus 3");
    REFUSED("dense|--ep 1", "--dry-run --device cpu --gpus 2 --ep 2 --experts 0");
}

// Two copies must never train side by side as if each were alone.
TEST(ranks_that_mpi_does_not_see) {
#ifdef WITH_MPI
    const char *remedy = "2 ranks|the mpirun of the MPI";
#else
    const char *remedy = "2 ranks|no MPI|libopenmpi-dev";
#endif
    const char *local = "OMPI_MCA_btl=self OMPI_MCA_ess_singleton_isolated=1 ASAN_OPTIONS=detect_leaks=0";
    check_refusal(shell(text("%s WORLD_SIZE=2 RANK=0 %s", local, COMMAND(TINY)).s), "under torchrun", remedy);
    CHECK(!exists("runs"));
}

TEST(gpu_peaks) {
    static const struct {
        const char *name;
        double tflops;
    } cards[] = {{"NVIDIA H100 80GB HBM3", 989},
                 {"NVIDIA GB200", 2500},
                 {"NVIDIA H20-3e", 148},
                 {"NVIDIA H200", 989},
                 {"NVIDIA H100 PCIe", 756},
                 {"NVIDIA A100-SXM4-80GB", 312},
                 {"NVIDIA A10", 125},
                 {"NVIDIA A10G", 70},
                 {"NVIDIA L4", 121},
                 {"NVIDIA L40S", 362},
                 {"NVIDIA GeForce RTX 4090", 165.2}};
    static const char *const unknown[] = {"NVIDIA RTX A1000", "NVIDIA RTX A4000", "NVIDIA GeForce RTX 4090 Laptop GPU",
                                          "NVIDIA A100-SXM4-40GB MIG 1g.5gb", "gpusim sm_80 (simulated)"};
    for (size_t i = 0; i < LENGTH(cards); i++) CHECK(gpu_peak_tflops(cards[i].name) == cards[i].tflops);
    for (size_t i = 0; i < LENGTH(unknown); i++) CHECK(isnan(gpu_peak_tflops(unknown[i])));
}
