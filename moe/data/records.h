// A record is a JSON object with one document in a field, or an example for fine-tuning. This tells which, or says what
// is wrong with the record.
#pragma once
#include "moe/base/json.h"

// Unlike json_get, this also finds a key whose value is null.
static inline bool has_key(const Json *record, const char *key) {
    for (const Json *j = json_first(record); j; j = j->next)
        if (equal(j->key, key)) return true;
    return false;
}

// A record whose text is empty or null is valid, but is not a document.
static inline bool has_text_field(const Json *record, const char *key) {
    const Json *value = json_get(record, key);
    return value ? value->type == JSON_STRING : has_key(record, key);
}

typedef enum { NO_EXAMPLE, TOKEN_IDS, COMPLETION, CHAT } ExampleForm;

static inline bool has_field(const Json *record, const char *key, JsonType type) {
    return json_get(record, key) && json_get(record, key)->type == type;
}

// moe_data.py tries the forms in the same order.
static inline ExampleForm example_form(const Json *record) {
    if (has_text_field(record, "text")) return NO_EXAMPLE;
    if (has_field(record, "input_ids", JSON_ARRAY)) return TOKEN_IDS;
    if (has_field(record, "messages", JSON_ARRAY) || has_field(record, "conversations", JSON_ARRAY)) return CHAT;
    if (has_field(record, "prompt", JSON_STRING) && has_field(record, "completion", JSON_STRING)) return COMPLETION;
    if (has_field(record, "prompt", JSON_ARRAY) && has_field(record, "completion", JSON_ARRAY)) return CHAT;
    return has_field(record, "instruction", JSON_STRING) && has_field(record, "output", JSON_STRING) ? CHAT
                                                                                                     : NO_EXAMPLE;
}

static inline Text missing_text_problem(const Json *record, const char *key) {
    if (example_form(record) && equal(key, "text"))
        return text(
            "is an example, and has no string \"text\"; train on examples in a run of their own, without --text-key");
    Text keys = {""};
    for (const Json *j = json_first(record); j && strlen(keys.s) < 200; j = j->next)
        if (j->type == JSON_STRING) keys = text("%s%s%.40s", keys.s, *keys.s ? ", " : "", j->key);
    const bool may_be_example =
        has_key(record, "completion") || has_key(record, "output") || has_key(record, "messages");
    return text("has no string \"%.100s\"; name the field that holds the text with --text-key (its strings are: %s)%s",
                key, *keys.s ? keys.s : "none",
                may_be_example ? ", or if it is meant as an example, give it a list of \"messages\", or the strings "
                                 "\"prompt\" and \"completion\", or \"instruction\" and \"output\""
                               : "");
}

static inline Text invalid_record_problem(const char *line, const char *error) {
    if (strstr(line, "}\r{"))
        return text("has several records with a lone CR between them; `tr '\\r' '\\n'` mends that");
    return text("is not valid JSON by itself: %s; each record must be one object. Mend or remove it, or leave the file "
                "out with a glob such as 'folder/*.jsonl'",
                error);
}
