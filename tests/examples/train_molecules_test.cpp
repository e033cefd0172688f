#include "offgrid/io/extxyz.h"

#include "examples/trainer_test.h"

namespace offgrid::test {
namespace {

class TrainMolecules : public TrainerTest {
 protected:
  TrainMolecules() : TrainerTest("train_molecules") {}

  // Two or three atoms that springs hold together, of which the second may lie in another cell.
  static io::XyzFrame springs(int64_t atoms, bool is_periodic) {
    const Tensor pos =
        at::eye(3, at::kDouble).slice(0, 0, atoms) + 0.1 * at::randn({atoms, 3}, at::kDouble);
    const Tensor leaf = pos.clone().requires_grad_();
    const Tensor energy = (at::pdist(leaf) - 1.4).square().sum() - 100 * atoms;
    pos[1] += is_periodic ? 9 : 0;
    return {.z = at::tensor({8L, 1L, 1L}).slice(0, 0, atoms),
            .pos = pos,
            .cell = (is_periodic ? 9 : 0) * at::eye(3),
            .energy = energy,
            .forces = -gradient(energy, leaf)};
  }

  void write_frames(const std::string& name, int count) const {
    std::vector<io::XyzFrame> frames(count);
    for (int i = 0; i < count; ++i) {
      frames[i] = springs(i % 4 == 0 ? 2 : 3, i % 2 == 0);
    }
    std::filesystem::create_directories(folder.path() / "data");
    io::write_extxyz(folder.path() / "data" / name, frames);
  }

  void SetUp() override {
    TrainerTest::SetUp();
    write_frames("train.xyz", 40);
    write_frames("test_a.xyz", 10);
    io::write_extxyz(folder.path() / "start.xyz", {springs(3, true)});
  }
};

TEST_P(TrainMolecules, LearnForcesAndThenConserveEnergy) {
  const std::string options =
      "--data data --hidden 16 --layers 1 --basis 8 --cutoff 3 --lr 0.02 --model ";
  for (const std::string model : {"painn", "schnet"}) {
    SCOPED_TRACE(model);
    const nlohmann::json result = result_of(c10::str(options, model, " --epochs 60 --out ", model));
    EXPECT_LT(result.at("test_force_mae"), 0.05);  // guessing 0 gives 0.2
    EXPECT_LT(result.at("test_energy_mae"), 0.05);
    EXPECT_TRUE(text_of(model + "/forces.svg").ends_with("</svg>\n"));
    const std::string weights = c10::str("--weights ", model, "/model.safetensors ");
    EXPECT_NEAR(result_of(weights + "--data data --epochs 0").at("test_force_rmse"),
                result.at("test_force_rmse"), 1e-6);

    const nlohmann::json moved =
        result_of(weights + "--md start.xyz --steps 50 --timestep 0.2 --out md");
    EXPECT_LT(moved.at("energy_drift_per_atom"), 1e-4);
    const auto frames = io::read_extxyz(folder.path() / moved.at("trajectory").get<std::string>());
    ASSERT_EQ(frames.size(), 4);
    EXPECT_TRUE(holds(frames.back().info.at("time_fs"), {10}));
    EXPECT_GT((frames.back().pos - frames.front().pos).abs().max().item<double>(), 0.01);
  }
  EXPECT_TRUE(has("md/trajectory.csv") && has("md/trajectory_2.xyz"));
}

// Hot atoms in a small cell, whose pairs come and go.
TEST_P(TrainMolecules, GrowTheirListWithoutChangingTheTrajectory) {
  succeed("--data data --hidden 8 --layers 1 --cutoff 2 --epochs 1 --out run");
  const Tensor steps = 2.05 * at::arange(2, at::kDouble);
  io::write_extxyz(folder.path() / "gas.xyz", {{.z = at::ones({8}, at::kLong),
                                                .pos = at::cartesian_prod({steps, steps, steps}),
                                                .cell = 4.1 * at::eye(3)}});
  const std::string options =
      "--weights run/model.safetensors --md gas.xyz --steps 40 --every 2 --timestep 0.1 ";
  EXPECT_EQ(result_of(options + "--capacity 999 --out roomy").at("overflows"), 0);
  EXPECT_GT(result_of(options + "--capacity 1 --out tight").at("overflows"), 0);
  EXPECT_EQ(text_of("tight/trajectory.xyz"), text_of("roomy/trajectory.xyz"));
}

TEST_P(TrainMolecules, TrainOnGeneratedClustersAndResume) {
  const std::string options = "--hidden 8 --layers 1 --batch-size 50 --deterministic --out run ";
  EXPECT_EQ(result_of(options + "--epochs 1").at("data"), "generated");
  EXPECT_EQ(result_of(options + "--epochs 2 --resume").at("epochs"), 2);
  EXPECT_TRUE(said("resuming"));
  expect_failure("--weights run/model.safetensors --md start.xyz",
                 "has H, an element that the model was not trained on");
}

TEST_P(TrainMolecules, NameTheFrameThatIsWrong) {
  expect_failure("--data data --forces-key force", "no column 'force'");
  expect_failure("--md start.xyz", "--md needs --weights");
  expect_failure("--steps 5", "--steps is for --md");
  const io::XyzFrame frame = springs(3, false);
  frame.pos[2] = frame.pos[0];
  io::write_extxyz(folder.path() / "data/train_2.xyz", {springs(2, false), frame});
  expect_failure("--data data", "train_2.xyz, frame 2");
  EXPECT_TRUE(said("atoms 0 and 2 are at the same place"));
}

TEST_P(TrainMolecules, ReachThePublishedErrorWithPretrainedWeights) {
  const std::string data = environment("OFFGRID_DATA_DIR");
  if (data.empty()) {
    GTEST_SKIP() << "set OFFGRID_DATA_DIR to a folder with ethanol and painn_ethanol";
  }
  const nlohmann::json result = result_of(
      c10::str("--data '", data, "/ethanol' --weights '", data,
               "/painn_ethanol/model.safetensors' --energy-scale 0.0433641039 --epochs 0"));
  EXPECT_NEAR(result.at("test_force_mae"), 6.65e-3, 1e-5);
}

OFFGRID_ON_EACH_DEVICE(TrainMolecules);

}  // namespace
}  // namespace offgrid::test
