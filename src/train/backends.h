// Connecting to the other processes.
#pragma once

#include <chrono>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "offgrid/train/process_group.h"

namespace offgrid::train {

// Waits for all processes, and returns keys that only this meeting uses.
c10::intrusive_ptr<c10d::Store> meet(const Rendezvous& rendezvous,
                                     std::chrono::milliseconds timeout);

c10::intrusive_ptr<c10d::Backend> connect(const c10::intrusive_ptr<c10d::Store>& store,
                                          int64_t rank, int64_t size, at::Device device,
                                          std::chrono::milliseconds timeout);

}  // namespace offgrid::train
