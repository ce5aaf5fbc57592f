add_library(faults MODULE faults.c)
target_compile_options(faults PRIVATE -fno-sanitize=all)
target_link_options(faults PRIVATE -fno-sanitize=all)

add_library(rig OBJECT trap.c memory.c)
foreach(function malloc calloc reallocarray aligned_alloc strdup strndup thread_start)
  target_link_options(rig INTERFACE LINKER:--wrap=${function})
endforeach()

add_executable(workout workout.c)
target_link_libraries(workout PRIVATE rig dcp_objects simulated-cuda)

add_library(real_file_system OBJECT ${PROJECT_SOURCE_DIR}/common/store/file_system.c)
target_compile_definitions(real_file_system PRIVATE linux_file_system=real_file_system)
set_target_properties(real_file_system PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

add_executable(dcpd-rigged file_system.c recorder.c ../fuzz/fields.c $<TARGET_OBJECTS:dcpd_main>)
target_link_libraries(dcpd-rigged PRIVATE rig real_file_system dcpd_daemon)
target_link_options(dcpd-rigged PRIVATE LINKER:--wrap=frame_next,--wrap=connection_receive_message)
