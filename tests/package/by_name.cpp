// Calls an op by name, with none of offgrid's headers. An argument is a library to load first.
#include <iostream>

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/tensor.h>
#include <dlfcn.h>

int main(int argc, char** argv) try {
  TORCH_CHECK(argc < 2 || dlopen(argv[1], RTLD_NOW) != nullptr, dlerror());
  c10::Stack stack{at::tensor({1.0, 10.0}), at::tensor({0, 1, 1, 1}).view({2, 2}), {}, "sum", {}};
  c10::Dispatcher::singleton().findSchemaOrThrow("offgrid::gather_reduce", "").callBoxed(stack);
  return stack.front().toTensor().equal(at::tensor({0.0, 11.0})) ? 0 : 2;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
