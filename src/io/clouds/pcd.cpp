// PCD, the Point Cloud Library's format: a text header that declares fields, then the points.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <map>

#include <ATen/ops/empty.h>
#if OFFGRID_LZF
#include <lzf.h>
#endif

#include "io/clouds/binary_number.h"
#include "io/clouds/cloud_formats.h"
#include "io/text.h"

namespace offgrid::io {
namespace {

constexpr int64_t kMaxValuesOfPoint = 65536;

struct Field {
  std::string name;
  NumberType type;
  bool is_float;
  int64_t count;

  [[nodiscard]] int64_t bytes() const { return count * static_cast<int64_t>(type.bytes); }
  [[nodiscard]] bool is_padding() const { return name == "_"; }

  // Of a colour that is packed as 0xAARRGGBB, whatever its declared type; 0 for other fields.
  [[nodiscard]] int64_t channels() const {
    const std::string lower = lower_case(name);
    return count == 1 && type.bytes == 4 && (lower == "rgb" || lower == "rgba") ? std::ssize(name)
                                                                                : 0;
  }
};

void unpack_colour(uint32_t packed, int64_t channels, double* values) {
  constexpr std::array kShifts{16U, 8U, 0U, 24U};
  for (int64_t i = 0; i < channels; ++i) {
    values[i] = (packed >> kShifts[i]) & 0xFFU;
  }
}

// The size of the result, or 0 if the data are corrupt.
uint32_t decompress([[maybe_unused]] const std::string& file,
                    [[maybe_unused]] std::string_view packed, [[maybe_unused]] std::string& plain) {
#if OFFGRID_LZF
  return lzf_decompress(packed.data(), packed.size(), plain.data(), plain.size());
#else
  TORCH_CHECK(false, file,
              ": is compressed, and offgrid was built without liblzf; install liblzf-dev and build "
              "again, or save the cloud as binary or ASCII");
#endif
}

class PcdReader {
 public:
  explicit PcdReader(const std::filesystem::path& path) : lines_(path, /*may_turn_binary=*/true) {
    read_header();
    find_fields();
    find_points();
  }

  RawCloud read() {
    const std::string encoding = lower_case(entry("data", 1).front());
    if (encoding == "ascii") {
      read_text();
    } else if (encoding == "binary") {
      read_binary();
    } else {
      TORCH_CHECK(encoding == "binary_compressed", lines_.where(), ": ", excerpt(encoding),
                  " is not ascii, binary or binary_compressed");
      read_compressed();
    }
    return std::move(cloud_);
  }

 private:
  using Words = std::vector<std::string_view>;

  void read_header() {
    constexpr std::array<std::string_view, 10> kKeys{"version", "fields", "size",   "type",
                                                     "count",   "width",  "height", "viewpoint",
                                                     "points",  "data"};
    while (!header_.contains("data")) {
      const Words& words = lines_.next_words();
      TORCH_CHECK(!words.empty(), lines_.file(),
                  ": is truncated, or is not a PCD file: it has no DATA line");
      const std::string key = lower_case(words[0]);
      TORCH_CHECK(std::ranges::count(kKeys, key) > 0, lines_.where(), ": ", excerpt(words[0]),
                  " does not start a line of a PCD header");
      const bool is_new = header_.try_emplace(key, words.begin() + 1, words.end()).second;
      TORCH_CHECK(is_new, lines_.where(), ": the header already has ", excerpt(words[0]));
      if (key == "size" || key == "count" || key == "width" || key == "height" || key == "points") {
        for (const std::string_view word : header_[key]) {
          std::ignore = lines_.count(word);  // here, an error names the right line
        }
      }
    }
  }

  [[nodiscard]] const Words& entry(const std::string& key, size_t count) const {
    const auto found = header_.find(key);
    TORCH_CHECK(found != header_.end(), lines_.file(), ": its header has no ", excerpt(key),
                " line");
    TORCH_CHECK(found->second.size() == count, lines_.file(), ": its header's ", excerpt(key),
                " line has ", found->second.size(), " values, but should have ", count);
    return found->second;
  }

  void find_fields() {
    const std::map<std::string, NumberType> types{
        {"i1", kNumberType<int8_t>},   {"u1", kNumberType<uint8_t>},  {"i2", kNumberType<int16_t>},
        {"u2", kNumberType<uint16_t>}, {"i4", kNumberType<int32_t>},  {"u4", kNumberType<uint32_t>},
        {"i8", kNumberType<int64_t>},  {"u8", kNumberType<uint64_t>}, {"f4", kNumberType<float>},
        {"f8", kNumberType<double>}};
    const Words& names = header_["fields"];
    for (size_t i = 0; i < names.size(); ++i) {
      const std::string code = lower_case(entry("type", names.size())[i]) +
                               std::to_string(lines_.count(entry("size", names.size())[i]));
      TORCH_CHECK(types.contains(code), lines_.file(), ": the field ", excerpt(names[i]),
                  " has the unknown type and size ", excerpt(code));
      const int64_t count =
          header_.contains("count") ? lines_.count(entry("count", names.size())[i]) : 1;
      values_of_point_ += count;
      TORCH_CHECK(count > 0 && values_of_point_ <= kMaxValuesOfPoint, lines_.file(), ": the field ",
                  excerpt(names[i]), " has the count ", count,
                  ", but a field needs a value and a "
                  "point may have ",
                  kMaxValuesOfPoint);
      fields_.push_back({std::string(names[i]), types.at(code), code[0] == 'f', count});
      point_bytes_ += fields_.back().bytes();
      add_names(fields_.back());
    }
    TORCH_CHECK(!cloud_.names.empty(), lines_.file(), ": its header names no FIELDS");
  }

  void add_names(const Field& field) {
    constexpr std::array kChannels{"red", "green", "blue", "alpha"};
    if (field.channels() > 0) {
      cloud_.names.insert(cloud_.names.end(), kChannels.begin(),
                          kChannels.begin() + field.channels());
      return;
    }
    // Each value gets a copy of the name, so a long one must not multiply.
    TORCH_CHECK(field.name.size() <= 256, lines_.file(), ": the field name ", excerpt(field.name),
                " has more than 256 characters");
    for (int64_t i = 0; i < field.count && !field.is_padding(); ++i) {
      cloud_.names.push_back(field.count == 1 ? field.name : field.name + "_" + std::to_string(i));
    }
  }

  void find_points() {
    const auto number = [&](const char* key) { return lines_.count(entry(key, 1).front()); };
    if (!header_.contains("width")) {
      points_ = number("points");
      return;
    }
    const int64_t height = header_.contains("height") ? number("height") : 1;
    const double cells = static_cast<double>(number("width")) * static_cast<double>(height);
    points_ = header_.contains("points") ? number("points")
                                         : static_cast<int64_t>(std::min(cells, 0x1p53));
    TORCH_CHECK(cells == static_cast<double>(points_), lines_.file(), ": its header gives ",
                points_, " points, but a WIDTH of ", number("width"), " and a HEIGHT of ", height);
  }

  [[nodiscard]] double for_all_points(int64_t each) const {
    return static_cast<double>(points_) * static_cast<double>(each);
  }

  double* allocate() {
    cloud_.values = at::empty({points_, std::ssize(cloud_.names)}, at::kDouble);
    return cloud_.values.mutable_data_ptr<double>();
  }

  void read_text_colour(const Field& field, std::string_view word, double* values) const {
    const double value = lines_.real(word);
    if (!std::isfinite(value)) {  // some colours are NaN as floats, and printing them lost the bits
      std::fill_n(values, field.channels(), std::numeric_limits<double>::quiet_NaN());
      return;
    }
    TORCH_CHECK(field.is_float ? std::abs(value) < 0x1.ffffffp127
                               : value >= -0x1p31 && value < 0x1p32 && std::trunc(value) == value,
                lines_.where(), ": ", excerpt(word), " is not a packed colour");
    unpack_colour(field.is_float ? std::bit_cast<uint32_t>(static_cast<float>(value))
                                 : static_cast<uint32_t>(static_cast<int64_t>(value)),
                  field.channels(), values);
  }

  void read_text() {
    lines_.expect_bytes(fewest_text_bytes(for_all_points(values_of_point_)));
    double* value = allocate();
    for (int64_t point = 0; point < points_; ++point) {
      const Words& words = lines_.next_words();
      TORCH_CHECK(!words.empty(), lines_.file(), ": is truncated: it has ", point, " of its ",
                  points_, " points");
      TORCH_CHECK(std::ssize(words) == values_of_point_, lines_.where(), ": has ", words.size(),
                  " values, but the header declares ", values_of_point_);
      auto word = words.begin();
      for (const Field& field : fields_) {
        if (const int64_t channels = field.channels(); channels > 0) {
          read_text_colour(field, *word, value);
          value += channels;
        } else if (!field.is_padding()) {
          value = std::transform(word, word + field.count, value,
                                 [&](std::string_view text) { return lines_.real(text); });
        }
        word += field.count;
      }
    }
    TORCH_CHECK(lines_.next_words().empty(), lines_.where(), ": goes on after its ", points_,
                " points");
  }

  // Plain data lie point by point, and decompressed data field by field.
  void decode(std::string_view bytes, bool is_by_field) {
    const char* data = std::to_address(bytes.begin());
    double* const values = allocate();
    const int64_t columns = std::ssize(cloud_.names);
    int64_t column = 0;
    for (const Field& field : fields_) {
      const int64_t channels = field.channels();
      const int64_t stride = is_by_field ? field.bytes() : point_bytes_;
      for (int64_t point = 0; point < points_ && !field.is_padding(); ++point) {
        const char* from = data + point * stride;
        double* to = values + point * columns + column;
        if (channels > 0) {
          unpack_colour(load<uint32_t>(from), channels, to);
          continue;
        }
        for (int64_t i = 0; i < field.count; ++i) {
          to[i] = field.type.decode(from + i * field.type.bytes);
        }
      }
      column += field.is_padding() ? 0 : std::max(channels, field.count);
      data += field.bytes() * (is_by_field ? points_ : std::min<int64_t>(points_, 1));
    }
  }

  void read_binary() {
    lines_.expect_bytes(for_all_points(point_bytes_));
    const std::string_view data = lines_.rest();
    // PCL pads a file with zeros.
    const std::string_view padding("\0\r\n", 3);
    TORCH_CHECK(trim(data.substr(points_ * point_bytes_), padding).empty(), lines_.file(),
                ": goes on after its ", points_, " points");
    decode(data, /*is_by_field=*/false);
  }

  void read_compressed() {
    constexpr size_t kSizesBytes = 8;
    constexpr double kMaxLzfRatio = 88;  // three bytes can repeat 264
    if (points_ == 0) {
      allocate();
      return;
    }
    lines_.expect_bytes(kSizesBytes);
    const std::string_view data = lines_.rest();
    const auto packed_bytes = load<uint32_t>(&data.front());
    const auto plain_bytes = load<uint32_t>(&data[4]);
    lines_.expect_bytes(static_cast<double>(kSizesBytes + packed_bytes));
    TORCH_CHECK(plain_bytes == for_all_points(point_bytes_), lines_.file(), ": its header gives ",
                points_, " points of ", point_bytes_, " bytes, but its data expand to ",
                plain_bytes, " bytes");
    TORCH_CHECK(plain_bytes <= kMaxLzfRatio * packed_bytes, lines_.file(),
                ": is corrupt: ", packed_bytes, " compressed bytes cannot hold ", plain_bytes);
    std::string plain(plain_bytes, '\0');
    TORCH_CHECK(
        decompress(lines_.file(), data.substr(kSizesBytes, packed_bytes), plain) == plain_bytes,
        lines_.file(), ": is corrupt: its data cannot be decompressed");
    decode(plain, /*is_by_field=*/true);
  }

  Lines lines_;  // owns the text of the header's words
  std::map<std::string, Words> header_;
  std::vector<Field> fields_;
  int64_t values_of_point_ = 0;
  int64_t point_bytes_ = 0;
  int64_t points_ = 0;
  RawCloud cloud_;
};

}  // namespace

RawCloud read_pcd(const std::filesystem::path& path) { return PcdReader(path).read(); }

}  // namespace offgrid::io
