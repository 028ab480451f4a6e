// The report of --dry-run: the sizes of a run, whether it fits, which flags would make it, and how long it would take.
// The JSON on stdout is for programs, and for a GPU, a few lines on stderr are for people.
#pragma once
#include "moe/run/log.h"
#include "moe/run/start_device.h"

// These turn FLOPs into hours. The CPU's is near what docs/speed.md measures. The GPU's is an assumption.
static const double ASSUMED_MFU[] = {[DEVICE_CPU] = 0.55, [DEVICE_CUDA] = 0.3};

enum { GPUS_IN_A_MACHINE = 8, MOST_SUGGESTED_GPUS = 4096 };

// ---------------------------------------------------------------------------------------------------------------------
// Flags with which the run would fit

// Returns the automatic micro-batch under other flags, or 0 if not even one sequence fits.
static size_t micro_batch_that_fits(Options o, const DeviceSetup *s) {
    if (!most_sequences(&o)) return 0;
    o.micro_batch = AUTO;
    Plan plan = s->device == DEVICE_CUDA ? plan_on_card(&o, &(SavedRun){0}, &s->card, wished_kernels(&o, NULL), s->room)
                                         : plan_for_cpu(&o, AUTO, s->backend, s->room);
    const size_t micro_batch = plan_fits(s->backend, &plan, s->room) ? plan.micro_batch : 0;
    plan_free(&plan);
    return micro_batch;
}

static Text changed_flags(const Options *before, const Options *o) {
    Text flags = {""};
    if (o->gpus != before->gpus) flags = text("--gpus %zu ", o->gpus);
    if (o->batch != before->batch) flags = text("%s--batch %zu ", flags.s, o->batch);
    if (o->ep != before->ep) flags = text("%s--ep %zu ", flags.s, o->ep);
    if (o->recompute != before->recompute) flags = text("%s--recompute ", flags.s);
    return text("%s--micro-batch %zu", flags.s, o->micro_batch);
}

// Raises --ep as little as will do, and up to `most_ep`. Returns whether the run then fits.
static bool fit_by_ep(Options *o, size_t most_ep, const DeviceSetup *s) {
    for (Options tried = *o; tried.ep <= min_size(most_ep, max_size(o->model.experts, 1)); tried.ep++) {
        if (o->gpus % tried.ep || o->model.experts % tried.ep) continue;
        tried.micro_batch = micro_batch_that_fits(tried, s);
        if (!tried.micro_batch) continue;
        *o = tried;
        return true;
    }
    return false;
}

// Tries the remedies from the cheapest on: a smaller micro-batch, expert groups within a machine, --recompute, groups
// that span machines, and then all that again on twice the GPUs. Returns "" if none is enough.
static Text suggested_flags(const Options *o, const DeviceSetup *s) {
    const size_t most_gpus = s->device == DEVICE_CUDA ? max_size(MOST_SUGGESTED_GPUS, o->gpus) : o->gpus;
    const size_t within_a_machine = max_size(o->ep, GPUS_IN_A_MACHINE);
    for (size_t gpus = o->gpus; gpus <= most_gpus; gpus *= 2) {
        Options tried = *o;
        tried.gpus = gpus;
        tried.batch = o->steps ? round_up(o->batch, gpus) : o->batch;
        if (fit_by_ep(&tried, within_a_machine, s)) return changed_flags(o, &tried);
        tried.recompute |= o->steps > 0;
        if (fit_by_ep(&tried, gpus, s)) return changed_flags(o, &tried);
    }
    return (Text){""};
}

// ---------------------------------------------------------------------------------------------------------------------
// The report

typedef struct {
    bool fits;
    Text suggestion;     // "" if it fits, or if nothing would
    double tokens;       // in the whole run, with any padding; NaN if that depends on data that is not there yet
    double mfu, seconds; // the second is NaN if the tokens or the peak speed are unknown
} Forecast;

static Forecast forecast(const Options *o, const DeviceSetup *s) {
    Forecast f = {.fits = s->memory.total <= s->room, .mfu = ASSUMED_MFU[s->device]};
    if (!f.fits) f.suggestion = suggested_flags(o, s);
    f.tokens = o->tokens == AUTO ? NAN : (double)o->tokens;
    if (o->steps != AUTO) f.tokens = (double)o->steps * (double)(o->batch * o->seq_len);
    const bool looks_up = isnan(o->peak_tflops) && s->device == DEVICE_CUDA;
    const double peak = 1e12 * (looks_up ? gpu_peak_tflops(s->card.name) : o->peak_tflops) * (double)o->gpus;
    f.seconds = f.tokens * (double)flops_per_token(&o->model, o->seq_len) / (f.mfu * peak);
    return f;
}

static void put_string_or_null(JsonWriter *w, const char *key, const char *s) {
    if (*s) json_put_string(w, key, s);
    else fputs("null", json_key(w, key));
}

static void put_forecast(JsonWriter *w, const Forecast *f, const DeviceSetup *s) {
    put_string_or_null(w, "card", s->card.name);
    json_put_count(w, "available_bytes", s->room);
    json_put_bool(w, "fits", f->fits);
    put_string_or_null(w, "suggest", f->suggestion.s);
    fputs(isnan(f->tokens) ? "null" : text("%.0f", f->tokens).s, json_key(w, "total_tokens"));
    json_put_real(w, "assumed_mfu", f->mfu);
    fputs(json_real(strtod(text("%.4g", f->seconds / 3600).s, NULL)).s, json_key(w, "hours"));
}

// The bytes that one rank sends in a step: for ZeRO-1, and for the experts' all-to-all.
static void put_traffic(JsonWriter *w, const Options *o, const DeviceSetup *s) {
    const size_t value_bytes = s->device == DEVICE_CUDA ? 2 : 4;
    const double tokens = (double)(o->batch * o->seq_len) / (double)o->gpus;
    const double per_token = exchange_bytes_per_token(&o->model, o->ep, o->recompute, value_bytes);
    const size_t zero_1 = s->plan.train ? sharding_bytes(&s->plan.sharding, value_bytes) : 0;
    const size_t all_to_all = s->plan.train ? (size_t)round(tokens * per_token) : 0;
    json_put_count(w, "exchanged_bytes_per_step", zero_1 + all_to_all);
    json_put_count(w, "all_to_all_bytes_per_step", all_to_all);
}

static void write_dry_run(const Options *o, const DeviceSetup *s, const Forecast *f) {
    const Plan *plan = &s->plan;
    JsonWriter w = {.f = stdout};
    json_put_count(&w, "params", plan->tensors.params);
    json_put_count(&w, "active_params", plan->tensors.active_params);
    json_put_count(&w, "trained_params", plan->tensors.trained_params);
    json_put_count(&w, "flops_per_token", flops_per_token(&plan->config, plan->seq_len));
    json_put_string(&w, "device", s->device == DEVICE_CUDA ? "cuda" : "cpu");
    json_put_count(&w, "ranks", plan->layout.ranks);
    json_put_count(&w, "ep", plan->layout.ep);
    if (o->steps == AUTO) fputs("null", json_key(&w, "steps")); // they depend on data that is not there yet
    else json_put_count(&w, "steps", o->steps);
    json_put_count(&w, "batch", o->batch);
    json_put_count(&w, "seq_len", o->seq_len);
    json_put_count(&w, "micro_batch", plan->micro_batch);
    fputc('{', json_key(&w, "memory_per_rank"));
    for (Use use = 0; use < NUM_USES; use++) printf("\"%s\": %zu, ", use_names[use], s->memory.bytes[use]);
    printf("\"total\": %zu}", s->memory.total);
    json_put_count(&w, "checkpoint_bytes", checkpoint_size(plan));
    put_traffic(&w, o, s);
    put_forecast(&w, f, s);
    json_end(&w);
}

static void explain_forecast(const Options *o, const DeviceSetup *s, const Forecast *f) {
    fprintf(stderr, "The run %s %zu x %s. A rank needs %s of the %s that it can use, at --micro-batch %zu.\n",
            f->fits ? "fits" : "does not fit", o->gpus, s->card.name, human_bytes((double)s->memory.total).s,
            human_bytes((double)s->room).s, s->plan.micro_batch);
    if (*f->suggestion.s) fprintf(stderr, "It would fit with %s.\n", f->suggestion.s);
    else if (!f->fits)
        fputs("No --ep, --recompute or --micro-batch is enough; use a smaller model or --seq-len.\n", stderr);
    if (isnan(f->tokens)) fputs("Its length under --epochs needs the data; for a time, give --tokens.\n", stderr);
    if (f->seconds > 0 && f->seconds < 1e15)
        fprintf(stderr, "Its %s tokens would take %s on %zu x %s, at an assumed MFU of %.0f%%.\n",
                human_count(f->tokens).s,
                f->seconds < 60 ? "under a minute" : text("about %s", human_time(f->seconds).s).s, o->gpus,
                s->card.name, 100 * f->mfu);
}

static void print_dry_run(const Options *o, const DeviceSetup *s) {
    const Forecast f = forecast(o, s);
    write_dry_run(o, s, &f);
    if (world.rank == 0 && s->device == DEVICE_CUDA && (o->card || !f.fits)) explain_forecast(o, s, &f);
}
