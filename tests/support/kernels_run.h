// Asserts which kernels ran.
#pragma once

#include <functional>
#include <string>

#include "support/testing.h"

namespace offgrid::test {

// The names, as core::KernelLog gives them, of the kernels that `action` starts.
Names kernels_of(const std::function<void()>& action);

// Whether one of `kernels` matches the regular expression in some part.
testing::AssertionResult has_kernel(const Names& kernels, const std::string& pattern);

// Whether the GPU is a Hopper, and the build has code for it.
bool can_run_hopper_kernels();

}  // namespace offgrid::test
