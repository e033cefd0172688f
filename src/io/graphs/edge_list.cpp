#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>

#include <ATen/ATen.h>

#include "offgrid/io/node_dataset.h"

#include "io/graphs/python_dict.h"
#include "io/number_table.h"

namespace offgrid::io {
namespace {

using Names = std::vector<std::string>;

constexpr int64_t kNoColumn = -1;
constexpr std::string_view kCure =
    "; name the weights 'weight' in a header row, or say whether the edges have weights "
    "(EdgeWeights::kPresent or kNone)";

enum class Role : uint8_t { kSource, kTarget, kWeight, kOther, kUnknown };

Role role_of(std::string_view name) {
  const std::string lower = lower_case(name);
  const auto is_among = [&](std::initializer_list<std::string_view> aliases) {
    return std::ranges::count(aliases, lower) > 0;
  };
  if (is_among({"source", "src", "from"})) {
    return Role::kSource;
  }
  if (is_among({"target", "dst", "tgt", "destination", "to"})) {
    return Role::kTarget;
  }
  if (is_among({"weight", "weights", "edge_weight", "w"})) {
    return Role::kWeight;
  }
  const bool is_other = names_time(name) || is_among({"", "id", "edge_id", "index", "key", "type",
                                                      "edge_type", "relation", "label", "class"});
  return is_other ? Role::kOther : Role::kUnknown;
}

int64_t find_role(const Names& names, Role role) {
  const auto found = std::ranges::find(names, role, role_of);
  return found == names.end() ? kNoColumn : found - names.begin();
}

// The source's and the target's; none unless both are named.
std::vector<int64_t> named_ends(const Names& header) {
  std::vector columns{find_role(header, Role::kSource), find_role(header, Role::kTarget)};
  return std::ranges::count(columns, kNoColumn) > 0 ? std::vector<int64_t>() : columns;
}

// The weight in a dictionary of NetworkX's, if it has one.
std::optional<float> weight_in(const std::vector<DictItem>& items, const Lines& lines) {
  const auto item = std::ranges::find(items, Role::kWeight,
                                      [](const DictItem& each) { return role_of(each.key); });
  if (item == items.end()) {
    return std::nullopt;
  }
  const double weight = lines.real(item->value);
  TORCH_CHECK(std::abs(weight) <= std::numeric_limits<float>::max(), lines.where(), ": ",
              excerpt(item->value), " is not a finite float32 value");
  return static_cast<float>(weight);
}

// A comment counts as a header if it has a name for each column, and cannot be a sentence.
Names column_names(NumberTable& table) {
  if (!named_ends(table.header()).empty()) {
    table.expect_columns(std::ssize(table.header()), "a value for each name in the header");
  }
  if (!table.header().empty()) {
    // A data frame's row numbers would otherwise pass for the sources.
    TORCH_CHECK(!table.header().front().empty() || !named_ends(table.header()).empty(),
                table.file(),
                ": the first column has no name; save the table without its row numbers");
    return std::ssize(table.header()) == table.columns() ? table.header() : Names();
  }
  const Names& comment = table.comment_header();
  if (std::ssize(comment) != table.columns()) {
    return {};
  }
  const auto is_unknown = [](const std::string& name) { return role_of(name) == Role::kUnknown; };
  const bool names_ends = !named_ends(comment).empty() && std::ranges::none_of(comment, is_unknown);
  const bool names_rest = is_unknown(comment[0]) && is_unknown(comment[1]) &&
                          std::none_of(comment.begin() + 2, comment.end(), is_unknown);
  return names_ends || names_rest ? comment : Names();
}

// Where the source and the target are named, and no weight is.
int64_t weight_among_others(const NumberTable& table, const Names& names, EdgeWeights wanted) {
  const at::Tensor is_text = table.doubles().isnan().all(0);
  const auto numeric = [&](Role role) {
    std::vector<int64_t> columns;
    for (int64_t column = 0; column < table.columns(); ++column) {
      if (role_of(names[column]) == role && !names[column].empty() &&
          !is_text.const_data_ptr<bool>()[column]) {
        columns.push_back(column);
      }
    }
    return columns;
  };
  std::vector<int64_t> candidates = numeric(Role::kUnknown);
  if (wanted == EdgeWeights::kIfPresent) {
    TORCH_CHECK(candidates.empty(), table.file(), ": column ", excerpt(names[candidates.front()]),
                " may hold weights", kCure);
    return kNoColumn;
  }
  candidates = candidates.empty() ? numeric(Role::kOther) : candidates;
  TORCH_CHECK(candidates.size() <= 1, table.file(),
              ": several columns may hold the weights; name one of them 'weight'");
  return candidates.empty() ? kNoColumn : candidates.front();
}

// Where the source and the target come first.
int64_t weight_in_order(const NumberTable& table, const Names& names, EdgeWeights wanted) {
  // Dates such as 20040415 and Unix times are above this, and the median weight seldom is.
  constexpr double kEarliestTime = 1e7;
  if (table.columns() == 2) {
    return kNoColumn;
  }
  if (wanted == EdgeWeights::kPresent) {
    return 2;
  }
  if (!names.empty() && role_of(names[2]) == Role::kOther) {
    return kNoColumn;
  }
  const at::Tensor third = table.doubles().select(1, 2);
  table.expect_numbers(2, third.isnan().all().item<bool>() ? kCure : "");
  TORCH_CHECK(2 * third.ge(kEarliestTime).sum().item<int64_t>() <= table.rows(), table.file(),
              ": the third column looks like times, not weights", kCure);
  return 2;
}

// Whether two columns have names that usually go to the ends of an edge, such as node1 and node2.
bool is_pair_of_ends(const std::string& first, const std::string& second) {
  const std::string one = lower_case(first);
  const std::string other = lower_case(second);
  const auto pairs = {"u v",     "v w",       "s t", "i j", "h t", "head tail", "subject object",
                      "row col", "row column"};
  return std::ranges::count(pairs, one + " " + other) > 0 ||
         (one.ends_with('1') && other == one.substr(0, one.size() - 1) + '2');
}

// In "id,a,b", "head,relation,tail" and "n,a,b,c" the first two columns need not be the ends.
bool may_have_ends_elsewhere(const Names& names, EdgeWeights wanted) {
  if (role_of(names[2]) == Role::kUnknown && names.size() > 3 &&
      wanted == EdgeWeights::kIfPresent) {
    return true;
  }
  if (is_pair_of_ends(names[0], names[1])) {
    return false;
  }
  const auto is_no_end = [&](size_t column) {
    const Role role = role_of(names[column]);
    return role == Role::kWeight || (role == Role::kOther && role_of(names[2]) == Role::kUnknown);
  };
  return is_no_end(0) || is_no_end(1) || is_pair_of_ends(names[0], names[2]) ||
         is_pair_of_ends(names[1], names[2]);
}

void check_ends_come_first(const NumberTable& table, const Names& names, EdgeWeights wanted) {
  TORCH_CHECK(table.columns() >= 2, table.where(0), ": expected a source and a target, but found ",
              table.columns(), " value");
  const bool is_in_doubt = names.size() > 2 && may_have_ends_elsewhere(names, wanted);
  TORCH_CHECK(!is_in_doubt, table.file(), ": has ", names.size(),
              " columns, so its header must name the 'source' and the 'target'");
}

}  // namespace

EdgeList read_edge_list(const std::filesystem::path& path, int64_t num_nodes, EdgeWeights weights) {
  std::vector<float> dict_weights;  // as in NetworkX, an edge without a weight weighs 1
  const auto without_dictionary = [&](std::string_view line, const Lines& lines, int64_t row) {
    const std::vector<DictItem> items = cut_trailing_dict(line);
    if (const auto weight =
            weights == EdgeWeights::kNone ? std::nullopt : weight_in(items, lines)) {
      dict_weights.resize(row + 1, 1);
      dict_weights[row] = *weight;
    }
    return line;
  };
  NumberTable table(path,
                    {.find_columns = named_ends, .id_columns = 2, .cut_line = without_dictionary});
  TORCH_CHECK(table.rows() > 0, table.file(), ": lists no edges");
  const Names names = table.columns() >= 2 ? column_names(table) : Names();
  std::vector<int64_t> columns = named_ends(names);
  const bool are_ends_named = !columns.empty();
  if (!are_ends_named) {
    check_ends_come_first(table, names, weights);
    columns = {0, 1};
  }

  at::Tensor weight;
  if (!dict_weights.empty()) {
    dict_weights.resize(table.rows(), 1);
    weight = at::tensor(dict_weights, at::kFloat);
  }
  int64_t column = weights == EdgeWeights::kNone ? kNoColumn : find_role(names, Role::kWeight);
  if (std::ranges::count(columns, column) > 0) {  // as in the header "v w"
    column = kNoColumn;
  }
  if (column == kNoColumn && weights != EdgeWeights::kNone && !weight.defined()) {
    column = are_ends_named ? weight_among_others(table, names, weights)
                            : weight_in_order(table, names, weights);
  }
  if (column != kNoColumn) {
    table.expect_numbers(column, "");
    columns.push_back(column);
  }
  table.keep_columns(columns);
  const at::Tensor edge_index = table.node_numbers(2, num_nodes).t().contiguous();
  weight = column == kNoColumn ? weight : table.floats().select(1, 2).contiguous();
  TORCH_CHECK(weight.defined() || weights != EdgeWeights::kPresent, table.file(),
              ": has no weights");
  return {.edge_index = edge_index, .weight = weight};
}

}  // namespace offgrid::io
