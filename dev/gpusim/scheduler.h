// Runs a launch: blocks over all cores, a block's warps one at a time, and a warp's lanes together where they agree.
// Each warp runs as far ahead as it can, so that nothing works only because its neighbours kept pace.
#pragma once
#include "mbarrier.h"
#include "wgmma.h"
#include <sched.h>

// ---------------------------------------------------------------------------------------------------------------------
// Lanes

static void park(Warp *w, Mask lanes, size_t pc, Mask *list) {
    FOR_LANES(lane, lanes) w->lane_pc[lane] = pc;
    w->active &= ~lanes;
    *list |= lanes;
    if (lanes && list == &w->ready) w->nearest = min_size(w->nearest, pc);
}

// Makes the ready lanes with the lowest pc active.
static bool pick_lanes(Warp *w) {
    w->pc = w->nearest = SIZE_MAX;
    FOR_LANES(lane, w->ready) w->pc = min_size(w->pc, w->lane_pc[lane]);
    FOR_LANES(lane, w->ready)
    if (w->lane_pc[lane] == w->pc) w->active |= 1U << lane;
    else w->nearest = min_size(w->nearest, w->lane_pc[lane]);
    w->ready &= ~w->active;
    return w->active;
}

// The lanes that this one waits for. Those that have exited do not count.
static Mask members_of(Warp *w, const Instruction *in, size_t lane) {
    Mask members = in->flow == MEMBERS ? (Mask)row_of(w, in, in->operands - 1, 0)[lane] : ALL_LANES;
    if (!(members >> lane & 1)) {
        w->in = in;
        fault(w, lane, "this lane is not in its own mask, %#x", members);
    }
    return members & w->live;
}

// Lanes meet at one instruction, except that any __syncwarp will do for another.
static void release_waiting(Warp *w) {
    const Instruction *code = w->block->launch->kernel->code;
    for (Mask unseen = w->waiting; unseen && w->barrier == RUNNING;) {
        size_t leader = first_lane(unseen);
        const Instruction *in = &code[w->lane_pc[leader]];
        Mask members = members_of(w, in, leader), present = 0;
        FOR_LANES(lane, members & unseen) {
            const Instruction *at = &code[w->lane_pc[lane]];
            if ((at == in || (at->run == run_sync_warp && in->run == run_sync_warp)) &&
                members_of(w, at, lane) == members)
                present |= 1U << lane;
        }
        unseen &= ~present;
        if (present != members) continue;
        (w->in = in)->run(w, in, members);
        w->waiting &= ~members;
        FOR_LANES(lane, members) park(w, 1U << lane, w->lane_pc[lane] + 1, &w->ready);
    }
}

static bool all_present(Warp *w, const Instruction *in, Mask lanes) {
    if (lanes != w->live) return false;
    FOR_LANES(lane, in->flow == MEMBERS ? lanes : 0)
    if (members_of(w, in, lane) != lanes) return false;
    return true;
}

// Called at each backward branch. Now and then it notes the registers, and if the next round of the same loop leaves
// them as they were, the lanes are waiting for someone else.
static bool is_spinning(Warp *w) {
    enum { PERIOD = 2048 };
    bool watching = w->watched_pc == w->pc;
    w->cycling = false;
    if (++w->loops % PERIOD && !watching) return false;
    uint64_t state = w->active;
    for (size_t row = 0; row < w->block->launch->kernel->rows; row++)
        for (size_t lane = 0; lane < WARP; lane++) state += random_bits(w->rows[row][lane], row * WARP + lane);
    w->cycling = watching && state == w->watched_state;
    w->watched_pc = watching && !w->cycling ? SIZE_MAX : w->pc;
    w->watched_state = state;
    return w->cycling;
}

// At each backward branch. Lanes that an mbarrier has refused need not go round for long to show that they are waiting.
static bool gives_way(Warp *w) {
    w->stuck_at = w->refused;
    w->refused = 0;
    return is_spinning(w) || w->stuck_at;
}

// Until the warp exits, blocks at a barrier or spins.
static void run_warp(Warp *w) {
    const Instruction *code = w->block->launch->kernel->code;
    while (w->barrier == RUNNING && (w->active || pick_lanes(w))) {
        const Instruction *in = w->in = &code[w->pc];
        Mask lanes = in->guard.count ? w->active & true_lanes(w, &in->guard) : w->active;
        size_t next = w->pc + 1;
        if (in->names_sums && lanes) check_sums(w, in);
        if (lanes && (in->flow == PLAIN || (in->flow >= WHOLE_WARP && all_present(w, in, lanes)))) {
            in->run(w, in, lanes);
        } else if (lanes && in->flow == BRANCH) {
            if (in->target <= w->pc && gives_way(w)) park(w, lanes, in->target, &w->spinning);
            else if (lanes == w->active) next = in->target;
            else park(w, lanes, in->target, &w->ready);
        } else if (lanes) {
            if (in->flow == EXIT) {
                w->live &= ~lanes;
                w->active &= ~lanes;
            } else park(w, lanes, w->pc, &w->waiting);
            release_waiting(w);
        }
        w->pc = next;
        if (next >= w->nearest) park(w, w->active, next, &w->ready);
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// Blocks

typedef struct {
    const Launch *launch;
    const uint32_t *order;
    size_t blocks, next;
    int moving; // workers that have a block which is not just waiting for another
    pthread_mutex_t lock;
} Grid;

static uint64_t preset_value(const Preset *p, const Warp *w, size_t lane) {
    const Launch *launch = w->block->launch;
    size_t thread = w->index * WARP + lane, x = launch->block[0], y = launch->block[1];
    Mask me = 1U << lane;
    switch (p->source) {
    case TID: return p->value == 0 ? thread % x : p->value == 1 ? thread / x % y : thread / x / y;
    case NTID: return launch->block[p->value];
    case CTAID: return w->block->index[p->value];
    case NCTAID: return launch->grid[p->value];
    case LANEID: return lane;
    case WARPID: return w->index;
    case LANEMASK:
        return (p->value & BELOW ? me - 1 : 0) | (p->value & EQUAL ? me : 0) |
               (p->value & ABOVE ? ~(me | (me - 1)) : 0);
    case DYNAMIC_SIZE: return launch->dynamic_shared;
    case DYNAMIC_START: return dynamic_start(launch->kernel) + p->value;
    default: return p->value;
    }
}

static size_t threads_of(const Launch *launch) {
    return (size_t)launch->block[0] * launch->block[1] * launch->block[2];
}

// Registers, local and shared memory all start poisoned.
static void start_block(Block *b, size_t number) {
    const Launch *launch = b->launch;
    const Kernel *k = launch->kernel;
    for (size_t i = 0; i < 3; number /= launch->grid[i++]) b->index[i] = (unsigned)(number % launch->grid[i]);
    b->live = (Mask)field_mask(0, b->warp_count);
    b->mbarrier_count = b->spare_registers = b->agents = b->landings = 0;
    memset(b->barriers, 0, sizeof b->barriers);
    memset(b->shared, POISON, b->shared_size);
    memset(b->shadow, 0, b->shared_size / 4 * sizeof *b->shadow);
    for (size_t i = 0; i < b->warp_count; i++) {
        Warp *w = &b->warps[i];
        Mask lanes = (Mask)field_mask(0, min_size(threads_of(launch) - i * WARP, WARP));
        *w = (Warp){b,
                    i,
                    w->rows,
                    w->local,
                    .nearest = SIZE_MAX,
                    .live = lanes,
                    .active = lanes,
                    .barrier = RUNNING,
                    .watched_pc = SIZE_MAX,
                    .copies = w->copies,
                    .copy_room = w->copy_room,
                    .proxy_fences = w->proxy_fences,
                    .registers = k->registers,
                    .sums = memset(w->sums, 0, k->rows * sizeof *w->sums)};
        w->clock.of[i] = 1;
        memset(w->rows, POISON, k->rows * sizeof(Row));
        memset(w->local, POISON, WARP * k->local_size);
        for (const Preset *p = k->presets; p < k->presets + k->preset_count; p++)
            for (size_t lane = 0; lane < WARP; lane++)
                w->rows[p->row][lane] = p->source == CONSTANT ? p->value : preset_value(p, w, lane);
    }
}

// The cause is likeliest at an mbarrier that has all its arrivals, and least likely where a warpgroup waits for a warp.
static void report_hopper_deadlock(Block *b) {
    for (int clue = 0; clue < 3; clue++)
        for (Warp *w = b->warps; w < b->warps + b->warp_count; w++) {
            const Mbarrier *m = w->live && w->cycling ? find_mbarrier(b, w->stuck_at) : NULL;
            if (w->barrier == FOR_REGISTERS)
                fault(w, 0, "deadlock: this asks for more registers than the block's other warps have given up");
            if (m && (clue || !m->arrivals))
                fault(w, first_lane(w->live),
                      "deadlock: after %u phases, the mbarrier at %#x is owed %u arrivals and %td bytes", m->phases,
                      m->address, m->arrivals, (ptrdiff_t)m->bytes);
            if (clue == 2 && w->barrier == FOR_WARPGROUP)
                fault(w, 0, "deadlock: not all four warps of the warpgroup come here");
        }
}

static void report_deadlock(Block *b) {
    const Instruction *code = b->launch->kernel->code;
    report_hopper_deadlock(b);
    Warp *w = &b->warps[first_lane(b->live)];
    for (Warp *other = w; other < b->warps + b->warp_count; other++) // the others are likely waiting for such a one
        if (other->live && (other->cycling || (other->waiting && !w->cycling))) w = other;
    if (w->cycling) {
        w->in = &code[w->watched_pc];
        fault(w, first_lane(w->spinning ? w->spinning : w->live),
              "deadlock: this loop waits for a change that no running thread will make");
    }
    if (w->waiting) {
        size_t lane = first_lane(w->waiting), other = lane;
        FOR_LANES(l, w->waiting) other = w->lane_pc[l] != w->lane_pc[lane] || other == lane ? l : other;
        w->in = &code[w->lane_pc[lane]];
        fault(w, lane, "deadlock: this waits for lanes %#x of its warp, but lane %zu waits at %s, or with another mask",
              members_of(w, w->in, lane), other, place_text(&code[w->lane_pc[other]]).s);
    }
    const Barrier *barrier = &b->barriers[w->barrier];
    fault(w, first_lane(w->live), "deadlock: only warps %#x of %#x have come to barrier %d, which waits for %s",
          barrier->arrived, b->live, w->barrier, barrier->threads ? text("%zu threads", barrier->threads).s : "all");
}

// Returns whether the warp got anywhere. One that only goes round as it did before has not.
static bool take_turn(Warp *w) {
    Block *b = w->block;

    uint64_t state = w->watched_state;
    if (w->barrier != RUNNING || !(w->active | w->ready | w->spinning)) return false;
    w->ready |= w->spinning;
    w->spinning = 0;
    run_warp(w);
    if (!w->live) b->live &= ~(1U << w->index);
    for (int id = 0; !w->live && id < BARRIERS; id++) release_if_complete(b, id);
    return !w->live || !w->cycling || w->watched_state != state;
}

static void run_block(Block *b, Grid *grid, size_t number) {
    start_block(b, number);
    uint32_t order[MAX_WARPS];
    for (size_t round = 0, idle_rounds = 0; b->live; round++) {
        bool alone = __atomic_load_n(&grid->moving, __ATOMIC_SEQ_CST) == 0, moved = false, spins = false;
        unkind_order(order, b->warp_count, random_bits(b->launch->key + number, round));
        for (size_t i = 0; i < b->warp_count; i++) {
            moved |= take_turn(&b->warps[order[i]]);
            spins |= b->warps[order[i]].live && b->warps[order[i]].cycling;
        }
        // A spinning block may be waiting for one on another core, for as long as any of them gets on.
        if (moved == (idle_rounds > 0)) __atomic_add_fetch(&grid->moving, moved ? 1 : -1, __ATOMIC_SEQ_CST);
        idle_rounds = moved ? 0 : alone ? idle_rounds + 1 : 1;
        if (!moved && (!spins || idle_rounds > 100)) report_deadlock(b);
        if (!moved) usleep(1000);
    }
    finish_boxes(b);
    for (size_t first = 0; first + 4 <= b->warp_count; first += 4) check_paths(b->warps + first);
}

static void *run_blocks(void *shared_grid) {
    Grid *grid = shared_grid;
    const Kernel *k = grid->launch->kernel;
    Block b = {grid->launch, .warp_count = ceil_div(threads_of(grid->launch), WARP),
               .counts = allocate(k->length, sizeof(Counts)), .counts_accesses = wants_stats()};
    b.shared_size = round_up(dynamic_start(k) + grid->launch->dynamic_shared, 16);
    b.shared = allocate(b.shared_size, 1);
    b.shadow = reallocate(NULL, b.shared_size, sizeof *b.shadow);
    b.warps = allocate(b.warp_count, sizeof *b.warps);
    for (Warp *w = b.warps; w < b.warps + b.warp_count; w++)
        w->rows = reallocate(NULL, k->rows, sizeof(Row)), w->local = allocate(WARP, k->local_size),
        w->sums = allocate(k->rows, sizeof *w->sums);

    for (size_t i; (i = __atomic_fetch_add(&grid->next, 1, __ATOMIC_RELAXED)) < grid->blocks;)
        run_block(&b, grid, grid->order[i]);
    __atomic_sub_fetch(&grid->moving, 1, __ATOMIC_SEQ_CST);

    pthread_mutex_lock(&grid->lock);
    KernelStats *totals = stats_of(k->name);
    for (size_t pc = 0; pc < k->length; pc++)
        add_counts(totals, k->code[pc].outermost.file, k->code[pc].outermost.line, &b.counts[pc]);
    pthread_mutex_unlock(&grid->lock);
    for (Warp *w = b.warps; w < b.warps + b.warp_count; w++) {
        free(w->rows);
        free(w->local);
        free(w->copies);
        free(w->sums);
        free(w->proxy_fences);
    }
    free(b.mbarriers);
    free(b.loads);
    free(b.stores);
    free(b.warps);
    free(b.shadow);
    free(b.shared);
    free(b.counts);
    return NULL;
}

static Outcome run_launch(void *task) {
    const Launch *launch = task;
    Grid grid = {launch, .blocks = (size_t)launch->grid[0] * launch->grid[1] * launch->grid[2],
                 .lock = PTHREAD_MUTEX_INITIALIZER};
    if (grid.blocks > UINT32_MAX) stop("a grid of %zu blocks is too large to simulate", grid.blocks);
    uint32_t *order = allocate(grid.blocks, sizeof *order);
    unkind_order(order, grid.blocks, launch->key);
    grid.order = order;

    cpu_set_t cores;
    size_t available = sched_getaffinity(0, sizeof cores, &cores) ? 1 : (size_t)CPU_COUNT(&cores);
    size_t workers = min_size(max_size(setting("GPUSIM_THREADS", available, 1024), 1), grid.blocks);
    pthread_t *threads = allocate(workers, sizeof *threads);
    grid.moving = (int)workers;
    for (size_t i = 1; i < workers; i++)
        if (pthread_create(&threads[i], NULL, run_blocks, &grid)) stop("cannot start a thread; lower GPUSIM_THREADS");
    run_blocks(&grid);
    for (size_t i = 1; i < workers; i++) pthread_join(threads[i], NULL);
    stats_of(launch->kernel->name)->launches++;
    stats_of(launch->kernel->name)->blocks += grid.blocks;
    free(threads);
    free(order);
    return DONE;
}
