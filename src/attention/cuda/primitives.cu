// MRA's primitives. Operands go from the cache straight into registers: with tokens last, a lane's
// quad of tokens from four rows gives it four columns of a tensor core tile.
#include <cstdint>

#include "attention/rules.h"
#include "core/kernel/cuda/products.cuh"
#include "core/kernel/cuda/warp.cuh"

namespace offgrid::attention {
namespace {

using namespace kernel::cuda;

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kSquare = kTile * kTile;
constexpr int kStep = kQuad * kQuad;

__global__ void find_rows(EntryRowsParams p, kernel::FaultSink faults) {
  if (const int64_t i = thread_in_grid(); i < p.entries.matrices * p.entries.count) {
    p.keys[i] = i / p.entries.count * p.entries.rows + pair_at(p.entries, i, faults).row;
  }
}

// Calls body(entry, column), both counted over all matrices, for this warp's share of a row. The
// block lists the row's entries in order, and then deals them out, so that its warps finish
// together. Each asks for its entries kAhead turns early.
template <int kAhead, class T, class Body>
__device__ __forceinline__ void each_entry(const Entries& e, int64_t row, const T* sparse,
                                           const kernel::FaultSink& faults, const Body& body) {
  constexpr int kBatch = 16;
  __shared__ uint16_t listed[kBatch * kThreads];
  __shared__ int found[kWarps];
  const int64_t matrix = row / e.rows;
  const int64_t lowest = (row - matrix * e.rows) * e.columns;
  const bool scans = e.order == nullptr;
  const int64_t begin = scans ? matrix * e.count : e.row_starts[row];
  const int64_t end = scans ? begin + e.count : e.row_starts[row + 1];
  const auto entry_at = [&](int64_t slot) -> int64_t {
    return scans ? slot : static_cast<uint32_t>(e.order[slot]);
  };
  for (int64_t first = begin; first < end; first += kBatch * kThreads) {
    const auto offset = [](int i) { return i * kThreads + thread_in_block(); };
    uint32_t matches = 0;
    bool is_valid = true;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const bool exists = offset(i) < end - first;
      const int64_t index = exists ? e.indices[entry_at(first + offset(i))] : 0;
      is_valid &= kernel::in_range(index, e.rows * e.columns);
      matches |= exists && kernel::in_range(index - lowest, e.columns) ? 1U << i : 0;
    }
    for (int i = 0; !is_valid && lowest == 0 && i < kBatch && offset(i) < end - first; ++i) {
      pair_at(e, entry_at(first + offset(i)), faults);
    }
    int place = warp_prefix_sum(__popc(matches));
    if (lane_id() == kWarpSize - 1) {
      found[warp_id()] = place;
    }
    __syncthreads();
    int count = 0;
    for (int warp = 0; warp < kWarps; ++warp) {
      place += warp < warp_id() ? found[warp] : 0;
      count += found[warp];
    }
    for (; matches != 0; matches &= matches - 1) {
      listed[--place] = offset(lowest_bit(matches));
    }
    __syncthreads();
    const auto ask_for = [&](int i) {
      if (i < count) {
        kernel::prefetch(sparse + (entry_at(first + listed[i]) * kSquare + lane_id() * kTile));
      }
    };
    for (int turn = 0; turn < kAhead; ++turn) {
      ask_for(warp_id() + turn * kWarps);
    }
    for (int i = warp_id(); i < count; i += kWarps) {
      ask_for(i + kAhead * kWarps);
      const int64_t entry = entry_at(first + listed[i]);
      body(entry, matrix * e.columns + e.indices[entry] - lowest);
    }
  }
}

// Adds the warps' sums up in order, and leaves each warp with a total of its own choice: sums[i]
// becomes that of sums[first + i], for i < kKept.
template <int kKept, class Sums, int kCount>
__device__ __forceinline__ void add_up_warps(Sums (&sums)[kCount], int first) {
  auto* passed = dynamic_shared<Sums>() + lane_id();
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    passed[(warp_id() * kCount + i) * kWarpSize] = sums[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kKept; ++i) {
    sums[i] = passed[(first + i) * kWarpSize];
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) {
      sums[i] = sums[i] + passed[(warp * kCount + first + i) * kWarpSize];
    }
  }
}

// Terms first .. first + 15 of a [terms, kTile] matrix. Result j is the lane's quad of terms for
// token 4 * quad + j.
template <class T>
struct Columns {
  __device__ Columns(const T* matrix, int64_t first, int64_t terms, int quad) {
#pragma unroll
    for (int e = 0; e < kQuad; ++e) {
      const int64_t term = first + own_quad() * kQuad + e;
      rows[e] = term < terms ? Quads::fetch(matrix + (term * kTile + quad * kQuad)) : RawQuad<T>{};
    }
  }

  __device__ __forceinline__ RawQuad<T> operator[](int j) const { return column_of<T>(rows, j); }

  template <class Products>
  __device__ __forceinline__ void prepare(typename Products::Right (&right)[kQuad]) const {
#pragma unroll
    for (int j = 0; j < kQuad; ++j) {
      right[j] = Products::template right<T>((*this)[j]);
    }
  }

  RawQuad<T> rows[kQuad];
};

// Stores the two quads that a lane holds of one row. `tiles` are the four of that row.
template <class T, class Sums>
__device__ __forceinline__ void store_row(T* row, const Sums* tiles, int lower) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Quads::store(row + (half * kTile / 2 + own_quad() * kQuad),
                 Sums::generate([&](int j) { return tiles[j].lane[2 * lower + half]; }));
  }
}

// A warp owns one entry.
template <class Products>
__global__ void __launch_bounds__(kThreads)
    to_sparse(const __grid_constant__ PrimitiveParams p, kernel::FaultSink faults) {
  using T = typename Products::Element;
  using Sums = Lanes<typename Products::Sum, kQuad>;
  const Entries& e = p.entries;
  const int64_t entry = thread_in_grid() / kWarpSize;
  const BlockPair pair = entry < e.matrices * e.count ? pair_at(e, entry, faults) : BlockPair{};
  if (!pair.is_valid) {
    return;
  }
  const T* queries =
      static_cast<const T*>(p.first) + (entry / e.count * e.rows + pair.row) * p.features * kTile;
  const T* keys = static_cast<const T*>(p.second) +
                  (entry / e.count * e.columns + pair.column) * p.features * kTile;
  Sums sums[2][kQuad]{};
#pragma unroll 2
  for (int64_t first = 0; first < p.features; first += kStep) {
    const Columns<T> rows(keys, first, p.features, own_row());
    typename Products::Right right[kQuad];
    Columns<T>(queries, first, p.features, panel_quad()).template prepare<Products>(right);
#pragma unroll
    for (int tile = 0; tile < 2; ++tile) {
      const typename Products::Left left[]{
          Products::template left<T>(rows[2 * tile], rows[2 * tile + 1])};
      accumulate<Products>(left, right, [&](int, int j) -> Sums& { return sums[tile][j]; });
    }
  }
#pragma unroll
  for (int j = 0; j < kQuad; ++j) {
    store_row(static_cast<T*>(p.result) + (entry * kSquare + (own_row() * kQuad + j) * kTile),
              sums[j / 2], j % 2);
  }
}

// As many as leave the warps' sums 32 KiB of shared memory.
template <class Products>
constexpr int kDenseTiles = 16 / sizeof(typename Products::Sum);

// A block owns kDenseTiles * 16 features of one row, whose entries its warps share.
template <class Products>
__global__ void __launch_bounds__(kThreads, sizeof(typename Products::Sum) == 4 ? 3 : 1)
    to_dense(const __grid_constant__ PrimitiveParams p, unsigned slices, kernel::FaultSink faults) {
  using T = typename Products::Element;
  using Sums = Lanes<typename Products::Sum, kQuad>;
  constexpr int kTiles = kDenseTiles<Products>;
  const int64_t row = blockIdx.x / slices;
  const auto feature = [&](int i) {
    return int64_t{blockIdx.x % slices} * kTiles * kTileRows + i * kTileRows / 2 + own_row();
  };
  Sums sums[kTiles * kQuad]{};
  each_entry<4>(
      p.entries, row, static_cast<const T*>(p.first), faults, [&](int64_t entry, int64_t column) {
        const T* values =
            static_cast<const T*>(p.second) + (column * p.features * kTile + own_quad() * kQuad);
#pragma unroll
        for (int first = 0; first < kTile; first += kStep) {
          RawQuad<T> rows[2 * kTiles];
#pragma unroll
          for (int i = 0; i < 2 * kTiles; ++i) {
            rows[i] =
                Quads::fetch(values + (kernel::min(feature(i), p.features - 1) * kTile + first));
          }
          typename Products::Right right[kQuad];
          Columns<T>(static_cast<const T*>(p.first) + entry * kSquare, first, kTile, panel_quad())
              .template prepare<Products>(right);
#pragma unroll
          for (int tile = 0; tile < kTiles; ++tile) {
            const typename Products::Left left[]{
                Products::template left<T>(rows[2 * tile], rows[2 * tile + 1])};
            accumulate<Products>(left, right,
                                 [&](int, int j) -> Sums& { return sums[tile * kQuad + j]; });
          }
        }
      });
  const int tile = warp_id() % kTiles;
  add_up_warps<kQuad>(sums, tile * kQuad);
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    if (warp_id() < kTiles && feature(2 * tile + lower) < p.features) {
      store_row(static_cast<T*>(p.result) + (row * p.features + feature(2 * tile + lower)) * kTile,
                sums, lower);
    }
  }
}

constexpr int kRowLanes = kTile / kQuad;

// A block owns one row. A lane adds up one quad of tokens.
template <class T>
__global__ void __launch_bounds__(kThreads, 10)
    reduce_sum(const __grid_constant__ PrimitiveParams p, kernel::FaultSink faults) {
  using A = kernel::Accumulator<T>;
  Lanes<A, kQuad> sums[1]{};
  each_entry<1>(
      p.entries, blockIdx.x, static_cast<const T*>(p.first), faults, [&](int64_t entry, int64_t) {
#pragma unroll
        for (int first = 0; first < kSquare; first += kWarpSize * kQuad) {
          sums[0] = sums[0] + Quads::load<A>(static_cast<const T*>(p.first) +
                                             (entry * kSquare + first + lane_id() * kQuad));
        }
      });
  sums[0] = Quads::each(sums[0], [](A part) { return warp_sum<kRowLanes>(part); });
  add_up_warps<1>(sums, 0);
  if (thread_in_block() < kRowLanes) {
    Quads::store(
        static_cast<T*>(p.result) + (int64_t{blockIdx.x} * kTile + thread_in_block() * kQuad),
        sums[0]);
  }
}

// A warp owns one entry.
template <class T>
__global__ void scatter(const __grid_constant__ PrimitiveParams p, kernel::FaultSink faults) {
  const Entries& e = p.entries;
  if (const int64_t entry = thread_in_grid() / kWarpSize; entry < e.matrices * e.count) {
    const int64_t row = entry / e.count * e.rows + pair_at(e, entry, faults).row;
    const RawQuad<T> quad = Quads::fetch(static_cast<const T*>(p.first) +
                                         (row * kTile + lane_id() % kRowLanes * kQuad));
#pragma unroll
    for (int first = 0; first < kSquare; first += kWarpSize * kQuad) {
      Quads::put(static_cast<T*>(p.result) + (entry * kSquare + first + lane_id() * kQuad), quad);
    }
  }
}

// A block owns one token of one matrix. A maximum does not depend on order, so atomics find it, in
// shared memory or, for very many rows, in `spill`.
template <class T, class Key>
__global__ void index_max(const __grid_constant__ PrimitiveParams p, Key* spill,
                          kernel::FaultSink faults) {
  using A = kernel::Accumulator<T>;
  using One = Unrolled<1>;
  const Entries& e = p.entries;
  const int64_t matrix = blockIdx.x / kTile;
  Key* maxima = spill != nullptr ? spill + blockIdx.x * e.rows : dynamic_shared<Key>();
  const auto each = [](int64_t count, const auto& body) {
#pragma unroll 4
    for (int64_t i = threadIdx.x; i < count; i += blockDim.x) {
      body(i);
    }
    __syncthreads();
  };
  const auto maximum = [&](int64_t row) {
    constexpr Key kSign = Key{1} << (8 * sizeof(Key) - 1);
    return One::splat(bit_cast<A>((maxima[row] & kSign) != 0 ? maxima[row] ^ kSign : ~maxima[row]));
  };
  const auto row_of = [&](int64_t i) { return pair_at(e, matrix * e.count + i, faults).row; };
  each(e.rows, [&](int64_t row) { maxima[row] = sortable(-kernel::kInfinity<A>); });
  each(e.count, [&](int64_t i) {
    atomicMax(maxima + row_of(i), sortable(One::only(One::load<A>(static_cast<const T*>(p.first) +
                                                                  (blockIdx.x * e.count + i)))));
  });
  each(e.count, [&](int64_t i) {
    One::store(static_cast<T*>(p.spread) + (blockIdx.x * e.count + i), maximum(row_of(i)));
  });
  each(e.rows, [&](int64_t row) {
    One::store(static_cast<T*>(p.result) + ((matrix * e.rows + row) * kTile + blockIdx.x % kTile),
               maximum(row));
  });
}

template <class Products>
void launch_primitive(const PrimitiveParams& p, const kernel::CudaContext& context) {
  using T = typename Products::Element;
  // NOLINTNEXTLINE(google-runtime-int): atomicMax takes no other
  using Key = std::conditional_t<sizeof(T) == 8, unsigned long long, unsigned>;
  constexpr int64_t kSumBytes = int64_t{kThreads} * kQuad * sizeof(typename Products::Sum);
  const Entries& e = p.entries;
  const auto entry_blocks = kernel::ceil_div<int64_t>(e.matrices * e.count, kWarps);
  const auto slices = static_cast<unsigned>(
      kernel::ceil_div<int64_t>(p.features, kDenseTiles<Products> * kTileRows));
  const int64_t key_bytes = e.rows * static_cast<int64_t>(sizeof(Key));
  const bool spills = key_bytes > 32 << 10;
  switch (p.primitive) {
    case Primitive::kToSparse:
      launch(to_sparse<Products>, entry_blocks, kThreads, context, p, context.faults);
      break;
    case Primitive::kToDense:
      launch(to_dense<Products>, e.matrices * e.rows * slices,
             BlockShape{kThreads, kDenseTiles<Products> * kQuad * kSumBytes}, context, p, slices,
             context.faults);
      break;
    case Primitive::kReduceSum:
      launch(reduce_sum<T>, e.matrices * e.rows, BlockShape{kThreads, kSumBytes}, context, p,
             context.faults);
      break;
    case Primitive::kScatter:
      launch(scatter<T>, entry_blocks, kThreads, context, p, context.faults);
      break;
    case Primitive::kIndexMax:
      launch(index_max<T, Key>, e.matrices * kTile,
             BlockShape{2 * kThreads, spills ? 0 : key_bytes}, context, p,
             spills ? context.scratch->take<Key>(e.matrices * kTile * e.rows) : nullptr,
             context.faults);
      break;
  }
}

}  // namespace

void run(const EntryRowsParams& params, const kernel::CudaContext& context) {
  launch(find_rows,
         kernel::ceil_div<int64_t>(params.entries.matrices * params.entries.count, kThreads),
         kThreads, context, params, context.faults);
}

void run(const PrimitiveParams& params, const kernel::CudaContext& context) {
  if (params.arithmetic.dtype == DType::kDouble) {
    launch_primitive<DoubleProducts>(params, context);
  } else {
    visit_products(params.arithmetic, params.arithmetic.dtype, [&](auto products, auto) {
      launch_primitive<decltype(products)>(params, context);
    });
  }
}

}  // namespace offgrid::attention
