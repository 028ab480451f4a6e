// Any mix of a model's parts: what it is saved as, what may differ under --init, and upcycling.
#pragma once
#include "dev/tests/c/harness.h"
#include "dev/tests/c/runs.h"
#include "dev/tests/c/small_models.h"

static const char *type_saved_in(const char *folder) {
    return json_text(json_get(parse(contents(text("%s/config.json", folder).s).at), "model_type"));
}

TEST(a_model_is_saved_as_its_familys_type_if_that_can_express_it) {
    static const char *const cases[][2] = {
        {"--top-k 1", "qwen3_moe"},
        {"--dense-layers 1 --renormalize=false", "qwen3_moe"},
        {"--shared-experts 1", "train_moe"},
        {"--bias-rate 0.01", "train_moe"},
        {"--router sigmoid", "train_moe"},
        {"--qk-norm none", "train_moe"},
        {"--kv-rank 4", "train_moe"},
        {"--family mixtral --top-k 1", "train_moe"},
        {"--family mixtral --experts 0", "llama"},
        {"--family mixtral --experts 0 --heads 3 --head-dim 4", "mistral"},
        {"--family olmoe --head-dim 4", "train_moe"},
        {"--family olmoe --experts 0", "train_moe"},
        {"--family deepseek_moe --shared-experts 0", "qwen2_moe"},
        {"--family qwen2_moe --qkv-bias=false", "qwen2_moe"},
        {"--family qwen2_moe --shared-experts 0", "qwen2_moe"},
        {"--family qwen2_moe --experts 0", "qwen2"},
        {"--family glm4_moe --qk-norm head --qkv-bias --rotary-fraction 0.5 --expert-groups 2", "glm4_moe"},
        {"--family glm4_moe --qk-norm whole", "train_moe"},
        {"--family glm4_moe --expert-groups 4", "train_moe"},
        {"--family granitemoe", "granitemoe"},
        {"--family granitemoe --experts 0", "granite"},
        {"--family deepseek_v2 --expert-groups 2 --q-rank 4", "deepseek_v2"},
        {"--family deepseek_v2 --renormalize", "train_moe"},
        {"--family deepseek_v2 --kv-rank 5", "train_moe"},
        {"--family deepseek_v3 --shared-experts 0", "deepseek_v3"},
        {"--family deepseek_v3 --kv-heads 1", "train_moe"},
        {"--family deepseek_v3 --kv-rank 0", "train_moe"},
    };
    for (size_t i = 0; i < LENGTH(cases); i++) {
        succeed("rm -rf run again");
        const char *out = TRAIN(TINY "%s --steps 2 --save-every 1 --keep 1 --out run", cases[i][0]).out;
        const bool is_own = equal(cases[i][1], "train_moe");
        if (!equal(type_saved_in("run/latest"), cases[i][1]))
            fail("%s is a %s", cases[i][0], type_saved_in("run/latest"));
        CHECK(exists("run/latest/" MODELING_FILE) == is_own && (strstr(out, "trust_remote_code") != NULL) == is_own);
        CHECK(!exists("run/step-000001"));
        TRAIN("--init run --steps 0 --out again --seq-len 8");
        CHECK(same_files("run/latest/config.json", "again/latest/config.json"));
        CHECK(same_files("run/latest/" WEIGHTS_FILE, "again/latest/" WEIGHTS_FILE));
    }
}

TEST(a_switch_changes_one_thing) {
    static const char *const switches[][2] = {{"--router=sigmoid", "--router=softmax"},
                                              {"--renormalize", "--renormalize=false"},
                                              {"--qk-norm=none", "--qk-norm=whole"},
                                              {"--qkv-bias", "--qkv-bias=false"},
                                              {"--routed-scale=2", "--routed-scale=3"},
                                              {"--dense-dim=8 --shared-experts=1", "--dense-dim=8 --shared-experts=2"},
                                              {"--top-groups=1 --expert-groups=1", "--top-groups=1 --expert-groups=2"}};
    for (size_t family = 0; family < NUM_FAMILIES; family++)
        for (size_t i = 0; i < LENGTH(switches); i++) {
            const Text base = text(SMALL "--family %s --experts 6", families[family].name);
            const Config a = bare_run(text("%s %s", base.s, switches[i][0]).s)->options.model;
            const Config b = bare_run(text("%s %s", base.s, switches[i][1]).s)->options.model;
            size_t differences = 0;
            FOR_FLAGS(flag, model_flags) differences += flag_differs(&a, &b, flag);
            FOR_FLAGS(row, model_constants) differences += flag_differs(&a, &b, row);
            if (differences != 1)
                fail("%s changes %zu things in %s", switches[i][1], differences, families[family].name);
        }
}

// A job repeats its whole command line at each start, so every flag must agree with the model that it made.
TEST(switches_survive_a_resume) {
    put_config_with_constants();
    static const char *const mixes[] = {
        "--top-k 1 --bias-rate 0.1 --shared-experts 1 --shared-gate --rotary-fraction 0.5",
        "--family deepseek_v3 --router softmax --expert-groups 2 --q-rank 3 --v-dim 5",
        "--family qwen2_moe --experts 0 --qk-norm whole",
        "--config constants.json --family deepseek_v2 --kv-rank 4 --top-k 1"};
    for (size_t i = 0; i < LENGTH(mixes); i++) {
        succeed("rm -rf whole resumed");
        const Text job = text(TINY "%s --schedule constant --warmup 0 --resume", mixes[i]);
        TRAIN("%s --steps 3 --out whole", job.s);
        TRAIN("%s --steps 1 --out resumed", job.s);
        TRAIN("%s --steps 2 --out resumed", job.s);
        TRAIN("--resume --steps 3 --out resumed");
        check_same_run("whole", "resumed");
    }
}

TEST(a_run_from_a_config_may_stop_its_selection_bias) {
    TRAIN(TINY "--out plain");
    TRAIN(TINY "--config plain/latest --resume --out run --bias-rate 0.1");
    CHECK(strstr(TRAIN(TINY "--config plain/latest --resume --out run --bias-rate 0 --steps 4").out, "0.1 to 0"));
}

TEST(latent_attention_comes_and_goes_with_the_family_of_a_config) {
    TRAIN(TINY "--family mixtral --experts 0 --out dense");
    TRAIN(TINY "--family deepseek_v2 --kv-rank 6 --shared-experts 0 --dense-layers 0 --out latent");
    static const struct {
        const char *flags, *type;
        size_t kv_rank, kv_heads;
    } cases[] = {{"dense/latest --family deepseek_v3", "deepseek_v3", 8, 2},
                 {"dense/latest --family deepseek_v3 --kv-rank 4", "deepseek_v3", 4, 2},
                 {"dense/latest --family deepseek_v3 --kv-heads 1", "train_moe", 8, 1},
                 {"dense/latest --family deepseek_v3 --kv-rank 0", "train_moe", 0, 1},
                 {"latent/latest --family deepseek_v3", "deepseek_v3", 6, 2},
                 {"latent/latest --family mixtral", "mixtral", 0, 2}};
    for (size_t i = 0; i < LENGTH(cases); i++) {
        const Config c = bare_run(text("--config %s --experts 4", cases[i].flags).s)->options.model;
        if (c.kv_rank != cases[i].kv_rank || c.kv_heads != cases[i].kv_heads) fail("%s", cases[i].flags);
        CHECK(equal(saved_type(&c)->name, cases[i].type));
    }
}

TEST(a_switch_that_changes_only_what_is_saved_says_so) {
    static const char *const cases[][2] = {
        {"--bias-rate 0.1 --steps 0", "with --steps 0, except that the model gets a selection bias"},
        {"--bias-rate 0.1 --freeze router", "is frozen, except that the model gets a selection bias"},
        {"--bias-rate 0.1 --steps 0 --family glm4_moe", "--bias-rate has no effect with --steps 0\n"},
        {"--expert-groups 2 --top-groups 2", "all groups, except on the saved config and type"}};
    for (size_t i = 0; i < LENGTH(cases); i++)
        if (!strstr(TRAIN(TINY "%s --out run%zu", cases[i][0], i).out, cases[i][1])) fail("no \"%s\"", cases[i][1]);
}

TEST(top_1_from_scratch_is_not_renormalised) {
    CHECK(strstr(TRAIN(TINY "--top-k 1 --out run").out, "note        with --top-k 1 the gate is not renormalised"));
    CHECK(strstr(contents("run/latest/config.json").at, "\"norm_topk_prob\": false"));
    TRAIN(TINY "--top-k 1 --out run --resume --steps 4");
}

static double loss_on_ids(const char *flags) {
    succeed("rm -rf evaluated");
    TRAIN("%s --steps 0 --seq-len 8 --val-data ids.bin --out evaluated", flags);
    return number(records("evaluated", "val_loss").at[0], "val_loss");
}

TEST(flags_that_change_no_tensor_may_differ_from_the_model) {
    put_counting_shard("ids.bin", 0, 200, 29);
    copy_fixture("qwen3_moe");
    const double plain = loss_on_ids("--init m");
    static const char *const cases[][2] = {{"--top-k 3", "\"num_experts_per_tok\": 3"},
                                           {"--rope-theta 7", "\"rope_parameters\": {\"rope_theta\": 7}"},
                                           {"--renormalize=false", "\"norm_topk_prob\": false"}};
    for (size_t i = 0; i < LENGTH(cases); i++) {
        copy_fixture("qwen3_moe");
        const double by_flag = loss_on_ids(text("--init m %s", cases[i][0]).s);
        set_key(cases[i][1]);
        CHECK(by_flag != plain && by_flag == loss_on_ids("--init m"));
    }

    // Upcycling changes much, but a change of RoPE is no part of it.
    copy_fixture("qwen3");
    const char *upcycled = TRAIN("--init m --experts 4 --rope-theta 7 --steps 0").out;
    CHECK(strstr(upcycled, "changed     --rope-theta from 300.0 to 7.0") && !strstr(upcycled, "changed     --experts"));

    // A new selection bias starts at 0, and then moves. A job may repeat its whole command line.
    copy_fixture("qwen3_moe");
    CHECK(loss_on_ids("--init m --bias-rate 0.5") == plain);
    const char *job = "--init m --bias-rate 0.5 --top-k 3 --data ids.bin --seq-len 8 --out run --resume";
    CHECK(strstr(TRAIN("%s --steps 1", job).out, "changed     --top-k from 2 to 3"));
    TRAIN("%s --steps 3", job);
    const float *bias = model_of(fixture_state("run/latest", WEIGHTS_FILE))->layers[0].w.router_bias.data;
    CHECK(dot(bias, bias, 5) > 0);
}

TEST(a_null_attention_multiplier_is_the_usual_scale) {
    copy_fixture("granitemoe");
    set_key("\"attention_multiplier\": null");
    const Config c = bare_run("--init m --steps 0")->options.model;
    check_near("the scale", score_scale(&c), 1 / sqrtf((float)c.head_dim), 0);
}

TEST(qwen2_moe_is_told_from_deepseek_moe) {
    TRAIN(TINY "--family qwen2_moe --out qwen");
    TRAIN(TINY "--family deepseek_moe --out deepseek");
    succeed("cp -RL qwen/latest released && rm -r released/trainer && sed -i.old /" FAMILY_KEY
            "/d released/config.json");
    static const char *const cases[][2] = {{"--init qwen", "qwen2_moe"},
                                           {"--init released", "qwen2_moe"},
                                           {"--init deepseek", "deepseek_moe"},
                                           {"--init deepseek --family qwen2_moe", "qwen2_moe"},
                                           {"--config qwen/latest", "qwen2_moe"},
                                           {"--config released", "deepseek_moe"},
                                           {"--config released --family qwen2_moe", "qwen2_moe"}};
    for (size_t i = 0; i < LENGTH(cases); i++)
        CHECK(bare_run(text("%s --steps 0 --seq-len 8", cases[i][0]).s)->options.model.family ==
              family_named(cases[i][1]));

    // An idle gate is a gate like any other.
    put_counting_shard("ids.bin", 0, 200, 257);
    check_near("the loss", loss_on_ids("--init deepseek --family qwen2_moe"), loss_on_ids("--init deepseek"), 1e-6);
}

TEST(layers_for_multi_token_prediction_are_skipped) {
    copy_fixture("glm4_moe");
    set_key("\"num_hidden_layers\": 2, \"num_nextn_predict_layers\": 1");
    CHECK(strstr(TRAIN("--init m --steps 0 --out run").out, "from layer 2 on are for multi-token prediction"));
    CHECK(!strstr(TRAIN("--init run --steps 0").out, "multi-token"));
    set_key("\"num_nextn_predict_layers\": 0");
    REFUSED("model.layers.2.|no place", "--init m --steps 0");
}

TEST(a_quantised_model_gives_only_its_shape) {
    copy_fixture("qwen3_moe");
    set_key("\"quantization_config\": {\"quant_method\": \"fp8\"}");
    REFUSED("quantization_config|use --config m", "--init m --steps 0");
    TRAIN("--config m --steps 0");
}

TEST(upcycling_starts_as_the_dense_function) {
    static const char *const families_with_dense_types[] = {"", "--family mixtral", "--family qwen2_moe",
                                                            "--config constants.json", "--family deepseek_v3"};
    static const struct {
        const char *flags;
        size_t copies; // of the dense MLP, that a token meets
    } ways[] = {{"--experts 4", 2},
                {"--experts 12 --expert-dim 4", 1},
                {"--experts 12 --expert-dim 4 --top-k 12 --routed-scale 3", 2},
                {"--experts 8 --expert-dim 4 --shared-experts 2", 1},
                {"--experts 20 --expert-dim 4 --shared-experts 1 --shared-gate --expert-groups 2 --router sigmoid", 1},
                {"--experts 6 --expert-dim 8 --dense-layers 1", 1}};
    put_config_with_constants();
    put_counting_shard("ids.bin", 0, 200, 19);
    for (size_t i = 0; i < LENGTH(families_with_dense_types); i++) {
        succeed("rm -rf dense");
        const Run *dense = small_run(text("%s --experts 0 --dense-dim 24", families_with_dense_types[i]).s);
        save_model(dense, "dense");
        const double want = loss_on_ids("--init dense");
        for (size_t j = 0; j < LENGTH(ways); j++) {
            check_near(ways[j].flags, loss_on_ids(text("--init dense %s", ways[j].flags).s), want, 1e-6);
            succeed("rm -rf upcycled; mv evaluated upcycled");
            check_near("once it is saved, the loss", loss_on_ids("--init upcycled"), want, 1e-6);
            const Config c = bare_run("--init upcycled --steps 0")->options.model;
            CHECK(c.top_k * c.expert_dim + shared_width(&c) == ways[j].copies * 24);
        }
    }
}
