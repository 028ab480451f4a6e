// Variant: attention in sampling. A layer's KV cache has a row for each token so far, with its rotated k and then its
// v. The prompt comes all at once, and takes the kernel of training. Then each token comes alone.
#pragma once
#include "moe/base/base.h"
#include "moe/cpu/attention.h"
#include "moe/cpu/simd.h"

// Here q and out have one token, and k and v have `keys`. One query would leave all lanes but one idle, so this goes a
// key at a time.
static void attention_of_one_query(Attention a, size_t keys) {
    size_t D = a.q.D, Dv = a.v.D;
#pragma omp parallel for
    for (size_t h = 0; h < a.q.heads; h++) {
        size_t key_head = key_head_of(&a, h);
        float *out = memset(head_at(a.out, 0, h), 0, Dv * sizeof *out);
        float max = -FLT_MAX, total = 0;
        for (size_t key = 0; key < keys; key++) {
            float score = dot(head_at(a.q, 0, h), head_at(a.k, key, key_head), D) * a.scale;
            if (score > max) { // an online softmax, as in attention_forward
                scale_row(out, expf(max - score), Dv);
                total *= expf(max - score);
                max = score;
            }
            float term = expf(score - max);
            const float *v = head_at(a.v, key, key_head);
            for (size_t d = 0; d < Dv; d += VL)
                vput(out + d, vfma(vsplat(term), vget(v + d, Dv - d), vget(out + d, Dv - d)), Dv - d);
            total += term;
        }
        scale_row(out, 1 / total, Dv);
    }
}

// The new tokens' keys and values join those of the `past` ones in the cache.
static void attention_with_cache(Attention a, float *cache, size_t past) {
    size_t k_size = a.k.heads * a.k.D, pitch = k_size + a.v.heads * a.v.D;
    for (size_t t = 0; t < a.T; t++) memcpy(cache + (past + t) * pitch, head_at(a.k, t, 0), pitch * sizeof *cache);
    a.k.at = cache;
    a.v.at = cache + k_size;
    a.k.pitch = a.v.pitch = pitch;
    if (past) attention_of_one_query(a, past + 1);
    else attention_forward(a);
}
