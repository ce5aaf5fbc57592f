#include <getopt.h>
#include <stdio.h>
#include <unistd.h>

#include "client/dcpctl/commands.h"
#include "client/lib/folder.h"
#include "common/source/source.h"
#include "common/storage/folder.h"
#include "common/storage/retention.h"

static const char usage[] =
    "Usage: dcpctl status [--json] [--job NAME] [--address unix:PATH]\n"
    "       dcpctl save [--wait] [--stop] [--json] [--job NAME] [--address unix:PATH]\n"
    "       dcpctl flush [--json] [--job NAME] [--address unix:PATH]\n"
    "       dcpctl inspect [--json] DIR\n"
    "       dcpctl verify [--json] DIR\n"
    "       dcpctl export [--json] [OPTIONS] DIR OUT\n"
    "\n"
    "  status    the daemon's memory and jobs\n"
    "  save      makes a running job save; --wait until that is durable, --stop the job there\n"
    "  flush     waits until the job's saves in flight are durable\n"
    "  inspect   a checkpoint's tensors, values and files; needs no daemon\n"
    "  verify    reads a checkpoint and checks every byte; needs no daemon\n"
    "  export    writes a checkpoint's tensors, whole, as a Hugging Face folder; needs no daemon\n"
    "      --key NAME            only this sub-tree, such as model\n"
    "      --dtype DTYPE         cast floating-point tensors, such as to bf16\n"
    "      --max-file-size SIZE  default 5GB\n"
    "      --mapping FILE        the files of tensors, from JSON: an index, or {name: number}\n"
    "      --rename OLD=NEW      a name, or the levels that names start with; may be repeated\n"
    "      --copy-from DIR       copy config and tokenizer files from there\n"
    "\n"
    "DIR is a checkpoint of dcpd's or of PyTorch's, or a safetensors file or folder.\n"
    "\n"
    "Example: dcpctl verify checkpoints/step-1000\n"
    "Exit codes: 0 done, 1 failed or found damage, 2 wrong usage.\n";

enum {
    EXIT_USAGE = 2
};

static const struct command {
    const char *name;
    int (*on_daemon)(const struct arguments *, struct error *);
    int (*on_checkpoint)(const struct arguments *, const struct folder *, const struct catalogue *,
                         struct error *);
} commands[] = {
    {"status", command_status, NULL}, {"save", command_save, NULL},
    {"flush", command_flush, NULL},   {"inspect", NULL, command_inspect},
    {"verify", NULL, command_verify}, {"export", NULL, command_export},
};

static int run_on_checkpoint(const struct command *command, const struct arguments *arguments,
                             struct error *err) {
    struct open_folder opened;
    struct catalogue *catalogue = NULL;
    int r = folder_open(&opened, arguments->folder, false, err);
    struct folder folder = {0};
    if (r == 0)
        r = folder_from_message(&folder, &opened.message, dup(opened.descriptor), err);
    int hold = r == 0 ? retention_hold(&folder) : -1;
    if (r == 0)
        r = checkpoint_open(&folder, &catalogue, err);
    if (r == 0)
        r = command->on_checkpoint(arguments, &folder, catalogue, err);
    catalogue_unref(catalogue);
    if (hold >= 0)
        close(hold);
    folder_free(&folder);
    folder_close(&opened);
    return r;
}

static int misuse(const char *subject, const char *complaint) {
    fprintf(stderr, "dcpctl: %s %s; see dcpctl --help\n", show_text(span_of(subject)).text,
            complaint);
    return EXIT_USAGE;
}

static int run(int count, char **words, struct arguments *arguments) {
    if (count == 0) {
        fputs(usage, stderr);
        return EXIT_USAGE;
    }
    const struct command *command = NULL;
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        if (strcmp(commands[i].name, words[0]) == 0)
            command = &commands[i];
    if (!command)
        return misuse(words[0], "is not a command");
    bool exports = command->on_checkpoint == command_export;
    if (count != (exports ? 3 : command->on_checkpoint ? 2 : 1))
        return misuse(words[0], exports                  ? "takes two folders"
                                : command->on_checkpoint ? "takes one folder"
                                                         : "takes no argument");
    if (!exports && (arguments->key || arguments->dtype || arguments->max_file_size ||
                     arguments->mapping || arguments->copy_from || arguments->renames.count))
        return misuse(words[0], "takes none of the options of export");
    if ((arguments->wait || arguments->stop) && command->on_daemon != command_save)
        return misuse(words[0], "takes neither --wait nor --stop");
    arguments->folder = words[1];
    arguments->out = exports ? words[2] : NULL;

    struct error err;
    int r = command->on_checkpoint ? run_on_checkpoint(command, arguments, &err)
                                   : command->on_daemon(arguments, &err);
    if (fflush(stdout) != 0 && r == 0)
        r = error_system(&err, -errno, "writing the output");
    if (r < 0)
        fprintf(stderr, "dcpctl: %s\n", err.message);
    return r < 0;
}

static int parse_and_run(int argc, char **argv, struct arguments *arguments) {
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
        {0},
    };
    for (int flag; (flag = getopt_long(argc, argv, ":h", flags, NULL)) != -1;) {
        switch (flag) {
        case 'j':
            arguments->json = true;
            break;
        case 'w':
            arguments->wait = true;
            break;
        case 's':
            arguments->stop = true;
            break;
        case 'b':
            arguments->job = optarg;
            break;
        case 'a':
            arguments->address = optarg;
            break;
        case 'k':
            arguments->key = optarg;
            break;
        case 'd':
            arguments->dtype = optarg;
            break;
        case 'z':
            arguments->max_file_size = optarg;
            break;
        case 'm':
            arguments->mapping = optarg;
            break;
        case 'c':
            arguments->copy_from = optarg;
            break;
        case 'r':
            if (!strchr(optarg, '=') || !vec_push(&arguments->renames, optarg))
                return misuse(optarg, "is not of the form OLD=NEW");
            break;
        case 'h':
            fputs(usage, stdout);
            return 0;
        case 'v':
            puts("dcpctl " DCPD_VERSION);
            return 0;
        default:
            return misuse(argv[optind - 1], flag == ':' ? "needs a value" : "is not an option");
        }
    }
    return run(argc - optind, argv + optind, arguments);
}

int main(int argc, char **argv) {
    struct arguments arguments = {0};
    int code = parse_and_run(argc, argv, &arguments);
    vec_free(&arguments.renames);
    return code;
}
