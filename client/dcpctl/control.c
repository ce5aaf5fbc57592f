#include <inttypes.h>
#include <stdio.h>

#include "client/dcpctl/commands.h"
#include "client/dcpctl/daemons.h"
#include "client/dcpctl/output.h"

static int request_and_print(const struct arguments *arguments, const Pb__ToDaemon *message,
                             struct error *err) {
    Pb__FromDaemon *answer;
    vec_daemons daemons = {0};
    struct daemon_socket *connection = NULL;
    int r = daemons_find(arguments->address, &daemons, err);
    if (r == 0)
        r = daemons_choose(&daemons, arguments->job, &connection, err);
    if (r == 0)
        r = daemon_request(connection, message, &answer, err);
    daemons_free(&daemons);
    if (r != 0)
        return r;
    const Dcpd__SaveReply *reply = answer->outcome->durable;
    bool save = message->body_case == PB__TO_DAEMON__BODY_SAVE;
    struct span path = from_binary(reply->path);
    if (arguments->json)
        r = json_print(json_pack("{so so}", "step", save ? json_integer(reply->step) : json_null(),
                                 "path", path.size ? json_text(path) : json_null()),
                       err);
    else if (path.size)
        printf("%s is durable\n", show_text(path).text);
    else if (save)
        printf("the job will save at its first step from %" PRId64 " on\n", reply->step);
    else
        puts("the job has not saved yet");
    message_free(answer);
    return r;
}

int command_save(const struct arguments *arguments, struct error *err) {
    Dcpd__SaveRequest request = DCPD__SAVE_REQUEST__INIT;
    request.job = (char *)arguments->job;
    request.wait = arguments->wait;
    request.stop = arguments->stop;
    return request_and_print(arguments, TO_DAEMON(1, SAVE, save, &request), err);
}

int command_flush(const struct arguments *arguments, struct error *err) {
    Dcpd__FlushRequest request = DCPD__FLUSH_REQUEST__INIT;
    request.job = (char *)arguments->job;
    return request_and_print(arguments, TO_DAEMON(1, FLUSH, flush, &request), err);
}
