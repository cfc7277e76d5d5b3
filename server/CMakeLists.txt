find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(PostgreSQL REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)
find_package(SQLite3 REQUIRED)
# Only libpq's headers, and not those of the database server.
set_target_properties(PostgreSQL::PostgreSQL PROPERTIES INTERFACE_INCLUDE_DIRECTORIES
                                                        ${PostgreSQL_INCLUDE_DIR})

# The protos that are no part of the API.
set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
set(stems server/rpc/health server/worker/worker)
list(TRANSFORM stems APPEND .proto OUTPUT_VARIABLE protos)
list(TRANSFORM stems APPEND .pb.cc OUTPUT_VARIABLE sources)
list(APPEND sources server/worker/worker.grpc.pb.cc)
list(TRANSFORM sources PREPEND ${generated}/)
set(protoc protobuf::protoc -I${PROJECT_SOURCE_DIR} ${MESHPLAN_PROTO_PATH})
file(MAKE_DIRECTORY ${generated})
add_custom_command(
  OUTPUT ${sources}
  COMMAND ${protoc} --cpp_out=${generated} ${protos}
  COMMAND ${protoc} --plugin=protoc-gen-cc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>
          --cc_out=${generated} server/worker/worker.proto
  DEPENDS rpc/health.proto worker/worker.proto
  COMMENT "Generating the server's own protos")
add_custom_target(server_protos DEPENDS ${sources})
add_dependencies(protos server_protos)

add_library(meshplan_server_proto ${sources})
add_dependencies(meshplan_server_proto protos)
set_target_properties(meshplan_server_proto PROPERTIES UNITY_BUILD OFF)
target_include_directories(meshplan_server_proto SYSTEM PUBLIC ${generated})
target_compile_options(meshplan_server_proto PRIVATE -w -O0) # These only wrap the API's messages.
target_link_libraries(meshplan_server_proto PUBLIC meshplan_proto gRPC::grpc++)

add_library(meshplan_convert convert/analysis.cc convert/graph.cc convert/measurement.cc
            convert/options.cc convert/plan.cc convert/program.cc)
target_link_libraries(meshplan_convert PUBLIC meshplan_planner meshplan_server_proto)

add_library(meshplan_rpc rpc/listener.cc rpc/security.cc rpc/status.cc)
target_link_libraries(meshplan_rpc PUBLIC meshplan_graph meshplan_server_proto OpenSSL::Crypto
                      absl::flags_parse absl::log absl::log_initialize utf8_range::utf8_validity)

# The front end. Each of these folders depends only on those before it.
add_library(
  meshplan_front
  base/log.cc
  store/ledger.cc store/postgres.cc store/records.cc store/schema.cc store/sqlite.cc
  fleet/fleet.cc fleet/remote_worker.cc fleet/worker.cc fleet/worker_pool.cc fleet/worker_process.cc
  jobs/admission.cc jobs/answer.cc jobs/board.cc jobs/computation.cc jobs/fit.cc
  jobs/measurements.cc jobs/request.cc jobs/results.cc jobs/scheduler.cc jobs/wire.cc
  front/authenticator.cc front/catalog_routes.cc front/operation_routes.cc front/planning_routes.cc
  front/router.cc front/server.cc front/tokens.cc front/watchers.cc)
target_link_libraries(
  meshplan_front PUBLIC meshplan_convert meshplan_rpc gRPC::grpc++_reflection PostgreSQL::PostgreSQL
                        prometheus-cpp::pull SQLite3::SQLite3)

add_executable(meshplan-server front/main.cc)
target_compile_definitions(meshplan-server PRIVATE MESHPLAN_VERSION="${PROJECT_VERSION}")
target_link_libraries(meshplan-server PRIVATE meshplan_front)

add_executable(meshplan-worker worker/confine.cc worker/main.cc)
target_link_libraries(meshplan-worker PRIVATE meshplan_analysis meshplan_convert meshplan_rpc)
get_target_property(abilities meshplan_analysis INTERFACE_COMPILE_DEFINITIONS)
if(MESHPLAN_FAKE_DEVICE IN_LIST abilities)
  target_sources(meshplan-worker PRIVATE worker/simulate.cc)
endif()

find_package(RapidJSON CONFIG REQUIRED)
find_package(ZLIB REQUIRED)
add_library(meshplan_solve solve/chain_problem.cc solve/inflating_stream.cc solve/strategy_problem.cc)
target_link_libraries(meshplan_solve PUBLIC meshplan_checkpoint meshplan_strategies
                      PRIVATE RapidJSON ZLIB::ZLIB)
add_executable(meshplan-solve solve/main.cc)
target_link_libraries(meshplan-solve PRIVATE meshplan_solve)

add_dependencies(programs meshplan-server meshplan-solve meshplan-worker)
