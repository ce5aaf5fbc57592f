#include "common/net/interfaces.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <unistd.h>

#include "common/net/address.h"

static const int families[] = {AF_INET, AF_INET6};

/* An address with a zone means nothing on another node. */
static bool show_address(const struct sockaddr *address, struct shown *shown) {
    socklen_t size =
        address->sa_family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6);
    return getnameinfo(address, size, shown->text, sizeof shown->text, NULL, 0, NI_NUMERICHOST) ==
               0 &&
           !strchr(shown->text, '%');
}

/* Connecting a datagram socket sends nothing. */
bool network_address_towards(const char *host, bool may_resolve, struct shown *own) {
    struct addrinfo hints = {.ai_socktype = SOCK_DGRAM,
                             .ai_flags = may_resolve ? 0 : AI_NUMERICHOST};
    struct addrinfo *found;
    if (getaddrinfo(host, "9", &hints, &found) != 0)
        return false;
    struct sockaddr_storage address = {0};
    socklen_t size = sizeof address;
    int probe = socket(found->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    bool known = probe >= 0 && connect(probe, found->ai_addr, found->ai_addrlen) == 0 &&
                 getsockname(probe, (struct sockaddr *)&address, &size) == 0 &&
                 show_address((struct sockaddr *)&address, own);
    if (probe >= 0)
        close(probe);
    freeaddrinfo(found);
    return known && !host_is_loopback(own->text);
}

static bool is_usable(const struct ifaddrs *entry, int family, struct shown *shown) {
    return entry->ifa_flags & IFF_UP && entry->ifa_addr && entry->ifa_addr->sa_family == family &&
           show_address(entry->ifa_addr, shown);
}

static bool find_address(const struct ifaddrs *all, struct span interface, struct shown *own) {
    for (size_t i = 0; i < COUNT_OF(families); i++)
        for (const struct ifaddrs *entry = all; entry; entry = entry->ifa_next)
            if (span_equal(span_of(entry->ifa_name), interface) &&
                is_usable(entry, families[i], own))
                return true;
    return false;
}

int network_address_of(const char *interfaces, struct shown *own, struct error *err) {
    struct ifaddrs *all;
    if (getifaddrs(&all) < 0)
        return error_system(err, -errno, "listing the network interfaces");
    bool found = false;
    for (const char *name = interfaces; !found && *name; name += strspn(name, ", ")) {
        size_t length = strcspn(name, ", ");
        found = find_address(all, (struct span){(const uint8_t *)name, length}, own);
        name += length;
    }
    freeifaddrs(all);
    if (found)
        return 0;
    return error_set(err, -ENODEV,
                     "no network interface '%s' is up and has an address; set --peer-interface "
                     "(DCPD_PEER_INTERFACE) to one that `ip address` lists",
                     show_text(span_of(interfaces)).text);
}

static bool is_listed(const vec_hosts *hosts, const char *host) {
    for (size_t i = 0; i < hosts->count; i++)
        if (strcmp(hosts->at[i].text, host) == 0)
            return true;
    return false;
}

bool network_add_addresses(vec_hosts *hosts, size_t most) {
    struct ifaddrs *all;
    if (getifaddrs(&all) < 0)
        return errno != ENOMEM;
    bool ok = true;
    struct shown host;
    for (size_t i = 0; i < COUNT_OF(families); i++)
        for (const struct ifaddrs *entry = all; ok && entry; entry = entry->ifa_next)
            if (hosts->count < most && !(entry->ifa_flags & IFF_LOOPBACK) &&
                is_usable(entry, families[i], &host) && !is_listed(hosts, host.text))
                ok = vec_push(hosts, host);
    freeifaddrs(all);
    return ok;
}
