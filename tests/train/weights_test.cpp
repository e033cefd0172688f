#include "offgrid/train/weights.h"

#include <torch/nn/modules.h>

#include "support/testing.h"

namespace offgrid::test {
namespace {

using torch::nn::Linear;
using torch::nn::Sequential;
using Names = std::vector<std::string>;

class Weights : public DeviceTest {
 protected:
  static Sequential network() {
    Sequential layers(Linear(3, 4), torch::nn::BatchNorm1d(4));
    layers->to(device());
    return layers;
  }

  ScratchFolder folder;
};

TEST_P(Weights, GoThroughAFileIntoAnotherDtype) {
  Sequential saved = network();
  saved->forward(at::randn({5, 3}, device()));
  train::save_weights(*saved, folder.path() / "w", {{"note", "mine"}});
  Sequential loaded = network();
  const Tensor weight = loaded->parameters().front();
  weight.set_data(weight.to(at::kDouble));
  train::load_weights(*loaded, folder.path() / "w");
  EXPECT_TRUE(same(weight, saved->parameters().front().to(at::kDouble)));
  EXPECT_EQ(weight.scalar_type(), at::kDouble);
  EXPECT_TRUE(weight.requires_grad());
  EXPECT_TRUE(holds(loaded->named_buffers()["1.num_batches_tracked"], {1}));
  EXPECT_EQ(io::read_safetensors(folder.path() / "w").metadata["note"], "mine");
}

TEST_P(Weights, ReportEveryMismatchAndChangeNothing) {
  Sequential model = network();
  const Tensor before = model->parameters().front().detach().clone();
  train::NamedTensors stored = train::state_dict(*network());
  stored.erase("1.bias");
  stored.erase("1.weight");
  stored["2.weight"] = at::ones({1});
  stored["1.running_var"] = at::ones({1});
  stored["1.running_mean"] = at::ones({4}, at::kLong);
  for (const bool strict : {true, false}) {
    EXPECT_TRUE(fails_with(
        [&] { train::load_state_dict(*model, stored, {.strict = strict}); },
        {"missing: 1.bias, 1.weight", "unexpected: 2.weight", "1.running_mean (stored Long [4]",
         "1.running_var (stored Float [1], needed Float [4])"}));
  }
  EXPECT_TRUE(same(model->parameters().front(), before));
}

TEST_P(Weights, AreRenamedSkippedOrLeftOut) {
  Linear model(1, 1);
  model->to(device());
  const train::NamedTensors stored{{"module.weight", at::full({1, 1}, 7.0)},
                                   {"head.bias", at::ones({9})},
                                   {"step", at::ones({})}};
  train::LoadOptions options{.rename = {{"module.", ""}, {"head.", ""}}, .skip = {"head."}};
  EXPECT_TRUE(
      fails_with([&] { train::load_state_dict(*model, stored, options); }, {"missing: bias"}));
  options.strict = false;
  const train::LoadReport report = train::load_state_dict(*model, stored, options);
  EXPECT_EQ(report.missing, Names{"bias"});
  EXPECT_EQ(report.unexpected, Names{"step"});
  EXPECT_TRUE(holds(model->weight, {7}));
  options.rename.emplace_back("step", "weight");
  EXPECT_TRUE(fails_with([&] { train::load_state_dict(*model, stored, options); },
                         {"two tensors the name 'weight'"}));
}

OFFGRID_ON_EACH_DEVICE(Weights);

}  // namespace
}  // namespace offgrid::test
