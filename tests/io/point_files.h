// What the tests of the point formats share.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "offgrid/io/point_cloud.h"

#include "support/testing.h"

namespace offgrid::test {

class PointFiles : public testing::Test {
 protected:
  [[nodiscard]] io::PointCloud read(const std::string& name, const std::string& content,
                                    std::optional<at::ScalarType> dtype = std::nullopt) const {
    folder.write(name, content);
    return io::read_point_cloud(folder.path() / name, dtype);
  }

  void expect_errors(const std::string& name,
                     const std::vector<std::pair<std::string, std::string>>& cases) const {
    for (const auto& [content, cause] : cases) {
      EXPECT_TRUE(fails_with([&] { std::ignore = read(name, content); }, {name, cause}));
    }
  }

  template <class T>
  static std::string bytes(const std::vector<T>& values) {
    return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
  }

  // Throws if the cloud has none of that name.
  static Tensor attribute(const io::PointCloud& cloud, const std::string& name) {
    const Names& names = cloud.attribute_names;
    return cloud.attributes.select(1, std::ranges::find(names, name) - names.begin());
  }

  ScratchFolder folder;
};

}  // namespace offgrid::test
