// The combinations of flags that are refused, each with its remedy. A flag's own range is in its row.
// A remedy must work however the run was started, and dev/tests/c/test_remedies.h follows each one.
//
// A function whose name ends in _problem returns "the cause; the remedy", or "" if all is well.
#pragma once
#include "moe/model/families.h"
#include "moe/run/options.h"

// ---------------------------------------------------------------------------------------------------------------------
// The model

// A family's checkpoints must be able to express the model.
static Text type_problem(const Config *c) {
    const Family *f = &families[c->family];
    const ModelType *type = saved_type(c);
    if (!type) return text("--family %s has no dense model; raise --experts", f->name);
    if (c->shared_experts && !c->experts) return text("a dense model has no --shared-experts; use --shared-experts 0");
    if (c->shared_experts && !has_shared_experts(f))
        return text("--family %s has no --shared-experts; use --shared-experts 0", f->name);
    if (c->experts && c->dense_layers && !has_dense_layers(f))
        return text("--family %s has no --dense-layers; use --dense-layers 0", f->name);
    if (c->routed_scale != 1 && !has_routed_scale(f))
        return text("--family %s has no --routed-scale; use --routed-scale 1", f->name);
    if (type->heads_make_dim && q_width(c) != c->dim)
        return text("--family %s needs --heads x --head-dim to equal --dim; use --dim %zu", f->name, q_width(c));
    if (type->heads_divide_dim && c->dim % c->heads)
        return text("a dense --family %s (%s) needs --heads to divide --dim; use --dim %zu", f->name, type->name,
                    round_up(c->dim, c->heads));
    return (Text){""};
}

static Text bias_problem(const Options *o, const Config *c) {
    if (!(o->bias_rate > 0) || c->selection_bias) return (Text){""}; // "auto" is NaN
    return text("--family %s has no selection bias for --bias-rate to move; use --bias-rate 0",
                families[c->family].name);
}

static Text top_1_problem(const Options *o, const Config *c) {
    if (!o->steps || c->top_k != 1 || !c->renormalize) return (Text){""};
    return text("with --top-k 1, --family %s renormalises the only gate to 1, so the router could not learn from the "
                "text; use --top-k 2%s",
                families[c->family].name, c->experts < 2 ? " --experts 2" : "");
}

// Returns the first problem that another family might not have.
static Text family_problem(const Options *o, const Config *c) {
    Text problem = type_problem(c);
    if (!*problem.s) problem = bias_problem(o, c);
    if (!*problem.s) problem = top_1_problem(o, c);
    return problem;
}

enum { MAX_EXPERTS_IN_ALL = 1 << 17 }; // each is three tensors in a checkpoint, which may list MAX_TENSORS

static Text shape_problem(const Config *c) {
    if (c->heads % c->kv_heads)
        return text("--kv-heads %zu does not divide --heads %zu; use --kv-heads %zu", c->kv_heads, c->heads,
                    gcd(c->kv_heads, c->heads));
    if (c->head_dim % 2)
        return text("--head-dim %zu is odd, and RoPE turns pairs of channels; use --head-dim %zu%s", c->head_dim,
                    c->head_dim + 1,
                    saved_type(c)->heads_make_dim ? text(" --dim %zu", c->heads * (c->head_dim + 1)).s : "");
    if (c->experts && !c->top_k)
        return text("--top-k 0 gives a token no expert; raise --top-k%s",
                    has_dense_model(&families[c->family]) ? ", or for a dense model use --experts 0" : "");
    if (c->top_k > c->experts)
        return text("--top-k %zu is more than --experts %zu; use --experts %zu", c->top_k, c->experts, c->top_k);
    if (c->experts && c->dense_layers >= c->layers)
        return text("--dense-layers %zu leaves none of --layers %zu with experts; use --dense-layers %zu, or for a "
                    "dense model --experts 0 in a family that has one",
                    c->dense_layers, c->layers, c->layers - 1);
    if (c->experts && !c->expert_dim) return text("--expert-dim is 0; use --expert-dim auto");
    if (c->dense_layers && !c->dense_dim) return text("--dense-dim is 0; raise --dense-dim");
    if (moe_layers(c) * c->experts > MAX_EXPERTS_IN_ALL)
        return text("--layers x --experts is over %d, which no checkpoint could list; use --experts %zu",
                    MAX_EXPERTS_IN_ALL, MAX_EXPERTS_IN_ALL / moe_layers(c));
    if (3. * (double)c->layers * (double)c->experts * (double)c->expert_dim * (double)c->dim > 1e15)
        return text("the experts would have over 1e15 parameters; lower --experts");
    return (Text){""};
}

static int cause_length(Text problem) { return (int)strcspn(problem.s, ";"); }

static void refuse_problem(Text problem) {
    if (*problem.s) die("%s", problem.s);
}

// Fresh weights may also change their family, so the message names those that would take the model as it is.
static void check_fresh_family(const Options *o, const Config *c) {
    const Text problem = family_problem(o, c);
    if (!*problem.s) return;
    Text others = {""};
    for (int family = 0; family < NUM_FAMILIES; family++) {
        Config other = *c;
        other.family = family;
        apply_family(&other);
        if (family == c->family || *family_problem(o, &other).s) continue;
        others = text("%s%s%s", others.s, *others.s ? " or " : ", or use --family ", families[family].name);
    }
    die("%s%s", problem.s, others.s);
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

// choose_model has checked the family by now, since the remedy for that depends on where the weights come from.
static void check_model(const Config *c) {
    check_ranges(c);
    refuse_problem(shape_problem(c));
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

static void check_training(const Options *o) {
    if (o->min_lr > o->lr && o->schedule != CONSTANT)
        die("--min-lr %g is above --lr %g; use --min-lr auto", o->min_lr, o->lr);
}
