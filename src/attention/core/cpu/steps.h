// Any pattern's iterator, as the CPU's main loops take it. They are compiled once for all patterns.
#pragma once

#include <array>
#include <cstdint>
#include <functional>

#include "attention/core/patterns/iterator.h"

namespace offgrid::attention::cpu {

struct ResidentRows {
  int sample;
  Document document;
  std::array<Token, kTile> tokens;
  std::array<int, kTile> partials;
  uint32_t real;  // a bit for each row that exists and is no padding
};

struct Step {
  std::array<Token, kTile> tokens;      // padding does not exist
  std::array<uint32_t, kTile> visible;  // for each column, a bit for each row
  bool is_full;
};

struct TileVisitor {
  std::function<void(const ResidentRows&)> prologue;
  std::function<void(const Step&)> step;  // only where some pair counts
  std::function<void()> epilogue;
};

template <class Params>
void visit_work_tile(const Params& params, const Tiling& tiling, int work,
                     const TileVisitor& visitor);

}  // namespace offgrid::attention::cpu
