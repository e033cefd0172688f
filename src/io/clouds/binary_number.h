// The numbers in binary records, whose types a file's header gives.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>

namespace offgrid::io {

// Little-endian, at any alignment.
template <class T>
T load(const char* bytes) {
  std::array<char, sizeof(T)> copy{};
  std::memcpy(copy.data(), bytes, copy.size());
  return std::bit_cast<T>(copy);
}

struct NumberType {
  size_t bytes;
  double (*decode)(const char*);
};

template <class T>
constexpr NumberType kNumberType{
    sizeof(T), [](const char* bytes) { return static_cast<double>(load<T>(bytes)); }};

}  // namespace offgrid::io
