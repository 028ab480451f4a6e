// The grouped GEMM for Hopper. TMA cannot stop at a group's end, so each group's rows must be padded with zeros to a
// multiple of WGMMA_ROWS. A gathered row of -1 is zeros, which makes zeros of the padding in every product after it.
//
// Tile plan: one block stays on each SM, and takes every gridDim.x-th tile. Its first warpgroup is the producer, which
// fills a ring of stages, each 64 of k deep and made of Boxes: by TMA, or by cp.async where rows are gathered. It runs
// on from one tile into the next. The other two warpgroups consume the stages with wgmma, in one of two ways:
//   together   each has 64 rows of a 128 x 256 tile, which takes the fewest bytes for each FLOP
//   in turns   each has a 128 x 128 tile of its own, and multiplies while the other is in its epilogue
#pragma once
#include "grouped_gemm.cuh"
#include "hopper.cuh"

constexpr int WGMMA_ROWS = 128;

template <int N_, bool TURNS_, int STAGES_> struct WgmmaShape {
    static constexpr int M = WGMMA_ROWS, N = N_, K = SIDE, STAGES = STAGES_;
    static constexpr bool TURNS = TURNS_, PADDED = true;
    static constexpr int A_BOXES = M / SIDE, B_BOXES = N / SIDE, STAGE = (A_BOXES + B_BOXES) * Box::BYTES;
    static constexpr int OWN_BOXES = TURNS ? A_BOXES : A_BOXES / 2; // of a, for each consumer
    static_assert(OWN_BOXES * N == 256, "a consumer's thread has 128 sums");

    // Room to align the stages, and after them their mbarriers.
    static constexpr size_t shared(size_t stages) { return 1024 + stages * STAGE + (2 * stages + 2) * 8; }
};
using Together = WgmmaShape<256, false, 4>;
using InTurns = WgmmaShape<128, true, 6>;

// Nothing hides the epilogue of consumers that work together, so as in choose_tiles it needs a long sum before it.
// Adding to an fp32 gradient moves four times the bytes of a plain store.
static Method choose_wgmma(GemmForm form, size_t m, size_t n, size_t k, size_t groups, bool epilogue_loads) {
    bool no_waste = round_up(n, Together::N) == round_up(n, InTurns::N);
    bool enough_tiles = groups * ceil_div(m, Together::M) * ceil_div(n, Together::N) >= 2 * gpu.card.sms;
    return no_waste && enough_tiles && !epilogue_loads && k >= (form == AT_B ? 4096 : 1024) ? TOGETHER : IN_TURNS;
}

enum Gather { NO_GATHER, GATHER_A, GATHER_B };

struct Maps {
    CUtensorMap a, b; // of those that are not gathered
};

// A place in the ring. A stage is full when its bytes have landed, and empty when its consumers are done with it.
template <class S> struct Ring {
    uint32_t start;
    int stages, index, parity;

    __device__ __forceinline__ Box a(int i) const { return {start + index * S::STAGE + i * Box::BYTES}; }
    __device__ __forceinline__ Box b(int i) const { return a(S::A_BOXES + i); }
    __device__ __forceinline__ Mbarrier mbarrier(int i) const { return {start + stages * S::STAGE + 8 * i}; }
    __device__ __forceinline__ Mbarrier turn(int consumer) const { return mbarrier(consumer); }
    __device__ __forceinline__ Mbarrier full() const { return mbarrier(2 + 2 * index); }
    __device__ __forceinline__ Mbarrier empty() const { return mbarrier(3 + 2 * index); }

    __device__ __forceinline__ void advance() {
        if (++index == stages) index = 0, parity ^= 1;
    }
    __device__ __forceinline__ void skip(int count) {
        parity ^= (index + count) / stages % 2, index = (index + count) % stages;
    }
};

// ---------------------------------------------------------------------------------------------------------------------
// The producer

// By one thread. If PAIRED, the first half of the boxes of b are from the first half of the weights, and so on.
template <GemmForm FORM, Gather GATHER, bool PAIRED, class S>
DEVICE void load_stage(const Ring<S> &ring, const Maps &maps, const Work &w, int k) {
    constexpr int A_BOXES = GATHER == GATHER_A ? 0 : S::A_BOXES, B_BOXES = GATHER == GATHER_B ? 0 : S::B_BOXES;
    constexpr int HALVES = PAIRED ? 2 : 1, PER_HALF = S::B_BOXES / HALVES;
    ring.full().expect((A_BOXES + B_BOXES) * Box::BYTES);
    UNROLLED for (int i = 0; i < A_BOXES; i++) {
        const int m = w.row + i * SIDE;
        load_box(ring.a(i), maps.a, 0, FORM == AT_B ? w.first + k : m, FORM == AT_B ? m : k, ring.full());
    }
    UNROLLED for (int j = 0; j < B_BOXES; j++) {
        const int n = w.col / HALVES + j % PER_HALF * SIDE;
        if (FORM == A_BT) load_box(ring.b(j), maps.b, HALVES * w.group + j / PER_HALF, n, k, ring.full());
        else if (FORM == A_B) load_box(ring.b(j), maps.b, w.group, k, n, ring.full());
        else load_box(ring.b(j), maps.b, 0, w.first + k, n, ring.full());
    }
}

// A producer thread's part of the gathered operand. Under AT_B the rows change with k, and all boxes have the same
// ones.
template <GemmForm FORM, Gather GATHER, class S> struct Gatherer {
    static constexpr int BOXES = GATHER == GATHER_A ? S::A_BOXES : S::B_BOXES, SETS = FORM == AT_B ? 1 : BOXES;
    int source[SETS][Box::rows_each<WARPGROUP>];

    __device__ __forceinline__ void look_up(const Gemm &g, int first) {
        const int *rows = (GATHER == GATHER_A ? g.a_rows : g.b_rows) + first;
        UNROLLED for (int set = 0; set < SETS; set++) {
            UNROLLED for (int i = 0; i < Box::rows_each<WARPGROUP>; i++) {
                source[set][i] = rows[set * SIDE + Box::own_row<WARPGROUP>(i)];
            }
        }
    }

    __device__ __forceinline__ void copy(const Ring<S> &ring, const Gemm &g, const Work &w, int k) const {
        const int width = FORM != AT_B ? g.k : GATHER == GATHER_A ? g.m : g.n;
        UNROLLED for (int box = 0; box < BOXES; box++) {
            const int col = FORM != AT_B ? k : (GATHER == GATHER_A ? w.row : w.col) + box * SIDE;
            const Box to = GATHER == GATHER_A ? ring.a(box) : ring.b(box);
            to.fill<WARPGROUP>(
                GATHER == GATHER_A ? g.a : g.b, width, [&](int i) { return source[box % SETS][i]; }, col, width);
        }
        commit_copies();
    }
};

// Without a gather it is one warp's work. With one, each thread must see its copies land and fence them before the
// stage is full. So that it never stands still for that, it hands a stage over half a ring after it began to fill it.
template <GemmForm FORM, Gather GATHER, bool PAIRED, class S>
DEVICE void produce(Ring<S> ring, const Maps &maps, const Gemm &g) {
    if (GATHER == NO_GATHER && warp() > 0) return;
    Gatherer<FORM, GATHER, S> next = {};
    Ring<S> oldest = ring;
    int in_flight = 0;
    auto hand_over = [&] { proxy_fence(), oldest.full().arrive(), oldest.advance(); };

    Work w;
    for (int tile = blockIdx.x; find_work<FORM, S>(w, g, tile); tile += gridDim.x) {
        for (int k = 0; k < w.depth; k += S::K) {
            // Outside the loop, this would make the compiler keep a pointer for each row, and spill.
            if (GATHER != NO_GATHER && k == 0) next.look_up(g, FORM == AT_B ? w.first : w.row);
            const Gatherer<FORM, GATHER, S> gatherer = next; // a stage early, so that no copy waits for its address
            if (GATHER != NO_GATHER && FORM == AT_B) next.look_up(g, w.first + min(k + S::K, w.depth - S::K));
            ring.empty().wait(ring.parity ^ 1);
            if (warp() == 0 && elected()) load_stage<FORM, GATHER, PAIRED>(ring, maps, w, k);
            __syncwarp();
            if (GATHER != NO_GATHER) gatherer.copy(ring, g, w, k), in_flight++;
            ring.advance();
            if (in_flight <= ring.stages / 2) continue;
            if (ring.stages / 2 >= 3) wait_for_own_copies<3>();
            else if (ring.stages / 2 == 2) wait_for_own_copies<2>();
            else wait_for_own_copies<1>();
            hand_over(), in_flight--;
        }
    }
    if (in_flight) wait_for_own_copies<0>();
    for (; in_flight; in_flight--) hand_over();
}

// ---------------------------------------------------------------------------------------------------------------------
// The consumers

// One stage's products are always queued behind the last's, which is freed when it is done.
template <GemmForm FORM, class S, class Epilogue>
DEVICE void consume(Ring<S> ring, int me, const Gemm &g, const Epilogue &epilogue) {
    constexpr bool A_DOWN = FORM == AT_B, B_DOWN = FORM != A_BT;
    const int first_box = S::TURNS ? 0 : me * S::OWN_BOXES;
    Work w;
    for (int tile = blockIdx.x, count = 0; find_work<FORM, S>(w, g, tile); tile += gridDim.x, count++) {
        if (S::TURNS && count % 2 != me) {
            ring.skip((w.depth + S::K - 1) / S::K);
            continue;
        }
        Sums<16 * S::OWN_BOXES, S::N, SIDE> sums = {};
        pin(sums);
        if (S::TURNS) ring.turn(me).wait((count + 1) / 2 % 2 ^ 1); // or a parity could be taken for an earlier phase's
        Mbarrier last = {};
#pragma unroll 1
        for (int k = 0; k < w.depth; k += S::K, last = ring.empty(), ring.advance()) {
            ring.full().wait(ring.parity);
            fence_products();
            UNROLLED for (int step = 0; step < S::K; step += 16) {
                UNROLLED for (int i = 0; i < S::OWN_BOXES; i++) {
                    add_product_async<A_DOWN, B_DOWN>(sums.at + 2 * i, describe<A_DOWN>(ring.a(first_box + i), step),
                                                      describe<B_DOWN>(ring.b(0), step));
                }
            }
            commit_products();
            wait_for_products<1>();
            if (k) last.arrive();
        }
        if (S::TURNS) ring.turn(1 - me).arrive();
        wait_for_products<0>();
        last.arrive();
        pin(sums);
        finish_tile<FORM>(sums, g, epilogue, w, first_box * SIDE + warp() % 4 * 16, 0);
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// The kernel

template <GemmForm FORM, Gather GATHER, class S, class Epilogue>
static __global__ __launch_bounds__(3 * WARPGROUP, 1) void wgmma_gemm_kernel(const __grid_constant__ Maps maps, Gemm g,
                                                                             Epilogue epilogue, int stages) {
    if constexpr (FOR_HOPPER) {
        const Ring<S> ring = {(shared_address(shared_memory) + 1023) / 1024 * 1024, stages};
        if (threadIdx.x == 0) {
            for (Ring<S> each = ring; !each.parity; each.advance())
                each.full().init(GATHER == NO_GATHER ? 1 : 1 + 4), each.empty().init(S::TURNS ? 4 : 8); // warps
            ring.turn(0).init(4), ring.turn(1).init(4);
        }
        __syncthreads();
        const int role = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0); // tells ptxas that the lanes agree
        constexpr int FOR_PRODUCER = FORM == AT_B ? 56 : 40;                 // all start with 168
        if (role == 0) {
            lower_registers<FOR_PRODUCER>();
            produce<FORM, GATHER, Epilogue::PAIRED>(ring, maps, g);
        } else {
            raise_registers<(3 * 168 - FOR_PRODUCER) / 2>();
            consume<FORM>(ring, role - 1, g, epilogue);
        }
    } else {
        __trap();
    }
}

// How the kernel sits on the card. It takes at least three stages, and with 0, as many as its shape says.
struct Residence {
    size_t blocks, stages;
};

template <GemmForm FORM, Gather GATHER, class S, class Epilogue>
static void launch_wgmma(Residence residence, const Gemm &g, Epilogue epilogue) {
    const size_t rows = padded_rows(FORM == AT_B ? g.k : g.m, g.groups, WGMMA_ROWS), halves = Epilogue::PAIRED ? 2 : 1;
    const size_t stages = residence.stages ? residence.stages : S::STAGES;
    Maps maps = {};
    if (GATHER != GATHER_A) make_map(maps.a, g.a, 1, rows, FORM == AT_B ? g.m : g.k);
    if (FORM == A_BT) make_map(maps.b, g.b, halves * g.groups, g.n / halves, g.k);
    else if (FORM == A_B) make_map(maps.b, g.b, g.groups, g.k, g.n);
    else if (GATHER != GATHER_B) make_map(maps.b, g.b, 1, rows, g.n);
    launch_with_shared(wgmma_gemm_kernel<FORM, GATHER, S, Epilogue>,
                       min_size(residence.blocks, count_tiles<FORM, S>(g)), 3 * WARPGROUP, S::shared(stages), maps, g,
                       epilogue, stages);
}

template <GemmForm FORM, Gather GATHER, class Epilogue>
static void wgmma_gemm(Method method, Residence residence, const Gemm &g, Epilogue epilogue) {
    if (method == TOGETHER) launch_wgmma<FORM, GATHER, Together>(residence, g, epilogue);
    else launch_wgmma<FORM, GATHER, InTurns>(residence, g, epilogue);
}
