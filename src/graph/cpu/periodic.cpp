#include "core/kernel/cpu/for_each.h"
#include "graph/periodic/instances.h"
