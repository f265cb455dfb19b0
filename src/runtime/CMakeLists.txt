hr_room(runtime SOURCES draft.c feed.c forecast.c model.c report.c sampler.c session.c workspace.c USES hr_model hr_text)
