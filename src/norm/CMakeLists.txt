offgrid_family(norm
  HOST layer_norm.cpp
  CUDA cuda/layer_norm.cu)
