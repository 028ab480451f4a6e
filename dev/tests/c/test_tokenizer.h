// The BPE, and moe_tokenize. test_tokenizers.py compares their ids with the tokenizers library's.
#pragma once
#include "dev/tests/c/harness.h"
#include "dev/tests/c/runs.h"
#include "tokenizer/bpe_train.h"

// Words, numbers, spaces, contractions, whole and broken characters, NULs and added tokens.
static Span awkward_text(size_t parts) {
    static const char *const bits[] = {"the",
                                       "a",
                                       "aa",
                                       "ab",
                                       " ",
                                       "  ",
                                       "\n",
                                       "\t",
                                       "12",
                                       "7",
                                       "'s",
                                       "'LL",
                                       ".",
                                       "?!",
                                       "\xC3\xA9",
                                       "\xC3",
                                       "\xFF",
                                       "\xF0\x9F\x98\x80",
                                       "\xE4\xB8\xAD",
                                       "\xC2\xA0",
                                       "",
                                       "<|",
                                       END_OF_TEXT_NAME,
                                       "e x"};
    char *s = take(parts, 16);
    size_t size = 0;
    for (size_t i = 0; i < parts; i++) {
        const char *bit = bits[random_between(0, LENGTH(bits) - 1)];
        memcpy(s + size, bit, strlen(bit) + 1);
        size += max_size(strlen(bit), 1);
    }
    return (Span){memcpy(take(size, 1), s, size), size};
}

static Bpe *keep_bpe(Bpe *b) { return *(Bpe **)take(1, sizeof(Bpe *)) = b; }

static Bpe *learnt_from(Span s, size_t vocab) {
    Words pieces = {0};
    visit_pieces(keep_bpe(with_end_of_text(bpe_of_bytes())), s.at, s.size, count_piece, &pieces);
    Bpe *b = keep_bpe(learn_bpe(&pieces, vocab));
    words_free(&pieces);
    return b;
}

static Ids encoded(Encoder *e, Span s) {
    Ids ids = {0};
    encode(&ids, e, s.at, s.size);
    Ids kept = {take(ids.count, sizeof *ids.at), ids.count};
    if (ids.count) memcpy(kept.at, ids.at, ids.count * sizeof *ids.at);
    free(ids.at);
    return kept;
}

static void check_decodes_to(const Bpe *b, Ids ids, Span want) {
    size_t at = 0;
    for (size_t i = 0; i < ids.count; i++) {
        Span token = token_bytes(b, ids.at[i]);
        CHECK(token.size && at + token.size <= want.size && memcmp(token.at, want.at + at, token.size) == 0);
        at += token.size;
    }
    CHECK(at == want.size);
}

TEST(any_bytes_round_trip) {
    Bpe *learnt = learnt_from(awkward_text(5000), 600);
    Bytes file = bpe_write(learnt);
    Text feature;
    Bpe *read = keep_bpe(bpe_read(parse(file.at), "it", &feature));
    read->end_of_text = 599;
    CHECK(bpe_size(learnt) == 600 && bpe_digest(read) == bpe_digest(learnt));
    free(file.at);
    const Bpe *both[] = {read, keep_bpe(with_end_of_text(bpe_of_bytes()))};
    for (size_t i = 0; i < 2; i++) {
        Encoder e = {both[i]};
        for (size_t trial = 0; trial < 300; trial++) {
            Span s = awkward_text(trial % 50);
            for (size_t j = 0; trial % 2 && j < s.size; j++) ((char *)s.at)[j] = (char)random_between(0, 255);
            check_decodes_to(e.bpe, encoded(&e, s), s);
        }
        encoder_free(&e);
    }
}

// Under every split, with added tokens that have a seam inside them or overlap.
TEST(cutting_a_text_changes_no_token) {
    Bpe *b = learnt_from(awkward_text(5000), 700);
    define_added(b, (Added){700, true}, "e x", 3);
    define_added(b, (Added){701, true}, "  ", 2);
    define_added(b, (Added){702}, "xa.", 3);
    size_t cuts = 0;
    for (b->split = GPT2_SPLIT; b->split <= QWEN_SPLIT; b->split++) {
        Encoder e = {b};
        for (size_t trial = 0; trial < 1500; trial++) {
            Span s = awkward_text(40);
            size_t cut = last_cut(b, s.at, random_between(0, s.size));
            Ids whole = encoded(&e, s);
            Ids first = encoded(&e, (Span){s.at, cut});
            Ids rest = encoded(&e, (Span){s.at + cut, s.size - cut});
            CHECK(first.count + rest.count == whole.count && same_bits(whole.at, first.at, first.count) &&
                  same_bits(whole.at + first.count, rest.at, rest.count));
            cuts += cut > 0;
        }
        encoder_free(&e);
    }
    CHECK(cuts > 3000);
}

// The slow twin counts all pairs afresh for each merge.
TEST(training_merges_the_commonest_pair) {
    enum { VOCAB = 330, GAP = VOCAB };
    Span s = awkward_text(3000);
    const Bpe *b = learnt_from(s, VOCAB);
    uint32_t *ids = take(2 * s.size, sizeof *ids);
    size_t n = 0;
    for (const char *at = s.at, *end = s.at + s.size; at < end; ids[n++] = GAP) {
        const char *stop = memmem(at, (size_t)(end - at), END_OF_TEXT_NAME, strlen(END_OF_TEXT_NAME));
        if (stop == at) at += strlen(END_OF_TEXT_NAME);
        else
            for (const char *next = end_of_piece(at, stop ? stop : end, GPT2_SPLIT); at < next;)
                ids[n++] = (unsigned char)*at++;
    }
    for (const uint32_t *merge = b->merge_order.at; merge < b->merge_order.at + b->merge_order.count; merge += 2) {
        static uint32_t counts[VOCAB * VOCAB];
        size_t best = 0, kept = 0;
        memset(counts, 0, sizeof counts);
        for (size_t i = 0; i + 1 < n; i++)
            if (ids[i] != GAP && ids[i + 1] != GAP) counts[ids[i] * VOCAB + ids[i + 1]]++;
        for (size_t i = 0; i < LENGTH(counts); i++) best = counts[i] > counts[best] ? i : best;
        CHECK(merge[0] == best / VOCAB && merge[1] == best % VOCAB);
        for (size_t i = 0; i < n; i++) {
            bool here = ids[i] == merge[0] && ids[i + 1] == merge[1];
            ids[kept++] = here ? pair_slot(&b->merges, merge[0], merge[1])->merged : ids[i];
            i += here;
        }
        n = kept;
    }
    CHECK(b->merge_order.count >= 2 * (VOCAB - BYTE_VOCAB));
}

TEST(counts_past_32_bits) {
    Words pieces = {0};
    add_word(&pieces, "ab", 2)->value = ((uint64_t)1 << 31) + 5;
    add_word(&pieces, "cd", 2)->value = ((uint64_t)1 << 32) + 1;
    add_word(&pieces, "ef", 2)->value = 9;
    const Bpe *b = keep_bpe(learn_bpe(&pieces, 1000));
    CHECK(bpe_size(b) == 260 && token_id(b, "cd", 2) == 256 && token_id(b, "ab", 2) == 257 && b->end_of_text == 259);
    words_free(&pieces);
}

// Anything quadratic would not end.
TEST(one_long_word) {
    for (const char *c = "a -"; *c; c++) {
        Span s = {memset(take(1 << 20, 1), *c, 1 << 20), 1 << 20};
        Encoder e = {learnt_from(s, BYTE_VOCAB + 10)};
        Ids ids = encoded(&e, s);
        CHECK(ids.count == 1 << 10);
        check_decodes_to(e.bpe, ids, s);
        encoder_free(&e);
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// The program

#define TOKENIZE(...) text("%s %s", tokenizer_program.s, text(__VA_ARGS__).s).s

static void refused_by_tokenize(const char *phrases, const char *arguments) {
    Result r = shell(TOKENIZE("%s", arguments));
    CHECK(starts_with(r.err, "moe_tokenize: "));
    check_refusal((Result){r.status, r.out, replace(r.err, "moe_tokenize", "train_moe").s}, arguments, phrases);
}

// Several chunks long, with a stretch that has nowhere to cut.
static Span put_long_text(const char *path) {
    Span s = awkward_text(300000);
    for (char *at = (char *)s.at; at < s.at + s.size; at++)
        if (!*at || at < s.at + 4 * SNIFF_BYTES) *at = 'n';
    memset((char *)s.at + 100000, '.', CHUNK_BYTES + 9);
    put_file(path, s.at, s.size);
    return s;
}

TEST(train_encode_decode) {
    Span s = put_long_text("a text.TXT");
    succeed(TOKENIZE("train --vocab 500 --out new/one.json 'a text.TXT'"));
    succeed(text("OMP_NUM_THREADS=3 %s", TOKENIZE("train --vocab=500 --out three.json 'a text.TXT'")).s);
    Encoder e = {learnt_from(s, 500)};
    Tokenizer t = tokenizer_at("three.json");
    CHECK(same_files("new/one.json", "three.json") && bpe_digest(t.bpe) == bpe_digest(e.bpe));

    succeed(TOKENIZE("encode --tokenizer three.json --shard-tokens 50000 --out shards 'a text.TXT'"));
    Ids want = encoded(&e, s);
    Stream got = open_stream("shards", NULL);
    int *ids = take(got.tokens, sizeof *ids);
    stream_read(ids, got, 0, got.tokens, 500);
    CHECK(got.corpus->files.count == want.count / 50000 + 1 && got.corpus->files.at->width == 2);
    CHECK(got.tokens == want.count + 1 && same_bits(ids, want.at, want.count) && ids[want.count] == 499);

    succeed(TOKENIZE("decode --tokenizer shards shards > back; printf '" END_OF_TEXT_NAME "' >> 'a text.TXT'"));
    CHECK(same_files("back", "a text.TXT"));
    encoder_free(&e);
    tokenizer_free(&t);
}

TEST(shards_of_32_bits) {
    put_text("a.txt", "a b");
    succeed(TOKENIZE("train --vocab 257 --out t.json a.txt"));
    edit_file("t.json", "\"b\": 98", "\"b\": 70000");
    CHECK(strstr(succeed(TOKENIZE("encode --tokenizer t.json --out shards a.txt")).out,
                 "4 tokens in 1 shard of 32 bits"));
    CHECK(same_bits(contents("shards/shard-000000.bin").at + SHARD_HEADER, (int[]){'a', ' ', 70000, 256}, 4));
    CHECK(equal(succeed(TOKENIZE("decode --tokenizer t.json shards")).out, "a b" END_OF_TEXT_NAME));
}

TEST(moe_tokenize_refusals) {
    put_text("a.txt", "some words");
    put_text("bad.jsonl", "{\"text\": \"a\"}\n{\"text\": \n");
    put_counting_shard("a.bin", 0, 999, 999);
    CHECK(strstr(succeed(TOKENIZE("train --vocab 9000 --out t.json a.txt")).out, "short of --vocab 9000"));
    succeed(TOKENIZE("encode --tokenizer t.json --out done a.txt"));
    static const char *const cases[][2] = {
        {"learn a.txt", "train, encode or decode"},
        {"train --out x.json a.txt", "needs --vocab"},
        {"train --vocab 256 --out x.json a.txt", "--vocab|257"},
        {"train --vocab 300 --out x.json", "needs files"},
        {"train --vocab 300 --out a.txt a.txt", "a.txt is there"},
        {"train --vocab 300 --out x.json a.bin", "a.bin holds tokens"},
        {"train --vocab 300 --out t.json bad.jsonl", "bad.jsonl: line 2"},
        {"train --vocab 300 --out done/tokenizer.json a.txt", "tokenizer of shard-000000.bin"},
        {"train --tokenizer t.json", "train has no --tokenizer"},
        {"encode --tokenizer", "needs a value"},
        {"encode --text-key --shard-tokens=500", "--text-key needs a value"},
        {"encode --tokenizer none.json --out x a.txt", "none.json|No such file"},
        {"encode --tokenizer a.txt --out x a.txt", "a.txt|not valid JSON"},
        {"encode --tokenizer t.json --out done a.txt", "already has token files"},
        {"encode --tokenizer t.json --shard-tokens 1 --out x a.txt bad.jsonl", "bad.jsonl: line 2"},
        {"decode --tokenizer t.json a.txt", "a.txt holds text"},
        {"decode --tokenizer t.json a.bin", "a.bin: token|give the tokenizer"},
        {"decode --tokenizer t.json --out a.txt done", "a.txt is there"},
    };
    for (size_t i = 0; i < LENGTH(cases); i++) refused_by_tokenize(cases[i][1], cases[i][0]);
    CHECK(!exists("x") && !exists("x.json") && equal(contents("a.txt").at, "some words") &&
          same_files("t.json", "done/tokenizer.json"));
}

// ---------------------------------------------------------------------------------------------------------------------
// In the trainer

static uint64_t time_of_cache(const char *out) {
    Names names = list_folder(text("%s/tokens", out).s);
    struct stat info;
    CHECK(names.count == 1 && stat(text("%s/tokens/%s", out, names.at[0]).s, &info) == 0);
    names_free(names);
    return modified_at(&info);
}

TEST(text_is_tokenized_once) {
    succeed("seq 2000 > a.txt");
    succeed(TOKENIZE("train --vocab 300 --out t.json a.txt"));
    succeed(TOKENIZE("encode --tokenizer t.json --out shards a.txt"));
    TRAIN(TINY "--data shards --steps 6 --schedule constant --out from-shards");
    TRAIN(TINY "--data a.txt --tokenizer t.json --schedule constant --out run");
    uint64_t made = time_of_cache("run");
    succeed("mv t.json moved.json; cp -p a.txt same.txt; seq 2 2001 > other.txt");
    TRAIN("--out run --resume --steps 4 --data same.txt");
    REFUSED("is not what", "--out run --resume --steps 5 --data other.txt");
    CHECK(time_of_cache("run") == made);
    succeed("truncate -s 100 run/tokens/*");
    CHECK(strstr(TRAIN("--out run --resume --steps 6 --tokenizer moved.json --prompt 12 --sample-tokens 3").out,
                 "300 ids"));
    check_same_run("run", "from-shards");
    CHECK(same_files("moved.json", "run/latest/tokenizer.json") &&
          same_files("moved.json", "from-shards/latest/tokenizer.json"));

    succeed(TOKENIZE("train --vocab 299 --out other.json other.txt"));
    REFUSED("other.json|not the one", "--out run --resume --steps 7 --tokenizer other.json");
    REFUSED("300 ids|--vocab", TINY "--tokenizer moved.json --vocab 299");
    REFUSED("needs 100001", TINY "--tokenizer moved.json --data a.txt --seq-len 100000 --out refused");
    CHECK(!exists("refused") && strstr(TRAIN("--init run --steps 0 --val-data a.txt").out, "validation") &&
          !exists("runs"));
}

TEST(tokenizer_that_cannot_encode_still_travels) {
    put_counting_shard("a.bin", 0, 300, 257);
    put_text("a.txt", "text");
    succeed(TOKENIZE("train --vocab 257 --out t.json a.txt"));
    static const char *const edits[][3] = {
        {"\"type\": \"BPE\"", "\"type\": \"BPE\", \"byte_fallback\": true", "byte_fallback"},
        {"\"type\": \"BPE\"", "\"type\": \"WordPiece\"", "WordPiece model"},
        {"\"normalizer\": null", "\"normalizer\": {\"type\": \"NFKC\"}", "NFKC normalizer"},
        {"\"type\": \"ByteLevel\"", "\"type\": \"Metaspace\"", "Metaspace pre_tokenizer"},
        {"\"add_prefix_space\": false", "\"add_prefix_space\": true", "add_prefix_space"},
        {"\"lstrip\": false", "\"lstrip\": true", "lstrip"},
    };
    for (size_t i = 0; i < LENGTH(edits); i++) {
        succeed("cp t.json other.json; rm -rf run");
        edit_file("other.json", edits[i][0], edits[i][1]);
        Tokenizer other = tokenizer_at("other.json");
        CHECK(!other.bpe && strstr(other.feature.s, edits[i][2]));
        tokenizer_free(&other);
        if (i) continue;
        CHECK(strstr(TRAIN(TINY "--tokenizer other.json --data a.bin --sample-tokens 3 --out run").out,
                     "nothing is sampled"));
        CHECK(same_files("other.json", "run/latest/tokenizer.json"));
    }
}

TEST(shards_must_be_of_the_runs_tokenizer) {
    succeed("seq 2000 > a.txt; yes some other words | head -n 99 > b.txt");
    for (const char *s = "ab"; *s; s++) {
        succeed(TOKENIZE("train --vocab %d --out %c.json %c.txt", 400 - *s, *s, *s));
        succeed(TOKENIZE("encode --tokenizer %c.json --out both/%c %c.txt", *s, *s, *s));
    }
    TRAIN(TINY "--data 'both/a/*.bin' --out run");
    CHECK(same_files("a.json", "run/latest/tokenizer.json"));
    static const char *const cases[] = {"--init run --data both/b", TINY "--tokenizer a.json --data both/b",
                                        TINY "--data both/a --val-data both/b", TINY "--data both"};
    for (size_t i = 0; i < LENGTH(cases); i++)
        REFUSED("both/b/shard-000000.bin was made with both/b/tokenizer.json", "%s", cases[i]);
    succeed("cp a.txt both/a");
    CHECK(strstr(TRAIN(TINY "--data both/a").out, "warning     --data has both text and tokens"));
}

TEST(tokens_that_only_the_config_adds) {
    put_text("a.txt", "a<think>b");
    succeed(TOKENIZE("train --vocab 257 --out t/tokenizer.json a.txt"));
    put_text(
        "t/tokenizer_config.json",
        "{\"added_tokens_decoder\": {\"256\": {\"content\": \"<|endoftext|>\"}, \"257\": {\"content\": \"<think>\"}}}");
    succeed(TOKENIZE("encode --tokenizer t --out shards a.txt"));
    CHECK(same_bits(contents("shards/shard-000000.bin").at + SHARD_HEADER, (uint16_t[]){'a', 257, 'b', 256}, 2));
}

TEST(tokenizer_without_its_json_travels) {
    TRAIN(TINY "--out model");
    succeed("cd model/latest; rm -r trainer tokenizer.json; echo '{}' > vocab.json; echo '#' > merges.txt");
    put_counting_shard("a.bin", 0, 300, 257);
    TRAIN("--init model/latest --data a.bin --steps 1 --out run");
    CHECK(exists("run/latest/vocab.json") && exists("run/latest/merges.txt") && !exists("run/latest/tokenizer.json"));
}

// The other text has the same size, start and time.
TEST(cache_is_not_taken_for_another_text) {
    succeed("seq 10000 29999 | sed 's/$/\r/' > a.txt; sed '5000,$s/2/3/' a.txt > b.txt; touch -r a.txt b.txt");
    TRAIN(TINY "--data a.txt --out run");
    REFUSED("is not what", "--out run --resume --steps 4 --data b.txt");
}

// The text is a sparse file, which would take minutes.
TEST(signal_while_tokenizing_leaves_nothing) {
    succeed("seq 9000 | sed 's/$/\r/' > a.txt; truncate -s 100G a.txt");
    pid_t child = start_shell(text("exec %s", COMMAND(TINY "--data a.txt --out run")).s);
    for (size_t files = 0; !files; usleep(1000)) {
        Names names = list_folder("run/tokens");
        files = names.count;
        names_free(names);
    }
    kill(child, SIGUSR1);
    CHECK(finish_shell(child).status == 75 && !exists("run"));
}
