/* dcp_root_save(): a checkpoint, a snapshot or a dry run of one step. */
#include <inttypes.h>

#include "client/lib/call.h"
#include "client/lib/resume.h"
#include "client/lib/root.h"

static int check_save(const dcp_client *client, int64_t step, unsigned flags, const char *pin,
                      struct error *err) {
    if (flags & ~(DCP_TO_MEMORY | DCP_REHEARSE))
        return error_set(err, -EINVAL, "libdcp " DCPD_VERSION " does not know the flags %#x",
                         flags);
    if (step < 0)
        return error_set(err, -EINVAL, "the step is %" PRId64 ", but steps count from 0", step);
    if (flags && (pin || (flags == DCP_TO_MEMORY && !client->root.options.memory)))
        return error_set(err, -EINVAL,
                         "a snapshot takes no pin, and needs a root with `snapshots`");
    return pin ? pin_check(pin, err) : 0;
}

int dcp_root_save(dcp_client *client, dcp_state *state, int64_t step, unsigned flags,
                  const char *pin, dcp_request **out) {
    Pb__RootCall call = PB__ROOT_CALL__INIT;
    unsigned laziness = flags & DCP_REHEARSE ? 0 : flags & (DCP_LAZY | DCP_CONFIRM);
    call.prepare = flags & DCP_REHEARSE && flags & DCP_PREPARE;
    flags &= ~(DCP_LAZY | DCP_CONFIRM | DCP_PREPARE);
    call.action = flags & DCP_REHEARSE    ? PB__ROOT_CALL__ACTION__DRY_RUN
                  : flags & DCP_TO_MEMORY ? PB__ROOT_CALL__ACTION__SNAPSHOT
                                          : PB__ROOT_CALL__ACTION__SAVE;
    call.step = step;
    call.pin = (char *)(pin ? pin : "");
    struct buffer folder = {0};
    struct error refusal;
    int r = check_save(client, step, flags, pin, &refusal);
    /* A snapshot must not wait for storage, so only a save to storage checks the path. */
    if (r == 0 && !flags && (r = root_follow_path(client)) < 0)
        refusal = *last_error();
    /* A dry run changes nothing, so it leaves a reader a reader. */
    call.reading = flags & DCP_REHEARSE && client->root.reading;
    if (r == 0 && !call.reading && resume_start_writing(client) < 0)
        return last_error()->code;
    if (r == 0 && !flags && client->root.open)
        buffer_print(&folder, "%s/%s", buffer_text(&client->root.folder.path),
                     step_name(step).text);
    if (folder.failed)
        r = error_memory(&refusal);
    r = call_start(client,
                   &(struct call_arguments){REQUEST_SAVE, state, (const char *)folder.at, laziness,
                                            .root = &call, .refusal = r < 0 ? &refusal : NULL},
                   out);
    buffer_free(&folder);
    return r;
}
