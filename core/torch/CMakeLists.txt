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

# What a real device needs builds on LibTorch 2.10 to 2.13, and the fake device only on 2.13.
meshplan_library(core/torch/ops USES core/runner
                 SOURCES autograd.cc fused_attention.cc interpreter.cc operator.cc own_operators.cc
                         pointwise.cc torch_types.cc)
set(text "")
foreach(name definitions recurrences split_attention)
  set(source ${PROJECT_SOURCE_DIR}/client/python/meshplan/_operators/${name}.py)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
  file(READ ${source} whole)
  string(FIND "${whole}" "\ndef " first_function)
  string(SUBSTRING "${whole}" ${first_function} -1 functions)
  string(APPEND text "${functions}")
endforeach()
file(CONFIGURE OUTPUT own_operators.inc CONTENT "R\"py(@text@)py\"" @ONLY)
target_include_directories(meshplan_torch_ops PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
meshplan_library(core/torch/measure USES core/torch/ops LINKS ${CMAKE_DL_LIBS}
                 SOURCES hardware.cc measure.cc operands.cc real_device.cc)
# Privately, since PyPI's LibTorch has the headers of another Protobuf among its own.
foreach(target meshplan_torch_ops meshplan_torch_measure)
  target_link_libraries(${target} PRIVATE meshplan_libtorch)
endforeach()

file(STRINGS ${TORCH_INCLUDE_DIR}/torch/headeronly/version.h is_2_13 REGEX "TORCH_VERSION_MINOR 13$")
if(NOT is_2_13 OR MESHPLAN_GPU_CHECK)
  return()
endif()
meshplan_library(core/torch/kernels USES core/torch/ops
                 SOURCES attention.cc call.cc convolution.cc cost.cc indexing.cc linear_algebra.cc
                         loss.cc normalization.cc pointwise.cc recurrent.cc reduction.cc spatial.cc
                         workspace.cc)
meshplan_library(core/torch/fake USES core/memory core/torch/kernels
                 SOURCES collective.cc custom_op.cc fake_device.cc loops.cc masked_attention.cc
                         simulator.cc tracer.cc)
meshplan_library(core/torch/replay USES core/torch/fake
                 SOURCES checkpoint.cc deferred.cc forward.cc offload.cc recorder.cc
                         repeated_blocks.cc repeats.cc replay.cc)
meshplan_library(core/torch USES core/torch/replay SOURCES fake_runner.cc)
foreach(target meshplan_torch_kernels meshplan_torch_fake meshplan_torch_replay)
  target_link_libraries(${target} PRIVATE meshplan_libtorch)
endforeach()
target_compile_definitions(meshplan_torch PUBLIC MESHPLAN_FAKE_DEVICE)
