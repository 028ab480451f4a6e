// Which rank stores and updates which parameters. This is arithmetic only, the same for every transport and device.
//
// Expert parallelism decides what a rank HOLDS: the weights that it computes with, and their gradients. Every rank
// holds all the dense tensors, which are those outside the routed experts. The experts are split evenly among each
// group of `ep` consecutive ranks, so each expert has ranks / ep replicas, one in every group.
//
// ZeRO-1 (Rajbhandari et al. 2020, "ZeRO: Memory Optimizations Toward Training Trillion Parameter Models") decides what
// a rank OWNS: the part of what it holds for which it keeps AdamW's moments and computes the update. The held tensors
// are flattened into buckets, as in PyTorch's DDP, and each bucket is cut into equal shards, one for each rank that
// holds it. So every parameter has exactly one owner. The section on AdamW in train_moe.c has the steps of an update.
//
// For example, take 4 ranks with ep = 2, and a layer of 4 experts whose tensors are up (128 elements) and down (64).
// Ranks 1 and 3 both hold experts 2 and 3, in a bucket of 96 elements:
//
//   place in the bucket   0                       48            64              96
//   held by both          | up[64:128]                          | down[32:64]   |
//   owned                 | rank 1: up[64:112]    | rank 3: up[112:128], down[32:64]
//
// A shard's edge may fall anywhere, even inside a matrix, since AdamW treats each element alone. Ranks 0 and 2 share
// experts 0 and 1 in the same way, while the layer's dense bucket has four shards.
#pragma once
#include "moe/base/base.h"
#include "moe/model/tensors.h"

// How many ranks (processes) there are, which one this is, and how many of them split the experts.
typedef struct {
    size_t ranks, rank, ep;
} Layout;

// The ranks that take part in a collective, like a process group in torch.distributed. Member i is rank
// first + i * stride, and this rank is member `me`.
typedef struct {
    size_t first, stride, size, me;
} Group;

static inline size_t member(Group g, size_t i) { return g.first + i * g.stride; }

static inline Group everyone(Layout l) { return (Group){.first = 0, .stride = 1, .size = l.ranks, .me = l.rank}; }

// The ranks that have one copy of all the experts between them, and so exchange tokens.
static inline Group expert_group(Layout l) {
    return (Group){.first = l.rank - l.rank % l.ep, .stride = 1, .size = l.ep, .me = l.rank % l.ep};
}

// The ranks that hold the same experts as this one, and so sum those experts' gradients.
static inline Group expert_replicas(Layout l) {
    return (Group){.first = l.rank % l.ep, .stride = l.ep, .size = l.ranks / l.ep, .me = l.rank / l.ep};
}

// Tensors laid end to end, so that one collective serves them all.
typedef struct {
    Group group;           // the ranks that hold it, of which member i owns shard i
    size_t shard;          // the elements in each shard; the bucket is padded at its end to make them equal
    size_t second_moments; // how many of them a shard may need; under Muon, few
} Bucket;

static inline size_t bucket_size(const Bucket *b) { return b->shard * b->group.size; }
static inline Slice own_shard(const Bucket *b) { return (Slice){.first = b->group.me * b->shard, .count = b->shard}; }

// Each layer has two buckets, since different groups hold its dense tensors and its experts. After them come the
// embedding's, which also has the final norm, and the head's.
static inline size_t dense_bucket(size_t layer) { return 2 * layer; }
static inline size_t expert_bucket(size_t layer) { return 2 * layer + 1; }
static inline size_t embedding_bucket(size_t layers) { return 2 * layers; }
static inline size_t head_bucket(size_t layers) { return 2 * layers + 1; }

static inline size_t bucket_of_tensor(const Tensor *t, size_t layers) {
    if (t->place == OUTER) return IS_TENSOR(t, head) ? head_bucket(layers) : embedding_bucket(layers);
    return t->place == PER_EXPERT ? expert_bucket(t->layer) : dense_bucket(t->layer);
}

// Where one tensor is on this rank. Both slices count elements from the start of the whole tensor.
typedef struct {
    size_t bucket;
    size_t offset;        // in the bucket, of the first element that is held
    Slice held;           // this rank has these weights and gradients
    Slice owned;          // and of those it updates these, has their moments, and saves them; it may be empty
    size_t second_moment; // the place of the first owned element among its shard's second moments
} Placement;

// Returns the elements of a tensor that lie within a range of its bucket.
static inline Slice tensor_slice_within(const Placement *p, Slice of_bucket) {
    const Slice overlap = intersect((Slice){.first = p->offset, .count = p->held.count}, of_bucket);
    return (Slice){.first = p->held.first + overlap.first - p->offset, .count = overlap.count};
}

typedef struct {
    Bucket *buckets;
    size_t bucket_count;
    Placement *of; // of[t->index] is tensor t's
} Sharding;

enum { TENSOR_ALIGNMENT = 16 }; // tensors and shards start at multiples of this many elements

// Variant: a frozen tensor takes no place in its bucket. Its holders still own a share each, which they save.
static inline Slice share_of_frozen(Slice held, Group holders) {
    const size_t share = round_up(ceil_div(held.count, holders.size), TENSOR_ALIGNMENT);
    return intersect(held, (Slice){.first = held.first + holders.me * share, .count = share});
}

// Muon's tensors have no second moment, so those of the others are laid end to end by themselves. Every rank has room
// for as many as any rank may own.
static inline void place_second_moments(Sharding s, const Tensors *tensors) {
    size_t *filled = (size_t *)allocate(s.bucket_count, sizeof *filled);
    FOR_TENSORS(t, *tensors) {
        if (t->updater == FROZEN || t->updater == MUON) continue;
        Placement *p = &s.of[t->index];
        Bucket *b = &s.buckets[p->bucket];
        p->second_moment = filled[p->bucket];
        filled[p->bucket] += round_up(p->owned.count, TENSOR_ALIGNMENT);
        b->second_moments = min_size(b->second_moments + round_up(p->held.count, TENSOR_ALIGNMENT), b->shard);
    }
    free(filled);
}

static inline Sharding shard_tensors(const Tensors *tensors, size_t layers, Layout layout) {
    const size_t bucket_count = head_bucket(layers) + 1;
    const Sharding s = {.buckets = (Bucket *)allocate(bucket_count, sizeof(Bucket)),
                        .bucket_count = bucket_count,
                        .of = (Placement *)allocate(tensors->count, sizeof(Placement))};

    // Append the held part of each tensor to its bucket.
    size_t *filled = (size_t *)allocate(bucket_count, sizeof *filled);
    FOR_TENSORS(t, *tensors) {
        const size_t parts = t->place == PER_EXPERT ? layout.ep : 1;
        const size_t count = t->size / parts;
        Placement *p = &s.of[t->index];
        p->bucket = bucket_of_tensor(t, layers);
        p->offset = filled[p->bucket];
        p->held = (Slice){.first = layout.rank % parts * count, .count = count};
        if (t->updater != FROZEN) filled[p->bucket] += round_up(count, TENSOR_ALIGNMENT);
    }

    // Cut each bucket into shards.
    for (size_t b = 0; b < bucket_count; b++) {
        const bool has_experts = b < embedding_bucket(layers) && b == expert_bucket(b / 2);
        const Group group = has_experts ? expert_replicas(layout) : everyone(layout);
        s.buckets[b] = (Bucket){.group = group, .shard = round_up(ceil_div(filled[b], group.size), TENSOR_ALIGNMENT)};
    }
    free(filled);

    FOR_TENSORS(t, *tensors) {
        Placement *p = &s.of[t->index];
        const Bucket *b = &s.buckets[p->bucket];
        p->owned = t->updater == FROZEN ? share_of_frozen(p->held, b->group) : tensor_slice_within(p, own_shard(b));
    }
    place_second_moments(s, tensors);
    return s;
}

// The bytes that a rank sends in a step. For each bucket, it sends every other member a shard of fp32 gradients and a
// shard of weights, which take `weight_bytes` each.
static inline size_t sharding_bytes(const Sharding *s, size_t weight_bytes) {
    size_t elements = 0;
    for (const Bucket *b = s->buckets; b < s->buckets + s->bucket_count; b++)
        elements += (b->group.size - 1) * b->shard;
    return elements * (sizeof(float) + weight_bytes);
}
