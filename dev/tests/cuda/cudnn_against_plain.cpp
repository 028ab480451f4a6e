// cudnn_against_plain B T HEADS KV_HEADS QK_DIM V_DIM GAP [MISTAKE]: runs the trainer's cuDNN attention, forward and
// backward, and compares it with a plain one in double precision. It runs on a card, or under dev/gpusim.
//
// As in the trainer, q and k lie in one row, v in another of q, k and v, and so do their gradients. GAP more elements
// follow each row. All that belongs to no tensor is NaN, so it must be neither read nor written.
// A MISTAKE is one that the simulator must report: small-workspace, misaligned or overlapping.
#include "moe/cuda/cudnn_attention.h"
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <cuda_bf16.h>
#include <random>
#include <vector>

using Doubles = std::vector<double>;

static void require(bool condition, const std::string &cause) {
    if (condition) return;
    fprintf(stderr, "%s\n", cause.c_str());
    exit(1);
}

static void check(cudaError_t status) { require(status == cudaSuccess, cudaGetErrorString(status)); }
static void check(const std::string &cause) { require(cause.empty(), cause); }

// An array on the device, with the values that it should hold. Those that are NaN must keep their poison.
template <typename Element> struct Buffer {
    Doubles values;
    Element *device = nullptr;

    explicit Buffer(size_t count) : values(count, NAN) {
        check(cudaMalloc(reinterpret_cast<void **>(&device), count * sizeof(Element)));
        check(cudaMemset(device, 0xFF, count * sizeof(Element)));
    }

    // Draws these columns of each row, rounded to the type.
    void randomize(size_t pitch, size_t first, size_t width, std::mt19937 &generator) {
        std::normal_distribution<float> normal;
        std::vector<Element> host(values.size());
        for (size_t i = 0; i < values.size(); i++) {
            host[i] = Element(i % pitch >= first && i % pitch < first + width ? normal(generator) : NAN);
            values[i] = float(host[i]);
        }
        check(cudaMemcpy(device, host.data(), host.size() * sizeof(Element), cudaMemcpyHostToDevice));
    }

    std::vector<char> bytes() const {
        std::vector<char> host(values.size() * sizeof(Element));
        check(cudaMemcpy(host.data(), device, host.size(), cudaMemcpyDeviceToHost));
        return host;
    }

    // Compares these columns of each row, by their largest error over their largest value.
    void compare(const std::string &name, size_t pitch, size_t first, size_t width, double tolerance) const {
        std::vector<char> host = bytes();
        std::vector<char> poison(sizeof(Element), char(0xFF));
        double error = 0, largest = 0;
        for (size_t i = 0; i < values.size(); i++) {
            const char *element = &host[i * sizeof(Element)];
            if (std::isnan(values[i]))
                require(!memcmp(element, poison.data(), poison.size()), name + ": a gap changed");
            if (i % pitch < first || i % pitch >= first + width) continue;
            double found = float(*reinterpret_cast<const Element *>(element));
            require(std::isfinite(found), name + " is not finite");
            error = std::max(error, std::abs(found - values[i]));
            largest = std::max(largest, std::abs(values[i]));
        }
        printf("%s %.2g\n", name.c_str(), error / largest);
        require(error <= tolerance * largest, name + " is wrong");
    }
};

static double dot(const double *a, const double *b, size_t n) {
    double sum = 0;
    for (size_t i = 0; i < n; i++) sum += a[i] * b[i];
    return sum;
}

// Adds to out, dq, dk and dv, from 0 where they are still NaN.
static void plain_attention(double *out, double *lse, double *dq, double *dk, double *dv, const double *q,
                            const double *k, const double *v, const double *dout, const CudnnShape &s) {
    const size_t D = s.qk_dim, DV = s.v_dim;
    const double scale = s.scale;
    auto add = [&](double *to, double weight, const double *x, size_t width) {
        for (size_t d = 0; d < width; d++) to[d] = (std::isnan(to[d]) ? 0 : to[d]) + weight * x[d];
    };
    for (size_t n = 0; n < s.B * s.T; n++) {
        const size_t t = n % s.T;
        const size_t first = n - t;
        for (size_t h = 0; h < s.heads; h++) {
            const size_t kv = h / (s.heads / s.kv_heads);
            const size_t row = (n * s.heads + h) * DV;
            const double *query = q + n * s.pitch.q + h * D;
            auto key = [&](size_t m) { return k + m * s.pitch.k + kv * D; };
            auto value = [&](size_t m) { return v + m * s.pitch.v + kv * DV; };
            auto weight = [&](size_t m) { return std::exp(scale * dot(query, key(m), D)); };
            double sum = 0;
            for (size_t m = first; m <= n; m++) sum += weight(m);
            lse[(n / s.T * s.heads + h) * s.T + t] = std::log(sum);
            for (size_t m = first; m <= n; m++) add(out + row, weight(m) / sum, value(m), DV);
            const double mean = dot(dout + row, out + row, DV);
            for (size_t m = first; m <= n; m++) {
                const double p = weight(m) / sum;
                const double ds = scale * p * (dot(dout + row, value(m), DV) - mean);
                add(dq + n * s.pitch.dq + h * D, ds, key(m), D);
                add(dk + m * s.pitch.dk + kv * D, ds, query, D);
                add(dv + m * s.pitch.dv + kv * DV, p, dout + row, DV);
            }
        }
    }
}

int main(int argc, char **argv) {
    require(argc == 8 || argc == 9, "Usage: cudnn_against_plain B T HEADS KV_HEADS QK_DIM V_DIM GAP [MISTAKE]");
    CudnnShape s = {};
    s.B = std::stoul(argv[1]);
    s.T = std::stoul(argv[2]);
    s.heads = std::stoul(argv[3]);
    s.kv_heads = std::stoul(argv[4]);
    s.qk_dim = std::stoul(argv[5]);
    s.v_dim = std::stoul(argv[6]);
    s.scale = 0.9f / std::sqrt(float(s.qk_dim));
    const size_t gap = std::stoul(argv[7]);
    const std::string mistake = argc == 9 ? argv[8] : "";
    const size_t N = s.B * s.T;
    const size_t Q = s.heads * s.qk_dim;
    const size_t KV = s.kv_heads * s.qk_dim;
    const size_t V = s.kv_heads * s.v_dim;
    const size_t A = s.heads * s.v_dim; // the width of the output
    s.pitch.q = s.pitch.k = int(Q + KV + gap);
    s.pitch.v = int(Q + KV + V + gap);
    s.pitch.out = s.pitch.dout = int(A);
    s.pitch.dq = s.pitch.dk = s.pitch.dv = int(Q + KV + V + 2 * gap);

    cudaStream_t stream = nullptr;
    CudnnAttention *attention = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    check(cudnn_attention_create(&attention, s, stream));

    Buffer<__nv_bfloat16> qk(N * s.pitch.q), v(N * s.pitch.v), out(N * A), dout(N * A), dqkv(N * s.pitch.dq);
    Buffer<float> lse(N * s.heads);
    Buffer<char> workspace(cudnn_workspace_size(attention) - (mistake == "small-workspace"));
    std::mt19937 generator(1);
    qk.randomize(s.pitch.q, 0, Q + KV, generator);
    v.randomize(s.pitch.v, Q + KV, V, generator);
    dout.randomize(A, 0, A, generator);
    plain_attention(out.values.data(), lse.values.data(), &dqkv.values[0], &dqkv.values[Q], &dqkv.values[Q + KV],
                    &qk.values[0], &qk.values[Q], &v.values[Q + KV], dout.values.data(), s);
    check(cudaDeviceSynchronize());

    CudnnTensors tensors = {};
    tensors.q = qk.device + (mistake == "misaligned");
    tensors.k = qk.device + Q;
    tensors.v = v.device + Q + KV;
    tensors.out = out.device;
    tensors.lse = lse.device;
    tensors.workspace = workspace.device;
    check(cudnn_attention_forward(attention, tensors));
    tensors.dout = mistake == "overlapping" ? dqkv.device : dout.device;
    tensors.dq = dqkv.device;
    tensors.dk = dqkv.device + Q;
    tensors.dv = dqkv.device + Q + KV;
    check(cudnn_attention_backward(attention, tensors));
    check(cudaStreamSynchronize(stream));

    // One rounding to bf16 is up to 2^-8 of a value. The output goes through two, and the gradients through more.
    out.compare("out", A, 0, A, 0x1p-7);
    lse.compare("lse", 1, 0, 1, 1e-5);
    dqkv.compare("dq", s.pitch.dq, 0, Q, 0x1p-6);
    dqkv.compare("dk", s.pitch.dq, Q, KV, 0x1p-6);
    dqkv.compare("dv", s.pitch.dq, Q + KV, V, 0x1p-6);

    std::vector<char> before = dqkv.bytes();
    check(cudnn_attention_backward(attention, tensors));
    check(cudaStreamSynchronize(stream));
    require(dqkv.bytes() == before, "a second backward pass gave other bits");
    cudnn_attention_destroy(attention);
}
