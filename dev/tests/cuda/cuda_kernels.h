// The CUDA kernels, as C functions on the host's arrays. An array that is bf16 on the card is floats here. Each
// function runs forward and backward. Scratch starts as NaN, and outputs start as whatever the caller has put in them.
#pragma once
#include "moe/model/cuda_api.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    int *offsets, *token, *of_slot;
    float *gate;
} CardRows;
void card_sort(CardRows rows, const int *ids, const float *gates, size_t N, size_t K, size_t E);

// Here and below, dw is added to if `add` is true, and overwritten if not.
void card_embedding(float *dw, bool add, const float *dout, const int *tokens, size_t N, size_t V, size_t C);

// The input is a + b + each token's K rows of y (N * K, C). The output's gradient is b + those same rows.
typedef struct {
    float *out, *x, *dx, *dw;
    const float *a, *b, *y, *w;
    const int *of_slot;
} CardNorm;
void card_rmsnorm(CardNorm t, size_t N, size_t K, size_t C, float eps);

void card_rope(float *out, float *dout, float *dw, const float *qkv, const float *w, size_t N, size_t T,
               const Config *c);

// The route is recomputed dS, stored dS or cuDNN. Those with a workspace take two sequences at a time. Only the
// first takes positions, which may be NULL.
void card_attention(int route, float *out, float *dqkv, const float *dout, const float *qkv, const int *positions,
                    size_t B, size_t T, const Config *c);

void card_bias(float *x, float *dbias, bool add, const float *bias, const float *dx, size_t N, size_t W);
void card_multiply(float *x, double factor, size_t N, size_t C);

// Puts qkv together from the outputs of latent attention's projections, and takes dqkv apart into their gradients.
typedef struct {
    float *q, *expanded, *kr;
} CardLatent;
void card_latent(float *qkv, CardLatent dparts, CardLatent parts, const float *dqkv, size_t N, const Config *c);

typedef struct {
    float *gates, *dx, *dw;
    const float *x, *w, *dgates;
} CardSharedGate;
void card_shared_gate(CardSharedGate t, bool add, size_t N, size_t C);

typedef struct {
    float *logits, *gates, *dx, *dw;
    int *ids;
    Totals *totals;
    const float *x, *w, *bias, *dgates;
} CardRouter;
void card_router(CardRouter t, float aux_weight, float z_weight, size_t B, size_t T, const Config *c);

typedef struct {
    Tiling tiling;
    size_t blocks; // the most blocks that the wgmma kernel may have
    bool add;
} CardMethod;

// x and dout lie `skip` rows into their buffers.
typedef struct {
    float *out, *dx, *dgates, *dup, *ddown;
    const float *x, *dout, *up, *down, *gates;
    const int *ids;
    double *squares; // the sum of the squares of dup and ddown, which cuBLAS does not compute
} CardExperts;
void card_experts(CardExperts t, CardMethod how, size_t skip, size_t N, const Config *c);

double card_head(float *dx, float *dw, bool add, const float *x, const float *w, const int *targets, float weight,
                 size_t N, size_t V, size_t C);

void card_pretend_sms_and_l2(size_t sms, size_t l2);

void card_adamw(float *w, float *rounded, float *gradient, float *m, float *v, size_t n, AdamRates a);

#ifdef __cplusplus
}
#endif
