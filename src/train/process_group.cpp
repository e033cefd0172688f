#include "offgrid/train/process_group.h"

#include <algorithm>
#include <charconv>
#include <limits>

#include <ATen/ops/empty.h>
#include <c10/util/env.h>

#include "train/communicator.h"

namespace offgrid::train {
namespace {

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

ProcessGroup::ProcessGroup(const std::optional<Rendezvous>& rendezvous, at::Device device,
                           std::chrono::milliseconds timeout) {
  if (rendezvous.has_value()) {
    TORCH_CHECK(rendezvous->rank >= 0 && rendezvous->rank < rendezvous->world_size, "rank ",
                rendezvous->rank, " is not one of ", rendezvous->world_size);
    communicator_ = Communicator::join(*rendezvous, at::empty({0}, device).device(), timeout);
  }
}

int64_t ProcessGroup::rank() const { return communicator_ == nullptr ? 0 : communicator_->rank(); }

int64_t ProcessGroup::size() const { return communicator_ == nullptr ? 1 : communicator_->size(); }

ProcessGroup ProcessGroup::split(int64_t colour) const {
  ProcessGroup part = *this;
  if (communicator_ != nullptr) {
    part.communicator_ = communicator_->split(colour);
  }
  return part;
}

Traffic ProcessGroup::traffic() const {
  return communicator_ == nullptr ? Traffic() : communicator_->traffic();
}

Share ProcessGroup::share(int64_t total, int64_t member) const {
  TORCH_CHECK(total >= 0, "ProcessGroup: cannot share ", total, " rows");
  TORCH_CHECK(member >= 0 && member < size(), "ProcessGroup: rank ", member, " is not one of ",
              size());
  const auto begin = [&](int64_t i) { return total / size() * i + std::min(i, total % size()); };
  return {begin(member), begin(member + 1)};
}

}  // namespace offgrid::train
