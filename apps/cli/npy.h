/* Matrices of float32 in NumPy's .npy format, read or written one row at a time. */
#ifndef HR_CLI_NPY_H
#define HR_CLI_NPY_H

#include "support.h"

#include <stdio.h>

typedef struct hr_npy {
    FILE *file;
    char *path;
    char *unfinished; /* where the rows go until hr_npy_finish; NULL if straight to `path` */
    size_t columns;
} hr_npy;

/* Each starts from a zeroed hr_npy, which must be closed even after a failure. */
bool hr_npy_open(hr_npy *npy, const char *path, size_t rows, size_t columns, hr_error *err);
bool hr_npy_create(hr_npy *npy, const char *path, size_t rows, size_t columns, hr_error *err);

/* For any type of four bytes, and a shape such as "2, 3, 4" that ends with `columns`. */
bool hr_npy_create_shaped(hr_npy *npy, const char *path, const char *type, const char *shape,
                          size_t columns, hr_error *err);
bool hr_npy_seek(hr_npy *npy, size_t row, hr_error *err); /* in a created file */

/* Rows with no header and no name, to be written, rewound and read. */
bool hr_npy_create_scratch(hr_npy *npy, size_t columns, hr_error *err);
bool hr_npy_rewind(hr_npy *npy, hr_error *err);

bool hr_npy_read(hr_npy *npy, float *row, hr_error *err);
bool hr_npy_write(hr_npy *npy, const void *row, hr_error *err);

/* Gives a created file its name. Closing without this removes it. */
bool hr_npy_finish(hr_npy *npy, hr_error *err);
void hr_npy_close(hr_npy *npy);

#endif
