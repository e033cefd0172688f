// What every example program's main function does.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

// A comma may be part of a file's name.
#define CXXOPTS_VECTOR_DELIMITER '\0'

#include <c10/core/Device.h>
#include <cxxopts.hpp>

namespace offgrid::examples {

// Adds --device and --help, parses the arguments and returns what `body` does. An error becomes a
// message on standard error and the exit status 1, and so does output that could not be written.
int run_program(cxxopts::Options (*declare_options)(), int argc, const char* const* argv,
                const std::function<int(const cxxopts::ParseResult&)>& body);

// --device, or a GPU if there is one. Plain "cuda" is the GPU `usual_gpu`.
c10::Device chosen_device(const cxxopts::ParseResult& arguments, int64_t usual_gpu = 0);

std::optional<std::string> text_option(const cxxopts::ParseResult& arguments,
                                       const std::string& name);

// Numeric options are declared as text, so that a bad value's message can name the option.
std::shared_ptr<cxxopts::Value> number_value(const std::string& default_value);
int64_t integer_option(const cxxopts::ParseResult& arguments, const std::string& name,
                       int64_t least);
double positive_option(const cxxopts::ParseResult& arguments, const std::string& name);

// For options whose default depends on others.
int64_t integer_or(const cxxopts::ParseResult& arguments, const std::string& name, int64_t least,
                   int64_t usual);
double positive_or(const cxxopts::ParseResult& arguments, const std::string& name, double usual);

}  // namespace offgrid::examples
