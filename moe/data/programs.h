// Runs the programs that read what we do not read ourselves: the system's decompressors, and our own moe_data.
// No shell is involved. A program gets its file as standard input, so it never even sees the file's name.
#pragma once
#include "moe/base/files.h"
#include <spawn.h>
#include <sys/wait.h>
#ifdef __APPLE__
#include <mach-o/dyld.h>
#endif

extern char **environ; // NOLINT(readability-redundant-declaration): macOS's headers do not declare it

// It is all zero until it is started, and again after it has ended.
typedef struct {
    const char *name;
    const char *remedy; // what to do if the program is missing
    pid_t pid;
    int start_error;    // an errno, if it could not be started
    int output, errors; // the pipes from its stdout and stderr
} Program;

enum { READ_END, WRITE_END };

// Other programs must not inherit a pipe, or its reader would never see it end.
static inline void open_pipe(int ends[2]) {
    if (pipe(ends)) die("cannot make a pipe: %s; raise `ulimit -n`", strerror(errno));
    fcntl(ends[READ_END], F_SETFD, FD_CLOEXEC);
    fcntl(ends[WRITE_END], F_SETFD, FD_CLOEXEC);
}

// `words` is its command line, which ends in NULL. A program that cannot start has an empty output, and finish_program
// says why.
static inline Program start_program(const char *name, const char *remedy, const char *const *words, int input) {
    int output[2], errors[2];
    open_pipe(output);
    open_pipe(errors);
    fcntl(errors[WRITE_END], F_SETFL, O_NONBLOCK); // we read its errors only at the end, so it must not wait for us
#ifdef F_SETPIPE_SZ
    fcntl(output[READ_END], F_SETPIPE_SZ, 1 << 20); // it can then run further ahead of us
#endif
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, output[WRITE_END], STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, errors[WRITE_END], STDERR_FILENO);

    // We ignore SIGPIPE, but it is what ends the program if we are killed.
    sigset_t broken_pipe;
    sigemptyset(&broken_pipe);
    sigaddset(&broken_pipe, SIGPIPE);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigdefault(&attributes, &broken_pipe);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGDEF);
    signal(SIGCHLD, SIG_DFL); // if our parent had left this ignored, the exit status would be lost

    Program p = {.name = name, .remedy = remedy, .output = output[READ_END], .errors = errors[READ_END]};
    p.start_error = posix_spawnp(&p.pid, words[0], &actions, &attributes, (char *const *)words, environ);
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    close(output[WRITE_END]);
    close(errors[WRITE_END]);
    return p;
}

// Returns the last line that a program wrote to its stderr.
static inline Text last_error_line(const Program *p) {
    char errors[1 << 16];
    fcntl(p->errors, F_SETFL, O_NONBLOCK);
    ssize_t size = read(p->errors, errors, sizeof errors - 1);
    while (size > 0 && strchr(" \r\n", errors[size - 1])) size--;
    errors[size > 0 ? size : 0] = 0;
    const char *line_end = strrchr(errors, '\n');
    return text("%.1000s", line_end ? line_end + 1 : errors);
}

// Waits for a program, and returns why it failed, or "". One that still has output to write ends by SIGPIPE.
static inline Text finish_program(Program *program) {
    enum { EXIT_NOT_FOUND = 127 }; // how `env` says that a script's interpreter is missing
    const Program p = *program;
    *program = (Program){0};
    if (!p.name) return (Text){""};
    close(p.output);
    int status = 0;
    while (!p.start_error && waitpid(p.pid, &status, 0) < 0 && errno == EINTR) continue;
    const Text said = last_error_line(&p);
    close(p.errors);

    if (p.start_error || (WIFEXITED(status) && WEXITSTATUS(status) == EXIT_NOT_FOUND))
        return text("this needs %s, which cannot be started (%s); %s", p.name,
                    p.start_error ? strerror(p.start_error) : said.s, p.remedy);
    if (WIFSIGNALED(status)) return text("%s was ended by a signal (%s)", p.name, strsignal(WTERMSIG(status)));
    if (status && *said.s) return said;
    return status ? text("%s failed with status %d", p.name, WEXITSTATUS(status)) : (Text){""};
}

// Ends a program whose remaining output is not wanted.
static inline void abandon_program(Program *p) {
    if (p->name && !p->start_error) kill(p->pid, SIGKILL);
    finish_program(p);
}

// ---------------------------------------------------------------------------------------------------------------------
// moe_data

// Returns the file of the running program, with symbolic links resolved, or "".
static inline Text own_executable(void) {
    Text link = {"/proc/self/exe"}, path;
#ifdef __APPLE__
    _NSGetExecutablePath(link.s, &(uint32_t){sizeof link.s});
#endif
    return realpath(link.s, path.s) ? path : (Text){""};
}

// Runs `moe_data COMMAND OPTION ARGUMENT`. The moe_data beside this program comes before any on PATH.
static inline Program start_moe_data(const char *command, const char *option, const char *argument, int input) {
    const Text beside = text("%s/moe_data", folder_of(own_executable().s).s);
    const char *const words[] = {exists(beside.s) ? beside.s : "moe_data", command, option, argument, NULL};
    return start_program(
        "moe_data", "`make` and `make install` put it beside " PROGRAM ", and `apt install python3` gives it Python",
        words, input);
}

// ---------------------------------------------------------------------------------------------------------------------
// With transformers, moe_data takes seconds to start. So one process then serves many requests, and answers each before
// it gets the next. A request or an answer is its size in bytes, as a uint64, and then its content.

typedef struct {
    Text why; // it is needed; this starts an error message
    Program program;
    FILE *requests, *answers;
} Server;

static inline Server start_server(Text why, const char *command, const char *option, const char *argument) {
    int requests[2];
    open_pipe(requests);
    signal(SIGPIPE, SIG_IGN); // if moe_data fails, we want its message
    Server s = {.why = why, .program = start_moe_data(command, option, argument, requests[READ_END])};
    close(requests[READ_END]);
    s.requests = fdopen(requests[WRITE_END], "w");
    s.answers = fdopen(fcntl(s.program.output, F_DUPFD_CLOEXEC, 0), "r");
    if (!s.requests || !s.answers) die("cannot talk to moe_data: %s; raise `ulimit -n`", strerror(errno));
    return s;
}

// Dies unless all has gone well, on our side and on moe_data's.
static inline void finish_server(Server *s, bool answered) {
    fclose(s->requests);
    fclose(s->answers);
    const Text problem = finish_program(&s->program);
    if (answered && !*problem.s) return;
    if (isatty(STDERR_FILENO)) fputs("\r\x1B[K", stderr); // erases any line of progress
    die("%s: %s", s->why.s, *problem.s ? problem.s : "it ended without an answer");
}

// The caller frees the answer.
static inline Bytes ask_server(Server *s, Bytes request) {
    uint64_t size = request.size;
    const bool sent = fwrite(&size, sizeof size, 1, s->requests) == 1 &&
                      fwrite(request.at, 1, size, s->requests) == size && fflush(s->requests) == 0;
    if (!sent || fread(&size, sizeof size, 1, s->answers) != 1 || size > UINT32_MAX) finish_server(s, false);
    const Bytes answer = {.at = allocate(size + 1, 1), .size = size};
    if (fread(answer.at, 1, size, s->answers) != size) finish_server(s, false);
    return answer;
}
