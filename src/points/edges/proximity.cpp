// Radius and nearest-neighbour graphs. A search fills a fixed number of slots for each centre, and
// the centres that run out of slots are searched again with more.
#include "offgrid/ops/proximity.h"

#include <cmath>
#include <vector>

#include <ATen/ATen.h>

#include "offgrid/ops/points.h"

#include "core/checks.h"
#include "core/op.h"
#include "points/edges/kernels.h"
#include "points/layout.h"
#include "segment/grouping.h"

namespace offgrid::points {
namespace {

using at::Tensor;

struct ProximityQuery {
  std::string_view op;
  std::optional<double> radius;  // else the nearest
  int64_t most;                  // neighbours of a centre
  bool drops_loops = false;
  bool cosine = false;
  bool centres_first = true;
};

// Points in sets, which are runs of rows.
struct PointSets {
  Tensor points;  // dense float32 or float64
  Tensor batch;   // undefined for one set
  Tensor indptr;  // likewise

  [[nodiscard]] Tensor sizes() const {
    return batch.defined() ? indptr.diff()
                           : at::full({1}, points.size(0), points.options().dtype(at::kLong));
  }
};

struct FilledSlots {
  Tensor index;
  Tensor count;
  Tensor centres;  // undefined if the rows are all the centres
  Tensor loop_slots;
};

template <class T>
FilledSlots scan_sets(const ProximityQuery& query, const Tensor& x, const Tensor& y,
                      const CentreSets& sets, int64_t slots) {
  constexpr int64_t kStep = ScanSet<T>::kStep;
  const int64_t dimensions = x.size(1);
  FilledSlots found{.index = core::allocate({y.size(0), slots}, at::kInt, x.device()),
                    .count = core::allocate({y.size(0)}, at::kInt, x.device())};
  const auto radius = static_cast<T>(query.radius.value_or(kernel::kInfinity<double>));
  ScanSet<T> scan{.dimensions = dimensions,
                  .slots = static_cast<int>(slots),
                  .is_nearest = !query.radius.has_value(),
                  .squared_radius = radius * radius,
                  .centres = y.const_data_ptr<T>(),
                  .sets = sets,
                  .index = core::output_as<int>(found.index),
                  .count = core::output_as<int>(found.count)};
  // NOLINTNEXTLINE(misc-const-correctness): it misses the calls in a template.
  core::Launch launch(query.op, x.device());
  if (x.is_cuda() && scan.is_nearest) {
    launch.on_cuda(ScanNearestParams<T>{scan, x.const_data_ptr<T>(), y.size(0)});
    return found;
  }
  const Tensor tiles = at::constant_pad_nd(x, {0, 0, 0, (kStep - x.size(0) % kStep) % kStep})
                           .view({-1, kStep, dimensions})
                           .transpose(1, 2)
                           .clone(at::MemoryFormat::Contiguous);
  const Tensor kept =
      core::allocate({y.size(0), slots, int64_t{sizeof(Candidate<T>)}}, at::kByte, x.device());
  scan.points = tiles.const_data_ptr<T>();
  scan.kept = core::output_as<Candidate<T>>(kept);
  launch(kernel::ForEachPack<ScanSet<T>>{y.size(0), scan, dimensions * kStep});
  return found;
}

// Between unit vectors, the squared distance is 2 (1 - cos). Two more axes put the zero vectors of
// either side at right angles to everything.
Tensor on_unit_sphere(const Tensor& points, bool is_centre) {
  const Tensor wide = points.to(at::kDouble);
  const Tensor lengths = wide.norm(2, 1, /*keepdim=*/true);
  const Tensor is_zero = (lengths == 0).to(at::kDouble);
  const Tensor axes = at::constant_pad_nd(is_zero, {is_centre ? 1 : 0, is_centre ? 0 : 1});
  return at::cat({wide / (lengths + is_zero), axes}, 1).to(points.scalar_type());
}

class ProximitySearch {
 public:
  ProximitySearch(const ProximityQuery& query, PointSets x, PointSets y)
      : query_(query), x_(std::move(x)), y_(std::move(y)) {
    const bool is_graph = x_.points.is_same(y_.points);
    if (query.cosine) {
      x_.points = on_unit_sphere(x_.points, false);
      y_.points = on_unit_sphere(y_.points, true);
    }
    if (const int64_t missing = 3 - x_.points.size(1); missing > 0) {
      x_.points = at::constant_pad_nd(x_.points, {0, missing});
      y_.points =
          is_graph && !query.cosine ? x_.points : at::constant_pad_nd(y_.points, {0, missing});
    }
  }

  Tensor edges() {
    // Enough for most graphs at once. Each later round has few centres, and so more slots for each.
    constexpr int64_t kFirstSlots = 72;
    constexpr int64_t kGrowth = 4;
    const int64_t needed = std::min(query_.most + (query_.drops_loops ? 1 : 0), x_.points.size(0));
    int64_t slots = std::min(needed, kFirstSlots);
    const Tensor degrees = core::allocate({y_.points.size(0)}, at::kLong, y_.points.device());
    std::vector<FilledSlots> rounds;
    Tensor centres;
    do {
      FilledSlots& found = rounds.emplace_back(search(centres, slots));
      found.centres = centres;
      found.loop_slots = at::empty_like(found.count);
      launch(kernel::ForEach<CountSlotEdges>{
          found.count.numel(),
          {rows_of(found), query_.most, core::output_as<int>(found.loop_slots),
           core::output_as<int64_t>(degrees)},
          slots});
      if (slots == needed) {
        break;
      }
      const Tensor full = found.count.eq(slots).nonzero().squeeze(1);
      centres = centres.defined() ? centres.index_select(0, full) : full;
      slots = std::min(needed, slots * kGrowth);
    } while (centres.numel() > 0);
    return listed(rounds, degrees.cumsum(0));
  }

 private:
  template <class Work>
  void launch(const Work& work) const {
    core::Launch(query_.op, x_.points.device())(work);
  }

  [[nodiscard]] bool uses_bvh() const { return x_.points.size(1) == 3; }

  [[nodiscard]] CentreSets sets_of(const Tensor& batch) const {
    return {core::index_view(batch), static_cast<const int64_t*>(core::input_data(x_.indptr)),
            batch.defined() ? x_.indptr.numel() - 1 : 1, x_.points.size(0)};
  }

  [[nodiscard]] SlotRows rows_of(const FilledSlots& found) const {
    const bool counts_from_set = uses_bvh() && query_.radius.has_value();
    return {found.index.size(1),
            found.index.const_data_ptr<int>(),
            found.count.const_data_ptr<int>(),
            static_cast<const int64_t*>(core::input_data(found.centres)),
            sets_of(counts_from_set ? y_.batch : Tensor()),
            query_.drops_loops,
            query_.radius.has_value()};
  }

  [[nodiscard]] FilledSlots search(const Tensor& centres, int64_t slots) const {
    PointSets y = y_;
    if (centres.defined()) {
      y.points = y.points.index_select(0, centres);
      if (y.batch.defined()) {
        y.batch = y.batch.index_select(0, centres);
        y.indptr = segment::indptr_of_sorted(query_.op, y.batch, x_.indptr.numel() - 1, at::kLong);
      }
    }
    if (!uses_bvh()) {
      return (y.points.scalar_type() == at::kDouble
                  ? scan_sets<double>
                  : scan_sets<float>)(query_, x_.points, y.points, sets_of(y.batch), slots);
    }
    const Tensor x_sizes = x_.sizes();
    const bool has_same_sets = y.indptr.is_same(x_.indptr) && y.points.size(0) == x_.points.size(0);
    const Tensor y_sizes = has_same_sets ? x_sizes : y.sizes();
    if (query_.radius.has_value()) {
      const ops::Balls balls =
          ops::stack_ball_query(*query_.radius, slots, x_.points, x_sizes, y.points, y_sizes);
      return {.index = balls.idx, .count = balls.count};
    }
    const auto [distances, index] = ops::stack_knn(slots, x_.points, x_sizes, y.points, y_sizes);
    const Tensor beyond = distances.new_full({distances.size(0), 1}, kernel::kInfinity<double>);
    return {.index = index,
            .count = at::searchsorted(distances, beyond, /*out_int32=*/true).squeeze(1)};
  }

  // The nearest mostly fill all their slots. A small list of them is written on that guess, so that
  // no launch has to follow the wait.
  [[nodiscard]] Tensor listed(const std::vector<FilledSlots>& rounds, const Tensor& ends) const {
    constexpr int64_t kMostGuessed = 1 << 22;
    const int64_t most = ends.numel() * std::min(query_.most, rounds.back().index.size(1));
    const bool guesses = ends.is_cuda() && !query_.radius.has_value() && most <= kMostGuessed;
    const Tensor guess = guesses ? written(rounds, ends, most) : Tensor();
    const auto total = ends[-1].item<int64_t>();
    const core::Launch throws_for_bad_batch(query_.op, ends.device());
    return guesses && total == most ? guess : written(rounds, ends, total);
  }

  // A later round writes again what an earlier one found of its centres.
  [[nodiscard]] Tensor written(const std::vector<FilledSlots>& rounds, const Tensor& ends,
                               int64_t total) const {
    Tensor edges = core::allocate({2, total}, at::kLong, ends.device());
    auto* const first = core::output_as<int64_t>(edges);
    const int lane_bits = ends.is_cuda() ? 4 : 0;
    for (const FilledSlots& found : rounds) {
      launch(kernel::ForEach<WriteSlotEdges>{
          found.count.numel() << lane_bits,
          {rows_of(found), lane_bits, found.loop_slots.const_data_ptr<int>(),
           ends.const_data_ptr<int64_t>(), first + (query_.centres_first ? 0 : total),
           first + (query_.centres_first ? total : 0)},
          found.index.size(1)});
    }
    return edges;
  }

  ProximityQuery query_;
  PointSets x_;
  PointSets y_;
};

void check_sets(std::string_view op, std::string_view points_name, const Tensor& points,
                std::string_view batch_name, const Tensor& batch) {
  core::check_floating(op, points_name, points);
  TORCH_CHECK(points.dim() == 2 && points.size(1) > 0 && points.size(0) <= kMaxRows, op, ": ",
              points_name, " must be [N, D] with D > 0 and N <= ", kMaxRows, ", but has shape ",
              points.sizes());
  TORCH_CHECK(!points.is_meta(), op, ": the number of edges depends on the values of ",
              points_name);
  if (batch.defined()) {
    core::check_index(op, batch_name, batch);
    core::check_shape(op, batch_name, batch, {points.size(0)}, "[N]");
    core::check_same_device(op, batch_name, batch, points_name, points);
  }
}

// Without `y`, the points are their own centres.
Tensor find_edges(const Tensor& x, const OptionalTensor& y, const OptionalTensor& batch_x,
                  const OptionalTensor& batch_y, std::optional<double> radius,
                  std::optional<int64_t> most, bool drops_loops, bool cosine, bool centres_first,
                  std::optional<int64_t> batch_size, std::string_view op) {
  TORCH_CHECK(radius.value_or(0) >= 0, op, ": r must not be negative, but is ", radius.value_or(0));
  core::check_not_negative(op, radius.has_value() ? "max_num_neighbors" : "k", most.value_or(0));
  core::check_not_negative(op, "batch_size", batch_size.value_or(0));
  const std::string_view x_batch_name = y.has_value() ? "batch_x" : "batch";
  PointSets points{.points = x, .batch = core::dense(batch_x)};
  PointSets centres{.points = y.value_or(x),
                    .batch = core::dense(y.has_value() ? batch_y : batch_x)};
  check_sets(op, "x", x, x_batch_name, points.batch);
  check_sets(op, "y", centres.points, "batch_y", centres.batch);
  core::check_like(op, "y", centres.points, {centres.points.size(0), x.size(1)}, "x", x);
  TORCH_CHECK(points.batch.defined() == centres.batch.defined(), op,
              ": give both batch_x and batch_y, or neither");
  if (x.size(0) == 0 || centres.points.size(0) == 0 || most == 0) {
    return core::allocate({2, 0}, at::kLong, x.device());
  }
  if (points.batch.defined()) {
    const auto sets_in = [&](const Tensor& batch) {
      return core::fixed(core::read_size(op, batch, 1, "batch_size"));
    };
    const int64_t sets = std::max<int64_t>(
        batch_size.has_value()
            ? *batch_size
            : std::max(sets_in(points.batch), y.has_value() ? sets_in(centres.batch) : 0),
        1);
    points.indptr =
        segment::indptr_of_sorted(c10::str(op, ": ", x_batch_name), points.batch, sets, at::kLong);
    centres.indptr = y.has_value() ? segment::indptr_of_sorted(c10::str(op, ": batch_y"),
                                                               centres.batch, sets, at::kLong)
                                   : points.indptr;
  }
  points.points = widened(x);
  centres.points = y.has_value() ? widened(*y) : points.points;
  const ProximityQuery query{op,          radius, std::min(most.value_or(kMaxRows), kMaxRows),
                             drops_loops, cosine, centres_first};
  return ProximitySearch(query, std::move(points), std::move(centres)).edges();
}

ops::Flow flow_named(std::string_view op, std::string_view name) {
  TORCH_CHECK(name == "source_to_target" || name == "target_to_source", op,
              ": flow must be source_to_target or target_to_source, but is '", name, "'");
  return name == "source_to_target" ? ops::Flow::kSourceToTarget : ops::Flow::kTargetToSource;
}

TORCH_LIBRARY_FRAGMENT(offgrid, library) {
  using Count = std::optional<int64_t>;
  core::define<find_edges>(
      library,
      "_find_edges(Tensor x, Tensor? y, Tensor? batch_x, Tensor? batch_y, float? radius, int? "
      "most, "
      "bool drops_loops, bool cosine, bool centres_first, int? batch_size, str op) -> Tensor");
  core::define_composite(
      library,
      "radius_graph(Tensor x, float r, Tensor? batch=None, bool loop=False, "
      "int? max_num_neighbors=None, str flow='source_to_target', int? batch_size=None) -> Tensor",
      [](const Tensor& x, double r, const OptionalTensor& batch, bool loop, Count most,
         std::string_view flow, Count sets) {
        return ops::radius_graph(x, r, batch, {loop, most, flow_named("radius_graph", flow), sets});
      });
  core::define_composite(
      library,
      "knn_graph(Tensor x, int k, Tensor? batch=None, bool loop=False, "
      "str flow='source_to_target', bool cosine=False, int? batch_size=None) -> Tensor",
      [](const Tensor& x, int64_t k, const OptionalTensor& batch, bool loop, std::string_view flow,
         bool cosine, Count sets) {
        return ops::knn_graph(x, k, batch, {loop, flow_named("knn_graph", flow), cosine, sets});
      });
  core::define_composite(
      library,
      "radius(Tensor x, Tensor y, float r, Tensor? batch_x=None, Tensor? batch_y=None, "
      "int? max_num_neighbors=None, int? batch_size=None) -> Tensor",
      [](const Tensor& x, const Tensor& y, double r, const OptionalTensor& batch_x,
         const OptionalTensor& batch_y, Count most,
         Count sets) { return ops::radius(x, y, r, batch_x, batch_y, {most, sets}); });
  core::define_composite(
      library,
      "knn.edges(Tensor x, Tensor y, int k, Tensor? batch_x=None, Tensor? batch_y=None, "
      "bool cosine=False, int? batch_size=None) -> Tensor",
      [](const Tensor& x, const Tensor& y, int64_t k, const OptionalTensor& batch_x,
         const OptionalTensor& batch_y, bool cosine,
         Count sets) { return ops::knn(x, y, k, batch_x, batch_y, {cosine, sets}); });
}

}  // namespace
}  // namespace offgrid::points

namespace offgrid::ops {

using at::Tensor;
using points::find_edges;

Tensor radius_graph(const Tensor& x, double r, const std::optional<Tensor>& batch,
                    const RadiusGraphOptions& options) {
  return core::below<find_edges>(x, std::nullopt, batch, std::nullopt, r, options.max_num_neighbors,
                                 !options.loop, false, options.flow == Flow::kTargetToSource,
                                 options.batch_size, "radius_graph");
}

Tensor knn_graph(const Tensor& x, int64_t k, const std::optional<Tensor>& batch,
                 const KnnGraphOptions& options) {
  return core::below<find_edges>(
      x, std::nullopt, batch, std::nullopt, std::nullopt, k, !options.loop, options.cosine,
      options.flow == Flow::kTargetToSource, options.batch_size, "knn_graph");
}

Tensor radius(const Tensor& x, const Tensor& y, double r, const std::optional<Tensor>& batch_x,
              const std::optional<Tensor>& batch_y, const RadiusOptions& options) {
  return core::below<find_edges>(x, y, batch_x, batch_y, r, options.max_num_neighbors, false, false,
                                 true, options.batch_size, "radius");
}

Tensor knn(const Tensor& x, const Tensor& y, int64_t k, const std::optional<Tensor>& batch_x,
           const std::optional<Tensor>& batch_y, const KnnOptions& options) {
  return core::below<find_edges>(x, y, batch_x, batch_y, std::nullopt, k, false, options.cosine,
                                 true, options.batch_size, "knn");
}

}  // namespace offgrid::ops
