// The Python dictionary that ends a line of NetworkX's: 0 1 {'weight': 2.0, 'colour': 'red'}.
#pragma once

#include <string_view>
#include <vector>

namespace offgrid::io {

struct DictItem {
  std::string_view key;    // without quotes
  std::string_view value;  // without quotes, or NumPy's wrapper as in np.float64(2.0)
};

// Takes the dictionary, and any comment after it, off the line. A line with none stays as it is.
std::vector<DictItem> cut_trailing_dict(std::string_view& line);

}  // namespace offgrid::io
