// Following a message's remedy works: each case is refused, does what the message says, and then runs.
#pragma once
#include "dev/tests/c/harness.h"
#include "dev/tests/c/small_models.h"

// A remedy is followed to the letter: "drop --flag" takes that flag off the command line, and "use --flag value" adds
// those words. One that is in other words, such as "lower --seq-len", is spelled out in `added`.
typedef struct {
    const char *flags, *remedy, *added;
} Remedy;

static Text flags_after(Remedy r) {
    Text flags = text("%s ", r.flags);
    const char *drop = strstr(r.remedy, "drop --");
    if (drop) {
        const char *name = drop + strlen("drop ");
        const char *flag = strstr(flags.s, text("%.*s ", (int)strcspn(name, " "), name).s);
        CHECK(flag);
        const char *value = strchr(flag, ' ') + 1;
        flags = text("%.*s%s", (int)(flag - flags.s), flags.s, strchr(value, ' '));
    }
    const char *use = strstr(r.remedy, "use --");
    return text("%s%s %s", flags.s, use ? use + strlen("use ") : "", r.added ? r.added : "");
}

#define SHORT_RUN FIXED_TEXT "--seq-len 8 --batch 4 --steps 2 --eval-tokens 40 --no-save "

// `start` has the flags that come before each case's. Each case finds a fresh copy of moe/ as run/.
static void follow_remedies(const char *start, const Remedy *cases, size_t count) {
    for (const Remedy *r = cases; r < cases + count; r++) {
        succeed("rm -rf run; test ! -d moe || cp -RP moe run");
        REFUSED(r->remedy, "%s %s", start, r->flags);
        const char *out = TRAIN("%s %s", start, flags_after(*r).s).out;
        if (!strstr(out, "\nstep ") && !strstr(out, "\nvalidation ") && !strstr(out, "\"params\""))
            fail("`%s` did not start: %s", flags_after(*r).s, out);
    }
}

static void put_larger_tokenizer(void) {
    succeed(text("%s train --vocab 300 --out larger/tokenizer.json \"$TEST_TEXT\"", tokenizer_program.s).s);
}

TEST(remedies_with_flags) {
    static const Remedy cases[] = {
        {"--experts 0 --shared-experts 1", "use --shared-experts 0"},
        {"--top-k 1 --renormalize", "use --top-k 2"},
        {"--top-k 1 --renormalize", "use --renormalize=false"},
        {"--expert-groups 3", "use --expert-groups 1"},
        {"--expert-groups 2 --top-groups 3", "use --top-groups auto"},
        {"--expert-groups 4 --top-groups 1", "use --top-groups auto"},
        {"--rotary-fraction 0.4", "use --rotary-fraction 0.5625"},
        {"--rotary-fraction 0.01", "use --rotary-fraction 0.3125"},
        {"--kv-rank 4 --rope-dim 3", "use --rope-dim 4"},
        {"--kv-rank 4 --v-dim 0", "use --v-dim auto"},
        {"--heads 3", "give --head-dim", "--head-dim 4"},
        {"--heads 4 --kv-heads 6", "use --kv-heads 2"},
        {"--head-dim 7", "use --head-dim 8"},
        {"--family olmoe --dim 14", "use --head-dim 8"},
        {"--top-k 0", "raise --top-k", "--top-k 2"},
        {"--top-k 0", "use --experts 0"},
        {"--top-k 5", "use --experts 5"},
        {"--family glm4_moe --dense-layers 2", "use --dense-layers 1"},
        {"--dense-layers 2", "--experts 0", "--experts 0"},
        {"--expert-dim 0", "use --expert-dim auto"},
        {"--experts 0 --expert-dim 0", "raise --dense-dim", "--dense-dim 8"},
        {"--dry-run --layers 1024 --experts 200", "use --experts 128"},
        {"--dry-run --layers 8 --experts 16384 --dim 131072 --heads 32 --expert-dim 262144", "lower --experts",
         "--experts 8"},
        {"--tokenizer larger --vocab 299", "use --vocab auto"},
        {"--lr 1e-4 --min-lr 1e-3", "use --min-lr auto"},
        {"--experts 0 --ep 2", "use --ep 1"},
        {"--ep 3", "use --ep 1"},
        {"--ep 2", "use --ep 1"},
        {"--dry-run --gpus 2 --ep 4", "use --ep 2"},
        {"--dry-run --gpus 2 --ep 4", "start 4 ranks with --gpus", "--gpus 4"},
        {"--dry-run --gpus 3", "such as --batch 6", "--batch 6"},
        {"--dry-run --batch 200000 --micro-batch 200000 --seq-len 8192", "use --micro-batch auto"},
        {"--dry-run --experts 256 --top-k 256 --seq-len 16777216", "lower --seq-len", "--seq-len 1024"},
        {"--device cuda", "use --device cpu"}, // no GPU has a kernel for heads so narrow
    };
    put_larger_tokenizer();
    follow_remedies(TINY SHORT_RUN, cases, LENGTH(cases));
}

// A config's values stay when a flag changes its family.
TEST(remedies_with_a_config) {
    static const Remedy cases[] = {
        {"--config moe/latest --tokenizer larger", "use --vocab auto"},
        {"--config window.json", "use --seq-len 4"},
        {"--config moe/latest --layers 1", "use --dense-layers 0"},
        {"--config moe/latest --heads 1", "use --kv-heads 1"},
        {"--config moe/latest --experts 0", "use --shared-experts 0"},
    };
    put_larger_tokenizer();
    TRAIN(TINY "--family glm4_moe --kv-heads 2 --out moe");
    TRAIN(TINY "--family mixtral --out windowed");
    succeed("sed 's/\"sliding_window\": null/\"sliding_window\": 4/' windowed/latest/config.json > window.json");
    follow_remedies(SHORT_RUN, cases, LENGTH(cases));
}

TEST(remedies_with_saved_weights) {
    static const Remedy cases[] = {
        {"--init moe --dim 32", "drop --dim"},
        {"--init moe --dim 32", "for fresh weights drop --init"},
        {"--init moe --config dense/latest", "drop --config"},
        {"--init moe --config dense/latest", "for fresh weights drop --init"},
        {"--init moe --tokenizer larger", "drop --tokenizer"},
        {"--init moe --tokenizer larger", "for fresh weights drop --init"},
        {"--init moe --qk-norm none", "drop --qk-norm"},
        {"--init moe --top-k 1", "use --renormalize=false"},
        {"--init moe --top-k 9", "drop --top-k"},
        {"--init moe --top-k 0", "drop --top-k"},
        {"--init moe --ep 3", "use --ep 1"},
        {"--init top_1", "use --renormalize=false"},
        {"--init bare --tokenizer larger", "drop --init and use --tokenizer larger/tokenizer.json"},
        {"--init bare --tokenizer larger", "the tokenizer that those weights were trained with", "--tokenizer moe"},
        // Upcycling
        {"--init dense --experts 4 --top-k 1", "use --top-k 2"},
        {"--init dense --experts 1 --top-k 1", "use --renormalize=false"},
        {"--init dense --experts 1", "use --experts 2"},
        {"--init dense --experts 4 --top-k 0", "use --experts 0"},
        {"--init dense --experts 4 --expert-dim 12", "use --expert-dim 4"},
        {"--init dense --experts 6 --expert-dim 4", "use --experts 8"},
        {"--init dense --experts 8 --expert-dim 4 --top-k 2", "use --top-k 4"},
        {"--init dense --experts 8 --expert-dim 4 --expert-groups 4", "use --expert-groups 2"},
        {"--init dense --experts 4 --expert-groups 8", "does not divide --experts 4; use --expert-groups 4"},
        {"--init dense --experts 4 --shared-experts 1", "use --shared-experts 0"},
        {"--init dense --experts 4 --family olmoe", "drop --family"},
        // Resuming
        {"--out run --resume --dim 32", "drop --dim"},
        {"--out run --resume --dim 32", "give another --out and no --init", "--out other"},
        {"--out run --resume --config dense/latest", "drop --config"},
        {"--out run --resume --tokenizer larger", "drop --tokenizer"},
        {"--out run --resume --top-k 3", "drop --top-k"},
        {"--out run --resume --min-lr 1", "use --min-lr auto"},
        {"--out run --resume --ep 2", "use --ep 1"},
    };
    put_larger_tokenizer();
    TRAIN(TINY "--steps 1 --out moe");
    TRAIN(TINY "--steps 1 --family mixtral --experts 0 --out dense");
    TRAIN(TINY "--steps 0 --top-k 1 --out top_1");
    succeed("mkdir bare; cp moe/latest/config.json moe/latest/model.safetensors bare");
    follow_remedies(SHORT_RUN, cases, LENGTH(cases));

    // Saved weights cannot change their family or their vocabulary, so no message may offer that.
    static const char *const fixed[] = {"--init dense --experts 4 --top-k 1", "--init top_1",
                                        "--init bare --tokenizer larger"};
    for (size_t i = 0; i < LENGTH(fixed); i++) {
        const char *remedy = strchr(shell(COMMAND(SHORT_RUN "%s", fixed[i])).err, ';');
        CHECK(remedy && !strstr(remedy, "--family") && !strstr(remedy, "--vocab"));
    }
    CHECK(strstr(TRAIN(SHORT_RUN "--init moe --tokenizer dense").out, "--tokenizer has no effect"));
}

TEST(remedies_for_tuning) {
    static const Remedy cases[] = {
        {"--lora 4", "drop --lora"},
        {"--lora 4", "give that as --init", "--init base"},
        {"--freeze embedding,attention,router,experts,norms,head", "drop --freeze"},
        {"--init base --lora 4 --top-k 3", "drop --lora"},
        {"--init moe --lora 8", "drop --lora"},
        {"--init moe --lora-alpha 3", "drop --lora-alpha"},
        {"--out run --resume --lora 8", "drop --lora"},
        {"--out run --resume --freeze experts", "drop --freeze"},
        {"--export base", "choose another --export", "--export other"},
    };
    TRAIN(TINY "--steps 1 --no-save --export base");
    TRAIN(FIXED_TEXT "--seq-len 8 --batch 4 --steps 1 --eval-tokens 40 --init base --lora 4 --out moe");
    follow_remedies(SHORT_RUN, cases, LENGTH(cases));
}

TEST(remedies_for_folders_and_data) {
    static const Remedy cases[] = {
        {"--resume", "needs --out", "--out run"},
        {"--out run", "add --resume", "--resume"},
        {"--out run", "choose another folder", "--out other"},
        {"--out run/latest --resume", "give the folder of a run", "--out run"},
        {"--gpus 2", "--dry-run --device cpu", "--dry-run"},
        {"--vocab 100", "a larger --vocab", "--vocab 300"},
        {"--data ids.bin", "its size with --vocab", "--vocab 300"},
        {"--data ids.bin", "give their --tokenizer", "--tokenizer larger"},
        {"--data ids.bin --vocab 280", "give the --vocab", "--vocab 300"},
        {"--data ids.bin --vocab 300 --val-data short.txt", "--tokenizer that made the tokens", "--tokenizer larger"},
        {"--data short.txt --seq-len 64", "lower --seq-len", "--seq-len 8"},
        {"--data short.txt --seq-len 2 --val-data one.bin --vocab 257", "--eval-every 0", "--eval-every 0"},
        {"--data body.jsonl", "--text-key", "--text-key body"},
        {"--data ids.bin --vocab 300 --doc-mask", "give the data's --tokenizer", "--tokenizer larger"},
        {"--data ids.bin --vocab 300 --doc-mask", "use --doc-mask=false"},
        {"--data late.jsonl", "use --seq-len 16"},
        {"--data single.jsonl", "name a file as --val-data", "--val-data single.jsonl"},
        {"--data single.jsonl --val-data unlabelled.jsonl --vocab 257", "use --eval-every 0"},
        {"--data ids.jsonl", "its size with --vocab", "--vocab 300"},
        {"--data ids.jsonl --vocab 280", "give the --vocab", "--vocab 300"},
    };
    put_larger_tokenizer();
    put_counting_shard("ids.bin", 280, 200, 300);
    put_counting_shard("one.bin", 0, 1, 257);
    put_text("short.txt", "Too short for a long sequence.");
    succeed("for i in 1 2 3; do echo '{\"prompt\": \"A long question\", \"completion\": \"!\"}'; done > late.jsonl");
    succeed("for i in 1 2 3; do echo '{\"input_ids\": [1, 2, 299]}'; done > ids.jsonl");
    put_text("single.jsonl", "{\"prompt\": \"a\", \"completion\": \"b\"}");
    put_text("unlabelled.jsonl", "{\"input_ids\": [1, 2], \"labels\": [-100, -100]}");
    put_text("body.jsonl", "{\"body\": \"The text is in another field.\"}\n");
    TRAIN(TINY "--steps 1 --out moe");
    follow_remedies(TINY SHORT_RUN, cases, LENGTH(cases));
}

TEST(remedies_for_other_data_and_branches) {
    static const Remedy cases[] = {
        {"--out run --resume --data a.txt", "use --new-data"},
        {"--out run --resume --data c.txt", "use --new-data"},
        {"--out run --resume --mix 1:a.txt --mix 1:c.txt", "use --new-data"},
        {"--out run --resume --mix 1:a.txt --mix 2:b.txt", "use --new-data"},
        {"--out run --resume --mix 1:a.txt", "give them all", "--mix 1:b.txt"},
        {"--resume-from moe --out other --data c.txt", "use --new-data"},
        {"--resume-from moe", "needs --out", "--out given"},
        {"--resume-from moe --out longer --steps 1", "use --steps 2"},
        {"--resume-from moe --out run", "choose another --out", "--out another"},
        {"--resume-from moe --out run", "drop --resume-from and use --resume"},
        {"--resume-from moe --out branch", "add --resume", "--resume"},
    };
    succeed("for name in a b c; do seq -f \"$name %g\" 100 > $name.txt; done");
    TRAIN(TINY "--mix 1:a.txt --mix 1:b.txt --steps 1 --out moe");
    TRAIN("--resume-from moe --steps 2 --no-save --out branch");
    follow_remedies("--steps 2 --no-save ", cases, LENGTH(cases));
}

// Returns why no GPU could run these flags. It needs no card, nor a build with CUDA.
static Text gpu_message(const char *flags) {
    const Run *run = bare_run(flags);
    return gpu_model_problem(&run->options, &run->saved);
}

TEST(remedies_for_shapes_on_a_gpu) {
    static const Remedy cases[] = {
        {"--head-dim 8", "make --head-dim 32", "--head-dim 32"},
        {"--expert-dim 9", "change --expert-dim from 9 to 16", "--expert-dim 16"},
        {"--experts 64 --top-k 64", "lower --top-k", "--top-k 8"},
        {"--precision fp32", "use --precision auto"},
    };
    const char *model = "--layers 1 --dim 64 --heads 2";
    for (const Remedy *r = cases; r < cases + LENGTH(cases); r++) {
        CHECK(strstr(gpu_message(text("%s %s", model, r->flags).s).s, r->remedy));
        CHECK(!*gpu_message(text("%s %s", model, flags_after(*r).s).s).s);
    }
    TRAIN(TINY "--steps 1 --out narrow");
    CHECK(equal(gpu_message("--init narrow").s, "heads of 8 have no GPU kernel; take another model"));
}

TEST(hub_name_gets_the_command_that_downloads_it) {
    static const char *const flags[] = {"--init", "--config", "--tokenizer"};
    for (size_t i = 0; i < LENGTH(flags); i++) {
        REFUSED("`hf download owner/model-1.5B --local-dir owner/model-1.5B", "%s owner/model-1.5B", flags[i]);
        REFUSED("`hf download OWNER/model --local-dir model", "%s model", flags[i]);
        static const char *const paths[] = {"./model", "/model", "a/b/c", "model/", "config.json", "'a b/c'"};
        for (size_t j = 0; j < LENGTH(paths); j++)
            CHECK(!strstr(shell(COMMAND("%s %s", flags[i], paths[j])).err, "hf download"));
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// Memory and the disk. A test cannot shrink the machine, so these ask about one of a given size.

// Returns what would be said of these flags on a machine with `available` bytes.
static Text memory_message(const char *flags, size_t available) {
    Options o = bare_run(flags)->options;
    Plan plan = plan_for_cpu(&o, strstr(flags, "--micro-batch auto") ? AUTO : o.micro_batch, &cpu_backend, available);
    const Text problem = memory_problem(&cpu_backend, &plan, "it has little", available);
    plan_free(&plan);
    return problem;
}

TEST(remedies_for_memory) {
    static const Remedy cases[] = {
        {"--micro-batch 8", "use --micro-batch auto"},
        {"--micro-batch 1", "use --recompute"},
        {"--micro-batch 8", "use --micro-batch auto --recompute"},
        {"--micro-batch 1 --recompute", "lower --seq-len", "--seq-len 64"},
    };
    // Each machine is just large enough for these flags.
    static const char *const fitting[] = {"", "--recompute", "--recompute", "--recompute --seq-len 64"};
    const char *model = SMALL "--layers 4 --batch 8 --seq-len 256";
    for (size_t i = 0; i < LENGTH(cases); i++) {
        const size_t available = bare_run(text("%s --micro-batch 1 %s", model, fitting[i]).s)->setup.memory.total;
        CHECK(ends_with(memory_message(text("%s %s", model, cases[i].flags).s, available).s, cases[i].remedy));
        CHECK(!*memory_message(text("%s %s", model, flags_after(cases[i]).s).s, available).s);
    }
}

TEST(remedies_for_the_disk) {
    enum { SIZE = 100, SAVES = 9 };
    CHECK(ends_with(disk_problem(SAVES, 0, 0, SIZE, 2 * SIZE).s, "use --keep 1"));
    CHECK(!*disk_problem(SAVES, 1, 0, SIZE, 2 * SIZE).s);
    CHECK(ends_with(disk_problem(SAVES, 5, 1, SIZE, SIZE).s, "use --keep 1")); // the present one makes way
    CHECK(!*disk_problem(SAVES, 1, 1, SIZE, SIZE).s);
    CHECK(ends_with(disk_problem(SAVES, 2, 0, SIZE, SIZE).s, "use --save-every 0"));
    const size_t saves = saves_to_come(&(Options){.steps = SAVES, .save_every = 0}, 0, NAN);
    CHECK(!*disk_problem(saves, 2, 0, SIZE, SIZE).s);
    CHECK(ends_with(disk_problem(SAVES, 2, 0, SIZE, SIZE - 1).s, "use --no-save"));
}
