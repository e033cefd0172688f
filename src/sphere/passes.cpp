#include "sphere/passes.h"

#include <algorithm>
#include <functional>

#include "sphere/channel_gemm.h"
#include "sphere/padding.h"

namespace offgrid::sphere {
namespace {

using at::Tensor;
using kernel::ceil_div;

// Whole samples, or some groups of one sample, or some parts of one group: always consecutive
// planes. A part is a target row when expanding, and a target channel when reducing.
struct Slab {
  Range samples;
  Range groups;
  Range parts;

  [[nodiscard]] Tensor of(const Tensor& field) const { return groups.of(samples.of(field, 0), 1); }

  // The start of `workspace`, as [samples, groups, rows, points].
  [[nodiscard]] Tensor in(const Tensor& workspace, int64_t rows, int64_t points) const {
    return workspace.as_strided({samples.count, groups.count, rows, points},
                                {groups.count * rows * points, rows * points, points, 1});
  }
};

// On the CPU a slab stays in the cache. On a GPU it must fill the card, and may be as large as the
// layer's input or output.
int64_t workspace_bytes(const Work& work, const Tensor& x, const Tensor& y) {
  return work.device.is_cpu()
             ? int64_t{16} << 20
             : std::max<int64_t>({int64_t{256} << 20, static_cast<int64_t>(x.nbytes()),
                                  static_cast<int64_t>(y.nbytes())});
}

// Calls body(slab, workspace). The workspace is flat, with `part_size` elements for each part.
// Beyond its end lie `spare_size` more for each part of one group.
void each_slab(const Work& work, const Tensor& x, const Tensor& y, int64_t parts, int64_t part_size,
               int64_t spare_size, const std::function<void(const Slab&, const Tensor&)>& body) {
  int64_t room =
      workspace_bytes(work, x, y) / static_cast<int64_t>(at::elementSize(work.dtype)) / part_size;
  // Even steps along one axis, which leave room for more along the next only if they cover it.
  const auto step_along = [&](int64_t size) {
    const int64_t step = ceil_div(size, ceil_div(size, std::max<int64_t>(room, 1)));
    room /= size;
    return step;
  };
  const int64_t part_step = step_along(parts);
  const int64_t group_step = step_along(x.size(1));
  const int64_t sample_step = step_along(x.size(0));
  const Tensor workspace = core::allocate(
      {part_step * (sample_step * group_step * part_size + spare_size)}, work.dtype, work.device);
  const auto range = [](int64_t first, int64_t step, int64_t size) {
    return Range{.first = first, .count = std::min(step, size - first)};
  };
  for (int64_t sample = 0; sample < x.size(0); sample += sample_step) {
    for (int64_t group = 0; group < x.size(1); group += group_step) {
      for (int64_t part = 0; part < parts; part += part_step) {
        const Slab slab{.samples = range(sample, sample_step, x.size(0)),
                        .groups = range(group, group_step, x.size(1)),
                        .parts = range(part, part_step, parts)};
        body(slab, workspace);
      }
    }
  }
}

// A slab of one sample and group can have its rows of zeros in place, in the spare workspace.
Tensor with_spare_rows(const Work& work, const Tensor& planes) {
  const int64_t rows = blas_rows(work, planes.size(2));
  if (rows == planes.size(2) || planes.size(0) * planes.size(1) > 1) {
    return planes;
  }
  const Tensor padded = planes.as_strided({1, 1, rows, planes.size(3)}, planes.strides());
  padded.slice(2, planes.size(2)).zero_();
  return padded;
}

// Expands x, and multiplies it into `y` if that is defined. If `grad_y` is, returns the weights'
// gradient.
Tensor expand_first(const Work& work, const Layer& layer, const Tensor& x, const Tensor& y,
                    const Tensor& bias, const Tensor& grad_y) {
  const Stage stage{.direction = layer.direction, .expands = true};
  const Shape target = layer.direction.target();
  const int64_t planes = x.size(2) * layer.direction.kernels();
  ChannelGemm gemm(work, layer.weights, 1);
  const Padding padding(work, target.columns);
  const int64_t ring = padding.pitch();
  const Tensor cells = stage_source(work, layer.direction, x);
  Tensor sums;
  each_slab(
      work, x, y.defined() ? y : grad_y, target.rows, planes * ring,
      (blas_rows(work, planes) - planes) * ring, [&](const Slab& slab, const Tensor& workspace) {
        const Tensor expanded = slab.in(workspace, planes, slab.parts.count * ring);
        run_stage(work, stage, slab.of(cells), expanded.unflatten(3, {-1, ring}),
                  {.first_row = slab.parts.first});
        const auto rows_of = [&](const Tensor& field) { return slab.parts.of(slab.of(field), 3); };
        if (y.defined()) {
          padding.fill(rows_of(y), [&](const Tensor& rows) {
            gemm.apply(slab.groups, {.first = 0, .count = y.size(2)},
                       with_spare_rows(work, expanded), rows,
                       bias.defined() ? slab.groups.of(bias, 0) : Tensor());
          });
        }
        if (grad_y.defined()) {
          const Tensor part = weight_gradient(work, expanded, padding.source(rows_of(grad_y)));
          if (!sums.defined() && slab.groups.count == x.size(1)) {
            sums = part;
          } else {
            sums = sums.defined() ? sums : part.new_zeros({x.size(1), planes, grad_y.size(2)});
            slab.groups.of(sums, 0).add_(part);
          }
        }
      });
  return sums.defined() ? sums.mT().unflatten(2, {x.size(2), -1}) : Tensor();
}

void gemm_first(const Work& work, const Layer& layer, const Tensor& x, const Tensor& y,
                const Tensor& bias) {
  const Stage stage{.direction = layer.direction, .expands = false};
  const int64_t kernels = layer.direction.kernels();
  ChannelGemm gemm(work, layer.weights.transpose(2, 3), 2);
  const Tensor cells = stage_source(work, layer.direction, x);
  each_slab(work, x, y, y.size(2), kernels * cells.size(3), /*spare_size=*/0,
            [&](const Slab& slab, const Tensor& workspace) {
              const Tensor product = slab.in(workspace, slab.parts.count * kernels, cells.size(3));
              gemm.apply(slab.groups, slab.parts.times(kernels), slab.of(cells), product);
              run_stage(work, stage, product, slab.parts.of(slab.of(y), 2),
                        {.bias = bias,
                         .first_channel = slab.groups.first * y.size(2) + slab.parts.first});
            });
}

// Rough times for one sample and group, in multiply-adds of the channel GEMM.
struct Costs {
  explicit Costs(const Layer& layer) {
    // What it costs to write a K-fold value and read it back.
    constexpr double kTraffic = 150;
    const Direction& direction = layer.direction;
    const auto real = [](int64_t count) { return static_cast<double>(count); };
    const double filtering = 2 * real(std::ssize(direction.filters->entries.places)) *
                             real(direction.geometry().coarse.columns);
    const double sources = real(layer.weights.size(2));
    const double targets = real(layer.weights.size(1));
    const double expanded = real(direction.kernels() * direction.target().points());
    const double product = real(direction.kernels() * direction.source().points());
    expand_first = sources * (filtering + expanded * (kTraffic + targets));
    // Reducing uses each fetched cell less often.
    gemm_first = targets * (1.5 * filtering + product * (kTraffic + sources));
    weight_gradient = sources * expanded * (kTraffic / 2 + targets);
  }

  [[nodiscard]] double least() const { return std::min(expand_first, gemm_first); }

  double expand_first;
  double gemm_first;
  double weight_gradient;  // given the expansion
};

}  // namespace

void run_layer(const Work& work, const Layer& layer, const Tensor& x, const Tensor& y,
               const Tensor& bias) {
  if (const Costs costs(layer); costs.expand_first <= costs.gemm_first) {
    expand_first(work, layer, x, y, bias, {});
  } else {
    gemm_first(work, layer, x, y, bias);
  }
}

Tensor run_gradients(const Work& work, const Layer& layer, const Tensor& x, const Tensor& grad_y,
                     const Tensor& grad_x) {
  const Layer adjoint = layer.adjoint();
  const Costs backward(adjoint);
  // One expansion of grad_y serves both gradients. Where that side is wide or fine, it is cheaper
  // to expand x again.
  const double shared = backward.expand_first + (grad_x.defined() ? backward.weight_gradient : 0);
  const double separate = Costs(layer).expand_first + (grad_x.defined() ? backward.least() : 0);
  if (x.defined() && shared <= separate) {
    return expand_first(work, adjoint, grad_y, grad_x, {}, x).transpose(1, 2);
  }
  if (grad_x.defined()) {
    run_layer(work, adjoint, grad_y, grad_x, {});
  }
  return x.defined() ? expand_first(work, layer, x, {}, {}, grad_y) : Tensor();
}

}  // namespace offgrid::sphere
