hr_room(runtime SOURCES draft.c drafting.c feed.c forecast.c model.c prefix.c report.c sampler.c saved.c session.c shelf.c speed.c streaming.c tree.c workspace.c USES hr_model hr_text)
