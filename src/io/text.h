// What the readers of text formats share.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace offgrid::io {

constexpr std::string_view kBlank = " \t";
constexpr size_t kNowhere = std::string_view::npos;

// A digit for each value, and a separator between two.
constexpr double fewest_text_bytes(double values) { return 2 * values - 1; }

// Steps through a file's lines, whatever their ending, after any byte-order mark.
class Lines {
 public:
  // Unless `may_turn_binary`, the whole file must be text.
  explicit Lines(const std::filesystem::path& path, bool may_turn_binary = false);
  Lines(const Lines&) = delete;
  Lines& operator=(const Lines&) = delete;

  std::optional<std::string_view> next();
  void rewind();

  // Of the next line that has any before a '#'; none at the end of the file.
  const std::vector<std::string_view>& next_words();

  // Throws if what a header has just declared cannot fit in the rest of the file.
  void expect_bytes(double fewest) const;

  [[nodiscard]] std::string_view rest() const { return rest_; }
  [[nodiscard]] int64_t number() const { return number_; }
  [[nodiscard]] const std::string& file() const { return file_; }

  // "FILE, line N", to begin a message about the last line.
  [[nodiscard]] std::string where() const;

  // A word of the last line. Both throw if it is something else.
  [[nodiscard]] double real(std::string_view word) const;
  [[nodiscard]] int64_t count(std::string_view word) const;

 private:
  std::string file_;
  std::string content_;
  std::string_view rest_;
  int64_t number_ = 0;
  std::vector<std::string_view> words_;
};

std::string_view trim(std::string_view text, std::string_view unwanted = kBlank);

// The first of `wanted` that is outside double quotes, or npos.
size_t find_unquoted(std::string_view line, std::string_view wanted);

// Semicolons if the line has any outside quotes, else commas, else white space.
std::string_view separators_of(std::string_view line);

// Quotes are dropped, and keep a field whole. Only under kBlank is a run of separators one.
void split_at(std::string_view line, std::string_view separators,
              std::vector<std::string_view>& fields);

// At the line's own separators, and without empty fields at the end: a spreadsheet's padding.
void split_fields(std::string_view line, std::vector<std::string_view>& fields);

// It starts with '#', and not with a spreadsheet's failed cell, such as #N/A or #REF!.
bool is_comment(std::string_view text);

std::optional<double> parse_number(std::string_view field);
inline bool is_number(std::string_view field) { return parse_number(field).has_value(); }
std::string lower_case(std::string_view text);

// Whether a column's name says that it holds times, as "t", "GPS time" and "timestamp" do.
bool names_time(std::string_view name);

// Quoted, and short enough for a message.
std::string excerpt(std::string_view text);

}  // namespace offgrid::io
