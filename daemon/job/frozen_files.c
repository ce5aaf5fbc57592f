#include "daemon/job/frozen_files.h"

struct remembered_file {
    uint32_t rank, slot;
    struct frozen_file file;
};

bool frozen_files_apply(const struct round *round) {
    for (size_t i = 0; round->core.root && i < round->streams.count; i++)
        if (stream_files_has_frozen(&round->streams.at[i].files))
            return true;
    return false;
}

static struct frozen_file *find(const struct job *job, const struct stream_files *files,
                                size_t file) {
    for (size_t i = 0; i < job->frozen_files.count; i++) {
        struct remembered_file *at = &job->frozen_files.at[i];
        if (at->rank == files->rank && at->slot == files->rank_files->files.at[file].slot)
            return &at->file;
    }
    return NULL;
}

static bool offer_to_stream(const struct job *job, struct stream *stream) {
    struct stream_files *files = &stream->files;
    if (!stream_files_allow_sharing(files))
        return false;
    const struct snapshot_cache *cache = job_cache(job);
    if (cache && cache->policy.durable.step >= 0) {
        files->root = store_ref(cache->root.store);
        files->earlier_step = cache->policy.durable.step;
    }
    for (size_t file = 0; file < files->file_count; file++) {
        const struct frozen_file *earlier = find(job, files, file);
        if (earlier && earlier->folder) {
            files->sharing[file].file = *earlier;
            store_ref(earlier->folder);
        }
        /* A stream that passes through a smaller staging buffer cannot be read a second time. */
        if (files->rank_files->files.at[file].slot & SLOT_FROZEN &&
            stream->allocation->ring_size >= files->stream_size)
            files->sharing[file].plan = WRITE_UNLESS_SHARED;
    }
    return true;
}

bool frozen_files_offer(struct round *round) {
    const struct job *job = round->job;
    bool replicated = job_cache(job) && job_cache(job)->root.options.replicas &&
                      job->member.job.world_size > job->member.ranks.count;
    bool ok = true;
    for (size_t i = 0; ok && round->core.root && i < round->streams.count; i++) {
        struct stream *stream = &round->streams.at[i];
        if (!stream_files_has_frozen(&stream->files))
            continue;
        if (!member_round_in_memory(&round->core))
            ok = offer_to_stream(job, stream);
        else if (replicated)
            ok = stream_files_take_hashes(&stream->files);
    }
    return ok;
}

void frozen_files_remember(struct round *round) {
    struct job *job = round->job;
    for (size_t i = 0; i < round->streams.count; i++) {
        struct stream_files *files = &round->streams.at[i].files;
        for (size_t file = 0; files->sharing && file < files->file_count; file++) {
            struct frozen_file *written = &files->sharing[file].file, *own = find(job, files, file);
            struct remembered_file added = {.rank = files->rank,
                                            .slot = files->rank_files->files.at[file].slot};
            if (!written->folder || (!own && !vec_push(&job->frozen_files, added)))
                continue;
            own = own ? own : &vec_last(&job->frozen_files)->file;
            frozen_file_free(own);
            *own = *written;
            *written = (struct frozen_file){0};
        }
    }
}

void frozen_files_forget(struct job *job) {
    for (size_t i = 0; i < job->frozen_files.count; i++)
        frozen_file_free(&job->frozen_files.at[i].file);
    vec_free(&job->frozen_files);
}
