#include "offgrid/train/weights.h"

#include <torch/nn/modules.h>

#include "offgrid/train/checkpoint.h"
#include "offgrid/train/fused_adam.h"

#include "support/testing.h"

namespace offgrid::test {
namespace {

using torch::nn::Linear;
using torch::nn::Sequential;

class Weights : public DeviceTest {
 protected:
  static Sequential network() {
    Sequential layers(Linear(3, 4), torch::nn::BatchNorm1d(4));
    layers->to(device());
    return layers;
  }

  // With the parameters embed.weight and head.weight.
  static torch::nn::Module pair_of(const Tensor& embed, const Tensor& head) {
    torch::nn::Module model;
    for (const auto& [name, weight] : {std::pair{"embed", embed}, {"head", head}}) {
      model.register_module(name, std::make_shared<torch::nn::Module>())
          ->register_parameter("weight", weight);
    }
    return model;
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
    EXPECT_TRUE(fails_with([&] { train::load_state_dict(*model, stored, {.strict = strict}); },
                           {"missing: 1.bias, 1.weight", "unexpected: 2.weight",
                            "wrong dtype: 1.running_mean (stored Long [4]",
                            "misshapen: 1.running_var (stored Float [1], needed Float [4])"}));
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

TEST_P(Weights, ThatAreTiedNeedOneNameAndOneValue) {
  const Tensor weight = at::zeros({2, 2}, device());
  const Tensor value = at::tensor({1., 2., 3., kNan}).to(at::kFloat).view({2, 2});
  const std::vector<std::function<Tensor(const Tensor&)>> ties{
      [](const Tensor& x) { return x; }, [](const Tensor& x) { return x.detach(); },
      [](const Tensor& x) { return x.detach().t(); },
      [](const Tensor& x) { return x.detach()[1]; }};
  for (const auto& tie : ties) {
    weight.detach().zero_();
    torch::nn::Module model = pair_of(weight, tie(weight));
    EXPECT_TRUE(fails_with(
        [&] {
          train::load_state_dict(model, {{"embed.weight", value}, {"head.weight", tie(value + 1)}},
                                 {.strict = false});
        },
        {"different values: embed.weight and head.weight"}));
    EXPECT_TRUE(holds(weight, {0, 0, 0, 0}));
    EXPECT_EQ(train::load_state_dict(model, {{"embed.weight", value}}).missing, Names{});
    EXPECT_TRUE(same(weight, value));
    train::load_state_dict(model, {{"embed.weight", 2 * value}, {"head.weight", tie(2 * value)}});
    EXPECT_TRUE(same(weight, 2 * value));
  }
  // Columns share a range of memory, but no element.
  torch::nn::Module apart = pair_of(weight.detach().select(1, 0), weight.detach().select(1, 1));
  EXPECT_TRUE(fails_with([&] { train::load_state_dict(apart, {{"embed.weight", value[0]}}); },
                         {"missing: head.weight"}));
  train::load_state_dict(apart, {{"embed.weight", value[0]}, {"head.weight", value[1]}});
  EXPECT_TRUE(same(weight, value.t()));
}

TEST_P(Weights, ThatPythonStoredOnceLoadStrictly) {
  const std::string path = OFFGRID_SOURCE_DIR "/tests/data/weights/tied_one_name.safetensors";
  const Tensor stored = io::read_safetensors(path).tensors.at("embed.weight");
  for (const bool is_tied : {true, false}) {
    const Tensor embed = at::zeros({5, 3}, device());
    const Tensor head = is_tied ? embed : embed.clone();
    torch::nn::Module model = pair_of(embed, head);
    train::load_weights(model, path);
    EXPECT_TRUE(same(embed, stored));
    EXPECT_TRUE(same(head, stored));
  }
}

TEST_P(Weights, ThatAreTiedResumeAndAreListedOnce) {
  const Tensors weights{leaf({1, 2}), leaf({0, 0})};
  const auto step = [](torch::optim::Optimizer& optimizer, const Tensor& weight) {
    weight.mutable_grad() = weight.detach().square();
    optimizer.step();
  };
  torch::nn::Module first = pair_of(weights[0], weights[0]);
  torch::nn::Module second = pair_of(weights[1], weights[1]);
  EXPECT_EQ(train::unique_parameters(first).size(), 1);
  train::FusedAdam unbroken(first.parameters(), 0.3);
  train::FusedAdam resumed(train::unique_parameters(second), 0.3);
  step(unbroken, weights[0]);
  train::save_checkpoint(folder.path() / "c", {&first, &unbroken}, {1});
  train::load_checkpoint(folder.path() / "c", {&second, &resumed});
  step(unbroken, weights[0]);
  step(resumed, weights[1]);
  EXPECT_TRUE(same(weights[1], weights[0]));
}

TEST_P(Weights, GoToAndFromACastModel) {
  const Sequential saved = network();
  saved->named_buffers()["1.num_batches_tracked"].fill_(100'001);
  train::save_weights(*saved, folder.path() / "w");
  for (const auto dtype : {at::kBFloat16, at::kHalf, at::kFloat, at::kDouble}) {
    Sequential cast = network();
    cast->to(dtype);
    train::load_weights(*cast, folder.path() / "w");
    EXPECT_TRUE(same(cast->parameters().front(), saved->parameters().front().to(dtype)));
    Sequential plain = network();
    train::load_state_dict(*plain, train::state_dict(*cast));
    EXPECT_NEAR(plain->named_buffers()["1.num_batches_tracked"].item<double>(),
                dtype == at::kHalf ? 65504 : 100'001, 512);
  }
}

TEST_P(Weights, AreRefusedIfTheirDtypeWouldChangeThem) {
  const auto load = [](const Tensor& stored, at::ScalarType dtype) {
    torch::nn::Module model;
    const Tensor own =
        model.register_buffer("w", at::zeros({1}, at::device(device()).dtype(dtype)));
    train::load_state_dict(model, {{"w", stored}, {"other", at::ones({1}).to(at::kFloat8_e5m2)}},
                           {.strict = false});
    return own;
  };
  EXPECT_TRUE(holds(load(longs({256}), at::kBFloat16), {256}));
  EXPECT_TRUE(holds(load(longs({7}), at::kInt), {7}));
  for (const auto& pair : std::vector<std::pair<Tensor, at::ScalarType>>{
           {longs({257}), at::kBFloat16},
           {longs({int64_t{1} << 40}), at::kInt},
           {floats({1e5}), at::kHalf},
           {floats({1}), at::kLong},
           {at::ones({1}, at::kComplexFloat), at::kLong},
           {at::ones({1}, at::kComplexFloat), at::kFloat},
           {at::ones({1}).to(at::kFloat8_e4m3fn), at::kFloat},
           {at::empty({2}, at::kBits8), at::kFloat}}) {
    EXPECT_TRUE(fails_with([&] { load(pair.first, pair.second); }, {"wrong dtype: w (stored"}));
  }
}

TEST_P(Weights, UnderAWrongPrefixGetAShortMessageWithTheRightOne) {
  const auto message = [](torch::nn::Module& model, const train::NamedTensors& stored,
                          bool strict) {
    try {
      train::load_state_dict(model, stored, {.strict = strict});
    } catch (const c10::Error& error) {
      return error.msg();
    }
    return std::string();
  };
  Sequential layers;
  for (int i = 0; i < 100; ++i) {
    layers->push_back(Linear(1, 1));
  }
  torch::nn::Module whole;
  whole.register_module("body", layers.ptr());
  for (const bool strict : {true, false}) {
    const std::string inward = message(*layers, train::state_dict(whole), strict);
    EXPECT_TRUE(inward.ends_with(R"(With prefix = "body.", it has 200 of the model's 200 tensors)"))
        << inward;
    EXPECT_LT(inward.size(), 500);
    const std::string outward = message(whole, train::state_dict(*layers), strict);
    EXPECT_NE(outward.find(R"(rename = {{"", "body."}})"), std::string::npos) << outward;
  }
}

OFFGRID_ON_EACH_DEVICE(Weights);

}  // namespace
}  // namespace offgrid::test
