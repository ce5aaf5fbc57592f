add_library(floors MODULE floors.c)
target_link_libraries(floors PRIVATE dcpd_shards)
add_custom_target(bench DEPENDS floors)
