#include "daemon/relay/relay.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/hash.h"
#include "common/base/machine.h"
#include "common/net/frame.h"
#include "daemon/relay/commands.h"

#define BATCH_BYTES (32 * MIB)

enum {
    /* The CUDA worker's deadline comes first, since it knows better what it was waiting for. */
    GRACE_MS = 1000
};

/* The shared ranges are laid end to end, each starting on a block, and the result is cut into
 * batches. `place` is where a range starts in that layout. */
struct shared {
    uint32_t file;
    uint64_t begin, end;
    uint64_t place;
};

struct relay {
    struct reader *reader;
    VEC(struct shared) shared;
    uint64_t block, total;
    int socket, memory;
    uint8_t *batch;
    uint64_t batch_size;
    struct relay_command command; /* used by the fetching thread */
    bool joined;

    pthread_mutex_t mutex; /* guards the fields below */
    pthread_cond_t changed;
    uint8_t nccl_id[NCCL_ID_BYTES];
    bool has_nccl_id, fetching;
    uint64_t fetched; /* the place where the batch at hand ends */
    uint64_t left;    /* the bytes of that batch that are yet to be taken */
    struct relay_totals totals;
};

static uint64_t fingerprint_of(const struct load_plan *plan,
                               const struct checkpoint_index *checkpoint_index, uint64_t file) {
    if (file < checkpoint_index->files.count)
        return 0;
    return hash_short(
        (struct span){(const uint8_t *)&plan->views.at[file - checkpoint_index->files.count],
                      sizeof(struct view)});
}

bool relay_list_wanted(const struct load_plan *plan,
                       const struct checkpoint_index *checkpoint_index, vec_u64 *words) {
    for (size_t i = 0; i < plan->segments.count; i++) {
        const struct segment *at = &plan->segments.at[i];
        if (!file_range_add(words, (struct file_range){
                                       at->file, fingerprint_of(plan, checkpoint_index, at->file),
                                       at->file_offset, at->file_offset + at->size}))
            return false;
    }
    return true;
}

/* Lays out the shared ranges. Each must be whole blocks of a segment, and come after the one
 * before. */
static bool lay_out(struct relay *relay, const Pb__FileRanges *message,
                    const struct load_plan *plan) {
    const struct segment *segment = plan->segments.at, *end = segment + plan->segments.count;
    uint64_t reached = 0;
    for (size_t i = 0; i < file_range_count(message); i++) {
        struct file_range at = file_range_at(message, i);
        for (; segment < end &&
               (segment->file != at.file || segment->file_offset + segment->size < at.end);
             segment++)
            reached = 0;
        if (segment == end || at.begin < MAX(segment->file_offset, reached) || at.begin >= at.end ||
            at.begin % relay->block ||
            (at.end % relay->block && at.end != segment->file_offset + segment->size) ||
            at.fingerprint != fingerprint_of(plan, relay->reader->checkpoint_index, at.file) ||
            !vec_push(&relay->shared,
                      (struct shared){segment->file, at.begin, at.end, relay->total}))
            return false;
        reached = at.end;
        relay->total += round_up(at.end - at.begin, relay->block);
    }
    return true;
}

static int set_up(struct relay *relay, const Pb__RelayRole *role, const Pb__GpuShards *gpu,
                  const struct load_plan *plan, int *socket, struct error *err) {
    struct relay_command *command = &relay->command;
    if (role->size > MAX_RELAY || role->rank >= role->size || !gpu->n_devices ||
        gpu->devices[0]->uuid.len != sizeof command->uuid || !lay_out(relay, role->shared, plan) ||
        !relay->total)
        return error_set(err, -EBADMSG, "the coordinator's relay does not fit this node's load");
    command->rank = role->rank;
    command->size = role->size;
    command->slice = round_up(divide_up(MIN(relay->total, BATCH_BYTES), role->size), relay->block);
    memcpy(command->uuid, gpu->devices[0]->uuid.data, sizeof command->uuid);
    if (gpu->nccl_library.len && gpu->nccl_library.len < sizeof command->library)
        memcpy(command->library, gpu->nccl_library.data, gpu->nccl_library.len);

    relay->batch_size = command->slice * role->size;
    int ends[2];
    if ((relay->memory = memfd_create("dcpd-batch", MFD_CLOEXEC)) < 0 ||
        ftruncate(relay->memory, (off_t)relay->batch_size) < 0 ||
        (relay->batch = mmap(NULL, relay->batch_size, PROT_READ | PROT_WRITE, MAP_SHARED,
                             relay->memory, 0)) == MAP_FAILED ||
        socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
        return error_system(err, -errno, "setting up a relay");
    relay->socket = ends[0];
    *socket = ends[1];
    return 0;
}

int relay_new(const Pb__RelayRole *role, const Pb__GpuShards *gpu, const struct load_plan *plan,
              struct reader *reader, uint64_t timeout_ms, struct relay **out, int *socket,
              struct error *err) {
    struct relay *relay = malloc(sizeof *relay);
    if (!relay)
        return error_memory(err);
    *relay = (struct relay){.reader = reader,
                            .block = reader->checkpoint_index->block_size,
                            .socket = -1,
                            .memory = -1,
                            .batch = MAP_FAILED,
                            .command.timeout_ms = timeout_ms,
                            .mutex = PTHREAD_MUTEX_INITIALIZER};
    condition_init(&relay->changed);
    int r = set_up(relay, role, gpu, plan, socket, err);
    if (r < 0)
        relay_free(relay, &(struct relay_totals){0});
    else
        *out = relay;
    return r;
}

/* The mutex is held. */
static void give_up(struct relay *relay, const struct error *cause) {
    if (!relay->totals.fault.code)
        relay->totals.fault = *cause;
    shutdown(relay->socket, SHUT_RDWR);
    pthread_cond_broadcast(&relay->changed);
}

static void fail(struct relay *relay, const struct error *cause) {
    pthread_mutex_lock(&relay->mutex);
    give_up(relay, cause);
    pthread_mutex_unlock(&relay->mutex);
}

void relay_interrupt(struct relay *relay) {
    fail(relay, &(struct error){-ECANCELED, "the load was given up"});
}

static int run_command(struct relay *relay, int kind, struct relay_reply *reply) {
    relay->command.kind = kind;
    struct span bytes = {(const uint8_t *)&relay->command, sizeof relay->command};
    int timeout = (int)MIN(relay->command.timeout_ms + GRACE_MS, INT_MAX);
    if (frame_send_packed(relay->socket, bytes, kind == RELAY_JOIN ? relay->memory : -1) < 0 ||
        poll(&(struct pollfd){relay->socket, POLLIN, 0}, 1, timeout) <= 0 ||
        recv(relay->socket, reply, sizeof *reply, MSG_DONTWAIT) != (ssize_t)sizeof *reply)
        return error_set(&reply->error, -ETIMEDOUT, "the CUDA worker did not answer");
    return reply->error.code;
}

void relay_make_id(struct relay *relay, struct buffer *out) {
    struct relay_reply reply;
    if (run_command(relay, RELAY_MAKE_ID, &reply) < 0)
        fail(relay, &reply.error);
    else
        buffer_add(out, reply.nccl_id, sizeof reply.nccl_id);
}

void relay_accept(struct relay *relay, struct span nccl_id) {
    pthread_mutex_lock(&relay->mutex);
    if (nccl_id.size != sizeof relay->nccl_id)
        give_up(relay, &(struct error){-ENODEV, "the first node of the relay cannot use NCCL"});
    else if (!relay->has_nccl_id)
        memcpy(relay->nccl_id, nccl_id.data, nccl_id.size);
    relay->has_nccl_id = true;
    pthread_cond_broadcast(&relay->changed);
    pthread_mutex_unlock(&relay->mutex);
}

static int read_slice(struct relay *relay, uint64_t start, uint64_t *bytes, struct error *err) {
    uint64_t begin = start + relay->command.rank * relay->command.slice,
             end = begin + relay->command.slice;
    int r = 0;
    for (size_t i = 0; r == 0 && i < relay->shared.count && relay->shared.at[i].place < end; i++) {
        const struct shared *at = &relay->shared.at[i];
        uint64_t from = MAX(begin, at->place), to = MIN(end, at->place + at->end - at->begin);
        if (from >= to)
            continue;
        r = reader_read(relay->reader, at->file, at->begin + from - at->place,
                        relay->batch + (from - start), to - from, err);
        *bytes += to - from;
    }
    return r;
}

/* Fetches the next batch. The mutex is held on entry and on return. */
static void fetch(struct relay *relay) {
    relay->fetching = true;
    uint64_t deadline = now_ms() + relay->command.timeout_ms + GRACE_MS, start = relay->fetched,
             bytes = 0;
    while (!relay->has_nccl_id && !relay->totals.fault.code)
        if (condition_wait_until(&relay->changed, &relay->mutex, deadline) != 0)
            give_up(relay,
                    &(struct error){-ETIMEDOUT, "the first node of the relay did not answer"});
    if (relay->totals.fault.code)
        return;
    pthread_mutex_unlock(&relay->mutex);

    struct relay_reply reply;
    memcpy(relay->command.nccl_id, relay->nccl_id, sizeof relay->nccl_id);
    int r = relay->joined ? 0 : run_command(relay, RELAY_JOIN, &reply);
    relay->joined = true;
    if (r == 0 && (r = read_slice(relay, start, &bytes, &reply.error)) == 0)
        r = run_command(relay, RELAY_EXCHANGE, &reply);

    pthread_mutex_lock(&relay->mutex);
    relay->totals.read += bytes;
    relay->fetching = false;
    relay->left = MIN(relay->batch_size, relay->total - start);
    relay->fetched += relay->batch_size;
    if (r < 0)
        give_up(relay, &reply.error);
    pthread_cond_broadcast(&relay->changed);
}

/* Takes bytes that lie within one batch. False if they are to be read from storage. */
static bool take(struct relay *relay, const struct shared *at, uint64_t offset, uint8_t *data,
                 size_t size) {
    uint64_t place = at->place + offset - at->begin;
    pthread_mutex_lock(&relay->mutex);
    while (!relay->totals.fault.code && place >= relay->fetched) {
        if (relay->left || relay->fetching)
            pthread_cond_wait(&relay->changed, &relay->mutex);
        else
            fetch(relay);
    }
    bool valid = !relay->totals.fault.code;
    pthread_mutex_unlock(&relay->mutex);
    if (!valid)
        return false;

    struct error err;
    memcpy(data, relay->batch + place % relay->batch_size, size);
    valid = reader_check(relay->reader, at->file, offset, (struct span){data, size}, &err) == 0;
    pthread_mutex_lock(&relay->mutex);
    if (!valid)
        give_up(relay, &(struct error){-EBADMSG, "a block arrived with the wrong checksum"});
    relay->totals.taken += valid ? size : 0;
    if ((relay->left -= round_up(size, relay->block)) == 0)
        pthread_cond_broadcast(&relay->changed);
    pthread_mutex_unlock(&relay->mutex);
    return valid;
}

/* Returns the file's first shared range that ends after this byte, or NULL. */
static const struct shared *find(const struct relay *relay, uint32_t file, uint64_t offset) {
    size_t low = 0, high = relay->shared.count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        const struct shared *at = &relay->shared.at[middle];
        if (at->file != file ? at->file < file : at->end <= offset)
            low = middle + 1;
        else
            high = middle;
    }
    return low < relay->shared.count && relay->shared.at[low].file == file ? &relay->shared.at[low]
                                                                           : NULL;
}

int relay_read(struct relay *relay, uint32_t file, uint64_t offset, uint8_t *data, size_t size,
               struct error *err) {
    for (size_t length; size; offset += length, data += length, size -= length) {
        const struct shared *at = find(relay, file, offset);
        bool shared = at && at->begin <= offset;
        length = at ? MIN(size, (shared ? at->end : at->begin) - offset) : size;
        if (shared)
            length = MIN(length,
                         relay->batch_size - (at->place + offset - at->begin) % relay->batch_size);
        if (shared && take(relay, at, offset, data, length))
            continue;
        if (reader_read(relay->reader, file, offset, data, length, err) < 0) {
            /* Later reads would wait for this one's share of the batch. */
            fail(relay, err);
            return error_code(err);
        }
        pthread_mutex_lock(&relay->mutex);
        relay->totals.read_alone += length;
        pthread_mutex_unlock(&relay->mutex);
    }
    return 0;
}

void relay_free(struct relay *relay, struct relay_totals *totals) {
    *totals = relay->totals;
    if (relay->socket >= 0)
        close(relay->socket);
    if (relay->memory >= 0)
        close(relay->memory);
    if (relay->batch != MAP_FAILED)
        munmap(relay->batch, relay->batch_size);
    pthread_cond_destroy(&relay->changed);
    vec_free(&relay->shared);
    free(relay);
}
