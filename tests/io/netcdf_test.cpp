// The files are made from text by netcdf-c's own ncgen.
#include "offgrid/io/netcdf.h"

#include <cstdlib>

#include "offgrid/io/npy.h"

#include "support/testing.h"

namespace offgrid::test {
namespace {

class Netcdf : public testing::Test {
 protected:
  void SetUp() override {
    if (!io::has_netcdf()) {
      GTEST_SKIP() << "built without NetCDF";
    }
  }

  [[nodiscard]] std::filesystem::path make(const std::string& body,
                                           const std::string& format = "classic") const {
    folder.write("fields.cdl", "netcdf fields { " + body + " }");
    const std::string command = c10::str("cd '", folder.path().string(), "' && ncgen -k ", format,
                                         " -o fields.nc fields.cdl");
    // NOLINTNEXTLINE(bugprone-command-processor)
    EXPECT_EQ(std::system(command.c_str()), 0) << "needs ncgen (Debian: netcdf-bin)";
    return folder.path() / "fields.nc";
  }

  // Two rows of four, with these variables and values.
  [[nodiscard]] std::filesystem::path on_grid(const std::string& variables, const std::string& data,
                                              const std::string& format = "classic") const {
    return make(
        "dimensions: time = UNLIMITED; level = 2; lat = 2; lon = 4; variables: float lat(lat); "
        "float lon(lon); " +
            variables + " data: lat = 90, -90; lon = 0, 90, 180, 270; " + data,
        format);
  }

  static testing::AssertionResult refuses(const std::filesystem::path& path,
                                          const std::string& cause,
                                          const std::vector<std::string>& variables = {}) {
    return fails_with([&] { io::read_netcdf(path, variables); }, {path.filename(), cause});
  }

  ScratchFolder folder;
};

TEST(NetcdfAbsent, SaysHowToGetIt) {
  if (io::has_netcdf()) {
    GTEST_SKIP() << "built with NetCDF";
  }
  EXPECT_TRUE(fails_with([] { io::read_netcdf("era5.nc"); },
                         {"era5.nc", "built without NetCDF", "libnetcdf-dev"}));
}

TEST_F(Netcdf, BringsAnyOrderOfAxesToOurs) {
  const auto read = [&](const std::string& columns, const std::string& axes,
                        const std::string& data) {
    return io::read_netcdf(make("dimensions: y = 2; x = " + columns +
                                "; variables: double y(y); y:units = \"degrees_north\"; "
                                "float x(x); x:units = \"degree_E\"; int v(" +
                                axes + "); data: " + data));
  };
  for (const io::GlobalFields& fields :
       {read("4", "y, x", "y = 45, -45; x = 0, 90, 180, 270; v = 1, 2, 3, 4, 5, 6, 7, 8;"),
        read("4", "y, x", "y = -45, 45; x = -180, -90, 0, 90; v = 7, 8, 5, 6, 3, 4, 1, 2;"),
        read("4", "x, y", "y = 45, -45; x = 360, 270, 180, 90; v = 1, 5, 4, 8, 3, 7, 2, 6;"),
        read("5", "y, x",
             "y = 45, -45; x = -180, -90, -1e-6, 90, 180; v = 3, 4, 1, 2, 3, 7, 8, 5, 6, 7;")}) {
    EXPECT_TRUE(same(fields.values, at::arange(1, 9, at::kFloat).view({1, 1, 2, 4})));
    EXPECT_TRUE(holds(fields.latitudes, {45, -45}));
    EXPECT_TRUE(close(fields.longitudes, at::arange(4, at::kDouble) * 90, 0, 1e-5));
  }
}

TEST_F(Netcdf, UnpacksStepsLevelsAndConstantFields) {
  for (const char* format : {"classic", "64-bit-offset", "cdf5", "nc4"}) {
    const auto path = on_grid(
        "short t(time, level, lat, lon); t:scale_factor = 0.5; t:add_offset = 100.; t:units = "
        "\"K\"; "
        "byte land(lat, lon); land:_Unsigned = \"true\"; int other(level);",
        "t = 0,0,0,0,0,0,0,0, 2,2,2,2,2,2,2,2, -4,4,4,4,4,4,4,4, 6,6,6,6,6,6,6,6; land = "
        "-1,0,0,0,0,0,0,0;",
        format);
    const io::GlobalFields fields = io::read_netcdf(path);
    EXPECT_EQ(fields.names, (std::vector<std::string>{"t[0]", "t[1]", "land"}));
    EXPECT_EQ(fields.units, (std::vector<std::string>{"K", "K", ""}));
    EXPECT_TRUE(holds(fields.values.select(2, 0).select(2, 0), {100, 101, 255, 98, 103, 255}));
    EXPECT_EQ(io::read_netcdf(path, {"land"}).values.sizes(), at::IntArrayRef({1, 1, 2, 4}));
    EXPECT_TRUE(refuses(path, "has no field 'other'; its fields are t, land", {"other"}));
  }
}

TEST_F(Netcdf, NamesMissingValues) {
  const std::string cause = "'v' has 1 missing values; the first is at index lat 1, lon 2";
  const auto with = [](const std::string& value) {
    return "v = 1, 2, 3, 4, 5, 6, " + value + ", 8;";
  };
  EXPECT_TRUE(refuses(
      on_grid("short v(lat, lon); v:_FillValue = -9s; v:scale_factor = 2.;", with("-9")), cause));
  EXPECT_TRUE(refuses(on_grid("float v(lat, lon); v:missing_value = 1e20;", with("1e20")), cause));
  EXPECT_TRUE(refuses(on_grid("float v(lat, lon);", with("_")), cause));
  EXPECT_TRUE(refuses(on_grid("double v(lat, lon);", with("NaN")), cause));
}

TEST_F(Netcdf, RefusesWhatIsNoGlobalField) {
  EXPECT_TRUE(refuses(on_grid("int v(lat);", "v = 1, 2;"),
                      "no variable with both a latitude and a longitude"));
  const auto with = [&](const std::string& axes) {
    return make(
        "dimensions: lat = 2; lon = 2; variables: float lat(lat), lon(lon), v(lat, lon); data: v = "
        "1, 2, 3, 4; " +
        axes);
  };
  EXPECT_TRUE(refuses(with("lat = 50, 40; lon = 0, 10;"), "do not go round the globe"));
  EXPECT_TRUE(refuses(with("lat = 100, 40; lon = 0, 180;"), "within 90 degrees"));
  EXPECT_TRUE(refuses(with("lon = 0, 180;"), "'lat' is empty or has missing values"));
  EXPECT_TRUE(refuses(folder.path() / "absent.nc", "cannot be opened"));
  folder.write("text.nc", std::string(100, 'x'));
  EXPECT_TRUE(refuses(folder.path() / "text.nc", "Unknown file format"));
}

TEST_F(Netcdf, RefusesATruncatedFile) {
  for (const std::string format : {"classic", "64-bit-offset", "cdf5", "nc4"}) {
    const auto path = on_grid("float v(time, lat, lon); v:units = \"hPa\";",
                              "v = 1, 2, 3, 4, 5, 6, 7, 8;", format);
    EXPECT_EQ(io::read_netcdf(path).values.numel(), 8);
    std::filesystem::resize_file(path, std::filesystem::file_size(path) - 4);
    EXPECT_TRUE(refuses(path, format == "nc4" ? "NetCDF" : "is truncated")) << format;
  }
}

TEST_F(Netcdf, ReadsEra5) {
  if (environment("OFFGRID_DATA_DIR").empty()) {
    GTEST_SKIP() << "set OFFGRID_DATA_DIR";
  }
  const auto era5 = std::filesystem::path(environment("OFFGRID_DATA_DIR")) / "era5";
  const io::GlobalFields week = io::read_netcdf(era5 / "msl_vo850_5deg_week1.nc");
  const Tensor expected = io::read_npy(era5 / "msl_vo850_5deg.npy").slice(0, 0, 28).to(at::kDouble);
  EXPECT_TRUE(close(week.values.select(1, 0) / 100 - 1000, expected.select(1, 0), 1e-3, 1e-2));
  EXPECT_TRUE(close(week.values.select(1, 1) * 1e5, expected.select(1, 1), 1e-3, 1e-2));
  EXPECT_NEAR(io::read_netcdf(era5 / "era5_msl_2025120100_2.5x2.5.nc")
                  .values.mean(at::kDouble)
                  .item<double>(),
              101052.8, 0.1);
}

}  // namespace
}  // namespace offgrid::test
