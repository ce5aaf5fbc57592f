/* A client's side of the step page, which common/net/step_page.h describes. */
#pragma once

#include "client/lib/sender.h"
#include "common/net/step_page.h"

/* Only the thread that calls dcp_step() writes `page`, `descriptor` and `save_requested`. It holds
 * the client's mutex to change the first two. */
struct step_state {
    struct step_page *_Atomic page; /* NULL unless steps are being counted */
    int descriptor;
    bool save_requested;     /* the next call is the save that dcp_step() has announced */
    atomic_bool waiting;     /* dcp_step() is waiting for the daemon to choose a step */
    atomic_uint page_users;  /* calls of dcp_request_save() that may be using the page */
    atomic_bool new_request; /* dcp_step() has yet to wait for the target of a request */
};

/* Sends the step page to the daemon, if there is a page. The client's mutex is held. */
void step_state_announce(struct step_state *steps, struct sender *sender);
