add_library(meshplan_client client.cc)
add_library(meshplan::client ALIAS meshplan_client)
target_include_directories(meshplan_client PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>)
target_compile_features(meshplan_client PUBLIC cxx_std_20)
target_link_libraries(meshplan_client PUBLIC meshplan_proto absl::statusor absl::time
                      PRIVATE absl::random_random absl::synchronization gRPC::grpc++)
add_subdirectory(example)

# cmake --install build/release --component cpp --prefix FOLDER
set(component COMPONENT cpp EXCLUDE_FROM_ALL)
set_target_properties(meshplan_client PROPERTIES EXPORT_NAME client)
set_target_properties(meshplan_proto PROPERTIES EXPORT_NAME proto)
install(TARGETS meshplan_client meshplan_proto EXPORT meshplan-targets
        ARCHIVE DESTINATION lib ${component} INCLUDES DESTINATION include/meshplan)
# In a folder of their own, Google's generated headers overwrite no other package's.
install(DIRECTORY meshplan ${PROJECT_BINARY_DIR}/proto/meshplan ${PROJECT_BINARY_DIR}/proto/google
        DESTINATION include/meshplan ${component} FILES_MATCHING PATTERN *.h)
install(EXPORT meshplan-targets NAMESPACE meshplan:: DESTINATION lib/cmake/meshplan ${component})
install(FILES meshplan-config.cmake DESTINATION lib/cmake/meshplan ${component})
