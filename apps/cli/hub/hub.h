/* Models from the Hugging Face hub, kept in the cache that huggingface_hub uses. */
#ifndef HR_CLI_HUB_H
#define HR_CLI_HUB_H

#include "cli.h"

/* Brings ORG/REPO[:FILE] up to date in the cache. Returns the model's path, to be freed. */
char *hr_hub_pull(const char *name, const hr_settings *settings, hr_error *err);

/* The path that MODEL stands for, to be freed. hf:ORG/REPO[:FILE] is pulled unless it is cached. */
char *hr_hub_locate(const char *model, const hr_settings *settings, hr_error *err);

#endif
