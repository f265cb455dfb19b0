/* HTTP on libevent's server, with the limits that it lacks. Only the event loop's thread calls. */
#ifndef HR_SERVER_HTTP_H
#define HR_SERVER_HTTP_H

#include "server.h"

#include <event2/buffer.h>
#include <event2/event.h>

typedef struct hr_http hr_http;
typedef struct hr_client hr_client; /* a connection, from a whole request to its answer's end */

/* Must answer, at once or later: with hr_client_send, or from hr_client_start to hr_client_end. */
typedef void hr_http_handler(void *user, hr_client *client);

hr_http *hr_http_listen(struct event_base *base, const hr_server_options *options,
                        hr_http_handler *handle, void *user, hr_error *err);

/* Lets a body be so much larger than the options say. */
void hr_http_allow_media(hr_http *http, size_t bytes);
void hr_http_stop_listening(hr_http *http);
void hr_http_free(hr_http *http);

const char *hr_http_url(const hr_http *http);
bool hr_http_is_loopback(const hr_http *http);
bool hr_http_is_answering(const hr_http *http);

typedef enum hr_method { HR_GET, HR_POST, HR_OPTIONS, HR_OTHER_METHOD } hr_method;

hr_method hr_client_method(const hr_client *client); /* HEAD counts as GET */
const char *hr_client_path(const hr_client *client);
const char *hr_client_header(const hr_client *client, const char *name); /* or NULL */
struct evbuffer *hr_client_body(const hr_client *client);

void hr_client_add_header(hr_client *client, const char *name, const char *value);
void hr_client_send(hr_client *client, int status, const char *type, const void *bytes,
                    size_t length);

void hr_client_start(hr_client *client, const char *type);
void hr_client_write(hr_client *client, struct evbuffer *bytes);
void hr_client_end(hr_client *client);

/* `left` is called, from the event loop alone, if the client goes before its answer has ended. */
void hr_client_watch(hr_client *client, void (*left)(void *user), void *user);

#endif
