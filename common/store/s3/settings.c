#include "common/store/s3/settings.h"

#include <aws/auth/auth.h>
#include <aws/auth/credentials.h>
#include <aws/common/string.h>
#include <aws/io/tls_channel_handler.h>
#include <aws/s3/s3_client.h>
#include <aws/sdkutils/aws_profile.h>
#include <fcntl.h>
#include <inttypes.h>
#include <semaphore.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/error.h"

#define CHILD_FLAG "--aws-settings"

enum {
    CHILD_SECONDS = 60,
    SETTINGS = 3, /* fields at the start of the answer; the credentials follow */
    FIELDS = 7,
    ANSWER_DESCRIPTOR = 3, /* a credential_process may write to standard output */
};

static const char *first_variable(const char *name, const char *other) {
    const char *value = getenv(name);
    value = value && *value ? value : other ? getenv(other) : NULL;
    return value && *value ? value : NULL;
}

static const struct aws_profile_property *property_of(const struct aws_profile *section,
                                                      const char *name) {
    return section ? aws_profile_get_property(
                         section, aws_string_new_from_c_str(aws_default_allocator(), name))
                   : NULL;
}

static const char *value_or_property(const char *value, const struct aws_profile *profile,
                                     const char *name) {
    const struct aws_profile_property *property = property_of(profile, name);
    return value      ? value
           : property ? aws_string_c_str(aws_profile_property_get_value(property))
                      : "";
}

/* The profile may name a section that has an endpoint for each service. */
static const char *endpoint_of_service(const struct aws_profile_collection *config,
                                       const struct aws_profile *profile) {
    struct aws_allocator *allocator = aws_default_allocator();
    const char *name = value_or_property(NULL, profile, "services");
    const struct aws_profile *services =
        *name ? aws_profile_collection_get_section(config, AWS_PROFILE_SECTION_TYPE_SERVICES,
                                                   aws_string_new_from_c_str(allocator, name))
              : NULL;
    const struct aws_profile_property *s3 = property_of(services, "s3");
    const struct aws_string *url =
        s3 ? aws_profile_property_get_sub_property(
                 s3, aws_string_new_from_c_str(allocator, "endpoint_url"))
           : NULL;
    return url ? aws_string_c_str(url) : NULL;
}

static void print_field(struct aws_byte_cursor text) {
    dprintf(ANSWER_DESCRIPTOR, "%.*s%c", (int)text.len, text.len ? (const char *)text.ptr : "", 0);
}

static void print_credentials(struct aws_credentials *credentials, int code, void *done) {
    (void)code;
    if (credentials) {
        print_field(aws_credentials_get_access_key_id(credentials));
        print_field(aws_credentials_get_secret_access_key(credentials));
        print_field(aws_credentials_get_session_token(credentials));
        dprintf(ANSWER_DESCRIPTOR, "%" PRIu64 "%c",
                aws_credentials_get_expiration_timepoint_seconds(credentials), 0);
    }
    sem_post(done);
}

/* The library's default chain leaves out SSO. */
static struct aws_credentials_provider *new_provider(const char *ca_bundle) {
    struct aws_allocator *allocator = aws_default_allocator();
    struct aws_client_bootstrap *bootstrap = aws_s3_client_bootstrap_default(
        allocator, &(struct aws_s3_client_bootstrap_options){.event_loop_count = 1});
    struct aws_tls_ctx_options tls_options;
    aws_tls_ctx_options_init_default_client(&tls_options, allocator);
    if (*ca_bundle)
        aws_tls_ctx_options_override_default_trust_store_from_path(&tls_options, NULL, ca_bundle);
    struct aws_tls_ctx *tls = aws_tls_client_ctx_new(allocator, &tls_options);
    struct aws_credentials_provider *candidates[] = {
        aws_credentials_provider_new_environment(
            allocator, &(struct aws_credentials_provider_environment_options){0}),
        aws_credentials_provider_new_sso(
            allocator,
            &(struct aws_credentials_provider_sso_options){.bootstrap = bootstrap, .tls_ctx = tls}),
        aws_credentials_provider_new_chain_default(
            allocator,
            &(struct aws_credentials_provider_chain_default_options){.bootstrap = bootstrap,
                                                                     .tls_ctx = tls}),
    };
    struct aws_credentials_provider_chain_options chain = {.providers = candidates};
    for (size_t i = 0; i < COUNT_OF(candidates); i++)
        if (candidates[i])
            candidates[chain.provider_count++] = candidates[i];
    return aws_credentials_provider_new_chain(allocator, &chain);
}

/* The process is about to exit, so it frees nothing. */
void aws_settings_run_child(int argc, char **argv) {
    if (argc != 3 || strcmp(argv[1], CHILD_FLAG) != 0)
        return;
    alarm(CHILD_SECONDS);
    fcntl(ANSWER_DESCRIPTOR, F_SETFD, FD_CLOEXEC);
    /* The working folder matters only for relative paths in the variables, so a failure is ignored.
     */
    (void)!chdir(argv[2]);
    struct aws_allocator *allocator = aws_default_allocator();
    aws_auth_library_init(allocator);
    const struct aws_profile_collection *config = aws_profile_collection_new_from_file(
        allocator, aws_get_config_file_path(allocator, NULL), AWS_PST_CONFIG);
    const struct aws_profile *profile =
        config ? aws_profile_collection_get_profile(config, aws_get_profile_name(allocator, NULL))
               : NULL;
    const char *endpoint = first_variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL");
    const char *fields[] = {
        value_or_property(first_variable("AWS_REGION", "AWS_DEFAULT_REGION"), profile, "region"),
        value_or_property(endpoint ? endpoint : endpoint_of_service(config, profile), profile,
                          "endpoint_url"),
        value_or_property(first_variable("AWS_CA_BUNDLE", NULL), profile, "ca_bundle"),
    };
    char *whole_path = realpath(fields[2], NULL);
    fields[2] = whole_path ? whole_path : fields[2];
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        print_field(aws_byte_cursor_from_c_str(fields[i]));

    sem_t done;
    sem_init(&done, 0, 0);
    struct aws_credentials_provider *provider = new_provider(fields[2]);
    if (provider &&
        aws_credentials_provider_get_credentials(provider, print_credentials, &done) == 0)
        sem_wait(&done);
    _exit(0);
}

const char *environment_get(struct span environment, const char *name) {
    const char *end = (const char *)environment.data + environment.size;
    size_t size = strlen(name);
    for (const char *at = (const char *)environment.data; at < end; at += strlen(at) + 1)
        if (strncmp(at, name, size) == 0 && at[size] == '=')
            return at + size + 1;
    return NULL;
}

/* Returns the child's environment. The client's LD_ variables are left out, since the child is this
 * program and needs this program's libraries. */
static char **list_variables(struct span environment) {
    VEC(char *) variables = {0};
    char *folder = (char *)environment.data, *end = folder + environment.size;
    bool ok = true;
    for (char *at = folder + strlen(folder) + 1; ok && at < end; at += strlen(at) + 1)
        ok = strncmp(at, "LD_", 3) == 0 || vec_push(&variables, at);
    for (char **own = environ; ok && *own; own++)
        ok = strncmp(*own, "LD_LIBRARY_PATH=", 16) != 0 || vec_push(&variables, *own);
    if (!ok || !vec_push(&variables, NULL))
        vec_free(&variables);
    return variables.at;
}

static int spawn_child(struct span environment, int answer, pid_t *pid) {
    char *arguments[] = {"dcpd", CHILD_FLAG, (char *)environment.data, NULL};
    char **variables = list_variables(environment);
    if (!variables)
        return -ENOMEM;
    posix_spawnattr_t attributes;
    posix_spawn_file_actions_t files;
    sigset_t none, all;
    sigemptyset(&none);
    sigfillset(&all);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setsigdefault(&attributes, &all);
    /* The child gets its own process group. A signal to the daemon's group starts a flush, which
     * needs credentials, so that signal must not kill the child. */
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF |
                                              POSIX_SPAWN_SETPGROUP);
    posix_spawn_file_actions_init(&files);
    int r = posix_spawn_file_actions_adddup2(&files, answer, ANSWER_DESCRIPTOR);
    /* What a credential_process prints must not reach the log. */
    for (int file = STDIN_FILENO; r == 0 && file <= STDERR_FILENO; file++)
        r = posix_spawn_file_actions_addopen(&files, file, "/dev/null", O_RDWR, 0);
    if (r == 0)
        r = posix_spawn(pid, "/proc/self/exe", &files, &attributes, arguments, variables);
    posix_spawn_file_actions_destroy(&files);
    posix_spawnattr_destroy(&attributes);
    free(variables);
    return -r;
}

static int run_child(struct span environment, struct buffer *answer) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return -errno;
    pid_t pid = 0;
    int r = spawn_child(environment, ends[1], &pid);
    close(ends[1]);
    char bytes[4096];
    for (ssize_t got; r == 0 && (got = TEMP_FAILURE_RETRY(read(ends[0], bytes, sizeof bytes))) > 0;)
        buffer_add(answer, bytes, (size_t)got);
    close(ends[0]);
    if (r == 0)
        TEMP_FAILURE_RETRY(waitpid(pid, NULL, 0));
    return answer->failed ? -ENOMEM : r;
}

int aws_settings_find(struct span environment, struct aws_settings *settings) {
    *settings = (struct aws_settings){0};
    int r = run_child(environment, &settings->text);
    if (r < 0)
        return r;
    const char *fields[FIELDS], *at = buffer_text(&settings->text),
                                *end = at + settings->text.count;
    size_t count = 0;
    for (; count < FIELDS && at < end; at += strlen(at) + 1)
        fields[count++] = at;
    if (count < SETTINGS)
        return error_explain(-ECHILD, "the process that reads the AWS settings ended early");
    if (count < FIELDS)
        return error_explain(-EKEYREJECTED,
                             "no AWS credentials were found; set AWS_ACCESS_KEY_ID and "
                             "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or give the node a role");
    *settings = (struct aws_settings){fields[0],
                                      fields[1],
                                      fields[2],
                                      fields[3],
                                      fields[4],
                                      fields[5],
                                      strtoull(fields[6], NULL, 10),
                                      settings->text};
    return 0;
}

void aws_settings_free(struct aws_settings *settings) {
    buffer_free(&settings->text);
}
