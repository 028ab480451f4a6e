// From a kernel's tokens to its instructions. This happens once, when the kernel is first used.
#pragma once
#include "opcodes.h"
#include "temporaries.h"

typedef struct {
    const char *name;
    enum { REGISTER, VARIABLE, LABEL, TARGETS } kind;
    uint32_t *rows; // of a register, or of each in %r<count>; 0 until it is used
    size_t count;
    bool is_predicate;
    Space space;
    uint64_t value;       // a variable's address, or a label's instruction
    const Token *targets; // of a brx
} Symbol;

// A branch whose label may be yet to come.
typedef struct {
    const char *label;
    size_t instruction;
} Jump;

// A .loc, and the line of the kernel that it was inlined at.
typedef struct {
    size_t file, line, column;
    Place outermost;
} Location;

typedef struct {
    Module *module;
    Kernel *kernel;
    Symbol *symbols; // innermost scope last
    Jump *jumps;
    Location *locations;
    size_t symbol_count, jump_count, location_count, call_depth;
    Symbol *shared; // the module's shared variables that this kernel uses
    size_t shared_count;
    Place place, outermost;
    const char *unknown; // a name in the current instruction that we cannot give a value
} Decoder;

enum { SINK_ROW = 0, MAX_CALL_DEPTH = 32 };
#define RETURN_LABEL "return from here"

// ---------------------------------------------------------------------------------------------------------------------
// Names and rows

static uint32_t preset_row(Decoder *d, Source source, uint64_t value) {
    Kernel *k = d->kernel;
    for (const Preset *p = k->presets; p < k->presets + k->preset_count; p++)
        if (p->source == source && p->value == value) return p->row;
    *APPEND(k->presets, k->preset_count) = (Preset){(uint32_t)k->rows, source, value};
    return (uint32_t)k->rows++;
}

static uint32_t special_row(Decoder *d, const char *name) {
    static const char *const vectors[] = {
        [TID] = "%tid.", [NTID] = "%ntid.", [CTAID] = "%ctaid.", [NCTAID] = "%nctaid."};
    static const char *const masks[] = {[BELOW] = "%lanemask_lt",
                                        [EQUAL] = "%lanemask_eq",
                                        [BELOW | EQUAL] = "%lanemask_le",
                                        [ABOVE] = "%lanemask_gt",
                                        [ABOVE | EQUAL] = "%lanemask_ge"};
    for (Source s = TID; s <= NCTAID; s++)
        if (starts_with(name, vectors[s])) return preset_row(d, s, (uint64_t)(name[strlen(vectors[s])] - 'x') % 3);
    for (size_t i = 0; i < LENGTH(masks); i++)
        if (masks[i] && equal(name, masks[i])) return preset_row(d, LANEMASK, i);
    if (equal(name, "%laneid")) return preset_row(d, LANEID, 0);
    if (equal(name, "%warpid")) return preset_row(d, WARPID, 0);
    if (equal(name, "%dynamic_smem_size")) return preset_row(d, DYNAMIC_SIZE, 0);
    if (starts_with(name, "%reserved_smem_offset") || starts_with(name, "%cluster_cta"))
        return preset_row(d, CONSTANT, 0);
    if (equal(name, "WARP_SZ")) return preset_row(d, CONSTANT, WARP);
    if (!equal(name, "_")) d->unknown = name;
    return SINK_ROW;
}

static Symbol *find_symbol(const Decoder *d, const char *name, size_t *index) {
    for (Symbol *s = d->symbols + d->symbol_count; s-- > d->symbols;) {
        *index = 0;
        if (*s->name != *name) continue; // most symbols are labels, and most names are registers
        if (!s->count && equal(s->name, name)) return s;
        if (!s->count || !starts_with(name, s->name)) continue;
        char *end;
        *index = strtoul(name + strlen(s->name), &end, 10);
        if (end > name + strlen(s->name) && !*end && *index < s->count) return s;
    }
    return NULL;
}

// Gives a variable its place. The parameters of calls live in local memory.
static Symbol place_variable(Decoder *d, Variable v, Space space) {
    Kernel *k = d->kernel;
    size_t *end = space == SHARED ? &k->shared_end : space == LOCAL ? &k->local_size : &k->param_size;
    Extent extent = {round_up(*end, v.alignment), v.size};
    *end = extent.offset + v.size + (space == SHARED ? round_up(min_size(v.size, SHARED_GAP), 128) : 0);
    if (space == SHARED)
        *APPEND(k->shared, k->shared_count) = extent,
                           k->static_shared = round_up(k->static_shared, v.alignment) + v.size;
    if (space == PARAM) *APPEND(k->params, k->param_count) = extent;
    return (Symbol){v.name, VARIABLE, .space = space, .value = extent.offset};
}

// A shared variable has one place, however often its function is inlined.
static Symbol place_shared(Decoder *d, Variable v) {
    for (size_t i = 0; i < d->shared_count; i++)
        if (d->shared[i].name == v.name) return d->shared[i];
    return *APPEND(d->shared, d->shared_count) = place_variable(d, v, SHARED);
}

// The row of a register, or of a variable's address. For a variable it also gives the space.
static uint32_t named_row(Decoder *d, const char *name, Operand *op, Space *space) {
    size_t index;
    Symbol *s = find_symbol(d, name, &index);
    if (s && s->kind == REGISTER) {
        op->is_predicate = s->is_predicate;
        return s->rows[index] ? s->rows[index] : (s->rows[index] = (uint32_t)d->kernel->rows++);
    }
    if (s && s->kind == VARIABLE) {
        *space = s->space;
        return preset_row(d, CONSTANT, s->value);
    }
    Global *g = find_global(d->module, name);
    if (!g || is(g->at, ".entry") || is(g->at, ".func")) return special_row(d, name);
    *space = space_named(g->at->s + 1);
    if (*space == GLOBAL) return preset_row(d, CONSTANT, global_storage(d->module, g)->first);
    Variable v = parse_variable(&(const Token *){g->at + 1});
    return v.size ? preset_row(d, CONSTANT, place_shared(d, v).value) : preset_row(d, DYNAMIC_START, 0);
}

// ---------------------------------------------------------------------------------------------------------------------
// Instructions

static Operand parse_operand(Decoder *d, const Token **t, Instruction *in) {
    Operand op = {.negated = accept(t, "!")};
    bool list = accept(t, "{") || accept(t, "("), address = !list && accept(t, "[");
    Space space = GENERIC;
    do {
        uint32_t row = is_number(*t) ? preset_row(d, CONSTANT, parse_number(t)) : named_row(d, (*t)++->s, &op, &space);
        *APPEND(op.rows, op.count) = row;
    } while (accept(t, list ? "," : "|"));
    if (accept(t, "+") || is(*t, "-")) op.offset = (int64_t)parse_number(t);
    if (list && !accept(t, ")")) expect(t, "}");
    if (list && accept(t, "|")) d->unknown = "a predicate beside a vector";
    if (address && accept(t, ",")) {
        Operand corner = parse_operand(d, t, in);
        for (size_t i = 0; i < corner.count; i++) *APPEND(op.rows, op.count) = corner.rows[i];
        free(corner.rows);
    }
    if (address) expect(t, "]");
    if (address && space != GENERIC) in->space = space;
    if (!address && op.offset) { // mov and cvta may add to a variable's address
        Preset base = {0};
        for (size_t i = 0; i < d->kernel->preset_count; i++)
            if (d->kernel->presets[i].row == op.rows[0]) base = d->kernel->presets[i];
        op.rows[0] = preset_row(d, base.source, base.value + (uint64_t)op.offset);
    }
    return op;
}

static size_t emit(Decoder *d, Instruction in, Operand guard) {
    if (d->unknown)
        in = (Instruction){run_unimplemented, .name = copy_string(text("%s with %.200s", in.name, d->unknown).s)};
    d->unknown = NULL;
    in.guard = guard;
    in.place = d->place;
    in.outermost = d->outermost;
    *APPEND(d->kernel->code, d->kernel->length) = in;
    return d->kernel->length - 1;
}

static void emit_jump(Decoder *d, const char *label, Operand guard) {
    size_t instruction = emit(d, decode_opcode("bra"), guard);
    *APPEND(d->jumps, d->jump_count) = (Jump){label, instruction};
}

static Operand single(uint32_t row) { return (Operand){memcpy(allocate(1, sizeof row), &row, sizeof row), 1}; }

// A table of branches becomes a comparison and a branch for each entry.
static void decode_indexed_branch(Decoder *d, const Token **t, Operand guard) {
    if (guard.count) stop("a predicated brx.idx is not implemented");
    Instruction test = decode_opcode("setp.eq.u32");
    test.op[0] = single((uint32_t)d->kernel->rows++);
    test.op[1] = parse_operand(d, t, &test);
    test.operands = 3;
    expect(t, ",");
    const Symbol *table = find_symbol(d, (*t)++->s, &(size_t){0});
    assert(table);
    for (const Token *label = table->targets; !is(label - 1, ";"); label += 2) {
        test.op[2] = single(preset_row(d, CONSTANT, (uint64_t)(label - table->targets) / 2));
        emit(d, test, guard);
        emit_jump(d, label->s, test.op[0]);
    }
    emit(d, decode_opcode("trap"), guard);
}

static void decode_block(Decoder *d, const Token **t, size_t outer_symbols, bool is_body);

// Makes the names in a function's list stand for the variables in a call's.
static void bind_parameters(Decoder *d, const Token *formal, const Token *actual) {
    for (formal++, actual++; accept(&formal, ".param"); accept(&formal, ","), actual += 2) {
        const Symbol *given = find_symbol(d, actual->s, &(size_t){0});
        assert(given);
        Symbol bound = *given;
        bound.name = parse_variable(&formal).name;
        *APPEND(d->symbols, d->symbol_count) = bound;
    }
    expect(&formal, ")");
}

static void decode_call(Decoder *d, const Token **t, Operand guard) {
    const Token *results = is(*t, "(") ? *t : NULL, *name = results ? skip_brackets(results) + 1 : *t;
    const Token *arguments = is(name + 1, ",") && is(name + 2, "(") ? name + 2 : NULL;
    while (!is(*t, ";")) ++*t;
    const Global *g = find_global(d->module, name->s);
    const Token *body = g ? g->at : *t;
    while (!is(body, "{") && !is(body, ";")) body++;
    if (!g || is(body, ";") || d->call_depth == MAX_CALL_DEPTH) {
        Instruction in = {
            is(name, "vprintf")        ? run_printf
            : is(name, "__assertfail") ? run_assert
                                       : run_unimplemented,
            .operands = 1,
            .name = copy_string(
                text("a %scall to %.200s", is(body, "{") ? "recursive " : "", g ? name->s : "a pointer").s)};
        if (in.run != run_unimplemented && arguments) in.op[0] = parse_operand(d, &arguments, &in);
        emit(d, in, guard);
        return;
    }
    size_t outer_symbols = d->symbol_count;
    const Token *formal = g->at + 1;
    if (results) bind_parameters(d, formal, results);
    if (arguments) bind_parameters(d, (results ? skip_brackets(formal) : formal) + 1, arguments);
    guard.negated = !guard.negated;
    size_t skip = guard.count ? emit(d, decode_opcode("bra"), guard) : SIZE_MAX;
    Place place = d->place, outermost = d->outermost;
    d->call_depth++;
    decode_block(d, &body, outer_symbols, true);
    d->call_depth--;
    d->place = place;
    d->outermost = outermost;
    if (skip != SIZE_MAX) d->kernel->code[skip].target = d->kernel->length;
}

static void decode_instruction(Decoder *d, const Token **t) {
    Operand guard = accept(t, "@") ? parse_operand(d, t, &(Instruction){0}) : (Operand){0};
    const char *name = (*t)++->s;
    Instruction in = decode_opcode(name);
    if (equal(name, "call") || equal(name, "call.uni")) decode_call(d, t, guard);
    else if (starts_with(name, "brx.idx")) decode_indexed_branch(d, t, guard);
    else if (equal(name, "ret") || equal(name, "ret.uni"))
        d->call_depth ? emit_jump(d, RETURN_LABEL, guard) : (void)emit(d, decode_opcode("exit"), guard);
    else if (in.flow == BRANCH) emit_jump(d, (*t)++->s, guard);
    else {
        while (in.run == run_unimplemented && !is(*t, ";")) ++*t;
        for (; !is(*t, ";") && in.operands < MAX_OPERANDS; accept(t, ",")) {
            Operand op = parse_operand(d, t, &in);
            in.op[in.operands++] = op;
        }
        emit(d, in, guard);
    }
    expect(t, ";");
}

// ---------------------------------------------------------------------------------------------------------------------
// Declarations and scopes

static void declare_registers(Decoder *d, const Token **t) {
    bool is_predicate = is(*t, ".pred");
    for (; *(*t)->s == '.'; ++*t)
        if (starts_with((*t)->s, ".v")) stop("vector registers in PTX are not implemented");
    do {
        Symbol s = {(*t)++->s, REGISTER, .is_predicate = is_predicate};
        if (accept(t, "<")) {
            s.count = parse_number(t);
            expect(t, ">");
        }
        s.rows = allocate(s.count + 1, sizeof *s.rows);
        *APPEND(d->symbols, d->symbol_count) = s;
    } while (accept(t, ","));
    expect(t, ";");
}

static Location parse_location(const Token *t) {
    return (Location){strtoul(t[0].s, NULL, 10), strtoul(t[1].s, NULL, 10), strtoul(t[2].s, NULL, 10)};
}

// .loc file line column, and perhaps: function_name label, inlined_at file line column
static void note_location(Decoder *d, const Token **t) {
    const Token *end = next_line(*t - 1);
    Location here = parse_location(*t);
    here.outermost = d->place =
        (Place){here.file < d->module->file_count ? d->module->files[here.file] : "?", (int)here.line};
    if (is(end - 4, "inlined_at")) {
        const Location caller = parse_location(end - 3);
        for (const Location *l = d->locations + d->location_count; l-- > d->locations;) {
            if (l->file != caller.file || l->line != caller.line || l->column != caller.column) continue;
            here.outermost = l->outermost;
            break;
        }
    }
    if (!d->call_depth) d->outermost = here.outermost;
    *APPEND(d->locations, d->location_count) = here;
    *t = end;
}

// Settles the jumps to this scope's labels, and forgets its names.
static void close_scope(Decoder *d, size_t outer_symbols, size_t outer_jumps) {
    size_t kept = outer_jumps;
    for (size_t i = outer_jumps; i < d->jump_count; i++) {
        const Symbol *label = find_symbol(d, d->jumps[i].label, &(size_t){0});
        if (label && label >= d->symbols + outer_symbols)
            d->kernel->code[d->jumps[i].instruction].target = label->value;
        else d->jumps[kept++] = d->jumps[i];
    }
    d->jump_count = kept;
    for (size_t i = outer_symbols; i < d->symbol_count; i++) free(d->symbols[i].rows);
    d->symbol_count = outer_symbols;
}

static void decode_block(Decoder *d, const Token **t, size_t outer_symbols, bool is_body) {
    size_t outer_jumps = d->jump_count;
    for (expect(t, "{"); !accept(t, "}");) {
        Symbol s = {(*t)->s, LABEL, .value = d->kernel->length};
        if (is(*t, "{")) decode_block(d, t, d->symbol_count, false);
        else if (accept(t, ".loc")) note_location(d, t);
        else if (accept(t, ".reg")) declare_registers(d, t);
        else if (accept(t, ".pragma")) *t += 2;
        else if (is(*t, ".shared") || is(*t, ".local") || is(*t, ".param")) {
            s = is((*t)++, ".shared") ? place_shared(d, parse_variable(t))
                                      : place_variable(d, parse_variable(t), LOCAL);
            *APPEND(d->symbols, d->symbol_count) = s;
            expect(t, ";");
        } else if (is(*t + 1, ":")) {
            *t += 2;
            bool is_table = is(*t, ".branchtargets") || is(*t, ".callprototype");
            if (is_table) {
                s.kind = TARGETS;
                s.targets = *t + 1;
            }
            while (is_table && !is((*t)++, ";")) continue;
            *APPEND(d->symbols, d->symbol_count) = s;
        } else if (!accept(t, ";")) {
            decode_instruction(d, t);
        }
    }
    if (is_body) *APPEND(d->symbols, d->symbol_count) = (Symbol){RETURN_LABEL, LABEL, .value = d->kernel->length};
    close_scope(d, outer_symbols, outer_jumps);
}

// What stands between a kernel's parameters and its body.
static void decode_bounds(Kernel *k, const Token **t) {
    while (!is(*t, "{")) {
        const char *directive = (*t)++->s;
        size_t sizes[3] = {1, 1, 1};
        for (size_t i = 0; i < 3 && is_number(*t); i++, accept(t, ",")) sizes[i] = parse_number(t);
        if (equal(directive, ".maxntid")) k->max_threads = sizes[0] * sizes[1] * sizes[2];
        else if (equal(directive, ".reqntid")) memcpy(k->required, sizes, sizeof sizes);
        else if (equal(directive, ".pragma")) *t += 2;
        else if (equal(directive, ".maxnreg")) k->registers = sizes[0];
        else if (equal(directive, ".minnctapersm"))
            k->registers = min_size(65536 / (round_up(k->max_threads, 128) * sizes[0]), 255) / 8 * 8;
        else stop("%s on kernel %.300s is not implemented", directive, k->name);
    }
}

// For the current device, whose variables' addresses are in it.
static Kernel *decode_kernel(Module *m, const Global *entry, const char *name) {
    Kernel *k = allocate(1, sizeof *k);
    *k = (Kernel){name, .rows = SINK_ROW + 1, .shared_end = SHARED_START, .max_threads = 1024};
    Decoder d = {m, k, .place.file = "?", .outermost.file = "?"};
    const Token *t = entry->at + 2;
    if (accept(&t, "(")) {
        for (; accept(&t, ".param"); accept(&t, ",")) {
            Symbol parameter = place_variable(&d, parse_variable(&t), PARAM);
            *APPEND(d.symbols, d.symbol_count) = parameter;
        }
        expect(&t, ")");
    }
    decode_bounds(k, &t);
    decode_block(&d, &t, 0, true);
    emit(&d, decode_opcode("exit"), (Operand){0});
    if (d.jump_count) stop("kernel %.300s branches to %s, which it does not have", name, d.jumps[0].label);
    find_sums(k);
    share_rows(k);
    k->local_size = round_up(k->local_size, 16);
    k->max_dynamic = DEFAULT_SHARED - min_size(k->static_shared, DEFAULT_SHARED);
    free(d.symbols);
    free(d.jumps);
    free(d.locations);
    free(d.shared);
    return k;
}
