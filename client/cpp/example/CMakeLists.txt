cmake_minimum_required(VERSION 3.28)
project(example_scheduler LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(meshplan CONFIG REQUIRED)
endif()
add_executable(example_scheduler scheduler.cc)
target_link_libraries(example_scheduler PRIVATE meshplan::client)
