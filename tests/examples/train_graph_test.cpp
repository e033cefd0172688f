#include <algorithm>
#include <cstdlib>
#include <set>

#include <nlohmann/json.hpp>

#include "offgrid/io/safetensors.h"

#include "support/program_test.h"
#include "train_graph/graphs.h"

namespace offgrid::test {
namespace {

TEST(GraphFolds, AreDisjointCompleteAndBalanced) {
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed): tests repeat
  const examples::GraphSet set = examples::generate_graphs(random);
  std::set<int64_t> seen;
  for (const std::vector<int64_t>& fold : examples::stratified_folds(set, 7, random)) {
    for (const int64_t graph : fold) {
      EXPECT_TRUE(seen.insert(graph).second);
    }
    const auto first_class =
        std::ranges::count(fold, 0, [&](int64_t g) { return set.graphs[g].label; });
    EXPECT_LE(std::abs(3 * first_class - std::ssize(fold)), 3);
  }
  EXPECT_EQ(seen.size(), set.graphs.size());
}

TEST(GraphBatches, RenumberInterleavedNodes) {
  const auto longs = [](const std::vector<int64_t>& values) { return at::tensor(values); };
  const examples::GraphSet set =
      examples::graphs_of({.edge_index = longs({2, 1, 0, 3}).view({2, 2}),
                           .graph_of_node = longs({0, 1, 0, 1}),
                           .graph_labels = longs({5, -1}),
                           .node_labels = longs({3, 3, 8, 3}).view({4, 1})});
  const examples::Batch batch = examples::join(set, std::vector<int64_t>{1, 0}, at::kCPU);
  EXPECT_TRUE(holds(batch.features, {1, 0, 1, 0, 1, 0, 0, 1}));
  EXPECT_TRUE(holds(batch.edge_index, {0, 3, 1, 2}));
  EXPECT_TRUE(holds(batch.graph_indptr, {0, 2, 4}));
  EXPECT_TRUE(holds(batch.labels, {0, 1}));
}

class TrainGraph : public ProgramTest {
 protected:
  TrainGraph() : ProgramTest("train_graph") {}
};

TEST_P(TrainGraph, LearnsGeneratedGraphsAndSavesTheModel) {
  ASSERT_EQ(run("--epochs 8 --hidden 32 --out result"), 0) << text_of("stderr");
  EXPECT_GT(nlohmann::json::parse(text_of("stdout")).at("test_accuracy"), 0.6);  // chance is 1/3
  const io::TensorFile model = io::read_safetensors(folder.path() / "result/model.safetensors");
  EXPECT_EQ(model.tensors.at("convs.0.nn.0.weight").sizes(), at::IntArrayRef({32, 4}));
  EXPECT_NE(text_of("result/loss.svg").find("<polyline"), std::string::npos);
}

TEST_P(TrainGraph, ExplainsBadOptions) {
  for (const auto& [options, cause] : {std::pair{"--epochs ten", "--epochs must be a whole number"},
                                       {"--folds 5000", "only 1200 graphs"},
                                       {"--data nowhere", "nowhere: cannot be read"},
                                       {"stray", "unexpected argument 'stray'"}}) {
    EXPECT_EQ(run(options), 1);
    EXPECT_NE(text_of("stderr").find(cause), std::string::npos) << text_of("stderr");
  }
}

OFFGRID_ON_EACH_DEVICE(TrainGraph);

}  // namespace
}  // namespace offgrid::test
