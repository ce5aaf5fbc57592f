file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
list(REMOVE_ITEM sources ${CMAKE_CURRENT_SOURCE_DIR}/main.c)
add_library(dcpd_daemon STATIC ${sources})
target_link_libraries(dcpd_daemon PUBLIC dcpd_checkpoints dcpd_s3 dep::uv dep::grpc dep::gpr dep::ssl
                      dep::crypto PRIVATE dep::nccl dep::systemd_headers dep::inih dep::http dep::event)

# The tests link it into a second program.
add_library(dcpd_main OBJECT main.c)
target_link_libraries(dcpd_main PUBLIC dcpd_daemon)
add_executable(dcpd)
if(DCPD_BUNDLE)
  # The launcher says why the wheel's daemon is in two parts.
  set(exports ${PROJECT_SOURCE_DIR}/deploy/wheel/daemon.map)
  add_library(daemon MODULE)
  target_link_libraries(daemon PRIVATE dcpd_main)
  target_link_options(daemon PRIVATE LINKER:--version-script=${exports} LINKER:-z,defs)
  set_target_properties(daemon PROPERTIES OUTPUT_NAME dcpd LINK_DEPENDS ${exports})
  target_sources(dcpd PRIVATE ${PROJECT_SOURCE_DIR}/deploy/wheel/launcher.c)
  target_link_libraries(dcpd PRIVATE dcpd_daemon)
else()
  target_link_libraries(dcpd PRIVATE dcpd_main)
endif()
