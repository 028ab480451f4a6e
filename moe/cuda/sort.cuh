// A stable counting sort on the card. It lets each scatter be written as a gather, which needs no float atomics.
//
// Plan: the items are cut into chunks, and each chunk gets a block, with a thread for each item.
//   1. count_keys_kernel makes each chunk's histogram of the keys.
//   2. scan_counts_kernel gives each key a warp, which takes the exclusive prefix sum of its counts over the chunks.
//   3. place_items_kernel adds the key's offset, and the items with that key that come earlier in the same chunk.
// That gives every item its place in the sorted order.
#pragma once
#include "moe/base/base.h"
#include "moe/cuda/card.cuh"
#include "moe/cuda/vectors.cuh"
#include "moe/model/cuda_api.h"
#include "moe/model/gpu_sizes.h"

static_assert(MAX_GPU_EXPERTS <= 1 << SORT_BITS, "one pass sorts by expert");

// What is sorted. Item i is from[i], or if `from` is null, i itself. Its key is the SORT_BITS bits of keys[item] from
// `shift` up. An item is left out if keys[item] is negative.
struct Items {
    const int *keys, *from;
    int count, shift;

    DEVICE size_t own() { return (size_t)blockIdx.x * SORT_CHUNK + threadIdx.x; }
    __device__ __forceinline__ int item(size_t i) const { return from ? from[i] : (int)i; }
    __device__ __forceinline__ int key(size_t i) const {
        int key = i < count ? keys[item(i)] : -1;
        return key < 0 ? -1 : key >> shift & (SORT_KEYS - 1);
    }
};

static __global__ void count_keys_kernel(int *counts, Items items, int num_keys) {
    __shared__ int count[SORT_KEYS];
    const int key = items.key(items.own());
    count[threadIdx.x] = 0;
    __syncthreads();
    if (key >= 0) atomicAdd(&count[key], 1);
    __syncthreads();
    if (threadIdx.x < num_keys) counts[(size_t)threadIdx.x * gridDim.x + blockIdx.x] = count[threadIdx.x];
}

// Returns the sum of x over this lane and those below it.
DEVICE int lanes_prefix_sum(int x) {
    UNROLLED for (int step = 1; step < WARP; step *= 2) {
        const int below = __shfl_up_sync(ALL_LANES, x, step);
        if (lane() >= step) x += below;
    }
    return x;
}

// A chunk's count of a key becomes the number of such keys in the chunks before it.
static __global__ void scan_counts_kernel(int *totals, int *counts, int chunks, int num_keys) {
    constexpr int IN_FLIGHT = 8;
    const size_t key = grid_warp();
    if (key >= num_keys) return;
    int *row = counts + key * chunks;
    int total = 0;
    for (int first = lane(); first - lane() < chunks; first += IN_FLIGHT * WARP) {
        int count[IN_FLIGHT];
        UNROLLED for (int i = 0; i < IN_FLIGHT; i++) count[i] = first + i * WARP < chunks ? row[first + i * WARP] : 0;
        UNROLLED for (int i = 0; i < IN_FLIGHT; i++) {
            const int inclusive = total + lanes_prefix_sum(count[i]);
            if (first + i * WARP < chunks) row[first + i * WARP] = inclusive - count[i];
            total = __shfl_sync(ALL_LANES, inclusive, WARP - 1);
        }
    }
    if (lane() == 0) totals[key] = total;
}

// Thread i returns the first place of key i. The first block also writes the offsets, and ranks the keys by their
// totals.
DEVICE int first_place(int *offsets, const int *totals, int num_keys, int alignment, int start) {
    const int key = threadIdx.x;
    const int total = key < num_keys ? totals[key] : 0;
    const int padded = (total + alignment - 1) / alignment * alignment;
    int end = lanes_prefix_sum(padded);
    const int of_warp = across_warps(__shfl_sync(ALL_LANES, end, WARP - 1), 0);
    end += start + lanes_sum(lane() < warp() ? of_warp : 0);
    if (blockIdx.x == 0 && key < num_keys) {
        int larger = 0;
        for (int other = 0; other < num_keys; other++) larger += totals[other] + (other < key) > total;
        if (key == 0) offsets[0] = start;
        offsets[key + 1] = end;
        offsets[num_keys + 1 + larger] = key;
    }
    return end - padded;
}

template <class Put>
static __global__ void place_items_kernel(Put put, int *offsets, const int *totals, const int *counts, Items items,
                                          int num_keys, int alignment, int start) {
    constexpr int CHUNK_WARPS = SORT_CHUNK / WARP;
    __shared__ int of_warp[CHUNK_WARPS][SORT_KEYS]; // each warp's count of each key, and then its first place for it
    const int key = items.key(items.own());
    const unsigned same_key = __match_any_sync(ALL_LANES, key);
    const int before = __popc(same_key & ((1u << lane()) - 1));
    if (threadIdx.x < num_keys) {
        UNROLLED for (auto &row : of_warp) row[threadIdx.x] = 0;
    }
    int next = threadIdx.x < num_keys ? counts[(size_t)threadIdx.x * gridDim.x + blockIdx.x] : 0;
    next += first_place(offsets, totals, num_keys, alignment, start);
    __syncthreads();
    if (key >= 0 && before == 0) of_warp[warp()][key] = __popc(same_key);
    __syncthreads();
    if (threadIdx.x < num_keys) {
        UNROLLED for (auto &row : of_warp) {
            const int count = row[threadIdx.x];
            row[threadIdx.x] = next;
            next += count;
        }
    }
    __syncthreads();
    if (items.own() < items.count) put(items.item(items.own()), key < 0 ? -1 : of_warp[warp()][key] + before);
}

// Items with key g get places offsets[g] to offsets[g + 1], and put(item, place) is called on the card for each. An
// item that is left out gets the place -1. The offsets begin at `start`, and are multiples of `alignment`, so a key's
// last places may stay empty. After the offsets come the keys themselves, from the commonest down.
template <class Put>
static void sort_by_key(Put put, int *offsets, int *scratch, Items items, size_t num_keys, size_t alignment = 1,
                        size_t start = 0) {
    const size_t chunks = sort_chunks(items.count);
    int *totals = scratch;
    int *counts = scratch + SORT_KEYS;
    launch(count_keys_kernel, chunks, SORT_CHUNK, counts, items, num_keys);
    launch(scan_counts_kernel, ceil_div(num_keys, WARPS), BLOCK, totals, counts, chunks, num_keys);
    launch(place_items_kernel<Put>, chunks, SORT_CHUNK, put, offsets, totals, counts, items, num_keys, alignment,
           start);
}

struct PutInOrder {
    int *order;
    __device__ void operator()(int item, int place) const { order[place] = item; }
};

// Returns the numbers 0 to n - 1 in the order of their keys, which are below `limit`, like a stable torch.argsort. It
// is a radix sort, with a pass for each digit, the lowest first. The result lies in the scratch.
static const int *order_by_key(int *scratch, const int *keys, size_t n, size_t limit) {
    int *order = nullptr;
    int *offsets = scratch + 2 * n;
    for (int shift = 0; !order || (limit - 1) >> shift; shift += SORT_BITS) {
        Items items = {.keys = keys, .from = order, .count = (int)n, .shift = shift};
        order = order == scratch ? scratch + n : scratch;
        sort_by_key(PutInOrder{.order = order}, offsets, offsets + offsets_size(SORT_KEYS), items, SORT_KEYS);
    }
    return order;
}
