// DISCO's sparse stage on the CPU. A task owns a few result rows of one plane. It copies the rings
// that they read, split into phases and continued past the seam, and then keeps a stretch of
// results in registers while it runs through their taps.
#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <vector>

#include "core/kernel/cpu/parallel.h"
#include "core/kernel/cpu/simd.h"
#include "sphere/kernels.h"

namespace offgrid::sphere {
namespace {

constexpr int kTaskRows = 20;
constexpr int kLongestStretch = 64;

template <class T, int kFilters>
class Task {
 public:
  explicit Task(const StencilParams& p)
      : p_(p),
        pitch_(p.length + kLongestStretch),
        source_phases_(p.source.columns / p.length),
        target_phases_(p.target.columns / p.length),
        source_kernels_(p.expands ? 1 : p.kernels),
        target_kernels_(p.expands ? p.kernels : 1),
        filter_sets_(kernel::ceil_div<int64_t>(target_kernels_, kFilters)),
        results_(kFilters * pitch_) {}

  void run(int64_t plane, int64_t first_row, int64_t end_row) {
    const Planes& planes = p_.planes;
    const int64_t lists_per_row = target_phases_ * filter_sets_;
    stage(plane, first_row * lists_per_row, end_row * lists_per_row);
    const T bias =
        planes.bias == nullptr
            ? 0
            : static_cast<const T*>(planes.bias)[(planes.first_channel + plane) % planes.channels];
    for (int64_t list = first_row * lists_per_row; list < end_row * lists_per_row; ++list) {
      add_ring(list, bias);
      const int64_t row = list / lists_per_row - planes.first_row;
      const int64_t first_kernel = list % filter_sets_ * kFilters;
      for (int64_t f = 0; f < std::min<int64_t>(kFilters, target_kernels_ - first_kernel); ++f) {
        const int64_t ring = (plane * target_kernels_ + first_kernel + f) * planes.rows + row;
        T* target = static_cast<T*>(planes.target) +
                    (ring * p_.target.columns + list / filter_sets_ % target_phases_);
        copy(&results_[f * pitch_], 1, target, target_phases_);
      }
    }
  }

 private:
  static constexpr int kLanes = 32 / sizeof(T);
  // With one broadcast value for each filter, the sums fill AVX2's 16 registers.
  static constexpr int kMaxVectors = kFilters == 1 ? 8 : 4;
  using Simd = kernel::cpu::Simd<kLanes>;
  using Pack = typename Simd::template Pack<T>;

  void copy(const T* from, int64_t from_step, T* to, int64_t to_step) const {
    if (from_step == 1 && to_step == 1) {
      std::copy_n(from, p_.length, to);
      return;
    }
    for (int64_t i = 0; i < p_.length; ++i) {
      to[i * to_step] = from[i * from_step];
    }
  }

  // Taps are sorted by ring, so a list's ends bound what it reads.
  void stage(int64_t plane, int64_t first_list, int64_t end_list) {
    first_ring_ = std::numeric_limits<int32_t>::max();
    int64_t end_ring = 0;
    for (int64_t list = first_list; list < end_list; ++list) {
      if (p_.list_starts[list] < p_.list_starts[list + 1]) {
        first_ring_ = std::min<int64_t>(first_ring_, p_.taps[p_.list_starts[list]].ring);
        end_ring = std::max<int64_t>(end_ring, p_.taps[p_.list_starts[list + 1] - 1].ring + 1);
      }
    }
    rings_.resize(std::max<int64_t>(std::ssize(rings_), (end_ring - first_ring_) * pitch_));
    for (int64_t ring = first_ring_; ring < end_ring; ++ring) {
      const int64_t row = ring / source_phases_ / source_kernels_;
      const int64_t filter = plane * source_kernels_ + ring / source_phases_ % source_kernels_;
      T* staged = &rings_[(ring - first_ring_) * pitch_];
      copy(static_cast<const T*>(p_.planes.source) +
               ((filter * p_.source.rows + row) * p_.source.columns + ring % source_phases_),
           source_phases_, staged, 1);
      for (int64_t done = p_.length; done < pitch_; done += p_.length) {
        std::copy_n(staged, std::min(p_.length, pitch_ - done), staged + done);
      }
    }
  }

  void add_ring(int64_t list, T bias) {
    int64_t start = 0;
    for (; p_.length - start > (kMaxVectors - 1) * kLanes; start += kMaxVectors * kLanes) {
      add_stretch<kMaxVectors>(list, start, bias);
    }
    for (; p_.length - start > 2 * kLanes; start += 3 * kLanes) {
      add_stretch<3>(list, start, bias);
    }
    if (p_.length - start > kLanes) {
      add_stretch<2>(list, start, bias);
    } else if (start < p_.length) {
      add_stretch<1>(list, start, bias);
    }
  }

  template <int kVectors>
  void add_stretch(int64_t list, int64_t start, T bias) {
    std::array<Pack, static_cast<size_t>(kFilters) * kVectors> sums;
    sums.fill(Simd::splat(bias));
    const T* values = static_cast<const T*>(p_.values);
    const int64_t end = p_.list_starts[list + 1];
    for (int64_t t = p_.list_starts[list]; t < end; ++t) {
      const int64_t position = start + p_.taps[t].shift;
      const T* cells = rings_.data() + ((p_.taps[t].ring - first_ring_) * pitch_ +
                                        (position < p_.length ? position : position - p_.length));
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        const Pack loaded = Simd::fetch(cells + v * kLanes);
#pragma GCC unroll 3
        for (int f = 0; f < kFilters; ++f) {
          sums[f * kVectors + v] += loaded * values[t * kFilters + f];
        }
      }
    }
#pragma GCC unroll 12
    for (int i = 0; i < kFilters * kVectors; ++i) {
      Simd::put(&results_[i / kVectors * pitch_ + start + i % kVectors * kLanes], sums[i]);
    }
  }

  const StencilParams& p_;
  int64_t pitch_;
  int64_t source_phases_;
  int64_t target_phases_;
  int64_t source_kernels_;
  int64_t target_kernels_;
  int64_t filter_sets_;
  int64_t first_ring_ = 0;
  std::vector<T> results_;
  std::vector<T> rings_;
};

template <class T, int kFilters>
void run_tasks(const StencilParams& p) {
  const auto per_plane = kernel::ceil_div<int64_t>(p.planes.rows, kTaskRows);
  kernel::cpu::balanced_for(p.planes.count * per_plane, 1, [&](int64_t begin, int64_t end) {
    Task<T, kFilters> task(p);
    const auto row = [&](int64_t part) {
      return p.planes.first_row + p.planes.rows * part / per_plane;
    };
    kernel::cpu::vectorised([&] {
      for (int64_t i = begin; i < end; ++i) {
        task.run(i / per_plane, row(i % per_plane), row(i % per_plane + 1));
      }
    });
  });
}

}  // namespace

void run(const StencilParams& params, const kernel::CpuContext& /*context*/) {
  const auto with = [&](auto element) {
    if (params.expands) {
      run_tasks<decltype(element), kStencilFilters>(params);
    } else {
      run_tasks<decltype(element), 1>(params);
    }
  };
  if (params.is_double) {
    with(double{});
  } else {
    with(float{});
  }
}

}  // namespace offgrid::sphere
