// The stage of a transform that runs along the rings.
#pragma once

#include "sphere/harmonics/harmonics.h"

namespace offgrid::sphere {

// Uninitialised halves, as cuda_kernels.h lays them out.
at::Tensor new_halves(const Harmonics& plan, int64_t planes, const at::Tensor& like);

// From float32 fields [planes, nlat, nlon] on CUDA to their halves, and back into dense fields.
at::Tensor halves_of_fields(const Harmonics& plan, const LegendreStage& stage,
                            const at::Tensor& fields);
void fields_of_halves(const Harmonics& plan, const LegendreStage& stage, const at::Tensor& halves,
                      const at::Tensor& fields);

}  // namespace offgrid::sphere
