// Tells from the training loss whether a run has diverged. That need not end in a NaN: the loss may blow up and stay
// finite, or the weights may die, so that every token gets the same probability and the loss is ln V.
//
// Each bad step adds a strike, and each other step takes one away. A run has diverged once it has MAX_STRIKES, and has
// recovered once it has none again. So a hard batch is no divergence, and a lucky one is no recovery. The verdict
// decides only what is printed and which checkpoint --keep spares. Training goes on in the same way.
#pragma once
#include "moe/base/json.h"

enum { MAX_STRIKES = 10 };

// It is all zero for a run that has taken no step, and for one from release 0.1.0.
typedef struct {
    double loss;      // of the last step
    double mean_loss; // a moving average, over about 20 steps
    double best_loss; // the lowest that this average has been
    size_t strikes;
    bool diverged;
    size_t good_checkpoint; // the step of the newest one that had no strike before or after it, or 0 if there is none
} Health;

// A step is bad if it has lost half of what the run had gained over a uniform guess, and at least one nat. After a
// divergence a tenth is enough, since a ruined model soon learns the tokens' frequencies again and may get no further.
// A step is also bad if it is no better than that guess, unless the run is only starting.
static bool is_bad_loss(const Health *h, double loss, double uniform_loss, bool starting) {
    const double gained = uniform_loss - h->best_loss;
    const double allowed_rise = h->diverged ? gained / 10 : fmax(gained / 2, 1);
    const bool blown_up = loss > h->best_loss + allowed_rise;
    const bool guessing = loss > uniform_loss - 0.01;
    return blown_up || (guessing && !starting);
}

// Returns a run's health after one more step. A run has until 100 steps after its warm-up to beat a uniform guess.
static Health health_after_step(Health h, double loss, size_t vocab, size_t step, size_t warmup) {
    const double uniform_loss = log((double)vocab);
    if (h.mean_loss == 0) { // the average starts high, so that one easy batch cannot set the standard
        h.mean_loss = fmax(loss, uniform_loss);
        h.best_loss = h.mean_loss;
    }
    const bool starting = step <= warmup + 100 && !h.strikes;
    if (is_bad_loss(&h, loss, uniform_loss, starting)) h.strikes = min_size(h.strikes + 1, MAX_STRIKES);
    else if (h.strikes) h.strikes--;
    h.diverged = h.strikes == MAX_STRIKES || (h.diverged && h.strikes);

    h.loss = loss;
    h.mean_loss += (loss - h.mean_loss) / 20;
    h.best_loss = fmin(h.best_loss, h.mean_loss);
    return h;
}

// Other data may be harder, so its loss is not held to the best of the data before. A divergence is not forgiven.
static Health health_on_new_data(Health h) {
    if (!h.strikes) h.mean_loss = 0;
    return h;
}

// ---------------------------------------------------------------------------------------------------------------------
// In trainer/state.json

static void write_health(JsonWriter w, const Health *h) {
    json_put_real(&w, "loss", h->loss);
    json_put_real(&w, "mean_loss", h->mean_loss);
    json_put_real(&w, "best_loss", h->best_loss);
    json_put_count(&w, "strikes", h->strikes);
    json_put_bool(&w, "diverged", h->diverged);
    json_put_count(&w, "good_checkpoint", h->good_checkpoint);
    json_end(&w);
}

static double real_or_zero(const Json *j) { return j && isfinite(j->number) ? j->number : 0; }
static size_t count_or_zero(const Json *j) { return json_count(j) == SIZE_MAX ? 0 : json_count(j); }

static Health read_health(const Json *j) {
    return (Health){.loss = real_or_zero(json_get(j, "loss")),
                    .mean_loss = real_or_zero(json_get(j, "mean_loss")),
                    .best_loss = real_or_zero(json_get(j, "best_loss")),
                    .strikes = count_or_zero(json_get(j, "strikes")),
                    .diverged = real_or_zero(json_get(j, "diverged")) != 0,
                    .good_checkpoint = count_or_zero(json_get(j, "good_checkpoint"))};
}
