hr_room(shrink
  SOURCES quantize.c rewrite.c slice.c write.c
          baseline.c calibrate.c corpus.c importance.c ridge.c shadow.c tally.c watch.c
  USES hr_runtime)
