// A suite that runs a trainer, and reads what it prints and writes.
#pragma once

#include <filesystem>
#include <list>
#include <map>
#include <string>

#include <nlohmann/json.hpp>

#include "offgrid/io/safetensors.h"

#include "support/program_test.h"

namespace offgrid::test {

class TrainerTest : public ProgramTest {
 protected:
  using ProgramTest::ProgramTest;

  // The line of JSON of a run that must succeed.
  [[nodiscard]] nlohmann::json result_of(const std::string& options) const {
    const int status = run(options);
    TORCH_CHECK(status == 0, options, " ended with ", status, ": ", text_of("run.err"));
    return nlohmann::json::parse(text_of("run.out"));
  }

  void succeed(const std::string& options) const { static_cast<void>(result_of(options)); }

  // All on the first GPU, if on any. One alone there uses NCCL.
  [[nodiscard]] std::list<Process> start_ranks(int size, const std::string& options) const {
    const int port = free_port();
    std::list<Process> ranks;
    for (int rank = 0; rank < size; ++rank) {
      ranks.emplace_back(
          folder.path(), c10::str("rank", rank),
          c10::str("RANK=", rank, " WORLD_SIZE=", size, " MASTER_ADDR=127.0.0.1 MASTER_PORT=", port,
                   " OMP_NUM_THREADS=1 NVIDIA_TF32_OVERRIDE=0 ", command(options),
                   size > 1 ? " --backend gloo" : ""));
    }
    return ranks;
  }

  // The leader's line of JSON.
  [[nodiscard]] nlohmann::json result_of_ranks(int size, const std::string& options) const {
    std::list<Process> ranks = start_ranks(size, options);
    for (Process& rank : ranks) {
      TORCH_CHECK(rank.wait() == 0, options, ": ", rank.errors());
    }
    const std::string output = ranks.front().output();
    return nlohmann::json::parse(output.substr(output.find('{')));
  }

  [[nodiscard]] bool said(const std::string& words) const {
    return text_of("run.err").find(words) != std::string::npos;
  }

  [[nodiscard]] bool has(const std::string& file) const {
    return std::filesystem::exists(folder.path() / file);
  }

  [[nodiscard]] io::TensorFile model_in(const std::string& out) const {
    return io::read_safetensors(folder.path() / out / "model.safetensors");
  }

  [[nodiscard]] nlohmann::json config_in(const std::string& out) const {
    return nlohmann::json::parse(model_in(out).metadata.at("config"));
  }

  // A hash of each file's content, by name. A subfolder has 0.
  [[nodiscard]] std::map<std::string, size_t> files_in(const std::string& out) const {
    std::map<std::string, size_t> files;
    for (const auto& entry : std::filesystem::directory_iterator(folder.path() / out)) {
      files[entry.path().filename()] =
          entry.is_directory() ? 0 : std::hash<std::string>()(read_all(entry));
    }
    return files;
  }
};

}  // namespace offgrid::test
