// TMA: boxes of a tensor, to and from shared memory. mbarrier.h decides when a load lands. A store reads its source at
// the wait that covers it, and if that is a wait_group.read, writes only at a later wait or the block's end.
#pragma once
#include "access.h"

static size_t box_row_bytes(const TensorMap *map) { return (size_t)map->box[0] * map->element; }

static size_t box_rows(const TensorMap *map) {
    size_t rows = 1;
    for (size_t i = 1; i < map->rank; i++) rows *= map->box[i];
    return rows;
}

// The part of a box's row that is inside the tensor.
typedef struct {
    uint64_t address;
    size_t skipped, bytes;
} BoxRow;

static BoxRow box_row(const Box *box, size_t row) {
    const TensorMap *map = &box->map;
    int64_t first = box->corner[0] < 0 ? 0 : box->corner[0], end = (int64_t)box->corner[0] + map->box[0];
    if (end > (int64_t)map->sizes[0]) end = (int64_t)map->sizes[0];
    uint64_t address = map->address + (uint64_t)first * map->element;
    for (size_t i = 1; i < map->rank; row /= map->box[i++]) {
        uint64_t at = (uint64_t)(int64_t)box->corner[i] + row % map->box[i];
        if (at >= map->sizes[i]) return (BoxRow){0};
        address += at * map->strides[i];
    }
    if (end <= first) return (BoxRow){0};
    return (BoxRow){address, (size_t)(first - box->corner[0]) * map->element, (size_t)(end - first) * map->element};
}

static TensorMap read_tensor_map(const Warp *w, size_t lane, uint64_t address) {
    Space space = address / WINDOW < GENERIC ? (Space)(address / WINDOW) : GLOBAL;
    TensorMap map;
    if (space == LOCAL || space == SHARED || address % 64)
        fault(w, lane, "a tensor map must be aligned to 64 bytes, in global memory or a __grid_constant__ parameter");
    memcpy(&map, locate(w, lane, space, address - space * WINDOW, sizeof(CUtensorMap)), sizeof map);
    if (map.mark != TENSOR_MAP_MARK) fault(w, lane, "this is no tensor map from cuTensorMapEncodeTiled");
    return map;
}

// Checks and counts a copy between [map, {corner}] and [shared], and marks its shared memory as in use.
static Box start_box(Warp *w, size_t lane, const Operand *tensor, const Operand *shared, Action action, Use use) {
    Box box = {read_tensor_map(w, lane, w->rows[tensor->rows[0]][lane] + (uint64_t)tensor->offset),
               .shared = (uint32_t)(w->rows[shared->rows[0]][lane] + (uint64_t)shared->offset),
               .thread = (uint32_t)(w->index * WARP + lane), .pc = use.pc};
    size_t rows = box_rows(&box.map), size = rows * box_row_bytes(&box.map);
    if (tensor->count != 1U + box.map.rank)
        fault(w, lane, "the tensor map has %d dimensions, not %zu", box.map.rank, tensor->count - 1);
    for (size_t i = 0; i < box.map.rank; i++) box.corner[i] = (int32_t)w->rows[tensor->rows[1 + i]][lane];
    if (box.shared % 128) fault(w, lane, "the address %#x is not aligned to 128 bytes", box.shared);
    if (box.corner[0] * (int64_t)box.map.element % 16) fault(w, lane, "the box's corner is not aligned to 16 bytes");
    shared_bytes(w, lane, box.shared, size);
    use_shared_as(w, lane, box.shared, size, action, use);

    counts_of(w)->of[SHARED_BYTES] += size;
    for (size_t i = 0; i < rows; i++) {
        BoxRow row = box_row(&box, i);
        if (!row.bytes) continue;
        locate(w, lane, GLOBAL, row.address, row.bytes);
        counts_of(w)->of[GLOBAL_BYTES] += row.bytes;
        counts_of(w)->of[SECTOR_BYTES] += round_up(row.address % 32 + row.bytes, 32);
    }
    return box;
}

// Between a box's place in shared memory and the same bytes row after row.
static void swizzle_box(Block *b, const Box *box, char *plain, bool to_shared) {
    for (uint32_t at = 0; at < box_rows(&box->map) * box_row_bytes(&box->map); at += 16) {
        char *place = b->shared + swizzled(box->shared + at, box->map.swizzle);
        memcpy(to_shared ? place : plain + at, to_shared ? plain + at : place, 16);
    }
}

// Between those bytes and the tensor, where they are inside it.
static void copy_box(const Box *box, char *plain, bool to_tensor) {
    for (size_t i = 0; i < box_rows(&box->map); i++, plain += box_row_bytes(&box->map)) {
        BoxRow row = box_row(box, i);
        char *tensor = device_bytes(row.address, row.bytes, ANY_DEVICE);
        touch(tensor, row.bytes, to_tensor);
        if (row.bytes)
            memcpy(to_tensor ? tensor : plain + row.skipped, to_tensor ? plain + row.skipped : tensor, row.bytes);
    }
}

// What is outside the tensor loads as zeros. Returns the bytes of the whole box.
static size_t land_box(Warp *w, const Box *box, Use use) {
    size_t size = box_rows(&box->map) * box_row_bytes(&box->map);
    char *plain = allocate(size, 1);
    copy_box(box, plain, false);
    swizzle_box(w->block, box, plain, true);
    free(plain);
    use_shared_as(w, 0, box->shared, size, COPY_LANDS, use);
    return size;
}

// ---------------------------------------------------------------------------------------------------------------------
// Stores. A thread's agent reads their sources, at the time of their group's number.

static void run_tensor_store(Warp *w, const Instruction *in, Mask lanes) {
    FOR_LANES(lane, lanes) {
        if (!w->store_agent[lane]) w->store_agent[lane] = new_agent(w);
        Use use = agent_use(w->store_agent[lane], w->store_groups[lane] + 1, pc_of(w));
        Box box = start_box(w, lane, &in->op[0], &in->op[1], ASYNC_READ, use);
        for (size_t i = 0; i < box.map.rank; i++)
            if (box.corner[i] < 0) fault(w, lane, "a TMA store cannot start before the tensor");
        box.group = use.time;
        *APPEND(w->block->stores, w->block->store_count) = box;
    }
}

static void run_commit_stores(Warp *w, const Instruction *in, Mask lanes) {
    (void)in;
    FOR_LANES(lane, lanes) w->store_groups[lane]++;
}

static void write_box(Box *box) {
    copy_box(box, box->read, true);
    free(box->read);
}

static void run_wait_for_stores(Warp *w, const Instruction *in, Mask lanes) {
    Block *b = w->block;
    size_t spared = row_of(w, in, 0, 0)[0], kept = 0;
    for (Box *box = b->stores; box < b->stores + b->store_count; box++) {
        size_t lane = box->thread % WARP;
        bool covered =
            box->thread / WARP == w->index && lanes >> lane & 1 && box->group + spared <= w->store_groups[lane];
        if (covered && !box->read) {
            swizzle_box(b, box, box->read = allocate(box_rows(&box->map), box_row_bytes(&box->map)), false);
            w->clock.of[w->store_agent[lane]] = box->group;
        }
        if (covered && !has(in, M_read)) write_box(box);
        else b->stores[kept++] = *box;
    }
    b->store_count = kept;
}

// The block's shared memory is about to be another's.
static void finish_boxes(Block *b) {
    const Box *late = b->load_count ? b->loads : NULL;
    for (Box *box = b->stores; box < b->stores + b->store_count; box++)
        if (box->read) write_box(box);
        else late = box;
    b->store_count = 0;
    if (!late) return;
    Warp *w = &b->warps[late->thread / WARP];
    w->in = &b->launch->kernel->code[late->pc];
    fault(w, late->thread % WARP, "the block exits, and this TMA copy has not been waited for");
}
