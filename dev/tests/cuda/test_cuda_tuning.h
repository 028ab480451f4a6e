// Masks, frozen parts, adapters and the KV cache on GPUs, against the CPU model. Every run of the trainer also makes
// the check at start, which compares raw gradients and updates with the run's own masks, frozen parts and adapters.
#pragma once
#include "dev/tests/c/test_tuning.h"
#include "dev/tests/cuda/test_cuda_kernels.h"
#include "dev/tests/cuda/test_cuda_runs.h"

// Returns a model on the card with the run's plan, whose routing is steady. The run's own model gets the same weights.
static Device twin_on_card(Run *run) {
    Plan *plan = take(1, sizeof *plan);
    *plan = run->setup.plan;
    take_fastest_tilings(&plan->kernels, testing_wgmma() ? GEMM_WGMMA : GEMM_MMA, &(ExpertTimes){0});
    const Backend *backend = &cuda_model()->backend;
    const Device gpu = {.backend = backend, .plan = plan, .model = backend->create(plan)};
    set_steady_weights(gpu, 8, true, 1);
    set_steady_weights(run->device, 8, true, 1);
    return gpu;
}

// The first variant has more tokens in its cache than the kernel for one query has warps.
TEST(cuda_cached_logits_equal_uncached_ones) {
    open_card();
    for (size_t variant = 0; variant < NUM_VARIANTS; variant++) {
        const size_t V = 67, T = variant ? 4 : 20;
        Run *run = bare_run(text(CUDA_MODEL "%s --seq-len %zu --batch 1 --steps 0", cuda_variant_flags(variant), T).s);
        const Device gpu = twin_on_card(run);
        const int *tokens = random_ints(T, V);
        const Batch whole = {.inputs = tokens, .B = 1, .T = T};
        float *cached = nans(V), *uncached = nans(V), *want = nans(V);
        gpu.backend->allocate_cache(gpu.model, T);
        for (size_t past = 0, count = T - 2; count <= T; past = count++) {
            const Batch next = {.inputs = tokens + past, .B = 1, .T = count - past, .past = past};
            gpu.backend->next_token_logits(gpu.model, next, cached);
        }
        gpu.backend->next_token_logits(gpu.model, whole, uncached);
        model_allocate_cache(model_of(run), T);
        model_next_token_logits(model_of(run), whole, want);
        check_like(text("%s: cached logits", cuda_variant_flags(variant)).s, cached, uncached, V, 4 * BF16);
        check_like(text("%s: logits", cuda_variant_flags(variant)).s, cached, want, V, 8 * BF16);
        gpu.backend->destroy(gpu.model);
    }
}

// The step before leaves gradients behind, which this one has no product to overwrite the head's with.
TEST(cuda_step_without_a_target) {
    open_card();
    Run *run = bare_run(CUDA_MODEL "--doc-mask --seq-len 16 --batch 2 --aux-loss 0 --z-loss 0");
    const Device gpu = twin_on_card(run);
    take_preparatory_step(gpu, false);
    const Batch batch = {.inputs = (int[]){5, 6, 7, 0, 0, 0},
                         .targets = (int[]){NO_TARGET, NO_TARGET, NO_TARGET, NO_TARGET, NO_TARGET, NO_TARGET},
                         .B = 2,
                         .T = 3,
                         .train = true,
                         .token_weight = 1,
                         .router_weight = 1,
                         .last = true,
                         .positions = (int[]){0, 1, 0, 0, 0, 0},
                         .lengths = (int[]){3, 0}};
    Totals totals = fresh_totals(run);
    gpu.backend->forward_and_loss(gpu.model, batch, &totals);
    gpu.backend->backward(gpu.model, batch);
    CHECK(gpu.backend->reduce_gradients(gpu.model) == 0 && totals.loss == 0 && isfinite(totals.aux_loss));
    size_t rows = 0;
    for (size_t i = 0; i < 2 * 8; i++) rows += totals.load[i];
    CHECK(rows == 2 * 3 * 2); // layers, tokens and choices
    gpu.backend->destroy(gpu.model);
}

// Short examples, of which the first two tokens do not count.
static void put_examples_of_ids(const char *path) {
    FILE *f = fopen(path, "w");
    CHECK(f);
    for (size_t line = 0; line < 40; line++) {
        Text rest = text("%s", "");
        for (size_t i = random_between(1, 9); i > 0; i--) rest = text("%s, %zu", rest.s, random_between(0, 66));
        fprintf(f, "{\"input_ids\": [1, %zu%s], \"labels\": [-100, -100%s]}\n", line, rest.s, rest.s);
    }
    CHECK(fclose(f) == 0);
}

#define TUNING_RUN                                                                                                 \
    "--data a.jsonl --val-data a.jsonl --eval-tokens 40 --seq-len 16 --batch 4 --steps 2 --aux-loss 1 --lr 0.003 " \
    "--adam-eps 0.01 --schedule constant --warmup 0 --save-every 1 --keep 0 --sample-tokens 0 "

// Returns how a run has changed the weights that it started with.
static float *changes_by(const char *out, const char *base, const char *tuning) {
    const Run *before = loaded_run(text("--init %s %s", base, tuning).s);
    const Run *after = loaded_run(text("--init %s %s", out, tuning).s);
    return changes_since(all_of(before, WEIGHTS), after);
}

static double validation_loss_of(const char *out) { return number(records(out, "val_loss").at[0], "val_loss"); }

// Tunes a model on packed examples, on the CPU and on GPUs. The folder "rounded" has that model in bf16. With a
// `spread` of 1, --ep 2 goes round the ring.
static void check_tuning(size_t variant, size_t spread, const char *base, const char *tuning, size_t ranks,
                         const char *extra) {
    succeed("rm -rf model rounded on-*");
    setenv("GPUSIM_GPUS", "2", true);
    Run *run = bare_run(text(CUDA_MODEL "%s --vocab 257", cuda_variant_flags(variant)).s);
    set_steady_weights(run->device, spread, false, 1);
    save_model(run, "model");
    put_examples_of_ids("a.jsonl");
    TRAIN("--init model --steps 0 --no-save --sample-tokens 0 --export rounded");
    TRAIN(TUNING_RUN "--init model %s --out on-cpu", tuning);
    TRAIN(TUNING_RUN "--init rounded %s --out on-rounded", tuning);
    on_gpus(ranks,
            text(TUNING_RUN "--init %s %s %s --attention mma --out on-gpu --export on-export", base, tuning, extra).s);
    skip_if_left_out();

    const Records got = records("on-gpu", "loss");
    const char *on_cpu = equal(base, "model") ? "on-cpu" : "on-rounded";
    const Records want = records(on_cpu, "loss");
    CHECK(got.count == 2);
    for (size_t i = 0; i < got.count; i++) {
        check_near("loss", number(got.at[i], "loss"), number(want.at[i], "loss"), BF16 / 2);
        check_near("aux_loss", number(got.at[i], "aux_loss"), number(want.at[i], "aux_loss"), BF16 / 2);
        check_near("grad_norm", number(got.at[i], "grad_norm"), number(want.at[i], "grad_norm"), 2 * BF16);
        check_near("max_load", number(got.at[i], "max_load"), number(want.at[i], "max_load"), 1e-8);
    }
    check_near("val_loss", validation_loss_of("on-gpu"), validation_loss_of(on_cpu), BF16 / 2);

    // A frozen tensor's change is 0 on the CPU, and then no error is allowed.
    check_tensors("update", loaded_run(text("--init model %s", tuning).s), changes_by("on-gpu", base, tuning),
                  changes_by("on-rounded", "rounded", tuning), changes_by("on-cpu", "model", tuning));
    TRAIN("--init on-gpu --steps 0 --no-save --sample-tokens 0 --export on-cpu-export");
    CHECK(same_files("on-export/" WEIGHTS_FILE, "on-cpu-export/" WEIGHTS_FILE));
}

TEST(cuda_freeze) {
    check_tuning(MIXED_LATENT_VARIANT, 8, "model", "--freeze embedding,attention,router,experts,head", 1,
                 "--gemm cublas --micro-batch 3");
}

TEST(cuda_lora) {
    check_tuning(family_named("granitemoe"), 8, "rounded", "--lora 8 --lora-alpha 12", 1, "--micro-batch 3");
    succeed("cp -RP on-gpu on-resumed; rm -r on-resumed/step-000002");
    on_gpus(1, "--out on-resumed --resume --attention mma --recompute --export on-later");
    CHECK(same_files("on-gpu/latest/" ADAPTER_FILE, "on-resumed/latest/" ADAPTER_FILE));

    // A model in bf16 that is only run has every part frozen.
    on_gpus(1, TUNING_RUN "--init on-export --steps 0 --sample-tokens 2 --out on-merged");
    check_near("the export's loss", validation_loss_of("on-merged"), validation_loss_of("on-gpu"), BF16);
    REFUSED("multiple of 8, not 4|--lora 8", TUNING_RUN "--init model --lora 4 --device cuda");
    REFUSED("--attention cudnn|each document|--attention mma",
            TUNING_RUN "--init model --device cuda --attention cudnn");
}

// cuBLAS runs all the adapters of a dense model, so they may have any rank.
TEST(cuda_lora_of_a_dense_model) { check_tuning(DENSE_VARIANT, 8, "rounded", "--lora 3", 1, ""); }

TEST(cuda_lora_on_ranks) {
    check_tuning(family_named("deepseek_v3"), 1, "model", "--lora 8", 2, "--ep 2 --recompute --micro-batch 1");
}
