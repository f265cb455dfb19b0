/* The files of the web page, which the build copies into the program. */
#ifndef HR_SERVER_WEB_H
#define HR_SERVER_WEB_H

#include <stddef.h>

typedef struct hr_web_file {
    const char *path, *type; /* "/app.js" and its media type; index.html is "/" */
    const unsigned char *bytes;
    size_t size;
} hr_web_file;

/* Ends with a NULL path. */
extern const hr_web_file hr_web_files[];

#endif
