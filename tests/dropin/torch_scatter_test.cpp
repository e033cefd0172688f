// Saved TorchScript models that call torch_scatter, against ATen's own reductions.
#include <sstream>

#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/frontend/resolver.h>
#include <torch/csrc/jit/frontend/sugared_value.h>
#include <torch/csrc/jit/serialization/import.h>

#include "support/testing.h"

namespace offgrid::test {
namespace {

namespace jit = torch::jit;

// Gives scripts the name that Python spells torch.ops.torch_scatter.
struct TorchScatterResolver : jit::NativeResolver {
  std::shared_ptr<jit::SugaredValue> resolveValue(const std::string& name,
                                                  jit::GraphFunction& function,
                                                  const jit::SourceRange& place) override {
    return name == "torch_scatter" ? std::make_shared<jit::BuiltinModule>(name)
                                   : NativeResolver::resolveValue(name, function, place);
  }
};

class DropIn : public DeviceTest {
 protected:
  static constexpr int64_t kGroups = 5;

  // Runs `body` from a saved model, often enough for TorchScript to optimise it.
  static c10::IValue run(const std::string& body, const Tensor& x) {
    jit::Module model("Model");
    model.define("def forward(self, x, index, indptr):\n  " + body + "\n",
                 std::make_shared<TorchScatterResolver>());
    std::stringstream file;
    model.save(file);
    jit::Module loaded = jit::load(file);
    c10::IValue result;
    for (int i = 0; i < 3; ++i) {
      result = loaded.forward({x, index(), longs({0, 3, 3, 4, 7, 7})});
    }
    return result;
  }

  static void expect_same(const std::string& call, const Tensor& x, const Tensor& expected) {
    SCOPED_TRACE(call);
    const Tensor actual = run("return torch_scatter." + call, x).toTensor();
    EXPECT_TRUE(close(actual, expected, 1e-12, 1e-12));
    const Tensor weights = at::randn_like(expected);
    EXPECT_TRUE(
        close(gradient(actual * weights, x), gradient(expected * weights, x), 1e-12, 1e-12));
  }

  static Tensor index() { return longs({0, 0, 0, 2, 3, 3, 3}); }
  static Tensor rows(int64_t count) {
    return at::randn({count, 3}, at::TensorOptions(device()).dtype(at::kDouble)).requires_grad_();
  }
  static Tensor reduced(const Tensor& x, const std::string& reduce, double empty = 0) {
    return x.new_full({kGroups, 3}, empty)
        .scatter_reduce(0, index().unsqueeze(1).expand_as(x), x, reduce, /*include_self=*/false);
  }
};
OFFGRID_ON_EACH_DEVICE(DropIn);

TEST_P(DropIn, GivesTheValuesAndGradientsOfEachReduction) {
  const Tensor x = rows(7);
  for (const std::string name : {"sum", "mean", "min", "max"}) {
    const bool has_arg = name == "min" || name == "max";
    for (const std::string& call : {"scatter_" + name + "(x, index, 0, None, 5)",
                                    "segment_" + name + "_coo(x, index, None, 5)",
                                    "segment_" + name + "_csr(x, indptr, None)"}) {
      expect_same(call + (has_arg ? "[0]" : ""), x, reduced(x, (has_arg ? "a" : "") + name));
    }
  }
  expect_same("scatter_mul(x, index, 0, None, 5)", x, reduced(x, "prod", 1));
}

TEST_P(DropIn, Gathers) {
  const Tensor x = rows(kGroups);
  expect_same("gather_coo(x, index, None)", x, x.index_select(0, index()));
  expect_same("gather_csr(x, indptr, None)", x, x.index_select(0, index()));
}

TEST_P(DropIn, GivesTheWinnersAndInfersTheSize) {
  const Tensor x = floats({1, 9, 2, 4, 5, 6, 8});
  EXPECT_TRUE(
      holds(run("return torch_scatter.scatter_max(x, index, -1, None, None)[1]", x).toTensor(),
            {1, 7, 3, 6}));
}

// The call's result is not used, so only its schema keeps it alive.
TEST_P(DropIn, WritesIntoOut) {
  const std::string body =
      "out = torch.ones_like(x[:4])\n  torch_scatter.scatter_sum(x, index, 0, out, None)\n  return "
      "out";
  EXPECT_TRUE(holds(run(body, floats({1, 9, 2, 4, 5, 6, 8})).toTensor(), {13, 1, 5, 20}));
}

TEST_P(DropIn, GivesTheCudaVersionOrMinusOne) {
  const int64_t version = run("return torch_scatter.cuda_version()", rows(1)).toInt();
  EXPECT_TRUE(OFFGRID_CUDA != 0 ? version >= 12060 : version == -1) << version;
}

}  // namespace
}  // namespace offgrid::test
