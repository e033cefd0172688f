#include "train_molecules/parity_plot.h"

#include <algorithm>
#include <fstream>
#include <iomanip>

#include <ATen/ATen.h>

namespace offgrid::examples {

void draw_parity_plot(const std::filesystem::path& path, const at::Tensor& truth,
                      const at::Tensor& predicted) {
  constexpr int64_t kMostDots = 4000;
  constexpr double kCentreX = 280;
  constexpr double kCentreY = 240;
  constexpr double kHalf = 200;
  // No multiple of 3, which would show one axis alone.
  const int64_t stride = truth.numel() / kMostDots / 3 * 3 + 1;
  const at::Tensor dots = at::stack({truth.flatten(), predicted.flatten()}, 1)
                              .slice(0, 0, std::nullopt, stride)
                              .to(at::kDouble)
                              .contiguous();
  const double extent = std::max(dots.abs().max().item<double>(), 1e-12);

  std::ofstream svg(path);
  svg << std::setprecision(4)
      << "<svg xmlns='http://www.w3.org/2000/svg' width='520' height='500' font-size='13' "
         "font-family='sans-serif' text-anchor='middle'>\n"
         "<rect width='520' height='500' fill='white'/>\n"
         "<text x='280' y='24'>force components of the test structures</text>\n"
         "<text x='280' y='486'>true</text>\n"
         "<text transform='translate(18 240) rotate(-90)'>predicted</text>\n"
         "<path d='M80 40h400v400h-400zM80 440L480 40' fill='none' stroke='#bbb'/>\n";
  for (const int tick : {-1, 0, 1}) {
    svg << "<text x='" << kCentreX + kHalf * tick << "' y='460'>" << extent * tick << "</text>\n"
        << "<text x='72' y='" << kCentreY - kHalf * tick + 4 << "' text-anchor='end'>"
        << extent * tick << "</text>\n";
  }
  svg << "<g fill='#1565c0' fill-opacity='0.4'>\n";
  const auto values = dots.accessor<double, 2>();
  for (int64_t i = 0; i < dots.size(0); ++i) {
    svg << "<circle r='1.5' cx='" << kCentreX + kHalf * values[i][0] / extent << "' cy='"
        << kCentreY - kHalf * values[i][1] / extent << "'/>\n";
  }
  svg << "</g>\n</svg>\n";
  svg.close();
  TORCH_CHECK(svg.good(), path.string(), ": cannot be written");
}

}  // namespace offgrid::examples
