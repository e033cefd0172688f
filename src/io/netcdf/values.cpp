#include "io/netcdf/values.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <iomanip>
#include <limits>
#include <numeric>
#include <type_traits>

#include <c10/util/Exception.h>
#include <netcdf.h>

namespace offgrid::io {
namespace {

using Variable = NetcdfFile::Variable;
using Slab = NetcdfFile::Slab;
using Sizes = std::vector<size_t>;

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr size_t kSlabValues = size_t{1} << 20U;

size_t product(const Sizes& sizes) {
  return std::reduce(sizes.begin(), sizes.end(), size_t{1}, std::multiplies());
}

// Calls visit(fill) with a value of the C++ type: what the library puts where nothing was written.
template <class Visit>
void visit_type(int type, const Visit& visit) {
  switch (type) {
    case NC_BYTE:
      return visit(int8_t{NC_FILL_BYTE});
    case NC_UBYTE:
      return visit(uint8_t{NC_FILL_UBYTE});
    case NC_SHORT:
      return visit(int16_t{NC_FILL_SHORT});
    case NC_USHORT:
      return visit(uint16_t{NC_FILL_USHORT});
    case NC_INT:
      return visit(int32_t{NC_FILL_INT});
    case NC_UINT:
      return visit(uint32_t{NC_FILL_UINT});
    case NC_INT64:
      return visit(int64_t{NC_FILL_INT64});
    case NC_UINT64:
      return visit(uint64_t{NC_FILL_UINT64});
    case NC_FLOAT:
      return visit(NC_FILL_FLOAT);
    default:
      return visit(NC_FILL_DOUBLE);
  }
}

// From stored numbers to physical ones, by the CF conventions' sections 2.5.1 and 8.1.
class Unpacking {
 public:
  Unpacking(const NetcdfFile& file, const Variable& variable, double default_fill)
      : is_float32_(variable.type == NC_FLOAT) {
    const auto numbers = [&](const char* name) { return file.numbers(variable, name).values; };
    const auto number_or = [&](const char* name, double otherwise) {
      return numbers(name).empty() ? otherwise : numbers(name).front();
    };
    scale_ = number_or("scale_factor", 1);
    offset_ = number_or("add_offset", 0);
    const double bytes = file.type_bytes(variable.type);
    // The classic formats have no unsigned types, and mark such variables instead.
    const std::string is_unsigned = file.text(variable, "_Unsigned");
    wrap_ = is_unsigned == "true" || is_unsigned == "True" ? std::exp2(8 * bytes) : 0;
    // Bytes have no value to spare for a default.
    markers_ = numbers("missing_value");
    markers_.push_back(number_or("_FillValue", bytes > 1 ? default_fill : kNan));
    for (double& marker : markers_) {
      marker = as_stored(marker);
    }
  }

  void apply_valid_range(const NetcdfFile& file, const Variable& variable) {
    const bool is_packed =
        variable.type != NC_FLOAT && variable.type != NC_DOUBLE && (scale_ != 1 || offset_ != 0);
    const auto limit = [&](const NetcdfFile::Numbers& bounds, size_t i, bool is_upper) {
      double bound = bounds.values[i];
      // Bounds are meant to be packed too, but floating ones on packed integers are physical.
      if (is_packed && !bounds.is_integer) {
        bound = std::round((bound - offset_) / scale_);
        is_upper = is_upper == (scale_ > 0);
      } else {
        bound = as_stored(bound);
      }
      (is_upper ? highest_ : lowest_) = bound;
    };
    if (const auto range = file.numbers(variable, "valid_range"); !range.values.empty()) {
      TORCH_CHECK(range.values.size() == 2, file.name(), ": valid_range of '", variable.name,
                  "' must be two numbers");
      // The older mark of unsigned bytes.
      if (variable.type == NC_BYTE && range.is_integer && range.values[0] >= 0 &&
          range.values[1] > std::numeric_limits<int8_t>::max()) {
        wrap_ = 256;
        std::ranges::transform(markers_, markers_.begin(), [&](double x) { return as_stored(x); });
      }
      limit(range, 0, /*is_upper=*/false);
      limit(range, 1, /*is_upper=*/true);
    }
    for (const bool is_upper : {false, true}) {
      const auto bound = file.numbers(variable, is_upper ? "valid_max" : "valid_min");
      if (!bound.values.empty()) {
        limit(bound, 0, is_upper);
      }
    }
    TORCH_CHECK(!(lowest_ > highest_), file.name(), ": the valid range of '", variable.name,
                "' ends before it starts");
  }

  double operator()(double stored) const {
    stored += stored < 0 ? wrap_ : 0;
    bool is_missing = stored < lowest_ || stored > highest_;
    for (const double marker : markers_) {
      is_missing |= stored == marker;
    }
    return is_missing ? kNan : stored * scale_ + offset_;
  }

 private:
  // Writers often give a float variable double attributes.
  [[nodiscard]] double as_stored(double attribute) const {
    return is_float32_ ? static_cast<float>(attribute) : attribute + (attribute < 0 ? wrap_ : 0);
  }

  bool is_float32_;
  double scale_;
  double offset_;
  double wrap_;
  double lowest_ = -kInfinity;
  double highest_ = kInfinity;
  std::vector<double> markers_;
};

// As many whole units as fit in a slab, and at least one, gathered along the fastest axes first.
Sizes slab_shape(Sizes unit, const Sizes& shape) {
  std::ranges::transform(unit, shape, unit.begin(),
                         [](size_t a, size_t b) { return std::min(a, b); });
  for (size_t axis = unit.size(); axis-- > 0;) {
    unit[axis] =
        std::min(shape[axis], unit[axis] * std::max<size_t>(kSlabValues / product(unit), 1));
  }
  return unit;
}

// Cuts `whole` into parts of at most `shape`, in storage order.
template <class Visit>
void for_each_part(const Slab& whole, const Sizes& shape, const Visit& visit) {
  Slab part = whole;
  for (bool has_more = true; has_more;) {
    const auto end = [&](size_t axis) { return whole.start[axis] + whole.count[axis]; };
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      part.count[axis] = std::min(shape[axis], end(axis) - part.start[axis]);
    }
    visit(part);
    has_more = false;
    for (size_t axis = shape.size(); !has_more && axis-- > 0;) {
      part.start[axis] += shape[axis];
      has_more = part.start[axis] < end(axis);
      if (!has_more) {
        part.start[axis] = whole.start[axis];
      }
    }
  }
}

// Slabs follow the chunks, so that each is decompressed once. A chunk that is larger than a slab
// stays in the library's cache until all of it is read.
template <class Visit>
void for_each_slab(const NetcdfFile& file, const Variable& variable, const Slab& whole,
                   const Visit& visit) {
  const Sizes& shape = whole.count;
  const Sizes chunk = file.chunk_shape(variable);
  const Sizes ones(shape.size(), 1);
  if (!chunk.empty()) {
    file.set_chunk_cache(variable,
                         product(chunk) * static_cast<size_t>(file.type_bytes(variable.type)));
  }
  for_each_part(whole, slab_shape(chunk.empty() ? ones : chunk, shape), [&](const Slab& chunks) {
    for_each_part(chunks, slab_shape(ones, chunks.count), visit);
  });
  if (!chunk.empty()) {
    file.set_chunk_cache(variable, 0);
  }
}

// The least slab that holds all that is not dropped.
Slab kept_part(const Placement& placement) {
  const auto is_kept = [](int64_t offset) { return offset != kDropped; };
  Slab slab;
  for (const std::vector<int64_t>& offsets : placement) {
    const auto first = std::ranges::find_if(offsets, is_kept);
    slab.start.push_back(first - offsets.begin());
    slab.count.push_back(std::ranges::find_if(offsets.rbegin(), offsets.rend(), is_kept).base() -
                         first);
  }
  return slab;
}

template <class Stored, class Result>
void place(const Stored* stored, const Slab& slab, const Unpacking& unpack,
           const Placement& placement, Result* result) {
  Sizes row_shape(slab.count.size(), 1);
  const size_t length = row_shape.back() = slab.count.back();
  const int64_t* columns = placement.back().data() + slab.start.back();
  for_each_part(slab, row_shape, [&](const Slab& row) {
    int64_t offset = 0;
    bool is_kept = true;
    for (size_t axis = 0; axis + 1 < placement.size(); ++axis) {
      offset += placement[axis][row.start[axis]];
      is_kept &= placement[axis][row.start[axis]] != kDropped;
    }
    for (size_t i = 0; is_kept && i < length; ++i) {
      if (columns[i] != kDropped) {
        const auto value = static_cast<Result>(unpack(static_cast<double>(stored[i])));
        result[offset + columns[i]] = std::isfinite(value) ? value : static_cast<Result>(kNan);
      }
    }
    stored += length;
  });
}

template <class Result>
void read_values(const NetcdfFile& file, const Variable& variable, bool has_valid_range,
                 const Placement& placement, Result* result) {
  visit_type(variable.type, [&]<class Stored>(Stored fill) {
    Unpacking unpack(file, variable, static_cast<double>(fill));
    if (has_valid_range) {
      unpack.apply_valid_range(file, variable);
    }
    file.read_fill_value(variable, &fill);
    std::vector<Stored> stored;
    for_each_slab(file, variable, kept_part(placement), [&](const Slab& slab) {
      // In a file written with filling off, the library skips what was never written.
      stored.assign(product(slab.count), fill);
      file.read(variable, slab, stored.data());
      place(stored.data(), slab, unpack, placement, result);
    });
  });
}

// The most declared bytes for each byte of the file. Deflate cannot pass 1032, and the other
// compressors reach some tens of thousands. The rest is room for a file that is partly written.
double highest_ratio(const std::vector<unsigned>& filters) {
  constexpr unsigned kDeflate = 1;
  constexpr unsigned kShuffle = 2;
  constexpr unsigned kChecksum = 3;
  double ratio = 32;
  for (const unsigned filter : filters) {
    if (filter != kShuffle && filter != kChecksum) {
      ratio = std::max(ratio, filter == kDeflate ? 0x1p11 : 0x1p16);
    }
  }
  return ratio;
}

}  // namespace

void check_written(const NetcdfFile& file, const std::vector<Variable>& variables) {
  constexpr double kAlwaysRead = 0x1p24;  // values
  double values = 0;
  double fewest_bytes = 0;
  for (const Variable& variable : variables) {
    values += file.value_count(variable);
    fewest_bytes += file.value_count(variable) * file.type_bytes(variable.type) /
                    highest_ratio(file.filters(variable));
    TORCH_CHECK(values <= kAlwaysRead || fewest_bytes <= static_cast<double>(file.bytes()),
                file.name(), ": with '", variable.name, "' it declares ",
                c10::str(std::fixed, std::setprecision(0), values), " values, but it has only ",
                file.bytes(), " bytes, so most of them were never written");
  }
}

void read_field(const NetcdfFile& file, const Variable& variable, const Placement& placement,
                float* result) {
  read_values(file, variable, /*has_valid_range=*/true, placement, result);
}

std::vector<double> read_coordinate(const NetcdfFile& file, const Variable& variable) {
  check_written(file, {variable});
  std::vector<double> values(variable.dimensions.empty() ? 1 : file.shape(variable).front());
  Placement in_order{std::vector<int64_t>(values.size())};
  std::iota(in_order[0].begin(), in_order[0].end(), 0);
  // A coordinate has no missing values, so a range that excludes some is left from an earlier file.
  read_values(file, variable, /*has_valid_range=*/false, in_order, values.data());
  TORCH_CHECK(std::ranges::none_of(values, [](double value) { return std::isnan(value); }),
              file.name(), ": the coordinate '", variable.name, "' has missing values");
  return values;
}

bool has_value(const NetcdfFile& file, const Variable& scalar) {
  double value = 0;
  read_values(file, scalar, /*has_valid_range=*/false, {{0}}, &value);
  return !std::isnan(value);
}

std::vector<std::string> read_labels(const NetcdfFile& file, const Variable& variable) {
  check_written(file, {variable});
  return file.read_strings(variable);
}

}  // namespace offgrid::io
