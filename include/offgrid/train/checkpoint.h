// All that it takes to go on with a training run, in one safetensors file.
#pragma once

#include <cstdint>
#include <filesystem>

#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include "offgrid/io/safetensors.h"
#include "offgrid/train/data_order.h"
#include "offgrid/train/loss_scaler.h"

namespace offgrid::train {

/// The `format_version` that save_checkpoint writes, and the newest that load_checkpoint reads.
constexpr int64_t kCheckpointVersion = 1;

/// The caller's objects. Only `model` is required. The optimiser is an Adam, AdamW, SGD, RMSprop or
/// Adagrad, or derives from one, and its parameters are the model's.
struct TrainingState {
  torch::nn::Module* model = nullptr;  ///< its parameters and buffers are stored by name
  /// Its state for each parameter, and its learning rates.
  torch::optim::Optimizer* optimizer = nullptr;
  LossScaler* scaler = nullptr;  ///< for training in float16
  DataOrder* order = nullptr;    ///< its samples, batch size and seed
};

/// What a checkpoint holds besides the state of those objects.
struct Progress {
  int64_t step = 0;      ///< the steps done
  io::TensorFile extra;  ///< any tensors and text of the caller's
};

/// Also saves the states of the default generators of the CPU and of the model's GPU. The file
/// appears by rename once it is on the disk, so a failure or a kill leaves an earlier one whole.
/// Call offgrid::synchronize() first.
void save_checkpoint(const std::filesystem::path& path, const TrainingState& state,
                     const Progress& progress);

/// Restores the objects, on whatever devices they are, and the generators of those kinds of device
/// that the file has. The optimiser gets its state by parameter name, and its learning rates; its
/// other options stay. A scaler that the file lacks stays as it is. If the file is damaged, newer
/// than this library or does not fit, this throws `c10::Error` and changes nothing.
Progress load_checkpoint(const std::filesystem::path& path, const TrainingState& state);

/// The same result, without restoring anything.
Progress read_progress(const std::filesystem::path& path);

}  // namespace offgrid::train
