// How simulated ranks talk: each process has a folder, and a message is a file that appears in it whole.
// A status file in it tells the others whether the process is alive, and whether it is getting anywhere.
#pragma once
#include "../../moe/base/files.h"
#include "card.h"
#include <signal.h>
#include <sys/mman.h>

typedef struct {
    uint64_t progress; // counts what it has sent, received or been asked to do
    uint64_t idle;     // counts the times that it looked and could do nothing
} Status;

typedef struct {
    pid_t pid;
    int fd;
    const volatile Status *status; // NULL if it was gone before we looked
    Status seen;
    size_t letters_sent, letters_read; // about memory that one of us has mapped
} Peer;

static struct {
    volatile Status *status;
    Peer *peers;
    size_t peer_count;
} mail;

static Text post_office(void) { return text("%s/gpusim-%d", environment("TMPDIR", "/tmp"), (int)getuid()); }
static Text inbox(pid_t pid) { return text("%s/%d", post_office().s, (int)pid); }

static void remove_inbox(pid_t pid) {
    Names names = list_folder(inbox(pid).s);
    for (size_t i = 0; i < names.count; i++) unlink(text("%s/%s", inbox(pid).s, names.at[i]).s);
    rmdir(inbox(pid).s);
    names_free(names);
}

static bool is_running(pid_t pid) { return kill(pid, 0) == 0 || errno != ESRCH; }

// Clears out what killed processes have left, all of which is named after one. The lock lasts as long as we do.
static void open_inbox(void) {
    if (mail.status) return;
    mkdir(post_office().s, 0700);
    Names names = list_folder(post_office().s);
    for (size_t i = 0; i < names.count; i++) {
        pid_t pid = (pid_t)strtol(names.at[i], NULL, 10);
        if (pid > 0 && !is_running(pid) && unlink(text("%s/%s", post_office().s, names.at[i]).s)) remove_inbox(pid);
    }
    names_free(names);
    remove_inbox(getpid());
    mkdir(inbox(getpid()).s, 0700);
    int fd = open(text("%s/status", inbox(getpid()).s).s, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (fd < 0 || ftruncate(fd, sizeof(Status)) || fcntl(fd, F_SETLK, &(struct flock){.l_type = F_WRLCK}) ||
        (mail.status = mmap(NULL, sizeof(Status), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)) == MAP_FAILED)
        stop("cannot write in %s: %s; set TMPDIR", post_office().s, strerror(errno));
}

static void close_inbox(void) {
    if (mail.status) remove_inbox(getpid());
}

static Peer *peer_of(pid_t pid) {
    for (size_t i = 0; i < mail.peer_count; i++)
        if (mail.peers[i].pid == pid) return &mail.peers[i];
    Peer *p = APPEND(mail.peers, mail.peer_count);
    *p = (Peer){pid, open(text("%s/status", inbox(pid).s).s, O_RDONLY | O_CLOEXEC)};
    if (p->fd >= 0) p->status = mmap(NULL, sizeof(Status), PROT_READ, MAP_SHARED, p->fd, 0);
    return p;
}

static bool is_alive(pid_t pid) {
    struct flock lock = {.l_type = F_RDLCK};
    return pid == getpid() ||
           (peer_of(pid)->status && fcntl(peer_of(pid)->fd, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK);
}

// Returns false if the name is taken, or the folder is gone.
static bool publish(const char *path, const void *head, size_t head_size, const void *body, size_t body_size) {
    Text draft = text("%s/draft", inbox(getpid()).s);
    FILE *f = fopen(draft.s, "w");
    if (!f || fwrite(head, 1, head_size, f) != head_size || (body_size && fwrite(body, 1, body_size, f) != body_size) ||
        fclose(f))
        stop("cannot write %s: %s; set TMPDIR to a folder with room", draft.s, strerror(errno));
    bool done = link(draft.s, path) == 0;
    unlink(draft.s);
    mail.status->progress++;
    return done;
}

static Text letter_path(pid_t to, const char *name) { return text("%s/%s", inbox(to).s, name); }

// Its `at` is NULL if it has not come.
static Bytes collect(const char *name) {
    Text path = letter_path(getpid(), name);
    if (!exists(path.s)) return (Bytes){0};
    File f = open_to_read(path.s);
    Bytes letter = {allocate(file_size(&f), 1), file_size(&f)};
    read_at(&f, letter.at, letter.size, 0);
    close(f.fd);
    unlink(path.s);
    mail.status->progress++;
    return letter;
}

// Called when we can do nothing. True once we and every living peer have looked many times, all in vain.
static bool everyone_is_stuck(void) {
    enum { PATIENCE = 1000 };
    static Status own;
    bool moved = mail.status->progress != own.progress, patient = ++mail.status->idle - own.idle < PATIENCE;
    for (const Peer *p = mail.peers; p < mail.peers + mail.peer_count; p++) {
        if (!is_alive(p->pid)) continue;
        moved |= p->status->progress != p->seen.progress;
        patient |= p->status->idle - p->seen.idle < PATIENCE;
    }
    for (Peer *p = mail.peers; moved && p < mail.peers + mail.peer_count; p++)
        if (p->status) p->seen = *p->status;
    if (moved) own = *mail.status;
    usleep(100);
    return !moved && !patient;
}
