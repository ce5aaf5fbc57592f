#include "client/lib/step_state.h"

void step_state_announce(struct step_state *steps, struct sender *sender) {
    if (!steps->page || sender->connection->over_tcp)
        return;
    /* A daemon that died while it held the ranks back can no longer release them. */
    atomic_store(&steps->page->held, 0);
    Pb__Steps message = PB__STEPS__INIT;
    message.counting = true;
    sender_send(sender, TO_DAEMON(0, STEPS, steps, &message), steps->descriptor);
}
