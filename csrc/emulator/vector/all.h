// All of the loops, gathered for one instruction set.

// clang-format off
#include "emulator/vector/rows.h"
#include "emulator/vector/tiles.h"
#include "emulator/vector/fixed_point.h"
// clang-format on

constexpr Kernels kKernels = {
    kName,
    load,
    store,
    apply,
    scale,
    largest,
    total,
    exp_of_difference,
    kTileRows,
    kTileColumns,
    pack<kTileRows>,
    pack<kTileColumns>,
    {nullptr, multiply, multiply_with_care<Care::everything>, finish_tile, kTileFloats},
    {prepare_fixed, multiply_fixed, multiply_fixed_guarded, finish_fixed_tile, 2 * kTileFloats},
};
