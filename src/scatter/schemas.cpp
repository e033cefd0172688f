// Makes the public scatter and segment functions callable by name, as offgrid::NAME. An op writes
// `out` if it gets one, but never returns it, so that one schema is true with and without.
#include <array>
#include <string>
#include <string_view>
#include <utility>

#include "offgrid/ops/scatter.h"

#include "core/op.h"
#include "scatter/calls.h"
#include "segment/grouping.h"

namespace offgrid::scatter {
namespace {

using at::Tensor;
using core::OptionalSize;
using Out = const std::optional<Tensor>&;
using Fill = const std::optional<at::Scalar>&;

constexpr std::string_view kOut = ", Tensor(a!)? out=None";
constexpr std::string_view kSize = ", SymInt? dim_size=None";
constexpr std::string_view kOptions = ", *, bool last_tie=False, Scalar? fill=None";

ops::Groups groups_of(std::string_view /*op*/, const Tensor& index) { return index; }

ops::Groups groups_of(std::string_view op, at::TensorList plan) {
  return segment::plan_of_tensors(op, plan);
}

ops::ReduceOptions options_of(bool last_tie, Fill fill) {
  return {.tie = last_tie ? ops::Tie::kLast : ops::Tie::kFirst, .fill = fill};
}

Call by_name(Call call) {
  call.returns_out = false;
  return call;
}

// The reductions of one style, whose schemas begin with `parameters`. `make` turns those arguments
// into a Call.
template <class... Args>
class Reductions {
 public:
  using Make = Call (*)(std::string_view, Args...);

  Reductions(torch::Library& library, std::string parameters, Make make)
      : library_(&library), parameters_(std::move(parameters)), make_(make) {}

  void plain(std::string_view op, std::string_view name) const {
    define(op, ") -> Tensor", [=, make = make_](Args... args) {
      return reduce(by_name(make(op, std::forward<Args>(args)...)), name);
    });
  }

  void with_options(std::string_view op, std::string_view name) const {
    define(op, c10::str(kOptions, ") -> Tensor"),
           [=, make = make_](Args... args, bool last_tie, Fill fill) {
             return reduce(by_name(make(op, std::forward<Args>(args)...)), name,
                           options_of(last_tie, fill));
           });
  }

  void with_arg(std::string_view op, std::string_view name) const {
    define(op, c10::str(kOptions, ") -> (Tensor, Tensor)"),
           [=, make = make_](Args... args, bool last_tie, Fill fill) {
             return reduce_with_arg(by_name(make(op, std::forward<Args>(args)...)), name,
                                    options_of(last_tie, fill));
           });
  }

  void any(std::string_view op) const {
    define(op, c10::str(", str reduce='sum'", kOptions, ") -> Tensor"),
           [=, make = make_](Args... args, std::string_view name, bool last_tie, Fill fill) {
             return reduce(by_name(make(op, std::forward<Args>(args)...)), checked_reduce(op, name),
                           options_of(last_tie, fill));
           });
  }

 private:
  template <class Host>
  void define(std::string_view op, std::string_view rest, Host host) const {
    core::define_composite(*library_, c10::str(op, parameters_, rest), host);
  }

  torch::Library* library_;
  std::string parameters_;
  Make make_;
};

// `Keys` is an index tensor or a plan, and `head` is the schemas' text from their names up to it.
template <class Keys>
void define_unsorted(torch::Library& library, std::string_view head) {
  const std::string_view dim = ", int dim=-1";
  const Reductions reductions(
      library, c10::str(head, dim, kOut, kSize),
      +[](std::string_view op, const Tensor& src, Keys keys, int64_t along, Out out,
          OptionalSize size) { return unsorted(op, src, groups_of(op, keys), along, out, size); });
  for (const auto& [op, name] :
       std::array<std::pair<std::string_view, std::string_view>, 5>{{{"scatter_sum", "sum"},
                                                                     {"scatter_add", "sum"},
                                                                     {"scatter_mean", "mean"},
                                                                     {"scatter_mul", "mul"},
                                                                     {"scatter_div", "div"}}}) {
    reductions.plain(op, name);
  }
  reductions.with_arg("scatter_min", "min");
  reductions.with_arg("scatter_max", "max");
  reductions.with_options("scatter_logsumexp", "logsumexp");
  reductions.any("scatter");

  for (const std::string_view op : {"scatter_softmax", "scatter_log_softmax"}) {
    core::define_composite(library, c10::str(op, head, dim, kSize, ") -> Tensor"),
                           [op](const Tensor& src, Keys keys, int64_t along, OptionalSize size) {
                             return normalize(
                                 unsorted(op, src, groups_of(op, keys), along, {}, size),
                                 op == "scatter_softmax" ? "softmax" : "log_softmax");
                           });
  }
  core::define_composite(
      library, c10::str("scatter_std", head, dim, kSize, ", bool unbiased=True) -> Tensor"),
      [](const Tensor& src, Keys keys, int64_t along, OptionalSize size, bool unbiased) {
        constexpr std::string_view kOp = "scatter_std";
        return reduce(unsorted(kOp, src, groups_of(kOp, keys), along, {}, size),
                      unbiased ? "std" : "biased_std");
      });
  core::define_composite(library, c10::str("gather_groups", head, dim, ") -> Tensor"),
                         [](const Tensor& src, Keys keys, int64_t along) {
                           return ops::gather_groups(src, groups_of("gather_groups", keys), along);
                         });
}

void define_sorted(torch::Library& library) {
  const Reductions by_index(
      library, c10::str("(Tensor src, Tensor index", kOut, kSize),
      +[](std::string_view op, const Tensor& src, const Tensor& index, Out out, OptionalSize size) {
        return coo(op, src, index, out, size);
      });
  by_index.plain("segment_sum_coo", "sum");
  by_index.plain("segment_mean_coo", "mean");
  by_index.with_arg("segment_min_coo", "min");
  by_index.with_arg("segment_max_coo", "max");
  by_index.any("segment_coo");
  core::define_composite(library,
                         c10::str("gather_coo(Tensor src, Tensor index", kOut, ") -> Tensor"),
                         [](const Tensor& src, const Tensor& index, Out out) {
                           return gather(by_name(coo("gather_coo", src, index, out, {})));
                         });

  const Reductions by_indptr(
      library, c10::str("(Tensor src, Tensor indptr", kOut),
      +[](std::string_view op, const Tensor& src, const Tensor& indptr, Out out) {
        return csr(op, src, indptr, out);
      });
  by_indptr.plain("segment_sum_csr", "sum");
  by_indptr.plain("segment_mean_csr", "mean");
  by_indptr.with_arg("segment_min_csr", "min");
  by_indptr.with_arg("segment_max_csr", "max");
  by_indptr.any("segment_csr");
  core::define_composite(library,
                         c10::str("gather_csr(Tensor src, Tensor indptr", kOut,
                                  ", SymInt? output_size=None) -> Tensor"),
                         [](const Tensor& src, const Tensor& indptr, Out out, OptionalSize size) {
                           return gather(by_name(csr("gather_csr", src, indptr, out, size)));
                         });
}

template <class Keys>
Tensor index_backward_by_name(const Tensor& grad, Keys keys, const Tensor& arg, int64_t dim) {
  return ops::index_backward(grad, groups_of("index_backward", keys), arg, dim);
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  define_unsorted<const Tensor&>(library, "(Tensor src, Tensor index");
  define_unsorted<at::TensorList>(library, ".plan(Tensor src, Tensor[] plan");
  define_sorted(library);
  core::define_composite(
      library, "index_backward(Tensor grad, Tensor index, Tensor arg, int dim=-1) -> Tensor",
      index_backward_by_name<const Tensor&>);
  core::define_composite(
      library, "index_backward.plan(Tensor grad, Tensor[] plan, Tensor arg, int dim=-1) -> Tensor",
      index_backward_by_name<at::TensorList>);
}

}  // namespace
}  // namespace offgrid::scatter
