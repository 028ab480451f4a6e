// A Plan has all that decides a model's memory and objective. Both backends are built from one.
#pragma once
#include "moe/base/base.h"
#include "moe/model/config.h"
#include "moe/model/kernel_choices.h"
#include "moe/model/sharding.h"
#include "moe/model/tensors.h"

typedef struct Plan {
    Config config;
    Tensors tensors;
    Layout layout;
    Sharding sharding;
    size_t micro_batch, seq_len; // the largest batch that a rank will see at once
    bool train;                  // without it, there are no gradients or moments
    bool only_samples;           // there is no data, so no loss is ever computed
    bool recompute;
    bool masked;             // some of its batches have positions and lengths, and may have NO_TARGET
    bool trains_masked;      // its training batches may be among those
    bool bf16_products;      // on a CPU; a GPU's always are
    bool balances_batch;     // --balance-scope batch
    double aux_loss, z_loss; // the weights of the router's losses in the objective
    size_t step_batch;       // the sequences that a rank takes in a whole step
    Kernels kernels;         // of a GPU
    size_t arch;             // of that GPU, such as 90 for Hopper
    bool roomy;              // the GPU has memory to spare, so the head and attention may use more to go faster
    bool profile;
    const struct Plan *stands_for; // if set, this plan is a small copy of that one, and must use the same kernels
} Plan;

static inline void plan_free(Plan *plan) {
    free(plan->tensors.at);
    free(plan->sharding.buckets);
    free(plan->sharding.of);
}

// The bytes that a plan takes on one rank, by their use.
typedef enum { FOR_WEIGHTS, FOR_GRADIENTS, FOR_OPTIMIZER, FOR_ACTIVATIONS, FOR_SCRATCH, NUM_USES } Use;
typedef struct {
    size_t bytes[NUM_USES], total;
} Memory;
