/* The root that a client has open, and how far a resume has got. Under the client's mutex. */
#pragma once

#include "client/lib/folder.h"
#include "client/lib/library.h"
#include "proto/root.h"

struct resume {
    bool active;
    int64_t step; /* that was asked for */
    Pb__Offers *offers;
    size_t given;         /* how many of them */
    struct buffer folder; /* that stands for the last of those */
    struct error failure; /* of the last call */
    int query_code;       /* of the last description */
    struct error first_damage;
};

struct client_root {
    bool open;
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

/* The id of the snapshot on offer if the folder stands for that, or else nothing. */
struct span resume_snapshot(const struct resume *resume, const char *folder);
void resume_forget(struct resume *resume);
