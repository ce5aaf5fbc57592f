/* Opening and closing a client's root: dcp_root_open() and dcp_root_close(). */
#pragma once

#include "client/lib/client.h"

/* Closes the root and opens it again, if its path now leads to another folder or to none. Sets the
 * thread's last error. */
int root_follow_path(dcp_client *client);
