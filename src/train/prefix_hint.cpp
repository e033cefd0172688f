#include "train/prefix_hint.h"

#include <algorithm>
#include <iterator>
#include <ranges>
#include <utility>

namespace offgrid::train {
namespace {

// From a prefix of stored names to one of the model's.
using Renaming = std::pair<std::string, std::string>;

bool starts_part(const std::string& name, size_t at) {
  return at == 0 || name[at - 1] == '.' || name[at - 1] == '/';
}

// What is left of both without the parts that they end in.
Renaming difference(const std::string& stored, const std::string& own) {
  auto common = static_cast<size_t>(
      std::ranges::mismatch(std::views::reverse(own), std::views::reverse(stored)).in1 -
      own.rbegin());
  while (common > 0 &&
         !(starts_part(own, own.size() - common) && starts_part(stored, stored.size() - common))) {
    --common;
  }
  return {stored.substr(0, stored.size() - common), own.substr(0, own.size() - common)};
}

// Those that explain one of the model's names and keep the most of it.
std::vector<Renaming> candidates_for(const NamedShapes::value_type& own,
                                     const NamedShapes& stored) {
  constexpr size_t kMaxCandidates = 16;
  std::vector<Renaming> found;
  for (const auto& [name, shape] : stored) {
    if (Renaming renaming = difference(name, own.first);
        shape == own.second && renaming.second != own.first && renaming.first != renaming.second) {
      found.push_back(std::move(renaming));
    }
  }
  std::ranges::sort(found, {},
                    [](const Renaming& one) { return std::pair(one.second.size(), one); });
  found.resize(std::min(found.size(), kMaxCandidates));
  return found;
}

size_t matches(const Renaming& renaming, const NamedShapes& own, const NamedShapes& stored) {
  return std::ranges::count_if(own, [&](const auto& named) {
    if (!named.first.starts_with(renaming.second)) {
      return false;
    }
    const auto found = stored.find(renaming.first + named.first.substr(renaming.second.size()));
    return found != stored.end() && found->second == named.second;
  });
}

}  // namespace

std::string prefix_hint(const NamedShapes& own, const NamedShapes& stored, size_t matched) {
  if (own.empty()) {
    return "";
  }
  const size_t enough = std::max(matched, own.size() / 2);
  size_t most = enough;
  Renaming best;
  for (const auto sample :
       {own.begin(), std::next(own.begin(), std::ssize(own) / 2), std::prev(own.end())}) {
    for (const Renaming& renaming : candidates_for(*sample, stored)) {
      if (const size_t count = matches(renaming, own, stored); count > most) {
        most = count;
        best = renaming;
      }
    }
  }
  if (most == enough) {
    return "";
  }
  const std::string option = best.second.empty()
                                 ? "prefix = \"" + best.first + "\""
                                 : "rename = {{\"" + best.first + "\", \"" + best.second + "\"}}";
  return "\n  With " + option + ", it has " + std::to_string(most) + " of the model's " +
         std::to_string(own.size()) + " tensors";
}

}  // namespace offgrid::train
