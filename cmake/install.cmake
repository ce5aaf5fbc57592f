# What goes into the wheel, into a prefix, and into the Debian package.

# A notice that is missing fails the installation.
function(dcpd_install_notices destination)
  install(DIRECTORY ${aws_prefix}/licenses/ DESTINATION ${destination})
  if(NOT DCPD_NOTICES)
    return()
  endif()
  set(packages libprotobuf-c-dev libxxhash-dev)
  if(DCPD_STATIC)
    list(APPEND packages libabsl-dev libc-ares-dev libevent-dev libgrpc-dev libinih-dev libjansson-dev
         libre2-dev libssl-dev libuv1-dev zlib1g-dev)
  endif()
  foreach(package IN LISTS packages)
    get_filename_component(notice /usr/share/doc/${package}/copyright REALPATH)
    install(FILES ${notice} DESTINATION ${destination} RENAME ${package}.txt)
  endforeach()
endfunction()

if(SKBUILD)
  # The package carries its own daemon, so that it finds the matching one without PATH.
  install(FILES $<TARGET_FILE:dcp> DESTINATION dcpd/lib RENAME libdcp.so)
  install(TARGETS extension DESTINATION dcpd)
  install(TARGETS dcpd DESTINATION dcpd/bin)
  install(TARGETS dcpctl DESTINATION ${SKBUILD_SCRIPTS_DIR})
  install(FILES client/include/dcp.h DESTINATION dcpd/include)
  if(DCPD_BUNDLE)
    install(TARGETS daemon DESTINATION dcpd/lib)
    install(PROGRAMS deploy/wheel/command.py DESTINATION ${SKBUILD_SCRIPTS_DIR} RENAME dcpd)
  else()
    install(TARGETS dcpd DESTINATION ${SKBUILD_SCRIPTS_DIR})
  endif()
  dcpd_install_notices(dcpd/licenses)
  return()
endif()

include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/dcp)
install(TARGETS dcpd dcpctl)
install(TARGETS dcp EXPORT dcp INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES client/include/dcp.h TYPE INCLUDE)
install(EXPORT dcp NAMESPACE dcp:: FILE dcp-config.cmake DESTINATION ${package_folder})
# Every release keeps the interface of those before it.
write_basic_package_version_file(dcp-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/dcp-config-version.cmake DESTINATION ${package_folder})

# Relative to the file itself, so that it holds under any prefix.
file(RELATIVE_PATH headers ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
file(CONFIGURE OUTPUT dcp.pc @ONLY CONTENT [[
libdir=${pcfiledir}/..
includedir=${libdir}/@headers@

Name: dcp
Description: The client library of dcpd, a checkpoint daemon for distributed training
Version: @PROJECT_VERSION@
Libs: -L${libdir} -ldcp
Cflags: -I${includedir}
]])
install(FILES ${PROJECT_BINARY_DIR}/dcp.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

foreach(page dcpctl.1 dcpd.conf.5 dcpd.8)
  string(REGEX MATCH "[0-9]$" section ${page})
  install(FILES deploy/man/${page} DESTINATION ${CMAKE_INSTALL_MANDIR}/man${section})
endforeach()
install(DIRECTORY docs/ deploy/examples DESTINATION ${CMAKE_INSTALL_DOCDIR} USE_SOURCE_PERMISSIONS)
dcpd_install_notices(${CMAKE_INSTALL_DOCDIR}/licenses)

# The units start /usr/bin/dcpd.
if(NOT CMAKE_INSTALL_PREFIX STREQUAL "/usr")
  return()
endif()
install(DIRECTORY deploy/systemd/ DESTINATION /lib/systemd/system)
install(FILES deploy/dcpd.conf DESTINATION /etc/dcpd)

set(CPACK_GENERATOR DEB)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "The dcpd project")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION admin)
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION
    "Trainers hand their shards to a daemon on each node, which saves and loads them in the
background. This package has the daemon, dcpctl, systemd units, and libdcp with its header.")
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS_POLICY ">=")
# It is opened on demand, where dpkg-shlibdeps does not see it.
set(CPACK_DEBIAN_PACKAGE_DEPENDS libsystemd0)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
file(GLOB CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA deploy/debian/*)
include(CPack)
