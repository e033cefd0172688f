// A parallel loop over whole tiles of tokens.
#pragma once

#include <cstdint>
#include <vector>

#include "attention/core/cpu/panel.h"

namespace offgrid::attention {

// Calls body(element, tile, sample, head, first_token, buffer), where the buffer has 2 * features
// numbers.
template <class Body>
void each_tile(DType dtype, int64_t batch, int heads, int length, int features, const Body& body) {
  const int64_t tiles = tiles_in(length);
  kernel::visit_floating(dtype, [&](auto element) {
    kernel::cpu::parallel_for(batch * heads * tiles, 8, [&](int64_t begin, int64_t end) {
      std::vector<kernel::Accumulator<decltype(element)>> buffer(2 * features);
      kernel::cpu::vectorised([&] {
        for (int64_t tile = begin; tile < end; ++tile) {
          body(element, tile, tile / tiles / heads, tile / tiles % heads,
               static_cast<int>(tile % tiles * kTile), buffer.data());
        }
      });
    });
  });
}

}  // namespace offgrid::attention
