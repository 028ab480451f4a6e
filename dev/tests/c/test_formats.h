// JSON, config.json and safetensors.
#pragma once
#include "dev/tests/c/harness.h"
#include "dev/tests/c/small_models.h"

TEST(json) {
    const Json *j = parse("\xEF\xBB\xBF {\"a\": 1, \"a\": -2.5e1,\r\n \"b\": [true, null, {}], \"c\": "
                          "\"\\\"\\u00e9\\ud83d\\ude00\\n\", \"d\": null}\n");
    CHECK(number(j, "a") == -25 && json_get(j, "b")->first->number == 1 &&
          json_get(j, "b")->first->next->type == JSON_NULL);
    CHECK(equal(json_text(json_get(j, "c")), "\"\xC3\xA9\xF0\x9F\x98\x80\n") && !json_get(j, "d") && !json_get(j, "e"));

    char deep[300] = "{\"a\":";
    memset(deep + 5, '[', 200);
    const char *const bad[] = {"",
                               "[]",
                               "{",
                               "{\"a\"}",
                               "{\"a\":}",
                               "{\"a\":1,}",
                               "{\"a\":[1,]}",
                               "{\"a\":1} x",
                               "{a:1}",
                               "{\"a\":\"b",
                               "{\"a\":\"\\",
                               "{\"a\":\"\\u12",
                               "{\"a\":\"\\x\"}",
                               "{\"a\":NaN}",
                               "{\"a\":0x1}",
                               "{\"a\":01}",
                               "{\"a\":1.}",
                               "{\"a\":1e}",
                               "{\"a\":-}",
                               "{\"a\":1 \"b\":2}",
                               deep};
    Text why;
    for (size_t i = 0; i < LENGTH(bad); i++) {
        char *exact = lasting(bad[i]);
        CHECK(!json_try_parse((Bytes){exact, strlen(exact)}, &why) && starts_with(why.s, "line 1 "));
    }
    CHECK(equal(json_real(2).s, "2.0") && equal(json_real(1e-6).s, "1e-06") && equal(json_real(NAN).s, "null"));
    CHECK(strtod(json_real(0.1 + 0.2).s, NULL) == 0.1 + 0.2);
}

TEST(half_precision) {
    CHECK(half_to_float(0x3C00) == 1 && half_to_float(0xC100) == -2.5f && half_to_float(0x7BFF) == 65504);
    CHECK(half_to_float(1) == 0x1p-24f && half_to_float(0x400) == 0x1p-14f && isinf(half_to_float(0x7C00)) &&
          isnan(half_to_float(0x7E00)));
}

TEST(config_is_refused_by_key) {
    static const char *const cases[][2] = {
        {"llama", "\"attention_bias\": true"},
        {"llama", "\"mlp_bias\": true"},
        {"llama", "\"hidden_act\": \"gelu\""},
        {"llama", "\"rope_scaling\": {\"rope_type\": \"dynamic\"}"},
        {"llama", "\"rope_parameters\": {\"rope_type\": \"longrope\"}"},
        {"llama", "\"partial_rotary_factor\": 0.5"},
        {"llama", "\"model_type\": \"gpt_oss\""},
        {"llama", "\"model_type\": \"gpt2\""},
        {"llama", "\"hidden_size\": null"},
        {"llama", "\"hidden_size\": \"16\""},
        {"llama", "\"num_attention_heads\": 0"},
        {"llama", "\"is_causal\": false"},
        {"llama", "\"is_causal\": null"},
        {"llama", "\"per_layer_config\": {\"1\": {\"rms_norm_eps\": 0.1}}"},
        {"qwen3", "\"rope_parameters\": {\"full_attention\": {\"rope_theta\": 5.0}}"},
        {"qwen3", "\"layer_types\": [\"full_attention\", \"sliding_attention\"]"},
        {"qwen3", "\"use_sliding_window\": true"},
        {"mixtral", "\"router_jitter_noise\": 0.1"},
        {"olmoe", "\"clip_qkv\": 8.0"},
        {"qwen3_moe", "\"mlp_only_layers\": [1]"},
        {"qwen3_moe", "\"decoder_sparse_step\": 2"},
        {"qwen3_moe", "\"n_group\": 2"},
        {"glm4_moe", "\"scoring_func\": \"softmax\""},
    };
    for (size_t i = 0; i < LENGTH(cases); i++) {
        copy_fixture(cases[i][0]);
        set_key(cases[i][1]);
        REFUSED(text("m/config.json|%.*s", (int)strcspn(cases[i][1], ":"), cases[i][1]).s,
                "--config m/config.json --dry-run");
    }
}

static Config fixture_config_with(const char *fixture, const char *entry) {
    copy_fixture(fixture);
    set_key(entry);
    return config_read((ConfigFile){.json = keep_json(json_read("m/config.json")), .path = "m/config.json"});
}

TEST(config_is_read_as_transformers_reads_it) {
    const Config qwen3 = fixture_config_with("qwen3", "\"num_key_value_heads\": null, \"is_causal\": true");
    CHECK(qwen3.kv_heads == qwen3.heads);
    CHECK(!fixture_config_with("glm4_moe", "\"norm_topk_prob\": null").renormalize);
    const char *both = "\"rope_scaling\": {\"rope_theta\": 5.0}, \"rope_parameters\": {\"rope_theta\": 7.0}";
    CHECK(fixture_config_with("llama", both).rope_theta == 5);
}

TEST(loading_is_strict) {
    static const char *const cases[][4] = {
        {"model.safetensors", "experts.3.up_proj", "experts.3.up_prod",
         "has no model.layers.0.mlp.experts.3.up_proj.weight"},
        {"model.safetensors", "\"F32\"", "\"I32\"", "not F32"},
        {"config.json", "\"num_hidden_layers\": 2", "\"num_hidden_layers\": 1", "model.layers.1.|no place"},
        {"config.json", "\"moe_intermediate_size\": 6", "\"moe_intermediate_size\": 7", "[6, 16]|[7, 16]"},
        {"config.json", "\"tie_word_embeddings\": false", "\"tie_word_embeddings\": true",
         "lm_head.weight|tie_word_embeddings"},
    };
    for (size_t i = 0; i < LENGTH(cases); i++) {
        copy_fixture("qwen3_moe");
        edit_file(text("m/%s", cases[i][0]).s, cases[i][1], cases[i][2]);
        REFUSED(cases[i][3], "--init m --steps 0");
    }
    copy_fixture("qwen3_moe");
    Bytes whole = contents("m/model.safetensors");
    const size_t sizes[] = {0, 5, 100, whole.size - 1, whole.size + 1};
    for (size_t i = 0; i < LENGTH(sizes); i++) {
        put_file("m/model.safetensors", whole.at, sizes[i]);
        REFUSED("m/model.safetensors|copy it again", "--init m --steps 0");
    }
    copy_fixture("qwen2_moe");
    edit_file("m/model.safetensors", "\x80\x2B", "\x80\x3F"); // 2^-40 becomes 1
    REFUSED("shared_expert_gate|--family qwen2_moe", "--init m --steps 0 --family deepseek_moe");
}

// DeepSeekMoE's own layout: no gate or biases, "shared_experts", and a down_proj that is not doubled.
TEST(deepseek_layout) {
    copy_fixture("qwen2_moe");
    Run *run = fixture_state("m", "model.safetensors");
    set_key(
        "\"model_type\": \"deepseek\", \"n_routed_experts\": 5, \"n_shared_experts\": 2, \"first_k_dense_replace\": 1");
    const Config deepseek = config_read((ConfigFile){.json = keep_json(json_read("m/config.json")), .path = "m"});
    Entries entries = list_entries(&run->setup.plan, &deepseek, WEIGHTS);
    Bytes header = safetensors_header(entries.at, entries.count), file;
    CHECK(strstr(header.at + 8, "\"model.layers.2.mlp.shared_experts.down_proj.weight\"") &&
          !strstr(header.at + 8, "bias"));
    FILE *f = print_into(&file);
    fwrite(header.at, 1, header.size, f);
    FOR_TENSORS(t, run->setup.plan.tensors) fwrite(state_of(run, WEIGHTS, t), sizeof(float), t->size, f);
    write_printed(f, &file, "m", "model.safetensors");
    check_same_state(fixture_state("m", "model.safetensors"), run, WEIGHTS, 0);
    free(header.at);
    free(entries.at);
}

TEST(config_flag) {
    for (size_t i = 0; i < NUM_VARIANTS; i++) {
        TRAIN(TINY "--dim 24 --rope-theta 123 %s --out flags%zu", variant_flags(i), i);
        TRAIN(
            FIXED_TEXT
            "--config flags%zu/latest/config.json --seq-len 8 --batch 4 --steps 3 --eval-tokens 40 --out config%zu %s",
            i, i, i == MIXED_VARIANT ? "--bias-rate 0.01" : "");
        CHECK(same_files(text("flags%zu/latest/model.safetensors", i).s,
                         text("config%zu/latest/model.safetensors", i).s));
        CHECK(same_files(text("flags%zu/latest/config.json", i).s, text("config%zu/latest/config.json", i).s));
    }
    const char *shrunk = TRAIN("--config flags0/latest --layers 1 --dry-run").out;
    CHECK(number(parse(shrunk), "params") ==
          number(parse(TRAIN(TINY "--dim 24 %s --layers 1 --dry-run", variant_flags(0)).out), "params"));
}

TEST(tokenizer_travels_with_the_model) {
    put_counting_shard("a.bin", 0, 200, 29);
    CHECK(strstr(TRAIN(TINY "--data a.bin --vocab 29 --sample-tokens 5 --out none").out, "no tokenizer") &&
          !exists("none/latest/tokenizer.json"));
    TRAIN(TINY "--out bytes");
    TRAIN("--init bytes --data a.bin --steps 1 --out again");
    CHECK(same_files("bytes/latest/tokenizer.json", "again/latest/tokenizer.json"));

    // Another's files travel too, with the class under which transformers leaves the pipeline alone.
    put_text("bytes/latest/tokenizer_config.json",
             "{\"tokenizer_class\": \"GPT2Tokenizer\", \"chat_template\": \"a\\n\", \"x\": [1.5, {}]}");
    put_text("bytes/latest/chat_template.jinja", "{{ b }}");
    put_text("bytes/latest/generation_config.json", "{}");
    edit_file("bytes/latest/config.json", "\"eos_token_id\": 256", "\"eos_token_id\": [256, 10]");
    TRAIN(FIXED_TEXT "--init bytes/latest --steps 2 --seq-len 8 --save-every 1 --keep 1 --out other");
    TRAIN("--out other --resume --steps 3");
    const char *config = contents("other/latest/tokenizer_config.json").at;
    CHECK(strstr(config, "PreTrainedTokenizerFast") && strstr(config, "\"a\\n\"") && strstr(config, "[1.5, {}]") &&
          !strstr(config, "GPT2"));
    CHECK(same_files("bytes/latest/chat_template.jinja", "other/latest/chat_template.jinja") &&
          exists("other/latest/generation_config.json"));
    CHECK(strstr(contents("other/latest/config.json").at, "[256, 10]") && !exists("other/step-000002"));
}

// Writes into t/ the byte tokenizer with two more tokens, <s> = 257 and <turn> = 258, and this tokenizer_config.json.
static void put_chat_tokenizer(const char *config_keys) {
    Tokenizer bytes = byte_tokenizer();
    make_folders("t");
    tokenizer_save(&bytes, "t", TOKENIZER_JSON);
    tokenizer_free(&bytes);
    const char *added = "{\"257\": {\"content\": \"<s>\"}, \"258\": {\"content\": \"<turn>\"}}";
    put_text("t/tokenizer_config.json", text("{\"added_tokens_decoder\": %s, %s}", added, config_keys).s);
}

static void check_model_ids(const char *path, const char *bos, const char *eos) {
    const char *file = contents(path).at;
    if (!strstr(file, text("\"bos_token_id\": %s,\n  \"eos_token_id\": %s,\n", bos, eos).s))
        fail("%s should start on %s and stop on %s: %s", path, bos, eos, file);
}

TEST(checkpoint_stops_where_it_was_trained_to) {
    put_chat_tokenizer("\"eos_token\": \"<turn>\"");
    TRAIN(TINY "--tokenizer t --out fresh");
    check_model_ids("fresh/latest/config.json", "256", "[258, 256]");

    // This is now a chat model as they are published, which does not stop on end-of-text.
    edit_file("fresh/latest/config.json", "[258, 256]", "258");
    put_text("fresh/latest/generation_config.json",
             "{\"eos_token_id\": [10, 258], \"bos_token_id\": 257, \"top_k\": 7}");
    TRAIN(FIXED_TEXT "--init fresh --steps 1 --eval-tokens 40 --out tuned");
    check_model_ids("tuned/latest/config.json", "257", "[10, 258, 256]");
    check_model_ids("tuned/latest/generation_config.json", "257", "[10, 258, 256]");
    CHECK(number(parse(contents("tuned/latest/generation_config.json").at), "top_k") == 7);

    TRAIN("--out tuned --resume --steps 2");
    succeed("cd tuned/step-000001; for file in *.json; do cmp $file ../step-000002/$file || exit 1; done");
}

// Returns the prefix of the tokenizer in t/, after checking that a saved copy has the same.
static FewIds lasting_prefix(void) {
    Tokenizer t = tokenizer_in("t");
    make_folders("saved");
    tokenizer_save(&t, "saved", TOKENIZER_JSON);
    Tokenizer saved = tokenizer_in("saved");
    const FewIds prefix = t.prefix;
    CHECK(memcmp(&prefix, &saved.prefix, sizeof prefix) == 0 && saved.vocabulary == t.vocabulary);
    tokenizer_free(&saved);
    tokenizer_free(&t);
    return prefix;
}

TEST(prefix_of_prompts) {
    const char *keys = "\"bos_token\": \"<s>\", \"add_bos_token\": true, \"tokenizer_class\"";
    put_chat_tokenizer(text("%s: \"GPT2Tokenizer\"", keys).s);
    CHECK(lasting_prefix().count == 0);
    put_chat_tokenizer(text("%s: \"LlamaTokenizerFast\"", keys).s);
    CHECK(lasting_prefix().count == 1 && lasting_prefix().at[0] == 257);

    put_chat_tokenizer("\"tokenizer_class\": \"LlamaTokenizerFast\"");
    edit_file("t/tokenizer.json", "\"post_processor\": null", "\"post_processor\": {\"cls\": [\"<turn>\", 258]}");
    CHECK(lasting_prefix().count == 1 && lasting_prefix().at[0] == 258);
    edit_file("t/tokenizer_config.json", "\"tokenizer_class\"", "\"add_bos_token\": false, \"tokenizer_class\"");
    CHECK(lasting_prefix().count == 0);
    edit_file("t/tokenizer.json", "258]", "259]");
    REFUSED("t/tokenizer.json|post_processor|259", TINY "--tokenizer t");
}

TEST(additional_chat_templates_travel) {
    put_chat_tokenizer("\"eos_token\": \"<turn>\"");
    make_folders("t/" CHAT_TEMPLATES);
    put_text("t/" CHAT_TEMPLATES "/tool_use.jinja", "{{ tools }}");
    succeed(text("%s encode --tokenizer t --out shards \"$TEST_TEXT\"", tokenizer_program.s).s);
    CHECK(!strstr(TRAIN(TINY "--data shards --out run").out, "text file")); // the template is not data
    TRAIN("--out run --resume --steps 4");
    CHECK(equal(contents("run/step-000004/" CHAT_TEMPLATES "/tool_use.jinja").at, "{{ tools }}"));

    // They are removed with their checkpoint, whether it is old or half-written, but never through a link.
    succeed("cp -R run/step-000004 run/step-000009.partial; mv run/step-000003/" CHAT_TEMPLATES " mine");
    succeed("ln -s ../../mine run/step-000003/" CHAT_TEMPLATES);
    TRAIN("--out run --resume --steps 5 --keep 1");
    CHECK(!exists("run/step-000004") && !exists("run/step-000009.partial") && exists("mine/tool_use.jinja"));
}

TEST(upcycling_starts_at_the_dense_loss) {
    static const char *const cases[][3] = {{"--family mixtral --tie-embeddings", "--experts 4 --top-k 3", "mixtral"},
                                           {"--family qwen3_moe", "--experts 6 --dense-layers 1", "qwen3_moe"}};
    succeed("seq 300 > a.txt");
    for (size_t i = 0; i < LENGTH(cases); i++) {
        succeed("rm -rf dense moe");
        TRAIN(TINY "%s --experts 0 --steps 30 --data a.txt --out dense", cases[i][0]);
        Text flags = text("--init dense %s --data a.txt --eval-tokens 40 --out moe --resume", cases[i][1]);
        CHECK(strstr(TRAIN("%s --steps 0", flags.s).out, "upcycled    dense/step-000030"));
        const Json *start = records("moe", "val_loss").at[0];
        check_near("val_loss", number(start, "val_loss"), number(records("dense", "val_loss").at[0], "val_loss"), 1e-6);
        size_t busy = 0;
        for (const Json *e = json_get(start, "load")->first->first; e; e = e->next) busy += e->number > 0;
        CHECK(busy > 3 && strstr(contents("moe/latest/config.json").at, cases[i][2]));
        TRAIN("%s --steps 2", flags.s);
        CHECK(records("moe", "loss").count == 2);
    }
    REFUSED("--expert-dim 7 does not divide", "--init dense --experts 4 --expert-dim 7");
    REFUSED("--top-k 1", "--init dense --experts 4 --top-k 1");
    REFUSED("--experts is 4", "--out dense --resume --experts 4");
    REFUSED("--experts is 8", "--init moe --experts 8");
}
