/* Where frames end. Each tick goes into the outbox at once, so a reset loses none. */
#include "tw_private.h"

/* Returns the first multiple of `size` above a tick. */
static int64_t next_multiple(int64_t tick, uint32_t size) {
  return tw_round_down(tick, size, NULL) + size;
}

/* Whether the cloud has yet to hear how the latest tick ends. */
static bool is_open(const tw_framer *framer) {
#if USES_ON_CHANGE
  return framer->is_held || framer->is_assumed;
#else
  return framer->is_held;
#endif
}

/* Whether a tick can follow those so far: as their neighbour, or in a frame that skips to it. */
static bool goes_on_at(const tw_framer *framer, int64_t tick) {
  return tick == framer->stop ||
         (framer->is_held && tick < framer->border && tick - framer->stop <= TW_MOST_SKIPPED);
}

/* Ends the frame, and says that nothing is to be assumed after it. */
TW_APART void tw_framer_flush(tw_device *device) {
  tw_framer *framer = &device->framer;
  tw_slot slot;
  if (!is_open(framer)) return;
  memset(&slot, 0, sizeof slot);
#if USES_ON_CHANGE
  if (!framer->is_held) memcpy(&slot, &framer->latest, sizeof slot);
  framer->is_assumed = false;
#endif
  slot.kind |= TW_ENDS;
  tw_outbox_append(device, &slot);
  framer->is_held = false;
}

/* Learns that no more ticks below this one will come. */
void tw_framer_settle(tw_device *device, int64_t tick) {
  if (!goes_on_at(&device->framer, tick)) tw_framer_flush(device);
}

#if USES_ON_CHANGE
/* Whether a tick is one that the cloud cannot assume. */
static bool is_news(tw_framer *framer, int64_t tick, const tw_real *features, const tw_slot *slot) {
  bool has_changed = memcmp(slot->codes, framer->latest.codes, sizeof slot->codes) != 0;
#if USES_TRIGGER
  has_changed = tw_is_alarming(framer, features, has_changed);
  has_changed |= tw_has_moved(framer, slot->codes);
#else
  (void)features;
#endif
  return has_changed || !framer->is_assumed || tick != framer->stop ||
         memcmp(slot->lacking, framer->latest.lacking, sizeof slot->lacking) != 0;
}

/* Returns where a frame that begins now must end, even with no news in it. */
static int64_t heartbeat(const tw_framer *framer) {
  int64_t from = framer->border - TW_FRAME_TICKS, due = from + TW_QUIET_TICKS;
#if USES_PERIOD
  /* A gateway's inputs all speak together at these ticks. */
  int64_t period = next_multiple(next_multiple(from, TW_PERIOD_TICKS) - 1, TW_FRAME_TICKS);
  if (period < due) due = period;
#endif
  return due;
}

#endif
void tw_framer_push(tw_device *device, int64_t tick, const tw_real *features, tw_slot *slot) {
  tw_framer *framer = &device->framer;
  bool is_present = slot->kind & TW_PRESENT;
  /* Ticks that were sent stand, unless they were so far ahead that the cloud did not take them. */
  if (tick < framer->stop && framer->stop - tick <= TW_MOST_AHEAD_TICKS) {
    device->counts.ticks_repeated++;
    return;
  }
  if (is_present != framer->is_present || !goes_on_at(framer, tick)) tw_framer_flush(device);
  if (tick == framer->border) framer->border += TW_FRAME_TICKS;
  else if (tick > framer->border || tick < framer->stop) {
    framer->border = next_multiple(tick, TW_FRAME_TICKS);
  }

  tw_encode(features, slot->codes);
  if (!is_present) memset(slot->lacking, 0, sizeof slot->lacking);
  slot->low = (uint32_t)tick;
  slot->high = (uint16_t)(tick >> 32);
  slot->kind |= TW_TICK;
#if USES_ON_CHANGE
  if (!framer->is_held) framer->due = heartbeat(framer);
  if (is_news(framer, tick, features, slot)) framer->due = framer->border;
  memcpy(&framer->latest, slot, sizeof *slot);
  if (tick + 1 == framer->due) {
    slot->kind |= TW_ENDS | TW_HOLDS;
    framer->is_assumed = true;
#if USES_TRIGGER
    memcpy(framer->sent, slot->codes, sizeof slot->codes);
    framer->strain = 0;
#endif
  }
#else
  if (tick + 1 == framer->border) slot->kind |= TW_ENDS;
#endif
  framer->stop = tick + 1;
  framer->is_present = is_present;
  framer->is_held = !(slot->kind & TW_ENDS);
  tw_outbox_append(device, slot);
}
