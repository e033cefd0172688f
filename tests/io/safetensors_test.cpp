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

TEST_F(Safetensors, KeepsComplexAndNarrowFloats) {
  const Tensor theirs =
      io::read_safetensors(OFFGRID_SOURCE_DIR "/tests/data/weights/complex64.safetensors")
          .tensors.at("a");
  EXPECT_EQ(theirs.sizes(), at::IntArrayRef({3, 5}));
  EXPECT_TRUE(holds(at::view_as_real(theirs)[0][0], {14.860326, 0}));
  io::write_safetensors(path(), {.tensors = {{"w", theirs.conj()}}});
  EXPECT_TRUE(same(at::imag(io::read_safetensors(path()).tensors.at("w")), -at::imag(theirs)));

  write_raw(entry("F8_E4M3", "[2]", "[0,2]"), "\x38\xc4");
  EXPECT_TRUE(holds(io::read_safetensors(path()).tensors.at("w").to(at::kFloat), {1, -3}));
  write_raw(entry("F8_E5M2", "[2]", "[0,2]"), "\x38\xc4");
  EXPECT_TRUE(holds(io::read_safetensors(path()).tensors.at("w").to(at::kFloat), {0.5, -4}));
  write_raw(entry("F4", "[2,2]", "[0,2]"), "\x01\x02");
  EXPECT_TRUE(holds(io::read_safetensors(path()).tensors.at("w").view(at::kByte), {1, 2}));
}

TEST_F(Safetensors, ReadsAShardedModelByItsFolderOrIndex) {
  const std::filesystem::path model = OFFGRID_SOURCE_DIR "/tests/data/weights/hf_sharded";
  const io::TensorFile last = io::read_safetensors(model / "model-00004-of-00004.safetensors");
  for (const auto& given : {model, model / "model.safetensors.index.json"}) {
    const io::TensorFile all = io::read_safetensors(given);
    size_t bytes = 0;
    for (const auto& [name, tensor] : all.tensors) {
      bytes += tensor.nbytes();
      EXPECT_TRUE(!last.tensors.contains(name) || same(tensor, last.tensors.at(name))) << name;
    }
    EXPECT_EQ(bytes, 447116);  // the index's total_size
  }
  EXPECT_TRUE(fails_with([&] { io::read_safetensors(model / "config.json"); },
                         {"config.json", "is not an index"}));
}

TEST_F(Safetensors, FindsTheOneModelInAFolder) {
  const auto read = [&] { return io::read_safetensors(folder.path()).tensors.at("w"); };
  const auto write = [&](const char* name, double value) {
    io::write_safetensors(folder.path() / name, {.tensors = {{"w", at::full({1}, value)}}});
  };
  EXPECT_TRUE(fails_with(read, {"no .safetensors file", "save_file"}));
  write("a.safetensors", 1);
  EXPECT_TRUE(holds(read(), {1}));
  write("b.safetensors", 2);
  EXPECT_TRUE(fails_with(read, {"both a.safetensors and b.safetensors"}));
  write("model-00001-of-00002.safetensors", 3);
  EXPECT_TRUE(fails_with(read, {"has shards, but not"}));
  write("model.safetensors", 4);
  EXPECT_TRUE(holds(read(), {4}));
  folder.write("model.safetensors.index.json", "");
  EXPECT_TRUE(fails_with(read, {"name the file to read"}));
}

TEST_F(Safetensors, HoldsAnIndexToItsFolderAndItsWord) {
  io::write_safetensors(path(), {.tensors = {{"w", at::ones({1})}}});
  const auto read = [&](const std::string& tensor, const std::string& shard) {
    folder.write("model/index.json", R"({"weight_map":{")" + tensor + R"(":")" + shard + R"("}})");
    return io::read_safetensors(folder.path() / "model/index.json");
  };
  for (const std::string& outside :
       std::vector<std::string>{"../a.safetensors", "x/../../a.safetensors", path()}) {
    EXPECT_TRUE(fails_with([&] { read("w", outside); }, {"index.json", "outside its folder"}));
  }
  EXPECT_TRUE(fails_with([&] { read("w", "shard"); }, {"shard", "No such file"}));
  // As in Hugging Face's cache.
  std::filesystem::create_symlink(path(), folder.path() / "model/shard");
  EXPECT_TRUE(holds(read("w", "shard").tensors.at("w"), {1}));
  EXPECT_TRUE(fails_with([&] { read("b", "shard"); }, {"lists 'b' in shard, which lacks it"}));
}

TEST_F(Safetensors, SaysWhatOtherWeightFilesAre) {
  folder.write("a.safetensors", std::string("PK\x03\x04\0\0\0\0\0\0", 10));
  expect_refused("zip archive");
  expect_refused("save_file");
  folder.write("a.safetensors", "\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20");
  expect_refused("pickle");
  folder.write("a.safetensors", "version https://git-lfs.github.com/spec/v1\n");
  expect_refused("git lfs pull");
  // This length begins as a pickle does.
  std::string header = entry("U8", "[1]", "[0,1]");
  header.resize(0x0280, ' ');
  write_raw(header, "\x07");
  EXPECT_TRUE(holds(io::read_safetensors(path()).tensors.at("w"), {7}));
  std::filesystem::resize_file(path(), 100);
  expect_refused("is truncated");
}

TEST_F(Safetensors, NamesWhatIsWrongWithAFile) {
  expect_refused("No such file");
  folder.write("a.safetensors", "abc");
  expect_refused("truncated");
  folder.write("a.safetensors", "some other file");
  expect_refused("not a safetensors file");

  const std::vector<std::pair<std::string, std::string>> headers{
      {"{", "malformed"},
      {"[]", "not a JSON object"},
      {R"({"w":{"dtype":"F32"}})", "'shape' not found"},
      {R"({"__metadata__":{"epoch":3}})", "malformed"},
      {entry("F3", "[1]", "[0,4]"), "unsupported dtype F3"},
      {entry("F4", "[9]", "[0,4]"), "has 4 bytes"},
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
        io::write_safetensors(path(), {.tensors = {{"z", at::ones({2}, at::kComplexDouble)}}});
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
