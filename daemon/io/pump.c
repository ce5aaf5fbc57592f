#include "daemon/io/pump.h"

static void proceed(struct pump *pump);

static struct pump_step *step_of(struct work *work) {
    return CONTAINER_OF(work, struct pump_step, work);
}

static void run_step(struct work *work) {
    struct pump_step *step = step_of(work);
    const struct pump *pump = step->pump;
    uint8_t *data = pump->lease->staging->data + step->begin % pump->lease->ring_size;
    size_t size = step->end - step->begin;
    step->result =
        pump->move
            ? pump->move(pump->move_context, step->segment, step->begin, data, size, &step->error)
            : stream_files_move(pump->files, step->segment, step->begin, data, size, &step->error);
}

static void run_open(struct work *work) {
    struct pump_step *step = step_of(work);
    step->result = stream_files_open(step->pump->files, &step->error);
}

static void run_share(struct work *work) {
    struct pump_step *step = step_of(work);
    step->result = stream_files_share(step->pump->files, &step->error);
}

static void run_close(struct work *work) {
    struct pump_step *step = step_of(work);
    step->result = stream_files_close(step->pump->files, &step->error);
}

static void run_discard(struct work *work) {
    stream_files_discard(step_of(work)->pump->files);
    step_of(work)->result = 0;
}

static void step_done(struct work *work) {
    struct pump_step *step = step_of(work);
    struct pump *pump = step->pump;
    struct error err = step->error;
    bool failed = step->result < 0;
    step->busy = false;
    pump->busy--;
    if (failed)
        pump->failed = true;
    else if (pump->phase != PUMP_RUNNING)
        pump->phase++;
    else if (work->run == run_share)
        pump->segment = pump->next = 0;
    else if (pump->bytes_moved && stream_files_reaches_storage(pump->files, step->segment->file))
        *pump->bytes_moved += step->end - step->begin;
    proceed(pump);
    pump->changed(pump->context, failed ? &err : NULL);
}

static void submit(struct pump *pump, void (*run)(struct work *), const struct segment *segment,
                   uint64_t begin, uint64_t end) {
    struct pump_step *step = pump->steps;
    while (step->busy)
        step++;
    step->work = (struct work){.run = run, .done = step_done};
    step->pump = pump;
    step->busy = true;
    step->segment = segment;
    step->begin = begin;
    step->end = end;
    pump->busy++;
    work_submit(pump->workers, &step->work);
}

/* Skips to the next byte that belongs to a file. NULL at the end of the stream. */
static const struct segment *next_segment(struct pump *pump) {
    const vec_segments *segments = pump->files->segments;
    for (; pump->segment < segments->count; pump->segment++) {
        const struct segment *segment = &segments->at[pump->segment];
        if (pump->in_second_pass && !stream_files_reaches_storage(pump->files, segment->file))
            continue;
        pump->next = MAX(pump->next, segment->stream_offset);
        if (pump->next < segment->stream_offset + segment->size)
            return segment;
    }
    pump->next = pump->files->stream_size;
    return NULL;
}

/* A store that takes whole parts gets them straight from the staging buffer, if that has the room.
 */
static uint64_t end_of_step(const struct pump *pump, const struct segment *segment) {
    const struct stream_files *files = pump->files;
    uint64_t chunk = pump->lease->chunk_size, ring = pump->lease->ring_size;
    uint64_t part = files->writing && !files->in_memory && files->store->ops->part_size
                        ? files->store->ops->part_size(segment->size)
                        : 0;
    if (!part || (ring < files->stream_size && ring < part + 2 * chunk))
        return round_down(pump->next, chunk) + chunk;
    return MIN(segment->stream_offset + round_down(pump->next - segment->stream_offset, part) +
                   part,
               round_down(pump->next, ring) + ring);
}

static void move_chunks(struct pump *pump) {
    bool writing = pump->files->writing;
    const struct segment *segment;
    while ((segment = next_segment(pump)) && pump->lease && pump->busy < pump->depth) {
        uint64_t end = MIN(end_of_step(pump, segment), segment->stream_offset + segment->size);
        if (round_up(end, BULK_ALIGNMENT) > pump->copied + (writing ? 0 : pump->lease->ring_size))
            return;
        submit(pump, run_step, segment, pump->next, end);
        pump->next = end;
    }
    if (!segment && !pump->busy && pump->files->sharing && !pump->in_second_pass) {
        pump->in_second_pass = true;
        submit(pump, run_share, NULL, 0, 0);
    } else if (!segment && !pump->busy) {
        pump->phase = PUMP_CLOSING;
        submit(pump, run_close, NULL, 0, 0);
    }
}

static void proceed(struct pump *pump) {
    if (pump->cancelled && !pump->busy && pump->phase < PUMP_DISCARDING) {
        pump->phase = PUMP_DISCARDING;
        submit(pump, run_discard, NULL, 0, 0);
    } else if (!pump->cancelled && !pump->failed && pump->phase == PUMP_RUNNING) {
        move_chunks(pump);
    }
}

void pump_start(struct pump *pump) {
    pump->phase = PUMP_OPENING;
    submit(pump, run_open, NULL, 0, 0);
}

void pump_feed(struct pump *pump, const struct lease *lease, uint64_t copied) {
    if (!pump->lease)
        pump->lease = lease;
    pump->copied = copied;
    proceed(pump);
}

uint64_t pump_limit(const struct pump *pump, const struct lease *lease) {
    uint64_t moved = pump->next;
    for (size_t i = 0; i < pump->depth; i++) {
        const struct pump_step *step = &pump->steps[i];
        if (step->segment && (step->busy || step->result < 0))
            moved = MIN(moved, step->begin);
    }
    uint64_t limit = moved + (pump->files->writing ? lease->ring_size : 0);
    return limit >= pump->files->stream_size ? pump->files->stream_size
                                             : round_down(limit, lease->chunk_size);
}

bool pump_drained(const struct pump *pump) {
    return pump->phase > PUMP_RUNNING;
}

void pump_cancel(struct pump *pump) {
    pump->cancelled = true;
    proceed(pump);
}
