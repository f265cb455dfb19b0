/* The pictures and clips of a prompt, in their order there. */
#ifndef HR_CLI_ATTACHMENTS_H
#define HR_CLI_ATTACHMENTS_H

#include "engine.h"

typedef struct hr_attachments {
    hr_media *items[HR_MEDIA_MAX_ITEMS];
    uint64_t sizes[HR_MEDIA_MAX_ITEMS]; /* of their files */
    size_t count;
} hr_attachments;

/* What to reserve of the budget for holding the files of --image and --audio. */
uint64_t hr_attachments_need(const hr_settings *settings);

/* Adds a file, unless all of them together would then have more than `room` bytes. */
bool hr_attachments_add(hr_attachments *all, const hr_model *model, const hr_settings *settings,
                        hr_media_file file, uint64_t room, hr_error *err);

/* Adds those of --image and --audio. */
bool hr_attachments_add_given(hr_attachments *all, const hr_model *model,
                              const hr_settings *settings, hr_error *err);

/* Closes those from `first` up to `end`, and moves the later ones down. */
void hr_attachments_remove(hr_attachments *all, size_t first, size_t end);

/* For a prompt that no template made: gives it a placeholder for each item, after its first `at`
 * tokens. Replaces *tokens, which is released with hr_free. */
bool hr_attachments_mark(const hr_attachments *all, const hr_tokenizer *tokenizer, size_t at,
                         hr_token **tokens, size_t *count, hr_error *err);

/* Turns the placeholders into the items' tokens, and replaces *tokens likewise. */
bool hr_attachments_place(const hr_attachments *all, const hr_model *model, hr_token **tokens,
                          size_t *count, hr_error *err);

#endif
