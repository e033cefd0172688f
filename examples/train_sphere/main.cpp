// The options of a program that trains a forecaster, or forecasts with one.
#include <cstdlib>

#include <ATen/Context.h>
#include <c10/util/env.h>

#include "common/run_options.h"
#include "train_sphere/predict.h"
#include "train_sphere/training.h"

namespace offgrid::examples {
namespace {

cxxopts::Options declare_options() {
  cxxopts::Options options("train_sphere", "Learns to forecast global fields, and forecasts them.");
  const auto text = [] { return cxxopts::value<std::string>(); };
  const auto texts = [] { return cxxopts::value<std::vector<std::string>>(); };
  options.add_options(
      "",
      {{"data",
        "NetCDF files, or .npy arrays [time, channel, latitude, longitude] (default: generated)",
        texts(), "FILE..."},
       {"more-files", "", texts()},
       {"variable", "A NetCDF variable to use; may be repeated (default: all)", texts(), "NAME"},
       {"grid",
        "The kind of grid, if not equiangular or the one that a NetCDF file's latitudes show",
        text(), "NAME"},
       {"memory", "Data larger than this many GiB are read as needed", number_value("4"), "X"},
       {"model", "unet, sfno or fcn3 (default: unet)", text(), "NAME"},
       {"width", "Features (default: 16 for unet, else 32)", text(), "N"},
       {"layers", "Blocks of sfno and fcn3", number_value("4"), "N"},
       {"scale-factor", "How much coarser their inner grid is (default: 1 up to 64 rows, else 2)",
        text(), "N"},
       {"zenith", "yes or no: show the network the sun (default: yes for those two, with dates)",
        text(), "NAME"},
       {"lead", "The data's steps in one step of the model", number_value("4"), "N"},
       {"rollout", "Steps of the model to train through", number_value("1"), "N"},
       {"ensemble", "Members; from 2 on, the loss is the CRPS", number_value("1"), "N"},
       {"steps", "Steps of the model to test (default: 4) or to predict (default: 10)", text(),
        "N"},
       {"epochs", "Passes over the training steps (default: 20 with --data, else 6)", text(), "N"},
       {"batch-size", "Forecasts in a step", number_value("4"), "N"},
       {"lr", "AdamW's highest learning rate", number_value("0.003"), "X"},
       {"weight-decay", "AdamW's (default: with --data, 3, or less if an epoch is long)", text(),
        "X"}});
  options.add_options(
      "Forecast",
      {{"predict", "Forecast from these fields with --weights, and do not train", texts(),
        "FILE..."},
       {"from", "The step to start from, counted from 0 (default: the last)", text(), "N"},
       {"lead-hours", "The hours in one step of the model, if its file does not say", text(),
        "X"}});
  add_run_options(options, "runs/sphere");
  add_split_option(options, "the latitudes of each field");
  options.parse_positional("more-files");
  options.positional_help("");
  return options;
}

int run(const cxxopts::ParseResult& arguments) {
  const bool predicts = arguments.count("predict") > 0;
  for (const char* option :
       {"data", "memory", "rollout", "epochs", "lr", "weight-decay", "resume", "split"}) {
    TORCH_CHECK(!predicts || arguments.count(option) == 0, "--", option,
                " is for training, and not for --predict");
  }
  for (const char* option : {"from", "lead-hours"}) {
    TORCH_CHECK(predicts || arguments.count(option) == 0, "--", option, " needs --predict");
  }
  // cuBLAS obeys that variable by itself, and offgrid's kernels follow this switch.
  at::globalContext().setAllowTF32CuBLAS(c10::utils::get_env("NVIDIA_TF32_OVERRIDE") != "0");
  (predicts ? predict : train_and_test)(arguments);
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace offgrid::examples

int main(int argc, char** argv) {
  using namespace offgrid::examples;
  return run_program(declare_options, argc, argv, run);
}
