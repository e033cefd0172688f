// The producer warps. All of them run the iterator, and each loads its share of the rows and of a
// step's columns. A thread owns the mask of one row in each group of 32 rows that its warp has.
//
// A whole box of tokens comes by TMA, where there is one. Anything else is gathered row by
// row with cp.async, with zeros for what does not exist, so padding may hold anything.
#pragma once

#include "attention/core/cuda/specialized/config.cuh"
#include "attention/core/cuda/specialized/masks.cuh"
#include "attention/core/cuda/specialized/schedule.cuh"

namespace offgrid::attention {

template <class Config>
class Producer {
  using Params = typename Config::Params;
  using Role = typename Config::Role;
  using Storage = SharedStorage<Config>;
  using T = typename Config::T;
  static constexpr int kWarps = Config::kProducerWarps;
  static constexpr int kGroups = kernel::ceil_div(Config::kRows / kWarpSize, kWarps);
  static constexpr int kOwnColumns = Config::kColumns / kWarps;

 public:
  __device__ Producer(const Params& params, const Schedule& schedule, const StreamedMaps& maps,
                      Storage storage, int warp)
      : params_(params), schedule_(schedule), maps_(maps), storage_(storage), warp_(warp) {}

  __device__ __forceinline__ void run() {
    // Outside the loop, so that what the compiler hoists for one pattern takes no registers from
    // another.
    visit_pattern<Config::kPatterns>(params_,
                                     [&](auto make_iterator) { produce_all(make_iterator); });
    BufferBarriers& barriers = Storage::messages().resident[resident_.index];
    barriers.empty.wait(resident_.parity ^ 1);
    if (thread_in_block() == 0) {
      Storage::messages().work[message_.index].is_end = true;
    }
    barriers.full.arrive();
    cp_async_commit();
    cp_async_wait<0>();
  }

 private:
  [[nodiscard]] __device__ __forceinline__ int group(int i) const { return warp_ + i * kWarps; }

  template <class MakeIterator>
  __device__ __forceinline__ void produce_all(MakeIterator make_iterator) {
    int index = static_cast<int>(blockIdx.x);
    for (int turn = 0; index < schedule_.items<Config::kSlices>(); turn ^= 1) {
      // Claimed now and read after the tile, which hides the atomic's latency.
      const int claimed = thread_in_block() == 0 && schedule_.counter != nullptr
                              ? atomicAdd(schedule_.counter, 1)
                              : kNever / 2;
      if (const WorkItem item = schedule_.item<Config::kSlices>(index); item.work >= 0) {
        if (auto iterator = make_iterator(params_, schedule_.tiling, item.work);
            iterator.has_rows()) {
          produce(iterator, item);
        }
      }
      if (thread_in_block() == 0) {
        Storage::messages().next_work[turn] = claimed;
      }
      named_barrier_sync(kWarps * kWarpSize);
      index = static_cast<int>(gridDim.x) + Storage::messages().next_work[turn];
    }
  }

  template <class Iterator>
  __device__ __forceinline__ void produce(Iterator& iterator, const WorkItem& item) {
    if (item.pieces > 1) {
      const Interval steps = steps_of_piece(iterator.steps(), item.piece, item.pieces);
      iterator.seek(steps.is_empty() ? 0 : steps.begin, steps.size());
    }
    typename Iterator::Row rows[kGroups];
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      rows[i] = iterator.resident(group(i) * kWarpSize + lane_id());
    }
    bool has_step = iterator.next();
    load_resident(iterator, item, rows, has_step);
    // An overlapped forward pass takes a step's values only after the next step's keys, so the
    // order is K0, K1, V0, K2, V1, V2.
    constexpr bool kLags = Config::kOverlaps;
    Source pending{};
    bool is_pending = false;
    while (has_step || is_pending) {
      const bool is_loaded = has_step;
      Source source{};
      if (has_step) {
        source = source_of(iterator);
        has_step = load_first_operand(iterator, rows, source);
      }
      if (!kLags || is_pending) {
        load(1, second_stage_, iterator.sample(), kLags ? pending : source).arrive();
        second_stage_.advance();
      }
      pending = source;
      is_pending = kLags && is_loaded;
    }
  }

  // Null for a token that is not real.
  static __device__ __forceinline__ const T* features_of(const Tokens& operand, int sample,
                                                         Token token, bool is_real) {
    return is_real ? operand.at<const T>(sample, token.head, token.index) : nullptr;
  }

  template <class Iterator, class Row>
  __device__ __forceinline__ void load_resident(const Iterator& iterator, const WorkItem& item,
                                                const Row (&rows)[kGroups], bool has_steps) {
    const int sample = iterator.sample();
    const auto source = [&](int i, int operand) {
      return features_of(Role::resident_operand(params_, operand), sample, rows[i],
                         has_steps && is_real(Role::resident(params_), sample, rows[i]));
    };
    if constexpr (Config::kResidentStages == 1) {
      // The buffer is free only once the tile before is done. Until then, the L2 cache can be
      // filled.
#pragma unroll
      for (int i = 0; i < kGroups * Role::kResidentOperands; ++i) {
        const T* row = source(i % kGroups, i / kGroups);
#pragma unroll 1
        for (int feature = 0; row != nullptr && feature < Role::head_dim(params_, i / kGroups);
             feature += kBoxRowBytes / sizeof(T)) {
          kernel::prefetch(row + feature);
        }
      }
    }
    BufferBarriers& barriers = Storage::messages().resident[resident_.index];
    barriers.empty.wait(resident_.parity ^ 1);
    WorkMessage<Config::kRows>& message = Storage::messages().work[message_.index];
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      const int first = group(i) * kWarpSize;
      if (first >= storage_.rows()) {
        continue;
      }
#pragma unroll
      for (int operand = 0; operand < Role::kResidentOperands; ++operand) {
        storage_.resident(resident_.index, operand)
            .from(first)
            .template gather<kWarpSize>(source(i, operand), Role::head_dim(params_, operand),
                                        storage_.rows());
      }
      const Token row = rows[i];
      if constexpr (Params::kPass == Pass::kDq) {
        load_statistics(Storage::messages().row_statistics[resident_.index][first + lane_id()],
                        sample, row);
      }
      message.rows[first + lane_id()] = row;
      if (!Role::kTransposed && row.exists()) {
        message.partials[first + lane_id()] =
            item.pieces > 1
                ? partial_of_piece(params_, sample, row.head, row.index, item.piece, item.pieces)
                : iterator.partial(rows[i]);
      }
    }
    barriers.full.expect_cp_async();
    if (thread_in_block() == 0) {
      message.document = iterator.document();
      message.sample = sample;
      message.first_feature = item.slice * Config::kResultWidth;
      message.piece = item.piece;
      message.slot = item.slot;
      message.has_steps = has_steps;
      message.is_end = false;
    }
    barriers.full.arrive();
    resident_.advance();
    message_.advance();
  }

  // An absent query gets zeros, as do its Q and dO, so it adds nothing to any gradient.
  __device__ __forceinline__ void load_statistics(Statistics<float>& target, int sample,
                                                  Token query) const {
    cp_async_8(shared_address(&target),
               params_.template statistics_of<float>(sample, query.head) + query.index,
               query.exists());
  }

  [[nodiscard]] __device__ __forceinline__ int own_column() const {
    return warp_ * kOwnColumns + Config::StreamedTile::template gathered_row<kOwnColumns>();
  }

  // Where a step's tokens come from.
  struct Source {
    Token own;  // that of this thread's column, if that is needed; none unless it is real
    Corner corner;
    bool uses_tma;
  };

  template <class Iterator>
  __device__ __forceinline__ Source source_of(const Iterator& iterator) const {
    const Sequence& streamed = Role::streamed(params_);
    Source source{{-1, iterator.streamed(0).head},
                  iterator.corner(),
                  Config::kIsHopper && maps_.exist && iterator.is_box()};
    if (!source.uses_tma || Role::kTransposed) {
      source.own = iterator.streamed(own_column());
    }
    if (streamed.mask != nullptr) {
      const auto is_real_column = [&](int column) {
        return is_real(streamed, iterator.sample(), iterator.streamed(column));
      };
      source.own.index = is_real_column(own_column()) ? iterator.streamed(own_column()).index : -1;
      source.uses_tma = source.uses_tma && min_over(Config::kColumns, [&](int column) {
                                             return is_real_column(column) ? 1 : 0;
                                           }) == 1;
    }
    return source;
  }

  // Returns the barrier at which the warp must then arrive.
  __device__ __forceinline__ Mbarrier& load(int operand, RingPlace<Config::kStages> stage,
                                            int sample, const Source& source) const {
    BufferBarriers& barriers = Storage::messages().streamed[stage.index][operand];
    const auto tile = Storage::streamed(stage.index, operand);
    barriers.empty.wait(stage.parity ^ 1);
    if (!source.uses_tma) {
      tile.from(warp_ * kOwnColumns)
          .template gather<kOwnColumns>(features_of(Role::streamed_operand(params_, operand),
                                                    sample, source.own, source.own.exists()),
                                        Role::head_dim(params_, operand));
      barriers.full.expect_cp_async();
    } else if constexpr (Config::kIsHopper) {
      if (warp_ == 0 && elect_one()) {
        barriers.full.expect_tx(Config::kColumns * Config::kRowBytes);
#pragma unroll
        for (int feature = 0; feature < Config::kHeadDim; feature += Config::StreamedTile::kPitch) {
          barriers.full.tma_load(tile.data + feature * Config::kColumns, maps_.operands[operand],
                                 {feature, source.corner.inner, source.corner.middle,
                                  source.corner.outer, source.own.head});
        }
      }
    }
    return barriers.full;
  }

  // With the step's message. It moves the iterator on, and returns whether another step follows.
  template <class Iterator, class Row>
  __device__ __forceinline__ bool load_first_operand(Iterator& iterator, const Row (&rows)[kGroups],
                                                     const Source& source) {
    Mbarrier& full = load(0, stage_, iterator.sample(), source);
    auto& message = Storage::messages().steps[stage_.index];
    if constexpr (Role::kTransposed) {
      if (lane_id() % 8 < kOwnColumns / 4) {  // the other lanes repeat those columns
        load_statistics(message.statistics[own_column()], iterator.sample(), source.own);
      }
      full.expect_cp_async();
    }
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      if (group(i) * kWarpSize < storage_.rows()) {
        write_masks<Config>(message, params_.keys, iterator, rows[i], group(i));
      }
    }
    const bool has_next = iterator.next();
    if (thread_in_block() == 0) {
      message.first_column = {source.corner.inner, source.own.head};
      message.is_last = !has_next;
    }
    full.arrive();
    stage_.advance();
    return has_next;
  }

  const Params& params_;
  const Schedule& schedule_;
  const StreamedMaps& maps_;
  Storage storage_;
  int warp_;
  RingPlace<Config::kResidentStages> resident_;
  RingPlace<Storage::kWorkMessages> message_;
  RingPlace<Config::kStages> stage_;  // of the first operand
  RingPlace<Config::kStages> second_stage_;
};

}  // namespace offgrid::attention
