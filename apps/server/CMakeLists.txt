pkg_check_modules(server_packages REQUIRED IMPORTED_TARGET GLOBAL
                  libevent_core libevent_extra jansson libcrypto)
add_subdirectory(web)

# Of the program it uses support.h and terminal.h, and of the library only headrace.h.
add_library(headrace_server OBJECT
            server.c http.c access.c routes.c status.c fields.c request.c conversation.c media.c prepare.c
            task.c scheduler.c answer.c openai.c responses.c anthropic.c)
target_include_directories(headrace_server PRIVATE ../cli ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(headrace_server PUBLIC headrace_web PkgConfig::server_packages Threads::Threads)
