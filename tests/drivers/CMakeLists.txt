# Programs through which the Python tests reach parts of the API that no command shows whole.
add_executable(drive_reply reply.c)
target_include_directories(drive_reply PRIVATE ../unit)
target_link_libraries(drive_reply PRIVATE hr_text)

add_executable(drive_media media.c)
target_link_libraries(drive_media PRIVATE hr_media PkgConfig::format_packages)
