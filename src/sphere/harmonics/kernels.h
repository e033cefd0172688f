// Between the layouts of the FFT or the caller, and those of the Legendre stage's products.
//
// An item is kTilePlanes planes of one block of orders, at one row or degree. So a thread reads
// and writes whole sectors on both sides, though a warp's accesses do not coalesce.
#pragma once

#include <cstdint>

#include "core/kernel/for_each.h"

namespace offgrid::sphere {

constexpr int64_t kOrderBlock = 16;
constexpr int64_t kTilePlanes = 8;

template <class A>
struct alignas(2 * sizeof(A)) ComplexPair {
  A real;
  A imaginary;

  [[nodiscard]] OFFGRID_KERNEL_FN ComplexPair times(A factor) const {
    return {real * factor, imaginary * factor};
  }
  [[nodiscard]] OFFGRID_KERNEL_FN ComplexPair plus(ComplexPair other, A factor) const {
    return {real + other.real * factor, imaginary + other.imaginary * factor};
  }
};

struct OrderTile {
  int64_t block;
  int64_t line;  // a row or a degree
  int64_t first_plane;
  int64_t last_plane;
};

// One block of orders after another, each [2 parities, orders, height, planes]. Each block is
// `shrink` lower than the last: its first order is kOrderBlock higher, so each parity has half as
// many degrees fewer. `start` sums the sizes of the earlier blocks.
struct OrderBlocks {
  int64_t orders;
  int64_t height;
  int64_t shrink;
  int64_t planes;

  [[nodiscard]] OFFGRID_SHARED_FN int64_t count(int64_t block) const {
    return kernel::min(kOrderBlock, orders - block * kOrderBlock);
  }
  [[nodiscard]] OFFGRID_SHARED_FN int64_t start(int64_t block) const {
    return kOrderBlock * block * (2 * height - shrink * (block - 1)) * planes;
  }
  [[nodiscard]] OFFGRID_SHARED_FN int64_t at(int64_t order, int64_t parity, int64_t line) const {
    const int64_t block = order / kOrderBlock;
    return start(block) +
           ((parity * count(block) + order % kOrderBlock) * (height - shrink * block) + line) *
               planes;
  }

  // For `lines` rows or degrees, each of `width` orders.
  [[nodiscard]] int64_t tiles(int64_t lines, int64_t width) const {
    return lines * kernel::ceil_div(width, kOrderBlock) * kernel::ceil_div(planes, kTilePlanes);
  }
  [[nodiscard]] OFFGRID_KERNEL_FN OrderTile tile(int64_t item, int64_t width) const {
    const int64_t across = kernel::ceil_div(planes, kTilePlanes);
    const int64_t blocks = kernel::ceil_div(width, kOrderBlock);
    const int64_t first = item % across * kTilePlanes;
    return {item / across % blocks, item / across / blocks, first,
            kernel::min(first + kTilePlanes, planes)};
  }
};

// From the rings' spectra to the sums and differences of mirrored rows, or back.
template <class A>
struct FoldRows {
  // The first nlat - height rows have a mirror image. The equator has none, nor has any row of an
  // unsymmetric grid, whose height is nlat.
  OrderBlocks blocks;
  int64_t nlat;
  int64_t nlon;
  A sign;  // of a mirrored row in the first parity
  bool unfolds;
  const A* by_row;
  const A* by_order;
  ComplexPair<A>* spectra;  // [planes, nlat, nlon / 2 + 1]
  ComplexPair<A>* halves;

  OFFGRID_KERNEL_FN void operator()(int64_t item, const kernel::FaultSink& /*faults*/) const {
    const OrderTile tile = blocks.tile(item, blocks.orders);
    const int64_t end = kernel::min((tile.block + 1) * kOrderBlock, blocks.orders);
    for (int64_t m = tile.block * kOrderBlock; m < end; ++m) {
      unfolds ? unfold(tile, m) : fold(tile, m);
    }
    if (unfolds && end == blocks.orders) {
      clear_higher_orders(tile, tile.line);
      if (tile.line < nlat - blocks.height) {
        clear_higher_orders(tile, nlat - 1 - tile.line);
      }
    }
  }

 private:
  [[nodiscard]] OFFGRID_KERNEL_FN ComplexPair<A>& ring(int64_t plane, int64_t row,
                                                       int64_t m) const {
    return spectra[(plane * nlat + row) * (nlon / 2 + 1) + m];
  }

  OFFGRID_KERNEL_FN void clear_higher_orders(const OrderTile& tile, int64_t row) const {
    const int64_t count = nlon / 2 + 1 - blocks.orders;
    for (int64_t plane = tile.first_plane; plane < tile.last_plane; ++plane) {
      ComplexPair<A>* const higher = &ring(plane, row, 0) + blocks.orders;
      for (int64_t m = 0; m < count; ++m) {
        higher[m] = {};
      }
    }
  }

  OFFGRID_KERNEL_FN void fold(const OrderTile& tile, int64_t m) const {
    const int64_t mirror = nlat - 1 - tile.line;
    const bool has_mirror = tile.line < nlat - blocks.height;
    const A north_factor = by_order[m] * by_row[tile.line];
    const A south_factor = sign * by_order[m] * by_row[mirror];
    ComplexPair<A>* const even = halves + blocks.at(m, 0, tile.line);
    ComplexPair<A>* const odd = halves + blocks.at(m, 1, tile.line);
    for (int64_t plane = tile.first_plane; plane < tile.last_plane; ++plane) {
      const ComplexPair<A> north = ring(plane, tile.line, m).times(north_factor);
      const ComplexPair<A> south = has_mirror ? ring(plane, mirror, m) : ComplexPair<A>{};
      even[plane] = north.plus(south, south_factor);
      odd[plane] = north.plus(south, -south_factor);
    }
  }

  OFFGRID_KERNEL_FN void unfold(const OrderTile& tile, int64_t m) const {
    const int64_t mirror = nlat - 1 - tile.line;
    const bool has_mirror = tile.line < nlat - blocks.height;
    const A north_factor = by_order[m] * by_row[tile.line];
    const A south_factor = sign * by_order[m] * by_row[mirror];
    const ComplexPair<A>* const even = halves + blocks.at(m, 0, tile.line);
    const ComplexPair<A>* const odd = halves + blocks.at(m, 1, tile.line);
    for (int64_t plane = tile.first_plane; plane < tile.last_plane; ++plane) {
      const ComplexPair<A> first = even[plane];
      const ComplexPair<A> second = odd[plane];
      ring(plane, tile.line, m) = first.plus(second, 1).times(north_factor);
      if (has_mirror) {
        ring(plane, mirror, m) = first.plus(second, -1).times(south_factor);
      }
    }
  }
};

// Between the square of coefficients and its triangle, split by the parity of l - m. Packing goes
// on past the degree L, to pad each order with zeros to the height of its block.
template <class A>
struct PackDegrees {
  OrderBlocks blocks;
  int64_t degrees;
  bool unpacks;
  const A* factors;              // [L]
  ComplexPair<A>* coefficients;  // [planes, L, L]
  ComplexPair<A>* packed;

  [[nodiscard]] int64_t lines() const { return unpacks ? degrees : degrees + kOrderBlock; }

  OFFGRID_KERNEL_FN void operator()(int64_t item, const kernel::FaultSink& /*faults*/) const {
    const OrderTile tile = blocks.tile(item, degrees);
    const int64_t l = tile.line;
    const int64_t end = kernel::min((tile.block + 1) * kOrderBlock, degrees);
    const A factor = l < degrees ? factors[l] : 0;
    for (int64_t m = tile.block * kOrderBlock; m < end; ++m) {
      const bool is_packed =
          m <= l && m < blocks.orders && (l - m) / 2 < blocks.height - blocks.shrink * tile.block;
      const int64_t place = is_packed ? blocks.at(m, (l - m) % 2, (l - m) / 2) : 0;
      for (int64_t plane = tile.first_plane; plane < tile.last_plane && (unpacks || is_packed);
           ++plane) {
        const int64_t entry = (plane * degrees + l) * degrees + m;
        if (unpacks) {
          coefficients[entry] = is_packed ? packed[place + plane].times(factor) : ComplexPair<A>{};
        } else {
          packed[place + plane] =
              l < degrees ? coefficients[entry].times(factor) : ComplexPair<A>{};
        }
      }
    }
  }
};

}  // namespace offgrid::sphere
