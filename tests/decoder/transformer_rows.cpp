// The op table's rows for the fused steps of a decoder. Widths that 8 divides take the vector
// kernels.
#include "decoder/plain.h"
#include "support/samples.h"

namespace offgrid::test {
namespace {

Sample rotary_sample(const char* label, int64_t batch, int64_t features,
                     const ops::RotaryOptions& options) {
  return {
      .label = label,
      .inputs = {normal({batch, 5, 7, features}), at::randint(-3, 90, {batch, 7}, at::kLong)},
      .run = [=](const Tensors& in) { return Tensors{ops::rotary(in[0], in[1], options)}; },
      .reference = [=](const Tensors& in) { return Tensors{plain::rotary(in[0], in[1], options)}; },
      .keywords = {{"rotary_dim", options.rotary_dim},
                   {"interleaved", options.interleaved},
                   {"factor", options.scaling.has_value() ? options.scaling->factor : 1.0}}};
}

Sample rotary_pair_sample() {
  return {.label = "query and key",
          .inputs = {normal({2, 150, 3, 16}).transpose(1, 2), normal({2, 2, 150, 16}),
                     at::arange(150, at::kInt).unsqueeze(0)},
          .run =
              [](const Tensors& in) {
                const auto [query, key] = ops::rotary(in[0], in[1], in[2]);
                return Tensors{at::cat({query, key}, 1)};
              },
          .reference =
              [](const Tensors& in) {
                return Tensors{plain::rotary(at::cat({in[0], in[1]}, 1), in[2], {})};
              },
          .callable_by_name = false};
}

Sample norm_sample(const char* label, int64_t rows, int64_t width, bool adds) {
  Tensors inputs{normal({2, rows, width}), normal({width})};
  if (adds) {
    inputs.insert(inputs.begin(), normal({2, rows, width}));
  }
  return {.label = label,
          .inputs = inputs,
          .run =
              [=](const Tensors& in) {
                if (!adds) {
                  return Tensors{ops::rms_norm(in[0], in[1], 0.01)};
                }
                const auto [normed, sum] = ops::add_rms_norm(in[0], in[1], in[2], 0.01);
                return Tensors{normed, sum};
              },
          .reference = in_float64([=](const Tensors& in) {
            const Tensor sum = adds ? in[0] + in[1] : in[0];
            const Tensor normed =
                in.back() * sum * (sum.square().mean(2, /*keepdim=*/true) + 0.01).rsqrt();
            return adds ? Tensors{normed, sum} : Tensors{normed};
          }),
          .keywords = {{"eps", 0.01}}};
}

OpRow norm_row(const char* name, bool adds) {
  const auto usual = [=] { return norm_sample("vectors", 9, 264, adds); };
  return {
      .name = name,
      .dtypes = {at::kFloat, at::kDouble},
      .samples =
          [=] {
            return std::vector{usual(), norm_sample("odd", 3, 37, adds),
                               norm_sample("no rows", 0, 8, adds)};
          },
      .bad_inputs = {{{"weight must be [features]"}, with_input(usual, adds ? 2 : 1, normal({3}))}},
      .follows_autocast = true,
      .has_second_derivative = false};
}

Sample swiglu_sample(const char* label, int64_t rows, int64_t width, bool projects) {
  Tensors inputs{2 * normal({2, rows, width}), normal({2, rows, width}) / 2};
  if (projects) {
    inputs.push_back(normal({5, width}) / 4);
  }
  return {.label = label,
          .inputs = inputs,
          .run =
              [=](const Tensors& in) {
                return Tensors{projects ? ops::swiglu_linear(in[0], in[1], in[2])
                                        : ops::swiglu(in[0], in[1])};
              },
          .reference = in_float64([=](const Tensors& in) {
            const Tensor product = at::silu(in[0]) * in[1];
            return Tensors{projects ? at::linear(product, in[2]) : product};
          })};
}

std::vector<Sample> swiglu_samples(bool projects) {
  return {swiglu_sample("vectors", 3, 16, projects), swiglu_sample("odd", 3, 7, projects),
          swiglu_sample("no rows", 0, 8, projects)};
}

Sample linears_sample(const char* label, int64_t rows, int64_t width) {
  const auto joined = [](const Tensors& parts) { return Tensors{at::cat(parts, 2)}; };
  return {.label = label,
          .inputs = {normal({1, rows, width}), normal({5, width}) / 16, normal({3, width}) / 16,
                     normal({3})},
          .run =
              [=](const Tensors& in) {
                return joined(ops::linears(in[0], {in[1], in[2]}, {Tensor(), in[3]}));
              },
          .reference = in_float64([=](const Tensors& in) {
            return joined({at::linear(in[0], in[1]), at::linear(in[0], in[2], in[3])});
          }),
          .callable_by_name = false};
}

Sample one_linear_sample() {
  return {
      .label = "one weight",
      .inputs = {normal({2, 8}), normal({3, 8})},
      .run = [](const Tensors& in) { return ops::linears(in[0], {in[1]}); },
      .reference = in_float64([](const Tensors& in) { return Tensors{at::linear(in[0], in[1])}; }),
      .keywords_from_inputs =
          [](const Tensors& in) {
            return Keywords{{"weights", Tensors{in[1]}},
                            {"biases", c10::List<std::optional<Tensor>>()}};
          }};
}

Sample embedding_sample() {
  return {.label = "ids",
          .inputs = {normal({11, 6}), at::randint(11, {2, 9}, at::kInt)},
          .run = [](const Tensors& in) { return Tensors{ops::embedding(in[0], in[1])}; },
          .reference = in_float64([](const Tensors& in) { return Tensors{in[0].index({in[1]})}; })};
}

Sample loss_sample(const char* label, int64_t rows, int64_t vocabulary) {
  return {.label = label,
          .inputs = {normal({2, rows, 6}), normal({vocabulary, 6}) / 2,
                     at::randint(-1, vocabulary, {2, rows}, at::kLong)},
          .run =
              [](const Tensors& in) {
                return Tensors{ops::linear_cross_entropy(in[0], in[1], in[2], -1)};
              },
          .reference = in_float64([](const Tensors& in) {
            return Tensors{at::cross_entropy_loss(at::linear(in[0], in[1]).flatten(0, 1),
                                                  in[2].flatten(), {}, at::Reduction::None, -1)
                               .view_as(in[2])};
          }),
          .keywords = {{"ignore_index", -1}}};
}

}  // namespace

std::vector<OpRow> transformer_rows() {
  const std::vector all{at::kHalf, at::kBFloat16, at::kFloat, at::kDouble};
  const std::vector wide{at::kFloat, at::kDouble};
  const auto turning = [](const ops::RotaryOptions& options) {
    return running([=] { return rotary_sample("", 1, 8, options); });
  };
  const auto few_losses = [] { return loss_sample("odd", 9, 5); };
  return {
      {.name = "rotary",
       .dtypes = all,
       .samples =
           [] {
             return std::vector{
                 rotary_sample("vectors", 2, 40,
                               {.rotary_dim = 32, .scaling = ops::Llama3Scaling{}}),
                 rotary_sample("interleaved", 1, 9, {.rotary_dim = 6, .interleaved = true}),
                 rotary_pair_sample(), rotary_sample("no samples", 0, 4, {})};
           },
       .bad_inputs = {{{"rotary_dim must be even", "but is 3"}, turning({.rotary_dim = 3})},
                      {{"theta must be positive"}, turning({.theta = 0})},
                      {{"high_freq_factor above low_freq_factor"},
                       turning({.scaling = {{.high_freq_factor = 1}}})},
                      {{"position_ids must be [B or 1, L]"},
                       with_input(rotary_pair_sample, 2, at::arange(150))}}},
      norm_row("rms_norm", false),
      norm_row("add_rms_norm", true),
      {.name = "swiglu",
       .dtypes = all,
       .samples = [] { return swiglu_samples(false); },
       .bad_inputs = {{{"up must"},
                       with_input([] { return swiglu_samples(false)[0]; }, 1, normal({3}))}},
       .has_second_derivative = false},
      {.name = "swiglu_linear",
       .dtypes = wide,
       .samples = [] { return swiglu_samples(true); },
       .bad_inputs = {{{"weight must be [out, in]"},
                       with_input([] { return swiglu_samples(true)[0]; }, 2, normal({5, 3}))}},
       .follows_autocast = true,
       .has_second_derivative = false},
      {.name = "linears",
       .dtypes = wide,
       .samples =
           [] {
             return std::vector{linears_sample("vectors", 3, 1600), linears_sample("odd", 1, 7),
                                linears_sample("many rows", 9, 8), one_linear_sample()};
           },
       .bad_inputs = {{{"weight must be [out, in]"},
                       with_input(one_linear_sample, 1, normal({3, 7}))}},
       .follows_autocast = true},
      {.name = "embedding",
       .dtypes = all,
       .samples = [] { return std::vector{embedding_sample()}; },
       .bad_inputs = {{{"index 11 at position 1", "[0, 11)"},
                       with_input(embedding_sample, 1, at::tensor({0, 11}))}}},
      {.name = "linear_cross_entropy",
       .dtypes = wide,
       .samples =
           [=] {
             return std::vector{loss_sample("vectors", 3, 1160), few_losses(),
                                loss_sample("no rows", 0, 8)};
           },
       .bad_inputs = {{{"token 5", "outside the vocabulary of 5"},
                       with_input(few_losses, 2, at::full({2, 9}, 5))},
                      {{"targets must be"}, with_input(few_losses, 2, at::zeros({18}, at::kLong))}},
       .follows_autocast = true,
       .widens_result = true,
       .has_second_derivative = false}};
}

}  // namespace offgrid::test
