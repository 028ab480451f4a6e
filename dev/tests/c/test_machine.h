// A machine that is shared: how threads wait, the limits of control groups, subnormals and the peak.
#pragma once
#include "dev/tests/c/harness.h"
#include "dev/tests/c/small_models.h"

// ---------------------------------------------------------------------------------------------------------------------
// Threads

#if defined(_OPENMP) && (defined(KMP_VERSION_MAJOR) || defined(__linux__))
// The runtime itself reports its settings, as NAME='VALUE' or NAME = 'VALUE'.
static long reported_spin(const char *program, const char *variables, const char *name) {
    Result r = shell(text("env -u OMP_WAIT_POLICY -u GOMP_SPINCOUNT -u KMP_BLOCKTIME -u KMP_LIBRARY "
                          "OMP_DISPLAY_ENV=verbose %s %s",
                          variables, program)
                         .s);
    const char *line = strstr(r.err, name);
    if (r.status || !line) fail("`%s` exited with %d, and should report %s: %s", program, r.status, name, r.err);
    return strtol(strchr(line, '\'') + 1, NULL, 10);
}

TEST(threads_spin_briefly_unless_the_user_says_otherwise) {
    put_text("a.txt", "to be or not to be");
    Text programs[] = {text("%s", COMMAND(TINY "--dry-run")),
                       text("%s train --vocab 258 --out $$.json a.txt", tokenizer_program.s)};
    for (const Text *p = programs; p < programs + LENGTH(programs); p++) {
#ifdef KMP_VERSION_MAJOR
        CHECK(reported_spin(p->s, "", "KMP_BLOCKTIME") == 0);
        CHECK(reported_spin(p->s, "KMP_BLOCKTIME=7", "KMP_BLOCKTIME") == 7);
        CHECK(reported_spin(p->s, "KMP_LIBRARY=turnaround", "KMP_BLOCKTIME") >= 200);
        CHECK(reported_spin(p->s, "OMP_WAIT_POLICY=active", "KMP_BLOCKTIME") >= 200);
#else
        CHECK(reported_spin(p->s, "", "GOMP_SPINCOUNT") == 1000);
        CHECK(reported_spin(p->s, "GOMP_SPINCOUNT=7", "GOMP_SPINCOUNT") == 7);
        CHECK(reported_spin(p->s, "OMP_WAIT_POLICY=passive", "GOMP_SPINCOUNT") == 0);
        CHECK(reported_spin(p->s, "OMP_WAIT_POLICY=active", "GOMP_SPINCOUNT") > 1000000);
#endif
    }
}
#endif

TEST(variables_are_found_by_their_whole_name) {
    CHECK(setenv("MOE_TEST_AB", "long=er", true) == 0);
    CHECK(!getenv("MOE_TEST_A") && !getenv("MOE_TEST_ABC"));
    CHECK(setenv("MOE_TEST_A", "", true) == 0);
    CHECK(equal(environment("MOE_TEST_A", "empty"), "empty") && equal(environment("MOE_TEST_AB", ""), "long=er"));
}

// OpenMP binds the main thread to one core before the trainer looks at what it may use.
TEST(bound_threads_keep_all_cores) {
    Text devices[2];
    for (size_t bound = 0; bound < 2; bound++) {
        Result r = shell(text("env -u OMP_NUM_THREADS OMP_PROC_BIND=%s %s", bound ? "true" : "false", COMMAND(TINY)).s);
        const char *line = strstr(r.out, "device ");
        CHECK(r.status == 0 && line);
        devices[bound] = text("%.*s", (int)strcspn(line, "\n"), line);
    }
    CHECK(equal(devices[0].s, devices[1].s));
}

// ---------------------------------------------------------------------------------------------------------------------
// Control groups, as files under a mock root

static void put_under(const char *root, const char *folder, const char *file, const char *content) {
    make_folders(text("%s/%s", root, folder).s);
    put_text(text("%s/%s/%s", root, folder, file).s, content);
}

static void put_in_group(const char *root, const char *group, const char *file, const char *content) {
    put_under(root, text("sys/fs/cgroup/%s", group).s, file, content);
}

static RankInfo rank_in(const char *root, const char *groups) {
    put_under(root, "proc/self", "cgroup", groups);
    return (RankInfo){.cores = {.bits = {UINT64_MAX}, .count = 64},
                      .memory = cgroup_memory(root),
                      .millicpus = cgroup_millicpus(root)};
}

static void check_alone(RankInfo rank, size_t threads, size_t bytes) {
    CHECK(threads_of_rank(&rank, 1, 0) == threads && threads_within(rank.millicpus, rank.cores.count) == threads);
    CHECK(memory_per_rank(&rank, 1) == bytes);
}

TEST(cgroups_of_version_2) {
    CHECK(cgroup_memory("nothing").count == 0 && cgroup_millicpus("nothing").count == 0);
    put_in_group("docker", ".", "cpu.max", "max 100000\n");
    put_in_group("docker", ".", "memory.max", "max\n");
    check_alone(rank_in("docker", "0::/\n"), 64, SIZE_MAX);
    put_in_group("docker", ".", "cpu.max", "75000 50000\n");
    put_in_group("docker", ".", "memory.max", "5000\n");
    check_alone(rank_in("docker", "0::/\n"), 2, 5000);
    check_alone(rank_in("docker", "0::/../elsewhere\n"), 2, 5000);
    put_in_group("docker", ".", "cpu.max", "1000 100000\n");
    check_alone(rank_in("docker", "0::/\n"), 1, 5000);
    put_in_group("docker", ".", "cpu.max", "10000000 100000\n");
    check_alone(rank_in("docker", "0::/\n"), 64, 5000);

    // Each task's own limits are the tightest, until all three share the job's.
    put_in_group("slurm", "job:7", "cpu.max", "600000 100000\n");
    put_in_group("slurm", "job:7", "memory.max", "9000\n");
    put_in_group("slurm", "job:7/step", "memory.max", "max\n");
    RankInfo tasks[3];
    for (size_t i = 0; i < LENGTH(tasks); i++) {
        Text group = text("job:7/step/task_%zu", i);
        put_in_group("slurm", group.s, "cpu.max", "400000 100000\n");
        put_in_group("slurm", group.s, "memory.max", "4000\n");
        tasks[i] = rank_in("slurm", text("0::/%s\n", group.s).s);
        check_alone(tasks[i], 4, 4000);
    }
    CHECK(threads_of_rank(tasks, 2, 1) == 3 && memory_per_rank(tasks, 2) == 4000);
    CHECK(threads_of_rank(tasks, 3, 1) == 2 && memory_per_rank(tasks, 3) == 3000);
    tasks[2].host = 1;
    CHECK(threads_of_rank(tasks, 3, 2) == 4 && memory_per_rank(tasks, 3) == 4000);
}

TEST(cgroups_of_version_1) {
    const char *unlimited = "9223372036854771712\n";
    const char *groups = "5:cpuset:/other\n4:memory:/slurm/job_7/step_0\n3:cpuacct,cpu:/slurm/job_7\n0::/\n";
    put_in_group("slurm", "memory", "memory.limit_in_bytes", unlimited);
    put_in_group("slurm", "memory/slurm/job_7/step_0", "memory.limit_in_bytes", unlimited);
    put_in_group("slurm", "memory/slurm/job_8", "memory.limit_in_bytes", "10\n");
    put_in_group("slurm", "cpu/slurm/job_7", "cpu.cfs_quota_us", "-1\n");
    put_in_group("slurm", "cpu/slurm/job_7", "cpu.cfs_period_us", "100000\n");
    check_alone(rank_in("slurm", groups), 64, SIZE_MAX);
    put_in_group("slurm", "memory/slurm/job_7", "memory.limit_in_bytes", "7000\n");
    put_in_group("slurm", "cpu/slurm", "cpu.cfs_quota_us", "300000\n");
    put_in_group("slurm", "cpu/slurm", "cpu.cfs_period_us", "100000\n");
    check_alone(rank_in("slurm", groups), 3, 7000);

    // Docker mounts the container's own group as the top, but names it by the host's path.
    put_in_group("docker", "cpu", "cpu.cfs_quota_us", "200000\n");
    put_in_group("docker", "cpu", "cpu.cfs_period_us", "100000\n");
    put_in_group("docker", "memory", "memory.limit_in_bytes", "6000\n");
    put_in_group("docker", "memory/inner", "memory.limit_in_bytes", "2000\n");
    check_alone(rank_in("docker", "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n"), 2, 6000);
    check_alone(rank_in("docker", "4:memory:/docker/abc/inner\n3:cpu,cpuacct:/docker/abc\n"), 2, 2000);
}

TEST(deep_cgroups_keep_their_tightest_limit) {
    Text group = {"a"};
    for (size_t depth = 0; depth < 30; depth++) {
        group = text("%s/a", group.s);
        put_in_group("deep", group.s, "memory.max", text("%zu\n", 100 + depth).s);
    }
    check_alone(rank_in("deep", text("0::/%s\n", group.s).s), 64, 100);
}

// ---------------------------------------------------------------------------------------------------------------------
// The peak

TEST(peak_counts_cores_and_not_threads) {
    const Cores plain = {.count = 8, .physical = 8}, smt = {.count = 8, .physical = 4};
    const Rates alone = {.core = 100, .thread = 95}, in_pairs = {.core = 100, .thread = 48};
    CHECK(peak_of(alone, plain, 2, 1) == 200 && peak_of(alone, plain, 8, 1) == 800);
    CHECK(peak_of(alone, plain, 64, 1) == 800);
    CHECK(peak_of(alone, plain, 8, 2) == 400 && peak_of(alone, plain, 1, 16) == 50);
    CHECK(peak_of(in_pairs, smt, 8, 1) == 400 && peak_of(in_pairs, smt, 1, 8) == 50);
    CHECK(peak_of(alone, smt, 8, 1) == 760); // what a virtual machine calls siblings are cores of their own
}

#ifdef __linux__
TEST(siblings_are_one_core) {
    const char *const siblings[] = {"0,2\n", "1,3\n", "0,2\n", "1,3\n", "4-5\n", "4-5\n"};
    for (size_t cpu = 0; cpu < LENGTH(siblings); cpu++)
        put_under("root", text("sys/devices/system/cpu/cpu%zu/topology", cpu).s, "thread_siblings_list", siblings[cpu]);
    const size_t cpus[] = {2, 0, 3, 5, 4, 6}, cores[] = {1, 1, 2, 3, 3, 4}; // the last has no file
    cpu_set_t set;
    CPU_ZERO(&set);
    for (size_t i = 0; i < LENGTH(cpus); i++) {
        CPU_SET(cpus[i], &set);
        CHECK(physical_cores(&set, "root") == cores[i]);
    }
}
#endif

// The harshest load: the trainer is stopped for nine tenths of the time, until it has measured its peak.
TEST(load_at_start_does_not_inflate_mfu) {
    pid_t child = start_shell(text("exec %s", COMMAND(FIXED_TEXT "--peak-tflops auto --layers 1 --batch 4 --steps 3 "
                                                                 "--eval-every 0 --no-save --out run"))
                                  .s);
    for (size_t turn = 0; turn < 200 && !exists("run/log.jsonl"); turn++) {
        CHECK(kill(child, SIGSTOP) == 0);
        usleep(18000);
        CHECK(kill(child, SIGCONT) == 0);
        usleep(2000);
    }
    CHECK(finish_shell(child).status == 0);
    Records steps = records("run", "mfu");
    CHECK(steps.count == 3);
    for (size_t i = 0; i < steps.count; i++) CHECK(number(steps.at[i], "mfu") > 0 && number(steps.at[i], "mfu") <= 1);
}

// ---------------------------------------------------------------------------------------------------------------------
// Subnormals

#if defined(__x86_64__) || defined(__aarch64__)
static bool keeps_subnormals(void) {
    static volatile float least_normal = 0x1p-126f, subnormal = 0x1p-127f;
    const float results[] = {least_normal / 2, subnormal * 2}, flushed[] = {0, 0};
    return !same_bits(results, flushed, LENGTH(results));
}

static size_t threads_that_keep_subnormals(void) {
    size_t count = 0;
#pragma omp parallel reduction(+ : count)
    count += keeps_subnormals();
    return count;
}

TEST(subnormals_are_flushed_in_every_thread) {
    use_threads(5);
    CHECK(threads_that_keep_subnormals() == thread_count());
    flush_subnormals(true);
    CHECK(threads_that_keep_subnormals() == 0);
    flush_subnormals(false);
    CHECK(threads_that_keep_subnormals() == thread_count());
}

// The head is scaled down until the gradients below it straddle the least normal float.
TEST(subnormals_leave_the_same_bits_on_any_threads) {
    Run *first = NULL;
    for (size_t repeat = 0; repeat < 6; repeat++) {
        use_threads(1 + repeat * 3 % 7);
        Run *run = small_run("--dim 40 --expert-dim 70 --seq-len 65 --aux-loss 0 --z-loss 0");
        Model *m = model_of(run);
        for (size_t i = 0; i < m->c->vocab * m->c->dim; i++) m->w.head.data[i] *= 1e-33f;
        step(run, 1);
        accumulate(run);
        CHECK(threads_that_keep_subnormals() == thread_count());
        size_t barely_normal = 0;
        FOR_TENSORS(t, run->setup.plan.tensors)
            for (State s = WEIGHTS; s < NUM_STATES; s++)
                for (size_t i = 0; i < t->size; i++) {
                    float x = fabsf(state_of(run, s, t)[i]);
                    CHECK(x == 0 || x >= 0x1p-126f);
                    barely_normal += x > 0 && x < 0x1p-124f;
                }
        CHECK(barely_normal > 0);
        if (!first) first = run;
        for (State s = WEIGHTS; s < NUM_STATES; s++) check_same_state(run, first, s, 0);
    }
}
#endif

TEST(subnormal_weights_are_loaded_and_saved_whole) {
    TRAIN(TINY "--out first");
    Bytes file = contents("first/latest/model.safetensors");
    const float tiny[] = {0x1p-149f, -0x1.8p-130f};
    memcpy(file.at + file.size - sizeof tiny, tiny, sizeof tiny);
    succeed("mkdir model && cp first/latest/*.json model");
    put_file("model/model.safetensors", file.at, file.size);
    TRAIN("--init model --steps 0 --seq-len 8 --sample-tokens 2 --out second");
    CHECK(same_files("model/model.safetensors", "second/latest/model.safetensors"));
}
