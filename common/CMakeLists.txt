file(GLOB base CONFIGURE_DEPENDS base/*.c)
add_library(dcpd_base STATIC ${base})
target_link_libraries(dcpd_base PUBLIC dcpd_proto Threads::Threads ${CMAKE_DL_LIBS} PRIVATE dep::xxhash)

# What libdcp uses too, and which therefore needs no shared library but libc.
file(GLOB shards CONFIGURE_DEPENDS net/*.c tensor/*.c copy/*.c cuda/*.c bridge/*.c)
add_library(dcpd_shards STATIC ${shards})
target_link_libraries(dcpd_shards PUBLIC dcpd_base dep::cuda PRIVATE dep::openssl_headers)
set_source_files_properties(copy/convert.c PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")

file(GLOB store CONFIGURE_DEPENDS store/*.c)
add_library(dcpd_store STATIC ${store})
target_link_libraries(dcpd_store PUBLIC dcpd_base)

file(GLOB s3 CONFIGURE_DEPENDS store/s3/*.c)
add_library(dcpd_s3 STATIC ${s3})
target_link_libraries(dcpd_s3 PUBLIC dcpd_store dep::aws)

# libdcp takes only the listing of a root from this, which parses no JSON.
file(GLOB checkpoints CONFIGURE_DEPENDS plan/*.c format/*.c source/*.c repo/*.c export/*.c)
add_library(dcpd_checkpoints STATIC ${checkpoints})
target_link_libraries(dcpd_checkpoints PUBLIC dcpd_shards dcpd_store dep::jansson dep::zlib)
