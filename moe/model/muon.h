// Variant: the rules of Muon (Jordan et al. 2024) that both backends share. They are those of torch.optim.Muon, with
// Nesterov's momentum and adjust_lr_fn="match_rms_adamw". For a matrix W (rows, cols) whose gradient is G:
//   M = momentum M + (1 - momentum) G
//   X = (1 - momentum) G + momentum M
//   X = X / |X|                                by its Frobenius norm, so that no singular value is over 1
//   5 times: X = (a I + b S + c S @ S) @ X     where S = X @ X.T; this is the Newton-Schulz iteration
//   W = (1 - lr decay) W - lr k X              where k = 0.2 sqrt(max(rows, cols))
// The iteration keeps X's singular vectors, and takes its singular values to about 1. k then gives the update the size
// of AdamW's, so that both can have the same learning rate and decay (Liu et al. 2025, "Muon is Scalable for LLM
// Training"). A tall X is multiplied from the right instead, with S = X.T @ X, so S is always the smaller square.
//
// Each matrix that a checkpoint names is taken by itself: q, k and v apart, and each expert's gate, up and down.
//
// ZeRO-1's shards stay as they are, and their edges may cut a matrix. Each owner updates its part of M, and writes its
// part of X over G. The owners of a cut matrix then exchange their parts. Each of them iterates on all of it, and
// updates its own part of W.
#pragma once
#include "moe/model/plan.h"

enum { MUON_ITERATIONS = 5 };
enum { MUON_NORM_PARTS = 32 }; // the blocks that share the norm of a matrix on a GPU
#define MUON_A 3.4445f
#define MUON_B (-4.7750f)
#define MUON_C 2.0315f
#define MUON_LEAST_NORM 1e-7f

// Matrices of one shape that lie one after another, and so can iterate together, in one batched product. All the
// matrices of a tensor of experts are one stack.
typedef struct {
    Slice slice; // their place in the tensor
    size_t count, rows, cols;
} Stack;

static inline size_t gram_side(Stack s) { return min_size(s.rows, s.cols); }

// Returns lr k.
static inline float muon_step_size(Stack s, double lr) {
    return (float)(lr * 0.2 * sqrt((double)max_size(s.rows, s.cols)));
}

// Returns the first stack from element `from` on whose matrices have elements in `touched`, or else an empty one.
static inline Stack stack_from(const Tensor *t, Slice touched, size_t from) {
    Stack s = {.cols = t->cols};
    FOR_MATRICES(m, t) {
        if (m.slice.first < from || !intersect(m.slice, touched).count) continue;
        if (s.count && m.rows != s.rows) break;
        if (!s.count) s.slice.first = m.slice.first;
        s.slice.count += m.slice.count;
        s.rows = m.rows;
        s.count++;
    }
    return s;
}

// NOLINTBEGIN(bugprone-macro-parentheses): s is the name of the variable that it declares
#define FOR_STACKS(s, t, touched) \
    for (Stack s = stack_from(t, touched, 0); s.count; s = stack_from(t, touched, s.slice.first + s.slice.count))
// NOLINTEND(bugprone-macro-parentheses)

// Returns the part of a matrix that a member of its bucket's group must send to the others. That is what it owns of
// it, unless it owns it all.
static inline Slice part_to_share(const Plan *plan, const Tensor *t, TensorMatrix m, size_t owner) {
    const Placement *p = &plan->sharding.of[t->index];
    const size_t shard = plan->sharding.buckets[p->bucket].shard;
    Slice part = intersect(m.slice, tensor_slice_within(p, (Slice){.first = owner * shard, .count = shard}));
    if (part.count == m.slice.count) part.count = 0;
    return part;
}

// The most that any rank needs for one stack.
typedef struct {
    size_t matrices;
    size_t elements; // of X
    size_t grams;    // the elements of S
} MuonScratchSize;

static inline MuonScratchSize muon_scratch_size(const Plan *plan) {
    MuonScratchSize most = {0};
    FOR_TENSORS(t, plan->tensors) {
        if (!plan->train || t->updater != MUON) continue;
        const Placement *p = &plan->sharding.of[t->index];
        FOR_STACKS(s, t, p->held) {
            const size_t whole_in_a_shard = plan->sharding.buckets[p->bucket].shard / (s.rows * s.cols);
            const size_t count = min_size(s.count, whole_in_a_shard + 2);
            most.matrices = max_size(most.matrices, count);
            most.elements = max_size(most.elements, count * s.rows * s.cols);
            most.grams = max_size(most.grams, count * gram_side(s) * gram_side(s));
        }
    }
    return most;
}
