#include "benchmark/dice.h"

#include <algorithm>
#include <cmath>

#include "benchmark/rows.h"

namespace offgrid::bench {
namespace {

int64_t next_multiple_of_8(int64_t value) { return (value + 7) / 8 * 8; }

}  // namespace

Dice Dice::neighbour(Neighbour change) const {
  Dice other(0, device);
  other.throws_ = throws_;
  const bool grows = change == Neighbour::kLarger;
  for (const size_t place : grows ? sizes_ : widths_) {
    int64_t& value = other.throws_[place];
    value = grows ? std::llround(kGrowth * static_cast<double>(value)) : next_multiple_of_8(value);
  }
  return other;
}

int64_t Dice::count(const std::string& name, int64_t low, int64_t high) {
  const int64_t value = kept(log_uniform(low, high));
  add_to_name(c10::str(name, value));
  return value;
}

int64_t Dice::size(const std::string& name, int64_t low, int64_t high) {
  sizes_.push_back(next_);
  return count(name, low, high);
}

int64_t Dice::width(const std::string& name, int64_t low, int64_t high) {
  widths_.push_back(next_);
  const int64_t any = log_uniform(low, high);
  const int64_t value = kept(generator_() % 3 == 0 ? next_multiple_of_8(any) : any);
  add_to_name(c10::str(name, value));
  return value;
}

at::ScalarType Dice::dtype(const std::vector<at::ScalarType>& choices) {
  const at::ScalarType choice = one_of(choices);
  const at::ScalarType type = device.is_cpu() && choice == at::kHalf ? at::kFloat : choice;
  dtype_ = dtype_name(type);
  return type;
}

// The standard library's distributions differ from one implementation to the next.
int64_t Dice::log_uniform(int64_t low, int64_t high) {
  const double share = std::ldexp(static_cast<double>(generator_() >> 11U), -53);
  const double ratio = static_cast<double>(std::max(high, low) + 1) / static_cast<double>(low);
  return static_cast<int64_t>(static_cast<double>(low) * std::pow(ratio, share));
}

int64_t Dice::kept(int64_t fresh) {
  if (next_ == throws_.size()) {
    throws_.push_back(fresh);
  }
  return throws_[next_++];
}

void Dice::add_to_name(const std::string& part) {
  workload_ += (workload_.empty() ? "" : "_") + part;
}

}  // namespace offgrid::bench
