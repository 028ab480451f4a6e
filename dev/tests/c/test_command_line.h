// The trainer as a user meets it: flags, refusals, the log, evaluation and sampling.
#pragma once
#include "dev/tests/c/harness.h"
#include "dev/tests/c/runs.h"
#include "dev/tests/c/small_models.h"

TEST(help_and_version) {
    const char *help = TRAIN("--help").out;
    CHECK(strstr(help, "Examples:") && strstr(help, "[0.95]"));
    FOR_OPTIONS(flag) CHECK(strstr(help, text("\n  --%s ", flag->name).s));
    size_t first_flags = 0;
    for (const char *at = help; (at = strstr(at + 1, "\n  --")) < strstr(help, "\nModel:");) first_flags++;
    CHECK(first_flags == 20);
    CHECK(equal(TRAIN("--version").out, "train_moe " VERSION "\n"));
}

TEST(bad_flags) {
    static const char *const cases[][2] = {
        {"--expert 4", "did you mean --experts"},
        {"--zzzzzzzz", "--help"},
        {"book.txt", "not a flag"},
        {"--steps", "needs a value"},
        {"--out --resume", "--out needs a value"},
        {"--text-key --steps=5", "--text-key needs a value"},
        {"--experts 8x", "--experts|whole number"},
        {"--steps -1", "--steps"},
        {"--steps 1.5", "--steps"},
        {"--lr nan", "--lr"},
        {"--lr=", "--lr"},
        {"--beta2 1", "--beta2"},
        {"--batch 0", "--batch"},
        {"--family gpt", "qwen3_moe|glm4_moe"},
        {"--recompute=maybe", "true"},
        {"--out ''", "--out"},
        {"--device cuda --head-dim 6", "--device cpu"},
        {"--top-k 9", "--top-k 9|--experts 8"},
        {"--top-k 0", "--experts 0"},
        {"--heads 3", "--head-dim"},
        {"--kv-heads 3", "--kv-heads"},
        {"--head-dim 7", "odd"},
        {"--expert-dim 0", "--expert-dim"},
        {"--lr 1e-4 --min-lr 1e-3", "--min-lr"},
        {"--top-k 1 --renormalize", "renormalising|--renormalize=false"},
        {"--router tanh", "softmax|sigmoid"},
        {"--family glm4_moe --dense-layers 4", "--experts 0"},
        {"--init nowhere", "nowhere"},
        {"--init .", "config.json"},
        {"--config nowhere.json", "nowhere.json"},
        {"--dim 16384 --experts 4096", "memory|--dry-run"},
        {"--batch 100000 --micro-batch 100000 --seq-len 8192", "--micro-batch"},
        {"--steps 1000000000000 --save-every 1 --keep 0", "disk|--keep"},
        {"--out /dev/null/run", "/dev/null"},
    };
    for (size_t i = 0; i < LENGTH(cases); i++) REFUSED(cases[i][1], FIXED_TEXT "%s", cases[i][0]);
    CHECK(!exists("runs"));
}

TEST(dry_run) {
    // Mixtral 8x7B, whose published counts are 46.7B and 12.9B.
    const char *mixtral = "--family mixtral --layers 32 --dim 4096 --heads 32 --kv-heads 8 --vocab 32000 "
                          "--expert-dim=14336 --data none --dry-run";
    const Json *j = parse(TRAIN("--dim 8 %s", mixtral).out);
    const Json *memory = json_get(j, "memory_per_rank");
    CHECK(number(j, "params") == 46702792704 && number(j, "active_params") == 12879925248);
    CHECK(number(memory, "gradients") == 4 * number(j, "params") &&
          number(memory, "optimizer") == 8 * number(j, "params"));
    check_near("checkpoint", number(j, "checkpoint_bytes"), 12 * number(j, "params"), 1e-5);
    CHECK(number(j, "flops_per_token") == number(parse(TRAIN("%s --recompute", mixtral).out), "flops_per_token"));
    CHECK(number(json_get(parse(TRAIN("%s --steps 0", mixtral).out), "memory_per_rank"), "optimizer") == 0 &&
          !exists("runs"));
}

// None of this needs a card, or a build with CUDA.
TEST(dry_run_for_a_card) {
    const char *olmoe = "--family olmoe --layers 16 --dim 2048 --heads 16 --experts 64 --top-k 8 --expert-dim 1024 "
                        "--vocab 50304 --seq-len 4096 --batch 64 --tokens 1e10 --device auto --peak-tflops auto "
                        "--dry-run";
    static const char *const too_small[] = {"--card H100", "--card rtx-4090 --gpus 2",
                                            "--card A100 --gpus 8 --micro-batch 8"};
    for (size_t i = 0; i < LENGTH(too_small); i++) {
        const Result r = shell(COMMAND("%s %s", olmoe, too_small[i]));
        const Json *plan = parse(r.out);
        const char *suggested = json_text(json_get(plan, "suggest"));
        CHECK(r.status == 0 && strstr(r.out, "\"fits\": false") && *suggested);
        CHECK(strstr(r.err, "does not fit") && strstr(r.err, suggested));
        CHECK(number(json_get(plan, "memory_per_rank"), "total") > number(plan, "available_bytes"));

        const Result after = shell(COMMAND("%s %s %s", olmoe, too_small[i], suggested));
        CHECK(strstr(after.out, "\"fits\": true") && strstr(after.err, "The run fits"));
    }
    const Json *plan = parse(shell(COMMAND("%s --card H100 --gpus 8 --data 'elsewhere/*'", olmoe)).out);
    check_near("tokens", number(plan, "total_tokens"), 1e10, 1e-4);
    check_near("hours", number(plan, "hours"), 1e10 * number(plan, "flops_per_token") / (0.3 * 8 * 989e12) / 3600,
               1e-3);
    REFUSED("--card H1000|H100, ", "%s --card H1000", olmoe);
    REFUSED("--card|--device", "%s --card H100 --device cpu", olmoe);
}

TEST(micro_batch_is_what_fits) {
    Run *run = bare_run(SMALL "--batch 64 --micro-batch 1");
    size_t least = run->setup.memory.total;
    size_t before = 0;
    for (size_t factor = 1; factor < 1000; factor *= 4) {
        Plan plan = plan_for_cpu(&run->options, AUTO, &cpu_backend, factor * least);
        CHECK(plan_fits(&cpu_backend, &plan, factor * least) && plan.micro_batch >= before);
        before = plan.micro_batch;
        plan_free(&plan);
    }
    CHECK(before == 64);
}

// ---------------------------------------------------------------------------------------------------------------------
// The table of flags

// Returns a value that the flag accepts, and that is not the one in `values`.
static Text another_value(const void *values, const Flag *flag) {
    const Text now = flag_get(values, flag);
    if (flag->type == COUNT || flag->type == REAL) {
        const double x = equal(now.s, "auto") ? flag->least : strtod(now.s, NULL);
        return text("%.17g", x + 2 <= flag->most ? x + 2 : x / 2);
    }
    if (is_string_flag(flag)) return text("/another");
    if (flag->type == WEIGHTED_PATHS) return text("2:/another");
    const Text first = choice_name(flag_choices(flag).s, 0);
    return equal(now.s, first.s) ? choice_name(flag_choices(flag).s, 1) : first;
}

static Config through_config_json(const Config *c) {
    Bytes printed = config_fingerprint(*c);
    const Json *json = parse(printed.at);
    free(printed.at);
    return config_read((ConfigFile){.json = json, .path = "config.json"});
}

// This holds for a new row too, whichever way its key is given.
TEST(config_json_keeps_every_model_flag) {
    FOR_FLAGS(flag, model_flags) {
        bool kept_by_some_family = false;
        for (size_t i = 0; i < NUM_VARIANTS; i++) {
            Config c = bare_run(text(SMALL "%s", variant_flags(i)).s)->options.model;
            Config again = through_config_json(&c);
            CHECK(!*model_difference(&c, &again).s);
            if (!c.experts) continue; // a dense model has no use for some flags
            flag_set(&c, flag, another_value(&c, flag).s);
            if (c.dense_layers && !c.dense_dim) continue; // no start gives a dense layer without a width
            again = through_config_json(&c);
            kept_by_some_family |= !flag_differs(&c, &again, flag);
        }
        if (!kept_by_some_family) fail("config.json loses --%s", flag->name);
    }
}

TEST(each_flag_follows_its_rule_on_resume) {
    const Options defaults = parse_options(1, (char *[]){"train_moe"});
    FOR_OPTIONS(flag) {
        SavedRun saved = {.file = parse("{}"), .options = defaults, .has_checkpoint = true, .progress.step = 1};
        flag_set(&saved.options, flag, lasting(another_value(&defaults, flag).s));
        saved.options.source[row_of(flag)] = FROM_EARLIER_COMMAND;
        Options typed = defaults;
        typed.gpus = flag->on_resume == FITTED_TO_RANKS ? 6 : 1;
        const ResumeRule rule = resume_rule(flag);

        // When this command line is silent about it
        Options merged = merge_flags(&typed, &saved);
        const bool inherited = rule != NOT_INHERITED && rule != FROM_CHECKPOINT;
        CHECK(!flag_differs(&merged, inherited ? &saved.options : &typed, flag));
        CHECK(merged.source[row_of(flag)] == (inherited ? FROM_EARLIER_COMMAND : FROM_DEFAULT));

        // When it gives the flag again
        typed.source[row_of(flag)] = FROM_THIS_COMMAND;
        merged = merge_flags(&typed, &saved);
        CHECK(!flag_differs(&merged, rule == FIRST_START ? &saved.options : &typed, flag));

        for (int i = 0; flag->follows && *choice_name(flag->follows, i).s; i++)
            CHECK(find_flag(option_table, LENGTH(option_table), choice_name(flag->follows, i).s) != flag);
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// Runs

TEST(log_and_banner) {
    const char *out =
        TRAIN(TINY "--steps 5 --eval-every 2 --peak-tflops 0.5 --recompute --profile --prompt '\"\\\t' --out run").out;
    static const char *const phrases[] = {"in total", "active", "memory", "thread",    "peak 500 GFLOP/s",  "epochs",
                                          "step 5/5", "MFU",    "left",   "GFLOP/s\n", "attention backward"};
    for (size_t i = 0; i < LENGTH(phrases); i++) CHECK(strstr(out, phrases[i]));
    CHECK(!*THREADS_NOTE == !strstr(out, "libomp"));

    const Json *settings = parse(contents("run/settings.json").at);
    CHECK(number(settings, "head_dim") == 8 && number(settings, "lr") == 0.5 / 16 &&
          equal(json_text(json_get(settings, "prompt")), "\"\\\t"));
    Records steps = records("run", "loss");
    Records evaluations = records("run", "val_loss");
    CHECK(steps.count == 5 && evaluations.count == 3 && records("run", "elapsed_s").count == 8);
    for (size_t i = 0; i < steps.count; i++) {
        const Json *r = steps.at[i];
        CHECK(number(r, "step") == (double)i + 1 && number(r, "tokens") == 32 * number(r, "step") &&
              number(r, "comm_ms") == 0);
        CHECK(number(r, "max_load") >= 1 && number(r, "max_load") <= 2 && number(r, "aux_loss") > 0.9 &&
              number(r, "z_loss") > 0);
        check_near("tokens_per_s", number(r, "tokens_per_s"), 32e3 / number(r, "ms"), 1e-6);
        check_near("tflops", number(r, "tflops"),
                   number(r, "tokens_per_s") * number(settings, "flops_per_token") / 1e12, 1e-6);
        check_near("mfu", number(r, "mfu"), number(r, "tflops") / 0.5, 1e-6);
    }
    size_t layers = 0;
    for (const Json *layer = json_get(evaluations.at[2], "load")->first; layer; layer = layer->next, layers++) {
        double rows = 0;
        for (const Json *count = layer->first; count; count = count->next) rows += count->number;
        CHECK(rows == 40 * 2); // no token is dropped
    }
    CHECK(layers == 2 && number(evaluations.at[2], "step") == 5);
}

TEST(default_learning_rate) {
    TRAIN(TINY "--tie-embeddings --out tied");
    TRAIN(FIXED_TEXT "--init tied --steps 1 --out tuned");
    CHECK(number(parse(contents("tied/settings.json").at), "lr") == 0.25 / 16 &&
          number(parse(contents("tuned/settings.json").at), "lr") == 0.05 / 16);
}

TEST(default_out_and_measured_peak) {
    for (size_t i = 0; i < 2; i++) CHECK(strstr(TRAIN(TINY_WITHOUT_DATA "--peak-tflops auto").out, "To try next"));
    Names runs = list_folder("runs");
    CHECK(runs.count == 2 && number(records(text("runs/%s", runs.at[1]).s, "loss").at[0], "mfu") > 0);
    names_free(runs);
}

TEST(evaluation_has_no_side_effects) {
    TRAIN(TINY "--family glm4_moe --eval-every 0 --out off");
    TRAIN(TINY "--family glm4_moe --eval-every 1 --recompute --sample-tokens 3 --out on");
    check_same_run("off", "on");
    CHECK(records("off", "val_loss").count == 0);
}

static double validation_loss(const char *flags) {
    succeed("rm -rf evaluated");
    TRAIN("--init run --steps 0 %s --out evaluated", flags);
    return number(records("evaluated", "val_loss").at[0], "val_loss");
}

TEST(evaluation_takes_the_same_tokens) {
    put_counting_shard("all.bin", 0, 440, 23);
    put_counting_shard("tenth.bin", 396, 44, 23);
    put_counting_shard("last.bin", 420, 20, 23);
    TRAIN(TINY "--data all.bin --vocab 23 --eval-tokens 0 --out run");
    double loss = number(records("run", "val_loss").at[0], "val_loss");
    check_near("the held-out tenth", validation_loss("--val-data tenth.bin"), loss, 0);
    check_near("another batch", validation_loss("--data all.bin --batch 3 --micro-batch 2 --seed 5"), loss, 1e-8);
    check_near("at most so many", validation_loss("--data all.bin --eval-tokens 19"),
               validation_loss("--val-data last.bin"), 0);
    CHECK(!exists("evaluated/latest/trainer/adam_m.bin") &&
          same_files("run/latest/model.safetensors", "evaluated/latest/model.safetensors"));
}

TEST(learns_and_samples) {
    succeed("for i in 1 2 3 4 5 6 7 8 9 10; do printf 'the cat sat \xF0\x9F\x98\x80 '; done > a.txt");
    TRAIN(TINY "--data a.txt --vocab 300 --steps 80 --lr 0.02 --out run");
    Records steps = records("run", "loss");
    CHECK(number(steps.at[79], "loss") < number(steps.at[0], "loss") / 10);
    const char *sampling = "--init run --steps 0 --sample-tokens 14 --prompt 'a longer prompt: the ca'";
    CHECK(
        ends_with(TRAIN("%s --temperature 0", sampling).out, "\na longer prompt: the cat sat \xF0\x9F\x98\x80 the\n"));
    const char *hot = TRAIN("%s --temperature 9", sampling).out;
    CHECK(equal(hot, TRAIN("%s --temperature 9", sampling).out) &&
          !equal(hot, TRAIN("%s --temperature 9 --seed 2", sampling).out));
    CHECK(!exists("runs"));
}

TEST(no_save) {
    CHECK(!strstr(TRAIN(TINY "--no-save --save-every 1 --out run").out, "--resume"));
    CHECK(records("run", "loss").count == 3 && !exists("run/step-000003") && !exists("run/latest"));
    TRAIN("--out run --resume");
    CHECK(exists("run/step-000003"));
}

// ---------------------------------------------------------------------------------------------------------------------
// Messages that tell the truth

// Each case is a run's flags, a flag that does nothing there, and the reason. The flag must indeed change no weight.
TEST(flag_without_effect_gets_a_warning) {
    static const char *const cases[][3] = {
        {"--schedule cosine", "--decay-steps 2", "without --schedule wsd"},
        {"--schedule constant", "--min-lr 0", "with --schedule constant"},
        {"--decay-steps 0", "--min-lr 0", "while --decay-steps is 0"},
        {"--warmup 3", "--schedule cosine", "in a run that ends within its --warmup"},
        {"--experts 0", "--z-loss 1", "on a dense model"},
        {"", "--dense-dim 4", "on a model without dense layers"},
        {"", "--gemm mma", "on a CPU"},
        {"", "--comm-sms 4", "on a CPU"},
        {"", "--micro-batch 9", "beyond a rank's share of --batch"},
        {"", "--temperature 0", "with --sample-tokens 0"},
        {"--steps 0", "--lr 1", "with --steps 0"},
        {"--init model --no-shuffle", "--seed 2", "when no weights, order of data or sample are drawn"},
    };
    CHECK(!strstr(TRAIN(TINY "--out model").out, "warning"));
    for (size_t i = 0; i < LENGTH(cases); i++) {
        const char *flag = cases[i][1];
        const Text warning = text("warning     %.*s has no effect %s", (int)strcspn(flag, " "), flag, cases[i][2]);
        succeed("rm -rf with without");
        CHECK(!strstr(TRAIN(TINY "%s --out without", cases[i][0]).out, warning.s));
        if (!strstr(TRAIN(TINY "%s %s --out with", cases[i][0], flag).out, warning.s)) fail("no \"%s\"", warning.s);
        CHECK(same_files("with/latest/model.safetensors", "without/latest/model.safetensors"));
    }
    CHECK(strstr(TRAIN(TINY "--experts 0 --dense-dim 8 --top-k 3").out, "--top-k, --expert-dim have no effect"));
    CHECK(strstr(TRAIN(TINY "--no-save --keep 1 --save-every 1").out, "--save-every, --keep have no effect"));
}

TEST(flag_without_effect_on_a_resume_gets_a_warning) {
    TRAIN(TINY "--warmup 1 --gemm mma --out run");
    CHECK(!strstr(TRAIN("--out run --resume --steps 4").out, "warning")); // --gemm is only inherited
    CHECK(strstr(TRAIN("--out run --resume --steps 5 --init elsewhere").out, "warning     --init has no effect"));
    CHECK(strstr(TRAIN("--out run --resume --steps 6 --warmup 2").out, "--warmup has no effect after the warm-up"));
    CHECK(strstr(TRAIN("--out run --resume --lr 1").out, "no effect when no step is left to take"));

    const char *out = TRAIN("--out run --resume --steps 7 --eval-tokens 0").out;
    CHECK(strstr(out, "--eval-tokens has no effect beyond the 40 tokens") && !strstr(out, "changed     --eval-tokens"));
    out = TRAIN("--out run --resume --steps 8 --eval-tokens 20").out;
    CHECK(strstr(out, "changed     --eval-tokens") && strstr(out, "on 20 tokens") && !strstr(out, "warning"));
    out = TRAIN("--out run --resume --steps 9 --eval-tokens 0 --val-data \"$TEST_TEXT\"").out; // the remedy
    CHECK(!strstr(out, "no effect") && !strstr(out, "on 40 tokens"));
}

TEST(resume_with_no_step_left_says_why) {
    TRAIN(TINY "--save-every 2 --out run");
    CHECK(strstr(TRAIN("--out run --resume --steps 0").out, "has finished, at step 3"));
    succeed("rm -r run/step-000003");
    const char *out = TRAIN("--out run --resume --steps 0").out;
    CHECK(strstr(out, "is at step 2 of 3") && !strstr(out, "has finished"));
    TRAIN("--out run --resume");
    CHECK(exists("run/step-000003"));
}

TEST(resume_prints_a_jump_of_the_learning_rate) {
    TRAIN(TINY "--steps 10 --lr 0.01 --save-every 5 --out run");
    succeed("cp -RP run early; rm -r early/step-000010");
    CHECK(strstr(TRAIN("--out run --resume --steps 20").out, "from 1.00e-03 at step 10 to 1.00e-02 at step 11"));
    CHECK(number(records("run", "loss").at[9], "lr") == 0.001 && number(records("run", "loss").at[10], "lr") == 0.01);
    CHECK(!strstr(TRAIN("--out early --resume --steps 20").out, "learning rate")); // it had not begun to decay
}

TEST(starved_experts_count_as_idle) {
    const Config c = {.layers = 1, .experts = 8, .top_k = 2};
    CHECK(idle_experts((size_t[]){33, 58391, 128, 11730, 629, 66, 48911, 112}, &c, 60000) == 5);
    CHECK(idle_experts((size_t[]){1499, 1500, 15000, 15000, 15000, 15000, 15000, 42001}, &c, 60000) == 1);
}

TEST(prompt_that_is_cut_gets_a_warning) {
    TRAIN(TINY "--out run");
    const char *flags = "--init run --steps 0 --sample-tokens 1 --prompt 'twelve bytes'";
    const char *out = TRAIN("%s", flags).out;
    CHECK(strstr(out, "the prompt has 12 tokens, and the model sees only the last 8; for all, use --seq-len 12"));
    CHECK(!strstr(TRAIN("%s --seq-len 12", flags).out, "warning"));
}
