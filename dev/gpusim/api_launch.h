// libcudart: how nvcc's generated code registers kernels and launches them, and the limits on a launch.
#pragma once
#include "api_runtime.h"
#include "decode.h"
#include "scheduler.h"
#include <dlfcn.h>

// A kernel or a variable, as the host knows it.
struct CUkern_st {
    const void *host;
    Module *module;
    const char *name;
    Kernel *decoded[MAX_GPUS];
    struct CUkern_st *next;
};
typedef struct CUkern_st Registered;
static Registered *registered;

static void register_name(void **module, const void *host, const char *name) {
    Registered *r = allocate(1, sizeof *r);
    *r = (Registered){host, (Module *)module, name, .next = registered};
    registered = r;
}

static Registered *find_registered(const void *host) {
    for (Registered *r = registered; r; r = r->next)
        if (r->host == host || r == host) return r;
    stop("%p is not a kernel or a device variable", host);
}

static const char *demangled(const char *name) {
    char *(*demangle)(const char *, char *, size_t *, int *) = NULL;
    *(void **)&demangle = dlsym(RTLD_DEFAULT, "__cxa_demangle");
    const char *plain = demangle && starts_with(name, "_Z") ? demangle(name, NULL, NULL, &(int){0}) : NULL;
    return plain ? plain : name;
}

// NULL if the program was not built for this card.
static Global *global_of(const Registered *r) {
    if (!load_module(r->module)) return NULL;
    Global *g = find_global(r->module, r->name);
    if (!g) stop("the program's PTX has no %.300s", r->name);
    return g;
}

static Kernel *kernel_of(const void *function) {
    Registered *r = find_registered(function);
    Kernel **k = &r->decoded[card.current];
    const Global *entry = *k ? NULL : global_of(r);
    return entry ? *k = decode_kernel(r->module, entry, demangled(r->name)) : *k;
}

static void check_launch(const Launch *l) {
    const Kernel *k = l->kernel;
    const unsigned *g = l->grid, *b = l->block;
    Text what = text("launching %.300s with grid (%u, %u, %u) and block (%u, %u, %u)", k->name, g[0], g[1], g[2], b[0],
                     b[1], b[2]);
    if (!g[0] || !g[1] || !g[2] || !threads_of(l)) stop("%s: no size may be 0", what.s);
    if (g[0] > INT32_MAX || g[1] > 65535 || g[2] > 65535 || b[2] > 64)
        stop("%s: the limits are 65535 for a grid's y and z, and 64 for a block's z", what.s);
    if (threads_of(l) > k->max_threads) stop("%s: its blocks may have at most %zu threads", what.s, k->max_threads);
    if (k->required[0] && (b[0] != k->required[0] || b[1] != k->required[1] || b[2] != k->required[2]))
        stop("%s: it was compiled for another block size", what.s);
    if (k->static_shared > DEFAULT_SHARED || l->dynamic_shared > k->max_dynamic)
        stop("%s: it has %zu bytes of static shared memory and may have %zu of dynamic, not %zu; raise "
             "cudaFuncAttributeMaxDynamicSharedMemorySize",
             what.s, k->static_shared, k->max_dynamic, l->dynamic_shared);
}

cudaError_t cudaLaunchKernel(const void *func, dim3 gridDim, dim3 blockDim, void **args, size_t sharedMem,
                             cudaStream_t stream) {
    ENTER();
    const Kernel *k = kernel_of(func);
    if (!k) return failed(cudaErrorNoKernelImageForDevice);
    Stream *s = stream_of(stream, k->name);
    if (s->device != card.current)
        stop("launching %.300s: the stream is of device %d, and the current one is %d", k->name, s->device,
             card.current);
    if (!passes_planting(s, text("%.3000s with %zu bytes", k->name, sharedMem).s)) return cudaSuccess;
    Launch *launch = allocate(sizeof *launch + k->param_size, 1);
    *launch = (Launch){k,
                       {gridDim.x, gridDim.y, gridDim.z},
                       {blockDim.x, blockDim.y, blockDim.z},
                       sharedMem,
                       card.current,
                       random_bits(card.seed, streams.issued)};
    check_launch(launch);
    for (size_t i = 0; i < k->param_count; i++)
        memcpy(launch->params + k->params[i].offset, args[i], k->params[i].size);
    enqueue(s, k->name, run_launch, launch);
    return cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *func, void **args) {
    if (config->numAttrs) stop("cudaLaunchKernelEx: launch attribute %d is not implemented", config->attrs[0].id);
    return cudaLaunchKernel(func, config->gridDim, config->blockDim, args, config->dynamicSmemBytes, config->stream);
}

cudaError_t cudaFuncSetAttribute(const void *func, enum cudaFuncAttribute attr, int value) {
    ENTER();
    Kernel *k = kernel_of(func);
    if (!k) return failed(cudaErrorNoKernelImageForDevice);
    if (attr == cudaFuncAttributePreferredSharedMemoryCarveout) return cudaSuccess;
    if (attr != cudaFuncAttributeMaxDynamicSharedMemorySize)
        stop("cudaFuncSetAttribute: attribute %d is not implemented", attr);
    if (value < 0 || (size_t)value + k->static_shared > card.model->shared_per_block)
        stop("cudaFuncSetAttribute: %.300s asks for %d + %zu bytes of shared memory, and a block of sm_%d may have %zu",
             k->name, value, k->static_shared, card.model->arch, card.model->shared_per_block);
    stats.attributes_set++;
    k->max_dynamic = (size_t)value;
    return cudaSuccess;
}

// Registers are allotted by ptxas, so they are reported as 0, and do not limit occupancy.
cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attr, const void *func) {
    ENTER();
    const Kernel *k = kernel_of(func);
    if (!k) return failed(cudaErrorNoKernelImageForDevice);
    *attr = (struct cudaFuncAttributes){.sharedSizeBytes = k->static_shared,
                                        .localSizeBytes = k->local_size,
                                        .maxThreadsPerBlock = (int)k->max_threads,
                                        .ptxVersion = find_registered(func)->module->arch,
                                        .binaryVersion = card.model->arch,
                                        .maxDynamicSharedSizeBytes = (int)k->max_dynamic};
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *numBlocks, const void *func, int blockSize,
                                                                   size_t dynamicSMemSize, unsigned flags) {
    ENTER();
    (void)flags;
    const Kernel *k = kernel_of(func);
    if (!k) return failed(cudaErrorNoKernelImageForDevice);
    size_t by_threads = (size_t)card.model->threads_per_sm / round_up(max_size((size_t)blockSize, 1), WARP);
    size_t by_shared = dynamicSMemSize > k->max_dynamic
                           ? 0
                           : card.model->shared_per_sm / (SHARED_START + k->static_shared + dynamicSMemSize);
    *numBlocks = (int)min_size(min_size(by_threads, by_shared), (size_t)card.model->blocks_per_sm);
    return cudaSuccess;
}

cudaError_t cudaGetSymbolAddress(void **devPtr, const void *symbol) {
    ENTER();
    const Registered *r = find_registered(symbol);
    Global *g = global_of(r);
    if (!g) return failed(cudaErrorNoKernelImageForDevice);
    *devPtr = pointer_to(global_storage(r->module, g));
    return cudaSuccess;
}

cudaError_t cudaMemcpyToSymbol(const void *symbol, const void *src, size_t count, size_t offset,
                               enum cudaMemcpyKind kind) {
    void *to;
    return cudaGetSymbolAddress(&to, symbol) ? last_error
                                             : copy(__func__, (char *)to + offset, src, count, kind, NULL, true);
}

cudaError_t cudaMemcpyFromSymbol(void *dst, const void *symbol, size_t count, size_t offset, enum cudaMemcpyKind kind) {
    void *from;
    return cudaGetSymbolAddress(&from, symbol) ? last_error
                                               : copy(__func__, dst, (char *)from + offset, count, kind, NULL, true);
}

// ---------------------------------------------------------------------------------------------------------------------
// What only nvcc's generated code calls. Arguments that we have no use for are left off the end.
// NOLINTBEGIN(bugprone-reserved-identifier)

void **__cudaRegisterFatBinary(const void *wrapper) {
    Module *m = allocate(1, sizeof *m);
    memcpy(&m->fatbin, (const char *)wrapper + 8, sizeof m->fatbin); // after a magic number and a version
    return (void **)m;
}

void __cudaRegisterFatBinaryEnd(void) {}
void __cudaUnregisterFatBinary(void) {}
void __cudaRegisterFunction(void **module, const void *host, const char *name) { register_name(module, host, name); }
void __cudaRegisterVar(void **module, const void *host, const char *name) { register_name(module, host, name); }

// <<< >>> pushes, and the kernel's host stub pops. An argument may launch a kernel of its own in between.
static cudaLaunchConfig_t configurations[16];
static size_t configuration_count;

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
    assert(configuration_count < LENGTH(configurations));
    configurations[configuration_count++] = (cudaLaunchConfig_t){grid, block, shared, stream};
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, cudaStream_t *stream) {
    cudaLaunchConfig_t c = configurations[--configuration_count];
    *grid = c.gridDim;
    *block = c.blockDim;
    *shared = c.dynamicSmemBytes;
    *stream = c.stream;
    return cudaSuccess;
}

cudaError_t __cudaGetKernel(cudaKernel_t *kernel, const void *function) {
    *kernel = find_registered(function);
    return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(cudaKernel_t kernel, dim3 grid, dim3 block, void **args, size_t shared,
                               cudaStream_t stream) {
    return cudaLaunchKernel(kernel, grid, block, args, shared, stream);
}
// NOLINTEND(bugprone-reserved-identifier)
