#include "common/learning_curve.h"

#include <algorithm>
#include <fstream>
#include <iomanip>

#include <c10/util/Exception.h>

namespace offgrid::examples {
namespace {

constexpr double kLeft = 64;
constexpr double kTop = 40;
constexpr double kWidth = 540;
constexpr double kHeight = 280;
constexpr int kGridSteps = 4;

template <class Text>
void label(std::ostream& svg, double x, double y, const char* anchor, const Text& text) {
  svg << "<text x='" << x << "' y='" << y << "' text-anchor='" << anchor << "'>" << text
      << "</text>\n";
}

}  // namespace

void draw_learning_curve(const std::filesystem::path& path,
                         const std::vector<std::vector<double>>& losses) {
  double highest = 1e-9;
  size_t epochs = 1;
  for (const std::vector<double>& run : losses) {
    highest = std::max(highest, std::ranges::max(run));
    epochs = std::max(epochs, run.size());
  }

  std::ofstream svg(path);
  svg << std::setprecision(4)
      << "<svg xmlns='http://www.w3.org/2000/svg' width='640' height='370' font-size='13' "
         "font-family='sans-serif'>\n<rect width='640' height='370' fill='white'/>\n";
  label(svg, kLeft, kTop - 16, "start", "training loss");
  for (int step = 0; step <= kGridSteps; ++step) {
    const double y = kTop + kHeight * (kGridSteps - step) / kGridSteps;
    svg << "<path d='M" << kLeft << ' ' << y << 'h' << kWidth << "' stroke='#ddd'/>\n";
    label(svg, kLeft - 8, y + 4, "end", highest * step / kGridSteps);
  }
  const double below = kTop + kHeight + 22;
  label(svg, kLeft, below, "middle", 1);
  label(svg, kLeft + kWidth / 2, below, "middle", "epoch");
  label(svg, kLeft + kWidth, below, "middle", epochs);

  const double epoch_width = kWidth / static_cast<double>(std::max<size_t>(epochs - 1, 1));
  for (const std::vector<double>& run : losses) {
    svg << "<polyline fill='none' stroke='#1565c0' stroke-opacity='0.7' stroke-width='2' points='";
    for (size_t epoch = 0; epoch < run.size(); ++epoch) {
      svg << kLeft + epoch_width * static_cast<double>(epoch) << ','
          << kTop + kHeight * (1 - run[epoch] / highest) << ' ';
    }
    svg << "'/>\n";
  }
  svg << "</svg>\n";
  svg.close();
  TORCH_CHECK(svg.good(), path.string(), ": cannot be written");
}

}  // namespace offgrid::examples
