// A run around its loop: where its model and data come from, whether it fits, what it says at start, and how it ends.
// Everything that can be refused is refused before anything is written.
#pragma once
#include "../dataloader.h"
#include "checkpoint.h"
#include "machine.h"
#include "settings.h"
#include "signals.h"

// What ./train_moe learns when it is given no data. The Makefile turns our source files into this list of bytes.
static const unsigned char own_source[] = {
#include "own_source.inc"
};

typedef struct {
    Options options, saved; // those of this run, and those that it had before --resume
    const char *program;
    Plan plan;
    Memory memory;
    Device device;
    Tokenizer tokenizer;
    Progress progress;
    Log log;

    Text origin;                  // the folder that the weights come from, or "" for fresh ones
    const ModelType *origin_type; // how they are spelled there
    bool resumed, running, assumes_bytes;
    Bytes notes; // lines for the banner, from before it

    Corpus data, val_data;
    DataMark mark;
    Loader loader;
    Stream validation;
    int *inputs, *targets; // (micro-batch, T)
    size_t *load;          // (MoE layers, E)

    Text last_saved;
    double saved_at;
} Run;

enum { SAVE_SECONDS = 30 * 60 };

// ---------------------------------------------------------------------------------------------------------------------
// Where the model comes from

static Config read_config_flag(const char *path) {
    Text file = is_folder(path) ? text("%s/config.json", path) : text("%s", path);
    Json *json = json_read(file.s);
    Config c = config_read((ConfigFile){json, file.s});
    json_free(json);
    c.max_positions = 0; // fresh weights have seen none
    return c;
}

// Takes the model and the tokenizer of the weights in run->origin.
static void adopt_origin(Run *run, ConfigFile file) {
    Options *o = &run->options;
    Config saved = config_read(file);
    if (o->config) {
        Options asked = *o;
        Config base = read_config_flag(o->config);
        model_from_flags(&asked, &base, saved.vocab);
        check_same_model(&asked.model, &saved, o->config, run->origin.s);
    }
    model_from_weights(o, &saved, run->origin.s);
    run->origin_type = config_type(file);
    run->tokenizer = tokenizer_read(run->origin.s, file.json);
}

static void start_from_checkpoint(Run *run, size_t step) {
    Options *o = &run->options;
    run->last_saved = run->origin = checkpoint_path(o->out, step);
    run->resumed = true;
    Text path = text("%s/" STATE_FILE, run->origin.s);
    Json *state = read_trainer_state(&run->progress, &run->mark, path.s);
    run->saved = options_read(json_get(state, "settings"));
    inherit_settings(o, &run->saved, true, step > 0);
    adopt_origin(run, (ConfigFile){json_get(state, "config"), path.s});
    if (o->seq_len != AUTO) // with another length, go on from the same token
        run->progress.position = ceil_div(run->progress.position * run->saved.seq_len, o->seq_len);
    json_free(state);
}

static void start_from_init(Run *run, FILE *notes) {
    const char *init = run->options.init;
    if (!is_folder(init))
        die("--init %s is not a folder; give a run's folder, or a downloaded model's with its config.json", init);
    size_t step = newest_whole_checkpoint(init, false, notes);
    run->origin = step == SIZE_MAX ? text("%s", init) : checkpoint_path(init, step);
    if (step == SIZE_MAX && !exists(text("%s/config.json", init).s))
        die("--init %s has neither a config.json nor a checkpoint; check the path", init);
    Text path = text("%s/config.json", run->origin.s);
    Json *config = json_read(path.s);
    adopt_origin(run, (ConfigFile){config, path.s});
    json_free(config);
}

// For a run that ended before its first checkpoint.
static void recall_flags(Run *run, FILE *notes) {
    Text path = text("%s/settings.json", run->options.out);
    if (!exists(path.s)) return;
    Json *settings = json_read(path.s);
    run->saved = options_read(settings);
    inherit_settings(&run->options, &run->saved, false, false);
    fprintf(notes, "note        there is no checkpoint yet, so the run and its log start over, with the flags in %s\n",
            path.s);
    json_free(settings);
}

static bool holds_run(const char *out) {
    Steps steps = list_checkpoints(out, "");
    free(steps.at);
    return steps.count || exists(text("%s/log.jsonl", out).s) || exists(text("%s/settings.json", out).s);
}

static void choose_model(Run *run) {
    Options *o = &run->options;
    FILE *notes = print_into(&run->notes);
    if (o->resume && !o->out) die("--resume needs --out, the folder of the run to go on with");
    if (o->out &&
        (exists(text("%s/model.safetensors", o->out).s) || exists(text("%s/model.safetensors.index.json", o->out).s)))
        die("--out %s is a model's folder; give the folder of a run, or a new one", o->out);
    if (o->out && !o->resume && !o->dry_run && holds_run(o->out))
        die("--out %s already holds a run; add --resume to go on with it, or choose another folder", o->out);
    if (o->resume && !o->dry_run && holds_run(o->out)) log_open(&run->log, o->out); // lock it before reading it
    size_t step = o->resume ? newest_whole_checkpoint(o->out, true, notes) : SIZE_MAX;
    if (o->resume && step == SIZE_MAX) recall_flags(run, notes);
    if (step != SIZE_MAX) start_from_checkpoint(run, step);
    else if (o->init) start_from_init(run, notes);
    else {
        Config base = o->config ? read_config_flag(o->config) : o->model;
        model_from_flags(o, o->config ? &base : NULL, BYTE_VOCAB);
        run->tokenizer = (Tokenizer){NO_TOKENIZER, .bos = SIZE_MAX, .eos = SIZE_MAX};
    }
    fclose(notes);
    check_model(&o->model);
    training_defaults(o);
    check_training(o);
    if (o->steps || !o->model.max_positions) o->model.max_positions = max_size(o->model.max_positions, o->seq_len);
}

// ---------------------------------------------------------------------------------------------------------------------
// Data

static void choose_tokenizer(Run *run) {
    const Options *o = &run->options;
    bool fresh = !*run->origin.s, has_text = run->data.text_files || run->val_data.text_files;
    bool has_shards = run->data.text_files < run->data.count || run->val_data.text_files < run->val_data.count;
    if (has_shards && fresh && !o->config && !given(o, &o->model.vocab))
        die("token shards do not record their vocabulary; give its size with --vocab");
    if (has_text && run->tokenizer.kind == OTHER_TOKENIZER)
        die("the model in %s has a tokenizer of its own, and text is read only as bytes; give token shards",
            run->origin.s);
    if (has_text && has_shards && o->model.vocab != BYTE_VOCAB)
        die("--data and --val-data mix token shards with text, which is read as bytes; give only one kind");
    if (has_text && o->model.vocab < BYTE_VOCAB)
        die("text is read as %d ids, and the vocabulary has %zu; give token shards, or a model with a larger --vocab",
            BYTE_VOCAB, o->model.vocab);
    if (run->tokenizer.kind == NO_TOKENIZER && (has_text || (fresh && !has_shards && o->model.vocab >= BYTE_VOCAB))) {
        run->tokenizer = byte_tokenizer();
        run->assumes_bytes = !fresh;
    }
}

// What is held out does not depend on whether or how often it is evaluated, and a resumed run keeps it.
static void split_data(Run *run) {
    Options *o = &run->options;
    size_t tokens = run->data.tokens, most = o->eval_tokens ? o->eval_tokens + 1 : SIZE_MAX;
    size_t held_out = o->val_data ? 0 : min_size(ceil_div(tokens, 10), most);
    DataMark mark = {tokens, corpus_digest(&run->data, o->model.vocab), tokens - held_out};
    if (run->progress.step && (mark.tokens != run->mark.tokens || mark.digest != run->mark.digest))
        die("--data %s (%zu tokens) is not what %s was trained on (%zu tokens%s); give that data, or train on this "
            "with --init and another --out",
            o->data ? o->data : "[our own source]", tokens, run->origin.s, run->mark.tokens,
            tokens == run->mark.tokens ? ", but other ones" : "");
    if (!run->progress.step) run->mark = mark;

    Stream train = {&run->data, 0, min_size(run->mark.train_tokens, tokens)};
    run->loader = (Loader){train, o->seq_len, o->model.vocab, !o->no_shuffle, o->seed};
    run->validation = o->val_data ? (Stream){&run->val_data, 0, run->val_data.tokens}
                                  : (Stream){&run->data, train.tokens, tokens - train.tokens};
    run->validation.tokens = min_size(run->validation.tokens, most);
    corpus_digest(&run->val_data, o->model.vocab); // for its check of the ids

    if (o->steps && !stream_sequences(train, o->seq_len))
        die("--data has %zu tokens to train on, and one sequence needs %zu; give more data, or lower --seq-len",
            train.tokens, o->seq_len + 1);
    if (o->eval_every && (tokens || o->val_data) && run->validation.tokens < 2)
        die("there are %zu tokens to validate on, and a loss needs 2; give more data, or --eval-every 0",
            run->validation.tokens);
    // A token costs a third as much to evaluate as to train on, so this keeps evaluation under a tenth of the time.
    count_default(&o->eval_every, round_up(4 * run->validation.tokens / (o->batch * o->seq_len) + 1, 200));
}

static void open_data(Run *run) {
    const Options *o = &run->options;
    if (o->val_data) run->val_data = corpus_open("--val-data", o->val_data, NULL);
    // The same path for both is taken at its word: someone wants the loss on the training data.
    bool same = o->data && o->val_data &&
                (same_place(o->data, o->val_data) || equal(saved_path(o->data).s, saved_path(o->val_data).s));
    if (o->data) run->data = corpus_open("--data", o->data, same ? NULL : &run->val_data);
    else if (o->steps) run->data = corpus_of_bytes("our own source", own_source, sizeof own_source);
    choose_tokenizer(run);
    split_data(run);
}

// ---------------------------------------------------------------------------------------------------------------------
// Does it fit?

static void plan_memory(Run *run, size_t available) {
    Options *o = &run->options;
    Plan *plan = &run->plan;
    *plan =
        (Plan){o->model, list_tensors(&o->model), 0, o->seq_len, o->steps > 0, o->recompute, o->aux_loss, o->z_loss};
    size_t most = INT32_MAX / (o->seq_len * max_size(o->model.top_k, 1)); // rows are counted in ints
    if (o->micro_batch != AUTO && min_size(o->micro_batch, o->batch) > most)
        die("--micro-batch x --seq-len x --top-k is over 2^31; use --micro-batch %zu or less", most);
    // Left to us, the batch is halved until it takes half the memory, which leaves room for others and for the data.
    plan->micro_batch = min_size(min_size(o->micro_batch, o->batch), most);
    for (;; plan->micro_batch = ceil_div(plan->micro_batch, 2)) {
        run->memory = run->device.backend->measure(plan);
        size_t varies = run->memory.bytes[FOR_ACTIVATIONS] + run->memory.bytes[FOR_SCRATCH];
        size_t left = available - min_size(available, run->memory.total - varies);
        if (o->micro_batch != AUTO || varies <= left / 2 || plan->micro_batch == 1) break;
    }
    o->micro_batch = plan->micro_batch;
}

static Text memory_text(const Memory *memory) {
    Text t = text("%s:", human_bytes((double)memory->total).s);
    for (Use use = 0; use < NUM_USES; use++)
        if (memory->bytes[use])
            t = text("%s%s %s %s", t.s, use ? "," : "", use_names[use], human_bytes((double)memory->bytes[use]).s);
    return t;
}

static void check_memory(const Run *run, size_t available) {
    const Memory *m = &run->memory;
    bool batch_is_to_blame = m->total - m->bytes[FOR_ACTIVATIONS] - m->bytes[FOR_SCRATCH] < available;
    if (m->total > available)
        die("this machine has %s of memory, and the run needs %s; %s", human_bytes((double)available).s,
            memory_text(m).s,
            batch_is_to_blame ? "lower --micro-batch or --seq-len, or add --recompute"
                              : "use a smaller model, which --dry-run will size");
}

// A new checkpoint is whole before an old one goes, so there may be one more than --keep.
static void check_disk(const Run *run, const char *out) {
    const Options *o = &run->options;
    size_t steps = o->steps - run->progress.step, saves = 1;
    double seconds = (double)steps * (double)(o->batch * o->seq_len) * (double)flops_per_token(&o->model, o->seq_len) /
                     run->log.peak;
    if (o->save_every == AUTO) saves += (size_t)fmin(seconds / SAVE_SECONDS, (double)steps);
    else if (o->save_every && steps) saves = ceil_div(o->steps, o->save_every) - run->progress.step / o->save_every;
    Steps present = list_checkpoints(out, "");
    free(present.at);
    if (o->keep) saves = min_size(saves, o->keep + 1 - min_size(o->keep, present.count));
    double needed = (double)saves * (double)checkpoint_size(&run->plan), room = (double)free_space(out);
    if (needed > room)
        die("the disk of %s has %s free, and %zu checkpoints need %s; make room, lower --keep, or choose another --out",
            out, human_bytes(room).s, saves, human_bytes(needed).s);
}

static void print_dry_run(const Run *run) {
    const Plan *plan = &run->plan;
    JsonWriter w = {stdout, 0};
    json_put_count(&w, "params", plan->tensors.params);
    json_put_count(&w, "active_params", plan->tensors.active_params);
    json_put_count(&w, "flops_per_token", flops_per_token(&plan->config, plan->seq_len));
    json_put_count(&w, "micro_batch", plan->micro_batch);
    fputc('{', json_key(&w, "memory_per_rank"));
    for (Use use = 0; use < NUM_USES; use++) printf("\"%s\": %zu, ", use_names[use], run->memory.bytes[use]);
    printf("\"total\": %zu}", run->memory.total);
    json_put_count(&w, "checkpoint_bytes", checkpoint_size(plan));
    json_put_count(&w, "exchanged_bytes_per_step", 0);
    json_end(&w);
}

// ---------------------------------------------------------------------------------------------------------------------
// Starting

static void print_model(const Run *run) {
    const Config *c = &run->plan.config;
    printf("model       %s: %zu layers of width %zu, ", c->experts ? families[c->family].name : saved_type(c)->name,
           c->layers, c->dim);
    if (c->experts) printf("top-%zu of %zu experts of width %zu", c->top_k, c->experts, c->expert_dim);
    else printf("dense MLPs of width %zu", c->dense_dim);
    if (c->shared_experts) printf(", %zu shared", c->shared_experts);
    if (c->experts && c->dense_layers) printf(", the first %zu dense", c->dense_layers);
    printf("\nparameters  %s in total, %s active for each token\n", human_count((double)run->plan.tensors.params).s,
           human_count((double)run->plan.tensors.active_params).s);
    if (*run->origin.s) printf("%-11s %s\n", run->resumed ? "resumed" : "weights", run->origin.s);
}

static void print_banner(const Run *run) {
    const Options *o = &run->options;
    fputs(run->notes.at, stdout);
    if (run->resumed) print_changes(o, &run->saved);
    print_model(run);
    printf("memory      %s\n", memory_text(&run->memory).s);
    printf("device      cpu%s: %s, %s, %zu thread%s, peak %.0f GFLOP/s\n",
           o->device == DEVICE_AUTO ? " (this build has no CUDA)" : "", cpu_name().s, SIMD_NAME, thread_count(),
           thread_count() == 1 ? "" : "s", run->log.peak / 1e9);
    if (*THREADS_NOTE) printf("note        %s\n", THREADS_NOTE);
    if (o->steps) {
        size_t sequences = run->progress.position + (o->steps - run->progress.step) * o->batch;
        printf("data        %s: %s tokens to train on, %s to validate on", o->data ? o->data : run->data.sources->path,
               human_count((double)run->loader.stream.tokens).s, human_count((double)run->validation.tokens).s);
        if (run->data.skipped) printf("; skipped %zu that are hidden, empty, binary or runs", run->data.skipped);
        printf("\nplan        %zu steps of %zu x %zu tokens, %.2f epochs", o->steps, o->batch, o->seq_len,
               (double)sequences / (double)stream_sequences(run->loader.stream, o->seq_len));
        if (o->micro_batch < o->batch) printf(", %zu sequences at a time", o->micro_batch);
        putchar('\n');
    }
    if (run->tokenizer.kind == NO_TOKENIZER)
        puts("note        there is no tokenizer, so none is saved and nothing is sampled");
    if (run->tokenizer.kind == OTHER_TOKENIZER)
        puts("note        the model's tokenizer is not bytes, so nothing is sampled");
    if (run->assumes_bytes)
        puts(
            "note        these weights have no tokenizer, and may not have been trained on bytes, as the text is read");
    if (o->out) printf("output      %s\n", o->out);
    putchar('\n');
}

static char *new_run_folder(void) {
    char stamp[32];
    strftime(stamp, sizeof stamp, "%Y%m%d-%H%M%S", localtime(&(time_t){time(NULL)}));
    make_folders("runs");
    Text folder = text("runs/%s", stamp);
    for (size_t n = 2; mkdir(folder.s, 0777) && errno == EEXIST; n++) folder = text("runs/%s-%zu", stamp, n);
    return copy_string(folder.s);
}

static void open_output(Run *run) {
    Options *o = &run->options;
    if (!o->out) o->out = new_run_folder();
    if (!run->log.file) {
        if (holds_run(o->out)) die("another train_moe has started in %s; choose another --out", o->out);
        make_folders(o->out);
        log_open(&run->log, o->out);
    }
    log_rewind(&run->log, run->progress.step);
    clear_after(o->out, run->progress.step);
    Bytes printed;
    FILE *f = print_into(&printed);
    write_settings(f, o, &run->plan);
    write_printed(f, &printed, o->out, "settings.json");
}

// Returns false if there is nothing to do.
static bool run_start(Run *run, int argc, char **argv, const Backend *backend) {
    Options *o = &run->options;
    setvbuf(stdout, NULL, _IOLBF, 0);
    *run = (Run){.options = options_parse(argc, argv), .program = argv[0], .device = {backend, &run->plan, NULL}};
    choose_model(run);
    plan_memory(run, machine_memory());
    if (o->dry_run) {
        print_dry_run(run);
        return false;
    }
    if (run->resumed && run->progress.step >= o->steps) {
        printf(
            "%s has finished, at step %zu; a larger --steps trains it for longer, and --init evaluates or samples it\n",
            o->out, run->progress.step);
        return false;
    }
    check_memory(run, machine_memory());
    open_data(run);
    if (isnan(o->peak_tflops)) o->peak_tflops = measure_peak() / 1e12;
    run->log.plan = &run->plan;
    run->log.peak = o->peak_tflops * 1e12;
    if (o->steps || o->out) check_disk(run, o->out ? o->out : "runs");

    run->device.model = backend->create(&run->plan);
    if (*run->origin.s) checkpoint_load(run->device, run->origin_type, run->origin.s, run->progress.step > 0);
    else initialize_weights(run->device, o->seed);
    run->inputs = allocate(o->micro_batch * o->seq_len, sizeof(int));
    run->targets = allocate(o->micro_batch * o->seq_len, sizeof(int));
    run->load = allocate(moe_layers(&o->model) * o->model.experts, sizeof *run->load);

    catch_signals(o->steps > 0);
    if (o->steps || o->out) open_output(run);
    print_banner(run);
    run->saved_at = now();
    run->log.began = now() - run->progress.elapsed;
    return run->running = true;
}

// ---------------------------------------------------------------------------------------------------------------------
// On the way, and at the end

static Totals fresh_totals(Run *run) {
    const Config *c = &run->plan.config;
    return (Totals){.load = memset(run->load, 0, moe_layers(c) * c->experts * sizeof *run->load)};
}

static bool save_is_overdue(const Run *run) { return now() - run->saved_at >= SAVE_SECONDS; }

static bool is_saved(const Run *run) {
    return equal(run->last_saved.s, checkpoint_path(run->options.out, run->progress.step).s);
}

static void save(Run *run) {
    if (is_saved(run)) return;
    run->progress.elapsed = now() - run->log.began;
    log_sync(&run->log);
    checkpoint_save(run->device, &run->options, &run->tokenizer, run->progress, run->mark);
    run->last_saved = checkpoint_path(run->options.out, run->progress.step);
    run->saved_at = now();
    printf("saved       %s\n", run->last_saved.s);
}

// A word that a shell will read back as s.
static Text shell_word(const char *s) {
    if (!s[strspn(s, "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_-+=.,:/@")]) return text("%s", s);
    Text word = {"'"};
    for (; *s; s++) word = *s == '\'' ? text("%s'\\''", word.s) : text("%s%c", word.s, *s);
    return text("%s'", word.s);
}

static Text resume_command(const Run *run) {
    return text("%s --out %s --resume", shell_word(run->program).s, shell_word(run->options.out).s);
}

static void stop_diverged(const Run *run, const char *what) {
    if (!*run->last_saved.s)
        die("%s. There is no checkpoint yet; start again with a lower --lr or a longer --warmup", what);
    die("%s. The last good checkpoint is %s; go on with `%s` and a lower --lr, or a new --seed to pass a bad batch%s",
        what, run->last_saved.s, resume_command(run).s,
        is_saved(run) ? ". If that fails too, its own update did the harm: move it away, to go back to the one before"
                      : "");
}

static void print_next_steps(const Run *run) {
    const Options *o = &run->options;
    Text program = shell_word(run->program);
    puts("\nTo try next:");
    if (!o->data) printf("  %s --data FILE    # train on your own text\n", program.s);
    if (run->tokenizer.kind == BYTE_TOKENIZER)
        printf("  %s --init %s --steps 0 --prompt \"%s\"    # sample\n", program.s, shell_word(o->out).s,
               o->data ? "The " : "static ");
    printf("  %s --steps %zu    # train for longer\n", resume_command(run).s, 2 * o->steps);
    printf("  %s --help\n", program.s);
}

// Returns the exit status.
static int run_finish(Run *run) {
    const Options *o = &run->options;
    bool stopped = run->running && run->progress.step < o->steps;
    if (stopped) printf("Stopped after step %zu. To go on:\n  %s\n", run->progress.step, resume_command(run).s);
    else if (run->running && o->steps) print_next_steps(run);
    if (run->device.model) run->device.backend->destroy(run->device.model);
    if (run->log.file) fclose(run->log.file);
    corpus_close(&run->data);
    corpus_close(&run->val_data);
    tokenizer_free(&run->tokenizer);
    options_free(&run->options);
    options_free(&run->saved);
    void *blocks[] = {run->plan.tensors.at, run->notes.at, run->inputs, run->targets, run->load};
    for (size_t i = 0; i < LENGTH(blocks); i++) free(blocks[i]);
    return stopped ? EXIT_STOPPED : 0;
}
