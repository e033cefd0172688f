// LAS, the ASPRS format for LiDAR: a header, variable-length records (VLRs), points of one size,
// and in LAS 1.4 extended VLRs. The byte offsets here are those of the specification's tables.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <optional>

#include <ATen/ops/empty.h>

#include "io/clouds/binary_number.h"
#include "io/clouds/cloud_formats.h"
#include "io/files.h"
#include "io/text.h"

namespace offgrid::io {
namespace {

struct Dimension {
  std::string name;
  size_t start;
  NumberType type;
  double scale = 1;
  double offset = 0;
  std::optional<double> no_data;
  unsigned first_bit = 0;
  unsigned bits = 0;  // 0 unless it is a bit field

  [[nodiscard]] double decode(const char* point) const {
    if (bits > 0) {
      return (load<uint8_t>(point + start) >> first_bit) & ((1U << bits) - 1);
    }
    const double stored = type.decode(point + start);
    return stored == no_data ? std::numeric_limits<double>::quiet_NaN() : stored * scale + offset;
  }
};

// The dimensions of a point record, each laid after the last.
struct PointLayout {
  std::vector<Dimension> dimensions;
  size_t bytes = 0;

  Dimension& add(const std::string& name, NumberType type) {
    dimensions.push_back({name, bytes, type});
    bytes += type.bytes;
    return dimensions.back();
  }

  // One byte, from its lowest bit up.
  void add_bits(std::initializer_list<std::pair<const char*, unsigned>> fields) {
    unsigned first_bit = 0;
    for (const auto& [name, bits] : fields) {
      dimensions.push_back({.name = name, .start = bytes, .first_bit = first_bit, .bits = bits});
      first_bit += bits;
    }
    ++bytes;
  }
};

PointLayout standard_layout(unsigned format) {
  constexpr size_t kWavePacketBytes = 29;
  const auto is_among = [&](std::initializer_list<unsigned> formats) {
    return std::ranges::count(formats, format) > 0;
  };
  PointLayout layout;
  for (const char* axis : {"x", "y", "z"}) {
    layout.add(axis, kNumberType<int32_t>);
  }
  layout.add("intensity", kNumberType<uint16_t>);
  if (format < 6) {
    layout.add_bits({{"return_number", 3},
                     {"number_of_returns", 3},
                     {"scan_direction_flag", 1},
                     {"edge_of_flight_line", 1}});
    layout.add_bits({{"classification", 5}, {"synthetic", 1}, {"key_point", 1}, {"withheld", 1}});
    layout.add("scan_angle", kNumberType<int8_t>);
    layout.add("user_data", kNumberType<uint8_t>);
  } else {
    layout.add_bits({{"return_number", 4}, {"number_of_returns", 4}});
    layout.add_bits({{"synthetic", 1},
                     {"key_point", 1},
                     {"withheld", 1},
                     {"overlap", 1},
                     {"scanner_channel", 2},
                     {"scan_direction_flag", 1},
                     {"edge_of_flight_line", 1}});
    layout.add("classification", kNumberType<uint8_t>);
    layout.add("user_data", kNumberType<uint8_t>);
    layout.add("scan_angle", kNumberType<int16_t>).scale = 0.006;  // to degrees, as above
  }
  layout.add("point_source_id", kNumberType<uint16_t>);
  if (!is_among({0, 2})) {
    layout.add("gps_time", kNumberType<double>);
  }
  if (is_among({2, 3, 5, 7, 8, 10})) {
    for (const char* channel : {"red", "green", "blue"}) {
      layout.add(channel, kNumberType<uint16_t>);
    }
  }
  if (is_among({8, 10})) {
    layout.add("nir", kNumberType<uint16_t>);
  }
  layout.bytes += is_among({4, 5, 9, 10}) ? kWavePacketBytes : 0;
  return layout;
}

std::string_view until_null(std::string_view text) { return text.substr(0, text.find('\0')); }

// One entry of the Extra Bytes VLR, which describes a dimension after the standard ones.
void add_extra(const std::string& file, std::string_view entry, PointLayout& layout) {
  constexpr std::array kTypes{kNumberType<uint8_t>,  kNumberType<int8_t>,   kNumberType<uint16_t>,
                              kNumberType<int16_t>,  kNumberType<uint32_t>, kNumberType<int32_t>,
                              kNumberType<uint64_t>, kNumberType<int64_t>,  kNumberType<float>,
                              kNumberType<double>};
  constexpr unsigned kHasNoData = 1;
  constexpr unsigned kHasScale = 8;
  constexpr unsigned kHasOffset = 16;
  const unsigned code = load<uint8_t>(&entry[2]);
  const unsigned options = load<uint8_t>(&entry[3]);
  const std::string name(trim(until_null(entry.substr(4, 32))));
  if (code == 0) {  // bytes of no stated type, which `options` counts
    layout.bytes += options;
    return;
  }
  TORCH_CHECK(code <= 3 * kTypes.size(), file, ": the extra dimension ", excerpt(name),
              " has the unknown type ", code);
  const size_t type = (code - 1) % kTypes.size();
  const size_t count = (code - 1) / kTypes.size() + 1;
  // The value for no data is stored in the widest type of its kind.
  const NumberType widest = type >= 8 ? kNumberType<double> : kTypes[6 + type % 2];
  for (size_t i = 0; i < count; ++i) {
    Dimension& added = layout.add(count == 1 ? name : name + "_" + std::to_string(i), kTypes[type]);
    if ((options & kHasNoData) != 0) {
      added.no_data = widest.decode(&entry[40 + 8 * i]);
    }
    added.scale = (options & kHasScale) != 0 ? load<double>(&entry[112 + 8 * i]) : 1;
    added.offset = (options & kHasOffset) != 0 ? load<double>(&entry[136 + 8 * i]) : 0;
  }
}

class LasReader {
 public:
  explicit LasReader(const std::filesystem::path& path)
      : file_(path.string()), content_(read_file(path)) {
    TORCH_CHECK(content_.starts_with("LASF"), file_,
                ": is not a LAS file: it must begin with 'LASF'");
    const unsigned major = field<uint8_t>(24);
    minor_ = field<uint8_t>(25);
    TORCH_CHECK(major == 1 && minor_ <= 4, file_, ": is LAS ", major, ".", minor_,
                ", but only 1.0 to 1.4 can be read");
  }

  [[nodiscard]] RawCloud read() const {
    const PointLayout layout = find_layout();
    const size_t point_bytes = field<uint16_t>(105);
    TORCH_CHECK(layout.bytes <= point_bytes, file_, ": its points have ", point_bytes,
                " bytes, but their dimensions need ", layout.bytes);
    const std::string_view data = point_data();
    const uint64_t points = count_points();
    TORCH_CHECK(points <= data.size() / point_bytes, file_, ": is truncated: its header gives ",
                points, " points, but it holds ", data.size() / point_bytes);
    // A writer that was stopped has not yet put the count into the header.
    const std::string_view rest = data.substr(points * point_bytes);
    TORCH_CHECK(rest.size() < point_bytes || rest.find_first_not_of('\0') == std::string_view::npos,
                file_, ": its header gives ", points, " points, but it holds ",
                data.size() / point_bytes, "; repair the header");

    RawCloud cloud{.values = at::empty(
                       {static_cast<int64_t>(points), std::ssize(layout.dimensions)}, at::kDouble)};
    auto* value = cloud.values.mutable_data_ptr<double>();
    for (uint64_t point = 0; point < points; ++point) {
      for (const Dimension& dimension : layout.dimensions) {
        *value++ = dimension.decode(&data[point * point_bytes]);
      }
    }
    for (const Dimension& dimension : layout.dimensions) {
      cloud.names.push_back(dimension.name);
    }
    return cloud;
  }

 private:
  [[nodiscard]] std::string_view bytes(uint64_t start, uint64_t count) const {
    TORCH_CHECK(start <= content_.size() && count <= content_.size() - start, file_,
                ": is truncated: it has ", content_.size(), " bytes, but its header needs ", count,
                " at byte ", start);
    return std::string_view(content_).substr(start, count);
  }

  template <class T>
  [[nodiscard]] T field(uint64_t start) const {
    const std::string_view stored = bytes(start, sizeof(T));
    return load<T>(std::to_address(stored.begin()));
  }

  [[nodiscard]] uint32_t extended_records() const { return minor_ >= 4 ? field<uint32_t>(243) : 0; }

  // The body of the Extra Bytes record, among VLRs whose lengths have this type.
  template <class Length>
  [[nodiscard]] std::string_view find_extra_bytes(uint64_t start, uint32_t records) const {
    constexpr size_t kHeaderBytes = 52 + sizeof(Length);
    for (uint32_t i = 0; i < records; ++i) {
      const std::string_view header = bytes(start, kHeaderBytes);
      const std::string_view body = bytes(start + kHeaderBytes, load<Length>(&header[20]));
      if (until_null(header.substr(2, 16)) == "LASF_Spec" && load<uint16_t>(&header[18]) == 4) {
        return body;
      }
      start += kHeaderBytes + body.size();
    }
    return {};
  }

  [[nodiscard]] PointLayout find_layout() const {
    constexpr unsigned kCompressionBits = 0xC0;
    constexpr size_t kEntryBytes = 192;
    const unsigned format = field<uint8_t>(104);
    TORCH_CHECK((format & kCompressionBits) == 0, file_, kLazProblem);
    TORCH_CHECK(format <= 10, file_, ": has the unknown point format ", format);
    PointLayout layout = standard_layout(format);
    for (size_t axis = 0; axis < 3; ++axis) {
      Dimension& coordinate = layout.dimensions[axis];
      coordinate.scale = field<double>(131 + 8 * axis);
      coordinate.offset = field<double>(155 + 8 * axis);
      TORCH_CHECK(std::isnormal(coordinate.scale) && std::isfinite(coordinate.offset), file_,
                  ": its header gives ", coordinate.name, " the scale ", coordinate.scale,
                  " and the offset ", coordinate.offset);
    }
    if (field<uint16_t>(105) <= layout.bytes) {
      return layout;
    }
    std::string_view extra = find_extra_bytes<uint16_t>(field<uint16_t>(94), field<uint32_t>(100));
    if (extra.empty() && extended_records() > 0) {
      extra = find_extra_bytes<uint64_t>(field<uint64_t>(235), extended_records());
    }
    for (; extra.size() >= kEntryBytes; extra.remove_prefix(kEntryBytes)) {
      add_extra(file_, extra.substr(0, kEntryBytes), layout);
    }
    return layout;
  }

  // Up to the waveforms, the extended VLRs or the end of the file.
  [[nodiscard]] std::string_view point_data() const {
    constexpr std::array<uint64_t, 5> kHeaderBytes{227, 227, 227, 235, 375};
    const uint64_t start = field<uint32_t>(96);
    TORCH_CHECK(start >= kHeaderBytes[minor_], file_, ": its points would start at byte ", start,
                ", inside its header");
    uint64_t end = std::max<uint64_t>(content_.size(), start);
    const uint64_t waveforms = minor_ >= 3 ? field<uint64_t>(227) : 0;
    for (const uint64_t next : {waveforms, extended_records() > 0 ? field<uint64_t>(235) : 0}) {
      end = next >= start ? std::min(end, next) : end;
    }
    return bytes(start, end - start);
  }

  // LAS 1.4 has a count of 64 bits, and may leave the older one at 0.
  [[nodiscard]] uint64_t count_points() const {
    const uint64_t legacy = field<uint32_t>(107);
    const uint64_t wide = minor_ >= 4 ? field<uint64_t>(247) : 0;
    TORCH_CHECK(legacy == 0 || wide == 0 || legacy == wide, file_, ": its header gives both ",
                legacy, " and ", wide, " points");
    return std::max(legacy, wide);
  }

  std::string file_;
  std::string content_;
  unsigned minor_ = 0;
};

}  // namespace

RawCloud read_las(const std::filesystem::path& path) { return LasReader(path).read(); }

}  // namespace offgrid::io
