#include <inttypes.h>
#include <stdio.h>

#include "client/dcpctl/commands.h"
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

static void print_transports(const Pb__Status__Job *job) {
    struct buffer text = {0};
    for (enum transport t = 0; t < MIN(job->n_transport_bytes, TRANSPORTS); t++)
        if (job->transport_bytes[t])
            buffer_print(&text, "%s%s by %s", text.count ? ", " : "",
                         show_size(job->transport_bytes[t]).text, transport_name(t));
    if (text.count)
        printf("\nGPU shards of %s: %s\n", show_text(from_binary(job->name)).text,
               buffer_text(&text));
    buffer_free(&text);
}

static json_t *status_json(const Pb__Status *status) {
    json_t *jobs = json_array();
    for (size_t i = 0; i < status->n_jobs; i++) {
        const Pb__Status__Job *job = status->jobs[i];
        json_array_append_new(
            jobs,
            json_pack("{so si si si sI sI sI sI so so so so}", "name", text_or_null(job->name),
                      "world_size", job->world_size, "connected", job->connected, "in_flight",
                      job->in_flight, "saves", (json_int_t)job->saves, "loads",
                      (json_int_t)job->loads, "failures", (json_int_t)job->failures, "plans",
                      (json_int_t)job->plans, "last_durable", text_or_null(job->last_durable),
                      "last_error", text_or_null(job->last_error), "coordinator",
                      text_or_null(job->coordinator), "gpu_bytes", transports_json(job)));
    }
    return json_pack("{so si so s{sI sI sI} sI sI sI so}", "version", text_or_null(status->version),
                     "pid", status->pid, "cuda_worker_pid",
                     status->cuda_worker_pid ? json_integer(status->cuda_worker_pid) : json_null(),
                     "memory", "limit", (json_int_t)status->memory_limit, "held",
                     (json_int_t)status->memory_held, "busy", (json_int_t)status->memory_busy,
                     "bytes_written", (json_int_t)status->bytes_written, "bytes_read",
                     (json_int_t)status->bytes_read, "bytes_relayed",
                     (json_int_t)status->bytes_relayed, "jobs", jobs);
}

static void print_jobs(const Pb__Status *status) {
    static const char *const titles[] = {"JOB",   "RANKS",    "IN FLIGHT",   "SAVES",
                                         "LOADS", "FAILURES", "LAST DURABLE"};
    struct table table = {.columns = COUNT_OF(titles)};
    for (size_t i = 0; i < COUNT_OF(titles); i++)
        table_cell(&table, "%s", titles[i]);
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
    for (size_t i = 0; i < status->n_jobs; i++) {
        print_transports(status->jobs[i]);
        struct buffer text = {0};
        buffer_add_escaped(&text, from_binary(status->jobs[i]->last_error));
        if (text.count)
            printf("\nlast error of %s: %s\n", show_text(from_binary(status->jobs[i]->name)).text,
                   buffer_text(&text));
        buffer_free(&text);
    }
}

static void print_status(const Pb__Status *status) {
    printf("dcpd %s, pid %u", show_text(from_binary(status->version)).text, status->pid);
    if (status->cuda_worker_pid)
        printf(", CUDA worker pid %u", status->cuda_worker_pid);
    printf("\nmemory:  %s in images, %s of it in use, of at most %s\n",
           show_size(status->memory_held).text, show_size(status->memory_busy).text,
           show_size(status->memory_limit).text);
    printf("storage: %s written, %s read", show_size(status->bytes_written).text,
           show_size(status->bytes_read).text);
    if (status->bytes_relayed)
        printf(", %s had from other nodes through NCCL", show_size(status->bytes_relayed).text);
    puts("\n");
    if (status->n_jobs)
        print_jobs(status);
    else
        puts("no jobs");
}

static int show(const struct arguments *arguments, const Pb__Status *all, struct error *err) {
    Pb__Status status = *all;
    status.jobs = new_array(all->n_jobs, sizeof *status.jobs);
    if (!status.jobs)
        return error_memory(err);
    status.n_jobs = 0;
    for (size_t i = 0; i < all->n_jobs; i++)
        if (!arguments->job || span_equal(from_binary(all->jobs[i]->name), span_of(arguments->job)))
            status.jobs[status.n_jobs++] = all->jobs[i];
    int r = 0;
    if (arguments->job && !status.n_jobs)
        r = error_set(err, -ENOENT, "there is no job '%s'; `dcpctl status` lists them",
                      arguments->job);
    else if (arguments->json)
        r = json_print(status_json(&status), err);
    else
        print_status(&status);
    free(status.jobs);
    return r;
}

int command_status(const struct arguments *arguments, struct error *err) {
    Dcpd__StatusRequest request = DCPD__STATUS_REQUEST__INIT;
    Pb__FromDaemon *answer;
    int r = ask_daemon(arguments, TO_DAEMON(1, STATUS, status, &request), &answer, err);
    if (r < 0)
        return r;
    r = show(arguments, answer->status, err);
    message_free(answer);
    return r;
}
