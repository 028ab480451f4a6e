// What every file needs: the C library, errors, allocation, short strings, the clock, and random numbers.
#pragma once
#include "moe/base/utf8.h"
#include <assert.h>
#include <errno.h>
#include <math.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__
#error "fast-math removes the checks for NaN and reorders sums; build without -ffast-math and -Ofast"
#endif
static_assert(sizeof(size_t) == 8, "sizes and offsets need a 64-bit machine");
static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "files are read and written in the machine's byte order");

// Error messages start with this name. Another program defines its own before it includes this file.
#ifndef PROGRAM
#define PROGRAM "train_moe"
#endif
#define VERSION "0.2.0"
#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define NOT_INLINED __attribute__((noinline, unused))

// Makes the compiler check a printf format, which is the argument at `position`, counting from 1.
#define PRINTF_LIKE(position) __attribute__((format(printf, position, (position) + 1)))

// Marks a function that CUDA kernels call too.
#ifdef __CUDACC__
#define ALSO_IN_KERNELS __host__ __device__
#else
#define ALSO_IN_KERNELS
#endif

static inline size_t min_size(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t max_size(size_t a, size_t b) { return a > b ? a : b; }
static inline size_t ceil_div(size_t a, size_t b) { return (a + b - 1) / b; }
static inline size_t round_up(size_t a, size_t step) { return ceil_div(a, step) * step; }
static inline size_t gcd(size_t a, size_t b) { return b ? gcd(b, a % b) : a; }

// A bf16 is the upper half of a float. This rounds to the nearest, and a tie to even, and a NaN stays one.
static inline uint16_t float_to_bf16(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return (uint16_t)(isnan(x) ? bits >> 16 | 0x40 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

static inline float bf16_to_float(uint16_t half) {
    const uint32_t bits = (uint32_t)half << 16;
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

// ---------------------------------------------------------------------------------------------------------------------
// Errors
//
// Bad input ends the program through die(), and bugs through assert(). No caller has to handle an error. A process that
// is alone prints the message and exits with status 1. A hook changes that, and is NULL until it is set.

enum { MAX_ERROR = 16384 }; // bytes in a message

// die() gives its message to this hook first. If the hook returns, die() prints the message and exits as usual.
// It is set wherever one process cannot simply exit:
//   moe/ranks/            sends the message to rank 0, which prints it once and stops all ranks
//   moe/run/gpu_trials.h  makes the child process that tries a kernel report the failure to its parent
//   moe/cuda/card.cuh     forwards to the C half's die(), since the CUDA half has its own copy of this variable
//   dev/fuzz/             frees everything and goes on to the next input
static void (*on_die)(const char *message);

// Reports bad input and does not return. The message names the file or flag, the cause and the remedy.
PRINTF_LIKE(1) __attribute__((noreturn)) static inline void die(const char *format, ...) {
    char message[MAX_ERROR];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    make_printable(message);
    fflush(stdout);
    if (on_die) on_die(message);
    fprintf(stderr, PROGRAM ": %s\n", message);
    exit(1);
}

// Prints a line that may quote a file's name or content, and so must be made safe for a terminal.
PRINTF_LIKE(2) static inline void say(FILE *f, const char *format, ...) {
    char line[MAX_ERROR];
    va_list args;
    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    fprintf(f, "%s\n", make_printable(line));
}

// ---------------------------------------------------------------------------------------------------------------------
// Allocation, which never returns NULL

static inline void *check_allocated(void *p, size_t bytes) {
    if (!p) die("out of memory while asking for %zu bytes; close other programs or use a smaller model", bytes);
    return p;
}

static inline void *reallocate(void *old, size_t count, size_t size) {
    return check_allocated(realloc(old, max_size(count * size, 1)), count * size);
}

// Returns zeroed memory.
static inline void *allocate(size_t count, size_t size) {
    return memset(reallocate(NULL, count, size), 0, count * size);
}

static inline char *copy_string(const char *s) { return (char *)check_allocated(strdup(s), strlen(s) + 1); }

// ---------------------------------------------------------------------------------------------------------------------
// Strings

// A short string, such as a path or a phrase. It is passed by value, so nobody has to free it.
typedef struct {
    char s[4096];
} Text;

// Formats as sprintf does. Unless the result is stored, text(...).s is valid only until the end of the statement.
PRINTF_LIKE(1) static inline Text text(const char *format, ...) {
    Text t;
    va_list args;
    va_start(args, format);
    int length = vsnprintf(t.s, sizeof t.s, format, args);
    va_end(args);
    if ((size_t)length >= sizeof t.s) die("\"%.60s...\" is over %zu bytes long; use a shorter one", t.s, sizeof t.s);
    return t;
}

static inline bool equal(const char *a, const char *b) { return strcmp(a, b) == 0; }
static inline bool starts_with(const char *s, const char *prefix) { return strncmp(s, prefix, strlen(prefix)) == 0; }
static inline bool ends_with(const char *s, const char *suffix) {
    return strlen(s) >= strlen(suffix) && equal(s + strlen(s) - strlen(suffix), suffix);
}

// Returns s with the first occurrence of `from` replaced by `to`.
static inline Text replace(const char *s, const char *from, const char *to) {
    const char *at = strstr(s, from);
    return at ? text("%.*s%s%s", (int)(at - s), s, to, at + strlen(from)) : text("%s", s);
}

// Replaces each `from` with `to`, which is no longer, as Python's str.replace does.
static inline void replace_in_place(char *s, const char *from, const char *to) {
    char *out = s;
    while (*s) {
        const bool found = starts_with(s, from);
        const size_t written = found ? strlen(to) : 1;
        memmove(out, found ? to : s, written);
        out += written;
        s += found ? strlen(from) : 1;
    }
    *out = 0;
}

// Returns an environment variable, or `otherwise` if it is unset or empty.
static inline const char *environment(const char *name, const char *otherwise) {
    const char *value = getenv(name);
    return value && *value ? value : otherwise;
}

// Formats x to three significant digits, such as "1.25M". Each unit is 1000 times the one before it.
static inline Text with_unit(double x, const char *const units[5]) {
    int unit = 0;
    for (; x >= 999.5 && unit < 4; unit++) x /= 1000;
    int decimals = unit == 0 || x >= 99.95 ? 0 : x >= 9.995 ? 1 : 2;
    return text("%.*f%s", decimals, x, units[unit]);
}

static inline Text human_count(double x) {
    static const char *const units[] = {"", "K", "M", "B", "T"};
    return with_unit(x, units);
}

static inline Text human_bytes(double x) {
    static const char *const units[] = {" B", " kB", " MB", " GB", " TB"};
    return with_unit(x, units);
}

// ---------------------------------------------------------------------------------------------------------------------
// The clock and random numbers

// Returns seconds since an arbitrary start, like time.monotonic().
static inline double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return (double)t.tv_sec + 1e-9 * (double)t.tv_nsec;
}

// The generator is counter-based: a random number is a pure function of a key and an index. So there is no state to
// save in a checkpoint, and any thread can draw any element. This is output number `index` of SplitMix64 seeded with
// `key`. It also serves to mix one more value into a hash, as in hash = random_bits(hash, value).
static inline uint64_t random_bits(uint64_t key, uint64_t index) {
    uint64_t z = key + (index + 1) * 0x9E3779B97F4A7C15U;
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9U;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBU;
    return z ^ (z >> 31);
}

// Derives from the seed an independent key for one purpose, such as "data".
static inline uint64_t random_key(uint64_t seed, const char *purpose) {
    for (; *purpose; purpose++) seed = random_bits(seed, (unsigned char)*purpose);
    return seed;
}

// Returns a number in [0, 1).
static inline double random_uniform(uint64_t key, uint64_t index) {
    return (double)(random_bits(key, index) >> 11) * 0x1p-53;
}

// Approximates a standard normal by the sum of four uniforms, scaled by sqrt(3) to variance 1. Its magnitude stays
// below 3.5. It calls neither log nor cos, whose last bits vary with the C library, so all machines draw the same
// weights.
static inline float random_normal(uint64_t key, uint64_t index) {
    uint64_t z = random_bits(key, index);
    int sum = (int)((z & 0xFFFF) + (z >> 16 & 0xFFFF) + (z >> 32 & 0xFFFF) + (z >> 48));
    return (float)(sum - 2 * 0xFFFF) * (1.7320508f / 0x10000);
}
