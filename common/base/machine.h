/* What this process may use of the machine. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* On a clock that never steps. */
uint64_t now_us(void);
uint64_t now_ms(void);

/* A condition variable whose deadlines are now_ms() times. Waiting returns 0 or ETIMEDOUT. */
void condition_init(pthread_cond_t *condition);
int condition_wait_until(pthread_cond_t *condition, pthread_mutex_t *mutex, uint64_t deadline_ms);

/* Starts a thread that takes no signals. Returns 0 or a negative errno. */
int thread_start(pthread_t *thread, void *(*run)(void *), void *argument);

/* The cores of the machine, or as many as a cgroup's quota is worth; and of those, the ones that
 * this thread may run on. */
unsigned machine_node_cpus(void);
unsigned machine_cpus(void);

bool read_first_line(const char *path, char *text, int size);

struct process_file {
    char text[64];
};

/* The path of a process's file in /proc; with a `pid` of 0, this one's. */
struct process_file process_file(pid_t pid, const char *name);

uint64_t random_u64(void);

/* The same for processes whose pids mean the same: one boot of one machine, and one PID namespace.
 * 0 if that cannot be told. */
uint64_t machine_pid_space(void);

/* True only if that is certain. */
bool process_is_dead(uint64_t pid_space, uint32_t pid);
