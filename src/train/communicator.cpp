#include "train/communicator.h"

#include <mutex>
#include <numeric>
#include <utility>

#include <ATen/ATen.h>
#include <c10/util/FunctionRef.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "train/backends.h"

namespace offgrid::train {
namespace {

using at::Tensor;
using Tensors = std::vector<Tensor>;

// Gloo throws its own type, with a message about sockets.
template <class Body>
auto reporting(int64_t rank, const char* action, const Body& body) {
  std::string cause;
  try {
    return body();
  } catch (const c10::Error& error) {
    cause = error.what_without_backtrace();
  } catch (const std::exception& error) {
    cause = error.what();
  }
  C10_THROW_ERROR(Error, c10::str("rank ", rank, " ", action, ": ", cause));
}

// libtorch notes a group's first call in a map of the whole process, without a lock, so threads
// with a group each could corrupt it. Gloo only queues the call; NCCL may wait for other processes.
Communicator::Work queued(at::Device device, c10::function_ref<Communicator::Work()> call) {
  static std::mutex mutex;
  const auto lock = device.is_cpu() ? std::unique_lock(mutex) : std::unique_lock<std::mutex>();
  return call();
}

constexpr const char* kApart = "cannot join the other processes";
constexpr const char* kLost = "lost contact with another process, which may have died";

}  // namespace

std::shared_ptr<Communicator> Communicator::join(const Rendezvous& rendezvous, at::Device device,
                                                 std::chrono::milliseconds timeout) {
  auto store = reporting(rendezvous.rank, kApart, [&] { return meet(rendezvous, timeout); });
  return std::make_shared<Communicator>(std::move(store), rendezvous.rank, rendezvous.world_size,
                                        device, timeout);
}

Communicator::Communicator(c10::intrusive_ptr<c10d::Store> store, int64_t rank, int64_t size,
                           at::Device device, std::chrono::milliseconds timeout)
    : store_(std::move(store)),
      device_(device),
      timeout_(timeout),
      backend_(
          reporting(rank, kApart, [&] { return connect(store_, rank, size, device, timeout); })) {
  // Gloo fails in a process that is still connecting when a faster one closes its sockets.
  if (device.is_cpu()) {
    reporting(rank, kApart, [&] { queued(device, [&] { return backend_->barrier(); })->wait(); });
  }
}

Communicator::~Communicator() {
  if (device_.is_cuda()) {
    // The orderly way waits for the others, who may be waiting for this process in a collective.
    std::uncaught_exceptions() > 0 ? backend_->abort() : backend_->shutdown();
  }
}

std::shared_ptr<Communicator> Communicator::split(int64_t colour) {
  check_agreement("split");
  const Tensor own = at::zeros({size()}, at::kLong);
  own[rank()] = colour;
  const Tensor is_member = sum(own).eq(colour);
  auto part = std::make_shared<Communicator>(
      c10::make_intrusive<c10d::PrefixStore>(c10::str("split ", splits_++, "/", colour), store_),
      is_member.slice(0, 0, rank()).sum().item<int64_t>(), is_member.sum().item<int64_t>(), device_,
      timeout_);
  part->counters_ = counters_;
  return part;
}

void Communicator::broadcast(const Tensor& values, int64_t root) const {
  c10d::BroadcastOptions options;
  options.rootRank = root;
  counters_->broadcast += root == rank() ? static_cast<int64_t>(values.nbytes()) : 0;
  Tensors list{values};
  reporting(rank(), kLost,
            [&] { queued(device_, [&] { return backend_->broadcast(list, options); })->wait(); });
}

Communicator::Work Communicator::start_sum(const Tensor& values) const {
  counters_->summed += static_cast<int64_t>(values.nbytes());
  // Gloo's thread may drop this last. It must not own a graph, which would own the backend.
  Tensors list{values.detach()};
  return reporting(rank(), kLost,
                   [&] { return queued(device_, [&] { return backend_->allreduce(list); }); });
}

void Communicator::wait(const Work& work) const {
  reporting(rank(), kLost, [&] { work->wait(); });
}

Tensor Communicator::sum(const Tensor& values) const {
  // The backends do not add int16.
  const at::ScalarType dtype = values.scalar_type() == at::kShort ? at::kInt : values.scalar_type();
  const Tensor total = at::empty(values.sizes(), at::device(device_).dtype(dtype));
  total.copy_(values.detach());
  wait(start_sum(total.is_complex() ? at::view_as_real(total) : total));
  return total.to(values.device(), values.scalar_type());
}

Tensor Communicator::exchange(const Tensor& values, std::vector<int64_t> sent,
                              std::vector<int64_t> received) const {
  const Tensor result =
      at::empty({std::reduce(received.begin(), received.end())}, values.options().device(device_));
  Tensor dense = values.detach().resolve_conj().resolve_neg().to(device_);
  if (dense.stride(0) != 1) {  // which one value may have, although it counts as contiguous
    dense = at::empty(dense.sizes(), dense.options()).copy_(dense);
  }
  // As bytes, since the backends lack some dtypes.
  Tensor from = dense.view(at::kByte);
  Tensor to = result.view(at::kByte);
  for (int64_t member = 0; member < size(); ++member) {
    sent[member] *= values.element_size();
    received[member] *= values.element_size();
    counters_->exchanged += member == rank() ? 0 : sent[member];
  }
  reporting(rank(), kLost, [&] {
    queued(device_, [&] { return backend_->alltoall_base(to, from, received, sent); })->wait();
  });
  return result.to(values.device());
}

Tensor Communicator::differing(const Tensor& own, const std::string& call) const {
  TORCH_CHECK(!is_abandoned_, "rank ", rank(),
              " left an earlier step halfway, so it is out of step with the other processes");
  const Tensor number = own.to(device_);
  const Tensor all = at::zeros({size()}, number.options());
  all[rank()].copy_(number);
  Tensors list{all};
  reporting(rank(), c10::str(kLost, " or not have called ", call).c_str(),
            [&] { queued(device_, [&] { return backend_->allreduce(list); })->wait(); });
  return all.ne(number);
}

void Communicator::check_agreement(const std::string& call) const {
  const auto hash = static_cast<int64_t>(std::hash<std::string>()(call));
  const Tensor others = differing(at::full({}, hash, at::device(device_).dtype(at::kLong)), call);
  if (device_.is_cpu()) {
    TORCH_CHECK(!others.any().item<bool>(), "rank ", rank(), " called ", call, ", but rank ",
                others.nonzero()[0].item<int64_t>(), " made another call");
  } else {
    at::_assert_async(others.any().logical_not(),
                      "the members of a ProcessGroup made different calls");
  }
}

void Communicator::check_equal(const Tensor& own, const std::string& problem) const {
  const Tensor is_unequal = differing(own, "check_same").any();
  if (device_.is_cpu()) {
    TORCH_CHECK(!is_unequal.item<bool>(), problem);
  } else {
    at::_assert_async(is_unequal.logical_not(), problem);
  }
}

}  // namespace offgrid::train
