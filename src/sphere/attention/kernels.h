// Neighbourhood attention by an online softmax.
//
// A cell's neighbours on another ring form an arc, whose length is the same all round its own ring.
// An item is one head of one cell, and takes kPackLanes neighbours at a time, so that their
// exponentials are one pack. Distance is symmetric, so the keys' gradients come from the same walk
// with the grids swapped, and nothing needs atomics.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/kernel/dtype.h"
#include "core/kernel/lane_sum.h"
#include "sphere/kernels.h"

namespace offgrid::sphere {

using kernel::kPackLanes;

struct Arc {
  int row;
  int reach;          // to either side, in steps of the longer ring
  double log_weight;  // of the row of the keys
};

// The neighbours that each cell of one grid has on the other.
struct ArcLists {
  const int64_t* starts;  // [own.rows + 1]
  const Arc* arcs;
  Shape own;
  Shape other;
  int64_t heads;

  // Calls visit(places, biases) for the item (sample, cell, head). A place is an item of the other
  // grid. The last chunk is filled up with a real neighbour, at a bias of -infinity.
  template <class A, class Visit>
  OFFGRID_KERNEL_FN void for_each_chunk(int64_t item, const Visit& visit) const {
    const int64_t cell = item / heads % own.points();
    const int64_t base = item / heads / own.points() * other.points() * heads + item % heads;
    const int64_t row = cell / own.columns;
    const int64_t ring = kernel::max(own.columns, other.columns);
    const int64_t step = ring / other.columns;
    // One turn more keeps the divisions below from rounding towards zero.
    const int64_t centre = cell % own.columns * (ring / own.columns) + ring;
    int64_t places[kPackLanes];
    A biases[kPackLanes];
    int filled = 0;
    for (const Arc* arc = arcs + starts[row]; arc < arcs + starts[row + 1]; ++arc) {
      const int64_t first = (centre - arc->reach + step - 1) / step;
      int64_t column = first % other.columns;
      for (int64_t left = kernel::min((centre + arc->reach) / step - first + 1, other.columns);
           left > 0; --left) {
        places[filled] = base + (arc->row * other.columns + column) * heads;
        biases[filled] = static_cast<A>(arc->log_weight);
        column = column + 1 < other.columns ? column + 1 : 0;
        if (++filled == kPackLanes) {
          visit(places, biases);
          filled = 0;
        }
      }
    }
    if (filled > 0) {
      for (; filled < kPackLanes; ++filled) {
        places[filled] = places[0];
        biases[filled] = -kernel::kInfinity<A>;
      }
      visit(places, biases);
    }
  }
};

// [items, depth], where depth is a multiple of kPackLanes.
template <class A>
struct HeadRows {
  const A* data;
  int64_t depth;

  // Of `row` with the rows at `places`.
  template <class W>
  OFFGRID_KERNEL_FN void dots(const A* row, const int64_t* places, A* out) const {
    typename W::template Pack<A> sums[kPackLanes]{};
    for (int64_t column = 0; column < depth; column += kPackLanes) {
      const auto own = W::template load<A>(row + column);
      OFFGRID_UNROLL_ALL
      for (int i = 0; i < kPackLanes; ++i) {
        sums[i] = sums[i] + own * W::template load<A>(data + (places[i] * depth + column));
      }
    }
    OFFGRID_UNROLL_ALL
    for (int i = 0; i < kPackLanes; ++i) {
      out[i] = kernel::lane_sum<A>(sums[i]);
    }
  }

  // sum = kept sum + the rows at `places`, times their `shares`.
  template <class W>
  OFFGRID_KERNEL_FN void add(A* sum, A kept, const int64_t* places, const A* shares) const {
    for (int64_t column = 0; column < depth; column += kPackLanes) {
      auto total = kernel::pack_of<W>(sum + column) * W::template splat<A>(kept);
      OFFGRID_UNROLL_ALL
      for (int i = 0; i < kPackLanes; ++i) {
        total = total + W::template splat<A>(shares[i]) *
                            W::template load<A>(data + (places[i] * depth + column));
      }
      W::store(sum + column, total);
    }
  }
};

template <class W, class A>
OFFGRID_KERNEL_FN void exponentiate(A (&values)[kPackLanes]) {
  kernel::copy_lanes(W::exp_nonpositive(kernel::pack_of<W>(values)), values);
}

template <class A>
struct ArcAttention {
  ArcLists by_query;
  A scale;
  const A* queries;
  HeadRows<A> keys;
  HeadRows<A> values;
  A* out;  // zeros beforehand
  A* lse;

  template <class W>
  OFFGRID_KERNEL_FN void apply(int64_t item) const {
    A* const sum = out + item * values.depth;
    A highest = -kernel::kInfinity<A>;
    A total = 0;
    by_query.for_each_chunk<A>(item, [&](const int64_t* places, const A* biases) {
      A shares[kPackLanes];
      keys.template dots<W>(queries + item * keys.depth, places, shares);
      const A before = highest;
      for (int i = 0; i < kPackLanes; ++i) {
        shares[i] = scale * shares[i] + biases[i];
        highest = kernel::max(highest, shares[i]);
      }
      for (A& share : shares) {
        share -= highest;
      }
      exponentiate<W>(shares);
      const A kept = before == highest ? 1 : std::exp(before - highest);
      total = total * kept + kernel::lane_sum<A>(kernel::pack_of<W>(shares));
      values.template add<W>(sum, kept, places, shares);
    });
    const auto inverse = W::template splat<A>(total == 0 ? 0 : 1 / total);
    for (int64_t column = 0; column < values.depth; column += kPackLanes) {
      W::store(sum + column, kernel::pack_of<W>(sum + column) * inverse);
    }
    lse[item] = highest + std::log(total);
  }
};

// An item is a query, or with `values_gradient` a key.
template <class A>
struct ArcAttentionGradient {
  ArcLists lists;
  A scale;
  const A* own;              // queries, or keys
  const A* own_values;       // the result's cotangents, or values
  HeadRows<A> others;        // keys, or queries
  HeadRows<A> other_values;  // values, or cotangents
  const A* lse;
  const A* deltas;  // of each query: its result . its cotangent
  A* gradient;      // these two are zeros beforehand
  A* values_gradient;

  template <class W>
  OFFGRID_KERNEL_FN void apply(int64_t item) const {
    const bool owns_key = values_gradient != nullptr;
    lists.for_each_chunk<A>(item, [&](const int64_t* places, const A* biases) {
      A shares[kPackLanes];
      A slopes[kPackLanes];
      others.template dots<W>(own + item * others.depth, places, shares);
      other_values.template dots<W>(own_values + item * other_values.depth, places, slopes);
      for (int i = 0; i < kPackLanes; ++i) {
        shares[i] = scale * shares[i] + biases[i] - lse[owns_key ? places[i] : item];
      }
      exponentiate<W>(shares);
      for (int i = 0; i < kPackLanes; ++i) {
        slopes[i] = scale * shares[i] * (slopes[i] - deltas[owns_key ? places[i] : item]);
      }
      others.template add<W>(gradient + item * others.depth, 1, places, slopes);
      if (owns_key) {
        other_values.template add<W>(values_gradient + item * other_values.depth, 1, places,
                                     shares);
      }
    });
  }
};

}  // namespace offgrid::sphere
