#include "scatter/plain.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

namespace offgrid::test::plain {
namespace {

using Members = std::vector<double>;

// A contiguous copy with `dim` last, so that each line along it is a span.
Tensor lines_of(const Tensor& tensor, int64_t dim, at::ScalarType dtype) {
  return tensor.detach().movedim(dim, -1).to(dtype).clone(at::MemoryFormat::Contiguous);
}

template <class T>
std::span<T> line(const Tensor& lines, int64_t number) {
  return {lines.data_ptr<T>() + number * lines.size(-1), static_cast<size_t>(lines.size(-1))};
}

int64_t line_count(const Tensor& lines) {
  return c10::multiply_integers(lines.sizes().slice(0, lines.dim() - 1));
}

Tensor with_length(const Tensor& lines, int64_t length, at::ScalarType dtype) {
  std::vector<int64_t> sizes = lines.sizes().vec();
  sizes.back() = length;
  return at::zeros(sizes, dtype);
}

Tensor align(const Tensor& index, int64_t dim, int64_t rank) {
  std::vector<int64_t> sizes(index.dim() == 1 ? dim : 0, 1);
  sizes.insert(sizes.end(), index.sizes().begin(), index.sizes().end());
  sizes.resize(rank, 1);
  return index.reshape(sizes);
}

Tensor restore(const Tensor& lines, int64_t dim, const Tensor& src) {
  const Tensor result = lines.movedim(-1, dim);
  return src.is_floating_point() ? result : result.to(at::kLong).to(src.dtype());
}

double sum(const Members& x) { return std::accumulate(x.begin(), x.end(), 0.0); }

double logsumexp(Members x) {
  const double highest = std::ranges::max(x);
  std::ranges::transform(x, x.begin(), [&](double v) { return std::exp(v - highest); });
  return highest + std::log(sum(x));
}

double deviation(Members x, bool unbiased) {
  const auto count = static_cast<double>(x.size());
  const double mean = sum(x) / count;
  std::ranges::transform(x, x.begin(), [&](double v) { return (v - mean) * (v - mean); });
  return std::sqrt(sum(x) / std::max(count - (unbiased ? 1 : 0), 1.0));
}

size_t winner(const Members& x, bool is_max, bool last_tie) {
  size_t best = 0;
  for (size_t i = 1; i < x.size(); ++i) {
    const bool ties = x[i] == x[best] || (std::isnan(x[i]) && std::isnan(x[best]));
    const bool beats = std::isnan(x[i]) || (is_max ? x[i] > x[best] : x[i] < x[best]);
    if (ties ? last_tie : beats) {
      best = i;
    }
  }
  return best;
}

// `x` is not empty, and begins with the start if there is one.
double fold(const std::string& name, const Members& x, bool has_start, bool is_integer) {
  if (name == "sum") {
    return sum(x);
  }
  if (name == "mean") {
    const double mean =
        sum(x) / static_cast<double>(std::max<size_t>(x.size() - (has_start ? 1 : 0), 1));
    return is_integer ? std::floor(mean) : mean;
  }
  if (name == "mul") {
    return std::accumulate(x.begin(), x.end(), 1.0, std::multiplies());
  }
  if (name == "div") {
    return std::accumulate(
        x.begin() + (has_start ? 1 : 0), x.end(), has_start ? x[0] : 1.0,
        [&](double a, double b) { return is_integer ? std::trunc(a / b) : a / b; });
  }
  return name.ends_with("std") ? deviation(x, name == "std") : logsumexp(x);
}

// One line of src and of each result.
struct Line {
  std::span<double> values;   // overwritten by the softmaxes
  std::span<double> results;  // holds the start at first
  std::span<int64_t> args;
};

void reduce_group(const std::string& name, const Line& data, size_t group,
                  std::vector<int64_t> positions, const Options& options, bool is_integer) {
  const auto none = static_cast<int64_t>(data.values.size());
  const bool has_start = options.start.defined();
  if (has_start) {
    positions.insert(positions.begin(), none);
  }
  Members x;
  for (const int64_t position : positions) {
    x.push_back(position == none ? data.results[group] : data.values[position]);
  }
  data.args[group] = none;
  if (x.empty()) {
    data.results[group] = options.fill.value_or(name == "mul" || name == "div" ? 1 : 0);
  } else if (name == "min" || name == "max") {
    const size_t best = winner(x, name == "max", options.last_tie);
    data.results[group] = x[best];
    data.args[group] = positions[best];
  } else {
    data.results[group] = fold(name, x, has_start, is_integer);
  }
}

}  // namespace

Tensors scatter(const std::string& name, const Tensor& src, const Tensor& index, int64_t dim,
                int64_t groups, const Options& options) {
  dim = at::maybe_wrap_dim(dim, src.dim());
  const Tensor values = lines_of(src, dim, at::kDouble);
  const Tensor keys = lines_of(align(index, dim, src.dim()).expand_as(src), dim, at::kLong);
  const Tensor results = options.start.defined() ? lines_of(options.start, dim, at::kDouble)
                                                 : with_length(values, groups, at::kDouble);
  const Tensor args = with_length(values, groups, at::kLong);
  for (int64_t number = 0; number < line_count(values); ++number) {
    const Line data{line<double>(values, number), line<double>(results, number),
                    line<int64_t>(args, number)};
    const auto key = line<int64_t>(keys, number);
    std::vector<std::vector<int64_t>> members(groups);
    for (int64_t row = 0; row < std::ssize(key); ++row) {
      if (key[row] >= 0) {
        members[key[row]].push_back(row);
      }
    }
    for (size_t group = 0; group < members.size(); ++group) {
      reduce_group(name, data, group, members[group], options, !src.is_floating_point());
    }
    for (size_t row = 0; name.ends_with("softmax") && row < key.size(); ++row) {
      const double logarithm = key[row] < 0 ? 0 : data.values[row] - data.results[key[row]];
      data.values[row] = name == "softmax" && key[row] >= 0 ? std::exp(logarithm) : logarithm;
    }
  }
  if (name == "min" || name == "max") {
    return {restore(results, dim, src), args.movedim(-1, dim)};
  }
  return {restore(name.ends_with("softmax") ? values : results, dim, src)};
}

Tensor gather(const Tensor& src, const Tensor& index, int64_t dim, const Tensor& arg) {
  dim = at::maybe_wrap_dim(dim, src.dim());
  const Tensor aligned = align(index, dim, src.dim());
  std::vector<int64_t> sizes = src.sizes().vec();
  sizes[dim] = aligned.size(dim);
  const Tensor values = lines_of(src, dim, at::kDouble);
  const Tensor keys = lines_of(aligned.expand(sizes), dim, at::kLong);
  const Tensor args = arg.defined() ? lines_of(arg, dim, at::kLong) : arg;
  const Tensor results = with_length(values, sizes[dim], at::kDouble);
  for (int64_t number = 0; number < line_count(values); ++number) {
    const auto key = line<int64_t>(keys, number);
    const auto value = line<double>(values, number);
    const auto result = line<double>(results, number);
    for (int64_t row = 0; row < std::ssize(key); ++row) {
      if (key[row] >= 0 && (!args.defined() || line<int64_t>(args, number)[key[row]] == row)) {
        result[row] = value[key[row]];
      }
    }
  }
  return restore(results, dim, src);
}

Tensor index_of(const Tensor& indptr, int64_t rows) {
  const Tensor offsets = lines_of(indptr, -1, at::kLong);
  const Tensor index = with_length(offsets, rows, at::kLong) - 1;
  for (int64_t number = 0; number < line_count(offsets); ++number) {
    const auto offset = line<int64_t>(offsets, number);
    const auto key = line<int64_t>(index, number);
    for (size_t group = 0; group + 1 < offset.size(); ++group) {
      std::fill(key.begin() + offset[group], key.begin() + offset[group + 1], group);
    }
  }
  return index;
}

}  // namespace offgrid::test::plain
