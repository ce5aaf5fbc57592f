/* Snapshots in systemd's descriptor store, where they outlive a restart or a crash of the daemon.
 * Without a service manager all of this does nothing. */
#pragma once

#include "daemon/service/manager.h"
#include "daemon/snapshot/vault.h"

/* Makes vaults of what the last run has left. */
void custody_restore(struct daemon *daemon, vec_passed *passed);

/* Hands over the pieces that are new, and a record of the snapshot as it is now. */
void custody_store(struct vault *vault, struct snapshot *snapshot);

/* Before its staging buffers are used for anything else. */
void custody_remove(const struct snapshot *snapshot);

/* The vault is empty. */
void custody_release(const struct vault *vault);

/* Empties the vault, and leaves its snapshots whole for the next run. */
void custody_leave(struct vault *vault);
