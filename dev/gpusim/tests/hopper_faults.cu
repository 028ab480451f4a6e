// One small pipeline of TMA, mbarriers and wgmma, with a switch for each way to break it.
#include "common.cuh"
#include <cuda.h>
#include <cuda_bf16.h>

enum Break {
    NOTHING,
    INIT_BARRIER,
    FULL_WAIT,
    EMPTY_WAIT,
    FULL_PARITY,
    EMPTY_PARITY,
    PARITY_FLIP,
    FEW_BYTES,
    MANY_BYTES,
    ARRIVALS,
    FREED_EARLY,
    COPY_WAIT,
    PROXY_FENCE,
    LATE_PROXY_FENCE,
    WGMMA_FENCE,
    WGMMA_COMMIT,
    WGMMA_WAIT,
    WARP_STRAYS,
    DESCRIPTORS,
    ODD_REGISTERS,
    STORE_FENCE,
    STORE_BARRIER,
    SOURCE_REUSED,
    STORE_WAIT,
    REGISTERS,
    MAP_ON_STACK,
};

using bf16 = __nv_bfloat16;
constexpr int M = 64, N = 8, K = 64, STRETCHES = 5, A_BYTES = M * K * 2, STAGE = A_BYTES + N * K * 2;
constexpr int RESULT = 2 * STAGE, MBARRIERS = RESULT + M * N * 4, SHARED = MBARRIERS + 4 * 8;
extern __shared__ __align__(1024) char shared[];

#define PTX(text, ...) asm volatile(text ::__VA_ARGS__ : "memory")

__device__ void wait(uint32_t mbarrier, int parity) {
    PTX("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }", "r"(mbarrier),
        "r"(parity));
}
__device__ void arrive(uint32_t mbarrier) { PTX("mbarrier.arrive.shared::cta.b64 _, [%0];", "r"(mbarrier)); }
__device__ uint64_t describe(uint32_t at) { return at / 16 | 1 << 16 | 64ULL << 32 | 1ULL << 62; }

// Thread 0 loads a by TMA, and the first 64 threads copy b.
__device__ void produce(uint32_t start, const CUtensorMap *a, const bf16 *b, Break broken) {
    const uint32_t row = threadIdx.x / 8, piece = threadIdx.x % 8;
    for (int i = 0; i < STRETCHES && threadIdx.x < 64; i++) {
        const uint32_t stage = start + i % 2 * STAGE, full = start + MBARRIERS + i % 2 * 16;
        if (broken != EMPTY_WAIT) wait(full + 8, (i / 2 + (broken != EMPTY_PARITY)) % 2);
        if (threadIdx.x == 0) {
            const int bytes = A_BYTES + 16 * (broken == MANY_BYTES) - A_BYTES / 2 * (broken == FEW_BYTES);
            PTX("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;", "r"(full), "r"(bytes));
            for (int half = 0; half < 2; half++)
                PTX("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], "
                    "[%4];",
                    "r"(stage + half * A_BYTES / 2), "l"(a), "r"(i * K), "r"(half * M / 2), "r"(full));
        }
        PTX("cp.async.cg.shared.global [%0], [%1], 16;", "r"(stage + A_BYTES + row * 128 + (piece ^ row) * 16),
            "l"(b + (row * STRETCHES + i) * K + piece * 8));
        if (broken != COPY_WAIT) PTX("cp.async.wait_all;");
        if (broken != PROXY_FENCE && broken != LATE_PROXY_FENCE) PTX("fence.proxy.async.shared::cta;");
        arrive(full);
        if (broken == LATE_PROXY_FENCE) PTX("fence.proxy.async.shared::cta;");
    }
}

__device__ void consume(uint32_t start, const CUtensorMap *c, Break broken) {
    const int thread = threadIdx.x - 128;
    float sums[4] = {};
    asm volatile("" : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]));
    for (int i = 0; i < STRETCHES; i++) {
        const uint32_t stage = start + i % 2 * STAGE, full = start + MBARRIERS + i % 2 * 16;
        const bool last = i == STRETCHES - 1;
        if (broken != FULL_WAIT) wait(full, broken == PARITY_FLIP ? 0 : (i / 2 + (broken == FULL_PARITY)) % 2);
        if (broken != WGMMA_FENCE) PTX("wgmma.fence.sync.aligned;");
        for (int k = 0; k < K; k += 16)
            asm volatile("{ .reg .pred p; setp.ne.b32 p, 1, 0; wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 "
                         "{%0, %1, %2, %3}, %4, %5, p, 1, 1, 0, 0; }"
                         : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                         : "l"(describe(stage + 2 * (broken == DESCRIPTORS && thread < 32 ? 0 : k))),
                           "l"(describe(stage + A_BYTES + 2 * k)));
        if (broken != WGMMA_COMMIT || !last) PTX("wgmma.commit_group.sync.aligned;");
        if (broken == FREED_EARLY && thread == 0) arrive(full + 8);
        if ((broken != WGMMA_WAIT || !last) && (broken != WARP_STRAYS || thread < 96 || i))
            PTX("wgmma.wait_group.sync.aligned 0;");
        if (broken != FREED_EARLY && thread == 0) arrive(full + 8);
    }
    asm volatile("" : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])::"memory");

    float *result = (float *)(shared + RESULT) + (thread / 32 * 16 + thread % 32 / 4) * N + thread % 4 * 2;
    for (int i = 0; i < 4; i++) result[i / 2 * 8 * N + i % 2] = sums[i];
    if (broken != STORE_FENCE) PTX("fence.proxy.async.shared::cta;");
    if (broken != STORE_BARRIER) PTX("bar.sync 1, 128;");
    if (thread) return;
    PTX("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %1}], [%2];", "l"(c), "r"(0),
        "r"(start + RESULT));
    PTX("cp.async.bulk.commit_group;");
    if (broken == STORE_WAIT) return;
    if (broken != SOURCE_REUSED) PTX("cp.async.bulk.wait_group.read 0;");
    *result = 1000;
}

// c (M - 3, N) = a (M - 3, STRETCHES K) b'
__global__ __launch_bounds__(256, 2) void multiply(const __grid_constant__ CUtensorMap c,
                                                   const __grid_constant__ CUtensorMap a, const bf16 *b, Break broken) {
    const uint32_t start = (uint32_t)__cvta_generic_to_shared(shared);
    for (int i = 0; threadIdx.x == 0 && i < 4; i++)
        PTX("mbarrier.init.shared::cta.b64 [%0], %1;", "r"(start + MBARRIERS + 8 * i),
            "r"(i % 2 ? 1 : 65 - (broken == ARRIVALS)));
    if (broken != INIT_BARRIER) __syncthreads();
    if (threadIdx.x < 128) {
        const CUtensorMap copy = a;
        if (broken == ODD_REGISTERS && threadIdx.x < 32) PTX("setmaxnreg.dec.sync.aligned.u32 32;");
        else PTX("setmaxnreg.dec.sync.aligned.u32 40;"); // from 128
        produce(start, broken == MAP_ON_STACK ? &copy : &a, b, broken);
    } else {
        if (broken == REGISTERS) PTX("setmaxnreg.inc.sync.aligned.u32 224;");
        else PTX("setmaxnreg.inc.sync.aligned.u32 216;");
        consume(start, &c, broken);
    }
}

template <class T>
CUtensorMap map_of(T *at, cuuint64_t rows, cuuint64_t cols, cuuint32_t box_rows, cuuint32_t box_cols) {
    decltype(&cuTensorMapEncodeTiled) encode;
    OK(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", (void **)&encode, 12000, cudaEnableDefault));
    const cuuint64_t sizes[] = {cols, rows}, stride = cols * sizeof(T);
    const cuuint32_t box[] = {box_cols, box_rows}, steps[] = {1, 1};
    static CUtensorMap map; // gcc does not align a result that is not used
    OK(encode(&map, sizeof(T) == 2 ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 : CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 2, at, sizes,
              &stride, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
              sizeof(T) == 2 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_L2_PROMOTION_NONE,
              CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
    return map;
}

static void check_pipeline(Break broken, int rows_past_the_end = 0) {
    const int rows = M - 3, depth = STRETCHES * K;
    const std::vector<bf16> a = small_integers<bf16>(rows * depth), b = small_integers<bf16>(N * depth);
    float *c = fresh<float>(rows * N);
    multiply<<<1, 256, SHARED>>>(map_of(c, rows, N, M, N), map_of(upload(a), rows + rows_past_the_end, depth, M / 2, K),
                                 upload(b), broken);
    std::vector<float> want(rows * N);
    for (int i = 0; i < rows * N; i++)
        for (int k = 0; k < depth; k++) want[i] += float(a[i / N * depth + k]) * float(b[i % N * depth + k]);
    CHECK(download(c, want.size()) == want);
}

#define BREAKS(name, what, report) \
    FAULT(name, report) { check_pipeline(broken ? what : NOTHING); }

BREAKS(no_barrier_after_init, INIT_BARRIER, "mbarrier")
BREAKS(no_wait_for_a_full_stage, FULL_WAIT, "shared memory at|wgmma")
BREAKS(no_wait_for_an_empty_stage, EMPTY_WAIT, "shared memory at|is written")
BREAKS(consumer_starts_at_the_wrong_parity, FULL_PARITY, "shared memory at|wgmma")
BREAKS(producer_starts_at_the_wrong_parity, EMPTY_PARITY, "deadlock|after 0 phases")
BREAKS(parity_is_not_flipped, PARITY_FLIP, "shared memory at|wgmma")
BREAKS(too_few_bytes, FEW_BYTES, "is read while a TMA copy to it has not been waited for")
BREAKS(too_many_bytes, MANY_BYTES, "deadlock|0 arrivals and 16 bytes")
BREAKS(too_many_arrivals, ARRIVALS, "more than its 64 arrivals")
BREAKS(stage_freed_early, FREED_EARLY, "is written, and is read by a wgmma")
BREAKS(no_wait_for_cp_async, COPY_WAIT, "is read while a cp.async")
BREAKS(no_proxy_fence, PROXY_FENCE, "no fence.proxy.async")
BREAKS(proxy_fence_after_the_arrival, LATE_PROXY_FENCE, "no fence.proxy.async")
BREAKS(no_wgmma_fence, WGMMA_FENCE, "no wgmma.fence")
BREAKS(no_wgmma_commit, WGMMA_COMMIT, "register of a wgmma that has not been waited for")
BREAKS(no_wgmma_wait, WGMMA_WAIT, "register of a wgmma that has not been waited for")
BREAKS(one_warp_strays, WARP_STRAYS, "different paths")
BREAKS(one_warp_has_another_descriptor, DESCRIPTORS, "different descriptors")
BREAKS(one_warp_has_other_registers, ODD_REGISTERS, "different paths|setmaxnreg")
BREAKS(no_proxy_fence_before_a_store, STORE_FENCE, "no fence.proxy.async|cp.async.bulk.tensor")
BREAKS(no_barrier_before_a_store, STORE_BARRIER, "race|shared memory at")
BREAKS(source_of_a_store_reused, SOURCE_REUSED, "is written, and is read by a TMA copy")
BREAKS(exit_before_a_store_has_read, STORE_WAIT, "the block exits")
BREAKS(too_many_registers, REGISTERS, "deadlock|more registers")
BREAKS(tensor_map_on_the_stack, MAP_ON_STACK, "__grid_constant__")

FAULT(tensor_larger_than_its_allocation, "out of bounds of an allocation") { check_pipeline(NOTHING, broken); }
FAULT(empty_tensor, "size 1 is 0") { map_of(fresh<bf16>(K), !broken, K, M, K); }
FAULT(ragged_stride, "not a multiple of 16") { map_of(fresh<bf16>(4 * K), 2, K + broken, M, K); }
FAULT(box_wider_than_its_swizzle, "no longer than its swizzle") { map_of(fresh<bf16>(K), 1, K, M, K << broken); }
