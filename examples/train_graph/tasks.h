// What train_graph can do. Each prints one line of JSON.
#pragma once

#include <cstdint>
#include <string>

#include "offgrid/io/node_dataset.h"

#include "common/trainer.h"
#include "train_graph/graphs.h"

namespace offgrid::examples {

struct GraphSettings {
  std::string model;  // gcn, sage, gat or gin
  int64_t layers;
  int64_t hidden;
  int64_t epochs;
  int64_t runs;
  double learning_rate;
};

struct WholeGraphSettings {
  std::string pool;
  int64_t batch_size;
  int64_t folds;
};

// Classifies them, or regresses on their targets.
void learn_graphs(Trainer& trainer, GraphSet set, const GraphSettings& settings,
                  const WholeGraphSettings& whole);

void classify_nodes(Trainer& trainer, io::NodeDataset data, const GraphSettings& settings,
                    bool directed);

// The means of the results' "train_SCORE" and "test_SCORE", and the second's deviation and values.
nlohmann::ordered_json summarise(const std::vector<nlohmann::json>& results,
                                 const std::string& score, const std::string& plural);

}  // namespace offgrid::examples
