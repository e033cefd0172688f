#include "train_molecules/batches.h"

#include <algorithm>
#include <utility>
#include <vector>

#include <ATen/ATen.h>

#include "offgrid/ops/indptr.h"

namespace offgrid::examples {
namespace {

using at::Tensor;

// A few structures at a time, since the whole set's list need not fit in memory.
Tensor count_edges(const Structures& all, double cutoff) {
  constexpr int64_t kStep = 64;
  std::vector<Tensor> counts;
  for (int64_t first = 0; first < all.size(); first += kStep) {
    const int64_t end = std::min(first + kStep, all.size());
    const auto start = all.indptr[first].item<int64_t>();
    const Tensor indptr = all.indptr.slice(0, first, end + 1) - start;
    const auto part = [&](const Tensor& rows) {
      return rows.defined() ? rows.slice(0, first, end) : rows;
    };
    const ops::NeighborList list =
        ops::neighbor_list(all.pos.narrow(0, start, indptr[-1].item<int64_t>()), cutoff,
                           part(all.cell), part(all.pbc), ops::expand_indptr(indptr));
    counts.push_back(list.plan.by_target().indptr().index_select(0, indptr).diff());
  }
  return at::cat(counts);
}

BatchSize size_in(const Tensor& pair) { return {pair[0].item<int64_t>(), pair[1].item<int64_t>()}; }

}  // namespace

StructureBatches::StructureBatches(Structures structures, double cutoff, at::Device device)
    : all_(std::move(structures)),
      cutoff_(cutoff),
      sizes_(at::stack({all_.indptr.diff(), count_edges(all_, cutoff)}, 1)),
      largest_(std::get<0>(sizes_.sort(0, /*descending=*/true)).cumsum(0)) {
  all_.forces = all_.forces.to(at::kFloat);
  for (Tensor* tensor :
       {&all_.z, &all_.pos, &all_.forces, &all_.indptr, &all_.energy, &all_.cell, &all_.pbc}) {
    *tensor = tensor->defined() ? tensor->to(device) : *tensor;
  }
}

BatchSize StructureBatches::exact_size(const Tensor& members) const {
  return size_in(sizes_.index_select(0, members).sum(0));
}

BatchSize StructureBatches::largest_size(int64_t count) const {
  return size_in(largest_[std::min(count, all_.size()) - 1]);
}

bool StructureBatches::pads_well(int64_t count) const {
  const int64_t members = std::min(count, all_.size());
  return (2 * all_.size() * largest_[members - 1] <= 3 * members * largest_[-1]).all().item<bool>();
}

StructureBatch StructureBatches::join(const Tensor& members, BatchSize size) const {
  const Tensor chosen = members.to(all_.z.device());
  const int64_t count = chosen.numel();
  const Tensor starts = all_.indptr.index_select(0, chosen);
  const Tensor counts = all_.indptr.index_select(0, chosen + 1) - starts;
  const Tensor ends = counts.cumsum(0);
  const Tensor slots = at::arange(size.atoms, chosen.options());
  const Tensor batch = at::searchsorted(ends, slots, /*out_int32=*/false, /*right=*/true);
  const Tensor is_real = batch < count;
  const Tensor owners = batch.clamp_max(count - 1);
  const Tensor rows = (slots + (starts + counts - ends).index_select(0, owners)) * is_real;
  const auto with_spare_system = [&](const Tensor& values) {
    if (!values.defined()) {
      return values;
    }
    const Tensor own = values.index_select(0, chosen);
    return at::cat({own, at::zeros_like(own.slice(0, 0, 1))});
  };
  return {.atoms = {.z = all_.z.index_select(0, rows),
                    .pos = at::where(is_real.unsqueeze(1), all_.pos.index_select(0, rows),
                                     slots.unsqueeze(1).to(at::kDouble) * cutoff_),
                    .batch = batch,
                    .cell = with_spare_system(all_.cell),
                    .pbc = with_spare_system(all_.pbc),
                    .batch_size = count + 1},
          .capacity = size.edges,
          .energy = all_.energy.index_select(0, chosen),
          .forces = all_.forces.index_select(0, rows),
          .counts = counts,
          .shares = is_real / counts.index_select(0, owners)};
}

}  // namespace offgrid::examples
