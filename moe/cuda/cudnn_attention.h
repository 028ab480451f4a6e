// Causal grouped-query attention by cuDNN, in its deterministic mode. This is all that train_moe.cu sees of it:
// cudnn_attention.cpp is compiled apart, since cudnn-frontend is slow to compile, and only if make finds the library.
#pragma once
#include <cuda_runtime_api.h>
#include <stddef.h>
#include <string>

// Every tensor but lse is bf16, with a row for each of the B * T tokens, in which the heads lie side by side.
// A pitch is the number of elements from one token's row to the next's.
struct CudnnShape {
    size_t B, T, heads, kv_heads;
    size_t qk_dim, v_dim; // the size of a head of q and k, and of a head of v and out
    float scale;          // of the scores
    struct {
        int q, k, v, out, dout, dq, dk, dv;
    } pitch;
};

struct CudnnTensors {
    const void *q, *k, *v;
    void *out;
    float *lse;       // (B, heads, T) the natural log of each softmax's denominator, which forward leaves for backward
    const void *dout; // dout, dq, dk and dv are for backward only
    void *dq, *dk, *dv;
    void *workspace; // of cudnn_workspace_size bytes, whose content does not matter
};

// The graphs of the forward and the backward pass, for one shape.
struct CudnnAttention;

// Each function that returns a string returns "" on success, and otherwise the cause, in one line.
std::string cudnn_attention_create(CudnnAttention **attention, const CudnnShape &shape, cudaStream_t stream);
size_t cudnn_workspace_size(const CudnnAttention *attention);
std::string cudnn_attention_forward(CudnnAttention *attention, const CudnnTensors &tensors);
std::string cudnn_attention_backward(CudnnAttention *attention, const CudnnTensors &tensors);
void cudnn_attention_destroy(CudnnAttention *attention);
