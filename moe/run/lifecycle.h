// How a run starts and ends. run_start is the table of contents of moe/run/: each stage takes the values that
// earlier ones returned, and returns its own. A run that is refused leaves no file behind. Text may have been tokenized
// into its folder by then, but that token cache and the folder are removed again.
#pragma once
#include "moe/run/banner.h"
#include "moe/run/between_steps.h"
#include "moe/run/check_flags.h"
#include "moe/run/data_defaults.h"
#include "moe/run/defaults.h"
#include "moe/run/dry_run.h"
#include "moe/run/export.h"
#include "moe/run/prompt.h"
#include "moe/run/run.h"
#include "moe/run/signals.h"
#include "moe/run/trace.h"

// ---------------------------------------------------------------------------------------------------------------------
// Starting

static void apply_defaults(Run *run, Options flags) {
    run->options = with_training_defaults(flags, run->model.config);
    if (*run->model.tokenizer_beside_data.s) run->options.tokenizer = run->model.tokenizer_beside_data.s;
    check_training(&run->options);
    run->progress = starting_progress(&flags, &run->saved);
}

// From the command line and any saved run, this decides the model and all flags that need neither device nor data.
static void decide_model_and_flags(Run *run, FILE *notes) {
    const Options merged = merge_flags(&run->typed, &run->saved);
    run->model = choose_model(&merged, &run->saved, notes);
    check_model(&merged, &run->model.config);
    check_something_trains(&merged, &run->model.config);
    apply_defaults(run, merged);
    run->last_saved = run->saved.checkpoint;
}

// Finds the files of the data and of the prompt. A new run also notes the date, for its chat template.
static void find_files(Run *run) {
    Options *o = &run->options;
    if (!*o->chat_date) strftime(o->chat_date, sizeof o->chat_date, "%Y-%m-%d", localtime(&(time_t){time(NULL)}));
    broadcast(o->chat_date, sizeof o->chat_date);
    if (o->prompt_file && o->sample_tokens) run->prompt_in_file = read_prompt_file(o->prompt_file);
    run->data = find_data_files(o, &run->model, &run->saved);
    o->examples = has_any_examples(&run->data);
    check_same_files(o->examples, "--data");
}

// The defaults so far were those for text of an unknown size. This reads the data, and applies them again.
static void read_data(Run *run) {
    Data *data = &run->data;
    if (*run->model.origin.s && !run->options.dry_run) check_can_open(run->model.origin.s);
    open_data(data, &run->options, &run->model, &run->saved, &run->output, run->ranks.info);
    Options flags = merge_flags(&run->typed, &run->saved);
    flags.examples = run->options.examples;
    memcpy(flags.chat_date, run->options.chat_date, sizeof flags.chat_date);
    apply_defaults(run, fit_flags_to_data(flags, &run->model.config, data, &run->saved));
    if (data->changed) run->progress.health = health_on_new_data(run->progress.health);

    const FewIds turn_ends = turn_ends_of(data);
    if (turn_ends.count) adopt_chat_format(&run->model.tokenizer, turn_ends);
}

static bool has_nothing_to_do(const Run *run) {
    return run->saved.has_checkpoint && run->progress.step >= run->options.steps && !run->options.dry_run &&
           !awaits_export(run) && !awaits_trace(run);
}

static void prepare_evaluations(Run *run) {
    const Options *o = &run->options;
    check_can_trace(run);
    if (run->saved.has_checkpoint) run->churn = churn_in_checkpoint(run->saved.checkpoint.s);
    if (!o->eval_choices || !o->eval_every) return;
    run->questions = read_questions(o->eval_choices, &run->model.tokenizer, o->seq_len, o->model.vocab);
    const Ids tokens = run->questions.tokens;
    if (!same_as_rank_0(checksum(tokens.at, tokens.count * sizeof *tokens.at, 0)))
        die("--eval-choices is not the same here as on rank 0; give every rank the same file");
}

// Returns the flags with what the device and the data have settled. These are the ones that the run saves.
static Options final_options(const Run *run) {
    const DeviceSetup *setup = &run->setup;
    Options o = with_kernels(run->options, &setup->plan, setup->device == DEVICE_CUDA ? &setup->card : NULL);
    o.device = setup->device;
    o.micro_batch = setup->plan.micro_batch;
    count_default(&o.eval_every, default_eval_every(&o, &run->data));
    if (writes_output(&o)) o.out = run->output.path.s;
    return o;
}

// Allocates the model, with its weights still 0, and the buffers of the training loop.
static void create_model(Run *run) {
    const Plan *plan = &run->setup.plan;
    const double start = now(); // this includes compiling cuDNN's kernels
    run->device = (Device){.backend = run->setup.backend, .plan = plan, .model = run->setup.backend->create(plan)};
    run->setup.check_seconds += now() - start;
    run->inputs = allocate(plan->micro_batch * plan->seq_len, sizeof *run->inputs);
    run->targets = allocate(plan->micro_batch * plan->seq_len, sizeof *run->targets);
    run->positions = allocate(plan->micro_batch * plan->seq_len, sizeof *run->positions);
    run->lengths = allocate(plan->micro_batch, sizeof *run->lengths);
    run->load = allocate(moe_layers(&plan->config) * plan->config.experts, sizeof *run->load);
    const size_t tokens = plan->only_samples ? 0 : plan->micro_batch * plan->seq_len;
    const size_t slots = moe_layers(&plan->config) * tokens * plan->config.top_k;
    run->findings = (Findings){.losses = allocate(tokens, sizeof(float)),
                               .ids = allocate(slots, sizeof(int)),
                               .gates = allocate(slots, sizeof(float))};
}

// Nothing refuses the run after the folder's check, so only then are its flags saved for later resumes.
static void open_output(Run *run) {
    Output *output = &run->output;
    if (world.rank == 0) claim_output(output);
    check_output_is_shared(output);
    if (world.rank > 0) return;

    rewind_output(output, run->saved.has_checkpoint, run->progress.step);
    remove_outdated_trace(run);
    claim_token_caches(output, &run->data);
    keep_own_source(&run->options, &run->data);
    if (!run->options.no_save) write_file_list(output->path.s, &run->data);
    run->progress.run_id = fresh_bits() >> 12; // 52 bits, which a JSON number holds exactly
    save_settings(output, trainer_state(run), run->saved.has_checkpoint ? &run->saved.progress : NULL);
    if (run->options.keep) output->checkpoints = own_checkpoints(output->path.s, output->settings);
}

static void report_no_steps_left(Run *run) {
    const Options *o = &run->options;
    const size_t step = run->progress.step;
    if (run->saved.is_branch_point)
        die("%s is at step %zu, so --steps %zu leaves a branch nothing to do; use --steps %zu, or an earlier "
            "checkpoint",
            run->saved.checkpoint.s, step, o->steps, step ? 2 * step : DEFAULT_STEPS);
    if (world.rank == 0) { // the run may have ended before it could tidy up
        point_latest(o->out, step);
        log_rewind(&run->output.log, SIZE_MAX);
    }
    fputs(run->notes.at, stdout);
    warn_of_flags_without_steps(run);
    warn_if_diverged(run);
    if (step >= planned_steps(&run->saved))
        printf("%s has finished, at step %zu; a larger --steps trains it on", o->out, step);
    else
        printf("%s is at step %zu of %zu, so --steps %zu leaves nothing to do; without --steps it trains on", o->out,
               step, planned_steps(&run->saved), o->steps);
    puts(", and --init with --steps 0 evaluates or samples it");
}

// Returns false if there is nothing to do, as after --help or --dry-run.
static bool run_start(Run *run, int argc, char **argv, const Backend *cpu) {
    if (argc == 2 && equal(argv[1], TRIAL_FLAG)) serve_trials(cpu); // this process is a child that tries GPU kernels
    setvbuf(stdout, NULL, _IOLBF, 0);
    guard_files();
    signal(SIGPIPE, SIG_IGN); // a closed pager must not end the run
    find_launcher();

    // 1. The command line
    *run = (Run){.typed = parse_options(argc, argv), .program = argv[0]};
    if (run->typed.help && world.rank == 0) print_help();
    if (run->typed.version && world.rank == 0) puts("train_moe " VERSION);
    if (run->typed.help || run->typed.version) return false;

    // 2. The ranks
    run->ranks = start_ranks(&run->typed);
    check_same_flags(&run->typed);

    // 3. The saved run, the model, and the defaults
    FILE *notes = print_into(&run->notes);
    if (run->typed.out) run->output.path = text("%s", run->typed.out);
    run->saved = find_saved_run(&run->typed, &run->output, notes);
    if (run->saved.is_branch_point) run->output.trunk = saved_run_folder(&run->saved);
    decide_model_and_flags(run, notes);
    fclose(notes);
    const Options *o = &run->options;
    check_same_flags(o); // again, for what the ranks have read from files
    check_same_config(&o->model);
    check_can_export(o, &run->saved);

    // Examples, --tokens and --epochs shape the run, so their data is read first. Other data waits for quicker checks.
    if (!has_nothing_to_do(run)) find_files(run);
    const bool data_comes_first =
        (o->examples || o->steps == AUTO) && !(o->dry_run && lacks_training_files(&run->data));
    if (data_comes_first) read_data(run);
    if (has_nothing_to_do(run)) {
        report_no_steps_left(run);
        return false;
    }
    check_layout(o);

    // 4. The device, and the plan
    run->setup = choose_device(o, &run->ranks, &run->saved, cpu);
    if (o->dry_run) {
        print_dry_run(o, &run->setup);
        return false;
    }

    // 5. The data
    if (!data_comes_first) read_data(run);
    prepare_evaluations(run);
    run->options.peak_tflops = peak_tflops(o, &run->ranks, &run->setup);
    if (world.rank == 0 && writes_output(o) && !o->no_save)
        check_disk(o, &run->setup.plan, o->out ? o->out : "runs", saves_to_come(o, run->progress.step, total_peak(o)));

    // 6. The model on its device
    if (run->setup.device == DEVICE_CUDA) run->setup = start_gpu(run->setup, o, &run->ranks, cpu);
    create_model(run);
    load_weights(run->device, &run->model, o->seed, run->progress.step);
    if (o->steps) on_stop_signals(on_signal);
    barrier(); // any rank may still refuse the run, or be slow to load its weights

    // 7. The folder, and the banner
    if (writes_output(o)) name_output(&run->output);
    run->options = final_options(run);
    if (writes_output(o)) open_output(run);
    print_banner(run);
    if (world.rank == 0 && o->model.tuning.lora_rank && writes_output(o) && !o->no_save)
        keep_base(run->model.base.folder.s, stdout);
    warn_if_diverged(run);
    barrier(); // so that rank 0's work on the folder does not count in the first step's time
    run->saved_at = now();
    run->output.log.began = now() - run->progress.elapsed;
    run->started = true;
    return true;
}

// ---------------------------------------------------------------------------------------------------------------------
// Ending

// Says how to go on, and frees whatever run_start got as far as making. Returns the exit status.
static int run_finish(Run *run) {
    const Options *o = &run->options;
    const bool stopped = run->started && run->progress.step < o->steps;
    if (stopped && !o->no_save)
        printf("Stopped after step %zu. To go on:\n  %s\n", run->progress.step, resume_command(run).s);
    if (run->started) warn_if_diverged(run);
    if (run->started && !stopped && o->steps && !o->no_save && !run->progress.health.diverged) print_next_steps(run);

    if (run->device.model) run->device.backend->destroy(run->device.model);
    if (run->device.model && run->setup.device == DEVICE_CUDA) cuda_model()->close();
    close_output(&run->output);
    close_data(&run->data);
    tokenizer_free(&run->model.tokenizer);
    plan_free(&run->setup.plan);
    json_free(run->saved.file);
    json_free(run->saved.settings);
    free(run->notes.at);
    free(run->inputs);
    free(run->targets);
    free(run->positions);
    free(run->lengths);
    free(run->prompt_in_file);
    free(run->load);
    free(run->findings.losses);
    free(run->findings.ids);
    free(run->findings.gates);
    free(run->churn.before.at);
    questions_free(&run->questions);
    finish_ranks(&run->ranks);
    return stopped ? EXIT_STOPPED : 0;
}
