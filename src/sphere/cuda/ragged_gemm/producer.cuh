// The warps of a ragged GEMM that walk through its tiles and fill the ring.
#pragma once

#include "sphere/cuda/ragged_gemm/stages.cuh"

namespace offgrid::sphere::ragged {

template <class Config>
class Producer {
 public:
  __device__ __forceinline__ Producer(const typename Config::Batch& batch, char* stages, int count,
                                      RingState& ring, int warp)
      : batch_(batch), stages_(stages), count_(count), ring_(ring), warp_(warp) {}

  // Two stages are on their way at a time: `a` by cp.async, and b through registers, to be split.
  __device__ __forceinline__ void run() {
    find_tile(static_cast<int>(blockIdx.x));
    Fetched even = fetch();
    while (true) {
      const Fetched odd = fetch(even);
      if (!finish(even)) {
        break;
      }
      even = fetch(odd);
      if (!finish(odd)) {
        break;
      }
    }
  }

 private:
  using Batch = typename Config::Batch;
  static constexpr int kParts = Batch::kIsComplex ? 2 : 1;
  static constexpr int kThreads = kRoleWarps * kWarpSize;

  struct Fetched {
    Float4 b[kTileUnits];
    int slot;
    int lines;
  };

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

  __device__ __forceinline__ Fetched fetch(const Fetched& last) {
    if (last.lines == 0) {
      kernel::cuda::cp_async_commit();
      return {};
    }
    return fetch();
  }

  __device__ __forceinline__ Fetched fetch() {
    Fetched fetched{{}, place_.slot, tile_.lines};
    load_b(fetched.b);
    ring_.empty[place_.slot].wait(place_.parity ^ 1U);
    copy_a(kernel::cuda::shared_address(stages_ + place_.slot * Config::kStageBytes));
    first_term_ += Config::kTerms;
    const bool ends_tile = first_term_ >= tile_.terms;
    if (warp_ == 0 && lane_id() == 0) {
      ring_.notes[place_.slot] = {at_.out,
                                  at_.out_rows,
                                  first_line_,
                                  static_cast<int16_t>(tile_.lines),
                                  static_cast<int16_t>(tile_.channels),
                                  ends_tile ? 1 : 0};
    }
    place_.advance(count_);
    if (ends_tile) {
      find_tile(static_cast<int>(gridDim.x));
    }
    return fetched;
  }

  // Odd numbers of channels leave rows aligned to only 8 bytes.
  __device__ __forceinline__ void copy_a(uint32_t stage) const {
    constexpr int kRow = Batch::kRowsOfAHoldTerms ? Config::kTerms : kTileChannels;
    constexpr bool kByChannel = Batch::kRowsOfAHoldTerms;
    const unsigned thread = threadIdx.x;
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
    kernel::cuda::cp_async_commit();
  }

  // The lanes lie along b's rows. Where those hold terms, a warp has every eighth line. Otherwise
  // it has one piece of each line.
  __device__ __forceinline__ void load_b(Float4 (&b)[kTileUnits]) const {
    const int terms = tile_.terms - first_term_;
    if constexpr (Batch::kRowsOfBHoldTerms) {
      Walk source(at_.b + (int64_t{warp_} * at_.b_pitch + (first_term_ * kParts + lane_id())),
                  int64_t{kRoleWarps} * at_.b_pitch);
      const int lines = lane_id() / kParts < terms ? tile_.lines - warp_ : 0;
#pragma unroll
      for (int i = 0; i < 4 * kTileUnits; ++i) {
        const float* const term = source.next();
        b[i / 4].lane[i % 4] = i * kRoleWarps < lines ? __ldg(term) : 0;
      }
    } else {
      const int row = warp_ / kParts * 4;
      Walk source(at_.b + (int64_t{first_term_ + row} * at_.b_pitch +
                           (lane_id() * kParts + warp_ % kParts)),
                  at_.b_pitch);
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const float* const term = source.next();
        const int lines = row + e < terms ? tile_.lines - lane_id() : 0;
#pragma unroll
        for (int unit = 0; unit < kTileUnits; ++unit) {
          b[unit].lane[e] = unit * kLineUnit < lines ? __ldg(term + unit * kLineUnit * kParts) : 0;
        }
      }
    }
  }

  __device__ __forceinline__ void store_b(char* target, const Float4& values) const {
    if constexpr (Batch::kRowsOfBHoldTerms) {
      const int term = lane_id() / kParts;
      target += offset_of_b(warp_, term / 4 * kParts + lane_id() % kParts) + term % 4 * 4;
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        *reinterpret_cast<float*>(target + e * kRoleWarps * kBoxRowBytes) = values.lane[e];
      }
    } else {
      kernel::cuda::store_shared(*reinterpret_cast<Float4*>(target + offset_of_b(lane_id(), warp_)),
                                 values);
    }
  }

  // False for the stage that tells the consumers to stop.
  __device__ __forceinline__ bool finish(const Fetched& fetched) const {
    using Split = kernel::cuda::MmaTf32<true>;
    const Float4 sign = kernel::cuda::Vec4::splat(warp_ % 2 == 1 ? -1.0F : 1.0F);
#pragma unroll
    for (int unit = 0; unit < kTileUnits; ++unit) {
      if (unit * kLineUnit < fetched.lines) {
        const Split::FragB parts =
            Split::split(Batch::kConjugatesB ? fetched.b[unit] * sign : fetched.b[unit]);
        char* const target =
            stages_ + (fetched.slot * Config::kStageBytes + unit * kLineUnit * kBoxRowBytes);
        store_b(target, parts.high);
        if constexpr (Config::kIsExact) {
          store_b(target + Config::kPartBytes, parts.low);
        }
      }
    }
    kernel::cuda::cp_async_wait<1>();
    __syncwarp();
    if (lane_id() == 0) {
      ring_.full[fetched.slot].arrive();
    }
    return fetched.lines > 0;
  }

  const Batch& batch_;
  char* stages_;
  int count_;
  RingState& ring_;
  int warp_;
  RingPlace place_;
  int size_ = 0;
  int index_ = 0;  // among the tiles of that size
  Extents tile_{};
  Operands at_{};
  int first_line_ = 0;
  int first_term_ = 0;
};

}  // namespace offgrid::sphere::ragged
