// Muon, balancing over the batch, questions and traces on GPUs, against the CPU model. The check at start also compares
// Muon's update, tensor by tensor, in each run's own layout.
#pragma once
#include "dev/tests/c/test_evaluations.h"
#include "dev/tests/cuda/test_cuda_runs.h"

// Two ranks cut some matrices in two, and take a step in two micro-batches each.
static void check_muon_and_batch_balance(size_t ranks, const char *layout) {
    prepare_case(family_named("glm4_moe"), 8);
    const char *flags = CUDA_RUN "--optimizer muon --balance-scope batch --steps 2 --lr 0.001";
    TRAIN("%s --micro-batch 4 --no-shuffle --out on-cpu", flags);
    on_gpus(ranks, text("%s --micro-batch %zu --no-shuffle %s --out on-gpu", flags, 4 / ranks, layout).s);
    skip_if_left_out();
    const Records got = records("on-gpu", "loss"), want = records("on-cpu", "loss");
    CHECK(got.count == 2);
    static const char *const keys[] = {"loss", "aux_loss", "router_entropy"};
    for (size_t i = 0; i < got.count; i++)
        for (size_t k = 0; k < LENGTH(keys); k++)
            check_near(keys[k], number(got.at[i], keys[k]), number(want.at[i], keys[k]), BF16);

    succeed("cp -RP on-gpu on-resumed; rm -r on-resumed/step-000002");
    on_gpus(ranks, "--out on-resumed --resume");
    check_same_run("on-gpu", "on-resumed");
}

TEST(cuda_muon) { check_muon_and_batch_balance(1, ""); }
TEST(cuda_muon_on_ranks) { check_muon_and_batch_balance(2, "--ep 2 --recompute"); }

TEST(cuda_questions_and_trace) {
    setenv("GPUSIM_GPUS", "2", true);
    put_counting_questions();
    TRAIN(CUDA_MODEL "--vocab 257 " COUNTING "--eval-tokens 40 --eval-choices q.jsonl --out run --trace cpu.jsonl");
    const Records want = lines_of_trace("cpu.jsonl");
    for (size_t ranks = 1; ranks <= 2; ranks++) {
        const Text flags = text("--out run --resume --steps %zu --lr 0 --ep %zu --trace gpu.jsonl", 80 + ranks, ranks);
        if (!on_gpus(ranks, flags.s)) continue;
        check_counting_answers("run");
        CHECK(churn_at(last_evaluation("run"), 0) < 0.1); // rounding may turn a close choice
        const Records got = lines_of_trace("gpu.jsonl");
        CHECK(got.count == want.count && fabs(mean_loss_of_trace(got) - mean_loss_of_trace(want)) < 2 * BF16);
        check_near("the loss", mean_loss_of_trace(got), number(last_evaluation("run"), "val_loss"), 1e-5);
    }
    skip_if_left_out();
}
