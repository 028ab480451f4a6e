// The trainer refuses bad input by ending the process, and a fuzzer has to go on. So this notes all that the trainer
// holds, and after a refusal gives it back. After a success, anything still held is a leak.
#pragma once
#include <fcntl.h>
#include <search.h>
#include <setjmp.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct {
    enum { BLOCK, STREAM, DESCRIPTOR, MAPPING } kind;
    void *at;
    size_t number;  // a descriptor, or the bytes of a mapping
    char **printed; // by a stream in memory
} Held;

static void *held; // the root of a tree of them
static jmp_buf refused;
static bool may_refuse; // but not what the trainer wrote itself

// Addresses would make the coverage differ from run to run.
__attribute__((no_sanitize("coverage"))) static int compare_held(const void *left, const void *right) {
    const Held *a = left, *b = right;
    uintptr_t x = a->at ? (uintptr_t)a->at : a->number, y = b->at ? (uintptr_t)b->at : b->number;
    return (x > y) - (x < y);
}

static void *hold(Held h) {
    Held *copy = malloc(sizeof h);
    *copy = h;
    tsearch(copy, &held, compare_held);
    return h.at;
}

// What the C library allocated by itself was never held.
static Held let_go(Held h) {
    Held **node = tfind(&h, &held, compare_held), *copy = node ? *node : NULL;
    if (!copy) return h;
    h = *copy;
    tdelete(copy, &held, compare_held);
    free(copy);
    return h;
}

static void *held_realloc(void *old, size_t size) {
    if (old) let_go((Held){BLOCK, old});
    return hold((Held){BLOCK, realloc(old, size)});
}

static int held_posix_memalign(void **at, size_t alignment, size_t size) {
    return posix_memalign(at, alignment, size) || !hold((Held){BLOCK, *at});
}

static void held_free(void *at) { free(at ? let_go((Held){BLOCK, at}).at : NULL); }

static FILE *held_stream(FILE *f, char **printed) { return f ? hold((Held){STREAM, f, 0, printed}) : NULL; }

static int held_fclose(FILE *f) {
    char **printed = let_go((Held){STREAM, f}).printed;
    int status = fclose(f);
    if (printed) hold((Held){BLOCK, *printed});
    return status;
}

static int held_descriptor(int fd) { return fd < 0 ? fd : (hold((Held){DESCRIPTOR, NULL, (size_t)fd}), fd); }
static int held_open(const char *path, int flags, ...) { return held_descriptor(open(path, flags, 0666)); }
static int held_pipe(int ends[2]) { return pipe(ends) || held_descriptor(ends[0]) < 0 || held_descriptor(ends[1]) < 0; }
static int held_close(int fd) { return let_go((Held){DESCRIPTOR, NULL, (size_t)fd}), close(fd); }
static void *held_mapping(void *at, size_t size) { return at == MAP_FAILED ? at : hold((Held){MAPPING, at, size}); }
static int held_munmap(void *at, size_t size) { return let_go((Held){MAPPING, at}), munmap(at, size); }

// A stream in memory writes to its caller's variables, so it is closed while they are still there.
__attribute__((noreturn)) static void unwind(void) {
    while (held) {
        Held h = **(Held **)held;
        if (h.kind == BLOCK) held_free(h.at);
        if (h.kind == STREAM) held_fclose(h.at);
        if (h.kind == DESCRIPTOR) held_close((int)h.number);
        if (h.kind == MAPPING) held_munmap(h.at, h.number);
    }
    longjmp(refused, 1);
}

#define realloc held_realloc
#define posix_memalign held_posix_memalign
#define strdup(s) hold((Held){.kind = BLOCK, .at = strdup(s)})
#define strndup(s, size) hold((Held){.kind = BLOCK, .at = strndup(s, size)})
#define free held_free
#define fopen(...) held_stream(fopen(__VA_ARGS__), NULL)
#define open_memstream(at, size) held_stream(open_memstream(at, size), at)
#define fclose held_fclose
#define open held_open
#define mkstemp(path) held_descriptor(mkstemp(path))
#define pipe held_pipe
#define close held_close
#define mmap(at, size, ...) held_mapping(mmap(at, size, __VA_ARGS__), size)
#define munmap held_munmap
