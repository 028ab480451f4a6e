// UTF-8, for JSON, text files and printed samples.
#pragma once
#include "base.h"

enum { REPLACEMENT_CHARACTER = 0xFFFD };

// Returns the number of bytes written, 1 to 4.
static inline size_t utf8_encode(char *out, uint32_t code) {
    size_t size = code < 0x80 ? 1 : code < 0x800 ? 2 : code < 0x10000 ? 3 : 4;
    for (size_t i = size - 1; i > 0; i--, code >>= 6) out[i] = (char)(0x80 | (code & 0x3F));
    out[0] = (char)(size == 1 ? code : 0xFF00U >> size | code);
    return size;
}

// Reads one character of the `size` > 0 bytes at s, and returns its length: 0 if more bytes must come first.
// An invalid byte has length 1, and reads as the replacement character.
static inline size_t utf8_decode(uint32_t *code, const char *s, size_t size) {
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    uint32_t c = (unsigned char)s[0];
    size_t length = c < 0xC2 || c > 0xF4 ? 1 : c < 0xE0 ? 2 : c < 0xF0 ? 3 : 4;
    *code = c < 0x80 ? c : REPLACEMENT_CHARACTER;
    if (length == 1) return 1;
    c &= 0x7FU >> length;
    for (size_t i = 1; i < length; i++) {
        if (i == size) return 0;
        if ((s[i] & 0xC0) != 0x80) return 1;
        c = c << 6 | (s[i] & 0x3F);
    }
    if (c < smallest[length] || c > 0x10FFFF || (c >= 0xD800 && c < 0xE000)) return 1;
    *code = c;
    return length;
}

// The character that UTF-16 unit `first` begins. It uses `second` too if the result is above 0xFFFF.
static inline uint32_t utf16_decode(uint32_t first, uint32_t second) {
    if (first < 0xD800 || first >= 0xE000) return first;
    if (first >= 0xDC00 || second < 0xDC00 || second >= 0xE000) return REPLACEMENT_CHARACTER;
    return 0x10000 + ((first - 0xD800) << 10) + (second - 0xDC00);
}
