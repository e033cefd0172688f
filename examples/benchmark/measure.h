// Timing, peak memory, and the check of our result.
#pragma once

#include <optional>
#include <string>

#include "benchmark/rows.h"

namespace offgrid::bench {

// Medians. `train` is forward plus backward, from a cotangent made beforehand.
struct Times {
  double forward_ms = 0;
  std::optional<double> train_ms;
};

struct Measurement {
  Times ours;
  std::optional<double> peak_mb;    // CUDA: extra memory, results and gradients included
  std::optional<Times> one_thread;  // CPU
  std::optional<Times> rival;       // the best of the rivals in each column
  std::string rival_names;
  Times floor;  // at the peak rates
};

struct Comparison {
  Times ours;
  Times rival;  // the best of the rivals in each column
  std::string rival_names;
};

// How long timing may take. The sweep cannot afford a row's effort.
enum class Effort : uint8_t { kGlance, kSecondLook, kFull };

struct PeakRates {
  double bytes_per_ms;  // read plus written, by a large copy
  double flops_per_ms;  // of a large matrix product, on CUDA in bfloat16
};

PeakRates measure_peak_rates(at::Device device);

std::string device_name(at::Device device);

// Sets both of libtorch's switches.
void allow_tf32(bool allowed);

// Throws if our result or gradients differ from the reference's in float32. With TF32 on, they may
// differ by three times as much as the reference's own do in TF32.
void check_against_rival(const Contest& contest);

Measurement measure(const Contest& contest, at::Device device, const PeakRates& peak,
                    bool with_rivals);

Comparison compare_times(const Contest& contest, at::Device device, bool with_rivals,
                         Effort effort);

}  // namespace offgrid::bench
