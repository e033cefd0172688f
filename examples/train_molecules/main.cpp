// Trains an interatomic potential on energies and forces, or runs molecular dynamics with one.
#include <cstdlib>

#include <ATen/ATen.h>

#include "common/fingerprint.h"
#include "train_molecules/tasks.h"

namespace offgrid::examples {
namespace {

constexpr double kUsualCutoff = 5;
constexpr double kArgonCutoff = 8;

struct Recipe {
  int64_t hidden;
  int64_t epochs;
  double learning_rate;
  double weight_decay;
  bool shared_interactions = false;
  std::optional<double> max_gradient_norm;
};

// A network with many weights learns few structures by heart, and does worse on others. But
// the strong decay that prevents this would wear away pretrained weights.
Recipe usual_recipe(const ForceData& data, bool is_generated, bool is_tuning) {
  constexpr int64_t kManyStructures = 500;
  if (is_generated || data.train.size() >= kManyStructures) {
    return {128, is_generated ? 10 : 300, 0.001, 0.01};
  }
  return {64, 150, is_tuning ? 0.0003 : 0.003, is_tuning ? 0.01 : 0.6, true, 1};
}

cxxopts::Options declare_options() {
  cxxopts::Options options("train_molecules",
                           "Learns the energies and forces of atoms, or moves them with --md.");
  const auto text = [] { return cxxopts::value<std::string>(); };
  options.add_options(
      "",
      {{"data", "A folder with train*.xyz and test*.xyz (default: generated clusters of argon)",
        text(), "DIR"},
       {"model", "painn or schnet (default: painn)", text(), "NAME"},
       {"epochs", "Passes over the data (default: 300; under 500 structures 150; generated 10)",
        text(), "N"},
       {"batch-size", "Structures in a step (default: 10, or fewer to stay near 250 atoms)", text(),
        "N"},
       {"lr",
        "AdamW's highest learning rate (default: 0.001; under 500 structures 0.003, or 0.0003 with "
        "--weights)",
        text(), "X"},
       {"weight-decay", "AdamW's (default: 0.01; 0.6 under 500 structures without --weights)",
        text(), "X"},
       {"hidden", "Channels (default: 128; under 500 structures 64)", text(), "N"},
       {"layers", "Interactions (default: 3)", text(), "N"},
       {"basis", "Radial functions (default: 20, or 50 with schnet)", text(), "N"},
       {"cutoff", "In the data's unit of length (default: 5; for generated data 8)", text(), "X"},
       {"energy-key", "The energy's key in the files", text()->default_value("energy"), "NAME"},
       {"forces-key", "The forces' column in the files", text()->default_value("forces"), "NAME"},
       {"energy-scale", "The model's unit of energy in the data's; kcal/mol is 0.0433641039 eV",
        number_value("1"), "X"}});
  options.add_options(
      "Dynamics",
      {{"md", "Start from this file's first frame, in eV and angstroms; needs --weights", text(),
        "FILE"},
       {"steps", "Steps of velocity Verlet", number_value("1000"), "N"},
       {"timestep", "In femtoseconds", number_value("0.5"), "X"},
       {"temperature", "Of the first velocities, in kelvins", number_value("300"), "X"},
       {"every", "Steps between the frames that are written", number_value("20"), "N"},
       {"capacity",
        "Edges that the list has room for until it grows (default: an eighth more "
        "than at the start)",
        text(), "N"}});
  add_run_options(options, "runs/molecules");
  return options;
}

void refuse(const cxxopts::ParseResult& arguments, std::initializer_list<const char*> names,
            const char* reason) {
  for (const char* name : names) {
    TORCH_CHECK(arguments.count(name) == 0, "--", name, reason);
  }
}

int move_atoms(const cxxopts::ParseResult& arguments) {
  refuse(arguments, {"data", "epochs", "batch-size", "lr", "weight-decay", "resume", "amp"},
         " is not for --md");
  const RunOptions options(arguments);
  TORCH_CHECK(options.weights.has_value(), "--md needs --weights FILE; see --help");
  const c10::DeviceGuard on_device(options.device);
  const SavedRun saved = SavedRun::read_weights(*options.weights);
  Configuration config(arguments, saved);
  const Network network(config, {kUsualCutoff}, options.device);
  saved.load_into(network.module());
  network.module().eval();
  run_dynamics(network, {.structure = arguments["md"].as<std::string>(),
                         .out = options.out,
                         .device = options.device,
                         .steps = integer_option(arguments, "steps", 1),
                         .every = integer_option(arguments, "every", 1),
                         .timestep = positive_option(arguments, "timestep"),
                         .temperature = positive_option(arguments, "temperature"),
                         .capacity = arguments.count("capacity") > 0
                                         ? std::optional(integer_option(arguments, "capacity", 1))
                                         : std::nullopt,
                         .seed = integer_option(arguments, "seed", 0),
                         .captures = options.captures});
  return EXIT_SUCCESS;
}

ForceData read_data(Configuration& config, const std::filesystem::path& folder, double cutoff) {
  const io::XyzKeys keys{.energy = config.text(Part::kData, "energy-key", "energy"),
                         .forces = config.text(Part::kData, "forces-key", "forces")};
  ForceData data{
      .name = (std::filesystem::absolute(folder) / "").lexically_normal().parent_path().filename(),
      .train = read_structures(folder, "train", keys, cutoff),
      .test = read_structures(folder, "test", keys, cutoff)};
  Fingerprint fingerprint;
  for (const Structures* set : {&data.train, &data.test}) {
    for (const at::Tensor& part :
         {set->z, set->pos, set->forces, set->indptr, set->energy, set->cell, set->pbc}) {
      fingerprint.add(part);
    }
  }
  config.use_data(data.name, fingerprint.text());
  return data;
}

ForceData generate_data(Trainer& trainer) {
  trainer.config().use_generated_data();
  std::mt19937_64 random(trainer.seed());
  return {"generated", generate_clusters(300, random), generate_clusters(100, random)};
}

int run(const cxxopts::ParseResult& arguments) {
  if (arguments.count("md") > 0) {
    return move_atoms(arguments);
  }
  refuse(arguments, {"steps", "timestep", "temperature", "every", "capacity"}, " is for --md");
  Trainer trainer(arguments);
  Configuration& config = trainer.config();
  const std::optional<std::string> folder = text_option(arguments, "data");
  const double cutoff =
      Network::cutoff_for(config, folder.has_value() ? kUsualCutoff : kArgonCutoff);
  const ForceData data =
      folder.has_value() ? read_data(config, *folder, cutoff) : generate_data(trainer);
  const Recipe usual = usual_recipe(data, !folder.has_value(), config.is_tuning());
  Network network(config, {cutoff, usual.hidden, usual.shared_interactions}, trainer.device());
  constexpr int64_t kUsualAtoms = 250;
  const int64_t usual_batch =
      std::clamp<int64_t>(kUsualAtoms * data.train.size() / data.train.z.numel(), 1, 10);
  learn_forces(
      trainer, network, data,
      {.epochs = config.integer(Part::kSchedule, "epochs", 0, usual.epochs),
       .batch_size = config.integer(Part::kBatching, "batch-size", 1, usual_batch),
       .learning_rate = config.positive(Part::kSchedule, "lr", usual.learning_rate),
       .weight_decay = config.positive(Part::kSchedule, "weight-decay", usual.weight_decay),
       .max_gradient_norm = usual.max_gradient_norm});
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace offgrid::examples

int main(int argc, char** argv) {
  using namespace offgrid::examples;
  return run_program(declare_options, argc, argv, run);
}
