// A decoded kernel. Registers, constants, addresses of variables and special registers are all rows of one register
// file, with a 64-bit slot for each lane, so every operand is a row. Calls are inlined.
#pragma once
#include "card.h"

enum { WARP = 32, MAX_WARPS = 32, MAX_OPERANDS = 8 };
typedef uint64_t Row[WARP];
typedef uint32_t Mask; // of lanes, or of warps
#define ALL_LANES 0xFFFFFFFFU

// Generic addresses of the other spaces start at multiples of this, where no host or device pointer can be.
#define WINDOW ((uint64_t)1 << 56)
typedef enum { GLOBAL, SHARED, LOCAL, PARAM, GENERIC } Space;
enum { CONSTANT_SPACE = -1 }; // the variant of ld.const, which reads global memory but is not counted

typedef enum { NO_TYPE, BITS, UNSIGNED, SIGNED, FLOAT, BFLOAT } Kind;
typedef struct {
    Kind kind;
    unsigned bits, count; // bf16x2 is two of 16 bits
} Type;

static inline bool is_float(Type t) { return t.kind >= FLOAT; }

// The modifiers that change a result. Hints about caches and scopes have no name here.
// clang-format off
#define MODIFIERS(X)                                                                                                   \
    X(eq) X(ne) X(lt) X(le) X(gt) X(ge) X(equ) X(neu) X(ltu) X(leu) X(gtu) X(geu) X(num) X(nan) X(lo) X(ls) X(hi) X(hs) \
    X(rz) X(rm) X(rp) X(rni) X(rzi) X(rmi) X(rpi) X(ftz) X(sat) X(NaN) X(wide) X(l) X(clamp) X(shiftamt) X(to)         \
    X(and) X(or) X(xor) X(add) X(inc) X(dec) X(min) X(max) X(exch) X(cas) X(popc)                                      \
    X(up) X(down) X(bfly) X(all) X(any) X(uni) X(ballot) X(arrive) X(red) X(trans) X(m16n8k8) X(relaxed)   \
    X(acquire) X(release) X(noinc) X(read)
// clang-format on
#define AS_MODIFIER(name) M_##name,
typedef enum { MODIFIERS(AS_MODIFIER) NUM_MODIFIERS } Modifier;
static_assert(NUM_MODIFIERS <= 64, "they are bits of one word");

// A register or constant, the list {a, b} or a|b, or the address [a + offset], or [a, {b, c}].
typedef struct {
    uint32_t *rows;
    size_t count;
    int64_t offset;
    bool negated, is_predicate;
} Operand;

typedef struct {
    const char *file;
    int line;
} Place;

typedef enum {
    PLAIN,
    BRANCH,
    EXIT,
    WHOLE_WARP, // waits for all lanes of the warp
    MEMBERS,    // waits for the lanes that its last operand names
} Flow;

typedef struct Warp Warp;
typedef struct Instruction Instruction;
typedef void Handler(Warp *w, const Instruction *in, Mask lanes);

struct Instruction {
    Handler *run;
    Flow flow;
    int variant; // tells apart the opcodes that share a handler
    Type type, second_type;
    Space space;
    uint64_t modifiers;
    Operand guard, op[MAX_OPERANDS];
    size_t operands, target;
    bool names_sums; // it uses a register that a wgmma sums into
    const char *name;
    Place place, outermost; // its own source line, and that of the kernel where it was inlined
};

static inline bool has(const Instruction *in, Modifier m) { return in->modifiers >> m & 1; }

typedef enum { CONSTANT, TID, NTID, CTAID, NCTAID, LANEID, WARPID, LANEMASK, DYNAMIC_SIZE, DYNAMIC_START } Source;

// A row that is filled in before a block starts.
typedef struct {
    uint32_t row;
    Source source;
    uint64_t value; // the constant, or which of x, y and z, or which comparison
} Preset;

typedef struct {
    size_t offset, size;
} Extent;

typedef struct {
    const char *name;
    Instruction *code;
    Preset *presets;
    Extent *params, *shared; // each parameter, and each static shared variable
    size_t length, preset_count, param_count, shared_count, rows;
    size_t param_size, local_size, static_shared, shared_end;
    size_t max_threads, required[3]; // from __launch_bounds__
    size_t registers;                // that each thread starts with, if those bounds fix it; else 0
    bool *is_sum;                    // by row
    size_t max_dynamic;              // as cudaFuncSetAttribute left it
} Kernel;

enum {
    SHARED_START = 1024, // as on the card, the first kilobyte is not the kernel's
    SHARED_GAP = 4096,   // a static array is followed by a gap of its own size, up to this
};
static inline size_t dynamic_start(const Kernel *k) { return round_up(k->shared_end, 1024); }
