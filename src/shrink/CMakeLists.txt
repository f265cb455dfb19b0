hr_room(shrink SOURCES rewrite.c USES hr_runtime)
