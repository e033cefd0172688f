offgrid_family(spatial
  CPU
    cpu/bvh.cpp
    cpu/curve_order.cpp
  CUDA
    cuda/bvh.cu
    cuda/curve_order.cu)
