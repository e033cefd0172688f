// What the three passes on the CPU share. A thread takes up to 32 resident tokens of one head at a
// time. They are the lanes of its vectors, so a softmax needs no work across lanes. A matrix with a
// row for each resident token is therefore kept as a Panel, which is its transpose.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <vector>

#include "attention/core/cpu/panel.h"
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

  static int tokens(const Params& params) { return std::min(params.layout.block_size, kTile); }

  // The resident tokens that exist, real or not.
  [[nodiscard]] int rows() const {
    return std::min(tokens(params_), resident().length - first_token);
  }
  [[nodiscard]] bool is_real(int i) const { return resident().is_real(sample, first_token + i); }
  [[nodiscard]] int64_t tile_index() const {
    return resident().head_index(sample, head) * tiles_in(resident().length) + first_token / kTile;
  }

  void load_resident(const Tokens& operand, Panel<A>& panel) const {
    panel.clear();
    for (int i = 0; i < rows(); ++i) {
      for (int64_t d = 0; is_real(i) && d < panel.rows(); ++d) {
        panel.row(d)[i] = One::load<A>(operand.at<const T>(sample, head, first_token + i) + d);
      }
    }
  }

  // Calls body() once for each streamed tile that the layout lists and the mask does not hide. The
  // next four functions are about that tile.
  template <class Body>
  void for_each_streamed(const Body& body) {
    const int block_size = params_.layout.block_size;
    const int length = Role::streamed(params_).length;
    const auto words = static_cast<int>(words_for(kernel::ceil_div(length, block_size)));
    const int heads = Role::query_heads(params_);
    for (query_head = head * heads; query_head < (head + 1) * heads; ++query_head) {
      const uint32_t* row = params_.layout.row(sample, query_head, first_token / block_size, words);
      for (int word = 0; word < words; ++word) {
        for (uint32_t bits = row[word]; bits != 0; bits &= bits - 1) {
          const int begin = (word * kWordBits + std::countr_zero(bits)) * block_size;
          const int end = std::min(begin + block_size, length);
          for (first_streamed = begin; first_streamed < end; first_streamed += kTile) {
            if (!Role::hides_all(params_, range(first_token), range(first_streamed))) {
              draw_dropout();
              body();
            }
          }
        }
      }
    }
  }

  void load_streamed(const Tokens& operand, StreamedRows<A>& rows) const {
    const int streamed_head = Role::kTransposed ? query_head : head / params_.group_size();
    for (int j = 0; j < kTile; ++j) {
      A* row = &rows.values[j * rows.head_dim];
      if (is_streamed(j)) {
        widen(operand.at<const T>(sample, streamed_head, first_streamed + j), rows.head_dim, row);
      } else {
        std::fill_n(row, rows.head_dim, 0);
      }
    }
  }

  // Turns dot products into scores, with -infinity where a pair does not count.
  void modify_and_mask(Panel<A>& s) const {
    const ScoreMod score_mod = params_.score_mod;
    for (int j = 0; j < kTile; ++j) {
      const bool counts = is_streamed(j);
      each_vector<A>([&](int i) {
        put(s.row(j) + i,
            counts ? score_mod.score<A>(get(s.row(j) + i)) : Simd<A>::splat(-kernel::kInfinity<A>));
      });
    }
    if (Role::hides_any(params_, range(first_token), range(first_streamed))) {
      each_pair([&](int j, int i, int query, int key) {
        s.row(j)[i] = params_.mask.hides(query, key) ? -kernel::kInfinity<A> : s.row(j)[i];
      });
    }
  }

  // values * Z, for streamed token j and the vector of resident tokens from i on. Z is dropout's
  // factor for each pair.
  [[nodiscard]] Pack<A> dropped(Pack<A> values, int j, int i) const {
    return params_.dropout.is_on() ? values * get(z_.row(j) + i) : values;
  }

  // Resident token i gets factor acc, plus the tile's row of `addend` if that is not null. Padding
  // gets zeros.
  void store(const Tokens& target, const Panel<A>& acc, int i, A factor,
             const void* addend = nullptr) const {
    const bool counts = is_real(i);
    for (int64_t d = 0; d < acc.rows(); ++d) {
      const A more =
          addend != nullptr ? static_cast<const A*>(addend)[tile_index() * acc.rows() + d] : 0;
      One::store(target.at<T>(sample, head, first_token + i) + d,
                 counts ? acc.row(d)[i] * factor + more : 0);
    }
  }

  void store(const Gradient& gradient, const Panel<A>& acc, A factor) const {
    for (int i = 0; i < rows(); ++i) {
      store(gradient.tokens, acc, i, factor, gradient.addend);
    }
  }

  int64_t sample = 0;
  int head = 0;
  int first_token = 0;
  int query_head = 0;  // these two are of the streamed tile
  int first_streamed = 0;

 private:
  using Role = Roles<Params>;

  [[nodiscard]] const Sequence& resident() const { return Role::resident(params_); }
  [[nodiscard]] TokenRange range(int first) const { return {first, first + tokens(params_) - 1}; }
  [[nodiscard]] bool is_streamed(int j) const {
    return j < tokens(params_) && Role::streamed(params_).is_real(sample, first_streamed + j);
  }

  // Calls body(streamed, resident, query, key).
  template <class Body>
  void each_pair(const Body& body) const {
    for (int j = 0; j < kTile; ++j) {
      for (int i = 0; i < kTile; ++i) {
        body(j, i, Role::of_query(first_token + i, first_streamed + j),
             Role::of_key(first_token + i, first_streamed + j));
      }
    }
  }

  void draw_dropout() {
    if (const Dropout& dropout = params_.dropout; dropout.is_on()) {
      each_pair([&](int j, int i, int query, int key) {
        const bool keeps =
            philox_.keeps(params_.queries.head_index(sample, query_head), query, key);
        z_.row(j)[i] = keeps ? dropout.factor<A>() : 0;
      });
    }
  }

  const Params& params_;
  Philox philox_;
  Panel<A> z_{kTile};
};

// Gives each thread a Mainloop<T>, and calls its run(work tile) for all of a pass's tiles.
template <template <class> class Mainloop, class Params>
void run_pass(const Params& params) {
  const Sequence& resident = Roles<Params>::resident(params);
  kernel::visit_floating(params.arithmetic.dtype, [&]<class T>(T) {
    const int tokens = WorkTile<T, Params>::tokens(params);
    const int64_t per_head = kernel::ceil_div(resident.length, tokens);
    kernel::cpu::balanced_for(params.batch * resident.heads * per_head, 1,
                              [&](int64_t begin, int64_t end) {
                                WorkTile<T, Params> work(params);
                                Mainloop<T> mainloop{params};
                                kernel::cpu::vectorised([&] {
                                  for (int64_t i = begin; i < end; ++i) {
                                    work.sample = i / per_head / resident.heads;
                                    work.head = static_cast<int>(i / per_head % resident.heads);
                                    work.first_token = static_cast<int>(i % per_head * tokens);
                                    mainloop.run(work);
                                  }
                                });
                              });
  });
}

}  // namespace offgrid::attention::cpu
