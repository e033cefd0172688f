#include "sphere/layouts.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <map>
#include <utility>

#include <ATen/ops/cat.h>

#include "core/kernel/cpu/parallel.h"

namespace offgrid::sphere {
namespace {

using at::Tensor;
using kernel::ceil_div;

// One entry, as a stage sees it.
struct Term {
  int32_t source_kernel;
  int32_t source_row;
  int32_t target_kernel;
  int32_t longitude;
  double value;
};

// The terms that are not zero, for each target row.
using RowTerms = std::vector<std::vector<Term>>;

RowTerms terms_by_row(const Stage& stage) {
  const Entries& entries = stage.direction.filters->entries;
  const bool transposes = stage.direction.transposes;
  RowTerms rows(stage.direction.target().rows);
  for (size_t e = 0; e < entries.places.size(); ++e) {
    if (const Entry& entry = entries.places[e]; entries.values[e] != 0) {
      rows[transposes ? entry.fine_row : entry.coarse_row].push_back(
          {.source_kernel = stage.expands ? 0 : entry.kernel,
           .source_row = transposes ? entry.coarse_row : entry.fine_row,
           .target_kernel = stage.expands ? entry.kernel : 0,
           .longitude = entry.longitude,
           .value = entries.values[e]});
    }
  }
  return rows;
}

// From a segment's first cell to the source cell that a longitude of psi stands for, the short way
// round.
int64_t source_shift(const Direction& direction, int64_t longitude) {
  const int64_t columns = direction.source().columns;
  const int64_t east =
      direction.transposes ? columns - longitude / direction.geometry().stride() : longitude;
  return 2 * east > columns ? east - columns : east;
}

constexpr uint32_t kNoSeam = std::numeric_limits<uint32_t>::max();

struct Band {
  std::vector<SourceVec4> vec4s;
  std::vector<double> weights;
};

class BandBuilder {
 public:
  BandBuilder(const Stage& stage, const Banding& banding, const RowTerms& rows,
              const std::vector<RingSpan>& rings)
      : stage_(stage),
        banding_(banding),
        rows_(rows),
        rings_(rings),
        wraps_(stage.direction.source().columns % kVec4 == 0),
        plane_(rings.back().start + rings.back().length),
        slots_(stage.source_kernels() * plane_ / kVec4, -1) {}

  // Also fills in the band's strips.
  Band build(int64_t band, bool scales, Strip* strips) {
    const int count = banding_.strips_per_band;
    std::vector<int64_t> used;
    std::vector<double> largest(count);
    each_weight(band, [&](int strip, int, int64_t vec4, int, double value) {
      if (std::exchange(slots_[vec4], 0) < 0) {
        used.push_back(vec4);
      }
      largest[strip] = std::max(largest[strip], std::abs(value));
    });
    for (int s = 0; s < count; ++s) {
      strips[s] = describe(band * count + s);
      if (used.empty()) {
        strips[s].scale = 0;
      } else if (scales && largest[s] > 0) {
        strips[s].scale = std::ldexp(1.0F, std::clamp(std::ilogb(largest[s]) - 8, -100, 100));
      }
    }

    std::ranges::sort(used);
    for (size_t slot = 0; slot < used.size(); ++slot) {
      slots_[used[slot]] = static_cast<int32_t>(slot);
    }
    Band result = band_of(used);
    result.weights.resize(result.vec4s.size() / kStepVectors * count * kStepValues);
    each_weight(band, [&](int strip, int column, int64_t vec4, int cell, double value) {
      const int64_t slot = slots_[vec4];
      result.weights[(slot / kStepVectors * count + strip) * kStepValues +
                     (column * kStepVectors + slot % kStepVectors) * kVec4 + cell] +=
          value / strips[strip].scale;
    });
    for (const int64_t vec4 : used) {
      slots_[vec4] = -1;
    }
    return result;
  }

 private:
  // Without its weights.
  [[nodiscard]] Band band_of(const std::vector<int64_t>& used) const {
    const int64_t columns = stage_.direction.source().columns;
    Band band;
    for (const int64_t vec4 : used) {
      const int64_t offset = vec4 * kVec4;
      band.vec4s.push_back(
          {.offset = static_cast<uint32_t>(offset),
           .seam = wraps_ ? static_cast<uint32_t>(columns - offset % columns) : kNoSeam});
    }
    if (banding_.on_wgmma && used.empty()) {
      band.vec4s.push_back({.offset = 0, .seam = kNoSeam});
    }
    while (band.vec4s.size() % (size_t{kStepVectors} * (banding_.on_wgmma ? 2 : 1)) != 0) {
      band.vec4s.push_back(band.vec4s.back());  // with weights of zero
    }
    return band;
  }

  [[nodiscard]] Strip describe(int64_t strip) const {
    const int64_t row = strip / banding_.row_pitch;
    const int64_t place = strip % banding_.row_pitch;
    const bool exists = row < std::ssize(rows_) && place < banding_.strips_per_row;
    return {.kernel = static_cast<int32_t>(place % stage_.target_kernels()),
            .row = exists ? static_cast<int32_t>(row) : -1,
            .column = static_cast<int32_t>(place / stage_.target_kernels() * kSegment),
            .scale = 1};
  }

  // Calls body(strip, column, vec4, cell, value) for each weight that segment 0 has in this band.
  template <class Body>
  void each_weight(int64_t band, const Body& body) const {
    const int64_t first = band * banding_.strips_per_band;
    const int64_t last_row = std::min((first + banding_.strips_per_band - 1) / banding_.row_pitch,
                                      std::ssize(rows_) - 1);
    const int64_t columns = stage_.direction.source().columns;
    const auto stride = static_cast<int>(stage_.direction.geometry().stride());
    const bool transposes = stage_.direction.transposes;
    const int64_t kernels = stage_.target_kernels();
    for (int64_t row = first / banding_.row_pitch; row <= last_row; ++row) {
      for (const Term& term : rows_[row]) {
        const RingSpan& ring = rings_[term.source_row];
        const int64_t shift =
            source_shift(stage_.direction, term.longitude) + (wraps_ ? columns : 0);
        for (int p = 0; p < kSegment; ++p) {
          const int to = transposes ? term.longitude % stride + stride * p : p;
          const int64_t column = shift + (transposes ? p : stride * p) - ring.first_column;
          const int64_t from =
              term.source_kernel * plane_ + ring.start + (wraps_ ? column % columns : column);
          const int64_t strip =
              banding_.first_strip(row) + to / kSegment * kernels + term.target_kernel - first;
          if (kernel::in_range(strip, banding_.strips_per_band)) {
            body(static_cast<int>(strip), to % kSegment, from / kVec4,
                 static_cast<int>(from % kVec4), term.value);
          }
        }
      }
    }
  }

  const Stage& stage_;
  const Banding& banding_;
  const RowTerms& rows_;
  const std::vector<RingSpan>& rings_;
  bool wraps_;
  int64_t plane_;               // the cells of one source kernel
  std::vector<int32_t> slots_;  // each source vec4's place in the band that is being built, or -1
};

// Each vec4 becomes its float16 values, and then what those leave out.
Tensor in_two_halves(const std::vector<double>& values) {
  std::vector<at::Half> halves(2 * values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    const size_t place = i + i / kVec4 * kVec4;
    halves[place] = static_cast<float>(values[i]);
    halves[place + kVec4] = static_cast<float>(values[i] - static_cast<float>(halves[place]));
  }
  return to_tensor(halves, at::kHalf);
}

Tensor band_weights(const Work& work, bool on_wgmma, const std::vector<double>& values) {
  const Tensor by_lane =
      work.exact ? in_two_halves(values) : to_tensor(values, at::kDouble).to(work.dtype);
  const int64_t registers = work.exact ? 4 : 2;
  return on_wgmma ? by_lane.view(at::kInt).view({-1, kStepValues / kVec4, registers}).mT().flatten()
                  : by_lane;
}

}  // namespace

std::vector<Tensor> tap_lists(const Stage& stage, at::ScalarType dtype) {
  const int64_t filters = stage.expands ? kStencilFilters : 1;
  const int64_t sets = ceil_div(stage.target_kernels(), filters);
  const int64_t stride = stage.direction.geometry().stride();
  const int64_t length = stage.direction.geometry().coarse.columns;
  const bool transposes = stage.direction.transposes;
  std::vector<int64_t> starts{0};
  std::vector<Tap> taps;
  std::vector<double> values;
  for (const std::vector<Term>& row : terms_by_row(stage)) {
    std::vector<std::map<std::pair<int64_t, int64_t>, std::array<double, kStencilFilters>>> lists(
        stage.target_phases() * sets);
    for (const Term& term : row) {
      const auto [shift, phase] = std::div(int64_t{term.longitude}, stride);
      const int64_t ring = term.source_row * stage.source_kernels() + term.source_kernel;
      const auto tap = transposes ? std::pair(ring, (length - shift) % length)
                                  : std::pair(ring * stride + phase, shift);
      lists[(transposes ? phase * sets : 0) + term.target_kernel / filters][tap]
           [term.target_kernel % filters] += term.value;
    }
    for (const auto& list : lists) {
      for (const auto& [tap, weights] : list) {
        taps.push_back(
            {.ring = static_cast<int32_t>(tap.first), .shift = static_cast<int32_t>(tap.second)});
        values.insert(values.end(), weights.begin(), weights.begin() + filters);
      }
      starts.push_back(std::ssize(taps));
    }
  }
  return {to_tensor(starts, at::kLong), to_tensor(taps, at::kInt),
          to_tensor(values, at::kDouble).to(dtype)};
}

std::vector<RingSpan> source_rings(const Direction& direction) {
  const Shape source = direction.source();
  std::vector<std::pair<int64_t, int64_t>> shifts(source.rows);  // the least and the greatest
  int64_t extent = source.columns;                               // of all the segments
  if (source.columns % kVec4 != 0) {
    for (const Entry& entry : direction.filters->entries.places) {
      auto& [west, east] = shifts[direction.transposes ? entry.coarse_row : entry.fine_row];
      west = std::min(west, source_shift(direction, entry.longitude));
      east = std::max(east, source_shift(direction, entry.longitude));
    }
    const int64_t coarse = direction.geometry().coarse.columns;
    extent = ceil_div<int64_t>(coarse, kSegment) * kSegment * (source.columns / coarse);
  }
  const auto whole = [](int64_t cells) { return ceil_div<int64_t>(cells, kVec4) * kVec4; };
  std::vector<RingSpan> rings;
  int64_t start = 0;
  for (const auto& [west, east] : shifts) {
    rings.push_back({.start = start,
                     .first_column = static_cast<int32_t>(-whole(-west)),
                     .length = static_cast<int32_t>(whole(-west) + extent + whole(east))});
    start += rings.back().length;
  }
  if (source.columns % kVec4 != 0) {
    rings.back().length += static_cast<int32_t>(start % (int64_t{2} * kVec4));  // for cuBLAS
  }
  return rings;
}

Banding::Banding(const Work& work, const Stage& stage, bool runs_on_wgmma)
    : on_wgmma(runs_on_wgmma),
      // A reducing band spans three rows: more would share too few of their vec4s.
      strips_per_band(stage.target_phases() == 1 ? 3 : 6),
      strips_per_row(stage.target_phases() * stage.target_kernels()),
      row_pitch(strips_per_row) {
  if (stage.expands) {
    // Fetching a step's cells costs about as much as two strips do.
    const auto cost = [&](int strips) {
      return ceil_div<int64_t>(strips_per_row, strips) * (strips + 2);
    };
    strips_per_band = std::ranges::min({3, 6, 9}, {}, cost);
    row_pitch = ceil_div<int64_t>(strips_per_row, strips_per_band) * strips_per_band;
  }
  // wgmma outruns its loads, so it pays to fetch a cell once for twice the rows.
  if (on_wgmma && !work.exact) {
    strips_per_band *= 2;
  }
}

std::vector<Tensor> toeplitz_bands(const Work& work, const Stage& stage, const Banding& banding) {
  const RowTerms rows = terms_by_row(stage);
  const std::vector<RingSpan> rings = source_rings(stage.direction);
  const int64_t count = banding.end_band(std::ssize(rows));
  std::vector<Strip> strips(count * banding.strips_per_band);
  std::vector<Band> bands(count);
  kernel::cpu::balanced_for(count, 8, [&](int64_t begin, int64_t end) {
    BandBuilder builder(stage, banding, rows, rings);
    for (int64_t band = begin; band < end; ++band) {
      bands[band] = builder.build(band, work.exact || work.dtype == at::kHalf,
                                  &strips[band * banding.strips_per_band]);
    }
  });
  std::vector<int32_t> step_starts{0};
  std::vector<SourceVec4> vec4s;
  std::vector<Tensor> weights;
  for (Band& band : bands) {
    vec4s.insert(vec4s.end(), band.vec4s.begin(), band.vec4s.end());
    step_starts.push_back(static_cast<int32_t>(vec4s.size() / kStepVectors));
    weights.push_back(band_weights(work, banding.on_wgmma, std::exchange(band.weights, {})));
  }
  vec4s.resize(vec4s.size() + size_t{kSpareSteps} * kStepVectors, {.offset = 0, .seam = kNoSeam});
  const Tensor starts = to_tensor(step_starts, at::kInt);
  return {starts, starts, to_tensor(strips, at::kInt), to_tensor(vec4s, at::kInt),
          at::cat(weights)};
}

}  // namespace offgrid::sphere
