#include "io/netcdf_file.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <iomanip>
#include <limits>
#include <mutex>
#include <numeric>

#include <ATen/ops/empty.h>
#include <netcdf.h>

#include "io/files.h"

namespace offgrid::io {
namespace {

using Name = std::array<char, NC_MAX_NAME + 1>;

std::mutex& library_mutex() {
  static std::mutex mutex;
  return mutex;
}

// In floating point, which a header's sizes cannot overflow.
double product(const std::vector<int64_t>& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), 1.0,
                         [](double all, int64_t size) { return all * static_cast<double>(size); });
}

double in_words(double bytes) { return 4 * std::ceil(bytes / 4); }

double text_bytes(std::string_view text) { return in_words(static_cast<double>(text.size())); }

// What the library writes where a program wrote nothing. Bytes have no value to spare.
std::vector<double> default_fill(int type) {
  switch (type) {
    case NC_SHORT:
      return {NC_FILL_SHORT};
    case NC_USHORT:
      return {NC_FILL_USHORT};
    case NC_INT:
      return {NC_FILL_INT};
    case NC_UINT:
      return {NC_FILL_UINT};
    case NC_FLOAT:
    case NC_DOUBLE:
      return {NC_FILL_DOUBLE};
    default:
      return {};
  }
}

}  // namespace

NetcdfFile::Handle::Handle() { library_mutex().lock(); }

NetcdfFile::Handle::~Handle() {
  if (id >= 0) {
    nc_close(id);
  }
  library_mutex().unlock();
}

NetcdfFile::NetcdfFile(const std::filesystem::path& path) : name_(path.string()) {
  open_for_reading(path, kMostArrayGiB);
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
  // In the classic formats, the library reads zeros beyond the end of a file.
  int format = 0;
  check(nc_inq_format(handle_.id, &format));
  if (format != NC_FORMAT_NETCDF4 && format != NC_FORMAT_NETCDF4_CLASSIC) {
    const uintmax_t bytes = std::filesystem::file_size(path);
    const double needed = fewest_classic_bytes(format);
    TORCH_CHECK(static_cast<double>(bytes) >= needed, name_, ": is truncated: it has ", bytes,
                " bytes, and its header needs ",
                c10::str(std::fixed, std::setprecision(0), needed));
  }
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
  int unlimited = -1;
  check(nc_inq_unlimdim(handle_.id, &unlimited));
  return dimension == unlimited;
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

std::vector<double> NetcdfFile::numbers(const Variable& variable, const char* attribute) const {
  size_t length = 0;
  if (nc_inq_attlen(handle_.id, variable.id, attribute, &length) != NC_NOERR) {
    return {};
  }
  std::vector<double> values(length);
  TORCH_CHECK(nc_get_att_double(handle_.id, variable.id, attribute, values.data()) == NC_NOERR,
              name_, ": ", attribute, " of '", variable.name, "' is not a number");
  return values;
}

std::vector<int64_t> NetcdfFile::shape(const Variable& variable) const {
  std::vector<int64_t> sizes(variable.dimensions.size());
  std::ranges::transform(variable.dimensions, sizes.begin(),
                         [&](int id) { return dimension(id).length; });
  return sizes;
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
double NetcdfFile::fewest_classic_bytes(int format) const {
  const double count_bytes = format == NC_FORMAT_CDF5 ? 8 : 4;
  const double offset_bytes = format == NC_FORMAT_CLASSIC ? 4 : 8;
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
             type_bytes(variable.type) * product(shape(variable));
  }
  return bytes;
}

at::Tensor NetcdfFile::read(const Variable& variable) const {
  constexpr double kMostValues = 0x1p32;
  TORCH_CHECK(product(shape(variable)) <= kMostValues, name_, ": '", variable.name, "' has shape ",
              at::IntArrayRef(shape(variable)), ", and the limit is 2^32 values");
  const at::Tensor values = at::empty(shape(variable), at::kDouble);
  auto* data = values.mutable_data_ptr<double>();
  const int status = nc_get_var_double(handle_.id, variable.id, data);
  TORCH_CHECK(status == NC_NOERR, name_, ": '", variable.name,
              "' cannot be read: ", nc_strerror(status));

  std::vector<double> markers = numbers(variable, "_FillValue");
  markers = markers.empty() ? default_fill(variable.type) : markers;
  for (const double marker : numbers(variable, "missing_value")) {
    // Writers often give a float variable a double marker.
    markers.push_back(variable.type == NC_FLOAT ? static_cast<float>(marker) : marker);
  }
  const auto number_or = [&](const char* attribute, double otherwise) {
    const std::vector<double> given = numbers(variable, attribute);
    return given.empty() ? otherwise : given.front();
  };
  const double scale = number_or("scale_factor", 1);
  const double offset = number_or("add_offset", 0);
  // The classic formats have no unsigned types, and mark such variables instead.
  const double wrap =
      text(variable, "_Unsigned") == "true" ? std::exp2(8 * type_bytes(variable.type)) : 0;
  std::transform(data, data + values.numel(), data, [&](double stored) {
    return std::ranges::count(markers, stored) > 0
               ? std::numeric_limits<double>::quiet_NaN()
               : (stored + (stored < 0 ? wrap : 0)) * scale + offset;
  });
  return values;
}

}  // namespace offgrid::io
