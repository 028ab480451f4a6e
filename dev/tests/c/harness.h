// The test runner: TEST, CHECK, comparisons, and ways to run the trainer as a user does.
// Each test is a process of its own, in an empty folder of its own.
#pragma once
#include "dev/tests/c/trainer.h"

#include <sys/wait.h>

typedef struct {
    const char *name;
    void (*run)(void);
} Test;

static Test tests[512];
static size_t test_count;

#define TEST(name)                                              \
    static void test_##name(void);                              \
    __attribute__((constructor)) static void add_##name(void) { \
        assert(test_count < LENGTH(tests));                     \
        tests[test_count++] = (Test){#name, test_##name};       \
    }                                                           \
    static void test_##name(void)

PRINTF_LIKE(1) __attribute__((noreturn)) static void fail(const char *format, ...) {
    va_list args;
    va_start(args, format);
    printf("    ");
    vprintf(format, args);
    va_end(args);
    putchar('\n');
    fflush(stdout);
    _exit(1);
}

// Ends a test that this machine cannot run, or cannot run whole. It counts neither as passed nor as failed.
enum { EXIT_SKIPPED = 77 };
__attribute__((noreturn, unused)) static void skip(const char *for_want_of) {
    printf("    skipped, for want of %s\n", for_want_of);
    exit(EXIT_SKIPPED);
}

#define CHECK(condition) ((condition) ? (void)0 : fail("%s:%d: %s", __FILE__, __LINE__, #condition))

// ---------------------------------------------------------------------------------------------------------------------
// Numbers

// Memory that lasts as long as the test, of exactly the size asked for.
static void *take(size_t count, size_t size) {
    static void **blocks;
    static size_t block_count;
    blocks = reallocate(blocks, block_count + 1, sizeof *blocks);
    return blocks[block_count++] = allocate(count, size);
}

static char *lasting(const char *s) { return memcpy(take(strlen(s) + 1, 1), s, strlen(s) + 1); }

static uint64_t draws;
static size_t random_between(size_t least, size_t most) { return least + random_bits(7, draws++) % (most - least + 1); }

static float *random_floats(size_t count) {
    float *x = take(count, sizeof *x);
    for (size_t i = 0; i < count; i++) x[i] = random_normal(7, draws++);
    return x;
}

static inline int *random_ints(size_t count, size_t below) {
    int *x = take(count, sizeof *x);
    for (size_t i = 0; i < count; i++) x[i] = (int)random_between(0, below - 1);
    return x;
}

static float *nans(size_t count) { return memset(take(count, sizeof(float)), 0xFF, count * sizeof(float)); }
static double *zeros(size_t count) { return take(count, sizeof(double)); }

static float *copy_of(const float *x, size_t count) { return memcpy(nans(count), x, count * sizeof *x); }

static double *widen(const float *x, size_t count) {
    double *wide = zeros(count);
    for (size_t i = 0; i < count; i++) wide[i] = x[i];
    return wide;
}

// The largest difference, over the largest expected value. Infinite if anything is NaN.
static double error_of(const float *got, const double *want, size_t count) {
    double error = 0, size = 0;
    for (size_t i = 0; i < count; i++) {
        if (isnan(got[i] - want[i])) return INFINITY;
        error = fmax(error, fabs(got[i] - want[i]));
        size = fmax(size, fabs(want[i]));
    }
    return error ? error / size : 0;
}

static void check_close(const char *what, const float *got, const double *want, size_t count, double tolerance) {
    double error = error_of(got, want, count);
    if (!(error <= tolerance)) fail("%s: error %.2e, and %.0e is allowed", what, error, tolerance);
}

static void check_near(const char *what, double got, double want, double tolerance) {
    if (!(fabs(got - want) <= tolerance * fabs(want))) fail("%s is %.9g, not %.9g", what, got, want);
}

static bool same_bits(const void *a, const void *b, size_t count) { return memcmp(a, b, count * sizeof(float)) == 0; }

// ---------------------------------------------------------------------------------------------------------------------
// Files and commands

static Text trainer, tokenizer_program, fixtures;

static void put_file(const char *path, const void *content, size_t size) {
    write_file(path, (Bytes){(char *)content, size});
}
static void put_text(const char *path, const char *content) { put_file(path, content, strlen(content)); }

static Bytes contents(const char *path) {
    Bytes file = read_file(path);
    Bytes kept = {memcpy(take(file.size + 1, 1), file.at, file.size), file.size};
    free(file.at);
    return kept;
}

static bool same_files(const char *a, const char *b) {
    Bytes x = contents(a);
    Bytes y = contents(b);
    return x.size == y.size && memcmp(x.at, y.at, x.size) == 0;
}

// Changes the first `from` in a file.
static void edit_file(const char *path, const char *from, const char *to) {
    Bytes file = contents(path), edited;
    const char *at = memmem(file.at, file.size, from, strlen(from));
    if (!at) fail("%s has no %s", path, from);
    FILE *f = print_into(&edited);
    fwrite(file.at, 1, (size_t)(at - file.at), f);
    fputs(to, f);
    fwrite(at + strlen(from), 1, file.size - (size_t)(at - file.at) - strlen(from), f);
    write_printed(f, &edited, ".", path);
}

static void put_shard(const char *path, const int *tokens, size_t count, size_t width) {
    int32_t *file = take(SHARD_HEADER + count * width, 1);
    file[0] = width == 2 ? 20240520 : 20240801;
    file[1] = width == 2 ? 1 : 7;
    file[2] = (int32_t)count;
    for (size_t i = 0; i < count; i++) memcpy((char *)file + SHARD_HEADER + i * width, &tokens[i], width);
    put_file(path, file, SHARD_HEADER + count * width);
}

// A shard whose token i is first + i, or that modulo `vocab`.
static void put_counting_shard(const char *path, size_t first, size_t count, size_t vocab) {
    int *tokens = take(count, sizeof *tokens);
    for (size_t i = 0; i < count; i++) tokens[i] = (int)((first + i) % vocab);
    put_shard(path, tokens, count, vocab > 1 << 16 ? 4 : 2);
}

// Loads these files as --data would, with text as bytes.
static Stream open_stream(const char *pattern, const Corpus *except) {
    DataFiles files = {.vocab = 70001, .text_key = "text"};
    Corpus *corpus = take(1, sizeof *corpus);
    Tokenizer bytes = byte_tokenizer();
    find_data(&files, "--data", &pattern, 1, except ? &except->files : NULL);
    *corpus = corpus_of(files);
    if (!map_as_bytes(corpus, &bytes)) tokenize_without_cache(corpus, &bytes);
    corpus_line_up(corpus);
    tokenizer_free(&bytes);
    return (Stream){.corpus = corpus, .first = 0, .tokens = corpus->tokens};
}

static Json *keep_json(Json *j) {
    static Json *kept;
    CHECK(j);
    j->next = kept;
    return kept = j;
}

static Json *parse(const char *source) {
    Text why;
    Json *j = json_try_parse((Bytes){(char *)source, strlen(source)}, &why);
    if (!j) fail("%s: %s", why.s, source);
    return keep_json(j);
}

static double number(const Json *object, const char *key) {
    const Json *j = json_get(object, key);
    if (!j || j->type != JSON_NUMBER) fail("there is no number \"%s\"", key);
    return j->number;
}

enum { MAX_RECORDS = 4096 };
typedef struct {
    const Json *at[MAX_RECORDS];
    size_t count;
} Records;

// The records of a run's log that have this key.
static Records records(const char *out, const char *key) {
    Records found = {0};
    for (char *line = contents(text("%s/log.jsonl", out).s).at, *end; (end = strchr(line, '\n')); line = end + 1) {
        *end = 0;
        const Json *record = parse(line);
        CHECK(found.count < MAX_RECORDS);
        if (json_get(record, key)) found.at[found.count++] = record;
    }
    return found;
}

typedef struct {
    int count;
    char *at[128];
} Arguments;

// Makes an argv of flags that are separated by spaces.
static Arguments split(const char *flags) {
    Arguments words = {.count = 1, .at = {"train_moe"}};
    for (char *word = strtok(lasting(flags), " "); word; word = strtok(NULL, " ")) words.at[words.count++] = word;
    return words;
}

typedef struct {
    int status;
    const char *out, *err;
} Result;

static pid_t start_shell(const char *command) {
    Text line = text("exec > .stdout 2> .stderr; %s", command);
    pid_t child = fork();
    if (child == 0) _exit(execl("/bin/sh", "sh", "-c", line.s, (char *)NULL));
    return child;
}

static Result finish_shell(pid_t child) {
    int status;
    CHECK(waitpid(child, &status, 0) == child);
    return (Result){.status = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status),
                    .out = contents(".stdout").at,
                    .err = contents(".stderr").at};
}

static Result shell(const char *command) { return finish_shell(start_shell(command)); }

static Result succeed(const char *command) {
    Result r = shell(command);
    if (r.status || *r.err) fail("`%s` exited with %d: %s", command, r.status, r.err);
    return r;
}

// Flags that keep a run short. Those of a test come later, and win. $TEST_TEXT is dev/tests/text.txt. A run with no
// --data learns our own source, which every edit changes, so only the tests of that default may leave it out.
#define QUICK "--device cpu --peak-tflops 1 --sample-tokens 0 "
#define FIXED_TEXT "--data \"$TEST_TEXT\" "
#define TINY_WITHOUT_DATA \
    "--layers 2 --dim 16 --heads 2 --experts 4 --expert-dim 8 --seq-len 8 --batch 4 --steps 3 --eval-tokens 40 "
#define TINY TINY_WITHOUT_DATA FIXED_TEXT

#define COMMAND(...) text("%s " QUICK "%s", trainer.s, text(__VA_ARGS__).s).s
#define TRAIN(...) succeed(COMMAND(__VA_ARGS__))

// A refusal is status 1 and one line on stderr, which has each of the |-separated phrases.
static void check_refusal(Result r, const char *command, const char *phrases) {
    bool ok = r.status == 1 && starts_with(r.err, "train_moe: ") && strchr(r.err, '\n') == r.err + strlen(r.err) - 1;
    for (int i = 0; *choice_name(phrases, i).s; i++) ok = ok && strstr(r.err, choice_name(phrases, i).s);
    if (!ok) fail("`%s` should be refused with \"%s\", but exited with %d: %s", command, phrases, r.status, r.err);
}

#define REFUSED(phrases, ...) check_refusal(shell(COMMAND(__VA_ARGS__)), text(__VA_ARGS__).s, phrases)

// ---------------------------------------------------------------------------------------------------------------------
// Running

typedef enum { TEST_PASSED, TEST_FAILED, TEST_SKIPPED } TestResult;

static TestResult run_test(const Test *test) {
    Text folder = text("%s/test_moe.XXXXXX", environment("TMPDIR", "/tmp"));
    CHECK(mkdtemp(folder.s));
    pid_t child = fork(); // safe, because this process never starts OpenMP's threads
    if (child == 0) {
        CHECK(chdir(folder.s) == 0);
        alarm(600);
        test->run();
        exit(0);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child);
    if (WIFSIGNALED(status)) printf("    ended by signal %d\n", WTERMSIG(status));
    const bool skipped = WIFEXITED(status) && WEXITSTATUS(status) == EXIT_SKIPPED;
    const TestResult result = skipped ? TEST_SKIPPED : status ? TEST_FAILED : TEST_PASSED;
    printf("%s %s\n", (const char *[]){"ok  ", "FAIL", "skip"}[result], test->name);
    if (result == TEST_FAILED) printf("    its files are in %s\n", folder.s);
    else if (fork() == 0) _exit(execlp("rm", "rm", "-rf", folder.s, (char *)NULL));
    else wait(NULL);
    return result;
}

typedef enum { NO_GPU, SIMULATED_GPU, REAL_GPU } GpuKind;

// Says where the CUDA tests run. A child looks, since CUDA does not survive the forks to come.
static GpuKind find_gpu(void) {
    pid_t child = fork();
    if (child == 0) {
        Card card = cuda_model() ? cuda_model()->find(0) : (Card){.problem = "this build has no CUDA"};
        GpuKind kind = *card.problem ? NO_GPU : starts_with(card.name, "gpusim") ? SIMULATED_GPU : REAL_GPU;
        if (kind == NO_GPU) printf("CUDA is not tested, because %s.\n", card.problem);
        else if (kind == REAL_GPU) printf("CUDA is tested on a real GPU: %s.\n", card.name);
        else printf("CUDA is tested under the simulator, as sm_%zu, and on no real GPU.\n", card.arch);
        _exit((int)kind);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) <= REAL_GPU);
    return (GpuKind)WEXITSTATUS(status);
}

// When no test is named, a real GPU runs every CUDA test, and the simulator only one short case.
static bool is_wanted(const Test *t, const char *asked, GpuKind gpu) {
    bool on_gpu = starts_with(t->name, "cuda_");
    if (asked) return equal(t->name, asked) || (on_gpu && equal(asked, "cuda"));
    return !on_gpu || gpu == REAL_GPU || (gpu == SIMULATED_GPU && equal(t->name, "cuda_short"));
}

static int run_tests(int argc, char **argv) {
    Text self = absolute_path(argv[0]);
    *strrchr(self.s, '/') = 0;
    trainer = text("%s %s", environment("RUNNER", ""), shell_word(text("%s/train_moe", self.s).s).s);
    tokenizer_program = text("%s %s", environment("RUNNER", ""), shell_word(text("%s/moe_tokenize", self.s).s).s);
    fixtures = absolute_path(environment("FIXTURES", "dev/fixtures"));
    CHECK(setenv("TEST_TEXT", text("%s/tests/text.txt", folder_of(fixtures.s).s).s, true) == 0);

    size_t counts[TEST_SKIPPED + 1] = {0};
    GpuKind gpu = argc == 1 || starts_with(argv[1], "cuda") ? find_gpu() : NO_GPU;
    for (int a = argc > 1; a < argc; a++) {
        bool found = false;
        for (const Test *t = tests; t < tests + test_count; t++) {
            if (!is_wanted(t, a ? argv[a] : NULL, gpu)) continue;
            counts[run_test(t)]++;
            found = true;
        }
        if (found) continue;
        fprintf(stderr, "There is no test \"%s\". The tests are:\n", argv[a]);
        for (const Test *t = tests; t < tests + test_count; t++) fprintf(stderr, "  %s\n", t->name);
        return 2;
    }
    printf("%zu passed, %zu failed%s\n", counts[TEST_PASSED], counts[TEST_FAILED],
           counts[TEST_SKIPPED] ? text(", %zu skipped", counts[TEST_SKIPPED]).s : "");
    return counts[TEST_FAILED] > 0;
}
