// cudnn_deviceless ARCH B T HEADS KV_HEADS QK_DIM V_DIM: builds the trainer's attention graphs with the real cuDNN, for
// a card that is not there, and prints the bytes of their workspace, or else the cause of the refusal.
//
// A handle needs a card, but cuDNN can also plan from a description of one. The linker's --wrap sends the calls that
// concern the handle or the card here, so that the object file under test is the very one in the trainer.
#include "moe/cuda/cudnn_attention.h"
#include <cstdio>
#include <cstdlib>
#include <cudnn.h>

#define WRAPPER(result, name, ...)                                   \
    extern "C" result real_##name(__VA_ARGS__) asm("__real_" #name); \
    extern "C" result wrap_##name(__VA_ARGS__) asm("__wrap_" #name); \
    result wrap_##name(__VA_ARGS__)

struct Card {
    int arch, sms, shared_kb, threads_per_sm, l2_mb;
    const char *name;
};
static const Card cards[] = {
    {.arch = 80, .sms = 108, .shared_kb = 163, .threads_per_sm = 2048, .l2_mb = 40, .name = "A100"},
    {.arch = 86, .sms = 82, .shared_kb = 99, .threads_per_sm = 1536, .l2_mb = 6, .name = "RTX 3090"},
    {.arch = 89, .sms = 128, .shared_kb = 99, .threads_per_sm = 1536, .l2_mb = 72, .name = "RTX 4090"},
    {.arch = 90, .sms = 132, .shared_kb = 227, .threads_per_sm = 2048, .l2_mb = 50, .name = "H100"},
    {.arch = 100, .sms = 148, .shared_kb = 227, .threads_per_sm = 2048, .l2_mb = 126, .name = "B200"},
    {.arch = 120, .sms = 170, .shared_kb = 99, .threads_per_sm = 1536, .l2_mb = 96, .name = "RTX 5090"},
};
static const Card *card;
static cudnnBackendDescriptor_t properties;

WRAPPER(cudaError_t, cudaGetDevice, int *device) {
    *device = 0;
    return cudaSuccess;
}

WRAPPER(cudaError_t, cudaDeviceGetAttribute, int *value, cudaDeviceAttr attribute, int) {
    if (attribute == cudaDevAttrComputeCapabilityMajor) *value = card->arch / 10;
    else if (attribute == cudaDevAttrComputeCapabilityMinor) *value = card->arch % 10;
    else return cudaErrorNoDevice;
    return cudaSuccess;
}

WRAPPER(cudaError_t, cudaGetDeviceProperties, cudaDeviceProp *found, int) {
    *found = {};
    found->major = card->arch / 10;
    found->minor = card->arch % 10;
    return cudaSuccess;
}

// The frontend wants a handle that is not null. It never reaches cuDNN.
WRAPPER(cudnnStatus_t, cudnnCreate, cudnnHandle_t *handle) {
    *handle = reinterpret_cast<cudnnHandle_t>(&properties);
    return CUDNN_STATUS_SUCCESS;
}

WRAPPER(cudnnStatus_t, cudnnSetStream, cudnnHandle_t, cudaStream_t) { return CUDNN_STATUS_SUCCESS; }

WRAPPER(cudnnStatus_t, cudnnBackendSetAttribute, cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
        cudnnBackendAttributeType_t type, int64_t count, const void *elements) {
    auto describe_card = [&](cudnnBackendAttributeName_t as) {
        return real_cudnnBackendSetAttribute(descriptor, as, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1,
                                             static_cast<void *>(&properties));
    };
    if (name == CUDNN_ATTR_OPERATIONGRAPH_HANDLE) return CUDNN_STATUS_SUCCESS;
    if (name == CUDNN_ATTR_EXECUTION_PLAN_HANDLE) return describe_card(CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP);
    cudnnStatus_t status = real_cudnnBackendSetAttribute(descriptor, name, type, count, elements);
    if (!status && name == CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH)
        return describe_card(CUDNN_ATTR_ENGINEHEUR_DEVICEPROP);
    if (!status && name == CUDNN_ATTR_ENGINE_OPERATION_GRAPH) return describe_card(CUDNN_ATTR_ENGINE_DEVICEPROP);
    return status;
}

// This is the form in which cuDNN saves a card's properties. The clocks only steer its estimates of speed.
static bool load_properties() {
    char json[1024];
    int length =
        snprintf(json, sizeof json,
                 R"({"deviceVer": %d, "deviceName": "%s", "multiProcessorCount": %d, "maxSharedMemoryPerBlockOptin": %d,
            "maxThreadsPerSM": %d, "l2CacheSize": %d, "maxGridSize": [2147483647, 65535, 65535],
            "maxBlockSize": [1024, 1024, 64], "regsPerBlock": 65536, "warpSize": 32, "maxSharedMemoryPerBlock": 49152,
            "reservedSharedMemoryPerBlock": 1024, "maxRegistersPerSM": 65536, "maxCtasPerSM": 16,
            "maxThreadsPerBlock": 1024, "pciDeviceId": 0, "isTccDriver": 0, "supportCoopLaunch": 1,
            "smClockRateKHz": 1700000, "memClockRateKHz": 2000000, "totalGlobalMem": 25000000000, "cudaDeviceId": 0,
            "driverVer": %d})",
                 10 * card->arch, card->name, card->sms, card->shared_kb << 10, card->threads_per_sm, card->l2_mb << 20,
                 CUDART_VERSION);
    return !cudnnBackendCreateDescriptor(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR, &properties) &&
           !cudnnBackendSetAttribute(properties, CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_TYPE_CHAR, length,
                                     json) &&
           !cudnnBackendFinalize(properties);
}

int main(int argc, char **argv) {
    for (const Card &known : cards)
        if (argc == 8 && known.arch == atoi(argv[1])) card = &known;
    if (!card || !load_properties()) {
        fputs(card ? "cuDNN does not accept the description of the card\n"
                   : "Usage: cudnn_deviceless ARCH B T HEADS KV_HEADS QK_DIM V_DIM\n",
              stderr);
        return 2;
    }
    CudnnShape shape = {};
    shape.B = atoi(argv[2]);
    shape.T = atoi(argv[3]);
    shape.heads = atoi(argv[4]);
    shape.kv_heads = atoi(argv[5]);
    shape.qk_dim = atoi(argv[6]);
    shape.v_dim = atoi(argv[7]);
    shape.scale = 0.125f;
    const int qk_width = int((shape.heads + shape.kv_heads) * shape.qk_dim);
    auto &pitch = shape.pitch;
    pitch.q = pitch.k = qk_width;
    pitch.v = pitch.dq = pitch.dk = pitch.dv = qk_width + int(shape.kv_heads * shape.v_dim);
    pitch.out = pitch.dout = int(shape.heads * shape.v_dim);
    CudnnAttention *attention = nullptr;
    std::string cause = cudnn_attention_create(&attention, shape, nullptr);
    if (cause.empty()) printf("%zu\n", cudnn_workspace_size(attention));
    else fprintf(stderr, "%s\n", cause.c_str());
    cudnn_attention_destroy(attention);
    return !cause.empty();
}
