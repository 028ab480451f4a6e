// What the training loop asks of a model, whichever device it lives on. train_moe.c and train_moe.cu each provide one
// Backend. A step is forward_and_loss and backward for each micro-batch, then reduce_gradients and optimizer_step.
#pragma once
#include "moe/base/base.h"
#include "moe/model/optimizer.h"
#include "moe/model/plan.h"
#include "moe/model/sharding.h"
#include "moe/model/tensors.h"

enum { NO_TARGET = -1 }; // the target of a token that does not count in the loss

// What a forward pass found for each token, in the host's memory. Either `losses` or the other two may be NULL.
typedef struct {
    float *losses; // one for each token that has a target, in their order
    int *ids;      // (MoE layers, B, T, K) the chosen experts, best first; -1 for padding
    float *gates;  // (MoE layers, B, T, K)
} Findings;

// One micro-batch of one rank.
typedef struct {
    const int *inputs, *targets; // (B, T)
    size_t B, T;                 // B may be 0, on a rank that only serves other ranks with its experts
    bool train;                  // a backward pass follows
    float token_weight;          // of each token's cross-entropy in the objective: 1 / the targets of the whole step
    float router_weight;         // of each token's balancing loss and z-loss: 1 / the tokens of the whole step
    bool last;                   // it ends its step, so each gradient may be summed over ranks as soon as it is ready

    // Under a plan that is `masked`, a sequence may be several documents or examples, and then padding. Padding has the
    // input 0, the position 0 and NO_TARGET, and is sent to no expert.
    const int *positions; // (B, T) each token's place in its document, outside which it sees nothing; or NULL
    const int *lengths;   // (B) the tokens of each sequence before its padding; or NULL if every token has a target

    size_t past;       // in sampling, how many earlier tokens of the sequence are in the KV cache
    Findings findings; // an evaluation may ask for these
} Batch;

// How much work some batches are, from which their FLOPs follow. Padding is not counted.
typedef struct {
    size_t tokens, targets;
    size_t earlier_keys; // the sum of the tokens' positions
} Work;

static inline Work batch_work(Batch batch) {
    Work work = {0};
    for (size_t b = 0; b < batch.B; b++)
        for (size_t t = 0; t < (batch.lengths ? (size_t)batch.lengths[b] : batch.T); t++) {
            work.tokens++;
            work.targets += batch.targets && batch.targets[b * batch.T + t] != NO_TARGET;
            work.earlier_keys += batch.positions ? (size_t)batch.positions[b * batch.T + t] : t;
        }
    return work;
}

// Returns the sum over the tokens of the length of each one's document, to which attention's FLOPs are proportional.
static inline size_t attention_lengths(Work work) { return 2 * work.earlier_keys + work.tokens; }

// On whole sequences of T tokens, this is flops_per_token for each.
static inline double training_flops(const Config *c, Work work) {
    return (double)work.tokens * (double)(weight_flops(c) - head_flops(c)) +
           (double)work.targets * (double)head_flops(c) +
           (double)attention_lengths(work) * (double)attention_flops(c, 1);
}

// Sums over tokens, so that micro-batches add up. The router's losses and entropy are means over the MoE layers.
typedef struct {
    double loss, aux_loss, z_loss, entropy;
    size_t *load; // (MoE layers, E) how often each expert was chosen
} Totals;

typedef struct {
    // Returns what `create` would allocate.
    Memory (*measure)(const Plan *plan);
    // Returns a model whose weights, gradients and moments are all 0.
    void *(*create)(const Plan *plan);

    // All ranks go through each of the next six together.

    // Runs the layers and the head, and adds this rank's losses to the totals. In training it also runs the head's
    // backward pass, so that the logits need not be kept. The totals are then complete only after reduce_gradients,
    // so that reading them costs no extra wait for a GPU.
    void (*forward_and_loss)(void *model, Batch batch, Totals *totals);
    // Goes on from the head down to the embedding, and adds to the step's gradients.
    void (*backward)(void *model, Batch batch);
    // Sums the gradients over the ranks. Returns the squared norm of the part that this rank owns.
    double (*reduce_gradients)(void *model);
    // Applies the optimiser to the part that this rank owns, all-gathers the new weights, and ends the step. A GPU
    // finishes that all-gather during its next forward pass.
    void (*optimizer_step)(void *model, Update update);
    // Writes the V logits of the token that follows a batch of one sequence, or of none. The KV cache has the keys and
    // values of the batch's `past` tokens, and gains its own. A batch that has a past is one token.
    void (*next_token_logits)(void *model, Batch batch, float *logits);
    // Allocates that cache, with room for this many tokens. It is called once, before sampling.
    void (*allocate_cache)(void *model, size_t tokens);

    // These copy a slice of a tensor's weights, gradients or moments from and to the device.
    void (*read)(void *model, State state, const Tensor *t, Slice slice, float *out);
    void (*write)(void *model, State state, const Tensor *t, Slice slice, const float *values);
    void (*destroy)(void *model);
} Backend;

// A model on its device, as the training loop and checkpoints see it.
typedef struct {
    const Backend *backend;
    const Plan *plan;
    void *model;
} Device;

// The elements of a tensor that are in this rank's shard, and that it therefore updates.
static inline Slice owned_slice(const Plan *plan, const Tensor *t) { return plan->sharding.of[t->index].owned; }

// The elements of a tensor that this rank may write. It may read those that it owns, and all of a selection bias.
static inline Slice local_slice(const Plan *plan, State state, const Tensor *t) {
    return state == WEIGHTS || state == GRADIENTS ? plan->sharding.of[t->index].held : owned_slice(plan, t);
}

enum { SLICE_LIMIT = 1 << 20 }; // the most elements that pass through the host's memory at a time

// Removes up to SLICE_LIMIT elements from the start of `rest`, and returns them.
static inline Slice take_slice(Slice *rest) {
    const Slice taken = {.first = rest->first, .count = min_size(rest->count, SLICE_LIMIT)};
    rest->first += taken.count;
    rest->count -= taken.count;
    return taken;
}
