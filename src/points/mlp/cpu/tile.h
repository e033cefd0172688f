// One thread's way through a tile of rows that stays in its cache.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "core/kernel/cpu/gemm.h"
#include "points/mlp/kernels.h"
#include "spatial/cpu/vec8.h"

namespace offgrid::points::mlp::cpu {

using kernel::cpu::gemm;
using spatial::cpu::kLanes;
using spatial::cpu::Pack;
using spatial::cpu::Simd;
using spatial::cpu::vectorised;

// Tiles hold whole groups.
constexpr int kTileRows = kMaxSlots;
static_assert(kChannelBlock % kernel::cpu::kGemmColumns == 0);

// Each layer's weights, padded, as [in, out] going forward and [out, in] going backward.
template <class T>
struct Weights {
  std::array<std::vector<T>, kMaxLayers> forward;
  std::array<std::vector<T>, kMaxLayers> backward;

  explicit Weights(const Mlp& mlp) {
    for (int i = 0; i < mlp.depth; ++i) {
      const Layer& layer = mlp.layers[i];
      forward[i].resize(padded(layer.in) * padded(layer.out));
      backward[i].resize(forward[i].size());
      for (int channel = 0; channel < layer.out; ++channel) {
        for (int k = 0; k < layer.in; ++k) {
          const T weight = static_cast<const T*>(layer.weight)[channel * layer.in + k];
          forward[i][k * padded(layer.out) + channel] = weight;
          backward[i][channel * padded(layer.in) + k] = weight;
        }
      }
    }
  }
};

// A layer's norms for a pack of channels.
template <class T>
struct PackNorms {
  Pack<T> scale;
  Pack<T> shift;
  Pack<T> mean;
  T leak;

  PackNorms(const Mlp& mlp, int layer, int channel)
      : scale(Simd::fetch(mlp.norm<T>(kScale, mlp.layers[layer]) + channel)),
        shift(Simd::fetch(mlp.norm<T>(kShift, mlp.layers[layer]) + channel)),
        mean(Simd::fetch(mlp.norm<T>(kMean, mlp.layers[layer]) + channel)),
        leak(mlp.layers[layer].leak) {}

  // `value` times the activation's slope at `z`.
  [[nodiscard]] Pack<T> passed(Pack<T> z, Pack<T> value) const {
    return z * scale + shift <= 0 ? leaked(value, leak) : value;
  }
  [[nodiscard]] Pack<T> output(Pack<T> z) const { return passed(z, z * scale + shift); }
};

template <class T>
class Tile {
 public:
  Tile(const Mlp& mlp, const Weights<T>& weights) : mlp_(mlp), weights_(weights) {
    for (int i = 0; i < mlp.depth; ++i) {
      inputs_[i].resize(kTileRows * padded(mlp.layers[i].in));
      z_[i].resize(kTileRows * padded(mlp.layers[i].out));
    }
  }

  static int rows_per_tile(const Mlp& mlp) { return kTileRows / mlp.rows.slots * mlp.rows.slots; }

  // Moves to a tile, and computes the pre-activations of the layers up to `top`.
  void run_layers(int number, int top) {
    first_row = int64_t{number} * rows_per_tile(mlp_);
    all_rows =
        static_cast<int>(std::min<int64_t>(rows_per_tile(mlp_), mlp_.rows.count - first_row));
    choose_rows();
    for (int layer = 0; layer <= top; ++layer) {
      const int in = mlp_.layers[layer].in;
      std::fill_n(z_[layer].begin(), rows * width(layer), 0);
      if (layer == 0) {
        gather();
      }
      for (int channel = 0; layer > 0 && channel < padded(in); channel += kLanes) {
        const PackNorms<T> norms(mlp_, layer - 1, channel);
        for (int row = 0; row < rows; ++row) {
          Simd::put(&inputs_[layer][row * padded(in) + channel],
                    norms.output(z_at(layer - 1, row, channel)));
        }
      }
      gemm(z_[layer].data(), {input(layer), padded(in), 1}, weights_.forward[layer].data(),
           {.m = rows, .n = width(layer), .k = in});
    }
  }

  [[nodiscard]] int width(int layer) const { return padded(mlp_.layers[layer].out); }
  [[nodiscard]] const T* input(int layer) const { return inputs_[layer].data(); }
  [[nodiscard]] Pack<T> z_at(int layer, int row, int channel) const {
    return Simd::fetch(&z_[layer][row * width(layer) + channel]);
  }

  // Where a row's channel lies in the unpooled result, and how far on the next channel does.
  [[nodiscard]] std::pair<int64_t, int64_t> output_place(int row, int channel) const {
    const int64_t channels = width(mlp_.depth - 1);
    const int64_t number = first_row + row;
    const int64_t size = mlp_.cloud_rows;
    return size == 0 ? std::pair(number * channels + channel, int64_t{1})
                     : std::pair((number / size * (channels - 1) + channel) * size + number, size);
  }

  int64_t first_row = 0;
  int all_rows = 0;
  int rows = 0;  // that are computed
  // For each of those: its place among all, and how many it stands for.
  std::array<int, kTileRows> places{};
  std::array<T, kTileRows> copies{};

 private:
  void choose_rows() {
    const int slots = mlp_.rows.slots;
    rows = 0;
    for (int first = 0; first < all_rows; first += slots) {
      const int distinct = mlp_.rows.distinct_slots((first_row + first) / slots);
      for (int slot = 0; slot < distinct; ++slot, ++rows) {
        places[rows] = first + slot;
        copies[rows] = slot == 0 ? 1 + slots - distinct : 1;
      }
    }
  }

  void gather() {
    const Rows& given = mlp_.rows;
    const int in = mlp_.layers[0].in;
    for (int row = 0; row < rows; ++row) {
      const int64_t number = first_row + places[row];
      const int64_t source = given.source[number * given.neighbours];
      for (int c = 0; c < in; ++c) {
        const T origin = given.origins != nullptr && c < 3
                             ? static_cast<const T*>(given.origins)[number / given.slots * 3 + c]
                             : 0;
        inputs_[0][row * padded(in) + c] =
            source >= 0 ? static_cast<const T*>(given.direct)[source * in + c] - origin : 0;
      }
      if (given.addend != nullptr) {
        add_row(row, given.addend, number, 1);
      }
      for (int64_t entry = number * given.neighbours;
           given.table != nullptr && entry < (number + 1) * given.neighbours; ++entry) {
        if (given.source[entry] >= 0) {
          add_row(row, given.table, given.source[entry],
                  given.neighbour_weight != nullptr
                      ? static_cast<const T*>(given.neighbour_weight)[entry]
                      : 1);
        }
      }
    }
  }

  void add_row(int row, const void* table, int64_t source, T weight) {
    for (int channel = 0; channel < width(0); channel += kLanes) {
      const Pack<T> part = Simd::fetch(static_cast<const T*>(table) + source * width(0) + channel);
      Simd::put(&z_[0][row * width(0) + channel], z_at(0, row, channel) + weight * part);
    }
  }

  const Mlp& mlp_;
  const Weights<T>& weights_;
  std::array<std::vector<T>, kMaxLayers> inputs_;
  std::array<std::vector<T>, kMaxLayers> z_;
};

// A pass's tiles in fixed shares, one for each thread, so that sums repeat.
class Shares {
 public:
  explicit Shares(const Mlp& mlp)
      : tiles_(kernel::ceil_div(mlp.rows.count, Tile<float>::rows_per_tile(mlp))),
        count_(std::min(tiles_, kernel::cpu::thread_count())),
        width_(mlp.widest()),
        moments_(count_ * width_) {}

  [[nodiscard]] int count() const { return count_; }

  // Clears the moments, and calls body(tile, share) with each tile run up to `top`.
  template <class T, class Body>
  void run(const Mlp& mlp, const Weights<T>& weights, int top, const Body& body) {
    std::ranges::fill(moments_, Moments{});
    kernel::cpu::parallel_for(count_, 1, [&](int64_t begin, int64_t end) {
      Tile<T> tile(mlp, weights);
      vectorised([&] {
        for (int64_t share = begin; share < end; ++share) {
          for (int64_t i = share * tiles_ / count_; i < (share + 1) * tiles_ / count_; ++i) {
            tile.run_layers(static_cast<int>(i), top);
            body(tile, static_cast<int>(share));
          }
        }
      });
    });
  }

  void add(int share, int channel, Moments more) { moments_[share * width_ + channel] += more; }

  [[nodiscard]] Moments total(int channel) const {
    Moments sums{};
    for (int share = 0; share < count_; ++share) {
      sums += moments_[share * width_ + channel];
    }
    return sums;
  }

 private:
  int tiles_;
  int count_;
  int width_;
  std::vector<Moments> moments_;
};

}  // namespace offgrid::points::mlp::cpu
