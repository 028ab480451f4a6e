// Reads the multiple-choice questions of --eval-choices, and tokenizes them as lm-evaluation-harness does, so that the
// accuracies are the same. Each ending becomes one example: the context, a space and the ending, of which only the last
// two count.
#pragma once
#include "moe/data/example_encoding.h"
#include "moe/data/file_kinds.h"
#include "moe/data/packing.h"

enum { MAX_QUESTIONS_BYTES = 1 << 28 }; // HellaSwag's validation set has 12 MB

typedef struct {
    size_t first_ending, endings;
    size_t label; // the right one among its own endings
} Question;

typedef struct {
    ARRAY_OF(Question) list;
    ARRAY_OF(size_t) characters; // of each ending
    Ids tokens;                  // for each ending, its index, and then its tokens with their marks
    Examples examples;           // each ending's place in those
    Packing packing;
    size_t cut;     // how many lose the start of their context to --seq-len
    size_t longest; // the --seq-len under which none would
} Questions;

static inline void questions_free(Questions *q) {
    free(q->list.at);
    free(q->characters.at);
    free(q->tokens.at);
    free(q->examples.at);
    packing_free(&q->packing);
}

// ---------------------------------------------------------------------------------------------------------------------
// HellaSwag itself. lm-eval's task for it builds the context from three other fields, and removes WikiHow's markup.

static inline bool is_hellaswag(const Json *record) {
    return json_get(record, "activity_label") && json_get(record, "ctx_a") && json_get(record, "ctx_b");
}

static inline size_t size_without_trailing_space(const char *s) {
    size_t size = strlen(s);
    while (size && isspace((unsigned char)s[size - 1])) size--;
    return size;
}

static inline void remove_markup(char *s) {
    s[size_without_trailing_space(s)] = 0;
    memmove(s, skip_space(s), strlen(skip_space(s)) + 1);
    replace_in_place(s, " [title]", ". ");
    char *out = s;
    for (const char *at = s; *at; at++) {
        const char *close = *at == '[' ? at + strcspn(at, "]\n") : at;
        if (close > at && *close == ']') at = close;
        else *out++ = *at;
    }
    *out = 0;
    replace_in_place(s, "  ", " ");
}

// The caller frees the result.
static inline char *hellaswag_context(const Json *record) {
    Bytes context;
    FILE *f = print_into(&context);
    fprintf(f, "%s: %s ", json_text(json_get(record, "activity_label")), json_text(json_get(record, "ctx_a")));
    const char *last_words = json_text(json_get(record, "ctx_b"));
    for (const char *s = last_words; *s; s++)
        fputc(s == last_words ? toupper((unsigned char)*s) : tolower((unsigned char)*s), f);
    fclose(f);
    remove_markup(context.at);
    return context.at;
}

// ---------------------------------------------------------------------------------------------------------------------
// One question

typedef struct {
    Questions *questions;
    const Tokenizer *tokenizer;
    Encoder encoder;
    size_t T, vocab;
} QuestionEncoding;

static inline size_t count_characters(const char *s) {
    size_t count = 0;
    for (; *s; s++) count += (*s & 0xC0) != 0x80;
    return count;
}

// Returns what is wrong, or "". Space at the context's end is taken as the start of the ending. An ending's tokens are
// those of the whole text, from where the context's own end.
static inline Text add_ending(QuestionEncoding *job, const char *context, const char *ending) {
    Questions *q = job->questions;
    const Tokenizer *t = job->tokenizer;
    Ids ids = {0}, whole = {0};
    append_prefix(&ids, t);
    encode(&ids, &job->encoder, context, size_without_trailing_space(context));
    const size_t in_context = ids.count - t->prefix.count;
    if (!ids.count) PUSH(ids, (uint32_t)(t->bos.count ? t->bos.at[0] : t->bpe->end_of_text));

    Bytes joined;
    FILE *f = print_into(&joined);
    fprintf(f, "%s %s", context, ending);
    fclose(f);
    encode(&whole, &job->encoder, joined.at, joined.size);
    const size_t targets = whole.count - min_size(in_context, whole.count);
    for (size_t i = in_context; i < whole.count; i++) PUSH(ids, whole.at[i] | COUNTS);

    Text problem = {""};
    const size_t kept = min_size(ids.count, job->T + 1);
    PUSH(q->tokens, (uint32_t)q->examples.count);
    PUSH(q->examples, (Example){.first = q->tokens.count, .length = (uint32_t)kept - 1, .targets = (uint32_t)targets});
    PUSH(q->characters, count_characters(ending));
    for (size_t i = ids.count - kept; i < ids.count; i++) {
        PUSH(q->tokens, ids.at[i]);
        if ((ids.at[i] & ID_BITS) >= job->vocab) problem = text("has a token past the model's vocabulary; remove it");
    }
    q->cut += kept < ids.count;
    q->longest = max_size(q->longest, ids.count - 1);
    if (!targets) problem = text("has an ending with no token of its own; mend it");
    if (targets > job->T) problem = text("has an ending of %zu tokens; use --seq-len %zu", targets, targets);
    free(joined.at);
    free(whole.at);
    free(ids.at);
    return problem;
}

// The hub's copy of HellaSwag has each label as a string.
static inline size_t label_of(const Json *record) {
    const char *digits = json_text(json_get(record, "label"));
    if (*digits && strlen(digits) < 10 && !digits[strspn(digits, "0123456789")]) return strtoul(digits, NULL, 10);
    return json_count(json_get(record, "label"));
}

// Returns what is wrong, or "".
static inline Text add_question(QuestionEncoding *job, const Json *record) {
    Questions *q = job->questions;
    const Json *ctx = json_get(record, "ctx"), *endings = json_get(record, "endings");
    Question question = {.first_ending = q->examples.count, .label = label_of(record)};
    bool all_strings = has_field(record, "endings", JSON_ARRAY);
    for (const Json *j = json_first(endings); j; j = j->next, question.endings++) all_strings &= j->type == JSON_STRING;
    if (!has_field(record, "ctx", JSON_STRING))
        return text("has no string \"ctx\"; give each question its context there");
    if (!all_strings || question.endings < 2) return text("needs \"endings\", a list of two or more strings");
    if (question.label >= question.endings)
        return text("needs a \"label\" from 0 to %zu, the index of the right ending; a test split may have none",
                    question.endings - 1);
    PUSH(q->list, question);

    Text problem = {""};
    char *context = is_hellaswag(record) ? hellaswag_context(record) : copy_string(ctx->string);
    size_t bytes = question.endings * strlen(context); // since it is tokenized again with each ending
    for (const Json *j = endings->first; j; j = j->next) bytes += j->size;
    if (bytes > MAX_TEXT_BYTES)
        problem = text("has over %s, with its context counted for each ending; shorten or remove it",
                       human_bytes(MAX_TEXT_BYTES).s);
    for (const Json *j = endings->first; j && !*problem.s; j = j->next) {
        if (is_hellaswag(record)) remove_markup(j->string);
        problem = add_ending(job, context, j->string);
    }
    free(context);
    return problem;
}

static inline void encode_question_record(void *context, Chunk *c, const Json *record) {
    QuestionEncoding *job = context;
    const Text problem = add_question(job, record);
    if (*problem.s) c->line_problem = copy_string(problem.s);
}

// ---------------------------------------------------------------------------------------------------------------------
// The file

// Returns all of it as one chunk, whose text the caller frees.
static inline Chunk read_questions_text(const char *path) {
    DataFile f = {.path = (char *)path};
    identify_file(&f, &(DataFiles){.text_key = "ctx", .text_key_given = true});
    free(f.problem);
    if (f.binary || (f.kind != TEXT && f.kind != JSON_LINES))
        die("--eval-choices %s is not JSONL; write it with a question on each line, as datasets' to_json does", path);

    TextStart all = {.reader = open_text(&f, "ctx")};
    for (size_t size = SHORT_START; !all.reader.ended && size <= MAX_QUESTIONS_BYTES; size *= 4) read_start(&all, size);
    close_text(&all.reader);
    if (*all.reader.problem.s) die("--eval-choices %s: %s", path, all.reader.problem.s);
    if (!all.reader.ended)
        die("--eval-choices %s has over %d MB; give fewer questions", path, MAX_QUESTIONS_BYTES >> 20);
    if (strlen(all.text) < all.size || !is_utf8(all.text)) die("--eval-choices %s is not UTF-8; save it as that", path);
    return (Chunk){.text = all.text, .size = all.size};
}

static inline Questions read_questions(const char *path, const Tokenizer *t, size_t T, size_t vocab) {
    if (!t->bpe) die("--eval-choices needs a tokenizer that we can run, a byte-level BPE; drop --eval-choices");
    Chunk all = read_questions_text(path);
    Questions q = {0};
    QuestionEncoding job = {.questions = &q, .tokenizer = t, .encoder = {.bpe = t->bpe}, .T = T, .vocab = vocab};
    read_records(&all, "ctx", &(Consumer){.work_on_record = encode_question_record, .context = &job});
    if (all.line_problem) die("--eval-choices %s: line %zu %s", path, all.lines + 1, all.line_problem);
    if (!q.list.count)
        die("--eval-choices %s has no question; give JSONL with \"ctx\", \"endings\" and \"label\"", path);
    q.packing = pack_shuffled(q.examples, T);
    encoder_free(&job.encoder);
    free(all.text);
    return q;
}
