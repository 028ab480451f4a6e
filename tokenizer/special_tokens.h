// The tokens that a text starts and stops on. A model's folder states them in up to five files, and transformers 4 and
// 5 do not heed the same ones. These functions read them all, and restate them so that both versions agree with us.
#pragma once
#include "moe/base/flags.h"
#include "tokenizer/bpe_file.h"

// A config.json may give a list of ids where one would expect a single id, as for eos_token_id.
typedef struct {
    size_t at[32], count;
} FewIds;

static inline FewIds one_id(size_t id) { return (FewIds){.at = {id}, .count = 1}; }

static inline void append_id(FewIds *ids, size_t id) {
    if (ids->count == LENGTH(ids->at))
        die("the model starts or stops on over %zu tokens; shorten its eos_token_id, or its tokenizer's post_processor",
            LENGTH(ids->at));
    ids->at[ids->count++] = id;
}

// Appends those of `more` that are not there yet.
static inline void merge_ids(FewIds *ids, FewIds more) {
    for (size_t i = 0; i < more.count; i++) {
        bool known = false;
        for (size_t j = 0; j < ids->count; j++) known |= ids->at[j] == more.at[i];
        if (!known) append_id(ids, more.at[i]);
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// Reading. `file` is tokenizer.json, and `config` is tokenizer_config.json or NULL.

// Reads an id or a list of ids. Anything else gives none.
static inline FewIds few_ids(const Json *j) {
    if (json_count(j) != SIZE_MAX) return one_id(json_count(j));
    FewIds ids = {.count = 0};
    for (const Json *id = json_first(j); id; id = id->next)
        if (json_count(id) != SIZE_MAX) append_id(&ids, json_count(id));
    return ids;
}

// Returns the id of the token that tokenizer.json spells so, or SIZE_MAX.
static inline size_t id_of_name(const Json *file, const char *name) {
    if (!*name) return SIZE_MAX;
    const Json *added = json_get(file, "added_tokens");
    for (const Json *t = json_first(added); t; t = t->next)
        if (equal(json_text(json_get(t, "content")), name)) return json_count(json_get(t, "id"));
    return json_count(json_get(json_get(json_get(file, "model"), "vocab"), name));
}

// Returns the name of the added token with this id, or "".
static inline const char *added_name(const Json *file, size_t id) {
    for (const Json *t = json_first(json_get(file, "added_tokens")); t; t = t->next)
        if (json_count(json_get(t, "id")) == id) return json_text(json_get(t, "content"));
    return "";
}

// Returns the name of the token with a role such as "eos_token", or "". `map` is special_tokens_map.json or NULL.
// transformers lets it override a config that is too old to have an added_tokens_decoder.
static inline const char *token_in_role(const Json *config, const Json *map, const char *role) {
    const bool overridden = json_get(map, role) && !json_get(config, "added_tokens_decoder");
    const Json *token = json_get(overridden ? map : config, role);
    return json_text(json_first(token) ? json_get(token, "content") : token);
}

// Returns the name of the token that separates documents, or "". A chat model's eos_token ends a turn and not a
// document, so the two usual names are tried before it.
static inline const char *end_of_text_name(const Json *file, const char *eos_token) {
    const char *const names[] = {END_OF_TEXT_NAME, "<|end_of_text|>", eos_token, "</s>", "<eos>"};
    for (size_t i = 0; i < LENGTH(names); i++)
        if (id_of_name(file, names[i]) != SIZE_MAX) return names[i];
    return "";
}

// Returns the special tokens, such as Llama's <|begin_of_text|>, that the post_processor puts before a text.
static inline FewIds post_processor_prefix(const Json *file) {
    FewIds prefix = {.count = 0};
    for (const Json *step = first_step(json_get(file, "post_processor"), "processors"); step; step = next_step(step)) {
        merge_ids(&prefix, few_ids(json_get(step, "cls"))); // RoBERTa's and BERT's step has a [name, id] here
        const Json *part = json_first(json_get(step, "single"));
        for (; json_get(part, "SpecialToken"); part = part->next) {
            const char *name = json_text(json_get(json_get(part, "SpecialToken"), "id"));
            const FewIds ids = few_ids(json_get(json_get(json_get(step, "special_tokens"), name), "ids"));
            for (size_t i = 0; i < ids.count; i++) append_id(&prefix, ids.at[i]);
        }
    }
    return prefix;
}

// Under a few tokenizer classes, transformers 4 replaces the post_processor by what add_bos_token says. DeepSeekMoE's
// tokenizer gets its BOS in this way. Version 5 ignores that key, but never writes it, so a file that has it was made
// for version 4.
static inline bool heeds_add_bos_token(const Json *config) {
    static const char *const classes[] = {"LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer", "CohereTokenizer",
                                          "GPTNeoXTokenizer"};
    for (size_t i = 0; i < LENGTH(classes); i++)
        if (starts_with(json_text(json_get(config, "tokenizer_class")), classes[i]))
            return json_get(config, "add_bos_token") != NULL;
    return false;
}

// ---------------------------------------------------------------------------------------------------------------------
// Writing

// The key is written even when there is no such token, since transformers would otherwise assume another model's id.
static inline void write_token_ids(JsonWriter *w, const char *key, FewIds ids) {
    fputs(ids.count > 1 ? "[" : ids.count ? "" : "null", json_key(w, key));
    for (size_t i = 0; i < ids.count; i++) fprintf(w->f, "%s%zu", i ? ", " : "", ids.at[i]);
    if (ids.count > 1) fputc(']', w->f);
}

// Ends a file from print_into with the keys of its old version, except those in `left_out`, which is as "a|b|c".
static inline void finish_with_old_keys(JsonWriter *w, const Json *old, const char *left_out) {
    for (const Json *j = json_first(old); j; j = j->next)
        if (choice_index(left_out, j->key) < 0) json_write(json_key(w, j->key), j);
    json_end(w);
    fclose(w->f);
}

// Returns tokenizer.json with a post_processor that puts `prefix`, which is one token or none, before each text.
static inline Bytes with_prefix(const Json *file, FewIds prefix, const char *name) {
    Bytes printed;
    JsonWriter w = {.f = print_into(&printed)};
    FILE *f = json_key(&w, "post_processor");
    if (prefix.count) {
        const char *bos = "{\"SpecialToken\": {\"id\": \"bos\", \"type_id\": 0}}";
        const char *a = "{\"Sequence\": {\"id\": \"A\", \"type_id\": 0}}";
        const char *b = "{\"Sequence\": {\"id\": \"B\", \"type_id\": 1}}";
        fprintf(f, "{\"type\": \"TemplateProcessing\", \"single\": [%s, %s], ", bos, a);
        fprintf(f, "\"pair\": [%s, %s, %s, %s], ", bos, a, bos, b);
        fprintf(f, "\"special_tokens\": {\"bos\": {\"id\": \"bos\", \"ids\": [%zu], \"tokens\": [", prefix.at[0]);
        json_write_string(f, name);
        fputs("]}}}", f);
    } else {
        fputs("null", f);
    }
    finish_with_old_keys(&w, file, "post_processor");
    return printed;
}
