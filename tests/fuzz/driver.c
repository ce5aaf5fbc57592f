/* In the place of libFuzzer, where there is none: tries each file, and so many seeded mutations.
 * The input at hand is kept in the file "input".
 *
 *     fuzz MUTATIONS FILE... */
#include <fcntl.h>
#include <unistd.h>

#include "common/store/posix.h"
#include "tests/fuzz/fuzz.h"

static unsigned random_state = 1;

static size_t random_below(size_t bound) {
    return (size_t)rand_r(&random_state) % bound;
}

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t room) {
    size_t at = size ? random_below(size) : 0, way = size ? random_below(8) : 0;
    if (way == 0 && size < room)
        memmove(data + at + 1, data + at, size++ - at);
    if (way == 1)
        memmove(data + at, data + at + 1, --size - at);
    else if (size)
        data[at] = way % 2 ? data[random_below(size)] : (uint8_t)random_below(way == 2 ? 4 : 256);
    return size;
}

static void try(const uint8_t *data, size_t size) {
    int file = open("input", O_WRONLY | O_CREAT, 0600);
    INSIST(file >= 0 && write(file, data, size) == (ssize_t)size && !ftruncate(file, (off_t)size));
    close(file);
    LLVMFuzzerTestOneInput(data, size);
}

int main(int argc, char **argv) {
    INSIST(argc > 2);
    struct store *here = posix_store_new(AT_FDCWD, ".", (struct posix_options){0});
    INSIST(here);
    for (int file = 2; file < argc; file++) {
        struct buffer seed = {0};
        INSIST(store_read(here, argv[file], GIB, &seed, NULL) == 0);
        try(seed.at, seed.count);
        size_t room = 2 * seed.count + KIB;
        uint8_t *data = malloc(room);
        INSIST(data);
        for (long left = strtol(argv[1], NULL, 10); left > 0; left--) {
            size_t size = seed.count;
            memcpy(data, seed.at, size);
            for (size_t changes = 1 + random_below(3); changes; changes--)
                size = LLVMFuzzerCustomMutator(data, size, room, (unsigned)rand_r(&random_state));
            try(data, size);
        }
        free(data);
        buffer_free(&seed);
    }
    store_unref(here);
    return 0;
}
