// Chooses the fastest kernel that can hold a problem.
#include "attention/core/cuda/launchers.h"

namespace offgrid::attention {

namespace {

#if OFFGRID_HOPPER
template <class Params>
bool run_specialized_sm90(const Params& params, const kernel::CudaContext& context) {
  // Its tiles would be mostly empty on small blocks.
  if (params.listed.whole.bits != nullptr && params.layout.block_size < 64) {
    return false;
  }
  const DType dtype = params.arithmetic.dtype;
  return (dtype == DType::kHalf && run_specialized_sm90_as<kernel::Half>(params, context)) ||
         (dtype == DType::kBFloat16 && run_specialized_sm90_as<kernel::BFloat16>(params, context));
}
#endif

template <class Params>
bool run_block_sparse(const Params& params, const kernel::CudaContext& context) {
#if OFFGRID_HOPPER
  // MRA-2, which needs what only the block kernels have, never has such large blocks.
  constexpr int kLargeBlock = 128;
  const auto run_specialized = [&] {
    return params.layout.block_size == kLargeBlock && has_plain_scores(params) &&
           run_specialized_sm90(params, context);
  };
  // Going backward, the block kernels are faster on the head sizes that they hold.
  if (Params::kPass == Pass::kForward ? run_specialized() || run_block_sm90(params, context)
                                      : run_block_sm90(params, context) || run_specialized()) {
    return true;
  }
#endif
  return run_block_sm80(params, context);
}

template <class Params>
bool run_any_pattern(const Params& params, const kernel::CudaContext& context) {
  if constexpr (Params::kPass == Pass::kForward) {
#if OFFGRID_HOPPER
    // TMA streams a large cache faster than the decoding kernel does, which starts sooner.
    constexpr int64_t kLargeCache = 1 << 18;
    if (params.pattern == PatternKind::kRanges && has_plain_scores(params) &&
        params.batch * params.keys.heads * params.mask.window_left >= kLargeCache &&
        run_specialized_sm90(params, context)) {
      return true;
    }
#endif
    if (const bool has_run = run_decode(params, context);
        has_run || params.pattern == PatternKind::kLists) {
      return has_run;
    }
  }
#if OFFGRID_HOPPER
  if (run_specialized_sm90(params, context)) {
    return true;
  }
#endif
  return run_specialized_sm80(params, context);
}

template <class Params>
void dispatch(const Params& params, const kernel::CudaContext& context) {
  if (!(params.is_block_sparse ? run_block_sparse(params, context)
                               : run_any_pattern(params, context))) {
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
