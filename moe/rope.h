// RoPE's table, which both models read: for each of T positions, D / 2 cosines and then D / 2 sines.
#pragma once
#include "base.h"

// Rounded to float where transformers rounds, since at long range the angle's last bit shows.
static inline void rope_table(float *turns, size_t T, size_t D, double theta) {
#pragma omp parallel for
    for (size_t t = 0; t < T; t++)
        for (size_t i = 0; i < D / 2; i++) {
            float angle = (float)t * (1 / powf((float)theta, (float)(2 * i) / (float)D));
            turns[t * D + i] = cosf(angle);
            turns[t * D + D / 2 + i] = sinf(angle);
        }
}
