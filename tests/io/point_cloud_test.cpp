#include "offgrid/io/point_cloud.h"

#include <algorithm>

#include "offgrid/io/npy.h"

#include "io/point_files.h"

namespace offgrid::test {
namespace {

using namespace std::string_literals;

TEST_F(PointFiles, ListsReadAlikeHoweverTheyWereSaved) {
  for (const char* text : {"1 2 3\n4 5.5 -6\n",
                           "\xEF\xBB\xBFX;Y;Z\r\n1;2;3\r\n\r\n4;5.5;-6",
                           "# a scan\r1\t2\t3 # first\r+4\t55e-1\t-6\r",
                           "east,north,up\n\"1\", 2 ,3,\n4,5.5,-6,\n",
                           ",x,y,z\n0,1,2,3\n1,4,5.5,-6\n",
                           "id,Z (m),Y (m),X (m)\n7,3,2,1\n8,-6,5.5,4\n",
                           "//X Y Z I\n1 2 3 9\n4 5.5 -6 9\n",
                           "# id x y z\n7 1 2 3\n8 4 5.5 -6\n",
                           "Scan 7 of the east wing\nsep=;\n\nkind;x;y;z\nwall;1;2;3\n;4;5.5;-6\n",
                           "x,y,z,note\n1,2,3,\n4,5.5,-6,loose\n",
                           "1,2,3,0,0,1\n4,5.5,-6,0,1,0\n",
                           "x,y,z,label\n1,2,3,tree\n4,5.5,-6,\"car, parked\"\n",
                           "label,x,y,z\n\"a \"\"b\"\", c; #d\",1,2,3\n5\" pipe;old,4,5.5,-6\n",
                           "label x y z\n\"low wall\" 1 2 3\n\"a, b\" 4 5.5 -6\n",
                           "Kind\tX (m)\tY (m)\tZ (m)\nlow wall, old\t1\t2\t3\n\t4\t5.5\t-6\n",
                           "x,y,z,id\n1,2,3,007\n04,05.5,-6,010\n",
                           "1.0,2.0,3.0,007\n4,5.5,-6,010\n",
                           "id,x,y,z\n#1,1,2,3\n# 9,9,9,9\n#2,4,5.5,-6\n",
                           "id,x,y,z\n\"#1\",1,2,3\nP#2,4,5.5,-6\n",
                           "colour,x,y,z\n%1,1,2,3\n%2,4,5.5,-6\n",
                           "x,y,colour,z\n1,2,#ff0000,3\n4,5.5,#00ff00,-6\n",
                           "x,y,z\n1,2,3\n#9,9,9\n4,5.5,-6\n",
                           "% id x y z\n7 1 2 3\n8 4 5.5 -6\n",
                           "# Columns: id x y z\n# in metres\n7 1 2 3\n8 4 5.5 -6\n",
                           "%time,x,y,z,frame\n7,1,2,3,map\n8,4,5.5,-6,map\n"}) {
    EXPECT_TRUE(holds(read("a.CSV", text).xyz, {1, 2, 3, 4, 5.5, -6})) << text;
  }
  const io::PointCloud cloud = read("a.txt", "t x y z i\n9 5400000.125 0 nan 8\n", at::kDouble);
  EXPECT_EQ(cloud.xyz[0][0].item<double>(), 5400000.125);
  EXPECT_TRUE(holds(cloud.attributes, {9, 8}));
  EXPECT_EQ(cloud.attribute_names, (Names{"t", "i"}));
  EXPECT_EQ(cloud.faces.sizes(), at::IntArrayRef({0, 3}));
  EXPECT_TRUE(holds(read("a.csv", "x,y,z,id\n1,2,3,007\n").attributes, {7}));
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
                          {"x,y,z,i\n1,2,3,\"0,5\"\n", "write numbers like 1234.5"},
                          {"x;y;z;i\n1;2;3;0,5\n", "write numbers like 1234.5"},
                          {"1,05,2,5,3,25\n", "a comma inside a number"},
                          {"x,y,z,note\n1,2,3,\"two\nlines\"\n", "must stay on one line"},
                          {"id,x,y,z\n1,1,2,3\nTotal,1,2,3\n", "line 3: seems to be a spread"},
                          {"id,x,y,z\n#1,10,20,30\n#2,10,20,30\nP3,40,50,60\n",
                           "line 2: '#1,10,20,30' may be a row or a comment"},
                          {"1\0 \0"s, "save it as UTF-8"}});
  expect_errors("a.obj", {{"", "must end in .ply"}});
}

TEST_F(PointFiles, ReadsPtsScans) {
  const std::string first = "1 2 3 -1613 52 70 64\n";
  const std::string second = "4 5 6 -1998 58 76 67\n";
  const Names texts{"2\n" + first + second, "1\n" + first + "0\n1\r\n" + second, first + second};
  for (const std::string& text : texts) {
    const io::PointCloud cloud = read("a.pts", text);
    EXPECT_TRUE(holds(cloud.xyz, {1, 2, 3, 4, 5, 6})) << text;
    EXPECT_TRUE(holds(cloud.attributes, {-1613, 52, 70, 64, -1998, 58, 76, 67}));
    EXPECT_EQ(cloud.attribute_names, (Names{"intensity", "red", "green", "blue"}));
  }
  expect_errors("a.pts", {{"3\n" + first + second, "line 1: counts 3 points, but 2 follow"},
                          {"1\n" + first + second, "counts 1 points, but 2 follow"},
                          {"2\n" + first + "1\n" + second, "counts 2 points, but 1 follow"},
                          {first + "0\n", "line 2: expected x, y and z"},
                          {"999999999999\n" + first, "counts 999999999999 points, but 1 follow"}});
}

TEST_F(PointFiles, DoesNotGuessTheColumnsOfAScan) {
  const auto bytes_of = [](const Tensor& values) {
    return std::string(static_cast<const char*>(values.const_data_ptr()), values.nbytes());
  };
  const std::string kitti = bytes<float>({0, 1, 2, 0.25, 4, 5, 6, 1, NAN, NAN, NAN, NAN});
  EXPECT_TRUE(holds(read("a.bin", kitti).xyz, {0, 1, 2, 4, 5, 6, kNan, kNan, kNan}));
  EXPECT_EQ(read("a.bin", kitti).attribute_names, Names{"reflectance"});
  expect_errors("a.bin", {{kitti.substr(0, 28), "is truncated"}, {"", "has no points"}});

  const io::PointCloud nuscenes = read(
      "a.PCD.bin",
      bytes<float>({0, 10, 20, 100, 7, 1, 11, 21, 100, 7, 2, 12, 22, 100, 7, 3, 13, 23, 100, 7}));
  EXPECT_TRUE(holds(nuscenes.xyz, {0, 10, 20, 1, 11, 21, 2, 12, 22, 3, 13, 23}));
  EXPECT_EQ(nuscenes.attribute_names, (Names{"intensity", "ring"}));

  for (const int64_t columns : {3, 4, 5, 6}) {
    const Tensor values = at::arange(4 * columns, at::kFloat).view({4, columns});
    expect_errors("a.bin", {{bytes_of(values), "give the number of columns"}});
    const io::PointCloud scan = io::read_point_cloud(folder.path() / "a.bin", {}, columns);
    EXPECT_TRUE(same(at::cat({scan.xyz, scan.attributes}, 1), values));
  }
  EXPECT_TRUE(
      fails_with([&] { io::read_point_cloud(folder.path() / "a.bin", {}, 0); }, {"at least 3"}));
  EXPECT_TRUE(fails_with([&] { io::read_point_cloud(folder.path() / "a.ply", {}, 4); },
                         {"only for a .bin"}));
}

TEST_F(PointFiles, TakesFloat64WhereFloat32WouldLoseDetail) {
  for (const char* text :
       {"0.1 0.2 0.3\n", "0.1 0.2 1.1\n0.3 0.1 1.1\n", "76.835 -26.42 2.866\n2.889 10.278 -3.607\n",
        "12000.1 3.3 nan\n10.1 9000.7 inf\n", "5400000.5 1 2\n5400001 2 3\n",
        "x y z id time\n1 2 3 16777216 0.01\n2 3 4 1 0.09\n"}) {
    EXPECT_EQ(read("a.xyz", text).xyz.scalar_type(), at::kFloat) << text;
    EXPECT_EQ(read("a.xyz", text, at::kFloat).attributes.scalar_type(), at::kFloat);
  }
  for (const auto& [text, value] : std::vector<std::pair<std::string, double>>{
           {"1 6277567.31 21\n", 6277567.31},
           {"0 0 0\n770500.02 6277567.31 21\n", 6277567.31},  // a stray point makes it wide
           {"0.1 0.2 3\n100000.003 100000.2 3\n", 100000.003},
           {"2.3522219 48.856614 35\n2.3522319 48.856714 90\n0 0 0\n", 48.856614},  // degrees
           {"1 2 1e60\n", 1e60},
           {"x y z id\n1 2 3 16777217\n", 16777217},
           {"x y z gps_time\n1 2 3 9000.00001\n1 2 4 9000.1\n", 9000.00001}}) {
    const io::PointCloud cloud = read("a.xyz", text);
    ASSERT_EQ(cloud.xyz.scalar_type(), at::kDouble) << text;
    EXPECT_TRUE(at::cat({cloud.xyz, cloud.attributes}, 1).eq(value).any().item<bool>()) << text;
    EXPECT_TRUE(fails_with([&] { std::ignore = read("a.xyz", text, at::kFloat); },
                           {"a.xyz", "read it as float64"}));
  }
  for (const Tensor& far : {at::tensor({770500.02, 6277567.31, 21.0}, at::kDouble).view({1, 3}),
                            at::tensor({16777217, 2, 3}, at::kInt).view({1, 3})}) {
    io::write_npy(folder.path() / "a.npy", far);
    io::write_ply(folder.path() / "a.ply", far);
    for (const char* name : {"a.npy", "a.ply"}) {
      EXPECT_TRUE(io::read_point_cloud(folder.path() / name).xyz.equal(far.to(at::kDouble)))
          << name;
    }
  }
  expect_errors("a.xyz", {{"x y z id\n1 2 3 9007199254740993\n", "'id' holds integers of 2^53"}});
  EXPECT_EQ(read("a.xyz", "x y z timestamp\n1 2 3 1700000000000000001\n").attributes.item<double>(),
            1.7e18);
}

TEST_F(PointFiles, ReadsArrays) {
  const Tensor values = at::arange(8, at::kFloat).view({2, 4});
  io::write_npy(folder.path() / "a.npy", values);
  EXPECT_TRUE(holds(io::read_point_cloud(folder.path() / "a.npy").attributes, {3, 7}));
  io::write_npy(folder.path() / "a.npy", values.t());
  EXPECT_TRUE(fails_with([&] { io::read_point_cloud(folder.path() / "a.npy"); },
                         {"[points, 3 or more]", "[4, 2]"}));
  io::write_npy(folder.path() / "a.npy", at::zeros({3, 1024}));
  EXPECT_TRUE(fails_with([&] { io::read_point_cloud(folder.path() / "a.npy"); }, {"transpose it"}));
}

TEST_F(PointFiles, ReadsOffMeshes) {
  const std::string body = "0 0 0\n1 0 0\n1 1 0\n0 1 0\n4 0 1 2 3 255 0 0\n";
  for (const char* header :
       {"OFF\n4 1 0\n", "OFF4 1 0\n", "OFF 4 1\r\n", "# a square\n\nOFF\n# counts\n 4\t1 4\n"}) {
    const io::PointCloud mesh = read("a.off", header + body);
    EXPECT_TRUE(holds(mesh.xyz[2], {1, 1, 0}));
    EXPECT_TRUE(holds(mesh.faces, {0, 1, 2, 0, 2, 3}));
  }
  const io::PointCloud wrapped =
      read("a.off", "OFF\n4 1 0\n0 0 0\n1 0\n0\n0 1 0\n1 1 0\n4 0\n1\n3\n2\n");
  EXPECT_TRUE(holds(wrapped.xyz, {0, 0, 0, 1, 0, 0, 0, 1, 0, 1, 1, 0}));
  EXPECT_TRUE(holds(wrapped.faces, {0, 1, 3, 0, 3, 2}));
  expect_errors("a.off", {{"", "is empty"},
                          {"OFF\n1 2 0\n0 0 0\n3 0 0\n3 0 0 0\n", "a face names vertex 3"},
                          {"4OFF\n4 1 0\n", "expected OFF"},
                          {"OFF\n4\n", "numbers of vertices, faces"},
                          {"OFF\n4 2 0\n" + body, "is truncated: it has 1 of its 2 faces"},
                          {"OFF\n4 0 0\n" + body, "line 7: goes on after"},
                          {"OFF\n999999999999 1 0\n" + body, "counts in its header need at least"},
                          {"OFF\n5 1 0\n" + body, "line 7: vertex 5 of"},
                          {"OFF\n1 1 0\n0 0 0\n3 0 0 1\n", "line 4: a face names vertex 1"},
                          {"OFF\n1 1 0\n0 0 0\n3 0 0\n", "lists only 2"}});
}

TEST_F(PointFiles, KeepsTheTrianglesOfAConcaveFaceInsideIt) {
  // A U of area 7 in the plane y = 0, from each corner and in both directions.
  const std::string corners = "OFF 8 1\n0 0 0\n3 0 0\n3 0 3\n2 0 3\n2 0 1\n1 0 1\n1 0 3\n0 0 3\n8";
  for (int start = 0; start < 16; ++start) {
    std::string face;
    for (int i = 0; i < 8; ++i) {
      face += " " + std::to_string((start < 8 ? start + i : start - i) % 8);
    }
    const io::PointCloud mesh = read("a.off", corners + face);
    const Tensors points = mesh.xyz.index({mesh.faces}).unbind(1);
    const Tensor areas =
        at::linalg_cross(points[1] - points[0], points[2] - points[0]).select(1, 1) / 2;
    EXPECT_EQ(areas.abs().sum().item<double>(), 7) << face;
    EXPECT_EQ(areas.sum().item<double>(), start < 8 ? -7 : 7) << face;
  }
  std::string huge = corners + "000";
  for (int i = 0; i < 8000; ++i) {
    huge += " " + std::to_string(i % 8);
  }
  expect_errors("a.off", {{huge, "concave face of 8000 corners"}});
}

TEST_F(PointFiles, ReadsPlyBeyondItsSpecification) {
  const std::string xyz = "property float x\nproperty float y\nproperty float z\n";
  const io::PointCloud labelled =
      read("a.ply", "ply\nformat binary_little_endian 1.0\nelement vertex 1\n" + xyz +
                        "property int64 label\nproperty uint64 id\nproperty bool kept\nproperty "
                        "float16 w\nend_header\n" +
                        bytes<float>({1, 2, 3}) + bytes<int64_t>({-3, 5'000'000'001}) + "\1" +
                        bytes<uint16_t>({0x3800}));
  EXPECT_TRUE(labelled.attributes.equal(
      at::tensor({-3.0, 5'000'000'001.0, 1.0, 0.5}, at::kDouble).view({1, 4})));

  const auto mesh = [&](const std::string& faces, const std::string& record) {
    return read("a.ply", "ply\nformat ASCII 1.0\nElement Vertex 4\n" + xyz +
                             "property bool kept\n" + faces +
                             "\nend_header\n0 0 0 1\n1 0 0 0\n0 1 0 True\n1 1 0 false\n" + record);
  };
  const std::string strips = "element tristrips 1\nproperty list int int vertex_indices";
  EXPECT_TRUE(holds(mesh(strips, "4 0 1 2 3").attributes, {1, 0, 1, 0}));
  EXPECT_TRUE(holds(mesh(strips, "4 0 1 2 3").faces, {0, 1, 2, 2, 1, 3}));
  EXPECT_TRUE(holds(mesh(strips, "9 0 1 2 -1 3 3 1 2 -1").faces, {0, 1, 2, 1, 3, 2}));
  EXPECT_TRUE(
      holds(mesh("element Face 1\nproperty list uchar int corners", "3 2 1 0").faces, {2, 1, 0}));
  EXPECT_TRUE(fails_with([&] { mesh(strips, "3 0 1 -2"); }, {"a face names vertex -2"}));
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
  for (const auto& [name, gib] : {std::pair("a.ply", 16),
                                  {"a.off", 16},
                                  {"a.csv", 16},
                                  {"a.bin", 16},
                                  {"a.pcd", 16},
                                  {"a.pts", 16},
                                  {"a.las", 16},
                                  {"a.npy", 1024}}) {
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
  EXPECT_EQ(sample("autzen.pts").xyz[0][0].item<double>(), 636110.300003);
  EXPECT_EQ(sample("bun0.pcd").attributes.sizes(), at::IntArrayRef({397, 4}));
  EXPECT_TRUE(close(sample("simple.las").xyz[0],
                    at::tensor({637012.24, 849028.31, 431.66}, at::kDouble), 0, 1e-8));
  EXPECT_EQ(attribute(sample("simple.las"), "classification").eq(2).sum().item<int64_t>(), 276);
  EXPECT_TRUE(close(sample("tile_1_4.las").xyz[0],
                    at::tensor({770500.02, 6277567.30, 21.03}, at::kDouble), 0, 1e-8));
  EXPECT_EQ(io::read_point_cloud(data + "/kitti/000008.bin").xyz.size(0), 17'238);
}

}  // namespace
}  // namespace offgrid::test
