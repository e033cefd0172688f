#include "io/netcdf/file.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <iomanip>
#include <iterator>
#include <mutex>
#include <sstream>

#include <c10/util/Exception.h>
#include <netcdf.h>
#include <netcdf_filter.h>

#include "io/files.h"

namespace offgrid::io {
namespace {

using Name = std::array<char, NC_MAX_NAME + 1>;

double in_words(double bytes) { return 4 * std::ceil(bytes / 4); }

double text_bytes(std::string_view text) { return in_words(static_cast<double>(text.size())); }

}  // namespace

std::mutex& netcdf_mutex() {
  static std::mutex mutex;
  return mutex;
}

bool NetcdfFile::Variable::is_numeric() const { return type != NC_CHAR && type < NC_STRING; }

bool NetcdfFile::Variable::is_list_of_strings() const {
  return (type == NC_STRING && dimensions.size() == 1) ||
         (type == NC_CHAR && dimensions.size() == 2);
}

NetcdfFile::Handle::Handle() { netcdf_mutex().lock(); }

NetcdfFile::Handle::~Handle() {
  if (id >= 0) {
    nc_close(id);
  }
  netcdf_mutex().unlock();
}

NetcdfFile::NetcdfFile(const std::filesystem::path& path) : name_(path.string()) {
  open_for_reading(path, kMaxArrayGiB);
  // The library would take some relative names for addresses on the network.
  check(nc_open(std::filesystem::canonical(path).c_str(), NC_NOWRITE, &handle_.id));
  int count = 0;
  check(nc_inq_nvars(handle_.id, &count));
  for (int id = 0; id < count; ++id) {
    Name name{};
    nc_type type = NC_NAT;
    int rank = 0;
    check(nc_inq_var(handle_.id, id, name.data(), &type, &rank, nullptr, nullptr));
    variables_.push_back(
        {.id = id, .name = name.data(), .type = type, .dimensions = std::vector<int>(rank)});
    check(nc_inq_vardimid(handle_.id, id, variables_.back().dimensions.data()));
  }
  check(nc_inq_format(handle_.id, &format_));
  bytes_ = std::filesystem::file_size(path);
  // In the classic formats, the library reads zeros beyond the end of a file.
  if (!is_hdf5()) {
    const double needed = fewest_classic_bytes();
    TORCH_CHECK(static_cast<double>(bytes_) >= needed, name_, ": is truncated: it has ", bytes_,
                " bytes, and its header needs ",
                c10::str(std::fixed, std::setprecision(0), needed));
  }
}

bool NetcdfFile::is_hdf5() const {
  return format_ == NC_FORMAT_NETCDF4 || format_ == NC_FORMAT_NETCDF4_CLASSIC;
}

void NetcdfFile::check(int status) const {
  TORCH_CHECK(status == NC_NOERR, name_, ": ", nc_strerror(status));
}

NetcdfFile::Dimension NetcdfFile::dimension(int id) const {
  Name name{};
  size_t length = 0;
  check(nc_inq_dim(handle_.id, id, name.data(), &length));
  return {.name = name.data(), .length = static_cast<int64_t>(length)};
}

bool NetcdfFile::is_unlimited(int dimension) const {
  int count = 0;
  check(nc_inq_unlimdims(handle_.id, &count, nullptr));
  std::vector<int> unlimited(count);
  check(nc_inq_unlimdims(handle_.id, &count, unlimited.data()));
  return std::ranges::count(unlimited, dimension) > 0;
}

std::string NetcdfFile::global_text(const char* attribute) const {
  return text({.id = NC_GLOBAL, .name = "", .type = NC_NAT, .dimensions = {}}, attribute);
}

std::string NetcdfFile::text(const Variable& variable, const char* attribute) const {
  nc_type type = NC_NAT;
  size_t length = 0;
  if (nc_inq_att(handle_.id, variable.id, attribute, &type, &length) != NC_NOERR) {
    return "";
  }
  std::string value;
  if (type == NC_CHAR) {
    value.resize(length);
    check(nc_get_att_text(handle_.id, variable.id, attribute, value.data()));
    value.resize(std::strlen(value.c_str()));
  } else if (type == NC_STRING && length == 1) {
    char* stored = nullptr;
    check(nc_get_att_string(handle_.id, variable.id, attribute, &stored));
    value = stored != nullptr ? stored : "";
    nc_free_string(1, &stored);
  }
  return value;
}

NetcdfFile::Numbers NetcdfFile::numbers(const Variable& variable, const char* attribute) const {
  nc_type type = NC_NAT;
  size_t length = 0;
  if (nc_inq_att(handle_.id, variable.id, attribute, &type, &length) != NC_NOERR) {
    return {};
  }
  std::vector<double> values(length);
  if (nc_get_att_double(handle_.id, variable.id, attribute, values.data()) == NC_NOERR) {
    return {.values = values, .is_integer = type != NC_FLOAT && type != NC_DOUBLE};
  }
  // Some writers store every attribute as text.
  std::string written = text(variable, attribute);
  std::ranges::replace(written, ',', ' ');
  std::istringstream words(written);
  values.assign(std::istream_iterator<double>(words), {});
  TORCH_CHECK(words.eof() && !values.empty(), name_, ": ", attribute, " of '", variable.name,
              "' is not a number");
  return {.values = values};
}

std::vector<size_t> NetcdfFile::shape(const Variable& variable) const {
  std::vector<size_t> sizes(variable.dimensions.size());
  std::ranges::transform(variable.dimensions, sizes.begin(),
                         [&](int id) { return dimension(id).length; });
  return sizes;
}

double NetcdfFile::value_count(const Variable& variable) const {
  double count = 1;
  for (const size_t size : shape(variable)) {
    count *= static_cast<double>(size);
  }
  return count;
}

double NetcdfFile::type_bytes(int type) const {
  size_t bytes = 0;
  check(nc_inq_type(handle_.id, type, nullptr, &bytes));
  return static_cast<double>(bytes);
}

double NetcdfFile::attribute_bytes(int variable, double count_bytes) const {
  int count = 0;
  check(nc_inq_varnatts(handle_.id, variable, &count));
  double bytes = 4 + count_bytes;
  for (int i = 0; i < count; ++i) {
    Name name{};
    nc_type type = NC_NAT;
    size_t length = 0;
    check(nc_inq_attname(handle_.id, variable, i, name.data()));
    check(nc_inq_att(handle_.id, variable, name.data(), &type, &length));
    bytes += text_bytes(name.data()) + 4 + 2 * count_bytes +
             in_words(type_bytes(type) * static_cast<double>(length));
  }
  return bytes;
}

// The header, as the format lays it out, and the values without their padding.
double NetcdfFile::fewest_classic_bytes() const {
  const double count_bytes = format_ == NC_FORMAT_CDF5 ? 8 : 4;
  const double offset_bytes = format_ == NC_FORMAT_CLASSIC ? 4 : 8;
  int dimensions = 0;
  check(nc_inq_ndims(handle_.id, &dimensions));
  double bytes = 12 + 3 * count_bytes + attribute_bytes(NC_GLOBAL, count_bytes);
  for (int id = 0; id < dimensions; ++id) {
    bytes += text_bytes(dimension(id).name) + 2 * count_bytes;
  }
  for (const Variable& variable : variables_) {
    bytes += text_bytes(variable.name) + 4 + offset_bytes +
             count_bytes * static_cast<double>(3 + variable.dimensions.size()) +
             attribute_bytes(variable.id, count_bytes) +
             type_bytes(variable.type) * value_count(variable);
  }
  return bytes;
}

std::vector<size_t> NetcdfFile::chunk_shape(const Variable& variable) const {
  std::vector<size_t> sizes(variable.dimensions.size());
  int storage = NC_CONTIGUOUS;
  if (is_hdf5()) {
    check(nc_inq_var_chunking(handle_.id, variable.id, &storage, sizes.data()));
  }
  return storage == NC_CHUNKED ? sizes : std::vector<size_t>();
}

std::vector<unsigned> NetcdfFile::filters(const Variable& variable) const {
  if (!is_hdf5()) {
    return {};
  }
  size_t count = 0;
  check(nc_inq_var_filter_ids(handle_.id, variable.id, &count, nullptr));
  std::vector<unsigned> ids(count);
  check(nc_inq_var_filter_ids(handle_.id, variable.id, &count, ids.data()));
  return ids;
}

void NetcdfFile::set_chunk_cache(const Variable& variable, size_t bytes) const {
  check(nc_set_var_chunk_cache(handle_.id, variable.id, bytes, /*nelems=*/1, /*preemption=*/1));
}

void NetcdfFile::read_fill_value(const Variable& variable, void* value) const {
  nc_type type = NC_NAT;
  size_t length = 0;
  if (nc_inq_att(handle_.id, variable.id, "_FillValue", &type, &length) == NC_NOERR &&
      type == variable.type && length == 1) {
    check(nc_get_att(handle_.id, variable.id, "_FillValue", value));
  }
}

void NetcdfFile::read(const Variable& variable, const Slab& slab, void* values) const {
  const int status =
      nc_get_vara(handle_.id, variable.id, slab.start.data(), slab.count.data(), values);
  TORCH_CHECK(status == NC_NOERR, name_, ": '", variable.name,
              "' cannot be read: ", nc_strerror(status));
}

std::vector<std::string> NetcdfFile::read_strings(const Variable& variable) const {
  const std::vector<size_t> sizes = shape(variable);
  const Slab all{.start = std::vector<size_t>(sizes.size()), .count = sizes};
  std::vector<std::string> strings(sizes[0]);
  if (variable.type == NC_STRING) {
    std::vector<char*> stored(sizes[0]);
    read(variable, all, static_cast<void*>(stored.data()));
    std::ranges::transform(stored, strings.begin(),
                           [](const char* text) { return text != nullptr ? text : ""; });
    nc_free_string(stored.size(), stored.data());
    return strings;
  }
  std::string letters(sizes[0] * sizes[1], '\0');
  read(variable, all, letters.data());
  for (size_t i = 0; i < sizes[0]; ++i) {
    strings[i] = letters.substr(i * sizes[1], sizes[1]);
    strings[i].resize(std::strlen(strings[i].c_str()));
    strings[i].erase(strings[i].find_last_not_of(' ') + 1);
  }
  return strings;
}

}  // namespace offgrid::io
