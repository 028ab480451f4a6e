// Memory-mapped files, and noticing when one is changed under a run.
//
// A map shows whatever is written to its file later, and reading it past the end of a file that has been cut raises
// SIGBUS. So a reader guards its reads, and asks afterwards whether they can be trusted. A file that is moved, removed,
// or replaced by a rename does no harm, since the map keeps the old one.
#pragma once
#include "moe/base/containers.h"
#include "moe/base/files.h"
#include <sys/mman.h>

typedef struct {
    const char *at;
    size_t size;
    char *path;
    struct stat info;  // when the content was last found unchanged
    bool hashed_whole; // or else only samples are
    uint64_t digest;   // tells a change of the content from a mere `touch`
} FileMap;

// ---------------------------------------------------------------------------------------------------------------------
// Surviving SIGBUS

static volatile sig_atomic_t reading_maps;
static const char *volatile lost_address; // the last that could not be read, or NULL
static size_t page_size;

// Puts a page of zeros where the file's was, so that the read goes on. Any other SIGBUS is a bug, and ends the process.
static void on_bus_error(int number, siginfo_t *info, void *unused) {
    (void)unused;
    char *page = (char *)info->si_addr - (uintptr_t)info->si_addr % page_size;
    const int flags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS;
    lost_address = info->si_addr;
    if (!reading_maps || (mmap)(page, page_size, PROT_READ, flags, -1, 0) == MAP_FAILED) {
        signal(number, SIG_DFL);
        raise(number);
    }
}

// Every read of a map comes between guard_maps(true) and guard_maps(false).
static void guard_maps(bool guarded) {
    if (!page_size) {
        page_size = (size_t)sysconf(_SC_PAGESIZE);
        sigaction(SIGBUS, &(struct sigaction){.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO}, NULL);
    }
    reading_maps = guarded;
}

// ---------------------------------------------------------------------------------------------------------------------
// Maps

static uint64_t map_digest(const FileMap *map) {
    enum { SAMPLES = 4, SAMPLE_BYTES = 4096 };
    const size_t size = map->hashed_whole ? map->size : min_size(map->size, SAMPLE_BYTES);
    guard_maps(true);
    uint64_t digest = hash_bytes(map->at, size);
    for (size_t i = 1; size < map->size && i < SAMPLES; i++)
        digest = random_bits(digest, hash_bytes(map->at + (map->size - size) * i / (SAMPLES - 1), size));
    guard_maps(false);
    return digest;
}

static FileMap map_file(const File *f) {
    FileMap map = {.size = file_size(f)};
    if (!map.size) return map;
    map.at = mmap(NULL, map.size, PROT_READ, MAP_PRIVATE, f->fd, 0);
    if (map.at == MAP_FAILED || fstat(f->fd, &map.info))
        die("%s: cannot map: %s; use fewer, larger files, and no `ulimit -v`", f->path.s, strerror(errno));
    map.path = copy_string(f->path.s);
    map.digest = map_digest(&map);
    return map;
}

// `size` is what the file had when it was found.
static FileMap map_path(const char *path, size_t size) {
    File f = open_to_read(path);
    FileMap map = map_file(&f);
    close(f.fd);
    if (map.size < size) die("%s has been cut while the run was starting; start again when it is whole", path);
    return map;
}

// From now on, a change to any byte is noticed. This reads the whole file.
static void hash_whole(FileMap *map) {
    map->hashed_whole = true;
    map->digest = map_digest(map);
}

static void unmap(FileMap *map) {
    if (map->at) munmap((void *)map->at, map->size);
    free(map->path);
    *map = (FileMap){0};
}

// Whether what was read from a map may differ from what the file had when it was mapped. This usually costs one stat.
static bool map_has_changed(FileMap *map) {
    struct stat info;
    if (!map->at) return false;
    if (lost_address >= map->at && lost_address < map->at + map->size) return true;
    if (stat(map->path, &info) || !same_inode(&info, &map->info)) return false;
    if (info.st_size == map->info.st_size && modified_at(&info) == modified_at(&map->info)) return false;
    if ((size_t)info.st_size < map->size || map_digest(map) != map->digest) return true;
    map->info = info;
    return false;
}
