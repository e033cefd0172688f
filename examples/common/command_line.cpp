#include "common/command_line.h"

#include <charconv>
#include <cmath>
#include <cstdlib>
#include <iostream>
#include <optional>
#include <vector>

#include <fcntl.h>
#include <torch/cuda.h>
#include <unistd.h>

#include "common/stop_signal.h"

namespace offgrid::examples {
namespace {

template <class Number>
std::optional<Number> parse(const std::string& text) {
  Number value{};
  const char* end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data(), end, value);
  return parsed.ec == std::errc() && parsed.ptr == end ? std::optional(value) : std::nullopt;
}

int64_t gpu_count() { return OFFGRID_CUDA ? static_cast<int64_t>(torch::cuda::device_count()) : 0; }

// cxxopts takes a value that may be left out only after '='.
cxxopts::ParseResult parse_words(cxxopts::Options& options, std::vector<std::string> words) {
  std::vector<const char*> joined;
  for (size_t i = 0; i < words.size(); ++i) {
    std::string& word = words[i];
    if (word == "--resume" && i + 1 < words.size() && !words[i + 1].starts_with('-')) {
      word += "=" + words[++i];
    }
    joined.push_back(word.c_str());
  }
  return options.parse(static_cast<int>(joined.size()), joined.data());
}

// The next file to be opened would take the number of a closed stream, and get its text.
void hold_closed_streams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0) {
      open("/dev/null", O_RDONLY);
    }
  }
}

}  // namespace

int run_program(cxxopts::Options (*declare_options)(), int argc, const char* const* argv,
                const std::function<int(const cxxopts::ParseResult&)>& body) {
  hold_closed_streams();
  cxxopts::Options options = declare_options();
  options.set_width(100);
  options.add_option("", {"device", "cpu, cuda or cuda:N (default: the GPU if there is one)",
                          cxxopts::value<std::string>(), "NAME"});
  options.add_option("", {"h,help", "Print this help"});
  try {
    const cxxopts::ParseResult arguments = parse_words(options, {argv, argv + argc});
    int status = EXIT_SUCCESS;
    if (arguments.count("help") > 0) {
      std::cout << options.help();
    } else {
      TORCH_CHECK(arguments.unmatched().empty(), "unexpected argument '",
                  arguments.unmatched().front(), "'; see --help");
      status = body(arguments);
    }
    TORCH_CHECK(std::cout.flush().good(), "standard output cannot be written");
    return status;
  } catch (const Stopped& stopped) {
    std::cerr << options.program() << ": " << stopped.what() << '\n';
    return stopped.status;
  } catch (const c10::Error& error) {
    std::cerr << options.program() << ": " << error.what_without_backtrace() << '\n';
  } catch (const std::exception& error) {
    std::cerr << options.program() << ": " << error.what() << '\n';
  }
  return EXIT_FAILURE;
}

c10::Device chosen_device(const cxxopts::ParseResult& arguments, int64_t usual_gpu) {
  const std::string name =
      text_option(arguments, "device").value_or(gpu_count() > 0 ? "cuda" : "cpu");
  if (name == "cpu") {
    return c10::kCPU;
  }
  const std::string prefix = "cuda:";
  const std::string numbered = name == "cuda" ? prefix + std::to_string(usual_gpu) : name;
  const int64_t index = numbered.starts_with(prefix)
                            ? parse<int64_t>(numbered.substr(prefix.size())).value_or(-1)
                            : -1;
  TORCH_CHECK(index >= 0, "--device must be cpu, cuda or cuda:N, but is '", name, "'");
  TORCH_CHECK(OFFGRID_CUDA, "--device ", name, ": this program was built without CUDA");
  TORCH_CHECK(index < gpu_count(), "--device ", numbered, ": this machine has ", gpu_count(),
              " GPUs");
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(index)};
}

std::optional<std::string> text_option(const cxxopts::ParseResult& arguments,
                                       const std::string& name) {
  return arguments.count(name) > 0 ? std::optional(arguments[name].as<std::string>())
                                   : std::nullopt;
}

std::shared_ptr<cxxopts::Value> number_value(const std::string& default_value) {
  return cxxopts::value<std::string>()->default_value(default_value);
}

int64_t integer_option(const cxxopts::ParseResult& arguments, const std::string& name,
                       int64_t least) {
  const auto text = arguments[name].as<std::string>();
  const int64_t value = parse<int64_t>(text).value_or(least - 1);
  TORCH_CHECK(value >= least, "--", name, " must be a whole number of at least ", least,
              ", but is '", text, "'");
  return value;
}

double positive_option(const cxxopts::ParseResult& arguments, const std::string& name) {
  const auto text = arguments[name].as<std::string>();
  const double value = parse<double>(text).value_or(0);
  TORCH_CHECK(value > 0 && std::isfinite(value), "--", name, " must be a positive number, but is '",
              text, "'");
  return value;
}

int64_t integer_or(const cxxopts::ParseResult& arguments, const std::string& name, int64_t least,
                   int64_t usual) {
  return arguments.count(name) > 0 ? integer_option(arguments, name, least) : usual;
}

double positive_or(const cxxopts::ParseResult& arguments, const std::string& name, double usual) {
  return arguments.count(name) > 0 ? positive_option(arguments, name) : usual;
}

}  // namespace offgrid::examples
