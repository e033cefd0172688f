#include "train_sphere/chart.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <fstream>
#include <iomanip>

#include <ATen/ATen.h>

#include "common/json_text.h"

namespace offgrid::examples {
namespace {

using at::Tensor;

constexpr int64_t kPanelWidth = 400;
constexpr int64_t kPanelHeight = 290;
constexpr int64_t kLegendHeight = 60;
constexpr double kPlotWidth = 300;
constexpr double kPlotHeight = 200;
constexpr std::array kColours{"#1565c0", "#555555", "#e65100", "#2e7d32"};

// Names come from users' files, and XML takes only UTF-8, without control characters, U+FFFE and
// U+FFFF.
std::string as_xml(const std::string& text) {
  std::string valid = nlohmann::json::parse(to_text(text)).get<std::string>();
  for (const std::string_view forbidden : {"\xEF\xBF\xBE", "\xEF\xBF\xBF"}) {
    for (size_t at = 0; (at = valid.find(forbidden)) != std::string::npos;) {
      valid.replace(at, forbidden.size(), "?");
    }
  }
  std::string escaped;
  for (const char letter : valid) {
    if (letter == '<' || letter == '>' || letter == '&') {
      escaped += c10::str("&#", int{letter}, ";");
    } else {
      escaped += letter >= 0 && letter < ' ' ? ' ' : letter;
    }
  }
  return escaped;
}

void put_text(std::ostream& svg, double x, double y, const char* anchor, const std::string& text) {
  svg << "<text x='" << x << "' y='" << y << "' text-anchor='" << anchor << "'>" << as_xml(text)
      << "</text>\n";
}

// Up to six round numbers that reach from `low` or below to `high` or above.
std::vector<double> ticks_over(double low, double high, double least_step) {
  const double rough = std::max((high > low ? high - low : 1) / 4, least_step);
  const double power = std::pow(10, std::floor(std::log10(rough)));
  double step = 10 * power;
  for (const double factor : {5, 2, 1}) {
    step = factor * power >= rough ? factor * power : step;
  }
  std::vector<double> ticks{step * std::floor(low / step)};
  while (ticks.size() < 2 || ticks.back() < high) {
    ticks.push_back(ticks.front() + step * static_cast<double>(ticks.size()));
  }
  return ticks;
}

// From the plot's upper left corner.
void draw_panel(std::ostream& svg, const Chart& chart, int64_t panel) {
  std::vector<Tensor> rows;
  rows.reserve(chart.curves.size());
  for (const Chart::Curve& curve : chart.curves) {
    rows.push_back(curve.values[panel].to(at::kCPU, at::kDouble));
  }
  const Tensor heights = chart.is_logarithmic ? at::stack(rows).log10() : at::stack(rows);
  Tensor shown = heights.masked_select(heights.isfinite());
  if (!chart.is_logarithmic || shown.numel() == 0) {
    shown = at::cat({shown, at::zeros({1}, at::kDouble)});
  }
  const Tensor x = chart.x.to(at::kDouble);
  const std::vector<double> across = ticks_over(0, x.numel() > 0 ? x[-1].item<double>() : 1, 1);
  const std::vector<double> up = ticks_over(shown.min().item<double>(), shown.max().item<double>(),
                                            chart.is_logarithmic ? 1 : 0);
  const auto x_of = [&](double value) { return kPlotWidth * value / across.back(); };
  const auto y_of = [&](double value) {
    return kPlotHeight * (up.back() - value) / (up.back() - up.front());
  };

  put_text(svg, 0, -14, "start", chart.panels[panel]);
  for (const double tick : up) {
    svg << "<path d='M0 " << y_of(tick) << 'h' << kPlotWidth << "' stroke='#ddd'/>\n";
    put_text(svg, -8, y_of(tick) + 4, "end",
             c10::str(chart.is_logarithmic ? std::pow(10, tick) : tick));
  }
  for (const double tick : across) {
    put_text(svg, x_of(tick), kPlotHeight + 20, "middle", c10::str(tick));
  }
  put_text(svg, kPlotWidth / 2, kPlotHeight + 40, "middle", chart.x_label);
  const auto xs = x.accessor<double, 1>();
  const auto ys = heights.accessor<double, 2>();
  for (int64_t curve = 0; curve < ys.size(0); ++curve) {
    // A round cap shows a point that has no neighbour.
    svg << "<path fill='none' stroke-width='2.5' stroke-linecap='round' stroke='"
        << kColours.at(curve) << "' d='";
    for (int64_t i = 0; i < xs.size(0); ++i) {
      if (std::isfinite(ys[curve][i])) {
        svg << (i > 0 && std::isfinite(ys[curve][i - 1]) ? 'L' : 'M') << x_of(xs[i]) << ' '
            << y_of(ys[curve][i]) << "h0";
      }
    }
    svg << "'/>\n";
  }
}

}  // namespace

void draw_chart(const std::filesystem::path& path, const Chart& chart) {
  const int64_t panels = std::ssize(chart.panels);
  const int64_t columns = std::clamp<int64_t>(panels, 2, 3);
  std::ofstream svg(path);
  svg << std::setprecision(4) << "<svg xmlns='http://www.w3.org/2000/svg' width='"
      << columns * kPanelWidth << "' height='"
      << kLegendHeight + (panels + columns - 1) / columns * kPanelHeight
      << "' font-size='13' font-family='sans-serif'>\n"
         "<rect width='100%' height='100%' fill='white'/>\n";
  put_text(svg, 16, 24, "start", chart.title);
  for (size_t curve = 0; curve < chart.curves.size(); ++curve) {
    const double left = 16 + 190 * static_cast<double>(curve);
    svg << "<path d='M" << left << " 44h20' stroke-width='2.5' stroke='" << kColours.at(curve)
        << "'/>\n";
    put_text(svg, left + 26, 48, "start", chart.curves[curve].name);
  }
  for (int64_t panel = 0; panel < panels; ++panel) {
    svg << "<g transform='translate(" << 72 + panel % columns * kPanelWidth << ' '
        << kLegendHeight + 36 + panel / columns * kPanelHeight << ")'>\n";
    draw_panel(svg, chart, panel);
    svg << "</g>\n";
  }
  svg << "</svg>\n";
  svg.close();
  TORCH_CHECK(svg.good(), path.string(), ": cannot be written");
}

}  // namespace offgrid::examples
