// The trainers whose models have BatchNorm, in several real processes.

#include "examples/trainer_test.h"

namespace offgrid::test {
namespace {

class SharedBatchTest : public TrainerTest {
 protected:
  using TrainerTest::TrainerTest;

  void SetUp() override { require_gloo(); }

  // Returns the line of JSON. The results are in "many".
  [[nodiscard]] nlohmann::json result_in(int size, const std::string& options) const {
    return result_of_ranks(size, options + " --out many");
  }

  void expect_same_tensors(const std::function<bool(const std::string&)>& counts,
                           double tolerance) const {
    const io::TensorFile many = model_in("many");
    int compared = 0;
    for (const auto& [name, tensor] : model_in("one").tensors) {
      if (counts(name)) {
        ++compared;
        EXPECT_TRUE(close(many.tensors.at(name), tensor, tolerance, tolerance)) << name;
      }
    }
    EXPECT_GT(compared, 0);
  }
};

class SharedGraphBatch : public SharedBatchTest {
 protected:
  SharedGraphBatch() : SharedBatchTest("train_graph") {}
};

// A regression has no dropout. Its 20 steps have four or five graphs, for three processes.
TEST_P(SharedGraphBatch, TrainsAsOneProcessDoes) {
  at::manual_seed(0);
  std::string edges;
  std::string indicator;
  std::string attributes;
  std::string targets;
  for (int graph = 1, node = 1; graph <= 20; ++graph) {
    for (int i = 0; i < 2 + graph % 7; ++i, ++node) {
      indicator += c10::str(graph, "\n");
      attributes += c10::str(at::randn({}).item<float>(), ", ", at::randn({}).item<float>(), "\n");
      edges += i > 0 ? c10::str(node - 1, ", ", node, "\n", node, ", ", node - 1, "\n") : "";
    }
    targets += c10::str(at::randn({}).item<float>(), "\n");
  }
  folder.write("paths/P_A.txt", edges);
  folder.write("paths/P_graph_indicator.txt", indicator);
  folder.write("paths/P_node_attributes.txt", attributes);
  folder.write("paths/P_graph_attributes.txt", targets);
  const std::string options = "--data paths --layers 2 --hidden 8 --batch-size 5 --epochs 5";
  const nlohmann::json one = result_of(options + " --out one");
  EXPECT_NEAR(result_in(3, options).at("train_loss"), one.at("train_loss"), 1e-5);
  // The gradient of a bias before BatchNorm is only rounding, of which Adam makes full steps.
  expect_same_tensors(
      [](const std::string& name) {
        return !name.ends_with("nn.0.bias") && !name.ends_with("running_mean");
      },
      1e-4);
}

INSTANTIATE_TEST_SUITE_P(, SharedGraphBatch, testing::Values(at::kCPU));

class SharedPointBatch : public SharedBatchTest {
 protected:
  SharedPointBatch() : SharedBatchTest("train_points") {}
};

// Dropout comes after the last BatchNorm, so the first step's statistics have no random draw.
TEST_P(SharedPointBatch, HasTheStatisticsOfOneProcess) {
  const std::string options = "--task segment --samples 3 --batch-size 3 --epochs 1";
  succeed(options + " --out one");
  EXPECT_EQ(result_in(2, options).at("processes"), 2);
  expect_same_tensors(
      [](const std::string& name) { return name.find(".running_") != std::string::npos; }, 1e-4);
}

INSTANTIATE_TEST_SUITE_P(, SharedPointBatch, testing::Values(at::kCPU));

}  // namespace
}  // namespace offgrid::test
