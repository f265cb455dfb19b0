#include "dump.h"

#include "npy.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>

enum { PARTS = 6 };

struct hr_dump {
    const char *folder;
    size_t layers, tokens;
    hr_watch *watch;
    hr_error *stopped;
    hr_npy files[PARTS];
    size_t seen[]; /* tokens, by layer */
};

typedef struct part {
    const char *name, *type;
    const void *values;
    size_t count;
} part;

static bool write_part(const hr_dump *dump, hr_npy *file, part p, size_t row) {
    if (!file->file) {
        char *path = hr_cli_format("%s/%s.npy", dump->folder, p.name);
        char *shape = hr_cli_format("%zu, %zu, %zu", dump->layers, dump->tokens, p.count);
        bool ok = hr_npy_create_shaped(file, path, p.type, shape, p.count, dump->stopped);
        free(shape);
        free(path);
        if (!ok) return false;
    }
    return hr_npy_seek(file, row, dump->stopped) && hr_npy_write(file, p.values, dump->stopped);
}

static bool write_view(void *user, const hr_layer_view *view) {
    hr_dump *dump = user;
    const part parts[PARTS] = {
        {"input", "<f4", view->input, view->width},
        {"experts", "<u4", view->experts, view->routes},
        {"weights", "<f4", view->weights, view->routes},
        {"output", "<f4", view->output, view->width},
        {"shared_hidden", "<f4", view->shared_hidden, view->shared_width},
        {"shared_gate", "<f4", &view->shared_gate, view->shared_width > 0},
    };
    size_t row = view->layer * dump->tokens + dump->seen[view->layer]++;
    for (size_t i = 0; i < PARTS; i++)
        if (parts[i].count && !write_part(dump, &dump->files[i], parts[i], row)) return false;
    return true;
}

hr_dump *hr_dump_start(const char *folder, const hr_engine *engine, size_t tokens,
                       hr_error *stopped, hr_error *err) {
    hr_dump *dump = hr_cli_alloc(1, sizeof *dump + engine->info.layers * sizeof *dump->seen);
    *dump = (hr_dump){folder, engine->info.layers, tokens, .stopped = stopped};
    if ((dump->watch = hr_watch_start(engine->model, write_view, dump, err)) &&
        (mkdir(folder, 0777) == 0 || errno == EEXIST || fail_errno(err, "create", folder)))
        return dump;
    hr_dump_close(dump);
    return NULL;
}

bool hr_dump_finish(hr_dump *dump, hr_error *err) {
    for (size_t i = 0; i < PARTS; i++)
        if (dump->files[i].file && !hr_npy_finish(&dump->files[i], err)) return false;
    return true;
}

void hr_dump_close(hr_dump *dump) {
    if (!dump) return;
    hr_watch_stop(dump->watch);
    for (size_t i = 0; i < PARTS; i++)
        hr_npy_close(&dump->files[i]);
    free(dump);
}
