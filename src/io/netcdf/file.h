// An open NetCDF file: netcdf-c's calls, with errors that name the file.
#pragma once

#include <cstdint>
#include <filesystem>
#include <mutex>
#include <string>
#include <vector>

namespace offgrid::io {

// netcdf-c is not thread-safe. A NetcdfFile holds this for as long as it lives.
std::mutex& netcdf_mutex();

class NetcdfFile {
 public:
  struct Dimension {
    std::string name;
    int64_t length;
  };
  struct Variable {
    int id;
    std::string name;
    int type;
    std::vector<int> dimensions;

    [[nodiscard]] bool is_numeric() const;
    // One string for each index of its first dimension.
    [[nodiscard]] bool is_list_of_strings() const;
  };
  struct Numbers {
    std::vector<double> values;
    bool is_integer = false;
  };
  // A hyperslab: a start and a count along each of a variable's dimensions.
  struct Slab {
    std::vector<size_t> start;
    std::vector<size_t> count;
  };

  explicit NetcdfFile(const std::filesystem::path& path);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] uintmax_t bytes() const { return bytes_; }
  [[nodiscard]] const std::vector<Variable>& variables() const { return variables_; }
  [[nodiscard]] Dimension dimension(int id) const;
  [[nodiscard]] bool is_unlimited(int dimension) const;

  // An attribute, or nothing if the variable lacks it.
  [[nodiscard]] std::string text(const Variable& variable, const char* attribute) const;
  [[nodiscard]] std::string global_text(const char* attribute) const;
  [[nodiscard]] Numbers numbers(const Variable& variable, const char* attribute) const;

  [[nodiscard]] std::vector<size_t> shape(const Variable& variable) const;
  // In floating point, which a header's sizes cannot overflow.
  [[nodiscard]] double value_count(const Variable& variable) const;
  [[nodiscard]] double type_bytes(int type) const;

  // Empty unless the variable is stored in chunks.
  [[nodiscard]] std::vector<size_t> chunk_shape(const Variable& variable) const;
  // The ids of the HDF5 filters that its chunks pass through.
  [[nodiscard]] std::vector<unsigned> filters(const Variable& variable) const;
  void set_chunk_cache(const Variable& variable, size_t bytes) const;

  // Both are in the variable's own type. Without a _FillValue, `value` stays as it is.
  void read_fill_value(const Variable& variable, void* value) const;
  void read(const Variable& variable, const Slab& slab, void* values) const;
  [[nodiscard]] std::vector<std::string> read_strings(const Variable& variable) const;

 private:
  // Closes the file, and lets the next one open.
  struct Handle {
    Handle();
    ~Handle();
    Handle(const Handle&) = delete;
    Handle& operator=(const Handle&) = delete;

    int id = -1;
  };

  void check(int status) const;
  [[nodiscard]] bool is_hdf5() const;
  [[nodiscard]] double attribute_bytes(int variable, double count_bytes) const;
  [[nodiscard]] double fewest_classic_bytes() const;

  std::string name_;
  Handle handle_;
  int format_ = 0;
  uintmax_t bytes_ = 0;
  std::vector<Variable> variables_;
};

}  // namespace offgrid::io
