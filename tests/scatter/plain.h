// The scatter family by plain loops on the CPU, in float64. Integer results keep their dtype.
#pragma once

#include <optional>
#include <string>

#include "support/testing.h"

namespace offgrid::test::plain {

struct Options {
  Tensor start;
  bool last_tie = false;
  std::optional<double> fill;
};

// `index` broadcasts as in scatter; -1 marks a row of no group. `name` is a reduction, "logsumexp",
// "std", "biased_std", "softmax" or "log_softmax". Min and max also return arg.
Tensors scatter(const std::string& name, const Tensor& src, const Tensor& index, int64_t dim,
                int64_t groups, const Options& options = {});

// With an arg, only the rows that it names get their group's value.
Tensor gather(const Tensor& src, const Tensor& index, int64_t dim, const Tensor& arg = {});

// The group of each of `rows` rows, or -1, along indptr's last axis.
Tensor index_of(const Tensor& indptr, int64_t rows);

}  // namespace offgrid::test::plain
