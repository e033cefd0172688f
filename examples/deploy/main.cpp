// Runs an AOTInductor package that calls offgrid's ops, such as the one that export.py writes.
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <string>
#include <vector>

#include <c10/core/InferenceMode.h>
#include <offgrid/io/npy.h>
#include <offgrid/runtime.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

int main(int argc, char** argv) try {
  if (argc < 4) {
    std::cerr << "usage: deploy MODEL.pt2 OUTPUT_FOLDER INPUT.npy...\n";
    return 2;
  }
  // Unless asked, a package does not check its inputs' dtypes and shapes, and misreads wrong ones.
  setenv("AOTI_RUNTIME_CHECK_INPUTS", "1", /*replace=*/0);
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  const c10::InferenceMode inference;
  torch::inductor::AOTIModelPackageLoader model(arguments[0]);
  const at::Device device(model.get_metadata().at("AOTI_DEVICE_KEY"));

  std::vector<at::Tensor> inputs;
  for (size_t i = 2; i < arguments.size(); ++i) {
    inputs.push_back(offgrid::io::read_npy(arguments[i]).to(device));
  }
  const std::vector<at::Tensor> outputs = model.run(inputs);
  offgrid::synchronize();  // a GPU reports a bad index only here

  const std::filesystem::path folder(arguments[1]);
  std::filesystem::create_directories(folder);
  for (size_t i = 0; i < outputs.size(); ++i) {
    const std::filesystem::path path = folder / ("output_" + std::to_string(i) + ".npy");
    offgrid::io::write_npy(path, outputs[i]);
    std::cout << path.string() << ": " << outputs[i].sizes() << " on " << device << '\n';
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
