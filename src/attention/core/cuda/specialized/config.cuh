// Every tuning choice of the warp-specialized kernels, and what their producer and consumers share.
//
// A block stays on its SM and takes one work tile after another. Its producer warps run the
// pattern's iterator: they load the operands, and turn the pattern into bit masks. Its consumer
// warps, of 16 rows each, multiply and know no pattern. Shared memory holds
//
//   Messages     mbarriers, masks, and what the rows are
//   stages       a ring; each has a tile of both streamed operands
//   resident     the resident operands of one or two work tiles
//   staging      16 short rows for each consumer warp's results
#pragma once

#include <cstdint>

#include "attention/core/cuda/pair_scores.cuh"
#include "attention/core/patterns/visit.h"
#include "core/kernel/cuda/tile_gemm.cuh"

namespace offgrid::attention {

struct SpecializedSizes {
  int rows;
  int columns;
  int stages;
  int resident_stages;
  int consumer_registers;  // the producer has what they leave
};

// What a kernel is compiled for. All but the last only scale and mask their scores.
enum class Variant : uint8_t {
  kPlain,
  // Forward, for heads of 64 and tiles of few steps. Those mostly wait for their start and their
  // end, which four consumer warpgroups hide better than two.
  kShortTiles,
  // Forward and dQ, for selected blocks of up to 64 keys. Most tiles have just one of those.
  kSmallBlocks,
  kAnyScores,
};

// Registers limit the columns: a lane holds half a register for each column of S, of dP and of each
// result. Shared memory limits the stages. The producer is the faster for every register that is
// left, since what it spills seldom stays in the small L1 cache.
constexpr SpecializedSizes hopper_sizes(Pass pass, int head_dim, Variant variant) {
  if (variant == Variant::kShortTiles) {
    return {256, 64, 4, 2, 104};
  }
  if (variant == Variant::kSmallBlocks) {
    return {128, 64, pass == Pass::kForward ? 4 : 2, 2, 200};
  }
  constexpr SpecializedSizes kTable[3][3]{
      // heads of 64, 128 and 256
      {{128, 128, 4, 2, 184}, {128, 128, 2, 2, 216}, {128, 64, 2, 1, 232}},  // forward
      {{128, 128, 4, 2, 208}, {128, 96, 2, 1, 216}, {128, 32, 2, 1, 224}},   // dQ
      {{128, 96, 4, 2, 208}, {128, 64, 4, 1, 232}, {128, 32, 2, 1, 224}}};   // dK and dV
  return kTable[static_cast<int>(pass)][head_dim / 128];
}

// Fewer rows may be launched.
constexpr SpecializedSizes portable_sizes(int row_bytes) {
  return {64, kTile, row_bytes <= 128 ? 4 : 2, 1, 0};
}

constexpr unsigned patterns_of(Variant variant, bool is_hopper) {
  if (variant == Variant::kPlain || !is_hopper) {
    return kRanges | kBoxes | kSortedLists;
  }
  return variant == Variant::kSmallBlocks ? kSortedLists : kRanges;
}

// The portable kernel is kAnyScores, and asks at run time whether they are plain.
template <class PassParams, class MmaType, int kDim, bool kHopper, Variant kVariant>
struct Config {
  using Params = PassParams;
  using Role = Roles<Params>;
  using Mma = MmaType;
  using T = typename Mma::Element;
  using Gemm = std::conditional_t<kHopper, WgmmaGemm, MmaSyncGemm>;
  static constexpr bool kIsHopper = kHopper;
  static constexpr bool kIsPlain = kVariant != Variant::kAnyScores;
  static constexpr unsigned kPatterns = patterns_of(kVariant, kHopper);
  // A step's softmax runs under the product of the step before, which pays on tiles of many steps.
  static constexpr bool kOverlaps =
      kHopper && Params::kPass == Pass::kForward &&
      (kVariant == Variant::kPlain || kVariant == Variant::kAnyScores);
  static constexpr int kHeadDim = kDim;
  static constexpr SpecializedSizes kSizes =
      kHopper ? hopper_sizes(Params::kPass, kDim, kVariant) : portable_sizes(kDim * sizeof(T));
  static constexpr int kRows = kSizes.rows;
  static constexpr int kColumns = kSizes.columns;
  static constexpr int kWords = kColumns / kWordBits;
  static constexpr int kStages = kSizes.stages;
  static constexpr int kResidentStages = kSizes.resident_stages;
  static constexpr int kProducerWarps = kHopper ? 4 : 1;
  static constexpr int kThreads = (kProducerWarps + kRows / kMmaM) * kWarpSize;
  static constexpr int kBlocksPerSm = kHopper || kDim * sizeof(T) > 256 ? 1 : 2;
  static constexpr int kConsumerRegisters = kSizes.consumer_registers;
  // Threads start with equal shares of the 64K registers. The producer keeps what consumers leave.
  static constexpr int kProducerRegisters =
      (64 << 10) / kThreads / 8 * 8 * (kThreads / 128) - kRows / kWgmmaSize * kConsumerRegisters;

  // dK and dV of a wide head do not fit the registers, so two work tiles share their features.
  static constexpr int kResultWidth = Role::kTransposed ? kernel::min(kDim, 128) : kDim;
  static constexpr int kSlices = kDim / kResultWidth;

  using ResidentTile = SmemTile<Mma, kDim, kHopper ? kRows : 0>;
  using StreamedTile = SmemTile<Mma, kDim, kHopper ? kColumns : 0>;
  using StagingTile = SmemTile<Mma, kBoxRowBytes / sizeof(T)>;
  static constexpr int kRowBytes = (kHopper ? kDim : ResidentTile::kPitch) * sizeof(T);
  static constexpr int kStagingRowBytes = StagingTile::kPitch * sizeof(T);
};

// What the pairs of 32 rows and a step are. They are bits, so that the AND of two is that of both.
constexpr uint8_t kAllCount = 1;
constexpr uint8_t kNoneCount = 2;

template <int kRows>
struct WorkMessage {
  Token rows[kRows];
  int partials[kRows];
  Document document;
  int sample;
  int first_feature;
  int piece;
  int slot;  // in KeyPieces, or -1
  bool has_steps;
  bool is_end;  // there is no more work, and nothing else is set
};

template <int kRows, int kColumns, bool kTransposed>
struct alignas(16) StepMessage {
  uint32_t masks[kRows][kColumns / kWordBits];  // not set where kAllCount
  Statistics<float> statistics[kTransposed ? kColumns : 2];
  alignas(2) uint8_t states[8];  // for each 32 rows
  Token first_column;
  bool is_last;
};

// A place in a ring, and the parity of its turn.
template <int kSize>
struct RingPlace {
  int index = 0;
  uint32_t parity = 0;

  __device__ __forceinline__ void advance() {
    index = index + 1 == kSize ? 0 : index + 1;
    parity ^= index == 0 ? 1 : 0;
  }
};

// The producer fills a buffer, and the consumers empty it.
struct BufferBarriers {
  Mbarrier full;
  Mbarrier empty;
};

template <class Config>
class SharedStorage {
 public:
  // The epilogue reads a work tile's message after it has given up the resident operands. One more
  // message than resident stages makes that safe without barriers of its own.
  static constexpr int kWorkMessages = Config::kResidentStages + 1;

  struct Messages {
    StepMessage<Config::kRows, Config::kColumns, Config::Role::kTransposed> steps[Config::kStages];
    WorkMessage<Config::kRows> work[kWorkMessages];
    Statistics<float> row_statistics[Config::kResidentStages]
                                    [Config::Params::kPass == Pass::kDq ? Config::kRows : 1];
    BufferBarriers resident[Config::kResidentStages];
    BufferBarriers streamed[Config::kStages][2];  // the first guards the step's message too
    int next_work[2];
  };

  static constexpr __host__ __device__ int bytes(int rows) {
    return staging_offset(rows) + rows * Config::kStagingRowBytes;
  }

  __device__ explicit SharedStorage(int rows) : rows_(Config::kIsHopper ? Config::kRows : rows) {}

  [[nodiscard]] __device__ __forceinline__ int rows() const { return rows_; }

  static __device__ __forceinline__ Messages& messages() { return *at<Messages>(0); }
  static __device__ __forceinline__ typename Config::StreamedTile streamed(int stage, int operand) {
    return {at<T>(kStagesOffset + (2 * stage + operand) * Config::kColumns * Config::kRowBytes)};
  }
  [[nodiscard]] __device__ __forceinline__ typename Config::ResidentTile resident(
      int stage, int operand) const {
    return {at<T>(kResidentOffset + (kOperands * stage + operand) * rows_ * Config::kRowBytes)};
  }
  [[nodiscard]] __device__ __forceinline__ typename Config::StagingTile staging() const {
    return {at<T>(staging_offset(rows_))};
  }

  // All threads call it.
  __device__ __forceinline__ void initialize() const {
    const auto init = [&](BufferBarriers& barriers) {
      barriers.full.init(Config::kProducerWarps * kWarpSize);
      barriers.empty.init(rows_ / kMmaM * kWarpSize);
    };
    if (const int i = thread_in_block(); i < 2 * Config::kStages + Config::kResidentStages) {
      init(i < 2 * Config::kStages ? messages().streamed[i / 2][i % 2]
                                   : messages().resident[i - 2 * Config::kStages]);
      if constexpr (Config::kIsHopper) {
        fence_proxy_async();
      }
    }
    __syncthreads();
  }

 private:
  using T = typename Config::T;
  static constexpr int kOperands = Config::Role::kResidentOperands;
  static constexpr int kStagesOffset =
      kernel::ceil_div<int>(sizeof(Messages), kSwizzleBytes) * kSwizzleBytes;
  static constexpr int kResidentOffset =
      kStagesOffset + 2 * Config::kStages * Config::kColumns * Config::kRowBytes;

  static constexpr __host__ __device__ int staging_offset(int rows) {
    return kResidentOffset + Config::kResidentStages * kOperands * rows * Config::kRowBytes;
  }

  template <class Value>
  static __device__ __forceinline__ Value* at(int offset) {
    extern __shared__ __align__(kSwizzleBytes) char swizzled_bytes[];
    return reinterpret_cast<Value*>(swizzled_bytes + offset);
  }

  int rows_;
};

}  // namespace offgrid::attention
