#include <array>
#include <charconv>
#include <cmath>
#include <iomanip>
#include <set>

#include <ATen/ATen.h>

#include "offgrid/io/extxyz.h"

#include "io/device_faults.h"
#include "io/files.h"
#include "io/text.h"

namespace offgrid::io {
namespace {

using at::Tensor;

constexpr std::string_view kWriteXyz = "write_extxyz";

// The shortest decimals that read back exactly, or a fixed number of them.
std::string decimal(double value, std::optional<int> decimals = std::nullopt) {
  std::array<char, 400> digits{};  // the longest has 327 characters
  const auto written =
      decimals.has_value()
          ? std::to_chars(digits.begin(), digits.end(), value, std::chars_format::fixed, *decimals)
          : std::to_chars(digits.begin(), digits.end(), value, std::chars_format::fixed);
  const std::string text(digits.begin(), written.ptr);
  return std::isfinite(value) && text.find('.') == kNowhere ? text + ".0" : text;
}

char type_letter(const Tensor& values) {
  if (values.scalar_type() == at::kBool) {
    return 'L';
  }
  return values.is_floating_point() ? 'R' : 'I';
}

// In row-major order.
std::vector<std::string> words_of(const Tensor& values,
                                  std::optional<int> decimals = std::nullopt) {
  const char type = type_letter(values);
  const Tensor flat = values.to(at::kCPU, type == 'R' ? at::kDouble : at::kLong).contiguous();
  std::vector<std::string> words;
  for (int64_t i = 0; i < flat.numel(); ++i) {
    if (type == 'R') {
      words.push_back(decimal(flat.const_data_ptr<double>()[i], decimals));
    } else if (const int64_t value = flat.const_data_ptr<int64_t>()[i]; type == 'I') {
      words.push_back(std::to_string(value));
    } else {
      words.emplace_back(value != 0 ? "T" : "F");
    }
  }
  return words;
}

std::string quoted_line(std::string_view text) {
  TORCH_CHECK(text.find_first_of(std::string_view("\r\n\0", 3)) == kNowhere, kWriteXyz, ": ",
              excerpt(text), " must be one line");
  return c10::str(std::quoted(text));
}

std::string key_text(const std::string& key) {
  TORCH_CHECK(!key.empty(), kWriteXyz, ": a key is empty");
  return key.find_first_of(" \t=\"'{[\\\r\n") == kNowhere ? key : quoted_line(key);
}

std::string value_text(const Tensor& value) {
  const std::string joined = c10::Join(" ", words_of(value));
  return value.dim() == 0 ? joined : '"' + joined + '"';
}

Tensor checked_real(const Tensor& tensor, std::string_view name, at::IntArrayRef sizes) {
  TORCH_CHECK(tensor.defined() && tensor.sizes() == sizes, kWriteXyz, ": ", name,
              " must have shape ", sizes);
  return tensor.detach().to(at::kDouble);
}

// The atoms' lines, which grow by a column at a time.
class AtomLines {
 public:
  explicit AtomLines(const Tensor& z) {
    TORCH_CHECK(z.defined() && z.dim() == 1 && type_letter(z) == 'I', kWriteXyz,
                ": z must be integers, [N]");
    const Tensor numbers = z.to(at::kCPU, at::kLong).contiguous();
    for (int64_t i = 0; i < numbers.numel(); ++i) {
      lines.emplace_back(element_symbol(numbers.const_data_ptr<int64_t>()[i])).resize(2, ' ');
    }
  }

  void add(const std::string& name, const Tensor& values) {
    TORCH_CHECK((values.dim() == 1 || values.dim() == 2) && values.size(0) == std::ssize(lines),
                kWriteXyz, ": the column ", excerpt(name), " has shape ", values.sizes(), ", for ",
                lines.size(), " atoms");
    const char type = type_letter(values);
    add(name, type, values.dim() == 1 ? 1 : values.size(1), words_of(values, 8),
        type == 'R' ? 16 : 8);
  }

  void add(const std::string& name, char type, size_t count, const std::vector<std::string>& words,
           size_t width) {
    TORCH_CHECK(is_word(name) && name.find_first_of(":\\") == kNowhere && count > 0 &&
                    words.size() == count * lines.size(),
                kWriteXyz, ": the column ", excerpt(name),
                " needs a name of one word, and equally many values for each atom");
    properties += c10::str(":", name, ":", type, ":", count);
    for (size_t i = 0; i < words.size(); ++i) {
      TORCH_CHECK(is_word(words[i]), kWriteXyz, ": ", excerpt(words[i]), " in the column ",
                  excerpt(name), " must be one word");
      lines[i / count].append(1 + width - std::min(width, words[i].size()), ' ') += words[i];
    }
  }

  std::string properties = "species:S:1";
  std::vector<std::string> lines;

 private:
  static bool is_word(std::string_view text) {
    return !text.empty() && text.find_first_of(" \t\r\n") == kNowhere;
  }
};

AtomLines atom_lines(const XyzFrame& frame) {
  AtomLines atoms(frame.z);
  const int64_t count = frame.z.numel();
  atoms.add("pos", checked_real(frame.pos, "pos", {count, 3}));
  if (frame.forces.defined()) {
    atoms.add("forces", checked_real(frame.forces, "forces", {count, 3}));
  }
  const auto is_written = [&](const std::string& name) {
    return name == "species" || name == "Z" || name == "pos" ||
           (name == "forces" && frame.forces.defined());
  };
  for (const auto& [name, values] : frame.arrays) {
    if (!is_written(name)) {
      atoms.add(name, values);
    }
  }
  for (const auto& [name, words] : frame.labels) {
    if (!is_written(name)) {
      atoms.add(name, 'S', count > 0 ? words.size() / count : 1, words, 0);
    }
  }
  return atoms;
}

std::string comment_line(const XyzFrame& frame, const std::string& properties) {
  std::vector<std::string> pairs;
  std::set<std::string> written;
  // A member of the frame comes first, and so wins over the key that it was read from.
  const auto add = [&](const std::string& key, const std::string& value) {
    if (written.insert(key).second) {
      pairs.push_back(key_text(key) + "=" + value);
    }
  };
  const bool has_cell = frame.cell.defined() && frame.cell.any().item<bool>();
  if (has_cell) {
    add("Lattice", value_text(checked_real(frame.cell, "cell", {3, 3})));
  }
  add("Properties", properties);
  if (frame.energy.defined()) {
    add("energy", value_text(checked_real(frame.energy.squeeze(), "energy", {})));
  }
  if (frame.stress.defined()) {
    add("stress", value_text(checked_real(frame.stress, "stress", {3, 3}).t()));
  }
  add("pbc", value_text(frame.pbc.defined() ? checked_real(frame.pbc, "pbc", {3}).to(at::kBool)
                                            : at::full({3}, has_cell, at::kBool)));
  written.insert("Lattice");
  for (const auto& [key, value] : frame.info) {
    const bool is_by_column = (key == "stress" || key == "virial") && value.dim() == 2;
    add(key, value_text(is_by_column ? value.t() : value));
  }
  for (const auto& [key, text] : frame.text) {
    add(key, quoted_line(text));
  }
  return c10::Join(" ", pairs);
}

}  // namespace

void write_extxyz(std::ostream& stream, const XyzFrame& frame) {
  const AtomLines atoms = atom_lines(frame);
  std::string text = std::to_string(atoms.lines.size()) + '\n';
  text += comment_line(frame, atoms.properties) + '\n';
  for (const std::string& line : atoms.lines) {
    (text += line) += '\n';
  }
  raise_device_fault();
  stream << text;
  TORCH_CHECK(stream.good(), kWriteXyz, ": the stream cannot be written");
}

void write_extxyz(const std::filesystem::path& path, const std::vector<XyzFrame>& frames) {
  replace_file(path, [&](std::ostream& stream) {
    for (const XyzFrame& frame : frames) {
      write_extxyz(stream, frame);
    }
  });
}

}  // namespace offgrid::io
