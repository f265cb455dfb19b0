#include "attachments.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

uint64_t hr_attachments_need(const hr_settings *settings) {
    uint64_t total = 0, largest = 0;
    for (size_t i = 0; i < settings->media.count; i++) {
        struct stat status;
        if (stat(settings->media.list[i].path, &status)) continue;
        uint64_t size =
            S_ISREG(status.st_mode) ? (uint64_t)status.st_size : hr_cli_media_room(settings);
        if (size > HR_MEDIA_MAX_BYTES) continue; /* it will be refused unread */
        total += size;
        if (size > largest) largest = size;
    }
    return total + largest; /* each is there twice while it is opened */
}

static bool refuse_size(const char *path, uint64_t room, hr_error *err) {
    if (room >= HR_MEDIA_MAX_BYTES)
        return fail(err, "%s is over the limit of %d MiB; compress it", path,
                    HR_MEDIA_MAX_BYTES >> 20);
    return fail(err, "%s is over the %s that are left for pictures and sound; raise --max-media",
                path, hr_cli_size((double)room).text);
}

/* `bytes` has room for one more than `room`. */
static bool read_file(const char *path, uint64_t room, void *bytes, size_t *size, hr_error *err) {
    FILE *file = fopen(path, "rbe");
    if (!file) return fail_errno(err, "open", path);
    struct stat status;
    bool small = fstat(fileno(file), &status) || (uint64_t)status.st_size <= room;
    *size = small ? fread(bytes, 1, room + 1, file) : SIZE_MAX;
    bool ok = !ferror(file) || fail_errno(err, "read", path);
    fclose(file);
    return ok && (*size <= room || refuse_size(path, room, err));
}

static bool add(hr_attachments *all, const hr_model *model, const hr_settings *settings,
                hr_media_file file, uint64_t room, hr_error *err) {
    if (all->count == COUNT(all->items))
        return fail(err, "a conversation takes at most %d pictures and clips", HR_MEDIA_MAX_ITEMS);
    if (room > HR_MEDIA_MAX_BYTES) room = HR_MEDIA_MAX_BYTES;
    /* Unlike the heap, a mapping costs what is touched, and nothing once it is gone. */
    void *bytes = mmap(NULL, room + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    hr_cli_need(bytes == MAP_FAILED ? NULL : bytes);
    hr_media_options options = {sizeof options, file.path, file.kind, settings->image_tokens};
    size_t size;
    hr_media *item = read_file(file.path, room, bytes, &size, err)
                         ? hr_media_open(model, bytes, size, &options, err)
                         : NULL;
    munmap(bytes, room + 1);
    if (!item) return false;
    all->sizes[all->count] = size;
    all->items[all->count++] = item;
    return true;
}

bool hr_attachments_add(hr_attachments *all, const hr_model *model, const hr_settings *settings,
                        hr_media_file file, uint64_t room, hr_error *err) {
    for (size_t i = 0; i < all->count; i++)
        room -= all->sizes[i] < room ? all->sizes[i] : room;
    return add(all, model, settings, file, room, err);
}

bool hr_attachments_add_given(hr_attachments *all, const hr_model *model,
                              const hr_settings *settings, hr_error *err) {
    for (size_t i = 0; i < settings->media.count; i++) {
        hr_media_file file = settings->media.list[i];
        struct stat status;
        bool piped = !stat(file.path, &status) && !S_ISREG(status.st_mode);
        if (!add(all, model, settings, file, piped ? hr_cli_media_room(settings) : UINT64_MAX, err))
            return false;
    }
    return true;
}

void hr_attachments_remove(hr_attachments *all, size_t first, size_t end) {
    for (size_t i = first; i < end; i++)
        hr_media_close(all->items[i]);
    for (size_t i = end; i < all->count; i++) {
        all->items[first + i - end] = all->items[i];
        all->sizes[first + i - end] = all->sizes[i];
    }
    all->count -= end - first;
}

static bool find_placeholder(const hr_media *item, const hr_tokenizer *tokenizer, hr_token *token,
                             hr_error *err) {
    hr_media_info info = HR_INIT(hr_media_info);
    hr_media_get_info(item, &info);
    const char *text = info.kind == HR_MEDIA_IMAGE ? "<|image|>" : "<|audio|>";
    hr_token *tokens;
    size_t count;
    if (!hr_encode(tokenizer, text, strlen(text), HR_ENCODE_CONTROL, &tokens, &count, err))
        return false;
    *token = count == 1 ? *tokens : HR_NO_TOKEN;
    hr_free(tokens);
    return count == 1 || fail(err, "the model's tokenizer lacks the token %s", text);
}

bool hr_attachments_mark(const hr_attachments *all, const hr_tokenizer *tokenizer, size_t at,
                         hr_token **tokens, size_t *count, hr_error *err) {
    hr_token *marked = hr_cli_alloc(*count + all->count, sizeof *marked);
    for (size_t i = 0; i < *count; i++)
        marked[i < at ? i : i + all->count] = (*tokens)[i];
    hr_free(*tokens);
    *tokens = marked;
    *count += all->count;
    for (size_t i = 0; i < all->count; i++)
        if (!find_placeholder(all->items[i], tokenizer, &marked[at + i], err)) return false;
    return true;
}

bool hr_attachments_place(const hr_attachments *all, const hr_model *model, hr_token **tokens,
                          size_t *count, hr_error *err) {
    if (!all->count) return true;
    hr_prompt prompt = {.size = sizeof prompt, .tokens = *tokens, .count = *count};
    hr_token *placed = hr_prompt_place_media(model, &prompt, all->items, all->count, err);
    if (!placed) return false;
    hr_free(*tokens);
    *tokens = placed;
    *count = prompt.count;
    return true;
}
