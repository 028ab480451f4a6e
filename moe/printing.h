// Prints the bytes of tokens as whole characters that are safe for a terminal.
#pragma once
#include "base.h"

// The bytes of a character that is not yet complete.
typedef struct {
    char bytes[4];
    size_t count;
} Pending;

// Prints whole characters only. A model can write anything, so invalid bytes and the control characters that a
// terminal would obey come out as the replacement character. A negative `byte` ends the text.
static void print_byte(FILE *f, Pending *p, int byte) {
    if (byte >= 0) p->bytes[p->count++] = (char)byte;
    while (p->count) {
        uint32_t code;
        size_t length = utf8_decode(&code, p->bytes, p->count);
        if (!length && byte >= 0) return;
        length = max_size(length, 1);
        bool control = is_control(code) && code != '\n' && code != '\t';
        char character[4];
        fwrite(character, 1, utf8_encode(character, control ? REPLACEMENT_CHARACTER : code), f);
        memmove(p->bytes, p->bytes + length, p->count -= length);
    }
}
