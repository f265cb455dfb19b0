hr_room(format
        SOURCES file.c imatrix.c json.c contents.c gguf.c gguf_meta.c safetensors.c folder.c source.c
                families.c settings.c geometry.c rope.c streams.c ngram.c planes.c catalogue.c
                gemma.c towers.c pack.c profile.c
                gguf_writer.c imatrix_writer.c
                listing.c convert.c mix.c
        USES hr_quant hr_io
        PACKAGES jansson>=2.14)
