// Threads that stand in for processes. tests/examples/loop_test.cpp runs real ones.
#pragma once

#include <functional>
#include <future>
#include <vector>

#include "offgrid/train/process_group.h"

#include "support/process.h"
#include "support/testing.h"

namespace offgrid::test {

inline void as_processes(int64_t size, const std::function<void(const train::Rendezvous&)>& body) {
  const int port = free_port();
  std::vector<std::future<void>> ranks(size);
  for (int64_t rank = 0; rank < size; ++rank) {
    ranks[rank] =
        std::async(std::launch::async, body, train::Rendezvous{rank, size, 0, "127.0.0.1", port});
  }
  for (std::future<void>& rank : ranks) {
    rank.get();
  }
}

class Gloo : public testing::Test {
 protected:
  void SetUp() override { require_gloo(); }
};

class CudaNccl : public testing::Test {
 protected:
  void SetUp() override { require_device(at::kCUDA); }
};

}  // namespace offgrid::test
