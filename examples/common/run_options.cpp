#include "common/run_options.h"

#include <algorithm>

namespace offgrid::examples {

void add_run_options(cxxopts::Options& options, const std::string& default_out) {
  const auto text = [] { return cxxopts::value<std::string>(); };
  options.add_options(
      "Shared",
      {{"seed", "Seeds generated data, the weights and the order", number_value("0"), "N"},
       {"out", "Write the model, checkpoint, metrics and pictures here",
        text()->default_value(default_out), "DIR"},
       {"amp", "Mixed precision: off, bf16 or fp16", text(), "NAME"},
       {"weights", "Start from this model.safetensors; with --epochs 0, only test it", text(),
        "FILE"},
       {"resume", "Go on from this checkpoint, or from the one in --out if it has one",
        text()->implicit_value(""), "PATH"},
       {"checkpoint-every", "Seconds between checkpoints", number_value("60"), "X"},
       {"timeout", "Seconds to wait for the other processes", number_value("120"), "X"},
       {"deterministic", "Repeat bit for bit"},
       {"no-capture", "Never replay a step as a CUDA graph"}});
}

bool only_tests(const cxxopts::ParseResult& arguments) {
  return integer_or(arguments, "epochs", 0, 1) == 0;
}

std::optional<c10::ScalarType> amp_dtype(const std::string& name) {
  TORCH_CHECK(name == "off" || name == "bf16" || name == "fp16",
              "--amp must be off, bf16 or fp16, but is '", name, "'");
  if (name == "off") {
    return std::nullopt;
  }
  return name == "bf16" ? c10::kBFloat16 : c10::kHalf;
}

RunOptions::RunOptions(const cxxopts::ParseResult& arguments)
    : rendezvous(train::Rendezvous::from_environment()),
      device(chosen_device(arguments, rendezvous.value_or(train::Rendezvous()).local_rank)),
      out(arguments["out"].as<std::string>()),
      resume(text_option(arguments, "resume")),
      weights(text_option(arguments, "weights")),
      checkpoint_interval(positive_option(arguments, "checkpoint-every")),
      timeout(static_cast<int64_t>(1000 * std::min(positive_option(arguments, "timeout"), 1e6)) +
              1),
      captures(!arguments["no-capture"].as<bool>()) {
  TORCH_CHECK(!out.empty(), "--out must name a folder");
}

}  // namespace offgrid::examples
