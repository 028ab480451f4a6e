// A growable array, and a hash table of byte strings.
#pragma once
#include "moe/base/base.h"

// A growable array is any struct with these three fields. It is empty when zeroed, and free(array.at) releases it.
#define ARRAY_OF(Type)      \
    struct {                \
        Type *at;           \
        size_t count, room; \
    }

// RESERVE makes room for `extra` more elements, and PUSH appends one. Either may move the elements.
#define RESERVE(array, extra) grow_array(&(array).at, &(array).room, (array).count + (extra), sizeof *(array).at)
#define PUSH(array, ...) (RESERVE(array, 1), (array).at[(array).count++] = (__VA_ARGS__))

// `at_field` is the address of a pointer of any type, so it is read and written with memcpy.
static inline void grow_array(void *at_field, size_t *room, size_t needed, size_t element_size) {
    if (needed <= *room) return;
    *room = needed + needed / 2;
    void *at;
    memcpy(&at, at_field, sizeof at);
    at = reallocate(at, *room, element_size);
    memcpy(at_field, &at, sizeof at);
}

// ---------------------------------------------------------------------------------------------------------------------
// Words is a hash table from byte strings to numbers, like a Python dict[bytes, int]. It is empty when zeroed, and
// keeps its entries in the order of insertion.

static inline uint64_t hash_bytes(const char *s, size_t size) {
    uint64_t hash = size;
    for (; size >= 8; s += 8, size -= 8) {
        uint64_t block;
        memcpy(&block, s, 8);
        hash = random_bits(hash, block);
    }
    uint64_t tail = 0;
    while (size--) tail = tail << 8 | (unsigned char)s[size];
    return random_bits(hash, tail);
}

typedef struct {
    size_t start, size; // where its key is in the table's `bytes`
    uint64_t value;
} Word;

typedef struct {
    Word *at; // the entries, as a growable array
    size_t count, room;
    ARRAY_OF(char) bytes; // all keys, end to end
    uint32_t *slots;      // each holds 1 + an entry's index, or 0 if it is empty
    size_t slot_count;    // a power of two, and at least twice `count`
} Words;

// Returns an entry's key, which has w->size bytes and no final NUL.
static inline const char *spelling(const Words *words, const Word *w) { return words->bytes.at + w->start; }

// Finds by linear probing the slot that has this key, or else the empty slot where it belongs.
static inline uint32_t *word_slot(const Words *words, const char *s, size_t size) {
    for (size_t i = hash_bytes(s, size);; i++) {
        uint32_t *slot = words->slots + (i & (words->slot_count - 1));
        if (!*slot) return slot;
        assert(words->at); // a slot is only filled together with its word
        const Word *w = words->at + *slot - 1;
        if (w->size == size && memcmp(spelling(words, w), s, size) == 0) return slot;
    }
}

// Returns NULL if the key is absent.
static inline const Word *find_word(const Words *words, const char *s, size_t size) {
    uint32_t slot = words->count ? *word_slot(words, s, size) : 0;
    return slot ? words->at + slot - 1 : NULL;
}

// Returns the key's entry, which starts with the value 0 if it is new. The pointer is valid until another is added.
static inline Word *add_word(Words *words, const char *s, size_t size) {
    assert(words->at || !words->count);
    if (2 * words->count >= words->slot_count) {
        free(words->slots);
        words->slot_count = max_size(2 * words->slot_count, 64);
        words->slots = (uint32_t *)allocate(words->slot_count, sizeof *words->slots);
        for (size_t i = 0; i < words->count; i++)
            *word_slot(words, spelling(words, words->at + i), words->at[i].size) = (uint32_t)i + 1;
    }
    uint32_t *slot = word_slot(words, s, size);
    if (*slot) return words->at + *slot - 1;
    RESERVE(words->bytes, size + 1); // one more, so that even an empty key has an address
    memcpy(words->bytes.at + words->bytes.count, s, size);
    PUSH(*words, (Word){.start = words->bytes.count, .size = size});
    words->bytes.count += size;
    *slot = (uint32_t)words->count;
    return words->at + *slot - 1;
}

static inline void words_free(Words *words) {
    free(words->at);
    free(words->bytes.at);
    free(words->slots);
}
