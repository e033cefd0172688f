// The op table's row for LayerNorm. On CUDA, widths that 8 divides take the vector kernels.
#include "offgrid/ops/layer_norm.h"

#include "norm/plain.h"
#include "support/samples.h"

namespace offgrid::test {
namespace {

Sample layer_norm_sample(const char* label, const std::vector<int64_t>& sizes, bool adds) {
  Tensors inputs{normal(sizes), normal({sizes.back()}), normal({sizes.back()})};
  if (adds) {
    inputs.push_back(normal(sizes));
  }
  return {.label = label,
          .inputs = inputs,
          .run =
              [=](const Tensors& in) {
                return Tensors{ops::layer_norm(in[0], in[1], in[2], 0.01, adds ? in[3] : Tensor())};
              },
          .reference =
              in_float64([](const Tensors& in) { return Tensors{plain::layer_norm(in, 0.01)}; }),
          .keywords = {{"eps", 0.01}}};
}

}  // namespace

std::vector<OpRow> norm_rows() {
  const auto usual = [] { return layer_norm_sample("residual", {2, 9, 24}, true); };
  const auto with = [](double eps, at::ScalarType dtype) {
    return [=](at::Device device) {
      const Tensor x = at::ones({8}, device);
      ops::layer_norm(x, x, x, eps, {}, dtype);
    };
  };
  return {{.name = "layer_norm",
           .dtypes = {at::kHalf, at::kBFloat16, at::kFloat, at::kDouble},
           .samples =
               [=] {
                 return std::vector{usual(), layer_norm_sample("one row", {264}, false),
                                    layer_norm_sample("odd", {3, 37}, true),
                                    layer_norm_sample("no rows", {0, 8}, false)};
               },
           .bad_inputs = {{{"weight must be [features]"}, with_input(usual, 1, normal({3}))},
                          {{"bias must be [features]"}, with_input(usual, 2, normal({1, 24}))},
                          {{"residual must be like x"}, with_input(usual, 3, normal({9, 24}))},
                          {{"eps must be finite and not negative"}, with(-1, at::kFloat)},
                          {{"dtype must be float16", "but is Long"}, with(0, at::kLong)}}}};
}

}  // namespace offgrid::test
