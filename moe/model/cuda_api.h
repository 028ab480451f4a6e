// The interface between the C half of the program and train_moe.cu. It is all that they know of each other.
#pragma once
#include "moe/base/base.h"
#include "moe/model/backend.h"
#include "moe/model/config.h"
#include "moe/model/dispatch.h"
#include "moe/model/kernel_choices.h"
#include "moe/model/plan.h"
#include "moe/model/rope.h"
#include "moe/model/sharding.h"

enum { MAX_GPU_EXPERTS = 512, MAX_GPU_TOP_K = 16 };
enum { MAX_GPU_EP = MAX_GPU_EXPERTS / EXCHANGE_CHUNKS }; // since destinations are sorted as experts are

// When a kernel is being tried out, an error that has one of these phrases is not counted as that kernel's fault.
#define CUDNN_DECLINES "cuDNN cannot take this shape on this card"
#define OUT_OF_GPU_MEMORY "ran out of memory"

typedef struct {
    char name[256];
    uint64_t id;             // the same in every process that sees this card
    size_t visible;          // how many cards this process sees, which is 0 without a driver
    size_t arch;             // 90 for compute capability 9.0
    size_t sms;              // its streaming multiprocessors
    size_t shared;           // the bytes of shared memory that a block may have
    size_t l2, memory, free; // the bytes of its L2 cache, of its memory, and of that which is free
    bool wgmma;              // it is a Hopper card, and this build has the code for one; known only once it is open
    char problem[512];       // why it cannot be used, with the remedy; or ""
} Card;

// What the CUDA model needs from the rest of the program.
typedef struct {
    void (*die)(const char *message);
    // Copies rank 0's data to all ranks.
    void (*broadcast)(void *data, size_t bytes);
    // The buffer has a piece of `bytes` for each rank. Each has filled in its own, and left the others zeroed.
    void (*all_gather)(void *pieces, size_t bytes);
    bool (*on_any_rank)(bool condition);
    // Starts a watchdog: `what` must end within the time limit. NULL says that it has ended.
    void (*watch)(const char *what);
    // Adds to a name's totals for --profile.
    void (*charge)(const char *name, double seconds, double flops);

    double *waited;    // counts the seconds in which the card waited for other ranks
    size_t *sent;      // counts the bytes that were sent to them
    double time_limit; // in seconds
} Host;

// How many SMs NCCL may take.
typedef struct {
    size_t weights; // for ZeRO-1's weights and gradients
    size_t tokens;  // for the all-to-all
} CommSms;

// The milliseconds of each product under each tiling. They are 0 for a tiling that was not timed.
typedef struct {
    double ms[NUM_TILINGS][NUM_PRODUCTS];
} ExpertTimes;

// What one rank finds in a trial all-to-all.
typedef struct {
    Text unavailable; // why it could not be tried, or ""; if one rank has a reason, all have
    bool right;
    double ms;
} ExchangeTrial;

// What the rest of the program can ask of the CUDA model.
typedef struct {
    // Describes this rank's card, without opening it.
    Card (*find)(size_t local_rank);
    // Opens the card that was found.
    Card (*open)(Host host);
    // Starts NCCL. All ranks call it together. It is NULL in a build without NCCL.
    void (*connect)(Layout layout, CommSms sms);
    void (*close)(void);

    // Times one layer's experts, with each tiling of plan->kernels.gemm.
    ExpertTimes (*time_experts)(const Plan *plan);
    // Returns the milliseconds of one layer's attention, forward and backward. It dies if cuDNN's results are wrong.
    double (*time_attention)(const Plan *plan);
    // Sends this many tokens, of width C and with K choices, to each peer in the expert group. All ranks call it
    // together.
    ExchangeTrial (*try_exchange)(ExchangeChoice transport, Layout layout, size_t tokens, size_t C, size_t K);

    bool cudnn; // this build has cuDNN
    Backend backend;
} Cuda;

#ifdef __cplusplus
extern "C" const Cuda *cuda_model(void);
#elif defined(WITH_CUDA)
const Cuda *cuda_model(void);
#else
static inline const Cuda *cuda_model(void) { return NULL; }
#endif

// Attention has kernels for heads of 32, 64 and 128. Under latent attention, those of q and k may also be half as wide
// again as those of v. RoPE's kernels take eight pairs of channels at a time.
static inline Text gpu_head_problem(const Config *c) {
    const size_t qk = qk_head_dim(c);
    const size_t v = v_head_dim(c);
    const size_t turned = rotary_width(c);
    const bool has_kernel = (v == 32 || v == 64 || v == 128) && (qk == v || qk == v + v / 2);
    if (!c->kv_rank) {
        if (!has_kernel) return text("heads of %zu have no GPU kernel; make --head-dim 32, 64 or 128", qk);
        if (turned % 16 == 0) return text("%s", "");
        return text("RoPE on a GPU turns a multiple of 16 channels, not %zu; use --rotary-fraction %g", turned,
                    (double)round_up(turned, 16) / (double)qk);
    }
    const size_t nearest = v <= 32 ? 32 : v <= 64 ? 64 : 128;
    const Text remedy = text("use --head-dim %zu --rope-dim %zu --v-dim %zu", nearest, nearest / 2, nearest);
    if (!has_kernel) return text("heads of %zu for q and k, with %zu for v, have no GPU kernel; %s", qk, v, remedy.s);
    if (turned % 16) return text("RoPE on a GPU turns a multiple of 16 channels, not %zu; %s", turned, remedy.s);
    return text("%s", "");
}

// Returns why the kernels cannot compute a model, with the remedy; or "".
static inline Text gpu_shape_problem(const Config *c) {
    const struct {
        const char *flag;
        size_t width;
    } widths[] = {{.flag = "dim", .width = c->dim},
                  {.flag = "expert-dim", .width = c->expert_dim},
                  {.flag = "dense-dim", .width = c->dense_dim},
                  {.flag = "kv-rank", .width = c->kv_rank},
                  {.flag = "q-rank", .width = c->q_rank}};
    const Text of_heads = gpu_head_problem(c);
    if (*of_heads.s) return of_heads;
    for (size_t i = 0; i < LENGTH(widths); i++)
        if (widths[i].width % 8)
            return text("widths on a GPU are multiples of 8; change --%s from %zu to %zu", widths[i].flag,
                        widths[i].width, round_up(widths[i].width, 8));
    if (c->shared_dim % 8)
        return text("widths on a GPU are multiples of 8; change the shared expert's in the config from %zu to %zu",
                    c->shared_dim, round_up(c->shared_dim, 8));
    if (c->experts > MAX_GPU_EXPERTS || c->top_k > MAX_GPU_TOP_K)
        return text("a GPU routes to at most %d of %d experts; lower --top-k or --experts", MAX_GPU_TOP_K,
                    MAX_GPU_EXPERTS);
    return text("%s", "");
}

// Returns the remedy for an error of NCCL's. "Invalid device ordinal" means that NCCL cannot reach a GPU of its own
// machine, because Slurm has hidden it.
static inline const char *nccl_remedy(const char *cause) {
    return strstr(cause, "invalid device ordinal")
               ? "under Slurm, ask for --gpus-per-node and not --gpus-per-task, so that each rank sees all its "
                 "machine's GPUs"
               : "NCCL_DEBUG=WARN tells more, and --resume goes on from the last checkpoint";
}
