#include "npy.h"

#include "terminal.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAGIC "\x93NUMPY"

enum { MAGIC_SIZE = 6, MAX_HEADER = 10000 /* NumPy's own limit */, WRITTEN_HEADER = 118 };

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "rows are copied as they are");

/* Reads the Python dictionary that describes the array, without its blanks and with one quote. */
static bool read_header(FILE *file, char header[MAX_HEADER + 1]) {
    unsigned char start[MAGIC_SIZE + 2];
    if (!fread(start, sizeof start, 1, file) || memcmp(start, MAGIC, MAGIC_SIZE) != 0) return false;
    unsigned version = start[MAGIC_SIZE];
    uint32_t length = 0;
    if (version < 1 || version > 3 || !fread(&length, version == 1 ? 2 : 4, 1, file) ||
        length > MAX_HEADER || !fread(header, length, 1, file))
        return false;
    size_t kept = 0;
    for (size_t i = 0; i < length; i++)
        if (header[i] != ' ') header[kept++] = (char)(header[i] == '"' ? '\'' : header[i]);
    header[kept] = '\0';
    return true;
}

static bool check_shape(const char *header, const char *path, size_t rows, size_t columns,
                        hr_error *err) {
    static const char key[] = "'shape':(";
    const char *shape = strstr(header, key);
    if (!shape) return fail(err, "%s has no shape in its header; save it with numpy.save", path);
    shape += strlen(key);
    int length = (int)strcspn(shape, ")");
    if (length && shape[length - 1] == ',') length--;
    char wanted[48];
    if (snprintf(wanted, sizeof wanted, "%zu,%zu", rows, columns) == length &&
        !strncmp(shape, wanted, (size_t)length))
        return true;
    return fail(err,
                "%s has the shape [%.*s], not [%s]; give logits of the same ids and vocabulary",
                path, length < 40 ? length : 40, shape, wanted);
}

static bool fail_cut(const hr_npy *npy, hr_error *err) {
    return fail(err, "%s is cut short; write it again", npy->path);
}

bool hr_npy_open(hr_npy *npy, const char *path, size_t rows, size_t columns, hr_error *err) {
    *npy = (hr_npy){.path = hr_cli_need(strdup(path)), .columns = columns};
    npy->file = fopen(path, "rbe");
    if (!npy->file) return fail_errno(err, "open", path);
    char header[MAX_HEADER + 1];
    if (!read_header(npy->file, header))
        return fail(err, "%s is not a .npy file; write one with --logits-out or numpy.save", path);
    if (!strstr(header, "'descr':'<f4'"))
        return fail(err, "%s does not hold float32; convert it with astype('<f4')", path);
    if (!strstr(header, "'fortran_order':False"))
        return fail(err, "%s is stored by column; convert it with numpy.ascontiguousarray", path);
    if (!check_shape(header, path, rows, columns, err)) return false;
    struct stat status;
    if (fstat(fileno(npy->file), &status) == 0 && S_ISREG(status.st_mode) &&
        (uint64_t)(status.st_size - ftello(npy->file)) < rows * columns * sizeof(float))
        return fail_cut(npy, err);
    return true;
}

bool hr_npy_create_shaped(hr_npy *npy, const char *path, const char *type, const char *shape,
                          size_t columns, hr_error *err) {
    *npy = (hr_npy){.path = hr_cli_need(strdup(path)), .columns = columns};
    struct stat status;
    bool special = stat(path, &status) == 0 && !S_ISREG(status.st_mode); /* a pipe or a device */
    if (!special) npy->unfinished = hr_cli_format("%s.%ld.part", path, (long)getpid());
    hr_terminal_remove_on_signal(npy->unfinished);
    npy->file = special ? fopen(path, "wbe") : fopen(npy->unfinished, "wbxe");
    if (!npy->file) return fail_errno(err, "create", path);
    char header[WRITTEN_HEADER];
    snprintf(header, sizeof header, "{'descr': '%s', 'fortran_order': False, 'shape': (%s), }",
             type, shape);
    if (fprintf(npy->file, MAGIC "%c%c%c%c%-*s\n", 1, 0, WRITTEN_HEADER, 0, WRITTEN_HEADER - 1,
                header) < 0)
        return fail_errno(err, "write", path);
    return true;
}

bool hr_npy_create(hr_npy *npy, const char *path, size_t rows, size_t columns, hr_error *err) {
    char shape[48];
    snprintf(shape, sizeof shape, "%zu, %zu", rows, columns);
    return hr_npy_create_shaped(npy, path, "<f4", shape, columns, err);
}

bool hr_npy_seek(hr_npy *npy, size_t row, hr_error *err) {
    off_t at = (off_t)(MAGIC_SIZE + 4 + WRITTEN_HEADER + row * npy->columns * sizeof(float));
    return ftello(npy->file) == at || fseeko(npy->file, at, SEEK_SET) == 0 ||
           fail_errno(err, "write", npy->path);
}

bool hr_npy_create_scratch(hr_npy *npy, size_t columns, hr_error *err) {
    const char *folder = hr_cli_variable("TMPDIR");
    if (!folder) folder = "/var/tmp"; /* /tmp is often memory */
    *npy = (hr_npy){.path = hr_cli_format("a temporary file in %s (TMPDIR)", folder),
                    .columns = columns};
    char *name = hr_cli_format("%s/headrace-XXXXXX", folder);
    int descriptor = mkstemp(name);
    bool ok = (descriptor >= 0 && unlink(name) == 0) || fail_errno(err, "create", npy->path);
    free(name);
    if (ok) npy->file = hr_cli_need(fdopen(descriptor, "w+b"));
    return ok;
}

bool hr_npy_rewind(hr_npy *npy, hr_error *err) {
    return fseeko(npy->file, 0, SEEK_SET) == 0 || fail_errno(err, "write", npy->path);
}

bool hr_npy_read(hr_npy *npy, float *row, hr_error *err) {
    if (fread(row, sizeof *row, npy->columns, npy->file) == npy->columns) return true;
    return ferror(npy->file) ? fail_errno(err, "read", npy->path) : fail_cut(npy, err);
}

bool hr_npy_write(hr_npy *npy, const void *row, hr_error *err) {
    return fwrite(row, sizeof(float), npy->columns, npy->file) == npy->columns ||
           fail_errno(err, "write", npy->path);
}

bool hr_npy_finish(hr_npy *npy, hr_error *err) {
    if (fflush(npy->file) != 0 || (npy->unfinished && (fsync(fileno(npy->file)) != 0 ||
                                                       rename(npy->unfinished, npy->path) != 0)))
        return fail_errno(err, "write", npy->path);
    return true;
}

void hr_npy_close(hr_npy *npy) {
    if (npy->file) fclose(npy->file);
    if (npy->unfinished) {
        unlink(npy->unfinished);
        hr_terminal_forget_file(npy->unfinished);
    }
    free(npy->unfinished);
    free(npy->path);
    *npy = (hr_npy){0};
}
