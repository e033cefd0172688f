#include "voxels/plain.h"

#include <map>
#include <set>

#include <c10/util/accumulate.h>

namespace offgrid::test::plain {
namespace {

using Site = std::vector<int64_t>;

std::vector<Site> sites_of(const Tensor& indices) {
  const Tensor rows = indices.cpu().to(at::kLong).contiguous();
  std::vector<Site> sites;
  for (int64_t i = 0; i < rows.size(0); ++i) {
    const int64_t* row = rows.const_data_ptr<int64_t>() + i * rows.size(1);
    sites.emplace_back(row, row + rows.size(1));
  }
  return sites;
}

int64_t along(const ops::PerAxis& numbers, size_t axis) {
  return numbers.values[numbers.values.size() == 1 ? 0 : axis];
}

// What each offset adds to stride times a site.
std::vector<Site> shifts_of(const ops::Window& window, size_t dims) {
  std::vector<Site> shifts{{0}};
  for (size_t a = 0; a < dims; ++a) {
    std::vector<Site> longer;
    for (const Site& shift : shifts) {
      for (int64_t j = 0; j < along(window.kernel_size, a); ++j) {
        longer.emplace_back(shift).push_back(j * along(window.dilation, a) -
                                             along(window.padding, a));
      }
    }
    shifts = longer;
  }
  return shifts;
}

Tensor neighbours_of(const Tensor& inputs, const Tensor& outputs, const ops::Window& window) {
  std::map<Site, int64_t> rows;
  for (const Site& site : sites_of(inputs)) {
    rows.emplace(site, std::ssize(rows));
  }
  const std::vector<Site> shifts = shifts_of(window, inputs.size(1) - 1);
  const std::vector<Site> targets = sites_of(outputs);
  std::vector<int64_t> found;
  for (const Site& shift : shifts) {
    for (Site site : targets) {
      for (size_t i = 1; i < site.size(); ++i) {
        site[i] = site[i] * along(window.stride, i - 1) + shift[i];
      }
      const auto row = rows.find(site);
      found.push_back(row != rows.end() ? row->second : -1);
    }
  }
  return at::tensor(found).view({std::ssize(shifts), outputs.size(0)});
}

}  // namespace

Tensor random_sites(int64_t count, int64_t batch, const std::vector<int64_t>& shape) {
  Tensor keys = at::randperm(batch * c10::multiply_integers(shape), at::kLong).slice(0, 0, count);
  Tensors columns;
  for (size_t a = shape.size(); a-- > 0; keys = keys.floor_divide(shape[a])) {
    columns.push_back(keys % shape[a]);
  }
  columns.push_back(keys);
  return at::stack(columns, 1).flip(1).to(at::kInt);
}

SparseMap submanifold_map(const Tensor& indices, const ops::PerAxis& kernel_size,
                          const ops::PerAxis& dilation) {
  std::vector<int64_t> padding(indices.size(1) - 1);
  for (size_t a = 0; a < padding.size(); ++a) {
    padding[a] = along(kernel_size, a) / 2 * along(dilation, a);
  }
  return {indices,
          neighbours_of(indices, indices,
                        {.kernel_size = kernel_size, .padding = padding, .dilation = dilation})};
}

SparseMap strided_map(const Tensor& indices, const std::vector<int64_t>& shape,
                      const ops::Window& window) {
  std::set<Site> outputs;
  const std::vector<Site> shifts = shifts_of(window, shape.size());
  for (const Site& input : sites_of(indices)) {
    for (const Site& shift : shifts) {
      Site site{input[0]};
      for (size_t a = 0; a < shape.size(); ++a) {
        const int64_t scaled = input[a + 1] - shift[a + 1];
        const int64_t last = shape[a] + 2 * along(window.padding, a) -
                             along(window.dilation, a) * (along(window.kernel_size, a) - 1) - 1;
        if (scaled >= 0 && scaled <= last && scaled % along(window.stride, a) == 0) {
          site.push_back(scaled / along(window.stride, a));
        }
      }
      if (site.size() == input.size()) {
        outputs.insert(site);
      }
    }
  }
  Site flat;
  for (const Site& site : outputs) {
    flat.insert(flat.end(), site.begin(), site.end());
  }
  const Tensor sites = at::tensor(flat).view({std::ssize(outputs), indices.size(1)}).to(at::kInt);
  return {sites, neighbours_of(indices, sites, window)};
}

Tensor inverse_neighbours(const Tensor& neighbours, int64_t inputs) {
  const Tensor outputs = at::arange(neighbours.size(1), at::kLong).expand_as(neighbours);
  return at::full({neighbours.size(0), inputs + 1}, -1, at::kLong)
      .scatter_(1, neighbours + 1, outputs)
      .slice(1, 1);
}

Tensor sparse_conv(const Tensor& x, const Tensor& weight, const Tensor& bias,
                   const Tensor& neighbours) {
  const Tensor rows =
      at::constant_pad_nd(x, {0, 0, 1, 0}).index({neighbours.t().to(x.device()) + 1});
  return at::linear(rows.flatten(1), weight.flatten(1), bias);
}

Tensor sparse_max_pool(const Tensor& x, const Tensor& neighbours) {
  return std::get<0>(
      at::constant_pad_nd(x, {0, 0, 1, 0}, -kInf).index({neighbours.to(x.device()) + 1}).max(0));
}

}  // namespace offgrid::test::plain
