#include "offgrid/models/schnet.h"

#include <cmath>
#include <utility>

#include <ATen/ATen.h>

#include "offgrid/ops/scatter.h"
#include "offgrid/ops/segment.h"

#include "buffers.h"

namespace offgrid::models {

using at::Tensor;

SchNetImpl::SchNetImpl(SchNetConfig config_) : Potential("SchNet"), config(std::move(config_)) {
  SchNetImpl::reset();
}

void SchNetImpl::reset() {
  constexpr int64_t kRows = 100;
  TORCH_CHECK(config.hidden_channels > 1 && config.num_filters > 0 && config.num_interactions > 0 &&
                  config.num_gaussians > 1,
              "SchNet: hidden_channels and num_gaussians must be 2 or more, and num_filters and "
              "num_interactions 1 or more");
  TORCH_CHECK(config.cutoff > 0 && std::isfinite(config.cutoff),
              "SchNet: cutoff must be positive and finite, but is ", config.cutoff);
  TORCH_CHECK(config.readout == "add" || config.readout == "sum" || config.readout == "mean",
              "SchNet: readout must be add or mean, but is '", config.readout, "'");
  embedding = register_module(
      "embedding", torch::nn::Embedding(
                       torch::nn::EmbeddingOptions(kRows, config.hidden_channels).padding_idx(0)));
  distance_expansion_ = register_module(
      "distance_expansion", std::make_shared<Buffers>(Buffers::Named{
                                {"offset", at::linspace(0, config.cutoff, config.num_gaussians)}}));
  interactions = {};
  for (int64_t i = 0; i < config.num_interactions; ++i) {
    interactions.push_back(nn::SchNetInteraction(
        nn::SchNetLayerOptions{config.hidden_channels, config.num_filters, config.num_gaussians}));
  }
  register_module("interactions", interactions.list);
  lin1 =
      register_module("lin1", nn::dense_layer(config.hidden_channels, config.hidden_channels / 2));
  lin2 = register_module("lin2", nn::dense_layer(config.hidden_channels / 2, 1));
  if (config.atomref.defined()) {
    TORCH_CHECK(config.atomref.numel() == kRows, "SchNet: atomref must have ", kRows,
                " entries, but has shape ", config.atomref.sizes());
    atomref = register_module("atomref", torch::nn::Embedding(kRows, 1));
    atomref->weight.detach().copy_(config.atomref.detach().reshape({kRows, 1}));
    register_buffer("initial_atomref", atomref->weight.detach().clone());
  }
}

const Tensor& SchNetImpl::stored_cutoff() const { return (*distance_expansion_)[0]; }

Tensor SchNetImpl::energy_of(const Geometry& geometry) {
  const bool is_rough = geometry.lengths.is_cuda() && stored_cutoff().element_size() == 2;
  // The centres are made anew, since the stored ones may have been rounded to 16 bits.
  const nn::FilterInputs filters =
      nn::expand_lengths(geometry.lengths, config.num_gaussians, config.cutoff,
                         is_rough ? config.tabulates.value_or(true) : config.tabulates);
  const Tensor table =
      at::cat({embedding->weight.slice(0, 0, 1).detach(), embedding->weight.slice(0, 1)});
  Tensor h = ops::gather_groups(table, geometry.z, 0);
  for (size_t i = 0; i < interactions.size(); ++i) {
    h = h + interactions[i](h, geometry.plan, filters);
  }
  Tensor energies = lin2(nn::shifted_softplus(lin1(h))).to(geometry.lengths.scalar_type());
  if (config.std != 1 || config.mean != 0) {
    energies = energies * config.std + config.mean;
  }
  if (!atomref.is_empty()) {
    energies = energies + ops::gather_groups(atomref->weight, geometry.z, 0);
  }
  return config.readout == "mean" ? ops::segment_mean_csr(energies, geometry.indptr)
                                  : ops::segment_sum_csr(energies, geometry.indptr);
}

}  // namespace offgrid::models
