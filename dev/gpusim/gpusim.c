// gpusim runs CUDA programs on a CPU. This library takes the place of libcudart, cuBLAS, cuDNN and NCCL, and
// interprets the PTX of the program's own kernels. docs/gpusim.md says how to use it, and what it proves.
//
//   the machine    card.h, memory.h, streams.h, stats.h, exchanges.h, planted.h
//   several ranks  mail.h, communicator.h, peer_memory.h, buffer_races.h
//   reading PTX    ptx.h (what it becomes), module.h (text and tokens), decode.h, opcodes.h (the instruction table)
//   running it     warp.h (state), floats.h, arithmetic.h, races.h, access.h, warp_collectives.h, scheduler.h
//   Hopper's part  tensor_map.h, tma.h, mbarrier.h, wgmma.h
//   the libraries  api_runtime.h, api_launch.h, api_ipc.h, api_driver.h, api_cublas.h, api_nccl.h,
//                  api_cudnn.h over operation_graph.h and descriptors.h
#include "api_cublas.h"
#include "api_driver.h"
#include "api_launch.h"
#include "api_runtime.h"
#ifdef WITH_CUDNN
#include "api_cudnn.h"
#endif
#ifdef WITH_NCCL
#include "api_nccl.h"
#endif

// streams.h declares this. Peers' copies land before the work, and what it has touched and computed is noted after it.
static Outcome run_work(Work *work) {
    read_peers_letters();
    const size_t flops_before = tensor_flops_so_far();
    streams.running = work;
    const Outcome outcome = work->run(work->task);
    record_uses(work);
    count_computation(work, tensor_flops_so_far() - flops_before);
    return outcome;
}

// Every other function of the real libraries is a weak symbol that calls this; see stubs.sh.
void gpusim_unimplemented(const char *name) { stop("%s is not implemented; add it to dev/gpusim", name); }

// A program with its own copy of the runtime looks for the driver, which this library is too.
static void refuse_driver(void) {
    stop("this program has a static CUDA runtime, or uses the driver; link it with -cudart shared");
}
void driver_lookup(void) __asm__("cuGetProcAddress") __attribute__((alias("refuse_driver")));
void newer_driver_lookup(void) __asm__("cuGetProcAddress_v2") __attribute__((alias("refuse_driver")));

// Work that nobody waited for still runs, so that its faults show.
__attribute__((destructor)) static void finish(void) {
    if (card.process != getpid()) return;
    pthread_mutex_lock(&card.lock); // for good
    while (advance(NULL)) continue;
    write_stats();
    close_inbox();
}
