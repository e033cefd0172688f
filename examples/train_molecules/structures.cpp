#include "train_molecules/structures.h"

#include <algorithm>
#include <array>
#include <cmath>

#include <ATen/ATen.h>

#include "offgrid/ops/neighbor_list.h"

namespace offgrid::examples {
namespace {

namespace fs = std::filesystem;
using at::Tensor;

constexpr double kSigma = 3.4;
constexpr double kEpsilon = 0.0104;

// Each new atom touches an earlier one, and overlaps none.
Tensor grown_cluster(int64_t atoms, std::mt19937_64& random) {
  using Point = std::array<double, 3>;
  std::normal_distribution<double> normal;
  std::uniform_real_distribution<double> bond(kSigma, 1.3 * kSigma);
  std::vector<Point> points{{0, 0, 0}};
  while (std::ssize(points) < atoms) {
    const Point direction{normal(random), normal(random), normal(random)};
    const double step = bond(random) / std::hypot(direction[0], direction[1], direction[2]);
    Point next = points[random() % points.size()];
    for (size_t axis = 0; axis < 3; ++axis) {
      next.at(axis) += step * direction.at(axis);
    }
    if (std::ranges::all_of(points, [&](const Point& p) {
          return std::hypot(p[0] - next[0], p[1] - next[1], p[2] - next[2]) >= kSigma;
        })) {
      points.push_back(next);
    }
  }
  return at::from_blob(points.data(), {atoms, 3}, at::kDouble).clone();
}

io::XyzFrame lennard_jones_frame(const Tensor& pos) {
  const int64_t atoms = pos.size(0);
  const Tensor gaps = pos.unsqueeze(1) - pos;
  const Tensor inverse = gaps.square().sum(2).reciprocal().fill_diagonal_(0);
  const Tensor sixth = (kSigma * kSigma * inverse).pow(3);
  return {
      .z = at::full({atoms}, 18, at::kLong),
      .pos = pos,
      .cell = at::zeros({3, 3}, at::kDouble),
      .pbc = at::zeros({3}, at::kBool),
      .energy = 2 * kEpsilon * (sixth * (sixth - 1)).sum(),
      .forces = ((24 * kEpsilon * sixth * (2 * sixth - 1) * inverse).unsqueeze(2) * gaps).sum(1)};
}

}  // namespace

Structures::Structures(const std::vector<io::XyzFrame>& frames) {
  const auto all = [&](Tensor io::XyzFrame::* member) {
    std::vector<Tensor> parts(frames.size());
    std::ranges::transform(frames, parts.begin(), member);
    return parts;
  };
  z = at::cat(all(&io::XyzFrame::z));
  pos = at::cat(all(&io::XyzFrame::pos));
  forces = at::cat(all(&io::XyzFrame::forces));
  energy = at::stack(all(&io::XyzFrame::energy));
  std::vector<int64_t> starts{0};
  for (const io::XyzFrame& frame : frames) {
    starts.push_back(starts.back() + frame.z.numel());
  }
  indptr = at::tensor(starts);
  if (const Tensor periodic = at::stack(all(&io::XyzFrame::pbc)); periodic.any().item<bool>()) {
    cell = at::stack(all(&io::XyzFrame::cell));
    pbc = periodic;
  }
}

void check_frame(const io::XyzFrame& frame, const std::string& where, double cutoff) {
  TORCH_CHECK(frame.z.numel() > 0, where, ": has no atoms");
  TORCH_CHECK(frame.z.min().item<int64_t>() > 0 && frame.z.max().item<int64_t>() < 100, where,
              ": the models know the elements 1 to 99 alone");
  try {
    const Tensor cell = frame.cell.unsqueeze(0);
    const ops::NeighborList list =
        ops::neighbor_list(frame.pos, cutoff, cell, frame.pbc.unsqueeze(0));
    ops::edge_lengths(ops::edge_vectors(frame.pos, list.plan, list.shifts, cell), list.plan,
                      frame.z.numel());
  } catch (const c10::Error& error) {
    TORCH_CHECK(false, where, ", with atoms counted from 0: ", error.what_without_backtrace());
  }
}

Structures read_structures(const fs::path& folder, const std::string& prefix,
                           const io::XyzKeys& keys, double cutoff) {
  TORCH_CHECK(fs::is_directory(folder), "--data: ", folder.string(), " is not a folder");
  std::vector<fs::path> files;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const fs::path& path = entry.path();
    if (path.filename().string().starts_with(prefix) &&
        (path.extension() == ".xyz" || path.extension() == ".extxyz")) {
      files.push_back(path);
    }
  }
  TORCH_CHECK(!files.empty(), folder.string(), ": holds no file ", prefix, "*.xyz");
  std::ranges::sort(files);
  std::vector<io::XyzFrame> frames;
  for (const fs::path& file : files) {
    int64_t number = 0;
    for (io::XyzFrame& frame : io::read_extxyz(file, keys)) {
      const std::string where = c10::str(file.string(), ", frame ", ++number);
      check_frame(frame, where, cutoff);
      TORCH_CHECK(
          frame.energy.isfinite().item<bool>() && frame.forces.isfinite().all().item<bool>(), where,
          ": its energy or a force is not finite");
      frames.push_back(std::move(frame));
    }
  }
  return Structures(frames);
}

Structures generate_clusters(int64_t count, std::mt19937_64& random) {
  std::vector<io::XyzFrame> frames(count);
  for (io::XyzFrame& frame : frames) {
    frame = lennard_jones_frame(grown_cluster(8 + static_cast<int64_t>(random() % 4), random));
  }
  return Structures(frames);
}

}  // namespace offgrid::examples
