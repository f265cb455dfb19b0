#include "hub/http.h"

#include "terminal.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum {
    MAX_REDIRECTS = 10,
    MAX_HEADERS = 200,
    MAX_RETRIES = 4,
    MAX_WAIT_SECONDS = 600,
    CONNECT_SECONDS = 20,
    STALL_SECONDS = 120,
};

typedef struct transfer {
    hr_http *http;
    uint64_t first;
    hr_http_sink *sink; /* NULL for HEAD */
    void *user;
    hr_error *err;
    bool sink_failed;
} transfer;

/* ---- URLs ---------------------------------------------------------------------------------- */

/* "scheme://host:port", or NULL unless the URL is a sound HTTP one. Free it. */
static char *origin_of(const char *url) {
    CURLU *parsed = hr_cli_need(curl_url());
    char *scheme = NULL, *host = NULL, *port = NULL, *origin = NULL;
    if (!curl_url_set(parsed, CURLUPART_URL, url, 0) &&
        !curl_url_get(parsed, CURLUPART_SCHEME, &scheme, 0) &&
        !curl_url_get(parsed, CURLUPART_HOST, &host, 0) &&
        !curl_url_get(parsed, CURLUPART_PORT, &port, CURLU_DEFAULT_PORT) &&
        (!strcmp(scheme, "https") || !strcmp(scheme, "http")))
        origin = hr_cli_format("%s://%s:%s", scheme, host, port);
    curl_free(scheme);
    curl_free(host);
    curl_free(port);
    curl_url_cleanup(parsed);
    return origin;
}

char *hr_http_escape(const char *text, const char *kept) {
    char *escaped = hr_cli_alloc(strlen(text) + 1, 3), *to = escaped;
    for (; *text; text++) {
        unsigned char byte = (unsigned char)*text;
        if (isalnum(byte) || strchr("-._~", byte) || strchr(kept, byte))
            *to++ = *text;
        else
            to += snprintf(to, 4, "%%%02X", byte);
    }
    return escaped;
}

/* ---- Responses ----------------------------------------------------------------------------- */

static size_t take_header(char *line, size_t one, size_t length, void *user) {
    (void)one;
    hr_http *http = user;
    char *name = hr_cli_need(strndup(line, length)), *value = strchr(name, ':');
    if (value && json_object_size(http->headers) < MAX_HEADERS) {
        *value++ = '\0';
        for (char *letter = name; *letter; letter++)
            *letter = (char)tolower((unsigned char)*letter);
        value += strspn(value, " \t");
        json_object_set_new(http->headers, name, json_stringn(value, strcspn(value, "\r\n")));
    }
    free(name);
    return length;
}

const char *hr_http_header(const hr_http *http, const char *lower_case_name) {
    return json_string_value(json_object_get(http->headers, lower_case_name));
}

char *hr_http_next_page(const hr_http *http) {
    const char *links = hr_http_header(http, "link");
    const char *relation = links ? strstr(links, "rel=\"next\"") : NULL;
    const char *start = relation ? memrchr(links, '<', (size_t)(relation - links)) : NULL;
    return start ? hr_cli_need(strndup(start + 1, strcspn(start + 1, ">"))) : NULL;
}

/* Any other body than a 2xx one is of no use, and may be endless: it ends the transfer. */
static size_t take_body(char *bytes, size_t one, size_t length, void *user) {
    (void)one;
    transfer *t = user;
    curl_easy_getinfo(t->http->curl, CURLINFO_RESPONSE_CODE, &t->http->status);
    if (t->http->status / 100 != 2) return 0;
    t->sink_failed = !t->sink(t->user, bytes, length, t->err);
    return t->sink_failed ? 0 : length;
}

/* ---- Requests ------------------------------------------------------------------------------ */

static void set_url(hr_http *http, const char *url) {
    char *copy = hr_cli_need(strdup(url));
    free(http->url);
    http->url = copy;
}

static bool judge(const transfer *t, CURLcode code, const char *origin) {
    hr_http *http = t->http;
    if (t->sink_failed) return false;
    if (code != CURLE_OK && code != CURLE_WRITE_ERROR) {
        http->may_pass = code != CURLE_PEER_FAILED_VERIFICATION && code != CURLE_SSL_CACERT_BADFILE;
        return fail(t->err, "the connection to %s failed (%s); check the network and try again",
                    origin, curl_easy_strerror(code));
    }
    long status = http->status;
    http->may_pass = status == 408 || status == 429 || (status >= 500 && status != 501);
    return !http->may_pass || fail(t->err, "%s is %s (HTTP %ld); try again later", origin,
                                   status == 429 ? "limiting our requests" : "in trouble", status);
}

static bool exchange(transfer *t) {
    hr_http *http = t->http;
    http->may_pass = false;
    json_object_clear(http->headers);
    char *origin = origin_of(http->url), range[24];
    if (!origin) return fail(t->err, "the hub points to an address that is not HTTP; try a mirror");
    snprintf(range, sizeof range, "%" PRIu64 "-", t->first);
    curl_easy_setopt(http->curl, CURLOPT_URL, http->url);
    curl_easy_setopt(http->curl, t->sink ? CURLOPT_HTTPGET : CURLOPT_NOBODY, 1L);
    curl_easy_setopt(http->curl, CURLOPT_RANGE, t->first ? range : NULL);
    curl_easy_setopt(http->curl, CURLOPT_WRITEDATA, t);
    curl_easy_setopt(http->curl, CURLOPT_HTTPHEADER,
                     strcasecmp(origin, http->origin) == 0 ? http->login : NULL);
    CURLcode code = curl_easy_perform(http->curl);
    curl_easy_getinfo(http->curl, CURLINFO_RESPONSE_CODE, &http->status);
    bool ok = judge(t, code, origin);
    free(origin);
    return ok;
}

static bool go_to(hr_http *http, const char *location) {
    CURLU *parsed = hr_cli_need(curl_url());
    char *url = NULL;
    bool ok = !curl_url_set(parsed, CURLUPART_URL, http->url, 0) &&
              !curl_url_set(parsed, CURLUPART_URL, location, 0) &&
              !curl_url_get(parsed, CURLUPART_URL, &url, 0);
    if (ok) set_url(http, url);
    curl_free(url);
    curl_url_cleanup(parsed);
    return ok;
}

static bool follow(transfer *t, const char *url) {
    hr_http *http = t->http;
    set_url(http, url);
    for (int hops = 0; hops <= MAX_REDIRECTS; hops++) {
        if (!exchange(t)) return false;
        const char *location = hr_http_header(http, "location");
        if (http->status / 100 != 3) return true;
        if (!location || !go_to(http, location)) break;
        bool relative =
            strncmp(location, "//", 2) != 0 && location[strcspn(location, ":/?")] != ':';
        if (!t->sink && !relative) return true;
    }
    return fail(t->err, "the hub's redirects lead nowhere; try again later, or try a mirror");
}

bool hr_http_head(hr_http *http, const char *url, hr_error *err) {
    return follow(&(transfer){.http = http, .err = err}, url);
}

bool hr_http_get(hr_http *http, const char *url, uint64_t first, hr_http_sink *sink, void *user,
                 hr_error *err) {
    return follow(&(transfer){http, first, sink, user, err, false}, url);
}

static double seconds_asked_for(const hr_http *http) {
    const char *limit = http->status == 429 ? hr_http_header(http, "ratelimit") : NULL;
    const char *reset = limit ? strstr(limit, "t=") : NULL;
    const char *seconds = reset ? reset + 2 : hr_http_header(http, "retry-after");
    return seconds ? (double)strtoul(seconds, NULL, 10) : 0;
}

bool hr_http_retry(const hr_http *http, unsigned *failures, const hr_error *err) {
    if (!http->may_pass || *failures == MAX_RETRIES) return false;
    double wait = 0.25 * (1U << (*failures)++), asked = seconds_asked_for(http);
    if (asked > MAX_WAIT_SECONDS) return false;
    if (asked > wait) {
        wait = asked;
        hr_terminal_note("%.*s; waiting %.0f s", (int)strcspn(err->message, ";"), err->message,
                         wait);
    }
    time_t whole = (time_t)wait;
    nanosleep(&(struct timespec){whole, (long)((wait - (double)whole) * 1e9)}, NULL);
    return true;
}

/* ---- Life ---------------------------------------------------------------------------------- */

static void configure(hr_http *http) {
    CURL *curl = http->curl;
    char *agent = hr_cli_format("headrace/%s", hr_version());
    curl_easy_setopt(curl, CURLOPT_USERAGENT, agent);
    free(agent);
    curl_easy_setopt(curl, CURLOPT_ACCEPT_ENCODING, "identity");
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, (long)STALL_SECONDS);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 1L << 19);
    curl_easy_setopt(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, take_header);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, http);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, take_body);
    const char *certificates = hr_cli_variable("SSL_CERT_FILE");
    if (certificates) curl_easy_setopt(curl, CURLOPT_CAINFO, certificates);
}

bool hr_http_open(hr_http *http, const char *endpoint, const char *token, hr_error *err) {
    *http = (hr_http){.origin = origin_of(endpoint), .headers = hr_cli_need(json_object())};
    if (!http->origin)
        return fail(err, "HF_ENDPOINT is '%s'; give a URL that starts with https://", endpoint);
    http->curl = hr_cli_need(curl_easy_init());
    configure(http);
    if (!token) return true;
    char *login = hr_cli_format("Authorization: Bearer %s", token);
    http->login = hr_cli_need(curl_slist_append(NULL, login));
    free(login);
    return true;
}

void hr_http_close(hr_http *http) {
    if (http->curl) {
        curl_easy_cleanup(http->curl);
        curl_global_cleanup();
    }
    curl_slist_free_all(http->login);
    json_decref(http->headers);
    free(http->origin);
    free(http->url);
}
