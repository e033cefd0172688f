#include "train_points/top_view.h"

#include <algorithm>
#include <cmath>
#include <iostream>

#include <ATen/ATen.h>

#include "common/picture.h"

namespace offgrid::examples {
namespace {

using at::Tensor;

constexpr int64_t kSide = 600;
constexpr int64_t kMargin = 10;
constexpr int64_t kPanel = kSide + 2 * kMargin;

// [kSide, kSide]: the highest point of each pixel, or the number of points if it has none. A sparse
// scene is drawn in larger squares.
Tensor highest_points(const Tensor& xyz) {
  const int64_t count = xyz.size(0);
  const auto cells =
      std::clamp<int64_t>(std::llround(std::sqrt(static_cast<double>(count) / 5)), 1, kSide);
  // A few stray points must not shrink the rest.
  const Tensor xy = xyz.slice(1, 0, 2);
  const Tensor low = std::get<0>(xy.kthvalue(1 + count / 2000, 0));
  const Tensor side =
      (std::get<0>(xy.kthvalue(count - count / 2000, 0)) - low).max().clamp_min(1e-30);
  const Tensor cell = ((xy - low) / side * cells).clamp_(0, cells - 1).to(at::kLong);
  const Tensor by_height = xyz.select(1, 2).argsort();
  const Tensor pixels =
      ((cells - 1 - cell.select(1, 1)) * cells + cell.select(1, 0)).index_select(0, by_height);
  const Tensor ranks = at::full({cells * cells}, -1, at::kLong)
                           .scatter_reduce_(0, pixels, at::arange(count, at::kLong), "amax");
  const Tensor zoom = (at::arange(kSide, at::kLong) * cells).floor_divide(kSide);
  return at::constant_pad_nd(by_height, {0, 1}, count)
      .index({ranks.view({cells, cells}).index({zoom.unsqueeze(1), zoom})});
}

Tensor key_of(const std::vector<std::string>& classes) {
  constexpr int64_t kColumns = 4;
  constexpr int64_t kWidth = 2 * kPanel / kColumns;
  constexpr int64_t kMostShown = 48;
  const int64_t shown = std::min(std::ssize(classes), kMostShown);
  Tensor key =
      at::full({(shown + kColumns - 1) / kColumns * kCaptionHeight, 2 * kPanel, 3}, 255.0F);
  for (int64_t i = 0; i < shown; ++i) {
    const Tensor entry = key.narrow(0, i / kColumns * kCaptionHeight, kCaptionHeight)
                             .narrow(1, i % kColumns * kWidth, kWidth);
    entry.slice(1, 3 * kMargin).copy_(caption(classes[i], kWidth - 3 * kMargin));
    entry.slice(0, 5, 25).slice(1, kMargin, 3 * kMargin).copy_(colours_of(at::tensor({i})));
  }
  return key;
}

}  // namespace

Tensor colours_of(const Tensor& labels) {
  const Tensor palette = at::tensor({214, 39,  40,  31,  119, 180, 44,  160, 44,  255, 127, 14,
                                     148, 103, 189, 140, 86,  75,  120, 120, 120, 210, 200, 170})
                             .view({-1, 3});
  // Each further round through the palette is a shade darker.
  const Tensor numbers = labels.cpu();
  const Tensor shade = 1 - 0.2 * (numbers.floor_divide(palette.size(0)) % 4).unsqueeze(1);
  return (palette.index({numbers % palette.size(0)}) * shade).round_().to(at::kByte);
}

void draw_top_view(const std::filesystem::path& path, const LabelledScene& scene,
                   const Tensor& predicted, const std::vector<std::string>& classes) {
  const Tensor points = highest_points(scene.xyz).flatten();
  const Tensor is_empty = (points == predicted.numel()).unsqueeze(1);
  const auto panel = [&](const std::string& title, const Tensor& labels) {
    const Tensor colours =
        colours_of(labels.index_select(0, points % labels.numel())).masked_fill_(is_empty, 255);
    const Tensor titled =
        at::cat({caption(title, kSide), colours.view({kSide, kSide, 3}).to(at::kFloat)});
    return at::constant_pad_nd(titled, {0, 0, kMargin, kMargin, 0, kMargin}, 255);
  };
  if (!write_png(
          path, at::cat({at::cat({panel("truth", scene.labels), panel("prediction", predicted)}, 1),
                         key_of(classes)}))) {
    std::cerr << path.filename().string() << " needs a build with stb\n";
  }
}

}  // namespace offgrid::examples
