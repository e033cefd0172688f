#include "train_points/folders.h"

#include <algorithm>
#include <fstream>
#include <sstream>

#include <c10/util/Exception.h>

namespace offgrid::examples {

namespace fs = std::filesystem;

std::vector<fs::path> list(const fs::path& folder) {
  std::vector<fs::path> entries;
  std::error_code missing;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, missing)) {
    if (!entry.path().filename().string().starts_with('.')) {
      entries.push_back(entry.path());
    }
  }
  std::ranges::sort(entries);
  return entries;
}

std::vector<std::string> read_class_names(const fs::path& path) {
  std::ifstream file(path);
  TORCH_CHECK(file.is_open(), path.string(), ": cannot be opened");
  std::string text{std::istreambuf_iterator<char>(file), {}};
  TORCH_CHECK(text.find('\0') == std::string::npos, path.string(),
              ": is not plain text; save it as UTF-8");
  text.erase(0, text.starts_with("\xEF\xBB\xBF") ? 3 : 0);
  text.erase(text.find_last_not_of(" \t\r\n") + 1);
  std::istringstream lines(text);
  std::vector<std::string> names;
  for (std::string name;
       std::getline(lines, name, text.find('\n') == std::string::npos ? '\r' : '\n');) {
    name.erase(name.find_last_not_of(" \t\r") + 1).erase(0, name.find_first_not_of(" \t"));
    TORCH_CHECK(!name.empty(), path.string(), ", line ", names.size() + 1,
                ": is blank, but each line names a label");
    names.push_back(name);
  }
  return names;
}

}  // namespace offgrid::examples
