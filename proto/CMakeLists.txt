set(schemas layout manifest root status control client job peer health)
set(generated_root ${PROJECT_BINARY_DIR}/generated)
list(TRANSFORM schemas APPEND .proto OUTPUT_VARIABLE schema_files)
list(TRANSFORM schema_files PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
foreach(schema IN LISTS schemas)
  list(APPEND generated ${generated_root}/proto/${schema}.pb-c.c
       ${generated_root}/proto/${schema}.pb-c.h)
endforeach()
file(MAKE_DIRECTORY ${generated_root})
add_custom_command(
  OUTPUT ${generated}
  COMMAND ${PROTOC_C} --proto_path=${PROJECT_SOURCE_DIR} --c_out=${generated_root} ${schema_files}
  DEPENDS ${schema_files})

add_library(dcpd_proto STATIC ${generated})
target_include_directories(dcpd_proto SYSTEM PUBLIC ${generated_root})
target_link_libraries(dcpd_proto PUBLIC dep::protobuf)
