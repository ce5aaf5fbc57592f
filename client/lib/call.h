/* Starts a request: checks the arguments, opens the folders and has the message sent. */
#pragma once

#include "client/lib/call_message.h"

/* On success the caller owns *out. A failure sets the thread's last error, and if the request is
 * collective it fails on the other ranks too. */
int call_start(dcp_client *client, const struct call_arguments *arguments, dcp_request **out);
