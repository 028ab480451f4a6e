// Two hash tables and a heap, mostly for encoding and training.
#pragma once
#include "../moe/base.h"

#define NO_ID UINT32_MAX

// Makes room for `extra` more elements in an array that has `at`, `count` and `room`.
#define RESERVE(array, extra) reserve(&(array).at, &(array).room, (array).count + (extra), sizeof *(array).at)
#define PUSH(array, ...) (RESERVE(array, 1), (array).at[(array).count++] = (__VA_ARGS__))

static inline void reserve(void *array, size_t *room, size_t needed, size_t size) {
    if (needed <= *room) return;
    void *at;
    memcpy(&at, array, sizeof at);
    at = reallocate(at, *room = needed + needed / 2, size);
    memcpy(array, &at, sizeof at);
}

typedef struct {
    uint32_t *at;
    size_t count, room;
} Ids;

static inline uint64_t hash_bytes(const char *s, size_t size) {
    uint64_t hash = size, word = 0;
    for (; size >= 8; s += 8, size -= 8) hash = random_bits(hash, (memcpy(&word, s, 8), word));
    for (word = 0; size--;) word = word << 8 | (unsigned char)s[size];
    return random_bits(hash, word);
}

// ---------------------------------------------------------------------------------------------------------------------
// Byte strings, each with a number. They are kept in the order of their adding.

typedef struct {
    size_t start, size;
    uint64_t value;
} Word;

typedef struct {
    Word *at;
    size_t count, room;
    struct {
        char *at;
        size_t count, room;
    } bytes;
    uint32_t *slots; // 1 + a word's index, or 0
    size_t slot_count;
} Words;

static inline const char *spelling(const Words *words, const Word *w) { return words->bytes.at + w->start; }

static inline uint32_t *word_slot(const Words *words, const char *s, size_t size) {
    for (size_t i = hash_bytes(s, size);; i++) {
        uint32_t *slot = words->slots + (i & (words->slot_count - 1));
        if (!*slot) return slot;
        const Word *w = words->at + *slot - 1;
        if (w->size == size && memcmp(spelling(words, w), s, size) == 0) return slot;
    }
}

static inline const Word *find_word(const Words *words, const char *s, size_t size) {
    uint32_t slot = words->count ? *word_slot(words, s, size) : 0;
    return slot ? words->at + slot - 1 : NULL;
}

// A new word has the value 0. The pointer lasts until the next one is added.
static inline Word *add_word(Words *words, const char *s, size_t size) {
    if (2 * words->count >= words->slot_count) {
        free(words->slots);
        words->slots = allocate(words->slot_count = max_size(2 * words->slot_count, 64), sizeof *words->slots);
        for (size_t i = 0; i < words->count; i++)
            *word_slot(words, spelling(words, words->at + i), words->at[i].size) = (uint32_t)i + 1;
    }
    uint32_t *slot = word_slot(words, s, size);
    if (*slot) return words->at + *slot - 1;
    RESERVE(words->bytes, size + 1);
    memcpy(words->bytes.at + words->bytes.count, s, size);
    PUSH(*words, (Word){words->bytes.count, size});
    words->bytes.count += size;
    *slot = (uint32_t)words->count;
    return words->at + *slot - 1;
}

static inline void words_free(Words *words) { free(words->at), free(words->bytes.at), free(words->slots); }

// ---------------------------------------------------------------------------------------------------------------------
// Pairs of tokens, each with two numbers

typedef struct {
    uint32_t left, right;
    uint32_t index, merged; // NO_ID in an empty slot
} Pair;

typedef struct {
    Pair *slots;
    size_t count, slot_count;
} Pairs;

static inline Pair *pair_slot(const Pairs *pairs, uint32_t left, uint32_t right) {
    for (size_t i = ((uint64_t)left << 32 | right) * 0x9E3779B97F4A7C15U >> 24;; i++) {
        Pair *p = pairs->slots + (i & (pairs->slot_count - 1));
        if (p->left == NO_ID || (p->left == left && p->right == right)) return p;
    }
}

// A new pair has NO_ID for both numbers. The pointer lasts until the next one is added.
static inline Pair *add_pair(Pairs *pairs, uint32_t left, uint32_t right) {
    if (2 * pairs->count >= pairs->slot_count) {
        Pairs old = *pairs;
        pairs->slot_count = max_size(2 * old.slot_count, 64);
        pairs->slots =
            memset(reallocate(NULL, pairs->slot_count, sizeof(Pair)), 0xFF, pairs->slot_count * sizeof(Pair));
        for (size_t i = 0; i < old.slot_count; i++)
            if (old.slots[i].left != NO_ID) *pair_slot(pairs, old.slots[i].left, old.slots[i].right) = old.slots[i];
        free(old.slots);
    }
    Pair *p = pair_slot(pairs, left, right);
    pairs->count += p->left == NO_ID;
    p->left = left, p->right = right;
    return p;
}

// ---------------------------------------------------------------------------------------------------------------------
// A heap, with the lowest `first` on top, and of equal ones the lowest `second`

typedef struct {
    uint64_t first, second;
} Ranked;

typedef struct {
    Ranked *at;
    size_t count, room;
} Heap;

static inline bool comes_before(Ranked a, Ranked b) {
    return a.first != b.first ? a.first < b.first : a.second < b.second;
}

static inline void heap_push(Heap *h, Ranked item) {
    RESERVE(*h, 1);
    size_t i = h->count++;
    for (; i && comes_before(item, h->at[(i - 1) / 2]); i = (i - 1) / 2) h->at[i] = h->at[(i - 1) / 2];
    h->at[i] = item;
}

static inline Ranked heap_pop(Heap *h) {
    Ranked top = h->at[0], item = h->at[--h->count];
    size_t i = 0;
    for (size_t child; (child = 2 * i + 1) < h->count; i = child) {
        child += child + 1 < h->count && comes_before(h->at[child + 1], h->at[child]);
        if (!comes_before(h->at[child], item)) break;
        h->at[i] = h->at[child];
    }
    h->at[i] = item;
    return top;
}
