# Google's protos come with googleapis-common-protos, which has one of them under another name.
execute_process(COMMAND ${Python_EXECUTABLE} -c "import google.rpc; print(google.rpc.__path__[0])"
                OUTPUT_VARIABLE rpc OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
set(imports ${CMAKE_CURRENT_BINARY_DIR}/imports)
set(MESHPLAN_PROTO_PATH -I${CMAKE_CURRENT_SOURCE_DIR} -I${imports})
set(MESHPLAN_PROTO_PATH ${MESHPLAN_PROTO_PATH} PARENT_SCOPE)
set(google api/annotations api/client api/field_behavior api/http api/launch_stage
           longrunning/operations rpc/error_details rpc/status)
list(TRANSFORM google PREPEND google/)
foreach(stem IN LISTS google)
  string(REPLACE operations operations_proto installed ${stem})
  configure_file(${rpc}/../../${installed}.proto ${imports}/${stem}.proto COPYONLY)
endforeach()

set(own analysis catalog cluster graph layout placement plan planner program size)
list(TRANSFORM own PREPEND meshplan/v1/)
foreach(group google own)
  list(TRANSFORM ${group} APPEND .proto OUTPUT_VARIABLE ${group}_protos)
  list(TRANSFORM ${group} REPLACE .+ ${CMAKE_CURRENT_BINARY_DIR}/\\0.pb.cc
       OUTPUT_VARIABLE ${group}_sources)
endforeach()

# The Python modules go into the package, where imports and mypy find them.
set(python_dir ${PROJECT_SOURCE_DIR}/client/python)
set(protoc protobuf::protoc ${MESHPLAN_PROTO_PATH})
add_custom_command(
  OUTPUT ${google_sources}
  COMMAND ${protoc} --cpp_out=${CMAKE_CURRENT_BINARY_DIR} ${google_protos}
  COMMENT "Generating Google's protos")
add_custom_command(
  OUTPUT ${own_sources}
  COMMAND ${protoc} --cpp_out=${CMAKE_CURRENT_BINARY_DIR} --python_out=${python_dir}
          --pyi_out=${python_dir} ${own_protos}
  COMMAND ${protoc} meshplan/v1/planner.proto
          --plugin=protoc-gen-py=$<TARGET_FILE:gRPC::grpc_python_plugin> --py_out=${python_dir}
  COMMAND ${CMAKE_COMMAND} -E touch ${python_dir}/meshplan/v1/__init__.py
  DEPENDS ${own_protos}
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
  COMMENT "Generating the API")
add_custom_target(protos DEPENDS ${google_sources} ${own_sources})

add_library(meshplan_proto ${google_sources} ${own_sources})
add_dependencies(meshplan_proto protos)
set_target_properties(meshplan_proto PROPERTIES UNITY_BUILD OFF)
add_dependencies(programs protos)
# Little time is spent in them, and this halves the time to compile them.
set_source_files_properties(${google_sources} PROPERTIES COMPILE_OPTIONS -O0)
target_include_directories(meshplan_proto SYSTEM PUBLIC
                           $<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}>)
target_compile_options(meshplan_proto PRIVATE -w)
target_link_libraries(meshplan_proto PUBLIC protobuf::libprotobuf)
