// Instructions that threads run together: shuffles and votes, barriers, and the tensor cores.
// The scheduler calls these once all the lanes that they wait for have arrived.
#pragma once
#include "access.h"

// ---------------------------------------------------------------------------------------------------------------------
// Across a warp. None but __syncwarp orders memory.

// The value of a lane that is not taking part is undefined.
static void run_shuffle(Warp *w, const Instruction *in, Mask lanes) {
    Row d, valid;
    FOR_LANES(lane, lanes) {
        int b = (int)(row_of(w, in, 2, 0)[lane] & 31), c = (int)(row_of(w, in, 3, 0)[lane] & 0x1F1F), me = (int)lane;
        int segment = c >> 8, base = me & segment, bound = base | (c & 31 & ~segment);
        int from = has(in, M_up) ? me - b : has(in, M_down) ? me + b : has(in, M_bfly) ? me ^ b : base | (b & ~segment);
        valid[lane] = has(in, M_up) ? from >= bound : from <= bound;
        if (!valid[lane]) from = me;
        d[lane] = (uint32_t)(lanes >> from & 1 ? row_of(w, in, 1, 0)[from] : POISON_BITS);
    }
    commit(row_of(w, in, 0, 0), d, lanes);
    if (in->op[0].count > 1) commit(row_of(w, in, 0, 1), valid, lanes);
}

static void fill(uint64_t *row, uint64_t value, Mask lanes) { FOR_LANES(lane, lanes) row[lane] = value; }

static void run_vote(Warp *w, const Instruction *in, Mask lanes) {
    Mask yes = true_lanes(w, &in->op[1]) & lanes;
    bool result = has(in, M_any) ? yes != 0 : yes == lanes || (has(in, M_uni) && !yes);
    fill(row_of(w, in, 0, 0), has(in, M_ballot) ? yes : result, lanes);
}

static void run_match(Warp *w, const Instruction *in, Mask lanes) {
    const uint64_t *a = row_of(w, in, 1, 0);
    Row d = {0};
    FOR_LANES(lane, lanes)
    for (unsigned other = 0; other < WARP; other++)
        d[lane] |= (Mask)(extend(a[lane] ^ a[other], in->type) == 0) << other & lanes;
    bool all = d[first_lane(lanes)] == lanes;
    if (has(in, M_all)) fill(d, all ? lanes : 0, lanes);
    commit(row_of(w, in, 0, 0), d, lanes);
    if (in->op[0].count > 1) fill(row_of(w, in, 0, 1), all, lanes);
}

static void run_reduce(Warp *w, const Instruction *in, Mask lanes) {
    const uint64_t *a = row_of(w, in, 1, 0);
    uint64_t result = a[first_lane(lanes)];
    FOR_LANES(lane, lanes & (lanes - 1)) result = combined(result, a[lane], 0, in);
    fill(row_of(w, in, 0, 0), (uint32_t)result, lanes);
}

static void run_elect(Warp *w, const Instruction *in, Mask lanes) {
    fill(row_of(w, in, 0, 0), first_lane(lanes), lanes);
    FOR_LANES(lane, lanes) row_of(w, in, 0, 1)[lane] = lane == first_lane(lanes);
}

static void run_active_mask(Warp *w, const Instruction *in, Mask lanes) { fill(row_of(w, in, 0, 0), lanes, lanes); }

static void run_sync_warp(Warp *w, const Instruction *in, Mask lanes) {
    (void)in;
    lanes_meet(w, lanes);
}

// ---------------------------------------------------------------------------------------------------------------------
// Across a block. As on the card, a barrier counts whole warps, and __syncthreads leaves out those that have exited.

static void release_if_complete(Block *b, int id) {
    Barrier *barrier = &b->barriers[id];
    if (!barrier->arrived) return;
    if (barrier->threads ? WARP * (size_t)__builtin_popcount(barrier->arrived) < barrier->threads
                         : (b->live & ~barrier->arrived) != 0)
        return;
    for (const Warp *w = b->warps; w < b->warps + b->warp_count; w++)
        if (!w->live && !barrier->threads) join_warp_clock(&barrier->clock, &w->clock);
    for (Warp *w = b->warps; w < b->warps + b->warp_count; w++) {
        if (w->barrier != id) continue;
        w->barrier = RUNNING;
        join_warp_clock(&w->clock, &barrier->clock);
        size_t vote = has(w->in, M_popc) ? barrier->votes
                      : has(w->in, M_or) ? barrier->votes > 0
                                         : barrier->votes == barrier->voters;
        if (has(w->in, M_red)) fill(row_of(w, w->in, 0, 0), vote, w->live);
    }
    *barrier = (Barrier){0};
}

static void run_barrier(Warp *w, const Instruction *in, Mask lanes) {
    size_t reduces = has(in, M_red), lane = first_lane(lanes), id = (uint32_t)row_of(w, in, reduces, 0)[lane];
    size_t threads = in->operands > 1 + 2 * reduces ? (uint32_t)row_of(w, in, reduces + 1, 0)[lane] : 0;
    if (id >= BARRIERS || threads % WARP)
        fault(w, lane, "there is no barrier %zu of %zu threads; there are 16, of whole warps", id, threads);
    Barrier *barrier = &w->block->barriers[id];
    if (barrier->arrived && barrier->threads != threads)
        fault(w, lane, "barrier %zu is for %zu threads here, and for %zu in another warp", id, threads,
              barrier->threads);
    if (barrier->arrived >> w->index & 1) fault(w, lane, "this warp arrives at barrier %zu twice", id);
    barrier->arrived |= 1U << w->index;
    barrier->threads = threads;
    barrier->voters += (size_t)__builtin_popcount(lanes);
    if (reduces) barrier->votes += (size_t)__builtin_popcount(true_lanes(w, &in->op[in->operands - 1]) & lanes);
    join_warp_clock(&barrier->clock, &w->clock);
    lanes_meet(w, lanes);
    if (!has(in, M_arrive)) w->barrier = (int)id;
    release_if_complete(w->block, (int)id);
}

// ---------------------------------------------------------------------------------------------------------------------
// Tensor cores. A register holds one 8 x 8 matrix of 16-bit elements across the warp: lane l has row l / 4, and in it
// the columns 2 (l % 4) and the next.

static void need_whole_warp(const Warp *w, Mask lanes) {
    if (lanes != ALL_LANES) fault(w, first_lane(lanes), "this needs all 32 lanes of the warp, and has %#x", lanes);
}

static void write_fragment(uint64_t *row, uint16_t matrix[8][8], bool transposed) {
    for (size_t lane = 0; lane < WARP; lane++) {
        size_t r = lane / 4, c = 2 * (lane % 4);
        row[lane] = transposed ? matrix[c][r] | (uint32_t)matrix[c + 1][r] << 16
                               : matrix[r][c] | (uint32_t)matrix[r][c + 1] << 16;
    }
}

// Lanes 8 j to 8 j + 7 give the addresses of the rows of matrix j.
static void run_load_matrix(Warp *w, const Instruction *in, Mask lanes) {
    need_whole_warp(w, lanes);
    Mask rows = (Mask)field_mask(0, 8 * in->op[0].count);
    Access a;
    resolve(&a, w, &in->op[1], in->space, 16, rows);
    if (a.in[SHARED] != rows) fault(w, first_lane(rows & ~a.in[SHARED]), "ldmatrix needs shared memory");
    for (size_t j = 0; j < in->op[0].count; j++) {
        uint16_t matrix[8][8];
        for (size_t r = 0; r < 8; r++) {
            use_shared(w, 8 * j + r, a.address[8 * j + r], 16, READ, pc_of(w));
            memcpy(matrix[r], a.bytes[8 * j + r], 16);
        }
        write_fragment(row_of(w, in, 0, j), matrix, has(in, M_trans));
    }
    count_access(w, &a, 16, false);
}

static void fragment_bits(uint16_t matrix[8][8], const uint64_t *row, bool transposed) {
    for (size_t i = 0; i < 64; i++)
        matrix[transposed ? i % 8 : i / 8][transposed ? i / 8 : i % 8] = (uint16_t)(row[i / 2] >> 16 * (i % 2));
}

static void run_store_matrix(Warp *w, const Instruction *in, Mask lanes) {
    need_whole_warp(w, lanes);
    Access a;
    resolve(&a, w, &in->op[0], SHARED, 16, (Mask)field_mask(0, 8 * in->op[1].count));
    for (size_t j = 0; j < in->op[1].count; j++) {
        uint16_t matrix[8][8];
        fragment_bits(matrix, row_of(w, in, 1, j), has(in, M_trans));
        for (size_t r = 0; r < 8; r++) {
            use_shared(w, 8 * j + r, a.address[8 * j + r], 16, WRITE, pc_of(w));
            memcpy(a.bytes[8 * j + r], matrix[r], 16);
        }
    }
    count_access(w, &a, 16, true);
}

static void run_move_matrix(Warp *w, const Instruction *in, Mask lanes) {
    need_whole_warp(w, lanes);
    uint16_t matrix[8][8];
    fragment_bits(matrix, row_of(w, in, 1, 0), true);
    write_fragment(row_of(w, in, 0, 0), matrix, false);
}

static void read_fragment(float matrix[8][8], const uint64_t *row, Type t) {
    float *x = matrix[0];
    if (t.kind == BFLOAT)
        for (size_t i = 0; i < WARP; i++) {
            x[2 * i] = float_of((uint32_t)row[i] << 16);
            x[2 * i + 1] = float_of((uint32_t)row[i] & 0xFFFF0000);
        }
    else
        for (size_t i = 0; i < 64; i++) x[i] = (float)unpack(row[i / 2] >> 16 * (i % 2), t);
}

// d (16, 8) = a (16, k) b' + c. a's registers go down and then across; b's hold (8 columns of d, 8 of k). The card's
// order of summing is unspecified: here it is by k, in fp32.
static void run_mma(Warp *w, const Instruction *in, Mask lanes) {
    need_whole_warp(w, lanes);
    if (in->type.kind != FLOAT || in->type.bits != 32 || in->second_type.bits != 16)
        fault(w, 0, "mma is implemented only for bf16 or f16, summed in f32");
    size_t slices = has(in, M_m16n8k8) ? 1 : 2;
    float d[16][8], a[8][8], b[8][8], b_by_k[8][8];
    for (size_t j = 0; j < 4; j++)
        for (size_t lane = 0; lane < WARP; lane++)
            d[j / 2 * 8 + lane / 4][2 * (lane % 4) + j % 2] = float_of((uint32_t)row_of(w, in, 3, j)[lane]);
    for (size_t slice = 0; slice < slices; slice++) {
        read_fragment(b, row_of(w, in, 2, slice), in->second_type);
        for (size_t i = 0; i < 64; i++) b_by_k[i / 8][i % 8] = b[i % 8][i / 8];
        for (size_t half = 0; half < 2; half++) {
            read_fragment(a, row_of(w, in, 1, 2 * slice + half), in->second_type);
            for (size_t k = 0; k < 8; k++)
                for (size_t m = 0; m < 8; m++)
#pragma omp simd
                    for (size_t n = 0; n < 8; n++) d[8 * half + m][n] += a[m][k] * b_by_k[k][n];
        }
    }
    for (size_t j = 0; j < 4; j++)
        for (size_t lane = 0; lane < WARP; lane++)
            row_of(w, in, 0, j)[lane] = bits_of(d[j / 2 * 8 + lane / 4][2 * (lane % 4) + j % 2]);
    counts_of(w)->of[TENSOR_FLOPS] += 2 * 16 * 8 * 8 * slices;
}
