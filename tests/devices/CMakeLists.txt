add_library(device_samples samples.cc)
target_link_libraries(device_samples PUBLIC meshplan_torch_measure)
target_compile_options(device_samples PRIVATE -O0)

add_executable(meshplan-gpu-check check.cc)
target_link_libraries(meshplan-gpu-check PRIVATE device_samples meshplan_libtorch)
if(MESHPLAN_GPU_CHECK)
  return()
endif()
add_test(NAME gpu_check_on_cpu COMMAND meshplan-gpu-check cpu)

meshplan_test(fixtures_test SOURCES fixtures_test.cc LIBRARIES device_samples meshplan_meta_info meshplan_torch)
target_compile_definitions(fixtures_test
                           PRIVATE MESHPLAN_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")

add_library(toy_accelerator MODULE toy_accelerator.cc)
target_link_libraries(toy_accelerator PRIVATE meshplan_libtorch)
target_compile_options(toy_accelerator PRIVATE -O0)
set_target_properties(toy_accelerator PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
