// The trainers' shared loop: stopping, resuming, and several processes.
#include <csignal>
#include <random>
#include <thread>

#include "offgrid/io/npy.h"
#include "offgrid/io/point_cloud.h"

#include "examples/trainer_test.h"

namespace offgrid::test {
namespace {

namespace fs = std::filesystem;

class LoopTest : public TrainerTest {
 protected:
  using TrainerTest::TrainerTest;

  void expect_same_model(const char* actual, const char* expected, double tolerance) const {
    const io::TensorFile ours = io::read_safetensors(folder.path() / actual / "model.safetensors");
    for (const auto& [name, tensor] :
         io::read_safetensors(folder.path() / expected / "model.safetensors").tensors) {
      EXPECT_TRUE(close(ours.tensors.at(name), tensor, 0, tolerance)) << name;
    }
  }

  // Waits until the checkpoint in `out` is written once more.
  [[nodiscard]] bool saves(const char* out) const {
    const auto written = [&] {
      std::error_code absent;
      return fs::last_write_time(folder.path() / out / "checkpoint.safetensors", absent);
    };
    return eventually([&, before = written()] { return written() != before; });
  }

  // It saves after every step, so that many kills land in a write.
  void expect_same_after_kills(const std::string& options, int kills) const {
    succeed(options + "--out whole");
    std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): tests repeat
    const std::string killed = options + "--out killed --resume";
    for (int kill = 0; kill < kills; ++kill) {
      Process trainer(folder.path(), "part", command(killed + " --checkpoint-every 1e-9"));
      ASSERT_TRUE(saves("killed")) << trainer.errors();
      std::this_thread::sleep_for(std::chrono::microseconds(random() % 30'000));
      trainer.send(SIGKILL);
      ASSERT_EQ(trainer.wait(), 128 + SIGKILL) << trainer.errors();
    }
    succeed(killed);
    EXPECT_TRUE(said("resuming from"));
    EXPECT_TRUE(text_of("killed/model.safetensors") == text_of("whole/model.safetensors"));
  }
};

class Resume : public LoopTest {
 protected:
  Resume() : LoopTest("train_graph") {}

  // With BatchNorm, dropout and two folds.
  const std::string options =
      "--deterministic --epochs 4 --hidden 16 --layers 2 --folds 2 --batch-size 12 ";
};

TEST_P(Resume, AfterEachSignalGivesTheSameBits) {
  ASSERT_EQ(run(options + "--out whole"), 0) << text_of("run.err");
  const auto expected = nlohmann::json::parse(text_of("run.out"));
  for (const int signal : {SIGINT, SIGTERM}) {
    fs::remove(folder.path() / "parts/metrics.csv");
    Process trainer(folder.path(), "part", command(options + "--out parts --resume"));
    ASSERT_TRUE(eventually([&] { return has("parts/metrics.csv"); }));
    trainer.send(signal);
    ASSERT_EQ(trainer.wait(), 128 + signal) << trainer.errors();
    EXPECT_NE(trainer.errors().find("go on with --resume"), std::string::npos);
    EXPECT_FALSE(has("parts/model.safetensors"));
  }
  ASSERT_EQ(run("--out rest --resume parts"), 0) << text_of("run.err");
  EXPECT_NE(text_of("run.err").find("resuming from"), std::string::npos);
  expect_same_model("rest", "whole", 0);
  const auto actual = nlohmann::json::parse(text_of("run.out"));
  EXPECT_EQ(actual.at("test_accuracies"), expected.at("test_accuracies"));
  EXPECT_EQ(actual.at("train_loss"), expected.at("train_loss"));
  EXPECT_EQ(std::ranges::count(text_of("rest/metrics.csv"), '\n'), 9);
}

TEST_P(Resume, AfterTwentyKillsGivesTheSameBits) {
  expect_same_after_kills(options, 20);
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path() / "killed"), {}), 4);
}

TEST_P(Resume, KeepsWhatItCannotUseAndSaysWhy) {
  const std::string brief = "--epochs 1 --hidden 8 --layers 1 --batch-size 200 --out first ";
  ASSERT_EQ(run(brief + "--amp fp16"), 0) << text_of("run.err");
  const auto trained = nlohmann::json::parse(text_of("run.out"));
  const std::string checkpoint = text_of("first/checkpoint.safetensors");
  folder.write("cut", checkpoint.substr(0, checkpoint.size() - 9));
  expect_failure(brief + "--resume cut", "cut: is truncated");
  expect_failure(brief + "--resume gone", "gone does not exist");
  expect_failure(brief + "--resume --seed 4", "was trained with --seed 0");
  expect_failure(brief + "--resume --model gcn", "was trained with --model gin");
  expect_failure(brief + "--weights first/model.safetensors --hidden 9",
                 "was trained with --hidden 8");
  expect_failure(brief + "--resume --batch-size 100", "was trained with --batch-size 200");
  expect_failure(brief + "--resume --folds 2", "was trained with --folds 1");
  expect_failure(brief + "--weights first/checkpoint.safetensors", "pass it to --resume");
  fs::copy(folder.path() / "first/model.safetensors", folder.path() / "copy");
  expect_failure(brief + "--resume --weights copy", "did not start from --weights copy");
  expect_failure(brief + "--amp fp8", "--amp must be off, bf16 or fp16");
  EXPECT_EQ(text_of("first/checkpoint.safetensors"), checkpoint);

  ASSERT_EQ(run(brief + "--amp fp16 --epochs 0 --weights first/model.safetensors"), 0)
      << text_of("run.err");
  EXPECT_EQ(nlohmann::json::parse(text_of("run.out")).at("test_accuracy"),
            trained.at("test_accuracy"));
  EXPECT_EQ(text_of("first/checkpoint.safetensors"), checkpoint);
}

OFFGRID_ON_EACH_DEVICE(Resume);

struct KilledMolecules : LoopTest {
  KilledMolecules() : LoopTest("train_molecules") {}
};

TEST_P(KilledMolecules, ResumeToTheSameFile) {
  expect_same_after_kills("--deterministic --hidden 8 --layers 1 --batch-size 20 --epochs 2 ", 2);
}

OFFGRID_ON_EACH_DEVICE(KilledMolecules);

struct KilledPoints : LoopTest {
  KilledPoints() : LoopTest("train_points") {}
};

// Its crops and their augmentation are random.
TEST_P(KilledPoints, ResumeToTheSameFile) {
  at::manual_seed(0);
  for (const char* part : {"train", "test"}) {
    fs::create_directories(folder.path() / "data" / part);
    const Tensor xyz = at::rand({300, 3}) * at::tensor({60.0F, 4.0F, 4.0F});
    io::write_ply(folder.path() / "data" / part / "a.ply", xyz, std::nullopt,
                  xyz.select(1, 2).gt(2).to(at::kInt));
  }
  expect_same_after_kills(
      "--deterministic --task segment --data data --voxel-size 1 --epochs 3 --samples 8 "
      "--batch-size 2 --votes 1 ",
      2);
}

OFFGRID_ON_EACH_DEVICE(KilledPoints);

struct KilledSphere : LoopTest {
  KilledSphere() : LoopTest("train_sphere") {}
};

// An ensemble draws noise in each step.
TEST_P(KilledSphere, ResumeToTheSameFile) {
  at::manual_seed(0);
  io::write_npy(folder.path() / "fields.npy", at::randn({40, 1, 12, 24}).cumsum(0));
  expect_same_after_kills(
      "--deterministic --data fields.npy --model fcn3 --layers 2 --width 4 --ensemble 2 --rollout "
      "2 "
      "--lead 1 --epochs 4 ",
      2);
}

OFFGRID_ON_EACH_DEVICE(KilledSphere);

class CapturedResume : public LoopTest {
 protected:
  CapturedResume() : LoopTest("train_text") {}
};

TEST_P(CapturedResume, GivesTheSameBits) {
  const std::string options =
      "--deterministic --length 128 --hidden 64 --layers 1 --epochs 1 --batch-size 4 ";
  ASSERT_EQ(run(options + "--out whole"), 0) << text_of("run.err");
  Process trainer(folder.path(), "part", command(options + "--out parts --checkpoint-every 1e-9"));
  ASSERT_TRUE(saves("parts") && saves("parts") && saves("parts"));
  trainer.send(SIGTERM);
  ASSERT_EQ(trainer.wait(), 128 + SIGTERM) << trainer.errors();
  ASSERT_EQ(run(options + "--out parts --resume"), 0) << text_of("run.err");
  expect_same_model("parts", "whole", 0);
}

TEST_P(CapturedResume, AfterKillsGivesTheSameFile) {
  expect_same_after_kills(
      "--deterministic --task causal --attention nsa --length 200 --window 30 --hidden 32 "
      "--layers 1 --epochs 1 --batch-size 8 ",
      2);
}

OFFGRID_ON_EACH_DEVICE(CapturedResume);

// This model has neither BatchNorm nor dropout.
class Processes : public LoopTest {
 protected:
  Processes() : LoopTest("train_sphere") {}

  void SetUp() override {
    require_gloo();
    at::manual_seed(0);
    io::write_npy(folder.path() / "fields.npy", at::randn({40, 1, 12, 24}).cumsum(0));
  }

  [[nodiscard]] Process start(int rank, const std::string& more) const {
    return {folder.path(), c10::str("rank", rank),
            c10::str("RANK=", rank, " WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=", port,
                     " OMP_NUM_THREADS=1 ", command(options + "--out two " + more))};
  }

  const std::string options = "--data fields.npy --lead 1 --width 4 --batch-size 5 --epochs 3 ";
  const int port = free_port();
};

TEST_P(Processes, MatchOneOnTheJoinedBatch) {
  ASSERT_EQ(run(options + "--out one"), 0) << text_of("run.err");
  Process first = start(0, "");
  Process second = start(1, "");
  ASSERT_EQ(first.wait(), 0) << first.errors();
  ASSERT_EQ(second.wait(), 0) << second.errors();
  expect_same_model("two", "one", 1e-5);
  // libtorch 2.10's Gloo prints a greeting first.
  const std::string output = first.output();
  const auto metrics = nlohmann::json::parse(output.substr(output.find('{')));
  EXPECT_EQ(metrics.at("processes"), 2);
  EXPECT_NEAR(metrics.at("train_loss"), nlohmann::json::parse(text_of("run.out")).at("train_loss"),
              1e-5);
  EXPECT_EQ(second.output().find('{'), std::string::npos);
}

TEST_P(Processes, TuneWeightsThatAreInTheirFolder) {
  succeed(options + "--out two");
  const auto earlier = files_in("two");
  Process first = start(0, "--weights two/model.safetensors");
  Process second = start(1, "--weights two/model.safetensors");
  ASSERT_EQ(first.wait(), 0) << first.errors();
  ASSERT_EQ(second.wait(), 0) << second.errors();
  EXPECT_EQ(files_in("two/earlier-1"), earlier);
  EXPECT_FALSE(has("two/earlier-2"));
}

TEST_P(Processes, StopWhenOneDiesOrHangs) {
  for (const int signal : {SIGKILL, SIGSTOP}) {
    Process first = start(0, "--epochs 100000 --timeout 8 --checkpoint-every 0.1");
    const Process second = start(1, "--epochs 100000");
    ASSERT_TRUE(saves("two") && saves("two")) << first.errors();
    second.send(signal);
    EXPECT_EQ(first.wait(), 1);
    EXPECT_NE(first.errors().find("rank 0 lost contact"), std::string::npos) << first.errors();
  }
}

TEST_P(Processes, AllStopAtASignalToOne) {
  Process first = start(0, "--epochs 100000");
  Process second = start(1, "--epochs 100000");
  ASSERT_TRUE(eventually([&] { return text_of("two/metrics.csv").size() > 100; }))
      << first.errors();
  second.send(SIGTERM);
  EXPECT_EQ(first.wait(), 128 + SIGTERM) << first.errors();
  EXPECT_EQ(second.wait(), 128 + SIGTERM) << second.errors();
  EXPECT_TRUE(has("two/checkpoint.safetensors"));
}

TEST_P(Processes, ExplainABadLaunch) {
  Process alone = start(0, "--timeout 1");
  EXPECT_EQ(alone.wait(), 1);
  EXPECT_NE(alone.errors().find("cannot join the other processes"), std::string::npos)
      << alone.errors();
  Process first = start(0, "");
  const Process second = start(1, "--seed 1");
  EXPECT_EQ(first.wait(), 1);
  EXPECT_NE(first.errors().find("must have the same data, --seed"), std::string::npos);
  Process beyond = start(2, "");
  EXPECT_EQ(beyond.wait(), 1);
  EXPECT_NE(beyond.errors().find("RANK must be a whole number from 0 to 1"), std::string::npos);
}

INSTANTIATE_TEST_SUITE_P(, Processes, testing::Values(at::kCPU));

}  // namespace
}  // namespace offgrid::test
