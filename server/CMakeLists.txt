find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(PostgreSQL REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)
find_package(RapidJSON CONFIG REQUIRED)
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

meshplan_library(server/base USES core/base SOURCES log.cc
                 LINKS absl::log absl::log_initialize meshplan_server_proto OpenSSL::Crypto
                       prometheus-cpp::pull RapidJSON)
meshplan_library(server/rpc USES core/base SOURCES listener.cc security.cc status.cc
                 LINKS absl::flags_parse absl::log absl::log_initialize meshplan_server_proto
                       OpenSSL::Crypto utf8_range::utf8_validity)
meshplan_library(server/convert USES core/planner LINKS meshplan_server_proto
                 SOURCES analysis.cc measurement.cc options.cc plan.cc program.cc read_graph.cc
                         write_graph.cc)
meshplan_library(server/store USES server/base server/rpc
                 LINKS PostgreSQL::PostgreSQL SQLite3::SQLite3
                 SOURCES ledger.cc postgres.cc records.cc schema.cc sqlite.cc)
meshplan_library(server/fleet USES core/runner server/base server/rpc
                 SOURCES capture_process.cc child_process.cc fleet.cc losses.cc worker.cc
                         worker_pool.cc worker_process.cc)
meshplan_library(server/requests USES server/convert server/rpc server/store
                 SOURCES answer.cc fit.cc measurements.cc refinements.cc request.cc results.cc
                         wire.cc)
meshplan_library(server/jobs USES server/fleet server/requests
                 SOURCES admission.cc board.cc choice.cc computation.cc scheduler.cc)
meshplan_library(server/front USES server/jobs LINKS gRPC::grpc++_reflection
                 SOURCES answers.cc authenticator.cc catalog_routes.cc operation_routes.cc
                         planning_routes.cc router.cc server.cc tokens.cc watchers.cc)
add_executable(meshplan-server front/main.cc)
target_compile_definitions(meshplan-server PRIVATE MESHPLAN_VERSION="${PROJECT_VERSION}")
target_link_libraries(meshplan-server PRIVATE meshplan_server_front)

meshplan_library(server/worker SOURCES confine.cc
                 USES core/meta_info core/torch/measure server/base server/convert server/rpc)
add_executable(meshplan-worker worker/main.cc)
target_link_libraries(meshplan-worker PRIVATE meshplan_server_worker)
if(TARGET meshplan_torch)
  target_sources(meshplan-worker PRIVATE worker/simulate.cc)
  target_link_libraries(meshplan-worker PRIVATE meshplan_torch)
  if(NOT CMAKE_CXX_FLAGS_RELEASE MATCHES -fsanitize) # A sanitizer brings its own allocator.
    find_package(mimalloc CONFIG REQUIRED)
    target_sources(meshplan-worker PRIVATE worker/allocator.cc)
    set_source_files_properties(worker/allocator.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
    target_link_libraries(meshplan-worker PRIVATE mimalloc)
  endif()
endif()

find_package(ZLIB REQUIRED)
meshplan_library(server/solve/model USES core/solver LINKS absl::int128
                 SOURCES model.cc moments.cc problem.cc reduction.cc substitution.cc timeline.cc)
meshplan_library(server/solve/search USES server/solve/model
                 SOURCES branching.cc candidate.cc exhaustive.cc incumbent.cc neighborhood.cc
                         relaxation.cc residual.cc searcher.cc solve.cc)
foreach(target meshplan_server_solve_model meshplan_server_solve_search)
  target_compile_options(${target} PRIVATE -O3)
endforeach()
meshplan_library(server/solve USES core/recompute server/solve/search LINKS RapidJSON ZLIB::ZLIB
                 SOURCES chain_problem.cc inflating_stream.cc strategy_problem.cc)
add_executable(meshplan-solve solve/main.cc)
target_link_libraries(meshplan-solve PRIVATE meshplan_server_solve)

add_dependencies(programs meshplan-server meshplan-solve meshplan-worker)
