// BatchNorm over processes, against one process that has the whole batch.
#include <map>
#include <numeric>
#include <utility>

#include <torch/csrc/autograd/autograd.h>
#include <torch/nn/modules.h>
#include <torch/optim/sgd.h>

#include "offgrid/models/voxel_backbone.h"
#include "offgrid/nn/edge_conv.h"
#include "offgrid/nn/pointnet2.h"
#include "offgrid/nn/shared_statistics.h"
#include "offgrid/nn/sparse_conv.h"
#include "offgrid/train/autocast.h"
#include "offgrid/train/captured_step.h"
#include "offgrid/train/data_parallel.h"
#include "offgrid/train/recompute.h"

#include "statistics/networks.h"
#include "support/kernels_run.h"
#include "train/processes.h"
#include "train_graph/node_norm.h"

namespace offgrid::test {
namespace {

using train::ProcessGroup;
using train::Share;
using ShareSizes = std::vector<int64_t>;
using Findings = std::map<std::string, Tensor>;

Share share_at(const ShareSizes& sizes, int64_t rank) {
  const int64_t begin = std::reduce(sizes.begin(), sizes.begin() + rank);
  return {begin, begin + sizes[rank]};
}

// One process's copy of a network, and its samples.
struct Member {
  Member(const NormNetwork& network_, ProcessGroup group_, Share samples_)
      : network(network_),
        group(std::move(group_)),
        samples(samples_),
        model(network.model->clone()),
        x(network.features.slice(0, samples.begin, samples.end).clone().requires_grad_()) {
    nn::share_batch_statistics(*model, group);
  }

  [[nodiscard]] Tensor forward() const { return network.run(*model, x, samples); }

  // All members' rows, in order.
  [[nodiscard]] Tensor joined(const Tensor& own) const {
    const Tensor flat = own.detach().flatten().to(at::kDouble);
    const int64_t values = flat.numel() / std::max<int64_t>(samples.size(), 1);
    const auto each = static_cast<int64_t>(
        train::all_reduce(at::scalar_tensor(samples.begin == 0 ? values : 0), group).item<float>());
    return train::all_reduce(
        at::constant_pad_nd(flat, {samples.begin * each, (kNormSamples - samples.end) * each}),
        group);
  }

  void note_gradients(Findings& findings) const {
    findings["gradient of x"] = joined(x.grad());
    for (const auto& parameter : model->named_parameters()) {
      const Tensor& own = parameter->grad();
      findings["gradient of " + parameter.key()] =
          train::all_reduce(own.defined() ? own : at::zeros_like(*parameter), group);
    }
  }

  void note_state(Findings& findings) const {
    for (const auto& tensors : {model->named_parameters(), model->named_buffers()}) {
      for (const auto& tensor : tensors) {
        findings[tensor.key()] = tensor->detach().clone();
      }
    }
  }

  const NormNetwork& network;
  ProcessGroup group;
  Share samples;
  std::shared_ptr<torch::nn::Module> model;
  Tensor x;
};

using Experiment = std::function<Findings(const Member&)>;

Tensor loss_of(const Tensor& y) { return (y + 0.5).sin().sum(); }

Findings after_one_pass(const Member& member, const Tensor& y) {
  Findings findings{{"output", member.joined(y)}};
  loss_of(y).backward();
  member.note_gradients(findings);
  member.note_state(findings);
  return findings;
}

Findings twenty_steps(const Member& member) {
  Findings findings = after_one_pass(member, member.forward());
  const train::DataParallel world(member.group);
  torch::optim::SGD optimizer(member.model->parameters(), 0.01);
  for (int step = 0; step < 20; ++step) {
    optimizer.zero_grad();
    const Tensor y = member.forward();
    // The weights differ, as the shares do.
    const auto own = static_cast<double>(std::max<int64_t>(y.numel(), 1));
    world.backward(loss_of(y) / own, member.model->parameters(),
                   own / static_cast<double>(findings["output"].numel()));
    optimizer.step();
  }
  member.note_state(findings);
  return findings;
}

Findings second_derivatives(const Member& member) {
  const Tensor first = torch::autograd::grad({loss_of(member.forward())}, {member.x}, {},
                                             /*retain_graph=*/true, /*create_graph=*/true)[0];
  Findings findings{{"first derivative", member.joined(first)}};
  first.square().sum().backward();
  member.note_gradients(findings);
  member.note_state(findings);
  return findings;
}

Findings recomputed_pass(const Member& member) {
  if (member.group.communicator() == nullptr) {
    return after_one_pass(member, member.forward());
  }
  const auto run = [&](const Tensor& x) {
    return member.network.run(*member.model, x, member.samples);
  };
  return after_one_pass(member, train::checkpoint_activations(run, member.x));
}

struct Trial {
  std::vector<ShareSizes> divisions;
  at::Device device = at::kCPU;
  at::Device group_device = at::kCPU;
  at::ScalarType dtype = at::kFloat;
  double tolerance = 2e-4;  // as a part of a tensor's largest value, or of 1
  std::function<bool(const NormNetwork&)> takes = [](const NormNetwork&) { return true; };
};

void expect_as_one_process(const Experiment& experiment, const Trial& trial) {
  std::vector<NormNetwork> networks = norm_networks(trial.device, trial.dtype);
  std::erase_if(networks, std::not_fn(trial.takes));
  ASSERT_FALSE(networks.empty());
  std::vector<Findings> expected;
  expected.reserve(networks.size());
  for (const NormNetwork& network : networks) {
    expected.push_back(experiment({network, {std::nullopt, at::kCPU}, {0, kNormSamples}}));
  }
  for (const ShareSizes& sizes : trial.divisions) {
    as_processes(std::ssize(sizes), [&](const train::Rendezvous& place) {
      // Autograd has one thread for a GPU, in which one member would wait for the next.
      const BackwardOnThisThread own_thread;
      const ProcessGroup group(place, trial.group_device, std::chrono::seconds(30));
      for (size_t i = 0; i < networks.size(); ++i) {
        SCOPED_TRACE(c10::str(networks[i].name, ", rank ", place.rank, " of ", sizes));
        const Findings found = experiment({networks[i], group, share_at(sizes, place.rank)});
        for (const auto& [name, tensor] : expected[i]) {
          const double scale = std::max(tensor.abs().max().item<double>(), 1.0);
          EXPECT_TRUE(close(found.at(name), tensor, 0, trial.tolerance * scale)) << name;
        }
      }
    });
  }
}

auto named(const Names& names) {
  return [=](const NormNetwork& network) { return std::ranges::count(names, network.name) > 0; };
}

bool is_twice_differentiable(const NormNetwork& network) { return network.has_second_derivative; }

class SharedStatistics : public DeviceTest {
 protected:
  void SetUp() override {
    DeviceTest::SetUp();
    require_gloo();
  }

  // Runs `body` in two processes, with a group on the CPU.
  static void as_pair(const std::function<void(const ProcessGroup&)>& body) {
    as_processes(2, [&](const train::Rendezvous& place) {
      const BackwardOnThisThread own_thread;
      body(ProcessGroup(place, at::kCPU, std::chrono::seconds(30)));
    });
  }
};

TEST_P(SharedStatistics, TrainInTwoProcessesAsInOne) {
  expect_as_one_process(twenty_steps, {.divisions = {{3, 2}}, .device = device()});
}

// Messages are slow among more threads than cores, so each division takes one network.
TEST_P(SharedStatistics, TrainInMoreProcessesAsInOne) {
  expect_as_one_process(twenty_steps,
                        {.divisions = {{4, 0, 1}}, .device = device(), .takes = named({"points"})});
  expect_as_one_process(
      twenty_steps, {.divisions = {{0, 1, 2, 2}}, .device = device(), .takes = named({"SpUNet"})});
}

TEST_P(SharedStatistics, AreExactInFloat64) {
  expect_as_one_process(
      [](const Member& member) { return after_one_pass(member, member.forward()); },
      {.divisions = {{0, 1, 2, 2}}, .device = device(), .dtype = at::kDouble, .tolerance = 1e-10});
}

TEST_P(SharedStatistics, HaveSecondDerivatives) {
  expect_as_one_process(
      second_derivatives,
      {.divisions = {{1, 0, 4}}, .device = device(), .takes = is_twice_differentiable});
}

TEST_P(SharedStatistics, AreUpdatedOnceUnderActivationCheckpointing) {
  expect_as_one_process(recomputed_pass, {.divisions = {{1, 0, 4}}, .device = device()});
}

TEST_P(SharedStatistics, FollowAutocast) {
  const auto narrow_pass = [](const Member& member) {
    const auto forward = [&] {
      const train::AutocastGuard autocast(device().type(), at::kBFloat16);
      return member.forward();
    };
    const Tensor y = forward();
    EXPECT_EQ(y.scalar_type(), at::kBFloat16);
    return after_one_pass(member, y.to(at::kFloat));
  };
  expect_as_one_process(narrow_pass, {.divisions = {{1, 0, 4}},
                                      .device = device(),
                                      .tolerance = 0.1,
                                      .takes = named({"points", "dense"})});
}

TEST_P(SharedStatistics, RecordTheBackwardPassOfAnAutocastCall) {
  nn::SharedMlp mlp(nn::SharedMlpOptions({4, 8}).activations({ops::Activation::none()}));
  mlp->to(device());
  nn::share_batch_statistics(*mlp, [](const Tensor& sums) { return 2 * sums; });
  const Tensor x = at::randn({30, 4}, device()).to(at::kBFloat16).requires_grad_();
  const auto slope = [&](bool is_recorded) {
    Tensor y;
    {
      const train::AutocastGuard autocast(device().type(), at::kBFloat16);
      y = mlp(x);
    }
    return gradient(loss_of(y.to(at::kFloat)), x, is_recorded);
  };
  EXPECT_TRUE(close(slope(true), slope(false), 0.03, 0.05));
}

TEST_P(SharedStatistics, LoseNothingToALargeMean) {
  const Tensor all = (at::randn({700, 3}) + at::arange(700).unsqueeze(1) / 300 + 1e4).to(device());
  const auto [variance, mean] = at::var_mean(all.to(at::kDouble), 0, /*unbiased=*/true);
  as_pair([&, &variance = variance, &mean = mean](const ProcessGroup& group) {
    nn::SyncBatchNorm norm(torch::nn::BatchNormOptions(3).momentum(1));
    norm->to(device());
    nn::share_batch_statistics(*norm, group);
    norm(group.rank() == 0 ? all.slice(0, 0, 100) : all.slice(0, 100));
    EXPECT_TRUE(close(norm->running_mean, mean, 1e-7, 0));
    EXPECT_TRUE(close(norm->running_var, variance, 1e-6, 0));
  });
}

TEST_P(SharedStatistics, NeedTwoRowsInAll) {
  as_pair([](const ProcessGroup& group) {
    const auto rank = static_cast<double>(group.rank());
    const nn::SparseBatchNorm norm(2);
    nn::EdgeConv conv(torch::nn::Sequential(torch::nn::Linear(4, 2), nn::SyncBatchNorm(2)));
    torch::nn::ModuleList both(norm, conv);
    both->to(device());
    nn::share_batch_statistics(*both, group);
    const auto normalize = [&](int64_t rows) {
      return norm.ptr()->normalize(at::full({rows, 2}, 2.0 * rank, device()));
    };
    EXPECT_EQ(normalize(0).size(0), 0);
    EXPECT_TRUE(holds(norm->running_var, {1, 1}));
    EXPECT_TRUE(fails_with([&] { normalize(group.rank()); }, {"more than one value"}));
    const Tensor edges = at::zeros({2, group.rank()}, at::device(device()).dtype(at::kLong));
    EXPECT_TRUE(
        fails_with([&] { conv(at::ones({1, 2}, device()), edges); }, {"more than one edge"}));
    EXPECT_TRUE(close(normalize(1), at::full({1, 2}, 2.0 * rank - 1), 0, 1e-3));
  });
}

TEST_P(SharedStatistics, ExposeAProcessThatLeavesOutItsBackwardPass) {
  as_pair([](const ProcessGroup& group) {
    nn::SyncBatchNorm norm(2);
    norm->to(device());
    nn::share_batch_statistics(*norm, group);
    const Tensor x = at::arange(6.0, device()).view({3, 2});
    const Tensor y = norm(x);
    EXPECT_TRUE(
        fails_with([&] { group.rank() == 0 ? y.sum().backward() : static_cast<void>(norm(x)); },
                   {"made another call"}));
  });
}

TEST_P(SharedStatistics, LeaveOutTheGraphTrainersPadding) {
  const Tensor nodes = at::randn({7, 3}, device());
  torch::nn::BatchNorm1d plain(3);
  plain->to(device());
  const Tensor expected = plain(nodes);
  as_pair([&](const ProcessGroup& group) {
    const Share own = share_at({5, 2}, group.rank());
    examples::NodeNorm norm(3);
    norm.to(device());
    nn::share_batch_statistics(norm, group);
    norm.is_node = (at::arange(6, device()) < own.size()).to(at::kFloat).unsqueeze(1);
    const Tensor y = norm.forward(
        at::constant_pad_nd(nodes.slice(0, own.begin, own.end), {0, 0, 0, 6 - own.size()}, 9));
    EXPECT_TRUE(close(y.slice(0, 0, own.size()), expected.slice(0, own.begin, own.end), 0, 1e-5));
    EXPECT_TRUE(close(norm.running_var, plain->running_var, 0, 1e-6));
  });
}

OFFGRID_ON_EACH_DEVICE(SharedStatistics);

TEST_F(CudaNccl, SharesStatisticsInAGroupOfOne) {
  Trial trial{.divisions = {{kNormSamples}}, .device = at::kCUDA, .group_device = at::kCUDA};
  expect_as_one_process(twenty_steps, trial);
  trial.takes = is_twice_differentiable;
  expect_as_one_process(second_derivatives, trial);
}

TEST_F(CudaNccl, SharesStatisticsInTheFusedKernelsOfACapturedStep) {
  as_processes(1, [](const train::Rendezvous& place) {
    const Tensor xyz = at::rand({2, 64, 3}, at::kCUDA);
    nn::SetAbstraction layer(nn::SetAbstractionOptions(8, {{0.5, 8, {0, 8, 16}}}));
    nn::SharedMlp head(nn::SharedMlpOptions({16, 4}));
    torch::nn::ModuleList shared(layer, head);
    shared->to(at::kCUDA);
    const auto alone = shared->clone();
    nn::share_batch_statistics(*shared, ProcessGroup(place, at::kCUDA));
    const auto loss = [&](const torch::nn::Module& model) {
      const auto parts = model.children();
      const Tensor y = std::get<1>(parts[0]->as<nn::SetAbstraction>()->forward(xyz));
      return loss_of(parts[1]->as<nn::SharedMlp>()->forward(y));
    };
    train::CapturedStep step(shared->parameters(), [&] { return loss(*shared); });
    const Names kernels = kernels_of([&] { step(); });
    for (const char* kernel : {"forward_pass", "backward_pass", "shared_norms", "shared_terms",
                               "finish_shared_columns"}) {
      EXPECT_TRUE(has_kernel(kernels, kernel));
    }
    loss(*alone);
    for (int replay = 0; replay < 3; ++replay) {
      xyz.uniform_();
      step();
      alone->zero_grad();
      loss(*alone).backward();
    }
    for (const auto& parameter : alone->named_parameters()) {
      EXPECT_TRUE(
          close(shared->named_parameters()[parameter.key()].grad(), parameter->grad(), 1e-4, 1e-4))
          << parameter.key();
    }
    for (const auto& buffer : alone->named_buffers()) {
      EXPECT_TRUE(close(shared->named_buffers()[buffer.key()], *buffer, 1e-5, 1e-6))
          << buffer.key();
    }
  });
}

// Stands for two processes with the same share, and counts the messages.
ops::ProcessSum twin_process(int& messages) {
  return [&messages](const Tensor& x) {
    ++messages;
    return 2 * x;
  };
}

TEST_F(CudaNccl, SharesStatisticsOfOneRowInACapturedStep) {
  nn::SyncBatchNorm norm(torch::nn::BatchNormOptions(4).momentum(0.5));
  norm->to(at::kCUDA);
  int messages = 0;
  nn::share_batch_statistics(*norm, twin_process(messages));
  const Tensor row = at::ones({1, 4}, at::kCUDA);
  train::CapturedStep step(norm->parameters(), [&] { return norm(row).sum(); });
  for (int i = 0; i < 3; ++i) {
    step();
  }
  EXPECT_TRUE(close(norm->running_mean, 0.875 * row[0], 0, 1e-6));
}

TEST(ShareBatchStatistics, SendsOneMessageForEachLayerAndDirectionInTrainingAlone) {
  nn::SetAbstraction layer(nn::SetAbstractionOptions(4, {{0.5, 8, {0, 8, 8, 16}}}));
  const Tensor xyz = at::rand({2, 20, 3});
  int messages = 0;
  const auto messages_of = [&](torch::nn::Module& model) {
    messages = 0;
    std::get<1>(model.as<nn::SetAbstraction>()->forward(xyz)).sum().backward();
    return messages;
  };
  nn::share_batch_statistics(*layer, twin_process(messages));
  EXPECT_EQ(messages_of(*layer), 6);
  EXPECT_EQ(messages_of(*layer->clone()), 6);
  EXPECT_NE(std::get<1>(layer(xyz)).grad_fn()->name().find("FusedMlp"), std::string::npos);
  layer->eval();
  EXPECT_EQ(messages_of(*layer), 0);
  layer->train();
  nn::share_batch_statistics(*layer, ProcessGroup(std::nullopt, at::kCPU));
  EXPECT_EQ(messages_of(*layer), 0);

  nn::SparseBatchNorm untracked(torch::nn::BatchNormOptions(3).track_running_stats(false));
  nn::share_batch_statistics(*untracked, twin_process(messages));
  untracked->eval();
  untracked->normalize(xyz[0]);
  EXPECT_EQ(messages, 0);
}

TEST(ShareBatchStatistics, ReachesTheLibrarysModels) {
  const torch::nn::ModuleList all(
      nn::PointNet2Classifier(2), nn::PointNet2Segmenter(2),
      models::VoxelBackbone8x(models::VoxelBackbone8xConfig{4, {64, 64, 40}}));
  const Names names = all->named_buffers().keys();
  int messages = 0;
  nn::share_batch_statistics(*all.ptr(), twin_process(messages));
  EXPECT_EQ(all->named_buffers().keys(), names);
  all->ptr<nn::PointNet2ClassifierImpl>(0)->forward(at::rand({0, 600, 3})).sum().backward();
  EXPECT_EQ(messages, 2 * 11);
}

TEST(ShareBatchStatistics, NamesABatchNormThatWouldStayLocal) {
  using torch::nn::Sequential;
  int messages = 0;
  const auto share = [&](torch::nn::Module& model) {
    nn::share_batch_statistics(model, twin_process(messages));
  };
  const nn::SyncBatchNorm reached(2);
  torch::nn::ModuleList model(
      reached, nn::EdgeConv(Sequential(torch::nn::Linear(4, 2), torch::nn::BatchNorm1d(2))));
  EXPECT_TRUE(fails_with([&] { share(*model); }, {"'1.nn.1'", "BatchNorm1d", "nn::SyncBatchNorm"}));
  EXPECT_FALSE(reached->process_sum);

  torch::nn::BatchNorm3d untracked(torch::nn::BatchNormOptions(2).track_running_stats(false));
  EXPECT_TRUE(fails_with([&] { share(*untracked); }, {"the model is a", "BatchNorm3d"}));
  torch::nn::Module own("OwnNorm");
  own.register_buffer("running_mean", at::zeros({2}));
  EXPECT_TRUE(fails_with([&] { share(own); }, {"OwnNorm", "SharesStatistics"}));
}

TEST(ShareBatchStatistics, RefusesABadSumAndABadInput) {
  nn::SyncBatchNorm norm(2);
  nn::share_batch_statistics(*norm, [](const Tensor& x) { return x.to(at::kFloat); });
  EXPECT_TRUE(fails_with([&] { norm(at::ones({3, 2})); }, {"process_sum must return", "float64"}));
  EXPECT_TRUE(fails_with([&] { norm(at::ones({3, 4})); }, {"SyncBatchNorm", "[B, 2, ..]"}));
}

}  // namespace
}  // namespace offgrid::test
