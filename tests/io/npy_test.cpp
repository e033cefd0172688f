#include "offgrid/io/npy.h"

#include "support/testing.h"

namespace offgrid::test {
namespace {

using namespace std::string_literals;

class Npy : public testing::Test {
 protected:
  [[nodiscard]] Tensor read(const std::string& header, const std::string& data) const {
    folder.write("a.npy",
                 "\x93NUMPY\1\0"s + static_cast<char>(header.size()) + '\0' + header + data);
    return io::read_npy(folder.path() / "a.npy");
  }

  ScratchFolder folder;
};

TEST_F(Npy, ReadsWhatItWrites) {
  const Tensor values = at::arange(24).view({2, 3, 4}).permute({2, 0, 1});
  for (const Tensor& tensor :
       {values, values.to(at::kHalf), values > 5, values[1][1][1].to(at::kDouble),
        values.flatten().to(at::kChar), values.slice(1, 0, 0)}) {
    io::write_npy(folder.path() / "a.npy", tensor);
    const Tensor again = io::read_npy(folder.path() / "a.npy");
    EXPECT_TRUE(again.equal(tensor));
    EXPECT_EQ(again.dtype(), tensor.dtype());
    EXPECT_EQ((std::filesystem::file_size(folder.path() / "a.npy") - tensor.nbytes()) % 64, 0);
  }
  EXPECT_TRUE(fails_with([&] { io::write_npy(folder.path() / "a.npy", values.to(at::kBFloat16)); },
                         {"no dtype for BFloat16"}));
}

TEST_F(Npy, ReadsBigEndianFortranArrays) {
  const Tensor tensor = read("{'shape': (2L, 3L), 'fortran_order': True, 'descr': '>i2'}\n",
                             "\0\1\0\2\0\3\0\4\0\5\1\0"s);
  EXPECT_TRUE(holds(tensor, {1, 3, 5, 2, 4, 256}));
  EXPECT_TRUE(tensor.is_contiguous());
  EXPECT_TRUE(holds(io::read_npy_rows(folder.path() / "a.npy", 1, 1), {2, 4, 256}));
}

TEST_F(Npy, ReadsSomeRows) {
  const std::filesystem::path path = folder.path() / "a.npy";
  const Tensor values = at::arange(30).view({5, 3, 2});
  io::write_npy(path, values);
  EXPECT_EQ(at::IntArrayRef(io::read_npy_shape(path)), values.sizes());
  for (const auto& [first, count] : {std::pair(0, 5), {1, 3}, {4, 1}, {5, 0}}) {
    EXPECT_TRUE(io::read_npy_rows(path, first, count).equal(values.narrow(0, first, count)));
  }
  EXPECT_TRUE(fails_with([&] { io::read_npy_rows(path, 4, 2); }, {"a.npy", "2 rows from row 4"}));
}

TEST_F(Npy, ExplainsBadFiles) {
  const auto header = [](const char* descr, const char* shape) {
    return c10::str("{'descr': ", descr, ", 'fortran_order': False, 'shape': ", shape, "}");
  };
  for (const auto& [text, cause] :
       {std::pair{header("'<f4'", "(2,)"), "is truncated"},
        {header("'<f4'", "(4000000000, 4000000000, 9)"), "is truncated"},
        {header("'|u1'", "(3,)"), "more than one array"},
        {header("'<f4'", "(-1,)"), "has the size '-1'"},
        {header("'<f4'", "1"), "no valid shape"},
        {header("'|O'", "(1,)"), "Python objects"},
        {header("[('x', '<f4')]", "(1,)"), "structured array"},
        {"{'descr': '<f4'}", "no valid fortran_order"}}) {
    EXPECT_TRUE(fails_with([&] { std::ignore = read(text, "1234"); }, {"a.npy", cause}));
  }
  folder.write("a.npy", "PK\3\4 and so on");
  EXPECT_TRUE(fails_with([&] { io::read_npy(folder.path() / "a.npy"); }, {".npz archive"}));
}

}  // namespace
}  // namespace offgrid::test
