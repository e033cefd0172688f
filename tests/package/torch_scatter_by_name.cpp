// Calls one of torch_scatter's names, as a saved model does.
#include <iostream>

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/tensor.h>

int main() try {
  c10::Stack stack{at::tensor({1.0, 10.0}), at::tensor({1, 1}), 0, {}, {}};
  c10::Dispatcher::singleton().findSchemaOrThrow("torch_scatter::scatter_sum", "").callBoxed(stack);
  return stack.front().toTensor().equal(at::tensor({0.0, 11.0})) ? 0 : 2;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
