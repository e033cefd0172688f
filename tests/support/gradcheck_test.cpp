#include "support/gradcheck.h"

namespace offgrid::test {
namespace {

Tensors cube(const Tensors& x) { return {x[0].pow(3)}; }

// The right value, but a third of the gradient.
Tensors cube_with_wrong_slope(const Tensors& x) { return {x[0] * x[0].detach().square()}; }

// The right value and gradient, but no curvature.
Tensors cube_without_curvature(const Tensors& x) {
  const Tensor fixed = x[0].detach();
  return {fixed.pow(3) + 3 * fixed.square() * (x[0] - fixed)};
}

TEST(Gradcheck, TellsRightFromWrong) {
  for (const int64_t size : {5, 500}) {
    const Tensors x{at::rand({size}, at::kDouble) + 1};
    EXPECT_TRUE(gradcheck(cube, x));
    EXPECT_TRUE(gradgradcheck(cube, x));
    EXPECT_FALSE(gradcheck(cube_with_wrong_slope, x));
    EXPECT_TRUE(gradcheck(cube_without_curvature, x));
    EXPECT_FALSE(gradgradcheck(cube_without_curvature, x));
  }
}

}  // namespace
}  // namespace offgrid::test
