// Discrete Fourier transforms of a few values in one thread's registers.
#pragma once

#include <cuda_runtime.h>

namespace offgrid::sphere {

__device__ __forceinline__ float2 operator+(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }
__device__ __forceinline__ float2 operator-(float2 a, float2 b) { return {a.x - b.x, a.y - b.y}; }
__device__ __forceinline__ float2 operator*(float2 a, float b) { return {a.x * b, a.y * b}; }
__device__ __forceinline__ float2 operator*(float2 a, float2 b) {
  return {a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x};
}

// exp(-2 pi i k / kSize), by its series, since cos is not constexpr.
template <int kSize>
struct RootsOfUnity {
  float real[kSize]{};
  float imaginary[kSize]{};

  __host__ __device__ constexpr RootsOfUnity() {
    constexpr double kTurn = 6.283185307179586;  // NOLINT(modernize-use-std-numbers): C++17
    for (int k = 0; k < kSize; ++k) {
      double sums[4]{};
      double term = 1;
      for (int power = 0; power < 48; ++power) {
        sums[power % 4] += term;
        term *= kTurn * k / kSize / (power + 1);
      }
      real[k] = static_cast<float>(sums[0] - sums[2]);
      imaginary[k] = static_cast<float>(sums[3] - sums[1]);
    }
  }
};

// `value` times root k, which is a constant once the caller's loop is unrolled.
template <int kSize>
__device__ __forceinline__ float2 turned(float2 value, int k) {
  constexpr RootsOfUnity<kSize> kRoots;
  if (4 * k % kSize != 0) {
    return value * float2{kRoots.real[k], kRoots.imaginary[k]};
  }
  const float2 quarter = 4 * k / kSize % 2 == 1 ? float2{value.y, -value.x} : value;
  return 2 * k >= kSize ? float2{-quarter.x, -quarter.y} : quarter;
}

// Terms j and kSize - j share their cosine, and so do those two results.
template <int kSize>
__device__ __forceinline__ void odd_dft(float2 (&values)[kSize]) {
  constexpr RootsOfUnity<kSize> kRoots;
  constexpr int kPairs = kSize / 2;
  const float2 first = values[0];
  float2 sums[kPairs];
  float2 differences[kPairs];
#pragma unroll
  for (int j = 1; j <= kPairs; ++j) {
    sums[j - 1] = values[j] + values[kSize - j];
    differences[j - 1] = values[j] - values[kSize - j];
    values[0] = values[0] + sums[j - 1];
  }
#pragma unroll
  for (int k = 1; k <= kPairs; ++k) {
    float2 even = first + sums[0] * kRoots.real[k];
    float2 odd = differences[0] * kRoots.imaginary[k];
#pragma unroll
    for (int j = 2; j <= kPairs; ++j) {
      even = even + sums[j - 1] * kRoots.real[j * k % kSize];
      odd = odd + differences[j - 1] * kRoots.imaginary[j * k % kSize];
    }
    values[k] = {even.x - odd.y, even.y + odd.x};
    values[kSize - k] = {even.x + odd.y, even.y - odd.x};
  }
}

// In place and in natural order. An even size, and 9, takes one step of Cooley and Tukey.
template <int kSize>
__device__ __forceinline__ void dft(float2 (&values)[kSize]) {
  if constexpr (kSize == 2) {
    const float2 first = values[0];
    values[0] = first + values[1];
    values[1] = first - values[1];
  } else if constexpr (kSize % 2 == 1 && kSize != 9) {
    odd_dft(values);
  } else {
    constexpr int kRadix = kSize % 2 == 0 ? 2 : 3;
    constexpr int kSpan = kSize / kRadix;
    float2 stretches[kRadix][kSpan];
#pragma unroll
    for (int j = 0; j < kSpan; ++j) {
      float2 column[kRadix];
#pragma unroll
      for (int q = 0; q < kRadix; ++q) {
        column[q] = values[q * kSpan + j];
      }
      dft(column);
#pragma unroll
      for (int q = 0; q < kRadix; ++q) {
        stretches[q][j] = turned<kSize>(column[q], q * j);
      }
    }
#pragma unroll
    for (int q = 0; q < kRadix; ++q) {
      dft(stretches[q]);
#pragma unroll
      for (int k = 0; k < kSpan; ++k) {
        values[k * kRadix + q] = stretches[q][k];
      }
    }
  }
}

}  // namespace offgrid::sphere
