// Chooses the fastest kernel that can hold a problem.
#include "attention/core/cuda/launchers.h"

namespace offgrid::attention {

namespace {

template <class Params>
void dispatch(const Params& params, const kernel::CudaContext& context) {
#if OFFGRID_HOPPER
  if (run_sm90(params, context)) {
    return;
  }
#endif
  if (!run_sm80(params, context)) {
    run_simt(params, context);
  }
}

}  // namespace

void run(const ForwardParams& params, const kernel::CudaContext& context) {
  dispatch(params, context);
}

void run(const DqParams& params, const kernel::CudaContext& context) { dispatch(params, context); }

void run(const DkvParams& params, const kernel::CudaContext& context) { dispatch(params, context); }

}  // namespace offgrid::attention
