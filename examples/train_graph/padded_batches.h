// Batches of one shape, joined on the device, so that a training step can be captured.
#pragma once

#include <cstdint>
#include <vector>

#include "train_graph/graphs.h"

namespace offgrid::examples {

// Keeps a whole set on a device. A batch has room for the largest graphs; what is left over holds
// nodes that lie beyond its indptr, and that have edges only to themselves.
class PaddedBatches {
 public:
  PaddedBatches(const GraphSet& set, int64_t batch_size, at::Device device);

  // True if a padded step of `hidden` channels would take a GPU less time than its launches take
  // the host, and the set is small enough to keep there.
  static bool are_worthwhile(const GraphSet& set, int64_t batch_size, int64_t hidden);

  // `members` is on the device, and has at most `batch_size` entries. `graphs.batch` is left out.
  [[nodiscard]] Batch join(const at::Tensor& members) const;

 private:
  // The nodes, or the edges, of every graph and then of the padding.
  struct Lists {
    at::Tensor starts;
    at::Tensor lengths;
    int64_t room = 0;

    Lists() = default;
    Lists(std::vector<int64_t> graph_lengths, int64_t batch_room, at::Device device);
    // Where each of these lists starts in a batch. The last one is cut to fit.
    [[nodiscard]] at::Tensor indptr(const at::Tensor& chosen) const;
    // Where each entry of that batch comes from.
    [[nodiscard]] at::Tensor sources(const at::Tensor& chosen, const at::Tensor& indptr) const;
  };

  Lists nodes_;
  Lists edges_;
  at::Tensor features_;
  at::Tensor ends_;
  at::Tensor labels_;
  at::Tensor padding_;  // its number among the lists
};

}  // namespace offgrid::examples
