// Makes a model normalise by the statistics of all processes' batches together.
#pragma once

#include <torch/nn/module.h>

#include "offgrid/nn/batch_norm.h"
#include "offgrid/train/collectives.h"

namespace offgrid::nn {

/// Gives `sum` to every module in `model` that derives from SharesStatistics, as all of offgrid's
/// with batch statistics do. An empty `sum` makes them local again. No parameter or buffer changes,
/// and a clone keeps the sum. Throws, and changes nothing, if the model has a torch::nn::BatchNorm
/// that would stay local.
void share_batch_statistics(torch::nn::Module& model, const ops::ProcessSum& sum);

/// The same over the members of `group`, which needs the target offgrid::train. In training, each
/// must then run every forward and backward pass, even on an empty share. Eval mode sends nothing.
///
///     share_batch_statistics(*model, group);
///     ..
///     world.backward(own_mean_loss, model->parameters(), own_samples / batch_size);
inline void share_batch_statistics(torch::nn::Module& model, const train::ProcessGroup& group) {
  const ops::ProcessSum sum = [group](const at::Tensor& x) { return train::all_reduce(x, group); };
  share_batch_statistics(model, group.communicator() != nullptr ? sum : ops::ProcessSum());
}

}  // namespace offgrid::nn
