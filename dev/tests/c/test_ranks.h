// Real ranks, under Open MPI's mpirun, against one process.
#pragma once
#include "dev/tests/c/harness.h"
#include "dev/tests/c/runs.h"
#include "dev/tests/c/small_models.h"

// Everything stays on this machine's loopback, and a hang is a failure. Open MPI itself leaks.
#define MPIRUN                                                                                                      \
    "env ASAN_OPTIONS=detect_leaks=0 mpirun --allow-run-as-root --oversubscribe --timeout 120 --mca pml ob1 --mca " \
    "oob_tcp_if_include lo "
#define ON(ranks, ...) \
    text(MPIRUN "--mca btl self,vader --bind-to none -np %d %s", (int)(ranks), COMMAND(__VA_ARGS__)).s

// mpirun adds its own lines to ours.
static void check_one_message(const char *command, const char *phrases) {
    Result r = shell(command);
    const char *message = strstr(r.err, "train_moe: ");
    if (!message || strstr(message + 1, "train_moe: "))
        fail("`%s` should give one message, but gave: %s", command, r.err);
    Text line = text("%.*s\n", (int)strcspn(message, "\n"), message);
    check_refusal((Result){.status = r.status, .out = r.out, .err = line.s}, command, phrases);
}

// ---------------------------------------------------------------------------------------------------------------------
// The same gradients and weights in every layout

// Makes every router avoid the experts from `allowed` on, through a channel that is large in every token.
// Attention must not see that channel. It would make all keys nearly equal, and then a query's gradient would be a
// small difference of large terms, which magnifies their rounding.
static void steer_routers(Run *run, size_t allowed) {
    size_t C = run->setup.plan.config.dim;
    FOR_TENSORS(t, run->setup.plan.tensors) {
        float *w = state_of(run, WEIGHTS, t);
        for (size_t i = 0; i < t->size; i++) {
            if (equal(t->name, "embedding") && i % C == 0) w[i] = 4;
            if (equal(t->name, "attn_norm") && i == 0) w[i] = 0;
            if (equal(t->name, "mlp_norm") && i == 0) w[i] = 1;
            if (t->init == DEPTH_SCALED) w[i] *= i / t->cols % C ? 0.3f : 0;
            if (equal(t->name, "router") && i % C == 0) w[i] = i / C < allowed ? 0.1f : -2;
            if (equal(t->name, "router_bias") && i >= allowed) w[i] = -1; // or a random bias could outweigh a low score
        }
    }
}

// Does that through the selection bias. The large channel would leave each gradient nearly of rank one, and Muon
// magnifies the small singular values, and so their rounding, up to 485 times.
static void bias_routers(Run *run, size_t allowed) {
    FOR_TENSORS(t, run->setup.plan.tensors)
        for (size_t e = allowed; equal(t->name, "router_bias") && e < t->size; e++) state_of(run, WEIGHTS, t)[e] = -10;
}

// A large epsilon keeps Adam from magnifying rounding, and from hiding a wrong scale.
#define LAYOUT_RUN                                                                                                     \
    "--init model --data a.bin --val-data a.bin --seq-len 7 --batch 12 --steps 3 --aux-loss 1 --z-loss 0.1 --lr 0.01 " \
    "--adam-eps 2e-3 --schedule constant --clip 0.05 --save-every 1 --keep 0 "

typedef struct {
    Run *first, *last; // with the raw gradients of step 1, and the weights after step 3
    StepReport steps[3];
    double max_loads[3];
    size_t seed;
} Reference;

static const char *optimizer_flags = ""; // a test may add these to its runs and to their reference

static Run *start_reference(size_t seed) {
    Run *run = bare_run(text(LAYOUT_RUN "--seed %zu %s", seed, optimizer_flags).s);
    checkpoint_load(run->device, &run->model.stored, "model", false);
    open_run_data(run);
    return run;
}

// One process, with the first order of the data in which no choice of expert is nearly tied.
static Reference reference_run(size_t allowed) {
    for (size_t seed = 1; seed < 20; seed++) {
        Reference r = {.first = start_reference(seed), .last = start_reference(seed), .seed = seed};
        load_batch(r.first->inputs, r.first->targets, &r.first->data.sources->loader, 0, 12);
        accumulate(r.first);
        float margin = INFINITY;
        for (size_t i = 0; i < 3; i++) {
            Run *run = r.last;
            load_batch(run->inputs, run->targets, &run->data.sources->loader, run->progress.position, 12);
            decoder_forward(model_of(run), sequences(run, 0, 12), NULL, true);
            margin = fminf(margin, routing_margin(run));
            r.steps[i] = train_step(run);
            r.max_loads[i] = max_load(run->load, &run->setup.plan.config, 12 * 7);
            CHECK(r.steps[i].grad_norm > 0.05); // so it was clipped
            for (size_t e = 0; e < moe_layers(&run->setup.plan.config) * run->setup.plan.config.experts; e++)
                CHECK(e % 12 < allowed || !run->load[e]);
        }
        if (margin > 1e-5f) return r;
    }
    fail("every seed has a near tie");
}

static void check_against(const Reference *r, const char *out) {
    Records steps = records(out, "loss");
    CHECK(steps.count == 3);
    for (size_t i = 0; i < 3; i++) {
        check_near("loss", number(steps.at[i], "loss"), r->steps[i].totals.loss / (12 * 7), 1e-6);
        check_near("aux_loss", number(steps.at[i], "aux_loss"), r->steps[i].totals.aux_loss / (12 * 7), 1e-6);
        check_near("z_loss", number(steps.at[i], "z_loss"), r->steps[i].totals.z_loss / (12 * 7), 1e-6);
        check_near("entropy", number(steps.at[i], "router_entropy"), r->steps[i].totals.entropy / (12 * 7), 1e-6);
        check_near("grad_norm", number(steps.at[i], "grad_norm"), r->steps[i].grad_norm, 1e-5);
        check_near("max_load", number(steps.at[i], "max_load"), r->max_loads[i], 1e-8);
    }
    // After one step Adam's first moment is the raw gradient, times 1 - beta1 and the clipping.
    Run *got = bare_run(text(LAYOUT_RUN "%s", optimizer_flags).s);
    read_state(got->device, ADAM_M, &got->model.stored, text("%s/step-000001/%s", out, state_files[ADAM_M]).s);
    FOR_TENSORS(t, got->setup.plan.tensors) {
        if (!has_state(t, ADAM_M)) continue;
        float *g = state_of(got, ADAM_M, t);
        for (size_t i = 0; i < t->size; i++) g[i] /= (float)(0.1 * 0.05 / (number(steps.at[0], "grad_norm") + 1e-6));
        check_close(text("%s: gradient of %s", out, name_of(t).s).s, g,
                    widen(state_of(r->first, GRADIENTS, t), t->size), t->size, 1e-5);
    }
    checkpoint_load(got->device, &got->model.stored, text("%s/step-000003", out).s, true);
    check_same_state(got, r->last, WEIGHTS, 1e-6);
}

static Reference prepare_layouts(const char *variant, size_t allowed) {
    succeed("rm -rf model on-*");
    Run *run = small_run(text("--experts 12 %s", variant).s);
    allowed = max_size(allowed, run->setup.plan.config.top_k);
    if (strstr(optimizer_flags, "muon")) bias_routers(run, allowed);
    else if (allowed < 12) steer_routers(run, allowed);
    save_model(run, "model");
    put_shard("a.bin", random_ints(7 * 20 + 4, 19), 7 * 20 + 4, 2);
    return reference_run(allowed);
}

// Each layout meets each family with and without --recompute and ragged micro-batches, over the three tests below.
static void check_layouts(size_t allowed) {
    static const int layouts[][2] = {{2, 1}, {2, 2}, {3, 3}, {4, 2}, {4, 4}};
    static const char *const extras[] = {"", "--recompute", "--micro-batch 2"};
    for (size_t family = 0; family < NUM_FAMILIES; family++) {
        Reference r = prepare_layouts(variant_flags(family), allowed);
        for (size_t i = 0; i < LENGTH(layouts); i++) {
            size_t ep = (size_t)layouts[i][1], N = 2 * 7; // a collapse must overflow a rank, and so take the ring
            CHECK(ep == 1 ||
                  exchange_capacity(&r.last->setup.plan.config, ep, N).rows < ep * N * r.last->setup.plan.config.top_k);
            Text out = text("on-%d-ep-%d-%s", layouts[i][0], layouts[i][1], families[family].name);
            succeed(ON(layouts[i][0], LAYOUT_RUN "--seed %zu --ep %d %s --out %s", r.seed, layouts[i][1],
                       extras[(family + i + allowed) % 3], out.s));
            check_against(&r, out.s);
        }
    }
}

TEST(layouts) { check_layouts(12); }
TEST(layouts_with_an_idle_rank) { check_layouts(8); }
TEST(layouts_under_collapse) { check_layouts(1); } // every token goes to the first K experts, and so to one rank

TEST(dense_model_on_three_ranks) {
    Reference r = prepare_layouts(variant_flags(DENSE_VARIANT), 12);
    succeed(ON(3, LAYOUT_RUN "--seed %zu --out on-3", r.seed));
    check_against(&r, "on-3");
}

TEST(mixes_of_switches_on_four_ranks) {
    for (size_t variant = MIXED_VARIANT; variant < NUM_VARIANTS; variant++) {
        Reference r = prepare_layouts(variant_flags(variant), 12);
        succeed(ON(4, LAYOUT_RUN "--seed %zu --ep 2 --out on-4", r.seed));
        check_against(&r, "on-4");
    }
}

// The shards' edges cut matrices of attention in every layout, and those of experts wherever they have replicas. The
// first variant leaves a rank idle under --ep 4.
TEST(muon_and_balance_over_the_batch_in_every_layout) {
    static const int layouts[][2] = {{2, 1}, {2, 2}, {3, 1}, {4, 2}, {4, 4}};
    static const size_t variants[] = {MIXED_VARIANT, MIXED_LATENT_VARIANT};
    optimizer_flags = "--optimizer muon --momentum 0.9 --balance-scope batch";
    for (size_t v = 0; v < LENGTH(variants); v++) {
        Reference r = prepare_layouts(variant_flags(variants[v]), variants[v] == MIXED_VARIANT ? 9 : 12);
        for (size_t i = 0; i < LENGTH(layouts); i++) {
            const Text out = text("on-%d-ep-%d", layouts[i][0], layouts[i][1]);
            succeed(ON(layouts[i][0], LAYOUT_RUN "%s --seed %zu --ep %d %s --out %s", optimizer_flags, r.seed,
                       layouts[i][1], (i + v) % 2 ? "--recompute" : "", out.s));
            check_against(&r, out.s);
        }
        succeed("rm -r on-4-ep-2/step-00000[23]");
        succeed(ON(3, "--out on-4-ep-2 --resume"));
        check_against(&r, "on-4-ep-2");
    }
}

// Each rank reads only its own experts' slices of the dense MLP.
TEST(fine_upcycling_on_ranks) {
    save_model(small_run("--experts 0 --dense-dim 20"), "dense");
    const char *flags = "--init dense --experts 12 --expert-dim 4 --shared-experts 1 --steps 0 --seq-len 8";
    TRAIN("%s --out alone", flags);
    succeed(ON(3, "%s --ep 3 --out on-3", flags));
    CHECK(same_files("alone/latest/" WEIGHTS_FILE, "on-3/latest/" WEIGHTS_FILE));
}

TEST(ranks_over_tcp) {
    Reference r = prepare_layouts(variant_flags(family_named("glm4_moe")), 12);
    succeed(text(MPIRUN "--mca btl self,tcp --mca btl_tcp_if_include lo -np 4 %s",
                 COMMAND(LAYOUT_RUN "--seed %zu --ep 2 --out on-tcp", r.seed))
                .s);
    check_against(&r, "on-tcp");
}

// ---------------------------------------------------------------------------------------------------------------------
// Checkpoints, evaluation and sampling

TEST(resume_in_another_layout) {
    Reference r = prepare_layouts(variant_flags(family_named("glm4_moe")), 12);
    succeed(ON(2, LAYOUT_RUN "--seed %zu --ep 2 --out on-whole", r.seed));
    succeed("for n in 1 2 3 4; do cp -RP on-whole on-$n; rm -r on-$n/step-00000[23]; done");
    CHECK(strstr(TRAIN("--out on-1 --resume").out, "--ep from 2 to 1"));
    succeed(ON(2, "--out on-2 --resume"));
    succeed(ON(3, "--out on-3 --resume --ep 3"));
    CHECK(strstr(succeed(ON(4, "--out on-4 --resume")).out, "each with 6 of the 12 experts"));
    check_same_run("on-whole", "on-2");
    for (int ranks = 1; ranks <= 4; ranks++) check_against(&r, text("on-%d", ranks).s);
}

// Large enough that messages are not small, and that a shard is reduced in several chunks.
TEST(fresh_weights_and_traffic) {
    const char *flags = "--family deepseek_moe --layers 2 --dim 64 --vocab 40000 --experts 12 --top-k 3 --seq-len 64 "
                        "--batch 12 --steps 2 --warmup 0 --data a.bin --eval-every 0 --lr 0";
    put_shard("a.bin", random_ints(2000, 40000), 2000, 2);
    TRAIN("%s --out one", flags);
    for (int ep = 1; ep <= 4; ep *= 2) {
        const char *out = succeed(ON(4, "%s --ep %d --profile --out ep%d", flags, ep, ep)).out;
        CHECK(same_files("one/latest/model.safetensors", text("ep%d/latest/model.safetensors", ep).s));
        const Json *one = records("one", "loss").at[1];
        const Json *four = records(text("ep%d", ep).s, "loss").at[1];
        check_near("grad_norm", number(four, "grad_norm"), number(one, "grad_norm"), 1e-5);
        check_near("mfu", number(four, "mfu"), number(four, "tflops") / 4, 1e-6);
        CHECK(number(four, "comm_ms") > 0 && number(four, "tokens") == 2 * 12 * 64);

        // ZeRO's bytes are exact, but for a few of counts and sums. The all-to-all's are those of an even router.
        const Json *plan = parse(TRAIN("%s --dry-run --device cpu --gpus 4 --ep %d", flags, ep).out);
        double sent = strtod(strstr(out, "which sent ") + strlen("which sent "), NULL);
        CHECK(fabs(sent - number(plan, "exchanged_bytes_per_step")) <
              1000 + 0.2 * number(plan, "all_to_all_bytes_per_step"));
    }
}

TEST(evaluation_and_sampling_over_ranks) {
    TRAIN(TINY "--family glm4_moe --experts 6 --steps 30 --out run");
    succeed("seq 25 > a.txt"); // eight sequences and a bit, so that the last rounds leave ranks without any
    const char *flags =
        "--init run --steps 0 --val-data a.txt --micro-batch 1 --sample-tokens 20 --prompt 'a prompt, '";
    const char *one = strstr(TRAIN("%s --out one", flags).out, "validation");
    const char *sample = strstr(one, "a prompt, ");
    for (int ranks = 3; ranks <= 4; ranks++) {
        const char *out = succeed(ON(ranks, "%s --ep %d --out on%d", flags, 6 - ranks, ranks)).out;
        CHECK(equal(strstr(out, "a prompt, "), sample) && !strstr(strstr(out, "validation") + 1, "validation"));
        Text folder = text("on%d", ranks);
        check_near("val_loss", number(records(folder.s, "val_loss").at[0], "val_loss"),
                   number(records("one", "val_loss").at[0], "val_loss"), 1e-6);
        CHECK(equal(strstr(contents(text("%s/log.jsonl", folder.s).s).at, "\"load\""),
                    strstr(contents("one/log.jsonl").at, "\"load\"")));
    }
}

TEST(ranks_share_the_tokenized_text_and_an_upcycled_model) {
    succeed("seq 400 | sed 's/.*/{\"text\": \"&\"}/' > a.jsonl");
    TRAIN(TINY "--experts 0 --data a.jsonl --out dense");
    const char *flags = "--init dense --experts 4 --data a.jsonl --batch 4 --steps 2 --eval-tokens 40";
    TRAIN("%s --out one", flags);
    succeed(ON(2, "%s --ep 2 --out two", flags));
    check_near("loss", number(records("two", "loss").at[1], "loss"), number(records("one", "loss").at[1], "loss"),
               1e-5);
    succeed("echo '{' >> a.jsonl");
    check_one_message(ON(2, "%s --out three", flags), "a.jsonl: line 401");
}

TEST(threads_and_binding) {
    size_t cores = usable_cores().count;
    size_t quota = threads_within(cgroup_millicpus(""), cores);
    size_t threads = *THREADS_NOTE ? 1 : max_size(min_size(cores / 2, ceil_div(quota, 2)), 1);
    const char *out = succeed(text("env -u OMP_NUM_THREADS %s", ON(2, TINY)).s).out;
    CHECK(strstr(out, text(", %zu thread%s a rank", threads, threads > 1 ? "s" : "").s) &&
          strstr(out, "2 on 1 machine,"));
    if (usable_cores().bound_to_one || cores == 1) return;
    CHECK(!strstr(out, "warning"));
    CHECK(strstr(succeed(text(MPIRUN "--bind-to hwthread -np 1 %s", COMMAND(TINY)).s).out, "bound a rank to one core"));
}

// ---------------------------------------------------------------------------------------------------------------------
// Faults

// Two ranks, of which the second has further flags, or `options` for mpirun.
static Text unequal_ranks(const char *flags, const char *more, const char *options) {
    return text("%s : -np 1 %s %s", ON(1, "%s", flags), options, COMMAND("%s %s", flags, more));
}

TEST(ranks_that_disagree) {
    succeed("seq 100 > a.txt; cp a.txt copy.txt; seq 100 | tr 1 2 > b.txt; mkdir elsewhere; cp a.txt elsewhere");
    check_one_message(ON(4, TINY "--lr fast"), "--lr");
    check_one_message(ON(3, TINY), "3 ranks|--batch 6");
    check_one_message(unequal_ranks(TINY, "--seed 2", "").s, "rank 1|--seed|same flags");
    check_one_message(unequal_ranks(TINY "--data a.txt", "--data b.txt", "").s, "rank 1|--data|same files");
    check_one_message(unequal_ranks(TINY "--data a.txt", "--data none.txt", "").s, "rank 1|none.txt");
    CHECK(!exists("runs"));
    check_one_message(unequal_ranks(TINY "--data a.txt --out run", "", "-wdir elsewhere").s, "rank 1|--out|share");
    succeed(unequal_ranks(TINY "--data a.txt --out done", "--data copy.txt", "").s);
    check_one_message(unequal_ranks("--out done --resume --steps 6", "--batch 16", "").s, "rank 1|--batch|same flags");
    CHECK(strstr(succeed(ON(3, "--out done --resume")).out, "has finished"));
    succeed("cp -RP done elsewhere");
    check_one_message(unequal_ranks("--out done --resume --steps 6", "", "-wdir elsewhere").s, "rank 1|--out|share");
    TRAIN(TINY "--steps 0 --out model --seed 1");
    TRAIN(TINY "--steps 0 --out elsewhere/model --seed 2");
    check_one_message(unequal_ranks("--init model/latest --steps 0", "", "-wdir elsewhere").s,
                      "rank 1|model.safetensors|same files");
    edit_file("elsewhere/model/latest/config.json", "1e-06", "1e-05");
    check_one_message(unequal_ranks("--init model/latest --steps 0", "", "-wdir elsewhere").s,
                      "rank 1|config.json|same files");
    CHECK(equal(succeed(ON(2, "--version")).out, "train_moe " VERSION "\n"));
}

// Token 18 comes once, in rank 1's part of step 3.
TEST(nan_or_bad_token_on_one_rank) {
    Run *run = small_run("--experts 4");
    model_of(run)->w.embedding.data[18 * 12] = NAN;
    save_model(run, "model");
    size_t count = 3000000, place = (2 * 4 + 3) * 400 + 5; // past the first stretch that the check at start samples
    int *tokens = take(count, sizeof *tokens);
    const char *flags =
        "--init model --data a.bin --no-shuffle --seq-len 400 --batch 4 --steps 5 --save-every 2 --eval-every 0 --ep 2";
    for (tokens[place] = 18; tokens[place] < 20; tokens[place]++) {
        succeed("rm -rf run");
        put_shard("a.bin", tokens, count, 2);
        check_one_message(ON(2, "%s --out run", flags),
                          tokens[place] == 18 ? "step 3 is not finite|run/step-000002" : "rank 1|a.bin|id 19");
        CHECK(records("run", "loss").count == 2 && !*find_damage("run/latest", true).s);
    }
}

// The id is in rank 0's part of step 4, then in rank 1's, and then in the validation data.
TEST(bad_token_on_one_rank_saves_all) {
    put_shard_with_a_bad_id("a.bin", SIZE_MAX);
    succeed(ON(2, LONG_SHARD_RUN "--ep 2 --steps 3 --out whole"));
    static const size_t places[] = {(3 * 4 + 1) * 400 + 5, (3 * 4 + 3) * 400 + 5, LONG_SHARD_TOKENS - 1000};
    for (size_t i = 0; i < LENGTH(places); i++) {
        put_shard_with_a_bad_id("a.bin", places[i]);
        check_one_message(ON(2, LONG_SHARD_RUN "--ep 2 --eval-every 3 --out run%zu", i), "a.bin|id 99|step-000003");
        check_same_run("whole", text("run%zu", i).s);
    }
}

// Starts two ranks that run for ever, and returns the second one's process once a step is in the log.
static pid_t start_endless(pid_t *launcher, const char *flags) {
    put_text("rank.sh",
             text("echo $$ > pid.$OMPI_COMM_WORLD_RANK; exec %s", COMMAND(ENDLESS "--ep 2 --out run %s", flags)).s);
    *launcher = start_shell("exec " MPIRUN "--mca btl self,vader -np 2 sh rank.sh");
    wait_for_a_step("run");
    return (pid_t)strtol(contents("pid.1").at, NULL, 10);
}

static void check_resumes_exactly(void) {
    size_t steps = records("run", "loss").count + 2;
    succeed(ON(2, "--out run --resume --steps %zu", steps));
    succeed(ON(2, ENDLESS "--ep 2 --steps %zu --out whole", steps));
    check_same_run("whole", "run");
}

TEST(signal_to_one_rank_saves_all) {
    pid_t launcher;
    kill(start_endless(&launcher, ""), SIGTERM);
    Result r = finish_shell(launcher);
    CHECK(r.status == 75 && strstr(r.out, "mpirun --bind-to none -np 2") &&
          is_folder(checkpoint_path("run", records("run", "loss").count).s));
    check_resumes_exactly();
}

TEST(signal_to_the_launcher_saves_all) {
    pid_t launcher;
    start_endless(&launcher, "");
    kill(launcher, SIGUSR1);
    const Result r = finish_shell(launcher);
    CHECK(r.status == 75 && is_folder(checkpoint_path("run", records("run", "loss").count).s));
    CHECK(strstr(r.out, "to save and stop, send SIGUSR1 to mpirun"));
}

// mpirun stops reading the ranks' output a second before it signals them, and short steps fill its buffer by then.
// The delay before its kill is raised, so that a busy machine has time to save.
TEST(ctrl_c_to_the_launcher_saves_all) {
    CHECK(setenv("OMPI_MCA_odls_base_sigkill_timeout", "3", true) == 0);
    pid_t launcher;
    start_endless(&launcher, "--batch 2");
    kill(launcher, SIGINT);
    finish_shell(launcher);
    CHECK(exists("run/latest") && !*find_damage("run/latest", true).s);
}

// It is killed when a save is seen to be under way.
TEST(killed_rank_leaves_a_whole_checkpoint) {
    pid_t launcher, rank = start_endless(&launcher, "--save-every 1");
    for (bool saving = false; !saving;) {
        Steps partial = list_checkpoints("run", ".partial");
        saving = partial.count && partial.at[0] > 2;
        free(partial.at);
    }
    kill(rank, SIGKILL);
    CHECK(finish_shell(launcher).status != 0 && !*find_damage("run/latest", true).s);
    check_resumes_exactly();
}

TEST(failed_write_on_one_rank) {
    succeed(ON(2, TINY "--ep 2 --keep 1 --out run"));
    put_text("rank.sh",
             text("[ $OMPI_COMM_WORLD_RANK = 0 ] || ulimit -f 20; exec %s", COMMAND("--out run --resume --steps 4")).s);
    check_one_message(MPIRUN "--mca btl self,tcp --mca btl_tcp_if_include lo -np 2 sh rank.sh", "rank 1|cannot write");
    CHECK(!exists("run/step-000004") && !*find_damage("run/latest", true).s);
}
