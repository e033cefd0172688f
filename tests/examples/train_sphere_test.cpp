#include "offgrid/io/netcdf.h"
#include "offgrid/io/npy.h"

#include "examples/trainer_test.h"

namespace offgrid::test {
namespace {

class TrainSphere : public TrainerTest {
 protected:
  TrainSphere() : TrainerTest("train_sphere") {}

  [[nodiscard]] nlohmann::json result() const { return nlohmann::json::parse(text_of("run.out")); }
};
OFFGRID_ON_EACH_DEVICE(TrainSphere);

TEST_P(TrainSphere, BeatsPersistenceOnAGeneratedFlow) {
  ASSERT_EQ(run("--epochs 3 --width 8 --steps 1 --out result"), 0) << text_of("run.err");
  EXPECT_LT(result().at("test_rmse").at(0),
            0.7 * result().at("persistence_rmse").at(0).get<double>());
  const io::TensorFile weights = io::read_safetensors(folder.path() / "result/model.safetensors");
  EXPECT_EQ(weights.metadata.at("format_version"), "1");
  EXPECT_EQ(weights.tensors.at("refine0.weight").sizes(), at::IntArrayRef({8, 8, 9}));
  EXPECT_NE(text_of("result/forecast.png").starts_with("\x89PNG"),
            text_of("run.err").find("needs a build with stb") != std::string::npos);
}

TEST_P(TrainSphere, ScoresEachChannelInItsOwnUnitsOnAnOddGrid) {
  const Tensor ramp = at::arange(15, at::kDouble).view({15, 1, 1}).expand({15, 4, 7});
  io::write_npy(folder.path() / "ramps.npy", at::stack({ramp, 100 * ramp, 0 * ramp}, 1));
  ASSERT_EQ(run("--data ramps.npy --grid legendre-gauss --lead 2 --epochs 1 --width 2"), 0)
      << text_of("run.err");
  EXPECT_EQ(result().at("train_steps"), 12);
  EXPECT_TRUE(
      holds(at::tensor(result().at("persistence_rmse").get<std::vector<double>>()), {2, 200, 0}));
}

TEST_P(TrainSphere, LeavesMissingCellsOutOfItsLossAndScores) {
  const Tensor ramp = at::arange(15, at::kFloat).view({15, 1, 1, 1}).repeat({1, 1, 5, 8});
  const std::string options = " --lead 1 --epochs 1 --width 2 --batch-size 20";
  io::write_npy(folder.path() / "whole.npy", ramp);
  const nlohmann::json whole = result_of("--data whole.npy" + options);

  // The one step's loss is that of persistence, which is equally wrong in every cell.
  ramp.slice(3, 0, 2) = kNan;
  ramp[13][0][2][5] = kNan;
  io::write_npy(folder.path() / "land.npy", ramp);
  const nlohmann::json land = result_of("--data land.npy" + options);
  EXPECT_NEAR(land.at("train_loss"), whole.at("train_loss"), 1e-5);
  EXPECT_NEAR(land.at("persistence_rmse").at(0), 1, 1e-9);
  EXPECT_NEAR(land.at("test_rmse").at(0), 1, 0.2);
  EXPECT_NEAR(land.at("test_coverage").at(0), 0.7, 0.01);
  EXPECT_NEAR(model_in("runs/sphere").tensors.at("climate").min().item<double>(), 5.5, 1e-6);

  ramp.slice(0, 12) = kNan;
  io::write_npy(folder.path() / "ends.npy", ramp);
  expect_failure("--data ends.npy" + options, "'channel 0' cannot be used: in the last fifth");
}

class TrainSphereOnNetcdf : public TrainSphere {
 protected:
  void SetUp() override {
    TrainSphere::SetUp();
    if (!io::has_netcdf()) {
      GTEST_SKIP() << "built without netcdf-c";
    }
  }

  // t is its level times the hour over 100, and u is minus the hour.
  void write(const std::string& name, const Tensor& hours, const std::vector<int>& levels,
             const char* units = "K", double offset = 0) const {
    const auto listed = [](const Tensor& values) {
      const Tensor flat = values.to(at::kDouble).contiguous();
      return c10::Join(", ", at::ArrayRef(flat.const_data_ptr<double>(), flat.numel()));
    };
    const Tensor time = hours.view({-1, 1, 1}).expand({-1, 1, 12});
    folder.write(
        "fields.cdl",
        c10::str("netcdf fields { dimensions: time = ", hours.numel(), "; level = ", levels.size(),
                 "; lat = 3; lon = 4; variables: int time(time); ",
                 "time:units = \"hours since 2000-01-01\"; int level(level); float lat(lat); ",
                 "float lon(lon); float t(time, level, lat, lon); t:units = \"", units,
                 "\"; float u(time, lat, lon); data: lat = ", latitudes,
                 "; lon = 0, 90, 180, 270; ", "time = ", listed(hours),
                 "; level = ", c10::Join(", ", levels),
                 "; t = ", listed(time * at::tensor(levels).view({-1, 1}) / 100 + offset),
                 "; u = ", listed(-time), "; }"));
    Process ncgen(folder.path(), "ncgen", "ncgen -o " + name + " fields.cdl");
    ASSERT_EQ(ncgen.wait(), 0) << "needs ncgen (Debian: netcdf-bin): " << ncgen.errors();
  }

  std::string latitudes = "90, 0, -90";
  const Tensor six_hourly = 6 * at::arange(25, at::kLong);
  const std::string train = " --lead 1 --epochs 1 --width 2 --out first";
  const std::string test = " --weights first/model.safetensors --epochs 0";
};
OFFGRID_ON_EACH_DEVICE(TrainSphereOnNetcdf);

TEST_P(TrainSphereOnNetcdf, PairsOnlyStepsThatAreTheLeadApart) {
  write("gaps.nc", (six_hourly + 600 * (six_hourly > 30) + 6 * (six_hourly > 125)).flip(0), {100});
  const nlohmann::json gaps = result_of("--data gaps.nc" + train);
  EXPECT_EQ(gaps.at("train_pairs"), 18);
  EXPECT_EQ(gaps.at("test_pairs"), 3);
  EXPECT_NEAR(gaps.at("persistence_rmse").at(0), 6, 1e-9);

  write("often.nc", six_hourly / 2, {100});
  const nlohmann::json often = result_of("--data often.nc" + test);
  EXPECT_EQ(often.at("lead"), 2);
  EXPECT_NEAR(often.at("persistence_rmse").at(0), 6, 1e-9);
  write("daily.nc", six_hourly * 4, {100});
  expect_failure("--data daily.nc" + test, "on steps of 6 hours, but daily.nc has steps of 24");
}

TEST_P(TrainSphereOnNetcdf, TakesTheGridFromTheFile) {
  for (const auto& [rows, grid] : {std::pair("-60, 0, 60", "cell-centred"),
                                   {"90, 30, -30", "driscoll-healy"},
                                   {"70, 5, -55", "own"}}) {
    latitudes = rows;
    write("rows.nc", six_hourly, {100});
    succeed("--data rows.nc --lead 1 --epochs 1 --width 2 --out " + std::string(grid));
    EXPECT_EQ(config_in(grid).at("grid"), grid);
  }
  const std::string again = "--data rows.nc --weights own/model.safetensors --epochs 0";
  succeed(again);
  latitudes = "70, 10, -55";
  write("rows.nc", six_hourly, {100});
  expect_failure(again, "latitude 5 in row 1, but rows.nc has 10");
  latitudes = "50, 45, 40";
  write("rows.nc", six_hourly, {100});
  expect_failure("--data rows.nc" + train, "do not span the globe");
}

TEST_P(TrainSphereOnNetcdf, MatchesChannelsByName) {
  write("down.nc", six_hourly, {850, 500});
  const nlohmann::json trained = result_of("--data down.nc --variable u --variable t" + train);
  EXPECT_EQ(trained.at("channels"), nlohmann::json::array({"u", "t[500]", "t[850]"}));
  write("up.nc", six_hourly, {200, 500, 850});
  EXPECT_EQ(result_of("--data up.nc" + test).at("test_rmse"), trained.at("test_rmse"));

  expect_failure("--data up.nc --variable t --variable u" + test,
                 "was trained with --variable u --variable t");
  expect_failure("--data up.nc --lead 2" + test, "was trained with --lead 1");
  expect_failure("--data up.nc --grid lobatto" + test, "was trained with --grid equiangular");
  write("lacks.nc", six_hourly, {500, 700});
  expect_failure("--data lacks.nc" + test, "was trained on the channel 't[850]'");
  write("units.nc", six_hourly, {500, 850}, "degC", -5000);
  expect_failure("--data units.nc" + test, "check the units");

  // Weights of offgrid 0.1 name a level by its place in the file.
  io::TensorFile old = model_in("first");
  old.metadata.erase("run");
  old.metadata["config"] = R"({"grid":"equiangular","nlat":3,"nlon":4,"width":2,"lead":1,)"
                           R"("channels":["u","t[1]","t[0]"]})";
  io::write_safetensors(folder.path() / "first/model.safetensors", old);
  EXPECT_EQ(result_of("--data down.nc" + test).at("test_rmse"), trained.at("test_rmse"));
}

TEST_P(TrainSphere, ExplainsBadInput) {
  const Tensor fields = at::rand({20, 2, 5, 8});
  io::write_npy(folder.path() / "short.npy", fields);
  io::write_npy(folder.path() / "flat.npy", fields[0][0]);
  fields[7][1][2][3] = kInf;
  io::write_npy(folder.path() / "gap.npy", fields);
  expect_failure("--data short.npy", "20 time steps, too few for --lead 4");
  expect_failure("--data flat.npy", "but has shape [5, 8]");
  expect_failure("--data gap.npy",
                 "infinite in float32, at [time, channel, latitude, longitude] = [7, 1, 2, 3]");
  expect_failure("--data short.npy --grid cubed", "unknown grid 'cubed'");
  expect_failure("--lead 0", "--lead");
}

}  // namespace
}  // namespace offgrid::test
