// The few vector primitives that the CPU's kernels are written over, for each instruction set. A Vec holds VL floats,
// its lanes. The operators + - * / work on it lane by lane, and a float operand is broadcast.
//   vsplat              puts one float in every lane
//   vload, vstore       move VL floats, at any alignment
//   vload_bf16          loads VL bf16, as floats
//   vload_n, vstore_n   move only the first n < VL floats; the other lanes load as 0
//   vfma                a * b + c, rounded once if the hardware can
//   vmax, vmin          return b if it is NaN
//   vexponent           the float whose exponent field is the low bits of x's mantissa
//   vsum                the sum of the lanes
//   vzip                the lanes of the lower or upper halves of a and b, in turn
#pragma once
#include "moe/base/base.h"

#define INLINE static inline __attribute__((always_inline))

#if defined(__AVX512F__) && !defined(PLAIN_C)
#include <immintrin.h>
#define SIMD_NAME "AVX-512"
typedef __m512 Vec;
enum { VL = 16, VECTOR_REGISTERS = 32 };
INLINE Vec vsplat(float x) { return _mm512_set1_ps(x); }
INLINE Vec vload(const float *p) { return _mm512_loadu_ps(p); }
INLINE Vec vload_bf16(const uint16_t *p) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)p)), 16));
}
INLINE void vstore(float *p, Vec x) { _mm512_storeu_ps(p, x); }
INLINE Vec vload_n(const float *p, size_t n) { return _mm512_maskz_loadu_ps((__mmask16)((1U << n) - 1), p); }
INLINE void vstore_n(float *p, Vec x, size_t n) { _mm512_mask_storeu_ps(p, (__mmask16)((1U << n) - 1), x); }
INLINE Vec vfma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Vec vmax(Vec a, Vec b) { return _mm512_max_ps(a, b); }
INLINE Vec vmin(Vec a, Vec b) { return _mm512_min_ps(a, b); }
INLINE Vec vexponent(Vec x) { return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(x), 23)); }
INLINE float vsum(Vec x) { return _mm512_reduce_add_ps(x); }
INLINE Vec vzip(Vec a, Vec b, bool upper) {
    static const int lanes[2][VL] = {{0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23},
                                     {8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31}};
    return _mm512_permutex2var_ps(a, _mm512_loadu_si512(lanes[upper]), b);
}

#elif defined(__AVX2__) && defined(__FMA__) && !defined(PLAIN_C)
#include <immintrin.h>
#define SIMD_NAME "AVX2"
typedef __m256 Vec;
enum { VL = 8, VECTOR_REGISTERS = 16 };
INLINE __m256i vmask(size_t n) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32((int)n), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
INLINE Vec vsplat(float x) { return _mm256_set1_ps(x); }
INLINE Vec vload(const float *p) { return _mm256_loadu_ps(p); }
INLINE Vec vload_bf16(const uint16_t *p) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)p)), 16));
}
INLINE void vstore(float *p, Vec x) { _mm256_storeu_ps(p, x); }
INLINE Vec vload_n(const float *p, size_t n) { return _mm256_maskload_ps(p, vmask(n)); }
INLINE void vstore_n(float *p, Vec x, size_t n) { _mm256_maskstore_ps(p, vmask(n), x); }
INLINE Vec vfma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Vec vmax(Vec a, Vec b) { return _mm256_max_ps(a, b); }
INLINE Vec vmin(Vec a, Vec b) { return _mm256_min_ps(a, b); }
INLINE Vec vexponent(Vec x) { return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(x), 23)); }
INLINE float vsum(Vec x) {
    __m128 four = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
    __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}
INLINE Vec vzip(Vec a, Vec b, bool upper) {
    Vec low = _mm256_unpacklo_ps(a, b), high = _mm256_unpackhi_ps(a, b); // these stay within each 128 bits
    return upper ? _mm256_permute2f128_ps(low, high, 0x31) : _mm256_permute2f128_ps(low, high, 0x20);
}

#elif defined(__aarch64__) && !defined(PLAIN_C)
#include <arm_neon.h>
#define SIMD_NAME "NEON"
typedef float32x4_t Vec;
enum { VL = 4, VECTOR_REGISTERS = 32 };
INLINE Vec vsplat(float x) { return vdupq_n_f32(x); }
INLINE Vec vload(const float *p) { return vld1q_f32(p); }
INLINE Vec vload_bf16(const uint16_t *p) { return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(p), 16)); }
INLINE void vstore(float *p, Vec x) { vst1q_f32(p, x); }
INLINE Vec vload_n(const float *p, size_t n) { return (Vec){n > 0 ? p[0] : 0, n > 1 ? p[1] : 0, n > 2 ? p[2] : 0, 0}; }
INLINE void vstore_n(float *p, Vec x, size_t n) { memcpy(p, &x, n * sizeof *p); }
INLINE Vec vfma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
INLINE Vec vmax(Vec a, Vec b) { return vmaxq_f32(a, b); }
INLINE Vec vmin(Vec a, Vec b) { return vminq_f32(a, b); }
INLINE Vec vexponent(Vec x) { return vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(x), 23)); }
INLINE float vsum(Vec x) { return vaddvq_f32(x); }
INLINE Vec vzip(Vec a, Vec b, bool upper) { return upper ? vzip2q_f32(a, b) : vzip1q_f32(a, b); }

#else
#define SIMD_NAME "plain C"
typedef float Vec;
enum { VL = 1, VECTOR_REGISTERS = 16 };
INLINE Vec vsplat(float x) { return x; }
INLINE Vec vload(const float *p) { return *p; }
INLINE Vec vload_bf16(const uint16_t *p) { return bf16_to_float(*p); }
INLINE void vstore(float *p, Vec x) { *p = x; }
INLINE Vec vload_n(const float *p, size_t n) { return n ? *p : 0; }
INLINE void vstore_n(float *p, Vec x, size_t n) { memcpy(p, &x, n * sizeof *p); }
INLINE Vec vfma(Vec a, Vec b, Vec c) { return a * b + c; }
INLINE Vec vmax(Vec a, Vec b) { return a > b ? a : b; }
INLINE Vec vmin(Vec a, Vec b) { return a < b ? a : b; }
INLINE Vec vexponent(Vec x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof x);
    bits <<= 23;
    memcpy(&x, &bits, sizeof x);
    return x;
}
INLINE float vsum(Vec x) { return x; }
INLINE Vec vzip(Vec a, Vec b, bool upper) { return upper ? b : a; }
#endif

// ---------------------------------------------------------------------------------------------------------------------
// Routines that are written once, over those primitives

// These load and store in a loop that steps by VL through a row of any length, of which `left` floats remain.
INLINE Vec vget(const float *p, size_t left) { return left >= VL ? vload(p) : vload_n(p, left); }
INLINE void vput(float *p, Vec x, size_t left) {
    if (left >= VL) vstore(p, x);
    else vstore_n(p, x, left);
}

INLINE Vec vget_bf16(const uint16_t *p, size_t left) {
    if (left >= VL) return vload_bf16(p);
    uint16_t last[VL] = {0};
    return vload_bf16(memcpy(last, p, left * sizeof *p));
}

// exp(x) = 2^n exp(r), where n = round(x / ln 2), r = x - n ln 2, and exp(r) comes from its Taylor series. The result
// is within 2 ulp (units in the last place). It is exactly 0 below -88, and NaN stays NaN.
INLINE Vec vexp(Vec x) {
    const float shift = 0x1.8p23f + 127; // adding it rounds to an integer, and leaves n + 127 in the low bits
    x = vmin(vsplat(88), vmax(vsplat(-88), x));
    Vec biased = vfma(x, vsplat(1.44269504f), vsplat(shift));
    Vec n = biased - shift;
    Vec r = vfma(n, vsplat(-1.42860682e-6f), vfma(n, vsplat(-0x1.62e4p-1f), x)); // ln 2 in two parts, the first exact
    const float series[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    Vec sum = vsplat(1.f / 5040);
    for (size_t i = 0; i < LENGTH(series); i++) sum = vfma(sum, r, vsplat(series[i]));
    return sum * vexponent(biased);
}

INLINE Vec vsigmoid(Vec x) { return 1.f / (1.f + vexp(-x)); }

INLINE float dot(const float *a, const float *b, size_t n) {
    Vec sum = vsplat(0);
    for (size_t i = 0; i < n; i += VL) sum = vfma(vget(a + i, n - i), vget(b + i, n - i), sum);
    return vsum(sum);
}

INLINE void add_to(float *out, const float *x, size_t n) {
    for (size_t i = 0; i < n; i += VL) vput(out + i, vget(out + i, n - i) + vget(x + i, n - i), n - i);
}

INLINE void scale_row(float *x, float factor, size_t n) {
    for (size_t i = 0; i < n; i += VL) vput(x + i, vget(x + i, n - i) * factor, n - i);
}

INLINE void widen_bf16(float *out, const uint16_t *x, size_t n) {
    for (size_t i = 0; i < n; i += VL) vput(out + i, vget_bf16(x + i, n - i), n - i);
}

INLINE float largest(const float *x, size_t n) {
    size_t i = 0;
    float lanes[VL];
    float top = -INFINITY;
    Vec tops = vsplat(top);
    for (; i + VL <= n; i += VL) tops = vmax(tops, vload(x + i));
    vstore(lanes, tops);
    for (size_t lane = 0; lane < VL; lane++) top = lanes[lane] > top ? lanes[lane] : top;
    for (; i < n; i++) top = x[i] > top ? x[i] : top;
    return top;
}

// Sets p = scale * softmax(x), and returns logsumexp(x). p may be x.
static inline float softmax(float *p, const float *x, size_t n, float scale) {
    float top = largest(x, n);
    double total = 0; // a float would drop the many small terms of a large vocabulary
    for (size_t start = 0; start < n; start += 256) {
        Vec sum = vsplat(0);
        for (size_t i = start; i < min_size(start + 256, n); i += VL) {
            vput(p + i, vexp(vget(x + i, n - i) - top), n - i);
            sum += vget(p + i, n - i);
        }
        total += vsum(sum);
    }
    scale /= (float)total;
    for (size_t i = 0; i < n; i += VL) vput(p + i, vget(p + i, n - i) * scale, n - i);
    return top + logf((float)total);
}

// Transposes VL x VL floats. Each round zips row i with row i + VL / 2, which rotates the bits of every element's
// index by one place. After log2(VL) rounds, the bits of its row and those of its column have changed places.
INLINE void transpose_block(float *out, size_t out_stride, const float *x, size_t x_stride) {
    Vec rows[VL], zipped[VL];
#pragma GCC unroll 16
    for (size_t i = 0; i < VL; i++) rows[i] = vload(x + i * x_stride);
#pragma GCC unroll 4
    for (size_t done = 1; done < VL; done *= 2) {
#pragma GCC unroll 16
        for (size_t i = 0; i < VL; i++) zipped[i] = vzip(rows[i / 2], rows[i / 2 + VL / 2], i % 2);
#pragma GCC unroll 16
        for (size_t i = 0; i < VL; i++) rows[i] = zipped[i];
    }
#pragma GCC unroll 16
    for (size_t i = 0; i < VL; i++) vstore(out + i * out_stride, rows[i]);
}

// out (cols, rows) = x (rows, cols).T. A stride is the distance between rows, in floats.
static inline void transpose(float *out, size_t out_stride, const float *x, size_t x_stride, size_t rows, size_t cols) {
    size_t whole_rows = rows / VL * VL;
    size_t whole_cols = cols / VL * VL;
    for (size_t i = 0; i < whole_rows; i += VL)
        for (size_t j = 0; j < whole_cols; j += VL)
            transpose_block(out + j * out_stride + i, out_stride, x + i * x_stride + j, x_stride);
    for (size_t i = 0; i < rows; i++)
        for (size_t j = i < whole_rows ? whole_cols : 0; j < cols; j++) out[j * out_stride + i] = x[i * x_stride + j];
}
