file(GLOB files CONFIGURE_DEPENDS *.html *.css *.js *.svg)
add_custom_command(OUTPUT files.c DEPENDS embed.cmake ${files} VERBATIM
  COMMAND ${CMAKE_COMMAND} "-DFILES=${files}" -DOUTPUT=files.c -P ${CMAKE_CURRENT_LIST_DIR}/embed.cmake)
add_library(headrace_web STATIC files.c)
target_include_directories(headrace_web PUBLIC .)

# Linters read the C file before anything is built.
if(NOT EXISTS ${CMAKE_CURRENT_BINARY_DIR}/files.c)
  set(FILES ${files})
  set(OUTPUT ${CMAKE_CURRENT_BINARY_DIR}/files.c)
  include(embed.cmake)
endif()
