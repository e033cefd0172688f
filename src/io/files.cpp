#include "io/files.h"

#include <algorithm>
#include <cerrno>
#include <random>
#include <string>
#include <system_error>

#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>
#include <fcntl.h>
#include <unistd.h>

#include "io/device_faults.h"

namespace offgrid::io {
namespace {

std::string system_reason() { return std::generic_category().message(errno); }

// Otherwise a power cut could leave the new name on an empty file.
bool reaches_disk(const std::filesystem::path& path) {
  const int descriptor = ::open(path.c_str(), O_WRONLY | O_CLOEXEC);
  const auto close_it = c10::make_scope_exit([&] { ::close(descriptor); });
  return descriptor >= 0 && ::fsync(descriptor) == 0;
}

}  // namespace

std::ifstream open_for_reading(const std::filesystem::path& path, uintmax_t most_gib) {
  std::ifstream stream(path, std::ios::binary);
  TORCH_CHECK(stream.is_open(), path.string(), ": cannot be opened: ", system_reason());
  TORCH_CHECK(std::filesystem::is_regular_file(path), path.string(), ": is not a regular file");
  const uintmax_t bytes = std::filesystem::file_size(path);
  TORCH_CHECK(bytes <= most_gib << 30U, path.string(), ": has ", bytes, " bytes, and the limit is ",
              most_gib, " GiB");
  return stream;
}

void read_exactly(std::istream& stream, const std::filesystem::path& path, void* data,
                  uint64_t bytes) {
  stream.read(static_cast<char*>(data), static_cast<std::streamsize>(bytes));
  TORCH_CHECK(stream.good(), path.string(), ": is truncated, or cannot be read");
}

std::string read_file(const std::filesystem::path& path) {
  std::ifstream stream = open_for_reading(path, kMaxParsedGiB);
  std::string content(std::filesystem::file_size(path), ' ');
  read_exactly(stream, path, content.data(), content.size());
  return content;
}

std::vector<std::string> names_ending_in(const std::filesystem::path& folder,
                                         std::string_view suffix) {
  std::error_code error;
  const std::filesystem::directory_iterator entries(folder, error);
  TORCH_CHECK(!error, folder.string(), ": cannot be read as a folder: ", error.message());
  std::vector<std::string> names;
  for (const std::filesystem::directory_entry& entry : entries) {
    const std::string file = entry.path().filename().string();
    if (file.ends_with(suffix) && !file.starts_with('.')) {
      names.push_back(file.substr(0, file.size() - suffix.size()));
    }
  }
  std::ranges::sort(names);
  return names;
}

void replace_file(const std::filesystem::path& path,
                  const std::function<void(std::ostream&)>& write) {
  replace_path(path, [&](const std::filesystem::path& temporary) {
    std::ofstream stream(temporary, std::ios::binary);
    write(stream);
    stream.close();
    TORCH_CHECK(stream.good(), path.string(), ": cannot be written: ", system_reason());
  });
}

void replace_path(const std::filesystem::path& path,
                  const std::function<void(const std::filesystem::path&)>& write) {
  std::filesystem::path temporary = path;
  temporary += ".partial-" + std::to_string(std::random_device()());
  const auto clean_up = c10::make_scope_exit([&] {
    std::error_code already_renamed;
    std::filesystem::remove(temporary, already_renamed);
  });

  TORCH_CHECK(std::ofstream(temporary).is_open(), path.string(),
              ": cannot be written: ", system_reason());
  write(temporary);
  TORCH_CHECK(reaches_disk(temporary), path.string(), ": cannot be written: ", system_reason());
  // The tensors have now been copied to the host, so the kernels that made them have finished.
  raise_device_fault();
  std::error_code error;
  std::filesystem::rename(temporary, path, error);
  TORCH_CHECK(!error, path.string(), ": cannot be written: ", error.message());
}

}  // namespace offgrid::io
