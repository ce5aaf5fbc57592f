#include <inttypes.h>
#include <stdio.h>

#include "client/dcpctl/commands.h"
#include "client/dcpctl/daemons.h"
#include "client/dcpctl/output.h"
#include "common/cuda/transport.h"

static json_t *text_or_null(ProtobufCBinaryData text) {
    return text.len ? json_text(from_binary(text)) : json_null();
}

static json_t *transports_json(const Pb__Status__Job *job) {
    json_t *bytes = json_object();
    for (enum transport t = 0; t < MIN(job->n_transport_bytes, TRANSPORTS); t++)
        json_object_set_new(bytes, transport_name(t),
                            json_integer((json_int_t)job->transport_bytes[t]));
    return bytes;
}

static void print_error(const char *title, ProtobufCBinaryData name, ProtobufCBinaryData error) {
    if (!error.len)
        return;
    printf("\n%s %s: ", title, show_text(from_binary(name)).text);
    print_escaped("", from_binary(error));
}

static void print_transports(const Pb__Status__Job *job) {
    struct buffer text = {0};
    for (enum transport t = 0; t < MIN(job->n_transport_bytes, TRANSPORTS); t++)
        if (job->transport_bytes[t])
            buffer_print(&text, "%s%s by %s", text.count ? ", " : "",
                         show_size(job->transport_bytes[t]).text, transport_name(t));
    if (job->transport.len) {
        printf("\nGPU shards of %s: %s\n  the transport is %s",
               show_text(from_binary(job->name)).text, text.count ? buffer_text(&text) : "none yet",
               show_text(from_binary(job->transport)).text);
        print_escaped(", since ", from_binary(job->transport_reason));
    }
    buffer_free(&text);
}

static json_t *step_json(int64_t step) {
    return step < 0 ? json_null() : json_integer(step);
}

static json_t *root_json(const Pb__Status__Root *root) {
    json_t *snapshots = json_array();
    for (size_t i = 0; i < root->n_snapshots; i++)
        json_array_append_new(snapshots, json_integer(root->snapshots[i]));
    return json_pack("{so so sb so sI so so sI sI sI sI so}", "path", text_or_null(root->path),
                     "job", text_or_null(root->job), "in_use", root->in_use, "snapshots", snapshots,
                     "bytes", (json_int_t)root->bytes, "replicated", step_json(root->replicated),
                     "durable", step_json(root->durable), "taken", (json_int_t)root->taken,
                     "skipped", (json_int_t)root->skipped, "bytes_replicated",
                     (json_int_t)root->bytes_replicated, "replication_ms",
                     (json_int_t)root->replication_ms, "flush_error",
                     text_or_null(root->flush_error));
}

static void print_roots(const Pb__Status *status) {
    struct table table =
        TABLE("ROOT", "JOB", "IN MEMORY", "REPLICATED", "DURABLE", "SKIPPED", "SIZE");
    for (size_t i = 0; i < status->n_roots; i++) {
        const Pb__Status__Root *root = status->roots[i];
        table_text(&table, from_binary(root->path));
        table_cell(&table, "%s%s", show_text(from_binary(root->job)).text,
                   root->in_use ? "" : " (ended)");
        table_number(&table, root->n_snapshots ? root->snapshots[root->n_snapshots - 1] : -1);
        table_number(&table, root->replicated);
        table_number(&table, root->durable);
        table_cell(&table, "%" PRIu64, root->skipped);
        table_cell(&table, "%s", show_size(root->bytes).text);
    }
    putchar('\n');
    table_print(&table);
    for (size_t i = 0; i < status->n_roots; i++)
        print_error("failed flush of", status->roots[i]->path, status->roots[i]->flush_error);
}

static Pb__Status__JobStatistics job_statistics_of(const Pb__Status__Job *job) {
    return job->job_statistics
               ? *job->job_statistics
               : (Pb__Status__JobStatistics){.staged = -1, .replicated = -1, .durable = -1};
}

static json_t *members_json(const Pb__Status__Job *job) {
    json_t *members = json_array();
    for (size_t i = 0; i < job->n_members; i++)
        json_array_append_new(
            members, json_pack("{so si sb}", "node", text_or_null(job->members[i]->node), "ranks",
                               job->members[i]->ranks, "lost", job->members[i]->lost));
    return members;
}

static json_t *job_json(const Pb__Status__Job *job) {
    Pb__Status__JobStatistics statistics = job_statistics_of(job);
    json_t *last_save = statistics.saved_us
                            ? json_pack("{sI sf}", "bytes", (json_int_t)statistics.saved_bytes,
                                        "seconds", (double)statistics.saved_us / 1e6)
                            : json_null();
    return json_pack(
        "{so si si si sI sI sI sI so so so so so so sI so s{so so so} sI so}", "name",
        text_or_null(job->name), "world_size", job->world_size, "connected", job->connected,
        "in_flight", job->in_flight, "saves", (json_int_t)job->saves, "loads",
        (json_int_t)job->loads, "failures", (json_int_t)job->failures, "plans",
        (json_int_t)job->plans, "last_durable", text_or_null(job->last_durable), "last_error",
        text_or_null(job->last_error), "coordinator", text_or_null(job->coordinator), "gpu_bytes",
        transports_json(job), "gpu_transport", text_or_null(job->transport), "gpu_transport_reason",
        text_or_null(job->transport_reason), "waits", (json_int_t)job->waits, "members",
        members_json(job), "steps", "staged", step_json(statistics.staged), "replicated",
        step_json(statistics.replicated), "durable", step_json(statistics.durable),
        "durable_age_ms", (json_int_t)statistics.durable_age_ms, "last_save", last_save);
}

static json_t *status_json(const Pb__Status *status) {
    json_t *jobs = json_array(), *roots = json_array();
    for (size_t i = 0; i < status->n_roots; i++)
        json_array_append_new(roots, root_json(status->roots[i]));
    for (size_t i = 0; i < status->n_jobs; i++)
        json_array_append_new(jobs, job_json(status->jobs[i]));
    return json_pack(
        "{so so si so s{sI sI sI} sI sI sI sI sI so so}", "version", text_or_null(status->version),
        "node", text_or_null(status->node), "pid", status->pid, "cuda_worker_pid",
        status->cuda_worker_pid ? json_integer(status->cuda_worker_pid) : json_null(), "memory",
        "limit", (json_int_t)status->memory_limit, "held", (json_int_t)status->memory_held, "busy",
        (json_int_t)status->memory_busy, "bytes_written", (json_int_t)status->bytes_written,
        "bytes_read", (json_int_t)status->bytes_read, "bytes_relayed",
        (json_int_t)status->bytes_relayed, "write_rate", (json_int_t)status->write_rate,
        "read_rate", (json_int_t)status->read_rate, "jobs", jobs, "roots", roots);
}

static void print_steps(const Pb__Status *status) {
    struct table table = TABLE("JOB", "STAGED", "REPLICATED", "DURABLE", "AGE", "LAST SAVE HERE");
    for (size_t i = 0; i < status->n_jobs; i++) {
        Pb__Status__JobStatistics statistics = job_statistics_of(status->jobs[i]);
        table_text(&table, from_binary(status->jobs[i]->name));
        table_number(&table, statistics.staged);
        table_number(&table, statistics.replicated);
        table_number(&table, statistics.durable);
        if (statistics.durable >= 0 || statistics.saved_us)
            table_cell(&table, "%s",
                       show_duration(round_down(statistics.durable_age_ms, 1000)).text);
        else
            table_cell(&table, "-");
        if (statistics.saved_us)
            table_cell(
                &table, "%s at %s/s", show_size(statistics.saved_bytes).text,
                show_size(statistics.saved_bytes * 1000 / divide_up(statistics.saved_us, 1000))
                    .text);
        else
            table_cell(&table, "-");
    }
    putchar('\n');
    table_print(&table);
}

/* For a large job, this prints only the first few members and those that are lost. */
static void print_members(const Pb__Status__Job *job) {
    enum {
        SHOWN = 8
    };
    size_t hidden = 0;
    if (job->n_members < 2 && !job->coordinator.len)
        return;
    printf("\nmembers of %s:", show_text(from_binary(job->name)).text);
    for (size_t i = 0; i < job->n_members; i++) {
        const Pb__Status__Member *member = job->members[i];
        if (i >= SHOWN && !member->lost)
            hidden++;
        else
            printf("%s %s (%u rank%s%s)", i ? "," : "", show_text(from_binary(member->node)).text,
                   member->ranks, member->ranks == 1 ? "" : "s", member->lost ? ", lost" : "");
    }
    if (hidden)
        printf(" and %zu more", hidden);
    if (job->coordinator.len)
        printf("; the coordinator at %s knows the others",
               show_text(from_binary(job->coordinator)).text);
    putchar('\n');
}

static void print_jobs(const Pb__Status *status) {
    struct table table =
        TABLE("JOB", "RANKS", "IN FLIGHT", "SAVES", "LOADS", "FAILURES", "LAST DURABLE");
    for (size_t i = 0; i < status->n_jobs; i++) {
        const Pb__Status__Job *job = status->jobs[i];
        table_text(&table, from_binary(job->name));
        table_cell(&table, "%u of %u", job->connected, job->world_size);
        table_cell(&table, "%u", job->in_flight);
        table_cell(&table, "%" PRIu64, job->saves);
        table_cell(&table, "%" PRIu64, job->loads);
        table_cell(&table, "%" PRIu64, job->failures);
        table_text(&table, job->last_durable.len ? from_binary(job->last_durable) : span_of("-"));
    }
    table_print(&table);
    print_steps(status);
    for (size_t i = 0; i < status->n_jobs; i++) {
        print_members(status->jobs[i]);
        print_transports(status->jobs[i]);
        if (status->jobs[i]->waits)
            printf("\n%" PRIu64 " saves of %s have waited for storage to finish earlier ones\n",
                   status->jobs[i]->waits, show_text(from_binary(status->jobs[i]->name)).text);
        print_error("last error of", status->jobs[i]->name, status->jobs[i]->last_error);
    }
}

static void print_status(const Pb__Status *status, const char *socket) {
    printf("dcpd %s, pid %u", show_text(from_binary(status->version)).text, status->pid);
    if (status->node.len)
        printf(", on node %s", show_text(from_binary(status->node)).text);
    if (status->cuda_worker_pid)
        printf(", CUDA worker pid %u", status->cuda_worker_pid);
    if (*socket)
        printf("\naddress: unix:%s", show_text(span_of(socket)).text);
    printf("\nmemory:  %s in staging buffers, %s of it in use, of at most %s\n",
           show_size(status->memory_held).text, show_size(status->memory_busy).text,
           show_size(status->memory_limit).text);
    printf("storage: %s written, %s read", show_size(status->bytes_written).text,
           show_size(status->bytes_read).text);
    if (status->bytes_relayed)
        printf(", %s had from other nodes through NCCL", show_size(status->bytes_relayed).text);
    printf("\nrates:   %s/s written, %s/s read\n\n", show_size(status->write_rate).text,
           show_size(status->read_rate).text);
    if (status->n_jobs)
        print_jobs(status);
    else
        puts("no jobs");
    if (status->n_roots)
        print_roots(status);
}

static bool is_asked_for(const struct arguments *arguments, ProtobufCBinaryData job) {
    return !arguments->job || span_equal(from_binary(job), span_of(arguments->job));
}

/* Moves the jobs and roots that were asked for to the front, and leaves the others out of the
 * result, which borrows from `all`. */
static Pb__Status narrow(const struct arguments *arguments, Pb__Status *all) {
    Pb__Status status = *all;
    status.n_jobs = status.n_roots = 0;
    for (size_t i = 0; i < all->n_jobs; i++) {
        Pb__Status__Job *job = all->jobs[i];
        if (is_asked_for(arguments, job->name)) {
            all->jobs[i] = all->jobs[status.n_jobs];
            all->jobs[status.n_jobs++] = job;
        }
    }
    for (size_t i = 0; i < all->n_roots; i++) {
        Pb__Status__Root *root = all->roots[i];
        if (is_asked_for(arguments, root->job)) {
            all->roots[i] = all->roots[status.n_roots];
            all->roots[status.n_roots++] = root;
        }
    }
    return status;
}

/* Returns the first daemon's status with the jobs and roots of all daemons. Each daemon's own
 * status is under "daemons". */
static json_t *merged_json(json_t *each) {
    json_t *merged = json_deep_copy(json_array_get(each, 0));
    for (size_t i = 1; i < json_array_size(each); i++) {
        const json_t *other = json_array_get(each, i);
        json_array_extend(json_object_get(merged, "jobs"), json_object_get(other, "jobs"));
        json_array_extend(json_object_get(merged, "roots"), json_object_get(other, "roots"));
    }
    json_object_set(merged, "daemons", each);
    return merged;
}

static int show(const struct arguments *arguments, const vec_daemons *daemons, struct error *err) {
    json_t *each = json_array();
    size_t shown = 0;
    for (size_t i = 0; i < daemons->count; i++) {
        Pb__Status status = narrow(arguments, daemons->at[i].answer->status);
        const char *socket = daemons->at[i].connection.address.sun_path;
        if (arguments->job && !status.n_jobs && !status.n_roots)
            continue;
        if (arguments->json) {
            json_t *one = status_json(&status);
            json_object_set_new(one, "socket", *socket ? json_text(span_of(socket)) : json_null());
            json_array_append_new(each, one);
        } else {
            fputs(shown ? "\n" : "", stdout);
            print_status(&status, socket);
        }
        shown++;
    }
    int r = 0;
    if (!shown)
        r = error_set(err, -ENOENT, "there is no job '%s'; `dcpctl status` lists them",
                      arguments->job);
    else if (arguments->json)
        r = json_print(merged_json(each), err);
    json_decref(each);
    return r;
}

int command_status(const struct arguments *arguments, struct error *err) {
    vec_daemons daemons = {0};
    int r = daemons_find(arguments->address, &daemons, err);
    if (r == 0)
        r = show(arguments, &daemons, err);
    daemons_free(&daemons);
    return r;
}
