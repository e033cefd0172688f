offgrid_family(transformer
  HOST linear.cpp norm.cpp rotary.cpp swiglu.cpp vocabulary.cpp
  CPU cpu/launch.cpp
  CUDA cuda/launch.cu)
