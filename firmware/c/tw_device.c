/* The clock, and the calls that take readings. */
#include "tw_private.h"

#define SECOND_MS 1000

static bool is_within(int64_t ms, int64_t most_ms) { return -most_ms <= ms && ms <= most_ms; }

/* Begins a public call, by bringing the clock up to date. */
int tw_enter(tw_device *device, uint32_t now_ms) {
  if (!device || !device->outbox.page_slots) return TW_BAD_ARGUMENT;
  device->clock.unix_ms += (int32_t)(now_ms - device->clock.board_ms);
  device->clock.board_ms = now_ms;
  return TW_OK;
}

/* Ends a public call, and returns what went wrong in it. */
int tw_leave(tw_device *device) {
  int status = device->status;
  device->status = TW_OK;
  return status;
}

/* Returns the multiple of a unit at or below a number that is not negative. This is needed only
 * after a gap, and is a tenth of the size of a compiler's 64-bit division. */
int64_t tw_round_down(int64_t number, int64_t unit, int64_t *quotient) {
  uint64_t bits = (uint64_t)number, rest = 0;
  for (int turn = 0; turn < 64; turn++) {
    rest = 2 * rest + (bits >> 63);
    bits *= 2;
    if (rest >= (uint64_t)unit) rest -= (uint64_t)unit, bits++;
  }
  if (quotient) *quotient = (int64_t)bits;
  return number - (int64_t)rest;
}

static void step_clock(tw_device *device, int64_t step_ms) {
  if (!is_within(step_ms, TW_JUMP_MS)) tw_ticks_jump(device);
  device->clock.unix_ms += step_ms;
  device->clock.is_known = true;
  device->clock.has_doubt = false;
}

#if USES_MQTT
/* A receipt gives whole seconds, and took some time to come, so it only bounds the time. It has
 * no checksum either, so a large step is taken only when two receipts agree on it. */
void tw_hear_time(tw_device *device, uint32_t unix_s, uint32_t most_age_ms) {
  tw_clock *clock = &device->clock;
  int64_t unix_ms = (int64_t)((unix_s >> 16) * SECOND_MS) << 16; /* With no 64-bit product. */
  int64_t least = unix_ms + (unix_s & 0xFFFF) * SECOND_MS - clock->unix_ms;
  int64_t most = least + SECOND_MS + most_age_ms;
  int64_t step = least > 0 ? least : most < 0 ? most : 0;
  if (clock->is_given || !unix_s) return;
  if (clock->is_known && is_within(step, SECOND_MS)) {
    step_clock(device, step);
  } else if (clock->has_doubt && clock->doubted_ms >= least - SECOND_MS &&
             clock->doubted_ms <= most + SECOND_MS) {
    step_clock(device, least + SECOND_MS / 2);
  } else {
    clock->doubted_ms = least + SECOND_MS / 2;
    clock->has_doubt = true;
  }
}

#endif
int tw_begin(tw_device *device, const tw_storage *storage) {
  if (!device) return TW_BAD_ARGUMENT;
  memset(device, 0, sizeof *device);
  tw_outbox_open(device, storage);
  return tw_leave(device);
}

int tw_set_time(tw_device *device, uint32_t now_ms, int64_t unix_ms) {
  /* A time in 1970 is a clock that nobody has set, or seconds where milliseconds were meant. */
  if (unix_ms < INT64_C(31536000000) || unix_ms > INT64_C(9000000000000)) return TW_BAD_ARGUMENT;
  if (tw_enter(device, now_ms)) return TW_BAD_ARGUMENT;
  step_clock(device, unix_ms - device->clock.unix_ms);
  device->clock.is_given = true;
  return tw_leave(device);
}

static int take(tw_device *device, uint32_t now_ms, const float *values, int first, int count) {
  if (first < 0 || first >= TW_CHANNELS || tw_enter(device, now_ms)) return TW_BAD_ARGUMENT;
  if (device->clock.is_known) {
    if (!device->ticks.open_from) tw_ticks_begin(device, device->clock.unix_ms * TW_UNITS);
    tw_ticks_advance(device, device->clock.unix_ms * TW_UNITS);
    tw_ticks_take(device, values, first, count);
  } else {
    device->counts.readings_set_aside++;
    device->status = TW_NO_TIME;
  }
  return tw_leave(device);
}

int tw_read(tw_device *device, uint32_t now_ms, const float values[TW_CHANNELS]) {
  return values ? take(device, now_ms, values, 0, TW_CHANNELS) : TW_BAD_ARGUMENT;
}

int tw_read_one(tw_device *device, uint32_t now_ms, int channel, float value) {
  return take(device, now_ms, &value, channel, 1);
}

int tw_unavailable(tw_device *device, uint32_t now_ms, int channel) {
  return take(device, now_ms, NULL, channel, 1);
}
