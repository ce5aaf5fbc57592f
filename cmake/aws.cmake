# AWS's C libraries for S3, as static ones. No distribution that dcpd supports has them, so they come
# from the source package of AWS's own awscrt. They are built once for each compiler, into a cache
# that all build folders share.

set(aws_version 0.38.3)
set(aws_sha256 0c9ba8bcd504aec7a7fd1dadd7055e832ef5d9306896954c14ed36814a4a4e91)
set(DCPD_AWS_SOURCE
    https://files.pythonhosted.org/packages/0c/a9/70e0529e2e8924c741388ebbe325a5c1112a4532cc1a6be6d6bb56cb8eda/awscrt-${aws_version}.tar.gz
    CACHE STRING "The URL of awscrt's source package; file://PATH for a copy")
# In the order of their linking.
set(aws_libraries aws-c-s3 aws-c-auth aws-c-http aws-c-io aws-c-compression aws-c-sdkutils aws-c-cal
                  aws-checksums aws-c-common s2n)

if(DEFINED ENV{XDG_CACHE_HOME})
  set(aws_cache $ENV{XDG_CACHE_HOME}/dcpd)
elseif(DEFINED ENV{HOME})
  set(aws_cache $ENV{HOME}/.cache/dcpd)
else()
  set(aws_cache ${PROJECT_BINARY_DIR})
endif()
get_filename_component(aws_compiler ${CMAKE_C_COMPILER} REALPATH)
string(SHA256 aws_key "${aws_compiler} ${CMAKE_C_COMPILER_VERSION} ${crypto_INCLUDE}")
string(SUBSTRING ${aws_key} 0 12 aws_key)
set(aws_prefix ${aws_cache}/awscrt-${aws_version}-${aws_key})

function(aws_run)
  execute_process(COMMAND ${ARGN} RESULT_VARIABLE failed OUTPUT_VARIABLE text ERROR_VARIABLE text)
  if(failed)
    message(FATAL_ERROR "AWS's libraries did not build:\n${text}")
  endif()
endfunction()

function(aws_build)
  message(NOTICE "Building AWS's C libraries in ${aws_prefix}, which takes some minutes")
  set(work ${aws_prefix}/work)
  file(REMOVE_RECURSE ${aws_prefix})
  file(DOWNLOAD ${DCPD_AWS_SOURCE} ${work}/source.tar.gz STATUS status)
  file(SHA256 ${work}/source.tar.gz found)
  if(NOT found STREQUAL aws_sha256)
    message(FATAL_ERROR "${DCPD_AWS_SOURCE} did not arrive with the checksum ${aws_sha256} "
                        "(${status}). Fetch it by hand, and give -DDCPD_AWS_SOURCE=file://PATH.")
  endif()
  file(ARCHIVE_EXTRACT INPUT ${work}/source.tar.gz DESTINATION ${work} PATTERNS "*/crt/CMakeLists.txt"
       "*/crt/aws-c*" "*/crt/s2n")
  set(source ${work}/awscrt-${aws_version}/crt)
  file(WRITE ${work}/settings.cmake "
    set(CMAKE_C_COMPILER \"${CMAKE_C_COMPILER}\" CACHE STRING \"\")
    set(CMAKE_PREFIX_PATH \"${CMAKE_PREFIX_PATH};${aws_prefix}\" CACHE STRING \"\")
    set(CMAKE_MAKE_PROGRAM \"${CMAKE_MAKE_PROGRAM}\" CACHE STRING \"\")")
  cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
  # Each after those that it needs.
  foreach(library s2n aws-c-common aws-checksums aws-c-cal aws-c-sdkutils aws-c-compression aws-c-io
                  aws-c-http aws-c-auth aws-c-s3)
    # They only move bytes between sockets and OpenSSL, so more than -O1 would gain nothing.
    aws_run(${CMAKE_COMMAND} -S ${source}/${library} -B ${work}/${library} -G ${CMAKE_GENERATOR}
            -C ${work}/settings.cmake -DCMAKE_BUILD_TYPE=Release "-DCMAKE_C_FLAGS_RELEASE=-O1 -DNDEBUG"
            -DCMAKE_INSTALL_PREFIX=${aws_prefix} -DCMAKE_INSTALL_LIBDIR=lib -DBUILD_TESTING=OFF
            -DCMAKE_POSITION_INDEPENDENT_CODE=ON -DUSE_OPENSSL=ON -DBUILD_SHARED_LIBS=OFF
            -DUNSAFE_TREAT_WARNINGS_AS_ERRORS=OFF)
    aws_run(${CMAKE_COMMAND} --build ${work}/${library} --parallel ${cores} --target install)
    file(GLOB notices ${source}/${library}/LICENSE ${source}/${library}/NOTICE
         ${source}/${library}/THIRD-PARTY-LICENSES.txt)
    file(COPY ${notices} DESTINATION ${aws_prefix}/licenses/${library})
  endforeach()
  file(REMOVE_RECURSE ${work})
  file(WRITE ${aws_prefix}/complete "${aws_version}\n")
endfunction()

file(LOCK ${aws_prefix}.lock)
if(NOT EXISTS ${aws_prefix}/complete)
  aws_build()
endif()
file(LOCK ${aws_prefix}.lock RELEASE)

add_library(dep::aws INTERFACE IMPORTED)
target_include_directories(dep::aws INTERFACE ${aws_prefix}/include)
set(aws_crypto dep::crypto)
if(DCPD_BUNDLE)
  # dcpctl may need only libc, and the daemon must share its OpenSSL with gRPC.
  find_library(crypto_ARCHIVE libcrypto.a REQUIRED)
  set(aws_crypto $<IF:$<STREQUAL:$<TARGET_PROPERTY:NAME>,dcpctl>,${crypto_ARCHIVE},dep::crypto>)
endif()
# Each depends on the next, so that CMake keeps them all ahead of OpenSSL on a link line.
set(aws_dependent dep::aws)
foreach(library ${aws_libraries})
  add_library(dep::${library} STATIC IMPORTED)
  set_target_properties(dep::${library} PROPERTIES IMPORTED_LOCATION ${aws_prefix}/lib/lib${library}.a)
  target_link_libraries(${aws_dependent} INTERFACE dep::${library})
  set(aws_dependent dep::${library})
endforeach()
target_link_libraries(${aws_dependent} INTERFACE ${aws_crypto} Threads::Threads ${CMAKE_DL_LIBS} m)
