#include "voxels/table.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <numeric>
#include <optional>
#include <tuple>

#include "core/checks.h"
#include "core/launch.h"
#include "core/op.h"
#include "voxels/key_kernels.h"

namespace offgrid::voxels {
namespace {

using at::Tensor;
using kernel::ForEach;

constexpr size_t kAxisNumbers = 4;

WindowAxes axes_of(at::IntArrayRef numbers) {
  WindowAxes window{};
  const size_t missing = kAxes - numbers.size() / kAxisNumbers;
  for (size_t a = 0; a < kAxes; ++a) {
    const auto number = [&](size_t i, int otherwise) {
      return a < missing ? otherwise : static_cast<int>(numbers[(a - missing) * kAxisNumbers + i]);
    };
    window.axes[a] = {.size = number(0, 1),
                      .stride = number(1, 1),
                      .padding = number(2, 0),
                      .dilation = number(3, 1)};
  }
  return window;
}

// Offsets far from the middle are the rarest, so they lead the sort key. Those at equal distances
// follow by their distance in raster order, which keeps opposite ones together.
void weigh_offsets(FindSources& search) {
  const WindowAxes& window = search.window;
  const auto distance = [&](int offset) {
    const int from_middle = std::abs(2 * offset + 1 - window.offsets());
    int steps = 0;
    for (int a = kAxes - 1; a >= 0; --a) {
      steps += std::abs(2 * (offset % window.axes[a].size) + 1 - window.axes[a].size);
      offset /= window.axes[a].size;
    }
    return std::pair(steps, -from_middle);
  };
  std::array<std::tuple<std::pair<int, int>, int>, kMaskBits> ranked;
  for (int j = 0; j < window.offsets(); ++j) {
    ranked.at(j) = {distance(j), j};
  }
  std::sort(ranked.begin(), ranked.begin() + window.offsets());
  for (int i = 0; i < window.offsets(); ++i) {
    search.key_bits[std::get<1>(ranked.at(i))] = 1U << i;
  }
}

SortedSites sorted_sites(std::string_view op, const Tensor& keys,
                         const std::optional<Tensor>& order, at::IntArrayRef grid) {
  core::keep_for_current_stream({keys, order.value_or(Tensor())});
  return {.keys = keys_of(keys),
          .order = order.has_value() ? order->const_data_ptr<int>() : nullptr,
          .count = static_cast<int>(keys.numel()),
          .grid = checked_grid(op, grid)};
}

std::tuple<Tensor, Tensor, Tensor> launch_table(
    const Tensor& target_keys, const std::optional<Tensor>& target_order,
    at::IntArrayRef target_grid, const Tensor& source_keys,
    const std::optional<Tensor>& source_order, at::IntArrayRef source_grid, at::IntArrayRef numbers,
    bool is_transposed, std::string_view op) {
  const WindowAxes window = axes_of(numbers);
  const int offsets = window.offsets();
  const at::Device device = target_keys.device();
  const SymInt slots = target_keys.sym_numel();
  core::Launch launch(op, device);
  const Tensor targets = core::allocate({slots}, at::kInt, device);
  const Tensor sources = core::allocate({offsets, slots}, at::kInt, device);
  const Tensor masks =
      core::allocate({core::ceil_div(slots, kGroupSlots), mask_words(offsets)}, at::kInt, device);
  if (!core::has_values(targets)) {
    return {targets, sources, masks};
  }
  // The CPU compacts each offset's rows, and so gains nothing from an order. On CUDA, slots are
  // sorted within stretches whose rows fit the L2 cache. Two stretches gain less than they lose.
  const int stretch_bits = targets.numel() <= 1 << 18 ? 18 : 17;
  const bool sorts = device.is_cuda() && offsets > 1 && offsets <= kMaskBits;
  const Tensor found = core::allocate({offsets, slots}, at::kInt, device);
  const Tensor target_masks = core::allocate({mask_words(offsets), slots}, at::kInt, device);
  const Tensor sort_keys = sorts ? core::allocate({2, slots}, at::kLong, device) : Tensor();
  const Tensor positions = sorts ? core::allocate({slots}, at::kInt, device) : Tensor();
  FindSources search{.targets = sorted_sites(op, target_keys, target_order, target_grid),
                     .sources = sorted_sites(op, source_keys, source_order, source_grid),
                     .window = window,
                     .is_transposed = is_transposed,
                     .stretch_bits = stretch_bits,
                     .found = core::output_as<int>(found),
                     .masks = core::output_as<uint32_t>(target_masks),
                     .sort_keys = core::output_as<uint64_t>(sort_keys)};
  const int count = search.targets.count;
  if (sorts) {
    weigh_offsets(search);
  }
  launch(ForEach<FindSources>{count, search, /*cost=*/int64_t{8} * offsets});
  if (sorts) {
    launch(SortKeysParams{
        .keys = search.sort_keys,
        .count = count,
        .bits = offsets + static_cast<int>(std::bit_width((count - 1U) >> stretch_bits)),
        .sorted = search.sort_keys + count,
        .order = core::output_as<int>(positions)});
  }
  launch(ForEach<FillTable>{count,
                            {.targets = search.targets,
                             .positions = core::output_as<int>(positions),
                             .found = search.found,
                             .target_masks = search.masks,
                             .offsets = offsets,
                             .target_rows = core::output_as<int>(targets),
                             .sources = core::output_as<int>(sources),
                             .masks = core::output_as<uint32_t>(masks)},
                            /*cost=*/offsets});
  return {targets, sources, masks};
}

Tensor launch_output_keys(const Tensor& keys, at::IntArrayRef input, at::IntArrayRef output,
                          at::IntArrayRef numbers, std::string_view op) {
  OutputKeys body{.input = checked_grid(op, input),
                  .output = checked_grid(op, output),
                  .window = axes_of(numbers)};
  int64_t places = 1;
  for (int a = 0; a < kAxes; ++a) {
    const WindowAxis& axis = body.window.axes[a];
    const int period = axis.stride / std::gcd(axis.stride, axis.dilation);
    body.candidates[a] = static_cast<int>(kernel::ceil_div<int64_t>(axis.size, period));
    places *= body.candidates[a];
  }
  if (core::has_values(keys)) {
    checked_rows(op, "pairs in a strided map", keys.numel() * places);
  }
  core::Launch launch(op, keys.device());
  Tensor candidates = core::allocate({keys.sym_numel() * places}, at::kLong, keys.device());
  if (core::has_values(keys)) {
    core::keep_for_current_stream(keys);
    body.input_keys = keys_of(keys);
    body.keys = core::output_as<uint64_t>(candidates);
    launch(ForEach<OutputKeys>{candidates.numel(), body, /*cost=*/32});
  }
  return candidates;
}

Table table_of(std::string_view op, const KeyedSites& targets, const KeyedSites& sources,
               const AxisWindows& window, bool is_transposed) {
  Table table;
  std::tie(table.targets, table.sources, table.masks) = core::below<launch_table>(
      targets.sorted.keys, core::if_defined(targets.sorted.order), targets.grid,
      sources.sorted.keys, core::if_defined(sources.sorted.order), sources.grid, window.numbers(),
      is_transposed, op);
  return table;
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  core::define<launch_table>(
      library,
      "_kernel_table(Tensor target_keys, Tensor? target_order, int[] target_grid, "
      "Tensor source_keys, Tensor? source_order, int[] source_grid, int[] window, "
      "bool is_transposed, str op) -> (Tensor, Tensor, Tensor)");
  core::define<launch_output_keys>(library,
                                   "_output_keys(Tensor keys, int[] input_grid, int[] output_grid, "
                                   "int[] window, str op) -> Tensor");
}

}  // namespace

AxisWindows::AxisWindows(std::string_view op, const ops::Window& window, size_t dims) {
  constexpr int64_t kLargest = 1 << 20;
  const std::array parts{std::pair("kernel_size", &window.kernel_size),
                         std::pair("stride", &window.stride), std::pair("padding", &window.padding),
                         std::pair("dilation", &window.dilation)};
  int64_t offsets = 1;
  for (size_t a = 0; a < dims; ++a) {
    for (const auto& [name, part] : parts) {
      const at::IntArrayRef values = part->values;
      TORCH_CHECK(values.size() == 1 || values.size() == dims, op, ": ", name, " must have 1 or ",
                  dims, " numbers, but is ", values);
      const int64_t value = values[values.size() == 1 ? 0 : a];
      const int64_t least = part == &window.padding ? 0 : 1;
      TORCH_CHECK(value >= least && value <= kLargest, op, ": ", name, " must be ", least,
                  " to 2^20, but is ", values);
      numbers_.push_back(value);
    }
    offsets *= numbers_[a * kAxisNumbers];
  }
  TORCH_CHECK(offsets <= kMaxOffsets, op, ": a kernel may have ", kMaxOffsets,
              " offsets, but kernel_size ", at::IntArrayRef(kernel_size()), " has ", offsets);
}

AxisWindows AxisWindows::centred(std::string_view op, const ops::PerAxis& kernel_size,
                                 const ops::PerAxis& dilation, size_t dims) {
  AxisWindows window(op, {.kernel_size = kernel_size, .dilation = dilation}, dims);
  for (size_t first = 0; first < window.numbers_.size(); first += kAxisNumbers) {
    const int64_t size = window.numbers_[first];
    TORCH_CHECK(size % 2 == 1, op, ": kernel_size must be odd, but is ",
                at::IntArrayRef(kernel_size.values));
    window.numbers_[first + 2] = size / 2 * window.numbers_[first + 3];
  }
  return window;
}

std::vector<int64_t> AxisWindows::kernel_size() const {
  std::vector<int64_t> sizes;
  for (size_t first = 0; first < numbers_.size(); first += kAxisNumbers) {
    sizes.push_back(numbers_[first]);
  }
  return sizes;
}

GridSizes AxisWindows::output_grid(std::string_view op, const GridSizes& input) const {
  const WindowAxes window = axes_of(numbers_);
  GridSizes output = input;
  for (size_t i = 1; i < input.size(); ++i) {
    const WindowAxis& axis = window.axes[kAxes + i - input.size()];
    const int64_t span = int64_t{axis.dilation} * (axis.size - 1) + 1;
    const int64_t padded = input[i] + 2 * int64_t{axis.padding};
    TORCH_CHECK(span <= padded, op, ": the window spans ", span, " cells of axis ", i - 1,
                ", which has only ", padded, " with its padding");
    output[i] = (padded - span) / axis.stride + 1;
  }
  return output;
}

TableView Table::view(const Tensor& source) const {
  core::keep_for_current_stream({targets, sources, masks});
  return {.targets = targets.const_data_ptr<int>(),
          .sources = sources.const_data_ptr<int>(),
          .masks = reinterpret_cast<const uint32_t*>(masks.const_data_ptr<int>()),
          .slots = static_cast<int>(targets.numel()),
          .offsets = static_cast<int>(sources.size(0)),
          .source_rows = static_cast<int>(source.size(0)),
          .is_mirrored = is_mirrored};
}

// If a site reads another through offset j, that one reads it through the opposite offset.
Tables submanifold_tables(std::string_view op, const KeyedSites& sites, const AxisWindows& window) {
  const Table table = table_of(op, sites, sites, window, /*is_transposed=*/false);
  Tables tables{.forward = table, .backward = table};
  tables.backward.is_mirrored = true;
  return tables;
}

Tables strided_tables(std::string_view op, const KeyedSites& input, const KeyedSites& output,
                      const AxisWindows& window) {
  return {.forward = table_of(op, output, input, window, /*is_transposed=*/false),
          .backward = table_of(op, input, output, window, /*is_transposed=*/true)};
}

KeyGroups strided_sites(std::string_view op, const KeyedSites& input, const AxisWindows& window) {
  const GridSizes output = window.output_grid(op, input.grid);
  return group_keys(
      op,
      core::below<launch_output_keys>(input.sorted.keys, input.grid, output, window.numbers(), op),
      output);
}

void check_features(std::string_view op, const Tensor& features, const Tables& tables) {
  core::check_floating(op, "features", features);
  core::check_shape(op, "features", features, {tables.backward.targets.sym_numel(), -1},
                    "[sites, channels]");
  core::check_same_device(op, "features", features, "the sites", tables.forward.targets);
}

}  // namespace offgrid::voxels
