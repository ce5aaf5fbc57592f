#include <getopt.h>
#include <stdio.h>
#include <unistd.h>

#include "client/dcpctl/commands.h"
#include "client/dcpctl/help.h"
#include "client/lib/folder.h"
#include "common/repo/open.h"
#include "common/store/s3/s3.h"

static const struct option flags[] = {
    {"json", no_argument, NULL, 'j'},
    {"job", required_argument, NULL, 'b'},
    {"address", required_argument, NULL, 'a'},
    {"help", no_argument, NULL, 'h'},
    {"version", no_argument, NULL, 'v'},
    {"wait", no_argument, NULL, 'w'},
    {"stop", no_argument, NULL, 's'},
    {"key", required_argument, NULL, 'k'},
    {"dtype", required_argument, NULL, 'd'},
    {"max-file-size", required_argument, NULL, 'z'},
    {"mapping", required_argument, NULL, 'm'},
    {"rename", required_argument, NULL, 'r'},
    {"copy-from", required_argument, NULL, 'c'},
    {"assume-complete", no_argument, NULL, 'C'},
    {"size", required_argument, NULL, 'S'},
    {"peer", required_argument, NULL, 'p'},
    {0},
};

/* The flags that every command accepts, so that a script may always give them. */
#define COMMON_FLAGS "jbahv"

static const struct command {
    const char *name, *own_flags;
    size_t least, most; /* words after the name */
    const char *takes;
    int (*on_nothing)(const struct arguments *, struct error *);
    int (*on_folder)(const struct arguments *, struct store *, struct error *);
    int (*on_checkpoint)(const struct arguments *, struct store *, const struct checkpoint_index *,
                         struct error *);
} commands[] = {
    {"status", "", 0, 0, "takes no argument", .on_nothing = command_status},
    {"save", "ws", 0, 0, "takes no argument", .on_nothing = command_save},
    {"flush", "", 0, 0, "takes no argument", .on_nothing = command_flush},
    {"doctor", "Sp", 0, 1, "takes one folder or none", .on_nothing = command_doctor},
    {"run", "", 1, SIZE_MAX, "takes a command, after --", .on_nothing = command_run},
    {"list", "", 1, 1, "takes one folder", .on_folder = command_list},
    {"copy", "", 2, 2, "takes two folders", .on_folder = command_copy},
    {"inspect", "", 1, 1, "takes one folder", .on_checkpoint = command_inspect},
    {"verify", "", 1, 1, "takes one folder", .on_checkpoint = command_verify},
    {"export", "kdzmrcC", 2, 2, "takes two folders", .on_checkpoint = command_export},
};

static int run_on_checkpoint(const struct command *command, const struct arguments *arguments,
                             struct store *folder, const char *file, struct error *err) {
    struct checkpoint_index *checkpoint_index = NULL;
    struct object *kept = checkpoint_keep(folder);
    int r = checkpoint_open(folder, file, &checkpoint_index, err);
    if (r == 0)
        r = command->on_checkpoint(arguments, folder, checkpoint_index, err);
    checkpoint_index_unref(checkpoint_index);
    object_close(kept);
    return r;
}

static int run_on_folder(const struct command *command, const struct arguments *arguments,
                         struct error *err) {
    struct store *folder = NULL;
    char *file = NULL;
    int r =
        folder_open_store(arguments->words.at[1], &folder, command->on_folder ? NULL : &file, err);
    if (r == 0)
        r = command->on_folder ? command->on_folder(arguments, folder, err)
                               : run_on_checkpoint(command, arguments, folder, file, err);
    store_unref(folder);
    free(file);
    return r;
}

static int misuse(const char *subject, const char *complaint) {
    fprintf(stderr, "dcpctl: %s %s; see dcpctl --help\n", show_text(span_of(subject)).text,
            complaint);
    return EXIT_USAGE;
}

static const struct command *find_command(const char *name) {
    const char *names[COUNT_OF(commands)];
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        if (strcmp(names[i] = commands[i].name, name) == 0)
            return &commands[i];
    char complaint[64];
    snprintf(complaint, sizeof complaint, "is not a command; the nearest is %s",
             names[text_nearest(name, names, COUNT_OF(names))]);
    misuse(name, complaint);
    return NULL;
}

static int run(const struct arguments *arguments, const bool *given) {
    size_t count = arguments->words.count;
    if (count == 0) {
        help_print(NULL, given['h'] ? stdout : stderr);
        return given['h'] ? 0 : EXIT_USAGE;
    }
    const struct command *command = find_command(arguments->words.at[0]);
    if (!command)
        return EXIT_USAGE;
    if (given['h']) {
        help_print(command->name, stdout);
        return 0;
    }
    if (count - 1 < command->least || count - 1 > command->most)
        return misuse(command->name, command->takes);
    for (const struct option *flag = flags; flag->name; flag++) {
        char complaint[64];
        snprintf(complaint, sizeof complaint, "does not take --%s", flag->name);
        if (given[flag->val] && !strchr(COMMON_FLAGS, flag->val) &&
            !strchr(command->own_flags, flag->val))
            return misuse(command->name, complaint);
    }

    struct error err;
    int r = command->on_nothing ? command->on_nothing(arguments, &err)
                                : run_on_folder(command, arguments, &err);
    if (fflush(stdout) != 0 && r == 0)
        r = error_system(&err, -errno, "writing the output");
    if (r < 0)
        fprintf(stderr, "dcpctl: %s\n", err.message);
    return r < 0 ? EXIT_FAILURE : r;
}

static const char **text_of(struct arguments *arguments, int flag) {
    static const char letters[] = "bakdzmcS";
    const char **texts[] = {&arguments->job,       &arguments->address,       &arguments->key,
                            &arguments->dtype,     &arguments->max_file_size, &arguments->mapping,
                            &arguments->copy_from, &arguments->size};
    const char *found = strchr(letters, flag);
    return found ? texts[found - letters] : NULL;
}

/* Once `run` has the first word of its command, the remaining words are not dcpctl's flags. */
static bool has_command_to_run(const struct arguments *arguments) {
    return arguments->words.count > 1 && strcmp(arguments->words.at[0], "run") == 0;
}

static int parse_and_run(int argc, char **argv, struct arguments *arguments) {
    bool given[128] = {false};
    size_t most = (size_t)argc + 1;
    if (!vec_reserve(&arguments->words, most) || !vec_reserve(&arguments->renames, most) ||
        !vec_reserve(&arguments->peers, most))
        return EXIT_FAILURE;
    for (int flag; !has_command_to_run(arguments) &&
                   (flag = getopt_long(argc, argv, "-:h", flags, NULL)) != -1;) {
        if (flag == ':' || flag == '?')
            return misuse(argv[optind - 1], flag == ':' ? "needs a value" : "is not an option");
        if (flag == 'r' && !strchr(optarg, '='))
            return misuse(optarg, "is not of the form OLD=NEW");
        given[flag] = true;
        if (flag == 1)
            arguments->words.at[arguments->words.count++] = optarg;
        else if (flag == 'r')
            arguments->renames.at[arguments->renames.count++] = optarg;
        else if (flag == 'p')
            arguments->peers.at[arguments->peers.count++] = optarg;
        else if (text_of(arguments, flag))
            *text_of(arguments, flag) = optarg;
    }
    while (optind < argc)
        arguments->words.at[arguments->words.count++] = argv[optind++];
    arguments->words.at[arguments->words.count] = NULL;
    arguments->json = given['j'];
    arguments->wait = given['w'];
    arguments->stop = given['s'];
    arguments->assume_complete = given['C'];
    if (given['v'])
        puts("dcpctl " DCPD_VERSION);
    return given['v'] ? 0 : run(arguments, given);
}

int main(int argc, char **argv) {
    s3_start(argc, argv);
    struct arguments arguments = {0};
    int code = parse_and_run(argc, argv, &arguments);
    vec_free(&arguments.words);
    vec_free(&arguments.renames);
    vec_free(&arguments.peers);
    return code;
}
