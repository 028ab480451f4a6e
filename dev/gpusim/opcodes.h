// The instruction table. A new instruction is a row here and a handler. An opcode or modifier that is not here stops
// the program with its name, when it is reached.
#pragma once
#include "mbarrier.h"
#include "module.h"
#include "wgmma.h"

static void run_nothing(Warp *w, const Instruction *in, Mask lanes) { (void)w, (void)in, (void)lanes; }

static void run_trap(Warp *w, const Instruction *in, Mask lanes) {
    (void)in;
    fault(w, first_lane(lanes), "the kernel trapped");
}

static void run_unimplemented(Warp *w, const Instruction *in, Mask lanes) {
    fault(w, first_lane(lanes), "%s is not implemented; add it to dev/gpusim", in->name);
}

typedef struct {
    const char *name;
    Handler *run;
    int variant;
    const char *modifiers; // those that the handler obeys or may ignore, between spaces
    Flow flow;
} Opcode;

#define ROUNDED " rn rz rm rp ftz sat "
#define COMPARED " eq ne lt le gt ge equ neu ltu leu gtu geu num nan lo ls hi hs and or xor ftz "
#define SPACES " global shared shared::cta local param const "
#define SCOPED " weak volatile relaxed acquire release acq_rel sc cta gpu sys gl "
#define CACHED                                                                                                      \
    " nc ca cg cs lu cv wb wt L1::evict_normal L1::evict_first L1::evict_last L1::evict_unchanged L1::no_allocate " \
    "L2::64B L2::128B L2::256B "
#define IN_SHARED " shared shared::cta shared::cluster "
#define TENSOR IN_SHARED "global 1d 2d 3d 4d 5d tile L2::cache_hint "
#define WGMMA_SHAPES " m64n8k16 m64n16k16 m64n32k16 m64n64k16 m64n96k16 m64n128k16 m64n192k16 m64n256k16 "
#define COMBINED " add inc dec min max and or xor exch cas noftz "

// clang-format off
static const Opcode opcodes[] = {
    {"add", run_arithmetic, ADD, ROUNDED},
    {"sub", run_arithmetic, SUB, ROUNDED},
    {"mul", run_arithmetic, MUL, ROUNDED "lo hi wide "},
    {"mad", run_arithmetic, MAD, ROUNDED "lo hi wide "},
    {"fma", run_arithmetic, MAD, ROUNDED},
    {"div", run_arithmetic, DIV, ROUNDED "approx full "},
    {"abs", run_arithmetic, ABS, " ftz "},
    {"neg", run_arithmetic, NEG, " ftz "},
    {"min", run_arithmetic, MIN, " ftz NaN "},
    {"max", run_arithmetic, MAX, " ftz NaN "},
    {"copysign", run_arithmetic, COPYSIGN, ""},
    {"rcp", run_arithmetic, RCP, ROUNDED "approx "},
    {"sqrt", run_arithmetic, SQRT, ROUNDED "approx "},
    {"rsqrt", run_arithmetic, RSQRT, " ftz approx "},
    {"ex2", run_arithmetic, EX2, " ftz approx "},
    {"lg2", run_arithmetic, LG2, " ftz approx "},
    {"sin", run_arithmetic, SIN, " ftz approx "},
    {"cos", run_arithmetic, COS, " ftz approx "},
    {"tanh", run_arithmetic, TANH, " approx "},
    {"rem", run_integer, REM, ""},
    {"and", run_integer, AND, ""},
    {"or", run_integer, OR, ""},
    {"xor", run_integer, XOR, ""},
    {"not", run_integer, NOT, ""},
    {"cnot", run_integer, CNOT, ""},
    {"shl", run_integer, SHL, ""},
    {"shr", run_integer, SHR, ""},
    {"shf", run_integer, SHF, " l r clamp wrap "},
    {"bfe", run_integer, BFE, ""},
    {"bfi", run_integer, BFI, ""},
    {"bmsk", run_integer, BMSK, " clamp wrap "},
    {"szext", run_integer, SZEXT, " clamp wrap "},
    {"popc", run_integer, POPC, ""},
    {"clz", run_integer, CLZ, ""},
    {"brev", run_integer, BREV, ""},
    {"bfind", run_integer, BFIND, " shiftamt "},
    {"prmt", run_integer, PRMT, ""},
    {"lop3", run_integer, LOP3, ""},
    {"selp", run_integer, SELP, ""},
    {"mov", run_move, 0, ""},
    {"cvt", run_convert, 0, ROUNDED "rni rzi rmi rpi "},
    {"cvta", run_convert_address, 0, SPACES "to "},
    {"isspacep", run_is_space, 0, " global shared local "},
    {"setp", run_set_predicate, 0, COMPARED},
    {"set", run_set, 0, COMPARED},

    {"ld", run_load, 0, SPACES SCOPED CACHED "v2 v4 "},
    {"ldu", run_load, 0, SPACES "v2 v4 "},
    {"st", run_store, 0, SPACES SCOPED CACHED "v2 v4 "},
    {"atom", run_atomic, WITH_RESULT, SPACES SCOPED COMBINED},
    {"red", run_atomic, 0, SPACES SCOPED COMBINED},
    {"cp.async.commit_group", run_commit, 0, ""},
    {"cp.async.wait_group", run_wait, 0, ""},
    {"cp.async.wait_all", run_wait, 0, ""},
    {"cp.async", run_copy, 0, SPACES CACHED},
    {"membar", run_nothing, 0, SCOPED}, // stores reach memory in program order here
    {"fence", run_nothing, 0, SCOPED},
    {"prefetch", run_nothing, 0, " global local L1 L2 "},
    {"nanosleep", run_nothing, 0, ""},

    {"bra", NULL, 0, " uni ", BRANCH},
    {"exit", NULL, 0, "", EXIT},
    {"trap", run_trap, 0, ""},
    {"activemask", run_active_mask, 0, ""},
    {"shfl.sync", run_shuffle, 0, " up down bfly idx ", MEMBERS},
    {"vote.sync", run_vote, 0, " all any uni ballot ", MEMBERS},
    {"match", run_match, 0, " sync any all ", MEMBERS},
    {"redux.sync", run_reduce, 0, " add min max and or xor ", MEMBERS},
    {"bar.warp.sync", run_sync_warp, 0, "", MEMBERS},
    {"bar", run_barrier, 0, " cta sync arrive red popc and or ", WHOLE_WARP},
    {"barrier", run_barrier, 0, " cta sync arrive red popc and or aligned ", WHOLE_WARP},
    {"ldmatrix.sync.aligned", run_load_matrix, 0, " m8n8 x1 x2 x4 trans shared shared::cta ", WHOLE_WARP},
    {"movmatrix.sync.aligned", run_move_matrix, 0, " m8n8 trans ", WHOLE_WARP},
    {"mma.sync.aligned", run_mma, 0, " m16n8k16 m16n8k8 row col ", WHOLE_WARP},

    {"elect.sync", run_elect, 0, "", MEMBERS},
    {"stmatrix.sync.aligned", run_store_matrix, 0, " m8n8 x1 x2 x4 trans shared shared::cta ", WHOLE_WARP},
    {"mapa.shared::cluster", run_map_address, 0, ""},
    {"mbarrier.init", run_mbarrier_init, 0, IN_SHARED},
    {"mbarrier.arrive", run_arrive, 0, IN_SHARED},
    {"mbarrier.arrive.expect_tx", run_arrive, EXPECTS_BYTES, IN_SHARED},
    {"mbarrier.try_wait.parity", run_try_wait, 0, IN_SHARED},
    {"cp.async.mbarrier.arrive", run_arrive_after_copies, 0, IN_SHARED "noinc "},
    {"cp.async.bulk.tensor", run_tensor_load, 0, TENSOR "mbarrier::complete_tx::bytes "},
    {"cp.async.bulk.tensor", run_tensor_store, 0, TENSOR "bulk_group "},
    {"cp.async.bulk.commit_group", run_commit_stores, 0, ""},
    {"cp.async.bulk.wait_group", run_wait_for_stores, 0, " read "},
    {"prefetch.tensormap", run_nothing, 0, ""},
    {"fence.mbarrier_init.release.cluster", run_nothing, 0, ""},
    {"fence.proxy.async", run_proxy_fence, 0, " shared::cta "},
    {"wgmma.fence.sync.aligned", run_product_fence, 0, "", WHOLE_WARP},
    {"wgmma.mma_async.sync.aligned", run_wgmma, 0, WGMMA_SHAPES, WHOLE_WARP},
    {"wgmma.commit_group.sync.aligned", run_commit_products, 0, "", WHOLE_WARP},
    {"wgmma.wait_group.sync.aligned", run_wait_for_products, 0, "", WHOLE_WARP},
    {"setmaxnreg", run_set_registers, 0, " inc dec sync aligned ", WHOLE_WARP},
};
// clang-format on

static Space space_named(const char *word) {
    return equal(word, "global") || equal(word, "const") ? GLOBAL
           : starts_with(word, "shared")                 ? SHARED
           : equal(word, "local")                        ? LOCAL
           : equal(word, "param")                        ? PARAM
                                                         : GENERIC;
}

// Returns false if the opcode cannot have this modifier.
static bool add_modifier(Instruction *in, const Opcode *opcode, const char *word) {
#define AS_NAME(name) #name,
    static const char *const names[] = {MODIFIERS(AS_NAME)};
    Type type = type_named(word);
    if (type.kind && !in->second_type.kind) *(in->type.kind ? &in->second_type : &in->type) = type;
    if (type.kind) return true;
    if (in->space == GENERIC) in->space = space_named(word);
    if (equal(word, "const")) in->variant = CONSTANT_SPACE;
    for (Modifier m = 0; m < NUM_MODIFIERS; m++) in->modifiers |= (uint64_t)equal(word, names[m]) << m;
    return strstr(opcode->modifiers, text(" %s ", word).s);
}

// All of an instruction but its operands, from a name such as ld.global.v4.u32.
static Instruction decode_opcode(const char *name) {
    for (const Opcode *opcode = opcodes; opcode < opcodes + LENGTH(opcodes); opcode++) {
        if (*name != *opcode->name || !starts_with(name, opcode->name)) continue;
        const char *rest = name + strlen(opcode->name);
        Instruction in = {opcode->run, opcode->flow, opcode->variant, .space = GENERIC, .name = name};
        while (*rest == '.' && add_modifier(&in, opcode, text("%.*s", (int)strcspn(rest + 1, "."), rest + 1).s))
            rest += strcspn(rest + 1, ".") + 1;
        if (!*rest) return in;
    }
    return (Instruction){run_unimplemented, .name = name};
}
