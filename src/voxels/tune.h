#pragma once
#include <cstdlib>
inline int tune(const char* name, int otherwise) {
  const char* v = getenv(name);
  return v ? atoi(v) : otherwise;
}
