#include "core/kernel/cpu/for_each.h"
#include "graph/filter/instances.h"
