#include "daemon/transfer/pipeline.h"

static void start_next_steps(struct pipeline *pipeline);

static struct pipeline_step *step_of(struct work *work) {
    return CONTAINER_OF(work, struct pipeline_step, work);
}

static void run_step(struct work *work) {
    struct pipeline_step *step = step_of(work);
    const struct pipeline *pipeline = step->pipeline;
    uint8_t *data = allocation_address(pipeline->allocation, step->begin);
    size_t size = step->end - step->begin;
    step->result = pipeline->move ? pipeline->move(pipeline->move_context, step->segment,
                                                   step->begin, data, size, &step->error)
                                  : stream_files_move(pipeline->files, step->segment, step->begin,
                                                      data, size, &step->error);
}

static void run_open(struct work *work) {
    struct pipeline_step *step = step_of(work);
    step->result = stream_files_open(step->pipeline->files, &step->error);
}

static void run_share(struct work *work) {
    struct pipeline_step *step = step_of(work);
    step->result = stream_files_share(step->pipeline->files, &step->error);
}

static void run_close(struct work *work) {
    struct pipeline_step *step = step_of(work);
    step->result = stream_files_close(step->pipeline->files, &step->error);
}

static void run_discard(struct work *work) {
    stream_files_discard(step_of(work)->pipeline->files);
    step_of(work)->result = 0;
}

static void step_done(struct work *work) {
    struct pipeline_step *step = step_of(work);
    struct pipeline *pipeline = step->pipeline;
    struct error err = step->error;
    bool failed = step->result < 0;
    step->busy = false;
    pipeline->busy--;
    if (failed)
        pipeline->failed = true;
    else if (pipeline->phase != PIPELINE_RUNNING)
        pipeline->phase++;
    else if (work->run == run_share)
        pipeline->segment = pipeline->next = 0;
    else if (pipeline->bytes_moved &&
             stream_files_reaches_storage(pipeline->files, step->segment->file))
        *pipeline->bytes_moved += step->end - step->begin;
    start_next_steps(pipeline);
    pipeline->changed(pipeline->context, failed ? &err : NULL);
}

static void submit(struct pipeline *pipeline, void (*run)(struct work *),
                   const struct segment *segment, uint64_t begin, uint64_t end) {
    struct pipeline_step *step = pipeline->steps;
    while (step->busy)
        step++;
    step->work = (struct work){.run = run, .done = step_done};
    step->pipeline = pipeline;
    step->busy = true;
    step->segment = segment;
    step->begin = begin;
    step->end = end;
    pipeline->busy++;
    work_submit(pipeline->workers, &step->work);
}

/* Skips to the next byte that belongs to a file. NULL at the end of the stream. */
static const struct segment *next_segment(struct pipeline *pipeline) {
    const vec_segments *segments = pipeline->files->segments;
    for (; pipeline->segment < segments->count; pipeline->segment++) {
        const struct segment *segment = &segments->at[pipeline->segment];
        if (pipeline->in_second_pass &&
            !stream_files_reaches_storage(pipeline->files, segment->file))
            continue;
        pipeline->next = MAX(pipeline->next, segment->stream_offset);
        if (pipeline->next < segment->stream_offset + segment->size)
            return segment;
    }
    pipeline->next = pipeline->files->stream_size;
    return NULL;
}

/* A store that takes whole parts gets them straight from the staging buffer, if that has the room.
 */
static uint64_t end_of_step(const struct pipeline *pipeline, const struct segment *segment) {
    const struct stream_files *files = pipeline->files;
    uint64_t chunk = pipeline->allocation->chunk_size, ring = pipeline->allocation->ring_size;
    uint64_t part = files->writing && !files->in_memory && files->store->ops->part_size
                        ? files->store->ops->part_size(segment->size)
                        : 0;
    if (!part || (ring < files->stream_size && ring < part + 2 * chunk))
        return round_down(pipeline->next, chunk) + chunk;
    return MIN(segment->stream_offset + round_down(pipeline->next - segment->stream_offset, part) +
                   part,
               round_down(pipeline->next, ring) + ring);
}

static void move_chunks(struct pipeline *pipeline) {
    bool writing = pipeline->files->writing;
    const struct segment *segment;
    while ((segment = next_segment(pipeline)) && pipeline->allocation &&
           pipeline->busy < pipeline->depth) {
        uint64_t end = MIN(end_of_step(pipeline, segment), segment->stream_offset + segment->size);
        if (round_up(end, BULK_ALIGNMENT) >
            pipeline->copied + (writing ? 0 : pipeline->allocation->ring_size))
            return;
        submit(pipeline, run_step, segment, pipeline->next, end);
        pipeline->next = end;
    }
    if (!segment && !pipeline->busy && pipeline->files->sharing && !pipeline->in_second_pass) {
        pipeline->in_second_pass = true;
        submit(pipeline, run_share, NULL, 0, 0);
    } else if (!segment && !pipeline->busy) {
        pipeline->phase = PIPELINE_CLOSING;
        submit(pipeline, run_close, NULL, 0, 0);
    }
}

static void start_next_steps(struct pipeline *pipeline) {
    if (pipeline->cancelled && !pipeline->busy && pipeline->phase < PIPELINE_DISCARDING) {
        pipeline->phase = PIPELINE_DISCARDING;
        submit(pipeline, run_discard, NULL, 0, 0);
    } else if (!pipeline->cancelled && !pipeline->failed && pipeline->phase == PIPELINE_RUNNING) {
        move_chunks(pipeline);
    }
}

void pipeline_start(struct pipeline *pipeline) {
    pipeline->phase = PIPELINE_OPENING;
    submit(pipeline, run_open, NULL, 0, 0);
}

void pipeline_feed(struct pipeline *pipeline, const struct allocation *allocation,
                   uint64_t copied) {
    if (!pipeline->allocation)
        pipeline->allocation = allocation;
    pipeline->copied = copied;
    start_next_steps(pipeline);
}

uint64_t pipeline_moved(const struct pipeline *pipeline) {
    uint64_t moved = pipeline->next;
    for (size_t i = 0; i < pipeline->depth; i++) {
        const struct pipeline_step *step = &pipeline->steps[i];
        if (step->segment && (step->busy || step->result < 0))
            moved = MIN(moved, step->begin);
    }
    return moved;
}

uint64_t pipeline_limit(const struct pipeline *pipeline, const struct allocation *allocation) {
    uint64_t limit =
        pipeline_moved(pipeline) + (pipeline->files->writing ? allocation->ring_size : 0);
    return limit >= pipeline->files->stream_size ? pipeline->files->stream_size
                                                 : round_down(limit, allocation->chunk_size);
}

bool pipeline_drained(const struct pipeline *pipeline) {
    return pipeline->phase > PIPELINE_RUNNING;
}

void pipeline_cancel(struct pipeline *pipeline) {
    pipeline->cancelled = true;
    start_next_steps(pipeline);
}
