// PLY: a text header that declares elements and their properties, then each element's records.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>

#include "offgrid/io/point_cloud.h"

#include "io/cloud_formats.h"
#include "io/files.h"
#include "io/text.h"

namespace offgrid::io {
namespace {

struct Type {
  std::string_view name;
  std::string_view sized_name;
  size_t bytes;
  double (*decode)(const char*);
};

template <class T>
constexpr Type type_of(std::string_view name, std::string_view sized_name) {
  return {name, sized_name, sizeof(T), [](const char* bytes) {
            T value{};
            std::memcpy(&value, bytes, sizeof value);
            return static_cast<double>(value);
          }};
}

constexpr std::array kTypes{
    type_of<int8_t>("char", "int8"),    type_of<uint8_t>("uchar", "uint8"),
    type_of<int16_t>("short", "int16"), type_of<uint16_t>("ushort", "uint16"),
    type_of<int32_t>("int", "int32"),   type_of<uint32_t>("uint", "uint32"),
    type_of<float>("float", "float32"), type_of<double>("double", "float64")};

struct Property {
  std::string name;
  const Type* type;
  const Type* length;  // of a list
};

struct Element {
  std::string name;
  int64_t count;
  std::vector<Property> properties;
};

enum class Encoding : uint8_t { kUnknown, kText, kLittleEndian, kBigEndian };

class Reader {
 public:
  explicit Reader(const std::filesystem::path& path) : lines_(path, /*may_turn_binary=*/true) {
    read_header();
  }

  RawCloud read() {
    const auto vertices = std::ranges::find(elements_, "vertex", &Element::name);
    TORCH_CHECK(std::ranges::count(elements_, "vertex", &Element::name) == 1, lines_.file(),
                ": must have one element named vertex");
    points_ = vertices->count;
    for (const Property& property : vertices->properties) {
      if (property.length == nullptr) {
        cloud_.names.push_back(property.name);
      }
    }
    TORCH_CHECK(!cloud_.names.empty(), lines_.file(), ": its vertices have no coordinates");
    lines_.expect_bytes(fewest_bytes());
    data_ = lines_.rest();
    for (const Element& element : elements_) {
      element_ = &element;
      for (record_ = 0; record_ < element.count && !element.properties.empty(); ++record_) {
        read_record();
      }
    }
    const bool has_ended = is_text() ? lines_.next_words().empty() : trim(data_, " \r\n").empty();
    TORCH_CHECK(has_ended, is_text() ? lines_.where() : lines_.file(),
                ": goes on after the elements that its header declares");
    cloud_.values = at::tensor(values_, at::kDouble).view({points_, std::ssize(cloud_.names)});
    return std::move(cloud_);
  }

 private:
  [[nodiscard]] bool is_text() const { return encoding_ == Encoding::kText; }

  [[nodiscard]] const Type* find_type(std::string_view name) const {
    const auto* type = std::ranges::find_if(
        kTypes, [&](const Type& t) { return t.name == name || t.sized_name == name; });
    TORCH_CHECK(type != kTypes.end(), lines_.where(), ": ", excerpt(name), " is not a PLY type");
    return type;
  }

  void read_header() {
    const auto& words = lines_.next_words();
    TORCH_CHECK(words.size() == 1 && lower_case(words[0]) == "ply", lines_.file(),
                ": is not a PLY file: it must begin with the line 'ply'");
    while (!lines_.next_words().empty() && words[0] != "end_header") {
      if (words[0] == "format" && words.size() == 3) {
        constexpr std::array<std::string_view, 4> kNames{"", "ascii", "binary_little_endian",
                                                         "binary_big_endian"};
        const auto* name = std::ranges::find(kNames, words[1]);
        TORCH_CHECK(name != kNames.end(), lines_.where(), ": ", excerpt(words[1]),
                    " is not a PLY format");
        encoding_ = static_cast<Encoding>(name - kNames.begin());
      } else if (words[0] == "element" && words.size() == 3) {
        elements_.push_back({std::string(words[1]), lines_.count(words[2])});
      } else if (words[0] == "property" && !elements_.empty() && words.size() > 1 &&
                 words.size() == (words[1] == "list" ? 5 : 3)) {
        elements_.back().properties.push_back({std::string(words.back()),
                                               find_type(words.end()[-2]),
                                               words.size() == 5 ? find_type(words[2]) : nullptr});
      } else {
        TORCH_CHECK(words[0] == "comment" || words[0] == "obj_info", lines_.where(),
                    ": the header line that starts with ", excerpt(words[0]), " is malformed");
      }
    }
    TORCH_CHECK(!words.empty(), lines_.file(), ": is truncated: its header has no end_header");
    TORCH_CHECK(encoding_ != Encoding::kUnknown, lines_.file(), ": its header has no format line");
  }

  // Lists may be empty.
  [[nodiscard]] double fewest_bytes() const {
    double values = 0;
    double bytes = 0;
    for (const Element& element : elements_) {
      for (const Property& property : element.properties) {
        const Type* first = property.length != nullptr ? property.length : property.type;
        values += static_cast<double>(element.count);
        bytes += static_cast<double>(element.count * first->bytes);
      }
    }
    return is_text() ? fewest_text_bytes(values) : bytes;
  }

  [[nodiscard]] std::string record() const {
    return c10::str(element_->name, " ", record_ + 1, " of ", element_->count);
  }
  [[nodiscard]] std::string where() const {
    return (is_text() ? lines_.where() : lines_.file()) + ": " + record();
  }

  double take(const Type& type) {
    if (is_text()) {
      TORCH_CHECK(!words_.empty(), where(), " has too few values");
      return lines_.real(std::exchange(words_, words_.subspan(1)).front());
    }
    TORCH_CHECK(data_.size() >= type.bytes, lines_.file(), ": is truncated: it ends in ", record());
    std::array<char, sizeof(double)> bytes{};
    data_.copy(bytes.data(), type.bytes);
    data_.remove_prefix(type.bytes);
    if (encoding_ == Encoding::kBigEndian) {
      std::ranges::reverse(std::span(bytes).first(type.bytes));
    }
    return type.decode(bytes.data());
  }

  void read_list(const Property& property) {
    const double length = take(*property.length);
    TORCH_CHECK(length >= 0 && length < 0x1p32 && std::trunc(length) == length, where(),
                " has a list of length ", length);
    list_.clear();
    while (list_.size() < static_cast<size_t>(length)) {
      list_.push_back(take(*property.type));
    }
    if (element_->name == "face" && property.name.starts_with("vertex_ind")) {
      const std::string problem = add_polygon(cloud_.triangles, list_, points_);
      TORCH_CHECK(problem.empty(), where(), ": ", problem);
    }
  }

  void read_record() {
    if (is_text()) {
      words_ = lines_.next_words();
      TORCH_CHECK(!words_.empty(), lines_.file(), ": is truncated: it ends before ", record());
    }
    const bool is_vertex = element_->name == "vertex";
    for (const Property& property : element_->properties) {
      if (property.length != nullptr) {
        read_list(property);
      } else if (const double value = take(*property.type); is_vertex) {
        values_.push_back(value);
      }
    }
    TORCH_CHECK(words_.empty(), where(), " has too many values");
  }

  Lines lines_;
  Encoding encoding_ = Encoding::kUnknown;
  std::vector<Element> elements_;
  int64_t points_ = 0;

  const Element* element_ = nullptr;
  int64_t record_ = 0;
  std::span<const std::string_view> words_;  // what is left of a text record
  std::string_view data_;                    // and of a binary file
  std::vector<double> list_;
  std::vector<double> values_;
  RawCloud cloud_;
};

}  // namespace

RawCloud read_ply(const std::filesystem::path& path) { return Reader(path).read(); }

void write_ply(const std::filesystem::path& path, const at::Tensor& xyz,
               const std::optional<at::Tensor>& colors) {
  TORCH_CHECK(xyz.defined() && xyz.dim() == 2 && xyz.size(1) == 3, path.string(),
              ": xyz must be [N, 3], but has shape ", xyz.sizes());
  const bool is_double = xyz.scalar_type() == at::kDouble;
  const std::string type = is_double ? "double" : "float";
  std::string properties =
      c10::str("property ", type, " x\nproperty ", type, " y\nproperty ", type, " z\n");
  at::Tensor records = xyz.detach()
                           .to(at::kCPU, is_double ? at::kDouble : at::kFloat)
                           .clone(at::MemoryFormat::Contiguous)
                           .view(at::kByte);
  if (colors.has_value()) {
    TORCH_CHECK(colors->sizes() == xyz.sizes() && colors->scalar_type() == at::kByte, path.string(),
                ": colors must be uint8 of shape ", xyz.sizes(), ", but are ",
                colors->scalar_type(), " of shape ", colors->sizes());
    properties += "property uchar red\nproperty uchar green\nproperty uchar blue\n";
    records = at::cat({records, colors->cpu()}, 1).contiguous();
  }
  replace_file(path, [&](std::ostream& stream) {
    stream << "ply\nformat binary_little_endian 1.0\nelement vertex " << std::to_string(xyz.size(0))
           << '\n'
           << properties << "end_header\n";
    stream.write(static_cast<const char*>(records.const_data_ptr()), records.numel());
  });
}

}  // namespace offgrid::io
