#include "points/kernels.h"
#include "points/mlp/cpu/tile.h"

namespace offgrid::points::mlp {
namespace cpu {
namespace {

// Sums around the tile's first row, which loses nothing to a large mean.
template <class T>
void add_statistics(const Tile<T>& tile, int layer, Shares& shares, int share) {
  for (int channel = 0; channel < tile.width(layer); channel += kLanes) {
    const Pack<T> pivot = tile.z_at(layer, 0, channel);
    Pack<T> sum{};
    Pack<T> squares{};
    for (int row = 1; row < tile.rows; ++row) {
      const Pack<T> gap = tile.z_at(layer, row, channel) - pivot;
      sum += tile.copies[row] * gap;
      squares += tile.copies[row] * gap * gap;
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      shares.add(share, channel + lane,
                 moments_around(pivot[lane], tile.all_rows, {sum[lane], squares[lane]}));
    }
  }
}

template <class T>
void write_group(const ForwardParams& params, const Tile<T>& tile, const PackNorms<T>& norms,
                 int row, int distinct, int channel) {
  const Mlp& mlp = params.mlp;
  const int last = mlp.depth - 1;
  const int slots = mlp.rows.slots;
  const int64_t target = (tile.first_row + tile.places[row]) / slots * tile.width(last) + channel;
  Pack<T> result = tile.z_at(last, row, channel);
  if (mlp.pool == Pool::kMean) {
    result = tile.copies[row] * norms.output(result);
    for (int slot = 1; slot < distinct; ++slot) {
      result += norms.output(tile.z_at(last, row + slot, channel));
    }
    result /= static_cast<T>(slots);
  } else {
    const Pack<T> direction = Simd::convert<T>((norms.scale < 0) - (norms.scale > 0));
    Pack<T> winners{};
    for (int slot = 1; slot < distinct; ++slot) {
      const Pack<T> z = tile.z_at(last, row + slot, channel);
      const auto wins = (z * direction > result * direction) |
                        (z != z);  // NOLINT(misc-redundant-expression): NaN
      result = wins ? z : result;
      winners = wins ? Simd::splat(static_cast<T>(slot)) : winners;
    }
    Simd::store(params.winners + target, Simd::convert<int>(winners));
  }
  Simd::put(static_cast<T*>(params.out) + target, result);
}

template <class T>
void write_output(const ForwardParams& params, const Tile<T>& tile) {
  const Mlp& mlp = params.mlp;
  const int last = mlp.depth - 1;
  for (int channel = 0; channel < tile.width(last); channel += kLanes) {
    const PackNorms<T> norms(mlp, last, channel);
    for (int row = 0, distinct = 0; row < tile.rows; row += distinct) {
      distinct = mlp.rows.slots + 1 - static_cast<int>(tile.copies[row]);
      if (mlp.pool != Pool::kNone) {
        write_group(params, tile, norms, row, distinct, channel);
        continue;
      }
      const Pack<T> output = norms.output(tile.z_at(last, row, channel));
      const auto [first, step] = tile.output_place(row, channel);
      for (int lane = 0; lane < kLanes; ++lane) {
        static_cast<T*>(params.out)[first + lane * step] = output[lane];
      }
    }
  }
}

template <class T>
void sum_norms(const Mlp& mlp, const Layer& layer, const Shares& shares) {
  if (layer.exchange == nullptr) {
    for (int channel = 0; channel < padded(layer.out); ++channel) {
      finish_norms<T>(mlp, layer, channel, shares.total(channel));
    }
    return;
  }
  Moments* message = layer.exchange->message();
  for (int channel = 0; channel < layer.out; ++channel) {
    post_sums(layer, message, channel, shares.total(channel), mlp.rows.count);
  }
  const Moments* totals = layer.exchange->totals();
  for (int channel = 0; channel < padded(layer.out); ++channel) {
    finish_shared_norms<T>(mlp, layer, channel, totals);
  }
}

template <class T>
void forward(const ForwardParams& params) {
  const Mlp& mlp = params.mlp;
  for (int i = 0; i < mlp.depth; ++i) {
    for (int channel = 0; channel < padded(mlp.layers[i].out); ++channel) {
      start_norms<T>(mlp, mlp.layers[i], channel);
    }
  }
  const Weights<T> weights(mlp);
  Shares shares(mlp);
  schedule_forward(mlp, [&](int top, bool sums, bool writes_output) {
    shares.run(mlp, weights, top, [&](const Tile<T>& tile, int share) {
      if (sums) {
        add_statistics(tile, top, shares, share);
      }
      if (writes_output) {
        write_output(params, tile);
      }
    });
    if (sums) {
      sum_norms<T>(mlp, mlp.layers[top], shares);
    }
  });
  if (mlp.pool == Pool::kMax) {
    kernel::cpu::parallel_for(params.pooled_vec8s(), 4096, [&](int64_t begin, int64_t end) {
      kernel::cpu::vectorised([&] {
        for (int64_t vec8 = begin; vec8 < end; ++vec8) {
          finish_pooled<T>(params, vec8);
        }
      });
    });
  }
}

}  // namespace
}  // namespace cpu

void run(const FitParams& params, const kernel::CpuContext& /*context*/) { *params.fits = true; }

void run(const ForwardParams& params, const kernel::CpuContext& /*context*/) {
  visit_coordinates(params.mlp.is_double, [&]<class T>(T /*element*/) { cpu::forward<T>(params); });
}

}  // namespace offgrid::points::mlp
