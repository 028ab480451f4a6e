// Checks a checkpoint against its checksums, and finds the newest one that is undamaged. All ranks call these together.
#pragma once
#include "moe/base/json.h"
#include "moe/checkpoint/checksum.h"
#include "moe/checkpoint/folder.h"
#include "moe/ranks/collectives.h"

#define WEIGHTS_FILE "model.safetensors"
#define ADAPTER_FILE "adapter_model.safetensors" // replaces it under --lora

// Ranks on different machines may see a folder differently for a while, so what rank 0 sees decides for all.
static bool exists_for_rank_0(const char *path) { return on_any_rank(world.rank == 0 && exists(path)); }

static bool has_weights(const char *folder) {
    return exists(text("%s/" WEIGHTS_FILE, folder).s) || exists(text("%s/" WEIGHTS_FILE ".index.json", folder).s);
}

static bool has_adapter(const char *folder) { return exists(text("%s/" ADAPTER_FILE, folder).s); }

// Returns what is wrong with one of the files that checksums.json lists, or NULL. Each rank reads a share of it.
static const char *file_damage(const char *folder, const Json *file) {
    enum { PIECE_SIZE = 1 << 22 };
    if (!is_inside_checkpoint(file->key)) return "is no file of a checkpoint";
    const Text path = text("%s/%s", folder, file->key);
    if (!exists_for_rank_0(path.s)) return "is missing";
    size_t size;
    const int fd = try_open(path.s, &size);
    bool failed = fd < 0;
    char *piece = allocate(min_size(PIECE_SIZE, size), 1);
    uint64_t sum = 0;
    for (size_t offset = world.rank * PIECE_SIZE; offset < size && !failed; offset += world.ranks * PIECE_SIZE) {
        const size_t count = min_size(PIECE_SIZE, size - offset);
        failed = try_read_at(fd, piece, count, offset);
        sum += checksum(piece, count, offset);
    }
    free(piece);
    if (fd >= 0) close(fd);
    if (on_any_rank(failed)) return "cannot be read";
    return equal(checksum_text(sum_count(sum)).s, json_text(file)) ? NULL : "does not match its checksum";
}

// A file that users may edit has no checksum, so this is all that can be checked.
static bool is_broken_json(const char *folder, const char *name) {
    Json *j = json_if_whole(folder, name);
    const bool broken = !j && exists(text("%s/%s", folder, name).s);
    json_free(j);
    return on_any_rank(broken);
}

// Returns what is wrong with a checkpoint, or "". --resume needs its trainer/ folder, and --init does not.
static Text find_damage(const char *folder, bool with_trainer) {
    Text damage = {""};
    if (!exists_for_rank_0(text("%s/.", folder).s)) return text("the folder cannot be opened");
    if (on_any_rank(world.rank == 0 && !has_weights(folder) && !has_adapter(folder)))
        return text("%s is missing", exists(text("%s/adapter_config.json", folder).s) ? ADAPTER_FILE : WEIGHTS_FILE);
    if (!exists_for_rank_0(text("%s/" CHECKSUM_FILE, folder).s))
        return with_trainer ? text(CHECKSUM_FILE " is missing") : damage;
    Json *sums = json_if_whole(folder, CHECKSUM_FILE);
    if (on_any_rank(!json_get(sums, STATE_FILE))) damage = text(CHECKSUM_FILE " is damaged");
    for (const Json *file = json_first(sums); file && !*damage.s; file = file->next) {
        const bool needed = with_trainer || !starts_with(file->key, "trainer/");
        const char *wrong = needed ? file_damage(folder, file) : NULL;
        if (wrong) damage = text("%.200s %s", file->key, wrong);
    }
    if (is_broken_json(folder, "tokenizer_config.json")) damage = text("tokenizer_config.json is not valid JSON");
    if (!with_trainer && is_broken_json(folder, "config.json")) damage = text("config.json is not valid JSON");
    json_free(sums);
    return damage;
}

// Returns the step of the newest undamaged checkpoint in `out`, or SIZE_MAX if the folder has no checkpoints at all.
// It writes a note for each one that it skips.
static size_t newest_intact_checkpoint(const char *out, bool with_trainer, FILE *notes) {
    Steps steps = list_checkpoints(out, "");
    steps.at = broadcast_array(steps.at, &steps.count, sizeof *steps.at);
    size_t found = SIZE_MAX;
    Text first_damage = {""};
    for (size_t i = 0; i < steps.count && found == SIZE_MAX; i++) {
        const Text folder = checkpoint_path(out, steps.at[i]);
        const Text damage = find_damage(folder.s, with_trainer);
        if (*damage.s) say(notes, "skipped     %s: %s", folder.s, damage.s);
        else found = steps.at[i];
        if (i == 0) first_damage = text("in %s, %s", folder.s, damage.s);
    }
    if (steps.count && found == SIZE_MAX)
        die("%s has no whole checkpoint: %s; restore it from a copy, or start a new run", out, first_damage.s);
    free(steps.at);
    return found;
}
