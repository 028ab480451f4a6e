// What an evaluation finds besides the loss: churn, the accuracy on questions, and the trace.
// dev/tests/python/test_experiments.py compares the last two with lm-eval and transformers.
#pragma once
#include "dev/tests/c/test_mixtures.h"

static Records lines_of_trace(const char *path) {
    succeed(text("mkdir -p as-log && cp %s as-log/log.jsonl", path).s);
    return records("as-log", "logprob");
}

static double mean_loss_of_trace(Records trace) {
    double sum = 0, count = 0;
    for (size_t i = 0; i < trace.count; i++)
        for (const Json *j = json_first(json_get(trace.at[i], "logprob")); j; j = j->next) {
            if (j->type != JSON_NUMBER) continue;
            sum -= j->number;
            count++;
        }
    return sum / count;
}

// ---------------------------------------------------------------------------------------------------------------------
// The trace

TEST(trace_adds_up_to_the_evaluation) {
    put_sources();
    static const char *const sources[] = {FIXED_TEXT, FIXED_TEXT "--doc-mask", "--data d.jsonl --seq-len 16",
                                          "--mix 1:d.jsonl --seq-len 16 --recompute"};
    for (size_t s = 0; s < LENGTH(sources); s++) {
        const Text out = text("run-%zu", s);
        TRAIN(MIXED "%s --micro-batch 3 --out %s --trace new/t.jsonl", sources[s], out.s);
        const Records trace = lines_of_trace("new/t.jsonl");
        check_near("the loss", mean_loss_of_trace(trace), number(last_evaluation(out.s), "val_loss"), 1e-6);

        size_t loads[2][4] = {{0}};
        for (size_t i = 0; i < trace.count; i++) {
            CHECK(!json_get(trace.at[i], "source") == (s < 3));
            for (const Json *token = json_first(json_get(trace.at[i], "experts")); token; token = token->next)
                for (size_t slot = 0; slot < 4; slot++) loads[slot / 2][load_at(token, slot / 2, slot % 2)]++;
        }
        for (size_t i = 0; i < 8; i++)
            CHECK(loads[i / 4][i % 4] == load_at(json_get(last_evaluation(out.s), "load"), i / 4, i % 4));
    }
}

TEST(trace_replaces_only_a_trace) {
    put_text("notes.txt", "Mine.");
    REFUSED("notes.txt|no trace", TINY "--trace notes.txt");
    REFUSED("cannot write", TINY "--trace notes.txt/t.jsonl");
    REFUSED("--val-data", "--steps 0 --trace t.jsonl");
    TRAIN(TINY "--out run --trace t.jsonl");
    succeed("mv t.jsonl first.jsonl");
    CHECK(strstr(TRAIN("--out run --resume").out, "traced"));
    CHECK(same_files("t.jsonl", "first.jsonl"));
    const char *again = TRAIN("--out run --resume --trace t.jsonl --val-data notes.txt --lr 1").out;
    CHECK(strstr(again, "--lr has no effect") && !same_files("t.jsonl", "first.jsonl"));

    static const char *const taken[] = {"new", "./new/log.jsonl", "new/latest/t", "model/t.jsonl", "folder/"};
    for (size_t i = 0; i < LENGTH(taken); i++)
        REFUSED("--trace", TINY "--out new/ --export model --trace %s", taken[i]);
    CHECK(!exists("new"));
    REFUSED("not finite", "--out run --resume --steps 9 --lr 1e30 --clip 0");
    CHECK(!exists("t.jsonl"));
    TRAIN(TINY "--experts 0 --no-save --trace t.jsonl");
    CHECK(!json_first(json_first(json_get(lines_of_trace("t.jsonl").at[0], "experts"))));
}

// ---------------------------------------------------------------------------------------------------------------------
// Churn

#define CHURNING TINY "--schedule constant --warmup 0 --lr 0.03 --eval-every 2 "

static double churn_at(const Json *evaluation, size_t layer) {
    const Json *first = json_first(json_get(evaluation, "churn"));
    CHECK(first && first->next);
    return (layer ? first->next : first)->number;
}

TEST(churn_is_what_two_traces_show) {
    TRAIN(CHURNING "--steps 2 --out parts --trace before.jsonl");
    CHECK(!json_get(last_evaluation("parts"), "churn"));
    TRAIN("--out parts --resume --steps 4 --micro-batch 1 --trace after.jsonl");
    const Records before = lines_of_trace("before.jsonl"), after = lines_of_trace("after.jsonl");
    for (size_t layer = 0; layer < 2; layer++) {
        double tokens = 0, changed = 0;
        for (size_t i = 0; i < before.count; i++) {
            const Json *a = json_first(json_get(before.at[i], "experts"));
            for (const Json *b = json_first(json_get(after.at[i], "experts")); b; a = a->next, b = b->next, tokens++)
                changed += load_at(a, layer, 0) != load_at(b, layer, 0);
        }
        CHECK(changed > 0);
        check_near("churn", churn_at(last_evaluation("parts"), layer), changed / tokens, 1e-7);
    }

    // Other tokens have nothing to be compared with, and a model that stays the same has no churn.
    TRAIN("--out parts --resume --steps 6 --eval-tokens 30");
    CHECK(!json_get(last_evaluation("parts"), "churn"));
    TRAIN("--out parts --resume --steps 8 --lr 0");
    CHECK(churn_at(last_evaluation("parts"), 0) == 0 && churn_at(last_evaluation("parts"), 1) == 0);
}

// ---------------------------------------------------------------------------------------------------------------------
// Questions

// A model of that text gets all but the last question right.
static void put_counting_questions(void) {
    succeed("yes 'one two three' | head -n 60 > a.txt");
    put_text("q.jsonl", "{\"ctx\": \"one\", \"endings\": [\"owt\", \"two\", \"one\"], \"label\": 1}\n"
                        "{\"ctx\": \"one two\", \"endings\": [\"three\", \"one\"], \"label\": \"0\"}\n\n"
                        "{\"ctx\": \"one\", \"endings\": [\"tw\", \"two thret\", \"x\"], \"label\": 0}\n"
                        "{\"ctx\": \"one two\", \"endings\": [\"three\", \"x\"], \"label\": 1}");
}

#define COUNTING "--data a.txt --seq-len 16 --batch 4 --steps 80 "

static void check_counting_answers(const char *out) {
    const Records scores = records(out, "choice_acc");
    CHECK(scores.count && number(scores.at[scores.count - 1], "choice_acc") == 0.75);
    CHECK(number(scores.at[scores.count - 1], "choice_acc_norm") == 0.75);
}

TEST(questions_change_nothing_in_training) {
    put_counting_questions();
    TRAIN(TINY COUNTING "--eval-every 20 --out plain");
    TRAIN(TINY COUNTING "--eval-every 20 --out asked --eval-choices q.jsonl");
    check_same_run("plain", "asked");
    CHECK(records("asked", "choice_acc").count == 4);
    check_counting_answers("asked");
    TRAIN("--init plain --steps 0 --micro-batch 1 --eval-choices q.jsonl --out without-data");
    check_counting_answers("without-data");
}

TEST(bad_questions_are_refused) {
    static const char *const cases[][2] = {
        {"", "no question"},
        {"{\"ctx\": \"a\", \"endings\": [\"b\", \"c\"], \"label\": 2}", "line 1|from 0 to 1"},
        {"{\"ctx\": \"a\", \"endings\": [\"b\", \"c\"], \"label\": \"\"}", "test split"},
        {"{\"ctx\": \"a\", \"endings\": [\"b\", 1], \"label\": 0}", "two or more strings"},
        {"{\"ctx\": \"a\", \"endings\": [\"b\", \"c\"], \"label\": 0}\n{\"endings\": []}", "line 2|\"ctx\""},
        {"{\"ctx\": \"a\", \"endings\": [\"b\", \"0123456789\"], \"label\": 0}", "use --seq-len 11"},
        {"[{\"ctx\": \"a\", \"endings\": [\"b\", \"c\"], \"label\": 0}]", "not JSONL"},
    };
    for (size_t i = 0; i < LENGTH(cases); i++) {
        put_text("q.jsonl", cases[i][0]);
        REFUSED(cases[i][1], TINY "--eval-choices q.jsonl");
    }
    REFUSED("missing.jsonl", TINY "--eval-choices missing.jsonl");
    put_text("q.jsonl", "{\"ctx\": \"0123456789\", \"endings\": [\"b\", \"c\"], \"label\": 0}");
    CHECK(strstr(TRAIN(TINY "--eval-choices q.jsonl").out, "--seq-len 11 holds all"));
}

#ifdef OPEN_MPI
// With no step between them, the ranks have exactly the weights of one process.
TEST(evaluations_on_ranks) {
    put_counting_questions();
    TRAIN(TINY COUNTING "--eval-choices q.jsonl --out run --trace one.jsonl");
    succeed(ON(4, "--out run --resume --steps 81 --lr 0 --ep 2 --micro-batch 1 --trace four.jsonl"));
    check_counting_answers("run");
    CHECK(churn_at(last_evaluation("run"), 0) == 0 && churn_at(last_evaluation("run"), 1) == 0);
    const Records one = lines_of_trace("one.jsonl"), four = lines_of_trace("four.jsonl");
    CHECK(one.count == 3 && four.count == 3);
    for (size_t i = 0; i < one.count; i++)
        CHECK(equal(json_text(json_get(one.at[i], "text")), json_text(json_get(four.at[i], "text"))));
    check_near("the loss", mean_loss_of_trace(four), mean_loss_of_trace(one), 1e-5);
}
#endif
