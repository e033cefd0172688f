// The options that every trainer takes.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include <c10/core/ScalarType.h>

#include "offgrid/train/data_parallel.h"

#include "common/command_line.h"

namespace offgrid::examples {

void add_run_options(cxxopts::Options& options, const std::string& default_out);

struct RunOptions {
  // `amp_on_gpu` is the default of --amp there.
  explicit RunOptions(const cxxopts::ParseResult& arguments, const std::string& amp_on_gpu = "off");

  [[nodiscard]] std::filesystem::path checkpoint() const { return out / "checkpoint.safetensors"; }

  std::optional<train::Rendezvous> rendezvous;
  c10::Device device;
  int64_t seed;
  std::string amp;
  std::optional<c10::ScalarType> amp_dtype;
  std::filesystem::path out;
  std::optional<std::filesystem::path> resume;  // a checkpoint that exists
  std::optional<std::filesystem::path> weights;
  std::chrono::duration<double> checkpoint_interval;
  std::chrono::milliseconds timeout;
  bool deterministic;
  bool captures;
};

}  // namespace offgrid::examples
