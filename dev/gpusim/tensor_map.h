// Tensor maps: our layout of their 128 bytes, and the driver's function that fills it in.
#pragma once
#include "memory.h"
#include "stats.h"
#include <cuda.h>

enum { MAX_RANK = 5 };
#define TENSOR_MAP_MARK 0x70616D726F736E74U

// Dimension 0 is the contiguous one. Sizes are in elements, and strides in bytes.
typedef struct {
    uint64_t mark, unused; // CUTLASS edits the second word
    uint64_t address, strides[MAX_RANK], sizes[MAX_RANK];
    uint16_t box[MAX_RANK];
    uint8_t rank, element, swizzle; // bytes; a swizzle of 16 is none
} TensorMap;
static_assert(sizeof(TensorMap) <= sizeof(CUtensorMap), "it fits");

// Each 16 bytes move within their span of `swizzle` bytes, by the number of their 128-byte line.
static inline uint32_t swizzled(uint32_t address, uint32_t swizzle) {
    return address ^ (address >> 3 & (swizzle - 16));
}

static CUresult encode_tiled(CUtensorMap *out, CUtensorMapDataType type, cuuint32_t rank, void *address,
                             const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                             const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                             CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    static const uint8_t element_bytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2}; // up to bf16
    const char *me = "cuTensorMapEncodeTiled";
    (void)promotion;
    if (type >= LENGTH(element_bytes) || interleave || swizzle > CU_TENSOR_MAP_SWIZZLE_128B || fill)
        stop("%s: this data type, interleaving, swizzle or fill is not implemented", me);
    if ((uintptr_t)out % 64) stop("%s: the map is not aligned to 64 bytes", me);
    if (rank < 1 || rank > MAX_RANK) stop("%s: the rank is %u, not 1 to 5", me, rank);
    checked_bytes(me, address, 1, 16, ANY_DEVICE);

    TensorMap map = {TENSOR_MAP_MARK,
                     0,
                     (uintptr_t)address,
                     .rank = (uint8_t)rank,
                     .element = element_bytes[type],
                     .swizzle = (uint8_t)(16 << swizzle)};
    for (size_t i = 0; i < rank; i++) {
        if (!sizes[i] || sizes[i] > 1ULL << 32) stop("%s: size %zu is %zu, not 1 to 2^32", me, i, (size_t)sizes[i]);
        if (i && (strides[i - 1] % 16 || strides[i - 1] >> 40))
            stop("%s: a stride of %zu bytes is not a multiple of 16 below 2^40", me, (size_t)strides[i - 1]);
        if (!box[i] || box[i] > 256) stop("%s: a side of the box is %u, not 1 to 256", me, box[i]);
        if (steps[i] != 1) stop("%s: element strides are not implemented", me);
        map.sizes[i] = sizes[i];
        map.strides[i] = i ? strides[i - 1] : map.element;
        map.box[i] = (uint16_t)box[i];
    }
    unsigned row = box[0] * map.element;
    if (row % 16 || (swizzle && row > map.swizzle))
        stop("%s: a box's rows of %u bytes must be a multiple of 16, and no longer than its swizzle", me, row);
    if (swizzle && row < map.swizzle) stop("%s: rows that are shorter than the swizzle are not implemented", me);
    memcpy(memset(out, 0, sizeof *out), &map, sizeof map);
    stats.tensor_maps++;
    return CUDA_SUCCESS;
}
