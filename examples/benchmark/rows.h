// What the benchmark runs.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "benchmark/dice.h"

namespace offgrid::bench {

// From the differentiable inputs to the result. Everything else is captured.
using Computation = std::function<at::Tensor(const std::vector<at::Tensor>&)>;

inline double bytes_of(const std::vector<at::Tensor>& tensors) {
  double bytes = 0;
  for (const at::Tensor& tensor : tensors) {
    bytes += static_cast<double>(tensor.nbytes());
  }
  return bytes;
}

template <class T>
std::span<T> span_of(const at::Tensor& tensor) {
  return {tensor.data_ptr<std::remove_const_t<T>>(), static_cast<size_t>(tensor.numel())};
}

inline const char* dtype_name(at::ScalarType dtype) {
  if (dtype == at::kHalf || dtype == at::kBFloat16) {
    return dtype == at::kHalf ? "fp16" : "bf16";
  }
  return dtype == at::kDouble ? "fp64" : "fp32";
}

struct Rival {
  std::string name;
  Computation run;
};

// Our op, and the ways to get the same result from plain libtorch.
struct Contest {
  // These get gradients. Without either, there is no backward pass.
  std::vector<at::Tensor> inputs;
  std::vector<at::Tensor> parameters;
  Computation ours;
  std::vector<Rival> rivals;
  Computation reference;  // checks our result; the first rival does if there is none
  // The fewest bytes that any implementation must move, and the arithmetic that it must do. Either
  // may be left at 0.
  double forward_bytes = 0;
  double train_bytes = 0;
  double forward_flops = 0;
  double train_flops = 0;
  // Ties may share a gradient out differently, which leaves its product with the input alone.
  bool has_ties = false;
  // The reference too is a deep network in 16 bits, so the two drift further apart.
  bool rounds_to_16_bits = false;
  // On CUDA, the work is queued while the GPU is still busy, so that its launches do not count.
  bool hides_launches = false;
  // On CUDA, our step is timed as the replay of a graph, which a whole network may be.
  bool is_captured = false;
  // Another contest to check, where the reference could not hold this one, or would be too rough.
  std::function<Contest()> checked_instead;
};

// Where a row runs, and how its sizes differ from the workload's own.
struct Setting {
  at::Device device;
  double scale = 1;     // of the rows, edges, points, grid cells or tokens
  bool is_odd = false;  // sizes just off the round ones, and ragged batches

  [[nodiscard]] int64_t scaled(int64_t count) const {
    return std::max<int64_t>(std::llround(scale * static_cast<double>(count)), 1);
  }
  [[nodiscard]] int64_t off(int64_t size) const { return size + (is_odd ? 1 : 0); }
};

constexpr const char* kPlain = "plain";

struct Row {
  std::string family;
  std::string workload;
  std::string op;
  std::string dtype;
  std::function<Contest(const Setting&)> prepare;
  // A bar on its time over that of the same op on the workload kPlain, which runs before it.
  std::optional<double> most_slowdown;

  [[nodiscard]] std::string key() const { return family + "," + workload + "," + op + "," + dtype; }
};

// For the families whose peers were queued behind a busy GPU, except on whole networks.
inline std::vector<Row> hiding_launches(std::vector<Row> rows) {
  for (Row& row : rows) {
    row.prepare = [prepare = row.prepare, hides = row.op != "network"](const Setting& setting) {
      Contest contest = prepare(setting);
      contest.hides_launches = hides;
      return contest;
    };
  }
  return rows;
}

std::vector<Row> scatter_rows();
std::vector<Row> graph_rows();
std::vector<Row> geometry_rows();
std::vector<Row> point_op_rows();
std::vector<Row> point_layer_rows();
std::vector<Row> voxel_rows();
std::vector<Row> sphere_rows();
std::vector<Row> weather_rows();
std::vector<Row> attention_rows();
std::vector<Row> decoder_attention_rows();
std::vector<Row> decoder_network_rows();
std::vector<Row> skewed_rows();
std::vector<Row> scatter_shape_rows();
std::vector<Row> graph_shape_rows();
std::vector<Row> attention_shape_rows();

// A random problem of each family, for the sweep. All have a rival.
Contest draw_scatter(Dice& dice);
Contest draw_graph(Dice& dice);
Contest draw_geometry(Dice& dice);
Contest draw_points(Dice& dice);
Contest draw_voxels(Dice& dice);
Contest draw_sphere(Dice& dice);
Contest draw_weather(Dice& dice);
Contest draw_attention(Dice& dice);
Contest draw_decoder(Dice& dice);

}  // namespace offgrid::bench
