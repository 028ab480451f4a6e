// CUTLASS's bf16 GEMM for sm_90a, which others have run on real cards, against a plain loop.
#pragma once
#include "common.cuh"
#include <cutlass/cutlass.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#include <cutlass/util/packed_stride.hpp>

using bf16 = cutlass::bfloat16_t;
using Rows = cutlass::layout::RowMajor;
using Columns = cutlass::layout::ColumnMajor;

// CUTLASS calls this directly, and there is no driver to link with.
extern "C" CUresult cuDriverGetVersion(int *version) { return (CUresult)cudaDriverGetVersion(version); }

// a by rows and b by columns are K-major. The others are MN-major.
template <class LayoutA, class LayoutB, int M, int N, class Schedule, class EpilogueSchedule> struct HopperGemm {
    using Arch = cutlass::arch::Sm90;
    using Cores = cutlass::arch::OpClassTensorOp;
    using Tile = cute::Shape<cute::Int<M>, cute::Int<N>, cute::_64>;
    using Cluster = cute::Shape<cute::_1, cute::_1, cute::_1>;
    using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
        Arch, Cores, Tile, Cluster, cutlass::epilogue::collective::EpilogueTileAuto, float, float, void, Rows, 8, bf16,
        Rows, 8, EpilogueSchedule>::CollectiveOp;
    using Loop =
        typename cutlass::gemm::collective::CollectiveBuilder<Arch, Cores, bf16, LayoutA, 8, bf16, LayoutB, 8, float,
                                                              Tile, Cluster, cutlass::gemm::collective::StageCount<3>,
                                                              Schedule>::CollectiveOp;
    using Kernel = cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Loop, Epilogue>;
    using Gemm = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;

    // The sums are exact, so they round to the same bf16 in any order.
    static void check(int m, int n, int k) {
        const LayoutA la = LayoutA::packed({m, k});
        const LayoutB lb = LayoutB::packed({k, n});
        std::vector<bf16> a = small_integers<bf16>((size_t)m * k), b = small_integers<bf16>((size_t)k * n), want;
        bf16 *d = fresh<bf16>((size_t)m * n);
        auto stride_d = cutlass::make_cute_packed_stride(typename Kernel::StrideD{}, {m, n, 1});
        typename Gemm::Arguments arguments{
            cutlass::gemm::GemmUniversalMode::kGemm,
            {m, n, k, 1},
            {upload(a), cutlass::make_cute_packed_stride(typename Kernel::StrideA{}, {m, k, 1}), upload(b),
             cutlass::make_cute_packed_stride(typename Kernel::StrideB{}, {n, k, 1})},
            {{1, 0}, nullptr, stride_d, d, stride_d}};
        arguments.hw_info.sm_count = 2; // so that a persistent block has several tiles
        Gemm gemm;
        CHECK(Gemm::can_implement(arguments) == cutlass::Status::kSuccess && !Gemm::get_workspace_size(arguments));
        CHECK(gemm(arguments) == cutlass::Status::kSuccess);
        for (int i = 0; i < m; i++)
            for (int j = 0; j < n; j++) {
                float sum = 0;
                for (int p = 0; p < k; p++) sum += float(a[la({i, p})]) * float(b[lb({p, j})]);
                want.push_back(bf16(sum));
            }
        CHECK(download(d, want.size()) == want);
    }

    static void check_ragged() { check(8, 8, 8), check(136, 144, 200), check(392, 520, 328); }
};
