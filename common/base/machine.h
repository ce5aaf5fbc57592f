/* Clocks, threads and processes, and what this process may use of the machine. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* These read the monotonic clock. */
uint64_t now_us(void);
uint64_t now_ms(void);

/* A condition variable whose deadlines are now_ms() times. Waiting returns 0 or ETIMEDOUT. */
void condition_init(pthread_cond_t *condition);
int condition_wait_until(pthread_cond_t *condition, pthread_mutex_t *mutex, uint64_t deadline_ms);

/* Starts a thread that takes no signals. Returns 0 or a negative errno. */
int thread_start(pthread_t *thread, void *(*run)(void *), void *argument);

/* machine_node_cpus() counts the machine's cores, or as many as a cgroup's quota is worth.
 * machine_cpus() counts those among them on which this thread may run. */
unsigned machine_node_cpus(void);
unsigned machine_cpus(void);

bool read_first_line(const char *path, char *text, int size);

struct process_file {
    char text[64];
};

/* Returns the path of a process's file in /proc. A `pid` of 0 means this process. */
struct process_file process_file(pid_t pid, const char *name);

uint64_t random_u64(void);

/* Returns a number that is equal for processes whose pids mean the same: those of one boot of one
 * machine, in one PID namespace. Returns 0 if that cannot be told. */
uint64_t machine_pid_space(void);

/* Returns true only if the process is certainly dead. */
bool process_is_dead(uint64_t pid_space, uint32_t pid);
