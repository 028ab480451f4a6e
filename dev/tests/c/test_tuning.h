// --freeze, --lora, --export and the KV cache. dev/tests/python/test_peft.py compares the adapters with PEFT's.
#pragma once
#include "dev/tests/c/runs.h"
#include "dev/tests/c/small_models.h"

#define SHORT_TUNING FIXED_TEXT "--seq-len 8 --batch 4 --steps 3 --eval-tokens 40 --schedule constant --warmup 0 "

// Returns a run with all that --init loads.
static inline Run *loaded_run(const char *flags) {
    Run *run = bare_run(flags);
    load_weights(run->device, &run->model, 1, 0);
    return run;
}

TEST(gemm_widens_bf16_and_takes_single_rows) {
    for (size_t trial = 0; trial < 24; trial++) {
        const size_t m = trial % 2 ? 1 : random_between(1, 40), n = 2 * random_between(1, 90),
                     k = random_between(1, 2 * KC);
        float *a = random_floats(m * k), *b = random_floats(n * k), *add = random_floats(m * n);
        uint16_t *narrow = take(n * k, sizeof *narrow);
        for (size_t i = 0; i < n * k; i++) b[i] = bf16_to_float(narrow[i] = float_to_bf16(b[i]));
        const Gemm plain = {
            .form = trial % 3 ? A_BT : A_B, .c = nans(m * n), .a = a, .b = b, .m = m, .n = n, .k = k, .add = add};
        gemm(plain);
        Gemm other = plain;
        other.c = nans(m * n);
        other.b = trial % 4 == 3 ? b : NULL;
        other.b_in_bf16 = other.b ? NULL : narrow;
        is_sampling = m == 1;
        gemm(other);
        check_close("c", other.c, widen(plain.c, m * n), m * n, is_sampling ? 2e-6 : 0);
        is_sampling = false;
    }
}

TEST(frozen_parts_have_no_gradient_and_the_others_the_same) {
    const char *model = variant_flags(MIXED_LATENT_VARIANT);
    Run *whole = small_run(text("%s --bias-rate 0.01", model).s);
    accumulate(whole);
    for (int part = 0; part < NUM_PARTS; part++) {
        Run *run = small_run(text("%s --bias-rate 0.01 --freeze %s", model, choice_name(MODEL_PARTS, part).s).s);
        const size_t flops_before = gemm_flops;
        accumulate(run);
        CHECK(gemm_flops - flops_before == weight_flops(&run->setup.plan.config) * 4 * 9);
        check_same_state(run, whole, GRADIENTS, 0);
        CHECK(run->setup.memory.bytes[FOR_OPTIMIZER] < whole->setup.memory.bytes[FOR_OPTIMIZER]);
        step(run, 1);
        FOR_TENSORS(t, run->setup.plan.tensors)
            CHECK(same_bits(state_of(run, WEIGHTS, t), state_of(whole, WEIGHTS, t), t->size) ==
                  ((int)part_of(t) == part));
    }
}

TEST(adapters_count_their_flops_and_survive_recomputation) {
    for (size_t i = 0; i < NUM_VARIANTS; i++) {
        save_model(small_run(variant_flags(i)), text("base%zu", i).s);
        Run *plain = small_run(text("--init base%zu --lora 2", i).s);
        Run *redone = small_run(text("--init base%zu --lora 2 --recompute", i).s);
        const size_t flops_before = gemm_flops;
        accumulate(plain);
        CHECK(gemm_flops - flops_before == weight_flops(&plain->setup.plan.config) * 4 * 9);
        accumulate(redone);
        check_same_state(redone, plain, GRADIENTS, 0);
    }
}

static double last_validation_loss(const char *flags) {
    succeed("rm -rf scored");
    TRAIN(SHORT_TUNING "%s --steps 0 --out scored", flags);
    return number(records("scored", "val_loss").at[0], "val_loss");
}

TEST(an_adapter_resumes_loads_and_merges) {
    static const char *const families_to_adapt[] = {"granitemoe", "deepseek_moe", "deepseek_v3 --q-rank 8"};
    for (size_t i = 0; i < LENGTH(families_to_adapt); i++) {
        succeed("rm -rf full base whole parts tuned later");
        TRAIN(TINY "--family %s --out full --export base", families_to_adapt[i]);
        const char *out = TRAIN(SHORT_TUNING "--init base --lora 4 --lora-alpha 8 --out whole --export tuned").out;
        CHECK(strstr(out, "in adapters of rank 4; the rest is frozen, in bf16") && !exists("whole/latest/config.json"));
        TRAIN(SHORT_TUNING "--init base --lora 4 --lora-alpha 8 --out parts --steps 1 --keep 1");
        TRAIN("--out parts --resume --steps 3");
        TRAIN("--out parts --resume --export later");
        CHECK(same_files("whole/latest/" ADAPTER_FILE, "parts/latest/" ADAPTER_FILE) && !exists("parts/step-000001"));
        CHECK(same_files("tuned/" WEIGHTS_FILE, "later/" WEIGHTS_FILE) && !exists("tuned/trainer"));

        const double tuned = number(records("whole", "val_loss").at[0], "val_loss");
        CHECK(last_validation_loss("--init whole") == tuned && tuned < last_validation_loss("--init base") - 0.1);
        check_near("the export's loss", last_validation_loss("--init tuned"), tuned, 0x1p-8);
    }
}

TEST(frozen_weights_stay_in_bf16_and_as_they_were) {
    TRAIN(TINY "--dim 32 --expert-dim 64 --out full --export base");
    TRAIN(SHORT_TUNING "--init base --steps 0 --out wide");
    static const char *const bases[] = {"base", "wide"};
    for (size_t i = 0; i < LENGTH(bases); i++) {
        TRAIN(SHORT_TUNING "--init %s --freeze experts,embedding --steps 1 --out %s.run", bases[i], bases[i]);
        CHECK(
            strstr(TRAIN("--out %s.run --resume --steps 3", bases[i]).out, i ? "frozen, in fp32" : "frozen, in bf16"));
    }
    check_same_run("base.run", "wide.run");
    CHECK(strstr(contents("base.run/latest/" STATE_FILE).at, "\"format\": 2"));
    const Run *narrow = loaded_run("--init base --freeze experts"), *wide = loaded_run("--init wide --freeze experts");
    const size_t experts = 2 * 4 * 3 * 32 * 64;
    CHECK(wide->setup.memory.total - narrow->setup.memory.total == 2 * experts);
    const Run *trained = loaded_run("--init base.run");
    FOR_TENSORS(t, narrow->setup.plan.tensors) {
        const float *after = values_of(trained, WEIGHTS, &trained->setup.plan.tensors.at[t->index]);
        const bool was_frozen = t->place == PER_EXPERT || IS_TENSOR(t, embedding);
        CHECK(same_bits(after, values_of(narrow, WEIGHTS, t), t->size) == was_frozen);
    }
}

TEST(a_run_that_goes_on_spares_the_base_of_an_adapter) {
    static const char *const ways[] = {"book", "book/latest", "book/latest/"};
    for (size_t i = 0; i < LENGTH(ways); i++) {
        succeed("rm -rf book tuned");
        TRAIN(TINY "--out book --keep 1 --save-every 1");
        CHECK(strstr(TRAIN(SHORT_TUNING "--init %s --lora 2 --out tuned", ways[i]).out, "book/step-000003/KEEP"));
        TRAIN("--out book --resume --steps 7");
        CHECK(!exists("book/step-000004"));
        TRAIN("--out tuned --resume --steps 4");
    }
}

// Its own run may remove a checkpoint between our reading it and our marking it.
TEST(a_base_that_has_vanished_stops_the_run) {
    put_file(".stdout", "", 0);
    const pid_t child = fork();
    if (child == 0) {
        CHECK(freopen(".stderr", "w", stderr));
        keep_base("book/step-000003", stdout);
        _exit(0);
    }
    const Result result = finish_shell(child);
    CHECK(result.status == 1 && strstr(result.err, "was removed while it was loading"));
}

TEST(tuning_refuses_what_would_lose_or_mix_up_work) {
    TRAIN(TINY "--out full --export base");
    TRAIN(TINY "--seed 2 --no-save --export other");
    CHECK(symlink(".", "here") == 0 && symlink("x", "dangling") == 0);
    TRAIN(SHORT_TUNING "--init base --lora 4 --out run");
    static const char *const cases[][2] = {
        {TINY "--lora 4", "--init"},
        {TINY "--freeze expert", "\"expert\"|experts"},
        {TINY "--freeze embedding,attention,router,experts,norms,head", "nothing to train"},
        {TINY "--export base", "--export base is there already"},
        {TINY "--export nowhere/../base", "is there already"},
        {TINY "--export x --out x/run", "own folder"},
        {TINY "--export x/ --out x", "own folder"},
        {TINY "--export ./x --out x/run", "own folder"},
        {TINY "--export runs", "own folder"},
        {TINY "--export full/../x --out x/run", "own folder"},
        {TINY "--export here/x --out x/run", "own folder"},
        {TINY "--export x --out x.partial", "own folder"},
        {TINY "--export x/latest --out x", "own files"},
        {TINY "--export x/step-000003 --out x", "own files"},
        {TINY "--export here/x/log.jsonl --out x", "own files"},
        {"--out run --resume --export run/latest", "own files"},
        {TINY "--export dangling --out x/run", "link to nothing"},
        {TINY "--export dangling/run --out x/run", "cannot write"},
        {TINY "--export /dev/null/x", "cannot write"},
        {SHORT_TUNING "--init base --lora 4 --top-k 3", "top-k|drop --lora"},
        {SHORT_TUNING "--init run --lora 8", "rank 4|drop --lora"},
        {SHORT_TUNING "--init run --freeze experts", "does not adapt|--freeze"},
        {"--out run --resume --steps 4 --lora 8", "--lora|cannot change"},
        {"--out run --resume --steps 4 --freeze experts", "--freeze|cannot change"},
        {"--out run --resume --steps 4 --init other", "other is not the base model"},
    };
    for (size_t i = 0; i < LENGTH(cases); i++) REFUSED(cases[i][1], "%s", cases[i][0]);

    succeed("mv base moved");
    REFUSED("not a folder now|base_model_name_or_path", "--out run --resume --steps 4");
    TRAIN("--out run --resume --steps 4 --init moved --export tuned");
    TRAIN("--out run --resume --steps 5");
    CHECK(exists("tuned.old/" WEIGHTS_FILE) && exists("tuned/" WEIGHTS_FILE));

    // One weight, in the middle of the file, makes it another model.
    Bytes weights = contents("moved/" WEIGHTS_FILE);
    weights.at[weights.size / 4 * 3] ^= 1;
    put_file("moved/" WEIGHTS_FILE, weights.at, weights.size);
    REFUSED("is not the base model", "--out run --resume --steps 6");
    REFUSED("is not the base model", "--init run --steps 0");
}

TEST(export_follows_a_link_to_an_empty_folder) {
    succeed("mkdir elsewhere; ln -s elsewhere tuned");
    TRAIN(TINY "--no-save --export tuned/");
    CHECK(exists("elsewhere/" WEIGHTS_FILE) && exists("tuned/" WEIGHTS_FILE));
}

TEST(export_takes_any_spelling_of_a_new_folder) {
    TRAIN(TINY "--no-save --export first/.");
    TRAIN(TINY "--no-save --export ./deep//second/");
    CHECK(exists("first/" WEIGHTS_FILE) && exists("deep/second/" WEIGHTS_FILE));
}

TEST(an_adapter_is_pointed_to_the_export_that_was_set_aside) {
    TRAIN(TINY "--out full --export base");
    TRAIN(SHORT_TUNING "--init base --lora 2 --out tuned");
    TRAIN("--out full --resume --steps 6");
    REFUSED("is not the base model|base.old", "--out tuned --resume --steps 4");
    TRAIN("--out tuned --resume --steps 4 --init base.old");
}

TEST(cached_logits_equal_uncached_ones) {
    for (size_t i = 0; i <= NUM_VARIANTS; i++) {
        if (i == NUM_VARIANTS) save_model(small_run(variant_flags(MIXED_LATENT_VARIANT)), "base");
        const char *flags = i < NUM_VARIANTS ? variant_flags(i) : "--init base --lora 2";
        Run *cached = small_run(text("%s %s", flags, i % 2 ? "--steps 0" : "--recompute").s);
        Run *plain = small_run(flags);
        const size_t V = plain->options.model.vocab, C = plain->options.model.dim;
        model_allocate_cache(model_of(cached), 9);
        float *got = nans(V), *want = nans(V);
        for (size_t past = 0, count = 1 + i % 4; count <= 9; past = count++) {
            const Batch next = {.inputs = plain->inputs + past, .B = 1, .T = count - past, .past = past};
            model_next_token_logits(model_of(cached), next, got);
            decoder_forward(model_of(plain), (Batch){.inputs = plain->inputs, .B = 1, .T = count}, NULL, true);
            linear_forward(want, NULL, model_of(plain)->head_in + (count - 1) * C, model_of(plain)->w.head, 1, V, C);
            check_close(text("%s: the logits after %zu tokens", flags, count).s, got, widen(want, V), V, 1e-5);
        }
    }
}
