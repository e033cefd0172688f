#include "offgrid/ops/neighbor_list.h"

#include <cmath>
#include <vector>

#include <ATen/ATen.h>
#include <c10/core/InferenceMode.h>

#include "core/op.h"
#include "graph/adjacency.h"
#include "graph/periodic/atoms.h"
#include "graph/periodic/list_kernels.h"
#include "spatial/clouds.h"

namespace offgrid::graph {
namespace {

using at::Tensor;
using kernel::ForEach;

constexpr std::string_view kNeighborList = "neighbor_list";

// The atoms in their bins. It owns what its CellList points to.
class BinnedSystems {
 public:
  BinnedSystems(const Tensor& pos, const Tensor& cell, const Tensor& pbc, const Tensor& batch,
                int64_t systems, double cutoff)
      : device_(pos.device()) {
    const int64_t count = pos.size(0);
    const Tensor indptr = batch.defined() ? segment::indptr_of_sorted("neighbor_list: batch", batch,
                                                                      systems, at::kLong)
                                          : Tensor();
    auto* const lattices = take<spatial::Lattice>(systems);
    auto* const atoms = take<spatial::BinnedAtom>(count);
    auto* const sorted = take<spatial::SortedAtom>(count);
    const Tensor buckets = core::allocate({count}, at::kInt, device_);
    core::Launch launch(kNeighborList, device_);
    launch(ForEach<spatial::MakeLattice>{
        systems,
        {vec3_array(cell), static_cast<const bool*>(core::input_data(pbc)),
         core::index_view(indptr), count, cutoff, lattices},
        100});
    launch(ForEach<spatial::BinAtom>{count,
                                     {vec3_array(pos), core::index_view(batch), systems, cutoff,
                                      lattices, atoms, core::output_as<int>(buckets)},
                                     20});
    const segment::Grouping bins =
        segment::with_indptr({.op = kNeighborList,
                              .rows = count,
                              .groups = count + spatial::kSpareBuckets * systems,
                              .index = buckets});
    launch(ForEach<spatial::SortAtom>{count, {atoms, bins.order.const_data_ptr<int>(), sorted}, 4});
    cells = {vec3_array(pos), cutoff, lattices,
             atoms,           sorted, owned_.emplace_back(bins.indptr).const_data_ptr<int64_t>()};
  }

  spatial::CellList cells{};

 private:
  template <class T>
  T* take(int64_t count) {
    return core::output_as<T>(
        owned_.emplace_back(core::allocate({count, int64_t{sizeof(T)}}, at::kByte, device_)));
  }

  at::Device device_;
  std::vector<Tensor> owned_;
};

struct ListTables {
  Tensor edge_index;
  Tensor shifts;
  Tensor count;
  Tensor indptr;
  Tensor sources;
  Tensor targets;
  Tensor order;  // by source

  static ListTables allocate(const SymInt& atoms, const SymInt& edges, at::Device device) {
    const auto ints = [&] { return core::allocate({edges}, at::kInt, device); };
    return {core::allocate({2, edges}, at::kLong, device),
            core::allocate({edges, 3}, at::kInt, device),
            core::allocate({}, at::kLong, device),
            core::allocate({atoms + 1}, at::kLong, device),
            ints(),
            ints(),
            ints()};
  }
  static ListTables of(const std::vector<Tensor>& t) {
    return {t[0], t[1], t[2], t[3], t[4], t[5], t[6]};
  }
  [[nodiscard]] std::vector<Tensor> list() const {
    return {edge_index, shifts, count, indptr, sources, targets, order};
  }
};

void check_list_size(const SymInt& edges) {
  TORCH_CHECK(!core::known_above(edges, spatial::kMaxRows), kNeighborList, ": the list would have ",
              edges, " edges, and the limit is ", spatial::kMaxRows);
}

ListTables fill_list(const spatial::CellList& cells, int64_t atoms, at::Device device,
                     const core::OptionalSize& capacity, bool allows_overflow) {
  const Tensor degrees = core::allocate({atoms}, at::kLong, device);
  core::Launch(kNeighborList,
               device)(CountPairsParams{cells, atoms, core::output_as<int64_t>(degrees)});
  const Tensor ends = degrees.cumsum(0);
  int64_t edges = core::fixed(capacity.value_or(0));
  if (!capacity.has_value() && atoms > 0) {
    edges = ends[-1].item<int64_t>();
  }
  core::Launch launch(kNeighborList, device);  // after the wait, so that it throws for bad atoms
  check_list_size(edges);
  ListTables list = ListTables::allocate(atoms, edges, device);
  auto* const indptr = core::output_as<int64_t>(list.indptr);
  launch(ForEach<OffsetPairs>{atoms + 1,
                              {atoms, edges, allows_overflow, ends.const_data_ptr<int64_t>(),
                               indptr, core::output_as<int64_t>(list.count)}});
  launch(FillListParams{cells, atoms, edges, indptr, core::output_as<int>(list.targets),
                        core::output_as<int>(list.sources), core::output_as<int>(list.order),
                        core::output_as<int64_t>(list.edge_index),
                        core::output_as<int>(list.shifts)});
  return list;
}

std::vector<Tensor> find_pairs(const Tensor& pos, const std::optional<Tensor>& cell,
                               const std::optional<Tensor>& pbc, const std::optional<Tensor>& batch,
                               SymInt systems, double cutoff, core::OptionalSize capacity,
                               bool allows_overflow) {
  const Tensor cells = core::dense(cell);
  const Tensor flags = core::dense(pbc);
  const Tensor members = core::dense(batch);
  check_atoms(kNeighborList, pos, cells, members);
  TORCH_CHECK(cutoff > 0 && std::isfinite(cutoff), kNeighborList,
              ": cutoff must be positive and finite, but is ", cutoff);
  core::check_not_negative(kNeighborList, "batch_size", systems);
  core::check_not_negative(kNeighborList, "capacity", capacity.value_or(0));
  check_list_size(capacity.value_or(0));
  TORCH_CHECK(!cells.defined() || core::agree(cells.sym_size(0), systems), kNeighborList,
              ": batch_size is ", systems, ", but cell has shape ", cells.sym_sizes());
  TORCH_CHECK(members.defined() || core::agree(systems, 1), kNeighborList, ": ", systems,
              " systems need a batch");
  if (flags.defined()) {
    core::check_shape(kNeighborList, "pbc", flags, {systems, 3}, "[B, 3]");
    core::check_same_device(kNeighborList, "pbc", flags, "pos", pos);
    TORCH_CHECK(flags.scalar_type() == at::kBool, kNeighborList, ": pbc must be bool, but is ",
                flags.scalar_type());
  }
  if (pos.is_meta()) {
    TORCH_CHECK(capacity.has_value(), kNeighborList, ": capacity must be given for Meta tensors");
    return ListTables::allocate(pos.sym_size(0), *capacity, pos.device()).list();
  }
  const int64_t atoms = pos.size(0);
  TORCH_CHECK(systems <= (spatial::kMaxRows - atoms) / spatial::kSpareBuckets, kNeighborList, ": ",
              atoms, " atoms in ", systems, " systems are too many");
  TORCH_CHECK(systems > 0 || atoms == 0, kNeighborList, ": there are atoms, but no systems");
  const Tensor positions = pos.contiguous();
  const BinnedSystems binned(positions, cells, flags, members, core::fixed(systems), cutoff);
  return fill_list(binned.cells, atoms, pos.device(), capacity, allows_overflow).list();
}

SymInt count_systems(const Tensor& pos, const std::optional<Tensor>& cell,
                     const std::optional<Tensor>& batch, const core::OptionalSize& batch_size) {
  const Tensor cells = cell.value_or(Tensor());
  const Tensor members = batch.value_or(Tensor());
  check_atoms(kNeighborList, pos, cells, members);
  if (!batch_size.has_value() && !cells.defined() && members.defined()) {
    return core::read_size(kNeighborList, members, 1, "batch_size");
  }
  return batch_size.value_or(cells.defined() ? cells.sym_size(0) : SymInt(1));
}

ListTables list_tables(const Tensor& pos, double cutoff, const std::optional<Tensor>& cell,
                       const std::optional<Tensor>& pbc, const std::optional<Tensor>& batch,
                       const core::OptionalSize& capacity, const core::OptionalSize& batch_size,
                       bool allows_overflow) {
  const SymInt systems = count_systems(pos, cell, batch, batch_size);
  return ListTables::of(
      core::below<find_pairs>(pos, cell, pbc, batch, systems, cutoff, capacity, allows_overflow));
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<find_pairs>(library,
                           "_find_pairs(Tensor pos, Tensor? cell, Tensor? pbc, Tensor? batch, "
                           "SymInt systems, float cutoff, SymInt? capacity, bool allows_overflow) "
                           "-> Tensor[]");
  using Maybe = const std::optional<Tensor>&;
  constexpr std::string_view kSystems =
      "Tensor? cell=None, Tensor? pbc=None, Tensor? batch=None, SymInt? batch_size=None";
  core::define_composite(library,
                         c10::str("neighbor_list(Tensor pos, float cutoff, ", kSystems,
                                  ") -> (Tensor, Tensor, Tensor)"),
                         [](const Tensor& pos, double cutoff, Maybe cell, Maybe pbc, Maybe batch,
                            core::OptionalSize batch_size) {
                           const ListTables list =
                               list_tables(pos, cutoff, cell, pbc, batch, {}, batch_size, false);
                           return std::tuple(list.edge_index, list.shifts, list.count);
                         });
  // Only a plan tells spare edges from loops, so a capacity comes with one. Its tables share no
  // memory, as those of graph_plan.
  core::define_composite(
      library,
      c10::str("neighbor_list.plan(Tensor pos, float cutoff, SymInt capacity, ", kSystems,
               ") -> (Tensor, Tensor, Tensor, Tensor[])"),
      [](const Tensor& pos, double cutoff, SymInt capacity, Maybe cell, Maybe pbc, Maybe batch,
         core::OptionalSize batch_size) {
        const ListTables list =
            list_tables(pos, cutoff, cell, pbc, batch, capacity, batch_size, false);
        return std::tuple(
            list.edge_index, list.shifts, list.count,
            std::vector{list.targets, list.indptr, at::arange(capacity, list.order.options()),
                        list.sources, list.sources.clone(), list.indptr.clone(), list.order,
                        list.sources.clone()});
      });
}

}  // namespace
}  // namespace offgrid::graph

namespace offgrid::ops {

NeighborList neighbor_list(const at::Tensor& pos, double cutoff,
                           const std::optional<at::Tensor>& cell,
                           const std::optional<at::Tensor>& pbc,
                           const std::optional<at::Tensor>& batch,
                           const NeighborListOptions& options) {
  const c10::InferenceMode normal_tensors(false);  // which a later backward pass can save
  const int64_t systems = core::fixed(graph::count_systems(pos, cell, batch, options.batch_size));
  const graph::ListTables list = graph::list_tables(pos, cutoff, cell, pbc, batch, options.capacity,
                                                    systems, options.allow_overflow);
  const auto side = [&](const at::Tensor& index, const at::Tensor& order) {
    // By symmetry, the two sides have the same rows and the same neighbours in them.
    return graph::Incidence{.edges = {.op = graph::kNeighborList,
                                      .rows = index.sym_size(0),
                                      .groups = pos.sym_size(0),
                                      .index = index,
                                      .indptr = list.indptr,
                                      .order = order},
                            .neighbours = list.sources};
  };
  return {list.edge_index,
          list.shifts,
          list.count,
          GraphPlan(graph::Adjacency{
              .by_target = side(list.targets, {}),
              .by_source = side(list.sources, list.order),
              .spare_length = options.capacity.has_value() ? std::optional(cutoff) : std::nullopt}),
          cutoff,
          systems,
          cell.has_value() && cell->defined()};
}

}  // namespace offgrid::ops
