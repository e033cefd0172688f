#include "offgrid/models/potential.h"

#include <atomic>
#include <cmath>

#include <ATen/ATen.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/hash.h>
#include <torch/csrc/autograd/autograd.h>

#include "offgrid/ops/indptr.h"
#include "offgrid/ops/scatter.h"
#include "offgrid/ops/segment.h"

namespace offgrid::models {
namespace {

using at::Tensor;

constexpr int64_t kElements = 100;
constexpr double kFloatRounding = 1e-6;

// Autograd cannot save a tensor that was made in inference mode.
Tensor recordable(const Tensor& tensor) {
  return tensor.defined() && tensor.is_inference() ? tensor.clone() : tensor;
}

void check_atoms(std::string_view model, const Atoms& atoms, const PotentialOptions& options) {
  TORCH_CHECK(atoms.z.defined() && atoms.pos.defined(), model, ": z and pos must be given");
  TORCH_CHECK(atoms.pos.dim() == 2 && atoms.pos.size(1) == 3 && atoms.pos.is_floating_point(),
              model, ": pos must be floating point, [N, 3], but is ", atoms.pos.scalar_type(), " ",
              atoms.pos.sizes());
  TORCH_CHECK((atoms.z.scalar_type() == at::kLong || atoms.z.scalar_type() == at::kInt) &&
                  atoms.z.dim() == 1 && atoms.z.size(0) == atoms.pos.size(0),
              model, ": z must be int32 or int64, [", atoms.pos.size(0), "], but is ",
              atoms.z.scalar_type(), " ", atoms.z.sizes());
  // On CUDA, the embedding reports such a number as a bad index.
  if (atoms.z.is_cpu() && atoms.z.numel() > 0) {
    const Tensor is_unknown = (atoms.z < 0) | (atoms.z >= kElements);
    const auto atom = is_unknown.to(at::kByte).argmax().item<int64_t>();
    TORCH_CHECK(!is_unknown[atom].item<bool>(), model, ": atom ", atom, " has the atomic number ",
                atoms.z[atom].item<int64_t>(), ", which is not from 0 to ", kElements - 1);
  }
  TORCH_CHECK(!options.stress || atoms.cell.defined(), model, ": stress needs a cell");
  TORCH_CHECK(!options.neighbors.has_value() || !options.capacity.has_value(), model,
              ": capacity is for a list that the model builds, but neighbors were given");
}

int64_t count_systems(const Atoms& atoms) {
  if (atoms.batch_size.has_value() || atoms.cell.defined()) {
    return atoms.batch_size.value_or(atoms.cell.defined() ? atoms.cell.size(0) : 0);
  }
  if (!atoms.batch.defined()) {
    return 1;
  }
  return atoms.batch.numel() > 0 ? atoms.batch.max().item<int64_t>() + 1 : 0;
}

}  // namespace

void Potential::check_stored_cutoff() {
  const Tensor& stored = stored_cutoff();
  const uint64_t state = c10::get_hash(stored.const_data_ptr(), stored._version(), cutoff());
  if (const std::atomic_ref checked(checked_); checked.load() != state) {
    const auto found = stored[-1].item<double>();
    // The weights may be in 16 bits, or have been.
    const auto exact = static_cast<float>(cutoff());
    TORCH_CHECK(std::abs(found - cutoff()) <= kFloatRounding * cutoff() ||
                    found == float{at::Half(exact)} || found == float{at::BFloat16(exact)},
                name_, ": the weights were made for the cutoff ", found, ", but the config has ",
                cutoff());
    checked.store(state);
  }
}

Potential::Geometry Potential::geometry_of(const Atoms& atoms, const PotentialOptions& options) {
  const int64_t systems = count_systems(atoms);
  const int64_t count = atoms.pos.size(0);
  const ops::NeighborList list =
      options.neighbors.has_value()
          ? *options.neighbors
          : ops::neighbor_list(atoms.pos, cutoff(), atoms.cell, atoms.pbc, atoms.batch,
                               {.capacity = options.capacity, .batch_size = systems});
  TORCH_CHECK(list.cutoff >= (1 - kFloatRounding) * cutoff(), name_,
              ": the neighbour list has the cutoff ", list.cutoff, ", but the model needs ",
              cutoff());
  TORCH_CHECK(list.has_cell == atoms.cell.defined(), name_, ": the neighbour list was built ",
              list.has_cell ? "with a cell, but the atoms have none"
                            : "without a cell, but the atoms have one");
  TORCH_CHECK(list.systems == systems, name_, ": the neighbour list was built for ", list.systems,
              " systems, but the atoms are ", systems, "; build it with their batch");
  const Tensor vectors =
      ops::edge_vectors(atoms.pos, list.plan, atoms.cell.defined() ? list.shifts : Tensor(),
                        atoms.cell, atoms.batch)
          .to(at::promote_types(stored_cutoff().scalar_type(), at::kFloat));
  return {.z = atoms.z,
          .indptr = atoms.batch.defined()
                        ? ops::index_to_indptr(atoms.batch, systems)
                        : at::arange(2, atoms.pos.options().dtype(at::kLong)) * count,
          .plan = list.plan,
          .vectors = vectors,
          .lengths = ops::edge_lengths(vectors, list.plan, count)};
}

Prediction Potential::forward(const Atoms& atoms, const PotentialOptions& options) {
  check_atoms(name_, atoms, options);
  const bool is_recorded = at::GradMode::is_enabled();
  const bool differentiates = options.forces || options.stress;
  const c10::InferenceMode normal_tensors(false);
  const at::AutoGradMode mode(is_recorded || differentiates);
  TORCH_CHECK(!stored_cutoff().is_inference(), name_,
              ": forces need autograd, so the model must be made and moved outside InferenceMode");
  check_stored_cutoff();
  Atoms saved{
      recordable(atoms.z), recordable(atoms.pos), recordable(atoms.batch), recordable(atoms.cell),
      atoms.pbc,           atoms.batch_size};
  if (differentiates) {
    // An alias keeps out any other path from the positions, such as a cell computed from them.
    saved.pos = saved.pos.requires_grad() ? saved.pos.alias() : saved.pos.detach().requires_grad_();
  }
  const Geometry geometry = geometry_of(saved, options);
  Prediction result{.energy = energy_of(geometry)};
  if (!differentiates) {
    return result;
  }
  const std::vector<Tensor> slopes = torch::autograd::grad(
      {result.energy}, {saved.pos, geometry.vectors}, {at::ones_like(result.energy)},
      /*retain_graph=*/is_recorded, /*create_graph=*/is_recorded);
  const at::AutoGradMode as_given(is_recorded);
  result.energy = is_recorded ? result.energy : result.energy.detach();
  const at::ScalarType dtype = geometry.vectors.scalar_type();
  if (options.forces) {
    result.forces = -slopes[0].to(dtype);
  }
  if (options.stress) {
    const Tensor by_atom = ops::scatter_sum(slopes[1].unsqueeze(2) * geometry.vectors.unsqueeze(1),
                                            geometry.plan.by_target(), 0);
    result.stress = ops::segment_sum_csr(by_atom, geometry.indptr) /
                    ops::cell_volumes(saved.cell).to(dtype).view({-1, 1, 1});
  }
  return result;
}

}  // namespace offgrid::models
