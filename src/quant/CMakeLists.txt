hr_room(quant SOURCES types.c grids.c kv.c unpack_small.c unpack_k.c unpack_grid.c unpack_mlx.c
        USES hr_base)
