find_package(PkgConfig REQUIRED)
pkg_check_modules(CHECK REQUIRED IMPORTED_TARGET check)

file(GLOB units CONFIGURE_DEPENDS unit/*.c simulation/*.c)
add_executable(unit-tests ${units})
target_link_libraries(unit-tests PRIVATE dcpd_daemon dcp_objects PkgConfig::CHECK)
# The simulation puts faults into the member through these.
foreach(function member_state_step member_round_step snapshots_keep_only)
  target_link_options(unit-tests PRIVATE LINKER:--wrap=${function})
endforeach()
add_test(NAME unit COMMAND unit-tests)

# These are loaded into Python too, which has no sanitizer runtime.
file(GLOB simulator CONFIGURE_DEPENDS sim/*.c)
add_library(simulated-cuda SHARED ${simulator})
target_link_libraries(simulated-cuda PRIVATE dep::cuda Threads::Threads)
set_target_properties(simulated-cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/simulator)
add_library(simulated-nccl SHARED sim/nccl/nccl.c)
target_link_libraries(simulated-nccl PRIVATE simulated-cuda dep::nccl)
set_target_properties(simulated-nccl PROPERTIES OUTPUT_NAME nccl SOVERSION 2
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/simulator)
foreach(helper simulated-cuda simulated-nccl)
  target_compile_options(${helper} PRIVATE -fno-sanitize=all)
  target_link_options(${helper} PRIVATE -fno-sanitize=all)
endforeach()

add_subdirectory(rig)
add_subdirectory(fuzz)
