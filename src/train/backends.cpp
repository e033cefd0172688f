#include "train/backends.h"

#include <c10/util/env.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#ifdef OFFGRID_WITH_GLOO
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#endif
#ifdef OFFGRID_WITH_NCCL
#include <c10/cuda/CUDAGuard.h>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#endif

namespace offgrid::train {
namespace {

// Under torchrun, its agent already serves the port, and keeps its keys from one restart to the
// next.
[[maybe_unused]] c10::intrusive_ptr<c10d::Store> meet(const Rendezvous& rendezvous,
                                                      std::chrono::milliseconds timeout) {
  const bool has_agent = c10::utils::get_env("TORCHELASTIC_USE_AGENT_STORE") == "True";
  c10d::TCPStoreOptions options;
  options.port = static_cast<uint16_t>(rendezvous.port);
  options.isServer = rendezvous.rank == 0 && !has_agent;
  options.numWorkers = rendezvous.world_size;
  options.timeout = timeout;
  return c10::make_intrusive<c10d::PrefixStore>(
      "offgrid/" + c10::utils::get_env("TORCHELASTIC_RESTART_COUNT").value_or("0"),
      c10::make_intrusive<c10d::TCPStore>(rendezvous.address, options));
}

}  // namespace

c10::intrusive_ptr<c10d::Backend> connect([[maybe_unused]] const Rendezvous& rendezvous,
                                          at::Device device,
                                          [[maybe_unused]] std::chrono::milliseconds timeout) {
#ifdef OFFGRID_WITH_NCCL
  if (device.is_cuda()) {
    const c10::cuda::CUDAGuard guard(device);
    const auto options = c10d::ProcessGroupNCCL::Options::create();
    options->timeout = timeout;
    return c10::make_intrusive<c10d::ProcessGroupNCCL>(meet(rendezvous, timeout), rendezvous.rank,
                                                       rendezvous.world_size, options);
  }
#endif
#ifdef OFFGRID_WITH_GLOO
  if (device.is_cpu()) {
    using Gloo = c10d::ProcessGroupGloo;
    const auto options = Gloo::Options::create(timeout);
    const std::optional<std::string> interface = c10::utils::get_env("GLOO_SOCKET_IFNAME");
    options->devices.push_back(interface.has_value() ? Gloo::createDeviceForInterface(*interface)
                                                     : Gloo::createDefaultDevice());
    return c10::make_intrusive<Gloo>(meet(rendezvous, timeout), rendezvous.rank,
                                     rendezvous.world_size, options);
  }
#endif
  TORCH_CHECK(false, "offgrid was built without the headers of ",
              device.is_cpu() ? "Gloo (Debian: libgloo-dev)" : "NCCL", ", which ", device,
              " needs");
}

}  // namespace offgrid::train
