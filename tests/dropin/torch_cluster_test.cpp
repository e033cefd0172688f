// torch_cluster's ops, called by name as a saved model would.
#include <ATen/core/dispatch/Dispatcher.h>

#include "support/testing.h"

namespace offgrid::test {
namespace {

class ClusterDropIn : public DeviceTest {
 protected:
  static Tensor call(const std::string& name, c10::Stack stack) {
    const auto op =
        c10::Dispatcher::singleton().findSchemaOrThrow(("torch_cluster::" + name).c_str(), "");
    op.schema().checkAndNormalizeInputs(stack);
    op.callBoxed(stack);
    return stack.front().toTensor();
  }

  // Two sets on a line.
  static Tensor line() { return floats({0, 1, 3, 7, 0, 5, 6}).unsqueeze(1); }
  static Tensor offsets() { return longs({0, 4, 7}); }
};

TEST_P(ClusterDropIn, SamplesAShareOfEachSet) {
  EXPECT_TRUE(same(call("fps", {line(), offsets(), floats({0.6}).squeeze(), false}),
                   longs({0, 3, 2, 4, 6})));
  const Tensor random = call("fps", {line(), offsets(), floats({1, 0.1}), true});
  EXPECT_TRUE(holds(std::get<0>(random.slice(0, 0, 4).sort()), {0, 1, 2, 3}));
  EXPECT_GE(random[4].item<int64_t>(), 4);
}

TEST_P(ClusterDropIn, PutsCentresInTheFirstRow) {
  const Tensor y = floats({2.5, 2.4}).unsqueeze(1);
  EXPECT_TRUE(holds(call("knn", {line(), y, offsets(), longs({0, 1, 2}), 2, false, 1}),
                    {0, 0, 1, 1, 2, 1, 4, 5}));
  const c10::IValue none;
  EXPECT_TRUE(holds(call("radius", {line(), y, none, none, 1.45, 32, 1}), {0, 1, 1, 2, 1, 2}));
  EXPECT_TRUE(holds(call("radius", {line(), line(), offsets(), offsets(), 3.5, 1, 1, true}),
                    {0, 1, 2, 5, 6, 1, 0, 0, 6, 5}));
}

OFFGRID_ON_EACH_DEVICE(ClusterDropIn);

}  // namespace
}  // namespace offgrid::test
