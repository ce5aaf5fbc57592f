file(GLOB base CONFIGURE_DEPENDS base/*.c)
add_library(dcpd_base STATIC ${base})
target_link_libraries(dcpd_base PUBLIC Threads::Threads ${CMAKE_DL_LIBS} PRIVATE dep::xxhash)

# What libdcp uses too, and which therefore needs no shared library but libc.
file(GLOB shards CONFIGURE_DEPENDS state/*.c copy/*.c cuda/*.c bridge/*.c)
add_library(dcpd_shards STATIC ${shards})
target_link_libraries(dcpd_shards PUBLIC dcpd_proto dep::cuda PRIVATE dep::openssl_headers)
set_source_files_properties(copy/convert.c PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")

file(GLOB checkpoints CONFIGURE_DEPENDS plan/*.c format/*.c storage/*.c source/*.c export/*.c)
add_library(dcpd_checkpoints STATIC ${checkpoints})
target_link_libraries(dcpd_checkpoints PUBLIC dcpd_shards dep::jansson)
