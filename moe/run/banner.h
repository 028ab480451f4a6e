// What a run tells its user: the banner at start, and how to go on at the end.
#pragma once
#include "moe/base/machine.h"
#include "moe/cpu/peak.h"
#include "moe/run/data_banner.h"
#include "moe/run/example_banner.h"
#include "moe/run/run.h"
#include "moe/run/unused_flags.h"

static void print_model(const Run *run) {
    const Config *c = &run->setup.plan.config;
    const ModelType *type = saved_type(c);
    printf("model       %s: %zu layers of width %zu, ",
           c->experts || is_own_type(type) ? families[c->family].name : type->name, c->layers, c->dim);
    if (c->experts) printf("top-%zu of %zu experts of width %zu", c->top_k, c->experts, c->expert_dim);
    else printf("dense MLPs of width %zu", c->dense_dim);
    if (c->shared_experts) printf(", %zu shared", c->shared_experts);
    if (c->experts && c->dense_layers) printf(", the first %zu dense", c->dense_layers);
    if (c->kv_rank) printf(", latent attention");
    if (is_own_type(type))
        printf("\nsaved as    train_moe, since no type of this family can express it; load it with "
               "trust_remote_code=True");
    else if (c->experts && !equal(type->name, families[c->family].name)) printf("\nsaved as    %s", type->name);
    printf("\nparameters  %s in total, %s active for each token\n",
           human_count((double)run->setup.plan.tensors.params).s,
           human_count((double)run->setup.plan.tensors.active_params).s);
    const Tuning *tuning = &c->tuning;
    if (tuning->lora_rank || run->options.freeze)
        printf("trained     %s%s; the rest is frozen, in %s\n",
               human_count((double)run->setup.plan.tensors.trained_params).s,
               tuning->lora_rank ? text(" in adapters of rank %zu", tuning->lora_rank).s : "",
               tuning->keeps_bf16 ? "bf16" : "fp32");
    const char *first_weights = is_upcycled(&run->model) ? "upcycled" : "weights";
    const char *latest = *run->model.adapter.s ? run->model.adapter.s : run->model.origin.s;
    if (*run->model.adapter.s) say(stdout, "base        %s", run->model.origin.s);
    if (*latest) say(stdout, "%-11s %s", run->saved.has_checkpoint ? "resumed" : first_weights, latest);
}

static void print_ranks(const RankInfo *info, Layout layout, size_t experts) {
    double machines = 0;
    bool bound = false;
    for (size_t rank = 0; rank < layout.ranks; rank++) {
        machines += 1 / (double)neighbours(info, layout.ranks, rank).on_machine;
        bound |= info[rank].cores.bound_to_one;
    }
    printf("ranks       %zu on %.0f machine%s", layout.ranks, machines, machines > 1.5 ? "s" : "");
    if (experts) printf(", each with %zu of the %zu experts", experts / layout.ep, experts);
    putchar('\n');
    if (bound) puts("warning     the launcher has bound a rank to one core; to free it, use mpirun --bind-to none");
    if (group_spans_machines(info, layout.ranks, layout.ep))
        puts("warning     an expert group spans machines, so its tokens cross the network in every layer; lower --ep");
}

// A run that is given its peak, or takes no steps, does not stop to measure what bf16 would gain.
static void advise_on_precision(const Run *run) {
    const PrecisionChoice precision = run->options.precision;
    if (precision == PRECISION_BF16 && !MULTIPLIES_BF16)
        puts("note        --precision bf16 gains nothing here, since the CPU that this was built for cannot multiply "
             "bf16");
    if (!MULTIPLIES_BF16 || !isnan(run->typed.peak_tflops) || !run->options.steps) return;
    const double gain = measure_bf16_gain();
    if (precision == PRECISION_AUTO && gain >= 1.5)
        printf("note        this CPU multiplies bf16 %.1f times as fast as fp32; --precision bf16 uses that\n", gain);
    if (precision == PRECISION_BF16 && gain < 1.2)
        puts("note        --precision bf16 gains nothing here, since this CPU multiplies fp32 as fast");
}

static void print_cpu(const Run *run) {
    printf("device      cpu: %s, %s%s, %zu thread%s%s, peak %.0f GFLOP/s\n", cpu_name().s, SIMD_NAME,
           run->setup.plan.bf16_products ? ", bf16" : "", thread_count(), plural(thread_count()),
           world.ranks > 1 ? " a rank" : "", total_peak(&run->options) / 1e9);
    advise_on_precision(run);
    if (*run->setup.why_not_gpu.s) printf("note        not on a GPU because %s\n", run->setup.why_not_gpu.s);
    if (*THREADS_NOTE) printf("note        %s\n", THREADS_NOTE);
}

static void print_tilings(const Kernels *kernels) {
    for (Product p = 0; p < NUM_PRODUCTS; p++) {
        const char *before = p == 0 ? "tiles      " : p == NUM_PRODUCTS / 2 ? ";\ntiles      " : ";";
        printf("%s %s: %s", before, product_name(p), tilings[kernels->tiling[p]].name);
    }
    putchar('\n');
}

static void print_comm_sms(const DeviceSetup *s) {
    printf("SMs         at most %zu of %zu for NCCL, in a step's first forward and last backward pass%s\n",
           s->comm_sms.weights, s->card.sms,
           s->plan.layout.ep > 1 ? "; and a moment in each layer, to count tokens" : "");
    if (s->plan.kernels.exchange == EXCHANGE_NCCL)
        printf("exchange    nccl: at most %zu SMs move the tokens, while the experts run\n", s->comm_sms.tokens);
    if (s->plan.kernels.exchange == EXCHANGE_COPY)
        puts("exchange    copy: the copy engines move the tokens, and take no SMs");
}

static void print_gpu(const Run *run) {
    const Card *card = &run->setup.card;
    const Plan *plan = &run->setup.plan;
    printf("device      cuda: %s, sm_%zu, bf16", card->name, card->arch);
    if (plan->config.experts) printf(", experts by %s", gemm_name(plan->kernels.gemm));
    printf(", attention by %s", attention_name(plan->kernels.attention));
    if (isnan(run->options.peak_tflops)) puts("; for MFU, give --peak-tflops");
    else printf(", peak %.0f TFLOP/s%s\n", run->options.peak_tflops, world.ranks > 1 ? " a rank" : "");
    if (plan->config.experts && plan->kernels.gemm != GEMM_CUBLAS) print_tilings(&plan->kernels);
    if (world.ranks > 1) print_comm_sms(&run->setup);
    printf("checked     one small step against the CPU model, and chose the kernels, in %.2f s\n",
           run->setup.check_seconds);
    const PassedOver *losers = &run->setup.passed_over;
    printf("%s%s%s%s", losers->wgmma.s, losers->mma.s, losers->cudnn.s, losers->copy.s);
    if (!plan->roomy)
        puts("note        the card's memory is nearly full, so the kernels that need the least are preferred to the "
             "fastest");
    if (world.ranks == 1 && card->visible > 1 && !was_typed(&run->options, &run->options.gpus))
        printf("note        this uses one GPU; --gpus %zu uses all\n", card->visible);
}

static void print_changed_flags(const Run *run) {
    const Options *o = &run->options;
    Options before = run->saved.options;
    const bool evaluates_the_same = held_out_predictions(run, o) == held_out_predictions(run, &before);
    if (asks_for_more_than_is_held_out(run) && evaluates_the_same) before.eval_tokens = o->eval_tokens;
    print_changes(o, &before);
}

static void print_questions(const Run *run) {
    const Questions *q = &run->questions;
    if (!q->list.count) return;
    say(stdout, "questions   %s: %zu, with %zu endings", run->options.eval_choices, q->list.count, q->examples.count);
    if (q->cut)
        printf("warning     %zu of those endings lose the start of their context; --seq-len %zu holds all\n", q->cut,
               q->longest);
}

static void print_banner(const Run *run) {
    const Options *o = &run->options;
    fputs(run->notes.at, stdout);
    if (run->saved.has_checkpoint) print_changed_flags(run);
    print_model(run);
    printf("%-11s %s\n", world.ranks > 1 ? "memory/rank" : "memory", memory_text(&run->setup.memory).s);
    if (o->device == DEVICE_CUDA) print_gpu(run);
    else print_cpu(run);
    if (world.launcher || world.forked) print_ranks(run->ranks.info, run->setup.plan.layout, o->model.experts);
    if (o->steps) print_data(run);
    print_tokenizer(run);
    print_examples(run);
    print_data_warnings(run);
    print_questions(run);
    warn_of_unused_flags(run);
    if (world.launcher && o->steps) printf("note        to save and stop, %s\n", world.launcher->to_stop);
    if (o->out) printf("output      %s\n", o->out);
    putchar('\n');
}

// The schedule follows from several flags, so a resume can move the rate without naming --lr. Above all, a larger
// --steps takes a run that has decayed back to its peak.
static void print_rate_change(const Run *run, double (*learning_rate)(const Options *, size_t step)) {
    const Options *before = &run->saved.options;
    const size_t step = run->progress.step;
    const size_t compared = min_size(step + 1, before->steps);
    if (!step || learning_rate(before, compared) == learning_rate(&run->options, compared)) return;
    printf("note        the new flags take the learning rate from %.2e at step %zu to %.2e at step %zu\n",
           learning_rate(before, step), step, learning_rate(&run->options, step + 1), step + 1);
}

// ---------------------------------------------------------------------------------------------------------------------
// Commands for the user to run next

// Quotes s for a shell, like shlex.quote.
static Text shell_word(const char *s) {
    if (!s[strspn(s, "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_-+=.,:/@")]) return text("%s", s);
    Text word = {"'"};
    for (; *s; s++) word = *s == '\'' ? text("%s'\\''", word.s) : text("%s%c", word.s, *s);
    return text("%s'", word.s);
}

// Returns the command that starts this program on the same ranks as now.
static Text launch_command(const Run *run) {
    const Options *o = &run->options;
    const Text program = shell_word(run->program);
    if (world.ranks == 1) return program;
    if (world.forked) return text("%s --gpus %zu --ep %zu", program.s, world.ranks, o->ep);
    const char *device = was_typed(o, &o->device) && !world.on_sockets ? " --device cpu" : "";
    return text("%s %zu %s --ep %zu%s", world.launcher->command, world.ranks, program.s, o->ep, device);
}

static Text resume_command(const Run *run) {
    return text("%s --out %s --resume", launch_command(run).s, shell_word(run->options.out).s);
}

static void print_next_steps(const Run *run) {
    const Options *o = &run->options;
    Text program = shell_word(run->program);
    puts("\nTo try next:");
    if (!names_data(o)) printf("  %s --data FILE    # train on your own text\n", program.s);
    if (run->model.tokenizer.bpe)
        printf("  %s --init %s --steps 0 --prompt \"%s\"%s%s    # sample\n", launch_command(run).s,
               shell_word(o->out).s,
               o->chat         ? "Hello!"
               : names_data(o) ? "The "
                               : "static ",
               o->chat ? " --chat" : "", world.on_sockets && !world.forked ? " --out NEW_FOLDER" : "");
    printf("  %s --steps %zu    # train for longer\n", resume_command(run).s, 2 * o->steps);
    printf("  %s --help\n", program.s);
}
