/* The root that a client has open, and how far a resume has got. Under the client's mutex. */
#pragma once

#include "client/lib/folder.h"
#include "client/lib/library.h"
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
    int64_t step; /* that was asked for */
    Pb__Offers *offers;
    bool has_given;
    struct tried_offer given; /* last */
    struct buffer folder;     /* of that */
    struct error failure;     /* of the last call */
    int query_code;           /* of the last description */

    VEC(struct tried_offer) passed_over;
    struct error first_damage;
    unsigned tries, changes; /* of the given offer; and of the root during a load */
    bool adoption_due;       /* a reader's resume has ended, and the root knows nothing of it yet */
};

struct client_root {
    bool open;
    bool reading; /* it is a reader, and has not saved yet */
    struct open_folder folder;
    Pb__RootOptions options;
    struct resume resume;
};

/* Tells the daemon of the root, if one is open. */
void root_announce(dcp_client *client);

/* Opens it anew if its path has come to mean another folder. */
int root_follow_path(dcp_client *client);
void root_forget(struct client_root *root);

/* A request has ended; `outcome` may be NULL. */
void resume_note(struct resume *resume, dcp_request *request, const Pb__Outcome *outcome);

/* Before a save: a reader claims the root, and has its resume take effect there. Every rank calls
 * it.
 */
int resume_start_writing(dcp_client *client);

/* The id of the snapshot on offer if the folder is that of its step, or else nothing. */
struct span resume_snapshot(const struct resume *resume, const char *folder);
void resume_forget(struct resume *resume);
