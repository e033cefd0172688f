// What every example program's main function does.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

// A comma may be part of a file's name.
#define CXXOPTS_VECTOR_DELIMITER '\0'

#include <c10/core/Device.h>
#include <cxxopts.hpp>

namespace offgrid::examples {

// Adds --device and --help, parses the arguments and returns what `body` does. An error becomes a
// message on standard error and the exit status 1.
int run_program(cxxopts::Options (*declare_options)(), int argc, const char* const* argv,
                const std::function<int(const cxxopts::ParseResult&)>& body);

// --device, or the GPU if there is one.
c10::Device chosen_device(const cxxopts::ParseResult& arguments);

// Numeric options are declared as text, so that a bad value's message can name the option.
std::shared_ptr<cxxopts::Value> number_value(const std::string& default_value);
int64_t integer_option(const cxxopts::ParseResult& arguments, const std::string& name,
                       int64_t least);
double positive_option(const cxxopts::ParseResult& arguments, const std::string& name);

}  // namespace offgrid::examples
