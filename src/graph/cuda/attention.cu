// Attention over edges with an online softmax, and its gradients by target and by source.
//
// A team of lanes owns one head of a unit of row_units.cuh, with eight channels in each lane. The
// teams of a unit's heads are neighbours, so together they read whole rows. A warp goes on until
// all its teams are done, which keeps its shuffles whole.
#include <cfloat>

#include "core/kernel/cuda/ptx.cuh"
#include "graph/attention/kernels.h"
#include "graph/cuda/row_units.cuh"

namespace offgrid::graph {
namespace {

constexpr int kThreads = 128;
constexpr int kUsualBatch = 4;  // edges whose rows are on their way at once

using W = Unrolled<kPackLanes>;
using Pack = W::Pack<float>;

struct alignas(16) Statistics {
  float top;
  float factor;  // one over the total
  float delta;   // dy . y
};

// A lane's elements in the rows of neighbours. It takes one instruction to find them.
template <class Raw>
class Gathered {
 public:
  __device__ Gathered(const void* first, int row_bytes)
      : first_(keep_in_register(static_cast<const char*>(first))),
        row_bytes_(keep_in_register(row_bytes)) {}

  [[nodiscard]] __device__ __forceinline__ Raw operator[](uint32_t node) const {
    Raw raw;
#pragma unroll
    for (int i = 0; i < Raw::kCount; ++i) {
      raw.word[i] = __ldg(
          reinterpret_cast<const typename Raw::Word*>(first_ + uint64_t{node} * row_bytes_) + i);
    }
    return raw;
  }

 private:
  const char* first_;
  uint32_t row_bytes_;
};

template <class T>
class HeadTeam {
 public:
  __device__ HeadTeam(const EdgeAttentionParams& p, int bits)
      : number((thread_in_grid() >> bits) / p.heads),
        head(static_cast<int>((thread_in_grid() >> bits) - number * p.heads)),
        channel((thread_in_block() & ((1 << bits) - 1)) * kPackLanes),
        column(int64_t{head} * p.channels + channel),
        has_channels(channel < p.channels),
        width_(p.heads * p.channels),
        size_(static_cast<int>(keep_in_register(1 << bits))) {}

  // Zeros for node -1, and in a lane without channels.
  template <class Value = T>
  [[nodiscard]] __device__ __forceinline__ Pack load(const void* rows, int node) const {
    return node >= 0 && has_channels
               ? W::load<float>(static_cast<const Value*>(rows) + (int64_t{node} * width_ + column))
               : Pack{};
  }

  // A lane without channels gets its head's first, and its results are dropped.
  [[nodiscard]] __device__ __forceinline__ Gathered<W::Raw<T>> gathered(const void* rows) const {
    return {static_cast<const T*>(rows) + (has_channels ? column : column - channel),
            width_ * static_cast<int>(sizeof(T))};
  }

  // Sums each of the values over the team.
  template <class... Floats>
  __device__ __forceinline__ void sum(Floats&... values) const {
#pragma unroll
    for (int bit = 1; bit < kWarpSize; bit *= 2) {
      if (bit >= size_) {
        break;
      }
      ((values += __shfl_xor_sync(kWholeWarp, values, bit)), ...);
    }
  }

  int64_t number;
  int head;
  int channel;
  int64_t column;
  bool has_channels;

 private:
  int width_;
  int size_;
};

__device__ __forceinline__ float dot(const Pack& a, const Pack& b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kPackLanes; ++i) {
    sum = fmaf(a.lane[i], b.lane[i], sum);
  }
  return sum;
}

// A lane's share of the score. The leaky ReLU is a multiple of z plus one of |z|, and the query's
// share of the first is left out, since a softmax ignores what all its scores have. Every pass
// must round it alike.
template <bool kIsAdditive>
__device__ __forceinline__ float score_of(const Pack& key, const Pack& query, const Pack& att,
                                          float negative_slope) {
  if constexpr (kIsAdditive) {
    const Pack sizes = W::each(key + query, [](float z) { return fabsf(z); });
    return fmaf((1 + negative_slope) / 2, dot(att, key),
                __fmul_rn((1 - negative_slope) / 2, dot(att, sizes)));
  } else {
    return dot(key, query);
  }
}

// The unit's node, or -1 if it has no edges.
__device__ __forceinline__ int node_with_edges(const RowUnit& unit) {
  return unit.begin < unit.end ? static_cast<int>(unit.node) : -1;
}

// Calls use(fetch(neighbour), exists) in all lanes. A team that has run out fetches node 0. Each
// place in the ring is fetched again as soon as it has been used.
template <int kBatch = kUsualBatch, class Fetch, class Use>
__device__ __forceinline__ void for_each_edge(const EdgeRows& rows, const RowUnit& unit,
                                              const Fetch& fetch, const Use& use) {
  const auto count = static_cast<int>(kernel::max<int64_t>(unit.end - unit.begin, 0));
  const uint32_t* neighbours = rows.neighbours + unit.begin;
  const auto last = static_cast<uint32_t>(rows.others - 1);
  const auto listed = [&](int i) { return i < count ? __ldg(neighbours + i) : 0; };
  uint32_t next[kBatch];
  decltype(fetch(0)) ring[kBatch];
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    ring[i] = fetch(kernel::min(listed(i), last));
    next[i] = listed(kBatch + i);
  }
  const int longest = __reduce_max_sync(kWholeWarp, count);
  for (int first = 0; first < longest; first += kBatch) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i >= longest) {
        break;
      }
      use(ring[i], first + i < count);
      ring[i] = fetch(kernel::min(next[i], last));
      next[i] = listed(first + 2 * kBatch + i);
    }
  }
}

template <class T>
struct SourceRows {
  W::Raw<T> key;
  W::Raw<T> value;
};

template <class T, bool kIsAdditive>
__device__ __forceinline__ auto source_fetcher(const EdgeAttentionParams& p,
                                               const HeadTeam<T>& team) {
  return [keys = team.gathered(p.keys),
          values = team.gathered(kIsAdditive ? p.keys : p.values)](uint32_t node) {
    const W::Raw<T> key = keys[node];
    return SourceRows<T>{key, kIsAdditive ? key : values[node]};
  };
}

__device__ __forceinline__ float quick_exp(float x) {
  return exp2_approx(x * static_cast<float>(M_LOG2E));
}

template <class T, bool kIsAdditive>
__global__ void __launch_bounds__(kThreads)
    attend_edges(const __grid_constant__ EdgeAttentionParams p, int bits,
                 const __grid_constant__ RowResults<T> results, SoftmaxSum* part_sums) {
  const HeadTeam<T> team(p, bits);
  const RowUnit unit = row_unit({p.by_target, tile_bits(p)}, team.number);
  const Pack query = team.load(p.queries, node_with_edges(unit));
  const Pack att = team.template load<float>(p.att, kIsAdditive ? 0 : -1);
  float top = -FLT_MAX;
  float total = 0;
  Pack sum{};
  for_each_edge(
      p.by_target, unit, source_fetcher<T, kIsAdditive>(p, team),
      [&](const SourceRows<T>& source, bool exists) {
        const Pack key = W::widen<float, T>(source.key);
        float score =
            team.has_channels ? score_of<kIsAdditive>(key, query, att, p.negative_slope) : 0;
        team.sum(score);
        if (exists) {
          const float higher = fmaxf(top, score);
          const float kept = quick_exp(top - higher);
          const float weight = quick_exp(score - higher);
          sum = sum * W::splat(kept) + W::widen<float, T>(source.value) * W::splat(weight);
          total = total * kept + weight;
          top = higher;
        }
      });
  // The parts of a hub are divided only once they are joined.
  if (team.has_channels) {
    results.store(unit, team.column,
                  sum * W::splat(unit.part < 0 && unit.begin < unit.end ? 1 / total : 1.0F));
  }
  if (unit.has_result() && team.channel == 0) {
    SoftmaxSum* const row =
        unit.part >= 0 ? part_sums + unit.part * p.heads : p.softmax_sums + unit.node * p.heads;
    row[team.head] = {top, total};
  }
}

// A warp owns a tile, and a lane a pack of channels at a time.
template <class T>
__global__ void __launch_bounds__(kHubThreads)
    join_attended_parts(const __grid_constant__ EdgeAttentionParams p,
                        const __grid_constant__ RowResults<T> results,
                        const SoftmaxSum* part_sums) {
  const Hub hub({p.by_target, tile_bits(p)}, thread_in_grid() / kWarpSize);
  for (int64_t column = int64_t{kPackLanes} * lane_id(); hub.parts > 0 && column < results.width;
       column += int64_t{kPackLanes} * kWarpSize) {
    const int64_t head = column / p.channels;
    float top = -FLT_MAX;
    float total = 0;
    Pack sum{};
#pragma unroll 4
    for (int64_t i = 0; i < hub.parts; ++i) {
      const SoftmaxSum part = part_sums[hub.part(i) * p.heads + head];
      const float higher = fmaxf(top, part.top);
      const float kept = expf(top - higher);
      const float weight = expf(part.top - higher);
      sum =
          sum * W::splat(kept) +
          W::load<float>(results.parts + (hub.part(i) * results.width + column)) * W::splat(weight);
      total = total * kept + part.total * weight;
      top = higher;
    }
    W::store(results.out + (hub.node * results.width + column), sum * W::splat(1 / total));
    if (column == head * p.channels) {
      p.softmax_sums[hub.node * p.heads + head] = {top, total};
    }
  }
}

// What both backward passes compute for an edge.
template <bool kIsAdditive>
struct EdgeGradient {
  template <class T>
  __device__ __forceinline__ EdgeGradient(const EdgeAttentionParams& p, const HeadTeam<T>& team,
                                          const Pack& att, const Pack& key, const Pack& value,
                                          const Pack& query, const Pack& dy,
                                          Statistics statistics) {
    float score = team.has_channels ? score_of<kIsAdditive>(key, query, att, p.negative_slope) : 0;
    float of_weight = dot(dy, value);
    team.sum(score, of_weight);
    weight = quick_exp(score - statistics.top) * statistics.factor;
    of_score = weight * (of_weight - statistics.delta);
    const float leaked = of_score * p.negative_slope;
    passed = W::each(key + query, [&](float z) { return z > 0 ? of_score : leaked; });
  }

  float weight;
  float of_score;
  Pack passed;  // the score's gradient times the slope of the leaky ReLU
};

// A team takes every `stride`th unit, and adds up their shares of the gradient of `att`.
template <class T, bool kIsAdditive>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 2 ? 4 : 3)
    attention_gradient_by_target(const __grid_constant__ EdgeAttentionGradientParams params,
                                 int bits, int64_t stride,
                                 const __grid_constant__ RowResults<T> results,
                                 Statistics* all_statistics) {
  const EdgeAttentionParams& p = params.forward;
  const HeadTeam<T> team(p, bits);
  const Pack att = team.template load<float>(p.att, kIsAdditive ? 0 : -1);
  const TiledRows rows(p.by_target, tile_bits(p));
  const int64_t units = rows.units();
  Pack of_att{};
  for (int64_t first = 0; first < units; first += stride) {
    const RowUnit unit = row_unit(rows, team.number < stride ? first + team.number : units);
    // The next unit starts with a chain of loads, which then find their data in the cache.
    const int64_t later = first + stride + team.number - rows.tiles();
    const bool prefetches = kIsAdditive && kernel::in_range(later, rows.nodes) && team.has_channels;
    const int64_t later_start = prefetches ? rows.start(later) : 0;
    const int node = node_with_edges(unit);
    const Pack query = team.load(p.queries, node);
    const Pack dy = team.load(params.dy, node);
    const SoftmaxSum softmax = p.softmax_sums[unit.node * p.heads + team.head];
    Statistics statistics{softmax.top, 1 / softmax.total, dot(dy, team.load(p.y, node))};
    team.sum(statistics.delta);
    if (unit.is_first && team.channel == 0) {
      all_statistics[unit.node * p.heads + team.head] = statistics;
    }
    if (prefetches) {
      for (const void* data : {p.queries, params.dy, static_cast<const void*>(p.y)}) {
        kernel::prefetch(static_cast<const T*>(data) + (later * results.width + team.column));
      }
      kernel::prefetch(p.softmax_sums + (later * p.heads + team.head));
      kernel::prefetch(rows.neighbours +
                       kernel::min(later_start + team.column / 4, rows.edges - 1));
    }
    Pack sum{};
    // Additive scores gather one row for each edge, which leaves registers for more.
    constexpr int kBatch = kIsAdditive && sizeof(T) == 2 ? 2 * kUsualBatch : kUsualBatch;
    for_each_edge<kBatch>(
        p.by_target, unit, source_fetcher<T, kIsAdditive>(p, team),
        [&](const SourceRows<T>& source, bool exists) {
          const Pack key = W::widen<float, T>(source.key);
          const EdgeGradient<kIsAdditive> edge(p, team, att, key, W::widen<float, T>(source.value),
                                               query, dy, statistics);
          if (exists) {
            sum = sum + (kIsAdditive ? edge.passed : W::splat(edge.of_score) * key);
            of_att = of_att + edge.passed * (key + query);
          }
        });
    if (team.has_channels) {
      results.store(unit, team.column, kIsAdditive ? sum * att : sum);
    }
  }
  if (kIsAdditive && team.has_channels && team.number < stride) {
    W::store(params.of_att + (team.number * results.width + team.column), of_att);
  }
}

template <class T>
struct TargetRows {
  W::Raw<T> query;
  W::Raw<T> dy;
  Statistics statistics;
};

template <class T, bool kIsAdditive>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 2 ? 4 : 3)
    attention_gradient_by_source(const __grid_constant__ EdgeAttentionGradientParams params,
                                 int bits, const __grid_constant__ RowResults<T> of_keys,
                                 const __grid_constant__ RowResults<T> of_values,
                                 const Statistics* statistics) {
  const EdgeAttentionParams& p = params.forward;
  const HeadTeam<T> team(p, bits);
  const Pack att = team.template load<float>(p.att, kIsAdditive ? 0 : -1);
  const RowUnit unit = row_unit({params.by_source, tile_bits(p)}, team.number);
  const Pack key = team.load(p.keys, node_with_edges(unit));
  const Pack value = kIsAdditive ? key : team.load(p.values, node_with_edges(unit));
  const auto queries = team.gathered(p.queries);
  const auto gradients = team.gathered(params.dy);
  const Gathered<Words<sizeof(Statistics)>> pairs(statistics + team.head,
                                                  p.heads * static_cast<int>(sizeof(Statistics)));
  // The ring has too few registers for more rows. So where rows are narrow, each of the unit's
  // lanes starts one of the edges that follow on its way to the L2 cache.
  if (const int64_t place =
          unit.begin + kUsualBatch + (team.head << bits) + team.channel / kPackLanes;
      place < unit.end && p.heads << bits <= kWarpSize) {
    constexpr int kLine = 128 / sizeof(T);
    const int64_t node = params.by_source.neighbour(place);
    for (int column = 0; column < of_keys.width; column += kLine) {
      kernel::prefetch(static_cast<const T*>(p.queries) + (node * of_keys.width + column));
      kernel::prefetch(static_cast<const T*>(params.dy) + (node * of_keys.width + column));
    }
    kernel::prefetch(statistics + node * p.heads);
  }
  Pack of_key{};
  Pack of_value{};
  for_each_edge(
      params.by_source, unit,
      [&](uint32_t node) {
        return TargetRows<T>{queries[node], gradients[node], bit_cast<Statistics>(pairs[node])};
      },
      [&](const TargetRows<T>& target, bool exists) {
        const Pack query = W::widen<float, T>(target.query);
        const Pack dy = W::widen<float, T>(target.dy);
        const EdgeGradient<kIsAdditive> edge(p, team, att, key, value, query, dy,
                                             target.statistics);
        if (exists) {
          of_key = of_key + (kIsAdditive ? edge.passed : W::splat(edge.of_score) * query);
          of_value = of_value + W::splat(edge.weight) * dy;
        }
      });
  if (team.has_channels && kIsAdditive) {
    of_keys.store(unit, team.column, of_key * att + of_value);
  } else if (team.has_channels) {
    of_keys.store(unit, team.column, of_key);
    of_values.store(unit, team.column, of_value);
  }
}

struct Teams {
  explicit Teams(const EdgeAttentionParams& p) : heads(p.heads), width(heads * p.channels) {
    while (kPackLanes << bits < p.channels) {
      ++bits;
    }
  }

  [[nodiscard]] int64_t blocks(int64_t units) const {
    return ceil_div<int64_t>(units * heads << bits, kThreads);
  }

  int bits = 0;
  int64_t heads;
  int64_t width;
};

// Calls visitor(T{}, std::bool_constant<kIsAdditive>{}).
template <class Visitor>
void visit_scores(const EdgeAttentionParams& p, const Visitor& visitor) {
  kernel::visit_floating(p.dtype, [&](auto element) {
    if constexpr (!std::is_same_v<decltype(element), double>) {
      if (p.att != nullptr) {
        visitor(element, std::true_type{});
      } else {
        visitor(element, std::false_type{});
      }
    }
  });
}

}  // namespace

void run(const EdgeAttentionParams& params, const kernel::CudaContext& context) {
  const Teams teams(params);
  const TiledRows rows(params.by_target, tile_bits(params));
  const int64_t tiles = rows.tiles();
  visit_scores(params, [&](auto element, auto is_additive) {
    using T = decltype(element);
    const RowResults<T> results(rows, teams.width, static_cast<T*>(params.y), context);
    // NOLINTNEXTLINE(misc-const-correctness): a kernel writes it.
    auto* part_sums = context.scratch->take<SoftmaxSum>(2 * tiles * params.heads);
    launch(attend_edges<T, decltype(is_additive)::value>, teams.blocks(rows.units()), kThreads,
           context, params, teams.bits, results, part_sums);
    launch(join_attended_parts<T>, ceil_div<int64_t>(tiles, kHubWarps), kHubThreads, context,
           params, results, part_sums);
  });
}

void run(const EdgeAttentionGradientParams& params, const kernel::CudaContext& context) {
  const EdgeAttentionParams& p = params.forward;
  const Teams teams(p);
  const TiledRows by_target(p.by_target, tile_bits(p));
  const TiledRows by_source(params.by_source, tile_bits(p));
  visit_scores(p, [&](auto element, auto is_additive) {
    using T = decltype(element);
    constexpr bool kIsAdditive = decltype(is_additive)::value;
    // NOLINTNEXTLINE(misc-const-correctness): a kernel writes it.
    auto* statistics = context.scratch->take<Statistics>(p.by_target.nodes * p.heads);
    const int64_t stride = kIsAdditive ? att_parts(p) : by_target.units();
    const auto results = [&](const TiledRows& rows, void* out) {
      return RowResults<T>(rows, out != nullptr ? teams.width : 0, static_cast<T*>(out), context);
    };
    const RowResults<T> of_queries = results(by_target, params.of_queries);
    launch(attention_gradient_by_target<T, kIsAdditive>, teams.blocks(stride), kThreads, context,
           params, teams.bits, stride, of_queries, statistics);
    of_queries.add_parts(by_target, context);
    const RowResults<T> of_keys = results(by_source, params.of_keys);
    const RowResults<T> of_values = results(by_source, params.of_values);
    launch(attention_gradient_by_source<T, kIsAdditive>, teams.blocks(by_source.units()), kThreads,
           context, params, teams.bits, of_keys, of_values, statistics);
    of_keys.add_parts(by_source, context);
    if (!kIsAdditive) {
      of_values.add_parts(by_source, context);
    }
  });
}

}  // namespace offgrid::graph
