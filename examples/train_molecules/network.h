// The potential that the options and the weights describe.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include <torch/nn/module.h>

#include "offgrid/models/potential.h"

#include "common/configuration.h"

namespace offgrid::examples {

class Network {
 public:
  // These hold unless the options or the weights say otherwise.
  struct Usual {
    double cutoff;
    int64_t hidden = 128;
    bool shared_interactions = false;
  };

  Network(Configuration& config, const Usual& usual, at::Device device);

  // The one that a network will have.
  static double cutoff_for(Configuration& config, double usual_cutoff);

  // In the data's units, with an energy of float64 [B].
  [[nodiscard]] models::Prediction predict(const models::Atoms& atoms,
                                           const models::PotentialOptions& options) const;

  // Throws if the weights are known never to have met one of these elements.
  void check_elements(const at::Tensor& z, const std::string& where) const;
  void learn_elements(Configuration& config, const at::Tensor& z);

  // Adds [100] energies, in the data's units, to those of the elements.
  void shift_elements(const at::Tensor& energies) const;
  void scale_last_layer(double factor) const;

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] double cutoff() const { return potential_->cutoff(); }
  [[nodiscard]] torch::nn::Module& module() const { return *module_; }

 private:
  std::string name_;
  double energy_scale_;
  std::vector<int64_t> elements_;  // empty for weights from elsewhere
  std::shared_ptr<torch::nn::Module> module_;
  models::Potential* potential_ = nullptr;
};

}  // namespace offgrid::examples
