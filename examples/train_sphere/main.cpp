// Trains a forecaster on the first four fifths of a sequence, and tests it once, on the rest.
#include <cstdlib>
#include <iostream>

#include <ATen/ATen.h>

#include "offgrid/train/fused_adam.h"

#include "common/trainer.h"
#include "train_sphere/forecaster.h"
#include "train_sphere/map.h"
#include "train_sphere/problem.h"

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
       {"lr", "AdamW's highest learning rate", number_value("0.003"), "X"}});
  add_run_options(options, "runs/sphere");
  return options;
}

struct Settings {
  int64_t epochs;
  int64_t batch_size;
  int64_t width;
  double learning_rate;
};

Settings read_settings(Configuration& config, bool has_data) {
  config.name_model("spherical_unet");
  return {.epochs = config.integer(Part::kSchedule, "epochs", 0, has_data ? 20 : 6),
          .batch_size = config.integer(Part::kBatching, "batch-size", 1, 4),
          .width = config.integer(Part::kModel, "width", 1, 16),
          .learning_rate = config.positive(Part::kSchedule, "lr", 0.003)};
}

// The forecasts that a stretch of time offers. A cell counts if it has a value at both ends.
struct Pairs {
  Tensor starts;    // int64 [pairs]: times of the data
  Tensor ends;      // the times that are `lead` steps later
  Tensor coverage;  // float64 [channels]: the share of the area that counts, over all pairs
};

Pairs pairs_within(const Problem& problem, int64_t first, int64_t last, const char* stretch) {
  const Weather& weather = problem.weather;
  const Tensor steps = weather.steps.slice(0, first, last);
  const Tensor later = steps + std::min(problem.lead, weather.steps[-1].item<int64_t>() + 1);
  const Tensor starts = at::isin(later, steps).nonzero().flatten();
  TORCH_CHECK(starts.numel() > 0, weather.name, ": has ", weather.steps.numel(),
              " time steps, too few for --lead ", problem.lead, ": no two in the ", stretch,
              " are that far apart",
              weather.step_hours ? c10::str(", at ", *weather.step_hours, " hours a step") : "");
  Pairs pairs{.starts = first + starts,
              .ends = first + at::searchsorted(steps, later.index_select(0, starts))};
  const Tensor is_missing = weather.fields.isnan();
  const Tensor gaps =
      (is_missing.index_select(0, pairs.starts) | is_missing.index_select(0, pairs.ends))
          .sum(0, /*keepdim=*/false, at::kInt);
  for (int64_t channel = 0; channel < gaps.size(0); ++channel) {
    TORCH_CHECK(gaps[channel].min().item<int64_t>() < starts.numel(), weather.name, ": '",
                weather.channels[channel], "' cannot be used: in the ", stretch,
                ", none of its cells has two values that are --lead apart. Choose other fields "
                "with --variable, or merge those that each cover a part of the time");
  }
  pairs.coverage = 1 - ops::quadrature_s2(gaps.to(at::kDouble) / starts.numel(), problem.grid,
                                          /*normalize=*/true);
  return pairs;
}

// The loss is the squared error by area, in units of each channel's scale.
void fit(Trainer& trainer, Forecaster& model, const Tensor& fields, const Pairs& pairs,
         const ops::SphereGrid& grid, const Settings& settings) {
  const Tensor starts = pairs.starts.to(fields.device());
  const Tensor ends = pairs.ends.to(fields.device());
  const Tensor coverage = pairs.coverage.to(fields.options());
  const auto loss = [&](const Tensor& members, int64_t /*step*/) {
    const Tensor now = fields.index_select(0, starts.index_select(0, members));
    const Tensor truth = fields.index_select(0, ends.index_select(0, members));
    const Tensor error = (model.forward(now) - truth).masked_fill((now + truth).isnan(), 0);
    return (ops::quadrature_s2((error / model.scale).square(), grid, /*normalize=*/true) / coverage)
        .mean();
  };
  // Odd filters on the latitude get only rounding errors as gradients, which a smaller eps follows.
  train::FusedAdamW optimizer(model.parameters(),
                              torch::optim::AdamWOptions().weight_decay(0.1).eps(1e-6));
  trainer.fit({.model = &model,
               .optimizer = &optimizer,
               .samples = starts.numel(),
               .batch_size = settings.batch_size,
               .epochs = settings.epochs,
               .learning_rate = warm_cosine(settings.learning_rate, 0.05),
               .loss = loss,
               .steady_from = 0});
}

// For each channel, over the cells that count.
std::vector<double> rmse_by_area(const Tensor& errors, const Tensor& is_missing, const Pairs& pairs,
                                 const ops::SphereGrid& grid) {
  const Tensor squares = errors.to(at::kDouble).square().masked_fill_(is_missing, 0);
  const Tensor values =
      (ops::quadrature_s2(squares, grid, /*normalize=*/true).mean(0).cpu() / pairs.coverage).sqrt();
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

void test(const Trainer& trainer, Forecaster& model, const Problem& problem, const Tensor& fields,
          const Pairs& pairs, int64_t batch_size, nlohmann::ordered_json metrics) {
  const at::NoGradGuard no_gradient;
  const Tensor now = fields.index_select(0, pairs.starts.to(fields.device()));
  const Tensor truth = fields.index_select(0, pairs.ends.to(fields.device()));
  const Tensor is_missing = now.isnan() | truth.isnan();
  const Tensor forecast = forecast_all(trainer, model, now, batch_size);
  trainer.save(
      model, Picture{"forecast.png", [&](const std::filesystem::path& path) {
                       if (!draw_forecast(path, truth[-1][0], forecast[-1][0], problem.grid,
                                          problem.weather.channels.front())) {
                         std::cerr << "forecast.png needs a build with stb (Debian: libstb-dev)\n";
                       }
                     }});
  metrics["test_rmse"] = rmse_by_area(forecast - truth, is_missing, pairs, problem.grid);
  metrics["persistence_rmse"] = rmse_by_area(now - truth, is_missing, pairs, problem.grid);
  for (const Tensor& share : pairs.coverage.unbind()) {
    metrics["test_coverage"].push_back(share.item<double>());
  }
  trainer.report(std::move(metrics));
}

int run(const cxxopts::ParseResult& arguments) {
  Trainer trainer(arguments);
  const Settings settings = read_settings(trainer.config(), arguments.count("data") > 0);
  at::globalContext().setAllowTF32CuBLAS(true);
  const Problem problem = read_problem(trainer.config(), arguments);
  const Weather& weather = problem.weather;
  const int64_t steps = weather.fields.size(0);
  const int64_t train_steps = steps * 4 / 5;
  const Pairs tested = pairs_within(problem, train_steps, steps, "last fifth");
  const Pairs training = pairs_within(problem, 0, train_steps, "first four fifths");

  Forecaster model(problem.grid, weather.fields.slice(0, 0, train_steps), settings.width);
  model.to(trainer.device());
  const Tensor fields = weather.fields.to(trainer.device());
  fit(trainer, model, fields, training, problem.grid, settings);
  if (trainer.is_leader()) {
    nlohmann::ordered_json metrics{{"data", weather.name},
                                   {"lead", problem.lead},
                                   {"epochs", settings.epochs},
                                   {"train_steps", train_steps},
                                   {"train_pairs", training.starts.numel()},
                                   {"test_pairs", tested.starts.numel()},
                                   {"channels", weather.channels}};
    if (weather.step_hours.has_value()) {
      metrics["lead_hours"] = static_cast<double>(problem.lead) * *weather.step_hours;
    }
    test(trainer, model, problem, fields, tested, settings.batch_size, std::move(metrics));
  }
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace offgrid::examples

int main(int argc, char** argv) {
  using namespace offgrid::examples;
  return run_program(declare_options, argc, argv, run);
}
