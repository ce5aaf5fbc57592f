file(GLOB_RECURSE library CONFIGURE_DEPENDS lib/*.c)
add_library(dcp_objects OBJECT ${library})
target_include_directories(dcp_objects PUBLIC include)
target_link_libraries(dcp_objects PUBLIC dcpd_bridge dcpd_cuda dcpd_repo)

set(exports ${CMAKE_CURRENT_SOURCE_DIR}/lib/libdcp.map)
add_library(dcp SHARED)
target_include_directories(dcp INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(dcp PRIVATE dcp_objects)
# nodelete: its fork handlers and threads must not outlive its code.
target_link_options(dcp PRIVATE LINKER:--version-script=${exports} LINKER:-z,nodelete)
set_target_properties(dcp PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0 LINK_DEPENDS ${exports})

file(GLOB_RECURSE commands CONFIGURE_DEPENDS dcpctl/*.c)
add_executable(dcpctl ${commands})
target_link_libraries(dcpctl PRIVATE dcp_objects dcpd_export dcpd_s3 dep::jansson)

if(DCPD_TESTS)
  add_executable(example-trainer examples/trainer.c)
  target_link_libraries(example-trainer PRIVATE dcp)
  add_executable(example-resilient examples/resilient.c)
  target_link_libraries(example-resilient PRIVATE dcp)
endif()

# The Python package's extension, for the stable ABI. The interpreter that loads it provides
# CPython's symbols, and dcpd/_libdcp.py loads libdcp first, so it gets no search path.
if(TARGET dep::python)
  file(GLOB extension_sources CONFIGURE_DEPENDS python/extension/*.c)
  add_library(extension MODULE ${extension_sources} ../common/base/vec.c)
  target_link_libraries(extension PRIVATE dcp dep::python)
  target_compile_options(extension PRIVATE -fno-plt)
  set_target_properties(extension PROPERTIES PREFIX _ SUFFIX .abi3.so C_VISIBILITY_PRESET hidden
                                             SKIP_BUILD_RPATH ON)
endif()
