// The trainer on GPUs, run as a user runs it, against the CPU model.
#pragma once
#include "dev/tests/c/harness.h"
#include "dev/tests/c/runs.h"
#include "dev/tests/c/small_models.h"
#include "dev/tests/cuda/cuda_settings.h"

#define CUDA_MODEL "--layers 2 --dim 64 --heads 2 --kv-heads 1 --vocab 67 --experts 8 --top-k 2 --expert-dim 40 "

// The variants of small_models.h, in sizes that the kernels take. Between them they have every size of a head. The
// config of qwen2_moe has a shared expert that is no whole number of experts wide.
static const char *cuda_variant_flags(size_t variant) {
    static const Switches switches[] = {
        {"qwen3_moe", "--heads 4 --kv-heads 2 --head-dim 32"},
        {"mixtral", "--top-k 3 --tie-embeddings --head-dim 64"},
        {"olmoe", "--top-k 1 --kv-heads 2"},
        {"deepseek_moe", "--shared-experts 2 --dense-dim 88 --heads 1 --head-dim 128"},
        {"glm4_moe", "--routed-scale 2.5 --dense-layers 0 --qkv-bias --qk-norm head --rotary-fraction 0.5"},
        {"qwen2_moe", "--config shared.json"},
        {"granitemoe", "--config constants.json --head-dim 32 --tie-embeddings"},
        {"deepseek_v2", "--kv-heads 2 --routed-scale 1.5"},
        {"deepseek_v3", "--heads 1 --head-dim 128 --q-rank 24 --expert-groups 4 --top-k 3"},
    };
    put_config_with_constants();
    put_text("shared.json",
             "{\"model_type\": \"qwen2_moe\", \"num_hidden_layers\": 2, \"hidden_size\": 64, \"vocab_size\": 67, "
             "\"num_attention_heads\": 2, \"num_experts\": 8, \"num_experts_per_tok\": 2, \"intermediate_size\": 8, "
             "\"moe_intermediate_size\": 40, \"shared_expert_intermediate_size\": 104}");
    if (variant == MIXED_VARIANT)
        return "--bias-rate 0.001 --shared-experts 1 --shared-gate --dense-layers 1 --expert-groups 4";
    if (variant == MIXED_LATENT_VARIANT)
        return "--config constants.json --kv-rank 24 --head-dim 64 --qk-norm whole --qkv-bias --router sigmoid "
               "--renormalize=false --shared-experts 1 --shared-gate";
    if (variant == DENSE_VARIANT) return "--experts 0 --dense-dim 72";
    return family_flags(variant, switches, LENGTH(switches));
}

// Both loss weights are 1, and the gradient is clipped. A large epsilon keeps Adam from magnifying rounding.
#define CUDA_RUN                                                                                                  \
    "--init model --data a.bin --val-data a.bin --eval-tokens 150 --seq-len 16 --batch 8 --steps 3 --aux-loss 1 " \
    "--z-loss 1 --lr 0.003 --adam-eps 0.01 --weight-decay 0.01 --schedule constant --clip 0.2 --save-every 1 "    \
    "--keep 0 "
enum { CUDA_TOKENS = 8 * 16 };

// What the CPU makes of that run. The arrays have tensor after tensor.
typedef struct {
    Run *run;
    StepReport steps[3];
    double max_loads[3];
    float *gradients, *changes; // of the first step, and after the third
} Expected;

static float *all_of(const Run *run, State state) {
    float *all = nans(count_elements(&run->setup.plan));
    read_owned(all, run->device, state);
    return all;
}

static float *changes_since(const float *before, const Run *run) {
    float *changes = all_of(run, WEIGHTS);
    for (size_t i = 0, at = 0; i < run->setup.plan.tensors.count; i++)
        for (size_t end = at + run->setup.plan.tensors.at[i].size; at < end; at++) changes[at] -= before[at];
    return changes;
}

// After one step, Adam's first moment is the raw gradient times 1 - beta1 and the clipping.
static float *first_gradients(const Run *run, double norm) {
    float *g = all_of(run, ADAM_M);
    for (size_t i = 0, at = 0; i < run->setup.plan.tensors.count; i++)
        for (size_t end = at + run->setup.plan.tensors.at[i].size; at < end; at++)
            g[at] /= (float)(0.1 * 0.2 / (norm + 1e-6));
    return g;
}

static Expected expect(size_t spread, bool rounded) {
    Run *run = bare_run(CUDA_RUN);
    Expected e = {.run = run};
    set_steady_weights(run->device, spread, rounded, 1);
    const float *before = all_of(run, WEIGHTS);
    open_run_data(run);
    for (size_t i = 0; i < 3; i++) {
        load_batch(run->inputs, run->targets, &run->data.sources->loader, run->progress.position, 8);
        decoder_forward(model_of(run), sequences(run, 0, 8), NULL, true);
        CHECK(routing_margin(run) > 8 * BF16);
        e.steps[i] = train_step(run);
        e.max_loads[i] = max_load(run->load, &run->setup.plan.config, CUDA_TOKENS);
        CHECK(e.steps[i].grad_norm > 0.2);
        if (i == 0) e.gradients = first_gradients(run, e.steps[0].grad_norm);
    }
    e.changes = changes_since(before, run);
    return e;
}

typedef struct {
    Expected want, rounded;
    const float *before;
} Case;

// With a `spread` of 1 every token has the same experts, and they are on one rank.
static Case prepare_case(size_t variant, size_t spread) {
    succeed("rm -rf model on-*");
    setenv("GPUSIM_GPUS", "4", true);
    Run *run = bare_run(text(CUDA_MODEL "%s", cuda_variant_flags(variant)).s);
    set_steady_weights(run->device, spread, false, 1);
    save_model(run, "model");
    put_shard("a.bin", random_ints(500, 67), 500, 2);
    return (Case){.want = expect(spread, false), .rounded = expect(spread, true), .before = all_of(run, WEIGHTS)};
}

static void check_tensors(const char *what, const Run *run, const float *got, const float *rounded, const float *want) {
    size_t at = 0;
    FOR_TENSORS(t, run->setup.plan.tensors) {
        double sums[3] = {0};
        add_errors(sums, got, rounded, want, (Slice){.first = at, .count = t->size});
        Text wrong = judge_errors(sums, what, t);
        if (*wrong.s) fail("%s", wrong.s);
        at += t->size;
    }
}

static void check_case(const Case *c, const char *out) {
    Records steps = records(out, "loss");
    CHECK(steps.count == 3);
    for (size_t i = 0; i < 3; i++) {
        const StepReport *want = &c->want.steps[i];
        check_near("loss", number(steps.at[i], "loss"), want->totals.loss / CUDA_TOKENS, BF16 / 2);
        check_near("aux_loss", number(steps.at[i], "aux_loss"), want->totals.aux_loss / CUDA_TOKENS, BF16 / 2);
        check_near("z_loss", number(steps.at[i], "z_loss"), want->totals.z_loss / CUDA_TOKENS, BF16);
        check_near("grad_norm", number(steps.at[i], "grad_norm"), want->grad_norm, 2 * BF16);
        check_near("max_load", number(steps.at[i], "max_load"), c->want.max_loads[i], 1e-8);
    }
    Run *got = bare_run(CUDA_RUN);
    checkpoint_load(got->device, &got->model.stored, checkpoint_path(out, 1).s, true);
    check_tensors("gradient", got, first_gradients(got, number(steps.at[0], "grad_norm")), c->rounded.gradients,
                  c->want.gradients);
    checkpoint_load(got->device, &got->model.stored, checkpoint_path(out, 3).s, true);
    check_tensors("update", got, changes_since(c->before, got), c->rounded.changes, c->want.changes);
}

static Text kernels_under_test(void) {
    return text("--gemm %s --attention %s", testing_wgmma() ? "wgmma" : "mma", testing_cudnn() ? "cudnn" : "mma");
}

static bool left_out; // some case of this test had more ranks than this machine has GPUs

// Runs the trainer, unless this machine has too few GPUs. A --gemm among the flags gives way only to wgmma.
static bool on_gpus(size_t ranks, const char *flags) {
    Result r = shell(COMMAND("--device cuda --gpus %zu %s %s%s", ranks, kernels_under_test().s, flags,
                             testing_wgmma() ? " --gemm wgmma" : ""));
    if (r.status == 1 && (strstr(r.err, "and this machine shows") || !cuda_model()->connect) && ranks > 1) {
        left_out = true;
        return false;
    }
    if (r.status || *r.err || strstr(r.out, "Please report"))
        fail("%s exited with %d: %s%s", flags, r.status, r.out, r.err);
    return true;
}

// For the end of a test, after the cases that could run have passed.
static void skip_if_left_out(void) {
    if (left_out) skip("NCCL, or of more GPUs");
}

static const size_t cuda_layouts[][2] = {{1, 1}, {2, 1}, {2, 2}, {4, 2}, {4, 4}};
static const char *const cuda_extras[] = {"", "--recompute --micro-batch 3", "--gemm cublas --micro-batch 1"};

static void check_layout_case(const Case *c, size_t variant, size_t layout, const char *extra) {
    size_t ranks = cuda_layouts[layout][0], ep = c->want.run->setup.plan.config.experts ? cuda_layouts[layout][1] : 1;
    // The cases take turns with the transports. "auto" is the copy engines on the simulator, and on cards that can.
    static size_t cases;
    const bool by_nccl = ep > 1 && (cases++ + environment_count("GPUSIM_SEED", 0)) % 2;
    const Text flags = text("--ep %zu %s %s", ep, by_nccl ? "--exchange nccl" : "", extra);
    const Text out = text("on-%zu-%zu", layout, cases);
    printf("    %s, on %zu with %s\n", cuda_variant_flags(variant), ranks, flags.s);
    if (on_gpus(ranks, text(CUDA_RUN "%s --out %s", flags.s, out.s).s)) check_case(c, out.s);
}

// These variants meet every kernel and layout in turn. The others have a case each, in cuda_switches below.
static bool is_basic(size_t variant) { return (int)variant <= family_named("glm4_moe") || variant == DENSE_VARIANT; }

// Each family meets one layout, or with CUDA_CROSS=1 all of them. A collapse sends --ep 2 round the ring.
static void check_layouts_on_gpus(size_t spread, size_t turn) {
    for (size_t variant = 0; variant < (spread == 1 ? NUM_FAMILIES : NUM_VARIANTS); variant++) {
        if (!is_basic(variant)) continue;
        Case c = prepare_case(variant, spread);
        for (size_t layout = 0; layout < LENGTH(cuda_layouts); layout++)
            if (layout == 1 + (variant + turn) % 3 || *environment("CUDA_CROSS", ""))
                check_layout_case(&c, variant, layout,
                                  cuda_extras[(variant / 2 + layout + turn + environment_count("GPUSIM_SEED", 0)) % 3]);
    }
    skip_if_left_out();
}

// What `make test` runs under the simulator.
TEST(cuda_short) {
    Case c = prepare_case(family_named("glm4_moe"), 8);
    check_layout_case(&c, family_named("glm4_moe"), 0, "");
}

TEST(cuda_families) {
    for (size_t variant = 0; variant < NUM_VARIANTS; variant++) {
        if (!is_basic(variant)) continue;
        Case c = prepare_case(variant, (int)variant == family_named("mixtral") ? 1 : 8);
        check_layout_case(&c, variant, 0, cuda_extras[variant % 3]);
    }
}

TEST(cuda_layouts) { check_layouts_on_gpus(8, 0); }
TEST(cuda_layouts_under_collapse) { check_layouts_on_gpus(1, 1); }

// Each router meets both transports, in a group of four. The second leaves half of the ranks idle, and the third all
// but one; both take the ring.
TEST(cuda_exchanges) {
    const size_t spreads[] = {8, 3, 1};
    for (size_t i = 0; i < LENGTH(spreads); i++) {
        Case c = prepare_case(family_named("qwen3_moe"), spreads[i]);
        for (size_t turn = 0; turn < 2; turn++)
            check_layout_case(&c, family_named("qwen3_moe"), 4, cuda_extras[(i + turn) % 3]);
    }
    skip_if_left_out();
}

// The variant meets this layout, or with CUDA_CROSS=1 all of them.
static void check_switches(size_t variant, size_t spread, size_t own_layout, const char *extra) {
    Case c = prepare_case(variant, spread);
    for (size_t layout = 0; layout < LENGTH(cuda_layouts); layout++)
        if (layout == own_layout || *environment("CUDA_CROSS", "")) check_layout_case(&c, variant, layout, extra);
}

TEST(cuda_switches) {
    check_switches(family_named("qwen2_moe"), 8, 0, "--gemm cublas --micro-batch 3");
    check_switches(family_named("granitemoe"), 8, 0, "");
    check_switches(family_named("deepseek_v3"), 8, 0, "--recompute --micro-batch 3");
    skip_if_left_out();
}

TEST(cuda_switches_on_ranks) {
    check_switches(family_named("deepseek_v2"), 8, 1, "");
    check_switches(MIXED_VARIANT, 1, 2, "--recompute --micro-batch 3");
    check_switches(MIXED_LATENT_VARIANT, 8, 2, "--micro-batch 3");
    skip_if_left_out();
}

// The weights here are fresh ones, whose routers have no margin. Recomputing changes no bit either.
static void check_repeats_and_resumes(size_t ranks) {
    setenv("GPUSIM_GPUS", "2", true);
    put_shard("a.bin", random_ints(500, 67), 500, 2);
    Text flags = text(
        CUDA_MODEL
        "--family glm4_moe --dense-layers 0 --top-k 4 --data a.bin --seq-len 16 --batch 4 --micro-batch %zu --steps 3 "
        "--save-every 1 --keep 0 --eval-tokens 20 --ep %zu",
        4 / ranks / ranks, ranks);
    on_gpus(ranks, text("%s --out whole", flags.s).s);
    skip_if_left_out();
    setenv("GPUSIM_SEED", text("%zu", environment_count("GPUSIM_SEED", 0) + 1).s, true); // another order of blocks
    on_gpus(ranks, text("%s --recompute --out again", flags.s).s);
    succeed("cp -RP whole resumed; rm -r resumed/step-00000[23]");
    on_gpus(ranks, "--out resumed --resume");
    check_same_run("whole", "resumed");
    check_same_run("whole", "again");
}

TEST(cuda_repeats_and_resumes) { check_repeats_and_resumes(1); }
TEST(cuda_repeats_and_resumes_on_ranks) { check_repeats_and_resumes(2); }

TEST(cuda_checkpoints_move_between_devices) {
    Case c = prepare_case(family_named("glm4_moe"), 8);
    TRAIN(CUDA_RUN "--steps 1 --out on-both");
    on_gpus(1, "--out on-both --resume --steps 2");
    TRAIN("--out on-both --resume --steps 3");
    check_case(&c, "on-both");
    on_gpus(1, "--init on-both --steps 0 --out on-copy"); // a GPU keeps the fp32 weights whole
    CHECK(same_files("on-both/latest/model.safetensors", "on-copy/latest/model.safetensors"));
}

// The model has learnt its text so well that rounding changes no greedy choice. The last rounds leave a rank idle.
TEST(cuda_evaluation_and_sampling) {
    setenv("GPUSIM_GPUS", "2", true);
    succeed("yes 'one two three' | head -n 60 > a.txt");
    TRAIN(CUDA_MODEL "--vocab 257 --data a.txt --seq-len 16 --batch 4 --steps 80 --out run");
    const char *flags = "--init run --steps 0 --val-data a.txt --eval-tokens 85 --micro-batch 2 --sample-tokens 6 "
                        "--temperature 0 --prompt 'one t'";
    CHECK(strstr(TRAIN("%s --out cpu", flags).out, "one two thr"));
    for (size_t ranks = 1; ranks <= 2; ranks++) {
        if (!on_gpus(ranks, text("%s --ep %zu --out on%zu", flags, ranks, ranks).s)) continue;
        CHECK(strstr(contents(".stdout").at, "one two thr"));
        double loss = number(records(text("on%zu", ranks).s, "val_loss").at[0], "val_loss");
        CHECK(fabs(loss - number(records("cpu", "val_loss").at[0], "val_loss")) < 2 * BF16);
    }
    skip_if_left_out();
}

TEST(cuda_step_that_is_not_finite) {
    Run *run = bare_run(CUDA_MODEL);
    set_steady_weights(run->device, 8, false, 1);
    model_of(run)->w.embedding.data[66 * 64 + 20] = NAN;
    save_model(run, "model");
    int *tokens = random_ints(500, 66);
    tokens[CUDA_TOKENS + 5] = 66;
    put_shard("a.bin", tokens, 500, 2);
    REFUSED("step 2 is not finite|run/step-000001", CUDA_RUN "--no-shuffle --device cuda --out run %s",
            kernels_under_test().s);
    CHECK(records("run", "loss").count == 1 && !*find_damage("run/latest", true).s);
}

TEST(remedies_for_errors_of_nccl) {
    CHECK(strstr(nccl_remedy("Cuda failure 101 'invalid device ordinal'"), "--gpus-per-node"));
    CHECK(strstr(nccl_remedy("socket closed"), "NCCL_DEBUG=WARN"));
}
