// Tokenizes examples for fine-tuning. We read two of TRL's forms ourselves: `prompt` with `completion`, and `input_ids`
// with `labels`. moe_data turns chats into the second form.
#pragma once
#include "moe/data/chats.h"
#include "moe/data/encoding.h"

// A token of an example is stored in 32 bits: its id, and these marks.
enum {
    STARTS_EXAMPLE = 1 << 30,
    COUNTS = 1 << 29,    // in the loss
    ENDS_TURN = 1 << 28, // it ends an assistant's turn in a chat, so generation must stop at it
    ID_BITS = ENDS_TURN - 1,
};

enum { IGNORED_LABEL = -100 }; // PyTorch's ignore_index

// ---------------------------------------------------------------------------------------------------------------------
// One record. Each function appends its tokens to `ids`.

// The two strings are tokenized joined, as the model will meet them. A token that spans both counts.
static inline void encode_completion(Ids *ids, const Json *record, const Tokenizer *t, Encoder *encoder) {
    const Json *prompt = json_get(record, "prompt"), *completion = json_get(record, "completion");
    char *joined = allocate(prompt->size + completion->size, 1);
    memcpy(joined, prompt->string, prompt->size);
    memcpy(joined + prompt->size, completion->string, completion->size);
    Ids alone = {0};
    encode(&alone, encoder, prompt->string, prompt->size);

    append_prefix(ids, t);
    size_t at = ids->count;
    encode(ids, encoder, joined, prompt->size + completion->size);
    for (size_t i = 0; i < alone.count && at < ids->count && ids->at[at] == alone.at[i]; i++) at++;
    if (at == ids->count || ids->at[ids->count - 1] != t->bpe->end_of_text) PUSH(*ids, t->bpe->end_of_text);
    for (; at < ids->count; at++) ids->at[at] |= COUNTS;
    free(alone.at);
    free(joined);
}

static inline size_t count_of_numbers(const Json *list) {
    size_t count = 0;
    for (const Json *j = list->first; j; j = j->next, count++)
        if (j->type != JSON_NUMBER && j->type != JSON_BOOL) return SIZE_MAX;
    return list->type == JSON_ARRAY ? count : SIZE_MAX;
}

// Returns what is wrong with the record, or "". TRL's two masks leave a token out of the loss as the label -100 does,
// and a token that attention_mask hides is padding.
static inline Text copy_labelled_ids(Ids *ids, const Json *record, size_t vocab) {
    enum { ID, LABEL, ATTENDED, IN_COMPLETION, OF_ASSISTANT, TURN_END, NUM_LISTS };
    static const char *const keys[NUM_LISTS] = {"input_ids",       "labels",          "attention_mask",
                                                "completion_mask", "assistant_masks", "moe_data_turn_ends"};
    const size_t count = count_of_numbers(json_get(record, keys[ID]));
    const Json *at[NUM_LISTS];
    for (size_t k = 0; k < NUM_LISTS; k++) {
        const Json *list = json_get(record, keys[k]);
        if (list && (count == SIZE_MAX || count_of_numbers(list) != count))
            return text("has \"%s\" that is not a list with a number for each token; mend or remove it", keys[k]);
        at[k] = json_first(list);
    }

    for (size_t i = 0; i < count; i++) {
        const size_t id = json_count(at[ID]);
        const bool ignored = at[LABEL] && at[LABEL]->number == IGNORED_LABEL;
        if (id >= vocab)
            return text("has the id %.20s, but the vocabulary has %zu; give the --vocab or model of its tokenizer",
                        at[ID]->string, vocab);
        if (at[LABEL] && !ignored && json_count(at[LABEL]) != id)
            return text("has the label %.20s for the id %zu; a label is its own token's id or -100, so do not shift "
                        "them",
                        at[LABEL]->string, id);
        bool is_zero[NUM_LISTS];
        for (size_t k = 0; k < NUM_LISTS; k++) is_zero[k] = at[k] && at[k]->number == 0;
        const bool counts = !ignored && !is_zero[IN_COMPLETION] && !is_zero[OF_ASSISTANT];
        const bool ends_turn = at[TURN_END] && !is_zero[TURN_END];
        if (!is_zero[ATTENDED]) PUSH(*ids, (uint32_t)id | (counts ? COUNTS : 0) | (ends_turn ? ENDS_TURN : 0));
        for (size_t k = 0; k < NUM_LISTS; k++) at[k] = at[k] ? at[k]->next : NULL;
    }
    return (Text){""};
}

static inline Text example_problem(const Json *record, const Tokenizer *t) {
    const ExampleForm form = example_form(record);
    if (json_get(record, "moe_data_problem")) return text("%.1000s", json_text(json_get(record, "moe_data_problem")));
    if (has_text_field(record, "text"))
        return text("has a \"text\", and is among examples; train on the texts in a run of their own, or make each a "
                    "\"completion\" with an empty \"prompt\"");
    if (!form)
        return text("is among examples, and is none; give it \"messages\", \"prompt\" and \"completion\", "
                    "\"instruction\" and \"output\", or \"input_ids\", or remove it");
    if (form != TOKEN_IDS && !has_tokenizer(t)) return text("has text, and the run has no tokenizer; give --tokenizer");
    return (Text){""};
}

static inline void encode_example(void *context, Chunk *c, const Json *record) {
    const Encoding *job = context;
    const Tokenizer *t = job->tokenizer;
    const ExampleForm form = example_form(record);
    const size_t first = c->ids.count, vocab = min_size(job->queue.files->vocab, ID_BITS);
    Text problem = example_problem(record, t);
    if (!*problem.s) {
        c->needs_moe_data |= form == CHAT || (form == COMPLETION && !t->bpe);
        if (c->needs_moe_data) return;
        if (form == TOKEN_IDS) problem = copy_labelled_ids(&c->ids, record, vocab);
        else encode_completion(&c->ids, record, t, &job->threads[thread_index()].encoder);
    }
    if (*problem.s) c->line_problem = copy_string(problem.s);
    if (c->ids.count == first) PUSH(c->ids, 0); // an empty example is counted among those with nothing to learn
    c->ids.at[first] = (c->ids.at[first] & ID_BITS) | STARTS_EXAMPLE; // no token comes before it to predict it
}

// ---------------------------------------------------------------------------------------------------------------------
// All records

// moe_data answers a chunk with the same lines, in forms that we can read. The chunk is then read again.
static inline void convert_chunk(Encoding *job, Chunk *c) {
    const DataFiles *files = job->queue.files;
    const char *path = files->at[c->file].path;
    if (!job->moe_data.requests)
        free(start_chat_server(&job->moe_data, job->tokenizer, files->chat_date, NULL, path).at);
    const Bytes lines = ask_server(&job->moe_data, (Bytes){.at = c->text, .size = c->size});
    free(c->text);
    free(c->ids.at);
    free(c->line_problem);
    *c = (Chunk){.file = c->file, .text = lines.at, .size = lines.size, .ends_file = c->ends_file};
    read_records(c, files->text_key, &(Consumer){.work_on_record = encode_example, .context = job});
    if (c->needs_moe_data) die("%s: moe_data has left a chat as it was; install the one of this release", path);
}

static inline void take_examples(void *context, Chunk *c) {
    Encoding *job = context;
    if (c->needs_moe_data) convert_chunk(job, c);
    queue_tokens(&job->queue, c);
}

static inline RecordCounts encode_examples(const DataFiles *files, const Tokenizer *t, TokenSink sink) {
    Encoding job = start_encoding(files, t, sink);
    return run_encoding(&job, (Consumer){.work_on_record = encode_example, .take = take_examples});
}
