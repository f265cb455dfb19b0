hr_room(store SOURCES cache.c plan.c store.c table.c weights.c USES hr_format hr_io)
