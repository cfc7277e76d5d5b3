set(names analysis cluster graph placement plan planner program)
list(TRANSFORM names PREPEND meshplan/v1/ OUTPUT_VARIABLE stems)
list(TRANSFORM stems APPEND .proto OUTPUT_VARIABLE protos)
list(TRANSFORM stems APPEND .pb.cc OUTPUT_VARIABLE sources)
list(APPEND sources meshplan/v1/planner.grpc.pb.cc)
list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_BINARY_DIR}/)

# The Python modules go into the package, where imports and mypy find them.
set(python_dir ${PROJECT_SOURCE_DIR}/client/python)
add_custom_command(
  OUTPUT ${sources}
  COMMAND protobuf::protoc --cpp_out=${CMAKE_CURRENT_BINARY_DIR} --python_out=${python_dir}
          --pyi_out=${python_dir} ${protos}
  COMMAND protobuf::protoc meshplan/v1/planner.proto
          --plugin=protoc-gen-cc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>
          --cc_out=${CMAKE_CURRENT_BINARY_DIR}
          --plugin=protoc-gen-py=$<TARGET_FILE:gRPC::grpc_python_plugin> --py_out=${python_dir}
  COMMAND ${CMAKE_COMMAND} -E touch ${python_dir}/meshplan/v1/__init__.py
  DEPENDS ${protos}
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
  COMMENT "Generating the API")
add_custom_target(protos DEPENDS ${sources})

add_library(meshplan_proto ${sources})
add_dependencies(meshplan_proto protos)
add_dependencies(programs protos)
target_include_directories(meshplan_proto SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_compile_options(meshplan_proto PRIVATE -w)
target_link_libraries(meshplan_proto PUBLIC protobuf::libprotobuf gRPC::grpc++)
