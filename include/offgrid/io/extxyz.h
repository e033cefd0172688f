// Atomic structures in XYZ and extended XYZ files, as ASE reads and writes them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <ostream>
#include <string>
#include <string_view>
#include <vector>

#include <ATen/core/Tensor.h>

namespace offgrid::io {

/// One structure of N atoms. Real numbers are float64. What a frame lacks is undefined.
struct XyzFrame {
  at::Tensor z;       ///< int64 [N], from the column `Z`, or else from `species`
  at::Tensor pos;     ///< [N, 3]
  at::Tensor cell;    ///< [3, 3], a vector in each row. Without a `Lattice` it is zero
  at::Tensor pbc;     ///< bool [3]. By default, whether there is a `Lattice`
  at::Tensor energy;  ///< a scalar
  at::Tensor forces;  ///< [N, 3]
  at::Tensor stress;  ///< [3, 3]

  /// The comment line's other keys, with those that XyzKeys renames: int64, float64 or bool, and a
  /// scalar if there is one item. `stress` and `virial` are [3, 3].
  std::map<std::string, at::Tensor> info;
  std::map<std::string, std::string> text;  ///< those that are neither numbers nor booleans
  /// Likewise the other columns, as [N] or [N, count].
  std::map<std::string, at::Tensor> arrays;
  std::map<std::string, std::vector<std::string>> labels;  ///< those of type S, row by row
};

/// A name that is given must be in every frame. One that is left out is "energy", "forces" or
/// "stress" in the frames that have that.
struct XyzKeys {
  std::optional<std::string> energy = std::nullopt;  ///< a key of the comment line
  std::optional<std::string> forces = std::nullopt;  ///< a column of the atoms' lines
  std::optional<std::string> stress = std::nullopt;  ///< a key of the comment line
};

/// Every frame of a file of up to 16 GiB. A malformed frame is an error that names the line.
std::vector<XyzFrame> read_extxyz(const std::filesystem::path& path, const XyzKeys& keys = {});

/// Frames need only `z` and `pos`, and may be on any device. Columns are written with eight
/// decimals, and other numbers exactly. A failure leaves an earlier file at `path` whole.
void write_extxyz(const std::filesystem::path& path, const std::vector<XyzFrame>& frames);

/// One more frame of a trajectory.
void write_extxyz(std::ostream& stream, const XyzFrame& frame);

/// For atomic numbers from 0, which is "X", to 118.
std::string_view element_symbol(int64_t z);

/// The standard atomic weight in daltons, or the mass of a long-lived isotope. For atomic
/// numbers from 1 to 99.
double atomic_mass(int64_t z);

}  // namespace offgrid::io
