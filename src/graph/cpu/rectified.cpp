#include "core/kernel/cpu/for_each.h"
#include "graph/rectified/instances.h"
