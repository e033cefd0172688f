// What the three passes on the CPU share. A thread takes up to 32 resident tokens at a
// time. They are the lanes of its vectors, so a softmax needs no work across lanes. A matrix with a
// row for each resident token is therefore kept as a Panel, which is its transpose.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "attention/core/cpu/panel.h"
#include "attention/core/cpu/steps.h"
#include "attention/core/roles.h"

namespace offgrid::attention::cpu {

// A tile of a streamed operand: [kTile, head_dim], with zeros for padding.
template <class A>
struct StreamedRows {
  explicit StreamedRows(int features) : head_dim(features), values(kTile * features) {}

  int head_dim;
  std::vector<A> values;
};

// acc = a b^T, and acc += a b, where `a` and `acc` have a row for each resident token.
template <class A>
void gemm_nt(Panel<A>& acc, const Panel<A>& a, const StreamedRows<A>& b) {
  acc.clear();
  acc.add_product({b.values.data(), b.head_dim, 1}, a);
}
template <class A>
void gemm_nn(Panel<A>& acc, const Panel<A>& a, const StreamedRows<A>& b) {
  acc.add_product({b.values.data(), 1, b.head_dim}, a);
}

// Calls body(i) with the first resident token of each vector.
template <class A, class Body>
void each_vector(const Body& body) {
  for (int i = 0; i < kTile; i += kLanes<A>) {
    body(i);
  }
}

template <class A>
Pack<A> get(const A* values) {
  return Simd<A>::fetch(values);
}
template <class A>
void put(A* values, Pack<A> pack) {
  Simd<A>::put(values, pack);
}

template <class T, class Params>
class WorkTile {
 public:
  using A = kernel::Accumulator<T>;

  explicit WorkTile(const Params& params) : params_(params), philox_(params.dropout) {}

  [[nodiscard]] bool is_real(int i) const { return (rows->real >> i & 1U) != 0; }

  // The place of the rows' tile in an array of [batch, heads, tiles].
  [[nodiscard]] int64_t tile_index() const {
    const Sequence& resident = Role::resident(params_);
    return resident.head_index(rows->sample, rows->tokens[0].head) * tiles_in(resident.length) +
           rows->tokens[0].index / kTile;
  }

  template <class Element = const T>
  [[nodiscard]] Element* features_of(const Tokens& operand, Token token) const {
    return operand.at<Element>(rows->sample, token.head, token.index);
  }

  // Those of the queries among `tokens`.
  void load_statistics(const std::array<Token, kTile>& tokens, std::array<A, kTile>& lse,
                       std::array<A, kTile>& delta) const {
    for (int i = 0; i < kTile; ++i) {
      const Statistics<A> saved =
          tokens[i].exists()
              ? params_.template statistics_of<A>(rows->sample, tokens[i].head)[tokens[i].index]
              : Statistics<A>{.lse = kernel::kInfinity<A>, .delta = 0};
      lse[i] = saved.lse;
      delta[i] = saved.delta;
    }
  }

  void load_resident(const Tokens& operand, Panel<A>& panel) const {
    panel.clear();
    for (int i = 0; i < kTile; ++i) {
      for (int64_t d = 0; is_real(i) && d < panel.rows(); ++d) {
        panel.row(d)[i] = One::load<A>(features_of(operand, rows->tokens[i]) + d);
      }
    }
  }

  void load_streamed(const Tokens& operand, StreamedRows<A>& streamed) const {
    for (int j = 0; j < kTile; ++j) {
      A* row = &streamed.values[j * streamed.head_dim];
      if (step->visible[j] != 0) {
        widen(features_of(operand, step->tokens[j]), streamed.head_dim, row);
      } else {
        std::fill_n(row, streamed.head_dim, 0);
      }
    }
  }

  // Turns dot products into scores, with -infinity where a pair does not count. It also draws the
  // step's dropout.
  void modify_and_mask(Panel<A>& s) {
    const ScoreMod& score_mod = params_.score_mod;
    if (score_mod.only_scales()) {
      const A scale = score_mod.derivative<A>();
      for (int j = 0; j < kTile; ++j) {
        each_vector<A>([&](int i) { put(s.row(j) + i, get(s.row(j) + i) * scale); });
      }
    } else {
      each_visible_pair([&](int j, int i, Token query, Token key) {
        const CappedScore<A> capped = score_mod.capped(s.row(j)[i], score_mod.softcap > 0);
        cap_derivative_.row(j)[i] = capped.derivative;
        s.row(j)[i] =
            capped.score + score_mod.bias<A>(rows->sample, query.head,
                                             query.index + rows->document.offset(), key.index);
      });
    }
    for (int j = 0; j < kTile && (!step->is_full || !score_mod.only_scales()); ++j) {
      for (uint32_t hidden = ~step->visible[j]; hidden != 0; hidden &= hidden - 1) {
        s.row(j)[kernel::lowest_bit(hidden)] = -kernel::kInfinity<A>;
        cap_derivative_.row(j)[kernel::lowest_bit(hidden)] = 0;
      }
    }
    draw_dropout();
  }

  // The next two are for streamed token j and the vector of resident tokens from i on. This one is
  // values * Z, where Z is dropout's factor for each pair.
  [[nodiscard]] Pack<A> dropped(Pack<A> values, int j, int i) const {
    return params_.dropout.is_on() ? values * get(z_.row(j) + i) : values;
  }

  // From the gradient of the scores to that of the scores before the cap.
  [[nodiscard]] Pack<A> before_cap(Pack<A> ds, int j, int i) const {
    return params_.score_mod.softcap > 0 ? ds * get(cap_derivative_.row(j) + i) : ds;
  }

  // Resident token i, if it exists, gets factor acc, plus the tile's row of `addend` if that is not
  // null. Padding gets zeros.
  void store(const Tokens& target, const Partials& partials, const Panel<A>& acc, int i, A factor,
             const void* addend = nullptr) const {
    if (!rows->tokens[i].exists()) {
      return;
    }
    T* row = rows->partials[i] >= 0
                 ? static_cast<T*>(partials.rows) + rows->partials[i] * acc.rows()
                 : features_of<T>(target, rows->tokens[i]);
    const A* more =
        addend != nullptr ? static_cast<const A*>(addend) + tile_index() * acc.rows() : nullptr;
    for (int64_t d = 0; d < acc.rows(); ++d) {
      One::store(row + d,
                 is_real(i) ? acc.row(d)[i] * factor + (more != nullptr ? more[d] : 0) : 0);
    }
  }

  void store(const Gradient& gradient, const Partials& partials, const Panel<A>& acc,
             A factor) const {
    for (int i = 0; i < kTile; ++i) {
      store(gradient.tokens, partials, acc, i, factor, gradient.addend);
    }
  }

  // Calls body(streamed, resident, query, key).
  template <class Body>
  void each_visible_pair(const Body& body) const {
    for (int j = 0; j < kTile; ++j) {
      for (uint32_t bits = step->visible[j]; bits != 0; bits &= bits - 1) {
        const int i = kernel::lowest_bit(bits);
        body(j, i, Role::of_query(rows->tokens[i], step->tokens[j]),
             Role::of_key(rows->tokens[i], step->tokens[j]));
      }
    }
  }

  const ResidentRows* rows = nullptr;
  const Step* step = nullptr;

 private:
  using Role = Roles<Params>;

  void draw_dropout() {
    if (const Dropout& dropout = params_.dropout; dropout.is_on()) {
      const Document& document = rows->document;
      each_visible_pair([&](int j, int i, Token query, Token key) {
        const bool keeps =
            philox_.keeps(params_.queries.head_index(rows->sample + document.number, query.head),
                          query.index - document.queries.begin, key.index - document.keys.begin);
        z_.row(j)[i] = keeps ? dropout.factor<A>() : 0;
      });
    }
  }

  const Params& params_;
  Philox philox_;
  Panel<A> z_{kTile};
  Panel<A> cap_derivative_{kTile};
};

// Gives each thread a Mainloop<T>, and calls its prologue, step and epilogue for all work tiles.
template <template <class> class Mainloop, class Params>
void run_pass(const Params& params) {
  const int rows =
      params.layout.bits != nullptr ? std::min(params.layout.block_size, kTile) : kTile;
  const Tiling tiling = make_tiling(params, Params::kPass, rows, kTile);
  kernel::visit_floating(params.arithmetic.dtype, [&]<class T>(T) {
    kernel::cpu::balanced_for(tiling.work_tiles(), 1, [&](int64_t begin, int64_t end) {
      using kernel::cpu::vectorised;
      WorkTile<T, Params> work(params);
      Mainloop<T> mainloop{params, work};
      const TileVisitor visitor{.prologue =
                                    [&](const ResidentRows& resident) {
                                      work.rows = &resident;
                                      vectorised([&] { mainloop.prologue(); });
                                    },
                                .step =
                                    [&](const Step& step) {
                                      work.step = &step;
                                      vectorised([&] { mainloop.step(); });
                                    },
                                .epilogue = [&] { vectorised([&] { mainloop.epilogue(); }); }};
      for (int64_t i = begin; i < end; ++i) {
        visit_work_tile(params, tiling, static_cast<int>(i), visitor);
      }
    });
  });
}

}  // namespace offgrid::attention::cpu
