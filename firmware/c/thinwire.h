/* thinwire on a microcontroller: readings and receipts in, frames out.
 *
 * It allocates nothing and does no I/O. Call it from one thread, and not from an interrupt.
 * `now_ms` is the board's own count of milliseconds, such as millis(). It may wrap, as long as
 * some call is made every 24 days.
 */
#ifndef THINWIRE_H
#define THINWIRE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "thinwire_model.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
  TW_OK = 0,
  TW_BAD_ARGUMENT = -1,
  TW_NO_TIME = -2,     /* The reading was set aside, because the time is not known yet. */
  TW_LATE = -3,        /* The reading was set aside, because its tick has closed. */
  TW_LOST = -4,        /* Ticks that had no receipt are gone. The device goes on. */
  TW_STORAGE = -5,     /* One of the storage's functions failed. */
  TW_TOO_SMALL = -6,   /* Not even one tick fits the frame. TW_LEAST_FRAME_BYTES always does. */
  TW_BAD_RECEIPT = -7
};

/* Where the outbox lives. It is used as flash is: a page is erased, and then each byte of it is
 * written at most once. Addresses count from 0, and each function returns 0 if it worked. */
typedef struct {
  int (*read)(void *context, uint32_t address, void *bytes, size_t size);
  int (*write)(void *context, uint32_t address, const void *bytes, size_t size);
  int (*erase)(void *context, uint32_t address, uint32_t size);
  void *context;
  uint32_t page_bytes;
  uint16_t pages;      /* At least 2. */
  uint8_t write_bytes; /* Writes are aligned to this, and a multiple of it. From 1 to 32. */
} tw_storage;

/* What has happened since tw_begin. */
typedef struct {
  uint32_t frames_sent, frames_confirmed;
  uint32_t ticks_lost;     /* To a full or damaged outbox, or left in it by another model. */
  uint32_t ticks_repeated; /* Not sent a second time, after the clock went back. */
  uint32_t readings_set_aside, bad_receipts;
} tw_counts;

#include "thinwire_state.h" /* Gives tw_device its size. Only its `counts` are yours to read. */

/* Returns storage in RAM. It outlasts a reset if your start-up code leaves that RAM alone. */
tw_storage tw_memory(void *bytes, uint32_t size);

/* Starts a device, which takes up whatever its outbox held before a reset. TW_LOST says that the
 * outbox holds unconfirmed ticks of another model. They stay there until the first reading. */
int tw_begin(tw_device *device, const tw_storage *storage);

#if USES_LORAWAN
/* Gives the time, in milliseconds since 1970, as from the network's answer to DeviceTimeReq. */
#else
/* Gives the time, in milliseconds since 1970. Without this call it is taken from receipts. */
#endif
int tw_set_time(tw_device *device, uint32_t now_ms, int64_t unix_ms);

/* Takes a reading of every channel, in the order of the TW_CH_ names. NAN is no reading. */
int tw_read(tw_device *device, uint32_t now_ms, const float values[TW_CHANNELS]);

/* Takes a reading of one channel. */
int tw_read_one(tw_device *device, uint32_t now_ms, int channel, float value);

/* Says that a channel's sensor has no value, which ends its hold. */
int tw_unavailable(tw_device *device, uint32_t now_ms, int channel);

#if USES_LORAWAN
/* Writes the next uplink and its port, and returns its length, or 0 if nothing is due, or an error.
 * Call it whenever the radio may send, with the most that its data rate takes now. Send what it
 * gives unconfirmed: an uplink that does not arrive is given again later. */
int tw_uplink(tw_device *device, uint32_t now_ms, uint8_t *port, uint8_t *payload,
              size_t most_bytes);

/* Takes a downlink. Those on ports other than 192 and 193 are passed over. */
int tw_downlink(tw_device *device, uint32_t now_ms, uint8_t port, const uint8_t *payload,
                size_t size);

/* Makes all readings so far due, as before new firmware. Their receipt may take hours. */
#else
/* Writes the next message to publish, of at most `most_bytes`, and returns its length. Returns 0
 * if nothing is due, or an error. Call it until it gives no more, and again within a second or so,
 * also while the link is down. A message that does not arrive is given again later. */
int tw_frame(tw_device *device, uint32_t now_ms, uint8_t *message, size_t most_bytes);

/* Takes a message from TW_RECEIPTS_TOPIC or TW_CALLS_TOPIC. */
int tw_receipt(tw_device *device, uint32_t now_ms, const uint8_t *message, size_t size);

/* Says that the link has connected, so that what has no receipt is sent again without delay. */
int tw_connected(tw_device *device);

/* Makes all readings so far due, and has them confirmed at once, as before new firmware. */
#endif
int tw_flush(tw_device *device);

/* Whether every tick in the outbox has its receipt. */
bool tw_is_drained(tw_device *device);

#ifdef __cplusplus
}
#endif
#endif
