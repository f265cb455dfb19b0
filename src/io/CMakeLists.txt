hr_room(io SOURCES output.c pread.c reader.c uring.c USES hr_base)

pkg_check_modules(uring IMPORTED_TARGET GLOBAL liburing)
if(uring_FOUND)
  target_link_libraries(hr_io PUBLIC PkgConfig::uring)
  target_compile_definitions(hr_io PRIVATE HR_HAVE_URING)
endif()
