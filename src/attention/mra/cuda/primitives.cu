// MRA's primitives. Operands go from the cache straight into registers: with tokens last, a lane's
// vec4 of tokens from four rows gives it four columns of a tensor core tile.
#include <cstdint>

#include "attention/mra/rules.h"
#include "core/kernel/cuda/fragments.cuh"
#include "core/kernel/cuda/warp.cuh"

namespace offgrid::attention {
namespace {

using namespace kernel::cuda;

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kSquare = kTile * kTile;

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
template <int kKept, class Acc, int kCount>
__device__ __forceinline__ void add_up_warps(Acc (&sums)[kCount], int first) {
  auto* passed = dynamic_shared<Acc>() + lane_id();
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

// Terms first .. first + 15 of a [terms, kTile] matrix. Result j is the lane's four terms for
// token 4 * token_group + j.
template <class T>
struct Columns {
  __device__ Columns(const T* matrix, int64_t first, int64_t terms, int token_group) {
#pragma unroll
    for (int e = 0; e < kVec4; ++e) {
      const int64_t term = first + thread_in_group() * kVec4 + e;
      rows[e] =
          term < terms ? Vec4::fetch(matrix + (term * kTile + token_group * kVec4)) : RawVec4<T>{};
    }
  }

  __device__ __forceinline__ RawVec4<T> operator[](int j) const { return column_of<T>(rows, j); }

  template <class Mma>
  __device__ __forceinline__ void prepare(typename Mma::FragB (&right)[kVec4]) const {
#pragma unroll
    for (int j = 0; j < kVec4; ++j) {
      right[j] = Mma::template frag_b<T>((*this)[j]);
    }
  }

  RawVec4<T> rows[kVec4];
};

// Stores the two vec4s that a lane holds of one row. `tiles` are the four of that row.
template <class T, class Acc>
__device__ __forceinline__ void store_row(T* row, const Acc* tiles, int lower) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Vec4::store(row + (half * kTile / 2 + thread_in_group() * kVec4),
                Acc::generate([&](int j) { return tiles[j].lane[2 * lower + half]; }));
  }
}

// A warp owns one entry.
template <class Mma>
__global__ void __launch_bounds__(kThreads)
    to_sparse(const __grid_constant__ PrimitiveParams p, kernel::FaultSink faults) {
  using T = typename Mma::Element;
  using Acc = Lanes<typename Mma::Sum, kVec4>;
  const Entries& e = p.entries;
  const int64_t entry = thread_in_grid() / kWarpSize;
  const BlockPair pair = entry < e.matrices * e.count ? pair_at(e, entry, faults) : BlockPair{};
  if (!pair.is_valid) {
    return;
  }
  const T* queries =
      static_cast<const T*>(p.a) + (entry / e.count * e.rows + pair.row) * p.features * kTile;
  const T* keys =
      static_cast<const T*>(p.b) + (entry / e.count * e.columns + pair.column) * p.features * kTile;
  Acc sums[2][kVec4]{};
#pragma unroll 2
  for (int64_t first = 0; first < p.features; first += kMmaK) {
    const Columns<T> rows(keys, first, p.features, group_id());
    typename Mma::FragB right[kVec4];
    Columns<T>(queries, first, p.features, panel_vec4()).template prepare<Mma>(right);
#pragma unroll
    for (int tile = 0; tile < 2; ++tile) {
      const typename Mma::FragA left[]{Mma::template frag_a<T>(rows[2 * tile], rows[2 * tile + 1])};
      warp_gemm<Mma>(left, right, [&](int, int j) -> Acc& { return sums[tile][j]; });
    }
  }
#pragma unroll
  for (int j = 0; j < kVec4; ++j) {
    store_row(static_cast<T*>(p.result) + (entry * kSquare + (group_id() * kVec4 + j) * kTile),
              sums[j / 2], j % 2);
  }
}

// As many as leave the warps' sums 32 KiB of shared memory.
template <class Mma>
constexpr int kDenseTiles = 16 / sizeof(typename Mma::Sum);

// A block owns kDenseTiles * 16 features of one row, whose entries its warps share.
template <class Mma>
__global__ void __launch_bounds__(kThreads, sizeof(typename Mma::Sum) == 4 ? 3 : 1)
    to_dense(const __grid_constant__ PrimitiveParams p, unsigned slices, kernel::FaultSink faults) {
  using T = typename Mma::Element;
  using Acc = Lanes<typename Mma::Sum, kVec4>;
  constexpr int kTiles = kDenseTiles<Mma>;
  const int64_t row = blockIdx.x / slices;
  const auto feature = [&](int i) {
    return int64_t{blockIdx.x % slices} * kTiles * kMmaM + i * kMmaM / 2 + group_id();
  };
  Acc sums[kTiles * kVec4]{};
  each_entry<4>(
      p.entries, row, static_cast<const T*>(p.a), faults, [&](int64_t entry, int64_t column) {
        const T* values =
            static_cast<const T*>(p.b) + (column * p.features * kTile + thread_in_group() * kVec4);
#pragma unroll
        for (int first = 0; first < kTile; first += kMmaK) {
          RawVec4<T> rows[2 * kTiles];
#pragma unroll
          for (int i = 0; i < 2 * kTiles; ++i) {
            rows[i] =
                Vec4::fetch(values + (kernel::min(feature(i), p.features - 1) * kTile + first));
          }
          typename Mma::FragB right[kVec4];
          Columns<T>(static_cast<const T*>(p.a) + entry * kSquare, first, kTile, panel_vec4())
              .template prepare<Mma>(right);
#pragma unroll
          for (int tile = 0; tile < kTiles; ++tile) {
            const typename Mma::FragA left[]{
                Mma::template frag_a<T>(rows[2 * tile], rows[2 * tile + 1])};
            warp_gemm<Mma>(left, right, [&](int, int j) -> Acc& { return sums[tile * kVec4 + j]; });
          }
        }
      });
  const int tile = warp_id() % kTiles;
  add_up_warps<kVec4>(sums, tile * kVec4);
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    if (warp_id() < kTiles && feature(2 * tile + lower) < p.features) {
      store_row(static_cast<T*>(p.result) + (row * p.features + feature(2 * tile + lower)) * kTile,
                sums, lower);
    }
  }
}

constexpr int kRowLanes = kTile / kVec4;

// A block owns one row. A lane adds up one vec4 of tokens.
template <class T>
__global__ void __launch_bounds__(kThreads, 10)
    reduce_sum(const __grid_constant__ PrimitiveParams p, kernel::FaultSink faults) {
  using A = kernel::Accumulator<T>;
  Lanes<A, kVec4> sums[1]{};
  each_entry<1>(
      p.entries, blockIdx.x, static_cast<const T*>(p.a), faults, [&](int64_t entry, int64_t) {
#pragma unroll
        for (int first = 0; first < kSquare; first += kWarpSize * kVec4) {
          sums[0] = sums[0] + Vec4::load<A>(static_cast<const T*>(p.a) +
                                            (entry * kSquare + first + lane_id() * kVec4));
        }
      });
  sums[0] = Vec4::each(sums[0], [](A part) { return warp_sum<kRowLanes>(part); });
  add_up_warps<1>(sums, 0);
  if (thread_in_block() < kRowLanes) {
    Vec4::store(
        static_cast<T*>(p.result) + (int64_t{blockIdx.x} * kTile + thread_in_block() * kVec4),
        sums[0]);
  }
}

// A warp owns one entry.
template <class T>
__global__ void scatter(const __grid_constant__ PrimitiveParams p, kernel::FaultSink faults) {
  const Entries& e = p.entries;
  if (const int64_t entry = thread_in_grid() / kWarpSize; entry < e.matrices * e.count) {
    const int64_t row = entry / e.count * e.rows + pair_at(e, entry, faults).row;
    const RawVec4<T> vec4 =
        Vec4::fetch(static_cast<const T*>(p.a) + (row * kTile + lane_id() % kRowLanes * kVec4));
#pragma unroll
    for (int first = 0; first < kSquare; first += kWarpSize * kVec4) {
      Vec4::put(static_cast<T*>(p.result) + (entry * kSquare + first + lane_id() * kVec4), vec4);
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
    return One::splat(kernel::from_ordered_key<A>(maxima[row]));
  };
  const auto row_of = [&](int64_t i) { return pair_at(e, matrix * e.count + i, faults).row; };
  each(e.rows, [&](int64_t row) { maxima[row] = kernel::ordered_key(-kernel::kInfinity<A>); });
  each(e.count, [&](int64_t i) {
    atomicMax(maxima + row_of(i), kernel::ordered_key(One::only(One::load<A>(
                                      static_cast<const T*>(p.a) + (blockIdx.x * e.count + i)))));
  });
  each(e.count, [&](int64_t i) {
    One::store(static_cast<T*>(p.scattered) + (blockIdx.x * e.count + i), maximum(row_of(i)));
  });
  each(e.rows, [&](int64_t row) {
    One::store(static_cast<T*>(p.result) + ((matrix * e.rows + row) * kTile + blockIdx.x % kTile),
               maximum(row));
  });
}

template <class Mma>
void launch_primitive(const PrimitiveParams& p, const kernel::CudaContext& context) {
  using T = typename Mma::Element;
  // NOLINTNEXTLINE(google-runtime-int): atomicMax takes no other
  using Key = std::conditional_t<sizeof(T) == 8, unsigned long long, unsigned>;
  constexpr int64_t kSumBytes = int64_t{kThreads} * kVec4 * sizeof(typename Mma::Sum);
  const Entries& e = p.entries;
  const auto entry_blocks = kernel::ceil_div<int64_t>(e.matrices * e.count, kWarps);
  const auto slices =
      static_cast<unsigned>(kernel::ceil_div<int64_t>(p.features, kDenseTiles<Mma> * kMmaM));
  const int64_t key_bytes = e.rows * static_cast<int64_t>(sizeof(Key));
  const bool spills = key_bytes > 32 << 10;
  switch (p.primitive) {
    case Primitive::kToSparse:
      launch(to_sparse<Mma>, entry_blocks, kThreads, context, p, context.faults);
      break;
    case Primitive::kToDense:
      launch(to_dense<Mma>, e.matrices * e.rows * slices,
             BlockShape{kThreads, kDenseTiles<Mma> * kVec4 * kSumBytes}, context, p, slices,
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
    launch_primitive<MmaDouble>(params, context);
  } else {
    visit_mma(params.arithmetic, params.arithmetic.dtype,
              [&](auto mma, auto) { launch_primitive<decltype(mma)>(params, context); });
  }
}

}  // namespace offgrid::attention
