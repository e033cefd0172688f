// What the trainers do to --out. None of it depends on the device.
#include <csignal>

#include "offgrid/io/npy.h"

#include "examples/trainer_test.h"

namespace offgrid::test {
namespace {

namespace fs = std::filesystem;

class RunFolder : public TrainerTest {
 protected:
  RunFolder() : TrainerTest("train_sphere") {
    at::manual_seed(0);
    io::write_npy(folder.path() / "fields.npy", at::randn({15, 1, 5, 8}).cumsum(0));
  }

  const std::string brief = "--data fields.npy --lead 1 --width 2 --epochs 1 --out out ";
};
INSTANTIATE_TEST_SUITE_P(, RunFolder, testing::Values(at::kCPU));

TEST_P(RunFolder, IsUnchangedByTestsAndRefusedRuns) {
  const nlohmann::json trained = result_of(brief);
  const auto before = files_in("out");
  for (const char* source :
       {"--weights out/model.safetensors --epochs 0", "--resume --epochs 0", "--resume"}) {
    EXPECT_EQ(result_of(brief + source).at("test_rmse"), trained.at("test_rmse")) << source;
  }
  succeed(brief + "--epochs 0");
  expect_failure(brief + "--lead 9", "too few for --lead 9");
  expect_failure(brief + "--data gone.npy", "gone.npy");
  EXPECT_EQ(files_in("out"), before);

  expect_failure(brief + "--lead 9 --out new", "too few");
  expect_failure(brief + "--resume --epochs 0 --out new", "does not exist");
  EXPECT_FALSE(has("new"));
  succeed(brief + "--weights out/model.safetensors --epochs 0 --out new");
  EXPECT_EQ(has("new/forecast.png"), has("out/forecast.png"));
  EXPECT_FALSE(has("new/model.safetensors"));
}

TEST_P(RunFolder, KeepsEachEarlierRunWhole) {
  succeed(brief);
  const auto first = files_in("out");
  folder.write("out/notes.txt", "mine");
  succeed(brief + "--weights out/model.safetensors");
  EXPECT_EQ(files_in("out/earlier-1"), first);

  // Going on with a finished run replaces its model, so that run is kept too.
  auto second = files_in("out");
  second.erase("notes.txt");
  second.erase("earlier-1");
  succeed(brief + "--resume --epochs 2");
  EXPECT_EQ(files_in("out/earlier-2"), second);
  EXPECT_EQ(std::ranges::count(text_of("out/metrics.csv"), '\n'), 3);

  succeed(brief + "--resume out/earlier-1 --epochs 2");
  EXPECT_EQ(files_in("out/earlier-1"), first);
  EXPECT_TRUE(has("out/earlier-3/model.safetensors"));
  EXPECT_EQ(text_of("out/notes.txt"), "mine");
}

TEST_P(RunFolder, LeavesOtherPeoplesFilesAlone) {
  for (const std::string name : {"model.safetensors", "metrics.csv"}) {
    folder.write("out/" + name, "mine");
    expect_failure(brief, name + " is in the way");
    EXPECT_EQ(text_of("out/" + name), "mine");
    EXPECT_EQ(files_in("out").size(), 1);
    fs::remove(folder.path() / "out" / name);
  }
  folder.write("out/forecast.png", "mine");
  succeed(brief);
  succeed(brief);
  EXPECT_EQ(text_of("out/forecast.png"), "mine");
  EXPECT_NE(has("out/earlier-1/forecast_2.png"), said("needs a build with stb"));
}

TEST_P(RunFolder, TakesOneRunAtATime) {
  Process first(folder.path(), "first", command(brief + "--epochs 1000000"));
  ASSERT_TRUE(eventually([&] { return has("out/metrics.csv"); })) << first.errors();
  expect_failure(brief, "is in use by another run");
  expect_failure(brief + "--resume --out ./out/", "is in use by another run");
  EXPECT_FALSE(has("out/earlier-1"));
  first.send(SIGKILL);
  ASSERT_EQ(first.wait(), 128 + SIGKILL);
  succeed(brief);
  EXPECT_TRUE(has("out/earlier-1/metrics.csv"));
}

TEST_P(RunFolder, KeepsTheModelWhenOutputCannotBeWritten) {
  for (const std::string& rest : {std::string("--help >/dev/full"), brief + "--out full >/dev/full",
                                  brief + "--out closed >&-"}) {
    Process shell(folder.path(), "run", c10::str("sh -c \"", command(rest), "\""));
    EXPECT_EQ(shell.wait(), 1) << rest;
    EXPECT_TRUE(said("standard output cannot be written")) << shell.errors();
  }
  EXPECT_TRUE(has("full/model.safetensors") && has("closed/model.safetensors"));
}

}  // namespace
}  // namespace offgrid::test
