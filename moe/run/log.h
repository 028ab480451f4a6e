// A line on the terminal and a record in log.jsonl, for each step and each evaluation.
#pragma once
#include "moe/base/json.h"
#include "moe/model/backend.h"
#include "moe/run/trainer_state.h"

typedef struct {
    Totals totals;
    size_t tokens, targets; // without padding; the targets are those that count in the loss
    double flops;
    double grad_norm, lr, seconds;
    double waited; // seconds spent waiting for other ranks, as a mean over the ranks
    bool finite;   // false if the loss or the gradient was NaN or infinite, so that the step changed nothing
} StepReport;

// A step that has no target has the loss 0.
static double mean_loss(const StepReport *r) { return r->totals.loss / (double)max_size(r->targets, 1); }

typedef struct {
    FILE *file; // NULL if the run writes nothing, and on every rank but 0
    Text path;
    Text problem;        // why a write failed, or "". That ends the log at once, and the run as soon as it has saved.
    double began;        // when the run would have begun, had it never stopped
    double step_seconds; // a moving average, for the time left
    bool has_printed;    // a step's line; the first and the last are printed whatever --log-every is
} Log;

static void log_open(Log *log, const char *out) {
    log->path = text("%s/log.jsonl", out);
    log->file = fopen(log->path.s, "a+");
    check_write(log->file, log->path.s);
}

// Drops the records after `step`, which a resumed run will write again, and any line that was cut short.
static void log_rewind(Log *log, size_t step) {
    char *line = NULL;
    size_t room = 0;
    off_t keep = 0;
    rewind(log->file);
    for (ssize_t size; (size = getline(&line, &room, log->file)) > 0 && line[size - 1] == '\n'; keep += size) {
        const char *key = strstr(line, "\"step\":");
        if (key && strtoull(key + strlen("\"step\":"), NULL, 10) > step) break;
    }
    free(line);
    check_write(ftruncate(fileno(log->file), keep) == 0 && fseek(log->file, 0, SEEK_END) == 0, log->path.s);
}

static bool is_logging(const Log *log) { return log->file && !*log->problem.s; }

static void note_write(Log *log, bool ok) {
    if (ok) return;
    log->problem = text("%.3000s: cannot write: %s; make room or mend the permissions", log->path.s, strerror(errno));
}

// This comes before each checkpoint, so that a power cut cannot leave one whose records are lost.
static void log_sync(Log *log) {
    if (log->file) note_write(log, sync_to_disk(fileno(log->file)));
}

static void record_begin(Log *log, const Progress *progress) {
    fprintf(log->file, "{\"step\": %zu, \"tokens\": %zu, \"elapsed_s\": %.3f", progress->step, progress->tokens,
            now() - log->began);
}

// Nine digits tell any two floats apart.
static Text logged_real(double x) { return json_real(strtod(text("%.9g", x).s, NULL)); }

static void record_real(Log *log, const char *key, double x) {
    fprintf(log->file, ", \"%s\": %s", key, logged_real(x).s);
}

static void record_end(Log *log) { note_write(log, fputs("}\n", log->file) >= 0 && fflush(log->file) == 0); }

// Returns the busiest expert's load divided by the mean load, in the worst layer. 1 is perfect balance.
static double max_load(const size_t *load, const Config *c, size_t tokens) {
    size_t most = 0;
    for (size_t i = 0; i < moe_layers(c) * c->experts; i++) most = max_size(most, load[i]);
    return c->experts ? (double)(most * c->experts) / (double)(tokens * c->top_k) : 1;
}

// An expert counts as idle if it gets under a tenth of the mean load, since it then learns next to nothing.
static size_t idle_experts(const size_t *load, const Config *c, size_t tokens) {
    size_t idle = 0;
    for (size_t i = 0; i < moe_layers(c) * c->experts; i++) idle += 10 * load[i] * c->experts < tokens * c->top_k;
    return idle;
}

static Text human_time(double seconds) {
    size_t s = (size_t)(seconds + 0.5);
    if (s < 60) return text("%zus", s);
    if (s < 3600) return text("%zum%02zus", s / 60, s % 60);
    return s < 86400 ? text("%zuh%02zum", s / 3600, s / 60 % 60) : text("%zud%02zuh", s / 86400, s / 3600 % 24);
}

static void log_step(Log *log, const Progress *progress, const StepReport *r, const Options *o) {
    const size_t steps = o->steps;
    if (!is_logging(log)) return;
    const Config *c = &o->model;
    const double tokens = (double)r->tokens;
    const double loss = mean_loss(r);
    const double load = max_load(r->totals.load, c, r->tokens);
    const double speed = tokens / r->seconds;
    const double flops = r->flops / r->seconds;
    const double peak = total_peak(o);
    record_begin(log, progress);
    fprintf(log->file, ", \"target_tokens\": %zu", r->targets);
    record_real(log, "loss", loss);
    record_real(log, "aux_loss", r->totals.aux_loss / tokens);
    record_real(log, "z_loss", r->totals.z_loss / tokens);
    record_real(log, "router_entropy", r->totals.entropy / tokens);
    record_real(log, "grad_norm", r->grad_norm);
    record_real(log, "lr", r->lr);
    record_real(log, "ms", 1e3 * r->seconds);
    record_real(log, "tokens_per_s", speed);
    record_real(log, "tflops", flops / 1e12);
    record_real(log, "mfu", flops / peak);
    record_real(log, "max_load", load);
    record_real(log, "comm_ms", 1e3 * r->waited);
    record_end(log);

    log->step_seconds += (r->seconds - log->step_seconds) * (log->step_seconds > 0 ? 0.05 : 1);
    const bool is_first = !log->has_printed;
    if (!is_first && progress->step < steps && progress->step % o->log_every) return;
    log->has_printed = true;
    printf("step %*zu/%zu | loss %.4f | norm %5.2f | lr %.2e | load %.2f | %.1f ms | %s tok/s | MFU %s%s | %s left\n",
           (int)strlen(text("%zu", steps).s), progress->step, steps, loss, r->grad_norm, r->lr, load, 1e3 * r->seconds,
           human_count(speed).s, isnan(peak) ? "unknown" : text("%.1f%%", 100 * flops / peak).s,
           o->gpus > 1 ? text(" | comm %.1f ms", 1e3 * r->waited).s : "",
           human_time(log->step_seconds * (double)(steps - progress->step)).s);
}
