#include <algorithm>
#include <cstring>
#include <type_traits>

#include "segment/cpu/engine.h"
#include "segment/dispatch.h"
#include "segment/elementwise.h"

namespace offgrid::segment {
namespace {

// Copies a row of kBytes to 2 * kBytes in two moves that may overlap, or any row if kBytes is 0.
template <int kBytes>
struct CopyRow {
  using Shared = const char*;

  GatherParams params;

  static NoInput input() { return {}; }
  [[nodiscard]] Shared share(int64_t /*group*/, int64_t offset) const {
    return static_cast<const char*>(params.src) + offset * params.element_bytes;
  }
  void write(int64_t offset, Shared source, NoInput::Row /*row*/, int64_t /*position*/) const {
    char* out = target(offset);
    if constexpr (kBytes == 0) {
      std::memcpy(out, source, bytes());
    } else {
      std::memcpy(out, source, kBytes);
      std::memcpy(out + bytes() - kBytes, source + bytes() - kBytes, kBytes);
    }
  }
  void clear(int64_t offset) const { std::memset(target(offset), 0, bytes()); }
  [[nodiscard]] char* target(int64_t offset) const {
    return static_cast<char*>(params.out) + offset * params.element_bytes;
  }
  [[nodiscard]] int64_t bytes() const { return params.segments.width * params.element_bytes; }
};

// A plain gather only copies, so it needs a loop for each size of row, and none for each dtype.
struct CopyingEngine : cpu::Engine {
  template <template <class, class> class Mapper, class T>
  void map(const GatherParams& params) const {
    if constexpr (!std::is_same_v<Mapper<T, Scalar>, Repeat<T, Scalar>>) {
      cpu::Engine::map<Mapper, T>(params);
    } else if (params.segments.width == 1) {
      map_with<Scalar>(Repeat<T, Scalar>{{params}}, sizeof(T));
    } else {
      copy<1>(params);
    }
  }

 private:
  template <int kBytes>
  void copy(const GatherParams& params) const {
    constexpr int kLongestMove = 64;
    if constexpr (kBytes > 0) {
      if (CopyRow<0>{params}.bytes() > int64_t{2} * kBytes) {
        copy<kBytes == kLongestMove ? 0 : 2 * kBytes>(params);
        return;
      }
    }
    map_with<cpu::WholeRow>(CopyRow<kBytes>{params}, params.element_bytes);
  }
};

}  // namespace

void run(const GatherParams& params, const kernel::CpuContext& context) {
  dispatch(params, CopyingEngine{{context}});
}

void run(const ExpandParams& params, const kernel::CpuContext& context) {
  dispatch(params, cpu::Engine{context});
}

void run(const PlaceParams& params, const kernel::CpuContext& /*context*/) {
  const Segments& segments = params.segments;
  kernel::visit_bits(params.element_bytes, [&](auto element) {
    using T = decltype(element);
    T* out = static_cast<T*>(params.out);
    kernel::cpu::parallel_for(
        segments.row_offset(segments.slices, 0), cpu::kGrainElements,
        [&](int64_t begin, int64_t end) { std::fill(out + begin, out + end, T{}); });
    kernel::cpu::parallel_for(segments.group_offset(segments.slices, 0), cpu::kGrainElements,
                              [&](int64_t begin, int64_t end) {
                                for (int64_t i = begin; i < end; ++i) {
                                  place_element<T>(params, i);
                                }
                              });
  });
}

}  // namespace offgrid::segment
