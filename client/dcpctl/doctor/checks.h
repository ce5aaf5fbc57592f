/* The doctor's checks. Each reports its findings through doctor_report(). */
#pragma once

#include "client/dcpctl/doctor/context.h"

void check_connection(struct doctor *doctor);
void check_daemon(struct doctor *doctor); /* its release, limits and peers */
void check_folder(struct doctor *doctor, const char *parent);
void check_speed(struct doctor *doctor, uint64_t size);
void check_gpu(struct doctor *doctor);
void remove_folder(struct doctor *doctor);
