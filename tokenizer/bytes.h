// The byte tokenizer: ids 0 to 255 are bytes, and 256 ends a text. Also the tokenizer files that travel with a model.
#pragma once
#include "../moe/json.h"

enum { END_OF_TEXT = 256, BYTE_VOCAB = 257 };
#define END_OF_TEXT_NAME "<|endoftext|>"

static const char *const tokenizer_files[] = {"tokenizer.json", "tokenizer_config.json"};

typedef struct {
    enum { NO_TOKENIZER, BYTE_TOKENIZER, OTHER_TOKENIZER } kind; // another is only carried into checkpoints
    Bytes files[LENGTH(tokenizer_files)];
    size_t bos, eos; // for config.json; SIZE_MAX if there is none
} Tokenizer;

// Takes one token from the `left` > 0 bytes at s, and returns how many it used. As in Hugging Face's tokenizers, text
// that spells out the end-of-text token is that token.
static size_t encode_token(int *token, const char *s, size_t left) {
    size_t length = strlen(END_OF_TEXT_NAME);
    bool special = *s == '<' && left >= length && memcmp(s, END_OF_TEXT_NAME, length) == 0;
    *token = special ? END_OF_TEXT : (unsigned char)*s;
    return special ? length : 1;
}

// ---------------------------------------------------------------------------------------------------------------------
// As Hugging Face files: a byte-level BPE with no merges

// Byte-level vocabularies spell a printable byte as itself, and the other 68, in order, from U+0100.
static Text byte_name(uint32_t byte) {
    Text name = {""};
    bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    utf8_encode(name.s, printable ? byte : 0x100 + (byte <= 0x20 ? byte : byte == 0xAD ? 67 : byte - 0x7F + 33));
    return name;
}

static Tokenizer byte_tokenizer(void) {
    Tokenizer t = {BYTE_TOKENIZER, {{0}}, END_OF_TEXT, END_OF_TEXT};
    const char *byte_level =
        "{\"type\": \"ByteLevel\", \"add_prefix_space\": false, \"trim_offsets\": false, \"use_regex\": true}";
    JsonWriter w = {print_into(&t.files[0]), 0};
    json_put_string(&w, "version", "1.0");
    fputs("null", json_key(&w, "normalizer"));
    fputs(byte_level, json_key(&w, "pre_tokenizer"));
    fputs("null", json_key(&w, "post_processor"));
    fputs(byte_level, json_key(&w, "decoder"));
    fprintf(json_key(&w, "added_tokens"),
            "[{\"id\": %d, \"content\": \"%s\", \"special\": true, \"single_word\": false, \"lstrip\": false, "
            "\"rstrip\": false, \"normalized\": false}]",
            END_OF_TEXT, END_OF_TEXT_NAME);
    fputs("{\"type\": \"BPE\", \"merges\": [], \"vocab\": {", json_key(&w, "model"));
    for (uint32_t byte = 0; byte < 256; byte++) {
        json_write_string(w.f, byte_name(byte).s);
        fprintf(w.f, ": %u, ", (unsigned)byte);
    }
    fprintf(w.f, "\"%s\": %d}}", END_OF_TEXT_NAME, END_OF_TEXT);
    json_end(&w);
    fclose(w.f);

    w = (JsonWriter){print_into(&t.files[1]), 0};
    json_put_string(&w, "tokenizer_class", "PreTrainedTokenizerFast"); // or transformers substitutes the family's own
    json_put_string(&w, "bos_token", END_OF_TEXT_NAME);
    json_put_string(&w, "eos_token", END_OF_TEXT_NAME);
    json_put_bool(&w, "clean_up_tokenization_spaces", false);
    json_end(&w);
    fclose(w.f);
    return t;
}

// By content, since transformers lays the file out afresh when it saves a model again.
static bool is_byte_tokenizer(const Json *file) {
    const Json *model = json_get(file, "model"), *vocab = json_get(model, "vocab"), *merges = json_get(model, "merges");
    const Json *added = json_get(file, "added_tokens"), *pre = json_get(file, "pre_tokenizer");
    const Json *prefix = json_get(pre, "add_prefix_space");
    if (!merges || merges->first || json_get(file, "normalizer") || !prefix || prefix->number) return false;
    if (!added || !added->first || added->first->next || json_count(json_get(added->first, "id")) != END_OF_TEXT)
        return false;
    for (uint32_t byte = 0; byte < 256; byte++)
        if (json_count(json_get(vocab, byte_name(byte).s)) != byte) return false;
    return equal(json_text(json_get(added->first, "content")), END_OF_TEXT_NAME);
}

// The tokenizer in a model's folder, whose config.json is `config`.
static Tokenizer tokenizer_read(const char *folder, const Json *config) {
    Tokenizer t = {NO_TOKENIZER,
                   {{0}},
                   json_count(json_get(config, "bos_token_id")),
                   json_count(json_get(config, "eos_token_id"))};
    if (!exists(text("%s/%s", folder, tokenizer_files[0]).s)) return t;
    Json *file = json_read(text("%s/%s", folder, tokenizer_files[0]).s);
    bool bytes = is_byte_tokenizer(file);
    json_free(file);
    if (bytes) return byte_tokenizer();
    t.kind = OTHER_TOKENIZER;
    for (size_t i = 0; i < LENGTH(tokenizer_files); i++) {
        Text path = text("%s/%s", folder, tokenizer_files[i]);
        if (exists(path.s)) t.files[i] = read_file(path.s);
    }
    return t;
}

static void tokenizer_free(Tokenizer *t) {
    for (size_t i = 0; i < LENGTH(tokenizer_files); i++) free(t->files[i].at);
}
