add_executable(bench_grammar grammar.c)
target_link_libraries(bench_grammar PRIVATE hr_text)
