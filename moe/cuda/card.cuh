// The host's side of the GPU: finding and opening it, launching kernels on it, waiting for it, and timing its work.
#pragma once
#include "moe/base/base.h"
#include "moe/model/cuda_api.h"
#include <cublas_v2.h>
#include <cuda_runtime.h>
#include <sched.h>
#include <unordered_map>
#include <vector>

static struct {
    Card card;
    Host host;
    int index;
    CommSms comm_sms;
    size_t compute_sms;   // the SMs that our kernels plan for just now
    cudaStream_t compute; // all our kernels run on this stream
    cudaStream_t comm;    // all communication runs on this one
    cudaEvent_t handover; // stream_wait records this, and waits for it at once
    cudaEvent_t packed;   // marks that the send buffers are full, and is waited for after the host has the counts
    cudaEvent_t arrived;  // marks that the latest pass of a dispatch is here
    cublasHandle_t blas;
    void *workspace;                                         // for cuBLAS
    unsigned *tile_counter;                                  // for the wgmma kernel; it is 0 between launches
    void (*check_peers)(void);                               // with several ranks, this dies if NCCL has met an error
    std::unordered_map<const void *, size_t> shared_allowed; // the dynamic shared memory that each kernel may have
} gpu;

// ---------------------------------------------------------------------------------------------------------------------
// Errors

#define CUDA(call) check_cuda(call, __FILE__, __LINE__)

static void check_cuda(cudaError_t error, const char *file, int line) {
    if (error)
        die("CUDA failed at %s:%d: %s; if nvidia-smi shows a healthy card, please report this. --gemm cublas, "
            "--attention mma or --device cpu may get round it",
            file, line, cudaGetErrorString(error));
}

static void check_cuda(cublasStatus_t status, const char *file, int line) {
    if (status)
        die("cuBLAS failed at %s:%d: %s; if the card's memory is nearly full, lower --micro-batch", file, line,
            cublasGetStatusString(status));
}

// While one of these is in scope, a run of several ranks ends with an error if a call blocks for longer than the time
// limit.
struct Watchdog {
    explicit Watchdog(const char *what) {
        if (gpu.host.watch) gpu.host.watch(what);
    }
    ~Watchdog() {
        if (gpu.host.watch) gpu.host.watch(nullptr);
    }
};

// Returns the card, with the reason why it cannot be used.
PRINTF_LIKE(1) static Card unusable(const char *format, ...) {
    va_list args;
    va_start(args, format);
    vsnprintf(gpu.card.problem, sizeof gpu.card.problem, format, args);
    va_end(args);
    return gpu.card;
}

// ---------------------------------------------------------------------------------------------------------------------
// Finding and opening

// A launcher shows a rank either all of its machine's cards or only its own.
static Card card_find(size_t local_rank) {
    int driver = 0, count = 0;
    gpu.card = {};
    cudaDriverGetVersion(&driver);
    cudaError_t error = cudaGetDeviceCount(&count);
    if (!driver) return unusable("there is no NVIDIA driver; install one, or give a container its GPUs");
    if (error == cudaErrorInsufficientDriver)
        return unusable(
            "the NVIDIA driver is for CUDA %d, and this build for CUDA %d; update the driver, or make again "
            "with an older toolkit",
            driver / 1000, CUDART_VERSION / 1000);
    if (error == cudaErrorNoDevice || (!error && !count))
        return unusable("no GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES");

    cudaDeviceProp p;
    if (!error) {
        gpu.index = (int)(local_rank % count);
        error = cudaGetDeviceProperties(&p, gpu.index);
    }
    if (error) return unusable("CUDA cannot start: %s; check nvidia-smi", cudaGetErrorString(error));
    Card &card = gpu.card;
    snprintf(card.name, sizeof card.name, "%s", p.name);
    for (char byte : p.uuid.bytes) card.id = random_bits(card.id, (unsigned char)byte);
    card.visible = count;
    card.arch = 10 * p.major + p.minor;
    card.sms = p.multiProcessorCount;
    card.l2 = p.l2CacheSize;
    card.shared = p.sharedMemPerBlockOptin;
    card.memory = p.totalGlobalMem;
    card.free = p.totalGlobalMem;
    if (card.arch < 80)
        return unusable("%s (sm_%zu) has no bf16 tensor cores; the kernels need sm_80 or later, such as an A100, L4 or "
                        "RTX 30",
                        card.name, card.arch);
    return card;
}

// The driver's functions are found at run time, since a machine without a driver has no libcuda to link with. One that
// is missing is null.
#define DRIVER_FUNCTION(name) ((decltype(&(name)))driver_function(#name))

static void *driver_function(const char *name) {
    void *function = nullptr;
#if CUDART_VERSION >= 12050
    CUDA(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault));
#else
    CUDA(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault));
#endif
    return function;
}

// This never runs. Its attributes tell whether the build has code for the card.
static __global__ void probe_kernel() {}

static Card card_open(Host host) {
    const size_t workspace = 32 << 20; // what cuBLAS advises for Hopper, and more than older cards ask
    gpu.host = host;
    on_die = host.die;
    Watchdog watchdog("opening the GPU");
    cudaFuncAttributes attributes;
    cudaError_t error = cudaSetDevice(gpu.index);
    if (!error) error = cudaFuncGetAttributes(&attributes, probe_kernel);
    if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidDeviceFunction ||
        error == cudaErrorUnsupportedPtxVersion)
        return unusable("this build has no code that %s can run; make again on this machine, or with CUDA_ARCHS=%zu",
                        gpu.card.name, gpu.card.arch);
    if (!error) error = cudaMalloc(&gpu.workspace, workspace);
    if (!error) error = cudaMalloc(&gpu.tile_counter, sizeof *gpu.tile_counter);
    if (error || cublasCreate(&gpu.blas))
        return unusable("%s cannot be opened: %s; see in nvidia-smi what else is using it", gpu.card.name,
                        error ? cudaGetErrorString(error) : "cuBLAS cannot start");

    gpu.card.wgmma = gpu.card.arch == 90 && attributes.ptxVersion == 90; // the build compiles 90 as sm_90a
    // NCCL's blocks must not queue behind ours, since other ranks wait for them.
    int lowest, highest;
    CUDA(cudaDeviceGetStreamPriorityRange(&lowest, &highest));
    CUDA(cudaStreamCreateWithPriority(&gpu.compute, cudaStreamNonBlocking, lowest));
    CUDA(cudaStreamCreateWithPriority(&gpu.comm, cudaStreamNonBlocking, highest));
    for (cudaEvent_t *event : {&gpu.handover, &gpu.packed, &gpu.arrived})
        CUDA(cudaEventCreateWithFlags(event, cudaEventDisableTiming));
    CUDA(cublasSetStream(gpu.blas, gpu.compute));
    CUDA(cublasSetWorkspace(gpu.blas, gpu.workspace, workspace)); // after cublasSetStream, which discards it
    CUDA(cublasSetMathMode(gpu.blas, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
    CUDA(cudaMemsetAsync(gpu.tile_counter, 0, sizeof *gpu.tile_counter, gpu.compute));
    gpu.compute_sms = gpu.card.sms;
    size_t total;
    CUDA(cudaMemGetInfo(&gpu.card.free, &total));
    return gpu.card;
}

// ---------------------------------------------------------------------------------------------------------------------
// Launching and waiting

// Launches a kernel on the compute stream, with `shared` bytes of dynamic shared memory. An empty grid does nothing.
template <class... Parameters, class... Arguments>
static void launch_with_shared(void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t shared,
                               Arguments... arguments) {
    if (!grid.x || !grid.y) return;
    if (shared && shared > gpu.shared_allowed[(const void *)kernel]) {
        CUDA(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, (int)shared));
        gpu.shared_allowed[(const void *)kernel] = shared;
    }
    kernel<<<grid, block, shared, gpu.compute>>>(static_cast<Parameters>(arguments)...);
    CUDA(cudaGetLastError());
}

template <class Kernel, class... Arguments>
static void launch(Kernel *kernel, dim3 grid, dim3 block, Arguments... arguments) {
    launch_with_shared(kernel, grid, block, 0, arguments...);
}

template <class T> static void copy(T *to, const T *from, size_t count, cudaStream_t stream = gpu.compute) {
    if (count) CUDA(cudaMemcpyAsync(to, from, count * sizeof(T), cudaMemcpyDefault, stream));
}

template <class T> static void set_bytes(T *at, int byte, size_t count) {
    if (count) CUDA(cudaMemsetAsync(at, byte, count * sizeof(T), gpu.compute));
}
template <class T> static void zero(T *at, size_t count) { set_bytes(at, 0, count); }

// While one of these is in scope, cuBLAS and the wgmma kernel leave some SMs free for ZeRO-1, or if `leave` is false,
// plan for the whole card. The bits of cuBLAS's results may depend on that. So `leave` must follow from the place in
// the step alone, and never from which messages happen to be in flight.
struct LeaveSmsToNccl {
    const size_t before = gpu.compute_sms;

    explicit LeaveSmsToNccl(bool leave) { plan_for(gpu.card.sms - (leave ? gpu.comm_sms.weights : 0)); }
    ~LeaveSmsToNccl() { plan_for(before); }

    static void plan_for(size_t sms) {
        if (sms != gpu.compute_sms) CUDA(cublasSetSmCountTarget(gpu.blas, sms == gpu.card.sms ? 0 : (int)sms));
        gpu.compute_sms = sms;
    }
};

// Work that is queued on `later` from now on waits for all that has been queued on `earlier` so far.
static void stream_wait(cudaStream_t later, cudaStream_t earlier) {
    CUDA(cudaEventRecord(gpu.handover, earlier));
    CUDA(cudaStreamWaitEvent(later, gpu.handover));
}

// Waits until a stream is idle. It polls, since a blocked host would notice neither a failed network nor a kernel that
// never ends.
static void host_wait(cudaStream_t stream) {
    cudaError_t state;
    double waited = 0;
    double last = now();
    while ((state = cudaStreamQuery(stream)) == cudaErrorNotReady) {
        if (gpu.check_peers) gpu.check_peers();
        waited += fmin(now() - last, 1); // time in which the job was suspended does not count
        last = now();
        if (waited > gpu.host.time_limit)
            die("the GPU has not finished its work in %.0f s; see nvidia-smi%s, or raise TRAIN_MOE_TIMEOUT", waited,
                gpu.check_peers ? " and NCCL_DEBUG=WARN, try --exchange nccl" : "");
        sched_yield();
    }
    CUDA(state);
    cudaGetLastError(); // this clears the error, which may be cudaErrorNotReady
}

// ---------------------------------------------------------------------------------------------------------------------
// Timing. Events in the compute stream mark the times. They are read only when the host has waited for the card anyway,
// so timing adds no wait.

struct Mark {
    cudaEvent_t event;
    const char *name; // what took the time since the previous mark, or null if that time is not counted
    double flops;
    bool exposed; // the card spent that time waiting for other ranks
};

static struct {
    bool training, profile, waiting;
    double flops; // since the last mark
    std::vector<Mark> marks;
    size_t used;
} timing;

static void mark(const char *name, bool exposed) {
    if (timing.used == timing.marks.size()) CUDA(cudaEventCreate(&timing.marks.emplace_back().event));
    Mark &m = timing.marks[timing.used++];
    m = {.event = m.event, .name = name, .flops = timing.flops, .exposed = exposed};
    timing.flops = 0;
    CUDA(cudaEventRecord(m.event, gpu.compute));
}

// For --profile, this charges `name` with the time since the last lap, the FLOPs of the GEMMs in it, and other_flops.
static void lap(const char *name, size_t other_flops = 0) {
    timing.flops += (double)other_flops;
    if (timing.training && timing.profile) mark(name, false);
}

// From here to stop_waiting, the card has nothing to do but wait for other ranks.
static void start_waiting() {
    if (timing.training && !timing.waiting) mark(nullptr, false);
    timing.waiting = true;
}

static void stop_waiting(const char *name) {
    if (timing.training) mark(name, true);
    timing.waiting = false;
}

// Waits until the compute stream is idle, and then reads the marks.
static void finish_work() {
    host_wait(gpu.compute);
    for (size_t i = 1; i < timing.used; i++) {
        const Mark &m = timing.marks[i];
        float ms;
        if (!m.name) continue;
        CUDA(cudaEventElapsedTime(&ms, timing.marks[i - 1].event, m.event));
        if (m.exposed) *gpu.host.waited += ms / 1e3;
        if (timing.profile) gpu.host.charge(m.name, ms / 1e3, m.flops);
    }
    timing.used = 0;
}

static void card_close() {
    for (const Mark &m : timing.marks) CUDA(cudaEventDestroy(m.event));
    timing.marks.clear();
    CUDA(cublasDestroy(gpu.blas));
    CUDA(cudaFree(gpu.workspace));
    CUDA(cudaFree(gpu.tile_counter));
    for (cudaEvent_t event : {gpu.handover, gpu.packed, gpu.arrived}) CUDA(cudaEventDestroy(event));
    CUDA(cudaStreamDestroy(gpu.compute));
    CUDA(cudaStreamDestroy(gpu.comm));
}
