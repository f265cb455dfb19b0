# What `cpack` makes of the installed files: a .deb and a tarball.
set(CPACK_GENERATOR DEB TGZ)
set(CPACK_PACKAGE_FILE_NAME headrace-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_CONTACT "The headrace authors")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "runs mixture-of-experts models that are bigger than memory")
set(CPACK_PACKAGE_DESCRIPTION
    "A command line, an HTTP server and a C library. Experts stream from disk,\nand one number caps the memory of the whole process.")
set(CPACK_STRIP_FILES ON)

set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS ca-certificates)
set(CPACK_DEBIAN_PACKAGE_SUGGESTS haproxy)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON) # Depends comes from what the binaries link
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS_POLICY ">=")
include(CPack)
