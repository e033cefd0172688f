// PLY: a text header that declares elements and their properties, then each element's records.
#include <algorithm>
#include <array>
#include <cmath>

#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>

#include "offgrid/io/point_cloud.h"

#include "io/clouds/binary_number.h"
#include "io/clouds/cloud_formats.h"
#include "io/files.h"
#include "io/text.h"

namespace offgrid::io {
namespace {

struct Type : NumberType {
  std::string_view name;
  std::string_view sized_name;
};

// The last four are not in the specification, but trimesh and others write them.
constexpr auto kPlyTypes = std::to_array<Type>({{kNumberType<int8_t>, "char", "int8"},
                                                {kNumberType<uint8_t>, "uchar", "uint8"},
                                                {kNumberType<int16_t>, "short", "int16"},
                                                {kNumberType<uint16_t>, "ushort", "uint16"},
                                                {kNumberType<int32_t>, "int", "int32"},
                                                {kNumberType<uint32_t>, "uint", "uint32"},
                                                {kNumberType<float>, "float", "float32"},
                                                {kNumberType<double>, "double", "float64"},
                                                {kNumberType<int64_t>, "int64", "int64"},
                                                {kNumberType<uint64_t>, "uint64", "uint64"},
                                                {kNumberType<at::Half>, "half", "float16"},
                                                {kNumberType<uint8_t>, "bool", "bool"}});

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

class PlyReader {
 public:
  explicit PlyReader(const std::filesystem::path& path) : lines_(path, /*may_turn_binary=*/true) {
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
      corners_ = find_corners(element);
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
    const std::string lower = lower_case(name);
    const auto* type = std::ranges::find_if(
        kPlyTypes, [&](const Type& t) { return t.name == lower || t.sized_name == lower; });
    TORCH_CHECK(type != kPlyTypes.end(), lines_.where(), ": ", excerpt(name), " is not a PLY type");
    return type;
  }

  void read_header() {
    const auto& words = lines_.next_words();
    TORCH_CHECK(words.size() == 1 && lower_case(words[0]) == "ply", lines_.file(),
                ": is not a PLY file: it must begin with the line 'ply'");
    while (!lines_.next_words().empty() && lower_case(words[0]) != "end_header") {
      const std::string keyword = lower_case(words[0]);
      if (keyword == "format" && words.size() == 3) {
        constexpr std::array<std::string_view, 4> kNames{"", "ascii", "binary_little_endian",
                                                         "binary_big_endian"};
        const auto* name = std::ranges::find(kNames, lower_case(words[1]));
        TORCH_CHECK(name != kNames.end(), lines_.where(), ": ", excerpt(words[1]),
                    " is not a PLY format");
        encoding_ = static_cast<Encoding>(name - kNames.begin());
      } else if (keyword == "element" && words.size() == 3) {
        elements_.push_back({lower_case(words[1]), lines_.count(words[2])});
      } else if (keyword == "property" && !elements_.empty() && words.size() > 1 &&
                 words.size() == (lower_case(words[1]) == "list" ? 5 : 3)) {
        elements_.back().properties.push_back({std::string(words.back()),
                                               find_type(words.end()[-2]),
                                               words.size() == 5 ? find_type(words[2]) : nullptr});
      } else {
        TORCH_CHECK(keyword == "comment" || keyword == "obj_info", lines_.where(),
                    ": the header line that starts with ", excerpt(words[0]), " is malformed");
      }
    }
    TORCH_CHECK(!words.empty(), lines_.file(), ": is truncated: its header has no end_header");
    TORCH_CHECK(encoding_ != Encoding::kUnknown, lines_.file(), ": its header has no format line");
  }

  // The list that holds the corners of an element's faces, if it has faces.
  [[nodiscard]] const Property* find_corners(const Element& element) const {
    if ((element.name != "face" && element.name != "tristrips") || element.count == 0) {
      return nullptr;
    }
    const auto is_list = [](const Property& property) { return property.length != nullptr; };
    const bool has_one_list = std::ranges::count_if(element.properties, is_list) == 1;
    const auto found = std::ranges::find_if(element.properties, [&](const Property& property) {
      return is_list(property) &&
             (has_one_list || lower_case(property.name).starts_with("vertex_ind"));
    });
    TORCH_CHECK(found != element.properties.end(), lines_.file(), ": its element ",
                excerpt(element.name), " has no list named vertex_indices");
    return &*found;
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
      const std::string_view word = std::exchange(words_, words_.subspan(1)).front();
      const std::string truth = type.name == "bool" ? lower_case(word) : "";
      return truth == "true" || truth == "false" ? static_cast<double>(truth == "true")
                                                 : lines_.real(word);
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
    if (&property == corners_) {
      const std::string problem = element_->name == "face"
                                      ? cloud_.faces.add_polygon(list_, points_)
                                      : cloud_.faces.add_strips(list_, points_);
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
  const Property* corners_ = nullptr;
  int64_t record_ = 0;
  std::span<const std::string_view> words_;  // what is left of a text record
  std::string_view data_;                    // and of a binary file
  std::vector<double> list_;
  std::vector<double> values_;
  RawCloud cloud_;
};

}  // namespace

RawCloud read_ply(const std::filesystem::path& path) { return PlyReader(path).read(); }

void write_ply(const std::filesystem::path& path, const at::Tensor& xyz,
               const std::optional<at::Tensor>& colors, const std::optional<at::Tensor>& labels) {
  TORCH_CHECK(xyz.defined() && xyz.dim() == 2 && xyz.size(1) == 3, path.string(),
              ": xyz must be [N, 3], but has shape ", xyz.sizes());
  const bool is_double = xyz.scalar_type() != at::kFloat && xyz.element_size() >= 4;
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
  if (labels.has_value()) {
    TORCH_CHECK(labels->sizes() == xyz.sizes().slice(0, 1) && labels->scalar_type() == at::kInt,
                path.string(), ": labels must be int32 of shape [", xyz.size(0), "], but are ",
                labels->scalar_type(), " of shape ", labels->sizes());
    properties += "property int label\n";
    const at::Tensor column = labels->cpu().unsqueeze(1).clone(at::MemoryFormat::Contiguous);
    records = at::cat({records, column.view(at::kByte)}, 1).contiguous();
  }
  replace_file(path, [&](std::ostream& stream) {
    stream << "ply\nformat binary_little_endian 1.0\nelement vertex " << std::to_string(xyz.size(0))
           << '\n'
           << properties << "end_header\n";
    stream.write(static_cast<const char*>(records.const_data_ptr()), records.numel());
  });
}

}  // namespace offgrid::io
