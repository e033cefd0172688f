// The rows that one member of a domain reads and writes in a local layer on the sphere.
#pragma once

#include <algorithm>
#include <string_view>
#include <vector>

#include "offgrid/nn/bands.h"

namespace offgrid::nn {

struct BandRows {
  // `reads` has the input's rows that each row of the output depends on.
  BandRows(std::string_view layer, const std::vector<ops::Rows>& reads, int64_t input_rows,
           const train::Domain& domain) {
    const int64_t output_rows = std::ssize(reads);
    TORCH_CHECK(std::min(input_rows, output_rows) >= domain.size(), layer, ": a grid of ",
                std::min(input_rows, output_rows), " latitudes cannot be split among ",
                domain.size(), " processes");
    // All members must ask for the same halo, so it is the widest that any needs.
    for (int64_t member = 0; member < domain.size(); ++member) {
      const train::Share held = domain.share(input_rows, member);
      const train::Share written = domain.share(output_rows, member);
      for (int64_t row = written.begin; row < written.end; ++row) {
        if (reads[row].size() > 0) {
          halo.before = std::max(halo.before, held.begin - reads[row].begin);
          halo.after = std::max(halo.after, reads[row].end - held.end);
        }
      }
    }
    const train::Share held = domain.share(input_rows);
    const train::Share written = domain.share(output_rows);
    input = {std::max<int64_t>(held.begin - halo.before, 0),
             std::min(held.end + halo.after, input_rows)};
    output = {written.begin, written.end};
  }

  train::Halo halo;
  ops::Rows input;  // with the halo
  ops::Rows output;
};

}  // namespace offgrid::nn
