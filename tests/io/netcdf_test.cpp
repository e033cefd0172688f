// The files are made from text by netcdf-c's own ncgen.
#include "offgrid/io/netcdf.h"

#include <cstdlib>

#include "offgrid/io/npy.h"

#include "support/process.h"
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

  void run(const std::string& tool) const {
    const std::string command = c10::str("cd '", folder.path().string(), "' && ", tool);
    // NOLINTNEXTLINE(bugprone-command-processor)
    EXPECT_EQ(std::system(command.c_str()), 0) << "needs ncgen and nccopy (Debian: netcdf-bin)";
  }

  static io::GlobalFields sample(const std::string& name) {
    return io::read_netcdf(OFFGRID_SOURCE_DIR "/tests/data/netcdf/" + name);
  }

  [[nodiscard]] std::filesystem::path make(const std::string& body,
                                           const std::string& format = "classic") const {
    folder.write("fields.cdl", "netcdf fields { " + body + " }");
    run("ncgen -k " + format + " -o fields.nc fields.cdl");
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

  // The field v on a grid of one cell and these other axes. It counts from 0 in the file's order.
  [[nodiscard]] std::filesystem::path along(const std::vector<std::pair<std::string, int>>& axes,
                                            const std::string& variables,
                                            const std::string& data) const {
    std::string dimensions;
    std::string names;
    int count = 1;
    for (const auto& [name, length] : axes) {
      dimensions += c10::str(name, " = ", length, "; ");
      names += name + ", ";
      count *= length;
    }
    std::string values = "0";
    for (int i = 1; i < count; ++i) {
      values += c10::str(", ", i);
    }
    return make(
        c10::str("dimensions: ", dimensions,
                 "lat = 1; lon = 1; variables: float lat(lat), lon(lon), v(", names, "lat, lon); ",
                 variables, " data: lat = 0; lon = 0; v = ", values, "; ", data),
        "nc4");
  }

  [[nodiscard]] std::filesystem::path at_times(const std::string& units, const std::string& times,
                                               const std::string& type = "double",
                                               const std::string& calendar = "standard") const {
    return along({{"time", std::ranges::count(times, ',') + 1}},
                 c10::str(type, " time(time); time:units = \"", units, "\"; time:calendar = \"",
                          calendar, "\";"),
                 "time = " + times + ";");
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
    EXPECT_FALSE(fields.times.defined());
    EXPECT_TRUE(holds(fields.steps, {0, 1}));
    EXPECT_EQ(fields.units, (std::vector<std::string>{"K", "K", ""}));
    EXPECT_TRUE(holds(fields.values.select(2, 0).select(2, 0), {100, 101, 255, 98, 103, 255}));
    EXPECT_EQ(io::read_netcdf(path, {"land"}).values.sizes(), at::IntArrayRef({1, 1, 2, 4}));
    EXPECT_TRUE(refuses(path, "has no field 'other'; its fields are t, land", {"other"}));
  }
}

TEST_F(Netcdf, ReadsMissingAndInvalidValuesAsNan) {
  struct Case {
    std::string type;
    std::string attributes;
    std::string bad;
    double scale = 1;
    double offset = 0;
  };
  const std::string packed = "v:scale_factor = 0.1f; v:add_offset = 100.f; ";
  for (const Case& c :
       std::vector<Case>{{"short", "v:_FillValue = -9s; v:scale_factor = 2.;", "-9", 2},
                         {"float", "v:missing_value = 1e20;", "1e20"},
                         {"float", "v:missing_value = \"-999\";", "-999"},
                         {"float", "", "_"},
                         {"int64", "", "_"},
                         {"double", "", "NaN"},
                         {"double", "", "1e300"},
                         {"float", "v:valid_range = 1., 8.;", "-999"},
                         {"float", "v:valid_min = 1.f;", "0.5"},
                         {"int", "v:valid_max = 8;", "9"},
                         {"short", packed + "v:valid_range = 1s, 8s;", "9", 0.1, 100},
                         {"short", packed + "v:valid_range = 100.1f, 100.8f;", "9", 0.1, 100},
                         {"short", "v:scale_factor = -2.; v:valid_min = -16.;", "9", -2},
                         {"byte", "v:_Unsigned = \"true\"; v:valid_range = 0b, -6b;", "-5"},
                         {"byte", "v:valid_range = 0s, 250s;", "-5"}}) {
    const auto path = on_grid(c.type + " v(lat, lon); " + c.attributes,
                              "v = 1, 2, 3, 4, 5, 6, " + c.bad + ", 8;", "nc4");
    const Tensor expected = at::tensor({1., 2., 3., 4., 5., 6., kNan, 8.}) * c.scale + c.offset;
    EXPECT_TRUE(close(io::read_netcdf(path).values.flatten(), expected, 1e-6, 0))
        << c.type << c.attributes;
  }
  EXPECT_TRUE(
      refuses(on_grid("float v(lat, lon); v:valid_range = 8., 1.;", ""), "ends before it starts"));
}

TEST_F(Netcdf, ReadsSamplesWithHoles) {
  EXPECT_TRUE(holds(sample("valid_range.nc").values.select(1, 0).isnan().nonzero(), {0, 4, 4}));
  const Tensor sea = sample("land_masked.nc").values;
  EXPECT_TRUE(holds(sea.isnan().sum(), {240}));
  EXPECT_TRUE(holds(sea.to(at::kDouble).nanmean(), {269.528892}));
  const io::GlobalFields versions = sample("expver.nc");
  EXPECT_EQ(versions.names, (Names{"t2m[1]", "t2m[5]"}));
  EXPECT_TRUE(versions.values.isnan().sum(1).eq(1).all().item<bool>());
}

TEST_F(Netcdf, FindsCoordinatesThatAreNamedApart) {
  const io::GlobalFields fields = sample("coordinates_named_apart.nc");
  EXPECT_EQ(fields.values.sizes(), at::IntArrayRef({40, 1, 9, 16}));
  EXPECT_TRUE(same(fields.latitudes, at::linspace(90, -90, 9, at::kDouble)));
  const io::GlobalFields other = io::read_netcdf(
      along({{"n", 2}, {"k", 2}},
            R"(int n(n), when(n), p(k); when:units = "days since 2000-01-01"; p:units = "hPa";)",
            "n = 0, 1; when = 9, 7; p = 850, 500;"));
  EXPECT_EQ(other.names, (Names{"v[500]", "v[850]"}));
  EXPECT_TRUE(holds(other.times, {168, 216}));
  EXPECT_TRUE(holds(other.values, {3, 2, 1, 0}));
}

TEST_F(Netcdf, ReturnsTimesRisingAndInHours) {
  const io::GlobalFields fields =
      io::read_netcdf(at_times("Days since 1979-01-01", "2, 1.25, 0, 0.25"));
  EXPECT_TRUE(holds(fields.times, {0, 6, 30, 48}));
  EXPECT_EQ(fields.time_units, "hours since 1979-01-01");
  EXPECT_TRUE(holds(fields.steps, {0, 1, 5, 8}));
  EXPECT_TRUE(holds(fields.values, {2, 3, 1, 0}));
  EXPECT_TRUE(holds(io::read_netcdf(at_times("", "19700102, 19710101")).times, {24, 8760}));
  EXPECT_TRUE(refuses(at_times("hours since 1979-01-01", "0, 6, 6"),
                      "same time at index 1 and at index 2"));
  EXPECT_TRUE(refuses(at_times("hours since 1979-01-01", "0, _"), "'time' has missing values"));
  EXPECT_TRUE(refuses(at_times("", "11, 12, 1"), "rises and falls"));
}

TEST_F(Netcdf, CountsStepsOnTheFilesClock) {
  struct Case {
    std::string units;
    std::string times;
    std::vector<double> steps;
    std::string type = "double";
    std::string calendar = "standard";
  };
  const std::string days = "days since 1979-01-01";
  for (const Case& c : std::vector<Case>{
           {days, "5", {0}},
           {"seconds since 1970-01-01", "0, 43200, 108000", {0, 2, 5}, "int64"},
           {days, "45000, 45000.0417, 45000.0833, 45000.125, 45000.25", {0, 1, 2, 3, 6}, "float"},
           {days, "0, 31, 59, 90, 151, 3653", {0, 1, 2, 3, 5, 120}},
           {days, "15.5, 45, 74.5, 135.5", {0, 1, 2, 4}},
           {days, "0, 90, 181, 365", {0, 1, 2, 4}},
           {days, "0, 365, 731, 1461", {0, 1, 2, 4}},
           {days, "0, 28, 56, 112", {0, 1, 2, 4}},
           {days, "0, 31, 59, 109559", {0, 1, 2, 3602}, "int", "noleap"},
           {"months since 1960-01-01", "0.5, 1.5, 3.5", {0, 1, 3}},
           {"year", "1979.042, 1979.125, 1979.208, 1979.292, 1979.458", {0, 1, 2, 3, 5}},
           {"", "197911, 197912, 198001, 198003", {0, 1, 2, 4}},
           {"", "19790130, 19790131, 19790201, 19790203", {0, 1, 2, 4}},
           {"", "19790229, 19790230, 19790301", {0, 1, 2}, "int", "360_day"},
           {"", "1979364, 1979365, 1980001", {0, 1, 2}},
           {"", "1979123112, 1979123118, 1980010100", {0, 1, 2}},
           {"day as %Y%m%d.%f", "19790131.5, 19790201, 19790202", {0, 1, 3}},
           {"",
            R"("1979-12-31T18:00", "1980-01-01T00:00", "1980-01-01T12:00")",
            {0, 1, 3},
            "string"}}) {
    EXPECT_TRUE(
        holds(io::read_netcdf(at_times(c.units, c.times, c.type, c.calendar)).steps, c.steps))
        << c.times;
  }
}

TEST_F(Netcdf, KnowsTimeFromLevelsOrNamesTheAxis) {
  const io::GlobalFields monthly = sample("monthly_date_axis.nc");
  EXPECT_EQ(monthly.values.sizes(), at::IntArrayRef({36, 1, 9, 16}));
  EXPECT_TRUE(same(monthly.steps, at::arange(36)));
  const auto steps = [](const std::filesystem::path& path) {
    return io::read_netcdf(path).values.size(0);
  };
  EXPECT_EQ(steps(along({{"month", 3}}, "int month(month);", "month = 1, 2, 3;")), 3);
  EXPECT_EQ(steps(along({{"n", 3}}, "int n(n); n:axis = \"T\";", "n = 1, 2, 3;")), 3);
  EXPECT_EQ(steps(along({{"plev", 3}}, "", "")), 1);
  EXPECT_EQ(steps(along({{"n", 3}, {"time", 2}}, "", "")), 2);
  EXPECT_EQ(steps(along({{"time", 1}, {"lead_time", 3}}, "", "")), 3);
  EXPECT_TRUE(refuses(along({{"n", 3}}, "", ""), "the axis 'n', which could be time or levels"));
  EXPECT_TRUE(refuses(along({{"time", 2}, {"lead_time", 3}}, "", ""),
                      "two time axes, 'time' and 'lead_time'"));
  const std::string lead = R"(int ahead(ahead); ahead:units = "hours";)";
  EXPECT_TRUE(refuses(along({{"time", 2}, {"ahead", 2}}, lead, "ahead = 0, 6;"), "'ahead'"));
  EXPECT_EQ(io::read_netcdf(
                along({{"time", 2}, {"ahead", 2}}, lead + "ahead:axis = \"Z\";", "ahead = 0, 6;"))
                .names,
            (Names{"v[0]", "v[6]"}));
}

TEST_F(Netcdf, NamesLevelsByValueInOneOrder) {
  const auto levels = [&](const std::string& type, const std::string& values) {
    return along({{"level", std::ranges::count(values, ',') + 1}}, type + " level(level);",
                 "level = " + values + ";");
  };
  const io::GlobalFields rising = io::read_netcdf(levels("float", "0.995, 500, 100000"));
  const io::GlobalFields falling = io::read_netcdf(levels("double", "100000, 500, 0.995"));
  EXPECT_EQ(rising.names, (Names{"v[0.995]", "v[500]", "v[100000]"}));
  EXPECT_EQ(falling.names, rising.names);
  EXPECT_TRUE(holds(rising.values, {0, 1, 2}));
  EXPECT_TRUE(holds(falling.values, {2, 1, 0}));
  EXPECT_EQ(falling.stored_levels, (std::vector<int64_t>{2, 1, 0}));
  EXPECT_EQ(io::read_netcdf(levels("int", "850")).names, Names{"v[850]"});
  EXPECT_EQ(io::read_netcdf(levels("string", R"("top", "bottom")")).names,
            (Names{"v[bottom]", "v[top]"}));
  EXPECT_TRUE(refuses(levels("int", "850, 850"), "has the level 850 twice"));

  const io::GlobalFields two = io::read_netcdf(
      along({{"member", 3}, {"level", 2}}, "int level(level);", "level = 850, 500;"));
  EXPECT_EQ(two.names,
            (Names{"v[500,0]", "v[500,1]", "v[500,2]", "v[850,0]", "v[850,1]", "v[850,2]"}));
  EXPECT_TRUE(holds(two.values, {1, 3, 5, 0, 2, 4}));
  EXPECT_EQ(two.stored_levels, (std::vector<int64_t>{1, 3, 5, 0, 2, 4}));
}

TEST_F(Netcdf, ReadsMoreThanASlabInAnyChunks) {
  constexpr int64_t kSteps = 140'000;
  std::string values = "0";
  for (int64_t i = 1; i < 8 * kSteps; ++i) {
    values += "," + std::to_string(i % 1009);
  }
  const auto stored = [&](const std::string& storage, const std::string& format) {
    return make(c10::str("dimensions: time = ", kSteps, "; lat = 2; lon = 4; variables: ",
                         "float lat(lat), lon(lon); short v(time, lat, lon); ", storage,
                         " data: lat = 90, -90; lon = 0, 90, 180, 270; v = ", values, ";"),
                format);
  };
  const Tensor expected = at::arange(8 * kSteps).remainder(1009).to(at::kFloat).view({-1, 1, 2, 4});
  EXPECT_TRUE(io::read_netcdf(stored("", "classic")).values.equal(expected));
  for (const std::string chunks : {"140000,2,4", "139999,1,3"}) {
    const auto path = stored("v:_DeflateLevel = 1; v:_ChunkSizes = " + chunks + ";", "nc4");
    EXPECT_TRUE(io::read_netcdf(path).values.equal(expected)) << chunks;
  }
}

TEST_F(Netcdf, TellsUnwrittenValuesFromCompressedOnes) {
  const auto declaring = [&](const std::string& steps, const std::string& field,
                             const std::string& format) {
    return make("dimensions: time = " + steps +
                    "; lat = 2; lon = 4; variables: float lat(lat), lon(lon); " + field +
                    " data: lat = 90, -90; lon = 0, 90, 180, 270;",
                format);
  };
  const std::string floats = "float v(time, lat, lon); ";
  EXPECT_TRUE(refuses(declaring("1000000000", floats, "nc4"), "never written"));
  EXPECT_TRUE(
      refuses(declaring("500000000", floats + "v:_DeflateLevel = 9;", "nc4"), "never written"));
  for (const std::string filling : {"", "v:_NoFill = \"true\";"}) {
    EXPECT_TRUE(
        io::read_netcdf(declaring("3", floats + filling, "nc4")).values.isnan().all().item<bool>());
  }
  // The classic format writes each value, as -127.
  std::ignore = declaring("2200000", "byte v(time, lat, lon);", "classic");
  run("nccopy -k nc4 -d 9 -c v:1100000,2,4 fields.nc small.nc");
  EXPECT_LT(std::filesystem::file_size(folder.path() / "small.nc"), 40'000);
  EXPECT_TRUE(holds(io::read_netcdf(folder.path() / "small.nc").values.eq(-127).count_nonzero(),
                    {17'600'000}));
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
  EXPECT_TRUE(refuses(with("lon = 0, 180;"), "'lat' has missing values"));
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

TEST_F(Netcdf, DatesItsEpoch) {
  // The hours are those of the Python package cftime.
  for (const auto& [date, calendar, hours] :
       {std::tuple("1900-01-01 00:00:00.0", "gregorian", -613'608.0),
        {"1970-1-2T06:30:00Z", "standard", 30.5},
        {"1970-01-01 00:00:00 -06:00", "standard", 6},
        {"1-1-1 00:00:0.0", "standard", -17'259'936},
        {"0001-01-01", "proleptic_gregorian", -17'259'888},
        {"1900-01-01", "julian", -613'632},
        {"2000-03-01", "noleap", 264'216},
        {"2000-03-01", "360_day", 260'640}}) {
    EXPECT_EQ(
        io::read_netcdf(at_times(c10::str("days since ", date), "0", "int", calendar)).epoch_hours,
        hours)
        << date;
  }
  EXPECT_FALSE(io::read_netcdf(at_times("days since the start", "0")).epoch_hours.has_value());
}

TEST_F(Netcdf, TakesTheTimeOfOneStepFromAScalar) {
  const std::string scalars = R"(int time, valid_time; time:units = "days since 2000-01-01";
                                 valid_time:units = "days since 2000-01-01";)";
  EXPECT_TRUE(holds(io::read_netcdf(along({}, scalars, "time = 1; valid_time = 2;")).times, {48}));
  EXPECT_TRUE(holds(io::read_netcdf(along({}, scalars, "time = 1;")).times, {24}));
  EXPECT_FALSE(io::read_netcdf(along({}, scalars, "")).times.defined());
}

TEST_F(Netcdf, ReadsSomeStepsOfAFileInAnyOrder) {
  const io::NetcdfSeries series({at_times("days since 2000-01-01", "3, 0, 4, 1, 2")});
  EXPECT_TRUE(holds(series.read(1, 3), {3, 4, 0}));
  EXPECT_TRUE(fails_with([&] { std::ignore = series.read(4, 2); }, {"2 steps from step 4"}));
  std::ignore = at_times("days since 2000-01-01", "0, 1");
  EXPECT_TRUE(fails_with([&] { std::ignore = series.read(0, 1); }, {"fields.nc", "has changed"}));
}

// Each value is its hour since 2000-01-01, plus 1000 in the variable v.
io::GlobalFields hourly(const std::string& name, const std::vector<double>& hours, int day = 1) {
  const Tensor times = at::tensor(hours, at::kDouble);
  return {.values = (times + (name == "v" ? 1000 : 0)).view({-1, 1, 1, 1}).expand({-1, 1, 2, 1}),
          .names = {name},
          .units = {"m/s"},
          .latitudes = at::tensor({45.0, -45.0}),
          .longitudes = at::tensor({0.0}),
          .times = times - 24 * (day - 1),
          .time_units = c10::str("hours since 2000-01-0", day)};
}

TEST_F(Netcdf, JoinsFilesByTimeAndByChannel) {
  const auto joined = [&](const std::vector<io::GlobalFields>& files,
                          const std::vector<std::string>& variables = {}) {
    std::vector<std::filesystem::path> paths;
    for (const io::GlobalFields& fields : files) {
      io::write_netcdf(paths.emplace_back(folder.path() / c10::str(paths.size(), ".nc")), fields);
    }
    return io::NetcdfSeries(paths, variables);
  };
  const io::GlobalFields early = hourly("u", {0, 12});
  io::GlobalFields late = hourly("u", {6, 30}, 2);
  const io::GlobalFields other = hourly("v", {0, 6, 12, 30}, 3);
  const io::NetcdfSeries series = joined({late, other, early});
  EXPECT_TRUE(holds(series.header().steps, {0, 1, 2, 5}));
  EXPECT_TRUE(holds(series.header().times, {-24, -18, -12, 6}));
  EXPECT_TRUE(holds(series.read(1, 3).select(2, 0), {6, 1006, 12, 1012, 30, 1030}));
  EXPECT_TRUE(holds(joined({early, other}, {"v"}).read(3, 1), {1030, 1030}));

  // A file without time holds for all of them.
  const std::filesystem::path constant = make(
      "dimensions: lat = 2; lon = 1; variables: float lat(lat), lon(lon), land(lat, lon); "
      "data: lat = 45, -45; lon = 0; land = 1, 0;");
  EXPECT_TRUE(holds(io::NetcdfSeries({constant, folder.path() / "0.nc"}).read(0, 2),
                    {1, 0, 0, 0, 1, 0, 12, 12}));
  EXPECT_TRUE(fails_with([&] { std::ignore = io::NetcdfSeries({constant, constant}); },
                         {"no time coordinate"}));

  const auto refused = [&](const io::GlobalFields& second, const std::string& cause) {
    return fails_with([&] { joined({early, second}); }, {"1.nc", cause});
  };
  EXPECT_TRUE(refused(other, "at 6 hours since 2000-01-01, but no file has 'u' then"));
  EXPECT_TRUE(refused(hourly("u", {12}, 2), "has 'u' at 12 hours since 2000-01-01, and so has"));
  EXPECT_TRUE(fails_with([&] { joined({early, late}, {"w"}); }, {"has the field 'w'"}));
  late.calendar = "noleap";
  EXPECT_TRUE(refused(late, "has the calendar 'noleap'"));
  late.longitudes += 1;
  EXPECT_TRUE(refused(late, "has other longitudes"));
  late.units = {"kt"};
  EXPECT_TRUE(refused(late, "in the units 'kt'"));
}

TEST_F(Netcdf, ReadsWhatItWrites) {
  io::GlobalFields fields = io::read_netcdf(
      along({{"level", 2}, {"time", 2}, {"band", 2}},
            R"(float level(level); level:units = "hPa"; string band(band); int time(time);
               time:units = "days since 2000-01-01"; time:calendar = "360_day"; v:units = "K";
               v:long_name = "a <b>";)",
            R"(level = 850, 0.995; band = "x,y", "a"; time = 1, 2;)"));
  fields.values[1][2] = kNan;
  const std::filesystem::path path = folder.path() / "copy.nc";
  io::write_netcdf(path, fields, {.reference_time = 0});
  const io::GlobalFields copy = io::read_netcdf(path);
  EXPECT_TRUE(close(copy.values, fields.values, 0, 0));
  EXPECT_TRUE(holds(copy.times, {24, 48}));
  EXPECT_EQ(std::tie(copy.names, copy.units, copy.time_units, copy.calendar),
            std::tie(fields.names, fields.units, fields.time_units, fields.calendar));
  EXPECT_EQ(copy.origins[0].attributes.at("long_name"), "a <b>");
  EXPECT_EQ(copy.origins[0].levels[1].attributes.at("units"), "hPa");

  const std::string whole = read_all(path);
  const auto flat = [](int64_t /*step*/) { return at::ones({4}); };
  EXPECT_TRUE(
      fails_with([&] { io::write_netcdf(path, fields, {.values_at = flat}); }, {"[4, 1, 1]"}));
  EXPECT_TRUE(
      fails_with([&] { io::write_netcdf(path, hourly("a/b", {0})); }, {"copy.nc", "'a/b'"}));
  EXPECT_EQ(read_all(path), whole);
}

TEST_F(Netcdf, ReadsEra5) {
  if (environment("OFFGRID_DATA_DIR").empty()) {
    GTEST_SKIP() << "set OFFGRID_DATA_DIR";
  }
  const auto era5 = std::filesystem::path(environment("OFFGRID_DATA_DIR")) / "era5";
  const io::GlobalFields week = io::read_netcdf(era5 / "msl_vo850_5deg_week1.nc");
  EXPECT_TRUE(same(week.steps, at::arange(28)));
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
