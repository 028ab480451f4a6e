// Ctrl-C, SIGTERM, a closed terminal and a scheduler's warnings ask the run to finish its step, save and stop.
#pragma once
#include "moe/ranks/collectives.h"
#include <fcntl.h>
#include <signal.h>

enum { EXIT_STOPPED = 75 }; // EX_TEMPFAIL in sysexits.h, which tells a scheduler to run the job again

static volatile sig_atomic_t stop_signal;

// Whoever reads our output may have stopped, as a pager does, or mpirun after Ctrl-C. A run that waited for them would
// never save, so the rest of its output is dropped. A write that the signal has interrupted then restarts on /dev/null.
static void drop_blocked_output(void) {
    if (is_ready_within(STDOUT_FILENO, POLLOUT, 100)) return;
    const int sink = open("/dev/null", O_WRONLY);
    dup2(sink, STDOUT_FILENO);
    close(sink);
}

// A second Ctrl-C ends the run at once. Launchers may deliver one signal twice, so it has to come a second later.
static void on_signal(int number) {
    static double first;
    if (!stop_signal) first = now();
    stop_signal = number;
    if (number == SIGINT && now() - first > 1) {
        signal(SIGINT, SIG_DFL);
        raise(SIGINT);
    }
    const int error = errno; // the interrupted code may be about to read it
    drop_blocked_output();
    errno = error;
}

static void on_stop_signals(void (*handler)(int)) {
    struct sigaction action = {.sa_handler = handler, .sa_flags = SA_RESTART};
    const int signals[] = {SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU};
    for (size_t i = 0; i < LENGTH(signals); i++) sigaction(signals[i], &action, NULL);
    const bool under_nohup = signal(SIGHUP, SIG_IGN) == SIG_IGN;
    if (!under_nohup) sigaction(SIGHUP, &action, NULL);
}

// All ranks call this together, and get the same answer.
static bool stop_requested(void) { return on_any_rank(stop_signal != 0); }
