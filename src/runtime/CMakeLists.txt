hr_room(runtime SOURCES model.c report.c sampler.c session.c workspace.c USES hr_model hr_text)
