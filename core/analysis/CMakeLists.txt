set(MESHPLAN_TORCH "" CACHE PATH "An installed PyTorch's folder, to use in place of the environment's")
if(MESHPLAN_TORCH)
  set(library_search PATHS ${MESHPLAN_TORCH}/lib NO_DEFAULT_PATH)
  set(header_search PATHS ${MESHPLAN_TORCH}/include NO_DEFAULT_PATH)
endif()
find_library(C10_LIBRARY c10 REQUIRED ${library_search})
find_library(TORCH_LIBRARY torch REQUIRED ${library_search})
find_library(TORCH_CPU_LIBRARY torch_cpu REQUIRED ${library_search})
find_path(TORCH_INCLUDE_DIR ATen/ATen.h REQUIRED ${header_search})

# Torch's own CMake package would bring in its dependencies' packages, and its compiler flags.
add_library(meshplan_libtorch INTERFACE)
target_include_directories(meshplan_libtorch SYSTEM INTERFACE ${TORCH_INCLUDE_DIR})
target_compile_definitions(meshplan_libtorch INTERFACE AT_PER_OPERATOR_HEADERS)
# libtorch has no symbol that anything uses, but it is what loads the GPU's libraries.
target_link_libraries(meshplan_libtorch INTERFACE
  -Wl,--push-state,--no-as-needed,${TORCH_LIBRARY},--pop-state ${TORCH_CPU_LIBRARY} ${C10_LIBRARY})

# What a real device needs builds on LibTorch 2.10 to 2.13.
add_library(
  meshplan_analysis
  autograd.cc
  interpreter.cc
  measure/hardware.cc
  measure/measure.cc
  measure/operands.cc
  measure/real_device.cc
  operator.cc
  own_operators.cc
  pointwise.cc
  torch_types.cc)
target_link_libraries(meshplan_analysis PUBLIC meshplan_graph
                      PRIVATE meshplan_libtorch ${CMAKE_DL_LIBS})

file(STRINGS ${TORCH_INCLUDE_DIR}/torch/headeronly/version.h is_2_13 REGEX "TORCH_VERSION_MINOR 13$")
if(NOT is_2_13 OR MESHPLAN_GPU_CHECK)
  return()
endif()
target_compile_definitions(meshplan_analysis PUBLIC MESHPLAN_FAKE_DEVICE)
target_sources(
  meshplan_analysis
  PRIVATE analyze.cc
          caching_allocator.cc
          custom_op.cc
          elementwise.cc
          fake_device.cc
          fake_runner.cc
          kernels/attention.cc
          kernels/call.cc
          kernels/convolution.cc
          kernels/cost.cc
          kernels/indexing.cc
          kernels/linear_algebra.cc
          kernels/loss.cc
          kernels/normalization.cc
          kernels/pointwise.cc
          kernels/recurrent.cc
          kernels/reduction.cc
          kernels/spatial.cc
          kernels/workspace.cc
          memory.cc
          replay/account.cc
          replay/checkpoint.cc
          replay/collective.cc
          replay/forward.cc
          replay/fsdp.cc
          replay/job_events.cc
          replay/offload.cc
          replay/optimizer.cc
          replay/parameters.cc
          replay/recorder.cc
          replay/repeats.cc
          replay/replay.cc
          replay/schedule.cc
          simulator.cc
          tracer.cc)
