#include "offgrid/train/data_parallel.h"

#include <algorithm>
#include <charconv>
#include <limits>
#include <map>

#include <ATen/ATen.h>
#include <c10/util/env.h>

#include "offgrid/train/weights.h"

#include "train/backends.h"
#include "train/real_view.h"
#include "train/tied.h"

namespace offgrid::train {
namespace {

using at::Tensor;
using Tensors = std::vector<Tensor>;

std::string required_variable(const char* name) {
  const std::string text = c10::utils::get_env(name).value_or("");
  TORCH_CHECK(!text.empty(), "distributed training needs the environment variable ", name);
  return text;
}

int64_t number_in(const char* name, int64_t least, int64_t most) {
  const std::string text = required_variable(name);
  int64_t value = 0;
  const char* end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data(), end, value);
  TORCH_CHECK(parsed.ec == std::errc() && parsed.ptr == end && value >= least && value <= most,
              "the environment variable ", name, " must be a whole number from ", least, " to ",
              most, ", but is '", text, "'");
  return value;
}

// Calls exchange(flat) on copies of the tensors, joined by dtype into buckets that are large enough
// to hide a message's latency, and copies the results back.
template <class Exchange>
void in_buckets(const Tensors& tensors, at::Device device, const Exchange& exchange) {
  constexpr size_t kBucketBytes = 25 << 20;
  std::map<at::ScalarType, Tensors> by_dtype;
  for (const Tensor& tensor : real_views(tensors)) {
    by_dtype[tensor.scalar_type()].push_back(tensor);
  }
  for (const auto& [dtype, list] : by_dtype) {
    for (auto next = list.begin(); next != list.end();) {
      const auto first = next;
      Tensors rows;
      for (size_t bytes = 0; next != list.end() && bytes < kBucketBytes; ++next) {
        bytes += next->nbytes();
        rows.push_back(next->flatten().to(device));
      }
      Tensor flat = at::cat(rows);
      exchange(flat);
      const Tensors bucket(first, next);
      at::_foreach_copy_(bucket, at::unflatten_dense_tensors(flat, bucket));
    }
  }
}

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
  C10_THROW_ERROR(Error, c10::str("DataParallel: rank ", rank, " ", action, ": ", cause));
}

constexpr const char* kLost = "lost contact with another process, which may have died";

}  // namespace

std::optional<Rendezvous> Rendezvous::from_environment() {
  if (!c10::utils::has_env("RANK") && !c10::utils::has_env("WORLD_SIZE")) {
    return std::nullopt;
  }
  const int64_t size = number_in("WORLD_SIZE", 1, std::numeric_limits<int>::max());
  return Rendezvous{
      .rank = number_in("RANK", 0, size - 1),
      .world_size = size,
      .local_rank = c10::utils::has_env("LOCAL_RANK") ? number_in("LOCAL_RANK", 0, size - 1) : 0,
      .address = required_variable("MASTER_ADDR"),
      .port = number_in("MASTER_PORT", 1, std::numeric_limits<uint16_t>::max())};
}

struct DataParallel::Group {
  c10::intrusive_ptr<c10d::Backend> backend;

  void add_up(const Tensor& values) const {
    Tensors list{values};
    reporting(backend->getRank(), kLost, [&] { backend->allreduce(list)->wait(); });
  }
};

DataParallel::DataParallel(const std::optional<Rendezvous>& rendezvous, at::Device device,
                           std::chrono::milliseconds timeout)
    : device_(at::empty({0}, device).device()) {
  if (rendezvous.has_value()) {
    rank_ = rendezvous->rank;
    size_ = rendezvous->world_size;
    TORCH_CHECK(rank_ >= 0 && rank_ < size_, "DataParallel: rank ", rank_, " is not one of ",
                size_);
    group_ = std::make_unique<Group>(reporting(rank_, "cannot join the other processes", [&] {
      return Group{connect(*rendezvous, device_, timeout)};
    }));
  }
}

DataParallel::~DataParallel() {
  if (group_ != nullptr && device_.is_cuda()) {
    // The orderly way waits for the others, who may be waiting for this process in a collective.
    std::uncaught_exceptions() > 0 ? group_->backend->abort() : group_->backend->shutdown();
  }
}

Tensor DataParallel::share(const Tensor& batch) const { return batch.tensor_split(size_)[rank_]; }

void DataParallel::broadcast(torch::nn::Module& model) const {
  if (group_ == nullptr) {
    return;
  }
  Tensors state;
  for (const auto& [name, tensor] : state_dict(model)) {
    state.push_back(tensor);
  }
  in_buckets(state, device_, [&](const Tensor& flat) {
    Tensors list{flat};
    reporting(rank_, kLost, [&] { group_->backend->broadcast(list)->wait(); });
  });
}

void DataParallel::average_gradients(const Tensors& parameters,
                                     std::optional<double> weight) const {
  if (group_ == nullptr) {
    return;
  }
  const at::NoGradGuard no_gradient;
  Tensors trained = without_repeats(parameters);
  std::erase_if(trained, [](const Tensor& parameter) { return !parameter.requires_grad(); });
  if (trained.empty()) {
    return;
  }
  // How many processes have each gradient travels with them.
  const Tensor counts = at::ones({std::ssize(trained)}, at::device(device_).dtype(at::kFloat));
  Tensors gradients{counts};
  bool has_all = true;
  for (int64_t i = 0; i < std::ssize(trained); ++i) {
    if (!trained[i].grad().defined()) {
      trained[i].mutable_grad() = at::zeros_like(trained[i]);
      counts[i].zero_();
      has_all = false;
    }
    gradients.push_back(trained[i].grad());
  }
  in_buckets(gradients, device_, [&](const Tensor& flat) {
    group_->add_up(flat.mul_(weight.value_or(1 / static_cast<double>(size_))));
  });
  // Only a process that lacked one needs to wait for the device.
  const Tensor found = has_all ? Tensor() : counts.cpu();
  for (int64_t i = 0; !has_all && i < std::ssize(trained); ++i) {
    if (found.const_data_ptr<float>()[i] == 0) {
      trained[i].mutable_grad().reset();
    }
  }
}

Tensor DataParallel::sum(const Tensor& values) const {
  if (group_ == nullptr) {
    return values.detach().clone();
  }
  const Tensor total = values.detach().to(device_, values.scalar_type(), /*non_blocking=*/false,
                                          /*copy=*/true, at::MemoryFormat::Contiguous);
  group_->add_up(total);
  return total.to(values.device());
}

}  // namespace offgrid::train
