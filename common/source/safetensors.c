#include "common/source/safetensors.h"

#include <inttypes.h>
#include <jansson.h>

#include "common/base/hash.h"
#include "common/source/source.h"

#define HEADER_MAX 100000000
#define REPLACE "; download or copy the file again"

struct header {
    uint64_t data_start, data_size;
    json_t *sharding;
    uint64_t
        covered; /* the sum of the fingerprints of the tensors' ends, less those of their starts */
    visit_safetensor *visit;
    void *context;
};

static uint64_t fingerprint(uint64_t offset) {
    return hash_short((struct span){(const uint8_t *)&offset, sizeof offset});
}

static bool read_numbers(const json_t *array, uint64_t *numbers, size_t count) {
    if (!json_is_array(array) || json_array_size(array) != count)
        return false;
    for (size_t i = 0; i < count; i++) {
        const json_t *number = json_array_get(array, i);
        if (!json_is_integer(number) || json_integer_value(number) < 0)
            return false;
        numbers[i] = (uint64_t)json_integer_value(number);
    }
    return true;
}

static bool fills(const uint64_t *range, unsigned dtype, uint64_t *extent, unsigned dims) {
    if (dtype == DTYPE_FLOAT4_PAIR) {
        if (!dims || extent[dims - 1] % 2)
            return false;
        extent[dims - 1] /= 2;
    }
    uint64_t bytes = dtype_get(dtype)->size;
    for (unsigned d = 0; d < dims; d++)
        if (__builtin_mul_overflow(bytes, extent[d], &bytes))
            return false;
    return range[0] <= range[1] && range[1] - range[0] == bytes;
}

static int read_entry(struct header *header, const char *name, const json_t *entry,
                      struct error *err) {
    uint64_t offset[MAX_DIMS] = {0}, extent[MAX_DIMS], range[2];
    const char *dtype = json_string_value(json_object_get(entry, "dtype"));
    const json_t *shape = json_object_get(entry, "shape");
    const json_t *saved = json_object_get(json_object_get(header->sharding, name), "saved_offsets");
    unsigned dims = (unsigned)MIN(json_array_size(shape), MAX_DIMS);
    if (!dtype || !read_numbers(shape, extent, dims) ||
        !read_numbers(json_object_get(entry, "data_offsets"), range, COUNT_OF(range)) ||
        (header->sharding && !read_numbers(saved, offset, dims)))
        return error_set(err, -EBADMSG, "its header has a malformed entry for '%s'" REPLACE,
                         show_text(span_of(name)).text);

    struct safetensor tensor = {span_of(name),
                                dtype_by_safetensors(dtype),
                                {dims, offset, extent},
                                header->sharding,
                                header->data_start + range[0]};
    if (!tensor.dtype)
        return error_set(err, -ENOTSUP,
                         "'%s' has the unknown dtype '%s'; convert the file, or upgrade dcpd",
                         show_text(tensor.name).text, show_text(span_of(dtype)).text);
    if (!fills(range, tensor.dtype, extent, dims))
        return error_set(err, -EBADMSG,
                         "its header is malformed: the data_offsets of '%s' do not fit its shape "
                         "and dtype" REPLACE,
                         show_text(tensor.name).text);
    if (range[1] > header->data_size)
        return error_set(err, -EBADMSG,
                         "it is truncated: '%s' ends at byte %" PRIu64 " of %" PRIu64 REPLACE,
                         show_text(tensor.name).text, header->data_start + range[1],
                         header->data_start + header->data_size);
    /* Ranges that tile the data have starts and ends that cancel, whatever their order. */
    header->covered += fingerprint(range[1]) - fingerprint(range[0]);
    return header->visit(header->context, &tensor, err);
}

static int read_entries(struct header *header, json_t *document, struct error *err) {
    const json_t *info =
        json_object_get(json_object_get(document, "__metadata__"), "DCP_SHARDING_INFO");
    if (info && !(header->sharding = json_loads(json_string_value(info), 0, NULL)))
        return error_set(err, -EBADMSG, "its DCP_SHARDING_INFO is malformed" REPLACE);
    const char *name;
    json_t *entry;
    json_object_foreach(document, name, entry) {
        int r = strcmp(name, "__metadata__") == 0 ? 0 : read_entry(header, name, entry, err);
        if (r < 0)
            return r;
    }
    if (header->covered != fingerprint(header->data_size) - fingerprint(0))
        return error_set(err, -EBADMSG,
                         "its header is malformed: the tensors overlap, or leave some of its "
                         "%" PRIu64 " bytes of data over" REPLACE,
                         header->data_size);
    return 0;
}

/* Sets *end to the size of the length field and the header together. */
static int measure(struct span start, uint64_t size, uint64_t *end, struct error *err) {
    uint64_t length;
    if (start.size < sizeof length)
        return error_set(err, -EBADMSG, "it is truncated: it has only %zu bytes" REPLACE,
                         start.size);
    memcpy(&length, start.data, sizeof length);
    if (span_starts_with(start, span_of("PK\3\4")) && length > size)
        return error_set(err, -EBADMSG,
                         "it is a zip archive, as torch.save() writes, and no safetensors file; "
                         "open it with torch.load()");
    if (length > HEADER_MAX)
        return error_set(err, -EBADMSG,
                         "it is no safetensors file, or its header is malformed: that would take "
                         "%" PRIu64 " bytes",
                         length);
    *end = sizeof length + length;
    if (*end > size)
        return error_set(err, -EBADMSG,
                         "it is truncated: its header ends at byte %" PRIu64 " of %" PRIu64 REPLACE,
                         *end, size);
    return 0;
}

int safetensors_parse(struct span start, uint64_t size, visit_safetensor *visit, void *context,
                      struct error *err) {
    struct header header = {.visit = visit, .context = context};
    int r = measure(start, MIN(size, start.size), &header.data_start, err);
    if (r < 0)
        return r;
    header.data_size = size - header.data_start;
    json_error_t fault;
    json_t *document =
        json_loadb((const char *)start.data + sizeof(uint64_t),
                   header.data_start - sizeof(uint64_t), JSON_REJECT_DUPLICATES, &fault);
    r = json_is_object(document)
            ? read_entries(&header, document, err)
            : error_set(err, -EBADMSG, "its header is malformed JSON (%s)" REPLACE,
                        document ? "it is no object" : show_text(span_of(fault.text)).text);
    json_decref(header.sharding);
    json_decref(document);
    return r;
}

int safetensors_read(struct store *store, const char *name, uint64_t *size, visit_safetensor *visit,
                     void *context, struct error *err) {
    struct buffer start = {0};
    struct object_status status = {0};
    uint64_t end = 0;
    int r = source_read(store, name, 64 * KIB, &start, &status, err);
    if (r == 0 && measure(buffer_span(&start), status.size, &end, err) < 0)
        r = source_prefix_error(store, name, err);
    if (r == 0 && end > start.count) {
        buffer_truncate(&start, 0);
        r = source_read(store, name, end, &start, &status, err);
    }
    *size = status.size;
    if (r == 0 && safetensors_parse(buffer_span(&start), status.size, visit, context, err) < 0)
        r = source_prefix_error(store, name, err);
    buffer_free(&start);
    return r;
}
