// The grouped GEMM for Hopper. TMA cannot stop at a group's end, so each group's rows must be padded with zeros to a
// multiple of WGMMA_ROWS. A gathered row of -1 is zeros, so the padding stays zero through every later product.
//
// Tile plan: the kernel is persistent and warp-specialised, as CUTLASS's are. One block stays on each SM, and works
// through many tiles. Its first warpgroup is the producer, which picks the tiles and fills a ring buffer of stages in
// shared memory. A stage holds 64 values of k of both operands, as Boxes. They are loaded by TMA, or by cp.async where
// rows are gathered. The producer runs on from one tile into the next without a pause. The other two warpgroups are the
// consumers, which multiply the stages with wgmma, on one of CUTLASS's two schedules:
//   cooperative   each has 64 rows of one 128 x 256 tile, which loads the fewest bytes for each FLOP
//   ping-pong     each has a 128 x 128 tile of its own, and multiplies while the other runs its epilogue
#pragma once
#include "moe/base/base.h"
#include "moe/cuda/card.cuh"
#include "moe/cuda/grouped_gemm.cuh"
#include "moe/cuda/hopper.cuh"
#include "moe/cuda/tiles.cuh"
#include "moe/model/gpu_sizes.h"
#include "moe/model/kernel_choices.h"
#include <type_traits>

constexpr int CONSUMER_WARPS = 8;
constexpr int MAX_STAGES = 6;

template <int N_, bool PING_PONG_> struct WgmmaShape {
    static constexpr int M = WGMMA_ROWS, N = N_, K = BOX_SIDE;
    static constexpr bool PING_PONG = PING_PONG_;
    static constexpr bool PADDED = true;
    static constexpr int A_BOXES = M / BOX_SIDE;
    static constexpr int B_BOXES = N / BOX_SIDE;
    static constexpr int STAGE = (A_BOXES + B_BOXES) * Box::BYTES;
    static constexpr int OWN_BOXES = PING_PONG ? A_BOXES : A_BOXES / 2; // the boxes of a that each consumer reads
    static_assert(OWN_BOXES * N == 256, "a consumer's thread has 128 accumulators");
};
using Cooperative = WgmmaShape<256, false>;
using PingPong = WgmmaShape<128, true>;

enum Gather { NO_GATHER, GATHER_A, GATHER_B };

// A bf16 result with no epilogue is stored by TMA. For that, each consumer warp has two staging tiles in shared memory,
// after the ring.
template <GemmForm FORM, class Epilogue>
constexpr bool STORES_BY_TMA = (FORM != AT_B) && std::is_same_v<Epilogue, NoEpilogue>;
using StagingTile = Tile<16, BOX_SIDE>;
constexpr int STAGING_BYTES = CONSUMER_WARPS * 2 * StagingTile::BYTES;

struct Maps {
    CUtensorMap a, b, c; // only those that TMA moves are set
};

// ---------------------------------------------------------------------------------------------------------------------
// From the producer to the consumers

constexpr int QUEUED_TILES = 4;

// The mbarriers, each with what the end of its phase means, and the queue of tiles.
static __shared__ struct {
    uint64_t full[MAX_STAGES];     // a stage's copies are complete
    uint64_t empty[MAX_STAGES];    // its consumers are done with it
    uint64_t posted[QUEUED_TILES]; // a tile is in the queue
    uint64_t taken[QUEUED_TILES];  // every warp has read that tile
    uint64_t order[2];             // under ping-pong, the other consumer has issued its products
    WorkTile tiles[QUEUED_TILES];
} pipeline;

DEVICE Mbarrier mbarrier(uint64_t &word) { return {shared_address(&word)}; }

// A position in the ring of stages, like CUTLASS's PipelineState. The parity flips each time it wraps round.
template <class S> struct Ring {
    uint32_t start;
    int stages, index, parity;

    __device__ __forceinline__ Box a(int i) const { return {start + index * S::STAGE + i * Box::BYTES}; }
    __device__ __forceinline__ Box b(int i) const { return a(S::A_BOXES + i); }
    __device__ __forceinline__ Mbarrier full() const { return mbarrier(pipeline.full[index]); }
    __device__ __forceinline__ Mbarrier empty() const { return mbarrier(pipeline.empty[index]); }
    __device__ __forceinline__ uint32_t end() const { return start + stages * S::STAGE; }

    __device__ __forceinline__ void advance() {
        if (++index < stages) return;
        index = 0;
        parity ^= 1;
    }
    __device__ __forceinline__ void skip(int count) {
        parity ^= (index + count) / stages % 2;
        index = (index + count) % stages;
    }
};

// One warp of the producer finds the block's count-th tile, and puts it in the queue for all the others. A group of -1
// means that there are no more.
template <GemmForm FORM, class S> DEVICE void post_tile(int count, const Gemm &g, int number) {
    const int slot = count % QUEUED_TILES;
    WorkTile w = {};
    if (!find_tile<FORM, S>(w, g, number)) w.group = -1;
    mbarrier(pipeline.taken[slot]).wait(count / QUEUED_TILES % 2 ^ 1);
    if (lane() == 0) pipeline.tiles[slot] = w;
    mbarrier(pipeline.posted[slot]).arrive();
}

// Waits for the block's count-th tile, and returns false if there is none.
DEVICE bool take_tile(WorkTile &w, int count) {
    const int slot = count % QUEUED_TILES;
    mbarrier(pipeline.posted[slot]).wait(count / QUEUED_TILES % 2);
    w = pipeline.tiles[slot];
    w.k = __shfl_sync(ALL_LANES, w.k, 0); // tells ptxas that the lanes go round the main loop together
    mbarrier(pipeline.taken[slot]).arrive();
    return __shfl_sync(ALL_LANES, w.group, 0) >= 0;
}

// ---------------------------------------------------------------------------------------------------------------------
// The producer

// One thread calls this, to start a stage's TMA loads. If PAIRED, the first half of the boxes of b come from the first
// half of the weights, and the second from the second.
template <GemmForm FORM, Gather GATHER, bool PAIRED, class S>
DEVICE void load_stage(const Ring<S> &ring, const Maps &maps, const WorkTile &w, int k) {
    constexpr int A_BOXES = GATHER == GATHER_A ? 0 : S::A_BOXES;
    constexpr int B_BOXES = GATHER == GATHER_B ? 0 : S::B_BOXES;
    constexpr int HALVES = PAIRED ? 2 : 1;
    constexpr int PER_HALF = S::B_BOXES / HALVES;
    ring.full().expect((A_BOXES + B_BOXES) * Box::BYTES);
    UNROLLED for (int i = 0; i < A_BOXES; i++) {
        const int m = w.row + i * BOX_SIDE;
        load_box(ring.a(i), maps.a, 0, FORM == AT_B ? w.first + k : m, FORM == AT_B ? m : k, ring.full());
    }
    UNROLLED for (int j = 0; j < B_BOXES; j++) {
        const int n = w.col / HALVES + j % PER_HALF * BOX_SIDE;
        if (FORM == A_BT) load_box(ring.b(j), maps.b, HALVES * w.group + j / PER_HALF, n, k, ring.full());
        else if (FORM == A_B) load_box(ring.b(j), maps.b, w.group, k, n, ring.full());
        else load_box(ring.b(j), maps.b, 0, w.first + k, n, ring.full());
    }
}

// The indices of 128 gathered rows. Each producer warp copies 32 of the rows, and each of its lanes keeps the index of
// one. A warp has four adjacent rows out of every 16, so its quad j keeps the j-th four. Eight lanes copy each row.
struct GatherIndices {
    int index;

    DEVICE GatherIndices look_up(const int *rows) { return {rows[lane() / 4 * 16 + warp() * 4 + lane() % 4]}; }

    // Returns the index for Box::own_row(i), in the first or the second 64 rows.
    __device__ __forceinline__ int of(int half, int i) const {
        return __shfl_sync(ALL_LANES, index, half * 16 + i * 4 + lane() / 8);
    }
};

// Starts the copies of a stage's gathered operand. Under AT_B all its boxes have the same 64 rows, which are one `half`
// of the 128.
template <GemmForm FORM, Gather GATHER, class S>
DEVICE void gather_stage(const Ring<S> &ring, const Gemm &g, const WorkTile &w, int k, GatherIndices indices,
                         int half) {
    const int width = FORM != AT_B ? g.k : GATHER == GATHER_A ? g.m : g.n;
    int source[Box::rows_each<WARPGROUP>];
    UNROLLED for (int box = 0; box < (GATHER == GATHER_A ? S::A_BOXES : S::B_BOXES); box++) {
        UNROLLED for (int i = 0; i < Box::rows_each<WARPGROUP>; i++) {
            if (FORM != AT_B || box == 0) source[i] = indices.of(FORM == AT_B ? half : box, i);
        }
        const int col = FORM != AT_B ? k : (GATHER == GATHER_A ? w.row : w.col) + box * BOX_SIDE;
        const Box to = GATHER == GATHER_A ? ring.a(box) : ring.b(box);
        auto row = [&](int i) { return source[i]; };
        to.fill<WARPGROUP>(GATHER == GATHER_A ? g.a : g.b, width, row, col, width);
    }
    ring.full().arrive_after_copies();
}

// Under AT_B a tile's time grows with its group's rows, so the scheduling is dynamic: each block draws its next tile
// from a counter, the largest first. There is one draw for each tile, so the counter wraps to 0 for the next launch.
template <class S> DEVICE int draw_tile(unsigned *counter, const Gemm &g) {
    const unsigned tiles = g.groups * ((g.m + S::M - 1) / S::M) * ((g.n + S::N - 1) / S::N);
    return threadIdx.x == 0 ? atomicInc(counter, tiles - 1) : 0;
}

// The producer's loop. Without a gather, one warp is enough. It never waits for a copy, since each copy signals its
// stage's mbarrier by itself.
template <GemmForm FORM, Gather GATHER, bool PAIRED, class S>
DEVICE void produce(Ring<S> ring, const Maps &maps, const Gemm &g, unsigned *counter) {
    static_assert(FORM != AT_B || GATHER != NO_GATHER, "a weight's gradient gathers one of its operands");
    if (GATHER == NO_GATHER && warp() > 0) return;
    const int *rows = GATHER == GATHER_A ? g.a_rows : g.b_rows;
    for (int count = 0, number = blockIdx.x;; count++) {
        if (warp() == 0) post_tile<FORM, S>(count, g, number);
        WorkTile w;
        if (!take_tile(w, count)) break;
        GatherIndices indices = {};
        if (GATHER != NO_GATHER && w.k) indices = GatherIndices::look_up(rows + (FORM == AT_B ? w.first : w.row));
        auto fill_stage = [&](int k, int half) {
            ring.empty().wait(ring.parity ^ 1);
            if (warp() == 0 && elected()) load_stage<FORM, GATHER, PAIRED>(ring, maps, w, k);
            __syncwarp();
            if (GATHER != NO_GATHER) gather_stage<FORM, GATHER>(ring, g, w, k, indices, half);
            ring.advance();
        };

        if constexpr (FORM == AT_B) {
            // The rows change with k, so the next indices, or the next tile, are asked for two stages early.
            int drawn = w.k ? 0 : draw_tile<S>(counter, g);
#pragma unroll 1
            for (int k = 0; k < w.k; k += WGMMA_ROWS) {
                const GatherIndices next =
                    GatherIndices::look_up(rows + w.first + min(k + WGMMA_ROWS, w.k - WGMMA_ROWS));
                if (k + WGMMA_ROWS == w.k) drawn = draw_tile<S>(counter, g);
                fill_stage(k, 0);
                fill_stage(k + S::K, 1);
                indices = next;
            }
            number = gridDim.x + __shfl_sync(ALL_LANES, drawn, 0);
        } else {
#pragma unroll 1
            for (int k = 0; k < w.k; k += S::K) fill_stage(k, 0);
            number += gridDim.x;
        }
    }
    // A thread must not exit before its copies are complete, which they are once the consumers have freed every stage.
    for (int stage = 0; stage < ring.stages; stage++) {
        ring.empty().wait(ring.parity ^ 1);
        ring.advance();
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// The consumers

// Stores a warp's accumulator, whose corner is (row, col), to c. It fills one staging tile while TMA reads the other.
template <class AnyAccumulator>
DEVICE void store_by_tma(const AnyAccumulator &acc, const CUtensorMap &c, uint32_t staging, int row, int col) {
    constexpr int ACROSS = 4 * AnyAccumulator::J / BOX_SIDE;
    UNROLLED for (int piece = 0; piece < AnyAccumulator::I / 2 * ACROSS; piece++) {
        const int i = piece / ACROSS * 2;
        const int first = piece % ACROSS * BOX_SIDE;
        const StagingTile tile = {staging + piece % 2 * StagingTile::BYTES};
        if (lane() == 0) wait_for_stores<1>();
        __syncwarp();
        UNROLLED for (int n = 0; n < BOX_SIDE; n += 16) store_fragment(tile, n, acc.as_a(8 * i, first + n));
        proxy_fence();
        __syncwarp();
        if (lane() == 0) store_box(c, row + acc.row(i), col + first, tile.start);
    }
}

// A consumer's loop, where `me` is 0 or 1. It issues a stage's products before it waits for those of the previous
// stage, so the tensor cores always have work queued. Then it frees the previous stage.
template <GemmForm FORM, class S, class Epilogue>
DEVICE void consume(Ring<S> ring, int me, const Maps &maps, const Gemm &g, const Epilogue &epilogue) {
    using OwnAccumulator = Accumulator<16 * S::OWN_BOXES, S::N, BOX_SIDE>;
    constexpr bool A_MN_MAJOR = FORM == AT_B;
    constexpr bool B_MN_MAJOR = FORM != A_BT;
    const int first_box = S::PING_PONG ? 0 : me * S::OWN_BOXES;
    const int m = first_box * BOX_SIDE + warp() % 4 * 16;
    WorkTile w;
    for (int count = 0; take_tile(w, count); count++) {
        if (S::PING_PONG && count % 2 != me) {
            ring.skip((w.k + S::K - 1) / S::K);
            continue;
        }
        if (FORM == AT_B) prefetch_gradient<OwnAccumulator>(g, w, m, 0);
        OwnAccumulator acc = {};
        fence_accumulator(acc);
        // This waits until the other consumer has been through tile count - 1; for the first tile it passes at once.
        // Without it, a stage's parity could be taken for that of an earlier phase.
        if (S::PING_PONG) mbarrier(pipeline.order[me]).wait((count + 1) / 2 % 2 ^ 1);
        Mbarrier last = {};
#pragma unroll 1
        for (int k = 0; k < w.k; k += S::K) {
            ring.full().wait(ring.parity);
            fence_products();
            UNROLLED for (int step = 0; step < S::K; step += 16) {
                UNROLLED for (int i = 0; i < S::OWN_BOXES; i++) {
                    add_product_async<A_MN_MAJOR, B_MN_MAJOR>(
                        acc.at + 2 * i, matrix_descriptor<A_MN_MAJOR>(ring.a(first_box + i), step),
                        matrix_descriptor<B_MN_MAJOR>(ring.b(0), step));
                }
            }
            commit_products();
            wait_for_products<1>();
            if (k) last.arrive();
            last = ring.empty();
            ring.advance();
        }
        if (S::PING_PONG) mbarrier(pipeline.order[1 - me]).arrive();
        wait_for_products<0>();
        if (w.k) last.arrive();
        fence_accumulator(acc);
        if constexpr (STORES_BY_TMA<FORM, Epilogue>)
            store_by_tma(acc, maps.c, ring.end() + (warp() - 4) * 2 * StagingTile::BYTES, w.row + m, w.col);
        else finish_tile<FORM>(acc, g, epilogue, w, m, 0);
    }
    if (STORES_BY_TMA<FORM, Epilogue> && lane() == 0) wait_for_stores<0>();
}

// ---------------------------------------------------------------------------------------------------------------------
// The kernel

// One thread calls this. Each mbarrier expects one arrival from each warp that signals it, and `full` expects one for
// the stage's TMA loads.
template <Gather GATHER, class S> DEVICE void init_pipeline() {
    for (uint64_t &word : pipeline.full) mbarrier(word).init(GATHER == NO_GATHER ? 1 : 1 + 4);
    for (uint64_t &word : pipeline.empty) mbarrier(word).init(S::PING_PONG ? CONSUMER_WARPS / 2 : CONSUMER_WARPS);
    for (uint64_t &word : pipeline.posted) mbarrier(word).init(1);
    for (uint64_t &word : pipeline.taken) mbarrier(word).init(CONSUMER_WARPS + (GATHER == NO_GATHER ? 1 : 4));
    for (uint64_t &word : pipeline.order) mbarrier(word).init(CONSUMER_WARPS / 2);
    mbarrier_init_fence();
}

template <GemmForm FORM, Gather GATHER, class S, class Epilogue>
static __global__ __launch_bounds__(3 * WARPGROUP, 1) void wgmma_gemm_kernel(const __grid_constant__ Maps maps, Gemm g,
                                                                             Epilogue epilogue, int stages,
                                                                             unsigned *counter) {
    if constexpr (FOR_HOPPER) {
        const Ring<S> ring = {.start = (shared_address(shared_memory) + 1023) / 1024 * 1024, .stages = stages};
        if (threadIdx.x == 0) init_pipeline<GATHER, S>();
        __syncthreads();
        const int role = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0); // tells ptxas that the lanes agree
        constexpr int FOR_PRODUCER = GATHER == NO_GATHER ? 40 : 56; // registers a thread; all warpgroups start with 168
        if (role == 0) {
            lower_registers<FOR_PRODUCER>();
            produce<FORM, GATHER, Epilogue::PAIRED>(ring, maps, g, counter);
        } else {
            raise_registers<(3 * 168 - FOR_PRODUCER) / 2>();
            consume<FORM>(ring, role - 1, maps, g, epilogue);
        }
    } else {
        __trap();
    }
}

// The grid has a block for each SM that is not left to NCCL, up to max_blocks.
template <GemmForm FORM, Gather GATHER, class S, class Epilogue>
static void launch_wgmma(int stages, size_t max_blocks, const Gemm &g, Epilogue epilogue) {
    constexpr bool BY_TMA = STORES_BY_TMA<FORM, Epilogue>;
    const size_t halves = Epilogue::PAIRED ? 2 : 1;
    const size_t shared = 1024 + stages * S::STAGE + (BY_TMA ? STAGING_BYTES : 0); // with room to align the stages
    assert(stages <= MAX_STAGES);
    Maps maps = {};
    if (GATHER != GATHER_A) maps.a = tensor_map(g.a, 1, g.capacity, FORM == AT_B ? g.m : g.k);
    if (FORM == A_BT) maps.b = tensor_map(g.b, halves * g.groups, g.n / halves, g.k);
    else if (FORM == A_B) maps.b = tensor_map(g.b, g.groups, g.k, g.n);
    else if (GATHER != GATHER_B) maps.b = tensor_map(g.b, 1, g.capacity, g.n);
    if (BY_TMA) maps.c = tensor_map((const bf16 *)g.c, 1, g.capacity, g.n, 16);
    const size_t blocks = min_size(min_size(gpu.compute_sms, max_blocks), count_tiles<FORM, S>(g));
    launch_with_shared(wgmma_gemm_kernel<FORM, GATHER, S, Epilogue>, blocks, 3 * WARPGROUP, shared, maps, g, epilogue,
                       stages, gpu.tile_counter);
}

template <GemmForm FORM, Gather GATHER, class Epilogue>
static void wgmma_gemm(Tiling tiling, size_t max_blocks, const Gemm &g, Epilogue epilogue) {
    const int stages = tilings[tiling].stages;
    if (tiling >= COOPERATIVE_4) launch_wgmma<FORM, GATHER, Cooperative>(stages, max_blocks, g, epilogue);
    else launch_wgmma<FORM, GATHER, PingPong>(stages, max_blocks, g, epilogue);
}
