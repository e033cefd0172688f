#include "offgrid/io/safetensors.h"

#include <iterator>

#include "support/testing.h"

namespace offgrid::test {
namespace {

class Safetensors : public testing::Test {
 protected:
  [[nodiscard]] std::filesystem::path path() const { return folder.path() / "a.safetensors"; }

  void write_raw(const std::string& header, const std::string& data) const {
    const uint64_t length = header.size();
    folder.write(
        "a.safetensors",
        std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data);
  }

  void expect_refused(const std::string& cause) const {
    EXPECT_TRUE(fails_with([&] { io::read_safetensors(path()); }, {"a.safetensors", cause}));
  }

  ScratchFolder folder;
};

std::string entry(const std::string& dtype, const std::string& shape, const std::string& offsets) {
  return R"({"w":{"dtype":")" + dtype + R"(","shape":)" + shape + R"(,"data_offsets":)" + offsets +
         "}}";
}

TEST_F(Safetensors, RoundTripsEveryDtypeAndShape) {
  io::TensorFile file{.tensors = {{"scalar", at::scalar_tensor(2.5)},
                                  {"empty", at::zeros({0, 3})},
                                  {"näme \"quoted\"", at::randn({4, 3}).requires_grad_().t()}},
                      .metadata = {{"note", "line\nbreak"}}};
  for (const auto dtype :
       {at::kBool, at::kByte, at::kChar, at::kShort, at::kUInt16, at::kInt, at::kUInt32, at::kLong,
        at::kUInt64, at::kHalf, at::kBFloat16, at::kDouble}) {
    file.tensors[c10::toString(dtype)] = at::randint(100, {3, 5}).to(dtype);
  }
  io::write_safetensors(path(), file);
  const io::TensorFile back = io::read_safetensors(path());
  EXPECT_EQ(back.metadata, file.metadata);
  ASSERT_EQ(back.tensors.size(), file.tensors.size());
  for (const auto& [name, tensor] : file.tensors) {
    EXPECT_TRUE(same(back.tensors.at(name), tensor)) << name;
  }
}

TEST_F(Safetensors, ReadsBytesLaidOutByHand) {
  write_raw(entry("I16", "[2]", "[0,4]"), std::string("\x01\x02\xff\xff", 4));
  EXPECT_TRUE(holds(io::read_safetensors(path()).tensors.at("w"), {513, -1}));
}

TEST_F(Safetensors, NamesWhatIsWrongWithAFile) {
  expect_refused("No such file");
  folder.write("a.safetensors", "abc");
  expect_refused("truncated");
  folder.write("a.safetensors", "PK\x03\x04 a zip archive");
  expect_refused("not a safetensors file");

  const std::vector<std::pair<std::string, std::string>> headers{
      {"{", "malformed"},
      {"[]", "not a JSON object"},
      {R"({"w":{"dtype":"F32"}})", "'shape' not found"},
      {R"({"__metadata__":{"epoch":3}})", "malformed"},
      {entry("F4", "[1]", "[0,4]"), "unsupported dtype F4"},
      {entry("F32", "[-1]", "[0,4]"), "non-negative integers"},
      {entry("F32", "[1]", "[4,0]"), "[begin, end]"},
      {entry("F32", "[2]", "[0,4]"), "has 4 bytes"},
      {entry("F32", "[4611686018427387905]", "[0,4]"), "has 4 bytes"},
      {entry("U8", "[3]", "[1,4]"), "starts at byte 1"},
      {entry("U8", "[3]", "[0,3]"), "too long"},
      {entry("U8", "[1000000000000]", "[0,1000000000000]"), "truncated"}};
  for (const auto& [header, cause] : headers) {
    write_raw(header, "1234");
    expect_refused(cause);
  }
}

TEST_F(Safetensors, LeavesTheOldFileWhenAWriteFails) {
  io::write_safetensors(path(), {.tensors = {{"w", at::ones({2})}}});
  EXPECT_TRUE(fails_with(
      [&] {
        io::write_safetensors(path(), {.tensors = {{"z", at::ones({2}, at::kComplexFloat)}}});
      },
      {"'z'", "unsupported dtype"}));
  EXPECT_TRUE(
      fails_with([&] { io::write_safetensors(path() / "below", {}); }, {"cannot be written"}));
  folder.write("taken/file", "");
  EXPECT_TRUE(fails_with([&] { io::write_safetensors(folder.path() / "taken", {}); },
                         {"cannot be written"}));
  EXPECT_TRUE(holds(io::read_safetensors(path()).tensors.at("w"), {1, 1}));
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 2);
}

}  // namespace
}  // namespace offgrid::test
