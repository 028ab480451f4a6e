// Attention by cuDNN. NVIDIA's cudnn-frontend expands sdpa and sdpa_backward into graphs of matmuls and pointwise
// operations, which cuDNN recognises and compiles into fused kernels for the current card. See docs/cudnn.md.
#include "moe/cuda/cudnn_attention.h"
#include <algorithm>
#include <cudnn_frontend.h>
#include <memory>
#include <stdexcept>
#include <unordered_map>

namespace fe = cudnn_frontend;
using fe::graph::Graph;
using fe::graph::Tensor_attributes;

struct CudnnAttention {
    Graph forward, backward;
    size_t workspace_size = 0;
    cudaStream_t stream = nullptr;
};

namespace {

// ---------------------------------------------------------------------------------------------------------------------
// Errors. The frontend both returns them and throws them, so all are thrown here, and caught at the interface.

void check(fe::error_t status, const std::string &what) {
    if (status.is_bad()) throw std::runtime_error(what + ": " + status.get_message());
}

void check(cudnnStatus_t status, const std::string &what) {
    if (status != CUDNN_STATUS_SUCCESS) throw std::runtime_error(what + ": " + cudnnGetErrorString(status));
}

template <typename Action> std::string cause_of_failure(Action action) {
    try {
        action();
        return "";
    } catch (const std::exception &error) {
        std::string cause = error.what();
        std::replace(cause.begin(), cause.end(), '\n', ' ');
        return cause.empty() ? "cudnn-frontend failed without a message" : cause;
    } catch (...) {
        return "cudnn-frontend threw an unknown exception";
    }
}

// A process uses one card, so all of its graphs share one handle, which lasts until it exits.
cudnnHandle_t handle_on(cudaStream_t stream) {
    static cudnnHandle_t handle;
    if (!handle) {
        cudnnHandle_t created = nullptr;
        check(cudnnCreate(&created), "cudnnCreate");
        handle = created;
    }
    check(cudnnSetStream(handle, stream), "cudnnSetStream");
    return handle;
}

// ---------------------------------------------------------------------------------------------------------------------
// The graphs

// A graph knows each tensor by a unique id, under which it is given the address when it runs.
enum Uid : int64_t { Q = 1, K, V, OUT, LSE, DOUT, DQ, DK, DV };

int64_t pitch_of(Uid uid, const CudnnShape &s) {
    switch (uid) {
    case Q: return s.pitch.q;
    case K: return s.pitch.k;
    case V: return s.pitch.v;
    case OUT: return s.pitch.out;
    case DOUT: return s.pitch.dout;
    case DQ: return s.pitch.dq;
    case DK: return s.pitch.dk;
    default: return s.pitch.dv;
    }
}

// cuDNN orders the dimensions as (B, heads, T, size of a head), whatever their order in memory.
Tensor_attributes &describe(Tensor_attributes &tensor, Uid uid, const CudnnShape &s) {
    const int64_t B = int64_t(s.B), T = int64_t(s.T);
    const int64_t heads = int64_t(uid == K || uid == V || uid == DK || uid == DV ? s.kv_heads : s.heads);
    const int64_t D = int64_t(uid == Q || uid == K || uid == DQ || uid == DK ? s.qk_dim : s.v_dim);
    tensor.set_uid(uid);
    if (uid == LSE)
        return tensor.set_data_type(fe::DataType_t::FLOAT).set_dim({B, heads, T, 1}).set_stride({heads * T, T, 1, 1});
    const int64_t pitch = pitch_of(uid, s);
    // The kernels move 16 bytes at a time. cuDNN does not check that they can, and only the newest frontends do.
    if (pitch < heads * D || pitch % 8)
        throw std::runtime_error("a pitch of " + std::to_string(pitch) + " is under its row or not a multiple of 8");
    return tensor.set_data_type(fe::DataType_t::BFLOAT16)
        .set_dim({B, heads, T, D})
        .set_stride({T * pitch, D, pitch, 1});
}

std::shared_ptr<Tensor_attributes> input(Graph &graph, Uid uid, const CudnnShape &s) {
    Tensor_attributes tensor;
    return graph.tensor(describe(tensor, uid, s));
}

void define_forward(Graph &graph, const CudnnShape &s) {
    auto options = fe::graph::SDPA_attributes().set_causal_mask(true).set_attn_scale(s.scale);
    options.set_generate_stats(true);
    auto [out, lse] = graph.sdpa(input(graph, Q, s), input(graph, K, s), input(graph, V, s), options);
    describe(*out, OUT, s).set_output(true);
    describe(*lse, LSE, s).set_output(true);
}

// By default cuDNN adds up dq with atomics. The deterministic algorithm does not, and needs more workspace instead.
void define_backward(Graph &graph, const CudnnShape &s) {
    auto options = fe::graph::SDPA_backward_attributes().set_causal_mask(true).set_attn_scale(s.scale);
    options.set_deterministic_algorithm(true);
    auto [dq, dk, dv] = graph.sdpa_backward(input(graph, Q, s), input(graph, K, s), input(graph, V, s),
                                            input(graph, OUT, s), input(graph, DOUT, s), input(graph, LSE, s), options);
    describe(*dq, DQ, s).set_output(true);
    describe(*dk, DK, s).set_output(true);
    describe(*dv, DV, s).set_output(true);
}

// Returns the bytes of workspace that the graph needs. The heuristics choose the kernel without timing anything, so
// the same card and library always give the same one.
size_t build(Graph &graph, void (*define)(Graph &, const CudnnShape &), const CudnnShape &s, cudnnHandle_t handle,
             const std::string &name) {
    graph.set_io_data_type(fe::DataType_t::BFLOAT16);
    graph.set_intermediate_data_type(fe::DataType_t::FLOAT);
    graph.set_compute_data_type(fe::DataType_t::FLOAT);
    define(graph, s);
    check(graph.build(handle, {fe::HeurMode_t::A}), "building the " + name + " graph");
    int64_t size = 0;
    check(graph.get_workspace_size(size), "sizing the " + name + " graph's workspace");
    return size_t(size);
}

void execute(Graph &graph, std::unordered_map<int64_t, void *> addresses, void *workspace, cudaStream_t stream) {
    check(graph.execute(handle_on(stream), addresses, workspace), "running the graph");
}

// The frontend takes the addresses of inputs and of outputs alike.
void *address(const void *input) { return const_cast<void *>(input); }

} // namespace

// ---------------------------------------------------------------------------------------------------------------------
// The interface

std::string cudnn_attention_create(CudnnAttention **attention, const CudnnShape &shape, cudaStream_t stream) {
    *attention = nullptr;
    return cause_of_failure([&] {
        if (!shape.B || !shape.T || !shape.heads || !shape.kv_heads || !shape.qk_dim || !shape.v_dim)
            throw std::runtime_error("the shape has a size of 0");
        auto made = std::make_unique<CudnnAttention>();
        size_t forward = build(made->forward, define_forward, shape, handle_on(stream), "forward");
        size_t backward = build(made->backward, define_backward, shape, handle_on(stream), "backward");
        made->workspace_size = std::max(forward, backward);
        made->stream = stream;
        *attention = made.release();
    });
}

size_t cudnn_workspace_size(const CudnnAttention *attention) { return attention->workspace_size; }

std::string cudnn_attention_forward(CudnnAttention *attention, const CudnnTensors &tensors) {
    const CudnnTensors &t = tensors;
    return cause_of_failure([&] {
        execute(attention->forward,
                {{Q, address(t.q)}, {K, address(t.k)}, {V, address(t.v)}, {OUT, t.out}, {LSE, t.lse}}, t.workspace,
                attention->stream);
    });
}

std::string cudnn_attention_backward(CudnnAttention *attention, const CudnnTensors &tensors) {
    const CudnnTensors &t = tensors;
    return cause_of_failure([&] {
        execute(attention->backward,
                {{Q, address(t.q)},
                 {K, address(t.k)},
                 {V, address(t.v)},
                 {OUT, t.out},
                 {LSE, t.lse},
                 {DOUT, address(t.dout)},
                 {DQ, t.dq},
                 {DK, t.dk},
                 {DV, t.dv}},
                t.workspace, attention->stream);
    });
}

void cudnn_attention_destroy(CudnnAttention *attention) { delete attention; }
