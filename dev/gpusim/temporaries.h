// Lets a kernel's temporaries share rows. PTX gives nearly every value a register of its own, and a warp would spend
// much of its time on poisoning those thousands of rows, and on fetching them from memory.
//
// A register is a temporary if its first mention overwrites it, and no branch enters the code between there and its
// last mention. No lane can then read it unwritten, so sharing its row hides no fault.
#pragma once
#include "opcodes.h"

typedef struct {
    size_t first, last; // the instructions that mention it
    bool mentioned, is_temporary;
    uint32_t row; // its new row, or 0
} Lifetime;

static bool overwrites_first_operand(const Instruction *in) {
    const bool computes = in->run == run_integer || in->run == run_arithmetic || in->run == run_convert ||
                          in->run == run_set_predicate || in->run == run_move;
    return !in->guard.count && (computes || in->run == run_load || in->run == run_load_matrix || in->run == run_mma);
}

// Counts the guard as an operand after the others.
static Operand *operand_or_guard(Instruction *in, size_t i) { return i < in->operands ? &in->op[i] : &in->guard; }

static Lifetime *find_lifetimes(Kernel *k) {
    Lifetime *lives = allocate(k->rows, sizeof *lives);
    bool *is_target = allocate(k->length + 1, sizeof *is_target);
    for (size_t pc = 0; pc < k->length; pc++)
        if (k->code[pc].flow == BRANCH) is_target[k->code[pc].target] = true;

    size_t latest_target = 0;
    for (size_t pc = 0; pc < k->length; pc++) {
        Instruction *in = &k->code[pc];
        if (is_target[pc]) latest_target = pc;
        for (size_t i = in->operands + 1; i-- > 0;) { // the sources come before the result
            const Operand *op = operand_or_guard(in, i);
            for (const uint32_t *row = op->rows; row < op->rows + op->count; row++) {
                Lifetime *life = &lives[*row];
                if (!life->mentioned) {
                    const bool is_result = i == 0 && overwrites_first_operand(in);
                    *life = (Lifetime){.first = pc, .mentioned = true, .is_temporary = is_result && !k->is_sum[*row]};
                }
                life->last = pc;
                life->is_temporary &= latest_target <= life->first;
            }
        }
    }
    free(is_target);
    return lives;
}

// Renumbers the rows. Row 0 stays the sink.
static void share_rows(Kernel *k) {
    Lifetime *lives = find_lifetimes(k);
    size_t *busy_until = allocate(k->rows, sizeof *busy_until); // by new row
    bool *is_sum = allocate(k->rows, sizeof *is_sum);
    uint32_t count = 1;
    for (size_t old = 1; old < k->rows; old++) { // rows are numbered in about the order of their first mention
        Lifetime *life = &lives[old];
        life->row = life->is_temporary ? 1 : count;
        while (life->row < count && busy_until[life->row] >= life->first) life->row++;
        count += life->row == count;
        busy_until[life->row] = life->is_temporary ? life->last : SIZE_MAX;
        is_sum[life->row] = k->is_sum[old];
    }

    for (Instruction *in = k->code; in < k->code + k->length; in++) {
        for (size_t i = 0; i <= in->operands; i++) {
            Operand *op = operand_or_guard(in, i);
            const uint32_t *old = op->rows; // several instructions may share this array
            op->rows = op->count ? allocate(op->count, sizeof *old) : NULL;
            for (size_t j = 0; j < op->count; j++) op->rows[j] = lives[old[j]].row;
        }
    }
    for (Preset *p = k->presets; p < k->presets + k->preset_count; p++) p->row = lives[p->row].row;
    free(k->is_sum);
    k->is_sum = is_sum;
    k->rows = count;
    free(busy_until);
    free(lives);
}
