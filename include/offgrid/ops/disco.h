// Discrete-continuous (DISCO) convolution on the sphere.
//
// A filter is a learned mix of K fixed functions on a cap. Sampling them on a fine grid (Hf, Wf),
// around each row of a coarse grid (Hc, Wc), gives the sparse tensor psi. Wf = s Wc for a whole
// number s, and s may be 1.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <ATen/core/Tensor.h>

#include "offgrid/ops/sphere.h"

namespace offgrid::sphere {
class Filters;
}

namespace offgrid::ops {

/// The K functions. Derive from it to bring your own; several threads call it at once.
class FilterBasis {
 public:
  virtual ~FilterBasis() = default;

  /// K.
  [[nodiscard]] virtual int64_t size() const = 0;

  /// Function k at the angle r <= radius from the cap's centre, or nothing outside its support.
  /// phi lies in [-pi, pi]; 0 is south and pi / 2 is east.
  [[nodiscard]] virtual std::optional<double> value(int64_t k, double r, double phi,
                                                    double radius) const = 0;

  /// The "modal" normalisation subtracts the mean of every other function.
  [[nodiscard]] virtual bool is_isotropic(int64_t /*k*/) const { return false; }
};

/// One number or two. What they count depends on the basis.
struct KernelShape {
  /// @{
  /// A plain number or a braced pair converts, as in `3` or `{3, 4}`.
  KernelShape(int64_t only) : first(only) {}  // NOLINT(google-explicit-constructor)
  KernelShape(int64_t first_, int64_t second_) : first(first_), second(second_) {}
  /// @}

  int64_t first;                  ///< the only number, or the first of two
  std::optional<int64_t> second;  ///< without it, the basis has a default
};

/// `type` is "piecewise linear", "harmonic", "morlet", "zernike" or "fourier-bessel".
std::shared_ptr<const FilterBasis> filter_basis(std::string_view type, KernelShape shape);

/// Entry e links filter ker_idx[e] at coarse row row_idx[e] and longitude 0 to the fine cell
/// col_idx[e] = row * Wf + longitude, with the weight val[e]. Entries are sorted by those three
/// indices. roff_idx holds the start of each run of equal (ker_idx, row_idx), then the entry count.
struct Psi {
  at::Tensor roff_idx;  ///< [runs + 1]; all indices are int32 or int64
  /// @{
  /// [entries] each.
  at::Tensor ker_idx;
  at::Tensor row_idx;
  at::Tensor col_idx;
  /// @}
  at::Tensor val;  ///< it gets no gradient
  int64_t K = 0;   ///< the functions of the basis
};

/// How disco_psi samples and scales the functions.
struct PsiOptions {
  /// "nodal", "mean", "support", "modal", "geometric" or "none".
  std::string basis_norm_mode = "nodal";
  /// The cap's angular radius. By default, the widest gap between the coarse grid's rows.
  std::optional<double> theta_cutoff = std::nullopt;
  /// For a transposed layer, which goes from the coarse grid to the fine one. Its psi is
  /// normalised in another way, so it is not the adjoint of the convolution.
  bool transpose = false;
};

/// psi for a layer from `grid_in` to `grid_out`, on the CPU in int64 and float64. Warns if the
/// cutoff leaves a row of `grid_out` without entries.
Psi disco_psi(const SphereGrid& grid_in, const SphereGrid& grid_out, const FilterBasis& basis,
              const PsiOptions& options = {});

/// [B, C, Hf, Wf] -> [B, C, K, Ho, Wo]: for each entry (k, j, i Wf + a) and each p,
/// out[b, c, k, j, p] += val * inp[b, c, i, (a + s p) mod Wf]. All tensors are on one device.
/// This form checks and sorts psi on every call; a DiscoPlan is many times faster.
at::Tensor disco_contract(const at::Tensor& inp, const at::Tensor& roff_idx,
                          const at::Tensor& ker_idx, const at::Tensor& row_idx,
                          const at::Tensor& col_idx, const at::Tensor& val, int64_t K, int64_t Ho,
                          int64_t Wo);

/// Its adjoint: [B, C, K, Hc, Wc] -> [B, C, Ho, Wo].
at::Tensor disco_contract_transpose(const at::Tensor& inp, const at::Tensor& roff_idx,
                                    const at::Tensor& ker_idx, const at::Tensor& row_idx,
                                    const at::Tensor& col_idx, const at::Tensor& val, int64_t K,
                                    int64_t Ho, int64_t Wo);

/// psi, checked and kept in float64. A plan is immutable, cheap to copy, safe to share between
/// threads, and good for any device and dtype: the first call with each lays psi out for it.
///
/// On CUDA the ops that take a plan run on tensor cores. They round psi to a 16-bit input's dtype,
/// and use TF32 for float32 if libtorch allows that for matrix products. A NaN or an infinity may
/// reach results a few cells beyond the cap along a ring, and up to five rings beyond it.
class DiscoPlan {
 public:
  using Shape = std::array<int64_t, 2>;  ///< nlat, nlon

  /// Copies `psi`, from any device.
  DiscoPlan(const Psi& psi, Shape fine, Shape coarse);

  /// Plans disco_psi of a built-in basis. Calls with equal arguments share one plan.
  static DiscoPlan shared(const SphereGrid& grid_in, const SphereGrid& grid_out,
                          std::string_view basis_type, KernelShape kernel_shape,
                          const PsiOptions& options = {});

  [[nodiscard]] int64_t kernel_size() const;  ///< K
  [[nodiscard]] Shape fine() const;           ///< (Hf, Wf)
  [[nodiscard]] Shape coarse() const;         ///< (Hc, Wc)
  /// A copy, as disco_psi returns it.
  [[nodiscard]] Psi psi() const;

  /// The rest is for the library's own use.
  [[nodiscard]] const std::shared_ptr<const sphere::Filters>& filters() const { return filters_; }
  /// For each row of the result, the input's rows that it depends on.
  [[nodiscard]] std::vector<Rows> rows_read(bool transposes) const;
  /// The plan with the entries between these rows. Equal calls share one.
  [[nodiscard]] DiscoPlan cropped(Rows fine, Rows coarse) const;

 private:
  explicit DiscoPlan(std::shared_ptr<const sphere::Filters> filters)
      : filters_(std::move(filters)) {}

  std::shared_ptr<const sphere::Filters> filters_;
};

/// [B, C, Hf, Wf] -> [B, C, K, Hc, Wc], with the plan's psi.
at::Tensor disco_contract(const at::Tensor& inp, const DiscoPlan& plan);
/// Its adjoint: [B, C, K, Hc, Wc] -> [B, C, Hf, Wf].
at::Tensor disco_contract_transpose(const at::Tensor& inp, const DiscoPlan& plan);

/// [B, Cin, Hf, Wf] -> [B, Cout, Hc, Wc]. `weight` is [Cout, Cin / groups, K], and `bias` [Cout] or
/// undefined. Within each group, y[b, o] = bias[o] + the sum over c and k of weight[o, c, k] *
/// disco_contract(x)[b, c, k]. Follows autocast, and keeps channels-last input channels-last.
at::Tensor disco_conv(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                      const DiscoPlan& plan);

/// [B, Cin, Hc, Wc] -> [B, Cout, Hf, Wf]: the same with the transposed contraction.
at::Tensor disco_conv_transpose(const at::Tensor& x, const at::Tensor& weight,
                                const at::Tensor& bias, const DiscoPlan& plan);

}  // namespace offgrid::ops
