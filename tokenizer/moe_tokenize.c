// moe_tokenize: trains a byte-level BPE, turns text into token shards, and turns those back into text.
#define PROGRAM "moe_tokenize"
#include "moe/base/cgroup.h"
#include "moe/base/flags.h"
#include "moe/base/utf8.h"
#include "moe/data/encoding.h"
#include "moe/data/file_warnings.h"
#include "tokenizer/bpe_train.h"

// ---------------------------------------------------------------------------------------------------------------------
// The command line

typedef struct {
    const char *command;
    size_t vocab, shard_tokens;
    const char *tokenizer, *out, *text_key;
    bool text_key_given;
    Names paths;
} Arguments;

// clang-format off
#define AT(field) offsetof(Arguments, field)
static const Flag flags[] = {
    // name          type    field             default      help, then least and most
    {"vocab",        COUNT,  AT(vocab),        NULL,        "train: tokens in all, with the 256 bytes and end-of-text", BYTE_VOCAB, MAX_TOKEN_ID},
    {"tokenizer",    PATH,   AT(tokenizer),    NULL,        "a tokenizer.json, or a folder or run that has one"},
    {"out",          PATH,   AT(out),          NULL,        "train: a file; encode: a folder; decode: a new file, else standard output"},
    {"text-key",     STRING, AT(text_key),     "text",      "the field or column of a record that holds its text"},
    {"shard-tokens", COUNT,  AT(shard_tokens), "100000000", "encode: most tokens in a shard", 1, INT32_MAX},
};
// clang-format on

static void print_usage(FILE *f) {
    fputs("Trains a byte-level BPE tokenizer, turns text into token shards, and turns those back into text.\n\n"
          "Usage:\n"
          "  moe_tokenize train --vocab N --out tokenizer.json FILES...\n"
          "  moe_tokenize encode --tokenizer F --out DIR FILES...\n"
          "  moe_tokenize decode --tokenizer F FILES...\n\n"
          "FILES are files, folders or quoted globs, of the kinds that train_moe --data takes.\n"
          "encode puts a copy of the tokenizer beside the shards.\n\n",
          f);
    FOR_FLAGS(flag, flags) print_flag(f, flag);
    fputs(HELP_AND_VERSION, f);
}

static const char *flags_of_command(const char *command) {
    if (equal(command, "train")) return "vocab|out|text-key";
    if (equal(command, "encode")) return "tokenizer|out|text-key|shard-tokens";
    if (equal(command, "decode")) return "tokenizer|out";
    die("the first word must be train, encode or decode, not \"%s\"; --help shows how", command);
}

static Arguments parse_arguments(int argc, char **argv) {
    Arguments a = {.command = argv[1]};
    const char *allowed = flags_of_command(a.command);
    FOR_FLAGS(flag, flags) flag_set_default(&a, flag);
    for (int i = 2; i < argc; i++) {
        if (!starts_with(argv[i], "--")) {
            names_add(&a.paths, argv[i]);
            continue;
        }
        const Flag *flag = parse_flag(&a, flags, LENGTH(flags), argc, argv, &i);
        if (choice_index(allowed, flag->name) < 0) die("%s has no --%s; --help lists the flags", a.command, flag->name);
        a.text_key_given |= equal(flag->name, "text-key");
    }
    return a;
}

static void require(bool given, const char *flag, const Arguments *a) {
    if (!given) die("%s needs %s; --help shows how", a->command, flag);
}

static Warnings warnings(void) { return (Warnings){.to = stderr, .label = "warning: "}; }

// Finds the files to read. They must all be token files, or all be text, as `tokens` says.
static DataFiles input_files(const Arguments *a, bool tokens, size_t vocab) {
    DataFiles files = {.text_key = a->text_key, .text_key_given = a->text_key_given, .vocab = vocab};
    if (!a->paths.count) die("%s needs files, folders or globs to read; --help shows how", a->command);
    find_data(&files, "the glob", (const char *const *)a->paths.at, a->paths.count, NULL);
    if (!files.count) die("%s is empty, or has only hidden or binary files; check the path", a->paths.at[0]);
    FOR_FILES(f, &files)
        if (holds_examples(f))
            die("%s holds examples, and shards cannot say which tokens count; give it to train_moe --data as it is, or "
                "name one field of text with --text-key",
                f->path);
    FOR_FILES(f, &files)
        if (has_tokens(f) != tokens)
            die("%s holds %s; give %s only %s", f->path, tokens ? "text" : "tokens", a->command,
                tokens ? "token files" : "text and records");

    size_t skipped = 0;
    for (SkipReason r = 0; r < NUM_SKIP_REASONS; r++) skipped += r == OF_A_TOKENIZER ? 0 : files.skipped[r].count;
    if (skipped) say(stderr, "%s", describe_files(&files).s);
    warn_of_file_kinds(warnings(), &files);
    if (!tokens) warn_of_held_out_splits(warnings(), &files, "a glob leaves it out");
    if (a->text_key_given && ignores_text_key(&files))
        fputs("warning: --text-key has no effect, since no file has records or is named .csv or .tsv\n", stderr);
    return files;
}

// ---------------------------------------------------------------------------------------------------------------------
// train: count how often each word occurs, on all threads, and then learn the merges from those counts

typedef struct {
    Words pieces;
    char padding[128]; // keeps two threads' tables off one cache line
} ThreadCounts;

typedef struct {
    const Bpe *bytes;
    ThreadCounts *threads;
} Counting;

static void count_document(void *context, Chunk *c, Passage passage) {
    const Counting *job = context;
    (void)c;
    visit_pieces(job->bytes, passage.text, passage.size, count_piece, &job->threads[thread_index()].pieces);
}

// This runs first, so that no work is wasted. Only another tokenizer is overwritten, and only if no shards or weights
// need it.
static void check_can_write_tokenizer(const char *path) {
    if (is_folder(path)) die("--out %s is a folder; give a file, such as %s/tokenizer.json", path, path);
    Bytes old = exists(path) ? read_file(path) : (Bytes){0};
    if (old.size && !(strstr(old.at, "\"model\"") && strstr(old.at, "\"added_tokens\"")))
        die("--out %s is there, and is no tokenizer; choose another name", path);
    free(old.at);
    const bool replaces_json = equal(name_in_folder(path), tokenizer_files[TOKENIZER_JSON]) && exists(path);
    const Names beside = list_folder(folder_of(path).s);
    for (size_t i = 0; replaces_json && i < beside.count; i++)
        if (may_be_bare_tokens(beside.at[i]) || ends_with(beside.at[i], ".safetensors"))
            die("--out %s is the tokenizer of %s beside it; choose another name", path, beside.at[i]);
    names_free(beside);
    make_folders(folder_of(path).s);
    File probe = open_to_write(text("%s.partial", path).s);
    close(probe.fd);
    unlink(probe.path.s);
}

static void train(const Arguments *a) {
    const size_t vocab = a->vocab;
    require(vocab, "--vocab", a);
    require(a->out, "--out", a);
    DataFiles files = input_files(a, false, vocab);
    check_can_write_tokenizer(a->out);

    double start = now();
    Bpe *bytes = with_end_of_text(bpe_of_bytes());
    bytes->whole_pieces = true; // so that chunks end only where pieces do
    Counting job = {.bytes = bytes, .threads = allocate(thread_count(), sizeof *job.threads)};
    const Consumer counter = {.work = count_document, .context = &job, .bpe = bytes, .label = "counting"};
    warn_of_empty_records(warnings(), &files, read_documents(&files, counter));
    Words *all = &job.threads[0].pieces;
    for (size_t t = 1; t < thread_count(); t++) {
        Words *own = &job.threads[t].pieces;
        for (size_t i = 0; i < own->count; i++)
            add_word(all, spelling(own, own->at + i), own->at[i].size)->value += own->at[i].value;
        words_free(own);
    }
    if (isatty(STDERR_FILENO)) fprintf(stderr, "merging     %s distinct words\r", human_count((double)all->count).s);
    Bpe *bpe = learn_bpe(all, vocab);
    show_progress("", 0, 0, start);
    Bytes file = bpe_write(bpe);
    write_file(a->out, file);
    printf("%s: %zu tokens, from %s in %.1f s\n", a->out, bpe_size(bpe), human_bytes((double)data_bytes(&files)).s,
           now() - start);
    if (bpe_size(bpe) < vocab)
        printf("That is short of --vocab %zu, since every word of the text is a token already.\n", vocab);
    free(file.at);
    words_free(all);
    free(job.threads);
    bpe_free(bpe);
    bpe_free(bytes);
    data_files_free(&files);
}

// ---------------------------------------------------------------------------------------------------------------------
// encode: the shards have hidden names until all are complete, so that nobody trains on a part by mistake.

static struct {
    const char *folder;
    size_t width;  // bytes in a token
    size_t limit;  // tokens in a full shard
    size_t count;  // shards begun
    size_t filled; // tokens in the last of them
    size_t tokens; // tokens in all
    File file;
} shards;

static Text shard_path(size_t i, bool hidden) {
    return text("%s/%sshard-%06zu.bin", shards.folder, hidden ? "." : "", i);
}

static void remove_hidden_shards(void) {
    for (size_t i = 0; unlink(shard_path(i, true).s) == 0;) i++;
    rmdir(shards.folder); // this fails, as it should, if the folder has anything else
}

static void finish_shard(void) {
    const int32_t *magic = shard_magic[shards.width == 4];
    write_at(&shards.file, (int32_t[SHARD_HEADER / 4]){magic[0], magic[1], (int32_t)shards.filled}, SHARD_HEADER, 0);
    sync_and_close(&shards.file);
    shards.filled = 0;
}

static void write_tokens(void *unused, size_t file, const void *tokens, size_t count) {
    (void)unused;
    (void)file;
    for (size_t done = 0, part; done < count; done += part) {
        if (!shards.filled) shards.file = open_to_write(shard_path(shards.count++, true).s);
        part = min_size(count - done, shards.limit - shards.filled);
        write_at(&shards.file, (const char *)tokens + done * shards.width, part * shards.width,
                 SHARD_HEADER + shards.filled * shards.width);
        shards.filled += part;
        if (shards.filled == shards.limit) finish_shard();
    }
    shards.tokens += count;
}

// Refuses a folder that has other shards or another tokenizer. Returns whether it has this tokenizer already.
static bool check_shard_folder(const Tokenizer *t) {
    Names names = list_folder(shards.folder);
    for (size_t i = 0; i < names.count; i++)
        if (names.at[i][0] != '.' && may_be_bare_tokens(names.at[i]))
            die("--out %s already has token files, such as %s; remove them, or choose another folder", shards.folder,
                names.at[i]);
    names_free(names);
    Tokenizer there = tokenizer_in(shards.folder);
    bool has = has_tokenizer(&there);
    if (has && there.vocabulary != t->vocabulary)
        die("--out %s has another tokenizer; choose another folder", shards.folder);
    tokenizer_free(&there);
    return has;
}

static void encode_to_shards(const Arguments *a, const Tokenizer *t) {
    require(a->out, "--out", a);
    shards.folder = a->out;
    shards.width = token_width(t);
    shards.limit = a->shard_tokens;
    DataFiles files = input_files(a, false, t->size);
    bool has_tokenizer = check_shard_folder(t);
    remove_hidden_shards(); // those of an earlier run that was killed
    make_folders(shards.folder);
    atexit(remove_hidden_shards);

    double start = now();
    const RecordCounts records = encode_files(&files, t, (TokenSink){.write = write_tokens, .folder = shards.folder});
    warn_of_empty_records(warnings(), &files, records);
    if (!shards.tokens) die("%s has no text; check the path and --text-key", a->paths.at[0]);
    if (shards.filled) finish_shard();
    if (!has_tokenizer) tokenizer_save(t, shards.folder, 0);
    for (size_t i = 0; i < shards.count; i++)
        check_write(rename(shard_path(i, true).s, shard_path(i, false).s) == 0, shards.folder);
    sync_folder(shards.folder);
    printf("%s: %zu tokens in %zu shard%s of %zu bits, from %s in %.1f s\n", shards.folder, shards.tokens, shards.count,
           plural(shards.count), 8 * shards.width, human_bytes((double)data_bytes(&files)).s, now() - start);
    data_files_free(&files);
}

// ---------------------------------------------------------------------------------------------------------------------
// decode: a file or a pipe gets the exact bytes, and a terminal only what is safe for it.

static void decode(const Arguments *a, const Tokenizer *t) {
    if (!t->bpe) die("%s has %s, so only transformers can decode its ids", t->path.s, t->feature.s);
    DataFiles files = input_files(a, true, t->size);
    if (a->out && exists(a->out)) die("--out %s is there already; remove it, or choose another name", a->out);
    const char *name = a->out ? a->out : "standard output";
    check_write(!a->out || freopen(a->out, "w", stdout), name);
    const bool terminal = isatty(STDOUT_FILENO);
    size_t total = 0, done = 0;
    for (size_t i = 0; i < files.count; i++) total += files.at[i].count * files.at[i].width;
    Pending pending = {0};
    double start = now();
    FOR_FILES(f, &files) {
        static char block[1 << 20];
        File file = open_to_read(f->path);
        for (size_t first = 0, count; first < f->count; first += count) {
            count = min_size(sizeof block / f->width, f->count - first);
            read_at(&file, block, count * f->width, f->offset + first * f->width);
            for (size_t i = 0; i < count; i++) {
                size_t id = 0;
                memcpy(&id, block + i * f->width, f->width);
                if (id >= t->size)
                    die("%s: token %zu has id %zu, but %s has %zu; give the tokenizer that made it", f->path, first + i,
                        id, t->path.s, t->size);
                Span token = token_bytes(t->bpe, id);
                for (size_t j = 0; j < token.size; j++)
                    if (terminal) print_byte(stdout, &pending, (unsigned char)token.at[j]);
                    else putc_unlocked(token.at[j], stdout);
            }
            check_write(!ferror(stdout), name);
            done += count * f->width;
            if (!terminal) show_progress("decoding", done, total, start);
        }
        close(file.fd);
    }
    if (terminal) {
        print_byte(stdout, &pending, -1);
        putchar('\n');
    }
    check_write(fflush(stdout) == 0, name);
    data_files_free(&files);
}

int main(int argc, char **argv) {
    for (int i = 1; i < argc; i++) {
        if (!is_help_flag(argv[i]) && !equal(argv[i], "--version")) continue;
        if (is_help_flag(argv[i])) print_usage(stdout);
        else puts(PROGRAM " " VERSION);
        return 0;
    }
    if (argc < 2) {
        print_usage(stderr);
        return 2;
    }
    guard_files();
    limit_threads(threads_within(cgroup_millicpus(""), thread_count()));
    static Arguments a;
    a = parse_arguments(argc, argv);
    if (equal(a.command, "train")) {
        train(&a);
    } else {
        require(a.tokenizer, "--tokenizer", &a);
        Tokenizer t = tokenizer_at(a.tokenizer);
        check_can_encode(&t);
        if (equal(a.command, "encode")) encode_to_shards(&a, &t);
        else decode(&a, &t);
        tokenizer_free(&t);
    }
    names_free(a.paths);
    return 0;
}
