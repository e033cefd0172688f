// Processes that work together, over libtorch's c10d: NCCL for GPUs and Gloo for CPUs.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include <c10/core/Device.h>

namespace offgrid::train {

class Communicator;

/// Where a process stands among the others.
struct Rendezvous {
  int64_t rank = 0;        ///< this process's number, from 0
  int64_t world_size = 1;  ///< the processes on all machines
  int64_t local_rank = 0;  ///< on this machine, and so the number of its GPU
  std::string address;     ///< of rank 0
  int64_t port = 0;        ///< the TCP port on which rank 0 listens

  /// From RANK, WORLD_SIZE, LOCAL_RANK (0 if unset), MASTER_ADDR and MASTER_PORT, as torchrun sets
  /// them. None if neither of the first two is set.
  static std::optional<Rendezvous> from_environment();
};

/// The rows from `begin` up to `end`.
struct Share {
  /// @{
  /// They count from 0, and `end` is not one of them.
  int64_t begin = 0;
  int64_t end = 0;
  /// @}

  /// 0 for a member that has no rows.
  [[nodiscard]] int64_t size() const { return end - begin; }
};

/// The bytes of the tensors that a process has handed to collectives.
struct Traffic {
  int64_t exchanged = 0;  ///< for other members, in all but the next two
  int64_t summed = 0;     ///< in all-reduces, for which a ring of n sends 2 (n - 1) / n times these
  int64_t broadcast = 0;  ///< as their source
};

/// Copies are cheap, and stand for the same group. Its members must make the same calls on it in
/// the same order. If one dies or does not arrive within `timeout`, a call on the CPU throws
/// `c10::Error`; on a GPU, NCCL's watchdog ends the process.
class ProcessGroup {
 public:
  /// Waits for all processes. Without a rendezvous this one is alone. Messages pass through
  /// `device`, whichever device the tensors are on. A program may make several groups, if all
  /// processes do so in the same order. Rank 0 keeps serving the port until it exits.
  ProcessGroup(const std::optional<Rendezvous>& rendezvous, at::Device device,
               std::chrono::milliseconds timeout = std::chrono::minutes(2));

  [[nodiscard]] int64_t rank() const;  ///< this member's number in the group, from 0
  [[nodiscard]] int64_t size() const;  ///< the members; 1 for a process that is alone

  /// The group of the members that pass the same `colour`, in their order here. All must call it.
  [[nodiscard]] ProcessGroup split(int64_t colour) const;

  /// A member's part of `total` rows, as `tensor_split` deals them: the first total % size members
  /// have one more than the rest.
  [[nodiscard]] Share share(int64_t total, int64_t member) const;
  /// This member's part.
  [[nodiscard]] Share share(int64_t total) const { return share(total, rank()); }

  /// So far, in this group and all that it was split from or into, DataParallel's among them. The
  /// checks of agreement and the replays of a CUDA graph do not count.
  [[nodiscard]] Traffic traffic() const;

  /// For the library's own use. Null for a process that is alone.
  [[nodiscard]] const std::shared_ptr<Communicator>& communicator() const { return communicator_; }

 private:
  std::shared_ptr<Communicator> communicator_;
};

}  // namespace offgrid::train
