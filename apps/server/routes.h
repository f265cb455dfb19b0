/* What the server does with each path. */
#ifndef HR_SERVER_ROUTES_H
#define HR_SERVER_ROUTES_H

#include "answer.h"

typedef struct hr_site {
    hr_served served;
    hr_answers answers;
    json_int_t started; /* in seconds since 1970 */
    bool stopping;
} hr_site;

/* Its `user` is the site. */
hr_http_handler hr_route;

/* The routes that tell how the server is (status.c). */
void hr_send_health(const hr_site *site, hr_client *client);
void hr_send_models(const hr_site *site, hr_client *client);
void hr_send_model(const hr_site *site, hr_client *client);
void hr_send_metrics(const hr_site *site, hr_client *client);
void hr_send_state(const hr_site *site, hr_client *client);

#endif
