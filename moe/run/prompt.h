// What a sample starts from, and where it stops: --prompt or --prompt-file, as it is or through the chat template.
#pragma once
#include "moe/data/chats.h"
#include "moe/run/run.h"

// The file is read as a text of --data would be. The newline that an editor puts at its end is no part of the prompt.
static char *read_prompt_file(const char *path) {
    const Bytes content = read_file(path);
    const DataFile file = {.path = (char *)path, .memory = content.at, .size = content.size};
    const size_t room = 2 * content.size + 2 * MIN_TEXT_ROOM; // UTF-16 can grow
    char *prompt = allocate(room + 1, 1);
    TextReader reader = open_text(&file, "text");
    size_t size = read_text(&reader, prompt, room);
    close_text(&reader);
    free(content.at);
    if (*reader.problem.s || memchr(prompt, 0, size)) die("--prompt-file %s is not text; save it as UTF-8", path);
    if (size && prompt[size - 1] == '\n') size--;
    prompt[size] = 0;
    return prompt;
}

typedef struct {
    const char *text; // to print before the sample
    Ids ids;
    FewIds stops; // the tokens that end the sample
} Prompt;

// Rank 0 has moe_data make the question a user's turn, and open the assistant's.
static void encode_question(Prompt *prompt, const Options *o, const Tokenizer *t) {
    FewIds turn_ends = {.count = 0};
    if (world.rank == 0) {
        Server server;
        const Bytes answer = start_chat_server(&server, t, o->chat_date, prompt->text, "--chat");
        finish_server(&server, true);
        Json *asked = json_parse(answer, "moe_data's answer");
        for (const Json *id = json_first(json_get(asked, "input_ids")); id; id = id->next)
            PUSH(prompt->ids, (uint32_t)json_count(id));
        turn_ends = few_ids(json_get(asked, "turn_ends"));
        json_free(asked);
        free(answer.at);
    }
    prompt->ids.at = broadcast_array(prompt->ids.at, &prompt->ids.count, sizeof *prompt->ids.at);
    broadcast(&turn_ends, sizeof turn_ends);
    merge_ids(&prompt->stops, turn_ends);
}

// All ranks call this together. The caller frees the ids, of which there is at least one.
static Prompt make_prompt(const Run *run) {
    const Options *o = &run->options;
    const Tokenizer *t = &run->model.tokenizer;
    const char *given = o->prompt_file ? run->prompt_in_file : o->prompt;
    Prompt prompt = {.text = given ? given : o->chat ? "Hello!" : "", .stops = t->eos};
    merge_ids(&prompt.stops, one_id(t->bpe->end_of_text));
    if (o->chat) {
        encode_question(&prompt, o, t);
    } else {
        const char *start = *prompt.text ? prompt.text : "\n";
        Encoder encoder = {.bpe = t->bpe};
        append_prefix(&prompt.ids, t);
        encode(&prompt.ids, &encoder, start, strlen(start));
        encoder_free(&encoder);
    }
    if (!prompt.ids.count) PUSH(prompt.ids, t->bpe->end_of_text);
    for (size_t i = 0; i < prompt.ids.count; i++)
        if (prompt.ids.at[i] >= o->model.vocab)
            die("--prompt has the token %u, which is past the model's vocabulary; leave it out",
                (unsigned)prompt.ids.at[i]);
    return prompt;
}

static bool ends_sample(const Prompt *prompt, size_t token) {
    for (size_t i = 0; i < prompt->stops.count; i++)
        if (token == prompt->stops.at[i]) return true;
    return false;
}
