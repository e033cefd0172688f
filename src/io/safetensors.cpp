// A file is an 8-byte length, a JSON header of that length, then the tensors' bytes without gaps.
#include "offgrid/io/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <limits>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include <ATen/ops/empty.h>
#include <c10/util/safe_numerics.h>
#include <nlohmann/json.hpp>

#include "io/files.h"
#include "io/safetensors_file.h"

namespace offgrid::io {
namespace {

using nlohmann::json;

static_assert(std::endian::native == std::endian::little, "the format is little-endian");

constexpr std::string_view kMetadataKey = "__metadata__";

struct NamedType {
  std::string_view name;
  at::ScalarType dtype;
};

constexpr auto kTypes = std::to_array<NamedType>({{"BOOL", at::kBool},
                                                  {"U8", at::kByte},
                                                  {"U16", at::kUInt16},
                                                  {"U32", at::kUInt32},
                                                  {"U64", at::kUInt64},
                                                  {"I8", at::kChar},
                                                  {"I16", at::kShort},
                                                  {"I32", at::kInt},
                                                  {"I64", at::kLong},
                                                  {"F16", at::kHalf},
                                                  {"BF16", at::kBFloat16},
                                                  {"F32", at::kFloat},
                                                  {"F64", at::kDouble},
                                                  {"C64", at::kComplexFloat},
                                                  {"F8_E4M3", at::kFloat8_e4m3fn},
                                                  {"F8_E4M3FNUZ", at::kFloat8_e4m3fnuz},
                                                  {"F8_E5M2", at::kFloat8_e5m2},
                                                  {"F8_E5M2FNUZ", at::kFloat8_e5m2fnuz},
                                                  {"F8_E8M0", at::kFloat8_e8m0fnu}});

// The bits in an element of a type that is narrower than a byte, and 0 for any other.
int packed_bits(std::string_view type_name) {
  if (type_name == "F6_E2M3" || type_name == "F6_E3M2") {
    return 6;
  }
  return type_name == "F4" ? 4 : 0;
}

// Why a file that starts so is not safetensors, or "" if its kind is unknown.
std::string other_format(std::string_view start) {
  if (start.starts_with("PK")) {
    return c10::str(
        "it is a zip archive, as torch.save (.pt, .pth, .bin, .ckpt) and numpy.savez write. ",
        kHowToExport);
  }
  if (start.starts_with('\x80') && start[1] >= 2 && start[1] <= 5) {
    return c10::str("it is a Python pickle, as older versions of torch.save wrote. ", kHowToExport);
  }
  return start.starts_with("version ")
             ? "it is a Git LFS pointer. Fetch the weights with git lfs pull"
             : "";
}

struct Entry {
  std::string name;
  at::ScalarType dtype;
  std::vector<int64_t> shape;
  int64_t begin;
  int64_t end;
};

std::vector<int64_t> read_counts(const std::string& where, const json& entry, const char* key) {
  const json& list = entry.at(key);
  const auto is_count = [](const json& value) {
    return value.is_number_unsigned() && value.get<int64_t>() >= 0;
  };
  TORCH_CHECK(list.is_array() && std::ranges::all_of(list, is_count), where, ": its ", key,
              " must be a list of non-negative integers");
  return list.get<std::vector<int64_t>>();
}

Entry read_entry(const std::string& file, const std::string& name, const json& entry) {
  const std::string where = file + ": tensor '" + name + "'";
  const auto type_name = entry.at("dtype").get<std::string>();
  const auto* type = std::ranges::find(kTypes, type_name, &NamedType::name);
  const bool is_packed = packed_bits(type_name) > 0;
  TORCH_CHECK(type != kTypes.end() || is_packed, where, " has the unsupported dtype ", type_name);
  const std::vector<int64_t> shape = read_counts(where, entry, "shape");
  const std::vector<int64_t> offsets = read_counts(where, entry, "data_offsets");
  TORCH_CHECK(offsets.size() == 2 && offsets[0] <= offsets[1], where,
              ": its data_offsets must be [begin, end], but are ", at::IntArrayRef(offsets));

  uint64_t elements = 0;
  uint64_t bits = 0;
  const uint64_t element_bits =
      is_packed ? packed_bits(type_name) : 8 * at::elementSize(type->dtype);
  const int64_t bytes = offsets[1] - offsets[0];
  const bool overflows = c10::safe_multiplies_u64(shape, &elements) ||
                         c10::mul_overflows(elements, element_bits, &bits);
  TORCH_CHECK(!overflows && bits % 8 == 0 && std::cmp_equal(bits / 8, bytes), where, " is ",
              type_name, " of shape ", at::IntArrayRef(shape), ", but has ", bytes, " bytes");
  return {.name = name,
          .dtype = is_packed ? at::kBits8 : type->dtype,
          .shape = is_packed ? std::vector{bytes} : shape,
          .begin = offsets[0],
          .end = offsets[1]};
}

// The entries in the order of their data.
std::vector<Entry> read_header(const std::string& file, const std::string& text,
                               std::map<std::string, std::string>& metadata) {
  std::vector<Entry> entries;
  try {
    const json header = json::parse(text);
    TORCH_CHECK(header.is_object(), file, ": the header is not a JSON object");
    for (const auto& [name, value] : header.items()) {
      if (name != kMetadataKey) {
        entries.push_back(read_entry(file, name, value));
      } else if (!value.is_null()) {
        value.get_to(metadata);
      }
    }
  } catch (const json::exception& error) {
    TORCH_CHECK(false, file, ": the header is malformed: ", error.what());
  }
  std::ranges::sort(entries, {},
                    [](const Entry& entry) { return std::tie(entry.begin, entry.end); });
  return entries;
}

void check_coverage(const std::string& file, const std::vector<Entry>& entries, int64_t available) {
  int64_t covered = 0;
  for (const Entry& entry : entries) {
    TORCH_CHECK(entry.begin == covered, file, ": tensor '", entry.name, "' starts at byte ",
                entry.begin, ", but the data before it ends at ", covered);
    covered = entry.end;
  }
  TORCH_CHECK(covered == available, file, covered > available ? ": is truncated" : ": is too long",
              ": its header describes ", covered, " bytes of data, but it holds ", available);
}

}  // namespace

TensorFile read_safetensors_file(const std::filesystem::path& path) {
  const std::string file = path.string();
  std::ifstream stream = open_for_reading(path, kMaxArrayGiB);
  const auto read = [&](void* data, uint64_t bytes) { read_exactly(stream, path, data, bytes); };

  uint64_t header_bytes = 0;
  read(&header_bytes, sizeof header_bytes);
  const uint64_t remaining = std::filesystem::file_size(path) - sizeof header_bytes;
  // A real header's length can begin with the same bytes as these formats.
  if (header_bytes > kMaxHeaderBytes || (header_bytes > remaining && stream.peek() != '{')) {
    const auto start = std::bit_cast<std::array<char, sizeof header_bytes>>(header_bytes);
    const std::string kind = other_format({start.data(), start.size()});
    TORCH_CHECK(kind.empty(), file, ": is not a safetensors file: ", kind);
  }
  TORCH_CHECK(header_bytes <= kMaxHeaderBytes, file,
              ": is not a safetensors file: its header would take ", header_bytes,
              " bytes, and the limit is ", kMaxHeaderBytes);
  TORCH_CHECK(header_bytes <= remaining, file, ": is truncated: its header takes ", header_bytes,
              " bytes, but only ", remaining, " follow");
  std::string text(header_bytes, ' ');
  read(text.data(), header_bytes);

  TensorFile result;
  const std::vector<Entry> entries = read_header(file, text, result.metadata);
  check_coverage(file, entries, static_cast<int64_t>(remaining - header_bytes));
  for (const Entry& entry : entries) {
    const at::Tensor tensor = at::empty(entry.shape, at::TensorOptions(entry.dtype));
    read(tensor.mutable_data_ptr(), tensor.nbytes());
    result.tensors.emplace(entry.name, tensor);
  }
  return result;
}

void write_safetensors(const std::filesystem::path& path, const TensorFile& file) {
  std::vector<std::pair<std::string, at::Tensor>> tensors(file.tensors.begin(), file.tensors.end());
  for (const auto& [name, tensor] : tensors) {
    TORCH_CHECK(name != kMetadataKey, path.string(), ": a tensor cannot be named ", name);
    TORCH_CHECK(tensor.defined() && tensor.layout() == at::kStrided && !tensor.is_meta(),
                path.string(), ": tensor '", name, "' is undefined, sparse or on the Meta device");
  }
  // The widest elements go first, so that every tensor is aligned for readers that map the file.
  std::ranges::stable_sort(tensors, std::greater(),
                           [](const auto& named) { return named.second.element_size(); });

  json header = json::object();
  if (!file.metadata.empty()) {
    header[kMetadataKey] = file.metadata;
  }
  uint64_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    const auto* type = std::ranges::find(kTypes, tensor.scalar_type(), &NamedType::dtype);
    TORCH_CHECK(type != kTypes.end(), path.string(), ": tensor '", name,
                "' has the unsupported dtype ", tensor.scalar_type());
    header[name] = {{"dtype", type->name},
                    {"shape", tensor.sizes().vec()},
                    {"data_offsets", {offset, offset + tensor.nbytes()}}};
    offset += tensor.nbytes();
  }
  std::string text;
  try {
    text = header.dump();
  } catch (const json::exception& error) {
    TORCH_CHECK(false, path.string(), ": names and metadata must be UTF-8: ", error.what());
  }
  const uint64_t header_bytes = (text.size() + 7) / 8 * 8;
  text.resize(header_bytes, ' ');

  replace_file(path, [&](std::ostream& stream) {
    const auto write = [&](const void* data, uint64_t bytes) {
      stream.write(static_cast<const char*>(data), static_cast<std::streamsize>(bytes));
    };
    write(&header_bytes, sizeof header_bytes);
    write(text.data(), header_bytes);
    for (const auto& [name, tensor] : tensors) {
      const at::Tensor plain = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous();
      write(plain.const_data_ptr(), plain.nbytes());
    }
  });
}

}  // namespace offgrid::io
