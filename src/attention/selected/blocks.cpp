#include "attention/selected/blocks.h"

#include <algorithm>
#include <vector>

#include <ATen/ops/stack.h>

#include "attention/core/operands.h"
#include "attention/core/pattern.h"
#include "attention/selected/kernels.h"
#include "core/checks.h"
#include "core/op.h"
#include "core/precision.h"
#include "segment/primitives.h"

namespace offgrid::attention {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

// A block that is longer than any sequence is never complete, whatever its size.
constexpr int64_t kLongestBlock = (int64_t{1} << 30) - 1;

std::tuple<Tensor, Tensor, Tensor> describe_blocks(const Tensor& tokens,
                                                   const OptionalTensor& offsets,
                                                   int64_t block_size, std::string_view op) {
  core::Launch launch(op, tokens.device());
  const auto allocate = [&](core::SizesRef sizes) {
    return core::allocate(sizes, at::kInt, tokens.device());
  };
  const SymInt length = tokens.sym_size(2);
  const SymInt documents = offsets.has_value() ? offsets->sym_size(0) - 1 : 1;
  const Tensor indptr = allocate({(offsets.has_value() ? length / block_size + documents
                                                       : core::ceil_div(length, block_size)) +
                                  1});
  const Tensor mean_offsets = allocate({documents + 1});
  const Tensor key_range = allocate({1, length, 2});
  if (!tokens.is_meta()) {
    const Tensor starts = core::dense(offsets);
    const DescribeBlocks body{.tokens = offsets_of(starts, tokens.size(2)),
                              .block_size = static_cast<int>(block_size),
                              .indptr = core::output_as<int>(indptr),
                              .offsets = core::output_as<int>(mean_offsets),
                              .key_range = core::output_as<int>(key_range)};
    launch(kernel::ForEach<DescribeBlocks>{body.items(), body});
  }
  return {indptr, mean_offsets, key_range};
}

// Values of `dtype` whose sum is `means` to float32's precision, stacked.
Tensor terms_of(Tensor means, at::ScalarType dtype) {
  std::vector terms{means.to(dtype)};
  const size_t count = dtype == at::kBFloat16 ? 3 : 4 / at::elementSize(dtype);
  while (terms.size() < count) {
    means = means.sub(terms.back());
    terms.push_back(means.to(dtype));
  }
  return at::stack(terms).contiguous();
}

template <class A>
void choose_without_tensor_cores(core::Launch& launch, Choice choice, const Tensor& query,
                                 const Tensor& means) {
  const Tensor queries = addressable(query.to(means.scalar_type()));
  choice.q = tokens_of(queries);
  const int64_t lists = choice.batch * choice.list_heads * choice.tokens.length;
  const Tensor lse = core::allocate({lists, choice.group}, means.scalar_type(), means.device());
  const Tensor keys =
      core::allocate({lists, choice.capacity()}, means.scalar_type(), means.device());
  const Tensor blocks = core::allocate({lists, choice.capacity()}, at::kInt, means.device());
  launch(kernel::ForEach<ChooseBlocks<A>>{lists,
                                          {.choice = choice,
                                           .means = static_cast<const A*>(core::input_data(means)),
                                           .lse = core::output_as<A>(lse),
                                           .keys = core::output_as<kernel::Bits<sizeof(A)>>(keys),
                                           .blocks = core::output_as<int>(blocks)},
                                          means.size(2) * means.size(3)});
}

Tensor choose_blocks(const Tensor& query, const Tensor& key_means, const OptionalTensor& offsets,
                     int64_t block_size, int64_t list_length, bool is_nsa, double scale,
                     std::string_view op) {
  core::Launch launch(op, query.device());
  Tensor indices = core::allocate(
      {query.sym_size(0), (is_nsa ? key_means : query).sym_size(1), query.sym_size(2), list_length},
      at::kInt, query.device());
  if (!core::has_values(query)) {
    return indices.is_meta() ? indices : indices.fill_(-1);
  }
  const Tensor queries = addressable(query);
  const Tensor starts = core::dense(offsets);
  const Choice choice{.is_nsa = is_nsa,
                      .batch = query.size(0),
                      .list_heads = static_cast<int>(indices.size(1)),
                      .group = static_cast<int>(query.size(1) / indices.size(1)),
                      .key_heads = static_cast<int>(key_means.size(1)),
                      .head_dim = static_cast<int>(query.size(3)),
                      .scale = scale,
                      .tokens = offsets_of(starts, query.size(2)),
                      .block_size = static_cast<int>(block_size),
                      .list_length = static_cast<int>(list_length),
                      .q = tokens_of(queries),
                      .indices = core::output_as<int>(indices)};
  const DType dtype = core::kernel_dtype(query.scalar_type());
  if (query.is_cuda() && ChooseOnTensorCores::can_hold(choice, dtype)) {
    const Tensor terms = terms_of(key_means, query.scalar_type());
    launch.on_cuda(ChooseOnTensorCores{.choice = choice,
                                       .dtype = dtype,
                                       .means = core::input_data(terms),
                                       .terms = static_cast<int>(terms.size(0))});
  } else if (dtype == DType::kDouble) {
    choose_without_tensor_cores<double>(launch, choice, query, key_means.contiguous());
  } else {
    choose_without_tensor_cores<float>(launch, choice, query, key_means.contiguous());
  }
  return indices;
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<describe_blocks>(library,
                                "_describe_blocks(Tensor tokens, Tensor? offsets, int block_size, "
                                "str op) -> (Tensor, Tensor, Tensor)");
  core::define<choose_blocks>(
      library,
      "_choose_blocks(Tensor query, Tensor key_means, Tensor? offsets, int block_size, "
      "int list_length, bool is_nsa, float scale, str op) -> Tensor");
}

}  // namespace

Blocks::Blocks(std::string_view op, const Tensor& tokens, Tensor offsets, int64_t block_size)
    : op_(op), offsets_(std::move(offsets)), block_size_(std::min(block_size, kLongestBlock)) {
  std::tie(indptr_, mean_offsets_, complete_blocks_) =
      core::below<describe_blocks>(tokens, core::if_defined(offsets_), block_size_, op);
}

Tensor Blocks::means(const Tensor& tokens) const {
  const Tensor wide = tokens.to(core::sum_dtype(tokens.scalar_type()), /*non_blocking=*/false,
                                /*copy=*/false, at::MemoryFormat::Contiguous);
  return segment::reduce(wide,
                         {.op = op_,
                          .dim = 2,
                          .rows = tokens.sym_size(2),
                          .groups = indptr_.sym_size(0) - 1,
                          .indptr = indptr_},
                         {.reduce = "mean"})
      .values;
}

Tensor Blocks::choose(const Tensor& query, const Tensor& key_means, int64_t list_length,
                      bool is_nsa, double scale) const {
  return core::below<choose_blocks>(query, key_means, core::if_defined(offsets_), block_size_,
                                    list_length, is_nsa, scale, op_);
}

}  // namespace offgrid::attention
