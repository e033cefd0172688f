#include <set>

#include <ATen/ATen.h>

#include "offgrid/io/extxyz.h"

#include "io/atoms/comment_line.h"
#include "io/atoms/elements.h"
#include "io/text.h"

namespace offgrid::io {
namespace {

using at::Tensor;

struct AtomColumn {
  std::string name;
  char type;
  int64_t count;
  std::vector<double> reals;
  std::vector<int64_t> integers;  // booleans too
  std::vector<std::string> labels;

  void add(std::string_view word, const Lines& lines) {
    const auto checked = [&](const auto& parsed, const char* kind) {
      TORCH_CHECK(parsed.has_value(), lines.where(), ": ", excerpt(word), " in the column ",
                  excerpt(name), " is not ", kind);
      return *parsed;
    };
    if (type == 'R') {
      reals.push_back(checked(parse_real(word), "a number"));
    } else if (type == 'I') {
      integers.push_back(checked(parse_integer(word), "an integer"));
    } else if (type == 'L') {
      integers.push_back(checked(parse_boolean(word), "T or F") ? 1 : 0);
    } else {
      labels.emplace_back(word);
    }
  }

  [[nodiscard]] Tensor values() const {
    const Tensor flat = type == 'R' ? at::tensor(reals, at::kDouble)
                                    : at::tensor(integers).to(type == 'L' ? at::kBool : at::kLong);
    return count == 1 ? flat : flat.view({flat.numel() / count, count});
  }
};

std::vector<AtomColumn> declared_columns(std::string_view properties, const std::string& where) {
  constexpr int64_t kMostValues = 1 << 24;
  std::vector<std::string_view> words;
  split_words(properties, ":", words);
  TORCH_CHECK(words.size() % 3 == 0, where,
              ": Properties must be name:type:count, one after "
              "another, but is ",
              excerpt(properties));
  std::vector<AtomColumn> columns;
  std::set<std::string_view> names;
  for (size_t i = 0; i < words.size(); i += 3) {
    const int64_t count = parse_integer(words[i + 2]).value_or(0);
    TORCH_CHECK(words[i + 1].size() == 1 &&
                    std::string_view("RILS").find(words[i + 1]) != kNowhere && count > 0 &&
                    count <= kMostValues,
                where, ": the column ", excerpt(words[i]),
                " in Properties needs a type of R, I, L or "
                "S, and a count from 1 to ",
                kMostValues);
    TORCH_CHECK(names.insert(words[i]).second, where, ": Properties has two columns ",
                excerpt(words[i]));
    columns.push_back({std::string(words[i]), words[i + 1].front(), count});
  }
  return columns;
}

template <class... Maps>
std::string names_in(const Maps&... maps) {
  std::vector<std::string> names;
  const auto add = [&](const auto& map) {
    for (const auto& entry : map) {
      names.push_back(excerpt(entry.first));
    }
  };
  (add(maps), ...);
  return names.empty() ? "none" : c10::Join(", ", names);
}

class FrameReader {
 public:
  // `lines` has just given the line with the count.
  FrameReader(Lines& lines, int64_t atoms, const XyzKeys& keys) : lines_(&lines), atoms_(atoms) {
    const std::optional<std::string_view> comment = lines.next();
    TORCH_CHECK(comment.has_value(), lines.where(), ": the file ends before the comment line");
    where_ = lines.where();
    std::map<std::string, std::string> pairs = split_comment(*comment, where_);
    const auto properties = pairs.extract("Properties");
    read_keys(pairs);
    read_columns(declared_columns(properties ? properties.mapped() : "species:S:1:pos:R:3", where_),
                 /*allows_more=*/!properties);
    read_cell();
    read_atoms();
    frame.energy = labelled(frame.info, keys.energy, "energy", "key", {});
    frame.forces = labelled(frame.arrays, keys.forces, "forces", "column", {atoms, 3});
    frame.stress = labelled(frame.info, keys.stress, "stress", "key", {3, 3});
    // A second copy would be written back after its member was cleared.
    const auto drop = [](auto& values, const auto& given, const char* usual, const Tensor& member) {
      if (member.defined() && given.value_or(usual) == usual) {
        values.erase(usual);
      }
    };
    drop(frame.info, keys.energy, "energy", frame.energy);
    drop(frame.arrays, keys.forces, "forces", frame.forces);
    drop(frame.info, keys.stress, "stress", frame.stress);
  }

  XyzFrame frame;

 private:
  // From nine numbers column by column, or from six as xx yy zz yz xz xy.
  static Tensor as_matrix(const Tensor& value) {
    if (value.dim() == 1 && value.numel() == 6) {
      return value.index_select(0, at::tensor({0, 5, 4, 5, 1, 3, 4, 3, 2})).view({3, 3});
    }
    return value.dim() == 1 && value.numel() == 9 ? value.view({3, 3}).t().contiguous() : value;
  }

  void read_keys(const std::map<std::string, std::string>& pairs) {
    for (const auto& [key, text] : pairs) {
      if (const Tensor value = typed_value(text); !value.defined()) {
        frame.text[key] = text;
      } else {
        frame.info[key] = key == "stress" || key == "virial" ? as_matrix(value) : value;
      }
    }
  }

  void read_columns(std::vector<AtomColumn> columns, bool allows_more) {
    int64_t width = 0;
    for (const AtomColumn& column : columns) {
      width += column.count;
    }
    std::vector<std::string_view> words;
    for (int64_t atom = 0; atom < atoms_; ++atom) {
      const std::optional<std::string_view> line = lines_->next();
      TORCH_CHECK(line.has_value(), lines_->where(), ": the file ends after ", atom,
                  " of the frame's ", atoms_, " atoms");
      split_words(*line, kBlank, words);
      TORCH_CHECK(allows_more ? std::ssize(words) >= width : std::ssize(words) == width,
                  lines_->where(), ": atom ", atom + 1, " of ", atoms_, " has ", words.size(),
                  " values, but the frame's Properties call for ", width);
      auto word = words.begin();
      for (AtomColumn& column : columns) {
        for (int64_t i = 0; i < column.count; ++i) {
          column.add(*word++, *lines_);
        }
      }
    }
    for (AtomColumn& column : columns) {
      if (column.type == 'S') {
        frame.labels[column.name] = std::move(column.labels);
      } else {
        frame.arrays[column.name] = column.values();
      }
    }
  }

  Tensor take_key(const std::string& key) {
    TORCH_CHECK(!frame.text.contains(key), where_, ": ", key,
                " is malformed: ", excerpt(frame.text.contains(key) ? frame.text.at(key) : ""));
    const auto found = frame.info.extract(key);
    return found ? found.mapped() : Tensor();
  }

  void read_cell() {
    // A bare "Lattice" is a word of a comment.
    const bool has_lattice =
        !frame.info.contains("Lattice") || frame.info.at("Lattice").scalar_type() != at::kBool;
    const Tensor lattice = has_lattice ? take_key("Lattice") : Tensor();
    TORCH_CHECK(!lattice.defined() || lattice.numel() == 9, where_,
                ": Lattice must have 9 numbers, but has ", lattice.numel());
    frame.cell =
        lattice.defined() ? lattice.to(at::kDouble).view({3, 3}) : at::zeros({3, 3}, at::kDouble);
    const Tensor pbc = take_key("pbc");
    TORCH_CHECK(!pbc.defined() || ((pbc.numel() == 1 || pbc.numel() == 3) &&
                                   (pbc.eq(0) | pbc.eq(1)).all().item<bool>()),
                where_, ": pbc must be one or three of T and F");
    frame.pbc = pbc.defined() ? pbc.to(at::kBool).flatten().expand({3}).clone()
                              : at::full({3}, lattice.defined(), at::kBool);
  }

  void read_atoms() {
    frame.pos = labelled(frame.arrays, "pos", "", "column", {atoms_, 3});
    frame.arrays.erase("pos");
    if (const auto numbers = frame.arrays.find("Z"); numbers != frame.arrays.end()) {
      frame.z = numbers->second;
      TORCH_CHECK(frame.z.scalar_type() == at::kLong && frame.z.dim() == 1 &&
                      (frame.z.ge(0) & frame.z.le(kLastElement)).all().item<bool>(),
                  where_, ": the column Z must be one integer from 0 to ", kLastElement);
      return;
    }
    const auto species = frame.labels.find("species");
    TORCH_CHECK(species != frame.labels.end() && std::ssize(species->second) == atoms_, where_,
                ": Properties must have species:S:1 or Z:I:1");
    std::vector<int64_t> numbers;
    for (const std::string& symbol : species->second) {
      const std::optional<int64_t> z = atomic_number(symbol);
      TORCH_CHECK(z.has_value(), lines_->file(), ", line ",
                  lines_->number() - atoms_ + std::ssize(numbers) + 1, ": ", excerpt(symbol),
                  " is not an element");
      numbers.push_back(*z);
    }
    frame.z = at::tensor(numbers);
  }

  [[nodiscard]] Tensor labelled(const std::map<std::string, Tensor>& values,
                                const std::optional<std::string>& given, const char* usual,
                                const char* kind, at::IntArrayRef sizes) const {
    const std::string name = given.value_or(usual);
    const auto found = values.find(name);
    // The comment of a plain XYZ file may hold any word, as in "energy: -76.4" or "lowest energy".
    if (!given.has_value() && (found == values.end() || found->second.scalar_type() == at::kBool)) {
      return {};
    }
    TORCH_CHECK(found != values.end(), where_, ": there is no ", kind, " ", excerpt(name),
                " of numbers. The frame has ", names_in(values));
    const Tensor value = sizes == at::IntArrayRef{3, 3} && &values == &frame.info
                             ? as_matrix(found->second)
                             : found->second;
    TORCH_CHECK(value.sizes() == sizes && value.scalar_type() != at::kBool, where_, ": the ", kind,
                " ", excerpt(name), " must be numbers of shape ", sizes, ", but is ",
                value.scalar_type(), " ", value.sizes());
    return value.to(at::kDouble);
  }

  Lines* lines_;
  int64_t atoms_;
  std::string where_;  // the comment line
};

}  // namespace

std::vector<XyzFrame> read_extxyz(const std::filesystem::path& path, const XyzKeys& keys) {
  Lines lines(path);
  std::vector<XyzFrame> frames;
  while (const std::optional<std::string_view> line = lines.next()) {
    if (const std::string_view word = trim(*line); !word.empty()) {
      const int64_t atoms = parse_integer(word).value_or(-1);
      TORCH_CHECK(atoms >= 0, lines.where(), ": frame ", frames.size() + 1,
                  " must start with its number of atoms, but starts with ", excerpt(word));
      frames.push_back(FrameReader(lines, atoms, keys).frame);
    }
  }
  TORCH_CHECK(!frames.empty(), lines.file(), ": has no frames");
  return frames;
}

}  // namespace offgrid::io
