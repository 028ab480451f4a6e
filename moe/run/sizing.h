// Makes a run's Plan, with a micro-batch that fits in memory. Also the check of the disk.
#pragma once
#include "moe/model/backend.h"
#include "moe/model/gpu_buffers.h"
#include "moe/ranks/world.h"
#include "moe/run/options.h"
#include "moe/run/save.h"

// With --save-every auto, this is the time between checkpoints.
enum { SAVE_SECONDS = 30 * 60 };

// ---------------------------------------------------------------------------------------------------------------------
// Memory. `micro_batch` is the size that is asked for, or AUTO. The caller frees each plan.

// Rows are counted in ints, with up to 2^16 of padding, and a rank may be sent all the tokens of its group. This
// returns the largest micro-batch for which that is enough.
static size_t most_sequences(const Options *o) {
    return (INT32_MAX - (1 << 16)) / (o->ep * o->seq_len * max_size(o->model.top_k, 1));
}

// Returns a plan with the largest micro-batch that may be used.
static Plan make_plan(const Options *o, size_t micro_batch) {
    Plan plan = {.config = o->model,
                 .tensors = list_tensors(&o->model),
                 .layout = {.ranks = o->gpus, .rank = world.rank % o->gpus, .ep = o->ep},
                 .seq_len = o->seq_len,
                 .train = o->steps > 0,
                 .only_samples = !o->steps && !names_data(o) && !o->val_data && !o->eval_choices && !o->dry_run,
                 .recompute = o->recompute,
                 .masked = is_masked(o) || o->eval_choices,
                 .trains_masked = is_masked(o),
                 .bf16_products = o->precision == PRECISION_BF16,
                 .balances_batch = o->balance_scope == BALANCE_BATCH,
                 .aux_loss = o->aux_loss,
                 .z_loss = o->z_loss,
                 .step_batch = ceil_div(o->batch, o->gpus),
                 .profile = o->profile};
    if (plan.only_samples) plan.step_batch = 1;
    plan.sharding = shard_tensors(&plan.tensors, o->model.layers, plan.layout);

    const size_t most = most_sequences(o);
    const size_t asked = min_size(micro_batch, plan.step_batch);
    if (!most) die("--seq-len x --top-k x --ep is over 2^31; lower --seq-len");
    if (micro_batch != AUTO && asked > most)
        die("--micro-batch x --seq-len x --top-k x --ep is over 2^31; use --micro-batch auto");
    plan.micro_batch = min_size(asked, most);
    return plan;
}

// Returns the bytes that do not depend on the micro-batch.
static size_t fixed_bytes(const Memory *m) { return m->total - m->bytes[FOR_ACTIVATIONS] - m->bytes[FOR_SCRATCH]; }

static bool plan_fits(const Backend *backend, const Plan *plan, size_t available) {
    return backend->measure(plan).total <= available;
}

// An automatic micro-batch is halved until it takes half of the memory that the weights and the optimiser leave. The
// rest is for the data and for other programs.
static Plan plan_for_cpu(const Options *o, size_t micro_batch, const Backend *cpu, size_t available) {
    Plan plan = make_plan(o, micro_batch);
    while (micro_batch == AUTO && plan.micro_batch > 1) {
        const Memory memory = cpu->measure(&plan);
        const size_t left = available - min_size(available, fixed_bytes(&memory));
        if (memory.total - fixed_bytes(&memory) <= left / 2) break;
        plan.micro_batch = ceil_div(plan.micro_batch, 2);
    }
    return plan;
}

// A dry run needs no more of the CUDA model than this, and so works in a build without CUDA.
static const Backend planned_gpu = {.measure = gpu_memory};

// An automatic micro-batch cuts the step into as few equal parts as will fit. Each part reads and writes every
// gradient, so an expert needs over a thousand rows in it before its products outweigh that.
static Plan plan_for_gpu(const Options *o, size_t micro_batch, size_t arch, Kernels kernels, bool roomy,
                         size_t available) {
    Plan plan = make_plan(o, micro_batch);
    plan.kernels = kernels;
    plan.arch = arch;
    plan.roomy = roomy;
    while (micro_batch == AUTO) {
        const size_t parts = ceil_div(plan.step_batch, plan.micro_batch);
        plan.micro_batch = ceil_div(plan.step_batch, parts);
        if (plan.micro_batch == 1 || gpu_memory(&plan).total <= available) break;
        plan.micro_batch -= ceil_div(plan.micro_batch, 16);
    }
    return plan;
}

static const char *const use_names[NUM_USES] = {"weights", "gradients", "optimizer", "activations", "scratch"};

static Text memory_text(const Memory *memory) {
    Text t = text("%s:", human_bytes((double)memory->total).s);
    for (Use use = 0; use < NUM_USES; use++)
        if (memory->bytes[use])
            t = text("%s%s %s %s", t.s, use ? "," : "", use_names[use], human_bytes((double)memory->bytes[use]).s);
    return t;
}

// Tries the remedies on a copy of the plan, from the one that changes the run least.
static const char *memory_remedy(const Backend *backend, Plan plan, size_t available) {
    const bool was_one_sequence = plan.micro_batch == 1;
    plan.micro_batch = 1;
    if (plan_fits(backend, &plan, available)) return "use --micro-batch auto";
    plan.recompute = plan.train;
    const Memory least = backend->measure(&plan);
    if (least.total <= available) return was_one_sequence ? "use --recompute" : "use --micro-batch auto --recompute";
    if (fixed_bytes(&least) < available)
        return was_one_sequence ? "lower --seq-len" : "use --micro-batch auto, and lower --seq-len";
    return "use a smaller model, or more GPUs or machines and a larger --ep, which --dry-run will size";
}

// Returns why a plan does not fit, with the remedy, or "". `has` is the start of that sentence.
static Text memory_problem(const Backend *backend, const Plan *plan, const char *has, size_t available) {
    const Memory needed = backend->measure(plan);
    if (needed.total <= available) return (Text){""};
    return text("%s, and needs %s; %s", has, memory_text(&needed).s, memory_remedy(backend, *plan, available));
}

// ---------------------------------------------------------------------------------------------------------------------
// The disk

// Returns how many checkpoints the run will write after `step`. `peak` is in FLOP/s, for all ranks, or NaN.
static size_t saves_to_come(const Options *o, size_t step, double peak) {
    const size_t steps = o->steps - step;
    if (o->save_every == 0 || steps == 0) return 1;
    if (o->save_every != AUTO) return ceil_div(o->steps, o->save_every) - step / o->save_every;
    const double tokens = (double)steps * (double)(o->batch * o->seq_len);
    const double seconds = tokens * (double)flops_per_token(&o->model, o->seq_len) / (isnan(peak) ? 1e14 : peak);
    return 1 + (size_t)fmin(seconds / SAVE_SECONDS, (double)steps);
}

// Returns how many of the checkpoints to come are on the disk at once, beside the `present` ones. An old checkpoint is
// removed only once a new one is complete, so for a while there is one more than --keep.
static size_t checkpoints_at_once(size_t saves, size_t keep, size_t present) {
    return keep ? min_size(saves, keep + 1 - min_size(keep, present)) : saves;
}

// Returns why the checkpoints do not fit into `room` bytes, with the remedy, or "".
static Text disk_problem(size_t saves, size_t keep, size_t present, size_t size, size_t room) {
    const size_t count = checkpoints_at_once(saves, keep, present);
    const size_t fitting = room / size;
    if (count <= fitting) return (Text){""};
    const char *flags = checkpoints_at_once(saves, 1, present) <= fitting ? "--keep 1"
                        : fitting                                         ? "--save-every 0"
                                                                          : "--no-save";
    return text("has %s free, and %zu checkpoints need %s; make room, or use %s", human_bytes((double)room).s, count,
                human_bytes((double)count * (double)size).s, flags);
}

static void check_disk(const Options *o, const Plan *plan, const char *out, size_t saves) {
    const Text problem = disk_problem(saves, o->keep, count_checkpoints(out), checkpoint_size(plan), free_space(out));
    if (*problem.s) die("the disk of %s %s", out, problem.s);
}
