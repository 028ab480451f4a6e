// Variant: the two vector primitives of --precision bf16. A lane then holds a pair of bf16 in place of one float, and
// one instruction multiplies two such pairs, and adds both products to a sum in fp32.
//   vpair   rounds two vectors to bf16, and puts their lanes together in pairs
//   vdot    a.first * b.first + a.second * b.second + c
#pragma once
#include "moe/cpu/simd.h"

#if defined(__AVX512BF16__) && !defined(PLAIN_C)
enum { MULTIPLIES_BF16 = true };

INLINE Vec vpair(Vec first, Vec second) {
    static const uint16_t in_turn[] = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                                       8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    return (Vec)_mm512_permutexvar_epi16(_mm512_loadu_si512(in_turn), (__m512i)_mm512_cvtne2ps_pbh(second, first));
}

INLINE Vec vdot(Vec a, Vec b, Vec c) { return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b); }

#elif defined(__aarch64__) && defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC) && !defined(PLAIN_C)
enum { MULTIPLIES_BF16 = true };

INLINE Vec vpair(Vec first, Vec second) {
    const uint16x8_t firsts = vreinterpretq_u16_bf16(vcvtq_low_bf16_f32(first));
    const uint16x8_t seconds = vreinterpretq_u16_bf16(vcvtq_low_bf16_f32(second));
    return vreinterpretq_f32_u16(vzip1q_u16(firsts, seconds));
}

INLINE Vec vdot(Vec a, Vec b, Vec c) { return vbfdotq_f32(c, vreinterpretq_bf16_f32(a), vreinterpretq_bf16_f32(b)); }

#else
// Any other CPU computes the same products in fp32, which gains nothing, but lets the mode be tried anywhere.
enum { MULTIPLIES_BF16 = false };

typedef uint32_t LaneBits __attribute__((vector_size(sizeof(Vec))));
typedef union {
    Vec floats;
    LaneBits bits;
} FloatsOrBits;

INLINE LaneBits bits_of(Vec x) { return (FloatsOrBits){.floats = x}.bits; }
INLINE Vec floats_of(LaneBits x) { return (FloatsOrBits){.bits = x}.floats; }

// This is float_to_bf16, but leaves each result in the upper half of its lane.
INLINE LaneBits rounded_to_bf16(Vec x) {
    const LaneBits bits = bits_of(x);
    const LaneBits is_nan = (LaneBits)((bits & 0x7FFFFFFF) > 0x7F800000);
    return ((bits + 0x7FFF + (bits >> 16 & 1)) | is_nan) & 0xFFFF0000;
}

INLINE Vec vpair(Vec first, Vec second) { return floats_of(rounded_to_bf16(first) >> 16 | rounded_to_bf16(second)); }

INLINE Vec vdot(Vec a, Vec b, Vec c) {
    c = vfma(floats_of(bits_of(a) & 0xFFFF0000), floats_of(bits_of(b) & 0xFFFF0000), c);
    return vfma(floats_of(bits_of(a) << 16), floats_of(bits_of(b) << 16), c);
}
#endif

// Callers pass a constant for `bf16`.
INLINE Vec multiply_add(bool bf16, Vec a, Vec b, Vec c) { return bf16 ? vdot(a, b, c) : vfma(a, b, c); }
