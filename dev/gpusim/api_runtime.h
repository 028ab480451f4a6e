// libcudart: devices, memory, streams and events.
//
// What can go wrong for a correct program (no device, no memory, an old card) returns the real error code. What only a
// wrong program does stops it, since it might not look at the code.
#pragma once
#include "memory.h"
#include "peer_memory.h"
#include "planted.h"
#include "stats.h"

static cudaError_t last_error;
static cudaError_t failed(cudaError_t error) { return last_error = error; }

#define ENTER()      \
    enter(__func__); \
    HOLD_CARD();     \
    if (!card.count) return failed(cudaErrorNoDevice)

static const struct {
    cudaError_t code;
    const char *name, *text;
} errors[] = {
    {cudaSuccess, "cudaSuccess", "no error"},
    {cudaErrorMemoryAllocation, "cudaErrorMemoryAllocation", "out of memory"},
    {cudaErrorNoDevice, "cudaErrorNoDevice", "no CUDA-capable device is detected"},
    {cudaErrorInvalidDevice, "cudaErrorInvalidDevice", "invalid device ordinal"},
    {cudaErrorNoKernelImageForDevice, "cudaErrorNoKernelImageForDevice",
     "no kernel image is available for execution on the device"},
    {cudaErrorIllegalAddress, "cudaErrorIllegalAddress", "an illegal memory access was encountered"},
    {cudaErrorPeerAccessUnsupported, "cudaErrorPeerAccessUnsupported",
     "peer access is not supported between these two devices"},
    {cudaErrorNotReady, "cudaErrorNotReady", "device not ready"},
    {cudaErrorUnknown, "cudaErrorUnknown", "unknown error"},
};

static size_t error_index(cudaError_t code) {
    size_t i = 0;
    while (i + 1 < LENGTH(errors) && errors[i].code != code) i++;
    return i;
}

const char *cudaGetErrorName(cudaError_t error) { return errors[error_index(error)].name; }
const char *cudaGetErrorString(cudaError_t error) { return errors[error_index(error)].text; }
cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

// ---------------------------------------------------------------------------------------------------------------------
// Devices

cudaError_t cudaDriverGetVersion(int *driverVersion) { return *driverVersion = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int *runtimeVersion) { return *runtimeVersion = CUDART_VERSION, cudaSuccess; }

cudaError_t cudaGetDeviceCount(int *count) {
    ENTER();
    *count = card.count;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
    ENTER();
    *device = card.current;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    ENTER();
    if (device < 0 || device >= card.count) return failed(cudaErrorInvalidDevice);
    card.current = device;
    return cudaSuccess;
}

// The name is no real card's, so that no program looks up a speed for it.
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *prop, int device) {
    ENTER();
    if (device < 0 || device >= card.count) return failed(cudaErrorInvalidDevice);
    const Model *m = card.model;
    *prop = (struct cudaDeviceProp){.totalGlobalMem = card.memory,
                                    .sharedMemPerBlock = DEFAULT_SHARED,
                                    .regsPerBlock = 65536,
                                    .warpSize = 32,
                                    .maxThreadsPerBlock = 1024,
                                    .maxThreadsDim = {1024, 1024, 64},
                                    .maxGridSize = {INT32_MAX, 65535, 65535},
                                    .totalConstMem = 65536,
                                    .major = m->arch / 10,
                                    .minor = m->arch % 10,
                                    .multiProcessorCount = m->sms,
                                    .pciBusID = card.physical[device] + 1,
                                    .unifiedAddressing = 1,
                                    .reservedSharedMemPerBlock = 1024,
                                    .l2CacheSize = m->l2_megabytes << 20,
                                    .maxThreadsPerMultiProcessor = m->threads_per_sm,
                                    .sharedMemPerMultiprocessor = m->shared_per_sm,
                                    .regsPerMultiprocessor = 65536,
                                    .sharedMemPerBlockOptin = m->shared_per_block,
                                    .maxBlocksPerMultiProcessor = m->blocks_per_sm};
    snprintf(prop->name, sizeof prop->name, "gpusim sm_%d (simulated)", m->arch);
    prop->uuid.bytes[0] = (char)prop->pciBusID;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attr, int device) {
    struct cudaDeviceProp p;
    if (cudaGetDeviceProperties(&p, device)) return last_error;
    switch (attr) {
    case cudaDevAttrComputeCapabilityMajor: *value = p.major; break;
    case cudaDevAttrComputeCapabilityMinor: *value = p.minor; break;
    case cudaDevAttrMultiProcessorCount: *value = p.multiProcessorCount; break;
    case cudaDevAttrL2CacheSize: *value = p.l2CacheSize; break;
    case cudaDevAttrWarpSize: *value = p.warpSize; break;
    case cudaDevAttrMaxThreadsPerBlock: *value = p.maxThreadsPerBlock; break;
    case cudaDevAttrMaxThreadsPerMultiProcessor: *value = p.maxThreadsPerMultiProcessor; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = (int)p.sharedMemPerBlock; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = (int)p.sharedMemPerBlockOptin; break;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: *value = (int)p.sharedMemPerMultiprocessor; break;
    default: stop("cudaDeviceGetAttribute: attribute %d is not implemented", attr);
    }
    return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char *pciBusId, int len, int device) {
    struct cudaDeviceProp p;
    if (cudaGetDeviceProperties(&p, device)) return last_error;
    snprintf(pciBusId, (size_t)len, "0000:%02X:00.0", p.pciBusID);
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void) {
    ENTER();
    synchronize_device(card.current);
    return cudaSuccess;
}

// ---------------------------------------------------------------------------------------------------------------------
// Memory

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    ENTER();
    *free = card.memory - min_size(memory.in_use[card.current], card.memory);
    *total = card.memory;
    return cudaSuccess;
}

static cudaError_t hand_out(void **pointer, size_t size, int device) {
    stats.allocations++;
    if (device >= 0 && size > card.memory - min_size(memory.in_use[device], card.memory))
        return failed(cudaErrorMemoryAllocation);
    *pointer = size ? pointer_to(new_allocation(size, device)) : NULL;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **devPtr, size_t size) {
    ENTER();
    return hand_out(devPtr, size, card.current);
}

cudaError_t cudaHostAlloc(void **pHost, size_t size, unsigned flags) {
    ENTER();
    (void)flags;
    return hand_out(pHost, size, PINNED);
}

cudaError_t cudaMallocHost(void **ptr, size_t size) { return cudaHostAlloc(ptr, size, 0); }

cudaError_t cudaHostGetDevicePointer(void **pDevice, void *pHost, unsigned flags) {
    (void)flags;
    checked_bytes(__func__, pHost, 1, 1, ANY_DEVICE);
    *pDevice = pHost;
    return cudaSuccess;
}

static cudaError_t take_back(const char *function, const void *pointer, bool pinned) {
    Allocation *a = allocation_near((uintptr_t)pointer);
    if (!pointer) return cudaSuccess;
    if (!a || a->freed || a->first != (uintptr_t)pointer || (a->device == PINNED) != pinned || a->owner)
        stop("%s: %p was freed before, or is not from %s", function, pointer, pinned ? "cudaMallocHost" : "cudaMalloc");
    synchronize_device(a->device);
    read_peers_letters();
    if (a->importers) stop("%s: another process still has %p open by CUDA IPC", function, pointer);
    forget_allocation(a);
    free_allocation(a);
    return cudaSuccess;
}

cudaError_t cudaFree(void *devPtr) {
    ENTER();
    return take_back(__func__, devPtr, false);
}

cudaError_t cudaFreeHost(void *ptr) {
    ENTER();
    return take_back(__func__, ptr, true);
}

typedef struct {
    char *to;
    const char *from; // NULL to fill with `value`
    size_t size;
    int value;
    char staged[];
} Copy;

static Outcome run_host_copy(void *task) {
    const Copy *c = task;
    if (c->from) touch(c->from, c->size, false);
    touch(c->to, c->size, true);
    if (c->from) memcpy(c->to, c->from, c->size);
    else memset(c->to, c->value, c->size);
    return DONE;
}

static bool is_device(const void *pointer) {
    const Allocation *a = allocation_near((uintptr_t)pointer);
    return a && a->device != PINNED;
}

// Pageable memory is read at the call, and the call waits to write it. Pinned memory is used when the copy's turn
// comes. Even cudaMemcpy waits for its own copy only if that is to the host or from pinned memory.
static cudaError_t copy(const char *function, void *dst, const void *src, size_t size, enum cudaMemcpyKind kind,
                        cudaStream_t stream, bool synchronous) {
    Stream *s = stream_of(stream, function);
    if (!size) return cudaSuccess;
    bool from_pageable = !allocation_near((uintptr_t)src), to_pageable = !allocation_near((uintptr_t)dst);
    if (kind != cudaMemcpyDefault && (int)kind != 2 * is_device(src) + is_device(dst))
        stop("%s: the kind of copy is not %sTo%s, as its pointers are", function, is_device(src) ? "Device" : "Host",
             is_device(dst) ? "Device" : "Host");
    if (overlap(dst, size, src, size)) stop("%s: the source and the destination overlap", function);
    if (is_a_peers(src)) stop("%s: a copy out of a peer's memory is not implemented", function);
    if (is_a_peers(dst)) {
        copy_to_peer(function, dst, src, size, s);
        return cudaSuccess;
    }
    Copy *c = allocate(sizeof *c + (from_pageable ? size : 0), 1);
    c->size = size;
    c->to = to_pageable ? dst : checked_bytes(function, dst, size, 1, ANY_DEVICE);
    c->from = from_pageable ? memcpy(c->staged, src, size) : checked_bytes(function, src, size, 1, ANY_DEVICE);
    bool only_staged = from_pageable && is_device(dst);
    if (synchronous && only_staged) synchronize(stream_clock(s));
    enqueue(s, "a copy", run_host_copy, c);
    if (to_pageable || (synchronous && !only_staged && !(is_device(src) && is_device(dst)))) synchronize(&s->clock);
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind) {
    ENTER();
    return copy(__func__, dst, src, count, kind, NULL, true);
}

cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind, cudaStream_t stream) {
    ENTER();
    return copy(__func__, dst, src, count, kind, stream, false);
}

cudaError_t cudaMemcpy2DAsync(void *dst, size_t dpitch, const void *src, size_t spitch, size_t width, size_t height,
                              enum cudaMemcpyKind kind, cudaStream_t stream) {
    ENTER();
    if (width > dpitch || width > spitch)
        stop("cudaMemcpy2DAsync: rows of %zu bytes do not fit pitches of %zu and %zu", width, dpitch, spitch);
    size_t waits = streams.synchronizations;
    for (size_t row = 0; row < height; row++)
        copy(__func__, (char *)dst + row * dpitch, (const char *)src + row * spitch, width, kind, stream, false);
    streams.synchronizations = min_size(streams.synchronizations, waits + 1);
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *devPtr, int value, size_t count, cudaStream_t stream) {
    ENTER();
    if (is_a_peers(devPtr)) stop("cudaMemset: a peer's memory is not implemented");
    Copy fill = {checked_bytes("cudaMemset", devPtr, count, 1, ANY_DEVICE), NULL, count, value};
    if (count)
        enqueue(stream_of(stream, __func__), "a memset", run_host_copy,
                memcpy(allocate(1, sizeof fill), &fill, sizeof fill));
    return cudaSuccess;
}

cudaError_t cudaMemset(void *devPtr, int value, size_t count) { return cudaMemsetAsync(devPtr, value, count, NULL); }

// ---------------------------------------------------------------------------------------------------------------------
// Streams and events

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *pStream, unsigned flags) {
    ENTER();
    *pStream = new_stream(!(flags & cudaStreamNonBlocking));
    return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t *pStream) { return cudaStreamCreateWithFlags(pStream, 0); }

// A priority promises no order.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *pStream, unsigned flags, int priority) {
    (void)priority;
    return cudaStreamCreateWithFlags(pStream, flags);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *leastPriority, int *greatestPriority) {
    if (leastPriority) *leastPriority = 0;
    if (greatestPriority) *greatestPriority = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    ENTER();
    if (stream_of(stream, __func__)->legacy) stop("cudaStreamDestroy: the default stream cannot be destroyed");
    stream->destroyed = true;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    ENTER();
    Stream *s = stream_of(stream, __func__);
    synchronize(stream_clock(s));
    s->polled = false;
    return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    ENTER();
    Stream *s = stream_of(stream, __func__);
    if (planted.fault) return failed(cudaErrorIllegalAddress);
    if (planted.hang) return cudaErrorNotReady;
    return query(stream_clock(s), &s->polled);
}

// No stream is ever captured into a graph. Recent versions of cudnn-frontend ask.
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *captureStatus_out,
                                     __attribute__((unused)) unsigned long long *id_out,
                                     __attribute__((unused)) cudaGraph_t *graph_out,
                                     __attribute__((unused)) const cudaGraphNode_t **dependencies_out,
#if CUDART_VERSION >= 13000
                                     __attribute__((unused)) const cudaGraphEdgeData **edgeData_out,
#endif
                                     __attribute__((unused)) size_t *numDependencies_out) {
    ENTER();
    stream_of(stream, __func__);
    *captureStatus_out = cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

static cudaEvent_t event_of(cudaEvent_t event, const char *function) {
    if (!event || event->destroyed) stop("%s: the event was destroyed, or never created", function);
    return event;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    ENTER();
    *event = allocate(1, sizeof(struct CUevent_st));
    (*event)->device = card.current;
    (*event)->timing = !(flags & cudaEventDisableTiming);
    return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *event) { return cudaEventCreateWithFlags(event, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return event_of(event, __func__)->destroyed = true, cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    ENTER();
    Stream *s = stream_of(stream, __func__);
    if (event_of(event, __func__)->device != s->device)
        stop("cudaEventRecord: the event and the stream are of different devices");
    event->planted_ms = s->planted_ms;
    event->clock = *stream_clock(s);
    event->recorded = true;
    event->polled = false;
    return cudaSuccess;
}

// It waits for the latest record so far. As on the card, an event that has none holds nothing up.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    ENTER();
    (void)flags;
    join(&stream_of(stream, __func__)->clock, &event_of(event, __func__)->clock);
    return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    ENTER();
    synchronize(&event_of(event, __func__)->clock);
    return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    ENTER();
    return query(&event_of(event, __func__)->clock, &event->polled);
}

// 1 ms, plus what was planted in between: simulated time says nothing about a card.
cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) {
    ENTER();
    if (!event_of(start, __func__)->recorded || !event_of(end, __func__)->recorded || !start->timing || !end->timing)
        stop("cudaEventElapsedTime: an event was not recorded, or has timing disabled");
    if (!covers(&streams.host, &start->clock) || !covers(&streams.host, &end->clock)) return cudaErrorNotReady;
    *ms = (float)(1 + end->planted_ms - start->planted_ms);
    return cudaSuccess;
}
