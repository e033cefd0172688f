#include "offgrid/train/collectives.h"

#include <torch/csrc/autograd/autograd.h>

#include "offgrid/train/data_parallel.h"

#include "train/processes.h"

namespace offgrid::test {
namespace {

using train::ProcessGroup;

Tensor share_of(const Tensor& whole, int64_t dim, int64_t rank, int64_t size) {
  return whole.tensor_split(size, dim)[rank];
}

struct Collective {
  std::string name;
  bool takes_shares;  // along axis 1; otherwise each member has a whole tensor of its own
  std::function<Tensor(const Tensor& x, const ProcessGroup& group)> ours;
  // Of the shares joined, or of the sum of the whole tensors.
  std::function<Tensor(const Tensor& all, int64_t rank, int64_t size)> plain;
};

Collective halo_of(int64_t total, const train::Halo& halo) {
  return {c10::str("halo ", halo.before, " ", halo.after, " ", halo.periodic), true,
          [=](const Tensor& x, const ProcessGroup& group) {
            return train::halo_exchange(x, 1, total, halo, group);
          },
          [=](const Tensor& all, int64_t rank, int64_t size) {
            int64_t begin = 0;
            for (int64_t earlier = 0; earlier < rank; ++earlier) {
              begin += share_of(all, 1, earlier, size).size(1);
            }
            const int64_t end = begin + share_of(all, 1, rank, size).size(1) + halo.after;
            begin -= halo.before;
            return halo.periodic ? all.repeat({1, 3, 1}).slice(1, total + begin, total + end)
                                 : all.slice(1, std::max<int64_t>(begin, 0), end);
          }};
}

std::vector<Collective> collectives(int64_t total) {
  const auto whole = [](const Tensor& all, int64_t /*rank*/, int64_t /*size*/) { return all; };
  const auto along = [](int64_t dim) {
    return [=](const Tensor& all, int64_t rank, int64_t size) {
      return share_of(all, dim, rank, size);
    };
  };
  return {
      {"all_reduce", false, train::all_reduce, whole},
      {"all_gather", true,
       [=](const auto& x, const auto& group) { return train::all_gather(x, -2, total, group); },
       whole},
      {"reduce_scatter", false,
       [](const auto& x, const auto& group) { return train::reduce_scatter(x, 1, group); },
       along(1)},
      {"all_to_all forwards", true,
       [=](const auto& x, const auto& group) { return train::all_to_all(x, 1, total, 2, group); },
       along(2)},
      {"all_to_all backwards", true,
       [=](const auto& x, const auto& group) { return train::all_to_all(x, 1, total, 0, group); },
       along(0)},
      halo_of(total, {.before = 1}),
      halo_of(total, {.before = 2, .after = 40}),
      halo_of(total, {.before = 1, .after = total, .periodic = true})};
}

// The gradient of `loss`, and that of the gradient's squared length.
std::pair<Tensors, Tensors> two_gradients(const Tensor& loss, const Tensors& inputs) {
  const Tensors first = torch::autograd::grad({loss}, inputs, {}, true, /*create_graph=*/true);
  Tensor length = 0 * loss;
  for (const Tensor& gradient : first) {
    length = length + gradient.square().sum();
  }
  return {first, torch::autograd::grad({length}, inputs)};
}

void expect_as_in_one_process(const Collective& op, const Tensor& values,
                              const ProcessGroup& group) {
  SCOPED_TRACE(c10::str(op.name, " of ", values.sizes(), " on rank ", group.rank()));
  const int64_t size = group.size();
  const auto loss_on = [](int64_t rank, const Tensor& y) { return ((rank + 1) * y).sin().sum(); };
  Tensors inputs;
  for (int64_t rank = 0; rank < size; ++rank) {
    const Tensor own = op.takes_shares ? share_of(values, 1, rank, size) : values + rank;
    inputs.push_back(own.detach().requires_grad_());
  }
  const Tensor all = op.takes_shares ? at::cat(inputs, 1) : at::stack(inputs).sum(0);
  Tensor loss = at::zeros({}, values.options());
  for (int64_t rank = 0; rank < size; ++rank) {
    loss = loss + loss_on(rank, op.plain(all, rank, size));
  }
  const auto [first, second] = two_gradients(loss, inputs);

  const Tensor x = inputs[group.rank()];
  const Tensor y = op.ours(x, group);
  EXPECT_TRUE(close(y, op.plain(all, group.rank(), size), 1e-12, 1e-12));
  const auto [our_first, our_second] = two_gradients(loss_on(group.rank(), y), {x});
  EXPECT_TRUE(close(our_first[0], first[group.rank()], 1e-9, 1e-9));
  EXPECT_TRUE(close(our_second[0], second[group.rank()], 1e-9, 1e-9));
}

// With three rows, some members have none.
void expect_all_as_in_one_process(const ProcessGroup& group, at::Device device) {
  for (const int64_t total : {3, 7}) {
    const Tensor values =
        at::arange(10 * total, at::device(device).dtype(at::kDouble)).cos().view({5, total, 2});
    for (const Collective& op : collectives(total)) {
      expect_as_in_one_process(op, values.transpose(0, 2), group);
    }
  }
}

TEST(Collectives, WorkInAProcessThatIsAlone) {
  expect_all_as_in_one_process(ProcessGroup(std::nullopt, at::kCPU).split(3), at::kCPU);
}

TEST_F(Gloo, DifferentiatesEachCollectiveTwiceOnUnevenShares) {
  for (const int64_t size : {2, 3, 4}) {
    as_processes(size, [](const train::Rendezvous& place) {
      expect_all_as_in_one_process(ProcessGroup(place, at::kCPU), at::kCPU);
    });
  }
}

TEST_F(CudaNccl, RunsEachCollectiveInAGroupOfOne) {
  as_processes(1, [](const train::Rendezvous& place) {
    expect_all_as_in_one_process(ProcessGroup(place, at::kCUDA).split(0), at::kCUDA);
  });
}

// Rank 0 receives nothing, and rank 1's gradient is a constant.
TEST_F(Gloo, DifferentiatesTwiceThoughOneLossIsLinear) {
  const Tensor all = at::arange(6, at::kDouble).requires_grad_();
  const Tensor expected =
      two_gradients(all.slice(0, 0, 3).pow(3).sum() + all.slice(0, 2).sum(), {all}).second[0];
  as_processes(2, [&](const train::Rendezvous& place) {
    const ProcessGroup group(place, at::kCPU);
    const Tensor x = share_of(all.detach(), 0, place.rank, 2).requires_grad_();
    const Tensor y = train::halo_exchange(x, 0, 6, {.before = 1}, group);
    const Tensor loss = place.rank == 0 ? y.pow(3).sum() : y.sum();
    const Tensor first = torch::autograd::grad({loss}, {x}, {}, true, true)[0];
    EXPECT_TRUE(close(torch::autograd::grad({first.square().sum()}, {x})[0],
                      share_of(expected, 0, place.rank, 2), 1e-12, 1e-12));
  });
}

TEST_F(Gloo, RefusesGradientsThatComeInAnotherOrder) {
  as_processes(2, [](const train::Rendezvous& place) {
    const ProcessGroup group(place, at::kCPU);
    const Tensor x = at::ones({}).requires_grad_();
    const Tensors sums{train::all_reduce(x, group), train::all_reduce(x, group)};
    EXPECT_TRUE(fails_with([&] { sums[place.rank].backward(); },
                           {"the gradient of all_reduce", "made another call"}));
  });
}

TEST_F(Gloo, MovesEveryDtype) {
  as_processes(3, [](const train::Rendezvous& place) {
    const ProcessGroup group(place, at::kCPU);
    const Tensor numbers = at::arange(4) * c10::complex<double>(1, 2);
    for (const Tensor& all : {numbers.conj(), at::imag(numbers).to(at::kBFloat16),
                              at::arange(4).eq(2), at::arange(4, at::kShort)}) {
      const Tensor own = share_of(all, 0, group.rank(), 3);
      EXPECT_TRUE(train::all_gather(own, 0, 4, group).equal(all)) << all;
      EXPECT_TRUE(train::reduce_scatter(all, 0, group).equal(own + own + own)) << all;
      EXPECT_TRUE(train::all_reduce(all, group).equal(all + all + all)) << all;
    }
  });
}

// Two samples, each in two parts that a periodic stencil joins.
TEST_F(Gloo, CombinesDataAndDomainParallelism) {
  const Tensor samples = at::randn({2, 5}, at::kDouble);
  const auto loss_of = [](const Tensor& padded, const Tensor& weight) {
    return padded.unfold(-1, 3, 1).matmul(weight).square().sum();
  };
  const auto twice = [&](const Tensor& x, const Tensor& weight, const auto& pad) {
    return loss_of(pad(x * weight[0]), weight);
  };
  const Tensor start = at::randn({3}, at::kDouble).requires_grad_();
  twice(samples, start, [](const Tensor& x) {
    return x.repeat({1, 3}).slice(1, 4, 11);
  }).backward();
  as_processes(4, [&](const train::Rendezvous& place) {
    const ProcessGroup everyone(place, at::kCPU);
    const train::DataParallel world(everyone);
    const ProcessGroup domain = everyone.split(place.rank % 2);
    EXPECT_EQ(std::pair(domain.rank(), domain.size()), std::pair(place.rank / 2, int64_t{2}));
    EXPECT_EQ(domain.split(domain.rank()).size(), 1);
    const Tensor weight = start.detach().clone().requires_grad_();
    const auto pad = [&](const Tensor& x) {
      return train::halo_exchange(x, 0, 5, {.before = 1, .after = 1, .periodic = true}, domain);
    };
    world.backward(twice(share_of(samples[place.rank % 2], 0, domain.rank(), 2), weight, pad),
                   {weight}, 1);
    EXPECT_TRUE(close(weight.grad(), start.grad(), 1e-12, 1e-12));
  });
}

TEST_F(Gloo, NamesWhatIsWrongWithACollective) {
  as_processes(2, [](const train::Rendezvous& place) {
    const ProcessGroup group(place, at::kCPU);
    const Tensor x = at::ones({2, 3});
    EXPECT_TRUE(
        fails_with([&] { train::all_gather(x, 0, 6, group); }, {"in 6 rows is 3, but x has 2"}));
    EXPECT_TRUE(fails_with([&] { train::reduce_scatter(x, 2, group); }, {"x has no axis 2"}));
    EXPECT_TRUE(fails_with([&] { train::all_to_all(x, 1, 6, -1, group); }, {"are both 1"}));
    EXPECT_TRUE(fails_with([&] { train::halo_exchange(x, 0, 4, {.before = -1}, group); },
                           {"have -1 rows"}));
    EXPECT_TRUE(
        fails_with([&] { train::halo_exchange(x, 0, 4, {.after = 5, .periodic = true}, group); },
                   {"longer than the axis"}));
    EXPECT_TRUE(fails_with([&] { train::all_gather(x.slice(1, place.rank), 0, 4, group); },
                           {"made another call"}));
    EXPECT_TRUE(
        fails_with([&] { train::all_reduce(x.clone().requires_grad_(place.rank == 0), group); },
                   {"made another call"}));
    EXPECT_TRUE(train::all_reduce(x, group).equal(2 * x));
  });
}

}  // namespace
}  // namespace offgrid::test
