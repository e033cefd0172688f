#include "offgrid/models/potential.h"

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
  if (checked_->load() != state) {
    const auto found = stored[-1].item<double>();
    TORCH_CHECK(std::abs(found - cutoff()) <= (stored.element_size() == 2 ? 1e-2 : 1e-6) * cutoff(),
                name_, ": the weights were made for the cutoff ", found, ", but the config has ",
                cutoff());
    checked_->store(state);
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
  TORCH_CHECK(list.cutoff >= cutoff(), name_, ": the neighbour list has the cutoff ", list.cutoff,
              ", but the model needs ", cutoff());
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

Prediction Potential::forward(const Atoms& given, const PotentialOptions& options) {
  check_atoms(name_, given, options);
  const bool is_recorded = at::GradMode::is_enabled();
  const bool differentiates = options.forces || options.stress;
  const c10::InferenceMode normal_tensors(false);
  const at::AutoGradMode mode(is_recorded || differentiates);
  TORCH_CHECK(!stored_cutoff().is_inference(), name_,
              ": forces need autograd, so the model must be made and moved outside InferenceMode");
  check_stored_cutoff();
  Atoms atoms{
      recordable(given.z), recordable(given.pos), recordable(given.batch), recordable(given.cell),
      given.pbc,           given.batch_size};
  if (differentiates) {
    // An alias keeps out any other path from the positions, such as a cell computed from them.
    atoms.pos = atoms.pos.requires_grad() ? atoms.pos.alias() : atoms.pos.detach().requires_grad_();
  }
  const Geometry geometry = geometry_of(atoms, options);
  Prediction result{.energy = energy_of(geometry)};
  if (!differentiates) {
    return result;
  }
  const std::vector<Tensor> slopes = torch::autograd::grad(
      {result.energy}, {atoms.pos, geometry.vectors}, {at::ones_like(result.energy)},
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
                    ops::cell_volumes(atoms.cell).to(dtype).view({-1, 1, 1});
  }
  return result;
}

}  // namespace offgrid::models
