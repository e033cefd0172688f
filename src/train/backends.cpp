#include "train/backends.h"

#include <map>
#include <mutex>
#include <sstream>
#include <string>

#include <c10/util/env.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#ifdef OFFGRID_WITH_GLOO
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#endif
#ifdef OFFGRID_WITH_NCCL
#include <c10/cuda/CUDAGuard.h>
#include <torch/csrc/cuda/nccl.h>
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using NcclBackend = c10d::ProcessGroupNCCL;
#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using NcclBackend = c10d::nccl2::ProcessGroupNCCL;
#endif
#endif

namespace offgrid::train {
namespace {

// A faster process may already be using rank 0's server for the next ProcessGroup when rank 0 ends
// this one. So the server stays until the process exits.
void keep_serving(const c10::intrusive_ptr<c10d::TCPStore>& store) {
  static std::mutex mutex;
  // Never destroyed, since a server's thread would outlive libtorch's own static objects.
  static auto& servers = *new std::map<uint16_t, c10::intrusive_ptr<c10d::TCPStore>>();
  const std::scoped_lock lock(mutex);
  servers.emplace(store->getPort(), store);
}

#ifdef OFFGRID_WITH_NCCL
// libtorch has no factory for its backends, so this file must construct one, and the sizes of those
// classes follow nccl.h. With another header than libtorch's own, that would corrupt memory.
void check_nccl_header() {
  const uint64_t version = torch::cuda::nccl::version();
  const uint64_t major = version >> 32U;
  const uint64_t minor = version >> 16U & 0xffffU;
  TORCH_CHECK(major == NCCL_MAJOR && minor == NCCL_MINOR, "libtorch was built for NCCL ", major,
              ".", minor, ", but offgrid with the header of ", NCCL_MAJOR, ".", NCCL_MINOR,
              ". Build offgrid again with NCCL_INCLUDE_DIR set to the matching header's folder");
}
#endif

}  // namespace

// Under torchrun, its agent already serves the port, and keeps its keys from one restart to the
// next.
c10::intrusive_ptr<c10d::Store> meet(const Rendezvous& rendezvous,
                                     std::chrono::milliseconds timeout) {
  const bool has_agent = c10::utils::get_env("TORCHELASTIC_USE_AGENT_STORE") == "True";
  c10d::TCPStoreOptions options;
  options.port = static_cast<uint16_t>(rendezvous.port);
  options.isServer = rendezvous.rank == 0 && !has_agent;
  options.numWorkers = rendezvous.world_size;
  options.timeout = timeout;
  options.multiTenant = true;
  const auto store = c10::make_intrusive<c10d::TCPStore>(rendezvous.address, options);
  // Each meeting has its own keys, or a process would read the addresses of the one before.
  const std::string run =
      "offgrid/" + c10::utils::get_env("TORCHELASTIC_RESTART_COUNT").value_or("0");
  const int64_t meeting = store->add(c10::str(run, "/meetings of ", rendezvous.rank), 1);
  auto own = c10::make_intrusive<c10d::PrefixStore>(c10::str(run, "/", meeting), store);
  if (own->add("arrived", 1) == rendezvous.world_size) {
    own->set("complete", std::vector<uint8_t>{1});
  }
  own->wait({"complete"}, timeout);
  if (options.isServer) {
    keep_serving(store);
  }
  return own;
}

c10::intrusive_ptr<c10d::Backend> connect(
    [[maybe_unused]] const c10::intrusive_ptr<c10d::Store>& store, [[maybe_unused]] int64_t rank,
    [[maybe_unused]] int64_t size, at::Device device,
    [[maybe_unused]] std::chrono::milliseconds timeout) {
#ifdef OFFGRID_WITH_NCCL
  if (device.is_cuda()) {
    check_nccl_header();
    const c10::cuda::CUDAGuard guard(device);
    const auto options = NcclBackend::Options::create();
    options->timeout = timeout;
    const auto backend = c10::make_intrusive<NcclBackend>(store, rank, size, options);
    backend->setBoundDeviceId(device);  // from 2.16 on, this makes the communicator
    return backend;
  }
#endif
#ifdef OFFGRID_WITH_GLOO
  if (device.is_cpu()) {
    using Gloo = c10d::ProcessGroupGloo;
    const auto options = Gloo::Options::create(timeout);
    std::istringstream interfaces(c10::utils::get_env("GLOO_SOCKET_IFNAME").value_or(""));
    for (std::string name; std::getline(interfaces >> std::ws, name, ',');) {
      name.erase(name.find_last_not_of(' ') + 1);
      if (!name.empty()) {
        options->devices.push_back(Gloo::createDeviceForInterface(name));
      }
    }
    if (options->devices.empty()) {
      options->devices.push_back(Gloo::createDefaultDevice());
    }
    options->threads = 2 * static_cast<int>(options->devices.size());
    return c10::make_intrusive<Gloo>(store, rank, size, options);
  }
#endif
  TORCH_CHECK(false, "offgrid was built without the headers of ",
              device.is_cpu() ? "Gloo (Debian: libgloo-dev)" : "NCCL", ", which ", device,
              " needs");
}

}  // namespace offgrid::train
