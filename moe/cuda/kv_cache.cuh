// Variant: attention in sampling. A layer's KV cache has a row for each token so far, with its rotated k and then its
// v. The prompt comes all at once, and takes the kernel of training. Then each token comes alone.
#pragma once
#include "moe/base/base.h"
#include "moe/cuda/attention.cuh"
#include "moe/cuda/card.cuh"
#include "moe/cuda/vectors.cuh"

static __global__ __launch_bounds__(ROW_THREADS) void append_to_cache_kernel(bf16 *rows, Attention a, RowGrid g) {
    const int c = g.channel();
    const int k_size = a.kv_heads * a.qk_dim;
    if (c < g.C) store(rows + g.row() * g.C + c, load(c < k_size ? a.k.of(g.row(), c) : a.v.of(g.row(), c - k_size)));
}

// Tile plan: a block takes one head. Its warps share out the keys, and a warp's lanes take eight channels each. Each
// warp runs an online softmax over its own keys, and the block then rescales the warps' sums and adds them in order.
constexpr int QUERY_WARPS = 16;

static __global__ __launch_bounds__(QUERY_WARPS *WARP) void attention_of_one_query_kernel(Attention a, int keys) {
    __shared__ Vec8 of_warp[QUERY_WARPS][WARP];
    const int head = blockIdx.x;
    const int kv_head = head / (a.heads / a.kv_heads);
    const int c = 8 * lane();
    const Vec8 q = widen(load_if(c < a.qk_dim, a.q.of(0, head * a.qk_dim + c))) * (a.scale * LOG2_E);
    Vec8 out = 0;
    float top = -INFINITY;
    float sum = 0;
    for (int key = warp(); key < keys; key += QUERY_WARPS) {
        const uint4 k = load_if(c < a.qk_dim, a.k.of(key, kv_head * a.qk_dim + c));
        const uint4 v = load_if(c < a.v_dim, a.v.of(key, kv_head * a.v_dim + c));
        const float score = lanes_sum(dot(q, widen(k)));
        const float new_top = fmaxf(top, score);
        const float rescale = fast_exp2(top - new_top);
        const float p = fast_exp2(score - new_top);
        out = out * rescale + widen(v) * p;
        sum = sum * rescale + p;
        top = new_top;
    }
    const float rescale = fast_exp2(top - block_max(top));
    const float denominator = block_sum(lane() == 0 ? sum * rescale : 0);
    of_warp[warp()][lane()] = out * (rescale / denominator);
    __syncthreads();
    if (warp() > 0 || c >= a.v_dim) return;
    Vec8 total = 0;
    for (const auto &part : of_warp) total += part[lane()];
    store(a.out.of(0, head * a.v_dim + c), total);
}

// The keys and values of one sequence's new tokens join those of the `past` ones.
static void attention_with_cache(Attention a, bf16 *cache, size_t past) {
    const size_t k_size = (size_t)a.kv_heads * a.qk_dim;
    const RowGrid g(k_size + (size_t)a.kv_heads * a.v_dim);
    launch(append_to_cache_kernel, g.blocks(a.T), g.threads, cache + past * g.C, a, g);
    if (!past) {
        mma_attention(a, 1);
        return;
    }
    assert(a.T == 1 && a.qk_dim <= 8 * WARP);
    a.k = {.at = cache, .pitch = g.C};
    a.v = {.at = cache + k_size, .pitch = g.C};
    launch(attention_of_one_query_kernel, a.heads, QUERY_WARPS * WARP, a, past + 1);
}
