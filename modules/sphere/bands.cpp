#include "offgrid/nn/bands.h"

#include <vector>

namespace offgrid::nn {
namespace {

using at::Tensor;

struct BandTransform {
  const char* name;
  Tensor (*whole)(const Tensor&, const ops::HarmonicPlan&);
  int64_t own_axes;
  bool is_inverse;

  Tensor operator()(const Tensor& x, const ops::HarmonicPlan& plan,
                    const train::Domain& domain) const {
    if (!domain.is_split()) {
      return whole(x, plan);
    }
    const int64_t rows = is_inverse ? plan.degrees() : plan.grid().nlat();
    TORCH_CHECK(x.dim() >= own_axes && x.size(-2) == domain.share(rows).size(), name,
                ": this process has ", domain.share(rows).size(), " of the ", rows,
                is_inverse ? " degrees" : " latitudes", ", but its input has shape ", x.sizes());
    std::vector<int64_t> sizes = x.sizes().slice(0, x.dim() - own_axes).vec();
    const Tensor planes = x.unsqueeze(0).flatten(0, std::ssize(sizes));
    const Tensor y = domain.all_to_all(whole(domain.all_to_all(planes, -2, rows, 0), plan), 0,
                                       planes.size(0), -2);
    sizes.insert(sizes.end(), y.sizes().begin() + 1, y.sizes().end());
    return y.view(sizes);
  }
};

}  // namespace

Tensor quadrature_s2(const Tensor& x, const ops::SphereGrid& grid, bool normalize,
                     const train::Domain& domain) {
  if (!domain.is_split()) {
    return ops::quadrature_s2(x, grid, normalize);
  }
  const train::Share own = domain.share(grid.nlat());
  return domain.all_reduce(ops::quadrature_of_rows(x, grid, {own.begin, own.end}, normalize))
      .to(x.scalar_type());
}

Tensor sht(const Tensor& x, const ops::HarmonicPlan& plan, const train::Domain& domain) {
  return BandTransform{"sht", ops::sht, 2, false}(x, plan, domain);
}

Tensor inverse_sht(const Tensor& x, const ops::HarmonicPlan& plan, const train::Domain& domain) {
  return BandTransform{"inverse_sht", ops::inverse_sht, 2, true}(x, plan, domain);
}

Tensor vector_sht(const Tensor& x, const ops::HarmonicPlan& plan, const train::Domain& domain) {
  return BandTransform{"vector_sht", ops::vector_sht, 3, false}(x, plan, domain);
}

Tensor inverse_vector_sht(const Tensor& x, const ops::HarmonicPlan& plan,
                          const train::Domain& domain) {
  return BandTransform{"inverse_vector_sht", ops::inverse_vector_sht, 3, true}(x, plan, domain);
}

}  // namespace offgrid::nn
