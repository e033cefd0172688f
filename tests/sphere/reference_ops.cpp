// From the sphere's reference files to calls.
#include "sphere/reference_grids.h"

namespace offgrid::test {
namespace {

using Case = ReferenceCase;
using Outputs = ReferenceCase::Outputs;

ops::KernelShape kernel_shape(const Case& c) {
  const auto shape = c.arg<nlohmann::json>("kernel_shape");
  if (shape.is_number()) {
    return shape.get<int64_t>();
  }
  return shape.size() == 1 ? ops::KernelShape(shape[0].get<int64_t>())
                           : ops::KernelShape(shape[0], shape[1]);
}

Outputs psi(Case& c) {
  const bool transposes = c.arg<bool>("transpose");
  const ops::SphereGrid from = grid_of(c, "in");
  const ops::SphereGrid to = grid_of(c, "out");
  const ops::Psi sparse = ops::disco_psi(
      from, to, *ops::filter_basis(c.arg<std::string>("basis_type"), kernel_shape(c)),
      {.basis_norm_mode = c.arg<std::string>("basis_norm_mode"),
       .theta_cutoff = c.optional_arg<double>("theta_cutoff"),
       .transpose = transposes});
  const ops::SphereGrid& fine = transposes ? to : from;
  const Tensor dense =
      at::zeros({sparse.K, (transposes ? from : to).nlat(), fine.nlat(), fine.nlon()}, at::kDouble);
  dense.flatten(2).index_put_({sparse.ker_idx, sparse.row_idx, sparse.col_idx}, sparse.val);
  return {{"psi", dense}};
}

using RawContraction = Tensor (*)(const Tensor&, const Tensor&, const Tensor&, const Tensor&,
                                  const Tensor&, const Tensor&, int64_t, int64_t, int64_t);

template <RawContraction kOp>
Outputs contract(Case& c) {
  return {{"y", kOp(c.input("x"), c.input("roff_idx"), c.input("ker_idx"), c.input("row_idx"),
                    c.input("col_idx"), c.input("val"), c.arg<int64_t>("K"), c.arg<int64_t>("Ho"),
                    c.arg<int64_t>("Wo"))}};
}

template <class Module>
Outputs convolve(Case& c) {
  Module layer(nn::DiscreteContinuousConvS2Options(
                   c.arg<int64_t>("in_channels"), c.arg<int64_t>("out_channels"),
                   c.arg<nn::GridShape>("in_shape"), c.arg<nn::GridShape>("out_shape"),
                   kernel_shape(c))
                   .basis_type(c.arg<std::string>("basis_type"))
                   .basis_norm_mode(c.arg<std::string>("basis_norm_mode"))
                   .groups(c.arg<int64_t>("groups"))
                   .grid_in(latitudes_of(c, "grid_in"))
                   .grid_out(latitudes_of(c, "grid_out"))
                   .bias(c.arg<bool>("bias"))
                   .theta_cutoff(c.optional_arg<double>("theta_cutoff")));
  c.load(*layer);
  return {{"y", layer(c.input("x"))}};
}

Outputs nodes(Case& c) {
  const ops::SphereGrid rule(c.arg<int64_t>("nlat"), 1, latitudes_of(c, "grid"));
  return {{"theta", rule.colatitudes()}, {"weights", rule.weights()}};
}

Outputs resample(Case& c) {
  nn::ResampleS2 layer(nn::ResampleS2Options(c.arg<int64_t>("nlat_in"), c.arg<int64_t>("nlon_in"),
                                             c.arg<int64_t>("nlat_out"), c.arg<int64_t>("nlon_out"))
                           .grid_in(latitudes_of(c, "grid_in"))
                           .grid_out(latitudes_of(c, "grid_out"))
                           .mode(c.arg<std::string>("mode")));
  return {{"y", layer(c.input("x"))}};
}

Outputs quadrature(Case& c) {
  nn::QuadratureS2 layer(nn::QuadratureS2Options(c.arg<nn::GridShape>("img_shape"))
                             .grid(latitudes_of(c, "grid"))
                             .normalize(c.arg<bool>("normalize")));
  return {{"y", layer(c.input("x"))}};
}

}  // namespace

ReferenceFamily sphere_reference() {
  return {.main_output = "y",
          .ops = {{"disco_psi", psi},
                  {"disco_contract", contract<ops::disco_contract>},
                  {"disco_contract_transpose", contract<ops::disco_contract_transpose>},
                  {"disco_conv", convolve<nn::DiscreteContinuousConvS2>},
                  {"disco_conv_transpose", convolve<nn::DiscreteContinuousConvTransposeS2>},
                  {"s2_grid", nodes},
                  {"resample_s2", resample},
                  {"quadrature_s2", quadrature}}};
}

}  // namespace offgrid::test
