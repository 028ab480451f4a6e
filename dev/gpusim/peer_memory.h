// Memory that another process has mapped by CUDA IPC: copies into it, and flags that streams write and await.
//
// No memory is really shared. A copy or a flag is a letter to the buffer's owner, which applies the letters in order.
// Each carries a clock, so that the owner can tell what the program has really ordered; see buffer_races.h.
#pragma once
#include "buffer_races.h"
#include "mail.h"
#include "planted.h"
#include "stats.h"

typedef enum { OPENED, CLOSED, COPIED, FLAGGED } News;

typedef struct {
    News news;
    uintptr_t address; // the owner's
    uint32_t value;    // of a flag
    StreamPlace place; // of a copy, in the writer's streams
    Clock clock;       // for a copy, the owner's work that it follows; for a flag, the writer's
} PeerLetter;

// A flag that a peer has written here.
typedef struct {
    pid_t peer;
    uintptr_t address;
    uint32_t value;
    Clock clock;
    StreamPlace seen_by; // the first wait that it has ended, if its number is not 0
} Flag;

enum { REMEMBERED_FLAGS = 1024 };
static struct {
    Flag flags[REMEMBERED_FLAGS]; // the latest
    size_t flag_count;
    bool any_exported;
} peer_memory;

static Flag *flag_numbered(size_t i) { return &peer_memory.flags[i % REMEMBERED_FLAGS]; }
static size_t oldest_flag(void) { return peer_memory.flag_count - min_size(peer_memory.flag_count, REMEMBERED_FLAGS); }

// ---------------------------------------------------------------------------------------------------------------------
// Letters

static Text peer_letter_name(pid_t from, size_t number) { return text("peer.%d.%zu", (int)from, number); }

static void write_to_owner(pid_t owner, const PeerLetter *letter, const void *body, size_t size) {
    const Text name = peer_letter_name(getpid(), peer_of(owner)->letters_sent++);
    publish(letter_path(owner, name.s).s, letter, sizeof *letter, body, size);
}

static void apply_letter(pid_t peer, Bytes bytes) {
    PeerLetter letter;
    memcpy(&letter, bytes.at, sizeof letter);
    const size_t size = bytes.size - sizeof letter;
    Allocation *a = allocation_near(letter.address);
    if (a->freed) stop("another process uses a buffer by CUDA IPC that this one has freed");
    const size_t offset = letter.address - a->first;
    a->importers += (letter.news == OPENED) - (letter.news == CLOSED);
    if (letter.news == COPIED) {
        const BufferUse use = {.bytes = {offset, offset + size},
                               .writes = true,
                               .name = "a peer's copy",
                               .peer = peer,
                               .place_at_peer = letter.place};
        record_use(a->watch, use, &letter.clock);
        memcpy(a->bytes + offset, bytes.at + sizeof letter, size);
    }
    if (letter.news == FLAGGED) {
        memcpy(a->bytes + offset, &letter.value, sizeof letter.value);
        *flag_numbered(peer_memory.flag_count++) =
            (Flag){.peer = peer, .address = letter.address, .value = letter.value, .clock = letter.clock};
    }
}

static void read_peers_letters(void) {
    if (!peer_memory.any_exported) return;
    Names names = list_folder(inbox(getpid()).s);
    for (size_t i = 0; i < names.count; i++) {
        if (!starts_with(names.at[i], "peer.")) continue;
        const pid_t peer = (pid_t)strtol(names.at[i] + strlen("peer."), NULL, 10);
        for (Bytes letter; (letter = collect(peer_letter_name(peer, peer_of(peer)->letters_read).s)).at;) {
            peer_of(peer)->letters_read++;
            apply_letter(peer, letter);
            free(letter.at);
        }
    }
    names_free(names);
}

// ---------------------------------------------------------------------------------------------------------------------
// Copies

typedef struct {
    pid_t owner;
    uintptr_t address;
    const char *from;
    size_t size;
} PeerCopy;

// Returns the work of a peer that the running work is known to follow, by the last flag of that peer's that it awaited.
static Clock known_of(pid_t peer) {
    for (size_t i = peer_memory.flag_count; i-- > oldest_flag();) {
        const Flag *flag = flag_numbered(i);
        if (flag->peer == peer && flag->seen_by.number && has_passed(&streams.running->after, flag->seen_by))
            return flag->clock;
    }
    return (Clock){0};
}

static Outcome run_peer_copy(void *task) {
    const PeerCopy *c = task;
    const PeerLetter letter = {
        .news = COPIED, .address = c->address, .place = streams.running->place, .clock = known_of(c->owner)};
    touch(c->from, c->size, false);
    write_to_owner(c->owner, &letter, c->from, c->size);
    stats.bytes_sent += c->size;
    stats.peer_copies++;
    count_exchange(c->size, true);
    return DONE;
}

// Returns the owner's address of some bytes of its memory, which must be within what it has mapped.
static uintptr_t owners_address(const char *function, const void *pointer, size_t size, size_t alignment) {
    const Allocation *a = allocation_near((uintptr_t)pointer);
    checked_bytes(function, pointer, size, alignment, A_PEERS);
    return a->owners_first + ((uintptr_t)pointer - a->first);
}

static void copy_to_peer(const char *function, const void *to, const void *from, size_t size, Stream *s) {
    const PeerCopy copy = {.owner = allocation_near((uintptr_t)to)->owner,
                           .address = owners_address(function, to, size, 1),
                           .from = checked_bytes(function, from, size, 1, s->device),
                           .size = size};
    inject_death();
    watch_allocation(allocation_near((uintptr_t)from));
    if (passes_planting(s, text("peer copy of %zu bytes", size).s))
        enqueue(s, "a copy to a peer", run_peer_copy, memcpy(allocate(1, sizeof copy), &copy, sizeof copy));
}

// ---------------------------------------------------------------------------------------------------------------------
// Flags

typedef struct {
    pid_t owner; // of a flag that is written
    uintptr_t address;
    uint32_t value;
} FlagTask;

static Outcome run_flag_write(void *task) {
    const FlagTask *t = task;
    const PeerLetter letter = {
        .news = FLAGGED, .address = t->address, .value = t->value, .clock = clock_through(streams.running)};
    write_to_owner(t->owner, &letter, NULL, 0);
    return DONE;
}

// A card waits for a dead peer's flag for ever, and reports nothing. Only a host that polls can give up.
static void wait_for_flags(bool polling) {
    bool all_alive = true;
    for (size_t i = 0; i < mail.peer_count; i++) all_alive &= is_alive(mail.peers[i].pid);
    if (!all_alive && !polling)
        stop(
            "deadlock: a stream awaits a flag, but a process is gone, and the host is blocked; poll with a time limit");
    if (everyone_is_stuck() && all_alive) stop("deadlock: every process is waiting; a stream here awaits a flag");
}

static bool has_reached(uint32_t flag, uint32_t value) { return (int32_t)(flag - value) >= 0; }

// The wait follows only the first write that could have ended it, even if the flag has since risen further.
static Outcome run_flag_wait(void *task) {
    const FlagTask *t = task;
    uint32_t now_at;
    memcpy(&now_at, device_bytes(t->address, sizeof now_at, ANY_DEVICE), sizeof now_at);
    if (!has_reached(now_at, t->value)) {
        streams.when_blocked = wait_for_flags;
        return BLOCKED;
    }
    for (size_t i = oldest_flag(); t->value && i < peer_memory.flag_count; i++) {
        Flag *flag = flag_numbered(i);
        if (flag->address != t->address || !has_reached(flag->value, t->value)) continue;
        if (!flag->seen_by.number) flag->seen_by = streams.running->place;
        record_landings(flag->peer, &flag->clock, streams.running->place);
        break;
    }
    return DONE;
}
