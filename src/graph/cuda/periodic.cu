#include "core/kernel/cuda/for_each.cuh"
#include "graph/periodic/instances.h"
