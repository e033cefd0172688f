// Trains a forecaster on the first four fifths of a sequence, and tests it once, on the rest.
#include <cstdlib>
#include <iostream>

#include <ATen/ATen.h>

#include "offgrid/train/fused_adam.h"

#include "common/trainer.h"
#include "train_sphere/forecaster.h"
#include "train_sphere/map.h"
#include "train_sphere/weather.h"

namespace offgrid::examples {
namespace {

using at::Tensor;

constexpr const char* kModelName = "spherical_unet";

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
       {"lr", "AdamW's highest learning rate", number_value("0.003"), "X"}});
  add_run_options(options, "runs/sphere");
  return options;
}

struct Settings {
  int64_t lead;
  int64_t epochs;
  int64_t batch_size;
  int64_t width;
  double learning_rate;
};

Settings read_settings(const cxxopts::ParseResult& arguments) {
  return {.lead = integer_option(arguments, "lead", 1),
          .epochs = integer_or(arguments, "epochs", 0, arguments.count("data") > 0 ? 20 : 6),
          .batch_size = integer_option(arguments, "batch-size", 1),
          .width = integer_option(arguments, "width", 1),
          .learning_rate = positive_option(arguments, "lr")};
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

// The loss is the squared error by area, in units of each channel's scale.
void fit(Trainer& trainer, Forecaster& model, const Tensor& history, const ops::SphereGrid& grid,
         const Settings& settings) {
  const auto loss = [&](const Tensor& starts, int64_t /*step*/) {
    const Tensor error = model.forward(history.index_select(0, starts)) -
                         history.index_select(0, starts + settings.lead);
    return ops::quadrature_s2((error / model.scale).square(), grid, /*normalize=*/true).mean();
  };
  // Odd filters on the latitude get only rounding errors as gradients, which a smaller eps follows.
  train::FusedAdamW optimizer(model.parameters(),
                              torch::optim::AdamWOptions().weight_decay(0.1).eps(1e-6));
  trainer.fit({.name = kModelName,
               .model = &model,
               .optimizer = &optimizer,
               .samples = history.size(0) - settings.lead,
               .batch_size = settings.batch_size,
               .epochs = settings.epochs,
               .learning_rate = warm_cosine(settings.learning_rate, 0.05),
               .loss = loss,
               .steady_from = 0});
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

Tensor forecast_all(const Trainer& trainer, Forecaster& model, const Tensor& now,
                    int64_t batch_size) {
  const train::AutocastGuard autocast = trainer.autocast();
  std::vector<Tensor> batches = now.split(batch_size);
  for (Tensor& batch : batches) {
    batch = model.forward(batch);
  }
  return at::cat(batches);
}

void write_results(const Trainer& trainer, const Forecaster& model, const Weather& weather,
                   const Tensor& truth, const Tensor& forecast, const Settings& settings) {
  trainer.save(model, kModelName,
               {{"grid", weather.grid.kind()},
                {"nlat", weather.grid.nlat()},
                {"nlon", weather.grid.nlon()},
                {"channels", weather.channels},
                {"width", settings.width},
                {"lead", settings.lead}});
  if (!draw_forecast(trainer.out() / "forecast.png", truth, forecast, weather.grid,
                     weather.channels.front())) {
    std::cerr << "forecast.png needs a build with stb (Debian: libstb-dev)\n";
  }
}

int run(const cxxopts::ParseResult& arguments) {
  Trainer trainer{RunOptions(arguments)};
  const Settings settings = read_settings(arguments);
  at::globalContext().setAllowTF32CuBLAS(true);
  const Weather weather = chosen_weather(arguments);
  const int64_t steps = weather.fields.size(0);
  const int64_t train_steps = steps * 4 / 5;
  TORCH_CHECK(std::min(train_steps, steps - train_steps) > settings.lead, weather.name, ": has ",
              steps, " time steps, too few for --lead ", settings.lead,
              ": the last fifth must hold more steps than that");

  Forecaster model(weather.grid, weather.fields.slice(0, 0, train_steps), settings.width);
  model.to(trainer.device());
  const Tensor fields = weather.fields.to(trainer.device());
  fit(trainer, model, fields.slice(0, 0, train_steps), weather.grid, settings);
  if (trainer.is_leader()) {
    const at::NoGradGuard no_gradient;
    const Tensor now = fields.slice(0, train_steps, -settings.lead);
    const Tensor truth = fields.slice(0, train_steps + settings.lead);
    const Tensor forecast = forecast_all(trainer, model, now, settings.batch_size);
    write_results(trainer, model, weather, truth[-1][0], forecast[-1][0], settings);
    trainer.report({{"data", weather.name},
                    {"lead", settings.lead},
                    {"epochs", settings.epochs},
                    {"train_steps", train_steps},
                    {"channels", weather.channels},
                    {"test_rmse", rmse_by_area(forecast - truth, weather.grid)},
                    {"persistence_rmse", rmse_by_area(now - truth, weather.grid)}});
  }
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace offgrid::examples

int main(int argc, char** argv) {
  using namespace offgrid::examples;
  return run_program(declare_options, argc, argv, run);
}
