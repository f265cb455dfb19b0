hr_room(media
  SOURCES exif.c jpeg.c media.c mel.c mp3.c picture.c png.c sndfile.c sniff.c sound.c webp.c
  USES hr_base
  PACKAGES kissfft-float libjpeg libmpg123 libpng libwebp libxxhash ogg sndfile speexdsp)
set_source_files_properties(picture.c PROPERTIES COMPILE_OPTIONS -ftree-vectorize)
