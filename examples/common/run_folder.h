// The one owner of --out. Nothing here deletes a run's work, or touches a file that is not a run's.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace offgrid::examples {

using FileWriter = std::function<void(const std::filesystem::path&)>;

// Calls `write` with `wanted`, or if that exists with the first free one of STEM_2.EXT, STEM_3.EXT
// and so on. Returns that path. If nothing gets written, no file is left.
std::filesystem::path write_new_file(const std::filesystem::path& wanted, const FileWriter& write);

class RunFolder {
 public:
  static constexpr const char* kModel = "model.safetensors";
  static constexpr const char* kCheckpoint = "checkpoint.safetensors";
  static constexpr const char* kMetrics = "metrics.csv";
  static constexpr const char* kCurve = "loss.svg";

  explicit RunFolder(std::filesystem::path path);
  ~RunFolder();
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;

  // Whether a trainer wrote this file as its model.
  static bool is_model(const std::filesystem::path& file);

  // The key in a model's metadata that names its first, second or later picture.
  static std::string picture_key(size_t number);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::filesystem::path operator/(const char* name) const { return path_ / name; }
  [[nodiscard]] bool holds_run() const;

  // Keeps other runs out until this process ends, or throws if one is here. It writes nothing, and
  // does nothing if there is no folder yet.
  void lock();

  // Makes and locks the folder, and moves an earlier run into a new subfolder `earlier-N`. A run
  // that `continues` the checkpoint here moves only a finished one, and keeps that checkpoint.
  // Throws, and changes nothing, if a file that is not a run's has one of the four names above.
  void claim(bool continues);

 private:
  [[nodiscard]] std::vector<std::filesystem::path> files_of_run() const;
  void move_aside(bool keeps_checkpoint) const;

  std::filesystem::path path_;
  int descriptor_ = -1;
};

}  // namespace offgrid::examples
