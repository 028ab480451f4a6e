// Variant: --trace writes a JSON line for each validation sequence, or each example, with the log-probability and the
// experts of each token. docs/experiments.md has the fields.
#pragma once
#include "moe/run/batches.h"

// ---------------------------------------------------------------------------------------------------------------------
// At the start of a run

static bool is_trace(const char *path) {
    size_t size;
    char start[32] = "";
    const int fd = try_open(path, &size);
    if (fd < 0) return false;
    try_read_at(fd, start, min_size(size, sizeof start - 1), 0);
    close(fd);
    return !size || starts_with(start, "{\"logprob\": [");
}

// An earlier trace is replaced, but no other file.
static void check_trace_is_free(const char *path) {
    if (exists(path) && !is_trace(path))
        die("--trace %s is there already, and is no trace; choose another --trace", path);
}

static void check_can_trace(const Run *run) {
    const Options *o = &run->options;
    if (!o->trace) return;
    if (run->data.validation.tokens < 2) die("--trace needs data to validate on; give --val-data, or drop --trace");
    if (world.rank > 0) return;
    if (o->trace[strlen(o->trace) - 1] == '/') die("--trace %s is a folder; give it a file's name", o->trace);
    if (is_the_runs_own(o->trace, o->out) || (o->export_to && is_within(o->trace, o->export_to)))
        die("--trace %s is where the run writes its own files or its export; choose another --trace", o->trace);
    check_trace_is_free(o->trace);
    check_can_write_in("--trace", o->trace, o->trace);
}

// Once a run takes further steps, its earlier trace must not pass for that of its end.
static void remove_outdated_trace(const Run *run) {
    if (run->options.trace && run->progress.step < run->options.steps) unlink(run->options.trace);
}

// A finished run can still be resumed just to trace it.
static bool awaits_trace(const Run *run) {
    const Options *o = &run->options;
    const bool is_due = o->trace && run->progress.step == o->steps && (run->typed.trace || !exists(o->trace));
    return on_any_rank(world.rank == 0 && is_due);
}

// ---------------------------------------------------------------------------------------------------------------------
// One line

// The inputs of a batch from `first` on. The line also has the last one's target.
typedef struct {
    Batch batch;
    size_t first, count;
} TracedTokens;

static int traced_token(TracedTokens t, size_t i) {
    return i < t.count ? t.batch.inputs[t.first + i] : t.batch.targets[t.first + t.count - 1];
}

// A token may end inside a character, which then goes to the piece of the token that completes it.
static void write_text(FILE *f, TracedTokens t, const Tokenizer *tokenizer) {
    Bytes all;
    FILE *printed = print_into(&all);
    size_t *ends = allocate(t.count + 1, sizeof *ends);
    for (size_t i = 0; i <= t.count; i++) {
        const size_t id = (size_t)traced_token(t, i);
        const Span bytes = id < tokenizer->size ? token_bytes(tokenizer->bpe, id) : (Span){.at = ""};
        fwrite(bytes.at, 1, bytes.size, printed);
        ends[i] = (i ? ends[i - 1] : 0) + bytes.size;
    }
    fclose(printed);
    fputs(", \"text\": ", f);
    json_write_bytes(f, all.at, all.size);
    for (size_t i = 0, start = 0; i <= t.count; i++) {
        size_t end = ends[i];
        while (end > start && (all.at[end] & 0xC0) == 0x80) end--;
        fputs(i ? ", " : ", \"pieces\": [", f);
        json_write_bytes(f, all.at + start, end - start);
        start = end;
    }
    fputc(']', f);
    free(ends);
    free(all.at);
}

// Writes a list by token, of lists by MoE layer, of the K experts or their gates.
static void write_routing(FILE *f, TracedTokens t, bool gates, const Config *c) {
    const size_t N = t.batch.B * t.batch.T, K = c->top_k;
    fprintf(f, ", \"%s\": [", gates ? "gates" : "experts");
    for (size_t n = t.first; n < t.first + t.count; n++) {
        fputs(n > t.first ? ", [" : "[", f);
        for (size_t i = 0; i < moe_layers(c) * K; i++) {
            const size_t slot = (i / K * N + n) * K + i % K;
            fputs(i == 0 ? "[" : i % K ? "," : "],[", f);
            if (!gates) fprintf(f, "%d", t.batch.findings.ids[slot]);
            else if (isfinite(t.batch.findings.gates[slot])) fprintf(f, "%.4g", t.batch.findings.gates[slot]);
            else fputs("null", f);
        }
        fputs(moe_layers(c) ? "]]" : "]", f);
    }
    fputc(']', f);
}

// `loss` is that of the first of these tokens that has a target. Returns the next line's.
static const float *write_trace_line(FILE *f, TracedTokens t, const float *loss, const DataSource *source,
                                     const Run *run) {
    fputs("{\"logprob\": [null", f);
    for (size_t n = t.first; n < t.first + t.count; n++)
        fprintf(f, ", %s", t.batch.targets[n] == NO_TARGET ? "null" : logged_real(-*loss++).s);
    for (size_t i = 0; i <= t.count; i++) fprintf(f, "%s%d", i ? ", " : "], \"tokens\": [", traced_token(t, i));
    fputc(']', f);
    if (run->model.tokenizer.bpe) write_text(f, t, &run->model.tokenizer);
    write_routing(f, t, false, &run->options.model);
    write_routing(f, t, true, &run->options.model);
    if (is_mixed_in(source)) {
        fputs(", \"source\": ", f);
        json_write_string(f, source->given.name);
    }
    fputs("}\n", f);
    return loss;
}

// ---------------------------------------------------------------------------------------------------------------------
// The file. All ranks write it together, each its own lines at their place, as they do a checkpoint.

// Returns the lines of a batch, which the caller frees.
static Bytes trace_lines(Batch batch, const DataSource *source, const Run *run) {
    Bytes lines;
    FILE *f = print_into(&lines);
    const float *loss = batch.findings.losses;
    for (size_t b = 0; b < batch.B; b++) {
        const size_t end = b * batch.T + (batch.lengths ? (size_t)batch.lengths[b] : batch.T);
        for (TracedTokens t = {.batch = batch, .first = b * batch.T}; t.first < end; t.first += t.count) {
            t.count = 1;
            while (t.first + t.count < end && (!batch.lengths || batch.positions[t.first + t.count])) t.count++;
            loss = write_trace_line(f, t, loss, source, run);
        }
    }
    fclose(f);
    return lines;
}

// Writes each rank's lines after those of the ranks before it, from `offset` on. Returns where they all end.
static size_t write_in_rank_order(const File *file, Bytes lines, size_t offset) {
    size_t *sizes = gather_from_ranks(&lines.size, sizeof lines.size);
    for (size_t rank = 0; rank < world.ranks; offset += sizes[rank++])
        if (rank == world.rank) write_shared(file, lines.at, lines.size, offset);
    free(sizes);
    return offset;
}

// The file gets its name only when it is whole.
static void write_trace(Run *run) {
    const Options *o = &run->options;
    if (!o->trace || run->progress.step < o->steps) return;
    const Text partial = text("%s.partial", o->trace);
    if (world.rank == 0) make_folders(folder_of(partial.s).s);
    if (world.rank == 0) write_file(partial.s, (Bytes){.at = ""});
    barrier();
    if (!is_folder(folder_of(partial.s).s) || !exists(partial.s))
        die("--trace %s is not in a folder that all ranks share; choose another --trace", o->trace);

    const File file = open_to_write(partial.s);
    size_t offset = 0;
    FOR_VALIDATION_SETS(set, &run->data)
        for (Slice rest = {.count = sequences_of_set(set, o->seq_len)}; rest.count;) {
            Batch batch = next_validation_batch(run, set, &rest).batch;
            batch.findings = run->findings;
            Totals unused = fresh_totals(run);
            run->device.backend->forward_and_loss(run->device.model, batch, &unused);
            const Bytes lines = trace_lines(batch, set->source, run);
            offset = write_in_rank_order(&file, lines, offset);
            free(lines.at);
        }
    sync_and_close(&file);
    if (on_any_rank(*own_problem(run))) save_and_fail(run);
    if (world.rank == 0) check_trace_is_free(o->trace);
    if (world.rank == 0) check_write(rename(partial.s, o->trace) == 0, o->trace);
    say(stdout, "traced      %s", o->trace);
}
