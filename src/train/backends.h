// Connecting to the other processes.
#pragma once

#include <chrono>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "offgrid/train/data_parallel.h"

namespace offgrid::train {

c10::intrusive_ptr<c10d::Backend> connect(const Rendezvous& rendezvous, at::Device device,
                                          std::chrono::milliseconds timeout);

}  // namespace offgrid::train
