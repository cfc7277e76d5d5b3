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

# Reading headers is most of the time to compile and to lint, so a folder's files do it together.
# Their unnamed namespaces then share one scope.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 15)
set(CMAKE_UNITY_BUILD_RELOCATABLE ON) # So that ccache serves every checkout.

set(CMAKE_INSTALL_RPATH $ORIGIN/../lib CACHE STRING "Where installed programs find their libraries")

find_package(absl CONFIG REQUIRED)

# meshplan_library(FOLDER [USES folder...] [LINKS target...] SOURCES file...)
#
# The target of one folder: that of core/planner/cost is meshplan_planner_cost. It can use only
# folders that came before it, so none depends upward and there is no cycle. tests/test_layers.py
# holds its includes to the same list.
function(meshplan_library folder)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "USES;LINKS;SOURCES")
  set(targets ${folder} ${arg_USES})
  list(TRANSFORM targets REPLACE "^core/" "")
  list(TRANSFORM targets REPLACE / _)
  list(TRANSFORM targets PREPEND meshplan_)
  list(POP_FRONT targets name)
  foreach(used IN LISTS targets)
    if(NOT TARGET ${used})
      message(FATAL_ERROR "${folder} uses ${used}, which does not come before it")
    endif()
  endforeach()
  list(TRANSFORM arg_SOURCES PREPEND ${PROJECT_SOURCE_DIR}/${folder}/)
  add_library(${name} ${arg_SOURCES})
  target_link_libraries(${name} PUBLIC ${targets} ${arg_LINKS})
endfunction()

option(MESHPLAN_GPU_CHECK "Build only meshplan-gpu-check, which needs just Abseil and LibTorch")
if(MESHPLAN_GPU_CHECK)
  add_subdirectory(core)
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
