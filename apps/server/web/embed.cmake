# cmake -DFILES=... -DOUTPUT=files.c -P embed.cmake writes the table that web.h declares.
set(type.html "text/html; charset=utf-8")
set(type.css "text/css; charset=utf-8")
set(type.js "text/javascript; charset=utf-8")
set(type.svg "image/svg+xml")

foreach(file ${FILES})
  cmake_path(GET file FILENAME name)
  cmake_path(GET file EXTENSION extension)
  string(MAKE_C_IDENTIFIER ${name} array)
  string(REPLACE index.html "" path /${name})
  file(READ ${file} bytes HEX)
  string(REGEX REPLACE "(..)" "0x\\1," bytes ${bytes})
  string(APPEND arrays "static const unsigned char ${array}[] = {${bytes}};\n")
  string(APPEND rows "    {\"${path}\", \"${type${extension}}\", ${array}, sizeof ${array}},\n")
endforeach()
file(WRITE ${OUTPUT}
     "#include \"web.h\"\n\n${arrays}\nconst hr_web_file hr_web_files[] = {\n${rows}    {0},\n};\n")
