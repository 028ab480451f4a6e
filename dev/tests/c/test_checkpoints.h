// Saving, resuming, signals, and what a fault may not cost.
#pragma once
#include "dev/tests/c/harness.h"
#include "dev/tests/c/runs.h"
#include "dev/tests/c/small_models.h"

// Ten sequences in two shards, so that steps of four cross both a shard's and an epoch's edge, all within the warm-up.
TEST(resume_is_exact) {
    put_counting_shard("a.bin", 0, 43, 23);
    put_counting_shard("b.bin", 5, 50, 17);
    for (size_t i = 0; i < NUM_VARIANTS; i++) {
        succeed("rm -rf whole part");
        TRAIN(TINY "--dim 24 %s --data '*.bin' --vocab 23 --steps 6 --warmup 4 --save-every 1 --keep 0 --eval-every 2 "
                   "--out whole",
              variant_flags(i));
        succeed("cp -RP whole part");
        for (size_t step = 6; step > 1 + i % 5; step--) succeed(text("rm -r part/step-%06zu", step).s);
        succeed("printf '{\"step\": 7, \"lo' >> part/log.jsonl");
        TRAIN("--out part --resume");
        check_same_run("whole", "part");
        CHECK(records("part", "val_loss").count == 3);
    }
}

TEST(resume_with_flags) {
    succeed("echo 'The quick brown fox jumps over the lazy dog, and then over it again.' > a.txt; sed s/fox/cat/ a.txt "
            "> b.txt; cp a.txt moved.txt");
    REFUSED("--resume needs --out", TINY "--resume");
    TRAIN(TINY "--data a.txt --schedule constant --warmup 0 --steps 6 --out whole");
    TRAIN(TINY "--data a.txt --schedule constant --warmup 0 --out part --resume");
    Bytes log = contents("part/log.jsonl");
    REFUSED("part|--resume", TINY "--out part");
    REFUSED("--dim is 32|has 16", "--out part --resume --steps 6 --dim 32");
    REFUSED("b.txt|trained on", "--out part --resume --steps 6 --data b.txt");
    REFUSED("--config|differs", "--out part --resume --steps 6 --config %s/llama", shell_word(fixtures.s).s);
    CHECK(strstr(TRAIN("--out part --resume").out, "has finished") && equal(contents("part/log.jsonl").at, log.at));

    succeed("cp -RP part reseeded");
    const char *out = TRAIN(TINY "--out part --resume --steps 6 --data moved.txt --eval-tokens 2").out;
    CHECK(strstr(out, "--steps from 3 to 6") && strstr(out, "--data from") && !strstr(out, "--batch from"));
    check_same_run("whole", "part");
    succeed(text("cd reseeded && %s", COMMAND("--out . --resume --steps 4 --seed 2")).s);
    CHECK(number(records("reseeded", "loss").at[3], "loss") != number(records("whole", "loss").at[3], "loss"));
}

TEST(keep_and_latest) {
    TRAIN(TINY "--steps 2 --save-every 2 --out run");
    succeed("cd run/step-000002; touch notes.txt vocab.json trainer/notes.partial");
    TRAIN("--out run --resume --steps 7");
    CHECK(equal(succeed("cd run; echo * step-000002/* step-000002/*/*; readlink latest").out,
                "latest log.jsonl settings.json step-000002 step-000006 step-000007 step-000002/notes.txt "
                "step-000002/trainer step-000002/vocab.json step-000002/trainer/notes.partial\nstep-000007\n"));
    TRAIN(TINY "--save-every 0 --out last");
    CHECK(equal(succeed("echo last/step*").out, "last/step-000003\n"));
}

TEST(keep_spares_what_another_run_wrote) {
    succeed("seq 200 > a.txt");
    TRAIN(TINY "--data a.txt --save-every 1 --keep 0 --out old");
    TRAIN(TINY "--data a.txt --save-every 1 --keep 0 --out other");
    succeed("mkdir new; echo mine > new/latest; ln -s ../old/step-000003 new; cp -R other/step-000001 new");
    TRAIN("--out new --resume --steps 6 --keep 1");
    CHECK(equal(succeed("cd new; echo step*; cat latest").out, "step-000001 step-000003 step-000006\nmine\n"));
    CHECK(!*find_damage("old/step-000003", true).s && !*find_damage("new/step-000001", true).s);
    succeed("mkdir fork; mv old/step-000003 fork");
    for (size_t steps = 4; steps <= 5; steps++) TRAIN("--out fork --resume --steps %zu --keep 1", steps);
    CHECK(equal(succeed("cd fork; echo step*").out, "step-000003 step-000005\n"));
    succeed("cp -R fork/step-000005 fork/step-000009");
    REFUSED("fork/step-000009 holds step 5", "--out fork --resume --steps 9");
}

TEST(copies_of_a_run_are_other_runs) {
    TRAIN(TINY "--keep 1 --out run");
    succeed("cp -RP run fork");
    TRAIN("--out fork --resume --steps 5 --lr 1e-4");
    CHECK(equal(succeed("cd fork; echo step*; mv step-000005 ../run").out, "step-000005\n"));
    REFUSED("run/step-000005 was written by another run", "--out run --resume --steps 6");
    CHECK(records("run", "loss").count == 3);
    succeed("mv run/step-000005 .");
    TRAIN("--out run --resume --steps 6");
    succeed("mv step-000005 run");
    TRAIN("--out run --resume --steps 7");
    CHECK(equal(succeed("cd run; echo step*").out, "step-000005 step-000007\n"));
}

TEST(run_goes_on_from_what_its_folder_was_found_with) {
    TRAIN(TINY "--keep 1 --out run");
    succeed("echo '{\"run_i' > run/settings.json");
    CHECK(strstr(TRAIN("--out run --resume --steps 4").out, "--keep spares them"));
    CHECK(exists("run/settings.json.damaged") && exists("run/step-000003"));
    for (size_t i = 0; i < 2; i++) {
        succeed("rm -r run/step-000004");
        CHECK(!strstr(TRAIN("--out run --resume --steps 4").out, "--keep spares them"));
    }
}

// As zip and `cp -L` leave it.
TEST(latest_that_was_copied_as_a_folder) {
    TRAIN(TINY "--out run");
    succeed("cp -RL run copy");
    TRAIN("--out copy --resume --steps 4");
    CHECK(same_place("copy/latest", "copy/step-000004") && !*find_damage("copy/latest.old", true).s);
}

TEST(resume_overwrites_nothing_of_others) {
    succeed("mkdir mine; echo '{}' > mine/settings.json");
    REFUSED("settings.json is not a run's", TINY "--out mine --resume");
    CHECK(!exists("mine/log.jsonl"));
    succeed("mkdir run; echo '{\"step\": 1}' > run/log.jsonl");
    TRAIN(TINY "--out run --resume");
    CHECK(equal(contents("run/log.jsonl.old").at, "{\"step\": 1}\n") && records("run", "loss").count == 3);
}

TEST(damaged_checkpoint_is_skipped) {
    TRAIN(TINY "--steps 4 --save-every 2 --out whole");
    static const char *const files[] = {"model.safetensors", "trainer/adam_m.bin",    "trainer/adam_v.bin", STATE_FILE,
                                        CHECKSUM_FILE,       "tokenizer_config.json", "tokenizer.json"};
    for (size_t i = 0; i < 3 * LENGTH(files); i += 2) {
        succeed("rm -rf part; cp -RP whole part");
        Text path = text("part/step-000004/%s", files[i / 3]);
        Bytes file = contents(path.s);
        if (i % 3 == 0) file.at[file.size / 2]++;
        put_file(path.s, file.at, i % 3 == 1 ? file.size - 4 : file.size);
        if (i % 3 == 2) unlink(path.s);
        CHECK(strstr(TRAIN("--out part --resume").out, "skipped     part/step-000004"));
        CHECK(is_folder("part/step-000004.damaged"));
        check_same_run("whole", "part");
    }
    succeed("rm -rf part; cp -RP whole part; : > part/step-000004/config.json");
    CHECK(strstr(TRAIN("--init part --steps 0").out, "step-000004: config.json is not valid JSON"));
    succeed("cd part/step-000004/trainer; rm adam_v.bin; mkdir adam_v.bin");
    CHECK(strstr(TRAIN("--out part --resume").out, "adam_v.bin cannot be read"));
    edit_file("part/step-000004/" CHECKSUM_FILE, "\"model", "\"../step-000002/model");
    CHECK(strstr(find_damage("part/step-000004", true).s, "is no file of a checkpoint"));
    succeed("rm -r part/step-000004; rm part/step-00000?/model.safetensors");
    REFUSED("no whole checkpoint|model.safetensors is missing", "--out part --resume");
    CHECK(records("part", "loss").count == 4);
}

// dev/tests/python/test_faults.py fails every call of a save in turn, and kills runs.
TEST(failed_write_leaves_the_last_checkpoint) {
    TRAIN(TINY "--schedule constant --warmup 0 --steps 5 --out whole");
    TRAIN(TINY "--schedule constant --warmup 0 --keep 1 --out part");
    check_refusal(shell(text("ulimit -f 20; %s", COMMAND("--out part --resume --steps 4")).s), "a save",
                  "model.safetensors|cannot write");
    CHECK(!exists("part/step-000004") && !*find_damage("part/latest", true).s);
    TRAIN("--out part --resume --steps 5");
    CHECK(!exists("part/step-000004.partial"));
    check_same_run("whole", "part");
}

TEST(divergence_names_the_step_and_the_checkpoint) {
    REFUSED("validation loss after step 1 is not finite", TINY "--steps 1 --lr 1e38 --weight-decay 100");
    REFUSED("step 2 is not finite|no checkpoint", TINY "--lr 1e30 --out early");
    TRAIN(TINY "--out run");
    REFUSED("step 5 is not finite|run/step-000003|--resume", "--out run --resume --steps 9 --lr 1e30");
    CHECK(records("run", "loss").count == 4 && !*find_damage("run/latest", true).s && !exists("run/step-000005"));
}

TEST(signals_save_and_stop) {
    signal(SIGHUP, SIG_DFL);
    const int signals[] = {SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2, SIGXCPU};
    for (size_t i = 0; i < LENGTH(signals); i++) {
        succeed("rm -rf whole 'my run'");
        pid_t child = start_shell(text("exec %s", COMMAND(ENDLESS "--out 'my run'")).s);
        wait_for_a_step("my run");
        kill(child, signals[i]);
        Result r = finish_shell(child);
        CHECK(r.status == 75 && strstr(r.out, "--out 'my run' --resume"));
        size_t steps = records("my run", "loss").count;
        CHECK(is_folder(checkpoint_path("my run", steps).s));
        TRAIN("--out 'my run' --resume --steps %zu", steps + 2);
        TRAIN(ENDLESS "--steps %zu --out whole", steps + 2);
        check_same_run("whole", "my run");
    }
}

TEST(closed_stdout_costs_nothing) {
    TRAIN(TINY "--steps 30 --out whole");
    int ends[2];
    CHECK(pipe(ends) == 0 && close(ends[0]) == 0 && dup2(ends[1], 9) == 9);
    const char *const ways[] = {">&9", ">&-", ">&- <&- 2>&-"};
    for (size_t i = 0; i < LENGTH(ways); i++) {
        TRAIN(TINY "--steps 30 --sample-tokens 1e9 --out run%zu %s", i, ways[i]);
        check_same_run("whole", text("run%zu", i).s);
    }
}

TEST(one_run_to_a_folder) {
    pid_t child = start_shell(text("exec %s > /dev/null", COMMAND(ENDLESS "--out run")).s);
    wait_for_a_step("run");
    succeed("mv run/log.jsonl .");
    Result second = shell(COMMAND(ENDLESS "--steps 1 --out run --resume"));
    succeed("mv log.jsonl run");
    kill(child, SIGKILL);
    finish_shell(child);
    check_refusal(second, "a second run", "another train_moe");
    TRAIN(ENDLESS "--steps 1 --out run --resume");
    CHECK(records("run", "loss").count == 1);
}

TEST(run_whose_folder_was_taken_leaves_it_alone) {
    pid_t child = start_shell(text("exec %s 2> first.txt", COMMAND(ENDLESS "--keep 1 --out run > /dev/null")).s);
    wait_for_a_step("run");
    succeed("mv run moved");
    Result second = shell(COMMAND(TINY "--save-every 1 --keep 0 --out run"));
    kill(child, SIGTERM);
    CHECK(finish_shell(child).status == 1 && second.status == 0);
    CHECK(strstr(contents("first.txt").at, "run now holds another run"));
    CHECK(equal(succeed("cd run; echo step*").out, "step-000001 step-000002 step-000003\n"));
    CHECK(same_place("run/latest", "run/step-000003"));
}

TEST(keep_outlasts_the_loss_of_settings) {
    TRAIN(ENDLESS "--steps 1 --keep 1 --out run");
    succeed("rm run/log.jsonl");
    pid_t child = start_shell(text("exec %s > /dev/null", COMMAND("--steps 1000000000 --out run --resume")).s);
    wait_for_a_step("run");
    CHECK(unlink("run/settings.json") == 0);
    kill(child, SIGTERM);
    CHECK(finish_shell(child).status == 75);
    CHECK(!exists("run/step-000001") && !*find_damage("run/latest", true).s);
}

// The first run is played by this test, and has yet to open its log.
TEST(second_run_leaves_the_first_ones_tokens) {
    succeed("mkdir run; printf 'line\\r\\n%.0s' $(seq 99) > a.txt");
    Output first = {.path = {"run"}};
    lock_output(&first);
    REFUSED("another train_moe", TINY "--data a.txt --out run");
    CHECK(is_folder("run") && !exists("run/tokens"));
    close_output(&first);
    TRAIN(TINY "--data a.txt --out run");
    CHECK(is_folder("run/tokens"));
}

TEST(signal_during_an_evaluation_saves_and_finishes_it) {
    put_counting_shard("long.bin", 0, 40000, 23);
    pid_t child = start_shell(text("exec %s", COMMAND(TINY "--vocab 23 --data long.bin --val-data ./long.bin "
                                                           "--eval-tokens 0 --eval-every 1 --steps 999 --out run"))
                                  .s);
    wait_for_a_step("run");
    kill(child, SIGTERM);
    CHECK(finish_shell(child).status == 75 && records("run", "val_loss").count == records("run", "loss").count);
}

TEST(resume_before_the_first_step_or_checkpoint) {
    TRAIN(TINY "--family glm4_moe --steps 40 --out whole");
    succeed("cp -RP whole killed; rm -r killed/step-* killed/latest");
    CHECK(strstr(TRAIN("--out killed --resume").out, "start over"));
    check_same_run("whole", "killed");
    TRAIN(TINY "--family glm4_moe --steps 0 --out fresh");
    TRAIN("--out fresh --resume --steps 40");
    check_same_run("whole", "fresh");
}

TEST(resume_moves_what_follows_from_a_changed_flag) {
    TRAIN(TINY "--out run");
    const char *out = TRAIN("--out run --resume --steps 4 --lr 1e-4 --batch 6 --init nowhere").out;
    CHECK(strstr(out, "--min-lr from 0.003125 to 1e-05") && strstr(out, "--micro-batch from 4 to 6") &&
          !strstr(out, "nowhere"));
    TRAIN("--out run --resume --steps 5 --min-lr 0 --micro-batch 9");
    out = TRAIN("--out run --resume --steps 6 --lr 1e-3 --micro-batch 9").out;
    CHECK(!strstr(out, "--min-lr from") && !strstr(out, "--micro-batch from"));
}

TEST(resume_finds_its_data) {
    succeed("mkdir 'd[1]'; cd 'd[1]'; seq 100 > a.txt; ln -s nowhere broken");
    static const char *const flags[] = {"--data '*.txt'", "--data .", "--data a.txt --val-data ./a.txt"};
    for (size_t i = 0; i < LENGTH(flags); i++) {
        succeed(text("cd 'd[1]' && %s", COMMAND(TINY "%s --out runs/%zu", flags[i], i)).s);
        TRAIN("--out 'd[1]/runs/%zu' --resume --steps 4", i);
    }
}

// As after an edit or an upgrade, this binary's source is not what the run began with.
TEST(run_on_our_own_source_outlives_it) {
    succeed("seq 200 > a.txt");
    TRAIN(TINY_WITHOUT_DATA "--out own");
    CHECK(contents("own/tokens/own-source.txt").size == sizeof own_source);
    TRAIN(TINY "--data a.txt --schedule constant --steps 5 --out whole");
    TRAIN(TINY "--data a.txt --schedule constant --out run");
    const char *state = "run/latest/" STATE_FILE;
    Bytes before = contents(state);
    edit_file(state, "\"val_data\":", "\"data\": null, \"val_data\":");
    Bytes after = contents(state);
    edit_file("run/latest/" CHECKSUM_FILE, checksum_text(checksum(before.at, before.size, 0)).s,
              checksum_text(checksum(after.at, after.size, 0)).s);
    edit_file("run/settings.json", "\"val_data\":", "\"data\": null, \"val_data\":");
    REFUSED("our own source|trained on", "--out run --resume --steps 5");
    succeed("mkdir run/tokens; mv a.txt run/tokens/own-source.txt");
    TRAIN("--out run --resume --steps 5");
    check_same_run("whole", "run");
}

// The run in `out` has been resumed at step 4 of 8, and `original` has the log of all eight. Another vector width
// rounds otherwise.
static void check_goes_on_as(const char *out, const char *original) {
    static const char *const keys[] = {"step", "tokens",   "loss",     "aux_loss",     "grad_norm",
                                       "lr",   "max_load", "val_loss", "target_tokens"};
    Records got = records(out, "tokens");
    Records want = records(original, "tokens");
    CHECK(got.count == 5 && want.count == 10);
    for (size_t i = 0; i < got.count; i++)
        for (size_t k = 0; k < LENGTH(keys); k++)
            if (json_get(want.at[5 + i], keys[k]))
                check_near(keys[k], number(got.at[i], keys[k]), number(want.at[5 + i], keys[k]), 1e-5);
}

// dev/fixtures/format-1 was written by release 0.1.0, and must never change.
TEST(format_1_resumes) {
    succeed(text("cp -R %s/format-1/* . && mkdir run && cp -R step-000004 run", shell_word(fixtures.s).s).s);
    const char *out = TRAIN("--out run --resume --data shards").out;
    CHECK(strstr(out, "resumed     run/step-000004") && !strstr(strstr(out, "changed") + 1, "changed"));
    check_goes_on_as("run", ".");
    CHECK(same_files("run/latest/tokenizer.json", "step-000004/tokenizer.json"));
    succeed(text("%s encode --tokenizer shards --out again text.txt", tokenizer_program.s).s);
    CHECK(same_files("again/shard-000000.bin", "shards/shard-000000.bin"));
}

// dev/fixtures/format-2 was written by release 0.2.0, and must never change. One run is LoRA on examples, over the
// model of format-1. The other is of our own model type, with Muon, on a mixture.
TEST(format_2_resumes) {
    const Text from = shell_word(fixtures.s);
    succeed(text("cp -R %s/format-1/* %s/format-2/* . && mv step-000004 base", from.s, from.s).s);
    succeed("for run in adapter mixture; do mkdir run-$run && cp -R $run/step-000004 run-$run; done");
    TRAIN("--out run-adapter --resume --init base --data examples.jsonl");
    check_goes_on_as("run-adapter", "adapter");
    TRAIN("--out run-mixture --resume --mix 2:shards --mix 1:examples.jsonl");
    check_goes_on_as("run-mixture", "mixture");
    CHECK(json_get(records("run-mixture", "val_loss").at[0], "churn")); // so first_experts.bin was read
}

TEST(init_takes_the_newest_weights) {
    succeed("mkdir run; echo '{}' > run/config.json");
    TRAIN(TINY "--save-every 2 --out run");
    REFUSED("model's folder", TINY "--out run/latest --resume");
    succeed("rm run/step-000003/trainer/adam_m.bin");
    CHECK(strstr(TRAIN("--init run --steps 0").out, "weights     run/step-000003"));
    succeed("rm -r run/step-*/trainer");
    CHECK(strstr(TRAIN("--init run --steps 0").out, "weights     run/step-000003"));
    succeed("rm run/step-000003/model.safetensors; ln -s nowhere run/step-000004");
    const char *out = TRAIN("--init run --steps 0").out;
    CHECK(strstr(out, "step-000004: the folder cannot be opened") && strstr(out, "weights     run/step-000002"));
}
