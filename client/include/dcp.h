/* libdcp: checkpoints for distributed training, saved and loaded by the node's dcpd.
 *
 * Functions that return int give a negative errno on failure, leave their outputs alone, and set
 * the text of dcp_last_error(). A client and its requests may be used from any thread; a state from
 * one at a time. None of them works in a child after fork(). */
#ifndef DCP_H
#define DCP_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct dcp_client dcp_client;
typedef struct dcp_state dcp_state;
typedef struct dcp_request dcp_request;

const char *dcp_version(void);

/* Says why this thread's last failed call failed. The text is valid until the thread's next
 * call. */
const char *dcp_last_error(void);

/* ---- Connecting ---- */

struct dcp_options {
    size_t size; /* of this struct, so that it can grow */
    uint32_t rank, world_size;
    /* Must be the same on all ranks of a launch, and different for each launch. A job of one rank
     * needs none. */
    const char *attempt;
    const char *job; /* the same on all ranks; default: DCPD_JOB, else the program's name */
    /* "unix:PATH" or "tcp:HOST:PORT"; default: DCPD_ADDRESS, else the user's service, else an
     * embedded daemon. */
    const char *address;
    /* How long to wait for another rank, or for progress; default: DCPD_TIMEOUT, else 10 min. */
    uint64_t timeout_ms;

    /* A job on several nodes finds its coordinator in one of two ways. If the daemons run with
     * --peer-listen, every rank sets `coordinator` to the "HOST[:PORT]" of rank 0's daemon. With
     * any daemons, rank 0 may set `many_nodes` instead and pass dcp_ticket() to the other ranks,
     * which set `coordinator` to that ticket. */
    const char *coordinator;
    int many_nodes;

    /* Set this if the launcher ends all ranks when one exits, and may start them again with the
     * same attempt. Ranks that connect after one has exited then form a new job. */
    int attempt_repeats;
};

static inline struct dcp_options dcp_default_options(void) {
    struct dcp_options options;
    memset(&options, 0, sizeof options);
    options.size = sizeof options;
    options.world_size = 1;
    return options;
}

/* Sets rank, world size, attempt and coordinator from the variables of torchrun, Kubernetes'
 * training operators or Slurm. Returns 1, or 0 if there are no such variables. DCPD_ATTEMPT and
 * DCPD_COORDINATOR override them. The strings are valid until the next call. */
int dcp_launcher_options(struct dcp_options *options);

/* `options` may be NULL for a job of one rank. Does not wait for the other ranks. If a daemon of
 * the job is restarted, the ranks connect again by themselves. */
int dcp_connect(const struct dcp_options *options, dcp_client **out);

/* Returns the ticket of a client that has set `many_nodes`, or else "". The ticket holds the
 * attempt's TLS key, and lives as long as the client. */
const char *dcp_ticket(const dcp_client *client);

/* From now on, libdcp keeps the warnings of a save or load for dcp_request_notices(), and does not
 * print them. */
void dcp_keep_notices(dcp_client *client);

/* Waits for the requests in flight, then frees the client. Fails if a save failed after its request
 * had been freed. Requests may still be waited for and must still be freed. */
int dcp_disconnect(dcp_client *client);

/* ---- Describing a state ---- */

enum dcp_dtype {
    DCP_BOOL = 1,
    DCP_UINT8,
    DCP_INT8,
    DCP_UINT16,
    DCP_INT16,
    DCP_UINT32,
    DCP_INT32,
    DCP_UINT64,
    DCP_INT64,
    DCP_FLOAT16,
    DCP_BFLOAT16,
    DCP_FLOAT32,
    DCP_FLOAT64,
    DCP_COMPLEX32,
    DCP_COMPLEX64,
    DCP_COMPLEX128,
    DCP_FLOAT8_E4M3FN,
    DCP_FLOAT8_E5M2
    /* dcp_dtype_by_name() knows the rarer ones. */
};

/* Names are PyTorch's, such as "bfloat16". These return 0 or NULL for what is no dtype. */
int dcp_dtype_by_name(const char *name);
const char *dcp_dtype_name(int dtype);
size_t dcp_dtype_size(int dtype);

enum dcp_key_kind {
    DCP_KEY_NAME = 1, /* a string key of a mapping, in UTF-8 */
    DCP_KEY_NUMBER,   /* an integer key of a mapping */
    DCP_KEY_LIST,     /* a position in a list */
    DCP_KEY_TUPLE,    /* a position in a tuple */
    DCP_KEY_RANK      /* this rank's number, above state that differs by rank, like a loader's */
};

/* A state is a tree, and an array of keys is the path to one of its leaves. */
struct dcp_key {
    enum dcp_key_kind kind;
    const char *name; /* needs no NUL */
    int64_t number;   /* for a name, its length */
};

static inline struct dcp_key dcp_name(const char *name) {
    struct dcp_key key = {DCP_KEY_NAME, name, (int64_t)strlen(name)};
    return key;
}

static inline struct dcp_key dcp_position(int64_t position) {
    struct dcp_key key = {DCP_KEY_LIST, NULL, position};
    return key;
}

enum dcp_memory {
    DCP_HOST,
    DCP_CUDA
};

/* A box of a tensor that this rank holds. The arrays have one number for each dimension. */
struct dcp_shard {
    void *data;             /* the box's first element */
    const uint64_t *offset; /* NULL for zeros */
    const uint64_t *extent; /* NULL for the tensor's shape */
    const int64_t *strides; /* in elements; NULL for row-major */
    enum dcp_memory memory;
    /* For DCP_CUDA: copies follow the work that is on this CUstream at the save or load. */
    void *stream;
};

enum dcp_value_type {
    DCP_NONE,
    DCP_BOOLEAN, /* in `integer` */
    DCP_INTEGER,
    DCP_REAL,
    DCP_STRING, /* UTF-8 in `data` and `size`; one that is read back is followed by a NUL */
    DCP_BYTES,
    DCP_ENCODED /* any value, containers included, encoded as docs/format.md describes */
};

struct dcp_value {
    enum dcp_value_type type;
    int64_t integer;
    double real;
    const void *data;
    size_t size;
};

int dcp_state_new(dcp_state **out);

/* May be called while a request uses the state. The state is then freed when the request is done
 * with it. */
void dcp_state_free(dcp_state *state);

/* These return the new leaf's number. Leaves count from 0, in the order in which they are added.
 * All arguments are copied. `value` may be NULL for a value that is to be loaded. */
int dcp_state_add_tensor(dcp_state *state, const struct dcp_key *path, size_t depth, int dtype,
                         size_t dims, const uint64_t *shape);
int dcp_state_add_value(dcp_state *state, const struct dcp_key *path, size_t depth,
                        const struct dcp_value *value);

/* A rank may hold none, one or several shards of a tensor. The data is borrowed by each save until
 * it is staged, and by each load until it is done. */
int dcp_state_add_shard(dcp_state *state, int leaf, const struct dcp_shard *shard);

/* Hints that the tensor is not being trained. Such tensors get files of their own. A root's step
 * shares such a file with the previous step if the bytes turn out to be the same. */
int dcp_state_set_frozen(dcp_state *state, int leaf, int frozen);

/* A save compares each tensor that several ranks hold whole, and keeps every rank's if they differ.
 * Above 64 KiB it compares a sample, which suits the replicas of weights. This call has it compare
 * every byte, at the cost of reading them before the save is sent. All ranks make the same call. */
int dcp_state_compare_all_bytes(dcp_state *state, int leaf);

/* Gives every shard a new address, in the order in which the shards were added. Reusing a state
 * this way spares libdcp and the daemons from planning again. */
int dcp_state_set_data(dcp_state *state, void *const *data, size_t count);

int dcp_state_set_value(dcp_state *state, int leaf, const struct dcp_value *value);

/* dcp_state_get_value() gives a container as DCP_ENCODED, and dcp_state_get_encoded() gives every
 * value so. The data is valid until the value changes. */
int dcp_state_get_value(const dcp_state *state, int leaf, struct dcp_value *out);
int dcp_state_get_encoded(const dcp_state *state, int leaf, struct dcp_value *out);

#define DCP_MAX_DEPTH 128

/* Its pointers are valid until the state changes. */
struct dcp_leaf {
    int dtype; /* 0 for a value */
    size_t dims;
    const uint64_t *shape;
    size_t depth;
    struct dcp_key path[DCP_MAX_DEPTH];
};

size_t dcp_state_leaf_count(const dcp_state *state);
int dcp_state_get_leaf(const dcp_state *state, int leaf, struct dcp_leaf *out);

/* Returns the leaf's number, or -ENOENT. */
int dcp_state_find(const dcp_state *state, const struct dcp_key *path, size_t depth);

/* Returns how many leaves the last load with DCP_ALLOW_MISSING left unchanged, and gives their
 * numbers. */
size_t dcp_state_missing(const dcp_state *state, const uint32_t **leaves);

/* Returns how many ranks saved the checkpoint that dcp_describe() has described, or 0 if dcpd did
 * not write it. */
uint32_t dcp_state_saved_world_size(const dcp_state *state);

/* Returns 1 if dcp_describe() has described the shards of PyTorch's HuggingFaceStorageWriter, which
 * record no shapes. The described shapes then cover only the files that are there, so check them
 * against your own. Otherwise returns 0. */
int dcp_state_shapes_inferred(const dcp_state *state);

/* For loads of quantized safetensors. `block_size` is the number of rows and columns under one
 * scale; 0 means what config.json says, or else 128. Scaled numbers are rounded to `through_dtype`
 * before the tensor's own dtype; 0 means no such rounding. */
int dcp_state_set_scaling(dcp_state *state, uint32_t block_size, int through_dtype);

/* ---- Nested state ----
 *
 * A tree of mappings, lists and tuples with tensors and values in them. */

typedef struct dcp_tree dcp_tree;

enum dcp_tree_kind {
    DCP_TREE_VALUE,
    DCP_TREE_TENSOR,
    DCP_TREE_MAPPING,
    DCP_TREE_LIST,
    DCP_TREE_TUPLE,
    DCP_TREE_RANKS /* its keys are of DCP_KEY_RANK */
};

struct dcp_tensor {
    int dtype;
    size_t dims;
    const uint64_t *shape;
    size_t shard_count;
    const struct dcp_shard *shards;
};

/* Creates a tree that is an empty mapping. */
int dcp_tree_new(dcp_tree **out);
void dcp_tree_free(dcp_tree *tree);

/* These replace what is at the path, create the containers on the way to it, and pad a list with
 * None. A None on the way is replaced. Any other leaf on the way, or a container of another kind,
 * gives -ENOTDIR. Everything but a shard's data is copied. An encoded container becomes containers
 * of the tree. */
int dcp_tree_set_tensor(dcp_tree *tree, const struct dcp_key *path, size_t depth,
                        const struct dcp_tensor *tensor);
int dcp_tree_set_value(dcp_tree *tree, const struct dcp_key *path, size_t depth,
                       const struct dcp_value *value);

/* Returns the sub-tree, which is valid until it is replaced. Returns NULL for a missing key, a
 * position out of range or a path through a leaf. */
dcp_tree *dcp_tree_get(dcp_tree *tree, const struct dcp_key *path, size_t depth);

enum dcp_tree_kind dcp_tree_kind(const dcp_tree *tree);

/* Returns NULL unless the tree is a tensor. */
const struct dcp_tensor *dcp_tree_tensor(const dcp_tree *tree);

/* Gives a value, or a container without tensors as DCP_ENCODED. The data is valid until the next
 * such call on this sub-tree, or until the sub-tree is replaced. */
int dcp_tree_value(dcp_tree *tree, struct dcp_value *out);

enum dcp_traversal {
    /* A container with no tensor in it is one leaf. */
    DCP_TO_TENSORS,
    /* Like DCP_TO_TENSORS, but non-empty mappings, and lists that hold one, are entered too. */
    DCP_INTO_MAPPINGS
};

/* Visits the leaves in the order in which they were added. Stops at a result other than 0, and
 * returns that result. */
typedef int dcp_visitor(void *context, const struct dcp_key *path, size_t depth, dcp_tree *leaf);
int dcp_tree_traverse(dcp_tree *tree, enum dcp_traversal rule, dcp_visitor *visit, void *context);

/* Creates a state, to save or to load into, from the leaves that DCP_INTO_MAPPINGS visits. */
int dcp_tree_to_state(dcp_tree *tree, dcp_state **out);

/* Puts every leaf of a state into the tree, as is needed after a load or dcp_describe(). */
int dcp_tree_set_state(dcp_tree *tree, const dcp_state *state);

/* ---- Saving and loading ----
 *
 * Wherever a folder goes, "s3://BUCKET/PREFIX" does too, with this process's AWS settings.
 *
 * Every rank of a job makes the same saves and loads in the same order, and all get one outcome,
 * also when the call fails at once on one of them. A call returns when its request is sent; before
 * that it waits until the client's previous save is staged or its previous load is done, and
 * fewer than 256 requests are in flight. The state cannot be changed (-EBUSY) while its data is
 * borrowed. */

/* A flag for a trainer that goes on during the copy. The request reaches DCP_COPIED as soon as this
 * rank's copy is done. The save fails with -ETXTBSY if a sample of a shard shows that the shard
 * changed before then. */
#define DCP_LAZY 4u
/* Like DCP_LAZY, but from DCP_COPIED on the save waits for dcp_request_confirm(). */
#define DCP_CONFIRM 8u

/* Creates the folder and its parents, and replaces a checkpoint that is there. */
int dcp_save(dcp_client *client, dcp_state *state, const char *folder, unsigned flags,
             dcp_request **out);

#define DCP_ALLOW_MISSING 1u
#define DCP_ALLOW_RESIZE 2u /* load rank-local leaves that another number of ranks has saved */
#define DCP_AS_STORED 4u    /* apply no scales to quantized tensors */

/* Fills the state's shards and values, whatever their sharding and floating-point dtype was at the
 * save. `folder` holds a checkpoint of dcpd's or of PyTorch's, or safetensors files, or is one such
 * file. With `described` (see dcp_describe()), fails with -ESTALE unless the folder still holds
 * that very checkpoint. */
int dcp_load(dcp_client *client, dcp_state *state, const char *folder, unsigned flags,
             const dcp_state *described, dcp_request **out);

/* Takes the place of a save or load that this rank cannot make. The other ranks' calls fail with
 * this reason. */
int dcp_refuse(dcp_client *client, const char *reason);

/* Adds a checkpoint's tensors, without shards, and its values to an empty state. It adds the
 * sub-trees with the given dotted names, or everything if `keys` is NULL. Unless `dtype` is 0,
 * floating-point tensors get that dtype, and quantized tensors are described as they are after
 * scaling. Involves no other rank. */
int dcp_describe(dcp_client *client, dcp_state *state, const char *folder, const char *const *keys,
                 size_t key_count, int dtype, dcp_request **out);

/* Asks for the names in a folder, which dcp_request_names() then gives. Involves no other rank. */
int dcp_list(dcp_client *client, const char *folder, dcp_request **out);

struct dcp_rename {
    const char *from, *to; /* a tensor's name, or levels that names start with; "" for none */
};

struct dcp_file_index {
    const char *name;
    uint32_t index; /* from 1 */
};

#define DCP_KEEP_WRAPPERS 1u   /* leave levels such as "_orig_mod." in the names */
#define DCP_DISCARD_SOURCE 2u  /* then remove the checkpoint, a folder within `out` */
#define DCP_ASSUME_COMPLETE 4u /* accept inferred shapes: see dcp_state_shapes_inferred() */

/* Zero the struct, then set `size` and `out`. */
struct dcp_export {
    size_t size; /* of this struct, so that it can grow */
    const char *out;
    const char *key;        /* the dotted name of a sub-tree; the exported names leave it out */
    int dtype;              /* for floating-point and quantized tensors */
    uint64_t max_file_size; /* default: 5 GB */
    const struct dcp_rename *renames;
    size_t rename_count;
    const struct dcp_file_index *indexes; /* in the place of max_file_size */
    size_t index_count;
    const char *copy_from; /* a folder with config and tokenizer files */
    unsigned flags;
};

/* Writes a checkpoint's tensors, whole, as a Hugging Face folder. Involves no other rank. */
int dcp_export(dcp_client *client, const char *folder, const struct dcp_export *options,
               dcp_request **out);

/* Saves and then exports. The request is done when both are. Only rank 0's options count. */
int dcp_save_and_export(dcp_client *client, dcp_state *state, const char *folder, unsigned flags,
                        const struct dcp_export *options, dcp_request **out);

enum dcp_milestone {
    DCP_STAGED, /* the daemons hold all ranks' bytes: the data may change, the trainer may die */
    DCP_DONE,   /* a save is durable; a load or a description is in place */
    DCP_COPIED  /* this rank's data may change. Only a lazy save gets here before it is staged */
};

#define DCP_PENDING 1
#define DCP_FOREVER (-1)

/* Returns 0 at the milestone, DCP_PENDING if `timeout_ms` pass first, or the request's failure.
 * Even DCP_FOREVER ends: the request fails when its own deadlines pass. */
int dcp_wait(dcp_request *request, enum dcp_milestone milestone, int64_t timeout_ms);

/* Call this after DCP_COPIED. With `changed` NULL, the save goes on. Otherwise it fails, and
 * `changed` is the name of a tensor that the caller knows to have changed. */
void dcp_request_confirm(dcp_request *request, const char *changed);

/* Gives the progress of dcp_export() in bytes, or on rank 0 that of its node's share of a load.
 * Both numbers are 0 at first. */
void dcp_request_progress(dcp_request *request, uint64_t *done, uint64_t *total);

/* Gives dotted names once the request is done. For a load, they are the saved leaves that no rank
 * has loaded. For rank 0's save, they are the values and whole tensors that differed between the
 * ranks which hold them; each rank's version is saved, and dcp_load() gives the lowest rank's. The
 * names lie end to end, each with a NUL, and live as long as the request. Returns their size in
 * bytes. */
size_t dcp_request_names(dcp_request *request, const char **names);

/* Gives the warnings that were kept after dcp_keep_notices(), in the form of
 * dcp_request_names(). */
size_t dcp_request_notices(dcp_request *request, const char **notices);

/* How a save went. The times are in seconds, and follow each other from the call to its end. */
struct dcp_report {
    size_t size;         /* of this struct, so that it can grow; the caller sets it */
    uint64_t bytes;      /* in the shard files of all ranks */
    uint64_t rank_bytes; /* in this rank's */
    double plan;         /* waiting for the other ranks' calls, and for the plan */
    double copy;         /* until it was staged */
    double write;        /* until this node's files were synced */
    double commit;       /* until it was durable, which waits for the other nodes' files */
};

/* Fails with -ENODATA unless the request is a save that has succeeded. */
int dcp_request_report(dcp_request *request, struct dcp_report *report);

/* A staged save goes on; anything else that is unfinished is cancelled on all ranks. Afterwards the
 * state's data is no longer touched. */
void dcp_request_free(dcp_request *request);

/* ---- Roots ----
 *
 * A root is the folder of a run's step-N checkpoints. The daemons keep its snapshots, flush the
 * newest if the trainers die, and remove old checkpoints. A client has one root open at a time, and
 * one thread calls these. */

#define DCP_REPLICAS_IF_ROOM (-1)

struct dcp_root_options {
    size_t size;           /* of this struct, so that it can grow */
    int snapshots;         /* saves stay in memory, and DCP_TO_MEMORY may be used */
    int replicas;          /* on how many other nodes; default: one, if the memory allows */
    uint64_t replica_rate; /* bytes a second into each node; default: no limit */
    uint32_t keep;         /* how many of the newest checkpoints stay; default: all */
    uint64_t keep_every;   /* steps that are multiples of this stay as well */
    /* A reader claims nothing and changes nothing until its first save, so it may resume beside a
     * running job. It resumes from storage only, and a rollback takes effect at that save. */
    int reader;
};

static inline struct dcp_root_options dcp_default_root_options(void) {
    struct dcp_root_options options;
    memset(&options, 0, sizeof options);
    options.size = sizeof options;
    options.replicas = DCP_REPLICAS_IF_ROOM;
    return options;
}

/* Creates the folder. `options` may be NULL. Involves no other rank: the job claims the root at its
 * first save or, unless it is a reader, resume. That fails with -EBUSY if another job is running
 * there. */
int dcp_root_open(dcp_client *client, const char *root, const struct dcp_root_options *options);

/* Returns how many steps dcpd or PyTorch has committed in a root, and stores the first `room` of
 * them in ascending order. With a `pin`, only the step that has it counts. Only a URL needs a
 * daemon. */
int dcp_root_steps(const char *root, const char *pin, int64_t *steps, size_t room);

#define DCP_TO_MEMORY 1u /* a snapshot, which is done once it is complete or has been skipped */
/* Copy nothing, but fail if the ranks' states do not fit together, or with -ENOMEM if the root's
 * snapshots would not fit. */
#define DCP_REHEARSE 2u
/* With DCP_REHEARSE: also get the memory for saves of this state ready, in the background. */
#define DCP_PREPARE 16u

/* As dcp_save(), to root/step-N. With a `pin`, the step stays until a later one gets that pin. */
int dcp_root_save(dcp_client *client, dcp_state *state, int64_t step, unsigned flags,
                  const char *pin, dcp_request **out);

#define DCP_KEEP_SNAPSHOTS 1u /* for the next attempt, as if the trainer had died */

/* Waits for the requests in flight, then starts a request that is done when the newest snapshot is
 * durable. Involves no other rank. dcp_disconnect() closes a root that is still open. */
int dcp_root_close(dcp_client *client, unsigned flags, dcp_request **out);

/* Once the closing of a root is done: returns the newest step that the job knows to be durable, or
 * -1. */
int64_t dcp_request_step(dcp_request *request);

/* Once a snapshot is done: returns whether it was skipped, for lack of memory or because a daemon
 * went away. */
int dcp_request_skipped(dcp_request *request);

/* Once a save is done: gives what the user should be told, in the form of dcp_request_names(). */
size_t dcp_request_warnings(dcp_request *request, const char **warnings);

#define DCP_NEWEST (-1)

struct dcp_offer {
    int64_t step;
    int in_memory;
    /* The step's folder, valid until the next offer. While it is on offer, dcp_describe() and
     * dcp_load() of this very path read the snapshot if `in_memory` is set. */
    const char *folder;
};

/* Loads the newest step that is complete, in memory or on storage, and passes over damaged ones
 * with a warning on standard error. The step in `out` is -1 if the root has none. Any other `step`
 * than DCP_NEWEST rolls the root back to that one. Every rank calls it. */
int dcp_resume(dcp_client *client, dcp_state *state, int64_t step, struct dcp_offer *out);

/* dcp_resume() in parts, for a state that depends on what was saved. Call dcp_resume_begin() and
 * wait. While dcp_resume_next() returns 1, load its offer, and stop if the load succeeds. Then call
 * dcp_resume_end() and wait. After an I/O error, dcp_resume_next() offers the same step again, and
 * after damage an earlier one. It returns 0 if the root is empty or another try would not help, and
 * fails if all steps are damaged. Every rank makes each of these calls. */
int dcp_resume_begin(dcp_client *client, int64_t step, dcp_request **out);
int dcp_resume_next(dcp_client *client, struct dcp_offer *out);
int dcp_resume_end(dcp_client *client, dcp_request **out);

/* Returns how many offers this resume has found damaged so far. */
size_t dcp_resume_damaged(const dcp_client *client);

/* ---- Saves that are asked for from outside, as by `dcpctl save` ----
 *
 * One thread calls these, and makes the client's saves. */

int dcp_steps_begin(dcp_client *client);
void dcp_steps_end(dcp_client *client);

/* All ranks get this flag at the same step, and their next call must be the save of that step. */
#define DCP_STEP_SAVE 1
#define DCP_STEP_STOP 2 /* training is to stop after that save */

/* Marks a safe point. Every rank passes the same rising steps, from 0 up. Returns 0 or those flags.
 * It makes no system call, except that it waits for one round trip while a step is being chosen. */
int dcp_step(dcp_client *client, int64_t step);

/* Asks for a save. Any one rank may call this, for example by its own clock. Does not wait. */
int dcp_ask_save(dcp_client *client);

/* Like dcp_ask_save(), but safe in a signal handler and on any thread. `flags` is DCP_STEP_SAVE or
 * DCP_STEP_STOP, or 0 to check only that a request would work. The request remains until dcp_step()
 * has returned those flags, or until dcp_steps_end(). The next dcp_step() waits up to a second for
 * the step to be chosen. Fails with -EINVAL unless steps are being counted, and with -ENOTSUP over
 * TCP. Does not set dcp_last_error(). */
int dcp_request_save(dcp_client *client, unsigned flags);

/* Reads a time as the settings are written: "250ms", "30s", "10min". */
int dcp_parse_time(const char *text, uint64_t *ms);

/* Reads a size as the settings are written: "5GB", "512 MiB". */
int dcp_parse_size(const char *text, uint64_t *bytes);

#ifdef __cplusplus
}
#endif

#endif
