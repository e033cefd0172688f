#include "attention/core/cpu/steps.h"

#include <algorithm>

#include "attention/core/patterns/visit.h"
#include "attention/core/roles.h"

namespace offgrid::attention::cpu {
namespace {

template <class Iterator, class Rows>
void find_visible(const Iterator& iterator, const Rows& rows, Step& step) {
  if (std::ranges::all_of(rows, [&](const auto& row) { return iterator.sees_all(row); })) {
    step.visible.fill(~0U);
  } else if constexpr (Iterator::kMasksByColumn) {
    for (int j = 0; j < kTile; ++j) {
      step.visible[j] = iterator.visible_rows(j, 0);
    }
  } else {
    step.visible = {};
    for (int i = 0; i < kTile; ++i) {
      const uint32_t columns = rows[i].exists() ? iterator.visible(rows[i], 0) : 0;
      for (int j = 0; j < kTile; ++j) {
        step.visible[j] |= (columns >> j & 1U) << i;
      }
    }
  }
}

template <class Params, class Iterator>
void iterate(const Params& params, Iterator& iterator, const TileVisitor& visitor) {
  const int sample = iterator.sample();
  std::array<typename Iterator::Row, kTile> rows{};
  ResidentRows resident{.sample = sample, .document = iterator.document()};
  for (int i = 0; i < kTile; ++i) {
    rows[i] = iterator.resident(i);
    resident.tokens[i] = {.index = rows[i].index, .head = rows[i].head};
    resident.partials[i] = rows[i].exists() ? iterator.partial(rows[i]) : -1;
  }
  resident.real = bits_where([&](int i) {
    return rows[i].exists() && Roles<Params>::resident(params).is_real(sample, rows[i].index);
  });
  visitor.prologue(resident);
  while (iterator.next()) {
    Step step{};
    find_visible(iterator, rows, step);
    for (int j = 0; j < kTile; ++j) {
      Token& token = step.tokens[j] = iterator.streamed(j);
      if (token.exists() && !Roles<Params>::streamed(params).is_real(sample, token.index)) {
        token.index = -1;
      }
      step.visible[j] &= token.exists() ? resident.real : 0;
    }
    step.is_full =
        std::ranges::all_of(step.visible, [&](uint32_t bits) { return bits == resident.real; });
    if (step.visible != decltype(step.visible){}) {
      visitor.step(step);
    }
  }
  visitor.epilogue();
}

}  // namespace

template <class Params>
void visit_work_tile(const Params& params, const Tiling& tiling, int work,
                     const TileVisitor& visitor) {
  visit_iterator(params, tiling, work, [&](auto iterator) {
    if (iterator.has_rows()) {
      iterate(params, iterator, visitor);
    }
  });
}

template void visit_work_tile(const ForwardParams&, const Tiling&, int, const TileVisitor&);
template void visit_work_tile(const DqParams&, const Tiling&, int, const TileVisitor&);
template void visit_work_tile(const DkvParams&, const Tiling&, int, const TileVisitor&);

}  // namespace offgrid::attention::cpu
