// Command-line flags, declared as the rows of a table. A row serves to parse its flag, to check the value, and to print
// the help. The values live in the fields of a struct of the program's own, which is called `values` here.
#pragma once
#include "moe/base/base.h"
#include "moe/base/json.h"

// A flag whose default is "auto" leaves its value to a rule. Until that is applied, a COUNT is AUTO and a REAL is NaN.
#define AUTO SIZE_MAX

typedef enum {
    HEADING,        // not a flag, but a title in --help
    COUNT,          // size_t
    REAL,           // double
    CHOICE,         // an int or enum, which is the index of a word among the choices
    SWITCH,         // bool
    PATH,           // const char *, which is NULL or not empty
    STRING,         // const char *
    WEIGHTED_PATHS, // WeightedPaths, to which each use of the flag adds one
} FlagType;

enum { MAX_WEIGHTED_PATHS = 64 };

typedef struct {
    const char *word; // WEIGHT:PATH, as it was typed
    const char *name; // the PATH in that word
    const char *path; // where that is; in a resumed run it is absolute
    double weight;
} WeightedPath;

typedef struct {
    WeightedPath at[MAX_WEIGHTED_PATHS];
    size_t count;
} WeightedPaths;

// What train_moe --resume does with a flag. moe/run/resume.h applies these rules.
typedef enum {
    INHERITED,       // the saved run's value holds, unless this command line gives another
    FITTED_TO_RANKS, // the same, but an inherited value is reduced to a divisor of the number of ranks
    FIRST_START,     // once there is a checkpoint, the saved run's value holds whatever this command line says
    FROM_CHECKPOINT, // a checkpoint's model decides, and the command line may only repeat what that has
    NOT_INHERITED,   // it concerns one invocation only
} ResumeRule;

typedef struct {
    const char *name; // without the dashes
    FlagType type;
    size_t field;        // the value's offset in `values`
    const char *initial; // the default, as a user would type it; NULL leaves the field zero
    const char *help;
    double least, most;         // the range of a number, or of a weight
    const char *choices;        // as "a|b|c"
    Text (*list_choices)(void); // or a function that returns them

    // Only train_moe uses the rest.
    ResumeRule on_resume;
    const char *follows; // flags, as "a|b": if a resume changes any, this one is chosen afresh, unless it was typed
    const char *sets;    // flags with the same word here set one thing in different ways, and the later wins
    bool per_machine;    // a path that may differ between ranks, whose content they compare instead
    const char *key;     // a model flag's key in config.json: see moe/model/model_flags.inc
    bool required;       // a config.json must have that key
    bool by_family;      // its default is the model family's
    bool keeps_tensors;  // it changes no tensor's shape, so it may differ from the model of --init
} Flag;

#define BY_MODEL_TYPE "" // as a `key`: it depends on the model's type

#define FOR_FLAGS(flag, table)                                                     \
    for (const Flag *(flag) = (table); (flag) < (table) + LENGTH(table); (flag)++) \
        if ((flag)->type != HEADING)

// Returns word i of "a|b|c", or "" past the end.
static inline Text choice_name(const char *choices, int i) {
    for (; i > 0 && *choices; i--) choices += min_size(strcspn(choices, "|") + 1, strlen(choices));
    return text("%.*s", (int)strcspn(choices, "|"), choices);
}

// Returns the index of a word in "a|b|c", or -1.
static inline int choice_index(const char *choices, const char *word) {
    for (int i = 0; *choice_name(choices, i).s; i++)
        if (equal(choice_name(choices, i).s, word)) return i;
    return -1;
}

static inline Text flag_choices(const Flag *flag) {
    if (flag->type == SWITCH) return text("false|true");
    return flag->list_choices ? flag->list_choices() : text("%s", flag->choices);
}

// A flag's name in JSON has underscores, so --seq-len is "seq_len", like the fields of the log.
static inline Text flag_json_name(const Flag *flag) {
    Text name = text("%s", flag->name);
    for (char *dash; (dash = strchr(name.s, '-'));) *dash = '_';
    return name;
}

// ---------------------------------------------------------------------------------------------------------------------
// Values, to and from text

static inline bool is_string_flag(const Flag *flag) { return flag->type == PATH || flag->type == STRING; }

static inline const char *flag_string(const void *values, const Flag *flag) {
    const char *string;
    memcpy((void *)&string, (const char *)values + flag->field, sizeof string);
    return string;
}

static inline bool is_auto_for(const Flag *flag, const char *value) {
    return equal(value, "auto") && flag->initial && equal(flag->initial, "auto");
}

static inline const WeightedPaths *flag_paths(const void *values, const Flag *flag) {
    return (const WeightedPaths *)(const void *)((const char *)values + flag->field);
}

static inline double total_weight(const WeightedPaths *list) {
    double total = 0;
    for (size_t i = 0; i < list->count; i++) total += list->at[i].weight;
    return total;
}

// Whether flag_set would take this value.
static inline bool flag_accepts(const Flag *flag, const char *value) {
    if (is_string_flag(flag)) return flag->type == STRING || *value;
    if (flag->type == CHOICE || flag->type == SWITCH) return choice_index(flag_choices(flag).s, value) >= 0;
    if (is_auto_for(flag, value)) return true;
    char *rest;
    const double x = strtod(value, &rest);
    if (rest == value || !(x >= flag->least && x <= flag->most)) return false;
    if (flag->type == WEIGHTED_PATHS) return rest[0] == ':' && rest[1]; // the path may have colons too
    return !*rest && (flag->type == REAL || x == floor(x));
}

static inline void check_flag_value(const Flag *flag, const char *value) {
    if (flag_accepts(flag, value)) return;
    if (flag->type == PATH) die("--%s is empty; give it a path", flag->name);
    if (flag->type == CHOICE || flag->type == SWITCH)
        die("--%s takes one of %s, not \"%s\"", flag->name, flag_choices(flag).s, value);
    if (flag->type == WEIGHTED_PATHS)
        die("--%s takes a weight from %.10g to %.10g, a colon and a path, such as 0.7:corpus, not \"%s\"", flag->name,
            flag->least, flag->most, value);
    die("--%s takes a %snumber from %.10g to %.10g, not \"%s\"", flag->name, flag->type == COUNT ? "whole " : "",
        flag->least, flag->most, value);
}

static inline void add_weighted_path(WeightedPaths *list, const Flag *flag, const char *value) {
    check_flag_value(flag, value);
    if (list->count == MAX_WEIGHTED_PATHS)
        die("--%s can be given %d times at most; let a folder or a quoted glob stand for several paths", flag->name,
            MAX_WEIGHTED_PATHS);
    const char *path = strchr(value, ':') + 1;
    list->at[list->count++] = (WeightedPath){.word = value, .name = path, .path = path, .weight = strtod(value, NULL)};
}

// Parses a value into its field. A string is not copied, so it must outlive `values`. If this and flag_get are inlined
// where `values` is a small struct, gcc warns of types of flag that the struct does not have.
NOT_INLINED static void flag_set(void *values, const Flag *flag, const char *value) {
    check_flag_value(flag, value);
    void *field = (char *)values + flag->field;
    const bool automatic = is_auto_for(flag, value);
    if (is_string_flag(flag)) *(const char **)field = value;
    if (flag->type == COUNT) *(size_t *)field = automatic ? AUTO : (size_t)strtod(value, NULL);
    if (flag->type == REAL) *(double *)field = automatic ? NAN : strtod(value, NULL);
    if (flag->type == CHOICE) *(int *)field = choice_index(flag_choices(flag).s, value);
    if (flag->type == SWITCH) *(bool *)field = equal(value, "true");
    if (flag->type == WEIGHTED_PATHS) add_weighted_path((WeightedPaths *)field, flag, value);
}

static inline void flag_set_default(void *values, const Flag *flag) {
    if (flag->initial) flag_set(values, flag, flag->initial);
}

static inline Text weighted_paths_text(const WeightedPaths *list) {
    Text words = text("%.1000s", list->count ? list->at[0].word : "none");
    for (size_t i = 1; i < list->count; i++) words = text("%.1000s %.1000s", words.s, list->at[i].word);
    return text("%.1000s", words.s);
}

// Returns a value as a user would type it. Only the first 1000 bytes of a string or a list are kept.
NOT_INLINED static Text flag_get(const void *values, const Flag *flag) {
    const void *field = (const char *)values + flag->field;
    switch (flag->type) {
    case COUNT: return *(const size_t *)field == AUTO ? text("auto") : text("%zu", *(const size_t *)field);
    case REAL: return isnan(*(const double *)field) ? text("auto") : json_real(*(const double *)field);
    case CHOICE: return choice_name(flag_choices(flag).s, *(const int *)field);
    case SWITCH: return text("%s", *(const bool *)field ? "true" : "false");
    case WEIGHTED_PATHS: return weighted_paths_text(flag_paths(values, flag));
    default: return text("%.1000s", flag_string(values, flag) ? flag_string(values, flag) : "none");
    }
}

static inline bool flag_differs(const void *a, const void *b, const Flag *flag) {
    return !equal(flag_get(a, flag).s, flag_get(b, flag).s);
}

static inline void flag_copy(void *to, const void *from, const Flag *flag) {
    size_t size = flag->type == SWITCH ? sizeof(bool) : flag->type == CHOICE ? sizeof(int) : sizeof(size_t);
    if (flag->type == WEIGHTED_PATHS) size = sizeof(WeightedPaths);
    memcpy((char *)to + flag->field, (const char *)from + flag->field, size);
}

// Writes a number, a choice or a switch under this key.
static inline void flag_write_json(JsonWriter *w, const char *key, const void *values, const Flag *flag) {
    const Text value = flag_get(values, flag);
    if (flag->type == CHOICE || equal(value.s, "auto")) json_put_string(w, key, value.s);
    else fputs(value.s, json_key(w, key));
}

// ---------------------------------------------------------------------------------------------------------------------
// The command line

// Prints a row's line of --help.
static inline void print_flag(FILE *f, const Flag *flag) {
    static const char *const placeholders[] = {[COUNT] = " N",
                                               [REAL] = " X",
                                               [CHOICE] = " NAME",
                                               [SWITCH] = "",
                                               [PATH] = " PATH",
                                               [STRING] = " TEXT",
                                               [WEIGHTED_PATHS] = " WEIGHT:PATH"};
    if (flag->type == HEADING) {
        fprintf(f, "\n%s:\n", flag->name);
        return;
    }
    fprintf(f, "  --%-18s %s", text("%s%s", flag->name, placeholders[flag->type]).s, flag->help);
    if (flag->type == CHOICE) fprintf(f, ": %s", flag_choices(flag).s);
    const char *initial = flag->type == SWITCH ? "off" : flag->initial ? flag->initial : "none";
    fprintf(f, " [%s]\n", flag->by_family ? "the family's" : initial);
}

static inline bool is_help_flag(const char *word) { return equal(word, "--help") || equal(word, "-h"); }

// The lines of --help for the two flags that every program has.
static const char HELP_AND_VERSION[] = "  --help               print this\n"
                                       "  --version            print the version\n";

// Returns the Levenshtein distance: how many insertions, deletions and changes of a letter turn a into b.
static inline size_t edit_distance(const char *a, const char *b) {
    size_t row[32];
    const size_t n = min_size(strlen(b), LENGTH(row) - 1);
    for (size_t j = 0; j <= n; j++) row[j] = j;
    for (; *a; a++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= n; j++) {
            const size_t changed = diagonal + (*a != b[j - 1]);
            diagonal = row[j];
            row[j] = min_size(changed, min_size(row[j], row[j - 1]) + 1);
        }
    }
    return row[n];
}

// Returns the flag of this name. If there is none, the error suggests the nearest.
static inline const Flag *find_flag(const Flag *table, size_t rows, const char *name) {
    const Flag *nearest = NULL;
    size_t least = 3; // no flag is suggested from this far away
    for (const Flag *flag = table; flag < table + rows; flag++) {
        if (flag->type == HEADING) continue;
        if (equal(name, flag->name)) return flag;
        const size_t distance = edit_distance(name, flag->name);
        if (distance >= least) continue;
        least = distance;
        nearest = flag;
    }
    if (nearest) die("there is no --%s; did you mean --%s?", name, nearest->name);
    die("there is no --%s; --help lists the flags", name);
}

// Whether a word of the command line is "--name" or "--name=value", for one of the table's flags.
static inline bool names_a_flag(const Flag *table, size_t rows, const char *word) {
    const Text start = text("%.*s", (int)min_size(strcspn(word, "="), 100), word);
    for (const Flag *flag = table; flag < table + rows; flag++)
        if (flag->type != HEADING && equal(start.s, text("--%s", flag->name).s)) return true;
    return false;
}

// Parses "--name=value", "--name value" or "--switch" at argv[*i], and leaves *i at the last word that it took.
// Returns the flag's row.
static inline const Flag *parse_flag(void *values, const Flag *table, size_t rows, int argc, char **argv, int *i) {
    const char *word = argv[*i] + strlen("--");
    const char *equals = strchr(word, '=');
    const Flag *flag = find_flag(table, rows, text("%.*s", (int)strcspn(word, "="), word).s);
    if (equals || flag->type == SWITCH) {
        flag_set(values, flag, equals ? equals + 1 : "true");
        return flag;
    }
    // Text, such as a prompt, may begin with two dashes. Another flag in its place means that it was forgotten.
    const char *next = *i + 1 < argc ? argv[*i + 1] : NULL;
    const bool has_value = next && !(flag->type == STRING ? names_a_flag(table, rows, next) : starts_with(next, "--"));
    if (!has_value) die("--%s needs a value: %s", flag->name, flag->help);
    flag_set(values, flag, argv[++*i]);
    return flag;
}
