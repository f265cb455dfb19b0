#include "history.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { ENTRIES = 1000, LONGEST_ENTRY = 4096, LARGEST_FILE = 4 * ENTRIES * LONGEST_ENTRY + 4096 };

char *hr_history_path(void) {
    const char *state = hr_cli_variable("XDG_STATE_HOME"), *home = hr_cli_variable("HOME");
    if (state && *state == '/') return hr_cli_format("%s/headrace/history", state);
    return home ? hr_cli_format("%s/.local/state/headrace/history", home) : NULL;
}

History *hr_history_load(const char *path) {
    History *entries = hr_cli_need(history_init());
    HistEvent event;
    history(entries, &event, H_SETSIZE, ENTRIES);
    history(entries, &event, H_SETUNIQUE, 1);
    struct stat status;
    if (path && !stat(path, &status) && S_ISREG(status.st_mode) && status.st_size <= LARGEST_FILE)
        history(entries, &event, H_LOAD, path);
    return entries;
}

static void make_folders(const char *path) {
    char *folder = hr_cli_need(strdup(path));
    for (char *slash = folder; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(folder, 0700); /* the write says so if this fails */
    }
    free(folder);
}

static bool write_entries(FILE *stream, void *entries) {
    HistEvent event;
    return history(entries, &event, H_SAVE_FP, stream) >= 0;
}

bool hr_history_append(const char *path, const char *line, hr_error *err) {
    if (strlen(line) > LONGEST_ENTRY) return true; /* a pasted document, which nobody recalls */
    History *entries = hr_history_load(path);
    HistEvent event;
    history(entries, &event, H_ENTER, line);
    make_folders(path);
    bool ok = hr_cli_replace_file(path, write_entries, entries, err);
    history_end(entries);
    return ok;
}
