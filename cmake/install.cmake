# libheadrace.so, made of every room, and what `cmake --install` copies.
include(GNUInstallDirs)

get_property(rooms GLOBAL PROPERTY HR_ROOMS)
list(TRANSFORM rooms REPLACE ".+" "$<TARGET_OBJECTS:\\0>" OUTPUT_VARIABLE objects)
add_library(libheadrace SHARED ${objects})
target_include_directories(libheadrace INTERFACE ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(libheadrace PRIVATE ${rooms}) # for the libraries that they use
set_target_properties(libheadrace PROPERTIES
  OUTPUT_NAME headrace VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})

# headrace.pc finds the prefix from its own place, so the prefix can be chosen at install time.
file(RELATIVE_PATH pc_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
     ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(${CMAKE_CURRENT_LIST_DIR}/headrace.pc.in headrace.pc @ONLY)

install(TARGETS headrace_cli libheadrace)
install(FILES include/headrace.h TYPE INCLUDE)
install(FILES ${PROJECT_BINARY_DIR}/headrace.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
install(FILES LICENSE TYPE DOC)
