// An open NetCDF file: netcdf-c's calls, with errors that name the file.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

namespace offgrid::io {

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
  };

  explicit NetcdfFile(const std::filesystem::path& path);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const std::vector<Variable>& variables() const { return variables_; }
  [[nodiscard]] Dimension dimension(int id) const;
  [[nodiscard]] bool is_unlimited(int dimension) const;

  // An attribute, or "" if the variable has no such text.
  [[nodiscard]] std::string text(const Variable& variable, const char* attribute) const;

  // Float64 values in the variable's shape, unpacked, with NaN for each missing one.
  [[nodiscard]] at::Tensor read(const Variable& variable) const;

 private:
  // Closes the file, and lets the next one open: netcdf-c is not thread-safe.
  struct Handle {
    Handle();
    ~Handle();
    Handle(const Handle&) = delete;
    Handle& operator=(const Handle&) = delete;

    int id = -1;
  };

  void check(int status) const;
  [[nodiscard]] std::vector<double> numbers(const Variable& variable, const char* attribute) const;
  [[nodiscard]] std::vector<int64_t> shape(const Variable& variable) const;
  [[nodiscard]] double type_bytes(int type) const;
  [[nodiscard]] double attribute_bytes(int variable, double count_bytes) const;
  [[nodiscard]] double fewest_classic_bytes(int format) const;

  std::string name_;
  Handle handle_;
  std::vector<Variable> variables_;
};

}  // namespace offgrid::io
