pkg_check_modules(cli_packages REQUIRED IMPORTED_TARGET GLOBAL jansson libedit libcurl libcrypto)

# Compiled apart from the link, so that no room's headers are within reach: only headrace.h.
add_library(headrace_commands OBJECT
            main.c flags.c manual.c support.c terminal.c input.c attachments.c engine.c report.c npy.c
            run.c inspect.c bench.c eval.c dump.c corpus.c prune.c tokenize.c pull.c
            chat/chat.c chat/editor.c chat/history.c chat/transcript.c chat/turn.c
            serve.c
            quantize.c shrink.c writing.c
            hub/hub.c hub/choose.c hub/download.c hub/remote.c hub/cache.c hub/http.c
            pack.c profile.c)
target_include_directories(headrace_commands PRIVATE . ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(headrace_commands PUBLIC PkgConfig::cli_packages m)

add_executable(headrace_cli)
set_target_properties(headrace_cli PROPERTIES OUTPUT_NAME headrace)
target_link_libraries(headrace_cli PRIVATE headrace_commands headrace_server hr_shrink)
