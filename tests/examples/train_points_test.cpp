#include <sstream>

#include <nlohmann/json.hpp>

#include "offgrid/io/npy.h"
#include "offgrid/io/point_cloud.h"

#include "support/program_test.h"

namespace offgrid::test {
namespace {

class TrainPoints : public ProgramTest {
 protected:
  TrainPoints() : ProgramTest("train_points") {}

  [[nodiscard]] std::vector<nlohmann::json> results() const {
    std::vector<nlohmann::json> lines;
    std::istringstream text(text_of("run.out"));
    for (std::string line; std::getline(text, line);) {
      lines.push_back(nlohmann::json::parse(line));
    }
    return lines;
  }
};

TEST_P(TrainPoints, LearnsGeneratedShapesAndLabelsFiles) {
  ASSERT_EQ(run("--samples 72 --epochs 4 --batch-size 6 --points 512 --out result"), 0)
      << text_of("run.err");
  EXPECT_GT(results().at(0).at("test_accuracy"), 0.5);  // chance is 1/6

  // A ring, large and far from the origin.
  const Tensor around = at::rand({3000}, at::kDouble) * 6.283;
  const Tensor across = at::rand({3000}, at::kDouble) * 6.283;
  const Tensor reach = 7 + 3 * across.cos();
  io::write_ply(folder.path() / "a, b.ply",
                at::stack({reach * around.cos(), reach * around.sin(), 3 * across.sin()}, 1) + 5e8);
  folder.write("broken.xyz", "1 2 3\n4 5\n");
  folder.write("gaps.csv", "x,y,z\n1,2,3\nnan,0,0\n2,2,2\n");
  expect_failure("--weights result/model.safetensors --predict 'a, b.ply' broken.xyz gaps.csv",
                 "broken.xyz, line 2");
  const std::vector<nlohmann::json> lines = results();
  ASSERT_EQ(lines.size(), 2);
  EXPECT_EQ(lines[0].at("label"), "ring");
  EXPECT_EQ(lines[0].at("points"), 3000);
  EXPECT_EQ(lines[1].at("not_finite"), 1);
}

TEST_P(TrainPoints, SegmentsScenesIntoColouredFiles) {
  ASSERT_EQ(run("--task segment --samples 16 --epochs 4 --batch-size 2 --out result"), 0)
      << text_of("run.err");
  EXPECT_GT(results().at(0).at("test_accuracy"), 0.45);  // the commonest class has about a quarter
  const io::PointCloud scene = io::read_point_cloud(folder.path() / "result/scene.ply");
  EXPECT_EQ(scene.attribute_names, (std::vector<std::string>{"red", "green", "blue"}));

  ASSERT_EQ(run("--weights result/model.safetensors --out result --predict result/scene.ply "
                "result/scene.ply"),
            0)
      << text_of("run.err");
  EXPECT_EQ(results().at(0).at("points"), scene.xyz.size(0));
  EXPECT_EQ(results().at(1).at("ply"), "result/scene_labelled_2.ply");
  const io::PointCloud again = io::read_point_cloud(folder.path() / "result/scene_labelled.ply");
  EXPECT_GT(again.attributes.eq(scene.attributes).all(1).to(at::kFloat).mean().item<double>(), 0.7);
}

TEST_P(TrainPoints, ReadsBothFolderLayouts) {
  for (const char* name :
       {"flat/train/1", "flat/train/2", "flat/test/3", "tall/train/4", "tall/test/5"}) {
    folder.write(
        c10::str("meshes/", name, ".off"),
        c10::str("OFF\n3 1 0\n0 0 0\n1 0 0\n", name[0] == 'f' ? "0 1 0" : "0 0 1", "\n3 0 1 2\n"));
  }
  folder.write("meshes/tall/train/._4.off", "an archiver's leftover");
  ASSERT_EQ(run("--data meshes/ --epochs 1 --points 64"), 0) << text_of("run.err");
  EXPECT_EQ(results().at(0).at("data"), "meshes");

  folder.write("arrays/classes.txt", "\xEF\xBB\xBFlow chair\r\ndesk \r\n\r\n");
  for (const std::string part : {"train", "test"}) {
    io::write_npy(folder.path() / "arrays" / (part + "_points.npy"),
                  at::randn({3, 40, 3}, at::kHalf));
    io::write_npy(folder.path() / "arrays" / (part + "_labels.npy"), at::tensor({0, 1, 0}));
  }
  ASSERT_EQ(run("--data arrays --epochs 1 --out result"), 0) << text_of("run.err");
  EXPECT_NE(text_of("result/model.safetensors").find(R"([\"low chair\",\"desk\"])"),
            std::string::npos);

  io::write_npy(folder.path() / "arrays/test_labels.npy", at::tensor({0, 2, 0}));
  expect_failure("--data arrays", "names 2 classes, which count from 0, but there is a label 2");
  io::write_npy(folder.path() / "arrays/test_labels.npy", at::tensor({0, 1}));
  expect_failure("--data arrays", "a label for each of the 3 shapes");
}

TEST_P(TrainPoints, ExplainsBadOptions) {
  expect_failure("--task detect", "--task must be classify or segment");
  expect_failure("--data .", "has neither train_points.npy nor");
  expect_failure("--predict a.ply", "needs --weights");
  expect_failure("--weights nothing --predict a.ply", "nothing: cannot be opened");
}

OFFGRID_ON_EACH_DEVICE(TrainPoints);

}  // namespace
}  // namespace offgrid::test
