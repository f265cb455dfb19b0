#include "access.h"

#include <arpa/inet.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

enum { MAX_NAME = 255 };

/* The list has commas between its entries, and "*" matches all. */
static bool is_listed(const char *name, const char *list) {
    while (list && *(list += strspn(list, ", "))) {
        size_t length = strcspn(list, ", "), bare = length - (list[length - 1] == '/');
        if ((length == 1 && *list == '*') ||
            (bare == strlen(name) && !strncasecmp(list, name, bare)))
            return true;
        list += length;
    }
    return false;
}

/* A stranger can make a name of theirs mean this machine, but not an address or one of these. */
static bool is_our_host(const hr_server_options *options, const char *host) {
    char name[MAX_NAME + 1] = "", own[MAX_NAME + 1] = "";
    bool six = *host == '[';
    size_t length = strcspn(host + six, six ? "]" : ":");
    if (length > MAX_NAME) return false;
    memcpy(name, host + six, length);
    gethostname(own, MAX_NAME);
    struct in6_addr address;
    return inet_pton(six ? AF_INET6 : AF_INET, name, &address) == 1 ||
           is_listed(name, "localhost, host.docker.internal") || is_listed(name, own) ||
           is_listed(name, options->host) || is_listed(name, options->allowed_hosts);
}

static bool is_same_origin(const char *origin, const char *host) {
    const char *rest = strstr(origin, "://");
    return host && rest && !strcasecmp(rest + 3, host);
}

bool hr_access_check_page(const hr_server_options *options, hr_client *client,
                          hr_refusal *refusal) {
    const char *host = hr_client_header(client, "Host"),
               *origin = hr_client_header(client, "Origin");
    if (host && !is_our_host(options, host))
        return hr_refuse_as(refusal, 403, NULL,
                            "the server is not known as %.100s; name it with --allow-host", host);
    if (!origin || is_same_origin(origin, host)) return true;
    if (!is_listed(origin, options->allowed_origins))
        return hr_refuse_as(refusal, 403, NULL,
                            "pages of %.100s may not use the server; see --allow-origin", origin);
    hr_client_add_header(client, "Access-Control-Allow-Origin", origin);
    hr_client_add_header(client, "Vary", "Origin");
    const char *wanted = hr_client_header(client, "Access-Control-Request-Headers");
    if (wanted) hr_client_add_header(client, "Access-Control-Allow-Headers", wanted);
    if (hr_client_method(client) == HR_OPTIONS)
        hr_client_add_header(client, "Access-Control-Allow-Methods", "GET, POST");
    return true;
}

/* Digests are compared, so that the time tells neither the key's bytes nor its length. */
static bool is_key(const char *given, const char *key) {
    if (!given) return false;
    unsigned char digests[2][SHA256_DIGEST_LENGTH];
    SHA256((const unsigned char *)given, strlen(given), digests[0]);
    SHA256((const unsigned char *)key, strlen(key), digests[1]);
    return !CRYPTO_memcmp(digests[0], digests[1], SHA256_DIGEST_LENGTH);
}

bool hr_access_check_key(const hr_server_options *options, const hr_client *client,
                         hr_refusal *refusal) {
    if (!options->api_key) return true;
    const char *bearer = hr_client_header(client, "Authorization");
    bearer =
        bearer && !strncasecmp(bearer, "Bearer ", 7) ? bearer + 6 + strspn(bearer + 6, " ") : NULL;
    return is_key(bearer, options->api_key) ||
           is_key(hr_client_header(client, "x-api-key"), options->api_key) ||
           hr_refuse_as(refusal, 401, "invalid_api_key",
                        "the key is wrong or missing; send it as Authorization: Bearer KEY, or as "
                        "x-api-key: KEY");
}
