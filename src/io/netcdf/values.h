// A variable's values: read in slabs, unpacked, and with NaN for each missing one.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "io/netcdf/file.h"

namespace offgrid::io {

// For each of a variable's dimensions, what each index adds to a value's offset in the result.
using Placement = std::vector<std::vector<int64_t>>;

// In a Placement, for an index whose values are left out.
constexpr int64_t kDropped = -1;

// HDF5 stores nothing for values that were never written, so a tiny file can declare any number.
// This throws if there are many, and far more than the file's bytes could hold.
void check_written(const NetcdfFile& file, const std::vector<NetcdfFile::Variable>& variables);

// The variable must be numeric, and have values.
void read_field(const NetcdfFile& file, const NetcdfFile::Variable& variable,
                const Placement& placement, float* result);

// Whether a numeric scalar is not missing.
bool has_value(const NetcdfFile& file, const NetcdfFile::Variable& scalar);

// Both are for a variable with one entry for each index of a dimension, and the first also
// for a scalar. A missing number throws.
std::vector<double> read_coordinate(const NetcdfFile& file, const NetcdfFile::Variable& variable);
std::vector<std::string> read_labels(const NetcdfFile& file, const NetcdfFile::Variable& variable);

}  // namespace offgrid::io
