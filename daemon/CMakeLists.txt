file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
list(REMOVE_ITEM sources ${CMAKE_CURRENT_SOURCE_DIR}/main.c)
add_library(dcpd_daemon STATIC ${sources})
target_link_libraries(dcpd_daemon PUBLIC dcpd_checkpoints dep::uv dep::grpc dep::gpr dep::ssl
                      dep::crypto PRIVATE dep::nccl dep::systemd_headers dep::inih dep::http dep::event)

# The tests link it into a second program.
add_library(dcpd_main OBJECT main.c)
target_link_libraries(dcpd_main PUBLIC dcpd_daemon)
add_executable(dcpd)
target_link_libraries(dcpd PRIVATE dcpd_main)
