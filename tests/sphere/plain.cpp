#include "sphere/plain.h"

namespace offgrid::test::plain {

ops::Psi sparse_psi(const Tensor& dense) {
  const Tensor places = dense.flatten(2).nonzero().t().contiguous();
  const Tensor lengths = dense.flatten(2).ne(0).sum(2).flatten();
  return {.roff_idx = at::constant_pad_nd(lengths.masked_select(lengths > 0).cumsum(0), {1, 0}),
          .ker_idx = places[0].clone(),
          .row_idx = places[1].clone(),
          .col_idx = places[2].clone(),
          .val = dense.masked_select(dense != 0),
          .K = dense.size(0)};
}

ops::Psi random_psi(int64_t kernels, Shape fine, Shape coarse, double density) {
  const Tensor values = at::randint(-3, 4, {kernels, coarse[0], fine[0], fine[1]}, at::kLong);
  return sparse_psi(values * (at::rand(values.sizes()) < density));
}

ops::Psi on(const ops::Psi& psi, at::Device device) {
  return {.roff_idx = psi.roff_idx.to(device),
          .ker_idx = psi.ker_idx.to(device),
          .row_idx = psi.row_idx.to(device),
          .col_idx = psi.col_idx.to(device),
          .val = psi.val.to(device),
          .K = psi.K};
}

Tensor raw_contract(const Tensor& x, const ops::Psi& psi, Shape result, bool transposes) {
  return transposes
             ? ops::disco_contract_transpose(x, psi.roff_idx, psi.ker_idx, psi.row_idx, psi.col_idx,
                                             psi.val, psi.K, result[0], result[1])
             : ops::disco_contract(x, psi.roff_idx, psi.ker_idx, psi.row_idx, psi.col_idx, psi.val,
                                   psi.K, result[0], result[1]);
}

Tensor contract(const Tensor& x, const ops::Psi& psi, Shape result, bool transposes) {
  const Tensor source = x.to(at::kDouble);
  const Tensor target = transposes
                            ? source.new_zeros({x.size(0), x.size(1), result[0], result[1]})
                            : source.new_zeros({x.size(0), x.size(1), psi.K, result[0], result[1]});
  const Tensor& fine_planes = transposes ? target : source;
  const Tensor& coarse_planes = transposes ? source : target;
  auto fine = fine_planes.accessor<double, 4>();
  auto coarse = coarse_planes.accessor<double, 5>();
  const int64_t stride = fine.size(3) / coarse.size(4);
  for (int64_t e = 0; e < psi.val.numel(); ++e) {
    const auto k = psi.ker_idx[e].item<int64_t>();
    const auto j = psi.row_idx[e].item<int64_t>();
    const auto column = psi.col_idx[e].item<int64_t>();
    const auto value = psi.val[e].item<double>();
    for (int64_t plane = 0; plane < x.size(0) * x.size(1); ++plane) {
      for (int64_t p = 0; p < coarse.size(4); ++p) {
        double& cell = fine[plane / x.size(1)][plane % x.size(1)][column / fine.size(3)]
                           [(column + stride * p) % fine.size(3)];
        double& sum = coarse[plane / x.size(1)][plane % x.size(1)][k][j][p];
        (transposes ? cell : sum) += value * (transposes ? sum : cell);
      }
    }
  }
  return target;
}

Tensor layer(const Tensor& x, const Tensor& weight, const Tensor& bias, bool transposes,
             const std::function<Tensor(const Tensor&)>& contraction) {
  const int64_t groups = x.size(1) / weight.size(1);
  const Tensor weights = weight.unflatten(0, {groups, -1});
  const auto by_group = [&](const Tensor& planes) {
    return planes.unflatten(1, {groups, weight.size(1)});
  };
  const Tensor y =
      transposes
          ? contraction(at::einsum("gock,bgchw->bgokhw", {weights, by_group(x)}).flatten(1, 2))
          : at::einsum("gock,bgckhw->bgohw", {weights, by_group(contraction(x))}).flatten(1, 2);
  return bias.defined() ? y + bias.view({-1, 1, 1}) : y;
}

}  // namespace offgrid::test::plain
