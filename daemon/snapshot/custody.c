#include "daemon/snapshot/custody.h"

#include <inttypes.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/store/folder_message.h"
#include "daemon/service/log.h"
#include "daemon/snapshot/depot.h"
#include "daemon/snapshot/shelf.h"

#define RECORD "record"
#define IMAGE "image"
#define ROOT "root"

struct entry_name {
    char text[64];
};

static struct entry_name name_of(const char *kind, uint64_t first, uint64_t second) {
    struct entry_name name;
    snprintf(name.text, sizeof name.text, "%s-%" PRIx64 "-%" PRIx64, kind, first, second);
    return name;
}

static struct entry_name snapshot_name(const char *kind, const struct snapshot *snapshot) {
    return name_of(kind, snapshot->step.id.daemon, snapshot->step.id.save);
}

static void put(struct entry_name name, int descriptor) {
    int r = manager_notify(descriptor, "FDSTORE=1\nFDPOLL=0\nFDNAME=%s", name.text);
    if (r < 0)
        log_line(LOG_WARNING, "a snapshot will not outlive a restart: telling systemd: %s",
                 strerror(-r));
}

static void withdraw(const char *name) {
    manager_notify(-1, "FDSTOREREMOVE=1\nFDNAME=%s", name);
}

static void put_record(const struct vault *vault, const struct snapshot *snapshot) {
    Pb__Record record = PB__RECORD__INIT;
    Pb__RootOptions options = vault->root.options;
    record.serial = snapshot->records;
    record.holding = snapshot_describe(snapshot, (struct selection){.replicas = true});
    record.path = to_binary(span_of(vault->root.store->path));
    record.device = vault->root.device;
    record.inode = vault->root.inode;
    Pb__Folder folder;
    store_to_message(vault->root.store, &folder);
    record.confined = folder.confined;
    record.file_mode = folder.file_mode;
    record.options = &options;
    record.job = vault->tenant.name;
    record.attempt = to_binary(buffer_span(&vault->tenant.attempt));
    record.ranks = vault->tenant.ranks;
    record.timeout_ms = vault->tenant.timeout_ms;
    record.silence_ms = vault->tenant.silence_ms;
    record.roster = vault->roster;
    record.depot_host = (char *)depot_host(vault);
    struct buffer packed = {0};
    message_pack(&record, &packed);
    int descriptor = memfd_create("dcpd-record", MFD_CLOEXEC);
    if (descriptor >= 0 && record.holding && !packed.failed &&
        write(descriptor, packed.at, packed.count) == (ssize_t)packed.count)
        put(snapshot_name(RECORD, snapshot), descriptor);
    if (descriptor >= 0)
        close(descriptor);
    message_free(record.holding);
    buffer_free(&packed);
}

void custody_store(struct vault *vault, struct snapshot *snapshot) {
    if (!manager_present())
        return;
    if (!vault->in_custody)
        put(name_of(ROOT, vault->root.device, vault->root.inode),
            store_to_message(vault->root.store, &(Pb__Folder){0}));
    vault->in_custody = true;
    for (; snapshot->stored < snapshot->pieces.count; snapshot->stored++) {
        const struct staging_buffer *staging = snapshot->pieces.at[snapshot->stored]->staging;
        if (staging)
            put(snapshot_name(IMAGE, snapshot), staging->descriptor);
    }
    snapshot->records++;
    put_record(vault, snapshot);
}

void custody_remove(const struct snapshot *snapshot) {
    if (!snapshot->records)
        return;
    withdraw(snapshot_name(RECORD, snapshot).text);
    withdraw(snapshot_name(IMAGE, snapshot).text);
}

void custody_release(const struct vault *vault) {
    if (vault->in_custody)
        withdraw(name_of(ROOT, vault->root.device, vault->root.inode).text);
}

void custody_leave(struct vault *vault) {
    if (!vault->in_custody)
        return;
    struct snapshot *snapshot;
    TAILQ_FOREACH(snapshot, &vault->shelf, link) {
        snapshot->records = 0;
        for (size_t i = 0; i < snapshot->pieces.count; i++)
            if (snapshot->pieces.at[i]->staging)
                snapshot->pieces.at[i]->staging->spared = true;
    }
    shelf_clear(vault);
}

/* What the service manager has passed on. */
struct entry {
    const char *name;
    int descriptor; /* or -1 once it is taken */
    struct stat status;
    Pb__Record *record;
    bool wanted;
};

struct estate {
    struct daemon *daemon;
    struct entry *entries;
    size_t count;
};

static Pb__Record *read_record(const struct entry *entry) {
    size_t size = (size_t)entry->status.st_size;
    uint8_t *bytes = mmap(NULL, size, PROT_READ, MAP_PRIVATE, entry->descriptor, 0);
    if (bytes == MAP_FAILED)
        return NULL;
    Pb__Record *record = message_unpack(&pb__record__descriptor, (struct span){bytes, size});
    munmap(bytes, size);
    if (record && record->holding && record->options && record->roster)
        return record;
    message_free(record);
    return NULL;
}

/* Any inode will do if that is 0. */
static struct entry *find_entry(const struct estate *estate, struct entry_name name,
                                uint64_t inode) {
    for (size_t i = 0; i < estate->count; i++) {
        struct entry *entry = &estate->entries[i];
        if (entry->descriptor >= 0 && strcmp(entry->name, name.text) == 0 &&
            (!inode || entry->status.st_ino == inode))
            return entry;
    }
    return NULL;
}

static void want(const struct estate *estate, struct entry_name name) {
    for (size_t i = 0; i < estate->count; i++)
        estate->entries[i].wanted |= strcmp(estate->entries[i].name, name.text) == 0;
}

static int restore_vault(const struct estate *estate, const Pb__Record *record, struct vault **out,
                         struct error *err) {
    if ((*out = vault_find(estate->daemon, record->device, record->inode)))
        return 0;
    struct entry_name name = name_of(ROOT, record->device, record->inode);
    struct entry *entry = find_entry(estate, name, 0);
    if (!entry)
        return error_set(err, -ENOENT, "its root is missing");
    Pb__Folder folder = PB__FOLDER__INIT;
    folder.path = record->path;
    folder.file_mode = record->file_mode;
    folder.confined = record->confined;
    struct root root = {NULL, record->device, record->inode, root_options_of(record->options)};
    int opened = store_from_message(&folder, entry->descriptor, &root.store, err);
    entry->descriptor = -1;
    if (opened < 0)
        return opened;
    struct tenant tenant = {record->job,
                            {record->attempt.data, record->attempt.len, 0, false},
                            record->ranks,
                            record->timeout_ms,
                            record->silence_ms};
    int r = vault_new(estate->daemon, &root, &tenant, out, err);
    store_unref(root.store);
    if (r < 0)
        return r;
    (*out)->in_custody = true;
    want(estate, name);
    return 0;
}

static int restore_piece(const struct estate *estate, struct snapshot *snapshot,
                         const Pb__Piece *record, struct error *err) {
    uint64_t size = piece_size_of(record);
    struct staging_buffer *staging = NULL;
    struct entry *entry = find_entry(estate, snapshot_name(IMAGE, snapshot), record->inode);
    if (size && (!entry || (uint64_t)entry->status.st_size < size))
        return error_set(err, -ENOENT, "a staging buffer is missing; raise FileDescriptorStoreMax");
    if (size) {
        int descriptor = entry->descriptor;
        entry->descriptor = -1;
        if (staging_adopt(&estate->daemon->staging_pool, descriptor, record->rank,
                          record->rank == snapshot->world_size, &staging, err) < 0)
            return error_code(err);
    }
    return shelf_put(snapshot, piece_new(record, staging)) ? 0 : error_memory(err);
}

/* The other nodes know this one by the port that it had. */
static void restore_depot(struct vault *vault, const Pb__Record *record) {
    struct error err;
    depot_set_roster(vault, record->roster);
    if (vault->roster && *record->depot_host &&
        depot_open(vault, record->depot_host, (uint16_t)vault->roster->ports[vault->roster->own],
                   &err) < 0)
        log_about(LOG_WARNING, about_job(vault->tenant.name), "%s", err.message);
}

static void restore_snapshot(const struct estate *estate, const Pb__Record *record) {
    const Pb__Holding *holding = record->holding;
    struct step_id step = step_from_message(holding->step);
    struct vault *vault = NULL;
    struct snapshot *snapshot = NULL;
    struct error err;
    int r = restore_vault(estate, record, &vault, &err);
    if (r >= 0 && !(snapshot = shelf_add(vault, step, holding->world_size)))
        r = error_memory(&err);
    for (size_t i = 0; r == 0 && i < holding->n_pieces; i++)
        r = restore_piece(estate, snapshot, holding->pieces[i], &err);
    if (r < 0) {
        log_about(LOG_ERR, about_step(record->job, step.step), "step %" PRId64 " is lost: %s",
                  step.step, err.message);
        if (snapshot)
            shelf_drop(vault, snapshot);
        return;
    }
    snapshot->label = label_from_message(holding->label);
    snapshot->pending = false;
    snapshot->durable = snapshot->spare = holding->durable;
    snapshot->records = record->serial;
    snapshot->stored = snapshot->pieces.count;
    if (snapshot->durable && step.step > vault->durable.step)
        vault->durable = step;
    if (snapshot == shelf_newest(vault))
        restore_depot(vault, record);
    want(estate, snapshot_name(RECORD, snapshot));
    want(estate, snapshot_name(IMAGE, snapshot));
    tally_job_statistics(&estate->daemon->tally, record->job)->staged =
        shelf_newest(vault)->step.step;
    if (snapshot->durable)
        tally_flushed(&estate->daemon->tally, record->job, step.step);
    log_about(LOG_INFO, about_step(record->job, step.step),
              "step %" PRId64 " of %s has outlived the restart", step.step,
              vault->root.store->path);
}

static bool is_latest(const struct estate *estate, const struct entry *entry) {
    for (size_t i = 0; entry->record && i < estate->count; i++) {
        const struct entry *other = &estate->entries[i];
        if (other->record && other->record->serial > entry->record->serial &&
            strcmp(other->name, entry->name) == 0)
            return false;
    }
    return entry->record;
}

static bool is_of_kind(const char *name, const char *kind) {
    return span_starts_with(span_of(name), span_of(kind)) && name[strlen(kind)] == '-';
}

void custody_restore(struct daemon *daemon, vec_passed *passed) {
    struct estate estate = {daemon, new_array(passed->count, sizeof *estate.entries), 0};
    for (size_t i = 0; estate.entries && i < passed->count; i++) {
        struct entry entry = {.name = passed->at[i].name, .descriptor = passed->at[i].descriptor};
        bool is_record = is_of_kind(entry.name, RECORD);
        if (!(is_record || is_of_kind(entry.name, IMAGE) || is_of_kind(entry.name, ROOT)) ||
            fstat(entry.descriptor, &entry.status) < 0)
            continue;
        entry.record = is_record ? read_record(&entry) : NULL;
        estate.entries[estate.count++] = entry;
        passed->at[i].descriptor = -1;
    }
    for (size_t i = 0; i < estate.count; i++)
        if (is_latest(&estate, &estate.entries[i]))
            restore_snapshot(&estate, estate.entries[i].record);
    for (size_t i = 0; i < estate.count; i++) {
        const struct entry *entry = &estate.entries[i];
        if (!entry->wanted)
            withdraw(entry->name);
        if (entry->descriptor >= 0)
            close(entry->descriptor);
        message_free(entry->record);
    }
    free(estate.entries);
}
