// The random choices that make one problem of the sweep.
#pragma once

#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>
#include <c10/util/StringUtil.h>

namespace offgrid::bench {

// It keeps its throws, so that a problem can be made again with sizes nearby.
class Dice {
 public:
  enum class Neighbour : uint8_t {
    kLarger,   // kGrowth times the size
    kRounder,  // widths rounded up to a multiple of 8
  };
  static constexpr double kGrowth = 1.25;

  Dice(uint64_t seed, at::Device device_) : device(device_), generator_(seed) {}

  // Dice that repeat the throws so far, but for the change.
  [[nodiscard]] Dice neighbour(Neighbour change) const;
  [[nodiscard]] bool repeats(const Dice& other) const { return throws_ == other.throws_; }

  // These are log-uniform in [low, high], and join the workload's name. A problem has one size,
  // to which its work is about proportional. A third of the widths are multiples of 8.
  int64_t count(const std::string& name, int64_t low, int64_t high);
  int64_t size(const std::string& name, int64_t low, int64_t high);
  int64_t width(const std::string& name, int64_t low, int64_t high);

  template <class T>
  T one_of(const std::vector<T>& choices) {
    return choices[static_cast<size_t>(kept(static_cast<int64_t>(generator_() % choices.size())))];
  }
  template <class T>
  T named(const std::string& name, const std::vector<T>& choices) {
    T choice = one_of(choices);
    add_to_name(c10::str(name, choice));
    return choice;
  }
  const std::string& op(const std::vector<std::string>& choices) { return op_ = one_of(choices); }
  // On the CPU it is never float16, in which libtorch has few fast kernels.
  at::ScalarType dtype(const std::vector<at::ScalarType>& choices);

  // The bound of a size on this device, given that on a GPU.
  [[nodiscard]] int64_t most(int64_t on_gpu) const {
    return device.is_cpu() ? on_gpu / 16 : on_gpu;
  }

  // As "workload op dtype".
  [[nodiscard]] std::string name() const { return workload_ + " " + op_ + " " + dtype_; }

  at::Device device;

 private:
  int64_t log_uniform(int64_t low, int64_t high);
  // The earlier throw if this one is a repeat, and else `fresh`.
  int64_t kept(int64_t fresh);
  void add_to_name(const std::string& part);

  std::mt19937_64 generator_;
  std::vector<int64_t> throws_;
  size_t next_ = 0;
  std::vector<size_t> sizes_;  // places among the throws
  std::vector<size_t> widths_;
  std::string workload_;
  std::string op_;
  std::string dtype_ = "fp32";
};

}  // namespace offgrid::bench
