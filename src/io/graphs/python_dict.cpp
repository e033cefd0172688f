#include "io/graphs/python_dict.h"

#include <algorithm>

#include "io/text.h"

namespace offgrid::io {
namespace {

constexpr std::string_view kBlankOrQuote = " \t'\"";

// Up to the first comma outside quotes and brackets.
size_t item_length(std::string_view items) {
  char quote = 0;
  int64_t depth = 0;
  for (size_t i = 0; i < items.size(); ++i) {
    const char c = items[i];
    if (quote != 0) {
      i += c == '\\' ? 1 : 0;
      quote = c == quote ? '\0' : quote;
    } else if (c == '\'' || c == '"') {
      quote = c;
    } else if (c == '(' || c == '[' || c == '{') {
      ++depth;
    } else if (c == ')' || c == ']' || c == '}') {
      --depth;
    } else if (c == ',' && depth == 0) {
      return i;
    }
  }
  return items.size();
}

std::string_view unwrap(std::string_view value) {
  return value.starts_with("np.") && value.ends_with(')')
             ? trim(value.substr(value.find('(') + 1), ")")
             : value;
}

}  // namespace

std::vector<DictItem> cut_trailing_dict(std::string_view& line) {
  const size_t open = line.find('{');
  const size_t close = line.rfind('}');
  if (open == kNowhere || close == kNowhere || close < open || line.find('#') < open) {
    return {};
  }
  const std::string_view after = trim(line.substr(close + 1), " \t\",;");
  if (!after.empty() && !after.starts_with('#')) {
    return {};
  }
  std::vector<DictItem> items;
  for (std::string_view rest = line.substr(open + 1, close - open - 1); !rest.empty();) {
    const std::string_view item = rest.substr(0, item_length(rest));
    rest.remove_prefix(std::min(item.size() + 1, rest.size()));
    if (const size_t colon = item.find(':'); colon != kNowhere) {
      items.push_back({trim(item.substr(0, colon), kBlankOrQuote),
                       unwrap(trim(item.substr(colon + 1), kBlankOrQuote))});
    } else if (!items.empty() && parse_number(items.back().value).has_value() &&
               parse_number(item).has_value()) {
      // The rest of a number with a comma in it, which must not pass for its first digits.
      items.back().value = {items.back().value.begin(), item.end()};
    }
  }
  line = line.substr(0, open > 0 && line[open - 1] == '"' ? open - 1 : open);
  return items;
}

}  // namespace offgrid::io
