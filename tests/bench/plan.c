/* plan-bench RANKS TENSORS: the real coordinator, from the members' encoded layouts to their
 * encoded plans. There are 8 ranks a node, and each holds some rows of every tensor. */
#include <stdio.h>
#include <time.h>

#include "common/tensor/layout_wire.h"
#include "daemon/core/coordinator/coordinator.h"

enum {
    NODE_RANKS = 8,
    ROWS = 16,
    LAYER = 10, /* tensors */
    CACHED_ROUNDS = 21
};

static struct work *submitted;
static uint64_t plans_sent, bytes_sent;

static void require(bool condition) {
    if (!condition)
        abort();
}

static uint64_t host_now(void) {
    return 0;
}

static void host_send(void *context, void *peer, const Pb__Order *order) {
    (void)context;
    (void)peer;
    struct buffer packed = {0};
    message_pack(order, &packed);
    require(order->body_case == PB__ORDER__BODY_PLAN ||
            order->body_case == PB__ORDER__BODY_ALL_CONNECTED);
    if (order->body_case == PB__ORDER__BODY_PLAN) {
        plans_sent++;
        bytes_sent += packed.count;
    }
    buffer_free(&packed);
}

static void host_submit(void *context, struct work *work) {
    (void)context;
    submitted = work;
}

static double seconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

/* getrusage() would count the parent's peak too. */
static long peak_bytes(void) {
    FILE *status = fopen("/proc/self/status", "r");
    long kilobytes = 0;
    for (char line[256]; status && fgets(line, sizeof line, status);)
        if (strncmp(line, "VmHWM:", 6) == 0)
            kilobytes = strtol(line + 6, NULL, 10);
    require(kilobytes && fclose(status) == 0);
    return kilobytes * 1024;
}

/* Each tensor of a layer has a shape of its own. */
static uint64_t columns_of(uint32_t tensor) {
    return 1024 * (uint64_t)(1 + tensor % LAYER);
}

static void encode_layout(uint32_t node, uint32_t ranks, uint32_t tensors, struct buffer *out) {
    struct layout layout = {0};
    struct error err;

    for (uint32_t t = 0, leaf; t < tensors; t++) {
        char name[64];
        struct buffer path = {0};
        snprintf(name, sizeof name, "layers.%u.feed_forward.w%u.weight", t / LAYER, t % LAYER);
        uint64_t shape[] = {(uint64_t)ROWS * ranks, columns_of(t)};
        path_append(&path, &(struct key){KEY_NAME, span_of("model"), 0});
        path_append(&path, &(struct key){KEY_NAME, span_of(name), 0});
        require(layout_add_leaf(&layout, buffer_span(&path), dtype_by_name("float32"), 2, shape,
                                &leaf, &err) == 1);
        buffer_free(&path);
    }
    for (uint32_t rank = node * NODE_RANKS; rank < (node + 1) * NODE_RANKS; rank++)
        for (uint32_t t = 0; t < tensors; t++)
            require(layout_add_shard(&layout, t, rank, (uint64_t[]){(uint64_t)ROWS * rank, 0},
                                     (uint64_t[]){ROWS, columns_of(t)}, &err) == 0);
    layout_pack(&layout, out);
    layout_free(&layout);
}

static void deliver(struct coordinator *coordinator, uint32_t member, const Pb__Report *report) {
    struct buffer packed = {0};
    message_pack(report, &packed);
    coordinator_receive(coordinator, member,
                        message_unpack(&pb__report__descriptor, buffer_span(&packed)));
    buffer_free(&packed);
}

static double time_round(struct coordinator *coordinator, uint32_t nodes, uint64_t sequence,
                         const struct buffer *layouts) {
    plans_sent = bytes_sent = 0;
    double start = seconds();
    for (uint32_t node = 0; node < nodes; node++) {
        Pb__Joined joined = PB__JOINED__INIT;
        joined.path = to_binary(span_of("/shared/run/step-1000"));
        if (layouts)
            joined.layout = to_binary(buffer_span(&layouts[node]));
        deliver(coordinator, node, REPORT(sequence, JOINED, joined, &joined));
    }
    if (submitted) {
        submitted->run(submitted);
        submitted->done(submitted);
        submitted = NULL;
    }
    require(plans_sent == nodes);
    return seconds() - start;
}

static int compare_times(const void *left, const void *right) {
    return COMPARE(*(const double *)left, *(const double *)right);
}

int main(int argc, char **argv) {
    static const struct coordinator_host host = {
        .now_ms = host_now, .send = host_send, .submit = host_submit};
    require(argc == 3);
    uint32_t ranks = (uint32_t)strtoul(argv[1], NULL, 10), nodes = ranks / NODE_RANKS;
    uint32_t tensors = (uint32_t)strtoul(argv[2], NULL, 10);
    struct coordinator *coordinator =
        coordinator_new(&host, NULL, (struct checkpoint_id){1, 0}, ranks, 1000);
    struct buffer *layouts = new_array(nodes, sizeof *layouts);
    require(coordinator && layouts && nodes);
    uint64_t bytes_received = 0;
    for (uint32_t node = 0; node < nodes; node++) {
        uint32_t own[NODE_RANKS];
        for (uint32_t i = 0; i < NODE_RANKS; i++)
            own[i] = node * NODE_RANKS + i;
        Pb__RanksConnected connected = PB__RANKS_CONNECTED__INIT;
        connected.ranks = own;
        connected.n_ranks = NODE_RANKS;
        deliver(coordinator, coordinator_add_member(coordinator, "node", NULL),
                REPORT(0, CONNECTED, connected, &connected));
        encode_layout(node, ranks, tensors, &layouts[node]);
        bytes_received += layouts[node].count;
    }

    long before = peak_bytes();
    double first = time_round(coordinator, nodes, 0, layouts), cached[CACHED_ROUNDS];
    printf("{\"first\": %f, \"memory\": %ld, \"layout_bytes\": %lu, \"plan_bytes\": %lu, ", first,
           peak_bytes() - before, bytes_received, bytes_sent);
    for (size_t i = 0; i < CACHED_ROUNDS; i++)
        cached[i] = time_round(coordinator, nodes, i + 1, NULL);
    qsort(cached, CACHED_ROUNDS, sizeof *cached, compare_times);
    printf("\"cached\": %f, \"cached_bytes\": %lu}\n", cached[CACHED_ROUNDS / 2], bytes_sent);
    coordinator_free(coordinator);
    for (uint32_t node = 0; node < nodes; node++)
        buffer_free(&layouts[node]);
    free(layouts);
    return 0;
}
