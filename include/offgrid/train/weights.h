// A model's parameters and buffers by name, in safetensors files that Python reads and writes too.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include <torch/nn/module.h>

#include "offgrid/io/safetensors.h"

namespace offgrid::train {

/// By full name, such as "layers.0.weight", as in Python's state dicts.
using NamedTensors = std::map<std::string, at::Tensor>;

/// The parameters and buffers, detached. They share memory with the model.
NamedTensors state_dict(const torch::nn::Module& model);

/// Each parameter once, as in Python. `Module::parameters()` lists a tied weight under each of its
/// names, so libtorch's own optimisers would step it twice, and its clipping would count it twice.
std::vector<at::Tensor> unique_parameters(const torch::nn::Module& model);

/// A failure leaves an earlier file at `path` whole. Call offgrid::synchronize() first, so that
/// weights which a kernel computed from bad data are never saved.
void save_weights(const torch::nn::Module& model, const std::filesystem::path& path,
                  std::map<std::string, std::string> metadata = {});

/// How stored names are matched with the model's.
struct LoadOptions {
  /// A missing or unexpected name is an error. A wrong shape or dtype always is, and so is a
  /// load in which no name matches.
  bool strict = true;
  /// {from, to}: a stored name that starts with `from` starts with `to` instead. The first match
  /// applies.
  std::vector<std::pair<std::string, std::string>> rename;
  /// Stored names that start with any of these are left out, before any renaming.
  std::vector<std::string> skip;
  /// Loads one part of a larger model: only stored names that start with this count, and they lose
  /// it before any renaming.
  std::string prefix;
};

/// The names that found no partner. Both lists are empty after a strict load.
struct LoadReport {
  std::vector<std::string> missing;     ///< the model's, which keep their values
  std::vector<std::string> unexpected;  ///< stored ones, after renaming
};

/// Copies into the model's own tensors, which keep their device and dtype. If anything does not
/// fit, this throws one `c10::Error` that lists the names, and the model is untouched.
///
/// Floats of 16 bits or more fit each other unless they overflow, and integers unless they change.
/// The two kinds mix only in integer buffers that `Module::to(dtype)` has cast. A tied weight needs
/// only one of its names, and different values under two of them are an error.
LoadReport load_state_dict(torch::nn::Module& model, const NamedTensors& stored,
                           const LoadOptions& options = {});

/// `path` is anything that io::read_safetensors takes, such as the folder of a sharded model.
LoadReport load_weights(torch::nn::Module& model, const std::filesystem::path& path,
                        const LoadOptions& options = {});

}  // namespace offgrid::train
