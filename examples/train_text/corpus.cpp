#include "train_text/corpus.h"

#include <map>
#include <string_view>
#include <utility>

#include <ATen/ATen.h>

#include "offgrid/io/text_file.h"

namespace offgrid::examples {
namespace {

Corpus tokenised(const std::string& name, std::string_view text) {
  // In UTF-8, each byte of a character but the first is 10xxxxxx.
  const auto each_character = [&](const auto& body) {
    for (size_t begin = 0, end = 1; begin < text.size(); begin = end++) {
      while (end < text.size() && (static_cast<unsigned char>(text[end]) & 0xC0U) == 0x80U) {
        ++end;
      }
      body(text.substr(begin, end - begin));
    }
  };
  std::map<std::string_view, int64_t> numbers;
  each_character([&](std::string_view character) { numbers.try_emplace(character); });
  Corpus corpus{.name = name};
  for (auto& [character, number] : numbers) {
    number = corpus.hidden_token();
    corpus.characters.emplace_back(character);
  }
  std::vector<int64_t> tokens;
  each_character([&](std::string_view character) { tokens.push_back(numbers[character]); });
  corpus.tokens = at::tensor(tokens);
  return corpus;
}

}  // namespace

int64_t Corpus::renumber(std::vector<std::string> vocabulary) {
  std::map<std::string_view, int64_t> numbers;
  for (int64_t token = 0; token < std::ssize(vocabulary); ++token) {
    numbers.emplace(vocabulary[token], token);
  }
  std::vector<int64_t> table;
  table.reserve(characters.size());
  for (const std::string& character : characters) {
    table.push_back(numbers.contains(character) ? numbers[character] : std::ssize(vocabulary));
  }
  tokens = at::tensor(table).index_select(0, tokens);
  characters = std::move(vocabulary);
  return tokens.eq(hidden_token()).sum().item<int64_t>();
}

std::string Corpus::spell(const at::Tensor& some_tokens) const {
  std::string text;
  for (const at::Tensor& token : some_tokens.cpu().unbind()) {
    text += token.item<int64_t>() == hidden_token() ? "_" : characters[token.item<int64_t>()];
  }
  return text;
}

Corpus generate_corpus() {
  constexpr int64_t kSentences = 2000;
  const std::vector<std::vector<const char*>> slots{
      {"The ", "Every ", "One ", "No ", "Another "},
      {"quiet ", "hungry ", "clever ", "golden ", "restless ", "ancient ", "little "},
      {"sailor ", "fox ", "weaver ", "machine ", "captain ", "sparrow ", "giant "},
      {"follows ", "paints ", "measures ", "forgets ", "carries ", "questions "},
      {"the river ", "a lantern ", "the northern wind ", "an empty basket ", "the broken clock "},
      {"at dawn.\n", "in winter.\n", "without a word.\n", "before the storm.\n",
       "by moonlight.\n"}};
  const at::Tensor draws = at::randint(1 << 20, {kSentences * std::ssize(slots)}, at::kLong);
  std::string text;
  for (int64_t i = 0; i < draws.numel(); ++i) {
    const std::vector<const char*>& words = slots[i % slots.size()];
    text += words[draws.const_data_ptr<int64_t>()[i] % words.size()];
  }
  return tokenised("generated", text);
}

Corpus read_corpus(const std::filesystem::path& path) {
  return tokenised(path.filename(), io::read_text(path));
}

}  // namespace offgrid::examples
