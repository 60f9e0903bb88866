/* Sending the outbox over LoRaWAN, until every tick in it has a receipt.
 *
 * Downlinks are few, so nothing waits for one: each frame goes once when it is due, and again only
 * when a receipt shows a hole. A receipt names ticks, counting from those of the last hello, and
 * the latest one is kept as the list of what to send again.
 */
#include "tw_private.h"

enum { FRAME_PORT = 64, GAP = 0x08, LONG = 0x40 }; /* A frame's port is the first plus flags. */
enum { HELLO_PORT = 192, TIGHT = 1, RECEIPT_PORT = 192, WANTS_HELLO = 1 };
enum { SAFE, MISSING, UNTOLD }; /* What a receipt says of a tick. */
#define ROOMY_BYTES 36
#define MOST_GAP ((INT32_C(1) << 21) - 1)
#define SHORT_REACH INT32_C(32768) /* How far past a receipt's tick the short form may be used. */
#define HELLO_REACH 8192

/* Loads the next tick from a position on, and returns false if there is none before `stop`. */
static bool find_tick(tw_device *device, tw_position *at, tw_position stop, tw_slot *slot) {
  for (; tw_is_before(*at, stop); ++*at) {
    if (tw_outbox_pass(device, *at, slot) && slot->kind & TW_TICK) return true;
  }
  return false;
}

static void put_number(uint8_t *bytes, uint64_t number, size_t size) {
  for (; size--; number >>= 8) *bytes++ = (uint8_t)number;
}

static uint32_t check_of(uint32_t seed, int64_t tick, uint8_t port, const uint8_t *rest,
                         size_t size) {
  uint8_t before[9];
  put_number(before, (uint64_t)tick, 8);
  before[8] = port;
  return tw_crc32(rest, size, tw_crc32(before, sizeof before, seed));
}

/* Returns what the latest receipt says of a tick, and for how many ticks it says so. */
static int look_up(const tw_link *link, int64_t tick, int64_t *ticks) {
  uint64_t length = 0;
  int verdict = SAFE, shift = 0;
  *ticks = link->base - tick;
  for (unsigned at = 0; at < link->told && *ticks <= 0; at++) {
    length |= (uint64_t)(link->lengths[at] & 127) << shift;
    shift += 7;
    if (link->lengths[at] > 127 && shift < 56) continue;
    if ((*ticks += (int64_t)length) > 0) return verdict;
    verdict ^= MISSING;
    length = 0, shift = 0;
  }
  return UNTOLD;
}

/* Returns for how many ticks before a frame the outbox has nothing, or 0 if that cannot be said. */
static uint32_t gap_before(tw_device *device, const tw_span *span) {
  tw_slot slot;
  for (tw_position at = span->first; at != device->outbox.first;) {
    if (tw_outbox_load(device, --at, &slot) && slot.kind & TW_TICK) {
      int64_t gap = span->start - tw_tick_of(&slot) - 1;
      return gap > 0 && gap <= MOST_GAP ? (uint32_t)gap : 0;
    }
  }
  return 0;
}

/* Writes a span's uplink, and returns its port, or 0 if it does not fit. */
static uint8_t put_frame(tw_device *device, const tw_span *span, uint32_t gap, tw_writer *out) {
  const tw_link *link = &device->link;
  bool is_long = !link->is_known || span->start < link->base ||
                 span->start - link->base >= SHORT_REACH;
  size_t tick_bytes = is_long ? 3 : 2, head_bytes = is_long ? 6 : 3;
  bool is_absent = !(span->kind & TW_PRESENT);
  bool is_steady = !is_absent && span->repeats && span->repeats + 1 == span->ticks &&
                   !memcmp(span->ever_lacking, span->always_lacking, sizeof span->ever_lacking);
  if (out->room <= head_bytes) return 0;

  tw_span coded = *span;
  if (is_steady) tw_span_at(device, span->first, 1, &coded);
#if USES_CODING_MODEL
  coded.repeats = 0; /* The model codes a few repeats in less than the byte that would count them. */
#endif
  out->size = head_bytes;
  tw_put_varint(out, 2u * (span->ticks - 1u) + (is_steady || is_absent));
  if (gap) tw_put_varint(out, gap);
  if (out->size > out->room) return 0;
  uint8_t port = tw_put_content(device, &coded, out) & ~TW_FLAG_EVIDENCE;
  if (out->size > out->room) return 0;
  if (span->kind & TW_HOLDS) port |= TW_FLAG_HOLDS;
  if (is_absent) port |= TW_FLAG_REPEAT;
  port = (uint8_t)(FRAME_PORT + (port | (gap ? GAP : 0) | (is_long ? LONG : 0)));

  const uint8_t *rest = out->bytes + head_bytes;
  uint32_t check = check_of(TW_SEED, span->start, port, rest, out->size - head_bytes);
  put_number(out->bytes, (uint64_t)span->start, tick_bytes);
  put_number(out->bytes + tick_bytes, check, head_bytes - tick_bytes);
  return port;
}

/* Writes as much as fits of the frame at a position, and moves that on. Returns its port, or 0. */
static uint8_t put_fitting(tw_device *device, tw_position *at, int64_t most_ticks, tw_writer *out) {
  tw_span span;
  if (!tw_span_at(device, *at, most_ticks < UINT16_MAX ? (uint16_t)most_ticks : UINT16_MAX, &span)) {
    return 0;
  }
  uint32_t gap = gap_before(device, &span);
  uint16_t fits = 0, fails = (uint16_t)(span.carried + 1), ticks = span.carried;
  for (;;) {
    uint8_t port = put_frame(device, &span, gap, out);
    if (port && ticks + 1 == fails) {
      *at = span.stop;
      return port;
    }
    if (port) fits = ticks;
    else if (ticks == 1 && gap) gap = 0, fails = 2;
    else if (ticks == fits || ticks == 1) return 0;
    else fails = ticks;
    ticks = (uint16_t)((fits + fails) / 2);
    if (!tw_span_at(device, *at, ticks, &span)) return 0;
  }
}

/* Makes the last frame before a position due again, which shows the bridge any hole before it. */
static void repeat_last(tw_device *device, tw_position stop) {
  tw_position *next = &device->link.next;
  tw_slot slot;
  bool has_tick = false;
  for (*next = stop; tw_is_before(device->outbox.first, *next); --*next) {
    if (!tw_outbox_load(device, *next - 1, &slot)) continue;
    if (has_tick && slot.kind & TW_ENDS) return;
    has_tick = has_tick || slot.kind & TW_TICK;
  }
}

/* Brings the link up to date with the outbox, and finds the oldest tick that is due or sent. */
static bool find_oldest(tw_device *device, int64_t *tick) {
  tw_link *link = &device->link;
  tw_position first = device->outbox.first;
  tw_slot slot;
  if (!link->has_begun) repeat_last(device, 0); /* What lies before 0 outlasted a reset. */
  link->has_begun = true;
  if (tw_is_before(link->next, first)) link->next = first;
  if (tw_is_before(link->again, first)) link->again = first;
  if (!find_tick(device, &first, device->outbox.ready, &slot)) return false;
  *tick = tw_tick_of(&slot);
  /* If no tick outlasted the reset, none shows whether the clock has gone back since. */
  if (!link->latest_oldest && !tw_is_before(first, 0)) link->turn = (uint8_t)*tick;
  if (*tick < link->latest_oldest) {
    link->turn++;
    link->told = 0;
    link->is_known = link->has_greeted = false;
  }
  link->latest_oldest = *tick;
  return true;
}

/* Writes the next frame that is new, or else in a hole. Returns its port, 0 or an error. */
static int put_due(tw_device *device, tw_writer *out) {
  tw_link *link = &device->link;
  tw_position *at = &link->next;
  tw_slot slot;
  int64_t ticks = UINT16_MAX;
  if (!find_tick(device, at, device->outbox.ready, &slot)) {
    for (at = &link->again;; ++*at) {
      if (!link->told || !find_tick(device, at, link->next, &slot)) return link->told = 0;
      int verdict = look_up(link, tw_tick_of(&slot), &ticks);
      if (verdict == UNTOLD) return link->told = 0;
      if (verdict == MISSING) break;
    }
  }
  uint8_t port = put_fitting(device, at, ticks, out);
  return port ? port : TW_TOO_SMALL;
}

int tw_uplink(tw_device *device, uint32_t now_ms, uint8_t *port, uint8_t *payload,
              size_t most_bytes) {
  if (!port || !payload || tw_enter(device, now_ms)) return TW_BAD_ARGUMENT;
  tw_link *link = &device->link;
  tw_writer out = {payload, 0, most_bytes < 255 ? most_bytes : 255};
  int64_t oldest;
  tw_ticks_advance(device, (device->clock.unix_ms - TW_LATENESS_MS) * TW_UNITS);
  if (device->status || !find_oldest(device, &oldest) || !most_bytes) return tw_leave(device);

  bool is_tight = most_bytes < ROOMY_BYTES;
  if (now_ms - link->sent_ms > TW_PROBE_MS && !tw_is_before(link->next, device->outbox.ready)) {
    repeat_last(device, device->outbox.ready);
  }
  if (link->unanswered >= (link->is_known ? 64 : 8) || is_tight != link->is_tight) {
    link->has_greeted = false;
  }
  if (link->has_greeted) {
    int due = put_due(device, &out);
    if (device->status == TW_STORAGE || !due) return tw_leave(device);
    /* Only a receipt can allow the short form, and only an uplink can fetch one. */
    if (due < 0 && (link->is_known || now_ms - link->sent_ms <= TW_PROBE_MS)) return due;
    link->has_greeted = due > 0;
    link->unanswered++;
    device->counts.frames_sent += due > 0;
    *port = (uint8_t)due;
  }
  if (!link->has_greeted) {
    out.size = 0;
    for (int shift = 0; shift < 32; shift += 8) tw_put(&out, (uint8_t)(TW_SEED >> shift));
    tw_put_varint(&out, (uint64_t)oldest);
    if (link->turn) tw_put(&out, link->turn);
    if (out.size > out.room) return TW_TOO_SMALL;
    *port = HELLO_PORT + (is_tight ? TIGHT : 0);
    link->has_greeted = true;
    link->is_tight = is_tight;
    link->unanswered = 0;
  }
  link->sent_ms = now_ms;
  return (int)out.size;
}

/* Lets go of the oldest ticks, as far as they are safe and do not go back. */
static void land(tw_device *device) {
  tw_link *link = &device->link;
  tw_position at = device->outbox.first;
  tw_slot slot;
  int64_t ticks;
  uint32_t frames = 0;
  for (; at != link->next; at++) {
    if (!tw_outbox_load(device, at, &slot)) continue;
    if (slot.kind & TW_TICK) {
      int64_t tick = tw_tick_of(&slot);
      if (tick < link->latest_oldest || look_up(link, tick, &ticks) != SAFE) break;
      link->latest_oldest = tick;
    }
    frames += (slot.kind & TW_ENDS) != 0;
  }
  if (device->status == TW_STORAGE) return;
  device->counts.frames_confirmed += frames;
  tw_outbox_release(device, link->again = at);
}

int tw_downlink(tw_device *device, uint32_t now_ms, uint8_t port, const uint8_t *payload,
                size_t size) {
  if ((!payload && size) || tw_enter(device, now_ms)) return TW_BAD_ARGUMENT;
  tw_link *link = &device->link;
  int64_t oldest, ticks;
  if ((port & ~WANTS_HELLO) != RECEIPT_PORT || !find_oldest(device, &oldest)) {
    return tw_leave(device);
  }
  bool is_sound = size >= 4 && size - 4 <= sizeof link->lengths;
  int64_t base = is_sound ? oldest - (uint16_t)(oldest - payload[0] - 256u * payload[1]) : 0;
  if (is_sound) {
    uint32_t check = check_of(TW_SEED ^ link->turn, base, port, payload + 4, size - 4);
    is_sound = (uint16_t)check == payload[2] + 256u * payload[3];
  }
  link->is_known = is_sound && !(port & WANTS_HELLO);
  if (!link->is_known) link->has_greeted = false;
  if (!is_sound) {
    if (port & WANTS_HELLO) return tw_leave(device);
    device->counts.bad_receipts++;
    return TW_BAD_RECEIPT;
  }
  link->base = base;
  link->told = (uint8_t)(size - 4);
  link->unanswered = 0;
  memcpy(link->lengths, payload + 4, link->told);
  land(device);

  /* A new hello keeps receipts short, by taking from them what the device no longer has. */
  if (look_up(link, base, &ticks) != SAFE) ticks = 0;
  if (find_oldest(device, &oldest) && (oldest - base > HELLO_REACH || oldest - base > ticks)) {
    link->has_greeted = false;
  }
  return tw_leave(device);
}

int tw_flush(tw_device *device) {
  if (!device || !device->outbox.page_slots) return TW_BAD_ARGUMENT;
  tw_ticks_flush(device);
  return tw_leave(device);
}
