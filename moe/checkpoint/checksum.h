// The checksum of a checkpoint's files, which finds damage but is no defence against tampering.
#pragma once
#include "moe/base/json.h"

// Returns the checksum of the `size` bytes that are at `offset` in their file. It is the sum of a hash of each 32-bit
// word with its position, so a file's checksum is the sum of those of its pieces. Ranks and threads can therefore each
// take a part, in any order.
static uint64_t checksum(const void *data, size_t size, size_t offset) {
    assert(offset % 4 == 0);
    uint32_t last = 0;
    memcpy(&last, (const char *)data + size / 4 * 4, size % 4);
    uint64_t sum = size % 4 ? random_bits(last, (offset + size) / 4) : 0;
#pragma omp parallel for reduction(+ : sum) if (size > 1 << 16)
    for (size_t i = 0; i < size / 4; i++) {
        uint32_t word;
        memcpy(&word, (const char *)data + 4 * i, sizeof word);
        sum += random_bits(word, offset / 4 + i);
    }
    return sum;
}

static Text checksum_text(uint64_t sum) { return text("%016llx", (unsigned long long)sum); }

// Writes a file into the folder, and adds its name and checksum to the list, if there is one.
static void write_listed(JsonWriter *checksums, const char *folder, const char *name, Bytes content) {
    write_file(text("%s/%s", folder, name).s, content);
    if (checksums) json_put_string(checksums, name, checksum_text(checksum(content.at, content.size, 0)).s);
}
