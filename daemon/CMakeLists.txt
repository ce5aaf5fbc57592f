# A layer is a target made of the sources in daemon/NAME. It may include only the layers that come
# before it here, as tests/check-layers checks.
function(dcpd_daemon_layer name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${name}/*.c)
  add_library(dcpd_${name} STATIC ${sources})
  target_link_libraries(dcpd_${name} ${ARGN})
endfunction()

dcpd_daemon_layer(core PUBLIC dcpd_plan)
dcpd_daemon_layer(config PUBLIC dcpd_net PRIVATE dep::inih)
dcpd_daemon_layer(service PUBLIC dcpd_base PRIVATE dep::systemd_headers)
dcpd_daemon_layer(runtime PUBLIC dcpd_cuda dcpd_core dcpd_config dcpd_service dep::uv)
dcpd_daemon_layer(transfer PUBLIC dcpd_repo dcpd_runtime)
dcpd_daemon_layer(relay PUBLIC dcpd_cuda dcpd_repo dcpd_core PRIVATE dep::nccl)
dcpd_daemon_layer(gpu PUBLIC dcpd_transfer dcpd_relay)
dcpd_daemon_layer(rpc PUBLIC dcpd_runtime dep::grpc dep::gpr dep::ssl dep::crypto)
dcpd_daemon_layer(snapshot PUBLIC dcpd_transfer dep::crypto)
dcpd_daemon_layer(job PUBLIC dcpd_export dcpd_gpu dcpd_rpc dcpd_snapshot)
dcpd_daemon_layer(server PUBLIC dcpd_bridge dcpd_job dcpd_s3 PRIVATE dep::http dep::event)

add_library(dcpd_daemon STATIC daemon.c)
target_link_libraries(dcpd_daemon PUBLIC dcpd_server)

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
