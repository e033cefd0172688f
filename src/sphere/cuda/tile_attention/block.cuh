// A block's tile of cells: its place, the pipeline that streams its neighbours, and its results.
#pragma once

#include "core/kernel/cuda/tile_gemm.cuh"
#include "core/kernel/cuda/warp.cuh"
#include "sphere/attention/tile_kernels.h"

namespace offgrid::sphere::tiled {

using kernel::cuda::AccIndex;
using kernel::cuda::AccTile;
using kernel::cuda::group_id;
using kernel::cuda::kMmaM;
using kernel::cuda::lane_id;
using kernel::cuda::shared_address;
using kernel::cuda::thread_in_block;
using kernel::cuda::thread_in_group;
using kernel::cuda::warp_id;

// Heads are padded with zeros to kDim.
template <TilePass kWhich, class MmaType, int kDim>
struct Config {
  using Mma = MmaType;
  using T = typename Mma::Element;
  using Tile = kernel::cuda::SmemTile<Mma, kDim>;
  static constexpr TilePass kPass = kWhich;
  // Two accumulators of 256 columns would not fit in registers, so two blocks share those.
  static constexpr int kWidth = kPass == TilePass::kKeys ? kernel::min(kDim, 128) : kDim;
  static constexpr int kSlices = kDim / kWidth;
  static constexpr int kResidents = kPass == TilePass::kForward ? 1 : 2;
  static constexpr int kRowBytes = kDim * sizeof(T);
  static constexpr int kStages = kRowBytes <= 128 ? 3 : 2;
  static constexpr bool kKeepsResidents = Tile::kIsHalf && kDim * kResidents <= 128;
  static constexpr int kNarrowBlocks = Tile::kIsHalf && kPass != TilePass::kKeys ? 4 : 3;
  static constexpr int kBlocksPerSm = kDim > 64 ? 2 : kNarrowBlocks;

  struct Stage {
    alignas(16) T tiles[2][kStepCells * Tile::kPitch];
    StepRules rules;
    float2 statistics[kStepCells];
  };
  struct Shared {
    alignas(16) T residents[kResidents][kTileSide * kTileSide * Tile::kPitch];
    Stage stages[kStages];
  };
};

OFFGRID_SHARED_FN int tiles_in_band(const TileLists& tiles) {
  return kernel::ceil_div(tiles.periods, kTileSide);
}

template <class Config>
class Block {
 public:
  using T = typename Config::T;
  using Tile = typename Config::Tile;
  using Stage = typename Config::Stage;

  // Starts to load the tile and its first steps. Blocks go by band, sample, tile, head and slice.
  __device__ __forceinline__ explicit Block(const TileAttentionParams& p)
      : p_(p), shared_(*kernel::cuda::dynamic_shared<typename Config::Shared>()) {
    unsigned digits = blockIdx.x;
    const auto next_digit = [&](int64_t base) {
      const unsigned digit = digits % static_cast<unsigned>(base);
      digits /= static_cast<unsigned>(base);
      return static_cast<int>(digit);
    };
    first_column_ = next_digit(Config::kSlices) * Config::kWidth;
    const int head = next_digit(p.heads);
    first_period_ = next_digit(tiles_in_band(p.tiles)) * kTileSide;
    const int sample = next_digit(p.batch);
    band_ = p.tiles.bands[digits];
    own_item_ = sample * p.tiles.own.points() * p.heads + head;
    other_item_ = sample * p.tiles.other.points() * p.heads + head;
    const unsigned periods = p.tiles.periods;
    period_ = static_cast<int>(static_cast<unsigned>(p.tiles.own.columns) / periods);
    turn_ =
        static_cast<int>(static_cast<unsigned>(p.tiles.other.columns) / periods) * first_period_;
    look_up(0);
#pragma unroll
    for (int first = 0; first < kTileSide * kTileSide; first += kRowsAtOnce) {
      const int row = first + thread_in_block() / kRowLanes;
      const int64_t item = item_of(row);
#pragma unroll
      for (int i = 0; i < Config::kResidents; ++i) {
        copy_row(shared_.residents[i] + row * Tile::kPitch, p.own[i], i, item, item >= 0);
      }
    }
#pragma unroll
    for (int step = 0; step < Config::kStages - 1; ++step) {
      load(step, shared_.stages[step]);
    }
  }

  // Of a row of the tile among all heads, or -1 if it lies outside the grid.
  [[nodiscard]] __device__ __forceinline__ int64_t item_of(int row) const {
    const int ring = band_.first_row + row / kTileSide;
    const int period = first_period_ + row % kTileSide;
    const int cell = ring * static_cast<int>(p_.tiles.own.columns) + period * period_ + band_.phase;
    return ring < p_.tiles.own.rows && period < p_.tiles.periods ? own_item_ + cell * p_.heads : -1;
  }
  // These two are of one of the lane's two rows.
  [[nodiscard]] __device__ __forceinline__ int64_t own_item(int half) const {
    return item_of(warp_id() * kMmaM + half * 8 + group_id());
  }
  [[nodiscard]] __device__ __forceinline__ int own_ring(int half) const {
    return band_.first_row + 2 * warp_id() + half;
  }
  [[nodiscard]] __device__ __forceinline__ int first_column() const { return first_column_; }

  // Until the tile and the next step have landed, and all warps are done with the last step.
  __device__ __forceinline__ void wait() const {
    kernel::cuda::cp_async_wait<Config::kStages - 2>();
    __syncthreads();
  }

  // The warp's rows, as an A operand. They must have landed.
  [[nodiscard]] __device__ __forceinline__ auto resident(int i) const {
    if constexpr (Config::kKeepsResidents) {
      return kernel::cuda::RegisterTile(own_rows(i));
    } else {
      return own_rows(i);
    }
  }

  // Calls visit(stage, mask) for each step in which a cell of this warp sees another.
  template <class Visit>
  __device__ __forceinline__ void stream(const Visit& visit) {
    int slot = 0;
    int free_slot = Config::kStages - 1;
#pragma unroll 1
    for (int step = 0; step < band_.steps; ++step) {
      wait();
      load(step + Config::kStages - 1, shared_.stages[free_slot]);
      Stage& stage = shared_.stages[slot];
      const uint32_t mask = stage.rules.masks[thread_in_block()];
      if (kernel::cuda::ballot(mask != 0) != 0) {
        visit(stage, mask);
      }
      free_slot = slot;
      slot = slot + 1 < Config::kStages ? slot + 1 : 0;
    }
  }

  // By way of the warp's resident rows, so that each lane stores 16 bytes.
  __device__ __forceinline__ void store(const AccTile<Config::kWidth>& acc, void* heads,
                                        int depth) const {
    T* const rows = own_rows(0).data;
    __syncwarp();
    AccTile<Config::kWidth>::for_each_index([&](AccIndex i) {
      T* const target = rows + (group_id() + 8 * i.half()) * Tile::kPitch + Tile::result_column(i);
      if constexpr (!Tile::kIsHalf) {
        *target = acc[i];
      } else if (i.element % 2 == 0) {
        *reinterpret_cast<uint32_t*>(target) =
            kernel::cuda::round_pair<T>(acc[i], acc[{i.tile, i.element + 1}]);
      }
    });
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kMmaM; first += kernel::cuda::kWarpSize / kRowLanes) {
      const int row = first + lane_id() / kRowLanes;
      const int64_t item = item_of(warp_id() * kMmaM + row);
#pragma unroll
      for (int done = 0; done < Config::kWidth; done += kRowLanes * Tile::kVector) {
        const int column = done + lane_id() % kRowLanes * Tile::kVector;
        if (item >= 0 && first_column_ + column < depth) {
          __stcs(reinterpret_cast<uint4*>(static_cast<T*>(heads) +
                                          (item * depth + first_column_ + column)),
                 *reinterpret_cast<const uint4*>(rows + (row * Tile::kPitch + column)));
        }
      }
    }
  }

 private:
  static constexpr int kRowLanes = kernel::min(8, Tile::kColumns / Tile::kVector);
  static constexpr int kRowsAtOnce = kTileThreads / kRowLanes;

  [[nodiscard]] __device__ __forceinline__ Tile own_rows(int i) const {
    return Tile{shared_.residents[i]}.from(warp_id() * kMmaM);
  }

  // This thread's share of a head of depth `which`, or zeros.
  __device__ __forceinline__ void copy_row(T* row, const void* heads, int which, int64_t item,
                                           bool exists) const {
    const auto depth = static_cast<int>(p_.depths[which]);
    const int column = thread_in_block() % kRowLanes * Tile::kVector;
    const T* const source = static_cast<const T*>(heads) + column + item * depth;
#pragma unroll
    for (int done = 0; done < Tile::kColumns; done += kRowLanes * Tile::kVector) {
      kernel::cuda::cp_async(shared_address(row + column + done), source + done,
                             exists && column + done < depth);
    }
  }

  // A step ahead of the copies, which would otherwise wait for their addresses.
  __device__ __forceinline__ void look_up(int step) {
    const StepCell* const cells =
        p_.tiles.cells + ((band_.first_step + step) * kStepCells + thread_in_block() / kRowLanes);
#pragma unroll
    for (int i = 0; i < kStepCells / kRowsAtOnce; ++i) {
      if (step < band_.steps) {
        cells_[i] = __ldg(reinterpret_cast<const int2*>(cells) + i * kRowsAtOnce);
      }
    }
  }

  __device__ __forceinline__ void load(int step, Stage& stage) {
    if (step < band_.steps) {
      const auto columns = static_cast<int>(p_.tiles.other.columns);
#pragma unroll
      for (int i = 0; i < kStepCells / kRowsAtOnce; ++i) {
        const int row = i * kRowsAtOnce + thread_in_block() / kRowLanes;
        const int column = cells_[i].y + turn_;
        const int cell = cells_[i].x + (column < columns ? column : column - columns);
        const int64_t item = other_item_ + int64_t{cell} * static_cast<int>(p_.heads);
        const bool exists = cells_[i].x >= 0;
        copy_row(stage.tiles[0] + row * Tile::kPitch, p_.other[0], 0, item, exists);
        copy_row(stage.tiles[1] + row * Tile::kPitch, p_.other[1], 1, item, exists);
        if (Config::kPass == TilePass::kKeys && thread_in_block() % kRowLanes == 0) {
          kernel::cuda::cp_async_8(shared_address(stage.statistics + row), p_.statistics + 2 * item,
                                   exists);
        }
      }
      if (const int piece = thread_in_block(); piece < sizeof(StepRules) / sizeof(uint4)) {
        kernel::cuda::cp_async(
            shared_address(reinterpret_cast<uint4*>(&stage.rules) + piece),
            reinterpret_cast<const uint4*>(p_.tiles.rules + (band_.first_step + step)) + piece);
      }
      look_up(step + 1);
    }
    kernel::cuda::cp_async_commit();
  }

  const TileAttentionParams& p_;
  typename Config::Shared& shared_;
  TileBand band_;
  int first_column_;
  int first_period_;
  int period_;  // in columns of the own grid
  int turn_;    // from the band's first tile, in columns of the other grid
  int64_t own_item_;
  int64_t other_item_;
  int2 cells_[kStepCells / kRowsAtOnce]{};
};

}  // namespace offgrid::sphere::tiled
