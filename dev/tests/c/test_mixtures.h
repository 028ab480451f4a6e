// Mixtures of sources, other data in mid-run, and branches: --mix, --new-data and --resume-from.
#pragma once
#include "dev/tests/c/harness.h"
#include "dev/tests/c/runs.h"
#include "dev/tests/c/small_models.h"
#include "dev/tests/c/test_examples.h"
#ifdef OPEN_MPI
#include "dev/tests/c/test_ranks.h"
#endif

// ---------------------------------------------------------------------------------------------------------------------
// The rule

// Draws `count` sequences, and checks every prefix. `taken` has what each source has given before.
static void check_prefixes(const size_t *weights, size_t k, size_t *taken, size_t count) {
    size_t total = 0, drawn = 0;
    for (size_t i = 0; i < k; i++) total += weights[i];
    Mixer mixer = {.count = 0};
    for (size_t i = 0; i < k; i++) {
        mixer_add(&mixer, (double)weights[i] / (double)total, taken[i], 0);
        drawn += taken[i];
    }
    for (size_t n = drawn + 1; n <= drawn + count; n++) {
        taken[draw_sequences(&mixer, 1).source]++;
        for (size_t i = 0; i < k; i++)
            if (llabs((long long)(weights[i] * n) - (long long)(taken[i] * total)) >= (long long)total)
                fail("after %zu sequences, source %zu of %zu has given %zu, for a share of %zu / %zu", n, i, k,
                     taken[i], weights[i], total);
    }
}

TEST(mixer_is_within_one_sequence_at_every_prefix) {
    for (size_t round = 0; round < 300; round++) {
        const size_t k = round < 10 ? MAX_WEIGHTED_PATHS : random_between(1, 9);
        size_t weights[MAX_WEIGHTED_PATHS], taken[MAX_WEIGHTED_PATHS] = {0};
        for (size_t i = 0; i < k; i++) weights[i] = random_between(i == 0, random_between(0, 2) ? 3 : 100);
        check_prefixes(weights, k, taken, 700);
        check_prefixes(weights, k, taken, 700); // as after a resume, which has only the counts
        for (size_t i = 0; i < k; i++) taken[i] = weights[i] * 100000000;
        check_prefixes(weights, k, taken, 700); // late in a very long run
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// Mixtures

// Token t of each is its first id plus t, modulo 80, so no two sources have an id in common.
static void put_sources(void) {
    static const size_t lengths[] = {400, 180, 250};
    for (size_t s = 0; s < LENGTH(lengths); s++) {
        int *tokens = take(lengths[s], sizeof *tokens);
        for (size_t t = 0; t < lengths[s]; t++) tokens[t] = (int)(80 * s + t % 80);
        put_shard(text("%c.bin", (int)('a' + s)).s, tokens, lengths[s], 2);
    }
    put_completions("d.jsonl", 60);
}

#define MIXED TINY_WITHOUT_DATA "--vocab 257 --schedule constant --warmup 0 "
#define A_AND_B "--mix 3:a.bin --mix 1:b.bin "
#define ALL_KINDS "--seq-len 16 --mix 2:a.bin --mix 1.5:d.jsonl --mix \"1:$TEST_TEXT\" "

static const Json *state_in(const char *out) { return parse(contents(text("%s/latest/" STATE_FILE, out).s).at); }

static double of_source(const char *out, size_t index, const char *key) {
    const Json *source = json_first(json_get(state_in(out), "sources"));
    for (; source && index; index--) source = source->next;
    return number(source, key);
}

static const Json *last_evaluation(const char *out) {
    const Records evaluations = records(out, "val_loss");
    CHECK(evaluations.count);
    return evaluations.at[evaluations.count - 1];
}

static bool same_weights(const char *a, const char *b) {
    return same_files(text("%s/latest/" WEIGHTS_FILE, a).s, text("%s/latest/" WEIGHTS_FILE, b).s);
}

TEST(each_source_gives_what_it_would_alone) {
    enum { T = 8, B = 4 };
    put_sources();
    Run *mixed = run_with_data("--vocab 257 --mix 5:a.bin --mix 2:b.bin --mix 0:c.bin");
    Run *alone[] = {run_with_data("--vocab 257 --data a.bin"), run_with_data("--vocab 257 --data b.bin")};
    size_t taken[2] = {0};
    for (size_t step = 0; step < 35; step++) { // over two epochs of each
        int whole[B * T];
        memcpy(whole, training_batch(mixed, step * B, B).inputs, sizeof whole);
        for (size_t b = B; b-- > 0;) // a rank may begin anywhere in the step
            CHECK(same_bits(training_batch(mixed, step * B + b, 1).inputs, whole + b * T, T));
        for (size_t b = 0; b < B; b++) {
            const size_t source = (size_t)whole[b * T] / 80;
            CHECK(source < 2);
            CHECK(same_bits(training_batch(alone[source], taken[source]++, 1).inputs, whole + b * T, T));
        }
        advance_data(mixed);
    }
    CHECK(taken[0] == 100 && taken[1] == 40);
}

TEST(mixture_of_one_source_is_plain_data) {
    put_sources();
    TRAIN(MIXED "--data a.bin --out plain");
    TRAIN(MIXED "--mix 0.3:a.bin --out one");
    TRAIN(MIXED "--mix 0:b.bin --mix 7:a.bin --out watched");
    check_same_run("plain", "one");
    check_same_run("plain", "watched");
    CHECK(number(last_evaluation("plain"), "val_loss") == number(last_evaluation("watched"), "val_loss"));
    CHECK(!json_get(last_evaluation("plain"), "val_losses") && !json_get(last_evaluation("plain"), "loads"));
    CHECK(number(json_get(last_evaluation("watched"), "val_losses"), "b.bin") > 0);
    CHECK(number(state_in("plain"), "format") == 1 && number(state_in("one"), "format") == 2);
}

static size_t load_at(const Json *load, size_t layer, size_t expert) {
    const Json *row = json_first(load);
    for (; layer; layer--) row = row->next;
    const Json *count = json_first(row);
    for (; expert; expert--) count = count->next;
    return json_count(count);
}

TEST(each_source_has_its_validation_loss_and_loads) {
    put_sources();
    succeed("cp b.bin 'odd \"name\":.bin'");
    const char *out = TRAIN(MIXED "--mix 3:a.bin --mix '1:odd \"name\":.bin' --epochs 2 --out run").out;
    CHECK(strstr(out, "32 steps of 4 x 8 tokens, 2.00 epochs")); // the sources have 44 and 20 sequences
    CHECK(strstr(out, "a.bin: 75% of the sequences, 2.18 epochs") && strstr(out, "25% of the sequences, 1.60 epochs"));
    CHECK(strstr(out, " on 39 tokens of a.bin\n"));

    static const char *const names[] = {"a.bin", "odd \"name\":.bin"};
    const Json *both = last_evaluation("run"), *losses = json_get(both, "val_losses"), *loads = json_get(both, "loads");
    check_near("val_loss", number(both, "val_loss"), 0.75 * number(losses, names[0]) + 0.25 * number(losses, names[1]),
               1e-8);
    for (size_t s = 0; s < 2; s++) {
        TRAIN("--init run --steps 0 --seq-len 8 --eval-tokens 40 --data '%s' --out alone-%zu", names[s], s);
        const Json *alone = last_evaluation(text("alone-%zu", s).s);
        CHECK(number(alone, "val_loss") == number(losses, names[s]));
        for (size_t i = 0; i < 8; i++)
            CHECK(load_at(json_get(alone, "load"), i / 4, i % 4) == load_at(json_get(loads, names[s]), i / 4, i % 4));
    }
    for (size_t i = 0; i < 8; i++)
        CHECK(load_at(json_get(both, "load"), i / 4, i % 4) ==
              load_at(json_get(loads, names[0]), i / 4, i % 4) + load_at(json_get(loads, names[1]), i / 4, i % 4));

    // --val-data takes the place of all hold-outs.
    TRAIN(MIXED A_AND_B "--val-data c.bin --out given");
    CHECK(!json_get(last_evaluation("given"), "val_losses") && of_source("given", 1, "train_tokens") == 180);
}

TEST(examples_and_text_share_a_batch) {
    enum { T = 16, B = 4 };
    put_sources();
    Run *run = run_with_data("--vocab 257 --seq-len 16 --mix 1:a.bin --mix 1:d.jsonl");
    CHECK(run->options.aux_loss > 0); // as on text
    Run *examples = run_with_data("--seq-len 16 --data d.jsonl");
    const Batch batch = training_batch(run, 0, B), alone = training_batch(examples, 0, B / 2);
    for (size_t b = 0; b < B; b += 2) {
        CHECK(batch.lengths[b] == T && batch.lengths[b + 1] == alone.lengths[b / 2]);
        for (size_t t = 0; t < T; t++) CHECK(batch.positions[b * T + t] == (int)t && batch.targets[b * T + t] >= 0);
        CHECK(same_bits(batch.targets + (b + 1) * T, alone.targets + b / 2 * T, T));
        CHECK(same_bits(batch.positions + (b + 1) * T, alone.positions + b / 2 * T, T));
    }
    CHECK(step_size(run).tokens == batch_work(batch).tokens && step_size(run).targets == batch_work(batch).targets);
    CHECK(run_with_data("--vocab 257 --seq-len 16 --mix 0:a.bin --mix 1:d.jsonl")->options.aux_loss == 0);
}

TEST(mixture_resumes_to_the_same_bits) {
    put_sources();
    TRAIN(MIXED ALL_KINDS "--steps 9 --out whole");
    TRAIN(MIXED ALL_KINDS "--steps 2 --out parts");
    succeed(text("mkdir elsewhere && cd elsewhere && %s", COMMAND("--out ../parts --resume --steps 5")).s);
    CHECK(json_get(json_get(last_evaluation("parts"), "val_losses"), "a.bin"));

    // Typed sources replace the saved ones. They may have moved, and their weights may have another scale.
    succeed("mv a.bin moved.bin");
    TRAIN("--out parts --resume --steps 9 --mix 0.2:moved.bin --mix 0.15:d.jsonl --mix \"0.1:$TEST_TEXT\"");
    check_same_run("whole", "parts");
    CHECK(of_source("parts", 0, "position") == 16 && of_source("parts", 1, "position") == 12);
    CHECK(number(last_evaluation("whole"), "val_loss") == number(last_evaluation("parts"), "val_loss"));
}

TEST(bad_mixtures_are_refused) {
    put_sources();
    static const char *const words[] = {"a.bin", "1:", ":a.bin", "-1:a.bin", "nan:a.bin", "1e16:a.bin", "1x:a.bin"};
    for (size_t i = 0; i < LENGTH(words); i++) REFUSED("--mix takes a weight|0.7:corpus", MIXED "--mix=%s", words[i]);
    REFUSED("64 times at most", MIXED "$(seq -f '--mix 1:%%g' 65)");
    REFUSED("every --mix has the weight 0", MIXED "--mix 0:a.bin --mix 0:b.bin");
    REFUSED("names a.bin twice", MIXED "--mix 1:a.bin --mix 2:a.bin");
    REFUSED("--mix 1:a.bin and --mix 2:./a.bin have the same tokens", MIXED "--mix 1:a.bin --mix 2:./a.bin");
    REFUSED("not UTF-8", MIXED "--mix 1:a.bin --mix 1:\xFF.bin");
    REFUSED("--mix *.txt matches no file", MIXED "--mix 1:a.bin --mix '1:*.txt'");
    REFUSED("--mix 1:b.bin has 162 tokens to train on", MIXED A_AND_B "--seq-len 200 --out run");
    REFUSED("the sources mix token files with text", MIXED ALL_KINDS "--vocab 300");
    put_counting_shard("short.bin", 0, 10, 257);
    REFUSED("1 tokens to validate on in short.bin", MIXED A_AND_B "--mix 1:short.bin");
    CHECK(!exists("run") && !exists("runs"));
    CHECK(strstr(TRAIN(MIXED "--mix 1:a.bin --mix '1:[ab].bin'").out, "a.bin is in both a.bin and [ab].bin"));
    CHECK(strstr(TRAIN(MIXED "--mix 1:a.bin --mix 1:not-there-yet --dry-run").out, "\"params\""));
}

#ifdef OPEN_MPI
TEST(mixture_on_ranks_equals_one_process) {
    put_sources();
    const char *flags = MIXED ALL_KINDS "--batch 6 --steps 4 --adam-eps 2e-3 --lr 0.01";
    TRAIN("%s --out one", flags);
    succeed(ON(3, "%s --steps 2 --micro-batch 1 --out several", flags));
    succeed(ON(2, "--out several --resume --steps 4 --ep 2"));
    const Records one = records("one", "loss"), several = records("several", "loss");
    CHECK(one.count == 4 && several.count == 4);
    for (size_t i = 0; i < one.count; i++) {
        CHECK(number(one.at[i], "target_tokens") == number(several.at[i], "target_tokens"));
        check_near("loss", number(several.at[i], "loss"), number(one.at[i], "loss"), 1e-6);
    }
    const Json *losses = json_get(last_evaluation("several"), "val_losses");
    for (const Json *loss = json_first(json_get(last_evaluation("one"), "val_losses")); loss; loss = loss->next)
        check_near(loss->key, number(losses, loss->key), loss->number, 1e-6);
    for (size_t s = 0; s < 3; s++) CHECK(of_source("one", s, "position") == of_source("several", s, "position"));

    const Text other = text("%s", COMMAND(MIXED "--mix 2:a.bin --mix 1:b.bin"));
    check_one_message(ON(1, MIXED A_AND_B ": -np 1 %s", other.s), "--mix has other weights here");
}
#endif

// ---------------------------------------------------------------------------------------------------------------------
// Other data

TEST(new_data_keeps_the_sources_that_stay) {
    put_sources();
    TRAIN(MIXED "--data a.bin --steps 3 --out run");
    const char *change = "--out run --resume --new-data --mix 1:b.bin --mix 3:a.bin --eval-tokens 10";
    const char *out = TRAIN("%s --steps 5", change).out;
    CHECK(strstr(out, "from step 4 on") && strstr(out, "b.bin (new): 25%") && strstr(out, "a.bin: 75%"));
    CHECK(of_source("run", 0, "position") == 2 && of_source("run", 1, "position") == 12 + 6);
    CHECK(of_source("run", 0, "train_tokens") == 180 - 11 && of_source("run", 1, "train_tokens") == 360);

    // New weights make up for nothing.
    TRAIN("--out run --resume --new-data --mix 3:b.bin --mix 1:a.bin --steps 6");
    CHECK(of_source("run", 0, "position") == 2 + 3 && of_source("run", 1, "position") == 18 + 1);
    REFUSED("was trained on 2 sources|--new-data", "--out run --resume --data a.bin --steps 7");

    // Release 0.1.0 would take the run's position for that in c.bin, whose epoch is 29 sequences.
    TRAIN("--out run --resume --new-data --data c.bin --epochs 1");
    CHECK(number(state_in("run"), "step") == 6 + 8 && number(state_in("run"), "position") == 56);
    CHECK(number(state_in("run"), "format") == 2 && of_source("run", 0, "position") == 32);
}

TEST(job_may_repeat_new_data) {
    put_sources();
    const char *job = "--resume --new-data --mix 0.37:a.bin --mix 0.4:b.bin --mix 0.23:c.bin";
    TRAIN(MIXED A_AND_B "--steps 2 --out once");
    succeed("cp -RP once often; cp -RP once killed");
    TRAIN("--out once %s --steps 8", job);
    for (size_t steps = 3; steps <= 8; steps++)
        CHECK(!strstr(TRAIN("--out often %s --steps %zu", job, steps).out, "\nnew data ") == (steps > 3));
    check_same_run("once", "often");

    // --no-save leaves the folder as a kill before the first save would.
    TRAIN("--out killed %s --steps 8 --no-save", job);
    TRAIN("--out killed --resume --no-save");
    TRAIN("--out killed --resume");
    check_same_run("once", "killed");
    put_counting_shard("c.bin", 0, 250, 257);
    REFUSED("--mix 0.23:c.bin|c.bin is new or has changed|--new-data", "--out killed --resume --steps 9");
}

TEST(harder_new_data_is_no_divergence) {
    put_sources();
    put_shard("noise.bin", random_ints(4000, 257), 4000, 2);
    TRAIN(MIXED "--data b.bin --steps 70 --lr 0.02 --eval-every 0 --out run");
    CHECK(number(json_get(state_in("run"), "health"), "best_loss") < 2);
    CHECK(!strstr(TRAIN("--out run --resume --new-data --mix 1:b.bin --mix 1:noise.bin --steps 95").out, "diverged"));
}

// ---------------------------------------------------------------------------------------------------------------------
// Branches

// Returns the names, times and checksums of all that is in a folder.
static const char *listing(const char *folder) {
    return succeed(text("ls -lR %s; find %s -type f | sort | xargs cksum", folder, folder).s).out;
}

TEST(branch_decays_on_a_better_mix) {
    put_sources();
    TRAIN(MIXED A_AND_B "--steps 4 --out trunk");
    succeed("cp -RP trunk in-place");
    TRAIN("--out trunk --resume --steps 6 --export trunk/model");
    const char *before = listing("trunk");

    // With no other flags, a branch does what its run did, but leaves that run's export alone.
    TRAIN("--resume-from trunk/step-000004 --steps 6 --out same");
    TRAIN("--resume-from trunk --steps 7 --out longer");
    CHECK(same_weights("trunk", "same") && number(records("longer", "loss").at[0], "step") == 7);

    const char *decay = "--new-data --mix 1:a.bin --mix 3:c.bin --steps 24 --schedule wsd --decay-steps 20 --min-lr 0";
    TRAIN("--resume-from trunk/step-000004 --out branch %s", decay);
    TRAIN("--resume --out in-place %s", decay);
    CHECK(same_weights("branch", "in-place") && equal(before, listing("trunk")));
    const Records steps = records("branch", "loss");
    CHECK(steps.count == 20 && number(steps.at[0], "step") == 5 && number(steps.at[0], "tokens") == 5 * 32);
    CHECK(number(steps.at[0], "lr") > 0.9 * 0.5 / 16 && number(steps.at[19], "lr") == 0);
    CHECK(of_source("branch", 0, "position") == 12 + 20 && of_source("branch", 1, "position") == 60);

    TRAIN("--init trunk --steps 0 --seq-len 8 --data c.bin --out unseen");
    CHECK(number(json_get(last_evaluation("branch"), "val_losses"), "c.bin") <
          number(last_evaluation("unseen"), "val_loss") - 0.5);
}

TEST(branch_goes_on_however_it_was_stopped) {
    put_sources();
    TRAIN(MIXED A_AND_B "--steps 2 --out trunk");
    const char *job = "--resume --resume-from trunk/latest --new-data --mix 1:b.bin --mix 2:c.bin --lr 0.01";
    TRAIN("%s --steps 7 --out whole", job);
    TRAIN("%s --steps 4 --out saved", job);
    static const char *const unsaved[] = {"by-hand", "by-job", "too-late", "replaced"};
    for (size_t i = 0; i < LENGTH(unsaved); i++) TRAIN("%s --steps 7 --out %s --no-save", job, unsaved[i]);

    TRAIN("--out trunk --resume --steps 3"); // `latest` moves on
    TRAIN("--out by-hand --resume");
    TRAIN("%s --steps 7 --out by-job", job);
    succeed("rm -r trunk");
    TRAIN("%s --steps 7 --out saved", job);
    check_same_run("whole", "by-hand");
    check_same_run("whole", "by-job");
    check_same_run("whole", "saved");
    REFUSED("has not saved yet|cannot be opened", "--out too-late --resume");
    TRAIN(MIXED A_AND_B "--steps 2 --out trunk");
    REFUSED("has not saved yet|no longer the checkpoint", "--out replaced --resume");
}

TEST(branch_keeps_its_own_copy_of_our_source) {
    TRAIN(TINY_WITHOUT_DATA "--steps 1 --out trunk");
    TRAIN("--resume-from trunk --steps 2 --out branch");
    CHECK(same_files("trunk/tokens/own-source.txt", "branch/tokens/own-source.txt"));
}

TEST(branch_shares_its_trunks_tokens) {
    succeed("seq -f '{\"text\": \"line %g\"}' 100 > a.jsonl");
    TRAIN(TINY_WITHOUT_DATA "--data a.jsonl --steps 1 --out trunk");
    TRAIN("--resume-from trunk --steps 2 --out branch");
    succeed("test branch/tokens/*.cache -ef trunk/tokens/*.cache");
    succeed("rm -r trunk");
    TRAIN("--out branch --resume --steps 3");
}

TEST(bad_branches_are_refused) {
    TRAIN(TINY "--save-every 1 --export model --out trunk");
    TRAIN(TINY "--no-save --out unsaved");
    TRAIN("--resume-from trunk/step-000002 --out branch");
    const char *before = listing("trunk");
    REFUSED("is no branch", "--resume-from trunk/step-000002 --out trunk --resume");
    REFUSED("is a branch of|step-000002", "--resume-from trunk/step-000003 --out branch --resume");
    REFUSED("cannot be opened", "--resume-from trunk/step-000001 --out new");
    REFUSED("not a whole checkpoint|--init", "--resume-from model --out new");
    REFUSED("has no checkpoint yet", "--resume-from unsaved --out new");
    REFUSED("--dim is 32", "--resume-from trunk --steps 4 --dim 32 --out new");
    CHECK(!exists("new") && equal(before, listing("trunk")));
}
