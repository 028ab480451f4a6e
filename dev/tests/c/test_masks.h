// Sequences that are packed from several examples, of which only some tokens count.
#pragma once
#include "dev/tests/c/harness.h"
#include "dev/tests/c/small_models.h"

// Cuts each of a run's sequences into examples of up to `longest` tokens, and then some padding. About half of the
// tokens get NO_TARGET, and the last sequence has no target at all.
static inline Batch packed_batch(Run *run, size_t longest) {
    const size_t B = run->options.batch, T = run->options.seq_len;
    int *positions = take(B * T, sizeof *positions);
    int *lengths = take(B, sizeof *lengths);
    for (size_t b = 0; b < B; b++) {
        lengths[b] = (int)(b ? random_between(1, T) : T);
        for (size_t t = 0, position = 0, length = 0; t < T; t++, position++) {
            if (position == length) {
                position = 0;
                length = random_between(1, longest);
            }
            const bool is_padding = t >= (size_t)lengths[b];
            positions[b * T + t] = is_padding ? 0 : (int)position;
            if (is_padding) run->inputs[b * T + t] = 0;
            if (is_padding || b + 1 == B || random_between(0, 1)) run->targets[b * T + t] = NO_TARGET;
        }
    }
    Batch batch = sequences(run, 0, B);
    batch.positions = positions;
    batch.lengths = lengths;
    return batch;
}

// Returns a run whose model takes such batches.
static inline Run *masked_run(const char *flags) {
    Run *run = small_run(flags);
    Device plain = run->device;
    run->setup.plan.masked = true;
    run->device.model = model_create(&run->setup.plan);
    FOR_TENSORS(t, run->setup.plan.tensors)
        memcpy(state_of(run, WEIGHTS, t), element(plain.model, WEIGHTS, t, 0), t->size * sizeof(float));
    model_destroy(plain.model);
    return run;
}

TEST(packed_examples_equal_each_alone) {
    for (size_t i = 0; i < NUM_VARIANTS; i++) {
        const size_t T = i % 4 ? 11 : 3 * SPAN + 5;
        const Text flags =
            text("%s --aux-loss 0 --seq-len %zu --batch 3 %s", variant_flags(i), T, i % 2 ? "--recompute" : "");
        Run *packed = masked_run(flags.s);
        Run *alone = masked_run(flags.s);
        const Batch batch = packed_batch(packed, T / 2);
        Totals got = fresh_totals(packed);
        model_forward_and_loss(model_of(packed), batch, &got);
        model_backward(model_of(packed), batch);

        Totals want = fresh_totals(alone);
        for (size_t n = 0, end; n < 3 * T; n = end) {
            for (end = n + 1; end % T && batch.positions[end];) end++;
            if (n % T >= (size_t)batch.lengths[n / T]) continue;
            Batch one = sequences(alone, 0, 1);
            one.inputs = batch.inputs + n;
            one.targets = batch.targets + n;
            one.T = end - n;
            one.lengths = (int[]){(int)one.T};
            model_forward_and_loss(model_of(alone), one, &want);
            model_backward(model_of(alone), one);
        }
        want.aux_loss = got.aux_loss; // it is defined over a whole sequence
        check_same_totals(got, want, &packed->setup.plan.config, 1e-6);
        check_same_state(packed, alone, GRADIENTS, 1e-5);
    }
}

TEST(padding_stays_out_of_the_balancing_loss) {
    Run *padded = masked_run("--batch 1 --seq-len 9");
    Run *shorter = masked_run("--batch 1 --seq-len 9");
    Batch batch = sequences(padded, 0, 1);
    Batch cut = sequences(shorter, 0, 1);
    batch.positions = (int[]){0, 1, 2, 3, 4, 0, 0, 0, 0};
    batch.lengths = (int[]){5};
    for (size_t t = 5; t < 9; t++) padded->targets[t] = NO_TARGET;
    cut.T = 5;
    Totals got = fresh_totals(padded), want = fresh_totals(shorter);
    model_forward_and_loss(model_of(padded), batch, &got);
    model_backward(model_of(padded), batch);
    model_forward_and_loss(model_of(shorter), cut, &want);
    model_backward(model_of(shorter), cut);
    check_same_totals(got, want, &padded->setup.plan.config, 1e-6);
    check_same_state(padded, shorter, GRADIENTS, 2e-6);
}

TEST(the_head_skips_tokens_that_do_not_count) {
    Run *run = masked_run("");
    const Config *c = &run->setup.plan.config;
    for (size_t n = 0; n < 4 * 9; n += 3) run->targets[n] = NO_TARGET;
    Batch batch = sequences(run, 0, 4);
    batch.lengths = (int[]){9, 9, 9, 9};
    Totals totals = fresh_totals(run);
    const size_t before = gemm_flops;
    model_forward_and_loss(model_of(run), batch, &totals);
    model_backward(model_of(run), batch);
    const Work work = batch_work(batch);
    CHECK(work.targets == 24 && training_flops(c, work) == (double)(gemm_flops - before + 36 * attention_flops(c, 9)));
}
