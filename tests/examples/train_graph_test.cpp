#include <algorithm>
#include <cstdlib>
#include <set>

#include "offgrid/io/npy.h"

#include "examples/trainer_test.h"
#include "train_graph/classifier.h"
#include "train_graph/padded_batches.h"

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
  EXPECT_TRUE(holds(batch.graphs.x, {1, 0, 1, 0, 1, 0, 0, 1}));
  EXPECT_TRUE(holds(batch.graphs.edge_index, {0, 3, 1, 2}));
  EXPECT_TRUE(holds(batch.graphs.indptr, {0, 2, 4}));
  EXPECT_TRUE(holds(batch.labels, {0, 1}));
}

TEST(GraphFeatures, TakeTheChannelsOfAnotherSet) {
  const auto longs = [](const std::vector<int64_t>& values) { return at::tensor(values); };
  examples::GraphSet set = examples::graphs_of({.edge_index = longs({0, 1}).view({2, 1}),
                                                .graph_of_node = longs({0, 0}),
                                                .graph_labels = longs({0}),
                                                .node_labels = longs({8, 9}).view({2, 1}),
                                                .node_attributes = at::full({2, 1}, 0.5)});
  EXPECT_EQ(examples::use_node_labels(set, {{3, 5, 8}}), std::vector<int64_t>{9});
  EXPECT_TRUE(holds(set.graphs[0].features, {0, 0, 1, 0.5, 0, 0, 0, 0.5}));
}

using PaddedGraphs = DeviceTest;

// The logits, every gradient and every buffer after one training step.
std::vector<at::Tensor> after_a_step(const examples::ClassifierOptions& options,
                                     const examples::GraphSet& set, const examples::Batch& batch) {
  at::manual_seed(0);
  examples::GraphClassifier model(options, set, std::vector<int64_t>{0});
  model.to(batch.labels.device());
  std::vector<at::Tensor> results{model.forward(batch)};
  at::cross_entropy_loss(results[0], batch.labels).backward();
  for (const at::Tensor& parameter : model.parameters()) {
    results.push_back(parameter.grad());
  }
  std::ranges::copy(model.buffers(), std::back_inserter(results));
  return results;
}

TEST_P(PaddedGraphs, TrainAsUnpaddedOnesDo) {
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed): tests repeat
  examples::GraphSet set = examples::generate_graphs(random);
  set.graphs.resize(5);
  const examples::PaddedBatches batches(set, 5, device());
  // The second batch leaves no room for spare edges.
  for (const std::vector<int64_t>& members : {std::vector<int64_t>{3, 1}, {4, 0, 2, 1, 3}}) {
    for (const auto& [model, pool] :
         {std::pair("gin", "sum"), {"gcn", "max"}, {"sage", "mean"}, {"gat", "sum"}}) {
      const examples::ClassifierOptions options{model, 2, 8, pool};
      const auto padded =
          after_a_step(options, set, batches.join(at::tensor(members).to(device())));
      const auto plain = after_a_step(options, set, examples::join(set, members, device()));
      for (size_t i = 0; i < plain.size(); ++i) {
        EXPECT_TRUE(at::allclose(padded.at(i), plain[i], 1e-4, 1e-5)) << model << ", tensor " << i;
      }
    }
  }
}

OFFGRID_ON_EACH_DEVICE(PaddedGraphs);

class TrainGraph : public TrainerTest {
 protected:
  TrainGraph() : TrainerTest("train_graph") {}
};

TEST_P(TrainGraph, LearnsGeneratedGraphsAndSavesTheModel) {
  ASSERT_EQ(run("--epochs 8 --hidden 32 --out result"), 0) << text_of("run.err");
  EXPECT_GT(nlohmann::json::parse(text_of("run.out")).at("test_accuracy"), 0.6);  // chance is 1/3
  const io::TensorFile model = io::read_safetensors(folder.path() / "result/model.safetensors");
  EXPECT_EQ(model.tensors.at("convs.0.nn.0.weight").sizes(), at::IntArrayRef({32, 4}));
  EXPECT_NE(text_of("result/loss.svg").find("<polyline"), std::string::npos);
}

TEST_P(TrainGraph, ClassifiesGraphsWithEachLayer) {
  for (const std::string model : {"gcn", "sage", "gat"}) {
    ASSERT_EQ(run("--epochs 3 --hidden 16 --layers 2 --model " + model), 0) << text_of("run.err");
    EXPECT_EQ(
        io::read_safetensors(folder.path() / "runs/graph/model.safetensors").metadata["model"],
        model);
  }
}

// A node's own features give its class two times in three; its neighbours share that class.
TEST_P(TrainGraph, ClassifiesNodesFromTheirNeighbours) {
  constexpr int64_t kNodes = 400;
  at::manual_seed(0);
  const Tensor labels = at::arange(kNodes) % 2;
  std::string edges;
  for (const Tensor& pair : at::randint(kNodes / 2, {3000, 3}, at::kLong).unbind()) {
    const int64_t side = pair[2].item<int64_t>() % 2;
    edges +=
        c10::str(2 * pair[0].item<int64_t>() + side, " ", 2 * pair[1].item<int64_t>() + side, "\n");
  }
  folder.write("net/edges.txt", edges);
  io::write_npy(folder.path() / "net/labels.npy", labels);
  io::write_npy(folder.path() / "net/features.npy",
                at::randn({kNodes, 4}) + 0.5 * labels.unsqueeze(1));
  for (const std::string model : {"gcn", "sage", "gat", "gin"}) {
    ASSERT_EQ(run("--data net --runs 2 --epochs 60 --model " + model), 0) << text_of("run.err");
    const auto metrics = nlohmann::json::parse(text_of("run.out"));
    EXPECT_GT(metrics.at("test_accuracy"), 0.85) << model;
    EXPECT_EQ(metrics.at("test_accuracies").size(), 2);
  }
  folder.write("net/edges.txt", "0 1\n1 400\n");
  expect_failure("--data net", "edges.txt, line 2: node 400 does not exist");
}

TEST_P(TrainGraph, KeepsTheSplitAndTheScalingOfNodes) {
  constexpr int64_t kNodes = 200;
  at::manual_seed(0);
  const Tensor labels = at::arange(kNodes) % 2;
  const Tensor features = at::randn({kNodes, 1}) + 3 * labels.unsqueeze(1);
  folder.write("net/edges.txt", "0 2 1082040961\n1 3 1082155839\n");
  io::write_npy(folder.path() / "net/labels.npy", labels);
  io::write_npy(folder.path() / "net/features.npy", features);
  expect_failure("--data net", "--edge-weights no");
  const nlohmann::json trained = result_of("--data net --edge-weights no --epochs 30 --out first");
  EXPECT_GT(trained.at("test_accuracy"), 0.8);

  const std::string test = "--data net --weights first/model.safetensors --epochs 0 ";
  const nlohmann::json again = result_of(test + "--seed 5");
  EXPECT_EQ(again.at("train_accuracy"), trained.at("train_accuracy"));
  EXPECT_EQ(again.at("test_accuracy"), trained.at("test_accuracy"));
  expect_failure(test + "--directed", "was trained with no --directed");

  succeed("--data net --resume --out first --epochs 31 --lr 0.125");
  EXPECT_NE(text_of("first/metrics.csv").find("1,31,0.125,"), std::string::npos);

  // To the trained scaling, every node now looks like class 1.
  io::write_npy(folder.path() / "net/features.npy", features + 100);
  EXPECT_LT(result_of(test).at("train_accuracy"), 0.6);
}

TEST_P(TrainGraph, CountsCitationsOfAbsentPapers) {
  folder.write("papers/c.content", "a 1 0 X\nb 0 1 Y\nc 1 0 X\nd 0 1 Y\ne 1 1 X\n");
  folder.write("papers/c.cites", "a b\nghost a\n");
  const nlohmann::json result = result_of("--data papers --epochs 1 --directed");
  EXPECT_EQ(result.at("dropped_edges"), 1);
  EXPECT_EQ(result.at("edges"), 1);
}

TEST_P(TrainGraph, TestsWeightsOnlyOnTheGraphsThatTheyHeldOut) {
  const nlohmann::json trained =
      result_of("--epochs 1 --hidden 8 --layers 1 --batch-size 200 --folds 3 --seed 2 --out first");
  const std::string test = "--weights first/model.safetensors --epochs 0 ";
  for (const char* more : {"", "--folds 3"}) {
    EXPECT_EQ(result_of(test + more).at("test_accuracies"),
              nlohmann::json::array({trained.at("test_accuracies").at(2)}));
  }
  expect_failure(test + "--folds 5", "was trained with --folds 3");
  EXPECT_EQ(result_of(test + "--folds 5 --seed 3").at("test_accuracies").size(), 5);  // new graphs
}

TEST_P(TrainGraph, RegressesOnGraphAttributes) {
  folder.write("two/R_A.txt", "1, 2\n2, 1\n3, 4\n4, 3\n");
  folder.write("two/R_graph_indicator.txt", "1\n1\n2\n2\n");
  folder.write("two/R_graph_attributes.txt", "0.25\n-1.5\n");
  // The graphs are alike, so the one that is tested gets the other's target.
  EXPECT_NEAR(result_of("--data two --model sage").at("test_mae"), 1.75, 0.05);

  // Paths, whose targets follow from their lengths. Guessing the mean is off by 200 and by 0.2.
  std::string edges;
  std::string indicator;
  std::string targets;
  for (int graph = 1, node = 1; graph <= 160; ++graph) {
    const int length = 2 + graph % 8;
    for (int i = 0; i < length; ++i, ++node) {
      indicator += c10::str(graph, "\n");
      edges += i > 0 ? c10::str(node - 1, ", ", node, "\n", node, ", ", node - 1, "\n") : "";
    }
    targets += c10::str(5000 + 100 * length, ", ", -0.1 * length, "\n");
  }
  folder.write("paths/P_A.txt", edges);
  folder.write("paths/P_graph_indicator.txt", indicator);
  folder.write("paths/P_graph_attributes.txt", targets);
  const nlohmann::json result =
      result_of("--data paths --model sage --layers 1 --hidden 16 --lr 0.02 --out paths");
  const std::vector<double> errors = result.at("test_mae_by_target");
  EXPECT_LT(errors.at(0), 40);
  EXPECT_LT(errors.at(1), 0.04);
  EXPECT_NEAR(result.at("test_mae"), (errors[0] + errors[1]) / 2, 1e-9);
  folder.write("two/R_graph_labels.txt", "0\n1\n");
  expect_failure("--data two --weights paths/model.safetensors", "task = graph regression");
}

TEST_P(TrainGraph, ExplainsBadOptions) {
  for (const auto& [options, cause] : {std::pair{"--epochs ten", "--epochs must be a whole number"},
                                       {"--folds 5000", "only 1200 graphs"},
                                       {"--data nowhere", "nowhere: cannot be read"},
                                       {"--model mlp", "--model must be gcn, sage, gat or gin"},
                                       {"stray", "unexpected argument 'stray'"}}) {
    EXPECT_EQ(run(options), 1);
    EXPECT_NE(text_of("run.err").find(cause), std::string::npos) << text_of("run.err");
  }
}

OFFGRID_ON_EACH_DEVICE(TrainGraph);

}  // namespace
}  // namespace offgrid::test
