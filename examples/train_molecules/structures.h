// Structures with their energies and forces: read from a folder, or generated.
#pragma once

#include <cstdint>
#include <filesystem>
#include <random>
#include <string>
#include <vector>

#include "offgrid/io/extxyz.h"

namespace offgrid::examples {

// S structures with N atoms in all. Real numbers are float64.
struct Structures {
  explicit Structures(const std::vector<io::XyzFrame>& frames);

  [[nodiscard]] int64_t size() const { return energy.size(0); }

  at::Tensor z;       // [N]
  at::Tensor pos;     // [N, 3]
  at::Tensor forces;  // [N, 3]
  at::Tensor indptr;  // [S + 1]
  at::Tensor energy;  // [S]
  at::Tensor cell;    // [S, 3, 3], or undefined if no structure is periodic
  at::Tensor pbc;     // [S, 3], likewise
};

// All files PREFIX*.xyz and PREFIX*.extxyz of the folder. Each frame must have both labels.
Structures read_structures(const std::filesystem::path& folder, const std::string& prefix,
                           const io::XyzKeys& keys, double cutoff);

// Throws what a potential would say of the frame's atoms, and names the frame.
void check_frame(const io::XyzFrame& frame, const std::string& where, double cutoff);

// Clusters of argon under the Lennard-Jones potential, in eV and angstroms.
Structures generate_clusters(int64_t count, std::mt19937_64& random);

}  // namespace offgrid::examples
