#include "common/run_folder.h"

#include <cerrno>
#include <fstream>
#include <iostream>
#include <map>
#include <string>
#include <utility>

#include <c10/util/ScopeExit.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include "offgrid/io/safetensors.h"

#include "common/history.h"

namespace offgrid::examples {
namespace {

namespace fs = std::filesystem;
using Metadata = std::map<std::string, std::string>;

// A link counts, wherever it leads.
bool is_taken(const fs::path& path) { return fs::exists(fs::symlink_status(path)); }

// Empty for anything but a safetensors file.
Metadata metadata_of(const fs::path& file) {
  try {
    return fs::is_regular_file(file) ? io::read_safetensors(file).metadata : Metadata();
  } catch (const c10::Error&) {
    return {};
  }
}

bool is_checkpoint(const fs::path& file) { return metadata_of(file).contains("extra/history"); }

// A run that is killed as it starts the file leaves it empty.
bool is_metrics(const fs::path& file) {
  std::string header;
  return fs::is_regular_file(file) &&
         (!std::getline(std::ifstream(file), header) || header == History::kCsvHeader);
}

// A model names its pictures. In offgrid 0.1, the kind of model did.
std::vector<fs::path> pictures_of(Metadata model) {
  const Metadata of_kind{{"character_encoder", "blocks.svg"},
                         {"pointnet2_segmenter", "scene.ply"},
                         {"spherical_unet", "forecast.png"}};
  const auto usual = of_kind.find(model["model"]);
  if (!model.contains("run") && usual != of_kind.end()) {
    return {usual->second};
  }
  std::vector<fs::path> names;
  while (model.contains(RunFolder::picture_key(names.size()))) {
    names.push_back(fs::path(model[RunFolder::picture_key(names.size())]).filename());
  }
  return names;
}

// What a kill left of a write that never ended. The file that it was to replace is whole.
void remove_partial_files(const fs::path& folder) {
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const fs::path name = entry.path().stem();
    if ((name == RunFolder::kCheckpoint || name == RunFolder::kModel) &&
        entry.path().extension().string().starts_with(".partial-")) {
      fs::remove(entry);
    }
  }
}

}  // namespace

fs::path write_new_file(const fs::path& wanted, const FileWriter& write) {
  fs::create_directories(wanted.parent_path());
  fs::path path = wanted;
  // Creating it is what reserves the name against other processes.
  for (int copy = 2;; ++copy) {
    const int descriptor = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (descriptor >= 0) {
      close(descriptor);
      break;
    }
    TORCH_CHECK(errno == EEXIST, path.string(),
                ": cannot be written: ", std::generic_category().message(errno));
    path.replace_filename(c10::str(wanted.stem().string(), "_", copy, wanted.extension().string()));
  }
  const auto clean_up = c10::make_scope_exit([&] {
    std::error_code ignored;
    if (fs::is_empty(path, ignored)) {
      fs::remove(path, ignored);
    }
  });
  write(path);
  return {path};
}

RunFolder::RunFolder(fs::path path) : path_(std::move(path)) {}

RunFolder::~RunFolder() {
  if (descriptor_ >= 0) {
    close(descriptor_);
  }
}

bool RunFolder::is_model(const fs::path& file) {
  const Metadata metadata = metadata_of(file);
  return metadata.contains("format_version") && metadata.contains("model") &&
         metadata.contains("config");
}

std::string RunFolder::picture_key(size_t number) {
  return number == 0 ? "picture" : c10::str("picture_", number + 1);
}

bool RunFolder::holds_run() const {
  return is_metrics(*this / kMetrics) || is_model(*this / kModel) ||
         is_checkpoint(*this / kCheckpoint);
}

// The kernel holds the lock on the folder itself, so there is no file that could go stale.
void RunFolder::lock() {
  if (descriptor_ >= 0 || !fs::exists(path_)) {
    return;
  }
  descriptor_ = open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  TORCH_CHECK(descriptor_ >= 0, "--out ", path_.string(), ": ",
              std::generic_category().message(errno));
  // Some cluster file systems have no locks, which is no reason to refuse a run.
  if (flock(descriptor_, LOCK_EX | LOCK_NB) != 0) {
    TORCH_CHECK(errno != EWOULDBLOCK, "--out ", path_.string(),
                " is in use by another run; wait for it, or choose another --out");
    std::cerr << path_.string() << " cannot be locked, so start no other run in it\n";
  }
}

// The checkpoint comes last, so that a kill among the moves leaves --resume working.
std::vector<fs::path> RunFolder::files_of_run() const {
  const bool has_run = holds_run();
  std::vector<fs::path> files;
  const auto add = [&](const fs::path& file, bool is_ours) {
    if (is_taken(file)) {
      TORCH_CHECK(is_ours, file.string(),
                  " is in the way: it is damaged, or no trainer wrote it. Move it, or choose "
                  "another --out");
      files.push_back(file);
    }
  };
  for (const fs::path& picture : pictures_of(metadata_of(*this / kModel))) {
    if (fs::is_regular_file(path_ / picture)) {
      files.push_back(path_ / picture);
    }
  }
  add(*this / kCurve, has_run);
  add(*this / kMetrics, has_run);
  add(*this / kModel, is_model(*this / kModel));
  add(*this / kCheckpoint, is_checkpoint(*this / kCheckpoint));
  return files;
}

void RunFolder::move_aside(bool keeps_checkpoint) const {
  const std::vector<fs::path> files = files_of_run();
  if (files.empty()) {
    return;
  }
  // After the highest number, so that the order holds when the user has deleted some.
  int64_t last = 0;
  const std::string prefix = "earlier-";
  for (const fs::directory_entry& entry : fs::directory_iterator(path_)) {
    if (const std::string name = entry.path().filename(); name.starts_with(prefix)) {
      last = std::max<int64_t>(last, std::strtoll(&name[prefix.size()], nullptr, 10) % 1'000'000);
    }
  }
  const fs::path aside = path_ / (prefix + std::to_string(last + 1));
  TORCH_CHECK(fs::create_directory(aside), aside.string(), " is in the way");
  for (const fs::path& file : files) {
    if (keeps_checkpoint && file.filename() == kCheckpoint) {
      fs::copy_file(file, aside / kCheckpoint);
    } else {
      fs::rename(file, aside / file.filename());
    }
  }
  std::cerr << "moved the earlier run to " << aside.string() << '\n';
}

void RunFolder::claim(bool continues) {
  std::error_code error;
  fs::create_directories(path_, error);
  TORCH_CHECK(!error, "--out ", path_.string(), ": ", error.message());
  lock();
  if (!continues || is_taken(*this / kModel)) {
    move_aside(continues);
  }
  remove_partial_files(path_);
}

}  // namespace offgrid::examples
