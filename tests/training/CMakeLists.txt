foreach(tool all_strategies random_plan)
  add_executable(${tool} ${tool}.cc)
  target_link_libraries(${tool} PRIVATE meshplan_torch meshplan_server_convert)
endforeach()
