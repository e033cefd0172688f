#include "io/atoms/comment_line.h"

#include <algorithm>
#include <charconv>

#include <ATen/ATen.h>

#include "io/text.h"

namespace offgrid::io {
namespace {

class CommentScanner {
 public:
  explicit CommentScanner(std::string_view line) : rest_(line) {}

  // Whether anything but blanks is left.
  bool skip_blanks() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(kBlank), rest_.size()));
    return !rest_.empty();
  }

  bool take(char wanted) {
    const bool is_there = skip_blanks() && rest_.front() == wanted;
    rest_.remove_prefix(is_there ? 1 : 0);
    return is_there;
  }

  // Up to one of `stops`, or to its closing quote or bracket. None if that never comes.
  std::optional<std::string> token(std::string_view stops) {
    constexpr std::string_view kOpeners = "\"'{[";
    constexpr std::string_view kClosers = "\"'}]";
    const size_t kind = skip_blanks() ? kOpeners.find(rest_.front()) : kNowhere;
    rest_.remove_prefix(kind != kNowhere ? 1 : 0);
    std::string text;
    for (int depth = 1; !rest_.empty(); rest_.remove_prefix(1)) {
      const char next = rest_.front();
      if (next == '\\' && rest_.size() > 1) {
        rest_.remove_prefix(1);
      } else if (kind == kNowhere) {
        if (stops.find(next) != kNowhere) {
          break;
        }
      } else if (next == kClosers[kind]) {
        if (--depth == 0) {
          rest_.remove_prefix(1);
          return text;
        }
      } else if (next == kOpeners[kind]) {
        ++depth;
      }
      text += rest_.front();
    }
    return kind == kNowhere ? std::optional(text) : std::nullopt;
  }

 private:
  std::string_view rest_;
};

// Returns what is wrong, or nothing.
std::string scan_pairs(std::string_view line, std::map<std::string, std::string>& pairs) {
  for (CommentScanner scanner(line); scanner.skip_blanks();) {
    const std::optional<std::string> key = scanner.token(" \t=");
    if (!key.has_value() || key->empty()) {
      return key.has_value() ? "a value has no key" : "a quote or bracket is not closed";
    }
    const std::optional<std::string> value = scanner.take('=') ? scanner.token(kBlank) : "T";
    if (!value.has_value()) {
      return "the quote or bracket after " + excerpt(*key) + " is not closed";
    }
    if (pairs.try_emplace(*key, *value).first->second != *value) {
      return "the key " + excerpt(*key) + " has two values";
    }
  }
  return "";
}

// Undefined unless every word parses.
template <class Stored, class Parse>
at::Tensor parsed_words(const std::vector<std::string_view>& words, const Parse& parse) {
  std::vector<Stored> values;
  for (const std::string_view word : words) {
    const auto value = parse(word);
    if (!value.has_value()) {
      return {};
    }
    values.push_back(*value);
  }
  return at::tensor(values, c10::CppTypeToScalarType<Stored>::value);
}

}  // namespace

std::map<std::string, std::string> split_comment(std::string_view line, const std::string& where) {
  std::map<std::string, std::string> pairs;
  const std::string fault = scan_pairs(line, pairs);
  if (fault.empty()) {
    return pairs;
  }
  for (const std::string_view key : {"Lattice", "Properties", "pbc", "energy", "stress"}) {
    TORCH_CHECK(line.find('=', line.find(key)) == kNowhere, where, ": ", fault);
  }
  return {{"comment", std::string(trim(line))}};
}

at::Tensor typed_value(std::string_view value) {
  std::vector<std::string_view> words;
  const int64_t rows = trim(value).starts_with('[') ? std::ranges::count(value, '[') : 0;
  split_words(value, rows > 0 ? " \t,[]" : " \t,", words);
  if (words.empty() || (rows > 0 && std::ssize(words) % rows != 0)) {
    return {};
  }
  at::Tensor items = parsed_words<int64_t>(words, parse_integer);
  items = items.defined() ? items : parsed_words<double>(words, parse_real);
  if (!items.defined()) {
    const at::Tensor flags = parsed_words<uint8_t>(words, parse_boolean);
    if (!flags.defined()) {
      return {};
    }
    items = flags.to(at::kBool);
  }
  return rows > 1 ? items.view({rows, -1}) : items.squeeze(0);
}

void split_words(std::string_view text, std::string_view separators,
                 std::vector<std::string_view>& words) {
  words.clear();
  for (text = trim(text, separators); !text.empty();
       text = trim(text.substr(words.back().size()), separators)) {
    words.push_back(text.substr(0, text.find_first_of(separators)));
  }
}

std::optional<int64_t> parse_integer(std::string_view word) {
  word.remove_prefix(word.starts_with('+') && !word.starts_with("+-") ? 1 : 0);
  int64_t value = 0;
  const char* end = std::to_address(word.end());
  const auto parsed = std::from_chars(std::to_address(word.begin()), end, value);
  return parsed.ec == std::errc() && parsed.ptr == end ? std::optional(value) : std::nullopt;
}

std::optional<double> parse_real(std::string_view word) {
  const size_t exponent = word.find_first_of("dD");
  // A point tells 1.0d3 from a name such as 3d10.
  if (exponent == kNowhere || word.find('.') == kNowhere) {
    return parse_number(word);
  }
  return parse_number(std::string(word).replace(exponent, 1, "e"));
}

std::optional<bool> parse_boolean(std::string_view word) {
  if (word == "T" || word == "true" || word == "True" || word == "TRUE") {
    return true;
  }
  const bool is_false = word == "F" || word == "false" || word == "False" || word == "FALSE";
  return is_false ? std::optional(false) : std::nullopt;
}

}  // namespace offgrid::io
