// Compares a model whose samples are split among processes with the same model in one.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "offgrid/train/data_parallel.h"
#include "offgrid/train/domain.h"

#include "train/processes.h"

namespace offgrid::test {

// From the whole inputs to the whole result, which each member of a split model has too.
using WholeCall = std::function<Tensor(torch::nn::Module&, const Tensors&, const train::Domain&)>;

struct SplitCase {
  std::shared_ptr<torch::nn::Module> model;
  Tensors inputs;
  WholeCall call;
  int steps = 1;
};

class SplitTest : public DeviceTest {
 protected:
  void SetUp() override {
    DeviceTest::SetUp();
    require_gloo();
  }

  // On Gloo with each of `sizes`, and on a GPU in an NCCL group of one too.
  static void in_groups(const std::vector<int64_t>& sizes,
                        const std::function<void(const train::ProcessGroup&)>& body) {
    const auto run = [&](int64_t size, at::Device messages) {
      as_processes(size, [&](const train::Rendezvous& place) {
        SCOPED_TRACE(c10::str("rank ", place.rank, " of ", size));
        const BackwardOnThisThread own_pass;  // the members would wait for each other in one thread
        EXPECT_NO_THROW(body(train::ProcessGroup(place, messages, std::chrono::seconds(60))));
      });
    };
    for (const int64_t size : sizes) {
      run(size, at::kCPU);
    }
    if (device().is_cuda()) {
      run(1, device());
    }
  }

  // Results, the gradients of inputs and parameters, and the weights after the case's steps.
  static void expect_as_one_process(const std::vector<SplitCase>& cases, double tolerance = 2e-5) {
    std::vector<Tensors> expected;
    for (const SplitCase& each : cases) {
      each.model->to(device());
      expected.push_back(outcome(each, {}, train::DataParallel(std::nullopt, device())));
    }
    in_groups({2, 3, 4}, [&](const train::ProcessGroup& group) {
      const train::DataParallel world(group);
      for (size_t i = 0; i < cases.size(); ++i) {
        const Tensors found = outcome(cases[i], group, world);
        ASSERT_EQ(found.size(), expected[i].size());
        double largest = 0;  // since some gradients are 0 but for rounding
        for (const Tensor& tensor : expected[i]) {
          largest = std::max(largest, tensor.abs().max().item<double>());
        }
        for (size_t j = 0; j < found.size(); ++j) {
          const double size = std::max(expected[i][j].abs().max().item<double>(), largest / 100);
          EXPECT_TRUE(close(found[j], expected[i][j], 0, tolerance * size))
              << "tensor " << j << " of case " << i << ", a " << cases[i].model->name();
        }
      }
    });
  }

 private:
  static Tensor as_real(const Tensor& x) { return x.is_complex() ? at::view_as_real(x) : x; }

  static Tensors outcome(const SplitCase& each, const train::Domain& domain,
                         const train::DataParallel& world) {
    const std::shared_ptr<torch::nn::Module> model = each.model->clone();
    train::split_sample(*model, domain);
    Tensors leaves = model->parameters();
    Tensors inputs;
    for (const Tensor& input : each.inputs) {
      inputs.push_back(input.to(device()).clone());
      if (!at::isIntegralType(input.scalar_type(), /*includeBool=*/true)) {
        leaves.push_back(inputs.back().requires_grad_());
      }
    }
    Tensors found;
    for (int step = 0; step < each.steps; ++step) {
      const Tensor y = as_real(each.call(*model, inputs, domain));
      const Tensor targets = at::arange(y.numel(), y.options().dtype(at::kFloat)).cos().view_as(y);
      world.backward((y - targets).square().mean(), leaves);
      if (step == 0) {
        found.push_back(y.detach().clone());
      }
      for (const Tensor& leaf : leaves) {
        if (step == 0) {
          found.push_back(as_real(leaf.grad().resolve_conj()).clone());
        }
        leaf.detach().sub_(std::exchange(leaf.mutable_grad(), {}), 0.01);
      }
    }
    for (const Tensor& parameter : model->parameters()) {
      found.push_back(as_real(parameter.detach()));
    }
    return found;
  }
};

// A model without layers, for a function.
struct NoLayers : torch::nn::Cloneable<NoLayers> {
  void reset() override {}
};

}  // namespace offgrid::test
