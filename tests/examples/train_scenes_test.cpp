// train_points on folders of labelled scenes.
#include "offgrid/io/point_cloud.h"

#include "examples/trainer_test.h"

namespace offgrid::test {
namespace {

class TrainScenes : public TrainerTest {
 protected:
  TrainScenes() : TrainerTest("train_points") {}

  // A strip of ground, with the LAS class 2, and a roof above a part of it, with the class 6. It
  // has map coordinates, and is longer than a tile.
  static std::pair<Tensor, Tensor> strip(int64_t points) {
    const Tensor xyz = at::rand({points, 3}, at::kDouble) * at::tensor({150.0, 2.0, 0.1});
    const Tensor is_roof = (xyz.select(1, 0) % 10 < 4) & (xyz.select(1, 1) < 1.5);
    xyz.select(1, 2).add_(5 * is_roof);
    return {xyz + at::tensor({770'500.0, 6'277'500.0, 20.0}), (2 + 4 * is_roof).to(at::kInt)};
  }

  void write_strip(const std::string& name, int64_t points) const {
    std::filesystem::create_directories((folder.path() / name).parent_path());
    const auto [xyz, labels] = strip(points);
    io::write_ply(folder.path() / name, xyz, std::nullopt, labels);
  }

  void write_data() const {
    write_strip("data/train/a.ply", 500);
    write_strip("data/test/b.ply", 400);
    folder.write("data/test/c.csv",
                 "x,y,z,Classification\n0,0,0,2\nnan,0,0,2\n1,0,5,6\n1e9,0,0,2\n");
  }
};

TEST_P(TrainScenes, LearnAndThenLabelEveryPoint) {
  write_data();
  const nlohmann::json result = result_of(
      "--task segment --data data --voxel-size 1 --epochs 16 --samples 8 --batch-size 2 --votes 1 "
      "--out run");
  EXPECT_EQ(result.at("model"), "spunet");
  EXPECT_EQ(result.at("test_points"), 403);
  EXPECT_EQ(result.at("classes"), (Names{"2", "6"}));
  EXPECT_GT(result.at("test_iou").at(1), 0.8);
  EXPECT_NE(text_of("run/scene.png").starts_with("\x89PNG"), said("needs a build with stb"));

  const nlohmann::json line =
      result_of("--weights run/model.safetensors --votes 2 --out labels --predict data/test/b.ply");
  const io::PointCloud given = io::read_point_cloud(folder.path() / "data/test/b.ply");
  const io::PointCloud labelled =
      io::read_point_cloud(folder.path() / line.at("ply").get<std::string>());
  EXPECT_TRUE(same(labelled.xyz, given.xyz));
  EXPECT_EQ(labelled.attribute_names.back(), "label");
  EXPECT_GT(labelled.attributes.select(1, 3)
                .eq(given.attributes.select(1, 0))
                .to(at::kFloat)
                .mean()
                .item<double>(),
            0.9);
  expect_failure("--weights run/model.safetensors --model ptv3 --data data",
                 "was trained with --model spunet");
  expect_failure("--weights run/model.safetensors --voxel-size 2 --predict data/test/b.ply",
                 "was trained with --voxel-size 1");
}

TEST_P(TrainScenes, RunEveryOtherNetwork) {
  write_strip("data/train/a.ply", 500);
  write_strip("data/test/b.ply", 50);
  for (const std::string model : {"ptv3", "pointnext", "pointnet2"}) {
    const nlohmann::json result = result_of(
        "--task segment --data data --epochs 1 --samples 2 --batch-size 2 --votes 1 --voxel-size 2 "
        "--out run --model " +
        model);
    EXPECT_EQ(result.at("model"), model);
    EXPECT_EQ(result.at("test_points"), 50);
  }
}

TEST_P(TrainScenes, NameTheFileOfABadLabel) {
  write_data();
  const std::string options = "--task segment --data data";
  folder.write("data/test/d.csv", "x,y,z,label\nnan,0,0,9\n0,0,0,2\n0,1,0,7\n");
  expect_failure(options, "d.csv: point 2 has the label 7, but no training cloud has that label");
  folder.write("data/classes.txt", "a\nb\nc\nd\ne\nf\ng\n");
  expect_failure(options, "d.csv: point 2 has the label 7, but data/classes.txt names 7 classes");
  folder.write("data/test/d.csv", "x,y,z,label\n0,0,0,1.5\n");
  expect_failure(options, "d.csv: point 0 has the label 1.5");
  folder.write("data/test/d.csv", "x,y,z,intensity\n0,0,0,1\n");
  expect_failure(
      options, "d.csv: must have one attribute named label or classification, but has [intensity]");
  expect_failure("--task segment --data data/test", "needs the folders train and test");
  expect_failure(options + " --model unet", "--model must be spunet, ptv3, pointnext or pointnet2");
  expect_failure("--model ptv3", "is for --task segment");
}

OFFGRID_ON_EACH_DEVICE(TrainScenes);

}  // namespace
}  // namespace offgrid::test
