// A file is a magic string, a version, a length, a header that is a Python dict, and the data.
#include "offgrid/io/npy.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include <ATen/ops/empty.h>
#include <c10/util/safe_numerics.h>

#include "io/files.h"
#include "io/text.h"

namespace offgrid::io {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr uint32_t kMaxNpyHeaderBytes = 1U << 20U;

struct NpyType {
  std::string_view name;
  at::ScalarType dtype;
};

constexpr auto kNpyTypes = std::to_array<NpyType>({{"b1", at::kBool},
                                                   {"u1", at::kByte},
                                                   {"u2", at::kUInt16},
                                                   {"u4", at::kUInt32},
                                                   {"u8", at::kUInt64},
                                                   {"i1", at::kChar},
                                                   {"i2", at::kShort},
                                                   {"i4", at::kInt},
                                                   {"i8", at::kLong},
                                                   {"f2", at::kHalf},
                                                   {"f4", at::kFloat},
                                                   {"f8", at::kDouble}});

// The text of a key's value, from `open` to `close`.
std::string_view value_of(const std::string& file, std::string_view header, const std::string& key,
                          char open, char close) {
  const size_t name = header.find("'" + key + "'");
  const size_t colon = name == std::string_view::npos ? name : header.find(':', name);
  const std::string_view value =
      colon == std::string_view::npos ? "" : trim(header.substr(colon + 1));
  const size_t end = value.find(close, 1);
  TORCH_CHECK(key != "descr" || !value.starts_with('['), file,
              ": holds a structured array; save a plain array of numbers");
  TORCH_CHECK(value.starts_with(open) && end != std::string_view::npos, file,
              ": the header has no valid ", key, ": ", excerpt(header));
  return value.substr(1, end - 1);
}

struct Header {
  at::ScalarType dtype;
  bool is_big_endian;
  bool is_fortran;
  std::vector<int64_t> shape;
};

Header parse_header(const std::string& file, std::string text) {
  std::ranges::replace(text, '"', '\'');
  const std::string_view descr = value_of(file, text, "descr", '\'', '\'');
  const auto* type = std::ranges::find(kNpyTypes, trim(descr, "<>|="), &NpyType::name);
  TORCH_CHECK(type != kNpyTypes.end(), file, ": has the unsupported dtype ", excerpt(descr),
              descr.ends_with('O') ? ", which holds Python objects" : "");
  std::erase(text, ' ');
  Header header{type->dtype, text.find("'descr':'>") != std::string::npos,
                text.find("'fortran_order':True") != std::string::npos};
  TORCH_CHECK(header.is_fortran || text.find("'fortran_order':False") != std::string::npos, file,
              ": the header has no valid fortran_order");
  for (std::string_view sizes = value_of(file, text, "shape", '(', ')'); !sizes.empty();) {
    const std::string_view word = sizes.substr(0, sizes.find(','));
    const double size = parse_number(trim(word, "L")).value_or(-1);  // Python 2 wrote 3L
    TORCH_CHECK(size >= 0 && size < 0x1p53 && std::trunc(size) == size, file,
                ": the header's shape has the size ", excerpt(word));
    header.shape.push_back(static_cast<int64_t>(size));
    sizes.remove_prefix(std::min(word.size() + 1, sizes.size()));
  }
  return header;
}

// Leaves the stream at the data.
Header read_header(std::istream& stream, const std::filesystem::path& path) {
  const std::string file = path.string();
  std::string start(kMagic.size() + 2, ' ');
  read_exactly(stream, path, start.data(), start.size());
  TORCH_CHECK(start.starts_with(kMagic), file,
              start.starts_with("PK") ? ": is an .npz archive; unzip it" : ": is not an .npy file");
  const int version = static_cast<unsigned char>(start[kMagic.size()]);
  TORCH_CHECK(version >= 1 && version <= 3, file, ": has the unknown .npy version ", version);
  uint32_t header_bytes = 0;
  read_exactly(stream, path, &header_bytes, version == 1 ? 2 : 4);
  TORCH_CHECK(header_bytes <= kMaxNpyHeaderBytes, file, ": its header would take ", header_bytes,
              " bytes, and the limit is ", kMaxNpyHeaderBytes);
  std::string text(header_bytes, ' ');
  read_exactly(stream, path, text.data(), header_bytes);
  Header header = parse_header(file, text);

  const uint64_t available = std::filesystem::file_size(path) - stream.tellg();
  const size_t element_bytes = at::elementSize(header.dtype);
  uint64_t bytes = 0;
  const bool overflows = c10::safe_multiplies_u64(header.shape, &bytes) ||
                         c10::mul_overflows(bytes, element_bytes, &bytes);
  TORCH_CHECK(
      !overflows && bytes == available, file,
      overflows || bytes > available ? ": is truncated" : ": has more than one array's data",
      ": its header gives ", header.dtype, " of shape ", at::IntArrayRef(header.shape), ", but ",
      available, " bytes follow");
  return header;
}

// `fill` stores the bytes of an array with this header.
at::Tensor array_of(Header header, const std::function<void(char* data, int64_t bytes)>& fill) {
  if (header.is_fortran) {
    std::ranges::reverse(header.shape);
  }
  const at::Tensor tensor = at::empty(header.shape, at::TensorOptions(header.dtype));
  auto* data = static_cast<char*>(tensor.mutable_data_ptr());
  const int64_t element_bytes = tensor.element_size();
  const int64_t bytes = tensor.numel() * element_bytes;
  fill(data, bytes);
  for (int64_t i = 0; header.is_big_endian && i < bytes; i += element_bytes) {
    std::reverse(data + i, data + i + element_bytes);
  }
  std::vector<int64_t> axes(tensor.dim());
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
    axes[axis] = header.is_fortran ? tensor.dim() - 1 - axis : axis;
  }
  return tensor.permute(axes).contiguous();
}

}  // namespace

at::Tensor read_npy(const std::filesystem::path& path) {
  std::ifstream stream = open_for_reading(path, kMaxArrayGiB);
  return array_of(read_header(stream, path),
                  [&](char* data, int64_t bytes) { read_exactly(stream, path, data, bytes); });
}

std::vector<int64_t> read_npy_shape(const std::filesystem::path& path) {
  std::ifstream stream = open_for_reading(path, kMaxArrayGiB);
  return read_header(stream, path).shape;
}

at::Tensor read_npy_rows(const std::filesystem::path& path, int64_t first, int64_t count) {
  std::ifstream stream = open_for_reading(path, kMaxArrayGiB);
  Header header = read_header(stream, path);
  TORCH_CHECK(!header.shape.empty() && first >= 0 && count >= 0 && count <= header.shape[0] - first,
              path.string(), ": has shape ", at::IntArrayRef(header.shape), ", and so not ", count,
              " rows from row ", first);
  const int64_t rows = std::exchange(header.shape[0], count);
  const std::streamoff start = stream.tellg();
  return array_of(header, [&](char* data, int64_t bytes) {
    // In Fortran order, each entry of the other axes has a run of the rows to itself.
    const int64_t run = header.is_fortran && count < rows
                            ? count * static_cast<int64_t>(at::elementSize(header.dtype))
                            : bytes;
    for (int64_t done = 0; done < bytes; done += run) {
      stream.seekg(start + (done / run * rows + first) * (run / count));
      read_exactly(stream, path, data + done, run);
    }
  });
}

void write_npy(const std::filesystem::path& path, const at::Tensor& tensor) {
  constexpr size_t kAlignment = 64;
  TORCH_CHECK(tensor.defined() && tensor.layout() == at::kStrided && !tensor.is_meta(),
              path.string(), ": the tensor is undefined, sparse or on the Meta device");
  const auto* type = std::ranges::find(kNpyTypes, tensor.scalar_type(), &NpyType::dtype);
  TORCH_CHECK(type != kNpyTypes.end(), path.string(), ": NumPy has no dtype for ",
              tensor.scalar_type());
  std::string header = c10::str("{'descr': '", tensor.element_size() == 1 ? '|' : '<', type->name,
                                "', 'fortran_order': False, 'shape': (");
  for (const int64_t size : tensor.sizes()) {
    header += std::to_string(size) + ",";
  }
  header += "), }";
  const size_t lead = kMagic.size() + 4;
  header.append(kAlignment - 1 - (lead + header.size()) % kAlignment, ' ').push_back('\n');

  const at::Tensor plain = tensor.detach().cpu().resolve_neg().contiguous();
  replace_file(path, [&](std::ostream& stream) {
    stream << kMagic << '\1' << '\0' << static_cast<char>(header.size() % 256)
           << static_cast<char>(header.size() / 256) << header;
    stream.write(static_cast<const char*>(plain.const_data_ptr()),
                 static_cast<std::streamsize>(plain.nbytes()));
  });
}

}  // namespace offgrid::io
