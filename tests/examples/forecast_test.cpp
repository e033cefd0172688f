// train_sphere's networks, ensembles, rollouts and forecasts, on fields that take it no time.
#include "offgrid/io/netcdf.h"
#include "offgrid/io/npy.h"
#include "offgrid/nn/ensemble.h"

#include "examples/trainer_test.h"

namespace offgrid::test {
namespace {

Tensor numbers_in(const nlohmann::json& list) {
  return at::tensor(list.get<std::vector<double>>(), at::kDouble);
}

class Forecast : public TrainerTest {
 protected:
  Forecast() : TrainerTest("train_sphere") { at::manual_seed(0); }

  void write_array(const std::string& name, const Tensor& fields) const {
    io::write_npy(folder.path() / name, fields);
  }

  const std::string brief = " --lead 1 --width 2 --epochs 1";
  const std::string weights = " --weights runs/sphere/model.safetensors";
};
OFFGRID_ON_EACH_DEVICE(Forecast);

TEST_P(Forecast, TrainsAndScoresThroughSeveralSteps) {
  write_array("ramp.npy", at::arange(20, at::kFloat).view({20, 1, 1}).expand({20, 5, 8}));
  const nlohmann::json result =
      result_of("--data ramp.npy --rollout 3 --batch-size 20 --steps 9" + brief);
  EXPECT_EQ(result.at("train_pairs"), 13);
  // The one step's loss is that of persistence, over the variance of the 16 training steps.
  EXPECT_NEAR(result.at("train_loss"), (1 + 4 + 9) / 3.0 / 21.25, 1e-5);
  const nlohmann::json& persistence = result.at("by_step").at("persistence_rmse");
  ASSERT_EQ(persistence.size(), 3);
  EXPECT_NEAR(persistence.at(2).at(0), 3, 1e-9);
  EXPECT_TRUE(has("runs/sphere/error.svg") && has("runs/sphere/spectrum.svg"));
  expect_failure("--data ramp.npy --rollout 16" + brief, "too few for --lead 1 and --rollout 16");
}

TEST_P(Forecast, ReadsArraysAsNeededAndNeverSpansTwo) {
  const Tensor fields = at::randn({20, 2, 5, 8}).cumsum(0);
  fields[3][1][2] = kNan;
  write_array("a.npy", fields.slice(0, 0, 7));
  write_array("b.npy", fields.slice(0, 7));
  const nlohmann::json kept = result_of("--data a.npy b.npy" + brief);
  EXPECT_EQ(kept.at("train_pairs"), 14);
  const nlohmann::json streamed = result_of("--data a.npy --data b.npy --memory 1e-9" + brief);
  EXPECT_TRUE(
      close(numbers_in(streamed.at("test_rmse")), numbers_in(kept.at("test_rmse")), 1e-4, 0));
  write_array("b.npy", fields.slice(1, 1));
  expect_failure("--data a.npy b.npy", "[1, 5, 8], but a.npy has [2, 5, 8]");
  expect_failure("--data a.npy ./a.npy", "is named twice");
}

// Nothing but their deviation can be known of these fields, which makes the best CRPS 1 / sqrt(pi).
TEST_P(Forecast, LearnsTheSpreadOfAnEnsemble) {
  write_array("noise.npy", at::randn({100, 1, 6, 8}));
  const std::string data = "--data noise.npy --grid legendre-gauss --steps 1";
  const nlohmann::json trained =
      result_of(data + brief + " --ensemble 3 --epochs 4 --lr 0.02 --weight-decay 0.1");
  EXPECT_NEAR(trained.at("test_crps").at(0), 0.564, 0.06);
  EXPECT_NEAR(trained.at("test_ssr").at(0), 1, 0.2);
  EXPECT_TRUE(close(numbers_in(result_of(data + weights + " --epochs 0").at("test_crps")),
                    numbers_in(trained.at("test_crps")), 1e-4, 0));
  expect_failure(data + weights + " --ensemble 1", "needs an --ensemble of 2 or more");
}

class ForecastFile : public Forecast {
 protected:
  void SetUp() override {
    Forecast::SetUp();
    if (!io::has_netcdf()) {
      GTEST_SKIP() << "built without netcdf-c";
    }
    fields.values = at::randn({20, 3, 6, 8}).cumsum(0);
    for (const char* level : {"500", "850"}) {
      fields.origins.push_back({.variable = "t", .levels = {{.axis = "level", .label = level}}});
    }
    fields.origins.push_back({.variable = "sst"});
    write("data.nc", fields);
  }

  void write(const std::string& name, const io::GlobalFields& content) const {
    io::write_netcdf(folder.path() / name, content);
  }

  [[nodiscard]] io::GlobalFields forecast_from(const std::string& options) const {
    return io::read_netcdf(
        folder.path() /
        result_of("--predict " + options + weights).at("forecast").get<std::string>());
  }

  io::GlobalFields fields{.units = {"K", "K", "<\xff&\1>"},
                          .latitudes = 75 - 30 * at::arange(6, at::kDouble),
                          .longitudes = 22.5 + 45 * at::arange(8, at::kDouble),
                          .times = 3 * at::arange(20, at::kDouble),
                          .time_units = "hours since 2000-01-01"};
};
OFFGRID_ON_EACH_DEVICE(ForecastFile);

TEST_P(ForecastFile, GoesOnFromItsOwnForecast) {
  fields.values.select(1, 2).slice(2, 0, 3) = kNan;
  write("data.nc", fields);
  for (const std::string model : {"unet", "sfno --layers 2", "fcn3 --layers 2 --scale-factor 2"}) {
    SCOPED_TRACE(model);
    succeed("--data data.nc --zenith yes --model " + model + brief + " --lead 2");
    const io::GlobalFields whole = forecast_from("data.nc --steps 3");
    EXPECT_TRUE(holds(whole.times, {63, 69, 75}));
    EXPECT_EQ(whole.names, std::vector<std::string>({"t[500]", "t[850]", "sst"}));
    EXPECT_EQ(std::tie(whole.units, whole.time_units), std::tie(fields.units, fields.time_units));
    EXPECT_TRUE(whole.latitudes.equal(fields.latitudes) &&
                whole.longitudes.equal(fields.longitudes));
    EXPECT_TRUE(whole.values[2].isnan().equal(fields.values[0].isnan()));
    write("mine.nc", whole);
    const io::GlobalFields rest = forecast_from("mine.nc --from 0 --steps 2");
    EXPECT_TRUE(holds(rest.times, {69, 75}));
    EXPECT_TRUE(close(rest.values, whole.values.slice(0, 1), 1e-5, 1e-5));
  }
  EXPECT_NE(text_of("runs/sphere/forecast_spectrum.svg").find("&#60;\uFFFD&#38; &#62;"),
            std::string::npos);
}

TEST_P(ForecastFile, WritesAndScoresAnEnsemble) {
  succeed("--data data.nc --model fcn3 --layers 2 --ensemble 2 --rollout 2" + brief);
  const io::GlobalFields forecast = forecast_from("data.nc --from 18 --steps 2 --ensemble 5");
  const auto scores = nlohmann::json::parse(text_of("run.out")).at("by_step");
  // The reader's channels are by level and then by member.
  const Tensor members = forecast.values[0].view({1, 3, 5, 6, 8}).transpose(1, 2);
  const Tensor truth = fields.values.slice(0, 19);
  const ops::SphereGrid grid(6, 8, "cell-centred");
  const nn::EnsembleScores expected = nn::ensemble_scores(members, truth, grid);
  for (const auto& [name, values] : {std::pair("test_crps", nn::crps(members, truth, grid)),
                                     {"test_rmse", expected.rmse},
                                     {"test_spread", expected.spread},
                                     {"test_ssr", expected.ssr}}) {
    EXPECT_TRUE(close(numbers_in(scores.at(name).at(0)), values[0].to(at::kDouble), 1e-4, 0))
        << name;
    EXPECT_TRUE(scores.at(name).at(1).at(0).is_null());
  }
  EXPECT_TRUE(has("runs/sphere/forecast_error.svg"));

  // A model that has learnt nothing keeps each member as it is.
  succeed("--data data.nc --epochs 0 --lead 1 --width 2 --out still");
  succeed(
      "--predict runs/sphere/forecast.nc --weights still/model.safetensors --steps 1 --out still");
  const io::GlobalFields more = io::read_netcdf(folder.path() / "still/forecast.nc");
  EXPECT_EQ(more.names, forecast.names);
  EXPECT_TRUE(more.values[0].equal(forecast.values[1]));
  expect_failure("--predict runs/sphere/forecast.nc --ensemble 3" + weights, "has 5 members");
  expect_failure("--predict data.nc --ensemble 3 --weights still/model.safetensors",
                 "was trained without --ensemble");
}

TEST_P(ForecastFile, NamesWhatDiffersInAStart) {
  succeed("--data data.nc --zenith yes" + brief);
  const auto before = files_in("runs/sphere");
  const auto refuses = [&](const std::string& cause, const auto& change) {
    io::GlobalFields start = fields;
    start.values = fields.values.clone();
    change(start);
    write("start.nc", start);
    expect_failure("--predict start.nc" + weights, cause);
  };
  refuses("on 6 latitudes and 8 longitudes, but start.nc has 6 and 4", [](auto& start) {
    start.values = start.values.slice(3, 0, 8, 2);
    start.longitudes = start.longitudes.slice(0, 0, 8, 2);
  });
  refuses("--grid cell-centred, but the latitudes of start.nc are equiangular",
          [](auto& start) { start.latitudes = at::linspace(90, -90, 6); });
  refuses("longitudes from 22.5, but those of start.nc start at 0",
          [](auto& start) { start.longitudes = start.longitudes - 22.5; });
  refuses("has no field 'sst'", [](auto& start) { start.origins[2].variable = "sp"; });
  refuses("the channel 't[850]', but start.nc has only t[500], t[700]",
          [](auto& start) { start.origins[1].levels[0].label = "700"; });
  refuses("'sst' has no values in step 19", [](auto& start) { start.values[19][2] = kNan; });
  refuses("check the units", [](auto& start) {
    start.values.select(1, 2) /= 1000;
    start.units[2] = "kK";
  });
  refuses("check the units", [](auto& start) { start.values.select(1, 0) += 273; });
  refuses("has no dates", [](auto& start) { start.calendar = "360_day"; });
  expect_failure("--predict data.nc --from 20" + weights, "has the steps 0 to 19");
  expect_failure("--predict data.nc", "--predict needs --weights");
  EXPECT_EQ(files_in("runs/sphere"), before);
}

TEST_P(ForecastFile, NamesTheChannelsOfAnArrayAndTakesNoForecastForTheTruth) {
  succeed("--data data.nc" + brief);
  write_array("start.npy", fields.values);
  const io::GlobalFields whole = forecast_from("start.npy --steps 3");
  EXPECT_EQ(whole.names, std::vector<std::string>({"t[500]", "t[850]", "sst"}));
  EXPECT_EQ(whole.units.front(), "K");
  const io::GlobalFields rest = forecast_from("runs/sphere/forecast.nc --from 0 --steps 2");
  EXPECT_TRUE(close(rest.values, whole.values.slice(0, 1), 1e-5, 1e-5));
  EXPECT_FALSE(nlohmann::json::parse(text_of("run.out")).contains("by_step"));
}

TEST_P(ForecastFile, DrawsOtherNoiseForAnotherStart) {
  succeed("--data data.nc --model sfno --layers 2 --zenith no --ensemble 2" + brief);
  const auto difference = [&](double shift) {
    write_array("start.npy", fields.values.slice(0, -1) + shift);
    const Tensor members = forecast_from("start.npy --steps 1").values[0];
    return members[-1] - members[-2];  // of sst
  };
  const Tensor first = difference(0);
  EXPECT_TRUE(close(difference(0), first, 1e-5, 1e-5));
  EXPECT_GT((difference(1e-3) - first).std().item<double>(), 0.5 * first.std().item<double>());
}

TEST_P(ForecastFile, AsksForTheHoursThatAnArrayCannotTell) {
  write_array("data.npy", fields.values);
  succeed("--data data.npy" + brief);
  expect_failure("--predict data.nc --grid equiangular" + weights, "pass --lead-hours");
  const io::GlobalFields dated =
      forecast_from("data.nc --steps 2 --lead-hours 3 --grid equiangular");
  EXPECT_TRUE(holds(dated.times, {60, 63}));
  const io::GlobalFields counted = forecast_from("data.npy --steps 2");
  EXPECT_TRUE(holds(counted.times, {1, 2}));
  EXPECT_TRUE(close(counted.values, dated.values, 1e-5, 1e-5));
}

}  // namespace
}  // namespace offgrid::test
