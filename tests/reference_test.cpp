// Runs each FAMILY/*.safetensors under OFFGRID_REFERENCE_DIR, or tests/reference.
#include <algorithm>
#include <cctype>
#include <filesystem>
#include <tuple>

#include "offgrid/runtime.h"

#include "support/reference_case.h"

namespace offgrid::test {
namespace {

namespace fs = std::filesystem;

fs::path reference_root() {
  const std::string chosen = environment("OFFGRID_REFERENCE_DIR");
  return chosen.empty() ? fs::path(OFFGRID_SOURCE_DIR) / "tests" / "reference" : fs::path(chosen);
}

std::vector<fs::path> list(const fs::path& folder, bool want_folders) {
  std::vector<fs::path> found;
  std::error_code missing;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, missing)) {
    if (want_folders ? entry.is_directory() : entry.path().extension() == ".safetensors") {
      found.push_back(entry.path());
    }
  }
  std::ranges::sort(found);
  return found;
}

std::vector<std::string> all_cases() {
  std::vector<std::string> cases;
  for (const fs::path& family : list(reference_root(), true)) {
    std::ranges::move(list(family, false), std::back_inserter(cases));
  }
  return cases;
}

TEST(ReferenceFolders, AreNotEmpty) {
  const std::vector<fs::path> families = list(reference_root(), true);
  EXPECT_FALSE(families.empty()) << reference_root() << " has no family folders";
  for (const fs::path& family : families) {
    EXPECT_FALSE(list(family, false).empty()) << family << " has no cases";
  }
}

class Reference : public testing::TestWithParam<std::tuple<std::string, at::DeviceType>> {
 protected:
  void SetUp() override { require_device(std::get<1>(GetParam())); }
};

TEST_P(Reference, Matches) {
  static const std::map<std::string, ReferenceFamily> families{
      {"scatter", scatter_reference()},     {"points", points_reference()},
      {"voxels", voxels_reference()},       {"sphere", sphere_reference()},
      {"attention", attention_reference()}, {"decoder", decoder_reference()},
      {"geometry", geometry_reference()},   {"weather", weather_reference()}};
  const fs::path path = std::get<0>(GetParam());
  const auto family = families.find(path.parent_path().filename());
  ASSERT_NE(family, families.end()) << "unknown family " << path.parent_path();

  io::TensorFile file = io::read_safetensors(path);
  const auto op = family->second.ops.find(file.metadata.at("op"));
  ASSERT_NE(op, family->second.ops.end()) << "unknown op " << file.metadata.at("op");
  if (family->second.need_data.contains(op->first) && environment("OFFGRID_DATA_DIR").empty()) {
    GTEST_SKIP() << "set OFFGRID_DATA_DIR to a folder with " << op->first;
  }
  ReferenceCase reference(std::move(file), std::get<1>(GetParam()));
  reference.check(op->second(reference), family->second.main_output);
  synchronize();
}

std::string name_of(const testing::TestParamInfo<Reference::ParamType>& test) {
  const fs::path path = std::get<0>(test.param);
  std::string name = c10::str(path.parent_path().filename().string(), "_", path.stem().string(),
                              "_", std::get<1>(test.param));
  std::ranges::replace_if(name, [](unsigned char c) { return std::isalnum(c) == 0; }, '_');
  return name;
}

INSTANTIATE_TEST_SUITE_P(, Reference,
                         testing::Combine(testing::ValuesIn(all_cases()),
                                          testing::Values(at::kCPU, at::kCUDA)),
                         name_of);

}  // namespace
}  // namespace offgrid::test
