// train_moe's flags. Each is one field of Options and one row of option_table, from which follow its parsing, its line
// in --help, its entry in settings.json, and what --resume does with it.
#pragma once
#include "moe/base/flags.h"
#include "moe/checkpoint/hf_config.h"
#include "moe/model/config.h"
#include "moe/model/families.h"
#include "moe/model/kernel_choices.h"
#include "moe/model/optimizer.h"

typedef enum { CONSTANT, COSINE, WSD } Schedule;
typedef enum { BALANCE_SEQUENCE, BALANCE_BATCH } BalanceScope;
typedef enum { PRECISION_AUTO, PRECISION_FP32, PRECISION_BF16 } PrecisionChoice;
typedef enum { DEVICE_AUTO, DEVICE_CPU, DEVICE_CUDA } DeviceChoice;

// Where a flag's value came from.
typedef enum {
    FROM_DEFAULT,         // its row, or the rule behind "auto", in this run or the one that is being resumed
    FROM_EARLIER_COMMAND, // the user typed it on an earlier command line of that run
    FROM_THIS_COMMAND,
} Source;

enum { MAX_OPTIONS = 128, MAX_LORA_RANK = 1024, MAX_LORA_ALPHA = 1000000 };

// The values of all flags. It is a plain value, which owns none of its strings, so each stage of starting a run can
// return a changed copy and leave the one that it was given as it was.
typedef struct {
    Config model;
    const char *config, *init, *data, *val_data, *text_key, *tokenizer, *out, *prompt, *prompt_file;
    const char *resume_from;
    WeightedPaths mix;
    size_t gpus; // after merge_flags, the number of ranks on any device
    size_t ep, comm_sms, seq_len, batch, micro_batch, steps, tokens, warmup, decay_steps, seed;
    size_t save_every, keep, eval_every, eval_tokens, log_every, sample_tokens;
    const char *freeze, *export_to, *eval_choices, *trace, *card;
    size_t lora;
    double lora_alpha;
    double aux_loss, z_loss, bias_rate;
    double epochs, lr, min_lr, momentum, beta1, beta2, adam_eps, weight_decay, clip;
    double peak_tflops, temperature, top_p;
    BalanceScope balance_scope;
    Optimizer optimizer;
    Schedule schedule;
    DeviceChoice device;
    PrecisionChoice precision;
    GemmChoice gemm;
    AttentionChoice attention;
    ExchangeChoice exchange;
    bool resume, new_data, doc_mask, chat, no_shuffle, no_save, recompute, profile, dry_run, help, version;

    Source source[MAX_OPTIONS]; // for each row of the table

    // These have no flag, but are saved with the flags, so that a resumed run can use the same GPU kernels.
    char kernels_chosen_on[256]; // the card on which `gemm` and `attention` were chosen, or ""
    bool memory_was_tight;       // the plan on that card was not roomy

    // These have no flag either.
    bool examples;      // some of the data is examples
    char chat_date[16]; // the day on which the run began, which its chat template goes on taking for today
} Options;

// clang-format off
static const Flag option_table[] = {
    {"Model"},
#include "moe/model/model_flags.inc"
#define AT(field) offsetof(Options, field)
    // name            type    field              default  help, then least and most
    {"Start from"},
    {"config",         PATH,   AT(config),        NULL,    "take the model's flags from this Hugging Face config.json",
                       .on_resume = FROM_CHECKPOINT},
    {"init",           PATH,   AT(init),          NULL,    "take the weights of this model, adapter or run; with --experts, upcycle a dense one",
                       .on_resume = FIRST_START},
    {"resume",         SWITCH, AT(resume),        "false", "go on from the newest intact checkpoint in --out, if there is one",
                       .on_resume = NOT_INHERITED},
    {"resume-from",    PATH,   AT(resume_from),   NULL,    "branch: go on from this checkpoint, or this run's newest, in a new --out",
                       .on_resume = FIRST_START},
    {"new-data",       SWITCH, AT(new_data),      "false", "let a resume or a branch take other data or weights, and keep all else",
                       .on_resume = NOT_INHERITED},
    {"Fine-tuning"},
    {"lora",           COUNT,  AT(lora),          "0",     "freeze the model, and train adapters of this rank on attention, experts and MLPs", 0, MAX_LORA_RANK},
    {"lora-alpha",     REAL,   AT(lora_alpha),    "auto",  "an adapter counts alpha / rank times; auto is the rank", 0, MAX_LORA_ALPHA},
    {"freeze",         STRING, AT(freeze),        NULL,    "parts to leave as they are, with commas: embedding,attention,router,experts,mlp,norms,head"},
    {"Balancing"},
    {"aux-loss",       REAL,   AT(aux_loss),      "auto",  "weight of the balancing loss; auto is the family's, or 0 on examples", 0, 1e6},
    {"z-loss",         REAL,   AT(z_loss),        "auto",  "weight of the router's z-loss; auto is 0.001, or 0 on examples", 0, 1e6},
    {"bias-rate",      REAL,   AT(bias_rate),     "auto",  "step of the selection bias, which any model gets if this is above 0; auto is as for --aux-loss", 0, 1e6},
    {"balance-scope",  CHOICE, AT(balance_scope), "sequence", "over what the balancing loss counts each expert's share",
                       .choices = "sequence|batch"},
    {"Data"},
    {"data",           PATH,   AT(data),          NULL,    "text, records, examples or tokens: a file, folder or quoted glob; else our own source",
                       .sets = "data", .per_machine = true},
    {"mix",    WEIGHTED_PATHS, AT(mix),           NULL,    "one source of a mixture, in place of --data; repeats add up", 0, 1e15,
                       .sets = "data", .per_machine = true},
    {"val-data",       PATH,   AT(val_data),      NULL,    "validation data; else the last tenth of each source is held out",
                       .per_machine = true},
    {"text-key",       STRING, AT(text_key),      "text",  "the field or column of a record that holds its text"},
    {"tokenizer",      PATH,   AT(tokenizer),     NULL,    "a tokenizer.json or its folder; else the model's, the one beside token files, or bytes",
                       .per_machine = true},
    {"seq-len",        COUNT,  AT(seq_len),       "auto",  "tokens in a sequence; auto is 128, or under --init the model's, up to 2048; on examples, what suits them", 1, 1 << 24},
    {"batch",          COUNT,  AT(batch),         "auto",  "sequences in a step, over all ranks; auto is 16, or on examples what suits their number", 1, 1 << 24},
    {"micro-batch",    COUNT,  AT(micro_batch),   "auto",  "sequences at a time on a rank; auto is what fits in memory", 1, 1 << 24,
                       .follows = "batch|seq-len|gpus|ep"},
    {"doc-mask",       SWITCH, AT(doc_mask),      "false", "keep attention within each document, as it always is on examples"},
    {"no-shuffle",     SWITCH, AT(no_shuffle),    "false", "take the sequences in order"},
    {"Optimiser"},
    {"steps",          COUNT,  AT(steps),         "auto",  "updates in the whole run; auto is 600, or 3 epochs of examples; 0 only evaluates and samples", 0, 1e12,
                       .sets = "length"},
    {"tokens",         COUNT,  AT(tokens),        "auto",  "set --steps so as to train on this many tokens", 1, 9e15,
                       .sets = "length"},
    {"epochs",         REAL,   AT(epochs),        "auto",  "or so as to pass over the data this often; of these two and --steps, the later wins", 1e-9, 1e9,
                       .sets = "length"},
    {"optimizer",      CHOICE, AT(optimizer),     "adamw", "for the matrices of attention and MLPs; AdamW always has the rest",
                       .choices = "adamw|muon"},
    {"lr",             REAL,   AT(lr),            "auto",  "peak learning rate; auto is 0.5 / --dim, or 0.25 / --dim if tied, or 0.05 / --dim under --init without --lora", 0, 1e38},
    {"min-lr",         REAL,   AT(min_lr),        "auto",  "learning rate at the last step; auto is a tenth of --lr", 0, 1e38,
                       .follows = "lr"},
    {"warmup",         COUNT,  AT(warmup),        "auto",  "steps of linear warm-up; auto is a twentieth of the run, up to 2000", 0, 1e12},
    {"schedule",       CHOICE, AT(schedule),      "wsd",   "the rate after warm-up",
                       .choices = "constant|cosine|wsd"},
    {"decay-steps",    COUNT,  AT(decay_steps),   "auto",  "last steps, over which wsd falls; auto is a fifth of the run", 0, 1e12},
    {"momentum",       REAL,   AT(momentum),      "0.95",  "decay of Muon's moment", 0, 0.9999999},
    {"beta1",          REAL,   AT(beta1),         "0.9",   "decay of AdamW's first moment", 0, 0.9999999},
    {"beta2",          REAL,   AT(beta2),         "0.95",  "decay of its second moment", 0, 0.9999999},
    {"adam-eps",       REAL,   AT(adam_eps),      "1e-8",  "added to its denominator", 1e-30, 1e30},
    {"weight-decay",   REAL,   AT(weight_decay),  "0.1",   "on matrices, not on norm gains", 0, 1e6},
    {"clip",           REAL,   AT(clip),          "1",     "largest gradient norm; 0 is no clipping", 0, 1e38},
    {"seed",           COUNT,  AT(seed),          "1",     "for weights, data order and sampling", 0, 9e15},
    {"Machine"},
    {"device",         CHOICE, AT(device),        "auto",  "where to compute; auto takes a GPU that can run the model",
                       .on_resume = NOT_INHERITED, .choices = "auto|cpu|cuda"},
    {"precision",      CHOICE, AT(precision),     "auto",  "of the matrix products; auto is fp32 on a CPU, and bf16 on a GPU",
                       .choices = "auto|fp32|bf16"},
    {"gpus",           COUNT,  AT(gpus),          "auto",  "GPUs of this machine to start ranks on, or with --dry-run, all ranks; auto is those running", 1, 1 << 16,
                       .on_resume = NOT_INHERITED},
    {"ep",             COUNT,  AT(ep),            "1",     "ranks in each group that shares out the experts", 1, 1 << 14,
                       .on_resume = FITTED_TO_RANKS},
    {"comm-sms",       COUNT,  AT(comm_sms),      "8",     "most SMs that NCCL may take, as a power of two; if not given, 16 for tokens", 1, 1024},
    {"gemm",           CHOICE, AT(gemm),          "auto",  "a GPU's kernel for the experts; auto tries wgmma on Hopper, else mma",
                       .choices = "auto|mma|cublas|wgmma"},
    {"attention",      CHOICE, AT(attention),     "auto",  "a GPU's kernel for attention; auto tries cudnn if the build has it, else mma",
                       .choices = "auto|mma|cudnn"},
    {"exchange",       CHOICE, AT(exchange),      "auto",  "what moves tokens between GPUs; auto tries the copy engines, else NCCL",
                       .choices = "auto|nccl|copy"},
    {"recompute",      SWITCH, AT(recompute),     "false", "redo each layer's forward pass in backward, to save memory"},
    {"peak-tflops",    REAL,   AT(peak_tflops),   "auto",  "a rank's speed, of which MFU is a fraction; auto measures a CPU and looks up a GPU", 1e-6, 1e6,
                       .on_resume = NOT_INHERITED},
    {"Output"},
    {"out",            PATH,   AT(out),           NULL,    "folder for the log and checkpoints; else a new one under runs/",
                       .on_resume = NOT_INHERITED},
    {"export",         PATH,   AT(export_to),     NULL,    "at the end, write the model to this folder in bf16, with any adapters merged"},
    {"save-every",     COUNT,  AT(save_every),    "auto",  "steps between checkpoints; auto is 30 minutes, 0 only the last step", 0, 1e12},
    {"keep",           COUNT,  AT(keep),          "2",     "checkpoints to keep; 0 is all", 0, 1e12},
    {"no-save",        SWITCH, AT(no_save),       "false", "write no checkpoint at all, for benchmarks",
                       .on_resume = NOT_INHERITED},
    {"eval-every",     COUNT,  AT(eval_every),    "auto",  "steps between evaluations; auto is 200, or more if they are slow; 0 is never", 0, 1e12},
    {"eval-tokens",    COUNT,  AT(eval_tokens),   "10000000", "most tokens in an evaluation, for each source; 0 is all", 0, 9e15},
    {"eval-choices",   PATH,   AT(eval_choices),  NULL,    "multiple-choice questions to score at each evaluation, as JSONL like HellaSwag's",
                       .per_machine = true},
    {"trace",          PATH,   AT(trace),         NULL,    "at the end, write each validation token's log-probability and experts to this file"},
    {"log-every",      COUNT,  AT(log_every),     "1",     "steps between lines on the terminal; log.jsonl has every step", 1, 1e12},
    {"prompt",         STRING, AT(prompt),        NULL,    "text that the sample at the end goes on from; else a new line",
                       .sets = "prompt"},
    {"prompt-file",    PATH,   AT(prompt_file),   NULL,    "a file that has that text",
                       .sets = "prompt"},
    {"chat",           SWITCH, AT(chat),          "false", "answer the prompt through the chat template; a run on chats turns this on"},
    {"sample-tokens",  COUNT,  AT(sample_tokens), "300",   "length of that sample; 0 is none", 0, 1e9},
    {"temperature",    REAL,   AT(temperature),   "0.8",   "of sampling; 0 takes the likeliest token", 0, 1e6},
    {"top-p",          REAL,   AT(top_p),         "1",     "sample from the fewest tokens that have this much of the probability", 0, 1},
    {"profile",        SWITCH, AT(profile),       "false", "print time and GFLOP/s by operation at the end",
                       .on_resume = NOT_INHERITED},
    {"dry-run",        SWITCH, AT(dry_run),       "false", "print parameters, FLOPs and memory as JSON, and stop",
                       .on_resume = NOT_INHERITED},
    {"card",           STRING, AT(card),          NULL,    "with --dry-run, plan for this GPU, such as H100 or RTX4090",
                       .on_resume = NOT_INHERITED},
#undef AT
};
// clang-format on
static_assert(LENGTH(option_table) <= MAX_OPTIONS, "Options.source has a place for each row");
static_assert(offsetof(Options, model) == 0, "a model flag has the same offset in Options as in Config");
static_assert(sizeof(Schedule) == sizeof(int), "a choice is stored as an int");

#define FOR_OPTIONS(flag) FOR_FLAGS(flag, option_table)

static bool is_model_flag(const Flag *flag) { return flag->field < sizeof(Config); }
static size_t row_of(const Flag *flag) { return (size_t)(flag - option_table); }

// Returns the row of one of o's fields.
static size_t row_of_field(const Options *o, const void *field) {
    size_t row = 0;
    while (option_table[row].type == HEADING || (const char *)o + option_table[row].field != field) row++;
    return row;
}

// Whether the user chose a value, on this command line or an earlier one. Ask as in was_typed(o, &o->lr).
static bool row_was_typed(const Options *o, const Flag *flag) { return o->source[row_of(flag)] != FROM_DEFAULT; }
static bool was_typed(const Options *o, const void *field) {
    return row_was_typed(o, &option_table[row_of_field(o, field)]);
}

// Whether the user chose it on this command line.
static bool was_typed_now(const Options *o, const void *field) {
    return o->source[row_of_field(o, field)] == FROM_THIS_COMMAND;
}

static bool set_the_same(const Flag *a, const Flag *b) {
    return a == b || (a->sets && b->sets && equal(a->sets, b->sets));
}

// Whether the user chose this flag's value, with it or with another that sets the same thing.
static bool was_chosen(const Options *o, const Flag *flag) {
    FOR_OPTIONS(other)
        if (set_the_same(flag, other) && row_was_typed(o, other)) return true;
    return false;
}

// Whether the run's batches have positions: see Batch in moe/model/backend.h.
static bool is_masked(const Options *o) { return o->examples || o->doc_mask; }

static bool names_data(const Options *o) { return o->data || o->mix.count; }

// Returns the sources to train on. --data is a mixture of one, whose path is NULL if the flag is not given either.
static WeightedPaths training_paths(const Options *o) {
    if (o->mix.count) return o->mix;
    return (WeightedPaths){.at = {{.name = o->data, .path = o->data, .weight = 1}}, .count = 1};
}

// Returns the FLOP/s of all ranks together, or NaN if that is unknown.
static double total_peak(const Options *o) { return o->peak_tflops * 1e12 * (double)o->gpus; }

// A run that takes no step writes nothing, unless it is given a folder.
static bool writes_output(const Options *o) { return o->steps || o->out; }

// ---------------------------------------------------------------------------------------------------------------------
// The command line

// Prints one of a family's flags, on a new line if this one is full. Returns the column after it.
static int print_family_flag(int column, Text flag) {
    enum { INDENT = 22, WIDTH = 110 };
    if (column + (int)strlen(flag.s) >= WIDTH) column = printf("\n%*s", INDENT, "") - 1;
    return column + printf(" %s", flag.s);
}

// Prints the flags that turn a model with no switch on into one of this family.
static void print_family(const Family *family) {
    const Config plain = with_neutral_values((Config){0});
    const Config defaults = with_neutral_values(family->defaults);
    int column = printf("  %-20s", family->name);
    FOR_FLAGS(flag, model_flags) {
        if (!flag_differs(&defaults, &plain, flag)) continue;
        const Text with_value = text("--%s %s", flag->name, flag_get(&defaults, flag).s);
        column = print_family_flag(column, flag->type == SWITCH ? text("--%s", flag->name) : with_value);
    }
    if (family->latent_attention) column = print_family_flag(column, text("--kv-rank DIM/4"));
    if (family->bias_rate) column = print_family_flag(column, text("--bias-rate %g", family->bias_rate));
    print_family_flag(column, text("--aux-loss %g", family->aux_loss));
    putchar('\n');
}

// --help shows these twenty first, and then the others in the table's order.
static const char *const common_flags[] = {
    "data",  "tokenizer",  "out",     "resume", "init",  "lora", "family", "layers", "dim",    "experts",
    "top-k", "expert-dim", "seq-len", "batch",  "steps", "lr",   "gpus",   "ep",     "prompt", "dry-run"};

static bool is_common(const Flag *flag) {
    for (size_t i = 0; i < LENGTH(common_flags); i++)
        if (equal(flag->name, common_flags[i])) return true;
    return false;
}

static void print_help(void) {
    puts("Trains a Mixture-of-Experts language model.\n\n"
         "Usage: train_moe [--flag value | --flag=value]...     Of two equal flags, the later wins.\n\n"
         "Examples:\n"
         "  train_moe                                            a small model of our own source, in a minute\n"
         "  train_moe --data book.txt --out runs/book            the same, on your text\n"
         "  train_moe --out runs/book --resume --steps 2000      train that run for longer\n"
         "  train_moe --init runs/book --steps 0 --prompt \"To \"  sample from it\n"
         "  train_moe --gpus 8 --ep 8                            one model over eight GPUs\n"
         "  mpirun -np 4 --bind-to none train_moe --device cpu   or over four processes without them\n"
         "  train_moe --data 'shards/*.bin' --vocab 50304 --layers 12 --dim 768 --heads 12 --experts 32 --dry-run");
    puts("\nThe flags that most runs need:");
    for (size_t i = 0; i < LENGTH(common_flags); i++)
        FOR_OPTIONS(flag)
            if (equal(flag->name, common_flags[i])) print_flag(stdout, flag);
    for (size_t row = 0; row < LENGTH(option_table); row++)
        if (!is_common(&option_table[row])) print_flag(stdout, &option_table[row]);
    fputs(HELP_AND_VERSION, stdout);
    puts("\nFamilies, by what each adds to a softmax router, --routed-scale 1 and plain attention:");
    for (size_t i = 0; i < NUM_FAMILIES; i++) print_family(&families[i]);
}

// A field of Config whose row was in this file would not be saved in config.json, and so would be lost on a resume.
static void check_option_table(void) {
    FOR_OPTIONS(flag)
        if (is_model_flag(flag) && row_of(flag) > LENGTH(model_flags))
            die("--%s shapes the model, so move its row to moe/model/model_flags.inc", flag->name);
}

static Options parse_options(int argc, char **argv) {
    check_option_table();
    Options o = {0};
    FOR_OPTIONS(flag) flag_set_default(&o, flag);
    const Options defaults = o;
    for (int i = 1; i < argc; i++) {
        o.help = is_help_flag(argv[i]);
        o.version = equal(argv[i], "--version");
        if (o.help || o.version) break;
        if (!starts_with(argv[i], "--"))
            die("\"%s\" is not a flag; put a glob or a prompt in quotes, and turn a switch off with --flag=false",
                argv[i]);
        const Flag *flag = parse_flag(&o, option_table, LENGTH(option_table), argc, argv, &i);
        FOR_OPTIONS(earlier) {
            if (earlier == flag || !set_the_same(flag, earlier)) continue;
            flag_copy(&o, &defaults, earlier);
            o.source[row_of(earlier)] = FROM_DEFAULT;
        }
        o.source[row_of(flag)] = FROM_THIS_COMMAND;
    }
    return o;
}
