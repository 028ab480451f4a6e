// Warns of each flag on this command line that has no effect on this run. Those that a resumed run has only inherited
// get no warning. Flags that contradict each other are refused instead, in moe/run/check_flags.h.
#pragma once
#include "moe/run/run.h"

typedef struct {
    const char *flags; // as "a|b", or NULL for all
    bool when;
    const char *how; // it completes "--flag has no effect"
} UnusedFlags;

static bool is_on_command_line(const Run *run, const Flag *flag) {
    return run->typed.source[row_of(flag)] == FROM_THIS_COMMAND;
}

// Prints one line for the flags of a row that were typed. `warned` marks them, so that none gets a second line.
static void warn_of_row(bool warned[MAX_OPTIONS], const Run *run, UnusedFlags row) {
    Text names = {""};
    size_t count = 0;
    FOR_OPTIONS(flag) {
        const bool in_row = !row.flags || choice_index(row.flags, flag->name) >= 0;
        if (!row.when || !in_row || !is_on_command_line(run, flag) || warned[row_of(flag)]) continue;
        names = text("%s%s--%s", names.s, count ? ", " : "", flag->name);
        warned[row_of(flag)] = true;
        count++;
    }
    if (count) printf("warning     %s %s no effect %s\n", names.s, count == 1 ? "has" : "have", row.how);
}

// A run that has trained keeps its hold-out, since it has seen all other tokens. Returns how many tokens of the
// largest an evaluation predicts under these flags.
static size_t held_out_predictions(const Run *run, const Options *o) {
    size_t held_out = 0;
    FOR_SOURCES(s, &run->data) held_out = max_size(held_out, s->start.tokens - s->start.train_tokens);
    return min_size(max_size(held_out, 1), most_validation_tokens(o)) - 1;
}

static bool asks_for_more_than_is_held_out(const Run *run) {
    const Options *o = &run->options;
    if (!run->progress.step || o->val_data || o->eval_tokens == run->saved.options.eval_tokens) return false;
    return !o->eval_tokens || o->eval_tokens > held_out_predictions(run, o);
}

// The warm-up also sets where the cosine begins, and how early wsd may begin to decay.
static bool changes_a_past_warmup(const Run *run) {
    const Options *o = &run->options;
    const size_t longer = max_size(o->warmup, run->saved.options.warmup);
    const bool shapes_the_rest = o->schedule == COSINE || (o->schedule == WSD && longer + o->decay_steps > o->steps);
    return run->progress.step >= longer && o->warmup != run->saved.options.warmup && !shapes_the_rest;
}

#define TRAINING_FLAGS                                                                                        \
    "lr|min-lr|warmup|schedule|decay-steps|beta1|beta2|adam-eps|weight-decay|clip|aux-loss|z-loss|bias-rate|" \
    "no-shuffle|recompute|attention|save-every|keep|profile|freeze|optimizer|momentum|balance-scope|log-every"

static bool muon_has_a_tensor(const Run *run) {
    FOR_TENSORS(t, run->setup.plan.tensors)
        if (t->updater == MUON) return true;
    return false;
}

static void warn_of_unused_flags(const Run *run) {
    const Options *o = &run->options;
    const Config *c = &o->model;
    const bool trains = o->steps > 0;
    const bool has_trained = run->progress.step > 0;
    const bool on_gpu = o->device == DEVICE_CUDA;
    const bool has_weights = *run->model.origin.s;
    const bool has_data = run->data.validation.tokens > 0;
    const bool samples = o->sample_tokens && run->model.tokenizer.bpe;
    const bool reads_text = (trains && trains_on_text(&run->data)) || validates_on_text(&run->data);
    const bool draws_weights = !has_weights || is_upcycled(&run->model);
    const bool uses_seed = draws_weights || (trains && !o->no_shuffle) || (samples && o->temperature > 0);
    const Config *before_flags = has_weights ? &run->model.stored : &families[c->family].defaults;
    const bool adds_bias = o->bias_rate > 0 && c->selection_bias && !before_flags->selection_bias;
    const Text beyond_hold_out = text("beyond the %zu tokens that were held out when the run began; for more, give "
                                      "--val-data",
                                      held_out_predictions(run, o));

    // The first row that applies to a flag gives the reason.
    // clang-format off
    const UnusedFlags table[] = {
        // flags                           when                                           how
        {"init",                           run->saved.has_checkpoint && !o->lora,          "on a run that goes on from its checkpoint"},

        {"bias-rate",                      adds_bias && !trains,                          "with --steps 0, except that the model gets a selection bias"},
        {TRAINING_FLAGS,                   !trains,                                       "with --steps 0"},
        {TRAINING_FLAGS "|eval-choices|eval-every",
                                           trains && run->progress.step >= o->steps,      "when no step is left to take"},
        {"eval-every",                     !trains && o->eval_every,                      "with --steps 0"},
        {"no-save",                        !writes_output(o),                             "with --steps 0 and no --out"},
        {"data|mix",                       !trains && o->val_data,                        "with --steps 0 and --val-data"},
        {"data|mix",                       !trains && !o->eval_every && !o->trace,        "with --steps 0 and --eval-every 0"},

        {"aux-loss|z-loss|bias-rate|balance-scope|dense-layers|gemm|router|renormalize|routed-scale|expert-groups|top-groups",
                                           !c->experts,                                   "on a dense model"},
        {"top-k|expert-dim",               !c->experts && (has_weights || was_typed(o, &c->dense_dim)),
                                                                                          "on a dense model whose width is given"},
        {"dense-dim",                      !c->dense_layers,                              "on a model without dense layers"},
        {"shared-gate",                    !c->shared_experts,                            "on a model without shared experts"},
        {"expert-groups|top-groups",       c->top_groups == c->expert_groups && run->typed.model.expert_groups > 1,
                                                                                          "when a token may choose from all groups, except on the saved config and type"},
        {"momentum",                       o->optimizer != USE_MUON,                      "without --optimizer muon"},
        {"optimizer|momentum",             c->tuning.muon && !muon_has_a_tensor(run),     "while attention and all MLPs are frozen"},
        {"lora-alpha",                     !o->lora,                                      "without --lora"},
        {"bias-rate",                      c->tuning.frozen[ROUTER_PART] && adds_bias,    "while the router is frozen, except that the model gets a selection bias"},
        {"bias-rate",                      c->tuning.frozen[ROUTER_PART],                 "while the router is frozen"},
        {"q-rank|rope-dim|v-dim",          !c->kv_rank,                                   "without --kv-rank"},
        {"rotary-fraction",                c->kv_rank > 0,                                "under latent attention, which has --rope-dim"},

        {"schedule|min-lr|decay-steps",    o->warmup >= o->steps,                         "in a run that ends within its --warmup"},
        {"decay-steps",                    o->schedule != WSD,                            "without --schedule wsd"},
        {"min-lr",                         o->schedule == CONSTANT,                       "with --schedule constant"},
        {"min-lr",                         o->schedule == WSD && !o->decay_steps,         "while --decay-steps is 0"},
        {"warmup",                         has_trained && changes_a_past_warmup(run),     "after the warm-up has ended"},
        {"seed",                           !uses_seed,                                    "when no weights, order of data or sample are drawn at random"},

        {"gemm|attention|exchange|comm-sms", !on_gpu,                                     "on a CPU"},
        {"exchange",                       o->ep == 1,                                    "under --ep 1, where no tokens travel"},
        {"comm-sms",                       world.ranks == 1,                              "on a single GPU"},
        {"micro-batch",                    run->typed.micro_batch != AUTO && run->typed.micro_batch > o->micro_batch,
                                                                                          "beyond a rank's share of --batch"},

        {"card",                           true,                                          "without --dry-run"},
        {"save-every|keep",                o->no_save,                                    "with --no-save"},
        {"eval-choices",                   !o->eval_every,                                "with --eval-every 0"},
        {"val-data",                       !o->eval_every && !o->trace,                   "with --eval-every 0, except on what is held out"},
        {"eval-tokens",                    !o->eval_every && !o->trace && (o->val_data || has_trained || !trains),
                                                                                          "with --eval-every 0"},
        {"eval-tokens",                    !has_data,                                     "without data to evaluate"},
        {"eval-tokens",                    asks_for_more_than_is_held_out(run),           beyond_hold_out.s},
        {"prompt|prompt-file|chat|temperature|top-p",
                                           !o->sample_tokens,                             "with --sample-tokens 0"},
        {"prompt|prompt-file|chat|temperature|top-p|sample-tokens",
                                           o->sample_tokens && !samples,                  "without a tokenizer that can spell a sample"},
        {"top-p",                          o->temperature == 0,                           "with --temperature 0"},
        {"doc-mask",                       !reads_text,                                   "without plain text or tokens to train or validate on"},
    };
    // clang-format on
    bool warned[MAX_OPTIONS] = {0};
    for (size_t i = 0; i < LENGTH(table); i++) warn_of_row(warned, run, table[i]);
}

// A resume with no step left to take uses only the flags that told it so.
static void warn_of_flags_without_steps(const Run *run) {
    const Options *o = &run->options;
    bool warned[MAX_OPTIONS] = {0};
    warned[row_of_field(o, &o->out)] = true;
    warned[row_of_field(o, &o->resume)] = true;
    warned[row_of_field(o, &o->steps)] = true;
    warned[row_of_field(o, &o->tokens)] = true;
    warned[row_of_field(o, &o->epochs)] = true;
    warn_of_row(warned, run, (UnusedFlags){.flags = NULL, .when = true, .how = "when no step is left to take"});
}
