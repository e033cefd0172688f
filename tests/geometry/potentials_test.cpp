// What SchNet and PaiNN promise beyond their reference cases.
#include "offgrid/models/painn.h"
#include "offgrid/models/schnet.h"
#include "offgrid/train/autocast.h"
#include "offgrid/train/captured_step.h"

#include "support/gradcheck.h"

namespace offgrid::test {
namespace {

class Potentials : public DeviceTest {
 protected:
  // Calls check(model) for each kind, in float64 with a cutoff of 2.
  template <class Check>
  static void for_each_model(const Check& check) {
    const auto on_device = [&](auto model) {
      SCOPED_TRACE(model->name());
      model->to(device(), at::kDouble);
      check(model);
    };
    on_device(models::SchNet(models::SchNetConfig{6, 10, 2, 5, 2}));
    on_device(models::PaiNN(models::PaiNNConfig{6, 2, 5, 2}));
    on_device(
        models::PaiNN(models::PaiNNConfig{8, 2, 3, 2, models::RadialBasis::kBessel, true, true}));
  }

  static models::Atoms crystal() {
    const Tensor cell =
        floats({2.4, 0.2, 0, -0.3, 2.1, 0.1, 0, 0.4, 2.6}, at::kDouble).view({1, 3, 3});
    return {.z = longs({1, 8, 6, 1}),
            .pos = at::rand({4, 3}, cell.options()).mm(cell[0]),
            .cell = cell};
  }
};

TEST_P(Potentials, GiveTheSlopesOfTheirEnergy) {
  constexpr double kStep = 1e-6;
  const models::Atoms atoms = crystal();
  const Tensor move = at::randn_like(atoms.pos);
  const Tensor strain = at::randn_like(atoms.cell[0]);
  for_each_model([&](auto model) {
    const auto slope = [&](const Tensor& pos, const Tensor& cell) {
      const auto energy = [&](double step) {
        return model
            ->forward({atoms.z, atoms.pos + step * pos, {}, atoms.cell + step * cell},
                      {.forces = false})
            .energy.sum();
      };
      return (energy(kStep) - energy(-kStep)) / (2 * kStep);
    };
    const models::Prediction result = model->forward(atoms, {.stress = true});
    EXPECT_TRUE(close(-(result.forces * move).sum(), slope(move, 0 * atoms.cell), 1e-6, 1e-7));
    EXPECT_TRUE(
        close((result.stress[0] * strain.t()).sum() * atoms.cell[0].cpu().det().item<double>(),
              slope(atoms.pos.mm(strain), atoms.cell.matmul(strain)), 1e-6, 1e-7));
    const Function forces_and_stress = [&](const Tensors& in) {
      const auto [energy, forces, stress] =
          model->forward({atoms.z, in[0], {}, in[1]}, {.stress = true});
      return Tensors{at::cat({forces, stress[0]})};
    };
    EXPECT_TRUE(gradcheck(forces_and_stress, {atoms.pos, atoms.cell}));
  });
}

// The first layer's weights are ten times their usual size, which makes the filters sharper.
TEST_P(Potentials, TabulateSchNetsFiltersToFloat32Accuracy) {
  const models::Atoms atoms{.z = at::randint(1, 9, {60}, at::device(device()).dtype(at::kLong)),
                            .pos = 8 * at::rand({60, 3}, device())};
  const ops::NeighborList with_skin = ops::neighbor_list(atoms.pos, 5.5);
  const auto outcome = [&](bool tabulates, at::ScalarType dtype) {
    at::manual_seed(1);
    models::SchNet model(models::SchNetConfig{
        .hidden_channels = 24, .num_interactions = 2, .cutoff = 5, .tabulates = tabulates});
    const Tensor weight = model->named_parameters()["interactions.0.mlp.0.weight"];
    weight.detach().mul_(10);
    model->to(device(), dtype);
    const models::Prediction result = model->forward(atoms, {.neighbors = with_skin});
    return Tensors{result.energy, result.forces,
                   torch::autograd::grad({result.forces.square().sum()}, {weight})[0]};
  };
  const Tensors exact = outcome(false, at::kDouble);
  const Tensors tabulated = outcome(true, at::kFloat);
  for (size_t i = 0; i < exact.size(); ++i) {
    EXPECT_TRUE(close(tabulated[i], exact[i], 0, 2e-5 * exact[i].abs().max().item<double>())) << i;
  }
}

// On CUDA, so few rows have a linear layer of their own in float32.
TEST_P(Potentials, TrainPaiNNOnOneSmallMoleculeInFloat32) {
  const models::Atoms atoms{.z = longs({6, 6, 8, 1, 1, 1, 1, 1, 1}),
                            .pos = 3 * at::rand({9, 3}, device())};
  const auto outcome = [&](at::ScalarType dtype) {
    at::manual_seed(1);
    models::PaiNN model(models::PaiNNConfig{.n_atom_basis = 16, .n_interactions = 2});
    model->to(device(), dtype);
    const models::Prediction result = model->forward(atoms);
    Tensors all = torch::autograd::grad({result.forces.square().sum() + result.energy.sum()},
                                        model->parameters());
    all.push_back(result.forces);
    return all;
  };
  const Tensors exact = outcome(at::kDouble);
  const Tensors rounded = outcome(at::kFloat);
  for (size_t i = 0; i < exact.size(); ++i) {
    EXPECT_TRUE(close(rounded[i], exact[i], 0, 1e-4 * exact[i].abs().max().item<double>())) << i;
  }
}

TEST_P(Potentials, IgnoreASkinACapacityAndTheCellsHandedness) {
  const models::Atoms atoms = crystal();
  models::Atoms mirrored = atoms;
  mirrored.cell = atoms.cell * floats({1, 1, -1}, at::kDouble).view({3, 1});
  for_each_model([&](auto model) {
    const auto outcome = [&](const models::Atoms& given, const models::PotentialOptions& options) {
      const auto [energy, forces, stress] = model->forward(given, options);
      const Tensor weight = model->parameters()[1];
      return at::cat({energy.flatten(), forces.flatten(), stress.flatten(),
                      gradient(forces.square(), weight).flatten()});
    };
    const Tensor expected = outcome(atoms, {.stress = true});
    EXPECT_TRUE(close(outcome(atoms, {.stress = true, .capacity = 500}), expected, 1e-11, 1e-11));
    EXPECT_TRUE(close(outcome(atoms, {.stress = true,
                                      .neighbors = ops::neighbor_list(atoms.pos, 3.9, atoms.cell)}),
                      expected, 1e-11, 1e-11));
    EXPECT_TRUE(close(outcome(mirrored, {.stress = true}), expected, 1e-11, 1e-11));
  });
}

TEST_P(Potentials, GiveForcesInEveryMode) {
  for_each_model([&](auto model) {
    model->to(at::kFloat);
    const models::Atoms atoms = crystal();
    const Tensor expected = model->forward(atoms).forces;
    EXPECT_TRUE(expected.requires_grad());
    EXPECT_EQ(expected.scalar_type(), at::kFloat);
    {
      const train::AutocastGuard autocast(device().type(), at::kBFloat16);
      EXPECT_TRUE(close(model->forward(atoms).forces, expected, 0,
                        0.1 * expected.abs().max().template item<double>()));
    }
    const c10::InferenceMode inference;
    const models::Prediction result =
        model->forward({atoms.z.clone(), atoms.pos.clone(), {}, atoms.cell.clone()});
    EXPECT_FALSE(result.forces.requires_grad() || result.energy.requires_grad());
    EXPECT_TRUE(close(result.forces, expected, 1e-5, 1e-6));
  });
}

TEST_P(Potentials, TrainOnForcesInACapturedStep) {
  for_each_model([&](auto model) {
    const models::Atoms atoms = crystal();
    const auto loss = [&] {
      return model->forward(atoms, {.capacity = 200}).forces.square().sum();
    };
    const Tensor weight = model->parameters()[1];
    train::CapturedStep step(train::unique_parameters(*model), loss);
    for (int i = 0; i < 3; ++i) {
      atoms.pos.mul_(1.01);
      step();
    }
    EXPECT_TRUE(close(weight.grad(), gradient(loss(), weight), 1e-10, 1e-10));
  });
}

TEST_P(Potentials, KeepTheirSharedWeightsInAClone) {
  const models::Atoms atoms = crystal();
  for_each_model([&](auto model) {
    const auto copy =
        std::dynamic_pointer_cast<typename decltype(model)::ContainedType>(model->clone());
    const Tensor expected = model->forward(atoms).forces;
    EXPECT_EQ(train::unique_parameters(*copy).size(), train::unique_parameters(*model).size());
    for (const Tensor& parameter : model->parameters()) {
      parameter.detach().zero_();
    }
    EXPECT_TRUE(same(copy->forward(atoms).forces, expected));
  });
}

TEST_P(Potentials, NameWhatIsWrongWithTheirInput) {
  for_each_model([&](auto model) {
    models::Atoms atoms = crystal();
    EXPECT_TRUE(fails_with(
        [&] {
          model->forward(atoms, {.neighbors = ops::neighbor_list(atoms.pos, 1.5, atoms.cell)});
        },
        {"cutoff 1.5", "needs 2"}));
    const auto refuses = [&](const models::Atoms& given, const Tensor& cell, const char* cause) {
      return fails_with(
          [&] { model->forward(given, {.neighbors = ops::neighbor_list(atoms.pos, 2, cell)}); },
          {cause});
    };
    EXPECT_TRUE(refuses({atoms.z, atoms.pos}, atoms.cell, "with a cell"));
    EXPECT_TRUE(refuses(atoms, {}, "without a cell"));
    EXPECT_TRUE(refuses({atoms.z, atoms.pos, longs({0, 0, 1, 1})}, {}, "their batch"));
    EXPECT_TRUE(fails_with([&] { model->forward({atoms.z, atoms.pos, longs({0, 1, 0, 1})}); },
                           {"batch", "not sorted"}));
    EXPECT_TRUE(fails_with([&] { model->forward({atoms.z + 92, atoms.pos}); }, {"100"}));
    EXPECT_TRUE(fails_with([&] { model->forward({atoms.z, atoms.pos}, {.stress = true}); },
                           {"stress needs a cell"}));
    atoms.cell = at::zeros_like(atoms.cell);
    atoms.pbc = longs({0, 0, 0}, at::kBool).unsqueeze(0);
    EXPECT_TRUE(fails_with([&] { model->forward(atoms, {.stress = true}); }, {"no volume"}));
    atoms.pos[3] = atoms.pos[1];
    EXPECT_TRUE(fails_with([&] { model->forward(atoms); }, {"atoms ", "1", "3", "same place"}));
    model->config.cutoff = 3;
    EXPECT_TRUE(
        fails_with([&] { model->forward(crystal()); }, {"made for the cutoff 2", "config has 3"}));
  });
}

TEST_P(Potentials, AcceptACutoffThatTheirWeightsRound) {
  const models::Atoms atoms = crystal();
  models::PaiNN model(models::PaiNNConfig::of(
      train::state_dict(*models::PaiNN(models::PaiNNConfig{6, 2, 5, 2.4}))));
  ASSERT_GT(model->cutoff(), 2.4);
  model->to(device(), at::kHalf);
  model->to(at::kFloat);
  EXPECT_TRUE(close(
      model->forward(atoms, {.neighbors = ops::neighbor_list(atoms.pos, 2.4, atoms.cell)}).forces,
      model->forward(atoms).forces, 1e-5, 1e-6));
}

TEST_P(Potentials, SaveAndLoadPaiNNWithItsOffsetsInFloat64) {
  const ScratchFolder folder;
  models::PaiNN model(models::PaiNNConfig{8, 2, 3, 2, models::RadialBasis::kBessel, true, true});
  model->energy_mean().fill_(-1e4 / 3);
  train::NamedTensors state = train::state_dict(*model);
  state["postprocessors.1.mean"] = model->energy_mean().unsqueeze(0);
  io::write_safetensors(folder.path() / "model.safetensors", {.tensors = state});
  models::PaiNN loaded = models::load_painn(folder.path());
  EXPECT_TRUE(loaded->config.shared_interactions && loaded->config.shared_filters);
  const models::Atoms atoms = crystal();
  loaded->to(device());
  model->to(device());
  EXPECT_TRUE(same(loaded->forward(atoms).energy, model->forward(atoms).energy));
  loaded->to(at::kBFloat16);
  EXPECT_EQ(loaded->energy_mean().item<double>(), -1e4 / 3);
  EXPECT_EQ(loaded->forward(atoms).energy.scalar_type(), at::kDouble);
}

OFFGRID_ON_EACH_DEVICE(Potentials);

}  // namespace
}  // namespace offgrid::test
