// The scatter family's rows of the op table.
#include <optional>
#include <span>

#include "offgrid/offgrid.h"

#include "scatter/plain.h"
#include "support/op_table.h"

namespace offgrid::test {
namespace {

using namespace std::string_view_literals;
using ops::Groups;
using Size = std::optional<int64_t>;

enum class Style : uint8_t { kScatter, kCoo, kCsr };

// Everything that any of the ops takes.
struct Args {
  Tensor src;
  Groups index;
  Tensor keys;  // the index or indptr as a tensor
  int64_t dim = 0;
  std::optional<Tensor> out;
  Size size;
  Tensor arg;
};

struct Op {
  std::string name;
  Style style;
  std::string reduce;  // plain::scatter's name for it, "gather" or "select"
  std::function<Tensors(const Args&)> call;
  bool takes_out = true;

  [[nodiscard]] bool gathers() const { return reduce == "gather" || reduce == "select"; }
  [[nodiscard]] bool is_floating_only() const {
    return reduce.ends_with("softmax") || reduce == "std" || reduce == "logsumexp";
  }
};

struct Layout {
  std::string label;
  std::vector<int64_t> rows;  // the shape with a row for each member
  std::vector<int64_t> index;
  int64_t dim;
  int64_t groups;
};

// The first few are also run with the other ways to call an op.
std::vector<Layout> layouts(Style style) {
  std::vector<Layout> all{{"wide rows", {23, 8}, {23}, 0, 6},
                          {"one column", {13}, {13}, 0, 7},
                          {"batches", {2, 9, 4}, {2, 9}, 1, 4},
                          {"odd rows", {11, 9}, {11}, 0, 2},
                          {"shared by slices", {3, 10, 2}, {1, 10}, 1, 4},
                          {"slices and batches", {3, 2, 7}, {1, 2, 7}, 2, 3},
                          {"batches and slices", {2, 3, 5, 2}, {2, 1, 5}, 2, 3},
                          {"many tiny slices", {260, 4}, {1, 4}, 1, 2},
                          {"no rows", {0, 3}, {0}, 0, 2},
                          {"no rows or groups", {0, 3}, {0}, 0, 0},
                          {"no columns", {5, 0}, {5}, 0, 2},
                          {"no batches", {0, 4, 2}, {0, 4}, 1, 2},
                          {"empty batches", {2, 0, 2}, {2, 0}, 1, 2}};
  if (style == Style::kScatter) {
    all.insert(all.end(), {{"last axis", {3, 11}, {11}, -1, 5},
                           {"inner axis", {2, 9, 16}, {9}, -2, 4},
                           {"full index", {7, 3}, {7, 3}, 0, 4},
                           {"index on both sides", {2, 5, 3, 2}, {2, 5, 3}, 1, 3}});
  }
  return all;
}

// Magnitudes of 0.6 to 1.4, so that products stay in range and nothing divides by zero.
Tensor values(at::IntArrayRef sizes) {
  return (0.6 + 0.8 * at::rand(sizes, at::kDouble)) * at::randn(sizes, at::kDouble).sign();
}

// An indptr leaves rows uncovered at both ends, mostly.
Tensor random_keys(const Layout& layout, bool as_indptr, bool sorted) {
  std::vector<int64_t> sizes = layout.index;
  const int64_t bound = as_indptr ? std::exchange(sizes.back(), layout.groups + 1) + 1
                                  : std::max<int64_t>(layout.groups, 1);
  const Tensor keys = at::randint(bound, sizes, at::kLong);
  return as_indptr || sorted ? std::get<0>(keys.sort(-1)) : keys;
}

enum class Variant : uint8_t { kPlain, kInt32, kOut, kInferredSize, kPlan, kIndptr };

Sample make_sample(const Op& op, const Layout& layout, Variant variant) {
  const bool has_indptr = op.style == Style::kCsr || variant == Variant::kIndptr;
  const int64_t dim = at::maybe_wrap_dim(layout.dim, std::ssize(layout.rows));
  Tensor keys = random_keys(layout, has_indptr, op.style == Style::kCoo);
  int64_t rows = layout.rows[dim];
  int64_t groups = layout.groups;
  const bool infers =
      variant == Variant::kInferredSize || (variant == Variant::kIndptr && op.gathers());
  if (infers && has_indptr && op.gathers()) {
    rows = keys.max().item<int64_t>();
  } else if (infers && !has_indptr && !op.gathers()) {
    groups = keys.max().item<int64_t>() + 1;
  }
  std::vector<int64_t> row_sizes = layout.rows;
  std::vector<int64_t> group_sizes = layout.rows;
  row_sizes[dim] = rows;
  group_sizes[dim] = groups;

  Sample sample{.label = c10::str(layout.label, ", variant ", static_cast<int>(variant)),
                .inputs = {values(op.gathers() ? group_sizes : row_sizes),
                           variant == Variant::kInt32 ? keys.to(at::kInt) : keys},
                .keywords = {{"dim", layout.dim}},
                .callable_by_name = variant != Variant::kPlan && variant != Variant::kIndptr,
                .reads_size_from_data = infers};
  if (op.reduce == "select") {
    sample.inputs.push_back(at::randint(-1, rows + 2, group_sizes, at::kLong));
  } else if (variant == Variant::kOut) {
    sample.inputs.push_back(values(op.gathers() ? row_sizes : group_sizes));
  }
  const Size size = infers ? Size() : Size(op.gathers() ? rows : groups);
  sample.keywords[op.gathers() ? "output_size" : "dim_size"] = size;
  sample.keywords["reduce"] = op.reduce;

  sample.run = [=](const Tensors& in) {
    Args args{.src = in[0], .index = in[1], .keys = in[1], .dim = layout.dim, .size = size};
    if (variant == Variant::kPlan) {
      args.index = ops::IndexPlan::enqueue(in[1], groups);
    } else if (variant == Variant::kIndptr) {
      args.index = Groups::from_indptr(in[1]);
    } else if (variant == Variant::kOut) {
      args.out = in[2].clone();
    }
    args.arg = in.back();
    Tensors results = op.call(args);
    EXPECT_TRUE(!args.out.has_value() || results.front().is_same(*args.out));
    return results;
  };
  sample.reference = [=](const Tensors& in) {
    const Tensor index = has_indptr ? plain::index_of(in[1], rows) : in[1];
    if (op.gathers()) {
      return Tensors{plain::gather(in[0], index, dim, op.reduce == "select" ? in[2] : Tensor())};
    }
    const bool joins = variant == Variant::kOut && op.style != Style::kCsr;
    return plain::scatter(op.reduce, in[0], index, dim, groups,
                          {.start = joins ? in[2] : Tensor()});
  };
  return sample;
}

std::vector<Sample> samples_of(const Op& op) {
  const std::vector<Layout> all = layouts(op.style);
  std::vector<Sample> samples;
  samples.reserve(all.size());
  for (const Layout& layout : all) {
    samples.push_back(make_sample(op, layout, Variant::kPlain));
  }
  for (const Layout& layout : std::span(all).first(3)) {
    samples.push_back(make_sample(op, layout, Variant::kInferredSize));
    samples.push_back(make_sample(op, layout, op.takes_out ? Variant::kOut : Variant::kInt32));
    if (op.style != Style::kCsr && layout.index.size() == 1) {
      samples.push_back(make_sample(op, layout, Variant::kPlan));
    }
    if (op.style == Style::kScatter && layout.index.size() == 1) {
      samples.push_back(make_sample(op, layout, Variant::kIndptr));
    }
  }
  samples.push_back(make_sample(op, all[3], Variant::kInt32));
  return samples;
}

// Calls `op` on four rows and three groups, after `spoil` has changed the good arguments.
BadInput bad(const Op& op, std::vector<std::string> message, const std::vector<int64_t>& keys,
             const std::function<void(Args&)>& spoil = {}) {
  return {std::move(message), [=](at::Device device) {
            Args args{.src = at::ones({op.gathers() ? 3 : 4, 2}, device),
                      .index = Tensor(),
                      .keys = at::tensor(keys).to(device),
                      .size = op.gathers() ? 4 : 3,
                      .arg = at::zeros({3, 2}, at::device(device).dtype(at::kLong))};
            if (spoil) {
              spoil(args);
            }
            args.index = args.keys;
            op.call(args);
          }};
}

std::vector<BadInput> bad_inputs_of(const Op& op) {
  const std::vector<int64_t> good{0, 1, 2, 2};
  std::vector<BadInput> all{
      bad(op, {"int32 or int64", "Float"}, good, [](Args& a) { a.keys = a.keys.to(at::kFloat); }),
      bad(op, {"src", "Bool"}, good, [](Args& a) { a.src = a.src.to(at::kBool); }),
      bad(op, {"src", "undefined"}, good, [](Args& a) { a.src = Tensor(); }),
      bad(op, {"shape [1, 1, 4]"}, good, [](Args& a) { a.keys = a.keys.view({1, 1, 4}); })};
  if (op.style == Style::kCsr) {
    all.push_back(bad(op, {"indptr decreases", "1 at position 2 follows 3"}, {0, 3, 1, 4}));
    all.push_back(bad(op, {"indptr value 9", "[0, 4]"}, {0, 1, 2, 9}));
    all.push_back(bad(op, {"indptr value -1"}, {-1, 1, 2, 4}));
    all.push_back(bad(op, {"at least one offset"}, {}));
  } else {
    all.push_back(bad(op, {"index 3 at position 3", "[0, 3)"}, {0, 1, 2, 3}));
    all.push_back(bad(op, {"index -1 at position 0"}, {-1, 1, 2, 2}));
    all.push_back(bad(op, {"index 4294967297"}, {0, 1, 2, 4'294'967'297}));
  }
  if (op.style == Style::kCoo) {
    all.push_back(bad(op, {"not sorted", "0 at position 2 follows 1"}, {0, 1, 0, 2}));
  }
  if (op.style == Style::kScatter) {
    all.push_back(bad(op, {"dim 2 is out of range"}, good, [](Args& a) { a.dim = 2; }));
    all.push_back(bad(op, {"does not broadcast"}, good,
                      [](Args& a) { a.keys = a.keys.unsqueeze(1).repeat({1, 3}); }));
  }
  if (op.style != Style::kCsr && !op.gathers()) {
    all.push_back(bad(op, {"has 3 entries", "needs 4"}, {0, 1, 2}));
    all.push_back(bad(op, {"dim_size must not be negative"}, good, [](Args& a) { a.size = -1; }));
    all.push_back(bad(op, {"0 groups"}, good, [](Args& a) { a.size = 0; }));
  }
  if (op.takes_out) {
    const int64_t length = op.gathers() ? 4 : 3;
    all.push_back(bad(op, {"out must be Float", "Double"}, good,
                      [=](Args& a) { a.out = a.src.new_zeros({length, 2}, at::kDouble); }));
    all.push_back(bad(op, {"out must have shape"}, good,
                      [=](Args& a) { a.out = a.src.new_zeros({length, 5}); }));
  }
  if (op.takes_out && op.style != Style::kCsr && !op.gathers()) {
    all.push_back(bad(op, {"dim_size is 3, but out has size 5"}, good,
                      [](Args& a) { a.out = a.src.new_zeros({5, 2}); }));
  }
  if (op.is_floating_only()) {
    all.push_back(
        bad(op, {"float64, but is Long"}, good, [](Args& a) { a.src = a.src.to(at::kLong); }));
  }
  return all;
}

Tensors listed(const Tensor& result) { return {result}; }
Tensors listed(const std::tuple<Tensor, Tensor>& pair) { return {get<0>(pair), get<1>(pair)}; }

// `extra` follows the arguments that all ops of a style share.
template <class Function, class... Extra>
Op unsorted(const std::string& name, const std::string& reduce, Function function,
            const Extra&... extra) {
  return {name, Style::kScatter, reduce, [=](const Args& a) {
            return listed(function(a.src, a.index, a.dim, a.out, a.size, extra...));
          }};
}

template <class Function, class... Extra>
Op coo(const std::string& name, const std::string& reduce, Function function,
       const Extra&... extra) {
  return {name, Style::kCoo, reduce,
          [=](const Args& a) { return listed(function(a.src, a.index, a.out, a.size, extra...)); }};
}

template <class Function, class... Extra>
Op csr(const std::string& name, const std::string& reduce, Function function,
       const Extra&... extra) {
  return {name, Style::kCsr, reduce,
          [=](const Args& a) { return listed(function(a.src, a.keys, a.out, extra...)); }};
}

Op without_out(const std::string& name, const std::string& reduce, Tensor (*call)(const Args&)) {
  return {name, Style::kScatter, reduce, [=](const Args& a) { return listed(call(a)); }, false};
}

std::vector<Op> all_ops() {
  const ops::ReduceOptions usual;
  return {
      unsorted("scatter_sum", "sum", ops::scatter_sum),
      unsorted("scatter_add", "sum", ops::scatter_add),
      unsorted("scatter_mean", "mean", ops::scatter_mean),
      unsorted("scatter_mul", "mul", ops::scatter_mul),
      unsorted("scatter_div", "div", ops::scatter_div),
      unsorted("scatter_min", "min", ops::scatter_min, usual),
      unsorted("scatter_max", "max", ops::scatter_max, usual),
      unsorted("scatter_logsumexp", "logsumexp", ops::scatter_logsumexp, usual),
      unsorted("scatter", "mean", ops::scatter, "mean"sv, usual),
      without_out(
          "scatter_softmax", "softmax",
          [](const Args& a) { return ops::scatter_softmax(a.src, a.index, a.dim, a.size); }),
      without_out(
          "scatter_log_softmax", "log_softmax",
          [](const Args& a) { return ops::scatter_log_softmax(a.src, a.index, a.dim, a.size); }),
      without_out("scatter_std", "std",
                  [](const Args& a) { return ops::scatter_std(a.src, a.index, a.dim, a.size); }),
      without_out("gather_groups", "gather",
                  [](const Args& a) { return ops::gather_groups(a.src, a.index, a.dim); }),
      without_out("index_backward", "select",
                  [](const Args& a) { return ops::index_backward(a.src, a.index, a.arg, a.dim); }),
      coo("segment_sum_coo", "sum", ops::segment_sum_coo),
      coo("segment_mean_coo", "mean", ops::segment_mean_coo),
      coo("segment_min_coo", "min", ops::segment_min_coo, usual),
      coo("segment_max_coo", "max", ops::segment_max_coo, usual),
      coo("segment_coo", "div", ops::segment_coo, "div"sv, usual),
      {"gather_coo", Style::kCoo, "gather",
       [](const Args& a) { return listed(ops::gather_coo(a.src, a.index, a.out)); }},
      csr("segment_sum_csr", "sum", ops::segment_sum_csr),
      csr("segment_mean_csr", "mean", ops::segment_mean_csr),
      csr("segment_min_csr", "min", ops::segment_min_csr, usual),
      csr("segment_max_csr", "max", ops::segment_max_csr, usual),
      csr("segment_csr", "mul", ops::segment_csr, "mul"sv, usual),
      {"gather_csr", Style::kCsr, "gather",
       [](const Args& a) { return listed(ops::gather_csr(a.src, a.keys, a.out, a.size)); }}};
}

}  // namespace

std::vector<OpRow> scatter_rows() {
  std::vector<OpRow> rows;
  for (const Op& op : all_ops()) {
    std::vector<at::ScalarType> dtypes{at::kHalf, at::kBFloat16, at::kFloat, at::kDouble};
    if (!op.is_floating_only()) {
      dtypes.insert(dtypes.end(), {at::kByte, at::kChar, at::kShort, at::kInt, at::kLong});
    }
    rows.push_back({.name = op.name,
                    .dtypes = dtypes,
                    .samples = [op] { return samples_of(op); },
                    .bad_inputs = bad_inputs_of(op)});
  }
  return rows;
}

}  // namespace offgrid::test
