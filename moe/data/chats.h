// A chat template is a Jinja program that turns messages into text. Only transformers runs them, in `moe_data
// examples`. This decides which template a model has, and starts that program.
#pragma once
#include "moe/data/programs.h"
#include "tokenizer/tokenizer.h"

static inline bool has_chat_template(const Tokenizer *t) {
    Json *config = parse_if_whole(t, TOKENIZER_CONFIG);
    const bool in_config = json_get(config, "chat_template");
    json_free(config);
    return in_config || t->files[CHAT_TEMPLATE].at;
}

// ChatML is for a model that has no template. No token can be added to its vocabulary, and generation can only stop at
// a single token. So unless <|im_end|> is one, the tokenizer's eos_token ends each turn.
static inline Text chatml_template(const Tokenizer *t) {
    bool has_im_end = false;
    for (size_t i = TOKENIZER_JSON; i <= TOKENIZER_CONFIG; i++)
        has_im_end |= t->files[i].at && strstr(t->files[i].at, "\"<|im_end|>\"");
    return text("%s{%% for message in messages %%}"
                "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + %s + '\\n' }}{%% endfor %%}"
                "{%% if add_generation_prompt %%}{{ '<|im_start|>assistant\\n' }}{%% endif %%}",
                t->prefix.count ? "{{ bos_token }}" : "", has_im_end ? "'<|im_end|>'" : "eos_token");
}

// Makes the checkpoints of a run on chats carry its template, and stop at the tokens that end a turn.
static inline void adopt_chat_format(Tokenizer *t, FewIds turn_ends) {
    if (!has_chat_template(t)) {
        const Text chatml = chatml_template(t);
        replace_file(t, CHAT_TEMPLATE, (Bytes){.at = copy_string(chatml.s), .size = strlen(chatml.s)});
    }
    // An adapter has no config.json, so this is the only file in which it can name those tokens.
    if (!t->files[GENERATION_CONFIG].at)
        replace_file(t, GENERATION_CONFIG, (Bytes){.at = copy_string("{}"), .size = 2});
    merge_ids(&t->eos, turn_ends);
    adopt_model_ids(t, NULL);
}

// Hashes what decides a chat's tokens, beyond encoding_digest. Adopting ChatML does not change the result.
static inline uint64_t chat_digest(const Tokenizer *t, const char *date) {
    const Text chatml = has_chat_template(t) ? (Text){""} : chatml_template(t);
    uint64_t digest = random_key(0, t->files[CHAT_TEMPLATE].at ? t->files[CHAT_TEMPLATE].at : chatml.s);
    if (t->files[TOKENIZER_CONFIG].at) digest = random_key(digest, t->files[TOKENIZER_CONFIG].at);
    for (size_t i = 0; i < t->templates.count; i++) digest = random_key(digest, t->templates.at[i].content.at);
    return random_key(digest, date);
}

// Sends moe_data the tokenizer as a checkpoint would have it, so that a resumed run gets the same ids. `date` is the
// day, as 2025-01-31, that the template takes for today. `subject` is the file or flag that errors name.
// Returns the first answer, which the caller frees. If there is a `question`, that has the ids which ask it.
static inline Bytes start_chat_server(Server *server, const Tokenizer *t, const char *date, const char *question,
                                      const char *subject) {
    Bytes request;
    JsonWriter w = {.f = print_into(&request)};
    json_put_string(&w, "date", date);
    json_put_bool(&w, "encodes_completions", !t->bpe);
    if (question) json_put_string(&w, "question", question);
    if (!t->size) json_put_string(&w, "folder", t->path.s);

    JsonWriter files = {.f = json_key(&w, "files")};
    if (!has_chat_template(t)) json_put_string(&files, tokenizer_files[CHAT_TEMPLATE], chatml_template(t).s);
    for (size_t i = 0; i < LENGTH(tokenizer_files); i++)
        if (t->files[i].at && i != SENTENCEPIECE) json_put_string(&files, tokenizer_files[i], t->files[i].at);
    for (size_t i = 0; i < t->templates.count; i++)
        json_put_string(&files, t->templates.at[i].path, t->templates.at[i].content.at);
    json_end(&files);
    json_end(&w);
    fclose(w.f);

    *server = start_server(text("%.3000s goes through moe_data", subject), "examples", NULL, NULL);
    const Bytes answer = ask_server(server, request);
    free(request.at);
    return answer;
}
