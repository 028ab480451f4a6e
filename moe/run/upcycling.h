// Variant: upcycling makes an MoE from a dense model's weights (Komatsuzaki et al. 2023, "Sparse Upcycling"). Fine
// upcycling cuts the MLP into narrower experts first (He et al. 2024, "Upcycling Large Language Models into Mixture of
// Experts").
//
// An MLP is a sum over its hidden channels, so it is also the sum of any slices of them. The first few slices may
// become shared experts. The other G are routed, and are copied until there are E experts: expert e is slice e % G of
// copy e / G. A copy's slices start with the same router row, so a token chooses whole copies. Its gates sum to 1, so
// those of each slice sum to 1 / G, and multiplying the routed down projections by G makes up for that. The model thus
// starts as exactly the dense function. upcycled_entry in moe/checkpoint/hf_weights.h cuts the slices.
#pragma once
#include "moe/checkpoint/hf_weights.h"
#include "moe/run/defaults.h"

static void check_slices(const Config *c, const Config *dense, const char *folder) {
    const size_t width = dense->dense_dim;
    if (!c->expert_dim || width % c->expert_dim)
        die("--expert-dim %zu does not divide %zu, the width of the MLP in %s that the experts are cut from; use "
            "--expert-dim %zu",
            c->expert_dim, width, folder, gcd(width, c->expert_dim));
    if (shared_width(c) >= width)
        die("--shared-experts %zu would take all the MLP in %s, which is %zu wide; use --shared-experts %zu, or a "
            "smaller --expert-dim",
            c->shared_experts, folder, width, width / c->expert_dim - 1);
}

static void check_whole_copies(const Config *c, size_t G) {
    const Text copy = text("a copy of the dense MLP is %zu routed experts", G);
    if (c->experts % G)
        die("%s, which does not divide --experts %zu; use --experts %zu", copy.s, c->experts, round_up(c->experts, G));
    if (c->top_k % G) die("%s, which does not divide --top-k %zu; use --top-k %zu", copy.s, c->top_k, G);
    if (G > 1 && c->experts / G % c->expert_groups)
        die("%s, and --expert-groups %zu would split one; use --expert-groups %zu", copy.s, c->expert_groups,
            gcd(c->experts / G, c->expert_groups));
}

// Returns the MoE that the flags make of a dense model.
static Config upcycled(const Options *o, Config dense, const char *folder) {
    const Config family = with_neutral_values(families[dense.family].defaults);
    Config c = dense;
    c.router = family.router;
    c.selection_bias = family.selection_bias;
    c.shared_gate = was_typed(o, &o->model.shared_gate) ? o->model.shared_gate : family.shared_gate;
    c.renormalize = true;
    c.experts = o->model.experts;
    c.expert_dim = o->model.expert_dim == AUTO ? dense.dense_dim : o->model.expert_dim;
    c.shared_experts = o->model.shared_experts == AUTO ? 0 : o->model.shared_experts;
    c.dense_layers = o->model.dense_layers == AUTO ? 0 : o->model.dense_layers;
    check_slices(&c, &dense, folder);

    const size_t G = routed_slices(&c, &dense);
    c.top_k = G == 1 ? 2 : G;
    c = with_typed_flags(c, o, keeps_tensors);
    check_whole_copies(&c, G);
    return c;
}

// The routers are all that the dense model has no values for. A shared gate stays 0.
static void initialize_upcycled_routers(Device d, const Config *dense, uint64_t seed) {
    const Config *c = &d.plan->config;
    float *row = allocate(c->dim, sizeof *row);
    FOR_TENSORS(t, d.plan->tensors)
        for (size_t e = 0; IS_TENSOR(t, router) && e < c->experts; e++) {
            initial_values(row, c, t, e / routed_slices(c, dense) * c->dim, c->dim, seed);
            d.backend->write(d.model, WEIGHTS, t, (Slice){.first = e * c->dim, .count = c->dim}, row);
        }
    free(row);
}
