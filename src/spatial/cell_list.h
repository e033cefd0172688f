// A cell list for systems of atoms, periodic along any of their axes.
//
// Atoms are wrapped into the cell, and binned in fractional coordinates. A bin is at least a cutoff
// thick, unless the cell itself is thinner. A system of n atoms owns n + 3 buckets. If it has more
// bins than that, as along an open axis, its rows of bins are hashed. So neither empty space nor a
// distant atom costs anything, and the host need not know a system's extent.
//
// Everything is float64, whatever the input, so that float32 atoms far from their cell still get
// the right pairs.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/kernel/for_each.h"
#include "spatial/cell.h"

namespace offgrid::spatial {

constexpr int kSpareBuckets = 3;        // so that three bins in a row never share one
constexpr int kMaxCellsAway = 1 << 20;  // which bounds the rounding of a wrapped position
constexpr int kMaxImage = 511;          // along one axis
constexpr int kMaxImages = 1 << 22;

struct Lattice {
  Vec3 cell[3];        // an open axis has a unit vector, at right angles to the others
  Vec3 reciprocal[3];  // dot(position, reciprocal[a]) is the fractional coordinate
  bool is_periodic[3];
  bool is_valid;
  bool is_hashed;
  int bins[3];    // 0 for an open axis with bins without end
  int range[3];   // the bins to visit on either side
  double extent;  // the sum of the periodic vectors' lengths
  double margin;  // more than rounding can change a distance between wrapped atoms
  int first_bucket;
  int buckets;

  // The bucket of the bin (0, y, z), counted from the system's first.
  [[nodiscard]] OFFGRID_KERNEL_FN int row_start(int y, int z) const {
    if (!is_hashed) {
      return (z * bins[1] + y) * bins[0];
    }
    uint32_t hash = static_cast<uint32_t>(y) * 0x9e3779b1U + static_cast<uint32_t>(z) * 0x85ebca77U;
    hash = (hash ^ (hash >> 15U)) * 0xc2b2ae3dU;
    return static_cast<int>((uint64_t{hash} * static_cast<uint32_t>(buckets)) >> 32U);
  }
  [[nodiscard]] OFFGRID_KERNEL_FN int bucket(int start, int x) const {
    if (!is_hashed) {
      return first_bucket + start + x;
    }
    const int along = x % buckets;
    const uint32_t place = static_cast<uint32_t>(along < 0 ? along + buckets : along) + start;
    const auto size = static_cast<uint32_t>(buckets);
    return first_bucket + static_cast<int>(place < size ? place : place - size);
  }
};

// Tells apart the nine rows around a bin, which hashing may have mixed. Two rows that wrapping
// gives one tag are over a cutoff apart in any one image, so the distance tells those apart.
OFFGRID_KERNEL_FN int row_tag(int y, int z) {
  return static_cast<int>((static_cast<uint32_t>(y) % 4) + 4 * (static_cast<uint32_t>(z) % 4));
}

// An item is a system.
struct MakeLattice {
  // An open system of so few atoms is one bin.
  static constexpr int kFewAtoms = 64;

  Vec3Array cells;           // may be null
  const bool* pbc;           // may be null: every axis of a cell is then periodic
  kernel::IndexView indptr;  // may be null, for one system
  int64_t atoms;
  double cutoff;
  Lattice* lattices;

  OFFGRID_KERNEL_FN void operator()(int64_t system, const kernel::FaultSink& faults) const {
    Lattice lattice{};
    const int64_t begin = indptr ? kernel::clamp<int64_t>(indptr[system], 0, atoms) : 0;
    const int64_t end = indptr ? kernel::clamp(indptr[system + 1], begin, atoms) : atoms;
    lattice.first_bucket = static_cast<int>(begin + kSpareBuckets * system);
    lattice.buckets = static_cast<int>(end - begin + kSpareBuckets);
    for (int a = 0; a < 3; ++a) {
      lattice.is_periodic[a] = pbc != nullptr ? pbc[3 * system + a] : cells.data != nullptr;
      if (lattice.is_periodic[a] && cells.data != nullptr) {
        lattice.cell[a] = cells[3 * system + a];
        lattice.extent += length(lattice.cell[a]);
      }
    }
    // Wrapping from 2^20 cells away rounds by 2^-33 of the extent each time, and this is 32 times
    // that. The first term is for the bins and squares of a system without a cell.
    lattice.margin = 0x1p-20 * cutoff + 0x1p-28 * lattice.extent;
    complete_basis(lattice);
    if (!invert(lattice)) {
      faults.report({kernel::FaultKind::kSingularCell, system, 0, 0});
    } else if (!choose_bins(lattice, end - begin)) {
      faults.report({kernel::FaultKind::kThinCell, system, 0, kMaxImages});
    } else {
      lattice.is_valid = true;
    }
    lattices[system] = lattice;
  }

 private:
  static OFFGRID_KERNEL_FN void complete_basis(Lattice& lattice) {
    Vec3(&cell)[3] = lattice.cell;
    bool is_set[3]{lattice.is_periodic[0], lattice.is_periodic[1], lattice.is_periodic[2]};
    for (int a = 0; a < 3; ++a) {
      const int next = (a + 1) % 3;
      const int last = (a + 2) % 3;
      if (is_set[a]) {
        continue;
      }
      if (is_set[next] && is_set[last]) {
        cell[a] = unit(cross(cell[next], cell[last]));
      } else if (is_set[next] || is_set[last]) {
        const Vec3 known = unit(cell[is_set[next] ? next : last]);
        cell[a] = unit(cross(std::abs(known.z) < 0.9 ? Vec3{0, 0, 1} : Vec3{1, 0, 0}, known));
      } else {
        cell[a] = {1, 0, 0};
      }
      is_set[a] = true;
    }
  }

  static OFFGRID_KERNEL_FN bool invert(Lattice& lattice) {
    const Vec3(&cell)[3] = lattice.cell;
    const double volume = determinant(cell);
    for (int a = 0; a < 3; ++a) {
      lattice.reciprocal[a] = scaled(cross(cell[(a + 1) % 3], cell[(a + 2) % 3]), 1 / volume);
    }
    return has_volume(cell);
  }

  OFFGRID_KERNEL_FN bool choose_bins(Lattice& lattice, int64_t count) const {
    const double reach = cutoff + lattice.margin;
    double images = 1;
    double bins = 1;
    for (int a = 0; a < 3; ++a) {
      if (lattice.is_periodic[a]) {
        const double height = 1 / length(lattice.reciprocal[a]);
        const double range = std::ceil(reach / height);
        if (!(range <= kMaxImage)) {
          return false;
        }
        lattice.bins[a] = static_cast<int>(kernel::clamp(height / reach, 1.0, 0x1p20));
        lattice.range[a] = kernel::max(static_cast<int>(range), 1);
      } else {
        lattice.bins[a] = count <= kFewAtoms ? 1 : 0;
        lattice.range[a] = 1 - lattice.bins[a];
      }
      images *= 2 * lattice.range[a] + 1;
      bins *= lattice.bins[a];
    }
    lattice.is_hashed = bins == 0 || bins > lattice.buckets;
    return images <= kMaxImages;
  }
};

struct BinnedAtom {
  Vec3 wrapped;  // position - offset . cell, or NaN for an atom that is in no pair
  int offset[3];
  int bin[3];
  int system;
};

// An item is an atom.
struct BinAtom {
  Vec3Array positions;
  kernel::IndexView batch;  // may be null
  int64_t systems;
  double cutoff;
  const Lattice* lattices;
  BinnedAtom* atoms;
  int* buckets;

  OFFGRID_KERNEL_FN void operator()(int64_t i, const kernel::FaultSink& faults) const {
    BinnedAtom atom{{kernel::kNotANumber<double>, 0, 0}};
    atom.system = batch ? static_cast<int>(kernel::clamp<int64_t>(batch[i], 0, systems - 1)) : 0;
    const Lattice& lattice = lattices[atom.system];
    const Vec3 position = positions[i];
    buckets[i] = lattice.first_bucket;
    if (!position.is_finite()) {
      faults.report({kernel::FaultKind::kAtomNotFinite, i, 0, 0});
    } else if (lattice.is_valid && !place(atom, position, lattice)) {
      faults.report({kernel::FaultKind::kAtomFarFromCell, i, 0, kMaxCellsAway});
    } else if (lattice.is_valid) {
      buckets[i] = lattice.bucket(lattice.row_start(atom.bin[1], atom.bin[2]), atom.bin[0]);
    }
    atoms[i] = atom;
  }

 private:
  OFFGRID_KERNEL_FN bool place(BinnedAtom& atom, const Vec3& position,
                               const Lattice& lattice) const {
    for (int a = 0; a < 3; ++a) {
      const double fraction = dot(position, lattice.reciprocal[a]);
      // An open axis counts in lengths, which must not swamp the periodic axes' margin either.
      const double cells_away = lattice.is_periodic[a] ? fraction : fraction / lattice.extent;
      if (lattice.extent > 0 && !(std::abs(cells_away) <= kMaxCellsAway)) {
        return false;
      }
      if (lattice.is_periodic[a]) {
        atom.offset[a] = static_cast<int>(std::floor(fraction));
        atom.bin[a] = kernel::min(static_cast<int>((fraction - atom.offset[a]) * lattice.bins[a]),
                                  lattice.bins[a] - 1);
      } else if (lattice.bins[a] == 0) {
        atom.bin[a] = static_cast<int>(
            kernel::clamp(std::floor(fraction / (cutoff + lattice.margin)), -0x1p30, 0x1p30));
      }
    }
    const Vec3 away = translation(lattice.cell, atom.offset);
    atom.wrapped = {position.x - away.x, position.y - away.y, position.z - away.z};
    return true;
  }
};

// What a search reads of each candidate, in one sector.
struct alignas(32) SortedAtom {
  Vec3 wrapped;
  int tag;
  int row;
};

// An item is a place in the order of the buckets.
struct SortAtom {
  const BinnedAtom* atoms;
  const int* order;
  SortedAtom* sorted;

  OFFGRID_KERNEL_FN void operator()(int64_t place, const kernel::FaultSink& /*faults*/) const {
    const BinnedAtom& atom = atoms[order[place]];
    sorted[place] = {atom.wrapped, row_tag(atom.bin[1], atom.bin[2]), order[place]};
  }
};

struct CellList {
  // Of candidates, which become the bits of a mask without any branch.
  static constexpr int kChunk = 32;

  Vec3Array positions;
  double cutoff;
  const Lattice* lattices;
  const BinnedAtom* atoms;
  const SortedAtom* sorted;
  const int64_t* bucket_starts;

  // Calls visit(first, hits, image) for the neighbours of sorted[place]. Bit b of `hits` stands for
  // sorted[first + b kTeam], moved by image . cell. The members of a team share out the candidates.
  template <int kTeam = 1, class Visit>
  OFFGRID_KERNEL_FN void for_each_neighbour(int place, const Visit& visit, int member = 0) const {
    const BinnedAtom centre = atoms[sorted[place].row];
    if (!centre.wrapped.is_finite()) {
      return;
    }
    const Lattice& lattice = lattices[centre.system];
    const int last_x = centre.bin[0] + lattice.range[0];
    int image[3];
    for (int dz = -lattice.range[2]; dz <= lattice.range[2]; ++dz) {
      const int z = wrap(lattice, 2, centre.bin[2] + dz, image[2]);
      for (int dy = -lattice.range[1]; dy <= lattice.range[1]; ++dy) {
        const int y = wrap(lattice, 1, centre.bin[1] + dy, image[1]);
        const int row = lattice.row_start(y, z);
        for (int next = centre.bin[0] - lattice.range[0]; next <= last_x;) {
          // Bins of one image whose buckets follow each other are one run of atoms.
          const int x = wrap(lattice, 0, next, image[0]);
          const int bucket = lattice.bucket(row, x);
          int run = kernel::min(last_x - next + 1, lattice.first_bucket + lattice.buckets - bucket);
          run = lattice.is_periodic[0] ? kernel::min(run, lattice.bins[0] - x) : run;
          search_run<kTeam>(place, centre, lattice, image, row_tag(y, z),
                            static_cast<int>(bucket_starts[bucket]) + member,
                            static_cast<int>(bucket_starts[bucket + run]), visit);
          next += run;
        }
      }
    }
  }

  // The shift of the pair of these two rows, which refers to their positions as given.
  OFFGRID_KERNEL_FN void shift_of(int centre, int neighbour, const int (&image)[3],
                                  int (&shift)[3]) const {
    for (int a = 0; a < 3; ++a) {
      shift[a] = image[a] + atoms[centre].offset[a] - atoms[neighbour].offset[a];
    }
  }

 private:
  static OFFGRID_KERNEL_FN int wrap(const Lattice& lattice, int axis, int bin, int& image) {
    const int bins = lattice.bins[axis];
    if (!lattice.is_periodic[axis] || bins == 1) {
      image = lattice.is_periodic[axis] ? bin : 0;
      return bin - image;
    }
    image = (bin >= bins ? 1 : 0) - (bin < 0 ? 1 : 0);  // several bins have a range of one
    return bin - image * bins;
  }

  template <int kTeam, class Visit>
  OFFGRID_KERNEL_FN void search_run(int place, const BinnedAtom& centre, const Lattice& lattice,
                                    const int (&image)[3], int tag, int begin, int end,
                                    const Visit& visit) const {
    const Vec3 moved = translation(lattice.cell, image);
    const Vec3 from{centre.wrapped.x - moved.x, centre.wrapped.y - moved.y,
                    centre.wrapped.z - moved.z};
    const double inner = kernel::max(cutoff - lattice.margin, 0.0);
    const double outer = cutoff + lattice.margin;
    const bool is_home = image[0] == 0 && image[1] == 0 && image[2] == 0;
    for (int first = begin; first < end; first += kChunk * kTeam) {
      uint32_t hits = 0;
      uint32_t sure = 0;
      for (int bit = kernel::min(kChunk, kernel::ceil_div(end - first, kTeam)); bit-- > 0;) {
        const SortedAtom other = sorted[first + bit * kTeam];
        const Vec3 gap{other.wrapped.x - from.x, other.wrapped.y - from.y,
                       other.wrapped.z - from.z};
        const double square = dot(gap, gap);
        hits = 2 * hits + (static_cast<uint32_t>(square < outer * outer) &
                           static_cast<uint32_t>(other.tag == tag));
        sure = 2 * sure + static_cast<uint32_t>(square < inner * inner);
      }
      if (is_home && kernel::in_range(place - first, kChunk * kTeam) &&
          (place - first) % kTeam == 0) {
        hits &= ~(1U << static_cast<uint32_t>((place - first) / kTeam));
      }
      for (uint32_t unsure = hits & ~sure; unsure != 0; unsure &= unsure - 1) {
        const int bit = kernel::lowest_bit(unsure);
        if (!is_within(sorted[place].row, sorted[first + bit * kTeam].row, lattice, image)) {
          hits &= ~(1U << static_cast<uint32_t>(bit));
        }
      }
      visit(first, hits, image);
    }
  }

  // Near the cutoff the definition itself decides, and so alike for a pair and its reverse.
  [[nodiscard]] OFFGRID_KERNEL_FN bool is_within(int centre, int neighbour, const Lattice& lattice,
                                                 const int (&image)[3]) const {
    int shift[3];
    shift_of(centre, neighbour, image, shift);
    const Vec3 v =
        edge_vector(positions[centre], positions[neighbour], translation(lattice.cell, shift));
    return squared_length(v.x, v.y, v.z) < cutoff * cutoff;
  }
};

}  // namespace offgrid::spatial
