/* The root that a client has open, and how far its resume has got. The client's mutex guards
 * both. */
#pragma once

#include "client/lib/folder.h"
#include "client/lib/sender.h"
#include "common/format/checkpoint_index.h"
#include "common/format/root_names.h"

/* An offer that a resume has tried. */
struct tried_offer {
    int64_t step;
    struct checkpoint_id id; /* zero if its manifest could not be read */
    bool in_memory;
    bool damaged; /* it is certain that it will not load */
};

struct resume {
    bool active;
    int64_t step; /* the step that was asked for, or DCP_NEWEST */
    Pb__Offers *offers;
    bool has_current;
    struct tried_offer current; /* the latest offer that the caller was given */
    struct buffer folder;       /* the folder of `current` */
    struct error failure;       /* the result of the last collective call */
    int query_code;             /* the result of the last dcp_describe() */

    VEC(struct tried_offer) rejected;
    struct error first_damage;
    unsigned tries;    /* how often `current` has been offered */
    unsigned changes;  /* how often a step has gone from the root while it was being loaded */
    bool adoption_due; /* a reader's resume has ended, and has yet to take effect on the root */
};

struct open_root {
    bool open;
    bool reading; /* the job opened the root as a reader, and has not saved yet */
    struct open_folder folder;
    Pb__RootOptions options;
    struct resume resume;
};

/* Tells the daemon about the root, if one is open. */
void open_root_announce(struct open_root *root, struct sender *sender);

/* Closes the root's folder, and clears its resume. */
void open_root_clear(struct open_root *root);

/* Records how a request ended, if a resume is active. `outcome` may be NULL. `result` is the
 * request's error, which this sets if memory runs out. */
void resume_record_outcome(struct resume *resume, const Pb__Outcome *outcome, bool collective,
                           struct error *result);

/* Returns the id of the snapshot on offer if `folder` is that step's folder, or else an empty
 * span. */
struct span resume_snapshot(const struct resume *resume, const char *folder);

void resume_clear(struct resume *resume);
