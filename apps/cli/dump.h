/* eval --dump: what each token meets in each layer of experts, as .npy files in a folder. */
#ifndef HR_CLI_DUMP_H
#define HR_CLI_DUMP_H

#include "engine.h"

typedef struct hr_dump hr_dump;

/* Watches the engine's next `tokens` tokens. If it stops their pass, *stopped says why. */
hr_dump *hr_dump_start(const char *folder, const hr_engine *engine, size_t tokens,
                       hr_error *stopped, hr_error *err);

/* Gives the files their names. Closing without this removes them. Close before the engine. */
bool hr_dump_finish(hr_dump *dump, hr_error *err);
void hr_dump_close(hr_dump *dump);

#endif
