// A Hugging Face tokenizer: its encoder, its special ids, and its files, which are copied into every checkpoint.
#pragma once
#include "tokenizer/bpe_file.h"
#include "tokenizer/hub.h"
#include "tokenizer/special_tokens.h"

// The enum names the first seven files. The others are only copied.
enum {
    TOKENIZER_JSON,
    TOKENIZER_CONFIG,
    SENTENCEPIECE,
    VOCAB_JSON,
    GENERATION_CONFIG,
    SPECIAL_TOKENS_MAP,
    CHAT_TEMPLATE
};
static const char *const tokenizer_files[] = {
    "tokenizer.json",         "tokenizer_config.json",   "tokenizer.model",     "vocab.json",
    "generation_config.json", "special_tokens_map.json", "chat_template.jinja", "merges.txt",
    "added_tokens.json",      "chat_template.json"};

// A tokenizer with several chat templates keeps all but its default one in this folder.
#define CHAT_TEMPLATES "additional_chat_templates"

typedef struct {
    char *path; // from the tokenizer's folder, as in additional_chat_templates/tool_use.jinja
    Bytes content;
} ChatTemplate;

typedef struct {
    Bytes files[LENGTH(tokenizer_files)]; // their contents; `at` is NULL for a file that it does not have
    Bpe *bpe;                             // NULL if there is no tokenizer.json, or we cannot encode with it
    Text feature;                         // the reason why bpe is NULL
    Text path;                            // "" for our own byte tokenizer
    size_t size;                          // of its vocabulary, or 0 without a tokenizer.json
    uint64_t vocabulary;                  // see vocabulary_digest
    FewIds bos, eos, pad;                 // for config.json and generation_config.json
    FewIds end_of_text;                   // one id, or none
    FewIds prefix;                        // the ids that transformers puts before a prompt
    size_t added;                         // how many of its ids are added tokens
    ARRAY_OF(ChatTemplate) templates;     // the files in CHAT_TEMPLATES
} Tokenizer;

static inline bool has_tokenizer(const Tokenizer *t) {
    return t->files[TOKENIZER_JSON].at || t->files[SENTENCEPIECE].at || t->files[VOCAB_JSON].at;
}

// Returns the id that ends a document, or SIZE_MAX. Without a tokenizer.json, only a model's eos_token_id tells it.
static inline size_t document_end(const Tokenizer *t) {
    return t->end_of_text.count ? t->end_of_text.at[0] : t->eos.count ? t->eos.at[0] : SIZE_MAX;
}

// Appends the ids that start a document or a prompt.
static inline void append_prefix(Ids *ids, const Tokenizer *t) {
    for (size_t i = 0; i < t->prefix.count; i++) PUSH(*ids, (uint32_t)t->prefix.at[i]);
}

static inline bool is_tokenizer_file(const char *name) {
    for (size_t i = 0; i < LENGTH(tokenizer_files); i++)
        if (equal(name, tokenizer_files[i])) return true;
    return false;
}

static inline void tokenizer_free(Tokenizer *t) {
    for (size_t i = 0; i < LENGTH(tokenizer_files); i++) free(t->files[i].at);
    for (size_t i = 0; i < t->templates.count; i++) {
        free(t->templates.at[i].path);
        free(t->templates.at[i].content.at);
    }
    free(t->templates.at);
    bpe_free(t->bpe);
}

// moe_data can encode text with any other tokenizer, if that has a token to end each document with.
static inline void check_can_encode(const Tokenizer *t) {
    if (t->size && !t->eos.count)
        die("%s has no " END_OF_TEXT_NAME " token; name another as the eos_token of a tokenizer_config.json beside it",
            t->path.s);
}

// ---------------------------------------------------------------------------------------------------------------------
// The files that we restate

static inline void replace_file(Tokenizer *t, size_t which, Bytes content) {
    free(t->files[which].at);
    t->files[which] = content;
}

// Parses one of the files, or returns NULL if it is missing or damaged.
static inline Json *parse_if_whole(const Tokenizer *t, size_t which) {
    Text why;
    return t->files[which].at ? json_try_parse(t->files[which], &why) : NULL;
}

// Returns the tokenizer_config.json that we save, given the one that came with the tokenizer, or NULL.
// Its class is always PreTrainedTokenizerFast, because under any other class transformers replaces the pipeline in
// tokenizer.json with that of the model's family. So the file must state what such a class would have implied.
static inline Bytes tokenizer_config(const Tokenizer *t, const Json *old, const char *bos_token,
                                     const char *eos_token) {
    Bytes file;
    JsonWriter w = {.f = print_into(&file)};
    json_put_string(&w, "tokenizer_class", "PreTrainedTokenizerFast");
    // Without this, transformers 4 also makes token_type_ids, which generate() refuses.
    fputs("[\"input_ids\", \"attention_mask\"]", json_key(&w, "model_input_names"));
    if (*bos_token) json_put_string(&w, "bos_token", bos_token);
    if (*eos_token) json_put_string(&w, "eos_token", eos_token);
    if (json_get(old, "add_bos_token")) json_put_bool(&w, "add_bos_token", t->prefix.count > 0);
    if (!old) json_put_bool(&w, "clean_up_tokenization_spaces", false);
    const char *restated = "tokenizer_class|auto_map|model_input_names|bos_token|eos_token|add_bos_token";
    // With these two, transformers would split text otherwise than our encoder, which follows tokenizer.json alone.
    finish_with_old_keys(&w, old, t->bpe ? text("%s|add_prefix_space|split_special_tokens", restated).s : restated);
    return file;
}

// Takes the ids that a model's config.json or generation_config.json states. Its stops come before those known so far.
static inline void take_token_ids(Tokenizer *t, const Json *config) {
    const FewIds bos = few_ids(json_get(config, "bos_token_id"));
    const FewIds pad = few_ids(json_get(config, "pad_token_id"));
    FewIds eos = few_ids(json_get(config, "eos_token_id"));
    merge_ids(&eos, t->eos);
    t->eos = eos;
    if (bos.count && !t->prefix.count) t->bos = bos;
    if (pad.count) t->pad = pad;
}

// A model that we train on stops wherever it did before, and also at end-of-text. generate() reads config.json only
// if there is no generation_config.json, so both get the same ids.
static inline void adopt_model_ids(Tokenizer *t, const Json *model_config) {
    take_token_ids(t, model_config);
    Json *old = parse_if_whole(t, GENERATION_CONFIG);
    if (!old) return; // transformers also ignores a damaged one
    take_token_ids(t, old);

    Bytes file;
    JsonWriter w = {.f = print_into(&file)};
    write_token_ids(&w, "bos_token_id", t->bos);
    write_token_ids(&w, "eos_token_id", t->eos);
    write_token_ids(&w, "pad_token_id", t->pad);
    finish_with_old_keys(&w, old, "bos_token_id|eos_token_id|pad_token_id");
    replace_file(t, GENERATION_CONFIG, file);
    json_free(old);
}

// ---------------------------------------------------------------------------------------------------------------------
// Reading

static inline Words added_names(const Json *file) {
    const Json *added = json_get(file, "added_tokens");
    Words names = {0};
    for (const Json *t = json_first(added); t; t = t->next)
        add_word(&names, json_text(json_get(t, "content")), strlen(json_text(json_get(t, "content"))));
    return names;
}

// transformers also honours added tokens that only tokenizer_config.json lists. This appends those to the parsed
// tokenizer.json, so that the rest of the code has one list to read.
static inline void take_added_tokens(Json *file, const Json *config) {
    const Json *listed = json_get(config, "added_tokens_decoder");
    Json *added = (Json *)json_get(file, "added_tokens");
    if (!listed || !added || added->type != JSON_ARRAY) return;
    Words known = added_names(file);
    Json **end = &added->first;
    for (const Json *token = listed->first; token && token->key; token = token->next) {
        const char *name = json_text(json_get(token, "content"));
        size_t before = known.count;
        add_word(&known, name, strlen(name));
        if (!*name || known.count == before) continue;
        while (*end) end = &(*end)->next;
        Bytes printed;
        FILE *f = print_into(&printed);
        fprintf(f, "{\"id\": %llu", strtoull(token->key, NULL, 10));
        for (const Json *j = token->first; j && j->key; j = j->next) {
            fputs(", ", f);
            json_write_string(f, j->key);
            fputs(": ", f);
            json_write(f, j);
        }
        fputc('}', f);
        fclose(f);
        *end = json_parse(printed, tokenizer_files[TOKENIZER_CONFIG]);
        free(printed.at);
    }
    words_free(&known);
}

// Hashes what each id means, whatever the order and formatting of the file. Added tokens are left out, because a chat
// model may differ in those from its base model.
static inline uint64_t vocabulary_digest(const Json *file) {
    const Json *vocab = json_get(json_get(file, "model"), "vocab");
    Words others = added_names(file);
    uint64_t digest = 0, place = 0;
    for (const Json *t = json_first(vocab); t; t = t->next, place++) {
        const char *name = t->key ? t->key : json_text(t->first);
        if (!find_word(&others, name, strlen(name))) digest += random_key(t->key ? json_count(t) : place, name);
    }
    words_free(&others);
    return digest;
}

// Sets `prefix`. Under the class that we save, only the post_processor counts, so that is replaced if add_bos_token
// overruled it.
static inline void find_prefix(Tokenizer *t, const Json *file, const Json *config, const char *bos_token) {
    t->prefix = post_processor_prefix(file);
    for (size_t i = 0; i < t->prefix.count; i++)
        if (t->prefix.at[i] >= t->size)
            die("%s: its post_processor adds the id %zu, which no token has; copy the file again", t->path.s,
                t->prefix.at[i]);
    if (!heeds_add_bos_token(config)) return;

    const size_t bos = id_of_name(file, bos_token);
    const bool adds_bos = is_set(json_get(config, "add_bos_token"));
    if (adds_bos && bos == SIZE_MAX) return;
    if (adds_bos ? t->prefix.count == 1 && t->prefix.at[0] == bos : !t->prefix.count) return;
    t->prefix = adds_bos ? one_id(bos) : (FewIds){.count = 0};
    Json *original = json_parse(t->files[TOKENIZER_JSON], t->path.s); // `file` has the config's added tokens too
    replace_file(t, TOKENIZER_JSON, with_prefix(original, t->prefix, bos_token));
    json_free(original);
}

// Sets the special ids, and states them in tokenizer_config.json. Returns the id of end-of-text, or SIZE_MAX.
static inline size_t find_special_ids(Tokenizer *t, const Json *file, const Json *config) {
    Json *map = parse_if_whole(t, SPECIAL_TOKENS_MAP);
    const char *bos_token = token_in_role(config, map, "bos_token");
    const char *eos_token = token_in_role(config, map, "eos_token");
    const char *end_name = end_of_text_name(file, eos_token);
    const size_t end = id_of_name(file, end_name);
    find_prefix(t, file, config, bos_token);

    // A document follows the prefix, or else the end of the document before it.
    if (t->prefix.count) t->bos = one_id(t->prefix.at[0]);
    else if (end != SIZE_MAX) t->bos = one_id(end);
    if (id_of_name(file, eos_token) != SIZE_MAX) t->eos = one_id(id_of_name(file, eos_token));
    if (end != SIZE_MAX) t->end_of_text = one_id(end);
    merge_ids(&t->eos, t->end_of_text);

    // A config may leave these two to its class, as GPT-2's does.
    if (!*bos_token && t->bos.count && (t->prefix.count || !*eos_token)) bos_token = added_name(file, t->bos.at[0]);
    if (!*eos_token) eos_token = end_name;
    replace_file(t, TOKENIZER_CONFIG, tokenizer_config(t, config, bos_token, eos_token));
    json_free(map);
    return end;
}

// Fills in the other fields from the files.
static inline void parse_tokenizer(Tokenizer *t, const char *folder) {
    const Bytes config_file = t->files[TOKENIZER_CONFIG];
    Json *file = json_parse(t->files[TOKENIZER_JSON], t->path.s);
    Json *config =
        config_file.at ? json_parse(config_file, text("%s/%s", folder, tokenizer_files[TOKENIZER_CONFIG]).s) : NULL;
    take_added_tokens(file, config);
    t->size = count_token_ids(file, t->path.s);
    for (const Json *token = json_first(json_get(file, "added_tokens")); token; token = token->next) t->added++;
    t->vocabulary = vocabulary_digest(file);
    t->bpe = bpe_read(file, t->path.s, &t->feature);
    const size_t end = find_special_ids(t, file, config);
    if (t->bpe && end != SIZE_MAX) t->bpe->end_of_text = (uint32_t)end;
    if (t->bpe && end == SIZE_MAX) {
        bpe_free(t->bpe);
        t->bpe = NULL;
        t->feature = text("no " END_OF_TEXT_NAME " token, nor an eos_token in a tokenizer_config.json beside it");
    }
    json_free(file);
    json_free(config);
}

// The default tokenizer has the 256 bytes and end-of-text, and no merges.
static inline Tokenizer byte_tokenizer(void) {
    Bpe *bpe = with_end_of_text(bpe_of_bytes());
    Tokenizer t = {.files[TOKENIZER_JSON] = bpe_write(bpe)};
    bpe_free(bpe);
    parse_tokenizer(&t, "");
    return t;
}

static inline void read_chat_templates(Tokenizer *t, const char *folder) {
    const Names names = list_folder(text("%s/" CHAT_TEMPLATES, folder).s);
    for (size_t i = 0; i < names.count; i++) {
        if (names.at[i][0] == '.' || !ends_with(names.at[i], ".jinja")) continue;
        const Text path = text(CHAT_TEMPLATES "/%s", names.at[i]);
        const Bytes content = read_file(text("%s/%s", folder, path.s).s);
        PUSH(t->templates, (ChatTemplate){.path = copy_string(path.s), .content = content});
    }
    names_free(names);
}

// Reads whichever tokenizer files a model's folder has, which may be none.
static inline Tokenizer tokenizer_in(const char *folder) {
    Tokenizer t = {.path = text("%s/%s", folder, tokenizer_files[TOKENIZER_JSON])};
    for (size_t i = 0; i < LENGTH(tokenizer_files); i++) {
        Text path = text("%s/%s", folder, tokenizer_files[i]);
        if (exists(path.s)) t.files[i] = read_file(path.s);
    }
    read_chat_templates(&t, folder);
    if (t.files[TOKENIZER_JSON].at) {
        parse_tokenizer(&t, folder);
    } else {
        size_t other = t.files[VOCAB_JSON].at ? VOCAB_JSON : SENTENCEPIECE;
        t.path = text("%s", folder);
        t.feature = text("no tokenizer.json, only a %s", tokenizer_files[other]);
    }
    return t;
}

// Reads what --tokenizer names: a model's folder, a run's folder, or a file. If the file is called tokenizer.json, the
// tokenizer files beside it are read too.
static inline Tokenizer tokenizer_at(const char *path) {
    refuse_hub_name("--tokenizer", path, " --include '*.j*'"); // the .json and .jinja files
    Text folder = is_folder(path) ? text("%s", path) : folder_of(path);
    if (is_folder(path) && exists(text("%s/latest/%s", path, tokenizer_files[TOKENIZER_JSON]).s))
        folder = text("%s/latest", path);
    bool usual = is_folder(path) || (exists(path) && equal(name_in_folder(path), tokenizer_files[TOKENIZER_JSON]));
    Tokenizer t = usual ? tokenizer_in(folder.s)
                        : (Tokenizer){.files[TOKENIZER_JSON] = read_file(path), .path = text("%s", path)};
    if (!usual) parse_tokenizer(&t, folder.s);
    if (!t.size) die("--tokenizer %s has no tokenizer.json; download one, or make one with `moe_tokenize train`", path);
    replace_file(&t, GENERATION_CONFIG, (Bytes){0}); // it describes a model, and only the tokenizer was asked for
    return t;
}

// Writes the tokenizer's files, starting at index `first_file` of tokenizer_files.
static inline void tokenizer_save(const Tokenizer *t, const char *folder, size_t first_file) {
    for (size_t i = first_file; i < LENGTH(tokenizer_files); i++)
        if (t->files[i].at) write_file(text("%s/%s", folder, tokenizer_files[i]).s, t->files[i]);
    if (!t->templates.count) return;
    const Text templates = text("%s/" CHAT_TEMPLATES, folder);
    make_folders(templates.s);
    for (size_t i = 0; i < t->templates.count; i++)
        write_file(text("%s/%s", folder, t->templates.at[i].path).s, t->templates.at[i].content);
    sync_folder(templates.s);
}
