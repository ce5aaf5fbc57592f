#include "common/export/export.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <strings.h>

#include "client/dcpctl/commands.h"
#include "client/dcpctl/output.h"
#include "client/dcpctl/progress.h"
#include "client/lib/export_message.h"
#include "common/source/json.h"
#include "common/store/posix.h"

/* The export's options, and the memory that they point to. */
struct export_options {
    struct dcp_export options;
    VEC(struct dcp_rename) renames;
    VEC(struct dcp_file_index) indexes;
    json_t *mapping;
};

static int read_dtype(const char *text, int *dtype, struct error *err) {
    static const char *const aliases[][2] = {
        {"fp16", "float16"}, {"half", "float16"},   {"fp32", "float32"},      {"float", "float32"},
        {"fp64", "float64"}, {"double", "float64"}, {"fp8", "float8_e4m3fn"},
    };
    const char *name = text + (strncmp(text, "torch.", 6) == 0 ? 6 : 0);
    for (size_t i = 0; i < COUNT_OF(aliases); i++)
        if (strcasecmp(name, aliases[i][0]) == 0)
            name = aliases[i][1];
    for (*dtype = 1; dtype_get((unsigned)*dtype); ++*dtype) {
        const struct dtype *known = dtype_get((unsigned)*dtype);
        if (dtype_is_float((unsigned)*dtype) &&
            (strcasecmp(name, known->name) == 0 || strcasecmp(name, known->safetensors) == 0))
            return 0;
    }
    return error_set(err, -EINVAL,
                     "--dtype %s is no floating-point dtype; give bf16, fp16 or fp32, say",
                     show_text(span_of(text)).text);
}

/* Reads a file's index from a number, or from the digits before "-of-" in a file's name. */
static uint32_t index_of(const json_t *file) {
    double number = json_number_value(file);
    const char *name = json_string_value(file), *end = name ? strstr(name, "-of-") : NULL;
    if (!end)
        return name ? 1 : number >= 1 && number <= UINT32_MAX ? (uint32_t)number : 0;
    while (end > name && end[-1] >= '0' && end[-1] <= '9')
        end--;
    return (uint32_t)strtoul(end, NULL, 10);
}

static int read_mapping(struct export_options *parsed, const char *path, struct error *err) {
    struct store *here = posix_store_new(open(".", O_PATH | O_CLOEXEC), *path == '/' ? "" : ".",
                                         (struct posix_options){0});
    int r = here ? json_read_file(here, path, &parsed->mapping, err) : error_memory(err);
    store_unref(here);
    json_t *names = json_object_get(parsed->mapping, "weight_map"), *file;
    const char *name;
    json_object_foreach(names ? names : parsed->mapping, name, file) {
        if (!vec_push(&parsed->indexes, (struct dcp_file_index){name, index_of(file)}))
            return error_memory(err);
    }
    parsed->options.indexes = parsed->indexes.at;
    parsed->options.index_count = parsed->indexes.count;
    return r;
}

static int read_export_options(struct export_options *parsed, const struct arguments *arguments,
                               struct error *err) {
    struct dcp_export *options = &parsed->options;
    *options = (struct dcp_export){sizeof *options, arguments->words.at[2], arguments->key,
                                   .copy_from = arguments->copy_from,
                                   .flags = arguments->assume_complete ? DCP_ASSUME_COMPLETE : 0};
    for (size_t i = 0; i < arguments->renames.count; i++) {
        char *to = arguments->renames.at[i], *from = strsep(&to, "=");
        if (!vec_push(&parsed->renames, (struct dcp_rename){from, to}))
            return error_memory(err);
    }
    options->renames = parsed->renames.at;
    options->rename_count = parsed->renames.count;
    if (arguments->max_file_size &&
        parse_size(arguments->max_file_size, 0, &options->max_file_size, err) < 0) {
        error_prefix(err, "--max-file-size");
        return error_code(err);
    }
    int r = arguments->dtype ? read_dtype(arguments->dtype, &options->dtype, err) : 0;
    return r == 0 && arguments->mapping ? read_mapping(parsed, arguments->mapping, err) : r;
}

static struct export *running;

/* A cancelled export removes its unfinished files. A second signal ends the program at once. */
static void interrupt(int signal) {
    (void)signal;
    running->cancelled = true;
}

static int run(struct store *folder, const struct checkpoint_index *checkpoint_index,
               struct error *err) {
    struct sigaction action = {.sa_handler = interrupt, .sa_flags = SA_RESETHAND};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    struct progress progress = {
        .doing = "exporting", .done = &running->done, .total = &running->total};
    progress_start(&progress);
    int r = export_run(running, folder, checkpoint_index, err);
    progress_end(&progress);
    signal(SIGINT, SIG_DFL);
    signal(SIGTERM, SIG_DFL);
    return r;
}

int command_export(const struct arguments *arguments, struct store *folder,
                   const struct checkpoint_index *checkpoint_index, struct error *err) {
    struct export_options parsed = {0};
    struct export_message export = {.out.descriptor = -1, .copy_from.descriptor = -1};
    int r = read_export_options(&parsed, arguments, err);
    if (r == 0 && (r = export_message_init(&export, &parsed.options, false, err)) == 0) {
        r = export_new(&export.message, export.out.descriptor, export.copy_from.descriptor,
                       &running, err);
        export.out.descriptor = export.copy_from.descriptor = -1;
    }
    if (r == 0)
        r = run(folder, checkpoint_index, err);
    if (r == 0 && arguments->json)
        r = json_print(json_pack("{so sI}", "folder", json_text(buffer_span(&export.out.path)),
                                 "bytes", (json_int_t)running->total),
                       err);
    else if (r == 0)
        printf("exported %s to %s\n", show_size(running->total).text, running->out->path);
    export_free(running);
    export_message_free(&export);
    json_decref(parsed.mapping);
    vec_free(&parsed.renames);
    vec_free(&parsed.indexes);
    return r;
}
