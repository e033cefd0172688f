#include "common/run_options.h"

#include <algorithm>

namespace offgrid::examples {
namespace {

c10::Device chosen_message_device(const cxxopts::ParseResult& arguments, c10::Device device) {
  const std::string backend =
      text_option(arguments, "backend").value_or(device.is_cuda() ? "nccl" : "gloo");
  TORCH_CHECK(backend == "gloo" || backend == "nccl", "--backend must be gloo or nccl, but is '",
              backend, "'");
  TORCH_CHECK(backend == "gloo" || device.is_cuda(), "--backend nccl needs a GPU");
  return backend == "gloo" ? c10::kCPU : device;
}

}  // namespace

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
       {"backend", "nccl (default on a GPU), or gloo, with which processes can share one", text(),
        "NAME"},
       {"deterministic", "Repeat bit for bit"},
       {"no-capture", "Never replay a step as a CUDA graph"}});
}

void add_split_option(cxxopts::Options& options, const std::string& parts) {
  options.add_options("Shared", {{"split", "Divide " + parts + " among this many processes",
                                  cxxopts::value<std::string>(), "N"}});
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
      message_device(chosen_message_device(arguments, device)),
      out(arguments["out"].as<std::string>()),
      resume(text_option(arguments, "resume")),
      weights(text_option(arguments, "weights")),
      checkpoint_interval(positive_option(arguments, "checkpoint-every")),
      timeout(static_cast<int64_t>(1000 * std::min(positive_option(arguments, "timeout"), 1e6)) +
              1),
      // A CUDA graph cannot hold a model's messages if they pass through the CPU.
      captures(!arguments["no-capture"].as<bool>() &&
               (!rendezvous.has_value() || message_device == device)) {
  TORCH_CHECK(!out.empty(), "--out must name a folder");
  if (arguments.count("split") > 0) {
    split = integer_option(arguments, "split", 1);
    const int64_t processes = rendezvous.value_or(train::Rendezvous()).world_size;
    TORCH_CHECK(processes % *split == 0, "--split ", *split,
                " must divide the number of processes, ", "which is ", processes,
                "; start them with torchrun --no-python");
  }
}

}  // namespace offgrid::examples
