/* The HTTP server. One thread reads requests and writes answers, and another runs the model:
 *
 *   http -> routes -> a dialect reads -> request -> prepare -> tasks -> scheduler
 *   http <-------- the dialect writes <- answer  <------------ tasks
 */
#ifndef HR_SERVER_H
#define HR_SERVER_H

#include "support.h"

/* The server's share of the memory budget: bodies of the largest size, and replies under way. */
enum {
    HR_BODIES_AT_ONCE = 8,                           /* being received or answered */
    HR_BODIES_RESERVED = 2 * HR_BODIES_AT_ONCE + 32, /* and one being parsed and tokenized */
    HR_MEDIA_AT_ONCE = 2,                            /* likewise, for the room for media */
    HR_MEDIA_RESERVED = 2 * HR_MEDIA_AT_ONCE + 5,
    HR_BYTES_PER_REPLY = 6 << 20, /* a sampler and a grammar, for 262,144 tokens */
};

typedef struct hr_server_options {
    const char *host, *api_key;
    const char *allowed_origins, *allowed_hosts; /* lists with commas, or NULL */
    const char *name;                            /* of the model */
    uint32_t port, parallel, queue;
    uint32_t timeout; /* seconds that a client may take to send, or to go on reading */
    uint64_t max_body;
    uint64_t max_media; /* more for a body's pictures and clips; 0 for a model of text */
    uint32_t image_tokens;
    bool think, no_think; /* for requests that do not say */
    hr_sampling sampling; /* likewise */
    hr_prefix_options cache;
    uint32_t cache_delay; /* most seconds from a reply to the saving of its state */
    bool quiet;
} hr_server_options;

typedef struct hr_server hr_server;

/* Listens at once, so that a port in use is found before any weight is read. The options must
 * last, and be complete by hr_server_run. */
hr_server *hr_server_create(const hr_server_options *options, hr_error *err);
void hr_server_destroy(hr_server *server);

/* The model's progress callback, whose `user` is the server. */
hr_progress_fn hr_server_progress;

/* Loads the model and serves it, until SIGTERM or SIGINT. */
bool hr_server_run(hr_server *server, hr_model *model, hr_error *err);

#endif
