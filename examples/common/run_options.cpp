#include "common/run_options.h"

#include <algorithm>

namespace offgrid::examples {

namespace fs = std::filesystem;

void add_run_options(cxxopts::Options& options, const std::string& default_out) {
  const auto text = [] { return cxxopts::value<std::string>(); };
  options.add_options(
      "Shared",
      {{"seed", "Seeds generated data, the weights and the order", number_value("0"), "N"},
       {"out", "Write the model, checkpoint, metrics and pictures here",
        text()->default_value(default_out), "DIR"},
       {"amp", "Mixed precision: off, bf16 or fp16", text(), "NAME"},
       {"weights", "Start from this model.safetensors", text(), "FILE"},
       {"resume", "Go on from this checkpoint, or from the one in --out if it has one",
        text()->implicit_value(""), "PATH"},
       {"checkpoint-every", "Seconds between checkpoints", number_value("60"), "X"},
       {"timeout", "Seconds to wait for the other processes", number_value("120"), "X"},
       {"deterministic", "Repeat bit for bit"},
       {"no-capture", "Never replay a step as a CUDA graph"}});
}

RunOptions::RunOptions(const cxxopts::ParseResult& arguments, const std::string& amp_on_gpu)
    : rendezvous(train::Rendezvous::from_environment()),
      device(chosen_device(arguments, rendezvous.value_or(train::Rendezvous()).local_rank)),
      seed(integer_option(arguments, "seed", 0)),
      amp(text_option(arguments, "amp").value_or(device.is_cuda() ? amp_on_gpu : "off")),
      out(arguments["out"].as<std::string>()),
      weights(text_option(arguments, "weights")),
      checkpoint_interval(positive_option(arguments, "checkpoint-every")),
      timeout(static_cast<int64_t>(1000 * std::min(positive_option(arguments, "timeout"), 1e6)) +
              1),
      deterministic(arguments["deterministic"].as<bool>()),
      captures(!arguments["no-capture"].as<bool>()) {
  TORCH_CHECK(amp == "off" || amp == "bf16" || amp == "fp16",
              "--amp must be off, bf16 or fp16, but is '", amp, "'");
  if (amp != "off") {
    amp_dtype = amp == "bf16" ? c10::kBFloat16 : c10::kHalf;
  }
  if (const std::optional<std::string> named = text_option(arguments, "resume")) {
    fs::path path = named->empty() ? checkpoint() : fs::path(*named);
    path = fs::is_directory(path) || path == out ? path / checkpoint().filename() : path;
    // So the same command starts a job and restarts it.
    const bool is_own =
        fs::absolute(path).lexically_normal() == fs::absolute(checkpoint()).lexically_normal();
    TORCH_CHECK(fs::exists(path) || is_own, "--resume: ", path.string(), " does not exist");
    resume = fs::exists(path) ? std::optional(path) : std::nullopt;
  }
}

}  // namespace offgrid::examples
