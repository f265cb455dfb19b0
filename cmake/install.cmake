# The libraries, which are made of every room, and what `cmake --install` copies.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

get_property(rooms GLOBAL PROPERTY HR_ROOMS)
list(TRANSFORM rooms REPLACE ".+" "$<TARGET_OBJECTS:\\0>" OUTPUT_VARIABLE objects)
add_library(libheadrace SHARED ${objects})
target_include_directories(libheadrace INTERFACE ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(libheadrace PRIVATE ${rooms}) # for the libraries that they use
set_target_properties(libheadrace PROPERTIES
  OUTPUT_NAME headrace VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})

# The static library is one object, since only then can its hidden symbols be made local.
list(TRANSFORM rooms REPLACE ".+" "$<TARGET_FILE:\\0>" OUTPUT_VARIABLE archives)
get_property(cuda_runtime GLOBAL PROPERTY HR_CUDA_RUNTIME)
add_custom_command(OUTPUT libheadrace.a DEPENDS ${rooms} VERBATIM
  COMMAND ${CMAKE_LINKER} -r --force-group-allocation --whole-archive ${archives}
          --no-whole-archive ${cuda_runtime} -o headrace.o
  COMMAND ${CMAKE_OBJCOPY} --localize-hidden --wildcard --keep-global-symbol=hr_* headrace.o
  COMMAND ${CMAKE_AR} rcsD libheadrace.a headrace.o)

# What its users must link is whatever the rooms do.
set(private_libraries -pthread -lm)
foreach(room ${rooms})
  get_target_property(uses ${room} INTERFACE_LINK_LIBRARIES)
  list(FILTER uses INCLUDE REGEX "^PkgConfig::")
  list(TRANSFORM uses REPLACE "^PkgConfig::" "")
  foreach(packages ${uses})
    list(APPEND private_libraries ${${packages}_LDFLAGS})
  endforeach()
endforeach()
list(REMOVE_DUPLICATES private_libraries)
list(JOIN private_libraries " " private_flags)

# These files find the prefix from their own place, so an installed tree can be moved.
file(RELATIVE_PATH pc_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
     ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(${CMAKE_CURRENT_LIST_DIR}/headrace.pc.in headrace.pc @ONLY)
set(cmake_files ${CMAKE_INSTALL_LIBDIR}/cmake/headrace)
configure_package_config_file(${CMAKE_CURRENT_LIST_DIR}/headrace-config.cmake.in
  installed/headrace-config.cmake INSTALL_DESTINATION ${cmake_files}
  PATH_VARS CMAKE_INSTALL_LIBDIR CMAKE_INSTALL_INCLUDEDIR)
write_basic_package_version_file(installed/headrace-config-version.cmake
  COMPATIBILITY SameMajorVersion)

add_custom_target(installable ALL DEPENDS headrace_cli libheadrace libheadrace.a)

# hr_manual(FORM FILE FOLDER): installs what `headrace --manual FORM` prints.
function(hr_manual form file folder)
  add_custom_command(OUTPUT manual/${file} DEPENDS headrace_cli VERBATIM
    COMMAND headrace_cli --manual ${form} > manual/${file})
  add_custom_target(manual_${form} DEPENDS manual/${file})
  add_dependencies(installable manual_${form})
  install(FILES ${PROJECT_BINARY_DIR}/manual/${file} DESTINATION ${folder})
endfunction()

if(NOT CMAKE_CROSSCOMPILING OR CMAKE_CROSSCOMPILING_EMULATOR)
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/manual)
  hr_manual(man headrace.1 ${CMAKE_INSTALL_MANDIR}/man1)
  hr_manual(bash headrace ${CMAKE_INSTALL_DATADIR}/bash-completion/completions)
  hr_manual(zsh _headrace ${CMAKE_INSTALL_DATADIR}/zsh/vendor-completions)
  hr_manual(fish headrace.fish ${CMAKE_INSTALL_DATADIR}/fish/vendor_completions.d)
endif()

install(TARGETS headrace_cli libheadrace)
install(FILES ${PROJECT_BINARY_DIR}/libheadrace.a TYPE LIB)
install(FILES include/headrace.h TYPE INCLUDE)
install(FILES ${PROJECT_BINARY_DIR}/headrace.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
install(DIRECTORY ${PROJECT_BINARY_DIR}/installed/ DESTINATION ${cmake_files})
install(FILES packaging/headrace@.service DESTINATION lib/systemd/system)
install(FILES LICENSE README.md packaging/haproxy.cfg examples/generate.c TYPE DOC)
install(DIRECTORY docs TYPE DOC)
