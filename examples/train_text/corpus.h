// A text as numbered characters.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

namespace offgrid::examples {

struct Corpus {
  std::string name;
  at::Tensor tokens;                    // int64 [length]
  std::vector<std::string> characters;  // in UTF-8, by token

  // Numbers the text by another model's characters. Those that it lacks become the hidden token,
  // and this returns how many places they fill.
  int64_t renumber(std::vector<std::string> vocabulary);

  // The token after the last character stands for a hidden one, and is spelt "_".
  [[nodiscard]] int64_t hidden_token() const { return std::ssize(characters); }
  [[nodiscard]] std::string spell(const at::Tensor& some_tokens) const;
};

// Sentences from a small grammar.
Corpus generate_corpus();

// UTF-8, with any line ending and an optional byte-order mark.
Corpus read_corpus(const std::filesystem::path& path);

}  // namespace offgrid::examples
