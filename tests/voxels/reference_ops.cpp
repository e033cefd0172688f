// Adapters from the voxel reference cases to the public API.
#include "offgrid/models/point_transformer.h"
#include "offgrid/models/pointnext.h"
#include "offgrid/models/spunet.h"
#include "offgrid/models/voxel_backbone.h"
#include "offgrid/nn/pointnext.h"
#include "offgrid/nn/serialized.h"

#include "support/reference_case.h"

namespace offgrid::test {
namespace {

using Case = ReferenceCase;
using Outputs = Case::Outputs;
using Numbers = std::vector<int64_t>;

int64_t number(const Case& c, const char* name) { return c.arg<int64_t>(name); }

ops::VoxelGrid grid_of(const Case& c) {
  return {c.arg<std::array<double, 3>>("vsize_xyz"),
          c.arg<std::array<double, 6>>("coors_range_xyz")};
}

ops::Sites sites_of(Case& c) {
  return {c.input("indices"), c.arg<Numbers>("spatial_shape"), number(c, "batch_size")};
}

ops::Window window_of(const Case& c) {
  const auto or_else = [&](const char* name, int64_t usual) {
    return c.optional_arg<Numbers>(name).value_or(Numbers{usual});
  };
  return {c.arg<Numbers>("kernel_size"), or_else("stride", 1), or_else("padding", 0),
          or_else("dilation", 1)};
}

Outputs outputs_of(const ops::SparseTensor& y) {
  return {{"y", y.features},
          {"indices", y.sites.indices()},
          {"spatial_shape", at::tensor(y.sites.spatial_shape())}};
}

template <class Layer>
Outputs convolution(Case& c, const ops::Sites& sites) {
  const ops::Window window = window_of(c);
  Layer layer(
      nn::SparseConvOptions(number(c, "in_channels"), number(c, "out_channels"), window.kernel_size)
          .stride(window.stride)
          .padding(window.padding)
          .dilation(window.dilation)
          .bias(c.arg<bool>("bias")));
  c.load(*layer);
  return outputs_of(layer->forward({c.input("x"), sites}));
}

ops::Serialization serialization_of(Case& c) {
  return ops::serialize(c.input("indices"), {.curves = c.arg<Names>("order"),
                                             .depth = c.optional_arg<int64_t>("depth")});
}

// `run` gives the results, to which the module's buffers are added.
Outputs with_module(Case& c, torch::nn::Module& module, const std::function<Outputs()>& run) {
  c.load(module);
  module.train(c.optional_arg<bool>("training").value_or(false));
  Outputs outputs = run();
  for (const auto& buffer : module.named_buffers()) {
    outputs[buffer.key()] = buffer.value();
  }
  return outputs;
}

template <class Network>
Outputs on_sites(Case& c, Network network) {
  c.load(*network);
  return {{"y", network(c.input("x"), c.input("indices"))}};
}

void add_voxelisers(ReferenceFamily& family) {
  family.ops["point_to_voxel"] = [](Case& c) -> Outputs {
    const ops::CappedVoxels v = ops::point_to_voxel(
        c.input("points"), c.input("counts"),
        {grid_of(c), number(c, "max_num_voxels"), number(c, "max_num_points_per_voxel")});
    return {{"voxels", v.voxels},
            {"indices", v.indices},
            {"num_points", v.num_points},
            {"voxel_id", v.voxel_id},
            {"y", v.mean()}};
  };
  family.ops["dynamic_voxelize"] = [](Case& c) -> Outputs {
    const Tensor points = c.input("points");
    const ops::Voxels v = ops::dynamic_voxelize(points, c.input("counts"), grid_of(c));
    const Tensor mean = ops::voxel_pool(points, v);
    return {{"indices", v.indices},
            {"voxel_id", v.voxel_id},
            {"mean", mean},
            {"y", ops::voxel_unpool(mean, v)}};
  };
  family.ops["voxel_grid_sample"] = [](Case& c) -> Outputs {
    const ops::SampledVoxels v = ops::voxel_grid_sample(
        c.input("xyz"), c.input("counts"), {c.arg<double>("grid_size"), number(c, "part")});
    return {{"indices", v.indices}, {"voxel_id", v.voxel_id}, {"pick", v.pick}};
  };
}

void add_sparse_layers(ReferenceFamily& family) {
  family.ops["subm_conv"] = [](Case& c) { return convolution<nn::SubMConv>(c, sites_of(c)); };
  family.ops["sparse_conv"] = [](Case& c) { return convolution<nn::SparseConv>(c, sites_of(c)); };
  family.ops["sparse_inverse_conv"] = [](Case& c) {
    return convolution<nn::SparseInverseConv>(c, sites_of(c).strided_map(window_of(c)).output());
  };
  family.ops["sparse_max_pool"] = [](Case& c) {
    const ops::Window window = window_of(c);
    nn::SparseMaxPool layer(nn::SparseMaxPoolOptions(window.kernel_size)
                                .stride(window.stride)
                                .padding(window.padding)
                                .dilation(window.dilation));
    return outputs_of(layer->forward({c.input("x"), sites_of(c)}));
  };
  family.ops["sparse_to_dense"] = [](Case& c) -> Outputs {
    return {
        {"y", ops::SparseTensor{c.input("x"), sites_of(c)}.dense(c.arg<bool>("channels_first"))}};
  };
  family.ops["spunet"] = [](Case& c) {
    return on_sites(
        c, models::SpUNet(models::SpUNetConfig{
               number(c, "in_channels"), number(c, "num_classes"), number(c, "base_channels"),
               c.arg<Numbers>("channels"), c.arg<Numbers>("layers")}));
  };
  family.ops["voxel_backbone_8x"] = [](Case& c) {
    models::VoxelBackbone8x network(models::VoxelBackbone8xConfig{
        number(c, "input_channels"), c.arg<std::array<int64_t, 3>>("grid_size")});
    c.load(*network);
    return outputs_of(network(c.input("x"), c.input("indices"), number(c, "batch_size")).encoded);
  };
}

void add_serialized_layers(ReferenceFamily& family) {
  family.ops["serialize"] = [](Case& c) -> Outputs {
    const ops::Serialization s = serialization_of(c);
    return {{"code", s.code}, {"order", s.order}, {"inverse", s.inverse}};
  };
  family.ops["patch_padding"] = [](Case& c) -> Outputs {
    const ops::PatchPadding p = ops::patch_padding(c.input("counts"), number(c, "patch_size"));
    return {{"pad", p.pad}, {"unpad", p.unpad}, {"cu_seqlens", p.cu_seqlens}};
  };
  family.ops["serialized_attention"] = [](Case& c) -> Outputs {
    nn::SerializedAttention layer(
        nn::SerializedAttentionOptions(number(c, "channels"), number(c, "num_heads"))
            .order_index(number(c, "order_index")));
    c.load(*layer);
    return {{"y", layer(c.input("x"),
                        ops::serialized_patches(serialization_of(c), number(c, "patch_size")))}};
  };
  family.ops["serialized_pooling"] = [](Case& c) -> Outputs {
    nn::SerializedPooling layer(
        nn::SerializedPoolingOptions(number(c, "in_channels"), number(c, "out_channels"))
            .reduce(c.arg<std::string>("reduce")));
    c.load(*layer);
    const ops::Clusters clusters =
        ops::serialized_clusters(c.input("indices"), serialization_of(c), number(c, "stride"));
    return {{"y", layer(c.input("x"), clusters)},
            {"indices", clusters.indices},
            {"xyz", ops::voxel_pool(c.input("xyz"), clusters)},
            {"cluster", clusters.voxel_id},
            {"code", clusters.serialization.code}};
  };
  family.ops["point_transformer_v3"] = [](Case& c) {
    const auto list = [&](const char* name) { return c.arg<Numbers>(name); };
    return on_sites(
        c, models::PointTransformerV3(models::PointTransformerV3Config{
               number(c, "in_channels"), c.arg<Names>("order"), list("stride"), list("enc_depths"),
               list("enc_channels"), list("enc_num_head"), list("enc_patch_size"),
               list("dec_depths"), list("dec_channels"), list("dec_num_head"),
               list("dec_patch_size"), c.arg<double>("mlp_ratio")}));
  };
}

void add_pointnext(ReferenceFamily& family) {
  family.ops["pointnext_set_abstraction"] = [](Case& c) {
    nn::PointNextSetAbstraction layer(nn::PointNextSetAbstractionOptions(number(c, "in_channels"),
                                                                         number(c, "out_channels"),
                                                                         c.arg<double>("radius"))
                                          .nsample(number(c, "nsample"))
                                          .stride(number(c, "stride"))
                                          .layers(number(c, "layers"))
                                          .use_res(c.arg<bool>("use_res")));
    return with_module(c, *layer, [&]() -> Outputs {
      const auto [centres, y] = layer(c.input("xyz"), c.input("x"));
      return {{"y", y}, {"new_xyz", centres}};
    });
  };
  family.ops["pointnext_inv_res_mlp"] = [](Case& c) {
    nn::InvResMlp layer(nn::InvResMlpOptions(number(c, "in_channels"), c.arg<double>("radius"))
                            .nsample(number(c, "nsample"))
                            .expansion(number(c, "expansion")));
    return with_module(c, *layer,
                       [&]() -> Outputs { return {{"y", layer(c.input("xyz"), c.input("x"))}}; });
  };
  family.ops["pointnext_feature_propagation"] = [](Case& c) {
    nn::PointNextFeaturePropagation layer(c.arg<Numbers>("mlp"));
    return with_module(c, *layer, [&]() -> Outputs {
      return {{"y", layer(c.input("new_xyz"), c.input("xyz"), c.input("skip"), c.input("x"))}};
    });
  };
  family.ops["pointnext_segmentation"] = [](Case& c) {
    models::PointNext network(models::PointNextConfig{
        number(c, "in_channels"), number(c, "num_classes"), number(c, "width"),
        c.arg<Numbers>("blocks"), c.arg<Numbers>("strides"), number(c, "sa_layers"),
        c.arg<bool>("sa_use_res"), c.arg<double>("radius"), c.arg<double>("radius_scaling"),
        number(c, "nsample"), number(c, "expansion"),
        c.optional_arg<std::string>("global_feat") == "max"});
    return with_module(c, *network,
                       [&]() -> Outputs { return {{"y", network(c.input("xyz"), c.input("x"))}}; });
  };
}

}  // namespace

ReferenceFamily voxels_reference() {
  ReferenceFamily family{.main_output = "y"};
  add_voxelisers(family);
  add_sparse_layers(family);
  add_serialized_layers(family);
  add_pointnext(family);
  return family;
}

}  // namespace offgrid::test
