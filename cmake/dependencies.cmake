# Finds what dcpd builds with. Each miss names the Debian package that cures it.

set(THREADS_PREFER_PTHREAD_FLAG ON)
find_package(Threads REQUIRED)

function(dcpd_missing what package)
  message(FATAL_ERROR "dcpd needs ${what}. On Debian or Ubuntu: apt-get install ${package}, or run "
                      "deploy/install-dependencies for everything at once.")
endfunction()

if(DCPD_STATIC)
  set(CMAKE_FIND_LIBRARY_SUFFIXES .a)
endif()

# Makes the target dep::NAME from a header and the first library that is found.
function(dcpd_dependency name package header)
  set(library ${name}_LIBRARY)
  if(DCPD_STATIC)
    set(library ${name}_ARCHIVE)
  endif()
  find_path(${name}_INCLUDE ${header})
  if(ARGN)
    find_library(${library} NAMES ${ARGN})
  endif()
  if(NOT ${name}_INCLUDE OR (ARGN AND NOT ${library}))
    dcpd_missing("${header} and its library" ${package})
  endif()
  add_library(dep::${name} INTERFACE IMPORTED)
  target_include_directories(dep::${name} INTERFACE ${${name}_INCLUDE})
  target_link_libraries(dep::${name} INTERFACE ${${library}})
endfunction()

dcpd_dependency(uv libuv1-dev uv.h uv uv_a)
dcpd_dependency(inih libinih-dev ini.h inih)
dcpd_dependency(event libevent-dev event2/event.h event_core)
dcpd_dependency(http libevent-dev event2/http.h event_extra)
dcpd_dependency(jansson libjansson-dev jansson.h jansson)
if(DCPD_BUNDLE)
  # dcpctl may need only libc.
  dcpd_dependency(zlib zlib1g-dev zlib.h libz.a)
else()
  dcpd_dependency(zlib zlib1g-dev zlib.h z)
endif()
dcpd_dependency(xxhash libxxhash-dev xxhash.h)
dcpd_dependency(grpc libgrpc-dev grpc/grpc.h grpc)
dcpd_dependency(gpr libgrpc-dev grpc/support/time.h gpr)
dcpd_dependency(crypto libssl-dev openssl/x509v3.h crypto)
dcpd_dependency(ssl libssl-dev openssl/ssl.h ssl)
# The daemon opens libsystemd on demand, and libdcp libssl.
dcpd_dependency(systemd_headers libsystemd-dev systemd/sd-daemon.h)
dcpd_dependency(openssl_headers libssl-dev openssl/ssl.h)
# Static, so that it cannot clash with another copy in a trainer's process.
dcpd_dependency(protobuf libprotobuf-c-dev protobuf-c/protobuf-c.h libprotobuf-c.a)

if(DCPD_STATIC)
  # All that gRPC is made of. Its own list of them is incomplete, and in no order that links.
  get_filename_component(archives ${grpc_ARCHIVE} DIRECTORY)
  file(GLOB parts ${archives}/libabsl_*.a)
  foreach(name grpc gpr address_sorting upb re2 cares z ssl crypto)
    list(APPEND parts ${archives}/lib${name}.a)
  endforeach()
  list(JOIN parts " " parts)
  target_link_libraries(dep::grpc INTERFACE
                        "-Wl,--start-group ${parts} -l:libstdc++.a -Wl,--end-group" m)
  add_link_options(-static-libgcc)
endif()

if(DCPD_BUNDLE)
  # dcpctl takes the archive, so as to need only libc. That is not fit for the daemon's library.
  find_library(jansson_SHARED libjansson.so REQUIRED)
  set_target_properties(dep::jansson PROPERTIES INTERFACE_LINK_LIBRARIES
    $<IF:$<STREQUAL:$<TARGET_PROPERTY:TYPE>,MODULE_LIBRARY>,${jansson_SHARED},${jansson_LIBRARY}>)
endif()

find_program(PROTOC_C protoc-c)
if(NOT PROTOC_C)
  dcpd_missing(protoc-c protobuf-c-compiler)
endif()

# Only the headers are needed: the driver is loaded at run time. They come from the toolkit, or from
# NVIDIA's Python packages, which `pip install` fetches by itself.
find_package(Python COMPONENTS Interpreter QUIET)
set(cuda_hints $ENV{CUDA_HOME}/include $ENV{CUDA_PATH}/include /usr/local/cuda/include)
if(Python_FOUND)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import sys; print(';'.join(sys.path), end='')"
                  OUTPUT_VARIABLE python_path)
  foreach(folder IN LISTS python_path)
    list(APPEND cuda_hints ${folder}/nvidia/cu13/include ${folder}/nvidia/cuda_runtime/include
         ${folder}/nvidia/nccl/include)
  endforeach()
endif()
find_path(CUDA_INCLUDE cuda.h HINTS ${cuda_hints})
if(NOT CUDA_INCLUDE)
  message(FATAL_ERROR "dcpd needs cuda.h, even on a machine without a GPU. Install the CUDA toolkit, "
                      "or run `pip install nvidia-cuda-runtime`, or set -DCUDA_INCLUDE=FOLDER.")
endif()
add_library(dep::cuda INTERFACE IMPORTED)
target_include_directories(dep::cuda INTERFACE ${CUDA_INCLUDE})
target_link_libraries(dep::cuda INTERFACE ${CMAKE_DL_LIBS})

find_path(NCCL_INCLUDE nccl.h HINTS ${cuda_hints})
if(NOT NCCL_INCLUDE)
  message(FATAL_ERROR "dcpd needs nccl.h, even on a machine without a GPU. Install libnccl-dev, or "
                      "run `pip install nvidia-nccl-cu13`, or set -DNCCL_INCLUDE=FOLDER.")
endif()
# nccl.h includes the CUDA runtime's headers, which need the compiler's, for two of the driver's types.
set(stand_ins ${PROJECT_BINARY_DIR}/nccl-stand-ins)
file(CONFIGURE OUTPUT ${stand_ins}/cuda_runtime.h
     CONTENT "#pragma once\n#include <cuda.h>\ntypedef CUstream cudaStream_t;\ntypedef CUevent cudaEvent_t;\n")
foreach(header cuda_fp16.h cuda_bf16.h cuda_fp8.h)
  file(CONFIGURE OUTPUT ${stand_ins}/${header} CONTENT "")
endforeach()
add_library(dep::nccl INTERFACE IMPORTED)
target_compile_options(dep::nccl INTERFACE -I${stand_ins})
target_include_directories(dep::nccl INTERFACE ${NCCL_INCLUDE})
target_link_libraries(dep::nccl INTERFACE dep::cuda)

# Only the Python package needs Python.h. The headers of any Python from 3.10 on make an extension
# that all of those can load.
if(Python_FOUND AND Python_VERSION VERSION_GREATER_EQUAL 3.10)
  execute_process(COMMAND ${Python_EXECUTABLE} -c
                          "import sysconfig; print(sysconfig.get_path('include'), end='')"
                  OUTPUT_VARIABLE python_headers)
  find_path(PYTHON_INCLUDE Python.h PATHS ${python_headers} NO_DEFAULT_PATH)
endif()
if(PYTHON_INCLUDE)
  add_library(dep::python INTERFACE IMPORTED)
  target_include_directories(dep::python INTERFACE ${PYTHON_INCLUDE})
elseif(SKBUILD)
  dcpd_missing("the Python.h of Python 3.10 or later" python3-dev)
else()
  message(STATUS "Python.h was not found, so the Python package's extension is not built")
endif()
