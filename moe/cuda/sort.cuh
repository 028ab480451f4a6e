// A stable counting sort on the device, which turns every scatter into a gather.
//
// Plan: a warp takes SORT_CHUNK items, 32 at a time. It counts its keys; one block turns all the counts into each
// chunk's first place for each key; and the warp goes through its items again, handing out places in order.
#pragma once
#include "vectors.cuh"

constexpr int SORT_BITS = 9, SORT_KEYS = 1 << SORT_BITS, SORT_CHUNK = 512;
static_assert(MAX_GPU_EXPERTS <= SORT_KEYS, "one pass sorts by expert");

// Item i is from[i], or just i. It has SORT_BITS bits of keys[item] as its key, and is left out if that is negative.
struct Items {
    const int *keys, *from;
    int count, shift;

    __device__ __forceinline__ int item(size_t i) const { return from ? from[i] : (int)i; }
    __device__ __forceinline__ int key(size_t i) const {
        int key = i < count ? keys[item(i)] : -1;
        return key < 0 ? -1 : key >> shift & (SORT_KEYS - 1);
    }
};

static size_t sort_scratch(size_t items) { return ceil_div(items, SORT_CHUNK) * SORT_KEYS; }

// Calls visit(i, place) for each of the block's items, where next[key] is a key's next place; -1 for one left out.
template <class Visit> DEVICE void walk_chunk(int *next, Items items, Visit visit) {
    __syncwarp();
    const size_t first = (size_t)blockIdx.x * SORT_CHUNK, end = min(first + SORT_CHUNK, (size_t)items.count);
    for (size_t i = first + lane(); i - lane() < end; i += WARP) {
        int key = items.key(i);
        unsigned alike = __match_any_sync(ALL_LANES, key);
        int place = key < 0 ? -1 : next[key] + __popc(alike & ((1u << lane()) - 1));
        __syncwarp();
        if (key >= 0 && alike >> lane() == 1) next[key] = place + 1; // the last lane with this key
        __syncwarp();
        if (i < end) visit(i, place);
    }
}

static __global__ void count_keys_kernel(int *counts, Items items, int groups) {
    __shared__ int next[SORT_KEYS];
    for (int g = lane(); g < groups; g += WARP) next[g] = 0;
    walk_chunk(next, items, [](size_t, int) {});
    for (int g = lane(); g < groups; g += WARP) counts[(size_t)blockIdx.x * groups + g] = next[g];
}

// A thread for each key. A chunk's count becomes the number of such keys in the chunks before it.
static __global__ void scan_counts_kernel(int *offsets, int *counts, size_t chunks, int groups, int unit) {
    const int g = threadIdx.x, AHEAD = 16; // loads in flight
    int total = 0;
    for (size_t first = 0; g < groups && first < chunks; first += AHEAD) {
        int count[AHEAD];
        UNROLLED for (int i = 0; i < AHEAD; i++) count[i] = first + i < chunks ? counts[(first + i) * groups + g] : 0;
        UNROLLED for (int i = 0; i < AHEAD; total += count[i++]) {
            if (first + i < chunks) counts[(first + i) * groups + g] = total;
        }
    }
    int through = (total + unit - 1) / unit * unit; // in this warp, up to and with this key
    for (int step = 1; step < WARP; step *= 2)
        if (int below = __shfl_up_sync(ALL_LANES, through, step); lane() >= step) through += below;
    int of_warp = across_warps(__shfl_sync(ALL_LANES, through, WARP - 1), 0);
    through += lanes_sum(lane() < warp() ? of_warp : 0);
    if (g < groups) offsets[g + 1] = through;
    if (g == 0) offsets[0] = 0;

    __shared__ int totals[SORT_KEYS];
    totals[g] = total;
    __syncthreads();
    int larger = 0;
    for (int other = 0; g < groups && other < groups; other++) larger += totals[other] + (other < g) > total;
    if (g < groups) offsets[groups + 1 + larger] = g;
}

template <class Put>
static __global__ void place_items_kernel(Put put, const int *offsets, const int *counts, Items items, int groups) {
    __shared__ int next[SORT_KEYS];
    for (int g = lane(); g < groups; g += WARP) next[g] = offsets[g] + counts[(size_t)blockIdx.x * groups + g];
    walk_chunk(next, items, [&](size_t i, int place) { put(items.item(i), place); });
}

static size_t offsets_size(size_t groups) { return 2 * groups + 1; }

// After the offsets come the keys, from the commonest down.
// Items with key g get places offsets[g] to offsets[g + 1], and put(item, place) is called on the device for each.
// The offsets are multiples of `unit`, so a key's last places may stay empty.
template <class Put>
static void sort_by_key(Put put, int *offsets, int *scratch, Items items, size_t groups, size_t unit = 1) {
    size_t chunks = ceil_div(items.count, SORT_CHUNK);
    launch(count_keys_kernel, chunks, WARP, scratch, items, groups);
    launch(scan_counts_kernel, 1, SORT_KEYS, offsets, scratch, chunks, groups, unit);
    launch(place_items_kernel<Put>, chunks, WARP, put, offsets, scratch, items, groups);
}

struct PutInOrder {
    int *order;
    __device__ void operator()(int item, int place) const { order[place] = item; }
};

static size_t order_scratch(size_t n) { return 2 * n + offsets_size(SORT_KEYS) + sort_scratch(n); }

// The n items in the order of their keys, which are below `limit`: a pass for each digit, the lowest first.
// The result lies in the scratch.
static const int *order_by_key(int *scratch, const int *keys, size_t n, size_t limit) {
    int *order = nullptr, *offsets = scratch + 2 * n;
    for (int shift = 0; !order || (limit - 1) >> shift; shift += SORT_BITS) {
        Items items = {keys, order, (int)n, shift};
        order = order == scratch ? scratch + n : scratch;
        sort_by_key(PutInOrder{order}, offsets, offsets + offsets_size(SORT_KEYS), items, SORT_KEYS);
    }
    return order;
}
