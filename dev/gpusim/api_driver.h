// The driver's functions that a program may ask the runtime for.
#pragma once
#include "api_ipc.h"
#include "tensor_map.h"

static cudaError_t driver_function(const char *name, void **function, enum cudaDriverEntryPointQueryResult *found) {
    // cudnn-frontend asks for this one from 1.28 on, and does without it.
    if (equal(name, "cuCtxGetCurrent") && found) {
        *function = NULL;
        *found = cudaDriverEntryPointSymbolNotFound;
        return cudaSuccess;
    }
    __typeof__(cuTensorMapEncodeTiled) *encode = encode_tiled;
    __typeof__(cuStreamBatchMemOp) *batch = batch_of_flags;
    if (equal(name, "cuTensorMapEncodeTiled")) memcpy((void *)function, (void *)&encode, sizeof encode);
    else if (equal(name, "cuStreamBatchMemOp")) memcpy((void *)function, (void *)&batch, sizeof batch);
    else stop("the driver's %s is not implemented; add it to dev/gpusim", name);
    if (found) *found = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

#if CUDART_VERSION >= 12050
cudaError_t cudaGetDriverEntryPointByVersion(const char *symbol, void **funcPtr, unsigned cudaVersion,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *driverStatus) {
    (void)cudaVersion;
    (void)flags;
    return driver_function(symbol, funcPtr, driverStatus);
}
#endif
#if CUDART_VERSION < 13000
cudaError_t cudaGetDriverEntryPoint(const char *symbol, void **funcPtr, unsigned long long flags,
                                    enum cudaDriverEntryPointQueryResult *driverStatus) {
    (void)flags;
    return driver_function(symbol, funcPtr, driverStatus);
}
#endif
