// Variant: --export writes the final model for other tools, in bf16, with any adapters merged and no trainer state.
#pragma once
#include "moe/run/run.h"

static bool is_taken(const char *folder) {
    const Names names = list_folder(folder);
    names_free(names);
    return names.count || (exists(folder) && !is_folder(folder));
}

// Returns the name that the finished folder will be given. A link is followed, since no folder can be renamed onto one.
static Text export_target(const Options *o) {
    Text target = plain_path(o->export_to);
    if (!equal(target.s, "/")) target.s[strlen(target.s) - 1] = 0;
    return target;
}

// The export is written under this name first.
static Text unfinished_export(const Options *o) { return text("%s.partial", export_target(o).s); }

// A run that was resumed may have exported before, and then sets that aside. A new run refuses to.
static void check_can_export(const Options *o, const SavedRun *saved) {
    if (!o->export_to || world.rank > 0 || o->dry_run) return;
    const Text target = export_target(o);
    const char *out = o->out ? o->out : "runs";
    if (writes_output(o) && (is_within(out, target.s) || is_within(out, unfinished_export(o).s)))
        die("--export %s would hold the run's own folder; choose another --export", o->export_to);
    if (is_the_runs_own(target.s, o->out))
        die("--export %s is where the run writes its own files; choose another --export", o->export_to);
    if (is_link(target.s)) die("--export %s is a link to nothing; remove it, or choose another --export", o->export_to);
    const char *earlier = saved->settings ? saved->last_given.export_to : saved->options.export_to;
    if (is_taken(target.s) && !(earlier && same_place(earlier, target.s)))
        die("--export %s is there already; remove it, or choose another --export", o->export_to);
    check_can_write_in("--export", o->export_to, target.s);
}

// A finished run can still be resumed just to export it.
static bool awaits_export(const Run *run) {
    const Options *o = &run->options;
    const bool is_due = o->export_to && run->progress.step == o->steps;
    return on_any_rank(world.rank == 0 && is_due && !is_taken(export_target(o).s));
}

// W += scale * B @ A, for the elements of t that this rank owns, which are those that it will write.
static void merge_adapter(Device d, const Tensor *t, float *values) {
    const Tuning *tuning = &d.plan->config.tuning;
    const size_t rank = tuning->lora_rank, C = t->cols;
    const float scale = (float)(tuning->lora_alpha / (double)rank);
    float *all_a = gather_tensor(d, WEIGHTS, t + LORA_A);
    float *all_b = gather_tensor(d, WEIGHTS, t + LORA_B);
    const float *a = all_a;
    FOR_MATRICES(m, t + LORA_B) {
        const Slice of_w = {.first = m.slice.first / rank * C, .count = m.rows * C};
        for (Slice rest = intersect(of_w, owned_slice(d.plan, t)); rest.count;) {
            const Slice slice = take_slice(&rest);
            d.backend->read(d.model, WEIGHTS, t, slice, values);
#pragma omp parallel for
            for (size_t row = slice.first / C; row < ceil_div(slice.first + slice.count, C); row++) {
                const Slice part = intersect(slice, (Slice){.first = row * C, .count = C});
                float *w = values + (part.first - slice.first);
                for (size_t j = 0; j < rank; j++) {
                    const float factor = scale * all_b[row * rank + j];
                    const float *row_of_a = a + j * C + part.first % C;
                    for (size_t i = 0; i < part.count; i++) w[i] += factor * row_of_a[i];
                }
            }
            d.backend->write(d.model, WEIGHTS, t, slice, values);
        }
        a += rank * C;
    }
    free(all_a);
    free(all_b);
}

// Merging changes the model on the device, so this is the last thing that a run does with it. The folder gets its name
// only when it is whole. All ranks call this together.
static void export_model(Run *run) {
    const Options *o = &run->options;
    if (!o->export_to || run->progress.step < o->steps) return;
    const Text target = export_target(o);
    const Text folder = unfinished_export(o);
    if (world.rank == 0 && exists(folder.s)) set_aside(folder.s, "old");
    if (world.rank == 0) make_folders(folder.s);
    barrier();

    float *values = allocate(SLICE_LIMIT, sizeof *values);
    FOR_TENSORS(t, run->setup.plan.tensors)
        if (t->has_adapter) merge_adapter(run->device, t, values);
    free(values);
    write_state(run->device, WEIGHTS, folder.s, WEIGHTS_FILE, NULL);
    if (world.rank > 0) return;

    write_config_files(folder.s, trainer_state(run), "bfloat16");
    tokenizer_save(&run->model.tokenizer, folder.s, 0);
    sync_folder(folder.s);
    if (is_taken(target.s)) set_aside(target.s, "old");
    check_write(rename(folder.s, target.s) == 0, target.s);
    sync_folder(folder_of(target.s).s);
    say(stdout, "exported    %s", o->export_to);
}
