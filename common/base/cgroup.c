#include "common/base/cgroup.h"

#include <limits.h>
#include <stdio.h>

#include "common/base/machine.h"
#include "common/base/util.h"

uint64_t cgroup_number(const char *group, const char *file, unsigned word) {
    char path[2 * PATH_MAX], text[64], *rest = text;
    snprintf(path, sizeof path, "%s/%s", group, file);
    bool found = read_first_line(path, text, sizeof text);
    while (found && word--)
        rest += strcspn(rest, " ");
    return found && *rest != '-' ? strtoull(rest, NULL, 10) : 0;
}

static bool has_controller(const char *list, const char *controller) {
    char padded[PATH_MAX], wanted[32];
    snprintf(padded, sizeof padded, ",%s,", list);
    snprintf(wanted, sizeof wanted, ",%s,", controller);
    return strstr(padded, wanted);
}

int64_t cgroup_least(pid_t pid, const char *controller, int64_t (*measure)(const char *group)) {
    char line[PATH_MAX], group[PATH_MAX + 64];
    FILE *stream = fopen(process_file(pid, "cgroup").text, "re");
    int64_t least = CGROUP_UNLIMITED;
    while (stream && fgets(line, sizeof line, stream)) {
        char *rest = line + strcspn(line, ":") + 1, *list = strsep(&rest, ":");
        if (!rest || (*list && !has_controller(list, controller)))
            continue;
        int top = snprintf(group, sizeof group, "/sys/fs/cgroup/%s", *list ? controller : "");
        snprintf(group + top, sizeof group - (size_t)top, "%s", strsep(&rest, "\n"));
        for (char *end = group + strlen(group); end && end >= group + top;
             end = strrchr(group, '/')) {
            *end = '\0';
            int64_t measured = measure(group);
            least = MIN(least, measured);
        }
    }
    if (stream)
        fclose(stream);
    return least;
}
