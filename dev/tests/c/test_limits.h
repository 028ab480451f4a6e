// Hostile input: what is past a limit is refused in little memory, and what we write or print is safe whatever came in.
#pragma once
#include "dev/tests/c/harness.h"
#include "dev/tests/c/small_models.h"

// `start`, then `count` times the format with the count so far, and `end`.
static void put_repeated(const char *path, const char *start, const char *format, size_t count, const char *end) {
    FILE *f = fopen(path, "w");
    CHECK(f);
    fputs(start, f);
    if (strchr(format, '%'))
        for (size_t i = 0; i < count; i++) fprintf(f, format, i);
    else
        for (size_t i = 0; i < count; i++) fputs(format, f);
    fputs(end, f);
    CHECK(fclose(f) == 0);
}

// The cap is on what the trainer allocates, since the code of cuBLAS and NCCL alone takes 0.9 GB of addresses.
// A sanitizer or an emulator reserves more than the cap for itself.
static void cap_memory(void) {
#ifndef __SANITIZE_ADDRESS__
    if (*environment("RUNNER", "")) return;
    trainer = text("ulimit -d 800000; OMP_NUM_THREADS=2 %s", trainer.s);
#endif
}

TEST(limits_on_json) {
    cap_memory();
    put_repeated("a.json", "{\"a\":", "[", 100000, "");
    REFUSED("a.json|nested over 64", "--config a.json");
    put_repeated("a.json", "{\"a\":[", "0,0,0,0,0,0,0,0,0,0,", JSON_MAX_VALUES / 10, "0]}");
    REFUSED("a.json|4 million values", "--tokenizer a.json");
    succeed("ln a.json a.jsonl");
    REFUSED("a.jsonl|line 1|4 million values", "--data a.jsonl");
    CHECK(truncate("a.json", 1L << 35) == 0);
    REFUSED("a.json|34.4 GB|100 MB", "--config a.json");
    put_repeated("a.json", "{\"a\":\"\\\"", ",,,,,,,,,,", JSON_MAX_VALUES / 10 + 1, "\"}");
    REFUSED("model_type", "--config a.json");
}

TEST(limits_on_data) {
    cap_memory();
    put_repeated("a.jsonl", "{\"text\": \"", "a", SNIFF_BYTES, "");
    const off_t sizes[] = {MAX_TEXT_BYTES + 100, 1L << 35};
    for (size_t i = 0; i < LENGTH(sizes); i++) {
        CHECK(truncate("a.jsonl", sizes[i]) == 0);
        REFUSED("a.jsonl|line of over 100 MB", TINY "--data a.jsonl");
    }
    put_repeated("a.txt", "", "a", SNIFF_BYTES, "");
    CHECK(truncate("a.txt", 1L << 35) == 0);
    REFUSED("a.txt|over 100 MB with no end of a word", TINY "--data a.txt --tokenizer %s/format-1/step-000004",
            shell_word(fixtures.s).s);
    put_repeated("a.npy", "\x93NUMPY\1\1\1\x20", " ", 9000, "");
    REFUSED("a.npy|over 4096 bytes", TINY "--data a.npy");
    succeed("for i in $(seq 30); do mkdir $i; ln -s ../$((i + 1)) $i/a; ln -s ../$((i + 1)) $i/b; done");
    REFUSED("20000 links", TINY "--data 1");
    Text deep = {"d"};
    for (size_t i = 0; i < MAX_FOLDER_DEPTH + 1; i++) deep = text("%s/d", deep.s);
    make_folders(deep.s);
    REFUSED("64 folders deep", TINY "--data d");
}

TEST(limits_on_examples_and_questions) {
    cap_memory();
    put_repeated("a.jsonl", "{\"input_ids\": [", "0,0,0,0,0,0,0,0,0,0,", JSON_MAX_VALUES / 10, "0]}");
    REFUSED("a.jsonl|line 1|4 million values", TINY "--data a.jsonl --vocab 257");
    put_repeated("a.jsonl", "{\"prompt\": \"a\", \"completion\": \"", "a", SNIFF_BYTES, "");
    CHECK(truncate("a.jsonl", MAX_TEXT_BYTES + 100) == 0);
    REFUSED("a.jsonl|line of over 100 MB", TINY "--data a.jsonl");
    succeed("gzip -1 a.jsonl");
    REFUSED("a.jsonl.gz|line of over 100 MB", TINY "--data a.jsonl.gz");

    put_repeated("context", "{\"ctx\": \"", "a ", 50000, "\", ");
    put_repeated("endings", "\"label\": 0, \"endings\": [", "\"b\", ", 1000, "\"c\"]}\n");
    succeed("cat context endings > q.jsonl");
    REFUSED("q.jsonl|line 1|over 100 MB|each ending", TINY "--eval-choices q.jsonl");
    CHECK(truncate("q.jsonl", 1L << 35) == 0);
    REFUSED("q.jsonl|over 256 MB", TINY "--eval-choices q.jsonl");
}

TEST(limits_on_models) {
    cap_memory();
    REFUSED("--layers x --experts|131072", "--layers 1000 --experts 1000 --dry-run");
    copy_fixture("qwen3_moe");
    set_key("\"hidden_size\": 131072, \"vocab_size\": 16777216");
    REFUSED("memory", "--init m --steps 0");
    set_key("\"num_hidden_layers\": 1e9");
    REFUSED("--layers|1024", "--init m --steps 0");

    copy_fixture("llama");
    put_file("m/model.safetensors", &(uint64_t){1L << 34}, 8);
    CHECK(truncate("m/model.safetensors", 1L << 35) == 0);
    REFUSED("m/model.safetensors|over 100 MB", "--init m --steps 0");
    put_repeated("m/model.safetensors", "(length){", "\"\":0,", MAX_TENSORS, "\"\":0}");
    File f = open_to_write("m/model.safetensors");
    write_at(&f, &(uint64_t){file_size(&f) - 8}, 8, 0);
    close(f.fd);
    REFUSED("m/model.safetensors|over 500000 tensors", "--init m --steps 0");
    unlink("m/model.safetensors");
    put_repeated("m/model.safetensors.index.json", "{\"weight_map\": {", "\"a\": \"%zu\",", MAX_ARCHIVE_FILES,
                 "\"a\": \"b\"}}");
    REFUSED("index.json|over 1000 files", "--init m --steps 0");

    put_repeated("t.json", "{\"model\": {\"vocab\": {\"a\": 0}}, \"added_tokens\": [", "{\"id\": %zu},",
                 MAX_ADDED_TOKENS, "{}]}");
    REFUSED("t.json|131072 added tokens", "--tokenizer t.json");
    put_text("t.json", "{\"model\": {\"vocab\": {\"a\": 16777216}}}");
    REFUSED("t.json|2^24", "--tokenizer t.json");
    put_repeated("t.json", "{\"model\": {\"vocab\": {\"a\": 0}}, \"added_tokens\": [{\"content\": \"", "a",
                 MAX_ADDED_BYTES + 1, "\"}]}");
    REFUSED("t.json|1024 bytes", "--tokenizer t.json");
}

// Speech models add tens of thousands, and list them in both files.
TEST(many_added_tokens) {
    Tokenizer bytes = byte_tokenizer();
    tokenizer_save(&bytes, ".", 0);
    Bytes config;
    FILE *f = print_into(&config);
    for (size_t id = BYTE_VOCAB; id < 30000; id++)
        fprintf(f, "%s\"%zu\": {\"content\": \"<%zu>\"}", id > BYTE_VOCAB ? ", " : "{\"added_tokens_decoder\": {", id,
                id);
    fputs("}}", f);
    write_printed(f, &config, ".", "tokenizer_config.json");
    Tokenizer t = tokenizer_in(".");
    Encoder encoder = {t.bpe};
    Ids ids = {0};
    encode(&ids, &encoder, "<300>a<29999>", 13);
    CHECK(t.size == 30000 && ids.count == 3 && ids.at[0] == 300 && ids.at[1] == 'a' && ids.at[2] == 29999);
    encoder_free(&encoder);
    free(ids.at);
    tokenizer_free(&t);
    tokenizer_free(&bytes);
}

TEST(index_stays_in_its_folder) {
    copy_fixture("llama");
    succeed("mv m/model.safetensors outside; mkdir m/below; cp outside m/below; cp outside m/beside");
    const Text names[] = {
        {"../outside"}, absolute_path("outside"), {"below/outside"}, {"..\\u002foutside"}, {".."}, {""}};
    for (size_t i = 0; i < LENGTH(names); i++) {
        put_text("m/model.safetensors.index.json", text("{\"weight_map\": {\"a\": \"%s\"}}", names[i].s).s);
        REFUSED("index.json|not a file in the same folder", "--init m --steps 0");
    }
    put_text("m/model.safetensors.index.json", "{\"weight_map\": {\"a\": \"beside\"}}");
    TRAIN("--init m --steps 0");
}

#define AWKWARD "\x1B]0;\a\xC2\x9B\"\\\n\xFF"

static void check_printable(const char *s) { CHECK(is_utf8(s) && !strpbrk(s, "\x1B\a\r") && !strstr(s, "\xC2\x9B")); }

TEST(awkward_names_and_prompts) {
    Text name = {"d/" AWKWARD};
    succeed("mkdir d; seq 100 > a.txt");
#ifdef __APPLE__ // whose file names must be UTF-8
    name.s[strlen(name.s) - 1] = 0;
#endif
    CHECK(rename("a.txt", name.s) == 0);
    put_file(text("%s.dat", name.s).s, "\0", 1);
    check_printable(TRAIN(TINY "--data d").out);
    check_printable(
        TRAIN(TINY "--data '%s' --prompt '" AWKWARD "' --sample-tokens 99 --temperature 9 --out run", name.s).out);
    check_printable(contents("run/settings.json").at);
    check_printable(contents("run/latest/" STATE_FILE).at);
    CHECK(equal(json_text(json_get(parse(contents("run/settings.json").at), "prompt")),
                "\x1B]0;\a\xC2\x9B\"\\\n\xEF\xBF\xBD"));
    const char *out = TRAIN("--out run --resume --steps 4 --prompt other").out; // it finds the data by its very bytes
    CHECK(strstr(out, "--prompt from ?]0;???\"\\?? to other") && !strstr(out, "--data from"));

    put_text("config.json", "{\"model_type\": \"a\\u001b[2J\\nb\"}");
    REFUSED("\"a?[2J?b\"", "--config config.json");
}
