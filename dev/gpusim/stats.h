// The counts of GPUSIM_STATS. Each process appends one JSON object, on one line, as it exits.
#pragma once
#include "exchanges.h"
#include "streams.h"
#include <fcntl.h>

typedef enum { TENSOR_FLOPS, GLOBAL_BYTES, SECTOR_BYTES, SHARED_BYTES, BANK_CONFLICTS, NUM_COUNTS } Count;
typedef struct {
    size_t of[NUM_COUNTS];
} Counts;

// A line of the kernel's own source, with all that is inlined there.
typedef struct {
    const char *file;
    int line;
    Counts counts;
} LineStats;

typedef struct {
    const char *name;
    size_t launches, blocks;
    Counts counts;
    LineStats *lines;
    size_t line_count;
} KernelStats;

static struct {
    KernelStats *kernels;
    size_t kernel_count, allocations, bytes_sent, empty_sends, peer_copies, attributes_set, tensor_maps;
    int rank; // in the first communicator
} stats = {.rank = -1};

static KernelStats *stats_of(const char *name) {
    for (size_t i = 0; i < stats.kernel_count; i++)
        if (equal(stats.kernels[i].name, name)) return &stats.kernels[i];
    KernelStats *k = APPEND(stats.kernels, stats.kernel_count);
    k->name = name;
    return k;
}

static size_t tensor_flops_so_far(void) {
    size_t flops = 0;
    for (size_t i = 0; i < stats.kernel_count; i++) flops += stats.kernels[i].counts.of[TENSOR_FLOPS];
    return flops;
}

static void add_counts(KernelStats *k, const char *file, int line, const Counts *counts) {
    if (!memcmp(counts, &(Counts){0}, sizeof *counts)) return;
    size_t i = 0;
    while (i < k->line_count && (k->lines[i].line != line || k->lines[i].file != file)) i++;
    if (i == k->line_count) *APPEND(k->lines, k->line_count) = (LineStats){file, line};
    for (Count c = 0; c < NUM_COUNTS; c++) {
        k->counts.of[c] += counts->of[c];
        k->lines[i].counts.of[c] += counts->of[c];
    }
}

static void print_counts(FILE *f, const Counts *counts) {
    static const char *const names[] = {"tensor_flops", "global_bytes", "sector_bytes", "shared_bytes",
                                        "bank_conflicts"};
    for (Count c = 0; c < NUM_COUNTS; c++) fprintf(f, ", \"%s\": %zu", names[c], counts->of[c]);
}

static void write_stats(void) {
    const char *path = environment("GPUSIM_STATS", NULL);
    if (!path) return;
    char *record;
    size_t size;
    FILE *f = open_memstream(&record, &size);
    fprintf(f, "{\"rank\": %d, \"host_synchronizations\": %zu, \"allocations\": %zu, \"bytes_sent\": %zu, ",
            stats.rank < 0 ? 0 : stats.rank, streams.synchronizations, stats.allocations, stats.bytes_sent);
    fprintf(f, "\"empty_sends\": %zu, \"peer_copies\": %zu, ", stats.empty_sends, stats.peer_copies);
    print_exchanges(f);
    fprintf(f, "\"attributes_set\": %zu, \"tensor_maps\": %zu, \"kernels\": [", stats.attributes_set,
            stats.tensor_maps);
    for (const KernelStats *k = stats.kernels; k < stats.kernels + stats.kernel_count; k++) {
        fprintf(f, "%s{\"name\": \"%s\", \"launches\": %zu, \"blocks\": %zu", k > stats.kernels ? ", " : "", k->name,
                k->launches, k->blocks);
        print_counts(f, &k->counts);
        fputs(", \"lines\": [", f);
        for (const LineStats *l = k->lines; l < k->lines + k->line_count; l++) {
            fprintf(f, "%s{\"file\": \"%s\", \"line\": %d", l > k->lines ? ", " : "", l->file, l->line);
            print_counts(f, &l->counts);
            fputc('}', f);
        }
        fputs("]}", f);
    }
    fputs("]}\n", f);
    fclose(f);
    int fd = open(path, O_WRONLY | O_CREAT | O_APPEND, 0666);
    if (fd < 0 || write(fd, record, size) != (ssize_t)size || close(fd))
        stop("GPUSIM_STATS: cannot write %s: %s", path, strerror(errno));
    free(record);
}
