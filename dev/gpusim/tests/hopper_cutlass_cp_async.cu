// wgmma without TMA. These kernels swizzle for themselves, so an error that TMA and wgmma shared would show here.
#include "hopper_cutlass.cuh"

template <class LayoutA, class LayoutB, int N>
using Copying = HopperGemm<LayoutA, LayoutB, 128, N, cutlass::gemm::KernelCpAsyncWarpSpecializedCooperative,
                           cutlass::epilogue::NoSmemWarpSpecialized>;
CASE(k_major) { Copying<Rows, Columns, 128>::check_ragged(); }
CASE(mn_major) { Copying<Columns, Rows, 256>::check_ragged(); }
CASE(k_major_by_mn_major) { Copying<Rows, Rows, 128>::check_ragged(); }
