hr_room(shrink
  SOURCES rewrite.c
          baseline.c calibrate.c corpus.c importance.c ridge.c shadow.c tally.c watch.c
  USES hr_runtime)
