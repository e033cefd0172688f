// The differentiable primitive of this family. It sorts first if the grouping has no indptr.
#pragma once

#include <optional>
#include <string_view>

#include <ATen/core/Tensor.h>

#include "segment/grouping.h"

namespace offgrid::scatter {

// `name` is "mul", "div", "logsumexp", "std" or "biased_std", which give a result for each group,
// or "softmax" or "log_softmax", which give one for each row. Only the first three take a `start`
// or a `fill`, and only the first two take integers.
at::Tensor statistic(const at::Tensor& src, const segment::Grouping& grouping,
                     std::string_view name, const at::Tensor& start = {},
                     const std::optional<at::Scalar>& fill = std::nullopt);

}  // namespace offgrid::scatter
