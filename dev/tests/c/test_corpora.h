// What is read, skipped and warned of in the folders that people keep, and data that changes under a run. The kinds
// that need Python are in dev/tests/python/test_corpora.py.
#pragma once
#include "dev/tests/c/runs.h"
#include "dev/tests/c/test_data.h"

// The output must have each of the |-separated phrases.
static void check_says(const char *out, const char *phrases) {
    for (int i = 0; *choice_name(phrases, i).s; i++)
        if (!strstr(out, choice_name(phrases, i).s))
            fail("\"%s\" is missing from:\n%s", choice_name(phrases, i).s, out);
}

#define RECORDS(count) "seq " #count " | sed 's/.*/{\"text\": \"record &\"}/'"

TEST(double_star_reaches_every_depth) {
    succeed("mkdir -p t/a/b/c t/.git && printf 0 > t/x.txt && printf 1 > t/a/x.txt && printf 2 > t/a/b/x.txt && "
            "printf 3 > t/a/b/c/x.txt && printf no > t/a/x.md && printf no > t/.git/x.txt");
    check_text("t/**/*.txt", "3$2$1$0$");
    check_text("**/*.txt", "3$2$1$0$");
    check_text("t/**/b/*.txt", "2$");
    check_text("*/a/**", "3$2$no$1$");
    REFUSED("matches no file", TINY "--data 't/**/*.none'");
}

TEST(a_few_odd_files_are_skipped) {
    succeed(
        "mkdir s && cp \"$TEST_TEXT\" s/main.py && echo '{\"name\": \"x\"}' > s/package.json && "
        "printf 'PK\\003\\004' > s/old.zip && head -c 600 /dev/zero > s/font.bin && tar czf s/all.tgz s/package.json");
    check_says(TRAIN(TINY "--data s").out, "1 text file; skipped 4 odd|warning     skipped s/font.bin, s/all.tgz");
    REFUSED("s/package.json|no string \"text\"", TINY "--data s/package.json");
    REFUSED("s/all.tgz|tar xf", TINY "--data s/all.tgz");

    // A broken part of a corpus is never odd, however small it is.
    succeed("printf '{\"text\": \"a\"}\\n{\"te' > s/part.jsonl");
    REFUSED("s/part.jsonl: line 2", TINY "--data s");
}

TEST(a_file_means_the_same_wherever_it_is_found) {
    succeed("mkdir d && seq 99 | sed 's/.*/{\"question\": \"q &\"}/' > d/data.json");
    static const char *const ways[] = {"d", "'d/*'", "'**/*.json'", "d/data.json"};
    for (size_t i = 0; i < LENGTH(ways); i++) {
        REFUSED("d/data.json|no string \"text\"|--text-key|question", TINY "--data %s", ways[i]);
        check_says(TRAIN(TINY "--data %s --text-key question", ways[i]).out, "1 JSONL file|445 tokens to train on");
    }
}

TEST(links_in_folders_and_globs) {
    succeed("mkdir d && seq 999 > d/a.txt && ln -s a.txt d/b.txt && ln -s nowhere d/c.txt");
    static const char *const ways[] = {"d", "'d/*'", "'d/**/*.txt'"};
    for (size_t i = 0; i < LENGTH(ways); i++)
        check_says(TRAIN(TINY "--data %s", ways[i]).out,
                   "2 text files; skipped 1 empty|warning     d/a.txt and d/b.txt are the same file");
    REFUSED("d/c.txt: cannot read", TINY "--data d/c.txt");
}

TEST(json_is_learnt_as_text_by_the_remedy) {
    succeed("{ echo '{\"level\": info}'; seq 999; } > log.txt && { echo '[1,'; seq 999; } > list.json");
    REFUSED("name it .txt and put a line of plain text first", TINY "--data log.txt");
    REFUSED("name it .txt\n", TINY "--data list.json");
    succeed("mkdir d && { echo The log; cat log.txt; } > d/log.txt && mv list.json d/list.txt");
    check_says(TRAIN(TINY "--data d").out, "2 text files\n");
}

TEST(a_data_sets_metadata_is_skipped) {
    succeed("mkdir -p d/data && cp \"$TEST_TEXT\" d/README.md && echo '{\"default\": {}}' > d/dataset_infos.json");
    succeed(RECORDS(300) " > d/data/train.jsonl && " RECORDS(30) " > d/data/test.jsonl");
    check_says(TRAIN(TINY "--data d").out,
               "2 JSONL files; skipped 2 of metadata (d/README.md|warning     d/data/test.jsonl seems to be a test");
    CHECK(!strstr(TRAIN(TINY "--data d --val-data d/data/test.jsonl").out, "warning"));

    // Among texts, a README is one more text, and a name such as test says nothing by itself.
    succeed("rm -r d/data d/*.json && echo a | tee d/test.py d/train.py > d/test.txt");
    const char *out = TRAIN(TINY "--data d").out;
    CHECK(strstr(out, "4 text files\n") && !strstr(out, "warning"));
    put_text("d/train.txt", "a");
    check_says(TRAIN(TINY "--data d").out, "d/test.txt seems to be a test");
}

TEST(guesses_and_omissions_get_a_warning) {
    succeed("mkdir d v && head -c 9000 /dev/zero > d/0.ds && seq 99 > d/0.ds.metadata && seq 999 | tee v/a > v/b");
    check_says(TRAIN(TINY "--data d").out, "most of the bytes are skipped|d/0.ds");
    succeed(RECORDS(50) " > null.jsonl && yes '{\"text\": null}' | head -n 950 >> null.jsonl");
    check_says(TRAIN(TINY "--data null.jsonl --out run").out, "950 of 1000 records (95%) are left out");
    check_says(TRAIN("--out run --resume --steps 4").out, "950 of 1000 records"); // it is in the token cache
    succeed("seq 99 | sed 's/$/,body/' > table.csv");
    check_says(TRAIN(TINY "--data table.csv").out, "table.csv is read as text|--text-key");
    check_says(TRAIN(TINY "--text-key body").out, "--text-key has no effect");
    check_says(TRAIN(TINY "--val-data v").out, "reaches only 1 of the 2 files of --val-data, and not v/b");
    CHECK(!strstr(TRAIN(TINY "--val-data v --eval-tokens 0").out, "warning"));

    put_file("bare.bin", random_ints(99, 300), 99 * sizeof(int));
    check_says(TRAIN(TINY "--data bare.bin --vocab 300").out, "bare.bin has no header, so it is taken to hold 32-bit");
    succeed("{ printf 'Gr\\303\\274\\303\\237e '; cat \"$TEST_TEXT\"; } | head -c 6000 > text.bin");
    check_says(TRAIN(TINY "--data text.bin --vocab 50257").out, "1 text file");
    put_file("litgpt.bin", "LITPKDS\1\0\0\0\0\0\0\0\4\2\0\0\0\0\0\0\0\1\0\0\0\2\0\0\0", 32);
    REFUSED("litgpt.bin|LitGPT", TINY "--data litgpt.bin --vocab 70000");
}

// ---------------------------------------------------------------------------------------------------------------------
// Decompressors

// The files are read several at a time, and the largest comes first, so the tokens of the others have to wait.
TEST(compressed_files_keep_their_order) {
    make_folders("plain");
    for (size_t i = 0; i < 2 * MAX_OPEN_FILES; i++)
        succeed(
            text("seq %zu %zu | sed 's/.*/{\"text\": \"&\"}/' > plain/%02zu.jsonl", i, i % 7 ? 99 : 90000 - i, i).s);
    succeed("seq 99999 > plain/03.txt && cp -R plain packed && gzip packed/*[0-8].*");
    put_counting_shard("plain/04.bin", 0, 99, 257);
    put_counting_shard("packed/04.bin", 0, 99, 257);
    TRAIN(TINY "--data plain --out a");
    for (int threads = 1; threads <= 5; threads += 4) {
        succeed(text("rm -rf b; OMP_NUM_THREADS=%d %s", threads, COMMAND(TINY "--data packed --out b")).s);
        succeed("cmp a/tokens/*.cache b/tokens/*.cache");
    }
}

TEST(a_failing_decompressor_is_an_error) {
    succeed(
        "mkdir d bin && " RECORDS(200000) " | gzip > whole.jsonl.gz && head -c 400000 whole.jsonl.gz > d/cut.jsonl.gz");
    REFUSED("d/cut.jsonl.gz|copy it again", TINY "--data d --out new/run");
    CHECK(!exists("new"));

    // This one writes only whole lines, so nothing but its status shows the failure.
    static const char *const endings[][2] = {{"exit 3", "status 3"}, {"kill -9 $$", "signal"}};
    for (size_t i = 0; i < LENGTH(endings); i++) {
        put_text("bin/gzip", text("#!/bin/sh\n%s\n%s\n", RECORDS(200000), endings[i][0]).s);
        succeed("chmod +x bin/gzip");
        const Text command = text("PATH=\"$PWD/bin:$PATH\" %s", COMMAND(TINY "--data whole.jsonl.gz"));
        check_refusal(shell(command.s), command.s, text("whole.jsonl.gz|gzip|%s", endings[i][1]).s);
    }
}

TEST(a_missing_program_is_named) {
    put_text("a.jsonl.zst", "\x28\xB5\x2F\xFD");
    put_text("a.parquet", "PAR1\x15");
    static const char *const cases[][2] = {{"a.jsonl.zst", "a.jsonl.zst|apt install zstd"},
                                           {"a.parquet", "a.parquet|apt install python3"}};
    if (*environment("RUNNER", "")) succeed(text("ln -s \"$(command -v %s)\" .", split(getenv("RUNNER")).at[1]).s);
    for (size_t i = 0; i < LENGTH(cases); i++) {
        const Text command = text("PATH=\"$PWD\" %s", COMMAND(TINY "--data %s", cases[i][0]));
        check_refusal(shell(command.s), command.s, cases[i][1]);
    }
}

TEST(file_names_never_meet_a_shell) {
    succeed("mkdir d && " RECORDS(99) " | gzip > 'd/-$(touch x); `touch x` \".jsonl.gz'");
    check_says(TRAIN(TINY "--data d").out, "1 JSONL file (1 compressed)");
    CHECK(!exists("x") && !exists("d/x"));
}

// ---------------------------------------------------------------------------------------------------------------------
// Data that changes

TEST(a_run_never_reads_its_own_files) {
    succeed("mkdir c && cp \"$TEST_TEXT\" c/a.txt && seq 99 > c/b.txt");
    static const char *const patterns[] = {"c", "'c/*'", "'c/**/*'"};
    for (size_t i = 0; i < LENGTH(patterns); i++) {
        succeed("rm -rf c/latest c/step-* c/tokens c/*.json*");
        succeed(text("%s > c/output.txt", COMMAND(TINY "--data %s --out c", patterns[i])).s);
        succeed(text("%s >> c/output.txt", COMMAND("--out c --resume --steps 4")).s);
        CHECK(records("c", "loss").count == 4);
    }
}

TEST(changed_data_is_refused_by_its_file) {
    succeed("mkdir d && seq 1000 1999 > d/a.txt && seq 2000 2999 > d/b.txt && seq 3000 3999 > d/c.txt && cp -R d kept");
    TRAIN(TINY "--data d --out run");
    static const char *const changes[][2] = {{"seq 5000 5999 > d/b.txt", "d/b.txt is new or has changed"},
                                             {"echo more > d/new.txt", "d/new.txt is new or has changed"},
                                             {"rm d/a.txt", "d/a.txt is no longer among its files"}};
    for (size_t i = 0; i < LENGTH(changes); i++) {
        succeed(changes[i][0]);
        REFUSED(changes[i][1], "--out run --resume --steps 4");
        succeed("rm -r d && cp -R kept d");
    }
    TRAIN("--out run --resume --steps 4 --data kept");
}

// Release 0.1.0 learnt a data set's README, and its state had no "data_rules".
TEST(a_run_whose_data_is_now_read_otherwise_resumes) {
    succeed("mkdir d && seq 999 > d/README.txt && " RECORDS(999) " > d/train.jsonl");
    succeed("mv d/README.txt d/0.txt");
    TRAIN(TINY "--data d --out run");
    succeed("mv d/0.txt d/README.txt");
    REFUSED("is not what", "--out run --resume --steps 4");

    const Bytes before = contents("run/latest/" STATE_FILE);
    edit_file("run/latest/" STATE_FILE, "\"data_rules\"", "\"unused_key\"");
    const Bytes after = contents("run/latest/" STATE_FILE);
    edit_file("run/latest/" CHECKSUM_FILE, checksum_text(checksum(before.at, before.size, 0)).s,
              checksum_text(checksum(after.at, after.size, 0)).s);
    check_says(TRAIN("--out run --resume --steps 4").out, "warning     the release that saved this run");
    CHECK(!strstr(TRAIN("--out run --resume --steps 5").out, "warning"));
}

TEST(data_that_changes_under_a_run_stops_it) {
    static const char *const changes[] = {": > book.txt",
                                          "printf X | dd of=book.txt bs=1 seek=9000 conv=notrunc 2> dd"};
    for (size_t i = 0; i < LENGTH(changes); i++) {
        succeed("rm -rf run; cp \"$TEST_TEXT\" book.txt; touch -t 200001010000 book.txt");
        const pid_t run = start_shell(text("exec %s", COMMAND(ENDLESS "--data book.txt --out run")).s);
        wait_for_a_step("run");
        CHECK(system(changes[i]) == 0); // NOLINT(cert-env33-c): `succeed` would overwrite the run's output
        check_refusal(finish_shell(run), changes[i], "book.txt has been cut or rewritten");
        succeed("cp \"$TEST_TEXT\" book.txt");
        TRAIN("--out run --resume --steps %zu", records("run", "loss").count + 1);
        CHECK(exists("run/latest"));
    }
}
