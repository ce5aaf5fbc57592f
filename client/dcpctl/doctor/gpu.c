/* A save and a load of GPU memory through each transport. Only the first GPU is tried, since a
 * context takes memory from whatever is training on one. */
#include <stdio.h>

#include "client/dcpctl/doctor/checks.h"
#include "client/lib/base/library.h"
#include "common/cuda/transport.h"
#include "common/cuda/vmm.h"

/* The driver packs smaller allocations together, and shares them only as a whole. */
#define ALLOCATION (2 * MIB)

static const char *const cures[TRANSPORTS] = {
    [TRANSPORT_IPC] = "let the daemon see this GPU and share the trainer's PID and IPC namespaces, "
                      "in the default compute mode; until then trainers copy by themselves",
    [TRANSPORT_VMM] = "let the daemon see this GPU, in the default compute mode; until then "
                      "trainers with expandable_segments copy by themselves",
    [TRANSPORT_COPY] = "check the GPU and its driver, as with nvidia-smi",
};

static int upload(CUdeviceptr address, const struct probe_pattern *bytes, struct error *err) {
    int r = CUDA_CALL(err, cuMemcpyHtoDAsync, address, bytes, sizeof *bytes, NULL);
    return r < 0 ? r : CUDA_CALL(err, cuStreamSynchronize, NULL);
}

/* Saves and loads a pattern. A failure sets the thread's last error, as in libdcp. */
static int round_trip(struct doctor *doctor, CUdeviceptr address, uint64_t seed) {
    static struct probe_pattern pattern, found;
    struct error *err = last_error();
    void *data = (void *)(uintptr_t)address;
    probe_pattern_fill(&pattern, seed);
    memset(&found, 0, sizeof found);
    int r;
    if ((r = upload(address, &pattern, err)) < 0 ||
        (r = doctor_transfer(doctor, true, data, sizeof pattern, DCP_CUDA)) < 0 ||
        (r = upload(address, &found, err)) < 0 ||
        (r = doctor_transfer(doctor, false, data, sizeof pattern, DCP_CUDA)) < 0 ||
        (r = CUDA_CALL(err, cuMemcpyDtoHAsync, &found, address, sizeof found, NULL)) < 0 ||
        (r = CUDA_CALL(err, cuStreamSynchronize, NULL)) < 0)
        return r;
    return memcmp(&found, &pattern, sizeof found) == 0
               ? 0
               : error_set(err, -EBADMSG, "a load gave other bytes than were saved");
}

static void check_transport(struct doctor *doctor, CUdevice device, enum transport transport) {
    struct vmm_range range = {0};
    CUdeviceptr plain = 0;
    char check[16];
    snprintf(check, sizeof check, "GPU %s", transport_name(transport));
    setenv("DCPD_GPU_TRANSPORT", transport_name(transport), true);
    int r = transport == TRANSPORT_VMM ? vmm_allocate(&range, device, last_error())
                                       : CUDA_CALL(last_error(), cuMemAlloc, &plain, ALLOCATION);
    if (r == 0)
        r = round_trip(doctor, plain ? plain : range.base, transport + 1);
    if (r == 0)
        doctor_report(doctor, check, VERDICT_OK, NULL,
                      "the first GPU's memory was saved and loaded");
    else
        doctor_report(doctor, check,
                      transport == TRANSPORT_COPY || r == -EBADMSG ? VERDICT_FAULT
                                                                   : VERDICT_WARNING,
                      cures[transport], "%s", dcp_last_error());
    if (plain)
        cuda.cuMemFree(plain);
    vmm_free(&range);
}

void check_gpu(struct doctor *doctor) {
    struct error err;
    CUdevice device = 0;
    CUcontext context;
    int r = cuda_load(&err);
    if (r < 0 && !cuda.cuInit) {
        doctor_report(doctor, "GPU", VERDICT_SKIPPED, NULL, "%s", err.message);
        return;
    }
    if (r < 0 || CUDA_CALL(&err, cuDeviceGet, &device, 0) < 0 ||
        cuda_primary_context(device, &context, &err) < 0 || cuda_enter(context, &err) < 0) {
        doctor_report(doctor, "GPU", VERDICT_WARNING,
                      "if this node has a GPU, check CUDA_VISIBLE_DEVICES and what nvidia-smi says",
                      "%s", err.message);
        return;
    }
    doctor->has_gpu = true;
    if (!doctor->client || !doctor->folder.count)
        doctor_report(doctor, "GPU", VERDICT_SKIPPED, NULL, "it needs a daemon and a folder");
    else
        for (enum transport transport = 0; transport < TRANSPORTS; transport++)
            check_transport(doctor, device, transport);
    cuda_leave();
}
