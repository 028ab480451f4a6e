// TMA loads and stores around wgmma, with the two consumers on one tile, and taking turns.
#include "hopper_cutlass.cuh"

using namespace cutlass::gemm;
using namespace cutlass::epilogue;
CASE(k_major) {
    HopperGemm<Rows, Columns, 128, 256, KernelTmaWarpSpecializedCooperative,
               TmaWarpSpecializedCooperative>::check_ragged();
}
CASE(mn_major) {
    HopperGemm<Columns, Rows, 128, 128, KernelTmaWarpSpecializedPingpong, TmaWarpSpecialized>::check_ragged();
}
