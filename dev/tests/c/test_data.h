// The data loader, and sampling.
#pragma once
#include "dev/tests/c/harness.h"

// `want` has $ for each end of text.
static void check_tokens(Stream stream, const char *want, size_t count) {
    CHECK(stream.tokens == count);
    int *tokens = take(count, sizeof *tokens);
    stream_read(tokens, stream, 0, count, BYTE_VOCAB);
    for (size_t i = 0; i < count; i++) CHECK(tokens[i] == (want[i] == '$' ? END_OF_TEXT : (unsigned char)want[i]));
}

static void check_text(const char *pattern, const char *want) {
    check_tokens(open_stream(pattern, NULL), want, strlen(want));
}

TEST(folders_and_globs) {
    succeed("mkdir -p d/b d/.git && ln -s .. d/b/up");
    put_text("d/c c.TXT", "three");
    put_text("d/a.txt", "one");
    put_text("d/b/x.txt", "two");
    put_text("d/.hidden", "no");
    put_text("d/.git/config", "no");
    put_text("d/empty", "");
    put_file("d/image.png", "\x89PNG\0", 5);
    check_text("d", "one$two$three$");
    check_text("d/*.[tT]*", "one$three$");
    CHECK(equal(describe_files(&open_stream("d", NULL).corpus->files).s,
                "3 text files; skipped 2 hidden, 1 empty, 1 binary (d/image.png)"));
    check_tokens(open_stream("d", open_stream("./d/b/x.txt", NULL).corpus), "one$three$", 10);
}

TEST(more_files_than_maps) {
    make_folders("d");
    size_t files = MAX_MAPPED_TEXTS + 3;
    char *want = take(2 * files + 1, 1);
    for (size_t i = 0; i < files; i++) {
        FILE *f = fopen(text("d/%05zu", i).s, "w");
        fputc(want[2 * i] = (char)('a' + i % 26), f);
        fclose(f);
        want[2 * i + 1] = '$';
    }
    check_text("d", want);
}

// Long enough that each kind of sequence falls on the edge of the reader's window.
TEST(text_as_editors_save_it) {
    static const uint32_t line[] = {'a', 0xE9, 0x1F600, '\r', 'b', '$', '\n'};
    for (size_t form = 0; form < 8; form++) {
        bool crlf = form % 2, mark = form >= 2, utf16 = form >= 4, big = form >= 6;
        Bytes want, file;
        FILE *w = print_into(&want);
        FILE *f = print_into(&file);
        for (size_t i = !mark; i < 160000; i++) {
            uint32_t code = i == 0 ? 0xFEFF : line[random_between(0, LENGTH(line) - 1)];
            if (code == '\r' || code == '\n') {
                fputc('.', w);
                fwrite(big ? "\0." : ".\0", 1, 1 + utf16, f);
            }
            char bytes[5] = "";
            utf8_encode(bytes, code);
            if (i) fputs(bytes, w);
            const char *ascii = code == '$'            ? END_OF_TEXT_NAME
                                : code == '\n' && crlf ? "\r\n"
                                : code < 128           ? bytes
                                                       : NULL;
            uint32_t units[16] = {code > 0xFFFF ? 0xD83D : code, code > 0xFFFF ? 0xDE00 : 0};
            for (size_t j = 0; ascii && ascii[j]; j++) units[j] = (uint32_t)ascii[j];
            for (size_t j = 0; utf16 && units[j]; j++) {
                fputc((int)(units[j] >> 8 * big & 255), f);
                fputc((int)(units[j] >> 8 * !big & 255), f);
            }
            if (!utf16) fputs(ascii ? ascii : bytes, f);
            if (code == '\r') {
                fputc('.', w);
                fwrite(big ? "\0." : ".\0", 1, 1 + utf16, f);
            }
        }
        fputc('$', w);
        fclose(w);
        write_printed(f, &file, ".", "text");
        check_tokens(open_stream("text", NULL), want.at, want.size);
        free(want.at);
    }
}

TEST(any_bytes_are_tokens) {
    char *bytes = memset(take(SNIFF_BYTES + 257, 1), 'x', SNIFF_BYTES);
    for (int i = 0; i < 256; i++) bytes[SNIFF_BYTES + i] = (char)(i == '$' ? 'S' : i);
    bytes[SNIFF_BYTES + 256] = '$';
    put_file("text", bytes, SNIFF_BYTES + 256);
    check_tokens(open_stream("text", NULL), bytes, SNIFF_BYTES + 257);
}

TEST(json_lines) {
    put_text("a.data", "\xEF\xBB\xBF\r\n{\"id\": NaN, \"meta\": {\"text\": 1}, \"text\": "
                       "\"a\\n\\u00e9\\ud83d\\ude00\"}\r\n \n{\"text\": \"\"}\n{\"text\": null}\n"
                       "{\"text\": \"b<|endoftext|>c\\u0000\"}");
    check_tokens(open_stream("a.data", NULL), "a\n\xC3\xA9\xF0\x9F\x98\x80$b$c\0$", 14);
    put_text("code.c", "{\n  \"text\": 1\n}");
    put_text("prose.jsonl", "{ no");
    put_text("plain.jsonl", "cut\"}\n{\"text\": \"a\"}");
    check_text("code.c", "{\n  \"text\": 1\n}$");
    REFUSED("plain.jsonl: line 1 is not valid JSON", TINY "--data plain.jsonl");
    REFUSED("prose.jsonl: line 1 is not valid JSON", TINY "--data prose.jsonl");

    // Over several chunks, with a line that is longer than one.
    succeed("seq 30000 | sed 's/.*/{\"body\": \"x&\"}/' > big; printf '{\"body\": \"%0300000d\"}\\n' 1 >> big; cp big "
            "broken; "
            "echo '{\"body\": \"a' >> broken; echo '[{\"input\": \"a\"}]' > list.json");
    CHECK(strstr(TRAIN(TINY "--data big --text-key body").out, "499K tokens"));
    REFUSED("big: its first record has no string \"text\"|--text-key|body", TINY "--data big");
    REFUSED("broken: line 30002 is not valid JSON", TINY "--data broken --text-key body");
    REFUSED("list.json: its first record has no string \"text\"|input", TINY "--data list.json");
}

static void put_npy(const char *path, const char *type, const char *order, const char *shape, const void *data,
                    size_t size) {
    Text header = text("{'descr': '%s', 'fortran_order': %s, 'shape': %s, }  \n", type, order, shape);
    FILE *f = fopen(path, "w");
    fwrite("\x93NUMPY\1\0", 1, 8, f);
    fwrite(&(uint16_t){(uint16_t)strlen(header.s)}, 2, 1, f);
    fputs(header.s, f);
    fwrite(data, 1, size, f);
    fclose(f);
}

TEST(other_token_files) {
    const uint16_t narrow[] = {'a', 'b', 'c', 'd', 256, 'e'};
    const uint32_t wide[] = {'a', 'b', 'c', 'd', 256, 'e'};
    const int64_t longs[] = {'a', 'b', 'c', 'd', 256, 'e'};
    put_file("nano.BIN", narrow, sizeof narrow);
    put_file("olmo.npy", wide, sizeof wide);
    put_npy("u2.npy", "<u2", "False", "(6,)", narrow, sizeof narrow);
    put_npy("rows", "<i4", "False", "(2, 3)", wide, sizeof wide);
    put_npy("long.bin", "<i8", "True", "(1, 6)", longs, sizeof longs);
    static const char *const names[] = {"nano.BIN", "olmo.npy", "u2.npy", "rows", "long.bin", "longs.bin"};
    put_file("longs.bin", longs, sizeof longs);
    succeed("seq 99 > text.bin");
    CHECK(open_stream("text.bin", NULL).corpus->files.texts == 1);
    for (size_t i = 0; i < LENGTH(names); i++) check_text(names[i], "abcd$e");

    put_npy("f.npy", "<f4", "False", "(6,)", wide, sizeof wide);
    put_npy("big.npy", ">u2", "False", "(6,)", narrow, sizeof narrow);
    put_npy("cut.npy", "<u2", "False", "(7,)", narrow, sizeof narrow);
    put_npy("columns.npy", "<u2", "True", "(2, 3)", narrow, sizeof narrow);
    put_npy("minus.npy", "<i4", "False", "(2,)", (int[]){1, -100}, 8);
    put_file("odd.bin", narrow, 5);
    put_file("head.npy", "\x93NUMPY\1", 7);
    static const char *const cases[][2] = {{"f.npy", "<f4|astype"},
                                           {"big.npy", ">u2"},
                                           {"cut.npy", "promises 7|6 follow"},
                                           {"columns.npy", "Fortran"},
                                           {"minus.npy", "token 1 has id"},
                                           {"odd.bin", "5 bytes"},
                                           {"head.npy", "header"}};
    for (size_t i = 0; i < LENGTH(cases); i++) REFUSED(cases[i][1], TINY "--vocab 300 --data %s", cases[i][0]);
}

TEST(text_in_another_encoding_is_named) {
    succeed("for i in $(seq 50); do printf 'caf\\351 '; done > latin.txt");
    CHECK(strstr(TRAIN(TINY "--data latin.txt").out, "latin.txt is not all UTF-8"));
}

TEST(shards) {
    put_counting_shard("a.bin", 0, 65536, 65536);
    put_counting_shard("b.bin", 0, 0, 9);
    put_counting_shard("c", 65536, 4465, 70001);
    Stream stream = open_stream("*", NULL);
    int *tokens = take(70001, sizeof *tokens);
    CHECK(stream.tokens == 70001);
    stream_read(tokens, stream, 0, 70001, 70001);
    for (int i = 0; i <= 70000; i++) CHECK(tokens[i] == i);
    for (size_t first = 65530; first < 65540; first++) {
        stream_read(tokens, stream, first, 1, 70001);
        CHECK((size_t)tokens[0] == first);
    }
}

// The files are sparse, so they take no room.
TEST(tokens_past_2_to_the_32) {
    for (int i = 0; i < 3; i++) {
        File f = open_to_write(text("%d.bin", i).s);
        write_at(&f, (int32_t[]){20240520, 1, INT32_MAX}, 12, 0);
        write_at(&f, &(uint16_t){(uint16_t)(7 + i)}, 2, SHARD_HEADER + 2 * ((size_t)INT32_MAX - 1));
        close(f.fd);
    }
    Loader loader = {.stream = open_stream("*.bin", NULL), .T = 1, .vocab = 10};
    int input, target;
    load_batch(&input, &target, &loader, 3 * (size_t)INT32_MAX - 2, 1);
    CHECK(input == 0 && target == 9);
}

TEST(order_of_sequences) {
    enum { T = 3, SEQUENCES = 37, EPOCHS = 3, COUNT = EPOCHS * SEQUENCES };
    put_counting_shard("a.bin", 0, 50, 999);
    put_counting_shard("b.bin", 50, SEQUENCES * T + 2 - 50, 999);
    Loader loader = {.stream = open_stream("*.bin", NULL), .T = T, .vocab = 999, .seed = 1};
    int inputs[COUNT * T], targets[COUNT * T], other[COUNT * T], seen[COUNT] = {0};
    load_batch(inputs, targets, &loader, 0, COUNT);
    for (int i = 0; i < COUNT * T; i++) CHECK(inputs[i] == i % (SEQUENCES * T) && targets[i] == inputs[i] + 1);

    loader.shuffle = true;
    load_batch(inputs, targets, &loader, 0, COUNT);
    for (int i = 0; i < COUNT * T; i++) CHECK(inputs[i] == inputs[i - i % T] + i % T && targets[i] == inputs[i] + 1);
    for (size_t i = 0; i < COUNT; i++) CHECK(++seen[i / SEQUENCES * SEQUENCES + (size_t)inputs[i * T] / T] == 1);
    CHECK(!same_bits(inputs, inputs + SEQUENCES * T, 5 * T) && !same_bits(inputs, inputs + 2 * SEQUENCES * T, 5 * T));
    load_batch(other, targets, &loader, 30, 20);
    CHECK(same_bits(other, inputs + 30 * T, 20 * T));
    loader.seed = 2;
    load_batch(other, targets, &loader, 0, 5);
    CHECK(!same_bits(other, inputs, 5 * T));
}

TEST(permutations) {
    for (size_t n = 1; n < 300; n++) {
        bool *seen = take(n, sizeof *seen);
        for (size_t i = 0; i < n; i++) {
            size_t j = permute(i, n, n);
            CHECK(j < n && !seen[j]);
            seen[j] = true;
        }
    }
    size_t firsts[10] = {0};
    for (uint64_t key = 0; key < 10000; key++) firsts[permute(0, 10, random_bits(1, key))]++;
    for (size_t i = 0; i < 10; i++) check_near("the count of first places", (double)firsts[i], 1000, 0.12);
}

TEST(small_inputs) {
    put_counting_shard("batch.bin", 0, 4 * 8 + 1, 20);
    put_counting_shard("one.bin", 0, 9, 20);
    put_counting_shard("short.bin", 0, 8, 20);
    put_counting_shard("two.bin", 0, 2, 20);
    put_counting_shard("token.bin", 0, 1, 20);
    CHECK(strstr(TRAIN(TINY "--vocab 20 --data batch.bin --val-data two.bin").out, "3.00 epochs"));
    CHECK(strstr(TRAIN(TINY "--vocab 20 --data one.bin --val-data two.bin").out, "12.00 epochs"));
    REFUSED("8 tokens|needs 9|--seq-len", TINY "--vocab 20 --data short.bin --val-data two.bin");
    REFUSED("1 tokens|needs 2", TINY "--vocab 20 --data one.bin --val-data token.bin");
}

TEST(bad_data) {
    put_counting_shard("ids.bin", 0, 100, 21);
    succeed("mkdir empty; : > nothing.txt; head -c 1100 ids.bin > cut.bin; head -c 100 ids.bin > header.bin; cat "
            "ids.bin ids.bin > twice.bin");
    put_text("a.gz", "\x1F\x8B\x08");
    put_text("table.parquet", "<html>Not found</html>");
    put_text("pointer", "version https://git-lfs.github.com/spec/v1\n");
    put_file("nul", "a\0b", 3);
    put_text("odd", "\xFF\xFEx");
    static const char *const cases[][2] = {
        {"missing", "missing|No such file"},
        {"'*.none'", "*.none|matches no file"},
        {"empty", "empty is empty"},
        {"nothing.txt", "nothing.txt is empty"},
        {"ids.bin", "--vocab"},
        {"ids.bin --vocab 20", "ids.bin|token 20 has id 20"},
        {"cut.bin", "cut.bin|promises 100|38 follow"},
        {"header.bin", "header.bin|header"},
        {"twice.bin", "twice.bin|promises 100"},
        {"a.gz", "a.gz|gzip"},
        {"table.parquet", "table.parquet|not what its name says"},
        {"pointer", "pointer|git lfs pull"},
        {"nul", "nul|NUL"},
        {"odd", "odd|UTF-16"},
        {"/dev/null", "not a regular file"},
    };
    for (size_t i = 0; i < LENGTH(cases); i++) REFUSED(cases[i][1], TINY "--data %s", cases[i][0]);
    REFUSED("257|--vocab", TINY "--vocab 256");
    put_text("a.txt", "some text");
    REFUSED("mix token files with text", TINY "--vocab 1000 --data ids.bin --val-data a.txt");
    CHECK(!exists("runs"));
}

static void check_printed(const char *bytes, size_t size, const char *want) {
    Bytes printed;
    Pending pending = {0};
    FILE *f = print_into(&printed);
    for (size_t i = 0; i < size; i++) {
        print_byte(f, &pending, (unsigned char)bytes[i]);
        CHECK(fflush(f) == 0 && (want[printed.size] & 0xC0) != 0x80); // never half a character
    }
    print_byte(f, &pending, -1);
    fclose(f);
    CHECK(equal(printed.at, want));
    free(printed.at);
}

TEST(samples_print_whole_characters) {
    check_printed("a\xF0\x9F\x98\x80\n\xC3\xA9", 8, "a\xF0\x9F\x98\x80\n\xC3\xA9");
    check_printed("\x1B[\0\xFFx\xC2\x9B\xC3", 8, "\uFFFD[\uFFFD\uFFFDx\uFFFD\uFFFD");
    check_printed("\xE2\x82z\xED\xA0\x80", 6, "\uFFFD\uFFFDz\uFFFD\uFFFD\uFFFD");
}

TEST(sampling_follows_the_softmax) {
    const float logits[] = {0, logf(4), logf(25), -1000};
    size_t counts[4] = {0};
    for (size_t i = 0; i < 800; i++) counts[pick_token(logits, 4, 2, ((double)i + 0.5) / 800)]++;
    CHECK(counts[0] == 100 && counts[1] == 200 && counts[2] == 500);
    CHECK(pick_token(logits, 4, 0, 0) == 2 && pick_token(logits, 2, 0, 0.99) == 1);
}
