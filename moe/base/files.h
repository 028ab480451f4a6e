// Reads and writes files and folders. Every error message has the path, and everything written is synced to disk.
#pragma once
#include "moe/base/base.h"
#include "moe/base/containers.h"
#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

// A file's content, or a part of it.
typedef struct {
    char *at; // has a NUL after its last byte, so it is also a C string
    size_t size;
} Bytes;

typedef struct {
    int fd;
    Text path; // for error messages
} File;

// The largest file, header or line that is read into memory whole. safetensors has the same limit for its header.
enum { MAX_TEXT_BYTES = 100000000 };

// How a file begins if git has fetched only the pointer to it.
#define LFS_POINTER "version https://git-lfs"

// A program calls this before it opens any file.
static inline void guard_files(void) {
    // Exceeding `ulimit -f` then fails a write, which gets a message, and does not kill the process.
    signal(SIGXFSZ, SIG_IGN);
    // If stdout were left closed, the next file to be opened would get its descriptor, and with it all that is printed.
    for (int fd = 0; fd < 3; fd++)
        if (fcntl(fd, F_GETFD) < 0) open("/dev/null", O_RDONLY);
}

// ---------------------------------------------------------------------------------------------------------------------
// Paths

static inline bool exists(const char *path) { return access(path, F_OK) == 0; }

static inline bool is_folder(const char *path) {
    struct stat s;
    return stat(path, &s) == 0 && S_ISDIR(s.st_mode);
}

static inline bool is_link(const char *path) {
    struct stat s;
    return lstat(path, &s) == 0 && S_ISLNK(s.st_mode);
}

// A path that exists is taken literally, even if it has wildcard characters.
static inline bool is_glob(const char *path) { return strpbrk(path, "*?[") && !exists(path); }

static inline bool same_inode(const struct stat *a, const struct stat *b) {
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

// This is os.path.samefile, but a missing path is no error.
static inline bool same_place(const char *a, const char *b) {
    struct stat x, y;
    return stat(a, &x) == 0 && stat(b, &y) == 0 && same_inode(&x, &y);
}

// Returns the modification time in nanoseconds.
static inline uint64_t modified_at(const struct stat *s) {
#ifdef __APPLE__
    const struct timespec t = s->st_mtimespec;
#else
    const struct timespec t = s->st_mtim;
#endif
    return (uint64_t)t.tv_sec * 1000000000 + (uint64_t)t.tv_nsec;
}

// These two split a path at its last slash. POSIX's basename and dirname would first drop a trailing slash, and may
// overwrite their argument.
static inline const char *name_in_folder(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

static inline Text folder_of(const char *path) {
    const char *slash = strrchr(path, '/');
    if (!slash) return text(".");
    return slash == path ? text("/") : text("%.*s", (int)(slash - path), path);
}

// Unlike realpath, this leaves symbolic links as they are, and the path need not exist.
static inline Text absolute_path(const char *path) {
    Text here;
    return *path == '/' || !getcwd(here.s, sizeof here.s) ? text("%s", path) : text("%s/%s", here.s, path);
}

// ---------------------------------------------------------------------------------------------------------------------
// Reading

static inline File open_to_read(const char *path) {
    // Without O_NONBLOCK, opening a named pipe would wait for a writer.
    File f = {.fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC), .path = text("%s", path)};
    struct stat s;
    if (f.fd < 0 || fstat(f.fd, &s)) die("%s: cannot read: %s; check the path", path, strerror(errno));
    if (!S_ISREG(s.st_mode)) die("%s: not a regular file; give a file on disk, not a folder, pipe or device", path);
    return f;
}

static inline size_t file_size(const File *f) { return (size_t)lseek(f->fd, 0, SEEK_END); }

// Returns NULL on success, or else the reason for the failure.
static inline const char *try_read_at(int fd, void *out, size_t size, size_t offset) {
    for (size_t done = 0; done < size;) {
        ssize_t n = pread(fd, (char *)out + done, min_size(size - done, 1 << 30), (off_t)(offset + done));
        if (n <= 0) return n ? strerror(errno) : "it ends too early";
        done += (size_t)n;
    }
    return NULL;
}

static inline void read_at(const File *f, void *out, size_t size, size_t offset) {
    const char *problem = try_read_at(f->fd, out, size, offset);
    if (problem) die("%s: cannot read: %s; copy it again", f->path.s, problem);
}

// Opens a file that may be missing or damaged. Returns its descriptor, or -1 if it is not a readable regular file.
static inline int try_open(const char *path, size_t *size) {
    struct stat s;
    bool regular = stat(path, &s) == 0 && S_ISREG(s.st_mode);
    *size = regular ? (size_t)s.st_size : 0;
    return regular ? open(path, O_RDONLY) : -1;
}

// Reads the whole of a small file, such as a config or a tokenizer. The caller frees the result.
static inline Bytes read_file(const char *path) {
    File f = open_to_read(path);
    Bytes b = {.size = file_size(&f)};
    if (b.size > MAX_TEXT_BYTES)
        die("%s has %s, and this kind of file may have %s; check the path", path, human_bytes((double)b.size).s,
            human_bytes(MAX_TEXT_BYTES).s);
    b.at = allocate(b.size + 1, 1);
    read_at(&f, b.at, b.size, 0);
    close(f.fd);
    return b;
}

// A list of strings, which it owns.
typedef ARRAY_OF(char *) Names;

static inline void names_add(Names *names, const char *name) { PUSH(*names, copy_string(name)); }

static inline void names_free(Names names) {
    for (size_t i = 0; i < names.count; i++) free(names.at[i]);
    free(names.at);
}

// Compares two strings for qsort.
static inline int by_name(const void *a, const void *b) { return strcmp(*(char *const *)a, *(char *const *)b); }

static inline int is_real_entry(const struct dirent *entry) {
    return !equal(entry->d_name, ".") && !equal(entry->d_name, "..");
}

// Returns a folder's names in sorted order. No program here calls setlocale, so alphasort compares bytes, and the order
// is the same on every machine. A folder that does not exist counts as empty.
static inline Names list_folder(const char *path) {
    struct dirent **entries = NULL;
    int count = scandir(path, &entries, is_real_entry, alphasort);
    if (count < 0 && errno != ENOENT && errno != ENOTDIR)
        die("%s: cannot list: %s; check the permissions", path, strerror(errno));
    Names names = {0};
    for (int i = 0; i < count; i++) {
        names_add(&names, entries[i]->d_name);
        free(entries[i]);
    }
    free(entries);
    return names;
}

// ---------------------------------------------------------------------------------------------------------------------
// Writing

// Dies with errno's description unless `ok`.
static inline void check_write(bool ok, const char *path) {
    if (!ok)
        die("%s: cannot write: %s; make room or mend the permissions%s", path, strerror(errno),
            equal(PROGRAM, "train_moe") ? ". Earlier checkpoints are whole, and --resume goes on from the newest" : "");
}

// Creates the file if it is missing, and does not truncate it.
static inline File open_to_write(const char *path) {
    File f = {.fd = open(path, O_RDWR | O_CREAT, 0666), .path = text("%s", path)};
    check_write(f.fd >= 0, path);
    return f;
}

// Returns a file that has no name, and so disappears when it is closed.
static inline File open_temporary(const char *folder) {
    File f = {.path = text("%s/." PROGRAM ".XXXXXX", folder)};
    f.fd = mkstemp(f.path.s);
    check_write(f.fd >= 0, f.path.s);
    unlink(f.path.s);
    return f;
}

static inline void write_at(const File *f, const void *data, size_t size, size_t offset) {
    for (size_t done = 0; done < size;) {
        ssize_t n = pwrite(f->fd, (const char *)data + done, min_size(size - done, 1 << 30), (off_t)(offset + done));
        check_write(n > 0, f->path.s);
        done += (size_t)n;
    }
}

// Writes a range of a file while other machines write other ranges. Without the lock, an NFS client may send whole
// pages, and so overwrite its neighbour's bytes with stale ones. A file system without locks refuses it, which is
// harmless.
static inline void write_shared(const File *f, const void *data, size_t size, size_t offset) {
    struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = (off_t)offset, .l_len = (off_t)size};
    fcntl(f->fd, F_SETLKW, &lock);
    write_at(f, data, size, offset);
    lock.l_type = F_UNLCK;
    fcntl(f->fd, F_SETLK, &lock);
}

static inline bool sync_to_disk(int fd) {
#ifdef F_FULLFSYNC // macOS's fsync leaves the data in the drive's cache
    if (fcntl(fd, F_FULLFSYNC) == 0) return true;
#endif
    return fsync(fd) == 0;
}

static inline void sync_and_close(const File *f) { check_write(sync_to_disk(f->fd) && close(f->fd) == 0, f->path.s); }

// Makes new and renamed entries of a folder survive a power cut. A file system that cannot do so returns EINVAL.
static inline void sync_folder(const char *path) {
    int fd = open(path, O_RDONLY);
    check_write(fd >= 0 && (sync_to_disk(fd) || errno == EINVAL), path);
    close(fd);
}

// Writes atomically: the file gets its name only when it is complete.
static inline void write_file(const char *path, Bytes content) {
    File f = open_to_write(text("%s.partial", path).s);
    check_write(ftruncate(f.fd, 0) == 0, path);
    write_at(&f, content.at, content.size, 0);
    sync_and_close(&f);
    check_write(rename(f.path.s, path) == 0, path);
}

// Renames something that is in the way to PATH.WHY, or to PATH.WHY-2 and so on, so that nothing is ever deleted.
static inline void set_aside(const char *path, const char *why) {
    Text aside = text("%s.%s", path, why);
    for (size_t n = 2; exists(aside.s); n++) aside = text("%s.%s-%zu", path, why, n);
    check_write(rename(path, aside.s) == 0, path);
}

// Opens a stream in memory, like io.BytesIO. After fclose, `out` holds what was printed, and the caller frees it.
static inline FILE *print_into(Bytes *out) {
    FILE *f = open_memstream(&out->at, &out->size);
    if (!f) die("out of memory; close other programs");
    return f;
}

// This is `mkdir -p`.
static inline void make_folders(const char *path) {
    for (size_t end = 1; end <= strlen(path); end++) {
        if (path[end] && path[end] != '/') continue;
        Text folder = text("%.*s", (int)end, path);
        int error = mkdir(folder.s, 0777) ? errno : 0;
        if (!is_folder(folder.s))
            die("%s: cannot make this folder: %s; choose another --out", folder.s, strerror(error));
    }
}

// Returns the free bytes on the disk where `path` is or would be created, or SIZE_MAX if that is unknown.
static inline size_t free_space(const char *path) {
    Text folder = absolute_path(path);
    struct statvfs s;
    while (statvfs(text("%s/", folder.s).s, &s)) {
        char *slash = strrchr(folder.s, '/');
        if (!slash) return SIZE_MAX;
        *slash = 0;
    }
    return s.f_blocks ? (size_t)s.f_bavail * s.f_frsize : SIZE_MAX; // some network file systems report no size
}
