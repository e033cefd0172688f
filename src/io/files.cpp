#include "io/files.h"

#include <cerrno>
#include <random>
#include <string>
#include <system_error>

#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>

namespace offgrid::io {
namespace {

std::string system_reason() { return std::generic_category().message(errno); }

}  // namespace

std::ifstream open_for_reading(const std::filesystem::path& path) {
  std::ifstream stream(path, std::ios::binary);
  TORCH_CHECK(stream.is_open(), path.string(), ": cannot be opened: ", system_reason());
  TORCH_CHECK(std::filesystem::is_regular_file(path), path.string(), ": is not a regular file");
  return stream;
}

void read_exactly(std::istream& stream, const std::filesystem::path& path, void* data,
                  uint64_t bytes) {
  stream.read(static_cast<char*>(data), static_cast<std::streamsize>(bytes));
  TORCH_CHECK(stream.good(), path.string(), ": is truncated, or cannot be read");
}

std::string read_file(const std::filesystem::path& path) {
  constexpr uintmax_t kMaxBytes = uintmax_t{16} << 30U;
  std::ifstream stream = open_for_reading(path);
  const uintmax_t bytes = std::filesystem::file_size(path);
  TORCH_CHECK(bytes <= kMaxBytes, path.string(), ": has ", bytes, " bytes, and the limit is ",
              kMaxBytes);
  std::string content(bytes, ' ');
  read_exactly(stream, path, content.data(), bytes);
  return content;
}

void replace_file(const std::filesystem::path& path,
                  const std::function<void(std::ostream&)>& write) {
  std::filesystem::path temporary = path;
  temporary += ".partial-" + std::to_string(std::random_device()());
  const auto clean_up = c10::make_scope_exit([&] {
    std::error_code already_renamed;
    std::filesystem::remove(temporary, already_renamed);
  });

  std::ofstream stream(temporary, std::ios::binary);
  TORCH_CHECK(stream.is_open(), path.string(), ": cannot be written: ", system_reason());
  write(stream);
  stream.close();
  TORCH_CHECK(stream.good(), path.string(), ": cannot be written: ", system_reason());
  std::error_code error;
  std::filesystem::rename(temporary, path, error);
  TORCH_CHECK(!error, path.string(), ": cannot be written: ", error.message());
}

}  // namespace offgrid::io
