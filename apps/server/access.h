/* Who may use the server. */
#ifndef HR_SERVER_ACCESS_H
#define HR_SERVER_ACCESS_H

#include "fields.h"
#include "http.h"

/* Refuses a web page of another origin, and one whose own name was pointed at this machine. For a
 * page that is allowed, adds the headers that let it read the answer. */
bool hr_access_check_page(const hr_server_options *options, hr_client *client, hr_refusal *refusal);

bool hr_access_check_key(const hr_server_options *options, const hr_client *client,
                         hr_refusal *refusal);

#endif
