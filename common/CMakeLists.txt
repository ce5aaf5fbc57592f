# Each folder is a layer, and includes only layers that come before it in this file.
function(dcpd_layer name folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.c)
  add_library(dcpd_${name} STATIC ${sources})
  target_link_libraries(dcpd_${name} ${ARGN})
endfunction()

# libdcp links these layers, so they may need no shared library but libc.
dcpd_layer(base base PUBLIC dcpd_proto Threads::Threads ${CMAKE_DL_LIBS} PRIVATE dep::xxhash)
dcpd_layer(net net PUBLIC dcpd_base PRIVATE dep::openssl_headers)
dcpd_layer(tensor tensor PUBLIC dcpd_base)
dcpd_layer(copy copy PUBLIC dcpd_tensor)
dcpd_layer(cuda cuda PUBLIC dcpd_copy dep::cuda)
dcpd_layer(bridge bridge PUBLIC dcpd_net dcpd_copy)
dcpd_layer(store store PUBLIC dcpd_base)
set_source_files_properties(copy/convert.c PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")

dcpd_layer(s3 store/s3 PUBLIC dcpd_store dep::aws)

# From these layers libdcp takes only the listing of a root, which uses neither jansson nor zlib.
dcpd_layer(format format PUBLIC dcpd_copy dcpd_store)
dcpd_layer(source source PUBLIC dcpd_format dep::jansson PRIVATE dep::zlib)
dcpd_layer(plan plan PUBLIC dcpd_source)
dcpd_layer(repo repo PUBLIC dcpd_plan)
dcpd_layer(export export PUBLIC dcpd_repo PRIVATE dep::zlib)
