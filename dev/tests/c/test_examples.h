// Examples that the trainer reads by itself, their packing, --doc-mask, the length of a run, and the prompt's flags.
// Chats need transformers, and are in dev/tests/python/test_chats.py.
#pragma once
#include "dev/tests/c/harness.h"
#include "dev/tests/c/runs.h"
#include "dev/tests/c/small_models.h"

// As bytes, example i has a prompt of 1 + i % 7 tokens, and 2 + i % 5 that count, with end-of-text.
static void put_completions(const char *path, size_t count) {
    FILE *f = fopen(path, "w");
    for (size_t i = 0; i < count; i++)
        fprintf(f, "{\"prompt\": \"%.*s\", \"completion\": \"%.*s\"}\n", (int)(1 + i % 7), "abcdefg", (int)(1 + i % 5),
                "VWXYZ");
    fclose(f);
}

static Run *run_with_data(const char *flags) {
    Run *run = bare_run(text(TINY_WITHOUT_DATA "--out run %s", flags).s);
    open_run_data(run);
    model_destroy(run->device.model);
    plan_free(&run->setup.plan);
    run->setup = set_up_cpu(&run->options, &run->saved, &cpu_backend, SIZE_MAX);
    run->device.model = model_create(&run->setup.plan);
    initialize_weights(run->device, 1);
    return run;
}

TEST(examples_become_batches) {
    enum { NO = NO_TARGET };
    put_text("a.jsonl",
             "{\"prompt\": \"ab\", \"completion\": \"c\"}\n\n"
             "{\"input_ids\": [1, 2, 3, 4, 5], \"labels\": [1, 2, -100, 4, -100]}\n"
             "{\"input_ids\": [6, 7], \"labels\": [6, -100]}\n"
             "{\"input_ids\": []}\n"
             "{\"input_ids\": [0, 8, 9, 10], \"attention_mask\": [0, 1, 1, 1], \"completion_mask\": [0, 0, 0, 1]}\n"
             "{\"prompt\": \"\", \"completion\": \"0123456789ab\"}\n"
             "{\"prompt\": \"far too long to fit\", \"completion\": \"c\"}\n");
    Run *run = run_with_data("--data a.jsonl --val-data a.jsonl --no-shuffle --seq-len 9 --batch 2");
    const int inputs[] = {'a', 'b', 'c', 1, 2, 3, 8, 9, 0, '0', '1', '2', '3', '4', '5', '6', '7', '8'};
    const int targets[] = {NO, 'c', END_OF_TEXT, 2, NO, 4, NO, 10, NO, '1', '2', '3', '4', '5', '6', '7', '8', '9'};
    const int positions[] = {0, 1, 2, 0, 1, 2, 0, 1, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8};
    const Batch batch = training_batch(run, 0, 2);
    CHECK(same_bits(batch.inputs, inputs, 18) && same_bits(batch.targets, targets, 18));
    CHECK(same_bits(batch.positions, positions, 18) && batch.lengths[0] == 8 && batch.lengths[1] == 9);
    CHECK(step_size(run).tokens == 17 && step_size(run).targets == 14);

    const char *out =
        TRAIN(TINY "--data a.jsonl --val-data a.jsonl --eval-tokens 0 --no-shuffle --seq-len 9 --batch 2 --out b").out;
    CHECK(strstr(out, "4 to train on, in 2 sequences with 5.6% padding; 14 of their 17 tokens count; 1 cut, 3 with"));
    CHECK(strstr(out, "counted     ab[[c<|endoftext|>]]\n") && strstr(out, "--seq-len 20 holds them all"));
    CHECK(strstr(out, " on 14 tokens"));
    const Json *step = records("b", "loss").at[1];
    CHECK(number(step, "tokens") == 34 && number(step, "target_tokens") == 14);
}

TEST(packing_keeps_every_example_and_pads_little) {
    static const size_t ranges[][3] = {{20, 150, 256}, {90, 110, 1024}, {40, 70, 256}, {1, 256, 256}}; // and then T
    for (size_t r = 0; r < LENGTH(ranges); r++) {
        const size_t T = ranges[r][2];
        Examples all = {0};
        size_t tokens = 0;
        for (size_t i = 0; i < 2000; i++) {
            PUSH(all, (Example){.first = i, .length = (uint32_t)random_between(ranges[r][0], ranges[r][1])});
            tokens += all.at[i].length;
        }
        Packing p = pack_shuffled(all, T);
        bool *seen = take(all.count, sizeof *seen);
        size_t neighbours = 0;
        for (size_t i = 0; i < p.sequences; i++) {
            size_t length = 0;
            FOR_EXAMPLES(e, p, i) {
                CHECK(!seen[e->first] && e->length == all.at[e->first].length);
                seen[e->first] = true;
                neighbours += length && e->first == e[-1].first + 1;
                length += e->length;
            }
            CHECK(length && length <= T);
        }
        CHECK(p.examples.count == all.count && neighbours < 20);
        if (!((double)tokens > 0.95 * (double)(p.sequences * T)))
            fail("%zu tokens take %zu x %zu", tokens, p.sequences, T);
        packing_free(&p);
        free(all.at);
    }
}

TEST(a_step_without_targets_has_no_gradient) {
    put_completions("a.jsonl", 30);
    Run *run = run_with_data("--data a.jsonl --seq-len 16");
    const Corpus *corpus = &run->data.sources->corpus;
    uint32_t *uncounted = take(corpus->tokens, sizeof *uncounted);
    for (size_t i = 0; i < corpus->tokens; i++)
        uncounted[i] = marked_tokens(run->data.sources->loader.stream)[i] & ID_BITS;
    corpus->parts->tokens = (const char *)uncounted;
    const Examples examples = run->data.sources->examples.packing.examples;
    for (size_t i = 0; i < examples.count; i++) examples.at[i].targets = 0;
    const StepReport report = train_step(run);
    CHECK(report.finite && report.tokens && !report.targets && report.grad_norm == 0 && mean_loss(&report) == 0);
}

TEST(examples_resume_exactly_and_notice_a_change) {
    put_completions("a.jsonl", 60);
    succeed("gzip -c a.jsonl > a.jsonl.gz");
    const char *flags = TINY "--data a.jsonl --seq-len 24 --schedule constant --warmup 0";
    TRAIN("%s --epochs 2 --out whole", flags);
    TRAIN("%s --data a.jsonl.gz --steps 3 --out parts", flags);
    succeed("rm parts/tokens/*.cache");
    succeed(text("OMP_NUM_THREADS=3 %s", COMMAND("--out parts --resume --epochs 2")).s);
    check_same_run("whole", "parts");
    CHECK(number(parse(contents("whole/latest/" STATE_FILE).at), "format") == 2);

    // The same tokens, of which one more counts.
    edit_file("a.jsonl", "\"ab\", \"completion\": \"", "\"a\", \"completion\": \"b");
    REFUSED("is not what|but other ones", "--out whole --resume --epochs 3");
}

TEST(defaults_on_examples) {
    put_completions("few.jsonl", 3000);
    const Json *plan = parse(TRAIN("--data few.jsonl --dry-run").out);
    const Json *once = parse(TRAIN("--data few.jsonl --dry-run --epochs 1 --batch 1").out);
    CHECK(number(plan, "seq_len") == 256 && number(plan, "batch") == 2 && !exists("runs"));
    CHECK(number(plan, "steps") == ceil(3 * number(once, "steps") / 2));

    const Options *o = &run_with_data("--data few.jsonl --family glm4_moe")->options;
    CHECK(o->aux_loss == 0 && o->z_loss == 0 && o->bias_rate == 0 && !o->chat);
    CHECK(run_with_data("--data few.jsonl --z-loss 0.5")->options.z_loss == 0.5);
}

TEST(bad_examples_are_refused) {
    static const char *const cases[][2] = {
        {"{\"input_ids\": [1, 2], \"labels\": [2, 3]}", "do not shift"},
        {"{\"input_ids\": [1, 2], \"labels\": [1]}", "\"labels\" that is not a list"},
        {"{\"input_ids\": [1, \"2\"]}", "\"input_ids\" that is not a list"},
        {"{\"input_ids\": [1, -2]}", "the id -2"},
        {"{\"input_ids\": [1, 257]}", "the id 257"},
        {"{\"prompt\": \"a\", \"completion\": null}", "is among examples, and is none"},
        {"{\"text\": \"a\"}", "a run of their own"},
    };
    for (size_t i = 0; i < LENGTH(cases); i++) {
        put_text("a.jsonl", text("{\"prompt\": \"a\", \"completion\": \"b\"}\n\n%s\n", cases[i][0]).s);
        REFUSED(text("a.jsonl: line 3 |%s", cases[i][1]).s, TINY "--data a.jsonl");
    }
    put_text("a.jsonl", "{\"text\": \"a\"}\n{\"prompt\": \"a\", \"completion\": \"b\"}\n");
    REFUSED("line 2 is an example", TINY "--data a.jsonl");
    put_text("a.jsonl", "{\"prompt\": null, \"completion\": \"b\"}\n");
    REFUSED("first record|if it is meant as an example", TINY "--data a.jsonl");
}

TEST(examples_do_not_mix_with_text) {
    succeed("mkdir mixed; cp \"$TEST_TEXT\" mixed/a.txt");
    put_completions("mixed/b.jsonl", 3);
    CHECK(strstr(TRAIN(TINY "--data mixed").out, "skipped mixed/b.jsonl"));
    put_completions("mixed/b.jsonl", 1000);
    REFUSED("one run cannot train on|a glob", TINY "--data mixed");
    CHECK(strstr(TRAIN(TINY "--data mixed/b.jsonl --val-data mixed/a.txt").out, " on 40 tokens"));
    CHECK(strstr(TRAIN(TINY "--data mixed/a.txt --val-data mixed/b.jsonl").out, " to validate on, in "));
    CHECK(!strstr(TRAIN(TINY "--data mixed/b.jsonl --text-key completion").out, "\nexamples "));
    CHECK(strstr(TRAIN(TINY "--data mixed/b.jsonl --doc-mask").out, "--doc-mask has no effect"));
    const Result r = shell(text("%s train --vocab 300 --out t.json mixed/b.jsonl", tokenizer_program.s).s);
    CHECK(r.status == 1 && strstr(r.err, "holds examples"));
}

TEST(doc_mask_restarts_after_end_of_text) {
    put_text("a.txt", "ab<|endoftext|>cdef<|endoftext|>g<|endoftext|>hijk");
    Run *run = run_with_data("--data a.txt --val-data a.txt --doc-mask --no-shuffle --seq-len 6 --batch 2");
    const Batch batch = training_batch(run, 0, 2);
    CHECK(same_bits(batch.positions, (int[]){0, 1, 2, 0, 1, 2, 0, 1, 0, 1, 0, 1}, 12) &&
          batch_work(batch).targets == 12);

    // Masked, the loss of whole documents does not depend on their order.
    put_text("ab.txt", "a<|endoftext|>ab<|endoftext|>acd<|endoftext|>a");
    put_text("ba.txt", "a<|endoftext|>acd<|endoftext|>ab<|endoftext|>a");
    static const char *const runs[] = {"ab", "ba"};
    double losses[2];
    for (size_t i = 0; i < 2; i++) {
        TRAIN(TINY "--steps 0 --seq-len 16 --doc-mask --val-data %s.txt --out %s", runs[i], runs[i]);
        losses[i] = number(records(runs[i], "val_loss").at[0], "val_loss");
    }
    check_near("the loss", losses[0], losses[1], 1e-7);
    TRAIN(TINY "--out plain");
    CHECK(number(parse(contents("plain/latest/" STATE_FILE).at), "format") == 1);
    CHECK(number(parse(contents("ab/latest/" STATE_FILE).at), "format") == 2);
}

static double planned(const char *flags) { return number(parse(TRAIN("%s --dry-run", flags).out), "steps"); }

TEST(the_later_of_steps_tokens_and_epochs_wins) {
    put_counting_shard("a.bin", 0, 30 * 8 + 1, 23); // 30 sequences
#define THIRTY TINY "--data a.bin --val-data a.bin --vocab 23 --batch 3 "
    CHECK(planned(THIRTY "--epochs 0.1") == 1 && planned(THIRTY "--epochs 2 --tokens 49") == 3);
    CHECK(planned(THIRTY "--tokens 49 --epochs 2") == 20 && planned(THIRTY "--epochs 2 --steps 7") == 7);
    CHECK(!json_get(parse(TRAIN("--data 'none/*' --epochs 1 --dry-run").out), "steps"));

    TRAIN(THIRTY "--epochs 1 --out run");
    CHECK(strstr(TRAIN(THIRTY "--epochs 1 --out run --resume").out, "has finished, at step 10"));
    CHECK(planned("--out run --resume") == 10 && planned("--out run --resume --steps 12") == 12);
    CHECK(planned("--out run --resume --epochs 2 --batch 6") == 15 && planned("--out run --resume --tokens 480") == 20);
    TRAIN("--out run --resume --steps 12");
    CHECK(planned("--out run --resume --batch 6") == 12);
#undef THIRTY
}

TEST(top_p_keeps_the_fewest_tokens_that_reach_it) {
    static const double cases[][2] = {{0, 1}, {0.39, 1}, {0.41, 2}, {0.75, 3}, {0.95, 4}, {1, 4}};
    for (size_t i = 0; i < LENGTH(cases); i++) {
        float logits[] = {2 * logf(3), 2 * logf(1), 2 * logf(4), 2 * logf(2)};
        keep_top_p(logits, 4, 2, cases[i][0]);
        const double kept = cases[i][1];
        CHECK(isfinite(logits[2]) && !isfinite(logits[0]) == (kept < 2) && !isfinite(logits[3]) == (kept < 3));
        CHECK(!isfinite(logits[1]) == (kept < 4));
    }
}

static const char *sample_of(const char *flags) {
    return strstr(TRAIN("--init run --steps 0 --sample-tokens 9 %s", flags).out, "\n\n");
}

TEST(prompt_flags) {
    TRAIN(TINY "--out run");
    put_text("prompt.txt", "\xEF\xBB\xBFTo\r\nbe\r\n");
    CHECK(equal(sample_of("--prompt no --prompt-file prompt.txt"), sample_of("--prompt 'To\nbe'")));
    CHECK(equal(sample_of("--prompt-file missing --prompt a --top-p 0"), sample_of("--prompt a --temperature 0")));
    REFUSED("missing: cannot read", TINY "--sample-tokens 1 --prompt-file missing");
    CHECK(strstr(TRAIN(TINY "--chat --top-p 0.5").out, "--chat, --top-p have no effect with --sample-tokens 0"));
}
