/* The event loop, from the first connection to the last byte after a signal. */
#include "routes.h"

#include "terminal.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static const struct timeval drain_time = {.tv_sec = 20}; /* for replies under way */
static const struct timeval last_words = {.tv_sec = 2};  /* for clients to read them */

struct hr_server {
    const hr_server_options *options;
    struct event_base *base;
    hr_http *http;
    hr_site site;
    int bell[2]; /* a pipe */
    struct event *rung, *terminated, *interrupted, *overdue;
    hr_phase phase;
};

static void abandon_answers(hr_server *server) {
    hr_refusal refusal = {0};
    hr_refuse_as(&refusal, 503, NULL, "the server is shutting down");
    hr_answers_abandon(&server->site.answers, &refusal);
}

static void on_overdue(evutil_socket_t unused, short what, void *user) {
    (void)unused, (void)what;
    abandon_answers(user);
}

static void begin_stopping(hr_server *server) {
    server->site.stopping = true;
    hr_http_stop_listening(server->http);
    hr_scheduler_close(server->site.answers.scheduler);
}

static void on_signal(evutil_socket_t number, short what, void *user) {
    (void)number, (void)what;
    hr_server *server = user;
    if (server->site.stopping) {
        abandon_answers(server);
        return;
    }
    if (!LIST_EMPTY(&server->site.answers.list))
        hr_terminal_note("finishing the replies under way; signal again to cut them short");
    begin_stopping(server);
    event_add(server->overdue, &drain_time);
}

static void on_bell(evutil_socket_t bell, short what, void *user) {
    (void)what;
    hr_server *server = user;
    char rings[256];
    while (read(bell, rings, sizeof rings) == sizeof rings) {
    }
    hr_reading now = hr_scheduler_read(server->site.answers.scheduler, NULL);
    hr_answers_advance(&server->site.answers);
    if (now.phase == server->phase) return;
    server->phase = now.phase;
    server->site.served.context = now.info.context; /* an automatic budget may have shrunk */
    if (now.phase == HR_READY)
        hr_terminal_note("%s is ready, with a context of %u tokens for %s", server->options->name,
                         now.info.context,
                         server->options->parallel > 1 ? "each reply" : "a reply");
}

static struct event *watch(hr_server *server, int what, short kind, event_callback_fn act) {
    struct event *event =
        hr_cli_need(event_new(server->base, what, kind | EV_PERSIST, act, server));
    event_add(event, NULL);
    return event;
}

hr_server *hr_server_create(const hr_server_options *options, hr_error *err) {
    hr_server *server = hr_cli_alloc(1, sizeof *server);
    server->options = options;
    server->bell[0] = server->bell[1] = -1;
    server->base = pipe2(server->bell, O_NONBLOCK | O_CLOEXEC) ? NULL : event_base_new();
    if (server->base)
        server->http = hr_http_listen(server->base, options, hr_route, &server->site, err);
    else
        hr_cli_set_errno(err, "start", "the event loop");
    if (server->http) return server;
    hr_server_destroy(server);
    return NULL;
}

void hr_server_destroy(hr_server *server) {
    hr_http_free(server->http);
    if (server->base) event_base_free(server->base);
    for (size_t end = 0; end < COUNT(server->bell); end++)
        if (server->bell[end] >= 0) close(server->bell[end]);
    free(server);
}

bool hr_server_progress(void *user, hr_stage stage, uint64_t done, uint64_t total) {
    const hr_server *server = user;
    hr_scheduler *scheduler = server->site.answers.scheduler;
    return !scheduler || hr_scheduler_progress(scheduler, stage, done, total);
}

static void serve(hr_server *server) {
    while (server->phase != HR_ENDED)
        event_base_loop(server->base, EVLOOP_ONCE);
    begin_stopping(server); /* in case the model did not load */
    abandon_answers(server);
    event_add(server->overdue, &last_words);
    while (hr_http_is_answering(server->http) && evtimer_pending(server->overdue, NULL))
        event_base_loop(server->base, EVLOOP_ONCE);
}

bool hr_server_run(hr_server *server, hr_model *model, hr_error *err) {
    const hr_server_options *options = server->options;
    hr_scheduler *scheduler = hr_scheduler_create(model, options, server->bell[1]);
    hr_model_info info = hr_scheduler_read(scheduler, NULL).info;
    server->site = (hr_site){
        .served = {options, model, hr_model_tokenizer(model, NULL), info.vocabulary, info.context},
        .answers = {.base = server->base, .scheduler = scheduler, .options = options},
        .started = time(NULL)};
    hr_http_allow_media(server->http, options->max_media);
    signal(SIGPIPE, SIG_IGN);
    server->rung = watch(server, server->bell[0], EV_READ, on_bell);
    server->terminated = watch(server, SIGTERM, EV_SIGNAL, on_signal);
    server->interrupted = watch(server, SIGINT, EV_SIGNAL, on_signal);
    server->overdue = hr_cli_need(evtimer_new(server->base, on_overdue, server));

    hr_terminal_note("listening on %s", hr_http_url(server->http));
    if (!hr_http_is_loopback(server->http) && !options->api_key)
        hr_terminal_note("warning: anyone who can reach this address can use the model; set "
                         "--api-key");
    hr_scheduler_start(scheduler);
    serve(server);
    bool ok = hr_scheduler_join(scheduler, err);

    event_free(server->rung);
    event_free(server->terminated);
    event_free(server->interrupted);
    event_free(server->overdue);
    signal(SIGTERM, SIG_IGN); /* all is saved, and a late signal must not change the status */
    return ok;
}
