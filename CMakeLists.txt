cmake_minimum_required(VERSION 3.21)
project(headrace VERSION 0.1.0 LANGUAGES C)

option(HEADRACE_TESTS "Build the tests and benchmarks" ON)
option(HEADRACE_WERROR "Treat warnings as errors" OFF)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_FLAGS_RELEASE "-O2") # assertions stay on: none is in an inner loop

# Exactness needs every fused multiply-add to be written out, not left to the compiler.
add_compile_options(-Wall -Wextra -Wshadow -Wvla -ffp-contract=off -fno-math-errno
                    $<$<BOOL:${HEADRACE_WERROR}>:-Werror>)
add_compile_definitions(_GNU_SOURCE _FILE_OFFSET_BITS=64)

find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
include(cmake/rooms.cmake)

foreach(room base quant io format text media store backend model runtime shrink)
  if(EXISTS ${PROJECT_SOURCE_DIR}/src/${room}/CMakeLists.txt)
    add_subdirectory(src/${room})
  endif()
endforeach()
foreach(part apps/server apps/cli bench)
  if(EXISTS ${PROJECT_SOURCE_DIR}/${part}/CMakeLists.txt)
    add_subdirectory(${part})
  endif()
endforeach()
include(cmake/install.cmake)
include(cmake/package.cmake)
add_subdirectory(examples)
if(HEADRACE_TESTS)
  enable_testing()
  add_subdirectory(tests/unit)
  add_subdirectory(tests/drivers)
  add_subdirectory(tests/fuzz)
endif()
