/* HTTP as the hub needs it: the token goes to one origin only, and passing faults are retried. */
#ifndef HR_CLI_HTTP_H
#define HR_CLI_HTTP_H

#include "support.h"

#include <curl/curl.h>
#include <jansson.h>

typedef struct hr_http {
    CURL *curl;
    char *origin;             /* scheme, host and port that may see the token */
    struct curl_slist *login; /* its header; NULL without one */

    /* Of the last response. */
    long status;
    json_t *headers; /* by lower-case name */
    char *url;       /* where it came from, or where a redirect that was not followed points */
    bool may_pass;   /* the failure is worth another try */
} hr_http;

/* Takes a piece of the body of a 2xx response. Returning false, with an error, ends the request. */
typedef bool hr_http_sink(void *user, const char *bytes, size_t length, hr_error *err);

/* `token` may be NULL. Close even after a failure. */
bool hr_http_open(hr_http *http, const char *endpoint, const char *token, hr_error *err);
void hr_http_close(hr_http *http);

/* Both succeed once there is an answer, whatever its status, unless that says "try later".
 * HEAD follows relative redirects only. GET follows all, and asks for the bytes from `first` on. */
bool hr_http_head(hr_http *http, const char *url, hr_error *err);
bool hr_http_get(hr_http *http, const char *url, uint64_t first, hr_http_sink *sink, void *user,
                 hr_error *err);

/* After a failure: waits and returns true if another try is in order. Counts in *failures. */
bool hr_http_retry(const hr_http *http, unsigned *failures, const hr_error *err);

/* A header of the last response, or NULL. */
const char *hr_http_header(const hr_http *http, const char *lower_case_name);

/* The URL of the page after the last response, or NULL. Free it. */
char *hr_http_next_page(const hr_http *http);

/* Percent-encodes all but the unreserved characters and those in `kept`. Free the result. */
char *hr_http_escape(const char *text, const char *kept);

#endif
