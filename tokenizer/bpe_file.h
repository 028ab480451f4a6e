// Reads and writes tokenizer.json, the format of Hugging Face's tokenizers library. If a file has a feature that we
// could not encode exactly, the reader names that feature instead of guessing.
#pragma once
#include "moe/base/json.h"
#include "tokenizer/bpe.h"

enum { MAX_TOKEN_ID = 1 << 24, MAX_ADDED_TOKENS = 1 << 17, MAX_ADDED_BYTES = 1024 };

// A byte-level vocabulary spells each byte as one printable Unicode letter, as GPT-2's bytes_to_unicode does. A byte
// that is printable in Latin-1 stands for itself, and the other 68 take the code points from U+0100 on, in order.
static uint32_t letter_of_byte(uint32_t byte) {
    bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    return printable ? byte : 0x100 + (byte <= 0x20 ? byte : byte == 0xAD ? 67 : byte - 0x7F + 33);
}

// Turns letters back into at most `size` bytes. Returns their number, or SIZE_MAX if a letter stands for no byte.
static size_t bytes_of_letters(char *out, const char *s, size_t size) {
    size_t count = 0;
    for (size_t at = 0; at < size; count++) {
        uint32_t code;
        at += max_size(utf8_decode(&code, s + at, size - at), 1);
        uint32_t byte = code < 0x100 ? code : code <= 0x120 ? code - 0x100 : code == 0x143 ? 0xAD : code - 0x121 + 0x7F;
        if (byte > 0xFF || letter_of_byte(byte) != code) return SIZE_MAX;
        out[count] = (char)byte;
    }
    return count;
}

// ---------------------------------------------------------------------------------------------------------------------
// Checking that we can encode with it
//
// The functions here that return a Text return the feature that we lack, or "" if there is none.

// Whether a field is there, and is true, a number other than 0, or a string that is not empty.
static bool is_set(const Json *j) { return j && (j->number != 0 || (j->type == JSON_STRING && *j->string)); }
static const char *type_of(const Json *j) { return json_text(json_get(j, "type")); }

// A stage of the library's pipeline is either one step, or a Sequence that has its steps under the key `list`.
static const Json *first_step(const Json *stage, const char *list) {
    return equal(type_of(stage), "Sequence") && json_get(stage, list) ? json_get(stage, list)->first : stage;
}

// A step that has a key is in no list, and so is its stage's only one.
static const Json *next_step(const Json *step) { return step->key ? NULL : step->next; }

static Text read_pattern(Split *split, const Json *step) {
    static const char *const patterns[] = {
        [GPT2_SPLIT] = GPT2_PATTERN, [LLAMA3_SPLIT] = LLAMA3_PATTERN("{1,3}"), [QWEN_SPLIT] = LLAMA3_PATTERN("")};
    const char *pattern = json_text(json_get(json_get(step, "pattern"), "Regex"));
    const char *behavior = json_text(json_get(step, "behavior"));
    bool keeps_matches =
        equal(behavior, "Isolated") || (equal(behavior, "Removed") && is_set(json_get(step, "invert")));
    for (*split = 0; *split < LENGTH(patterns); ++*split)
        if (patterns[*split] && equal(pattern, patterns[*split]))
            return keeps_matches ? (Text){""} : text("a Split pre_tokenizer with the behavior \"%.40s\"", behavior);
    return text("a Split pre_tokenizer whose pattern is not GPT-2's, Llama-3's or Qwen's");
}

// We know three forms of pre_tokenizer: ByteLevel alone, after Digits, and after a Split.
static Text read_split(Split *split, const Json *file) {
    const Json *first = first_step(json_get(file, "pre_tokenizer"), "pretokenizers");
    if (!first || !*type_of(first)) return text("no ByteLevel pre_tokenizer");
    const Json *last = next_step(first) ? next_step(first) : first;
    if (!equal(type_of(last), "ByteLevel") || next_step(last))
        return text("a %.40s pre_tokenizer%s", type_of(first), last != first ? " and others after it" : "");
    if (is_set(json_get(last, "add_prefix_space"))) return text("add_prefix_space");

    bool regex = !json_get(last, "use_regex") || is_set(json_get(last, "use_regex"));
    *split = first == last ? GPT2_SPLIT : SMOLLM2_SPLIT;
    if (regex && (first == last || (equal(type_of(first), "Digits") && is_set(json_get(first, "individual_digits")))))
        return (Text){""};
    if (!regex && equal(type_of(first), "Split")) return read_pattern(split, first);
    return text("a %.40s pre_tokenizer with use_regex %s", type_of(first), regex ? "true" : "false");
}

static Text other_features(const Json *file) {
    static const char *const of_model[] = {"byte_fallback", "dropout", "continuing_subword_prefix",
                                           "end_of_word_suffix"};
    static const char *const of_added[] = {"single_word", "lstrip", "rstrip"};
    const Json *model = json_get(file, "model"), *added = json_get(file, "added_tokens");
    if (*type_of(model) ? !equal(type_of(model), "BPE") : !json_get(model, "merges"))
        return text("a %.40s model", *type_of(model) ? type_of(model) : "non-BPE");
    for (size_t i = 0; i < LENGTH(of_model); i++)
        if (is_set(json_get(model, of_model[i]))) return text("%s", of_model[i]);
    for (const Json *token = json_first(added); token; token = token->next)
        for (size_t i = 0; i < LENGTH(of_added); i++)
            if (is_set(json_get(token, of_added[i]))) return text("an added token with %s", of_added[i]);
    for (const Json *n = first_step(json_get(file, "normalizer"), "normalizers"); n; n = next_step(n))
        if (!equal(type_of(n), "NFC")) return text("a %.40s normalizer", type_of(n));
    return (Text){""};
}

// ---------------------------------------------------------------------------------------------------------------------
// Reading

static uint32_t read_id(const Json *id, const char *path) {
    if (json_count(id) >= MAX_TOKEN_ID)
        die("%s: a token's id is not a whole number below 2^24; copy the file again", path);
    return (uint32_t)json_count(id);
}

// Returns one more than the highest id. This also works for the kinds of tokenizer that we cannot encode with.
static size_t count_token_ids(const Json *file, const char *path) {
    const Json *vocab = json_get(json_get(file, "model"), "vocab"), *added = json_get(file, "added_tokens");
    size_t size = 0;
    if (!vocab || !vocab->first) die("%s has no model.vocab, and so is no tokenizer.json; check the path", path);
    for (const Json *t = vocab->first; t; t = t->next) size = t->key ? max_size(size, read_id(t, path) + 1) : size + 1;
    size_t count = 0;
    for (const Json *t = json_first(added); t; t = t->next) {
        if (++count > MAX_ADDED_TOKENS || strlen(json_text(json_get(t, "content"))) > MAX_ADDED_BYTES)
            die("%s has over %d added tokens, or one of over %d bytes; use another tokenizer", path, MAX_ADDED_TOKENS,
                MAX_ADDED_BYTES);
        size = max_size(size, read_id(json_get(t, "id"), path) + 1);
    }
    return size;
}

// A merge is "left right", or in newer files ["left", "right"].
static void read_merge(Bpe *b, const Json *merge, const char *path) {
    const char *left = json_text(merge->first ? merge->first : merge), *space = strchr(left, ' ');
    const char *right = merge->first ? json_text(merge->first->next) : space ? space + 1 : "";
    size_t left_letters = merge->first || !space ? strlen(left) : (size_t)(space - left);
    char *bytes = allocate(left_letters + strlen(right) + 1, 1);
    size_t first = bytes_of_letters(bytes, left, left_letters);
    size_t second = first == SIZE_MAX ? SIZE_MAX : bytes_of_letters(bytes + first, right, strlen(right));
    uint32_t ids[3] = {NO_ID, NO_ID, NO_ID}; // left, right and merged
    if (first && second && second != SIZE_MAX) {
        ids[0] = token_id(b, bytes, first);
        ids[1] = token_id(b, bytes + first, second);
        ids[2] = token_id(b, bytes, first + second);
    }
    free(bytes);
    if (ids[0] == NO_ID || ids[1] == NO_ID || ids[2] == NO_ID)
        die("%s: merge %zu is not two tokens of the vocabulary that make a third; copy the file again", path,
            b->merge_order.count / 2 + 1);
    define_merge(b, ids[0], ids[1], ids[2]);
}

// If we cannot encode with this tokenizer, returns NULL and sets *feature to the reason. The caller sets end_of_text.
static Bpe *bpe_read(const Json *file, const char *path, Text *feature) {
    const Json *model = json_get(file, "model");
    const Json *merges = json_get(model, "merges");
    const Json *added = json_get(file, "added_tokens");
    Split split = GPT2_SPLIT;
    *feature = other_features(file);
    if (!*feature->s) *feature = read_split(&split, file);
    if (*feature->s) return NULL;

    Bpe *b = bpe_new();
    b->split = split;
    b->whole_pieces = is_set(json_get(model, "ignore_merges"));
    for (const Json *t = json_get(model, "vocab")->first; t; t = t->next) {
        if (!t->key) die("%s: the vocabulary of a BPE must map tokens to ids; copy the file again", path);
        char *bytes = allocate(strlen(t->key) + 1, 1);
        size_t size = bytes_of_letters(bytes, t->key, strlen(t->key));
        if (size != SIZE_MAX) define_token(b, read_id(t, path), bytes, size, true);
        else define_token(b, read_id(t, path), t->key, strlen(t->key), false); // no merge of bytes can make it
        free(bytes);
    }
    for (const Json *merge = json_first(merges); merge; merge = merge->next) read_merge(b, merge, path);
    for (const Json *t = json_first(added); t; t = t->next) {
        const Json *content = json_get(t, "content");
        Added token = {.id = read_id(json_get(t, "id"), path), .late = is_set(json_get(t, "normalized"))};
        if (*json_text(content)) define_added(b, token, content->string, strlen(content->string));
    }
    // We drop a byte that the vocabulary lacks, and so does the library unless it has an unk_token.
    for (size_t byte = 0; byte < 256 && is_set(json_get(model, "unk_token")); byte++) {
        bool occurs_in_utf8 = byte != 0xC0 && byte != 0xC1 && byte < 0xF5;
        if (b->of_byte[byte] != NO_ID || !occurs_in_utf8) continue;
        bpe_free(b);
        *feature = text("an unk_token for the bytes that it lacks");
        return NULL;
    }
    return b;
}

// ---------------------------------------------------------------------------------------------------------------------
// Writing a tokenizer that we have made, which has GPT-2's split and end-of-text as its last token

static void write_letters(FILE *f, Span token) {
    for (size_t i = 0; i < token.size; i++) {
        char letter[4];
        if (token.at[i] == '"' || token.at[i] == '\\') fputc('\\', f);
        fwrite(letter, 1, utf8_encode(letter, letter_of_byte((unsigned char)token.at[i])), f);
    }
}

static Bytes bpe_write(const Bpe *b) {
    const char *byte_level =
        "{\"type\": \"ByteLevel\", \"add_prefix_space\": false, \"trim_offsets\": false, \"use_regex\": true}";
    Bytes file;
    JsonWriter w = {.f = print_into(&file)};
    json_put_string(&w, "version", "1.0");
    fputs("null", json_key(&w, "normalizer"));
    fputs(byte_level, json_key(&w, "pre_tokenizer"));
    fputs("null", json_key(&w, "post_processor"));
    fputs(byte_level, json_key(&w, "decoder"));
    fprintf(json_key(&w, "added_tokens"),
            "[{\"id\": %u, \"content\": \"%s\", \"special\": true, \"single_word\": false, \"lstrip\": false, "
            "\"rstrip\": false, \"normalized\": false}]",
            (unsigned)b->end_of_text, END_OF_TEXT_NAME);
    fputs("{\"type\": \"BPE\", \"vocab\": {", json_key(&w, "model"));
    for (size_t id = 0; id < bpe_size(b); id++) {
        fputs(id ? ",\n    \"" : "\n    \"", w.f);
        write_letters(w.f, token_bytes(b, id));
        fprintf(w.f, "\": %zu", id);
    }
    fputs("\n  }, \"merges\": [", w.f);
    for (size_t i = 0; i < b->merge_order.count; i++) {
        fputs(i % 2 ? " " : i ? ",\n    \"" : "\n    \"", w.f);
        write_letters(w.f, token_bytes(b, b->merge_order.at[i]));
        if (i % 2) fputc('"', w.f);
    }
    fputs("]}", w.f);
    json_end(&w);
    fclose(w.f);
    return file;
}
