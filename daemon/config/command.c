#include "daemon/config/command.h"

#include <getopt.h>
#include <stdio.h>
#include <unistd.h>

#include "daemon/config/file.h"

/* The flags that are not settings. The number of a setting's flag is its enum setting_key. */
enum {
    FLAG_CONFIG = 256,
    FLAG_CHECK,
    FLAG_EMBEDDED,
    FLAG_TETHERED,
    FLAG_WORKER,
    FLAG_VERSION,
};

static const struct option other_flags[] = {
    {"config", required_argument, NULL, FLAG_CONFIG},
    {"check-config", no_argument, NULL, FLAG_CHECK},
    {"embedded", no_argument, NULL, FLAG_EMBEDDED},
    {"tethered", no_argument, NULL, FLAG_TETHERED},
    {"cuda-worker", no_argument, NULL, FLAG_WORKER},
    {"version", no_argument, NULL, FLAG_VERSION},
    {"help", no_argument, NULL, 'h'},
    {0},
};

static void print_help(void) {
    puts("Usage: dcpd [--config FILE] [--check-config] [SETTING]...\n"
         "\n"
         "Saves and loads the checkpoints of this user's trainers. Trainers start a daemon by\n"
         "themselves when none is running.\n"
         "\n"
         "  --config FILE     read settings from there (DCPD_CONFIG; default " CONFIG_DEFAULT ")\n"
         "  --check-config    print the settings and where each is from, or what is wrong\n"
         "  --embedded        detach, log beside the socket, and exit when idle\n"
         "  --tethered        ignore signals, and stop when standard input is closed; exit with 1\n"
         "                    if that leaves a step unwritten\n"
         "  --help, --version\n"
         "\n"
         "Settings. A flag comes before its variable, and that before its key in the file.\n");
    for (enum setting_key key = 0; key < SETTINGS; key++) {
        const struct setting *setting = &setting_table[key];
        printf("  --%s%s%s  (%s", setting->name, setting->argument ? " " : "",
               setting->argument ? setting->argument : "",
               setting->traits & IS_LIST ? "may be repeated" : setting_variable(key).text);
        if (setting->fallback)
            printf("; default %s", setting->fallback);
        puts(")");
        for (const char *line = setting->help; *line;) {
            int length = (int)strcspn(line, "\n");
            printf("        %.*s\n", length, line);
            line += length + (line[length] != '\0');
        }
    }
    puts(
        "\n"
        "SIGTERM, SIGINT or SIGHUP finishes the saves in flight, flushes the newest snapshots and\n"
        "exits; a second SIGTERM or SIGINT exits at once.\n"
        "\n"
        "Example: dcpd --memory 64G --metrics-listen 127.0.0.1:7422\n"
        "Exit codes: 0 stopped, 1 failed to start, 2 wrong settings.");
}

static void print_settings(const struct options *options, const char *file) {
    const struct settings *settings = &options->settings;
    for (enum setting_key key = 0; key < SETTINGS; key++) {
        for (size_t i = 0; i < settings->of[key].count; i++) {
            const struct given *given = &settings->of[key].at[i];
            enum layer layer = settings->layers[key];
            struct shown variable = setting_variable(key);
            struct buffer text = {0};
            if (key == SET_MEMORY)
                buffer_print(&text, "%s", show_size(options->memory).text);
            else if (key == SET_LINGER || key == SET_IDLE_EXIT)
                buffer_print(
                    &text, "%s",
                    show_duration(key == SET_LINGER ? options->linger_ms : options->idle_exit_ms)
                        .text);
            else if (key == SET_INSECURE_PEERS)
                buffer_print(&text, options->insecure_peers ? "yes" : "no");
            else
                buffer_add_escaped(&text, span_of(given->text));
            printf("%-14s = %-24s # %s\n", setting_table[key].name, buffer_text(&text),
                   layer == LAYER_DEFAULT    ? "default"
                   : layer == LAYER_VARIABLE ? variable.text
                   : layer == LAYER_FLAG     ? "flag"
                                             : given->place.text);
            buffer_free(&text);
        }
    }
    printf("# The settings are sound%s.\n", file ? "" : "; no file was read");
}

static int refuse_flag(const char *word, bool lacks_value, struct error *err) {
    struct shown shown = show_text((struct span){(const uint8_t *)word, strcspn(word, "=")});
    if (lacks_value)
        return error_set(err, -EINVAL, "%s needs a value; see dcpd --help", shown.text);
    return error_set(err, -EINVAL, "%s is not an option; the nearest is --%s; see dcpd --help",
                     show_text(span_of(word)).text,
                     setting_table[setting_nearest(shown.text)].name);
}

static int read_flags(struct options *options, int argc, char **argv, const char **file,
                      bool *checking, struct error *err) {
    struct option flags[SETTINGS + COUNT_OF(other_flags)];
    for (enum setting_key key = 0; key < SETTINGS; key++)
        flags[key] = (struct option){setting_table[key].name,
                                     setting_table[key].argument ? required_argument : no_argument,
                                     NULL, (int)key};
    memcpy(flags + SETTINGS, other_flags, sizeof other_flags);
    for (int flag; (flag = getopt_long(argc, argv, ":h", flags, NULL)) != -1;) {
        if (flag == '?' || flag == ':')
            return refuse_flag(argv[optind - 1], flag == ':', err);
        if (flag == 'h')
            print_help();
        if (flag == FLAG_VERSION)
            puts("dcpd " DCPD_VERSION);
        if (flag == 'h' || flag == FLAG_VERSION)
            return 1;
        if (flag < SETTINGS && settings_put(&options->settings, (enum setting_key)flag, LAYER_FLAG,
                                            optarg ? optarg : "yes", "", err) < 0)
            return error_code(err);
        *file = flag == FLAG_CONFIG ? optarg : *file;
        *checking |= flag == FLAG_CHECK;
        options->embedded |= flag == FLAG_EMBEDDED;
        options->tethered |= flag == FLAG_TETHERED;
        options->cuda_worker |= flag == FLAG_WORKER;
    }
    if (optind < argc)
        return error_set(err, -EINVAL, "unexpected argument '%s'; see dcpd --help",
                         show_text(span_of(argv[optind])).text);
    return 0;
}

int command_read(struct options *options, int argc, char **argv, struct error *err) {
    const char *file = getenv("DCPD_CONFIG");
    bool checking = false;
    int r = read_flags(options, argc, argv, &file, &checking, err);
    if (r != 0 || options->cuda_worker)
        return r;
    /* A job's own daemon does not read the machine's file, whose ports belong to the machine's
     * service. */
    if (!file || !*file)
        file = options->embedded || options->tethered || access(CONFIG_DEFAULT, F_OK) < 0
                   ? NULL
                   : CONFIG_DEFAULT;
    r = file ? config_read(&options->settings, file, err) : 0;
    for (enum setting_key key = 0; r == 0 && key < SETTINGS; key++)
        if (!(setting_table[key].traits & IS_LIST))
            r = settings_put(&options->settings, key, LAYER_VARIABLE,
                             getenv(setting_variable(key).text), "", err);
    if (r < 0 || (r = options_settle(options, err)) < 0)
        return r;
    if (checking && (r = options_check_guards(options, err)) < 0)
        return r;
    if (checking)
        print_settings(options, file);
    return checking;
}
