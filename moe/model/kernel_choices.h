// The GPU kernels that a run chooses among. moe/run/gpu_tuning.h makes the choice, on the user's card.
#pragma once

// These two are the values of --gemm and --attention. Each kernel gives bits of its own.
typedef enum { GEMM_AUTO, GEMM_MMA, GEMM_CUBLAS, GEMM_WGMMA } GemmChoice;
typedef enum { ATTENTION_AUTO, ATTENTION_MMA, ATTENTION_CUDNN } AttentionChoice;

// The values of --exchange, which give the same bits.
typedef enum { EXCHANGE_AUTO, EXCHANGE_NCCL, EXCHANGE_COPY } ExchangeChoice;

static inline const char *gemm_name(GemmChoice gemm) {
    return gemm == GEMM_CUBLAS ? "cublas" : gemm == GEMM_WGMMA ? "wgmma" : "mma";
}

static inline const char *attention_name(AttentionChoice attention) {
    return attention == ATTENTION_CUDNN ? "cudnn" : "mma";
}

// The experts' six matrix products: the up and down projections, the gradients of their inputs, and the gradients of
// their weights.
typedef enum { UP, DOWN, DOWN_BACKWARD, UP_BACKWARD, DOWN_WEIGHTS, UP_WEIGHTS, NUM_PRODUCTS } Product;

static inline const char *product_name(Product product) {
    static const char *const names[NUM_PRODUCTS] = {"up",          "down",         "down backward",
                                                    "up backward", "down weights", "up weights"};
    return names[product];
}

// A tiling is a grouped GEMM kernel with one shape of tile and one number of pipeline stages. All the tilings of a
// kernel give the same bits, so each product can take whichever is fastest. Of two that tie, the earlier wins.
typedef enum {
    CUBLAS_LOOP,
    MMA_128X128,
    MMA_128X256,
    MMA_64X128,
    PING_PONG_6,
    PING_PONG_5,
    PING_PONG_4,
    COOPERATIVE_4,
    COOPERATIVE_3,
    NUM_TILINGS
} Tiling;

static const struct {
    const char *name;
    GemmChoice gemm;
    int stages; // of the wgmma kernel; an mma tile has its own number
} tilings[NUM_TILINGS] = {
    {.name = "cublas", .gemm = GEMM_CUBLAS},
    {.name = "128x128", .gemm = GEMM_MMA},
    {.name = "128x256", .gemm = GEMM_MMA},
    {.name = "64x128", .gemm = GEMM_MMA},
    {.name = "ping-pong, 6 stages", .gemm = GEMM_WGMMA, .stages = 6},
    {.name = "ping-pong, 5 stages", .gemm = GEMM_WGMMA, .stages = 5},
    {.name = "ping-pong, 4 stages", .gemm = GEMM_WGMMA, .stages = 4},
    {.name = "cooperative, 4 stages", .gemm = GEMM_WGMMA, .stages = 4},
    {.name = "cooperative, 3 stages", .gemm = GEMM_WGMMA, .stages = 3},
};

// What a run computes with, once every "auto" has been settled.
typedef struct {
    GemmChoice gemm;
    Tiling tiling[NUM_PRODUCTS];
    AttentionChoice attention;
    ExchangeChoice exchange; // it stays EXCHANGE_AUTO if no tokens travel
} Kernels;
