// Hopper's own instructions, which need sm_90a:
//   mbarrier   a barrier in shared memory, which can also count the bytes of asynchronous copies
//   TMA        the Tensor Memory Accelerator, by which one thread copies a whole box (a tile) of a matrix
//   wgmma      an asynchronous matrix product by a warpgroup of four warps, from operands in shared memory
// Each is in a form that CUTLASS uses too, since that is what the simulator has been checked against.
#pragma once
#include "moe/base/base.h"
#include "moe/cuda/card.cuh"
#include "moe/cuda/tiles.cuh"
#include <array>
#include <cuda.h>
#include <map>

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool FOR_HOPPER = true;
#else
constexpr bool FOR_HOPPER = false;
#endif

constexpr int WARPGROUP = 4 * WARP;

// Shared memory is divided into boxes of 64 x 64. If a Tile starts on a multiple of 1024 bytes, its swizzle is the one
// that TMA and wgmma call 128B.
constexpr int BOX_SIDE = 64;
using Box = Tile<BOX_SIDE, BOX_SIDE>;

// Returns true in exactly one lane of the warp.
DEVICE bool elected() {
    int yes;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.b32 %0, 1, 0, p; }" : "=r"(yes));
    return yes;
}

// With these, a whole warpgroup gives up registers, or waits until it can have more.
template <int COUNT> DEVICE void lower_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void raise_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// After this fence and then a barrier, TMA and wgmma see what this thread has written to shared memory.
DEVICE void proxy_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ---------------------------------------------------------------------------------------------------------------------
// mbarriers

// An mbarrier is eight bytes of shared memory. It goes through phases, and a phase ends when it has had all its
// arrivals, and all the bytes that those announced.
struct Mbarrier {
    uint32_t at;

    // One thread calls this, and then mbarrier_init_fence. A __syncthreads must follow.
    __device__ __forceinline__ void init(int arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(at), "r"(arrivals) : "memory");
    }

    // Arrives once for the whole warp.
    __device__ __forceinline__ void arrive() const {
        __syncwarp();
        asm volatile("{ .reg .pred p; setp.eq.s32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(at),
                     "r"(lane())
                     : "memory");
    }

    // Arrives for this thread alone, and announces that TMA is about to load this many bytes.
    __device__ __forceinline__ void expect(int bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(at), "r"(bytes) : "memory");
    }

    // Arrives once for the whole warp. The phase also stays open until the cp.async copies that its threads have
    // started so far are complete, though no thread waits for that.
    __device__ __forceinline__ void arrive_after_copies() const {
        asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(at) : "memory");
        arrive();
    }

    // Waits until the latest phase of this parity has ended. On a fresh mbarrier, a wait for parity 1 returns at once.
    __device__ __forceinline__ void wait(int parity) const {
        asm volatile(
            "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }" ::"r"(at),
            "r"(parity)
            : "memory");
    }
};

DEVICE void mbarrier_init_fence() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// ---------------------------------------------------------------------------------------------------------------------
// TMA

// Returns TMA's descriptor for a tensor (count, rows, cols), to be moved in boxes of box_rows x 64. What is outside a
// matrix reads as zeros, and is not written. The maps are cached, since every step uses the same few.
static const CUtensorMap &tensor_map(const bf16 *at, size_t count, size_t rows, size_t cols,
                                     unsigned box_rows = BOX_SIDE) {
    static std::map<std::array<size_t, 5>, CUtensorMap> known;
    const auto [entry, is_new] = known.try_emplace({(size_t)at, count, rows, cols, box_rows});
    CUtensorMap &map = entry->second;
    if (!is_new) return map;

    static const auto encode = DRIVER_FUNCTION(cuTensorMapEncodeTiled);
    const cuuint64_t sizes[] = {cols, rows, count};
    const cuuint64_t strides[] = {cols * sizeof(bf16), rows * cols * sizeof(bf16)};
    const cuuint32_t box[] = {BOX_SIDE, box_rows, 1};
    const cuuint32_t steps[] = {1, 1, 1};
    if (!encode || encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 3, (void *)at, sizes, strides, box, steps,
                          CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                          CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE))
        die("the driver makes no tensor map for %zu matrices of %zu x %zu, and may need updating; use --gemm mma",
            count, rows, cols);
    return map;
}

// Starts a load by TMA. The map must be a __grid_constant__ parameter. The whole box's bytes count towards `landed`.
DEVICE void load_box(Box to, const CUtensorMap &map, int matrix, int row, int col, Mbarrier landed) {
    constexpr uint64_t EVICT_NORMAL = 1ULL << 60;
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to.start),
                 "l"(&map), "r"(col), "r"(row), "r"(matrix), "r"(landed.at), "l"(EVICT_NORMAL)
                 : "memory");
}

// Starts a store by TMA from shared memory, whose writers must have called proxy_fence.
DEVICE void store_box(const CUtensorMap &map, int row, int col, uint32_t from) {
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
                 "r"(col), "r"(row), "r"(0), "r"(from)
                 : "memory");
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until all of this thread's stores but the newest PENDING have read their shared memory.
template <int PENDING> DEVICE void wait_for_stores() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Stores a fragment as the 16 x 16 block whose corner is (0, col). It is the reverse of Tile::a_k_major.
template <class AnyTile> DEVICE void store_fragment(AnyTile tile, int col, Fragment f) {
    asm volatile("stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     tile.address(lane() % 16, col + lane() / 16 * 8)),
                 "r"(f.at[0]), "r"(f.at[1]), "r"(f.at[2]), "r"(f.at[3])
                 : "memory");
}

// ---------------------------------------------------------------------------------------------------------------------
// wgmma. The order is fence_products, add_product_async, commit_products, wait_for_products. Until that wait returns,
// nothing else may touch the accumulators or overwrite the boxes.

// Returns wgmma's descriptor for an operand's 16 values of k from `k` on, in boxes that lie one after another. They are
// K-major unless MN_MAJOR.
template <bool MN_MAJOR> DEVICE uint64_t matrix_descriptor(Box first, int k) {
    constexpr uint64_t EIGHT_ROWS = 8 * BOX_SIDE * 2;
    constexpr uint64_t NEXT_BOX = MN_MAJOR ? Box::BYTES : 16;
    constexpr uint64_t SWIZZLE_128B = 1;
    constexpr uint64_t LAYOUT = NEXT_BOX / 16 << 16 | EIGHT_ROWS / 16 << 32 | SWIZZLE_128B << 62;
    return LAYOUT + (first.start % (1 << 18) / 16 + k * (MN_MAJOR ? BOX_SIDE * 2 : 2) / 16);
}

// Adds a @ b to the warpgroup's (64, 4 J) accumulator. Each warp has 16 of its rows, laid out as at[i] and at[i + 1] of
// an Accumulator are.
template <bool A_MN_MAJOR, bool B_MN_MAJOR, int J>
DEVICE void add_product_async(float (*rows)[J], uint64_t a, uint64_t b) {
    static_assert(J == 32 || J == 64, "the instruction is spelled out for 128 and 256 columns");
    // clang-format off
#define FOUR(j) "+f"(rows[0][j]), "+f"(rows[0][(j) + 1]), "+f"(rows[1][j]), "+f"(rows[1][(j) + 1])
#define SIXTEEN(j) FOUR(j), FOUR((j) + 2), FOUR((j) + 4), FOUR((j) + 6)
#define SIXTY_FOUR(j) SIXTEEN(j), SIXTEEN((j) + 8), SIXTEEN((j) + 16), SIXTEEN((j) + 24)
#define TEN(n) "%" #n "0, %" #n "1, %" #n "2, %" #n "3, %" #n "4, %" #n "5, %" #n "6, %" #n "7, %" #n "8, %" #n "9, "
#define SIXTY TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5)
    if constexpr (J == 32)
        asm volatile("{ .reg .pred adds; setp.ne.b32 adds, 1, 0; wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 "
                     "{" SIXTY "%60, %61, %62, %63}, %64, %65, adds, 1, 1, %66, %67; }"
                     : SIXTY_FOUR(0) : "l"(a), "l"(b), "n"((int)A_MN_MAJOR), "n"((int)B_MN_MAJOR));
    else
        asm volatile("{ .reg .pred adds; setp.ne.b32 adds, 1, 0; wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 "
                     "{" SIXTY TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11)
                     "%120, %121, %122, %123, %124, %125, %126, %127}, %128, %129, adds, 1, 1, %130, %131; }"
                     : SIXTY_FOUR(0), SIXTY_FOUR(32) : "l"(a), "l"(b), "n"((int)A_MN_MAJOR), "n"((int)B_MN_MAJOR));
#undef FOUR
#undef SIXTEEN
#undef SIXTY_FOUR
#undef TEN
#undef SIXTY
    // clang-format on
}

DEVICE void fence_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wait_for_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The compiler does not know that wgmma writes its accumulators asynchronously. This stops it from moving its own uses
// of them across a fence or a wait, as CUTLASS's warpgroup_fence_operand does.
template <class AnyAccumulator> DEVICE void fence_accumulator(AnyAccumulator &acc) {
    UNROLLED for (auto &row : acc.at) { UNROLLED for (float &sum : row) asm volatile("" : "+f"(sum)::"memory"); }
}
