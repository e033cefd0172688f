// A consumer warp's side of shared memory. It owns 16 rows of each work tile. On Hopper four such
// warps multiply together.
#pragma once

#include "attention/core/cuda/specialized/config.cuh"

namespace offgrid::attention {

struct StepFlags {
  bool is_last;
  bool sees_nothing;  // the same in all warps that multiply together
  bool sees_all;
};

template <class Config>
class Consumer {
  using Params = typename Config::Params;
  using Storage = SharedStorage<Config>;

 public:
  using Stage = RingPlace<Config::kStages>;
  using Mask = PairMask<Config::kColumns>;

  __device__ Consumer(const Params& params, Storage storage, int warp)
      : params_(params), storage_(storage), warp_(warp) {}

  [[nodiscard]] __device__ __forceinline__ int warpgroup() const { return warp_ / 4; }
  [[nodiscard]] __device__ __forceinline__ bool is_plain() const {
    return Config::kIsHopper ? Config::kIsPlain : has_plain_scores(params_);
  }

  // Waits for the next work tile and its resident operands. Returns false if there is none.
  __device__ __forceinline__ bool acquire_work() {
    Storage::messages().resident[resident_.index].full.wait(resident_.parity);
    return !work().is_end;
  }
  [[nodiscard]] __device__ __forceinline__ const WorkMessage<Config::kRows>& work() const {
    return Storage::messages().work[message_.index];
  }
  // A lane holds two rows of each accumulator.
  [[nodiscard]] __device__ __forceinline__ int row_of_lane(int half) const {
    return warp_ * kMmaM + group_id() + half * 8;
  }
  [[nodiscard]] __device__ __forceinline__ Statistics<float> row_statistics(int half) const {
    return Storage::messages().row_statistics[resident_.index][row_of_lane(half)];
  }
  // From shared memory, wgmma reads the rows of all four warps itself.
  [[nodiscard]] __device__ __forceinline__ auto resident(int operand) const {
    return storage_.resident(resident_.index, operand)
        .from(Config::kIsHopper ? warpgroup() * kWgmmaSize : warp_ * kMmaM);
  }
  __device__ __forceinline__ void release_resident() {
    Storage::messages().resident[resident_.index].empty.arrive();
    resident_.advance();
  }
  __device__ __forceinline__ void end_work() { message_.advance(); }

  __device__ __forceinline__ Stage next_stage() {
    const Stage stage = stage_;
    stage_.advance();
    return stage;
  }

  // Waits for a streamed operand. The step's message lasts as long as operand 0 is held.
  static __device__ __forceinline__ auto acquire(Stage stage, int operand) {
    Storage::messages().streamed[stage.index][operand].full.wait(stage.parity);
    return Storage::streamed(stage.index, operand);
  }
  static __device__ __forceinline__ void release(Stage stage, int operand) {
    Storage::messages().streamed[stage.index][operand].empty.arrive();
  }
  static __device__ __forceinline__ const auto& step(Stage stage) {
    return Storage::messages().steps[stage.index];
  }

  // ptxas would move a wait for wgmma up, above the work on `s` that is meant to run under the
  // product. It moves nothing across the loop of a barrier, and this one is known to be open.
  __device__ __forceinline__ void pin(AccTile<Config::kColumns>& s) const {
    if constexpr (Config::kIsHopper) {
      fence_operands(s.tiles);
      Storage::messages().resident[resident_.index].full.wait(resident_.parity);
    }
  }

  // wgmma may read what cp.async wrote only after this.
  static __device__ __forceinline__ void order_gather() {
    if constexpr (Config::kIsHopper) {
      fence_proxy_async();
    }
  }

  // Read before the step's products start, since those keep shared memory busy.
  [[nodiscard]] __device__ __forceinline__ StepFlags flags(Stage stage) const {
    const unsigned states = reinterpret_cast<const uint16_t*>(step(stage).states)[warpgroup()];
    const unsigned own = states >> (warp_ / 2 % 2 * 8);
    const unsigned shared = Config::kIsHopper ? states & states >> 8 : own;
    return {step(stage).is_last, ballot((shared & kNoneCount) != 0) != 0,
            ballot((own & kAllCount) != 0) != 0};
  }

  [[nodiscard]] __device__ __forceinline__ Mask mask(Stage stage, bool is_full = false) const {
    return Mask([&](int half, int word) {
      return is_full ? ~0U : step(stage).masks[row_of_lane(half)][word];
    });
  }

  [[nodiscard]] __device__ __forceinline__ Pairs<Params, Config::kColumns> pairs(
      Stage stage) const {
    return {params_,
            work().sample,
            work().document,
            {work().rows[row_of_lane(0)], work().rows[row_of_lane(1)]},
            step(stage).first_column};
  }

  // Each row goes to its token of `target`, or to its place in `partials`.
  template <int kWidth>
  __device__ __forceinline__ void store(const AccTile<kWidth>& acc, const Tokens& target,
                                        int head_dim, const Partials& partials = {}) const {
    using T = typename Config::T;
    const int row = warp_ * kMmaM + Config::StagingTile::template gathered_row<kMmaM>();
    const Token token = work().rows[row];
    T* features = nullptr;
    if (token.exists()) {
      features = (partials.rows != nullptr
                      ? static_cast<T*>(partials.rows) + int64_t{work().partials[row]} * head_dim
                      : target.at<T>(work().sample, token.head, token.index)) +
                 work().first_feature;
    }
    storage_.staging().from(warp_ * kMmaM).scatter(acc, features, head_dim - work().first_feature);
  }

 private:
  const Params& params_;
  Storage storage_;
  int warp_;
  RingPlace<Config::kResidentStages> resident_;
  RingPlace<Storage::kWorkMessages> message_;
  Stage stage_;
};

}  // namespace offgrid::attention
