#include "offgrid/nn/shared_statistics.h"

#include <string>
#include <vector>

namespace offgrid::nn {
namespace {

// The buffer gives away a BatchNorm of the user's own type.
bool has_batch_statistics(const torch::nn::Module& module) {
  return module.as<torch::nn::BatchNorm1d>() != nullptr ||
         module.as<torch::nn::BatchNorm2d>() != nullptr ||
         module.as<torch::nn::BatchNorm3d>() != nullptr ||
         module.named_buffers(/*recurse=*/false).contains("running_mean");
}

// NOLINTNEXTLINE(misc-no-recursion): once for each level of the model.
void find_sharers(torch::nn::Module& module, const std::string& path, bool is_answered_for,
                  std::vector<SharesStatistics*>& found) {
  auto* const sharer = dynamic_cast<SharesStatistics*>(&module);
  if (sharer != nullptr) {
    found.push_back(sharer);
  }
  TORCH_CHECK(sharer != nullptr || is_answered_for || !has_batch_statistics(module),
              "share_batch_statistics: ", path.empty() ? "the model" : "'" + path + "'", " is a ",
              module.name(),
              ", whose statistics would stay each process's own. In place of a "
              "torch::nn::BatchNorm use offgrid::nn::SyncBatchNorm, which has the same options and "
              "state. A layer of your own can derive from offgrid::nn::SharesStatistics");
  for (const auto& child : module.named_children()) {
    find_sharers(*child.value(), path.empty() ? child.key() : path + "." + child.key(),
                 sharer != nullptr, found);
  }
}

}  // namespace

void share_batch_statistics(torch::nn::Module& model, const ops::ProcessSum& sum) {
  std::vector<SharesStatistics*> sharers;
  find_sharers(model, "", /*is_answered_for=*/false, sharers);
  for (SharesStatistics* sharer : sharers) {
    sharer->process_sum = sum;
  }
}

}  // namespace offgrid::nn
