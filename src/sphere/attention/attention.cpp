#include <array>
#include <bit>
#include <climits>
#include <cmath>
#include <functional>
#include <tuple>

#include <ATen/ATen.h>

#include "core/checks.h"
#include "core/once_differentiable.h"
#include "core/precision.h"
#include "core/saved.h"
#include "sphere/attention/tiles.h"
#include "sphere/plan_cache.h"

namespace offgrid::sphere {
namespace {

using at::Tensor;
using core::variable_list;

constexpr std::string_view kSphereAttention = "neighborhood_attention_s2";

// The forward pass takes the first three, and returns the next two. The backward pass takes all,
// and returns the gradients of the first three.
enum AttentionOperand : uint8_t { kQuery, kKey, kValue, kResult, kLse, kCotangent, kOperands };

void check_heads(const Tensor& query, const Tensor& key, const Tensor& value) {
  core::check_floating(kSphereAttention, "query", query);
  core::check_shape(kSphereAttention, "query", query, {-1, -1, -1, -1, -1},
                    "[B, nlat, nlon, H, D]");
  core::check_shape(kSphereAttention, "key", key,
                    {query.sym_size(0), -1, -1, query.sym_size(3), query.sym_size(4)},
                    "[B, nlat, nlon, H, D]");
  core::check_like(kSphereAttention, "key", key, key.sym_sizes(), "query", query);
  core::Sizes sizes(key.sym_sizes());
  sizes.back() = -1;
  core::check_shape(kSphereAttention, "value", value, sizes, "[B, nlat, nlon, H, Dv]");
  core::check_like(kSphereAttention, "value", value, value.sym_sizes(), "query", query);
  TORCH_CHECK(!core::known_above(1, query.sym_size(4)) && !core::known_above(1, value.sym_size(4)),
              kSphereAttention, ": a head needs at least one channel");
}

variable_list allocate_results(at::TensorList in) {
  const auto like = [&](core::SizesRef sizes, at::ScalarType dtype) {
    return core::allocate(sizes, dtype, in[kQuery].device());
  };
  const at::ScalarType dtype = in[kQuery].scalar_type();
  if (in.size() == kOperands) {
    return {like(in[kQuery].sym_sizes(), dtype), like(in[kKey].sym_sizes(), dtype),
            like(in[kValue].sym_sizes(), dtype)};
  }
  core::Sizes sizes(in[kQuery].sym_sizes());
  sizes.back() = in[kValue].sym_size(4);
  return {like(sizes, dtype), like(core::SizesRef(sizes).slice(0, 4), core::sum_dtype(dtype))};
}

// Dense and aligned, in the dtype of the sums, with whole packs of channels.
Tensor as_packs(const Tensor& heads) {
  const Tensor wide = heads.to(core::sum_dtype(heads.scalar_type()));
  const int64_t missing = (kPackLanes - heads.size(4) % kPackLanes) % kPackLanes;
  const bool is_ready = missing == 0 && wide.is_contiguous() &&
                        std::bit_cast<uintptr_t>(wide.const_data_ptr()) % 16 == 0;
  return is_ready ? wide.resolve_neg() : at::constant_pad_nd(wide, {0, missing}).contiguous();
}

template <class A>
void launch_attention(const Neighborhoods& plan, A scale, at::TensorList in,
                      const variable_list& results) {
  const at::Device device = in[kQuery].device();
  const Tensor q = as_packs(in[kQuery]);
  const Tensor k = as_packs(in[kKey]);
  const Tensor v = as_packs(in[kValue]);
  const auto data = [](const Tensor& tensor) { return tensor.const_data_ptr<A>(); };
  const auto rows = [&](const Tensor& tensor) { return HeadRows<A>{data(tensor), tensor.size(4)}; };
  const auto items = [](const Tensor& tensor) { return tensor.numel() / tensor.size(4); };
  const ArcLists by_query = plan.lists(/*by_key=*/false, q.size(3), device);
  const int64_t cost = 32 * (q.size(4) + v.size(4));
  variable_list sums;
  if (in.size() != kOperands) {
    sums = {q.new_zeros({q.size(0), q.size(1), q.size(2), q.size(3), v.size(4)})};
    core::Launch(kSphereAttention, device)(kernel::ForEachPack<ArcAttention<A>>{
        items(q),
        {by_query, scale, data(q), rows(k), rows(v), core::output_as<A>(sums[0]),
         core::output_as<A>(results[1])},
        cost});
  } else {
    const Tensor g = as_packs(in[kCotangent]);
    const Tensor deltas = (g * as_packs(in[kResult])).sum(4).contiguous();
    const Tensor lse = in[kLse].contiguous();
    const ArcLists by_key = plan.lists(/*by_key=*/true, q.size(3), device);
    sums = {q.new_zeros(q.sizes()), q.new_zeros(k.sizes()), q.new_zeros(v.sizes())};
    using Gradient = kernel::ForEachPack<ArcAttentionGradient<A>>;
    // NOLINTNEXTLINE(misc-const-correctness): it misses the calls in a template.
    core::Launch launch(kSphereAttention, device);
    launch(Gradient{items(q),
                    {by_query, scale, data(q), data(g), rows(k), rows(v), data(lse), data(deltas),
                     core::output_as<A>(sums[0]), nullptr},
                    cost});
    launch(Gradient{items(k),
                    {by_key, scale, data(k), data(v), rows(q), rows(g), data(lse), data(deltas),
                     core::output_as<A>(sums[1]), core::output_as<A>(sums[2])},
                    cost});
  }
  for (size_t i = 0; i < sums.size(); ++i) {
    results[i].copy_(sums[i].narrow(4, 0, results[i].size(4)));
  }
}

// False if the tensor cores have no kernel for these heads.
bool launch_tiles(const Neighborhoods& plan, float scale, at::TensorList in,
                  const variable_list& results) {
  const at::Device device = in[kQuery].device();
  // Dense and aligned, with whole vectors of channels.
  const int64_t vector = 16 / in[kQuery].element_size();
  const auto missing = [&](const Tensor& heads) {
    return (vector - heads.size(4) % vector) % vector;
  };
  const auto as_vectors = [&](const Tensor& heads) {
    return missing(heads) == 0 && heads.is_contiguous() && core::vector_aligned(heads)
               ? heads.resolve_neg()
               : at::constant_pad_nd(heads, {0, missing(heads)}).contiguous();
  };
  bool fits = false;
  TileAttentionParams params{
      .dtype = core::kernel_dtype(in[kQuery].scalar_type()),
      .batch = in[kQuery].size(0),
      .heads = in[kQuery].size(3),
      .depths = {in[kKey].size(4) + missing(in[kKey]), in[kValue].size(4) + missing(in[kValue])},
      .scale = scale};
  core::Launch launch(kSphereAttention, device);
  launch.on_cuda(TileAttentionQuestion{params, &fits});
  if (!fits || std::max(plan.keys.points(), plan.queries.points()) > INT_MAX / 2 ||
      params.heads > INT_MAX / 256) {
    return false;
  }
  const bool is_forward = in.size() != kOperands;
  variable_list padded(results.begin(), is_forward ? results.begin() + 1 : results.end());
  for (Tensor& result : padded) {
    std::vector<int64_t> sizes = result.sizes().vec();
    sizes.back() += missing(result);
    result = missing(result) == 0 ? result : result.new_empty(sizes);
  }
  const Tensor q = as_vectors(in[kQuery]);
  const Tensor k = as_vectors(in[kKey]);
  const Tensor v = as_vectors(in[kValue]);
  const auto run_pass = [&](TilePass pass, std::array<Tensor, 2> own, std::array<Tensor, 2> other,
                            at::TensorList out) {
    params.pass = pass;
    params.tiles = tiles_of(plan, pass == TilePass::kKeys, device);
    for (size_t i = 0; i < 2; ++i) {
      params.own[i] = core::input_data(own[i]);
      params.other[i] = core::input_data(other[i]);
      params.out[i] = i < out.size() ? core::output_data(out[i]) : nullptr;
    }
    launch.on_cuda(params);
  };
  if (is_forward) {
    params.new_lse = core::output_as<float>(results[1]);
    run_pass(TilePass::kForward, {q}, {k, v}, padded);
  } else {
    const Tensor g = as_vectors(in[kCotangent]);
    const Tensor result = as_vectors(in[kResult]);
    const Tensor lse = in[kLse].contiguous();
    const Tensor statistics = lse.new_empty({lse.numel(), 2});
    params.result = core::input_data(result);
    params.lse = lse.const_data_ptr<float>();
    params.statistics = core::output_as<float>(statistics);
    run_pass(TilePass::kQueries, {q, g}, {k, v}, padded[0]);
    run_pass(TilePass::kKeys, {k, v}, {q, g}, at::TensorList(padded).slice(1));
  }
  for (size_t i = 0; i < padded.size(); ++i) {
    if (!padded[i].is_same(results[i])) {
      results[i].copy_(padded[i].narrow(4, 0, results[i].size(4)));
    }
  }
  return true;
}

variable_list attention_pass(const Neighborhoods& plan, std::optional<double> given_scale,
                             at::TensorList in) {
  core::check_shape(kSphereAttention, "query", in[kQuery],
                    {-1, plan.queries.rows, plan.queries.columns, -1, -1}, "[B, nlat, nlon, H, D]");
  core::check_shape(kSphereAttention, "key", in[kKey],
                    {-1, plan.keys.rows, plan.keys.columns, -1, -1}, "[B, nlat, nlon, H, D]");
  variable_list results = allocate_results(in);
  if (core::has_values(results[0])) {
    const double scale = given_scale.value_or(1 / std::sqrt(in[kQuery].size(4)));
    if (in[kQuery].scalar_type() == at::kDouble) {
      launch_attention(plan, scale, in, results);
    } else if (!launch_tiles(plan, static_cast<float>(scale), in, results)) {
      launch_attention(plan, static_cast<float>(scale), in, results);
    }
  }
  return results;
}

variable_list described_pass(at::TensorList in, std::string_view grid_in, std::string_view grid_out,
                             std::optional<double> cutoff, std::optional<double> scale) {
  TORCH_CHECK(in.size() == kResult || in.size() == kOperands, kSphereAttention,
              ": the inner op takes 3 or 6 tensors");
  check_heads(in[kQuery], in[kKey], in[kValue]);
  if (in.size() == kOperands) {
    const variable_list like = allocate_results(in.slice(0, kResult));
    for (const AttentionOperand operand : {kResult, kLse, kCotangent}) {
      const Tensor& expected = like[operand == kLse ? 1 : 0];
      core::check_like(kSphereAttention, "a saved tensor", in[operand], expected.sym_sizes(),
                       "the result", expected);
    }
  }
  if (in[kQuery].is_meta()) {
    return allocate_results(in);
  }
  const std::vector sizes{in[kKey].size(1), in[kKey].size(2), in[kQuery].size(1),
                          in[kQuery].size(2)};
  const ops::NeighborhoodPlanS2 plan =
      cached_plan(std::tuple(sizes, std::string(grid_in), std::string(grid_out), cutoff),
                  in[kQuery].device(), [&] {
                    return ops::NeighborhoodPlanS2({sizes[0], sizes[1], grid_in},
                                                   {sizes[2], sizes[3], grid_out}, cutoff);
                  });
  return attention_pass(plan.neighborhoods(), scale, in);
}

using AttentionPass = std::function<variable_list(at::TensorList)>;

struct SphereAttention : core::Function<SphereAttention> {
  static Tensor forward(core::AutogradContext* context, const Tensor& query, const Tensor& key,
                        const Tensor& value, const AttentionPass& pass) {
    const variable_list results = pass({query, key, value});
    context->save_for_backward({query, key, value, results[0], results[1]});
    core::Saved<AttentionPass>::put(context, pass);
    return results[0];
  }

  static variable_list backward(core::AutogradContext* context, const variable_list& grads) {
    variable_list operands = context->get_saved_variables();
    operands.push_back(grads[0]);
    variable_list gradients = core::once_differentiable(kSphereAttention, operands, [&] {
      return core::Saved<AttentionPass>::get(context)(operands);
    });
    gradients.emplace_back();
    return gradients;
  }
};

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<described_pass>(library,
                               "_sphere_attention(Tensor[] operands, str grid_in, str grid_out, "
                               "float? theta_cutoff, float? scale) -> Tensor[]");
  core::define_composite(
      library,
      "neighborhood_attention_s2(Tensor query, Tensor key, Tensor value, str "
      "grid_in='equiangular', "
      "str grid_out='equiangular', float? theta_cutoff=None, float? scale=None) -> Tensor",
      [](const Tensor& query, const Tensor& key, const Tensor& value, std::string_view grid_in,
         std::string_view grid_out, std::optional<double> cutoff, std::optional<double> scale) {
        const AttentionPass pass = [=, from = std::string(grid_in),
                                    to = std::string(grid_out)](at::TensorList in) {
          return core::below<described_pass>(in, from, to, cutoff, scale);
        };
        return SphereAttention::apply(query, key, value, pass);
      });
}

}  // namespace
}  // namespace offgrid::sphere

at::Tensor offgrid::ops::neighborhood_attention_s2(const at::Tensor& query, const at::Tensor& key,
                                                   const at::Tensor& value,
                                                   const NeighborhoodPlanS2& plan,
                                                   std::optional<double> scale) {
  sphere::check_heads(query, key, value);
  const sphere::AttentionPass pass = [=](at::TensorList in) {
    return sphere::attention_pass(plan.neighborhoods(), scale, in);
  };
  return sphere::SphereAttention::apply(query, key, value, pass);
}
