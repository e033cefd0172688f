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

// --split, for a trainer that can divide these parts of a sample.
void add_split_option(cxxopts::Options& options, const std::string& parts);

// Whether the command has --epochs 0.
bool only_tests(const cxxopts::ParseResult& arguments);

// For a value of --amp.
std::optional<c10::ScalarType> amp_dtype(const std::string& name);

// Those that say where and how this process runs, and so are in no file. The others are the
// Configuration's.
struct RunOptions {
  explicit RunOptions(const cxxopts::ParseResult& arguments);

  std::optional<train::Rendezvous> rendezvous;
  c10::Device device;
  c10::Device message_device;
  std::optional<int64_t> split;  // the processes to a sample
  std::filesystem::path out;
  std::optional<std::filesystem::path> resume;  // empty for the checkpoint in `out`
  std::optional<std::filesystem::path> weights;
  std::chrono::duration<double> checkpoint_interval;
  std::chrono::milliseconds timeout;
  bool captures;
};

}  // namespace offgrid::examples
