#include <sstream>

#include "offgrid/io/npy.h"
#include "offgrid/io/point_cloud.h"

#include "examples/trainer_test.h"

namespace offgrid::test {
namespace {

class TrainPoints : public TrainerTest {
 protected:
  TrainPoints() : TrainerTest("train_points") {}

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

  // Four points of six values, which would also make six points of four.
  const Tensor scan = at::arange(24, at::kFloat);
  folder.write("scan.bin", {static_cast<const char*>(scan.const_data_ptr()), scan.nbytes()});
  const std::string weights = "--weights result/model.safetensors ";
  expect_failure(weights + "--predict scan.bin", "--columns");
  ASSERT_EQ(run(weights + "--columns 6 --predict scan.bin gaps.csv"), 0) << text_of("run.err");
  EXPECT_EQ(results().at(0).at("points"), 4);
  expect_failure(weights + "--points 64 --predict gaps.csv", "was trained with --points 512");
  expect_failure(weights + "--task segment", "was trained with --task classify");
  expect_failure(weights + "--multi-scale", "was trained with no --multi-scale");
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

TEST_P(TrainPoints, MatchesClassesByNameOnFarArraysWithHoles) {
  at::manual_seed(0);
  const Tensor labels = at::arange(3, at::kLong).clamp_max(1);
  const Tensor shapes = at::rand({3, 40, 3}, at::kDouble);
  shapes[0][0] = kNan;
  const auto write = [&](const std::string& name, const Tensor& xyz, const Tensor& numbers,
                         const char* classes) {
    folder.write(name + "/classes.txt", classes);
    for (const std::string part : {"train", "test"}) {
      io::write_npy(folder.path() / name / (part + "_points.npy"), xyz);
      io::write_npy(folder.path() / name / (part + "_labels.npy"), numbers);
    }
  };
  write("near", shapes, labels, "bed\ndesk");
  write("far", shapes + 5e8, labels, "bed\ndesk");
  write("swapped", shapes, 1 - labels, "desk\nbed");
  write("new", shapes, labels, "desk\nsofa");
  const nlohmann::json trained = result_of("--data near --epochs 1 --out first");
  EXPECT_TRUE(said("left out 1 points"));
  EXPECT_NEAR(result_of("--data far --epochs 1").at("train_loss"), trained.at("train_loss"), 1e-2);

  // With three shapes, swapped labels could not give the same accuracy.
  const std::string weights = " --weights first/model.safetensors --out second";
  EXPECT_EQ(result_of("--data swapped --epochs 0" + weights).at("test_accuracy"),
            trained.at("test_accuracy"));
  expect_failure("--data new --epochs 0" + weights, "also has the class 'sofa'");
  succeed("--data new --epochs 1" + weights);
  EXPECT_EQ(config_in("second").at("classes"), nlohmann::json::array({"sofa", "desk"}));
  folder.write("near/classes.txt", "desk\nbed");
  expect_failure("--data near --resume first", "was trained on other data");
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
