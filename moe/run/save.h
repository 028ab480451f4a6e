// Saves and loads a checkpoint. OUT/step-000200 is a model folder that transformers can load, or under --lora an
// adapter that PEFT can. Its trainer/ has the rest of the run's state.
#pragma once
#include "moe/checkpoint/checksum.h"
#include "moe/checkpoint/folder.h"
#include "moe/checkpoint/hf_config.h"
#include "moe/checkpoint/hf_weights.h"
#include "moe/checkpoint/peft.h"
#include "moe/checkpoint/verify.h"
#include "moe/model/backend.h"
#include "moe/ranks/collectives.h"
#include "moe/run/churn.h"
#include "moe/run/trainer_state.h"

// AdamW's moments are safetensors too, but under names that no other loader will take for weights.
static const char *const state_files[NUM_STATES] = {
    [WEIGHTS] = WEIGHTS_FILE, [ADAM_M] = "trainer/adam_m.bin", [ADAM_V] = "trainer/adam_v.bin"};

// If Muon updates all that is trained, there are no second moments.
static bool has_state_file(const Plan *plan, State s) { return state_files[s] && state_file_size(plan, s); }

static size_t checkpoint_size(const Plan *plan) {
    const size_t moments = state_file_size(plan, ADAM_M) + state_file_size(plan, ADAM_V);
    return state_file_size(plan, WEIGHTS) + (plan->train ? moments : 0);
}

static size_t count_checkpoints(const char *out) {
    const Steps steps = list_checkpoints(out, "");
    free(steps.at);
    return steps.count;
}

static const char *adapter_file(State s) { return s == WEIGHTS ? ADAPTER_FILE : state_files[s]; }

// Closes a stream from print_into, and saves what was printed to it.
static void write_printed(FILE *f, Bytes *printed, const char *folder, const char *name) {
    fclose(f);
    write_file(text("%s/%s", folder, name).s, *printed);
    free(printed->at);
}

// The PyTorch class of our own model type. The Makefile turns moe/checkpoint/modeling_train_moe.py into these bytes.
static const unsigned char modeling_source[] = {
#include "modeling.inc"
};

// Writes config.json, and a class for it if transformers has none.
static void write_config_files(const char *folder, TrainerState state, const char *dtype) {
    Bytes printed;
    FILE *f = print_into(&printed);
    config_write(f, &state.plan->config, state.tokenizer, state.options->aux_loss, dtype);
    write_printed(f, &printed, folder, "config.json");
    const Bytes class = {.at = (char *)modeling_source, .size = sizeof modeling_source};
    if (is_own_type(saved_type(&state.plan->config))) write_file(text("%s/" MODELING_FILE, folder).s, class);
}

// Writes all but the tensors: the model's or the adapter's config, the tokenizer's files, and the rest of trainer/.
static void write_descriptions(JsonWriter *checksums, const char *folder, TrainerState state) {
    const Tokenizer *tokenizer = state.tokenizer;
    Bytes printed;
    FILE *f;
    if (state.plan->config.tuning.lora_rank) {
        f = print_into(&printed);
        write_adapter_config(f, state.plan, &state.base->stored, state.base->folder.s);
        write_printed(f, &printed, folder, ADAPTER_CONFIG);
    } else {
        write_config_files(folder, state, "float32");
    }

    if (tokenizer->size)
        write_listed(checksums, folder, tokenizer_files[TOKENIZER_JSON], tokenizer->files[TOKENIZER_JSON]);
    tokenizer_save(tokenizer, folder, TOKENIZER_JSON + 1);
    if (state.first_experts.size && moe_layers(&state.plan->config))
        write_listed(checksums, folder, FIRST_EXPERTS_FILE, state.first_experts);

    f = print_into(&printed);
    write_trainer_state(f, state);
    fclose(f);
    write_listed(checksums, folder, STATE_FILE, printed);
    free(printed.at);
}

// Every rank writes its own part of the tensors. Rank 0 does the rest, once they have all synced theirs to disk.
static void checkpoint_save(Device d, TrainerState state) {
    const char *out = state.options->out;
    const size_t step = state.progress.step;
    const Text folder = partial_path(out, step);
    if (world.rank == 0) {
        check_not_taken(out, state.progress.run_id);
        begin_checkpoint(out, step);
    }
    barrier();

    Bytes sums;
    JsonWriter checksums = {.f = print_into(&sums)};
    for (State s = WEIGHTS; s < NUM_STATES; s++) {
        if (!has_state_file(d.plan, s) || (s != WEIGHTS && !d.plan->train)) continue;
        if (d.plan->config.tuning.lora_rank)
            write_adapters(d, s, &state.base->stored, folder.s, adapter_file(s), &checksums);
        else write_state(d, s, folder.s, state_files[s], &checksums);
    }
    if (world.rank == 0) write_descriptions(&checksums, folder.s, state);
    json_end(&checksums);
    fclose(checksums.f);

    if (world.rank == 0) {
        write_file(text("%s/" CHECKSUM_FILE, folder.s).s, sums);
        publish_checkpoint(out, step);
    }
    free(sums.at);
}

// Refuses weights that are missing or cut short. It is quick, and so comes before the data is tokenized.
static void check_can_open(const char *folder) {
    Archive a = archive_open(text("%s/" WEIGHTS_FILE, folder).s);
    archive_close(&a);
}

static void checkpoint_load(Device d, const Config *stored, const char *folder, bool with_moments) {
    for (State s = WEIGHTS; s < NUM_STATES; s++)
        if (has_state_file(d.plan, s) && (s == WEIGHTS || with_moments))
            read_state(d, s, stored, text("%s/%s", folder, state_files[s]).s);
}
