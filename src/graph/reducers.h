// Reducers that follow edges, for both segment engines. segment/segments.h describes what they are.
#pragma once

#include <cstdint>

#include "graph/edge_rules.h"
#include "segment/reducers.h"

namespace offgrid::graph {

using segment::Group;

template <class T, class W>
struct EdgeReducer {
  using A = kernel::Accumulator<T>;
  using Values = segment::Elements<T, A, W>;
  using Pack = typename Values::Pack;
  using Raw = typename W::template Raw<T>;
  using Numbers = segment::Elements<EdgeNumber<T>, EdgeNumber<T>, W>;
  static constexpr bool kVectorizes = true;
  static constexpr int kBatch = 6;
  static constexpr int kRowsAhead = 0;

  struct Lane {
    const T* x;
    const A* weight;
    uint32_t head;
  };
  struct Row {
    Raw values;
    A weight;
  };

  GatherParams params;

  [[nodiscard]] OFFGRID_KERNEL_FN Lane lane(int64_t column) const {
    const uint32_t head =
        static_cast<uint32_t>(column) / static_cast<uint32_t>(params.segments.width / params.heads);
    const auto* weight = static_cast<const A*>(params.weight);
    return {static_cast<const T*>(params.x) + column, weight != nullptr ? weight + head : nullptr,
            head};
  }
  [[nodiscard]] OFFGRID_KERNEL_FN Row load(const Lane& lane, uint32_t node, uint32_t edge) const {
    return {W::fetch(lane.x + row_of(node)), weight_of(lane, edge)};
  }
  OFFGRID_KERNEL_FN void prefetch(const Lane& lane, uint32_t node) const {
    kernel::prefetch(lane.x + row_of(node));
  }
  OFFGRID_KERNEL_FN void prefetch_edge(const Lane& lane, uint32_t edge) const {
    if (lane.weight != nullptr) {
      kernel::prefetch(lane.weight + heads_of(edge));
    }
  }
  template <class AnyRow>
  static OFFGRID_KERNEL_FN void complete(AnyRow& /*row*/, const Lane& /*lane*/, uint32_t /*node*/,
                                         uint32_t /*edge*/) {}

 protected:
  // Each takes one widening multiply.
  [[nodiscard]] OFFGRID_KERNEL_FN uint64_t row_of(uint32_t node) const {
    return uint64_t{node} * static_cast<uint32_t>(params.segments.width);
  }
  [[nodiscard]] OFFGRID_KERNEL_FN uint64_t heads_of(uint32_t row) const {
    return uint64_t{row} * static_cast<uint32_t>(params.heads);
  }
  [[nodiscard]] OFFGRID_KERNEL_FN A weight_of(const Lane& lane, uint32_t edge) const {
    return params.weight != nullptr ? lane.weight[heads_of(edge)] : 1;
  }
};

template <class T, class W>
struct WeightedSum : EdgeReducer<T, W> {
  using Base = EdgeReducer<T, W>;
  using Values = typename Base::Values;
  using State = typename Base::Pack;

  static OFFGRID_KERNEL_FN State identity() { return Values::splat(0); }
  static OFFGRID_KERNEL_FN State open(const typename Base::Lane& /*lane*/, int64_t /*group*/) {
    return identity();
  }
  static OFFGRID_KERNEL_FN void add(State& sum, const typename Base::Row& row, uint32_t /*edge*/) {
    sum = sum + Values::widen(row.values) * Values::splat(row.weight);
  }
  static OFFGRID_KERNEL_FN State merge(State earlier, State later) { return earlier + later; }
  OFFGRID_KERNEL_FN void finish(State sum, const Group& group) const {
    if (this->params.reduce == segment::Reduce::kMean && group.count > 0) {
      sum = sum / Values::splat(static_cast<typename Base::A>(group.count));
    }
    Values::store(this->params.out, group.offset, sum);
  }
};

// The backward pass of min and max, as a gather. Most edges own nothing of a pack, and skip its
// values.
template <class T, class W>
struct OwnedSum : WeightedSum<T, W> {
  using Base = EdgeReducer<T, W>;
  using Values = typename Base::Values;
  using Numbers = typename Base::Numbers;
  using Lane = typename Base::Lane;
  static constexpr int kBatch = W::kLanes > 4 ? 2 : 3;
  // Otherwise few bytes would be under way during the second loads. Many more overflow the cache.
  static constexpr int kRowsAhead = 3;

  struct Row {
    typename Numbers::Pack owners;
    typename Base::Raw values;
    typename Base::A weight;
  };

  [[nodiscard]] OFFGRID_KERNEL_FN Row load(const Lane& lane, uint32_t node, uint32_t edge) const {
    return {Numbers::load(owners(lane, node), 0), typename Base::Raw{},
            this->weight_of(lane, edge)};
  }
  OFFGRID_KERNEL_FN void prefetch(const Lane& lane, uint32_t node) const {
    kernel::prefetch(owners(lane, node));
#ifndef __CUDACC__
    Base::prefetch(lane, node);
#endif
  }
  OFFGRID_KERNEL_FN void complete(Row& row, const Lane& lane, uint32_t node, uint32_t edge) const {
    if (is_worth_loading(row.owners == Numbers::splat(edge))) {
      row.values = W::fetch(lane.x + this->row_of(node));
    }
  }
  static OFFGRID_KERNEL_FN void add(typename Base::Pack& sum, const Row& row, uint32_t edge) {
    sum = W::select(row.owners == Numbers::splat(edge),
                    sum + Values::widen(row.values) * Values::splat(row.weight), sum);
  }

 private:
  // A CPU would lose more to the branch than it saves.
  template <class Mask>
  static OFFGRID_KERNEL_FN bool is_worth_loading([[maybe_unused]] const Mask& is_owned) {
#ifdef __CUDACC__
    bool any = false;
#pragma unroll
    for (const bool lane : is_owned.lane) {
      any |= lane;
    }
    return any;
#else
    return true;
#endif
  }

  [[nodiscard]] OFFGRID_KERNEL_FN const EdgeNumber<T>* owners(const Lane& lane,
                                                              uint32_t node) const {
    return static_cast<const EdgeNumber<T>*>(this->params.owners) +
           (lane.x - static_cast<const T*>(this->params.x)) + this->row_of(node);
  }
};

template <class T, class W>
struct WeightedExtreme : EdgeReducer<T, W> {
  using Base = EdgeReducer<T, W>;
  using Values = typename Base::Values;
  using Numbers = typename Base::Numbers;
  using Best = segment::FirstExtreme<T, W>;
  using State = typename Best::State;
  static constexpr int kBatch = W::kLanes > 4 ? 4 : 6;

  static OFFGRID_KERNEL_FN State identity() { return Best::identity(); }
  static OFFGRID_KERNEL_FN State open(const typename Base::Lane& /*lane*/, int64_t /*group*/) {
    return identity();
  }
  OFFGRID_KERNEL_FN void add(State& state, const typename Base::Row& row, uint32_t edge) const {
    state = Best::joined(state, {Values::widen(row.values) * Values::splat(row.weight * sign()),
                                 Numbers::splat(edge)});
  }
  static OFFGRID_KERNEL_FN State merge(State earlier, State later) {
    return Best::merge(earlier, later);
  }
  OFFGRID_KERNEL_FN void finish(State state, const Group& group) const {
    const bool is_empty = group.count == 0;
    Values::store(this->params.out, group.offset,
                  is_empty ? Values::splat(0) : state.best * Values::splat(sign()));
    Numbers::store(this->params.winners, group.offset,
                   is_empty ? Numbers::splat(this->params.segments.rows) : state.position);
  }

 private:
  [[nodiscard]] OFFGRID_KERNEL_FN typename Base::A sign() const {
    return this->params.reduce == segment::Reduce::kMin ? -1 : 1;
  }
};

// An online softmax: the sums are scaled to the highest score so far.
template <class T, class W>
struct Attention : EdgeReducer<T, W> {
  using Base = EdgeReducer<T, W>;
  using A = typename Base::A;
  using Values = typename Base::Values;
  using Lane = typename Base::Lane;
  static constexpr int kBatch = 4;

  struct State {
    typename Base::Pack sum;
    A highest;
    A total;
    A target_score;
  };
  struct Row {
    typename Base::Row message;
    A source_score;
    A edge_score;
  };

  [[nodiscard]] OFFGRID_KERNEL_FN Row load(const Lane& lane, uint32_t node, uint32_t edge) const {
    const Scores& scores = this->params.scores;
    return {Base::load(lane, node, edge), *score_of(scores.source, lane, node),
            scores.edge != nullptr ? *score_of(scores.edge, lane, edge) : 0};
  }
  OFFGRID_KERNEL_FN void prefetch(const Lane& lane, uint32_t node) const {
    kernel::prefetch(score_of(this->params.scores.source, lane, node));
    Base::prefetch(lane, node);
  }

  static OFFGRID_KERNEL_FN State identity() {
    return {Values::splat(0), -kernel::kInfinity<A>, 0, 0};
  }
  [[nodiscard]] OFFGRID_KERNEL_FN State open(const Lane& lane, int64_t group) const {
    State state = identity();
    state.target_score = *score_of(this->params.scores.target, lane, group);
    return state;
  }
  OFFGRID_KERNEL_FN void add(State& state, const Row& row, uint32_t /*edge*/) const {
    const A input = (row.source_score + row.edge_score) + state.target_score;
    state = merge(state, {Values::widen(row.message.values) * Values::splat(row.message.weight),
                          input * slope_at(this->params.scores, input), 1, 0});
  }
  static OFFGRID_KERNEL_FN State merge(const State& earlier, const State& later) {
    const bool rises = !(later.highest <= earlier.highest);
    const A gap = rises ? earlier.highest - later.highest : later.highest - earlier.highest;
    const A decay = later.highest == -kernel::kInfinity<A> ? 0 : std::exp(gap);
    const A before = rises ? decay : 1;
    const A after = rises ? 1 : decay;
    return {earlier.sum * Values::splat(before) + later.sum * Values::splat(after),
            rises ? later.highest : earlier.highest, earlier.total * before + later.total * after,
            earlier.target_score};
  }
  OFFGRID_KERNEL_FN void finish(const State& state, const Group& group) const {
    const GatherParams& p = this->params;
    Values::store(p.out, group.offset,
                  state.sum * Values::splat(state.total == 0 ? 0 : 1 / state.total));
    const auto column = static_cast<uint32_t>(group.offset - p.segments.group_offset(0, group.id));
    if (const auto channels = static_cast<uint32_t>(p.segments.width / p.heads);
        column % channels == 0) {
      static_cast<A*>(p.lse)[group.id * p.heads + column / channels] =
          state.highest + std::log(state.total);
    }
  }

 private:
  [[nodiscard]] OFFGRID_KERNEL_FN const A* score_of(const void* scores, const Lane& lane,
                                                    uint32_t row) const {
    return static_cast<const A*>(scores) + (this->heads_of(row) + lane.head);
  }
};

// Engine is segment's cpu::Engine or cuda::Engine.
template <class Engine>
void dispatch(const GatherParams& params, const Engine& engine) {
  kernel::visit_floating(params.dtype, [&](auto element) {
    using T = decltype(element);
    if (params.lse != nullptr) {
      engine.template reduce<Attention, T>(params);
    } else if (params.winners != nullptr) {
      engine.template reduce<WeightedExtreme, T>(params);
    } else if (params.owners != nullptr) {
      engine.template reduce<OwnedSum, T>(params);
    } else {
      engine.template reduce<WeightedSum, T>(params);
    }
  });
}

}  // namespace offgrid::graph
