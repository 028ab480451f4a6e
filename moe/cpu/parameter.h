// A tensor of the model as the CPU's layers see it, and its three matrix products. Those hide from the layers whether
// it is frozen, stored or multiplied in bf16, or adapted by LoRA.
#pragma once
#include "moe/cpu/gemm.h"
#include "moe/cpu/lora.h"

// Like a torch.nn.Parameter. All its fields are NULL in a layer that has no such tensor.
typedef struct {
    float *data;
    float *grad;            // NULL if it is frozen
    uint16_t *bf16;         // a frozen matrix that came in bf16 has this in place of `data`
    const Adapter *adapter; // or NULL
    bool multiplies_in_bf16;
} Parameter;

// Runs a product whose operand b is w: a layer's forward pass, or the gradient of its input. In a recomputation c may
// be NULL, and then this only leaves what an adapter's backward pass needs.
static void gemm_by_weights(Gemm g, Parameter w) {
    g.bf16 = w.multiplies_in_bf16;
    if (w.adapter) {
        if (g.form == A_BT) adapter_forward(g, w.adapter);
        else adapter_backward_input(g, w.adapter);
        g.add = g.c;
    }
    g.b = w.data;
    g.b_in_bf16 = w.bf16;
    if (g.c) gemm(g);
}

// Runs the product whose result c is w's gradient. It must follow that for the gradient of the input.
static void gemm_into_gradient(Gemm g, Parameter w) {
    g.bf16 = w.multiplies_in_bf16;
    if (w.adapter) adapter_backward_weights(g, w.adapter);
    g.c = w.grad;
    if (g.c) gemm(g);
}

static void copy_from_parameter(float *out, Parameter w, size_t first, size_t count) {
    if (w.bf16) widen_bf16(out, w.bf16 + first, count);
    else memcpy(out, w.data + first, count * sizeof *out);
}
