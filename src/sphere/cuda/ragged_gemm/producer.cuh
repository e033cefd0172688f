// The warps of a ragged GEMM that walk through its tiles and fill the ring.
//
// `a` goes there by cp.async, and b through registers, to be split. A warp cannot wait for some of
// its loads and not for later ones, so two groups of warps fill alternate stages.
#pragma once

#include "sphere/cuda/ragged_gemm/stages.cuh"

namespace offgrid::sphere::ragged {

template <class Config>
class Producer {
 public:
  __device__ __forceinline__ Producer(const typename Config::Batch& batch, int warp)
      : batch_(batch), warp_(warp % kGroupWarps), group_(warp / kGroupWarps) {}

  __device__ __forceinline__ void run(char* stages, int count, RingState& ring) {
    find_tile(static_cast<int>(blockIdx.x));
    advance(group_, count);
    for (int lines = 1; lines > 0;) {
      const StageOfB b = load_b();
      const int slot = place_.slot;
      char* const stage = stages + slot * Config::kStageBytes;
      lines = tile_.lines;
      ring.empty[slot].wait(place_.parity ^ 1U);
      copy_a(kernel::cuda::shared_address(stage));
      ring.full[slot].expect_cp_async();
      if (warp_ == 0 && lane_id() == 0) {
        ring.notes[slot] = {at_.out,
                            at_.out_rows,
                            first_line_,
                            {static_cast<uint8_t>(lines), static_cast<uint8_t>(tile_.channels),
                             first_term_ + Config::kTerms >= tile_.terms}};
      }
      advance(2, count);
      store_b(stage, b, lines);
      ring.full[slot].arrive();
    }
    kernel::cuda::cp_async_commit();
    kernel::cuda::cp_async_wait<0>();
  }

 private:
  using Batch = typename Config::Batch;
  static constexpr int kParts = Batch::kIsComplex ? 2 : 1;
  static constexpr int kThreads = kGroupWarps * kWarpSize;

  // The lanes lie along b's rows. Where those hold terms, a warp has every fourth line, and a
  // vector has every eighth. Otherwise a warp has one step of each line, and a vector is a piece.
  struct StageOfB {
    Float4 vectors[kTileUnits][2];
  };

  __device__ __forceinline__ void advance(int stages, int count) {
#pragma unroll 1
    for (int i = 0; i < stages; ++i) {
      place_.advance(count);
      first_term_ += Config::kTerms;
      if (first_term_ >= tile_.terms) {
        find_tile(static_cast<int>(gridDim.x));
      }
    }
  }

  // Blocks take the tiles in turn. A product's lines are shared out evenly, in whole units.
  __device__ __forceinline__ void find_tile(int skipped) {
    first_term_ = 0;
    index_ += skipped;
    for (; size_ < batch_.sizes(); ++size_) {
      const Extents extents = batch_.extents(size_);
      const int2 tiles = count_tiles(extents);
      if (const int all = tiles.x * tiles.y * batch_.copies(); index_ >= all) {
        index_ -= all;
        continue;
      }
      const unsigned strip = static_cast<unsigned>(index_) / tiles.y;
      const unsigned copy = strip / tiles.x;
      const auto start = [&](unsigned tile) {
        const unsigned units = ceil_div(extents.lines, kLineUnit);
        return static_cast<int>(tile * (units / tiles.x) + min(tile, units % tiles.x)) * kLineUnit;
      };
      const int first_channel = (index_ - static_cast<int>(strip) * tiles.y) * kTileChannels;
      first_line_ = start(strip % tiles.x);
      tile_ = {min(start(strip % tiles.x + 1), extents.lines) - first_line_,
               min(extents.channels - first_channel, kTileChannels), extents.terms};
      at_ = batch_.operands(size_, static_cast<int>(copy));
      at_.a += Batch::kRowsOfAHoldTerms ? at_.a_rows[first_channel] : first_channel;
      at_.b += int64_t{first_line_} * (Batch::kRowsOfBHoldTerms ? at_.b_pitch : kParts);
      at_.out += first_channel;
      return;
    }
    tile_ = {};
  }

  // Odd numbers of channels leave rows aligned to only 8 bytes.
  __device__ __forceinline__ void copy_a(uint32_t stage) const {
    constexpr int kRow = Batch::kRowsOfAHoldTerms ? Config::kTerms : kTileChannels;
    constexpr bool kByChannel = Batch::kRowsOfAHoldTerms;
    const unsigned thread = threadIdx.x % kThreads;
    const auto row = static_cast<int>(thread / kRow);
    const auto column = static_cast<int>(thread % kRow);
    const int terms = tile_.terms - first_term_;
    const bool has_column = column < (kByChannel ? terms : tile_.channels);
    const int rows = has_column ? (kByChannel ? tile_.channels : terms) - row : 0;
    Walk source = kByChannel ? at_.a_rows.walk(at_.a + (first_term_ + column), row, kThreads / kRow)
                             : at_.a_rows.walk(at_.a + column, first_term_ + row, kThreads / kRow);
#pragma unroll
    for (int done = 0; done < Config::kTerms * kTileChannels / kRow; done += kThreads / kRow) {
      kernel::cuda::cp_async_8(stage + (kByChannel ? Config::offset_of_a(column, row + done)
                                                   : Config::offset_of_a(row + done, column)),
                               source.next(), done < rows);
    }
  }

  [[nodiscard]] __device__ __forceinline__ StageOfB load_b() const {
    const int terms = tile_.terms - first_term_;
    StageOfB b;
    if constexpr (Batch::kRowsOfBHoldTerms) {
      Walk source(at_.b + (int64_t{warp_} * at_.b_pitch + (first_term_ * kParts + lane_id())),
                  int64_t{kGroupWarps} * at_.b_pitch);
      const int lines = lane_id() / kParts < terms ? tile_.lines - warp_ : 0;
#pragma unroll
      for (int i = 0; i < kTileLines / kGroupWarps; ++i) {
        const float* const term = source.next();
        b.vectors[i / 8][i % 2].lane[i % 8 / 2] = i * kGroupWarps < lines ? __ldg(term) : 0;
      }
    } else {
      using Term = kernel::cuda::Unrolled<kParts>;
      constexpr int kRows = Config::kTerms / kGroupWarps;
      Walk source(at_.b + (int64_t{first_term_ + warp_ * kRows} * at_.b_pitch + lane_id() * kParts),
                  at_.b_pitch);
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const float* const first = source.next();
        const int lines = warp_ * kRows + row < terms ? tile_.lines - lane_id() : 0;
#pragma unroll
        for (int unit = 0; unit < kTileUnits; ++unit) {
          const auto term = unit * kLineUnit < lines
                                ? Term::template load<float>(first + unit * kLineUnit * kParts)
                                : Term::splat(0.0F);
#pragma unroll
          for (int part = 0; part < kParts; ++part) {
            b.vectors[unit][row / 4 + part].lane[row % 4] = term.lane[part];
          }
        }
      }
    }
    return b;
  }

  __device__ __forceinline__ void store_b(char* stage, const StageOfB& b, int lines) const {
    using Split = kernel::cuda::MmaTf32<true>;
#pragma unroll
    for (int unit = 0; unit < kTileUnits; ++unit) {
      if (unit * kLineUnit >= lines) {
        break;
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Float4& vector = b.vectors[unit][i];
        const Split::FragB parts =
            Split::split(Batch::kConjugatesB && i == 1 ? Float4{} - vector : vector);
        char* const first = stage + unit * kLineUnit * kBoxRowBytes;
        store_vector(first, i, parts.high);
        if constexpr (Config::kIsExact) {
          store_vector(first + Config::kPartBytes, i, parts.low);
        }
      }
    }
  }

  __device__ __forceinline__ void store_vector(char* unit, int i, const Float4& values) const {
    if constexpr (Batch::kRowsOfBHoldTerms) {
      const int term = lane_id() / kParts;
      char* const first =
          unit + term % 4 * sizeof(float) +
          offset_of_b(i * kGroupWarps + warp_, term / 4 * kParts + lane_id() % kParts);
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        *reinterpret_cast<float*>(first + e * 8 * kBoxRowBytes) = values.lane[e];
      }
    } else {
      kernel::cuda::store_shared(
          *reinterpret_cast<Float4*>(unit + offset_of_b(lane_id(), 2 * warp_ + i)), values);
    }
  }

  const Batch& batch_;
  int warp_;  // in its group
  int group_;
  RingPlace place_;
  int size_ = 0;
  int index_ = 0;  // among the tiles of that size
  Extents tile_{};
  Operands at_{};
  int first_line_ = 0;
  int first_term_ = 0;
};

}  // namespace offgrid::sphere::ragged
