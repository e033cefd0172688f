// The two tasks, and what they share. Both train on the first nine tenths of a text, and are tested
// once, on the rest.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "common/trainer.h"
#include "train_text/corpus.h"

namespace offgrid::examples {

struct Settings {
  int64_t length;
  int64_t hidden;
  int64_t layers;
  int64_t epochs;
  int64_t batch_size;
  double learning_rate;
};

Settings read_settings(Trainer& trainer);

// On the trainer's device, in the tokens that any weights know.
struct SplitText {
  // Without a path, the text is generated.
  SplitText(Trainer& trainer, const std::optional<std::string>& path);

  Corpus corpus;
  int64_t unknown;  // the characters that have no token of their own
  at::Tensor train;
  at::Tensor test;
};

// `loss` takes sequences [B, L] that start at random places.
void fit(Trainer& trainer, torch::nn::Module& model, const at::Tensor& text,
         const Settings& settings, const std::function<at::Tensor(const at::Tensor&)>& loss);

void report(const Trainer& trainer, const SplitText& text, const std::string& attention,
            const Settings& settings, const std::string& metric, double score);

void run_masked_task(Trainer& trainer, const std::optional<std::string>& path);
void run_causal_task(Trainer& trainer, const std::optional<std::string>& path);

}  // namespace offgrid::examples
