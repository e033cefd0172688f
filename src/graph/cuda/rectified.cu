#include "core/kernel/cuda/for_each.cuh"
#include "graph/rectified/instances.h"
