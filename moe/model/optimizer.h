// The rules of AdamW (Loshchilov and Hutter 2019) that both backends share. They are those of torch.optim.AdamW:
//   m = beta1 m + (1 - beta1) g
//   v = beta2 v + (1 - beta2) g^2
//   w = (1 - lr decay) w - lr / (1 - beta1^step) * m / (sqrt(v / (1 - beta2^step)) + eps)
#pragma once
#include "moe/base/base.h"

typedef enum { USE_ADAMW, USE_MUON } Optimizer;

// The arrays that a tensor has in training. All are fp32. Muon keeps its one moment as ADAM_M.
typedef enum { WEIGHTS, GRADIENTS, ADAM_M, ADAM_V, NUM_STATES } State;

// The settings of one optimiser step.
typedef struct {
    size_t step; // counted from 1
    double lr, beta1, beta2, eps, weight_decay;
    double momentum;   // Muon's
    double clip_scale; // gradient clipping multiplies every gradient by this first
} Update;

// The same, worked out into the factors that the kernels apply to each element of one tensor.
typedef struct {
    float clip_scale;
    float beta1, one_minus_beta1, beta2, one_minus_beta2, eps;
    float step_size;    // lr / (1 - beta1^step)
    float v_correction; // 1 / sqrt(1 - beta2^step)
    float decay_factor; // 1 - lr decay
} AdamRates;

static inline AdamRates adam_rates(Update u, bool decay) {
    return (AdamRates){.clip_scale = (float)u.clip_scale,
                       .beta1 = (float)u.beta1,
                       .one_minus_beta1 = (float)(1 - u.beta1),
                       .beta2 = (float)u.beta2,
                       .one_minus_beta2 = (float)(1 - u.beta2),
                       .eps = (float)u.eps,
                       .step_size = (float)(u.lr / (1 - pow(u.beta1, (double)u.step))),
                       .v_correction = (float)(1 / sqrt(1 - pow(u.beta2, (double)u.step))),
                       .decay_factor = (float)(decay ? 1 - u.lr * u.weight_decay : 1)};
}
