hr_room(store
  SOURCES cache.c foresight.c lift.c plan.c policy.c rack.c request.c rows.c recast.c store.c table.c trace.c
          vram.c weights.c
  USES hr_format hr_io)
