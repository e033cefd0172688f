// A suite that runs a trainer, and reads what it prints and writes.
#pragma once

#include <filesystem>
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
