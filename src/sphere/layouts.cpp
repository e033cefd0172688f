#include "sphere/layouts.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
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

struct Band {
  std::vector<SourceVec4> vec4s;
  std::vector<double> weights;
};

class BandBuilder {
 public:
  BandBuilder(const Stage& stage, const RowTerms& rows)
      : stage_(stage),
        banding_(stage),
        rows_(rows),
        ring_vectors_(ceil_div<int64_t>(stage.direction.source().columns, kVec4)),
        slots_(stage.source_kernels() * stage.direction.source().rows * ring_vectors_, -1) {}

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
      if (scales && largest[s] > 0) {
        strips[s].scale = std::ldexp(1.0F, std::clamp(std::ilogb(largest[s]) - 8, -100, 100));
      }
    }

    std::ranges::sort(used);
    Band result;
    for (const int64_t vec4 : used) {
      slots_[vec4] = static_cast<int32_t>(result.vec4s.size());
      result.vec4s.push_back({.ring = static_cast<int32_t>(vec4 / ring_vectors_),
                              .start = static_cast<int32_t>(vec4 % ring_vectors_ * kVec4)});
    }
    while (result.vec4s.size() % kStepVectors != 0) {
      result.vec4s.push_back(result.vec4s.back());  // with weights of zero
    }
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
    const Shape source = stage_.direction.source();
    const auto columns = static_cast<int>(source.columns);
    const auto stride = static_cast<int>(stage_.direction.geometry().stride());
    const bool transposes = stage_.direction.transposes;
    const int64_t kernels = stage_.target_kernels();
    for (int64_t row = first / banding_.row_pitch; row <= last_row; ++row) {
      for (const Term& term : rows_[row]) {
        const int64_t first_vec4 =
            (term.source_kernel * source.rows + term.source_row) * ring_vectors_;
        for (int p = 0; p < kSegment; ++p) {
          const int to = transposes ? term.longitude % stride + stride * p : p;
          const int from =
              (transposes ? p + columns - term.longitude / stride : term.longitude + stride * p) %
              columns;
          const int64_t strip =
              banding_.first_strip(row) + to / kSegment * kernels + term.target_kernel - first;
          if (kernel::in_range(strip, banding_.strips_per_band)) {
            body(static_cast<int>(strip), to % kSegment, first_vec4 + from / kVec4, from % kVec4,
                 term.value);
          }
        }
      }
    }
  }

  const Stage& stage_;
  Banding banding_;
  const RowTerms& rows_;
  int64_t ring_vectors_;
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

Banding::Banding(const Stage& stage)
    // A reducing band spans three rows: more would share too few of their vec4s.
    : strips_per_band(stage.target_phases() == 1 ? 3 : 6),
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
}

std::vector<Tensor> toeplitz_bands(const Stage& stage, at::ScalarType dtype, bool splits) {
  const RowTerms rows = terms_by_row(stage);
  const Banding banding(stage);
  const int64_t count = banding.bands_before(std::ssize(rows));
  std::vector<Strip> strips(count * banding.strips_per_band);
  std::vector<Band> bands(count);
  kernel::cpu::balanced_for(count, 8, [&](int64_t begin, int64_t end) {
    BandBuilder builder(stage, rows);
    for (int64_t band = begin; band < end; ++band) {
      bands[band] = builder.build(band, splits || dtype == at::kHalf,
                                  &strips[band * banding.strips_per_band]);
    }
  });
  std::vector<int32_t> step_starts{0};
  std::vector<SourceVec4> vec4s;
  std::vector<Tensor> weights;
  for (Band& band : bands) {
    vec4s.insert(vec4s.end(), band.vec4s.begin(), band.vec4s.end());
    step_starts.push_back(static_cast<int32_t>(vec4s.size() / kStepVectors));
    const std::vector<double> values = std::exchange(band.weights, {});
    weights.push_back(splits ? in_two_halves(values) : to_tensor(values, at::kDouble).to(dtype));
  }
  const Tensor starts = to_tensor(step_starts, at::kInt);
  return {starts, starts, to_tensor(strips, at::kInt), to_tensor(vec4s, at::kInt),
          at::cat(weights)};
}

}  // namespace offgrid::sphere
