#include "client/lib/root_state.h"

void open_root_announce(struct open_root *root, struct sender *sender) {
    if (!root->open)
        return;
    Pb__Root message = PB__ROOT__INIT;
    message.folder = &root->folder.message;
    message.options = &root->options;
    sender_send(sender, TO_DAEMON(0, ROOT, root, &message), root->folder.descriptor);
}

void open_root_clear(struct open_root *root) {
    if (root->open)
        folder_close(&root->folder);
    resume_clear(&root->resume);
    root->open = false;
}

void resume_clear(struct resume *resume) {
    message_free(resume->offers);
    buffer_free(&resume->folder);
    vec_free(&resume->rejected);
    *resume = (struct resume){0};
}

void resume_record_outcome(struct resume *resume, const Pb__Outcome *outcome, bool collective,
                           struct error *result) {
    if (!resume->active)
        return;
    if (outcome && outcome->result_case == PB__OUTCOME__RESULT_OFFERS && !resume->offers &&
        !(resume->offers = message_copy(outcome->offers)))
        (void)error_memory(result);
    if (collective)
        resume->failure = *result;
    else
        resume->query_code = result->code;
}

struct span resume_snapshot(const struct resume *resume, const char *folder) {
    return resume->active && resume->current.in_memory && folder &&
                   strcmp(folder, buffer_text(&resume->folder)) == 0
               ? checkpoint_id_span(&resume->current.id)
               : (struct span){0};
}
