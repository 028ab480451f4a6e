// transformers takes the name of a model on the Hugging Face hub wherever it takes a path. We download nothing, so we
// answer such a name with the command that does.
#pragma once
#include "moe/base/files.h"

// A name is "model" or "owner/model".
static inline bool may_be_hub_name(const char *path) {
    const char *letters = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_-.";
    const char *model = name_in_folder(path);
    const bool has_one_owner = model == path || path + strspn(path, letters) + 1 == model;
    const bool is_plain_word = *model && !model[strspn(model, letters)];
    return has_one_owner && is_plain_word && !strchr("/.-", *path) && !ends_with(path, ".json");
}

// `which_files` is the part of the command that chooses them. The command makes a folder of the same name, so the
// user's command line then works as it is.
static inline void refuse_hub_name(const char *flag, const char *path, const char *which_files) {
    if (exists(path) || !may_be_hub_name(path)) return;
    const char *owner = strchr(path, '/') ? "" : "OWNER/";
    die("%s %s does not exist; check the path, or if it names a model on the Hugging Face hub, download that with "
        "`hf download %s%s --local-dir %s%s` (hf comes with `pip install huggingface_hub`)",
        flag, path, owner, path, path, which_files);
}
