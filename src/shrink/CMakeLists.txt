hr_room(shrink
  SOURCES allot.c pack.c quantize.c shrink.c rewrite.c slice.c write.c
          baseline.c calibrate.c corpus.c heal.c heal_check.c importance.c prune.c ridge.c
          shadow.c tally.c watch.c
  USES hr_runtime)
