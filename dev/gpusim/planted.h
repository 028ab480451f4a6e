// GPUSIM_PLANT gives chosen work a time, or makes it go wrong, to test a program that chooses its kernels by trial.
//
// It is a list of PATTERN=EFFECT, with semicolons between. A pattern is a shell's, and may match any part of a line
// such as "gpu 0: void scale<4>(float*) with 128 bytes". Of those that match, the first counts.
#pragma once
#include "stats.h"
#include "streams.h"
#include <fnmatch.h>

// As on a card, both last for the rest of the process, and show when the host next asks about a stream.
static struct { bool fault, hang; } planted;

static Text planted_effect(const char *work) {
    for (const char *rule = environment("GPUSIM_PLANT", ""); *rule; rule += strspn(rule, ";")) {
        const int length = (int)strcspn(rule, ";"), pattern = (int)strcspn(rule, "=;");
        if (pattern + 1 >= length) stop("GPUSIM_PLANT has \"%.*s\"; give PATTERN=EFFECT", length, rule);
        if (!fnmatch(text("*%.*s*", pattern, rule).s, text("gpu %d: %s", card.physical[card.current], work).s, 0))
            return text("%.*s", length - pattern - 1, rule + pattern + 1);
        rule += length;
    }
    return text("%s", "");
}

// Applies what was planted for this work, and returns whether it is still to be run.
static bool passes_planting(Stream *s, const char *work) {
    const Text effect = planted_effect(work);
    if (equal(effect.s, "crash")) raise(SIGKILL);
    planted.fault |= equal(effect.s, "fault");
    planted.hang |= equal(effect.s, "hang");
    if (planted.fault || planted.hang || equal(effect.s, "skip")) return false;
    char *end;
    const double ms = strtod(effect.s, &end);
    if (*end || !(ms >= 0))
        stop("GPUSIM_PLANT has the effect \"%s\"; give milliseconds, skip, fault, hang or crash", effect.s);
    s->planted_ms += ms;
    return true;
}

// GPUSIM_KILL=RANK:N kills that rank as it makes its Nth call of NCCL, or copy to a peer.
static void inject_death(void) {
    static size_t calls_made;
    const char *plan = environment("GPUSIM_KILL", NULL);
    if (plan && fnmatch("+([0-9]):[1-9]*([0-9])", plan, FNM_EXTMATCH))
        stop("GPUSIM_KILL is \"%s\"; give RANK:N, as in 1:6", plan);
    if (plan && equal(plan, text("%d:%zu", stats.rank, ++calls_made).s)) raise(SIGKILL);
}
