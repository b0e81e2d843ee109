/* What the parts of the emulated runtime share. The simulator uses these parts with AMD's own
 * declarations of HIP, so include either those or hip_api.h first. */
#ifndef HK_RUNTIME_EMULATOR_STATE_H
#define HK_RUNTIME_EMULATOR_STATE_H

/* Leaves the error pending, with `why` as its text, and returns it. */
hipError_t hk_emulator_fail(hipError_t error, const char *why);

int hk_emulator_current_device(void);
int hk_emulator_max_blocks(void);

/* For calls that a capture forbids: fails, and spoils the capture, if this thread has begun one. */
hipError_t hk_emulator_forbid_capture(void);

/* Runs `work` on its payload now, or keeps a copy in the graph that the stream is capturing. */
typedef hipError_t hk_emulator_work(const void *payload);
hipError_t hk_emulator_submit(hipStream_t stream, hk_emulator_work *work, const void *payload,
                              size_t payload_bytes);

#endif
