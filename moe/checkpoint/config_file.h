// Reads the values of a config.json's keys, with messages that name the file and the key.
#pragma once
#include "moe/base/json.h"

typedef struct {
    const Json *json;
    const char *path;
    const char *family; // the family to read it as, if its model type leaves a choice; or NULL
} ConfigFile;

#define REQUIRED SIZE_MAX

static size_t config_count(ConfigFile f, const char *key, size_t otherwise) {
    const Json *value = json_get(f.json, key);
    if (!value && otherwise == REQUIRED) die("%s has no \"%s\"; add it", f.path, key);
    if (value && json_count(value) > INT32_MAX)
        die("%s: \"%s\" must be a whole number below 2^31; mend it", f.path, key);
    return value ? json_count(value) : otherwise;
}

static size_t config_size(ConfigFile f, const char *key, size_t otherwise) {
    size_t size = config_count(f, key, otherwise);
    if (!size) die("%s: \"%s\" is 0; give a size", f.path, key);
    return size;
}

static double config_number(ConfigFile f, const char *key, double otherwise) {
    const Json *value = json_get(f.json, key);
    if (value &&
        ((value->type != JSON_NUMBER && value->type != JSON_BOOL) || !isfinite(value->number) || value->number < 0))
        die("%s: \"%s\" must be true, false or a number that is not negative, without quotes; mend it", f.path, key);
    return value ? value->number : otherwise;
}

// json_get takes null for absent. But transformers gives an absent key its default, and keeps null as Python's None.
static bool is_null(ConfigFile f, const char *key) {
    for (const Json *j = json_first(f.json); j && j->key; j = j->next)
        if (equal(j->key, key)) return !json_get(f.json, key);
    return false;
}

static bool config_switch(ConfigFile f, const char *key, bool otherwise) {
    return !is_null(f, key) && config_number(f, key, otherwise) != 0;
}

static void refuse_key(ConfigFile f, const char *key, const char *what) {
    die("%s: \"%s\" asks for %s, which train_moe does not compute; use a model without it", f.path, key, what);
}
