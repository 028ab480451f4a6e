// What a kill, a divergence, an error or a signal must not cost. dev/tests/c/test_ranks.h has the cases on several
// ranks.
#pragma once
#include "dev/tests/c/harness.h"
#include "dev/tests/c/runs.h"

// ---------------------------------------------------------------------------------------------------------------------
// The flags of a resume

// Resumes the run in `run` with these flags, and kills it once it has taken a step.
static void resume_and_kill(const char *flags) {
    const size_t logged = contents("run/log.jsonl").size;
    pid_t child = start_shell(text("exec %s > /dev/null", COMMAND("--out run --resume %s", flags)).s);
    for (struct stat s; stat("run/log.jsonl", &s) || (size_t)s.st_size <= logged;) usleep(1000);
    kill(child, SIGKILL);
    CHECK(finish_shell(child).status == 128 + SIGKILL);
}

TEST(flags_of_a_resume_outlive_a_kill) {
    TRAIN(TINY "--batch 64 --out run");
    succeed("cp -RP run whole");
    resume_and_kill("--steps 1000000000 --lr 1e-4 --batch 32");
    CHECK(same_place("run/latest", "run/step-000003"));

    // The steps are inherited too, so this run is not taken to have finished.
    CHECK(strstr(TRAIN("--out run --resume --steps 0").out, "is at step 3 of 1000000000"));
    CHECK(strstr(TRAIN("--out run --resume --steps 5").out, "--batch from 64 to 32"));
    TRAIN("--out whole --resume --steps 5 --lr 1e-4 --batch 32");
    check_same_run("whole", "run");
}

TEST(plain_resume_goes_on_to_the_steps_last_given) {
    TRAIN(TINY "--out run");
    succeed("cp -RP run whole");
    TRAIN("--out whole --resume --steps 6");
    TRAIN("--out run --resume --steps 6 --no-save"); // this leaves the folder as a kill would
    TRAIN("--out run --resume");
    check_same_run("whole", "run");
}

TEST(flags_of_a_refused_resume_are_forgotten) {
    TRAIN(TINY "--out run");
    REFUSED("nowhere", "--out run --resume --steps 6 --val-data nowhere");
    CHECK(strstr(TRAIN("--out run --resume").out, "has finished, at step 3"));
}

TEST(flags_are_not_taken_from_damaged_settings) {
    TRAIN(TINY "--out run");
    edit_file("run/settings.json", "\"batch\": 4", "\"batch\": -4");
    const char *out = TRAIN("--out run --resume --steps 4").out;
    CHECK(strstr(out, "the flags are those in run/step-000003") && exists("run/settings.json.damaged"));
    CHECK(number(records("run", "loss").at[3], "tokens") == 4 * 4 * 8);
}

// ---------------------------------------------------------------------------------------------------------------------
// Divergence

#define HEALTHY TINY "--steps 100 --lr 0.01 --save-every 20 "

static const char *checkpoints_in(const char *out) { return succeed(text("cd %s; echo step*", out).s).out; }

// The first rate leaves the loss finite, and the second ends in a NaN.
TEST(last_good_checkpoint_outlives_a_divergence) {
    CHECK(!strstr(TRAIN(HEALTHY "--out healthy").out, "diverged"));
    succeed("cp -RP healthy whole");
    TRAIN("--out whole --resume --steps 130");
    static const char *const rates[] = {"8", "25"};
    for (size_t i = 0; i < LENGTH(rates); i++) {
        succeed("rm -rf run; cp -RP healthy run");
        const Result r = shell(COMMAND("--out run --resume --steps 400 --save-every 5 --keep 1 --lr %s", rates[i]));
        CHECK(r.status == (int)i && strstr(r.out, "warning     the run has diverged") && !strstr(r.out, "To try next"));
        CHECK(strstr(r.status ? r.err : r.out, "The last good checkpoint is run/step-000100; move the later ones"));
        CHECK(starts_with(checkpoints_in("run"), "step-000100 step-"));

        // The verdict is saved with the run.
        const Result again = shell(COMMAND("--out run --resume"));
        CHECK(strstr(again.out, "has diverged") && strstr(again.out, "checkpoint is run/step-000100"));

        // The message's remedy works.
        succeed("mkdir -p aside; for c in run/step-*; do [ $c = run/step-000100 ] || mv $c aside; done");
        CHECK(!strstr(TRAIN("--out run --resume --steps 130 --lr 0.01").out, "diverged"));
        check_same_run("whole", "run");
        CHECK(equal(checkpoints_in("run"), "step-000130\n"));
    }
}

TEST(run_that_learns_nothing_says_so) {
    const char *out = TRAIN(TINY "--steps 150 --lr 0 --out run").out;
    CHECK(strstr(out, "or is not learning") && strstr(out, "no checkpoint that is known to be good"));
}

static Health after_steps_at(Health h, double loss, size_t steps) {
    for (size_t i = 0; i < steps; i++) h = health_after_step(h, loss, 257, 1000, 0);
    return h;
}

TEST(a_spike_is_no_divergence_and_a_plateau_no_recovery) {
    const Health trained = after_steps_at((Health){0}, 2, 200);
    CHECK(!trained.strikes && !after_steps_at(trained, 3, 200).strikes);

    const Health spiked = after_steps_at(trained, 50, MAX_STRIKES - 1);
    CHECK(spiked.strikes && !spiked.diverged && !after_steps_at(spiked, 2, MAX_STRIKES).strikes);
    CHECK(after_steps_at(trained, log(257), MAX_STRIKES).diverged);

    const Health blown_up = after_steps_at(trained, 50, MAX_STRIKES);
    CHECK(blown_up.diverged && after_steps_at(blown_up, 3, 200).diverged && after_steps_at(blown_up, 2, 1).diverged);
    CHECK(!after_steps_at(blown_up, 2, MAX_STRIKES).diverged);
}

// ---------------------------------------------------------------------------------------------------------------------
// Errors. dev/tests/python/test_faults.py has those of the log.

TEST(bad_token_in_a_step_saves_the_step_before) {
    put_shard_with_a_bad_id("a.bin", (2 * 4 + 3) * 400 + 5); // in step 3
    REFUSED("a.bin|id 99|saved in run/step-000002|--resume", LONG_SHARD_RUN "--micro-batch 1 --out run");
    CHECK(records("run", "loss").count == 2);

    put_shard_with_a_bad_id("a.bin", SIZE_MAX);
    TRAIN(LONG_SHARD_RUN "--micro-batch 1 --steps 2 --out whole");
    check_same_run("whole", "run");
}

TEST(bad_token_in_an_evaluation_saves_first) {
    put_shard_with_a_bad_id("a.bin", LONG_SHARD_TOKENS - 1000);
    REFUSED("a.bin|id 99|finished run is saved in last/step-000005", LONG_SHARD_RUN "--out last");
    REFUSED("a.bin|id 99|saved in run/step-000002|--resume", LONG_SHARD_RUN "--eval-every 2 --out run");
    CHECK(records("run", "val_loss").count == 0);
    TRAIN("--out run --resume --eval-every 0");
    check_same_run("last", "run");
}

TEST(error_before_the_first_step_leaves_no_checkpoint) {
    put_shard_with_a_bad_id("a.bin", 5000);
    REFUSED("a.bin|id 99", LONG_SHARD_RUN "--batch 16 --out run");
    CHECK(!exists("run/latest"));
}

// ---------------------------------------------------------------------------------------------------------------------
// Signals

// The test holds the pipe open and never reads it, as a pager does that waits for a key.
TEST(signal_saves_while_stdout_is_a_full_pipe) {
    int ends[2];
    CHECK(pipe(ends) == 0 && dup2(ends[1], 9) == 9);
    pid_t child = start_shell(text("exec %s >&9", COMMAND(ENDLESS "--batch 4 --out run")).s);
    while (is_ready_within(9, POLLOUT, 0)) usleep(1000);
    wait_until_the_log_stalls("run"); // the pipe's last page still had room for some lines
    kill(child, SIGTERM);
    CHECK(finish_shell(child).status == 75);
    CHECK(same_place("run/latest", checkpoint_path("run", records("run", "loss").count).s));
}
