/* The CUDA worker's side of a relay: the only code that calls NCCL. */
#pragma once

/* Takes the socket, and serves it on a thread until it closes. */
void relay_service_start(int socket);
