/* libevent 2.1 counts no connections, times only silence, stops reading (and so misses a hang-up)
 * while an answer is due, buffers without end once one has begun, and refuses in HTML. So each
 * connection is adopted here, and its buffers are watched. */
#include "http.h"

#include <errno.h>
#include <event2/bufferevent.h>
#include <event2/http.h>
#include <event2/listener.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

enum { MAX_CONNECTIONS = 512, MAX_HEADER_BYTES = 32 << 10, BACKLOG = 128 };

struct hr_client {
    TAILQ_ENTRY(hr_client) link;
    hr_http *http;
    struct bufferevent *socket;
    struct evhttp_connection *connection; /* NULL until adopted */
    struct evhttp_request *request;       /* while its answer is due */
    struct event *alarm;                  /* the deadline, and work that must wait for the loop */
    size_t received;                      /* since the last answer */
    int refusal;                          /* the status that the alarm is to send */
    bool answering, refused;
    void (*left)(void *user);
    void *user;
};

struct hr_http {
    struct evhttp *server;
    struct evhttp_bound_socket *listener;
    TAILQ_HEAD(, hr_client) clients; /* the one that has waited longest comes first */
    size_t count, received, max_body, max_media;
    struct timeval patience;
    hr_http_handler *handle;
    void *user;
    char url[NI_MAXHOST + NI_MAXSERV + 16];
    bool loopback;
};

/* ---- Connections --------------------------------------------------------------------------- */

static void forget_received(hr_client *client) {
    client->http->received -= client->received;
    client->received = 0;
}

static void free_client(hr_client *client) {
    forget_received(client);
    TAILQ_REMOVE(&client->http->clients, client, link);
    client->http->count--;
    event_free(client->alarm);
    free(client);
}

static void refuse_soon(hr_client *client, int status) {
    if (client->refusal) return;
    client->refusal = status;
    forget_received(client);
    event_active(client->alarm, EV_TIMEOUT, 0); /* runs before the socket is next written */
}

static void on_input(struct evbuffer *input, const struct evbuffer_cb_info *change, void *user) {
    (void)input;
    hr_client *client = user;
    hr_http *http = client->http;
    if (!change->n_added || client->refusal) return;
    if (!client->received && !client->answering) event_add(client->alarm, &http->patience);
    client->received += change->n_added;
    http->received += change->n_added;
    if (client->received > 2 * (http->max_body + http->max_media) + MAX_HEADER_BYTES)
        refuse_soon(client, 413);
    else if (client->received > MAX_HEADER_BYTES &&
             http->received >
                 HR_BODIES_AT_ONCE * http->max_body + HR_MEDIA_AT_ONCE * http->max_media)
        refuse_soon(client, 429);
}

/* What libevent writes of its own accord is "100 Continue", or a refusal to put in our words. */
static void on_output(struct evbuffer *output, const struct evbuffer_cb_info *change, void *user) {
    hr_client *client = user;
    struct evbuffer_iovec line;
    if (!change->n_added || client->answering || evbuffer_peek(output, -1, NULL, &line, 1) < 1)
        return;
    const char *space = memchr(line.iov_base, ' ', line.iov_len);
    if (space && space[1] != '1') refuse_soon(client, strncmp(space, " 413", 4) ? 400 : 413);
}

static void on_close(struct evhttp_connection *connection, void *user) {
    (void)connection;
    hr_client *client = user;
    evbuffer_remove_cb(bufferevent_get_input(client->socket), on_input, client);
    evbuffer_remove_cb(bufferevent_get_output(client->socket), on_output, client);
    /* After a hang-up, libevent leaves an unanswered request to us. */
    if (client->request && !evhttp_request_get_connection(client->request))
        evhttp_request_free(client->request);
    if (client->request && client->left) client->left(client->user);
    free_client(client);
}

static void discard(struct bufferevent *socket, void *user) {
    (void)user;
    evbuffer_drain(bufferevent_get_input(socket), SIZE_MAX);
}

static void hang_up(struct bufferevent *socket, short what, void *user) {
    (void)socket, (void)what;
    evhttp_connection_free(((hr_client *)user)->connection);
}

/* Takes the socket from libevent. The route is not known, so the error has both APIs' shapes. The
 * rest of the request is read and dropped: closing now would reset the client before it reads. */
static void refuse(hr_client *client) {
    const char *type = "invalid_request_error";
    char message[96] = "the request is not HTTP/1.1, or its headers pass 32 KiB", body[256];
    if (client->refusal == 408) snprintf(message, sizeof message, "the request came too slowly");
    if (client->refusal == 413) {
        type = "request_too_large";
        snprintf(message, sizeof message, "the body is larger than %s; raise --max-body%s",
                 hr_cli_size((double)(client->http->max_body + client->http->max_media)).text,
                 client->http->max_media ? " or --max-media" : "");
    } else if (client->refusal == 429) {
        type = "rate_limit_error";
        snprintf(message, sizeof message, "too many large requests are under way; try again");
    }
    int length = snprintf(body, sizeof body,
                          "{\"type\":\"error\",\"error\":{\"type\":\"%s\",\"message\":\"%s\","
                          "\"param\":null,\"code\":null}}",
                          type, message);
    struct evbuffer *output = bufferevent_get_output(client->socket);
    evbuffer_unfreeze(output, 1);
    evbuffer_drain(output, SIZE_MAX);
    evbuffer_add_printf(output,
                        "HTTP/1.1 %d Refused\r\nContent-Type: application/json\r\n"
                        "Content-Length: %d\r\nConnection: close\r\n\r\n%s",
                        client->refusal, length, body);
    discard(client->socket, NULL);
    bufferevent_setcb(client->socket, discard, NULL, hang_up, client);
    bufferevent_enable(client->socket, EV_READ | EV_WRITE);
    client->refused = true;
    event_add(client->alarm, &client->http->patience);
}

/* libevent tells of a new connection only by making it the argument of the socket's callbacks. */
static void adopt(hr_client *client) {
    void *connection;
    bufferevent_getcb(client->socket, NULL, NULL, NULL, &connection);
    bufferevent_decref(client->socket);
    if (!connection) {
        free_client(client);
        return;
    }
    client->connection = connection;
    evhttp_connection_set_closecb(connection, on_close, client);
    evbuffer_add_cb(bufferevent_get_input(client->socket), on_input, client);
    evbuffer_add_cb(bufferevent_get_output(client->socket), on_output, client);
    bufferevent_set_timeouts(client->socket, NULL, &client->http->patience);
    setsockopt(bufferevent_getfd(client->socket), IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    event_add(client->alarm, &client->http->patience);

    if (client->http->count <= MAX_CONNECTIONS) return;
    hr_client *idlest = TAILQ_FIRST(&client->http->clients);
    while (idlest->answering || !idlest->connection) /* ends at the new one, if not before */
        idlest = TAILQ_NEXT(idlest, link);
    evhttp_connection_free(idlest->connection);
}

static void on_alarm(evutil_socket_t unused, short what, void *user) {
    (void)unused, (void)what;
    hr_client *client = user;
    if (!client->connection) {
        adopt(client);
    } else if (client->answering || client->refused || (!client->refusal && !client->received)) {
        evhttp_connection_free(client->connection);
    } else {
        if (!client->refusal) client->refusal = 408;
        refuse(client);
    }
}

static struct bufferevent *on_accept(struct event_base *base, void *user) {
    hr_client *client = hr_cli_alloc(1, sizeof *client);
    client->http = user;
    client->socket = hr_cli_need(bufferevent_socket_new(base, -1, 0));
    client->alarm = hr_cli_need(evtimer_new(base, on_alarm, client));
    bufferevent_incref(client->socket);
    TAILQ_INSERT_TAIL(&client->http->clients, client, link);
    client->http->count++;
    event_active(client->alarm, EV_TIMEOUT, 0);
    return client->socket;
}

static void on_answered(struct evhttp_request *request, void *user) {
    (void)request;
    hr_client *client = user;
    client->answering = false;
    forget_received(client);
    TAILQ_REMOVE(&client->http->clients, client, link);
    TAILQ_INSERT_TAIL(&client->http->clients, client, link);
    event_add(client->alarm, &client->http->patience);
}

static void on_request(struct evhttp_request *request, void *user) {
    hr_http *http = user;
    hr_client *client = TAILQ_FIRST(&http->clients);
    while (client->connection != evhttp_request_get_connection(request))
        client = TAILQ_NEXT(client, link);
    if (client->refusal) return;
    client->request = request;
    client->answering = true;
    client->left = NULL;
    event_del(client->alarm);
    evhttp_request_set_on_complete_cb(request, on_answered, client);

    bufferevent_data_cb written;
    bufferevent_event_cb failed;
    bufferevent_getcb(client->socket, NULL, &written, &failed, NULL);
    bufferevent_setcb(client->socket, NULL, written, failed, client->connection);
    bufferevent_enable(client->socket, EV_READ);
    http->handle(http->user, client);
}

/* ---- Requests and answers ------------------------------------------------------------------ */

hr_method hr_client_method(const hr_client *client) {
    switch (evhttp_request_get_command(client->request)) {
    case EVHTTP_REQ_GET:
    case EVHTTP_REQ_HEAD: return HR_GET;
    case EVHTTP_REQ_POST: return HR_POST;
    case EVHTTP_REQ_OPTIONS: return HR_OPTIONS;
    default: return HR_OTHER_METHOD;
    }
}

const char *hr_client_path(const hr_client *client) {
    const struct evhttp_uri *uri = evhttp_request_get_evhttp_uri(client->request);
    const char *path = uri ? evhttp_uri_get_path(uri) : NULL;
    return path ? path : "";
}

const char *hr_client_header(const hr_client *client, const char *name) {
    return evhttp_find_header(evhttp_request_get_input_headers(client->request), name);
}

struct evbuffer *hr_client_body(const hr_client *client) {
    return evhttp_request_get_input_buffer(client->request);
}

void hr_client_add_header(hr_client *client, const char *name, const char *value) {
    evhttp_add_header(evhttp_request_get_output_headers(client->request), name, value);
}

static void describe_body(hr_client *client, const char *type) {
    hr_client_add_header(client, "Content-Type", type);
    hr_client_add_header(client, "X-Content-Type-Options", "nosniff");
    hr_client_add_header(client, "Cache-Control", "no-store");
}

void hr_client_send(hr_client *client, int status, const char *type, const void *bytes,
                    size_t length) {
    struct evhttp_request *request = client->request;
    describe_body(client, type);
    enum evhttp_cmd_type method = evhttp_request_get_command(request);
    if (method == EVHTTP_REQ_CONNECT) hr_client_add_header(client, "Connection", "close");
    if (method != EVHTTP_REQ_HEAD)
        evbuffer_add(evhttp_request_get_output_buffer(request), bytes, length);
    client->request = NULL;
    evhttp_send_reply(request, status, NULL, NULL);
}

void hr_client_start(hr_client *client, const char *type) {
    describe_body(client, type);
    hr_client_add_header(client, "X-Accel-Buffering", "no"); /* for nginx */
    evhttp_send_reply_start(client->request, 200, NULL);
}

void hr_client_write(hr_client *client, struct evbuffer *bytes) {
    if (evbuffer_get_length(bufferevent_get_output(client->socket)) > client->http->max_body)
        refuse_soon(client, 408);
    evhttp_send_reply_chunk(client->request, bytes);
}

void hr_client_end(hr_client *client) {
    struct evhttp_request *request = client->request;
    client->request = NULL;
    evhttp_send_reply_end(request);
}

void hr_client_watch(hr_client *client, void (*left)(void *user), void *user) {
    client->left = left;
    client->user = user;
}

/* ---- Listening ----------------------------------------------------------------------------- */

static void describe_address(hr_http *http) {
    struct sockaddr_storage address = {0};
    socklen_t size = sizeof address;
    char host[NI_MAXHOST] = "", port[NI_MAXSERV] = "";
    getsockname(evhttp_bound_socket_get_fd(http->listener), (struct sockaddr *)&address, &size);
    getnameinfo((struct sockaddr *)&address, size, host, sizeof host, port, sizeof port,
                NI_NUMERICHOST | NI_NUMERICSERV);
    bool six = address.ss_family == AF_INET6;
    snprintf(http->url, sizeof http->url, six ? "http://[%s]:%s" : "http://%s:%s", host, port);
    http->loopback = six ? !strcmp(host, "::1") : !strncmp(host, "127.", 4);
}

static struct evconnlistener *bind_socket(struct event_base *base, const hr_server_options *options,
                                          hr_error *err) {
    char port[16];
    snprintf(port, sizeof port, "%u", options->port);
    struct addrinfo wanted = {.ai_socktype = SOCK_STREAM}, *found;
    int failure = getaddrinfo(options->host, port, &wanted, &found);
    if (failure) {
        hr_cli_set_error(err, HR_ERROR_IO, "cannot listen on '%s': %s; check --host", options->host,
                         gai_strerror(failure));
        return NULL;
    }
    struct evconnlistener *listener = NULL;
    for (const struct addrinfo *at = found; at && !listener; at = at->ai_next)
        listener = evconnlistener_new_bind(
            base, NULL, NULL, LEV_OPT_CLOSE_ON_FREE | LEV_OPT_CLOSE_ON_EXEC | LEV_OPT_REUSEABLE,
            BACKLOG, at->ai_addr, (int)at->ai_addrlen);
    if (!listener)
        hr_cli_set_error(err, HR_ERROR_IO, "cannot listen on %s port %s: %s; try another %s",
                         options->host, port, strerror(errno),
                         errno == EADDRNOTAVAIL ? "--host" : "--port");
    freeaddrinfo(found);
    return listener;
}

hr_http *hr_http_listen(struct event_base *base, const hr_server_options *options,
                        hr_http_handler *handle, void *user, hr_error *err) {
    struct evconnlistener *listener = bind_socket(base, options, err);
    if (!listener) return NULL;
    hr_http *http = hr_cli_alloc(1, sizeof *http);
    *http = (hr_http){.server = hr_cli_need(evhttp_new(base)),
                      .max_body = options->max_body,
                      .patience = {.tv_sec = options->timeout},
                      .handle = handle,
                      .user = user};
    TAILQ_INIT(&http->clients);
    evhttp_set_allowed_methods(http->server, UINT16_MAX); /* or an unknown one gets a 501 */
    evhttp_set_max_headers_size(http->server, MAX_HEADER_BYTES);
    evhttp_set_max_body_size(http->server, (ev_ssize_t)options->max_body);
    evhttp_set_bevcb(http->server, on_accept, http);
    evhttp_set_gencb(http->server, on_request, http);
    http->listener = hr_cli_need(evhttp_bind_listener(http->server, listener));
    describe_address(http);
    return http;
}

void hr_http_allow_media(hr_http *http, size_t bytes) {
    http->max_media = bytes;
    evhttp_set_max_body_size(http->server, (ev_ssize_t)(http->max_body + bytes));
}

void hr_http_stop_listening(hr_http *http) {
    if (http->listener) evhttp_del_accept_socket(http->server, http->listener);
    http->listener = NULL;
}

void hr_http_free(hr_http *http) {
    if (!http) return;
    evhttp_free(http->server);
    for (hr_client *client = TAILQ_FIRST(&http->clients), *next; client; client = next) {
        next = TAILQ_NEXT(client, link);
        adopt(client); /* accepted a moment ago; it has no connection now, and so is freed */
    }
    free(http);
}

const char *hr_http_url(const hr_http *http) {
    return http->url;
}

bool hr_http_is_loopback(const hr_http *http) {
    return http->loopback;
}

bool hr_http_is_answering(const hr_http *http) {
    const hr_client *client;
    TAILQ_FOREACH(client, &http->clients, link) {
        if (client->answering) return true;
    }
    return false;
}
