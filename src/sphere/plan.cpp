#include <algorithm>
#include <bit>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <tuple>

#include "offgrid/ops/disco.h"

#include "sphere/filters.h"
#include "sphere/grid.h"

namespace offgrid::ops {

using sphere::Filters;

DiscoPlan::DiscoPlan(const Psi& psi, Shape fine, Shape coarse)
    : filters_(std::make_shared<const Filters>(
          sphere::entries_of("DiscoPlan", psi,
                             {.kernels = psi.K,
                              .fine = {.rows = fine[0], .columns = fine[1]},
                              .coarse = {.rows = coarse[0], .columns = coarse[1]}}))) {}

DiscoPlan DiscoPlan::shared(const SphereGrid& grid_in, const SphereGrid& grid_out,
                            std::string_view basis_type, KernelShape kernel_shape,
                            const PsiOptions& options) {
  const auto key_of = [](const SphereGrid& grid) {
    return std::tuple(grid.nlon(), grid.grid().colatitudes, grid.grid().weights);
  };
  // A cutoff counts by its bits, since a NaN would equal any other key.
  const auto key =
      std::tuple(key_of(grid_in), key_of(grid_out), std::string(basis_type), kernel_shape.first,
                 kernel_shape.second, options.basis_norm_mode, options.theta_cutoff.has_value(),
                 std::bit_cast<uint64_t>(options.theta_cutoff.value_or(0)), options.transpose);
  static std::mutex mutex;
  static std::map<std::remove_const_t<decltype(key)>, std::weak_ptr<const Filters>> in_use;
  const std::scoped_lock lock(mutex);
  std::erase_if(in_use, [](const auto& pair) { return pair.second.expired(); });
  std::shared_ptr<const Filters> filters = in_use[key].lock();
  if (filters == nullptr) {
    filters = std::make_shared<const Filters>(
        sphere::sample_basis(grid_in, grid_out, *filter_basis(basis_type, kernel_shape), options));
    in_use[key] = filters;
  }
  return DiscoPlan(std::move(filters));
}

std::vector<Rows> DiscoPlan::rows_read(bool transposes) const {
  std::vector<Rows> reads((transposes ? fine() : coarse())[0]);
  for (const sphere::Entry& entry : filters_->entries.places) {
    Rows& rows = reads[transposes ? entry.fine_row : entry.coarse_row];
    const int64_t row = transposes ? entry.coarse_row : entry.fine_row;
    rows = {rows.size() > 0 ? std::min(rows.begin, row) : row, std::max(rows.end, row + 1)};
  }
  return reads;
}

DiscoPlan DiscoPlan::cropped(Rows fine, Rows coarse) const {
  const std::scoped_lock lock(filters_->crops_mutex);
  std::weak_ptr<const Filters>& known =
      filters_->crops[{fine.begin, fine.end, coarse.begin, coarse.end}];
  if (std::shared_ptr<const Filters> filters = known.lock()) {
    return DiscoPlan(std::move(filters));
  }
  const sphere::Entries& all = filters_->entries;
  sphere::Entries kept{.geometry = all.geometry};
  kept.geometry.fine.rows = fine.size();
  kept.geometry.coarse.rows = coarse.size();
  for (size_t e = 0; e < all.places.size(); ++e) {
    sphere::Entry entry = all.places[e];
    entry.fine_row -= static_cast<int32_t>(fine.begin);
    entry.coarse_row -= static_cast<int32_t>(coarse.begin);
    if (kernel::in_range(entry.fine_row, fine.size()) &&
        kernel::in_range(entry.coarse_row, coarse.size())) {
      kept.places.push_back(entry);
      kept.values.push_back(all.values[e]);
    }
  }
  auto filters = std::make_shared<const Filters>(std::move(kept));
  known = filters;
  return DiscoPlan(std::move(filters));
}

int64_t DiscoPlan::kernel_size() const { return filters_->entries.geometry.kernels; }

DiscoPlan::Shape DiscoPlan::fine() const {
  return {filters_->entries.geometry.fine.rows, filters_->entries.geometry.fine.columns};
}

DiscoPlan::Shape DiscoPlan::coarse() const {
  return {filters_->entries.geometry.coarse.rows, filters_->entries.geometry.coarse.columns};
}

Psi DiscoPlan::psi() const { return sphere::psi_of(filters_->entries); }

}  // namespace offgrid::ops
