// The trainers with --split, in real processes.
#include <csignal>
#include <list>

#include "offgrid/io/npy.h"

#include "examples/trainer_test.h"

namespace offgrid::test {
namespace {

class SplitTrainer : public TrainerTest {
 protected:
  using TrainerTest::TrainerTest;

  void SetUp() override {
    TrainerTest::SetUp();
    require_gloo();
  }

  void expect_same_weights(const std::string& actual, const std::string& expected,
                           double tolerance) const {
    const io::TensorFile ours = model_in(actual);
    for (const auto& [name, tensor] : model_in(expected).tensors) {
      const auto real = [](const Tensor& x) { return x.is_complex() ? at::view_as_real(x) : x; };
      EXPECT_TRUE(close(real(ours.tensors.at(name)), real(tensor), 0, tolerance)) << name;
    }
  }

  // Adam turns rounding errors in the smallest gradients into steps.
  void expect_as_one(int size, int split, const std::string& options, const char* score) const {
    SCOPED_TRACE(options);
    const nlohmann::json alone = result_of_ranks(1, options + " --out one");
    const nlohmann::json together =
        result_of_ranks(size, c10::str(options, " --out many --split ", split));
    expect_same_weights("many", "one", 1e-4);
    for (const char* name : {"train_loss", score}) {
      const auto number = [&](const nlohmann::json& all) {
        return (all.at(name).is_array() ? all.at(name).at(0) : all.at(name)).get<double>();
      };
      EXPECT_NEAR(number(together), number(alone), 1e-5 * number(alone)) << name;
    }
  }

  [[nodiscard]] bool writes_checkpoint(const std::string& out) const {
    return eventually([&] { return has(out + "/checkpoint.safetensors"); });
  }
};

class SplitSphere : public SplitTrainer {
 protected:
  SplitSphere() : SplitTrainer("train_sphere") {
    at::manual_seed(0);
    const Tensor fields = at::randn({36, 2, 17, 24}).cumsum(0);
    fields.select(2, 3).select(2, 5).fill_(kNan);
    io::write_npy(folder.path() / "fields.npy", fields);
  }

  // 20 steps.
  const std::string options = "--data fields.npy --lead 1 --width 4 --batch-size 5 --epochs 4 ";
};
OFFGRID_ON_EACH_DEVICE(SplitSphere);

TEST_P(SplitSphere, TrainsAsOneProcess) {
  expect_as_one(4, 2, options, "test_rmse");
  expect_as_one(3, 3, options + "--model fcn3 --layers 2 --ensemble 2 --rollout 2", "test_rmse");
  expect_as_one(2, 2, options + "--model sfno --layers 2", "test_rmse");
}

TEST_P(SplitSphere, TrainsInAGroupOfOne) {
  expect_as_one(1, 1, options + "--model fcn3 --layers 2 --ensemble 2", "test_rmse");
}

TEST_P(SplitSphere, ResumesOnAnotherNumberOfProcesses) {
  const std::string longer = options + "--epochs 12 --checkpoint-every 0.01 ";
  static_cast<void>(result_of_ranks(1, longer + "--out one"));
  std::list<Process> ranks = start_ranks(3, longer + "--out many --split 3");
  ASSERT_TRUE(writes_checkpoint("many")) << ranks.front().errors();
  ranks.back().send(SIGTERM);
  for (Process& rank : ranks) {
    ASSERT_EQ(rank.wait(), 128 + SIGTERM) << rank.errors();
  }
  static_cast<void>(result_of_ranks(2, longer + "--out many --split 2 --resume"));
  EXPECT_NE(text_of("rank0.err").find("resuming from"), std::string::npos);
  expect_same_weights("many", "one", 1e-4);
}

TEST_P(SplitSphere, ExplainsABadSplit) {
  EXPECT_EQ(run(options + "--split 2"), 1);
  EXPECT_TRUE(said("--split 2 must divide the number of processes, which is 1"));
  EXPECT_EQ(run(options + "--backend mpi"), 1);
  EXPECT_TRUE(said("--backend must be gloo or nccl"));
}

// Two namespaces with a virtual cable between them, and no other way out.
class Namespaces : public SplitSphere {
 protected:
  void SetUp() override {
    SplitSphere::SetUp();
    if (shell("unshare -rn ip link add name left type veth peer name right") != 0) {
      GTEST_SKIP() << "cannot make network namespaces: " << text_of("shell.err");
    }
    for (const int side : {0, 1}) {
      holders_.emplace_back(folder.path(), c10::str("holder", side),
                            (side == 0 ? "unshare -rn" : inside(0) + "unshare -n") +
                                " sh -c 'echo $$; exec sleep 900'");
      ASSERT_TRUE(eventually([&] { return holders_.back().output().ends_with('\n'); }));
      ids_.push_back(std::stoi(holders_.back().output()));
    }
    ASSERT_EQ(shell(c10::str(inside(0), "ip link add name end0 type veth peer name end1 netns ",
                             ids_[1])),
              0);
    for (const int side : {0, 1}) {
      ASSERT_EQ(
          shell(c10::str(inside(side), "sh -c 'ip link set lo up && ip link set end", side,
                         " up && ip address add 192.0.2.", side + 1, "/24 dev end", side, "'")),
          0);
    }
  }

  [[nodiscard]] Process start_side(int side, const std::string& more) const {
    return {
        folder.path(), c10::str("rank", side),
        c10::str("RANK=", side, " WORLD_SIZE=2 MASTER_ADDR=192.0.2.1 MASTER_PORT=29500 ",
                 "OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=end", side, " ", inside(side),
                 command(options + "--epochs 30 --split 2 --deterministic --timeout 20 " + more))};
  }

  void finish_both(const std::string& more) const {
    Process first = start_side(0, more);
    Process second = start_side(1, more);
    ASSERT_EQ(first.wait(), 0) << first.errors();
    ASSERT_EQ(second.wait(), 0) << second.errors();
  }

 private:
  [[nodiscard]] int shell(const std::string& line) const {
    return Process(folder.path(), "shell", line).wait();
  }
  [[nodiscard]] std::string inside(int side) const {
    return c10::str("nsenter --preserve-credentials -U -n -t ", ids_[side], " ");
  }

  std::list<Process> holders_;
  std::vector<int> ids_;
};
INSTANTIATE_TEST_SUITE_P(, Namespaces, testing::Values(at::kCPU));

TEST_P(Namespaces, TrainTogetherAndResumeBitForBitAfterAKill) {
  finish_both("--out whole");
  {
    Process first = start_side(0, "--out broken --checkpoint-every 0.2");
    const Process second = start_side(1, "--out broken --checkpoint-every 0.2");
    ASSERT_TRUE(writes_checkpoint("broken")) << first.errors();
    second.send(SIGKILL);
    EXPECT_EQ(first.wait(), 1);
    EXPECT_NE(first.errors().find("rank 0 lost contact"), std::string::npos) << first.errors();
  }
  finish_both("--out broken --resume");
  EXPECT_NE(text_of("rank0.err").find("resuming from"), std::string::npos);
  expect_same_weights("broken", "whole", 0);
}

class SplitText : public SplitTrainer {
 protected:
  SplitText() : SplitTrainer("train_text") {
    std::string text;
    for (int i = 0; i < 1500; ++i) {
      text += static_cast<char>('a' + i * i / 7 % 11);
    }
    folder.write("text.txt", text);
  }

  // 20 steps.
  const std::string options =
      "--task causal --data text.txt --length 135 --window 16 --hidden 16 --layers 1 --epochs 4 "
      "--lr 0.003 --amp off ";
};
OFFGRID_ON_EACH_DEVICE(SplitText);

TEST_P(SplitText, TrainsAsOneProcess) {
  expect_as_one(4, 4, options + "--attention dense", "test_loss");
  expect_as_one(3, 3, options + "--attention window", "test_loss");
  expect_as_one(3, 3, options + "--attention nsa", "test_loss");
  expect_as_one(2, 2, options + "--attention moba --blocks-per-row 2", "test_loss");
}

TEST_P(SplitText, TrainsInAGroupOfOne) {
  expect_as_one(1, 1, options + "--attention dense", "test_loss");
  EXPECT_EQ(run("--split 1"), 1);
  EXPECT_TRUE(said("--split is for --task causal"));
}

}  // namespace
}  // namespace offgrid::test
