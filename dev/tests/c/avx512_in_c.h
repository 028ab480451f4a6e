// Lets a machine without AVX-512 run the tests at that width: -include this file, and the intrinsics that simd.h uses
// are loops. That checks the tiles and edges of 16 lanes, but not the instructions themselves.
#pragma once
#include <immintrin.h>

typedef float Lanes __attribute__((vector_size(64), aligned(4), may_alias));
typedef unsigned IntLanes __attribute__((vector_size(64)));

// NOLINTBEGIN(bugprone-reserved-identifier)
#define __AVX512F__ 1
#define __m512 Lanes
#define EACH_LANE(value)                                              \
    __extension__({                                                   \
        Lanes result;                                                 \
        for (int lane = 0; lane < 16; lane++) result[lane] = (value); \
        result;                                                       \
    })
#define _mm512_set1_ps(x) EACH_LANE(x)
#define _mm512_loadu_ps(p) (*(const Lanes *)(p))
#define _mm512_storeu_ps(p, x) (*(Lanes *)(p) = (x))
#define _mm512_maskz_loadu_ps(mask, p) EACH_LANE((mask) >> lane & 1 ? (p)[lane] : 0)
#define _mm512_mask_storeu_ps(p, mask, x) (void)EACH_LANE((mask) >> lane & 1 ? (p)[lane] = (x)[lane] : 0)
#define _mm512_fmadd_ps(a, b, c) EACH_LANE(__builtin_fmaf((a)[lane], (b)[lane], (c)[lane]))
#define _mm512_max_ps(a, b) EACH_LANE((a)[lane] > (b)[lane] ? (a)[lane] : (b)[lane])
#define _mm512_min_ps(a, b) EACH_LANE((a)[lane] < (b)[lane] ? (a)[lane] : (b)[lane])
#define _mm512_cvtepu16_epi32(x) __builtin_convertvector((uint16_t __attribute__((vector_size(32))))(x), IntLanes)
#define _mm512_castps_si512(x) ((IntLanes)(x))
#define _mm512_castsi512_ps(x) ((Lanes)(x))
#define _mm512_loadu_si512(p) (p)
#define _mm512_permutex2var_ps(a, from, b) \
    EACH_LANE((from)[lane] < 16 ? (a)[(from)[lane] % 16] : (b)[(from)[lane] % 16])
#undef _mm512_slli_epi32
#define _mm512_slli_epi32(x, bits) ((x) << (bits))
#define _mm512_reduce_add_ps(x)                                                    \
    __extension__({                                                                \
        Lanes sum = (x);                                                           \
        for (int half = 8; half; half /= 2)                                        \
            for (int lane = 0; lane < half; lane++) sum[lane] += sum[lane + half]; \
        sum[0];                                                                    \
    })
// NOLINTEND(bugprone-reserved-identifier)
