// The combinations of flags that are refused, each with its remedy. A flag's own range is in its row.
// A remedy must work however the run was started, and dev/tests/c/test_remedies.h follows each one.
//
// A function whose name ends in _problem returns "the cause; the remedy", or "" if all is well.
#pragma once
#include "moe/model/rope.h"
#include "moe/run/options.h"
#include "moe/run/trainer_state.h"

// ---------------------------------------------------------------------------------------------------------------------
// The model

static Text top_1_problem(const Options *o, const Config *c) {
    if (!o->steps || c->top_k != 1 || !c->renormalize) return (Text){""};
    return text("with --top-k 1, renormalising makes the only gate 1, so the router could not learn from the text; use "
                "--renormalize=false%s",
                c->experts > 1 ? ", or use --top-k 2" : "");
}

static Text attention_problem(const Config *c) {
    if (c->heads % c->kv_heads)
        return text("--kv-heads %zu does not divide --heads %zu; use --kv-heads %zu", c->kv_heads, c->heads,
                    gcd(c->kv_heads, c->heads));
    if (c->kv_rank && !c->v_dim) return text("--v-dim is 0; use --v-dim auto");
    if (c->kv_rank && (!c->rope_dim || c->rope_dim % 2))
        return text("--rope-dim is %zu, and RoPE turns pairs of channels; use --rope-dim %zu", c->rope_dim,
                    c->rope_dim / 2 * 2 + 2);
    if (c->kv_rank) return (Text){""};
    if (c->head_dim % 2 && c->rotary_fraction == 1)
        return text("--head-dim %zu is odd, and RoPE turns pairs of channels; use --head-dim %zu", c->head_dim,
                    c->head_dim + 1);
    if (!rotary_width(c) || rotary_width(c) % 2) {
        const size_t even = min_size(rotary_width(c) / 2 * 2 + 2, c->head_dim / 2 * 2);
        return text("--rotary-fraction %g is %zu of a head's channels, and RoPE turns pairs; use --rotary-fraction %g",
                    c->rotary_fraction, rotary_width(c), fmin(((double)even + 0.5) / (double)c->head_dim, 1));
    }
    return (Text){""};
}

static Text group_problem(const Config *c) {
    if (c->experts % c->expert_groups)
        return text("--expert-groups %zu does not divide --experts %zu; use --expert-groups %zu", c->expert_groups,
                    c->experts, gcd(c->expert_groups, c->experts));
    if (c->top_groups > c->expert_groups)
        return text("--top-groups %zu is more than --expert-groups %zu; use --top-groups auto", c->top_groups,
                    c->expert_groups);
    if (c->top_k > c->top_groups * (c->experts / c->expert_groups))
        return text("--top-groups %zu leaves a token fewer experts than --top-k %zu; use --top-groups auto",
                    c->top_groups, c->top_k);
    return (Text){""};
}

enum { MAX_EXPERTS_IN_ALL = 1 << 17 }; // each is three tensors in a checkpoint, which may list MAX_TENSORS

static Text shape_problem(const Config *c) {
    if (*attention_problem(c).s) return attention_problem(c);
    if (c->shared_experts && !c->experts) return text("a dense model has no --shared-experts; use --shared-experts 0");
    if (c->experts && !c->top_k)
        return text("--top-k 0 gives a token no expert; raise --top-k, or for a dense model use --experts 0");
    if (c->top_k > c->experts)
        return text("--top-k %zu is more than --experts %zu; use --experts %zu", c->top_k, c->experts, c->top_k);
    if (c->experts && c->dense_layers >= c->layers)
        return text("--dense-layers %zu leaves none of --layers %zu with experts; use --dense-layers %zu, or for a "
                    "dense model --experts 0",
                    c->dense_layers, c->layers, c->layers - 1);
    if (c->experts && !c->expert_dim) return text("--expert-dim is 0; use --expert-dim auto");
    if (c->dense_layers && !c->dense_dim) return text("--dense-dim is 0; raise --dense-dim");
    if (moe_layers(c) * c->experts > MAX_EXPERTS_IN_ALL)
        return text("--layers x --experts is over %d, which no checkpoint could list; use --experts %zu",
                    MAX_EXPERTS_IN_ALL, MAX_EXPERTS_IN_ALL / moe_layers(c));
    if (3. * (double)c->layers * (double)c->experts * (double)c->expert_dim * (double)c->dim > 1e15)
        return text("the experts would have over 1e15 parameters; lower --experts");
    return group_problem(c);
}

static int cause_length(Text problem) { return (int)strcspn(problem.s, ";"); }

static void refuse_problem(Text problem) {
    if (*problem.s) die("%s", problem.s);
}

// No flag can change a saved model, so a problem that it has gets another remedy.
static void refuse_saved_problem(Text problem, const char *folder, const char *remedy) {
    if (*problem.s) die("in the model in %s, %.*s; %s", folder, cause_length(problem), problem.s, remedy);
}

// Parsing the values again holds those from a config.json, or from a default's rule, to the ranges of their flags.
static void check_ranges(const Config *c) {
    Config parsed;
    FOR_OPTIONS(flag)
        if (is_model_flag(flag)) flag_set(&parsed, flag, flag_get(c, flag).s);
}

static void check_model(const Options *o, const Config *c) {
    check_ranges(c);
    refuse_problem(shape_problem(c));
    refuse_problem(top_1_problem(o, c));
}

// ---------------------------------------------------------------------------------------------------------------------
// The run

static void check_layout(const Options *o) {
    const size_t ranks = o->gpus;
    if (o->ep > 1 && !o->model.experts) die("--ep %zu has no experts to share out in a dense model; use --ep 1", o->ep);
    const size_t fitting_ep = gcd(o->ep, gcd(ranks, o->model.experts));
    if (o->model.experts % o->ep)
        die("--ep %zu does not divide --experts %zu; use --ep %zu", o->ep, o->model.experts, fitting_ep);
    if (ranks % o->ep)
        die("--ep %zu does not divide the number of ranks, %zu; use --ep %zu, or start %zu ranks with %s", o->ep, ranks,
            fitting_ep, round_up(ranks, o->ep), o->dry_run ? "--gpus" : "mpirun -np, or on GPUs with --gpus");
    if (o->steps && o->batch % ranks)
        die("%zu ranks do not divide --batch %zu; use a multiple, such as --batch %zu", ranks, o->batch,
            round_up(o->batch, ranks));
}

// A source's path is its key in the log, and so must be unique, and such that JSON can hold it.
static void check_mix(const WeightedPaths *mix) {
    if (mix->count && total_weight(mix) == 0) die("every --mix has the weight 0; give one a weight above that");
    for (const WeightedPath *s = mix->at; s < mix->at + mix->count; s++) {
        if (!is_utf8(saved_path(s->path).s))
            die("--mix %s: its full path is not UTF-8, which JSON needs; rename it, or give a link to it", s->word);
        for (const WeightedPath *earlier = mix->at; earlier < s; earlier++)
            if (equal(earlier->name, s->name))
                die("--mix names %s twice, and repeats of this flag add up; give it once", s->name);
    }
}

static void check_training(const Options *o) {
    check_mix(&o->mix);
    if (o->model.window && o->seq_len > o->model.window)
        die("--seq-len %zu is longer than the model's sliding window, which train_moe does not compute; use --seq-len "
            "%zu",
            o->seq_len, o->model.window);
    if (o->min_lr > o->lr && o->schedule != CONSTANT)
        die("--min-lr %g is above --lr %g; use --min-lr auto", o->min_lr, o->lr);
}
