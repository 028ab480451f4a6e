// A Run holds all that the training loop has around it. moe/run/lifecycle.h fills it in.
#pragma once
#include "moe/data/questions.h"
#include "moe/model/backend.h"
#include "moe/run/churn.h"
#include "moe/run/options.h"
#include "moe/run/output.h"
#include "moe/run/resume.h"
#include "moe/run/start_data.h"
#include "moe/run/start_device.h"
#include "moe/run/start_model.h"
#include "moe/run/start_ranks.h"

typedef struct {
    // Each stage of starting returns one of these, in this order.
    Options typed;     // the command line, as it was typed
    Ranks ranks;       // the other processes
    SavedRun saved;    // what --resume goes on from
    ChosenModel model; // its shape and tokenizer, and where its weights come from
    DeviceSetup setup; // the CPU or a GPU, with a plan that fits it
    Data data;
    Questions questions; // of --eval-choices

    // The flags in force. Once the run has started, only --save-every and a CPU run's GPU kernels may still be "auto".
    Options options;
    const char *program;
    Bytes notes;          // lines for the banner, from the stages before it
    char *prompt_in_file; // the text of --prompt-file

    // Training changes the rest.
    bool started;
    Device device;
    Progress progress;
    Output output;
    Text last_saved;          // the newest checkpoint's folder, or ""
    double saved_at;          // the time of that save, or of the start
    Text problem;             // the first fault that this rank has found in the data, or ""
    int *inputs, *targets;    // (micro-batch, T)
    int *positions, *lengths; // as in a Batch
    size_t *load;             // (MoE layers, E)
    Findings findings;        // room for those of a micro-batch
    Churn churn;
} Run;

static bool is_saved(const Run *run) {
    return *run->last_saved.s && equal(run->last_saved.s, checkpoint_path(run->options.out, run->progress.step).s);
}

static TrainerState trainer_state(const Run *run) {
    return (TrainerState){.options = &run->options,
                          .plan = &run->setup.plan,
                          .tokenizer = &run->model.tokenizer,
                          .progress = run->progress,
                          .data = data_state(&run->data),
                          .base = &run->model.base,
                          .first_experts = churn_to_save(&run->churn)};
}
