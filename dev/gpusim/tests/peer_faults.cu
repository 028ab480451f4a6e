// Two processes that copy into each other's memory by CUDA IPC, and order those copies by flags in their streams.
#include "common.cuh"
#include <cuda.h>
#include <sys/socket.h>
#include <sys/wait.h>

constexpr int COUNT = 32;
static int rank, other;
static cudaStream_t stream;
static int *data, *peers_data;
static unsigned *flag, *peers_flag;

static __global__ void fill(int *x, int value) { x[threadIdx.x] = value; }
static __global__ void add_up(int *sum, const int *x) { sum[threadIdx.x] += x[threadIdx.x]; }

template <class T> static T swap_with_peer(T ours) {
    T theirs;
    CHECK(write(other, &ours, sizeof ours) == sizeof ours);
    if (recv(other, &theirs, sizeof theirs, MSG_WAITALL) != sizeof theirs) exit(1);
    return theirs;
}

template <class T> static T *mapped(T *ours) {
    cudaIpcMemHandle_t handle;
    void *theirs;
    OK(cudaIpcGetMemHandle(&handle, ours));
    OK(cudaIpcOpenMemHandle(&theirs, swap_with_peer(handle), cudaIpcMemLazyEnablePeerAccess));
    return (T *)theirs;
}

// Returns in two children, which may share one card. The parent ends with the worst of their statuses.
static void start_two(int gpus) {
    int sockets[2];
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets));
    for (rank = 0; rank < 2; rank++) {
        if (fork()) continue;
        other = sockets[rank];
        close(sockets[1 - rank]);
        OK(cudaSetDevice(rank % gpus));
        stream = new_stream();
        peers_data = mapped(data = filled<int>(COUNT));
        peers_flag = mapped(flag = filled<unsigned>(1));
        return;
    }
    for (int end : sockets) close(end);
    int worst = 0;
    for (int status; wait(&status) > 0;) worst |= status;
    exit(worst != 0);
}

static void post_flag(CUstreamBatchMemOpParams op) {
    void *batch;
    OK(cudaGetDriverEntryPointByVersion("cuStreamBatchMemOp", &batch, 12000, cudaEnableDefault));
    OK(((decltype(&cuStreamBatchMemOp))batch)(stream, 1, &op, 0));
}

static void signal_peer(unsigned value) {
    CUstreamBatchMemOpParams op = {};
    op.operation = CU_STREAM_MEM_OP_WRITE_VALUE_32;
    op.writeValue.address = (CUdeviceptr)peers_flag;
    op.writeValue.value = value;
    post_flag(op);
}

static void await_peer(unsigned value) {
    CUstreamBatchMemOpParams op = {};
    op.operation = CU_STREAM_MEM_OP_WAIT_VALUE_32;
    op.waitValue.address = (CUdeviceptr)flag;
    op.waitValue.value = value;
    op.waitValue.flags = CU_STREAM_WAIT_VALUE_GEQ;
    post_flag(op);
}

static void send_to_peer(const int *x) {
    OK(cudaMemcpyAsync(peers_data, x, COUNT * sizeof(int), cudaMemcpyDefault, stream));
}

static void finish(bool frees_early = false) {
    OK(cudaDeviceSynchronize());
    if (frees_early) swap_with_peer(0);
    if (frees_early && rank == 1) OK(cudaFree(data));
    swap_with_peer(0);
    OK(cudaIpcCloseMemHandle(peers_data));
    swap_with_peer(0);
    OK(cudaFree(data));
}

// Rank 0 sends ones, and rank 1 adds them up.
static void send_once(bool awaits, bool signals_first) {
    int *own = filled<int>(COUNT, 1);
    if (rank == 0) {
        if (signals_first) signal_peer(1);
        send_to_peer(own);
        if (!signals_first) signal_peer(1);
    } else {
        if (awaits) await_peer(1);
        add_up<<<1, COUNT, 0, stream>>>(own, data);
    }
    finish();
    CHECK(download(own, COUNT) == std::vector<int>(COUNT, 1 + rank));
}

CASE(two_processes_on_one_card) {
    start_two(1);
    send_once(true, false);
}

FAULT(read_before_it_has_landed, "read before they have landed|written by a peer's copy|read by add_up") {
    start_two(2);
    send_once(!broken, false);
}

FAULT(flag_before_the_copy, "read before they have landed|written by a peer's copy|read by add_up") {
    start_two(2);
    send_once(true, broken);
}

FAULT(overwritten_before_it_was_read, "overwritten before they are read|written by a peer's copy|read by add_up") {
    start_two(2);
    int *own = filled<int>(COUNT, 1);
    for (unsigned round = 1; round <= 2; round++) {
        if (rank == 0) {
            if (!broken) await_peer(round - 1);
            send_to_peer(own);
            signal_peer(round);
        } else {
            await_peer(round);
            add_up<<<1, COUNT, 0, stream>>>(own, data);
            signal_peer(round);
        }
    }
    finish();
    CHECK(download(own, COUNT) == std::vector<int>(COUNT, 1 + 2 * rank));
}

FAULT(source_overwritten_before_it_was_sent, "overwritten before they are read|written by fill|a copy to a peer") {
    start_two(2);
    int *own = filled<int>(COUNT, 1);
    if (rank == 0) {
        cudaStream_t compute = new_stream();
        send_to_peer(own);
        if (!broken) order(stream, compute);
        fill<<<1, COUNT, 0, compute>>>(own, 5);
        signal_peer(1);
    } else {
        await_peer(1);
        CHECK(download(data, COUNT) == std::vector<int>(COUNT, 1));
    }
    finish();
}

FAULT(both_wait_first, "deadlock|awaits a flag") {
    start_two(2);
    if (broken) await_peer(1);
    signal_peer(1);
    await_peer(1);
    finish();
}

FAULT(freed_while_mapped, "still has|open by CUDA IPC") {
    start_two(2);
    finish(broken);
}

FAULT(copy_past_a_peers_buffer, "out of bounds") {
    start_two(2);
    OK(cudaMemcpyAsync(peers_data + 1, filled<int>(COUNT), (COUNT - !broken) * sizeof(int), cudaMemcpyDefault, stream));
    finish();
}

static __global__ void multiply(int times) {
    float sums[4] = {};
    for (int i = 0; i < times; i++)
        asm volatile(
            "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %4, %4, %4}, {%4, %4}, "
            "{%0, %1, %2, %3};"
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
            : "r"(0));
}

CASE(overlap) {
    start_two(2);
    const int *own = filled<int>(COUNT);
    if (rank == 0) {
        cudaStream_t compute = new_stream();
        multiply<<<1, 32, 0, compute>>>(1);
        order(compute, stream);
        for (int half = 0; half < 2; half++)
            OK(cudaMemcpyAsync(peers_data + 16 * half, own, 16 * sizeof(int), cudaMemcpyDefault, stream));
        multiply<<<1, 32, 0, compute>>>(2);
        order(stream, compute);
        multiply<<<1, 32, 0, compute>>>(4);
    }
    finish();
}
