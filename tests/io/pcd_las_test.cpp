#include <array>

#include "io/point_files.h"

namespace offgrid::test {
namespace {

using namespace std::string_literals;

class PcdFiles : public PointFiles {
 protected:
  static std::string header(const std::string& encoding, const std::string& points = "2") {
    return "# .PCD v0.7\nVERSION 0.7\nFIELDS x y z _ rgb h\nSIZE 4 8 2 1 4 1\nTYPE F F I U F U\n"
           "COUNT 1 1 1 2 1 2\nWIDTH 1\nHEIGHT " +
           points + "\nVIEWPOINT 0 0 0 1 0 0 0\nPOINTS " + points + "\nDATA " + encoding + "\n";
  }

  // 4210800 has the bits 0x4A8080E0 as a float32.
  static std::string text() { return "1.5 2 -3 0 0 4.2108e+06 7 8\nnan 5 6 0 0 0 9 10\n"; }

  static std::string by_point() {
    return bytes<float>({1.5}) + bytes<double>({2}) + bytes<int16_t>({-3, 0}) +
           bytes<uint32_t>({0xFF8080E0}) + "\7\x08" + bytes<float>({NAN}) + bytes<double>({5}) +
           bytes<int16_t>({6, 0}) + bytes<uint32_t>({0}) + "\x09\x0a";
  }

  void expect_the_points(const std::string& content) const {
    const io::PointCloud cloud = read("a.pcd", content);
    EXPECT_EQ(cloud.xyz.scalar_type(), at::kFloat);
    EXPECT_TRUE(holds(cloud.xyz, {1.5, 2, -3, kNan, 5, 6}));
    EXPECT_EQ(cloud.attribute_names, (Names{"red", "green", "blue", "h_0", "h_1"}));
    EXPECT_TRUE(holds(cloud.attributes, {128, 128, 224, 7, 8, 0, 0, 0, 9, 10}));
  }
};

TEST_F(PcdFiles, ReadTextAndBinary) {
  expect_the_points(header("ascii") + text());
  expect_the_points(header("binary") + by_point());
  expect_the_points(header("BINARY") + by_point() + std::string(100, '\0'));
  const io::PointCloud brief = read("a.pcd",
                                    "fields x y z rgba\r\nsize 8 4 4 4\r\ntype f f f u\r\npoints "
                                    "1\r\ndata ascii\r\n6277567.31 2 3 4278256131");
  EXPECT_EQ(brief.xyz[0][0].item<double>(), 6277567.31);
  EXPECT_TRUE(holds(brief.attributes, {1, 2, 3, 255}));
  EXPECT_EQ(read("a.pcd", header("binary", "0")).xyz.size(0), 0);
}

TEST_F(PcdFiles, ReadCompressedData) {
  const std::string by_field = bytes<float>({1.5, NAN}) + bytes<double>({2, 5}) +
                               bytes<int16_t>({-3, 6, 0, 0}) + bytes<uint32_t>({0xFF8080E0});
  // LZF: runs of 32 and 5 bytes as they are, 3 copies of the last byte, and a run of 4.
  const std::string packed =
      "\x1f" + by_field.substr(0, 32) + "\4" + by_field.substr(32) + "\0\x20\0\3\7\x08\x09\x0a"s;
  const auto file = [&](const std::string& data, uint32_t plain_bytes = 44,
                        const char* points = "2") {
    return header("binary_compressed", points) +
           bytes<uint32_t>({static_cast<uint32_t>(data.size()), plain_bytes}) + data;
  };
  expect_errors("a.pcd", {{file(packed).substr(0, file(packed).size() - 1), "is truncated"},
                          {file(packed, 45), "expand to 45 bytes"},
                          {file(packed, 2'200'000'000, "100000000"), "cannot hold 2200000000"}});
  if (OFFGRID_LZF == 0) {
    expect_errors("a.pcd", {{file(packed), "built without liblzf"}});
    return;
  }
  expect_the_points(file(packed));
  expect_errors("a.pcd", {{file(packed.substr(0, 40)), "is corrupt"}});
  if (const std::string data = environment("OFFGRID_DATA_DIR"); !data.empty()) {
    EXPECT_EQ(io::read_point_cloud(data + "/formats/milk.pcd").xyz.size(0), 13'704);
  }
}

TEST_F(PcdFiles, ExplainWhatIsWrong) {
  const std::string xyz = "FIELDS x y z\nSIZE 4 4 4\nTYPE F F F\n";
  expect_errors(
      "a.pcd",
      {{"", "no DATA line"},
       {"ply\n", "line 1: 'ply' does not start"},
       {header("zip"), "'zip' is not ascii"},
       {header("ascii", "999999999999") + text(), "counts in its header need at least"},
       {header("binary", "999999999999") + by_point(), "counts in its header need at least"},
       {header("binary") + by_point().substr(1), "need at least 44 bytes"},
       {header("binary", "1") + by_point(), "goes on after its 1 points"},
       {header("ascii", "1") + text(), "line 13: goes on after"},
       {header("ascii", "3") + text(), "it has 2 of its 3 points"},
       {header("ascii") + "1 2 3\n" + text(), "line 12: has 3 values"},
       {xyz + "WIDTH 2\nHEIGHT 2\nPOINTS 3\nDATA ascii\n", "3 points, but a WIDTH of 2"},
       {xyz + "COUNT 1 1\nPOINTS 0\nDATA ascii\n", "has 2 values, but should have 3"},
       {xyz + "COUNT 1 1 999999999999\nPOINTS 0\nDATA ascii\n", "may have 65536"},
       {"FIELDS x\nSIZE 3\nTYPE F\nPOINTS 0\nDATA ascii\n", "unknown type and size 'f3'"}});
}

// The offsets and sizes here are from the tables of the LAS 1.4 specification.
class LasFiles : public PointFiles {
 protected:
  template <class T>
  static std::string with(std::string data, size_t start, const std::vector<T>& values) {
    return data.replace(start, values.size() * sizeof(T), bytes(values));
  }

  // Of two equal points.
  static std::string file(uint8_t minor, uint8_t format, const std::string& point,
                          const std::string& vlr = "") {
    const uint16_t size = std::array<uint16_t, 5>{227, 227, 227, 235, 375}[minor];
    std::string header = "LASF" + std::string(size - 4, '\0');
    header = with<uint8_t>(header, 24, {1, minor});
    header = with<uint16_t>(header, 94, {size});
    header = with<uint32_t>(header, 96,
                            {static_cast<uint32_t>(size + vlr.size()), vlr.empty() ? 0U : 1U});
    header = with<uint8_t>(header, 104, {format, static_cast<uint8_t>(point.size())});
    header = with<uint32_t>(header, minor == 4 ? 247 : 107, {2});
    header = with<double>(header, 131, {0.01, 0.01, 0.001, 770'000, 6'277'000, 0});
    return header + vlr + point + point;
  }

  static std::string point(size_t size) {
    return with<uint16_t>(with<int32_t>(std::string(size, '\0'), 0, {50'002, 56'731, -21'030}), 12,
                          {40'000});
  }
};

TEST_F(LasFiles, ReadEveryPointFormat) {
  struct Format {
    uint8_t minor;
    size_t bytes, time, colour, nir;
  };
  const std::vector<Format> formats{{0, 20},         {1, 28, 20},        {2, 26, 0, 20},
                                    {2, 34, 20, 28}, {3, 57, 20},        {3, 63, 20, 28},
                                    {4, 30, 22},     {4, 36, 22, 30},    {4, 38, 22, 30, 36},
                                    {4, 59, 22},     {4, 67, 22, 30, 36}};
  for (size_t number = 0; number < formats.size(); ++number) {
    const Format& format = formats[number];
    std::string record =
        number < 6 ? with<uint8_t>(point(format.bytes), 14, {0x1A, 0x89, 0xFD, 5, 7})
                   : with<uint8_t>(point(format.bytes), 14, {0x32, 0x04, 9, 5, 0x0C, 0xFE, 7});
    std::vector<std::pair<std::string, double>> expected{
        {"intensity", 40'000}, {"return_number", 2}, {"number_of_returns", 3},
        {"classification", 9}, {"withheld", 1},      {"synthetic", 0},
        {"scan_angle", -3},    {"user_data", 5},     {"point_source_id", 7}};
    if (format.time > 0) {
      record = with<double>(record, format.time, {245380.782549});
      expected.emplace_back("gps_time", 245380.782549);
    }
    if (format.colour > 0) {
      record = with<uint16_t>(record, format.colour, {65'535, 2, 3});
      expected.insert(expected.end(), {{"red", 65'535}, {"green", 2}, {"blue", 3}});
    }
    if (format.nir > 0) {
      record = with<uint16_t>(record, format.nir, {4});
      expected.emplace_back("nir", 4);
    }
    const io::PointCloud cloud = read("a.LAS", file(format.minor, number, record));
    EXPECT_TRUE(
        close(cloud.xyz[1], at::tensor({770500.02, 6277567.31, -21.03}, at::kDouble), 0, 1e-8));
    for (const auto& [name, value] : expected) {
      EXPECT_DOUBLE_EQ(attribute(cloud, name)[1].item<double>(), value) << number << " " << name;
    }
  }
}

TEST_F(LasFiles, ReadExtraBytesAndStopBeforeExtendedRecords) {
  // An int16 with a scale, and a uint8 whose 255 means no data.
  const std::string height = with<double>("\0\0\4\x08height"s + std::string(182, '\0'), 112, {0.5});
  const std::string tree = with<uint64_t>("\0\0\1\1tree"s + std::string(184, '\0'), 40, {255});
  const std::string start = "\0\0LASF_Spec"s + std::string(7, '\0') + bytes<uint16_t>({4, 384});
  const std::string record = point(30) + bytes<int16_t>({-7}) + "\xff";
  const std::string bare = file(4, 6, record);
  const std::string entries = height + tree;
  const std::string before = file(4, 6, record, start + std::string(32, '\0') + entries);
  const std::string after = with<uint32_t>(bare, 235, {static_cast<uint32_t>(bare.size()), 0, 1}) +
                            start + std::string(38, '\0') + entries;
  for (const std::string& content : {before, after}) {
    const io::PointCloud cloud = read("a.las", content);
    EXPECT_TRUE(holds(attribute(cloud, "height"), {-3.5, -3.5}));
    EXPECT_TRUE(holds(attribute(cloud, "tree"), {kNan, kNan}));
  }
}

TEST_F(LasFiles, ExplainWhatIsWrong) {
  const std::string good = file(2, 0, point(20));
  const std::string recent = file(4, 6, point(30));
  expect_errors("a.laz", {{good, "decompress it"}});
  expect_errors("a.las", {{"", "is not a LAS file"},
                          {with<uint8_t>(good, 104, {0x83}), "decompress it"},
                          {with<uint8_t>(good, 104, {11}), "unknown point format 11"},
                          {with<uint8_t>(good, 104, {3}), "20 bytes, but their dimensions need 34"},
                          {with<uint8_t>(good, 24, {2, 0}), "is LAS 2.0"},
                          {with<uint32_t>(good, 96, {100}), "inside its header"},
                          {with<double>(good, 139, {0}), "gives y the scale 0"},
                          {with<uint32_t>(good, 107, {0}), "gives 0 points, but it holds 2"},
                          {with<uint32_t>(good, 107, {4'000'000'000}), "is truncated"},
                          {with<uint64_t>(recent, 247, {uint64_t{1} << 63U}), "is truncated"},
                          {with<uint32_t>(recent, 107, {1}), "both 1 and 2 points"}});
  for (size_t size = 4; size < recent.size(); size += 7) {
    expect_errors("a.las", {{recent.substr(0, size), "is truncated"}});
  }
  EXPECT_TRUE(fails_with([&] { std::ignore = read("a.las", good, at::kFloat); },
                         {"770500.02", "read it as float64"}));
}

}  // namespace
}  // namespace offgrid::test
