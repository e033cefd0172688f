// Every op and module. The file formats, in offgrid/io, are a library of their own.
#pragma once

// IWYU pragma: begin_exports
#include "offgrid/nn/attention.h"
#include "offgrid/nn/decoder.h"
#include "offgrid/nn/graph.h"
#include "offgrid/nn/neighborhood_attention.h"
#include "offgrid/nn/pointnet2.h"
#include "offgrid/nn/points.h"
#include "offgrid/nn/scatter.h"
#include "offgrid/nn/sphere.h"
#include "offgrid/ops/attention.h"
#include "offgrid/ops/disco.h"
#include "offgrid/ops/graph.h"
#include "offgrid/ops/indptr.h"
#include "offgrid/ops/mra.h"
#include "offgrid/ops/neighborhood_attention.h"
#include "offgrid/ops/point_mlp.h"
#include "offgrid/ops/points.h"
#include "offgrid/ops/scatter.h"
#include "offgrid/ops/segment.h"
#include "offgrid/ops/selected_attention.h"
#include "offgrid/ops/sphere.h"
#include "offgrid/ops/transformer.h"
#include "offgrid/runtime.h"
// IWYU pragma: end_exports
