/* The CUDA worker process: `dcpd --cuda-worker`. It copies between trainers' GPU memory and staging
 * buffers, and speaks to the daemon with the same messages as libdcp. */
#pragma once

enum {
    WORKER_SOCKET = 3
};

int gpu_worker_main(void);
