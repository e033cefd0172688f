#include "core/kernel/cuda/for_each.cuh"
#include "graph/filter/instances.h"
