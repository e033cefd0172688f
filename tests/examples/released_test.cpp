// Weights and checkpoints that offgrid 0.1.0 wrote, each after one epoch on the CPU.
#include <csignal>

#include "offgrid/train/checkpoint.h"

#include "examples/trainer_test.h"

namespace offgrid::test {
namespace {

namespace fs = std::filesystem;

class Released : public TrainerTest {
 protected:
  using TrainerTest::TrainerTest;

  // `contradiction` is an option with another value than the run had.
  void check(const std::string& sample, const std::string& score,
             const std::string& contradiction) const {
    const fs::path source = fs::path(OFFGRID_SOURCE_DIR) / "tests/data/format-1" / sample;
    fs::copy(source, folder.path() / "old");
    const auto recorded = nlohmann::json::parse(text_of("old/result.json"));
    const auto scores = [&](const nlohmann::json& result) {
      const nlohmann::json& value = result.at(score);
      return at::tensor(value.is_array() ? value.get<std::vector<double>>()
                                         : std::vector{value.get<double>()});
    };
    // A GPU rounds to TF32, and may settle a near tie the other way.
    const double tolerance = device().is_cuda() ? 0.01 : 1e-5;

    // Without options: they come from the model, also for the checkpoint beside it.
    for (const std::string file : {"--weights old/model.safetensors ", "--resume old "}) {
      EXPECT_TRUE(
          close(scores(result_of(file + "--amp off --epochs 0")), scores(recorded), 0, tolerance));
      expect_failure(file + contradiction, "but the command has " + contradiction);
    }
    expect_failure("--resume old --seed 1", "was trained with --seed 0");

    // The checkpoint alone, with the options that it was trained with, for a few more steps.
    fs::remove(folder.path() / "old/model.safetensors");
    const std::string options = text_of("old/options");
    Process trainer(
        folder.path(), "more",
        command(options.substr(0, options.find('\n')) + " --resume --out old --epochs 100000"));
    ASSERT_TRUE(eventually([&] { return has("old/metrics.csv"); })) << trainer.errors();
    trainer.send(SIGTERM);
    ASSERT_EQ(trainer.wait(), 128 + SIGTERM) << trainer.errors();
    const train::Progress after =
        train::read_progress(folder.path() / "old/checkpoint.safetensors");
    EXPECT_GT(after.step, train::read_progress(source / "checkpoint.safetensors").step);
    EXPECT_EQ(nlohmann::json::parse(after.extra.metadata.at("history")).at("epochs")[0][0][1],
              recorded.at("train_loss"));
  }
};

class ReleasedGraph : public Released {
 protected:
  ReleasedGraph() : Released("train_graph") {}
};
OFFGRID_ON_EACH_DEVICE(ReleasedGraph);

TEST_P(ReleasedGraph, ScoresAndResumes) { check("train_graph", "test_accuracy", "--pool max"); }

class ReleasedSphere : public Released {
 protected:
  ReleasedSphere() : Released("train_sphere") {}
};
OFFGRID_ON_EACH_DEVICE(ReleasedSphere);

TEST_P(ReleasedSphere, ScoresAndResumes) { check("train_sphere", "test_rmse", "--width 8"); }

class ReleasedText : public Released {
 protected:
  ReleasedText() : Released("train_text") {}
};
OFFGRID_ON_EACH_DEVICE(ReleasedText);

TEST_P(ReleasedText, ScoresAndResumesWithMra) {
  check("train_text", "test_accuracy", "--attention dense");
}

TEST_P(ReleasedText, ScoresAndResumesWithAWindow) {
  check("train_text.window", "test_accuracy", "--attention mra");
}

}  // namespace
}  // namespace offgrid::test
