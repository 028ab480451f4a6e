// libFuzzer targets for every parser of ours; FUZZ_TARGET names one, and `make fuzz` runs them all. Each takes its
// input as the trainer does. It may refuse it, but not crash, hang, leak, or write JSON that cannot be read back.
#include "dev/fuzz/refusals.h"

#define main train_moe_main
#include "train_moe.c" // NOLINT(bugprone-suspicious-include)
#undef main

static void put(const char *path, Bytes input) {
    File f = open_to_write(path);
    write_at(&f, input.at, input.size, 0);
    check_write(ftruncate(f.fd, (off_t)input.size) == 0, path);
    close(f.fd);
}

// Splits off what comes before the first NUL, for a target that takes several strings.
static Bytes next_part(Bytes *input) {
    Bytes part = {input->at, strlen(input->at)};
    size_t taken = min_size(part.size + 1, input->size);
    input->at += taken;
    input->size -= taken;
    return part;
}

// Closes a stream from print_into.
static Json *read_back(FILE *f, Bytes *printed) {
    Text why;
    fclose(f);
    Json *j = json_try_parse(*printed, &why);
    assert(j && strlen(printed->at) == printed->size && is_utf8(printed->at));
    free(printed->at);
    return j;
}

// Goes through the stages of starting that come before the device.
static Run *new_run(int argc, char **argv) {
    static Run run;
    run = (Run){.typed = parse_options(argc, argv)};
    run.typed.dry_run = true;
    run.saved = find_saved_run(&run.typed, &run.output, stdout);
    decide_model_and_flags(&run, stdout);
    return &run;
}

// Whatever the weights, every source keeps to its share.
static void check_mixer(const Options *o) {
    const WeightedPaths paths = training_paths(o);
    const double total = total_weight(&paths);
    Mixer mixer = {.count = 0};
    for (size_t i = 0; i < paths.count; i++) mixer_add(&mixer, paths.at[i].weight / total, 0, 0);
    for (size_t n = 1; n <= 100; n++) {
        skip_to(&mixer, n);
        for (size_t i = 0; i < paths.count; i++)
            assert(fabs((double)mixer.sources[i].position - paths.at[i].weight / total * (double)n) < 1);
    }
}

// Does what --dry-run does next, and then writes and reads the state that a checkpoint of the run would have.
static void plan_and_save(Run *run) {
    Options *o = &run->options;
    check_layout(o);
    check_mixer(o);
    run->setup = set_up_cpu(o, &run->saved, &cpu_backend, 1000000000);
    print_dry_run(o, &run->setup);

    Bytes printed;
    FILE *f = print_into(&printed);
    write_trainer_state(f, trainer_state(run));
    Json *state = read_back(f, &printed);
    may_refuse = false;
    const Options saved = read_settings(json_get(state, "settings"));
    const Config again = config_read((ConfigFile){.json = json_get(state, "config"), .path = "our own config"});
    assert(flops_per_token(&again, 1) == flops_per_token(&o->model, 1) && saved.seed == o->seed);
    assert(saved.mix.count == o->mix.count && total_weight(&saved.mix) == total_weight(&o->mix));
    json_free(state);
    run_finish(run);
}

// ---------------------------------------------------------------------------------------------------------------------
// The targets

static bool same_json(const Json *a, const Json *b) {
    for (; a && b; a = a->next, b = b->next)
        if (a->type != b->type || a->number != b->number || !same_json(a->first, b->first) ||
            (a->string && is_utf8(a->string) && !equal(a->string, b->string)))
            return false;
    return !a && !b;
}

static void fuzz_json(Bytes input) {
    Bytes printed;
    json_free(json_parse_record(input, &(const char *){NULL}));
    Json *j = json_parse(input, "input");
    FILE *f = print_into(&printed);
    json_write(f, j);
    Json *again = read_back(f, &printed);
    assert(same_json(j, again));
    json_free(j);
    json_free(again);
}

static void fuzz_config(Bytes input) {
    put("config.json", input);
    Run *run = new_run(3, (char *[]){"", "--config", "config.json"});
    plan_and_save(run);
}

// Into the model of sample/. What starts as JSON is an index, beside which the sample's weights lie as "shard".
static void fuzz_safetensors(Bytes input) {
    bool index = starts_with(input.at, "{\"");
    if (index) unlink("model/model.safetensors");
    put(index ? "model/model.safetensors.index.json" : "model/model.safetensors", input);
    check_can_open("model");
    Run *run = new_run(3, (char *[]){"", "--config=sample", "--steps=0"});
    run->setup = set_up_cpu(&run->options, &run->saved, &cpu_backend, SIZE_MAX);
    create_model(run);
    const Config stored = as_saved(run->options.model);
    checkpoint_load(run->device, &stored, "model", false);
    run_finish(run);
}

// adapter_config.json, and after a NUL, the adapter's weights.
static void fuzz_adapter(Bytes input) {
    put("adapter/" ADAPTER_CONFIG, next_part(&input));
    put("adapter/" ADAPTER_FILE, input);
    if (!equal(read_adapter_config("adapter").base.s, "sample")) die("its base may lie outside the fuzzer's folder");
    Run *run = new_run(3, (char *[]){"", "--init=adapter", "--steps=0"});
    run->setup = set_up_cpu(&run->options, &run->saved, &cpu_backend, SIZE_MAX);
    create_model(run);
    load_weights(run->device, &run->model, 1, 0);
    run_finish(run);
}

// tokenizer.json, and after a NUL, tokenizer_config.json. The input is also the text to encode.
static void fuzz_tokenizer(Bytes input) {
    Bytes whole = input, printed;
    put("tokenizer/tokenizer.json", next_part(&input));
    put("tokenizer/tokenizer_config.json", input.size ? input : (Bytes){"{}", 2});
    Tokenizer t = tokenizer_at("tokenizer");
    FILE *f = print_into(&printed);
    fputs(t.files[TOKENIZER_CONFIG].at, f);
    json_free(read_back(f, &printed));
    if (!t.bpe) die("only moe_data can encode with it");
    Encoder encoder = {t.bpe};
    Ids ids = {0};
    size_t cut = last_cut(t.bpe, whole.at, whole.size);
    encode(&ids, &encoder, whole.at, cut);
    encode(&ids, &encoder, whole.at + cut, whole.size - cut);
    PUSH(ids, t.bpe->end_of_text);
    Pending pending = {0};
    for (size_t i = 0; i < ids.count; i++) {
        assert(ids.at[i] < t.size);
        print_span(&pending, token_bytes(t.bpe, ids.at[i]));
    }
    encoder_free(&encoder);
    free(ids.at);
    tokenizer_free(&t);
}

static Tokenizer tokenizers[2]; // bytes, and the sample's

// The first byte chooses the file's name, the tokenizer, and whether records may be examples.
static void fuzz_data(Bytes input) {
    static const char *const names[] = {"a.txt", "a.jsonl", "a.json", "a.bin", "a.npy", "a.zip", "a.arrow", "a.csv"};
    if (!input.size) return;
    const char *name = names[*input.at & 7];
    const Tokenizer *t = &tokenizers[*input.at >> 3 & 1];
    put(name, (Bytes){input.at + 1, input.size - 1});
    DataFiles files = {.text_key = "text", .text_key_given = !(*input.at & 16), .vocab = t->size, .tokenizer = t};
    find_data(&files, "--data", &name, 1, NULL);
    DataSource source = {.flag = "--data", .corpus.files = files};
    open_source(&source, t, NULL, NULL);
    corpus_digest(&source.corpus, t->size); // this reads every token of so small a file
    enum { T = 8 };
    PackedExamples packed = pack_examples(whole_source(&source), T, t->size, true);
    for (size_t i = 0; i < packed.packing.sequences; i++) {
        int inputs[T], targets[T], positions[T], length;
        load_packed((BatchRow){inputs, targets, positions, &length}, &packed, i, T, t->size);
        assert(length > 0 && length <= T && targets[length - 1] != NO_TARGET);
    }
    packing_free(&packed.packing);
    close_source(&source);
}

// The first byte chooses the tokenizer.
static void fuzz_questions(Bytes input) {
    if (!input.size) return;
    const Tokenizer *t = &tokenizers[*input.at & 1];
    put("questions.jsonl", (Bytes){input.at + 1, input.size - 1});
    enum { T = 24 };
    Questions q = read_questions("questions.jsonl", t, T, t->size);
    for (size_t i = 0; i < q.packing.sequences; i++) {
        int inputs[T], targets[T], positions[T], length;
        fill_row((BatchRow){inputs, targets, positions, &length}, q.tokens.at, &q.packing, i, T, t->size);
        assert(length > 0 && length <= T && targets[length - 1] != NO_TARGET);
    }
    questions_free(&q);
}

// state.json, as if its checksum had held; and the same bytes as checksums.json, the log and settings.json.
static void fuzz_state(Bytes input) {
    put("run/step-000004/" STATE_FILE, input);
    put("run/step-000004/" CHECKSUM_FILE, input);
    put("run/log.jsonl", input);
    put("run/settings.json", input);
    Bytes printed;
    JsonWriter w = {.f = print_into(&printed)};
    Json *settings = json_if_whole("run", "settings.json");
    was_written_here("run/step-000004", settings);
    write_history(&w, settings, 1, 4, 2);
    json_end(&w);
    json_free(read_back(w.f, &printed));
    json_free(settings);
    branched_from("run");
    find_damage("run/step-000004", true);

    static Run run;
    run = (Run){.typed = parse_options(4, (char *[]){"", "--out=run", "--resume", "--seq-len=7"})};
    log_open(&run.output.log, "run");
    log_rewind(&run.output.log, 4);
    run.saved = with_last_given_flags(read_checkpoint_state("run", 4), "run", stdout);
    decide_model_and_flags(&run, stdout);
    print_changes(&run.options, &run.saved.options);
    plan_and_save(&run);
}

// Words between NULs, as a dry run. No path may leave the folder that the fuzzer works in.
static void fuzz_flags(Bytes input) {
    char *words[64] = {""};
    int count = 1;
    if (memchr(input.at, '/', input.size) || memmem(input.at, input.size, "..", 2)) return;
    while (input.size && count < (int)LENGTH(words)) words[count++] = next_part(&input).at;
    plan_and_save(new_run(count, words));
}

// ---------------------------------------------------------------------------------------------------------------------

static void (*target)(Bytes input);

static void refuse(const char *message) {
    assert(is_utf8(message) && !strpbrk(message, "\n\r\x1B"));
    if (!may_refuse) {
        fprintf(stderr, "We refuse what we wrote: %s\n", message);
        abort();
    }
    unwind();
}

// run.sh makes the folder that it works in.
int LLVMFuzzerInitialize(int *argc, char ***argv) {
    static const struct {
        const char *name;
        void (*run)(Bytes input);
    } targets[] = {{"json", fuzz_json},           {"config", fuzz_config},   {"safetensors", fuzz_safetensors},
                   {"tokenizer", fuzz_tokenizer}, {"data", fuzz_data},       {"state", fuzz_state},
                   {"flags", fuzz_flags},         {"adapter", fuzz_adapter}, {"questions", fuzz_questions}};
    for (size_t i = 0; i < LENGTH(targets); i++)
        if (equal(targets[i].name, environment("FUZZ_TARGET", ""))) target = targets[i].run;
    if (!target || !exists("sample/config.json")) die("%s needs a target, and is started by dev/fuzz/run.sh", **argv);
    (void)argc;
    tokenizers[0] = byte_tokenizer();
    tokenizers[1] = tokenizer_at("sample");
    static void *volatile for_good; // where the leak checker can see it
    for_good = held;
    held = NULL;
    (void)for_good;
    on_die = refuse;
    setenv("PATH", "/nonexistent", true); // decompressors and Python are not ours to fuzz, and are slow to start
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    may_refuse = true;
    if (setjmp(refused)) return 0;
    Bytes input = {memcpy(allocate(size + 1, 1), data, size), size};
    target(input);
    free(input.at);
    assert(!held);
    return 0;
}
