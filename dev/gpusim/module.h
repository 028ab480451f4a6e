// From a fat binary to PTX tokens, with an index of the functions, variables and source files in them.
#pragma once
#include "memory.h"
#include "ptx.h"
#include <ctype.h>

typedef struct {
    const char *s;
    int line;
} Token;

// A name at the top level of a module.
typedef struct {
    const char *name;
    const Token *at; // a function's .entry or .func, or a variable's state space
    Allocation *storage[MAX_GPUS];
} Global;

typedef struct {
    const char *fatbin;
    Token *tokens; // NULL until it is first used
    Global *globals;
    const char **files;
    size_t token_count, global_count, file_count;
    int arch;
} Module;

// ---------------------------------------------------------------------------------------------------------------------
// Fat binaries

typedef struct {
    uint32_t magic;
    uint16_t version, header_size;
    uint64_t size;
} FatHeader;

typedef struct {
    uint16_t kind, version;
    uint32_t header_size;
    uint64_t size;
    uint32_t compressed_size, unused, ptx_version, arch;
} FatEntry;

// The newest PTX that the card can run, or NULL if the program was not built for a card like it.
static const char *choose_ptx(Module *m) {
    const FatHeader *header = (const FatHeader *)m->fatbin;
    if (header->magic != 0xBA55ED50) stop("a fat binary has an unknown format; build without -rdc and -dlto");
    const char *best = NULL, *first = m->fatbin + header->header_size;
    bool has_machine_code = false;
    for (const char *at = first; at < first + header->size;) {
        const FatEntry *entry = (const FatEntry *)at;
        const char *payload = at + entry->header_size;
        int arch = (int)entry->arch;
        at = payload + entry->size;
        if (arch > card.model->arch) continue;
        has_machine_code |= entry->kind == 2 && arch / 10 == card.model->arch / 10;
        if (entry->kind != 1) continue;
        if (entry->compressed_size) stop("the program's PTX is compressed; build it with --no-compress");
        bool specific = strstr(payload, text(".target sm_%da", arch).s); // runs on that architecture alone
        if ((specific && arch != card.model->arch) || arch + specific <= m->arch) continue;
        best = payload;
        m->arch = arch;
    }
    if (!best && has_machine_code)
        stop("the program has machine code but no PTX; build it with -gencode arch=compute_80,code=[sm_80,compute_80]");
    return best;
}

// ---------------------------------------------------------------------------------------------------------------------
// Tokens

static bool is_word(char c) { return isalnum((unsigned char)c) || (c && strchr("_$%.", c)); }

static size_t token_length(const char *s) {
    if (*s == '"') return strcspn(s + 1, "\"") + 2;
    size_t n = 0;
    while (is_word(s[n]) || starts_with(s + n, "::")) n += s[n] == ':' ? 2 : 1;
    return max_size(n, 1);
}

// The last token is empty.
static void tokenize(Module *m, const char *s) {
    char *copy = allocate(2 * strlen(s) + 1, 1);
    for (int line = 1; *s;) {
        if (isspace((unsigned char)*s)) line += *s++ == '\n';
        else if (s[0] == '/' && s[1] == '/') s += strcspn(s, "\n");
        else {
            size_t n = token_length(s);
            *APPEND(m->tokens, m->token_count) = (Token){memcpy(copy, s, n), line};
            s += n;
            copy += n + 1;
        }
    }
    *APPEND(m->tokens, m->token_count) = (Token){copy, -1};
}

static bool is(const Token *t, const char *s) { return *t->s == *s && equal(t->s, s); }

static bool accept(const Token **t, const char *s) { return is(*t, s) ? ++*t, true : false; }

static void expect(const Token **t, const char *s) {
    if (!accept(t, s))
        stop("line %d of the PTX has \"%s\" where \"%s\" was expected, which is not implemented", (*t)->line, (*t)->s,
             s);
}

static const Token *next_line(const Token *t) {
    for (int line = t->line; t->line == line;) t++;
    return t;
}

// Past the bracket that closes the one at t.
static const Token *skip_brackets(const Token *t) {
    int depth = 0;
    do depth += (is(t, "{") || is(t, "(")) - (is(t, "}") || is(t, ")"));
    while (*(++t)->s && depth);
    return t;
}

// ---------------------------------------------------------------------------------------------------------------------
// Types, numbers and variables

static Type type_named(const char *name) {
    static const char *const prefixes[] = {
        [BITS] = "b", [UNSIGNED] = "u", [SIGNED] = "s", [FLOAT] = "f", [BFLOAT] = "bf"};
    if (equal(name, "pred")) return (Type){BITS, 1, 1};
    for (Kind kind = BITS; kind <= BFLOAT; kind++) {
        if (!starts_with(name, prefixes[kind])) continue;
        char *end;
        unsigned bits = (unsigned)strtoul(name + strlen(prefixes[kind]), &end, 10);
        bool pair = kind >= FLOAT && bits == 16 && equal(end, "x2");
        if ((bits == 8 || bits == 16 || bits == 32 || bits == 64) && (!*end || pair))
            return (Type){kind, bits, pair ? 2 : 1};
    }
    return (Type){NO_TYPE};
}

static bool is_number(const Token *t) { return isdigit((unsigned char)*t->s) || is(t, "-"); }

// An integer, or the bits of a float that is spelled 0f or 0d.
static uint64_t parse_number(const Token **t) {
    bool negative = accept(t, "-");
    const char *s = (*t)++->s;
    char *end;
    bool bits = s[0] == '0' && s[1] && strchr("fFdD", s[1]);
    uint64_t value = bits ? strtoull(s + 2, &end, 16) : strtoull(s, &end, 0);
    if ((*end && !equal(end, "U")) || (bits && negative)) stop("the PTX number %s is not implemented", s);
    return negative ? -value : value;
}

typedef struct {
    const char *name;
    size_t size, alignment, element; // the size of an extern array is 0
} Variable;

// From after the state space to after the dimensions.
static Variable parse_variable(const Token **t) {
    Variable v = {0};
    size_t vector = 1;
    bool pointer = false; // after .ptr, an alignment is that of what it points to
    while (*(*t)->s == '.') {
        const char *word = (*t)++->s + 1;
        pointer |= equal(word, "ptr");
        if (equal(word, "align")) *(pointer ? &(size_t){0} : &v.alignment) = parse_number(t);
        else if (equal(word, "v2") || equal(word, "v4")) vector = (size_t)(word[1] - '0');
        else if (type_named(word).kind) v.element = type_named(word).bits * type_named(word).count / 8;
        else if (!pointer) stop(".%s in a PTX variable is not implemented", word);
    }
    v.name = (*t)++->s;
    v.size = v.element * vector;
    v.alignment = max_size(max_size(v.alignment, v.size), 1);
    for (; accept(t, "["); expect(t, "]")) v.size *= is(*t, "]") ? 0 : parse_number(t);
    return v;
}

// ---------------------------------------------------------------------------------------------------------------------
// The index

// The last one, since a function may be declared before it is defined.
static Global *find_global(const Module *m, const char *name) {
    for (size_t i = m->global_count; i-- > 0;)
        if (equal(m->globals[i].name, name)) return &m->globals[i];
    return NULL;
}

static const Token *index_statement(Module *m, const Token *t) {
    if (is(t, ".version") || is(t, ".target") || is(t, ".address_size")) return next_line(t);
    if (is(t, ".file")) {
        size_t number = strtoul(t[1].s, NULL, 10);
        while (m->file_count <= number) *APPEND(m->files, m->file_count) = "?";
        m->files[number] = strndup(t[2].s + 1, strlen(t[2].s) - 2);
        return next_line(t);
    }
    while (is(t, ".visible") || is(t, ".extern") || is(t, ".weak") || is(t, ".common")) t++;
    const Token *start = t++;
    bool variable = is(start, ".global") || is(start, ".const") || is(start, ".shared");
    if (variable) *APPEND(m->globals, m->global_count) = (Global){parse_variable(&t).name, start};
    if (is(start, ".entry") || is(start, ".func"))
        *APPEND(m->globals, m->global_count) = (Global){(is(t, "(") ? skip_brackets(t) : t)->s, start};
    while (*t->s && !is(t, ";") && (variable || !is(t, "{"))) t++;
    return is(t, "{") ? skip_brackets(t) : t + (*t->s != 0);
}

// Returns false if the module has nothing for this card.
static bool load_module(Module *m) {
    if (m->tokens) return true;
    const char *ptx = choose_ptx(m);
    if (!ptx) return false;
    tokenize(m, ptx);
    for (const Token *t = m->tokens; *t->s;) t = index_statement(m, t);
    return true;
}

// A __device__ or __constant__ variable on the current device. It starts as its initialiser, and then zeros.
static Allocation *global_storage(const Module *m, Global *g) {
    Allocation **storage = &g->storage[card.current];
    if (*storage) return *storage;
    const Token *t = g->at + 1;
    Variable v = parse_variable(&t);
    *storage = new_allocation(v.size, card.current);
    char *bytes = memset((*storage)->bytes, 0, v.size);
    for (size_t at = 0; !is(t, ";");) {
        if (!is_number(t) && !find_global(m, t->s)) {
            t++; // punctuation, or generic( )
            continue;
        }
        Global *other = is_number(t) ? NULL : find_global(m, t++->s);
        if (other && !is(other->at, ".global") && !is(other->at, ".const"))
            stop("%s holds function pointers, which are not implemented", v.name);
        uint64_t value = other ? global_storage(m, other)->first : parse_number(&t);
        if (other) accept(&t, ")");
        if (other && accept(&t, "+")) value += parse_number(&t);
        memcpy(bytes + at, &value, v.element);
        at += v.element;
    }
    return *storage;
}
