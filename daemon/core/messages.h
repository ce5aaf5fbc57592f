/* Building the reports and orders of proto/job.proto. The messages borrow what they are given. */
#pragma once

#include "common/base/message.h"
#include "proto/job.pb-c.h"

/* A message with one body: REPORT(7, JOINED, joined, &joined). */
#define REPORT(number, BODY, field, pointer)                                               \
    (&(Pb__Report){PROTOBUF_C_MESSAGE_INIT(&pb__report__descriptor), .sequence = (number), \
                   .body_case = PB__REPORT__BODY_##BODY, .field = (pointer)})
#define ORDER(number, BODY, field, pointer)                                              \
    (&(Pb__Order){PROTOBUF_C_MESSAGE_INIT(&pb__order__descriptor), .sequence = (number), \
                  .body_case = PB__ORDER__BODY_##BODY, .field = (pointer)})

#define EMPTY_BODY (&(Pb__Empty)PB__EMPTY__INIT)

/* Fills `failure` and returns it, or returns NULL if `err` is NULL or holds no error. */
static inline Pb__Failure *optional_failure(const struct error *err, Pb__Failure *failure) {
    if (!err || !err->code)
        return NULL;
    *failure = error_to_message(err);
    return failure;
}

/* The error has a code of 0 if `failure` is NULL. */
static inline struct error optional_error(const Pb__Failure *failure) {
    struct error err = {0};
    if (failure)
        error_from_message(failure, &err);
    return err;
}
