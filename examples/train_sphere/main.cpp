// Trains a forecaster on the first four fifths of a sequence, and tests it once, on the rest.
#include <chrono>
#include <cstdlib>
#include <iostream>

#include <ATen/ATen.h>
#include <torch/optim/adamw.h>

#include "offgrid/runtime.h"

#include "common/command_line.h"
#include "common/json_text.h"
#include "common/learning_curve.h"
#include "common/progress.h"
#include "common/schedule.h"
#include "common/weights.h"
#include "train_sphere/forecaster.h"
#include "train_sphere/map.h"
#include "train_sphere/weather.h"

namespace offgrid::examples {
namespace {

using at::Tensor;

cxxopts::Options declare_options() {
  cxxopts::Options options("train_sphere", "Forecasts global fields with a spherical U-Net.");
  const auto text = [] { return cxxopts::value<std::string>(); };
  options.add_options(
      "",
      {{"data",
        "A NetCDF file, or a .npy array [time, channel, latitude, longitude] (default: generated)",
        text(), "FILE"},
       {"variable", "A NetCDF variable to use; may be repeated (default: all)",
        cxxopts::value<std::vector<std::string>>(), "NAME"},
       {"grid",
        "The kind of grid, if not equiangular or the one that a NetCDF file's latitudes show",
        text(), "NAME"},
       {"lead", "Steps to forecast ahead", number_value("4"), "N"},
       {"epochs", "Passes over the training steps (default: 20 with --data, else 6)", text(), "N"},
       {"batch-size", "Forecasts in a step", number_value("4"), "N"},
       {"width", "Features on the finest grid", number_value("16"), "N"},
       {"lr", "AdamW's highest learning rate", number_value("0.003"), "X"},
       {"seed", "Seeds the generated data, the weights and the order", number_value("0"), "N"},
       {"out", "Write model.safetensors, loss.svg and forecast.png here",
        text()->default_value("runs/sphere"), "DIR"}});
  return options;
}

struct Settings {
  at::Device device;
  int64_t lead;
  int64_t epochs;
  int64_t batch_size;
  int64_t width;
  double learning_rate;
  std::filesystem::path out;
};

Settings read_settings(const cxxopts::ParseResult& arguments) {
  const int64_t usual_epochs = arguments.count("data") > 0 ? 20 : 6;
  return {.device = chosen_device(arguments),
          .lead = integer_option(arguments, "lead", 1),
          .epochs =
              arguments.count("epochs") > 0 ? integer_option(arguments, "epochs", 1) : usual_epochs,
          .batch_size = integer_option(arguments, "batch-size", 1),
          .width = integer_option(arguments, "width", 1),
          .learning_rate = positive_option(arguments, "lr"),
          .out = arguments["out"].as<std::string>()};
}

Weather chosen_weather(const cxxopts::ParseResult& arguments) {
  const bool has_variables = arguments.count("variable") > 0;
  const bool has_grid = arguments.count("grid") > 0;
  if (arguments.count("data") == 0) {
    TORCH_CHECK(!has_variables && !has_grid, "--variable and --grid need --data");
    return generate_weather();
  }
  return read_weather(arguments["data"].as<std::string>(),
                      has_variables ? arguments["variable"].as<std::vector<std::string>>()
                                    : std::vector<std::string>(),
                      has_grid ? std::optional(arguments["grid"].as<std::string>()) : std::nullopt);
}

// Returns the mean loss of each epoch: the squared error by area, in units of each channel's scale.
std::vector<double> fit(Forecaster& model, const Tensor& history, const ops::SphereGrid& grid,
                        const Settings& settings) {
  const int64_t pairs = history.size(0) - settings.lead;
  torch::optim::AdamW optimizer(model.parameters(), torch::optim::AdamWOptions().weight_decay(0.1));
  std::vector<double> losses;
  int64_t seen = 0;
  for (int64_t epoch = 0; epoch < settings.epochs; ++epoch) {
    const Tensor total = at::zeros({}, settings.device);
    for (const Tensor& starts :
         at::randperm(pairs, at::kLong).to(settings.device).split(settings.batch_size)) {
      seen += starts.numel();
      optimizer.param_groups().front().options().set_lr(settings.learning_rate *
                                                        warm_cosine(seen, pairs * settings.epochs));
      const Tensor error = model.forward(history.index_select(0, starts)) -
                           history.index_select(0, starts + settings.lead);
      const Tensor loss =
          ops::quadrature_s2((error / model.scale).square(), grid, /*normalize=*/true).mean();
      optimizer.zero_grad();
      loss.backward();
      optimizer.step();
      total.add_(loss.detach(), starts.numel());
    }
    losses.push_back(total.item<double>() / static_cast<double>(pairs));
    finish_epoch(losses, settings.epochs);
  }
  return losses;
}

// For each channel.
std::vector<double> rmse_by_area(const Tensor& errors, const ops::SphereGrid& grid) {
  const Tensor values =
      ops::quadrature_s2(errors.to(at::kDouble).square(), grid, /*normalize=*/true)
          .mean(0)
          .sqrt()
          .cpu();
  return {values.const_data_ptr<double>(), values.const_data_ptr<double>() + values.numel()};
}

void write_results(const Forecaster& model, const Weather& weather,
                   const std::vector<double>& losses, const Tensor& truth, const Tensor& forecast,
                   const Settings& settings) {
  save_weights(model, settings.out / "model.safetensors",
               {{"format_version", "1"},
                {"model", "spherical_unet"},
                {"config", to_text({{"grid", weather.grid.kind()},
                                    {"nlat", weather.grid.nlat()},
                                    {"nlon", weather.grid.nlon()},
                                    {"channels", weather.channels},
                                    {"width", settings.width},
                                    {"lead", settings.lead}})}});
  draw_learning_curve(settings.out / "loss.svg", {losses});
  const bool drew = draw_forecast(settings.out / "forecast.png", truth, forecast, weather.grid,
                                  weather.channels.front());
  std::cerr << "wrote model.safetensors" << (drew ? ", forecast.png" : "") << " and loss.svg to "
            << settings.out.string()
            << (drew ? "\n" : "; forecast.png needs a build with stb (Debian: libstb-dev)\n");
}

int run(const cxxopts::ParseResult& arguments) {
  const auto started = std::chrono::steady_clock::now();
  const Settings settings = read_settings(arguments);
  at::manual_seed(integer_option(arguments, "seed", 0));
  at::globalContext().setAllowTF32CuBLAS(true);
  const Weather weather = chosen_weather(arguments);
  const int64_t steps = weather.fields.size(0);
  const int64_t train_steps = steps * 4 / 5;
  TORCH_CHECK(std::min(train_steps, steps - train_steps) > settings.lead, weather.name, ": has ",
              steps, " time steps, too few for --lead ", settings.lead,
              ": the last fifth must hold more steps than that");
  std::filesystem::create_directories(settings.out);

  Forecaster model(weather.grid, weather.fields.slice(0, 0, train_steps), settings.width);
  model.to(settings.device);
  const Tensor fields = weather.fields.to(settings.device);
  const std::vector<double> losses =
      fit(model, fields.slice(0, 0, train_steps), weather.grid, settings);

  const c10::InferenceMode inference;
  const Tensor now = fields.slice(0, train_steps, -settings.lead);
  const Tensor truth = fields.slice(0, train_steps + settings.lead);
  std::vector<Tensor> batches = now.split(settings.batch_size);
  for (Tensor& batch : batches) {
    batch = model.forward(batch);
  }
  const Tensor forecast = at::cat(batches);
  synchronize();
  write_results(model, weather, losses, truth[-1][0], forecast[-1][0], settings);
  std::cout
      << to_text(
             {{"data", weather.name},
              {"device", settings.device.str()},
              {"lead", settings.lead},
              {"epochs", settings.epochs},
              {"train_steps", train_steps},
              {"train_loss", losses.back()},
              {"channels", weather.channels},
              {"test_rmse", rmse_by_area(forecast - truth, weather.grid)},
              {"persistence_rmse", rmse_by_area(now - truth, weather.grid)},
              {"seconds",
               std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count()}})
      << '\n';
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace offgrid::examples

int main(int argc, char** argv) {
  using namespace offgrid::examples;
  return run_program(declare_options, argc, argv, run);
}
