// The GPUs that we know by name. MFU is a fraction of a card's peak, and --card plans a run for its memory.
#pragma once
#include "moe/base/base.h"
#include "moe/model/cuda_api.h"
#include <ctype.h>

// The figures are from NVIDIA's data sheets.
typedef struct {
    const char *name;
    double tflops; // dense bf16 with fp32 accumulation; NaN in a row that only keeps a name from matching a later one
    size_t gigabytes;
    size_t arch; // as in a Card
} KnownCard;

// clang-format off
static const KnownCard known_cards[] = {
    {"MIG", NAN},
    {"Laptop", NAN},
    {"RTX 4090 D", NAN},
    {"RTX 5090 D", NAN},
    // name          tflops GB   arch
    {"GB200",        2500,  186, 100},
    {"B200",         2250,  180, 100},
    {"GH200",        989,   96,  90},
    {"H200 NVL",     835,   141, 90},
    {"H200",         989,   141, 90},
    {"H100 NVL",     835,   94,  90},
    {"H100 PCIe",    756,   80,  90},
    {"H100",         989,   80,  90},
    {"H800 PCIe",    756,   80,  90},
    {"H800",         989,   80,  90},
    {"H20",          148,   96,  90},
    {"A100 40GB",    312,   40,  80},
    {"A100",         312,   80,  80},
    {"A800",         312,   80,  80},
    {"A30",          165,   24,  80},
    {"A40",          149.7, 48,  86},
    {"A10",          125,   24,  86},
    {"A10G",         70,    24,  86},
    {"L40S",         362,   48,  89},
    {"L40",          181,   48,  89},
    {"L4",           121,   24,  89},
    {"RTX A6000",    154.8, 48,  86},
    {"RTX 6000 Ada", 364.2, 48,  89},
    {"RTX 3090 Ti",  80,    24,  86},
    {"RTX 3090",     71,    24,  86},
    {"RTX 4090",     165.2, 24,  89},
    {"RTX 5090",     209.5, 32,  120},
};
// clang-format on

// Returns a card's peak TFLOP/s, or NaN if it is unknown. The first row whose name appears as whole words in the card's
// name counts.
static double gpu_peak_tflops(const char *name) {
    Text words = text(" %s ", name);
    for (char *dash; (dash = strchr(words.s, '-'));) *dash = ' ';
    for (size_t i = 0; i < LENGTH(known_cards); i++)
        if (strstr(words.s, text(" %s ", known_cards[i].name).s)) return known_cards[i].tflops;
    return NAN;
}

// Returns a name's letters and digits, in capitals.
static Text squeezed_name(const char *name) {
    Text squeezed = {""};
    for (size_t n = 0; *name && n + 1 < sizeof squeezed.s; name++)
        if (isalnum((unsigned char)*name)) squeezed.s[n++] = (char)toupper((unsigned char)*name);
    return squeezed;
}

// Returns the card that --card names. A gigabyte is taken as 10^9 bytes, which most cards exceed by a few percent.
static Card named_card(const char *name) {
    Text all = {""};
    for (const KnownCard *known = known_cards; known < known_cards + LENGTH(known_cards); known++) {
        if (!known->gigabytes) continue;
        all = text("%s%s%s", all.s, *all.s ? ", " : "", squeezed_name(known->name).s);
        if (!equal(squeezed_name(known->name).s, squeezed_name(name).s)) continue;
        Card card = {.arch = known->arch, .memory = known->gigabytes * 1000000000};
        snprintf(card.name, sizeof card.name, "%s", known->name);
        return card;
    }
    die("--card %.200s is not a card that we know; take the one with the nearest memory of %s", name, all.s);
}
