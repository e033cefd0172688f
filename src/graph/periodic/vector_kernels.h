// The vectors and lengths of edges, and the volumes of cells.
#pragma once

#include <cmath>
#include <cstdint>

#include "graph/edge_tables.h"
#include "spatial/cell.h"

namespace offgrid::graph {

// An item is an edge.
template <class T>
struct EdgeVector {
  EdgeEnds ends;
  spatial::Vec3Array positions;
  spatial::Vec3Array cells;  // null, and then so are the next two, or [systems, 3]
  kernel::IndexView shifts;
  kernel::IndexView batch;  // may be null
  int64_t systems;
  double spare_length;
  spatial::Xyz<T>* vectors;

  OFFGRID_KERNEL_FN void operator()(int64_t edge, const kernel::FaultSink& faults) const {
    spatial::Vec3 v{spare_length, 0, 0};
    if (edge < *ends.used) {
      const int64_t centre = ends.target(edge);
      spatial::Vec3 shifted{0, 0, 0};
      if (const int64_t system = batch ? batch[centre] : 0;
          cells.data != nullptr && !kernel::in_range(system, systems)) {
        faults.report({kernel::FaultKind::kIndexOutOfRange, centre, system, systems});
      } else if (cells.data != nullptr) {
        const spatial::Vec3 cell[3]{cells[3 * system], cells[3 * system + 1],
                                    cells[3 * system + 2]};
        const int shift[3]{static_cast<int>(shifts[3 * edge]),
                           static_cast<int>(shifts[3 * edge + 1]),
                           static_cast<int>(shifts[3 * edge + 2])};
        shifted = spatial::translation(cell, shift);
      }
      v = spatial::edge_vector(positions[centre], positions[ends.source(edge)], shifted);
    }
    vectors[edge] = {static_cast<T>(v.x), static_cast<T>(v.y), static_cast<T>(v.z)};
  }
};

// An item is an edge.
template <class T>
struct EdgeLength {
  EdgeEnds ends;
  spatial::Vec3Array vectors;
  T* lengths;

  OFFGRID_KERNEL_FN void operator()(int64_t edge, const kernel::FaultSink& faults) const {
    const auto length = static_cast<T>(spatial::length(vectors[edge]));
    if (length == 0 && edge < *ends.used) {
      faults.report(
          {kernel::FaultKind::kCoincidentAtoms, edge, ends.source(edge), ends.target(edge)});
    }
    lengths[edge] = length;
  }
};

// An item is a system.
template <class T>
struct CellVolume {
  spatial::Vec3Array cells;
  T* volumes;

  OFFGRID_KERNEL_FN void operator()(int64_t system, const kernel::FaultSink& faults) const {
    const spatial::Vec3 cell[3]{cells[3 * system], cells[3 * system + 1], cells[3 * system + 2]};
    if (!spatial::has_volume(cell)) {
      faults.report({kernel::FaultKind::kZeroVolume, system, 0, 0});
    }
    volumes[system] = static_cast<T>(std::abs(spatial::determinant(cell)));
  }
};

}  // namespace offgrid::graph
