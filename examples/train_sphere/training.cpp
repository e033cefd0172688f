#include "train_sphere/training.h"

#include <algorithm>
#include <limits>

#include <ATen/ATen.h>

#include "offgrid/nn/ensemble.h"
#include "offgrid/train/fused_adam.h"

#include "common/trainer.h"
#include "train_sphere/chains.h"
#include "train_sphere/forecaster.h"
#include "train_sphere/map.h"
#include "train_sphere/scores.h"

namespace offgrid::examples {
namespace {

using at::Tensor;

struct Settings {
  int64_t epochs;
  int64_t batch_size;
  double learning_rate;
  int64_t members;
  int64_t rollout;
};

Settings read_settings(Configuration& config, bool has_data) {
  return {.epochs = config.integer(Part::kSchedule, "epochs", 0, has_data ? 20 : 6),
          .batch_size = config.integer(Part::kBatching, "batch-size", 1, 4),
          .learning_rate = config.positive(Part::kSchedule, "lr", 0.003),
          .members = config.integer(Part::kData, "ensemble", 1, 1),
          .rollout = config.integer(Part::kBatching, "rollout", 1, 1)};
}

// A short record of real weather is soon learnt by heart. The default pulls the weights back by
// about as much in each epoch, however many steps that has.
double read_weight_decay(Configuration& config, const Design& design, int64_t steps_per_epoch,
                         bool has_data) {
  const double usual = std::min(3.0, 200 / static_cast<double>(steps_per_epoch + 1));
  // A run of offgrid 0.1 goes on as it began.
  return config.positive(Part::kSchedule, "weight-decay",
                         has_data && design.has_damping ? usual : 0.1);
}

// What training and testing share.
struct Session {
  [[nodiscard]] std::optional<double> lead_hours() const {
    const std::optional<double> hours = problem->weather.step_hours();
    return hours.has_value() ? std::optional(static_cast<double>(problem->lead) * *hours) : hours;
  }

  // `start` has this process's band of the fields at `times`.
  [[nodiscard]] Rollout roll_out(const Tensor& start, const Tensor& times) const {
    return {*model, start.unsqueeze(1).expand({-1, settings.members, -1, -1, -1}),
            archive.seconds(times), lead_hours().value_or(0), start.size(0) * settings.members};
  }

  const Problem* problem;
  Settings settings;
  Archive archive;
  Forecaster* model;
};

// [B, channels], by area and in units of each channel's scale: the squared error, or for an
// ensemble FourCastNet 3's loss. Its spectral term keeps each member as smooth as the truth.
Tensor loss_of(const Forecaster& model, const Tensor& forecasts, const Tensor& truth,
               const Tensor& is_missing, const ops::HarmonicPlan& plan) {
  const Tensor climate = model.band_of(model.climate);
  const Tensor members =
      ((forecasts - climate) / model.scale).masked_fill(is_missing.unsqueeze(1), 0);
  const Tensor wanted = ((truth - climate) / model.scale).masked_fill(is_missing, 0);
  if (members.size(1) == 1) {
    return nn::quadrature_s2((members.squeeze(1) - wanted).square(), plan.grid(),
                             /*normalize=*/true, model.domain);
  }
  const Tensor by_cell = nn::crps(members, wanted, plan.grid(), {}, std::nullopt, model.domain);
  return by_cell + 0.1 * nn::spectral_crps(members, wanted, plan, {}, model.domain);
}

void fit(Trainer& trainer, const Session& session, const Chains& chains, double weight_decay) {
  const Settings& settings = session.settings;
  const Archive& archive = session.archive;
  const Tensor all_times = chains.times.t().contiguous().to(archive.index_device());
  const Tensor coverage = chains.coverage.to(trainer.device(), at::kFloat);
  const ops::HarmonicPlan plan = spectrum_plan(session.problem->grid);
  const auto loss = [&](const Tensor& batch, int64_t /*step*/) {
    const Tensor times = all_times.index_select(1, batch);
    const Tensor start = session.model->band_of(archive.fields(times[0]));
    Rollout rollout = session.roll_out(start, times[0]);
    std::vector<Tensor> losses;
    for (int64_t step = 1; step <= settings.rollout; ++step) {
      const Tensor truth = session.model->band_of(archive.fields(times[step]));
      losses.push_back(
          loss_of(*session.model, rollout.next(), truth, (start + truth).isnan(), plan));
    }
    return (at::stack(losses) / coverage).mean();
  };
  // Odd filters on the latitude get only rounding errors as gradients, which a smaller eps follows.
  train::FusedAdamW optimizer(session.model->parameters(),
                              torch::optim::AdamWOptions().weight_decay(weight_decay).eps(1e-6));
  trainer.fit({.model = session.model,
               .optimizer = &optimizer,
               .samples = chains.times.size(0),
               .batch_size = settings.batch_size,
               .epochs = settings.epochs,
               .learning_rate = warm_cosine(settings.learning_rate, 0.05),
               .loss = loss,
               .steady_from = archive.is_on_device() ? std::optional<int64_t>(0) : std::nullopt});
}

struct Results {
  Scorecard scores;
  Spectra spectra;        // of the first step
  std::vector<Map> maps;  // of the last forecast's
};

void look_at_first_step(const Session& session, const Tensor& forecasts, const Tensor& truth,
                        const Tensor& is_missing, Results& results) {
  constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
  const Tensor members = forecasts.masked_fill(is_missing.unsqueeze(1), kNan);
  const Tensor mean = forecasts.mean(1);
  const bool is_ensemble = session.settings.members > 1;
  const std::string when = ", " + lead_time(1, session.lead_hours());
  results.spectra.add((is_ensemble ? "members" : "forecast") + when, members);
  results.spectra.add("truth", truth.masked_fill(is_missing, kNan));
  results.maps = {{"truth, " + session.problem->weather.names.front(), truth[-1][0]},
                  {is_ensemble ? "mean forecast" : "forecast", mean[-1][0]},
                  {"error", mean[-1][0] - truth[-1][0], true}};
  if (is_ensemble) {
    results.spectra.add("their mean", mean.masked_fill(is_missing, kNan));
    results.maps.push_back({"spread", forecasts[-1].select(1, 0).std(0), true});
  }
}

Results test(const Trainer& trainer, const Session& session, const Chains& chains) {
  const at::NoGradGuard no_gradient;
  // So that a later test of the same weights draws the same noise.
  at::manual_seed(trainer.seed());
  const Archive& archive = session.archive;
  Forecaster& model = *session.model;
  const int64_t steps = chains.times.size(1) - 1;
  Results results{
      .scores = {session.problem->grid, steps, session.settings.members, model.scale.size(0)},
      .spectra = {session.problem->grid, model.climate}};
  for (const Tensor& batch : chains.times.split(session.settings.batch_size)) {
    const Tensor times = batch.t().contiguous().to(archive.index_device());
    const Tensor start = archive.fields(times[0]);
    Rollout rollout = session.roll_out(model.band_of(start), times[0]);
    for (int64_t step = 1; (batch.slice(1, step) >= 0).any().item<bool>(); ++step) {
      const Tensor forecasts = [&] {
        const train::AutocastGuard autocast = trainer.autocast();
        return model.domain.all_gather(rollout.next(), -2, start.size(-2));
      }();
      const Tensor truth =
          archive.fields(times[step].clamp_min(0))
              .masked_fill((times[step] < 0).view({-1, 1, 1, 1}).to(trainer.device()),
                           std::numeric_limits<float>::quiet_NaN());
      results.scores.add(step - 1, forecasts, start, truth);
      if (step == 1) {
        look_at_first_step(session, forecasts, truth, start.isnan() | truth.isnan(), results);
      }
    }
  }
  return results;
}

void save(const Trainer& trainer, const Session& session, const Results& results) {
  using Path = const std::filesystem::path&;
  const Problem& problem = *session.problem;
  trainer.save_with_pictures(
      *session.model,
      {{"forecast.png", [&](Path path) { draw_maps(path, results.maps, problem.grid); }},
       {"error.svg",
        [&](Path path) {
          draw_chart(path, results.scores.chart(problem.weather, session.lead_hours()));
        }},
       {"spectrum.svg",
        [&](Path path) { draw_chart(path, results.spectra.chart(problem.weather)); }}});
}

}  // namespace

void train_and_test(const cxxopts::ParseResult& arguments) {
  Trainer trainer(arguments);
  Configuration& config = trainer.config();
  const std::string kind = choose_network(config);
  const Settings settings = read_settings(config, arguments.count("data") > 0);
  const int64_t test_steps =
      integer_or(arguments, "steps", 1, std::max<int64_t>(settings.rollout, 4));
  const Problem problem = read_problem(config, arguments);
  const Weather& weather = problem.weather;
  const Design design = read_design(config, arguments, kind, weather, settings.members > 1);
  TORCH_CHECK(design.noise_channels == 0 || settings.members > 1 || settings.epochs == 0,
              config.file(), ": takes noise, so training it needs an --ensemble of 2 or more");
  const Chains tested = test_chains(problem, test_steps);
  const Chains training = training_chains(problem, settings.rollout);

  Forecaster model(design, problem.grid, weather.longitudes, problem.survey.climate,
                   trainer.device());
  train::split_sample(model, trainer.domain());
  const Session session{.problem = &problem,
                        .settings = settings,
                        .archive = {weather, trainer.device()},
                        .model = &model};
  fit(trainer, session, training,
      read_weight_decay(config, design, training.times.size(0) / settings.batch_size,
                        arguments.count("data") > 0));
  if (!trainer.tests()) {
    return;
  }
  const Results results = test(trainer, session, tested);
  save(trainer, session, results);
  nlohmann::ordered_json metrics{{"data", weather.name},
                                 {"model", kind},
                                 {"ensemble", settings.members},
                                 {"lead", problem.lead},
                                 {"epochs", settings.epochs},
                                 {"train_steps", problem.train_steps},
                                 {"train_pairs", training.times.size(0)},
                                 {"test_pairs", tested.times.size(0)},
                                 {"channels", weather.names}};
  if (const std::optional<double> hours = session.lead_hours()) {
    metrics["lead_hours"] = *hours;
  }
  metrics.update(results.scores.first_step());
  for (const Tensor& share : tested.coverage.unbind()) {
    metrics["test_coverage"].push_back(share.item<double>());
  }
  metrics["by_step"] = results.scores.by_step();
  trainer.report(std::move(metrics));
}

}  // namespace offgrid::examples
