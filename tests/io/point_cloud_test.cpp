#include "offgrid/io/point_cloud.h"

#include <algorithm>

#include "offgrid/io/npy.h"

#include "support/testing.h"

namespace offgrid::test {
namespace {

using namespace std::string_literals;
using Names = std::vector<std::string>;

class PointFiles : public testing::Test {
 protected:
  [[nodiscard]] io::PointCloud read(const std::string& name, const std::string& content,
                                    at::ScalarType dtype = at::kFloat) const {
    folder.write(name, content);
    return io::read_point_cloud(folder.path() / name, dtype);
  }

  void expect_errors(const std::string& name,
                     const std::vector<std::pair<std::string, std::string>>& cases) const {
    for (const auto& [content, cause] : cases) {
      EXPECT_TRUE(fails_with([&] { std::ignore = read(name, content); }, {name, cause}));
    }
  }

  ScratchFolder folder;
};

TEST_F(PointFiles, ListsReadAlikeHoweverTheyWereSaved) {
  for (const char* text :
       {"1 2 3\n4 5.5 -6\n", "\xEF\xBB\xBFX;Y;Z\r\n1;2;3\r\n\r\n4;5.5;-6",
        "# a scan\r1\t2\t3 # first\r+4\t55e-1\t-6\r", "east,north,up\n\"1\", 2 ,3,\n4,5.5,-6,\n",
        ",x,y,z\n0,1,2,3\n1,4,5.5,-6\n", "id,Z (m),Y (m),X (m)\n7,3,2,1\n8,-6,5.5,4\n",
        "//X Y Z I\n1 2 3 9\n4 5.5 -6 9\n", "# id x y z\n7 1 2 3\n8 4 5.5 -6\n",
        "Scan 7 of the east wing\nsep=;\n\nkind;x;y;z\nwall;1;2;3\n;4;5.5;-6\n",
        "x,y,z,note\n1,2,3,\n4,5.5,-6,loose\n", "1,2,3,0,0,1\n4,5.5,-6,0,1,0\n"}) {
    EXPECT_TRUE(holds(read("a.CSV", text).xyz, {1, 2, 3, 4, 5.5, -6})) << text;
  }
  const io::PointCloud cloud = read("a.txt", "t x y z i\n9 5400000.125 0 nan 8\n", at::kDouble);
  EXPECT_EQ(cloud.xyz[0][0].item<double>(), 5400000.125);
  EXPECT_TRUE(holds(cloud.attributes, {9, 8}));
  EXPECT_EQ(cloud.attribute_names, (Names{"t", "i"}));
  EXPECT_EQ(cloud.faces.sizes(), at::IntArrayRef({0, 3}));
}

TEST_F(PointFiles, ExplainsBadLists) {
  expect_errors("a.xyz", {{"", "has no points"},
                          {"1 2\n", "line 1: expected x, y and z"},
                          {"1 2 3\n4 5", "line 2: has 2 values"},
                          {"1,5;2,5;3,5\n", "write numbers like 1234.5"},
                          {"id,east,north,up\n1,2,3,4\n", "with x, y and z among them"},
                          {"x,y,z,kind\n1,n/a,3,wall\n", "line 2: 'n/a' is not a number"},
                          {"1,2,3\nx,y,z\n4,5,6\n", "line 2: 'x' is not a number"},
                          {"id,x,y,z\n1,2,3\n", "a name for each"},
                          {"x,y,z,x\n1,2,3,4\n", "one value named x"},
                          {"1 2 1e60\n", "too large for float32"},
                          {"1\0 \0"s, "save it as UTF-8"}});
  expect_errors("a.las", {{"", "must end in .ply"}});
}

TEST_F(PointFiles, ReadsKittiScansAndArrays) {
  const Tensor values = at::arange(8, at::kFloat).view({2, 4});
  const std::string bytes(static_cast<const char*>(values.const_data_ptr()), values.nbytes());
  const io::PointCloud scan = read("a.bin", bytes);
  EXPECT_TRUE(holds(scan.xyz, {0, 1, 2, 4, 5, 6}));
  EXPECT_EQ(scan.attribute_names, Names{"reflectance"});
  expect_errors("a.bin", {{bytes.substr(0, 28), "is truncated"}, {"", "has no points"}});

  io::write_npy(folder.path() / "a.npy", values);
  EXPECT_TRUE(holds(io::read_point_cloud(folder.path() / "a.npy").attributes, {3, 7}));
  io::write_npy(folder.path() / "a.npy", values.t());
  EXPECT_TRUE(fails_with([&] { io::read_point_cloud(folder.path() / "a.npy"); },
                         {"[points, 3 or more]", "[4, 2]"}));
}

TEST_F(PointFiles, ReadsOffMeshes) {
  const std::string body = "0 0 0\n1 0 0\n1 1 0\n0 1 0\n4 0 1 2 3 255 0 0\n";
  for (const char* header :
       {"OFF\n4 1 0\n", "OFF4 1 0\n", "OFF 4 1\r\n", "# a square\n\nOFF\n# counts\n 4\t1 4\n"}) {
    const io::PointCloud mesh = read("a.off", header + body);
    EXPECT_TRUE(holds(mesh.xyz[2], {1, 1, 0}));
    EXPECT_TRUE(holds(mesh.faces, {0, 1, 2, 0, 2, 3}));
  }
  expect_errors("a.off", {{"", "is empty"},
                          {"4OFF\n4 1 0\n", "expected OFF"},
                          {"OFF\n4\n", "numbers of vertices, faces"},
                          {"OFF\n4 2 0\n" + body, "is truncated: it has 1 of its 2 faces"},
                          {"OFF\n4 0 0\n" + body, "line 7: goes on after"},
                          {"OFF\n999999999999 1 0\n" + body, "counts in its header need at least"},
                          {"OFF\n5 1 0\n" + body, "line 7: vertex 5 of"},
                          {"OFF\n1 1 0\n0 0 0\n3 0 0 1\n", "line 4: a face names vertex 1"},
                          {"OFF\n1 1 0\n0 0 0\n3 0 0\n", "lists only 2"}});
}

// Faces come first, z before x, and there is an element that means nothing to us.
std::string ply_header(const std::string& format) {
  return "ply\ncomment by a test\nformat " + format +
         " 1.0\nelement face 1\nproperty list uchar int16 vertex_indices\nelement vertex "
         "3\nproperty short z\n"
         "property uint8 x\nproperty char y\nproperty uchar red\nelement camera 1\nproperty uchar "
         "id\nend_header\n";
}

TEST_F(PointFiles, ReadsPlyInEachEncoding) {
  const std::string text = ply_header("ascii") + "3 2 1 0\n256 1 -1 9\n\n2 3 4 10 \n5 6 7 13\n0";
  std::string windows;
  for (const char c : text) {
    windows += c == '\n' ? "\r\n" : std::string(1, c);
  }
  const std::string little = ply_header("binary_little_endian") + "\3\2\0\1\0\0\0"s +
                             "\0\1\1\xff\x09\2\0\3\4\n\5\0\6\7\r\0"s;
  const std::string big =
      ply_header("binary_big_endian") + "\3\0\2\0\1\0\0"s + "\1\0\1\xff\x09\0\2\3\4\n\0\5\6\7\r\0"s;
  for (const std::string& content : {text, windows, little, big}) {
    const io::PointCloud mesh = read("a.ply", content);
    EXPECT_TRUE(holds(mesh.xyz, {1, -1, 256, 3, 4, 2, 6, 7, 5}));
    EXPECT_TRUE(holds(mesh.attributes, {9, 10, 13}));
    EXPECT_TRUE(holds(mesh.faces, {2, 1, 0}));
  }
  for (size_t size = 0; size < little.size(); ++size) {
    EXPECT_TRUE(fails_with([&] { std::ignore = read("a.ply", little.substr(0, size)); }, {"a.ply"}))
        << size;
  }
  const std::string rest = "1 1 1 1\n2 2 2 2\n3 3 3 3\n0\n";
  const std::string flat =
      "ply\nformat ascii 1.0\nelement vertex 1\nproperty float x\nproperty float y\n";
  expect_errors(
      "a.ply",
      {{little.substr(0, little.size() - 3), "is truncated: it ends in vertex 3 of 3"},
       {little.substr(0, little.size() - 7), "need at least 17 bytes, but only 16 follow"},
       {ply_header("ascii") + "3 2 1 0\n", "need at least 27 bytes, but only 8 follow"},
       {little + "more", "goes on after"},
       {ply_header("ascii") + "3 2 1 3\n" + rest, "line 14: face 1 of 1: a face names vertex 3"},
       {ply_header("ascii") + "3 2 1 0\n1 2 3\n" + rest,
        "line 15: vertex 1 of 3 has too few values"},
       {ply_header("ascii") + "3 2 1 0 7\n" + rest, "too many values"},
       {ply_header("zipped"), "'zipped' is not a PLY format"},
       {flat + "property quad z\n", "line 6: 'quad' is not a PLY type"},
       {flat + "end_header\n1 2\n", "one value named z"},
       {"solid cube\n", "is not a PLY file"}});
}

TEST_F(PointFiles, RefusesAFileAboveItsLimitWithoutReadingIt) {
  for (const auto& [name, gib] :
       {std::pair("a.ply", 16), {"a.off", 16}, {"a.csv", 16}, {"a.bin", 16}, {"a.npy", 1024}}) {
    folder.write(name, "");
    std::filesystem::resize_file(folder.path() / name, (uintmax_t{1} << 30U) * gib + 16);  // a hole
    EXPECT_TRUE(fails_with([&] { io::read_point_cloud(folder.path() / name); },
                           {name, c10::str("the limit is ", gib, " GiB")}));
  }
}

TEST_F(PointFiles, ReadsThePlyThatItWrites) {
  const Tensor colors = at::randint(256, {5, 3}, at::kByte);
  for (const at::ScalarType dtype : {at::kFloat, at::kDouble}) {
    const Tensor xyz = at::randn({3, 5}, dtype).t();
    io::write_ply(folder.path() / "a.ply", xyz, colors);
    const io::PointCloud cloud = io::read_point_cloud(folder.path() / "a.ply", dtype);
    EXPECT_TRUE(same(cloud.xyz, xyz));
    EXPECT_TRUE(same(cloud.attributes, colors.to(dtype)));
  }
  EXPECT_TRUE(fails_with([&] { io::write_ply(folder.path() / "a.ply", at::ones({4, 3}), colors); },
                         {"colors must be uint8 of shape [4, 3]"}));
}

TEST_F(PointFiles, SamplesSurfacesByArea) {
  at::manual_seed(0);
  // Right triangles of area 0.5 at z = 0, none at z = 5, and 4.5 at z = 1.
  const io::PointCloud mesh = read(
      "a.off",
      "OFF\n7 3 0\n0 0 0\n1 0 0\n0 1 0\n0 0 1\n3 0 1\n0 3 1\n0 0 5\n3 0 1 2\n3 6 6 6\n3 3 4 5\n");
  const Tensor points = io::sample_surface(mesh, 40'000);
  EXPECT_TRUE(close(points.mean(0), at::tensor({2.8 / 3, 2.8 / 3, 0.9}), 0, 0.015));
  EXPECT_TRUE((points.select(1, 0) + points.select(1, 1) <= 1.0001 + 2 * points.select(1, 2))
                  .all()
                  .item<bool>());
  EXPECT_TRUE(fails_with(
      [&] { io::sample_surface({.xyz = mesh.xyz, .faces = mesh.faces.slice(0, 1, 2)}, 1); },
      {"the area of the faces is 0"}));
}

TEST_F(PointFiles, ReadsPublishedSamples) {
  const std::string data = environment("OFFGRID_DATA_DIR");
  if (data.empty()) {
    GTEST_SKIP() << "set OFFGRID_DATA_DIR to a folder with formats/ and kitti/";
  }
  const auto sample = [&](const std::string& name) {
    return io::read_point_cloud(data + "/formats/" + name);
  };
  for (const char* name :
       {"platonic_shelf.ply", "platonic_shelf_ascii.ply", "platonic_shelf_big_endian.ply"}) {
    EXPECT_TRUE(close(sample(name).xyz.sum(0), at::tensor({90.6861, -1.3866, 0.4781}), 0, 1e-4))
        << name;
    EXPECT_TRUE(same(sample(name).faces, sample("platonic_shelf.ply").faces));
  }
  EXPECT_TRUE(close(sample("icosahedron.ply").attributes,
                    sample("icosahedron_ascii.ply").attributes, 1e-4, 1e-5));
  EXPECT_EQ(sample("chair_0495.off").faces.size(0), 280);
  EXPECT_EQ(sample("table_0159_fused_header.off").xyz.size(0), 104);
  EXPECT_TRUE(same(sample("chair_0495.xyz").xyz, sample("chair_0495_normals.txt").xyz));
  EXPECT_EQ(io::read_point_cloud(data + "/kitti/000008.bin").xyz.size(0), 17'238);
}

}  // namespace
}  // namespace offgrid::test
