// Makes the public scatter and segment functions callable by name, as offgrid::NAME.
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>

#include "offgrid/ops/scatter.h"
#include "offgrid/ops/segment.h"

#include "core/op.h"

namespace offgrid::scatter {
namespace {

using at::Tensor;

// A function as the dispatcher sees it: Groups become an index tensor.
template <class Parameter>
using Boxable =
    std::conditional_t<std::is_same_v<Parameter, const ops::Groups&>, const Tensor&, Parameter>;

template <auto kFunction>
struct ByName;

template <class Result, class... Parameters, Result (*kFunction)(Parameters...)>
struct ByName<kFunction> {
  static Result call(Boxable<Parameters>... args) { return kFunction(args...); }

  // For a function that ends in ReduceOptions, which become `bool last_tie, Scalar? fill`.
  template <class Indices = std::make_index_sequence<sizeof...(Parameters) - 1>>
  struct WithOptions;

  template <size_t... kIndices>
  struct WithOptions<std::index_sequence<kIndices...>> {
    static Result call(Boxable<std::tuple_element_t<kIndices, std::tuple<Parameters...>>>... args,
                       bool last_tie, const std::optional<at::Scalar>& fill) {
      return kFunction(args...,
                       {.tie = last_tie ? ops::Tie::kLast : ops::Tie::kFirst, .fill = fill});
    }
  };
};

class Schemas {
 public:
  explicit Schemas(torch::Library& library) : library_(&library) {}

  template <auto kFunction>
  void plain(const std::string& name, const std::string& parameters, const std::string& returns) {
    core::define_composite(*library_, (name + "(" + parameters + ") -> " + returns).c_str(),
                           &ByName<kFunction>::call);
  }

  template <auto kFunction>
  void with_options(const std::string& name, const std::string& parameters,
                    const std::string& returns) {
    const std::string schema =
        name + "(" + parameters + ", *, bool last_tie=False, Scalar? fill=None) -> " + returns;
    core::define_composite(*library_, schema.c_str(),
                           &ByName<kFunction>::template WithOptions<>::call);
  }

 private:
  torch::Library* library_;
};

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  const std::string along = "Tensor src, Tensor index, int dim=-1";
  const std::string out = ", Tensor(a!)? out=None";
  const std::string size = ", int? dim_size=None";
  const std::string named = ", str reduce='sum'";
  const std::string unsorted = along + out + size;
  const std::string coo = "Tensor src, Tensor index" + out;
  const std::string csr = "Tensor src, Tensor indptr" + out;
  const std::string values = "Tensor(a!)";
  const std::string pair = "(Tensor(a!), Tensor)";

  Schemas define(library);
  define.plain<ops::scatter_sum>("scatter_sum", unsorted, values);
  define.plain<ops::scatter_add>("scatter_add", unsorted, values);
  define.plain<ops::scatter_mean>("scatter_mean", unsorted, values);
  define.plain<ops::scatter_mul>("scatter_mul", unsorted, values);
  define.plain<ops::scatter_div>("scatter_div", unsorted, values);
  define.with_options<ops::scatter_min>("scatter_min", unsorted, pair);
  define.with_options<ops::scatter_max>("scatter_max", unsorted, pair);
  define.with_options<ops::scatter>("scatter", unsorted + named, values);
  define.plain<ops::gather_groups>("gather_groups", along, "Tensor");
  define.plain<ops::index_backward>("index_backward",
                                    "Tensor grad, Tensor index, Tensor arg, int dim=-1", "Tensor");
  define.plain<ops::scatter_softmax>("scatter_softmax", along + size, "Tensor");
  define.plain<ops::scatter_log_softmax>("scatter_log_softmax", along + size, "Tensor");
  define.with_options<ops::scatter_logsumexp>("scatter_logsumexp", unsorted, values);
  define.plain<ops::scatter_std>("scatter_std", along + size + ", bool unbiased=True", "Tensor");

  define.plain<ops::segment_sum_coo>("segment_sum_coo", coo + size, values);
  define.plain<ops::segment_mean_coo>("segment_mean_coo", coo + size, values);
  define.with_options<ops::segment_min_coo>("segment_min_coo", coo + size, pair);
  define.with_options<ops::segment_max_coo>("segment_max_coo", coo + size, pair);
  define.with_options<ops::segment_coo>("segment_coo", coo + size + named, values);
  define.plain<ops::gather_coo>("gather_coo", coo, values);

  define.plain<ops::segment_sum_csr>("segment_sum_csr", csr, values);
  define.plain<ops::segment_mean_csr>("segment_mean_csr", csr, values);
  define.with_options<ops::segment_min_csr>("segment_min_csr", csr, pair);
  define.with_options<ops::segment_max_csr>("segment_max_csr", csr, pair);
  define.with_options<ops::segment_csr>("segment_csr", csr + named, values);
  define.plain<ops::gather_csr>("gather_csr", csr + ", int? output_size=None", values);
}

}  // namespace
}  // namespace offgrid::scatter
