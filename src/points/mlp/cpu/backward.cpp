// A layer's pass recomputes its x and z, and turns its dy into dz. From that it sums dW = dz^T x,
// and leaves dx = dz W, with its sums, as the dy of the layer below.
#include "points/kernels.h"
#include "points/mlp/cpu/tile.h"

namespace offgrid::points::mlp {
namespace cpu {
namespace {

template <class T>
class Backward {
 public:
  explicit Backward(const BackwardParams& params)
      : params_(params),
        mlp_(params.mlp),
        weights_(mlp_),
        shares_(mlp_),
        spaces_(shares_.count()) {}

  void run() {
    const int last = mlp_.depth - 1;
    if (mlp_.pool == Pool::kMax) {
      sum_terms(mlp_.last(), 16,
                [&](int channel) { return sum_over_winners<T>(params_, channel, 0, 1); });
    } else {
      shares_.run(mlp_, weights_, last, [&](const Tile<T>& tile, int share) {
        pass_activation(
            tile, last, share,
            [&](int row, int channel) { return output_gradient(tile, row, channel); }, nullptr);
      });
      finish_sums(last);
    }
    for (int layer = last; layer >= 0; --layer) {
      run_layer(layer);
    }
  }

 private:
  struct Space {
    std::vector<T> dz;
    std::vector<T> of_input;
    std::vector<T> of_weight;
  };

  void run_layer(int top) {
    const Layer& layer = mlp_.layers[top];
    const int in = padded(layer.in);
    const int out = padded(layer.out);
    for (Space& space : spaces_) {
      space.dz.assign(kTileRows * out, 0);
      space.of_input.resize(kTileRows * in);
      space.of_weight.assign(out * in, 0);
    }
    shares_.run(mlp_, weights_, top, [&](const Tile<T>& tile, int share) {
      Space& space = spaces_[share];
      differentiate(tile, top, space.dz.data());
      gemm(space.of_weight.data(), {space.dz.data(), 1, out}, tile.input(top),
           {.m = out, .n = in, .k = tile.rows});
      if (top > 0 || params_.of_direct != nullptr) {
        std::fill_n(space.of_input.begin(), tile.rows * in, 0);
        gemm(space.of_input.data(), {space.dz.data(), out, 1}, weights_.backward[top].data(),
             {.m = tile.rows, .n = in, .k = layer.out});
        backward_to_input(tile, top, share, space.of_input.data());
      }
    });
    for (int i = 0; i < layer.out * layer.in; ++i) {
      T sum = 0;
      for (const Space& space : spaces_) {
        sum += space.of_weight[i / layer.in * in + i % layer.in];
      }
      static_cast<T*>(layer.weight_gradient)[i] = sum;
    }
    if (top > 0) {
      finish_sums(top - 1);
    }
  }

  void finish_sums(int layer) {
    sum_terms(mlp_.layers[layer], kMaxChannels,
              [&](int channel) { return shares_.total(channel); });
  }

  // A thread takes at least `grain` channels.
  template <class SumsOf>
  void sum_terms(const Layer& layer, int grain, const SumsOf& sums_of) {
    Moments* message = layer.exchange != nullptr ? layer.exchange->message() : nullptr;
    kernel::cpu::parallel_for(padded(layer.out), grain, [&](int64_t begin, int64_t end) {
      for (auto channel = static_cast<int>(begin); channel < end; ++channel) {
        const Moments sums = sums_of(channel);
        finish_terms<T>(params_, layer, channel, sums);
        if (message != nullptr) {
          post_sums(layer, message, channel, sums, mlp_.rows.count);
        }
      }
    });
    if (layer.exchange != nullptr) {
      const Moments* totals = layer.exchange->totals();
      for (int channel = 0; channel < layer.out; ++channel) {
        finish_shared_terms<T>(params_, layer, channel, totals);
      }
    }
  }

  [[nodiscard]] T* buffer(const Tile<T>& tile, int layer) const {
    return static_cast<T*>(params_.buffers[layer % 2]) + tile.first_row * tile.width(layer);
  }

  [[nodiscard]] Pack<T> output_gradient(const Tile<T>& tile, int row, int channel) const {
    const auto* gradient = static_cast<const T*>(params_.gradient);
    if (mlp_.pool == Pool::kNone) {
      const auto [first, step] = tile.output_place(row, channel);
      Pack<T> values{};
      for (int lane = 0; lane < kLanes; ++lane) {
        values[lane] = gradient[first + lane * step];
      }
      return values;
    }
    const int slots = mlp_.rows.slots;
    const int64_t of_group =
        (tile.first_row + tile.places[row]) / slots * tile.width(mlp_.depth - 1) + channel;
    const Pack<T> values = Simd::fetch(gradient + of_group);
    if (mlp_.pool == Pool::kMean) {
      return values * tile.copies[row] / static_cast<T>(slots);
    }
    const Pack<T> winners = Simd::convert<T>(Simd::load<int>(params_.winners + of_group));
    return winners == static_cast<T>(tile.places[row] % slots) ? values : Pack<T>{};
  }

  // Passes of_output(row, channel) back through a layer's activation, into its sums and, if any,
  // `dy`.
  template <class OfOutput>
  void pass_activation(const Tile<T>& tile, int layer, int share, const OfOutput& of_output,
                       T* dy) {
    for (int channel = 0; channel < tile.width(layer); channel += kLanes) {
      const PackNorms<T> norms(mlp_, layer, channel);
      Pack<T> first{};
      Pack<T> second{};
      for (int row = 0; row < tile.rows; ++row) {
        const Pack<T> z = tile.z_at(layer, row, channel);
        const Pack<T> term = norms.passed(z, of_output(row, channel));
        first += term;
        second += term * (z - norms.mean);
        if (dy != nullptr) {
          Simd::put(dy + row * tile.width(layer) + channel, term);
        }
      }
      for (int lane = 0; lane < kLanes; ++lane) {
        shares_.add(share, channel + lane, {first[lane], second[lane]});
      }
    }
  }

  void differentiate(const Tile<T>& tile, int top, T* dz) const {
    const int width = tile.width(top);
    for (int channel = 0; channel < width; channel += kLanes) {
      const PackNorms<T> norms(mlp_, top, channel);
      const Pack<T> offset = Simd::fetch(params_.term<T>(kOffset, mlp_.layers[top]) + channel);
      const Pack<T> slope = Simd::fetch(params_.term<T>(kSlope, mlp_.layers[top]) + channel);
      for (int row = 0; row < tile.rows; ++row) {
        const Pack<T> z = tile.z_at(top, row, channel);
        const Pack<T> dy = top + 1 == mlp_.depth
                               ? norms.passed(z, output_gradient(tile, row, channel))
                               : Simd::fetch(buffer(tile, top) + row * width + channel);
        Simd::put(dz + row * width + channel,
                  dy * norms.scale + tile.copies[row] * (slope * (z - norms.mean) + offset));
      }
    }
    if (top == 0 && params_.keeps_first) {
      std::fill_n(buffer(tile, 0), tile.all_rows * width, 0);
      for (int row = 0; row < tile.rows; ++row) {
        std::copy_n(dz + row * width, width, buffer(tile, 0) + tile.places[row] * width);
      }
    }
  }

  void backward_to_input(const Tile<T>& tile, int top, int share, const T* of_input) {
    const int in = mlp_.layers[top].in;
    if (top > 0) {
      pass_activation(
          tile, top - 1, share,
          [&](int row, int channel) { return Simd::fetch(of_input + row * padded(in) + channel); },
          buffer(tile, top - 1));
      return;
    }
    std::fill_n(static_cast<T*>(params_.of_direct) + tile.first_row * in, tile.all_rows * in, 0);
    for (int row = 0; row < tile.rows; ++row) {
      const int64_t number = tile.first_row + tile.places[row];
      for (int c = 0; c < in; ++c) {
        static_cast<T*>(params_.of_direct)[number * in + c] =
            mlp_.rows.source[number] >= 0 ? of_input[row * padded(in) + c] : 0;
      }
    }
  }

  const BackwardParams& params_;
  const Mlp& mlp_;
  Weights<T> weights_;
  Shares shares_;
  std::vector<Space> spaces_;
};

}  // namespace
}  // namespace cpu

void run(const BackwardParams& params, const kernel::CpuContext& /*context*/) {
  visit_coordinates(params.mlp.is_double,
                    [&]<class T>(T /*element*/) { cpu::Backward<T>(params).run(); });
}

}  // namespace offgrid::points::mlp
