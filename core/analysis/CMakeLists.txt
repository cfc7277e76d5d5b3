find_library(C10_LIBRARY c10 REQUIRED)
find_library(TORCH_CPU_LIBRARY torch_cpu REQUIRED)
find_path(TORCH_INCLUDE_DIR ATen/ATen.h REQUIRED)

# Torch's own CMake package would bring in its dependencies' packages, and its compiler flags.
add_library(meshplan_libtorch INTERFACE)
target_include_directories(meshplan_libtorch SYSTEM INTERFACE ${TORCH_INCLUDE_DIR})
target_compile_definitions(meshplan_libtorch INTERFACE AT_PER_OPERATOR_HEADERS)
target_link_libraries(meshplan_libtorch INTERFACE ${TORCH_CPU_LIBRARY} ${C10_LIBRARY})

add_library(
  meshplan_analysis
  analyze.cc
  autograd.cc
  elementwise.cc
  fake_device.cc
  fake_runner.cc
  interpreter.cc
  kernels/attention.cc
  kernels/call.cc
  kernels/convolution.cc
  kernels/cost.cc
  kernels/indexing.cc
  kernels/normalization.cc
  kernels/pointwise.cc
  kernels/reduction.cc
  memory.cc
  operator.cc
  replay/checkpoint.cc
  replay/collective.cc
  replay/fsdp.cc
  replay/optimizer.cc
  replay/replay.cc
  torch_types.cc
  tracer.cc)
target_link_libraries(meshplan_analysis PUBLIC meshplan_graph PRIVATE meshplan_libtorch)
