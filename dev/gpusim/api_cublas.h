// cuBLAS: matrix products, with the manual's rules on types and leading dimensions. Matrices are column-major.
#pragma once
#include "floats.h"
#include "memory.h"
#include "stats.h"
#include <cublas_v2.h>

struct cublasContext {
    cudaStream_t stream;
    int device, sm_target;
    bool destroyed;
};

static cublasHandle_t handle_of(cublasHandle_t handle, const char *function) {
    enter(function);
    if (!handle || handle->destroyed) stop("%s: the handle was destroyed, or never created", function);
    if (handle->device != card.current)
        stop("%s: the handle is of device %d, and the current one is %d", function, handle->device, card.current);
    return handle;
}

cublasStatus_t cublasCreate(cublasHandle_t *handle) {
    enter(__func__);
    if (!card.count) return CUBLAS_STATUS_NOT_INITIALIZED;
    *handle = allocate(1, sizeof(struct cublasContext));
    (*handle)->device = card.current;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
    HOLD_CARD();
    handle_of(handle, __func__)->destroyed = true;
    synchronize_device(handle->device);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t streamId) {
    handle_of(handle, __func__)->stream = streamId;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void *workspace, size_t workspaceSizeInBytes) {
    checked_bytes(__func__, workspace, workspaceSizeInBytes, 256, handle_of(handle, __func__)->device);
    return CUBLAS_STATUS_SUCCESS;
}

// This steers the choice of kernel, and we have only one.
cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
    handle_of(handle, __func__);
    (void)mode;
    return CUBLAS_STATUS_SUCCESS;
}

// On a card this may change the kernel, and so the order of a sum. Here it always changes the order.
cublasStatus_t cublasSetSmCountTarget(cublasHandle_t handle, int smCountTarget) {
    handle_of(handle, __func__);
    if (smCountTarget < 0 || smCountTarget > card.model->sms)
        stop("cublasSetSmCountTarget: %d is not from 0 to the card's %d SMs", smCountTarget, card.model->sms);
    handle->sm_target = smCountTarget;
    return CUBLAS_STATUS_SUCCESS;
}

const char *cublasGetStatusName(cublasStatus_t status) {
    return status == CUBLAS_STATUS_SUCCESS         ? "CUBLAS_STATUS_SUCCESS"
           : status == CUBLAS_STATUS_ARCH_MISMATCH ? "CUBLAS_STATUS_ARCH_MISMATCH"
                                                   : "CUBLAS_STATUS_NOT_INITIALIZED";
}

const char *cublasGetStatusString(cublasStatus_t status) { return cublasGetStatusName(status); }

// ---------------------------------------------------------------------------------------------------------------------
// C = alpha op(A) op(B) + beta C

typedef struct {
    char *bytes;
    Type type;
    size_t row, col, batch, extent; // strides of op(X) in elements, and bytes from first to last
} Matrix;

typedef struct {
    Matrix a, b, c;
    size_t m, n, k, batches;
    float alpha, beta;
    size_t sm_target;
} Product;

static char *matrix_element(Matrix x, size_t batch, size_t row, size_t col) {
    return x.bytes + (batch * x.batch + row * x.row + col * x.col) * x.type.bits / 8;
}

static float matrix_value(Matrix x, size_t batch, size_t row, size_t col) {
    uint32_t bits = 0;
    memcpy(&bits, matrix_element(x, batch, row, col), x.type.bits == 16 ? 2 : 4);
    return (float)unpack(bits, x.type);
}

// Sums by k, in fp32. As the manual says, C is not read if beta is 0, nor A and B if alpha is.
static Outcome run_product(void *task) {
    const Product *p = task;
    size_t k = p->alpha ? p->k : 0;
    float *a = allocate(p->m * k, sizeof *a), *sums = allocate(p->m, sizeof *sums);
    for (size_t batch = 0; batch < p->batches; batch++) {
        for (size_t i = 0; i < p->m * k; i++) a[i] = matrix_value(p->a, batch, i % p->m, i / p->m);
        for (size_t col = 0; col < p->n; col++) {
            memset(sums, 0, p->m * sizeof *sums);
            for (size_t term = 0; term < k; term++) {
                size_t j = p->sm_target ? k - 1 - term : term;
                float b = matrix_value(p->b, batch, j, col);
                for (size_t row = 0; row < p->m; row++) sums[row] += a[j * p->m + row] * b;
            }
            for (size_t row = 0; row < p->m; row++) {
                uint64_t bits = pack(
                    p->alpha * sums[row] + (p->beta ? p->beta * matrix_value(p->c, batch, row, col) : 0), p->c.type);
                memcpy(matrix_element(p->c, batch, row, col), &bits, p->c.type.bits / 8);
            }
        }
    }
    KernelStats *totals = stats_of("cuBLAS");
    totals->launches++;
    totals->blocks += p->sm_target ? p->sm_target : (size_t)card.model->sms;
    totals->counts.of[TENSOR_FLOPS] += p->a.type.bits == 16 ? 2 * p->batches * p->m * p->n * k : 0;
    free(a);
    free(sums);
    return DONE;
}

// Whether x has any element in the map of C's bytes, to which it is added if it is C.
static bool meets(char *map, const Matrix *c, const Matrix *x, size_t rows, size_t cols, size_t batches) {
    for (size_t i = 0; i < batches * rows * cols; i++) {
        size_t at = (uintptr_t)matrix_element(*x, i / rows / cols, i % rows, i / rows % cols) - (uintptr_t)c->bytes;
        if (at < c->extent && map[at]) return true;
        if (x == c) memset(map + at, 1, c->type.bits / 8);
    }
    return false;
}

// Element by element, since slices of one buffer may interleave.
static void check_overlaps(const Product *p) {
    const Matrix *a = &p->a, *b = &p->b, *c = &p->c;
    if (p->batches < 2 && !overlap(c->bytes, c->extent, a->bytes, a->extent) &&
        !overlap(c->bytes, c->extent, b->bytes, b->extent))
        return;
    char *map = allocate(c->extent, 1);
    if (meets(map, c, c, p->m, p->n, p->batches)) stop("cuBLAS GEMM: the outputs of a batch overlap each other");
    if (meets(map, c, a, p->m, p->k, p->batches) || meets(map, c, b, p->k, p->n, p->batches))
        stop("cuBLAS GEMM: C overlaps an input");
    free(map);
}

static Matrix matrix_of(const char *name, const void *pointer, cudaDataType type, cublasOperation_t op, int rows,
                        int cols, int ld, long long stride, int batches) {
    Text what = text("cuBLAS GEMM, matrix %s", name);
    if (type != CUDA_R_32F && type != CUDA_R_16F && type != CUDA_R_16BF)
        stop("%s: data type %d is not implemented", what.s, type);
    if (op != CUBLAS_OP_N && op != CUBLAS_OP_T && op != CUBLAS_OP_C) stop("%s: %d is not an operation", what.s, op);
    if (stride < 0) stop("%s: a negative stride is not implemented", what.s);
    bool plain = op == CUBLAS_OP_N;
    int stored_rows = plain ? rows : cols;
    if (ld < 1 || ld < stored_rows)
        stop("%s: the leading dimension is %d, and must be at least 1 and the %d rows that are stored", what.s, ld,
             stored_rows);
    Matrix x = {NULL,
                {type == CUDA_R_16BF ? BFLOAT : FLOAT, type == CUDA_R_32F ? 32 : 16, 1},
                plain ? 1 : (size_t)ld,
                plain ? (size_t)ld : 1,
                (size_t)stride};
    if (rows && cols && batches)
        x.extent = (((size_t)batches - 1) * x.batch + ((size_t)rows - 1) * x.row + ((size_t)cols - 1) * x.col + 1) *
                   x.type.bits / 8;
    x.bytes = checked_bytes(what.s, pointer, x.extent, x.type.bits / 8, card.current);
    return x;
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb,
                                          int m, int n, int k, const void *alpha, const void *A, cudaDataType Atype,
                                          int lda, long long strideA, const void *B, cudaDataType Btype, int ldb,
                                          long long strideB, const void *beta, void *C, cudaDataType Ctype, int ldc,
                                          long long strideC, int batchCount, cublasComputeType_t computeType,
                                          cublasGemmAlgo_t algo) {
    HOLD_CARD();
    Stream *s = stream_of(handle_of(handle, "cuBLAS GEMM")->stream, "cuBLAS GEMM");
    if (m < 0 || n < 0 || k < 0 || batchCount < 0)
        stop("cuBLAS GEMM: a size is negative: m %d, n %d, k %d, batch %d", m, n, k, batchCount);
    if (computeType != CUBLAS_COMPUTE_32F && computeType != CUBLAS_COMPUTE_32F_PEDANTIC)
        stop("cuBLAS GEMM: compute type %d is not implemented", computeType);
    if (algo != CUBLAS_GEMM_DEFAULT && algo != CUBLAS_GEMM_DEFAULT_TENSOR_OP)
        stop("cuBLAS GEMM: algorithm %d is not implemented", algo);
    if (Atype != Btype || (Ctype != Atype && Ctype != CUDA_R_32F))
        stop("cuBLAS GEMM: A and B must have one type, and C that type or fp32");
    if (Atype == CUDA_R_16BF && card.model->arch < 80) return CUBLAS_STATUS_ARCH_MISMATCH;
    Product *p = allocate(1, sizeof *p);
    *p = (Product){matrix_of("A", A, Atype, transa, m, k, lda, strideA, n ? batchCount : 0),
                   matrix_of("B", B, Btype, transb, k, n, ldb, strideB, m ? batchCount : 0),
                   matrix_of("C", C, Ctype, CUBLAS_OP_N, m, n, ldc, strideC, batchCount),
                   (size_t)m,
                   (size_t)n,
                   (size_t)k,
                   m && n ? (size_t)batchCount : 0,
                   *(const float *)alpha,
                   *(const float *)beta,
                   (size_t)handle->sm_target};
    check_overlaps(p);
    enqueue(s, "cuBLAS", run_product, p);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, int m, int n,
                            int k, const void *alpha, const void *A, cudaDataType Atype, int lda, const void *B,
                            cudaDataType Btype, int ldb, const void *beta, void *C, cudaDataType Ctype, int ldc,
                            cublasComputeType_t computeType, cublasGemmAlgo_t algo) {
    return cublasGemmStridedBatchedEx(handle, transa, transb, m, n, k, alpha, A, Atype, lda, 0, B, Btype, ldb, 0, beta,
                                      C, Ctype, ldc, 0, 1, computeType, algo);
}

cublasStatus_t cublasSgemm(cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, int m, int n,
                           int k, const float *alpha, const float *A, int lda, const float *B, int ldb,
                           const float *beta, float *C, int ldc) {
    return cublasGemmEx(handle, transa, transb, m, n, k, alpha, A, CUDA_R_32F, lda, B, CUDA_R_32F, ldb, beta, C,
                        CUDA_R_32F, ldc, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
}
