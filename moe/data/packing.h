// Packs whole examples into sequences of T tokens, with little padding.
//
// The packing depends only on the examples' lengths and on T. It is made once, and each epoch visits its sequences in
// another order. So, as with text, a checkpoint needs only the number of sequences that have been consumed.
#pragma once
#include "moe/base/containers.h"

// An example, as the model gets it. Its inputs are `length` tokens from `first` on, and its targets are one token
// later.
typedef struct {
    size_t first;
    uint32_t length;  // from 1 to T
    uint32_t targets; // how many of them count in the loss
} Example;

typedef ARRAY_OF(Example) Examples;

typedef struct {
    Examples examples;       // those of each sequence in turn
    ARRAY_OF(size_t) starts; // where each sequence starts among them, and then where the last one ends
    size_t sequences;
} Packing;

static inline void packing_free(Packing *p) {
    free(p->examples.at);
    free(p->starts.at);
}

static inline void end_sequence(Packing *p) {
    PUSH(p->starts, p->examples.count);
    p->sequences = p->starts.count - 1;
}

// This keeps the examples in their order, and so leaves more padding.
static inline Packing pack_in_order(Examples all, size_t T) {
    Packing p = {0};
    end_sequence(&p);
    for (size_t i = 0; i < all.count; end_sequence(&p))
        for (size_t room = T; i < all.count && all.at[i].length <= room; i++) {
            PUSH(p.examples, all.at[i]);
            room -= all.at[i].length;
        }
    return p;
}

// ---------------------------------------------------------------------------------------------------------------------
// The pool has the examples that are still to be packed, in a stack for each length.

typedef struct {
    Examples *of_length;
    size_t longest; // no example in the pool is longer
} Pool;

// Returns the greatest length up to `most` that is in the pool, or `least` if there is none above that.
static inline size_t longest_in_pool(const Pool *pool, size_t least, size_t most) {
    size_t length = max_size(min_size(most, pool->longest), least);
    while (length > least && !pool->of_length[length].count) length--;
    return length;
}

static inline Example take_from_pool(Pool *pool, size_t length) {
    Examples *stack = &pool->of_length[length];
    assert(stack->count);
    return stack->at[--stack->count];
}

// Swaps each example of a sequence for a longer one, while the pool has one that the room left allows.
static inline void close_gap(Example *first, const Example *end, size_t room, Pool *pool) {
    for (Example *e = first; room && e < end; e++) {
        const size_t longer = longest_in_pool(pool, e->length, e->length + room);
        if (longer == e->length) continue;
        room -= longer - e->length;
        PUSH(pool->of_length[e->length], *e);
        *e = take_from_pool(pool, longer);
    }
}

// A sequence starts with the longest example left, since long ones are the hardest to place. It goes on with random
// ones, so that it does not have examples of one length only, as under best fit decreasing. The longest that fit end
// it.
static inline Packing pack_shuffled(Examples all, size_t T) {
    const uint64_t key = random_key(0, "packing");
    Example *shuffled = allocate(all.count, sizeof *shuffled);
    Pool pool = {0};
    for (size_t i = 0; i < all.count; i++) { // Fisher-Yates
        const size_t other = random_bits(key, i) % (i + 1);
        shuffled[i] = shuffled[other];
        shuffled[other] = all.at[i];
        pool.longest = max_size(pool.longest, all.at[i].length);
    }
    const size_t stacks = pool.longest + 1;
    pool.of_length = allocate(stacks, sizeof *pool.of_length);
    for (size_t i = 0; i < all.count; i++) PUSH(pool.of_length[shuffled[i].length], shuffled[i]);

    Packing p = {0};
    size_t next = 0; // the example in `shuffled` whose length is drawn next
    for (end_sequence(&p); p.examples.count < all.count; end_sequence(&p)) {
        const size_t first = p.examples.count;
        size_t room = T;
        pool.longest = longest_in_pool(&pool, 0, T);
        for (size_t length = pool.longest; length;) {
            PUSH(p.examples, take_from_pool(&pool, length));
            room -= length;
            while (next < all.count && !pool.of_length[shuffled[next].length].count) next++;
            const bool next_fits = next < all.count && shuffled[next].length <= room;
            length = next_fits ? shuffled[next++].length : longest_in_pool(&pool, 0, room);
        }
        close_gap(p.examples.at + first, p.examples.at + p.examples.count, room, &pool);
    }
    for (size_t length = 0; length < stacks; length++) free(pool.of_length[length].at);
    free(pool.of_length);
    free(shuffled);
    return p;
}
