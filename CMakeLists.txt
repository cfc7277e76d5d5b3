cmake_minimum_required(VERSION 3.28)
project(meshplan VERSION 0.1.0 LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# Abseil's shared libraries are built with NDEBUG, and their ABI depends on it. Use CHECK.
add_compile_definitions(NDEBUG)
# Without fused multiply-adds, every processor computes the same costs and so the same plan.
add_compile_options(-Wall -Wextra -Wno-sign-compare -Wno-missing-field-initializers
                    -Wno-dangling-else -ffp-contract=off)
include_directories(${PROJECT_SOURCE_DIR})

# Reading headers is most of the time to compile and to lint, so a target's files do it in batches.
# Their unnamed namespaces then share one scope.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 10)
set(CMAKE_UNITY_BUILD_RELOCATABLE ON) # So that ccache serves every checkout.

# Under pip, the libraries are those of Python's conda environment, wherever the programs end up.
if(SKBUILD)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  file(REAL_PATH ${Python_STDLIB}/../.. environment)
  list(PREPEND CMAKE_PREFIX_PATH ${environment})
  set(CMAKE_INSTALL_RPATH ${environment}/lib)
endif()

find_package(absl CONFIG REQUIRED)

option(MESHPLAN_GPU_CHECK "Build only meshplan-gpu-check, which needs just Abseil and LibTorch")
if(MESHPLAN_GPU_CHECK)
  add_subdirectory(core/graph)
  add_subdirectory(core/analysis)
  add_subdirectory(tests/devices)
  return()
endif()

find_package(Protobuf CONFIG REQUIRED)
find_package(gRPC CONFIG REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter)

add_custom_target(programs ALL) # What users run.
add_custom_target(benchmarks ALL)

add_subdirectory(proto)
add_subdirectory(core)
add_subdirectory(server)
add_subdirectory(client)
add_subdirectory(deploy)

include(CTest)
if(BUILD_TESTING)
  add_subdirectory(tests)
endif()
