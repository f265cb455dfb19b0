hr_room(base SOURCES base.c machine.c pages.c pool.c USES m Threads::Threads)
target_compile_definitions(hr_base PRIVATE HR_VERSION="${PROJECT_VERSION}")
