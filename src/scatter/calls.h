// What the public scatter and segment ops do: check, find the grouped axis, call a primitive, and
// deliver the result.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <tuple>

#include <ATen/core/Tensor.h>

#include "offgrid/ops/groups.h"

#include "core/sizes.h"

namespace offgrid::scatter {

enum class Style : uint8_t {
  kScatter,  // any order, along `dim`
  kCoo,      // sorted, along the index's last axis
  kCsr,      // likewise, and `out` is only a destination
};

struct Call {
  std::string_view op;
  Style style;
  at::Tensor src;
  ops::Groups index;
  int64_t dim = 0;
  at::Tensor out;           // undefined if there is none
  core::OptionalSize size;  // the result's, along the grouped axis
  bool returns_out = true;  // else a tensor of its own, as the schemas promise
};

// The calls of the three styles.
Call unsorted(std::string_view op, const at::Tensor& src, const ops::Groups& index, int64_t dim,
              const std::optional<at::Tensor>& out, const core::OptionalSize& size);
Call coo(std::string_view op, const at::Tensor& src, const ops::Groups& index,
         const std::optional<at::Tensor>& out, const core::OptionalSize& size);
Call csr(std::string_view op, const at::Tensor& src, const at::Tensor& indptr,
         const std::optional<at::Tensor>& out, const core::OptionalSize& size = {});

// The canonical form of a `reduce` argument. Throws if it names no reduction.
std::string_view checked_reduce(std::string_view op, std::string_view reduce);

// (values, arg), with an arg for min and max only. `name` is a canonical reduction or a statistic.
std::tuple<at::Tensor, at::Tensor> reduce_with_arg(const Call& call, std::string_view name,
                                                   const ops::ReduceOptions& options);

at::Tensor reduce(const Call& call, std::string_view name, const ops::ReduceOptions& options = {});

// `name` is "softmax" or "log_softmax".
at::Tensor normalize(const Call& call, std::string_view name);

at::Tensor gather(const Call& call, const std::optional<at::Tensor>& arg = std::nullopt);

}  // namespace offgrid::scatter
