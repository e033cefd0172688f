offgrid_family(graph
  HOST
    adjacency.cpp
    attention/ops.cpp
    edge_ops.cpp
    filter/filter_conv.cpp
    filter/radial_basis.cpp
    filter/tabulated.cpp
    graph_data.cpp
    launches.cpp
    mlp/by_layer.cpp
    mlp/fused.cpp
    mlp/ops.cpp
    ops.cpp
    periodic/edge_vectors.cpp
    periodic/neighbor_list.cpp
    plan.cpp
    primitives.cpp
    rectified/launches.cpp
    rectified/ops.cpp
  CPU
    cpu/edges.cpp
    cpu/filter.cpp
    cpu/gather.cpp
    cpu/pairs.cpp
    cpu/periodic.cpp
    cpu/rectified.cpp
    cpu/sum.cpp
  CUDA
    cuda/attention.cu
    cuda/edges.cu
    cuda/filter.cu
    cuda/filter_edges.cu
    cuda/filter_joint.cu
    cuda/filter_sums.cu
    cuda/filter_table.cu
    cuda/gather.cu
    cuda/masked_sum.cu
    cuda/mlp.cu
    cuda/pairs.cu
    cuda/periodic.cu
    cuda/rectified.cu)

# wgmma exists only in sm_90a, which libtorch's "9.0" does not ask for, and which Hopper prefers.
if(offgrid_builds_hopper)
  set_source_files_properties(cuda/mlp.cu PROPERTIES
    COMPILE_OPTIONS "-gencode=arch=compute_90a,code=sm_90a")
endif()
