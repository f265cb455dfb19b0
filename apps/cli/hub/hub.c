#include "hub/hub.h"

#include "hub/repo.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#define PREFIX "hf:"

enum { MAX_PART = 96 };

/* The hub's rule. It forbids "--", which is why the cache may use that for the slash. */
static bool is_repo_name(const char *name) {
    const char *slash = strchr(name, '/');
    if (!slash || slash - name > MAX_PART || strlen(slash + 1) > MAX_PART) return false;
    for (const char *at = name; *at; at++)
        if (at != slash && !isalnum((unsigned char)*at) && !strchr("-_.", *at)) return false;
    return hr_repo_is_safe_path(name) && !strstr(name, "--") && !strstr(name, "..");
}

/* Splits [hf:]ORG/REPO[:FILE]. */
static bool open_repo(hr_repo *repo, const char *name, const char **choice, hr_error *err) {
    if (!strncmp(name, PREFIX, strlen(PREFIX))) name += strlen(PREFIX);
    size_t length = strcspn(name, ":");
    repo->name = hr_cli_need(strndup(name, length));
    *choice = name[length] ? name + length + 1 : NULL;
    if (!is_repo_name(repo->name) || (*choice && !hr_repo_is_safe_path(*choice)))
        return fail_usage(err, "'%s' is not a model's name; write ORG/REPO or ORG/REPO:FILE", name);
    if (!hr_repo_is_safe_path(repo->revision))
        return fail_usage(err, "--revision takes a branch, tag or commit, not '%s'",
                          repo->revision);
    return hr_repo_find_cache(repo, err);
}

static void close_repo(hr_repo *repo) {
    hr_http_close(&repo->http);
    json_decref(repo->files);
    free(repo->endpoint);
    free(repo->cache);
    free(repo->folder);
    free(repo->name);
}

static bool is_offline(void) {
    static const char *const yes[] = {"1", "on", "yes", "true"};
    const char *value = hr_cli_variable("HF_HUB_OFFLINE");
    for (size_t i = 0; value && i < COUNT(yes); i++)
        if (!strcasecmp(value, yes[i])) return true;
    return false;
}

static bool go_online(hr_repo *repo, hr_error *err) {
    json_decref(repo->files);
    repo->files = NULL;
    repo->commit[0] = '\0';
    repo->online = true;
    const char *endpoint = hr_cli_variable("HF_ENDPOINT");
    repo->endpoint = hr_cli_need(strdup(endpoint ? endpoint : "https://huggingface.co"));
    for (size_t end = strlen(repo->endpoint); end && repo->endpoint[end - 1] == '/'; end--)
        repo->endpoint[end - 1] = '\0';
    char *token;
    bool ok =
        hr_repo_read_token(&token, err) && hr_http_open(&repo->http, repo->endpoint, token, err);
    free(token);
    return ok && hr_repo_list_remote(repo, err);
}

static char *from_cache(hr_repo *repo, const char *choice, hr_error *err) {
    return hr_repo_list_cached(repo, err) ? hr_repo_obtain_model(repo, choice, err) : NULL;
}

/* The revision moves last, so that a broken update leaves the old snapshot in use. */
static char *from_hub(hr_repo *repo, const char *choice, hr_error *err) {
    char *path = go_online(repo, err) ? hr_repo_obtain_model(repo, choice, err) : NULL;
    if (path && hr_repo_save_revision(repo, err)) return path;
    free(path);
    return NULL;
}

static char *find(const char *name, const hr_settings *settings, bool cache_first, hr_error *err) {
    hr_repo repo = {.revision = settings->revision, .without_mmproj = settings->options.mmproj};
    const char *choice;
    char *path = NULL;
    if (open_repo(&repo, name, &choice, err)) {
        bool offline = is_offline();
        if (cache_first || offline) path = from_cache(&repo, choice, err);
        if (!path && !offline) path = from_hub(&repo, choice, err);
        if (!path && offline && err->status == HR_ERROR_IO)
            hr_cli_set_error(err, HR_ERROR_IO, "%s; unset HF_HUB_OFFLINE to download it",
                             err->message);
    }
    close_repo(&repo);
    return path;
}

char *hr_hub_pull(const char *name, const hr_settings *settings, hr_error *err) {
    return find(name, settings, false, err);
}

char *hr_hub_locate(const char *model, const hr_settings *settings, hr_error *err) {
    if (strncmp(model, PREFIX, strlen(PREFIX)) != 0) return hr_cli_need(strdup(model));
    return find(model, settings, true, err);
}
