// Reads any file but a token file as a stream of UTF-8, which is either a text or JSONL:
//
//   file -> decompressor, if it is compressed -> moe_data, if its records are not JSONL -> read_text
//
// read_text drops a byte-order mark, turns CRLF into LF and converts UTF-16, so a text has the same tokens whichever
// editor saved it.
#pragma once
#include "moe/base/files.h"
#include "moe/base/utf8.h"
#include "moe/data/data_files.h"
#include "moe/data/programs.h"
#include <iconv.h>

typedef struct {
    const DataFile *data;
    File file;
    size_t at; // how many bytes of the file we have read, if no program reads it for us
    Program decompressor, converter;
    bool began, source_ended;

    iconv_t from_utf16;  // NULL if the text is UTF-8
    char ahead[1 << 13]; // bytes that have been read from the source, but not yet converted
    size_t ahead_size;
    bool holds_cr; // the last block ended in a CR, which waits to see if an LF follows

    bool ended;   // all the text has been returned
    Text problem; // why it ended too early, or ""
} TextReader;

// ---------------------------------------------------------------------------------------------------------------------
// The source of the bytes

static inline void start_programs(TextReader *r, const char *text_key) {
    const Compression *c = r->data->compression;
    fcntl(r->file.fd, F_SETFL, 0); // some programs do not expect O_NONBLOCK
    if (c) r->decompressor = start_program(c->command[0], c->remedy, c->command, r->file.fd);
    if (needs_moe_data(r->data))
        r->converter = start_moe_data("records", text("--text-key=%s", text_key).s, kind_names[r->data->kind],
                                      c ? r->decompressor.output : r->file.fd);
}

// The end of a program's output is the end of the file only if the program has succeeded.
static inline void finish_programs(TextReader *r) {
    const Text of_converter = finish_program(&r->converter);
    const bool started = !r->decompressor.start_error;
    const Text of_decompressor = finish_program(&r->decompressor);

    // When one of the two fails, the other does too. A decompressor whose reader has gone ends by SIGPIPE.
    if (!*of_decompressor.s || (*of_converter.s && strstr(of_decompressor.s, strsignal(SIGPIPE))))
        r->problem = of_converter;
    else r->problem = text("%s%s", of_decompressor.s, started ? "; if the file is cut or damaged, copy it again" : "");
}

// Returns how many bytes it has read, which is `size` unless the source has ended.
static inline size_t read_source(TextReader *r, char *out, size_t size) {
    if (!needs_program(r->data)) {
        size = min_size(size, r->data->size - r->at);
        if (r->data->memory) memcpy(out, (const char *)r->data->memory + r->at, size);
        else read_at(&r->file, out, size, r->at);
        r->at += size;
        r->source_ended = r->at == r->data->size;
        return size;
    }
    const int from = needs_moe_data(r->data) ? r->converter.output : r->decompressor.output;
    size_t done = 0;
    while (done < size && !r->source_ended) {
        const ssize_t n = read(from, out + done, size - done);
        if (n < 0 && errno != EINTR) die("%s: cannot read from its program: %s", r->data->path, strerror(errno));
        if (n > 0) done += (size_t)n;
        if (n != 0) continue;
        r->source_ended = true;
        finish_programs(r);
    }
    return done;
}

// Returns how far into the file the reading is. A program shares the file's position with us.
static inline size_t reader_position(const TextReader *r) {
    return needs_program(r->data) ? (size_t)lseek(r->file.fd, 0, SEEK_CUR) : r->at;
}

// Starts any programs, but does not wait for their output. `text_key` is for moe_data.
static inline TextReader open_text(const DataFile *f, const char *text_key) {
    TextReader r = {.data = f};
    if (!f->memory) r.file = open_to_read(f->path);
    if (needs_program(f)) start_programs(&r, text_key);
    return r;
}

static inline void close_text(TextReader *r) {
    abandon_program(&r->converter);
    abandon_program(&r->decompressor);
    if (!r->data->memory) close(r->file.fd);
    if (r->from_utf16) iconv_close(r->from_utf16);
}

// ---------------------------------------------------------------------------------------------------------------------
// From bytes to UTF-8

static inline void drop_ahead(TextReader *r, size_t size) {
    r->ahead_size -= size;
    memmove(r->ahead, r->ahead + size, r->ahead_size);
}

// A text is UTF-16 only if it starts with that encoding's byte-order mark. UTF-32's mark is that and two NULs.
static inline void read_byte_order_mark(TextReader *r) {
    r->ahead_size = read_source(r, r->ahead, 4);
    if (starts_with(r->ahead, "\xEF\xBB\xBF")) drop_ahead(r, 3);
    else if (starts_with(r->ahead, "\xFF\xFE") || starts_with(r->ahead, "\xFE\xFF")) {
        if (r->ahead_size == 4 && !r->ahead[2] && !r->ahead[3]) return;
        r->from_utf16 = iconv_open("UTF-8", r->ahead[0] == '\xFF' ? "UTF-16LE" : "UTF-16BE");
        if ((intptr_t)r->from_utf16 == -1)
            die("%s is UTF-16, which this system's iconv lacks; save it as UTF-8", r->data->path);
        drop_ahead(r, 2);
    }
}

// These two fill at most `room` bytes, and return how many.
static inline size_t read_utf8(TextReader *r, char *out, size_t room) {
    const size_t size = r->ahead_size;
    memcpy(out, r->ahead, size);
    r->ahead_size = 0;
    return size + read_source(r, out + size, room - size);
}

static inline size_t read_utf16(TextReader *r, char *out, size_t room) {
    const size_t wanted = min_size(room / 3 * 2, sizeof r->ahead); // 2 bytes become at most 3
    r->ahead_size += read_source(r, r->ahead + r->ahead_size, wanted - r->ahead_size);
    char *from = r->ahead, *to = out;
    size_t left = r->ahead_size;
    while (iconv(r->from_utf16, &from, &left, &to, &room) == (size_t)-1) {
        if (errno == EINVAL && !r->source_ended) break; // the next block completes this surrogate pair
        if (left < 2) {
            if (!*r->problem.s) r->problem = text("it is UTF-16 with half a character at its end; copy it again");
            left = 0;
            break;
        }
        // A surrogate without its partner becomes the replacement character, as with Python's errors="replace".
        const size_t length = utf8_encode(to, REPLACEMENT_CHARACTER);
        to += length;
        room -= length;
        from += 2;
        left -= 2;
    }
    drop_ahead(r, r->ahead_size - left);
    return (size_t)(to - out);
}

// Turns each CRLF into LF, and returns the new size.
static inline size_t drop_carriage_returns(char *s, size_t size) {
    char *to = memchr(s, '\r', size);
    if (!to) return size;
    for (const char *from = to, *end = s + size; from < end; from++)
        if (*from != '\r' || from + 1 == end || from[1] != '\n') *to++ = *from;
    return (size_t)(to - s);
}

enum { MIN_TEXT_ROOM = 16 }; // with this much room, a block always makes progress

// Reads until the text ends or `room` is nearly full, and returns the size.
static inline size_t read_text(TextReader *r, char *out, size_t room) {
    if (!r->began) read_byte_order_mark(r);
    r->began = true;
    size_t size = 0;
    if (r->holds_cr) out[size++] = '\r';
    while (!r->ended && room - size >= MIN_TEXT_ROOM) {
        size += r->from_utf16 ? read_utf16(r, out + size, room - size) : read_utf8(r, out + size, room - size);
        r->ended = r->source_ended;
    }
    r->holds_cr = !r->ended && size && out[size - 1] == '\r';
    return drop_carriage_returns(out, size - r->holds_cr);
}
