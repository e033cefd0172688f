#include <nlohmann/json.hpp>

#include "offgrid/io/npy.h"
#include "offgrid/io/safetensors.h"

#include "support/program_test.h"

namespace offgrid::test {
namespace {

class TrainSphere : public ProgramTest {
 protected:
  TrainSphere() : ProgramTest("train_sphere") {}

  [[nodiscard]] nlohmann::json result() const { return nlohmann::json::parse(text_of("run.out")); }
};
OFFGRID_ON_EACH_DEVICE(TrainSphere);

TEST_P(TrainSphere, BeatsPersistenceOnAGeneratedFlow) {
  ASSERT_EQ(run("--epochs 3 --width 8 --out result"), 0) << text_of("run.err");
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

TEST_P(TrainSphere, ExplainsBadInput) {
  const Tensor fields = at::rand({20, 2, 5, 8});
  io::write_npy(folder.path() / "short.npy", fields);
  io::write_npy(folder.path() / "flat.npy", fields[0][0]);
  fields[7][1][2][3] = kNan;
  io::write_npy(folder.path() / "gap.npy", fields);
  expect_failure("--data short.npy", "20 time steps, too few for --lead 4");
  expect_failure("--data flat.npy", "but has shape [5, 8]");
  expect_failure("--data gap.npy",
                 "1 missing values (NaN or infinity); the first is at [time, channel, latitude, "
                 "longitude] = [7, 1, 2, 3]");
  expect_failure("--data short.npy --grid cubed", "unknown grid 'cubed'");
  expect_failure("--lead 0", "--lead");
}

}  // namespace
}  // namespace offgrid::test
