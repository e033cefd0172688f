#include "sphere/attention/tiles.h"

#include <algorithm>
#include <climits>
#include <functional>
#include <map>
#include <numbers>

namespace offgrid::sphere {
namespace {

class TileTables {
 public:
  TileTables(Shape own, Shape other, const std::vector<std::vector<Arc>>& arcs)
      : other_(other),
        ring_(std::max(own.columns, other.columns)),
        periods_(std::min(own.columns, other.columns)),
        own_biases_(own.rows) {
    for (int first_row = 0; first_row < own.rows; first_row += kTileSide) {
      std::map<int, Ring> rings;
      for (int row = first_row; row < std::min<int64_t>(first_row + kTileSide, own.rows); ++row) {
        for (const Arc& arc : arcs[row]) {
          Ring& ring = rings[arc.row];
          ring.reaches[row - first_row] = arc.reach;
          ring.bias = own_biases_[row] = static_cast<float>(arc.log_weight * std::numbers::log2e);
        }
      }
      for (int phase = 0; phase < own.columns / periods_; ++phase) {
        add_band(first_row, phase, rings);
      }
    }
    std::ranges::stable_sort(bands_, std::greater(), &TileBand::steps);
  }

  [[nodiscard]] std::vector<at::Tensor> tensors() const {
    return {to_tensor(bands_, at::kInt), to_tensor(cells_, at::kInt), to_tensor(rules_, at::kInt),
            to_tensor(own_biases_, at::kFloat)};
  }

 private:
  // A row of the other grid, as the rows of a tile see it.
  struct Ring {
    std::vector<int> reaches = std::vector(kTileSide, -1);
    float bias = 0;
  };

  // Bit 8 r + c says whether the first tile's cell (r, c) sees this column of the ring.
  [[nodiscard]] uint64_t seen_by(int phase, const Ring& ring, int64_t column) const {
    uint64_t bits = 0;
    for (int64_t c = 0; c < std::min<int64_t>(kTileSide, periods_); ++c) {
      const int64_t centre = phase + c * (ring_ / periods_);
      const int64_t apart = std::abs(centre - column * (ring_ / other_.columns));
      for (int r = 0; r < kTileSide; ++r) {
        bits |= uint64_t{std::min(apart, ring_ - apart) <= ring.reaches[r]} << (r * kTileSide + c);
      }
    }
    return bits;
  }

  void add_band(int first_row, int phase, const std::map<int, Ring>& rings) {
    const auto first_step = static_cast<int>(rules_.size());
    for (const auto& [row, ring] : rings) {
      for (int column = 0; column < other_.columns; ++column) {
        if (const uint64_t bits = seen_by(phase, ring, column); bits != 0) {
          add_cell({row * static_cast<int>(other_.columns), column}, ring.bias, bits);
        }
      }
    }
    cells_.resize(rules_.size() * kStepCells, {-1, 0});
    TORCH_CHECK(cells_.size() < INT_MAX, "NeighborhoodPlanS2: the neighbourhoods are too large");
    bands_.push_back({first_row, phase, first_step, static_cast<int>(rules_.size()) - first_step});
  }

  void add_cell(StepCell cell, float bias, uint64_t bits) {
    const size_t place = cells_.size() % kStepCells;
    StepRules& rules = place == 0 ? rules_.emplace_back() : rules_.back();
    cells_.push_back(cell);
    rules.biases[place] = bias;
    for (size_t own = 0; own < size_t{kTileSide} * kTileSide; ++own) {
      const size_t thread = own / 16 * 32 + own % 8 * 4 + place % 8 / 2;
      rules.masks[thread] |= (bits >> own & 1U) << (place / 8 * 4 + own / 8 % 2 * 2 + place % 2);
    }
  }

  Shape other_;
  int64_t ring_;  // the longer one
  int64_t periods_;
  std::vector<TileBand> bands_;
  std::vector<StepCell> cells_;
  std::vector<StepRules> rules_;
  std::vector<float> own_biases_;
};

}  // namespace

TileLists tiles_of(const Neighborhoods& plan, bool by_key, at::Device device) {
  const Shape own = by_key ? plan.keys : plan.queries;
  const Shape other = by_key ? plan.queries : plan.keys;
  const std::vector<at::Tensor>& made = plan.tiles.on(device, by_key ? 1 : 0, [&] {
    return TileTables(own, other, plan.arcs_by_row(by_key)).tensors();
  });
  return {own,
          other,
          static_cast<int>(std::min(own.columns, other.columns)),
          static_cast<int64_t>(made[0].nbytes() / sizeof(TileBand)),
          table_data<TileBand>(made[0]),
          table_data<StepCell>(made[1]),
          table_data<StepRules>(made[2]),
          table_data<float>(made[3])};
}

}  // namespace offgrid::sphere
