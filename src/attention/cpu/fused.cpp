// Fused attention on the CPU. A task owns up to 32 tokens of one head, which are the lanes of its
// vectors, so a softmax needs no work across lanes.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <vector>

#include "attention/cpu/panel.h"
#include "attention/rules.h"

namespace offgrid::attention {
namespace {

using namespace cpu;

template <class T>
class Task {
 public:
  explicit Task(const AttentionParams& p)
      : p_(p),
        owns_keys_(p.pass == Pass::kKeyGradient),
        own_(owns_keys_ ? p.keys : p.queries),
        other_(owns_keys_ ? p.queries : p.keys),
        dropout_(p),
        own_first_(p.depth),
        own_second_(p.value_depth),
        sum_first_(p.depth),
        sum_second_(p.value_depth),
        streamed_first_(kTile * p.depth),
        streamed_second_(kTile * p.value_depth) {}

  void run(int64_t sample, int head, int first_token) {
    sample_ = sample;
    head_ = head;
    first_own_ = first_token;
    start();
    const int group = p_.queries.heads / p_.keys.heads;
    const int blocks = kernel::ceil_div(other_.length, p_.block_size);
    const auto words = static_cast<int>(tiles_in(blocks));
    for (int member = 0; member < (owns_keys_ ? group : 1); ++member) {
      query_head_ = owns_keys_ ? head * group + member : head;
      const uint32_t* row = layout_row(p_, sample, query_head_, first_token / p_.block_size, words);
      for (int word = 0; word < words; ++word) {
        for (uint32_t bits = row[word]; bits != 0; bits &= bits - 1) {
          const int begin = (word * kTile + std::countr_zero(bits)) * p_.block_size;
          for (int token = begin; token < std::min(begin + p_.block_size, other_.length);
               token += kTile) {
            visit(owns_keys_ ? query_head_ : head / group, token);
          }
        }
      }
    }
    finish();
  }

 private:
  using A = kernel::Accumulator<T>;
  static constexpr A kInfinity = kernel::kInfinity<A>;

  [[nodiscard]] int span() const { return std::min(p_.block_size, kTile); }
  [[nodiscard]] int64_t own_tile() const {
    return (sample_ * own_.heads + head_) * tiles_in(own_.length) + first_own_ / kTile;
  }

  void load_own(const Tokens& tokens, Panel<A>& panel) const {
    panel.clear();
    for (int i = 0; i < span(); ++i) {
      for (int64_t d = 0; own_.is_real(sample_, first_own_ + i) && d < panel.rows(); ++d) {
        panel.row(d)[i] = One::load<A>(tokens.at<const T>(sample_, head_, first_own_ + i) + d);
      }
    }
  }

  void start() {
    load_own(own_.first, own_first_);
    sum_first_.clear();
    sum_second_.clear();
    if (p_.pass != Pass::kForward) {
      load_own(own_.second, own_second_);
      return;
    }
    const A initial =
        p_.initial_lse != nullptr ? static_cast<const A*>(p_.initial_lse)[own_tile()] : -kInfinity;
    highest_.fill(initial);
    total_.fill(initial == -kInfinity ? 0 : 1);
    for (int d = 0; p_.initial_lse != nullptr && d < p_.value_depth; ++d) {
      std::fill_n(sum_second_.row(d), kTile,
                  static_cast<const A*>(p_.second.per_tile)[own_tile() * p_.value_depth + d]);
    }
  }

  // Calls body(streamed, own, query, key) for each pair of the tile.
  template <class Body>
  void each_pair(int first_token, const Body& body) const {
    for (int j = 0; j < kTile; ++j) {
      for (int i = 0; i < kTile; ++i) {
        body(j, i, owns_keys_ ? first_token + j : first_own_ + i,
             owns_keys_ ? first_own_ + i : first_token + j);
      }
    }
  }

  void visit(int head, int first_token) {
    const int last = span() - 1;
    if (owns_keys_ ? is_in_future(p_, first_token + last, first_own_)
                   : is_in_future(p_, first_own_ + last, first_token)) {
      return;
    }
    scores_.clear();
    for (int j = 0; j < kTile; ++j) {
      const bool is_real = j < span() && other_.is_real(sample_, first_token + j);
      const auto stream = [&](const Tokens& tokens, int features, std::vector<A>& buffer) {
        if (is_real) {
          widen(tokens.at<const T>(sample_, head, first_token + j), features,
                &buffer[j * features]);
        } else {
          std::fill_n(&buffer[j * features], features, 0);
        }
      };
      stream(other_.first, p_.depth, streamed_first_);
      stream(other_.second, p_.value_depth, streamed_second_);
      is_real_[j] = is_real;
    }
    scores_.add_product({streamed_first_.data(), p_.depth, 1}, own_first_);
    for (int j = 0; j < kTile; ++j) {
      each_vector([&](int i) {
        put(scores_.row(j) + i, is_real_[j] ? get(scores_.row(j) + i) * static_cast<A>(p_.scale)
                                            : Simd<A>::splat(-kInfinity));
      });
    }
    if (owns_keys_ ? is_in_future(p_, first_token, first_own_ + last)
                   : is_in_future(p_, first_own_, first_token + last)) {
      each_pair(first_token, [&](int j, int i, int query, int key) {
        scores_.row(j)[i] = is_in_future(p_, query, key) ? -kInfinity : scores_.row(j)[i];
      });
    }
    if (p_.seeds != nullptr) {
      each_pair(first_token, [&](int j, int i, int query, int key) {
        const bool keeps = dropout_.keeps(sample_ * p_.queries.heads + query_head_, query, key);
        kept_.row(j)[i] = keeps ? static_cast<A>(1 / (1 - p_.dropout)) : 0;
      });
    }
    p_.pass == Pass::kForward ? add_to_output() : add_to_gradients(first_token);
  }

  template <class Body>
  static void each_vector(const Body& body) {
    for (int i = 0; i < kTile; i += kLanes<A>) {
      body(i);
    }
  }
  static Pack<A> get(const A* values) { return Simd<A>::fetch(values); }
  static void put(A* values, Pack<A> pack) { Simd<A>::put(values, pack); }
  [[nodiscard]] Pack<A> dropped(Pack<A> pack, int j, int i) const {
    return p_.seeds != nullptr ? pack * get(kept_.row(j) + i) : pack;
  }

  void add_to_output() {
    each_vector([&](int i) {
      Pack<A> highest = get(&highest_[i]);
      for (int j = 0; j < kTile; ++j) {
        const Pack<A> score = get(scores_.row(j) + i);
        highest = score > highest ? score : highest;
      }
      const Pack<A> shift = highest == -kInfinity ? Pack<A>{} : highest;
      const Pack<A> decay = Simd<A>::exp_nonpositive(get(&highest_[i]) - shift);
      Pack<A> total{};
      for (int j = 0; j < kTile; ++j) {
        const Pack<A> weight = Simd<A>::exp_nonpositive(get(scores_.row(j) + i) - shift);
        total += weight;
        put(scores_.row(j) + i, dropped(weight, j, i));
      }
      put(&highest_[i], highest);
      put(&total_[i], get(&total_[i]) * decay + total);
      for (int d = 0; d < p_.value_depth; ++d) {
        put(sum_second_.row(d) + i, get(sum_second_.row(d) + i) * decay);
      }
    });
    sum_second_.add_product({streamed_second_.data(), 1, p_.value_depth}, scores_);
  }

  void add_to_gradients(int first_token) {
    const auto* statistics =
        static_cast<const Statistics<A>*>(p_.statistics) +
        ((sample_ * p_.queries.heads + query_head_) * tiles_in(p_.queries.length) * kTile +
         (owns_keys_ ? first_token : first_own_));
    std::array<A, kTile> lse{};
    std::array<A, kTile> delta{};
    for (int i = 0; i < span(); ++i) {
      lse[i] = statistics[i].lse;
      delta[i] = statistics[i].delta;
    }
    slopes_.clear();
    slopes_.add_product({streamed_second_.data(), p_.value_depth, 1}, own_second_);
    for (int j = 0; j < kTile; ++j) {
      each_vector([&](int i) {
        const auto of_query = [&](const std::array<A, kTile>& values) {
          return owns_keys_ ? Simd<A>::splat(values[j]) : get(&values[i]);
        };
        const Pack<A> weight = Simd<A>::exp_nonpositive(get(scores_.row(j) + i) - of_query(lse));
        put(slopes_.row(j) + i,
            weight * (dropped(get(slopes_.row(j) + i), j, i) - of_query(delta)));
        put(scores_.row(j) + i, dropped(weight, j, i));
      });
    }
    sum_first_.add_product({streamed_first_.data(), 1, p_.depth}, slopes_);
    if (owns_keys_) {
      sum_second_.add_product({streamed_second_.data(), 1, p_.value_depth}, scores_);
    }
  }

  void store(const Target& target, const Panel<A>& sums, int i, A factor) const {
    const bool is_real = own_.is_real(sample_, first_own_ + i);
    const A* addends = p_.pass == Pass::kForward ? nullptr : static_cast<const A*>(target.per_tile);
    for (int64_t d = 0; d < sums.rows(); ++d) {
      const A addend = addends != nullptr ? addends[own_tile() * sums.rows() + d] : 0;
      One::store(target.tokens.at<T>(sample_, head_, first_own_ + i) + d,
                 is_real ? sums.row(d)[i] * factor + addend : 0);
    }
  }

  void finish() const {
    for (int i = 0; i < std::min(span(), own_.length - first_own_); ++i) {
      if (p_.pass == Pass::kForward) {
        const bool is_empty = total_[i] == 0 || !own_.is_real(sample_, first_own_ + i);
        static_cast<A*>(p_.lse)[(sample_ * own_.heads + head_) * own_.length + first_own_ + i] =
            is_empty ? -kInfinity : highest_[i] + std::log(total_[i]);
        store(p_.second, sum_second_, i, is_empty ? 0 : 1 / total_[i]);
        continue;
      }
      store(p_.first, sum_first_, i, static_cast<A>(p_.scale));
      if (owns_keys_) {
        store(p_.second, sum_second_, i, 1);
      }
    }
  }

  const AttentionParams& p_;
  bool owns_keys_;
  const Side& own_;
  const Side& other_;
  Dropout dropout_;
  int64_t sample_ = 0;
  int head_ = 0;
  int query_head_ = 0;
  int first_own_ = 0;
  Panel<A> own_first_;  // these four are [features, owned tokens]
  Panel<A> own_second_;
  Panel<A> sum_first_;
  Panel<A> sum_second_;
  std::vector<A> streamed_first_;  // both are [streamed tokens, features]
  std::vector<A> streamed_second_;
  Panel<A> scores_{kTile};  // these three are [streamed tokens, owned tokens]
  Panel<A> slopes_{kTile};
  Panel<A> kept_{kTile};
  std::array<bool, kTile> is_real_{};
  std::array<A, kTile> highest_{};
  std::array<A, kTile> total_{};
};

}  // namespace

void run(const AttentionParams& params, const kernel::CpuContext& /*context*/) {
  const Side& own = params.pass == Pass::kKeyGradient ? params.keys : params.queries;
  const int span = std::min(params.block_size, kTile);
  const int64_t per_head = kernel::ceil_div(own.length, span);
  kernel::visit_floating(params.arithmetic.dtype, [&](auto element) {
    kernel::cpu::balanced_for(
        params.batch * own.heads * per_head, 1, [&](int64_t begin, int64_t end) {
          Task<decltype(element)> task(params);
          kernel::cpu::vectorised([&] {
            for (int64_t i = begin; i < end; ++i) {
              task.run(i / per_head / own.heads, static_cast<int>(i / per_head % own.heads),
                       static_cast<int>(i % per_head * span));
            }
          });
        });
  });
}

}  // namespace offgrid::attention
