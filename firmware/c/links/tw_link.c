/* Sending the outbox to a bridge or gateway, until every tick in it has a receipt.
 *
 * Frames go in order, and at most TW_WINDOW are on their way. The first goes alone, and its receipt
 * opens the link. Later ones go in runs if the far end takes those, and rest without a receipt
 * until there is a reason to ask. Anything amiss closes the link, and sending starts over from the
 * oldest unconfirmed tick.
 */
#include "tw_private.h"

enum { VERSION = 0x40, SHORT = 0xB0, WHOLE = 0xF0, ASK = 0xF1 }; /* First bytes. */
enum { CHANGED = 0x40, RUN_FRAMES = 64, RUN_BYTES = 2, CHECKSUM_BYTES = 4, ID_BYTES = 6 };
enum { TAKES_RUNS = 1, OUT_OF_STEP = 2, CALL = 4 }; /* The flags of a receipt. */
#if USES_GENERATION
#define MARK_BYTES 2 /* A rollout's generation goes in front of a frame, outside its checksum. */
#else
#define MARK_BYTES 0
#endif
#define MOST_STALLS 3 /* Each doubles the time before the next try. */

static uint32_t bit(unsigned frame) { return (uint32_t)1 << frame; }

/* As memmove to a lower address, in a tenth of the room. */
TW_APART static void move_down(void *to, const void *from, size_t size) {
  for (size_t at = 0; at < size; at++) ((uint8_t *)to)[at] = ((const volatile uint8_t *)from)[at];
}

static void start_over(tw_link *link) {
  link->count = link->place = 0;
  link->confirmed = link->extended = link->plain = 0;
  link->is_open = link->is_awaiting = link->has_asked = link->must_ask = false;
}

static void await(tw_link *link, uint32_t now_ms) {
  if (!link->is_awaiting) link->awaited_ms = now_ms;
  link->is_awaiting = true;
}

/* Writes a span's frame but for its checksum, and returns whether that fits. */
TW_INLINE bool put_frame(tw_device *device, const tw_span *span, tw_writer *out) {
  out->size = 0;
  tw_put(out, 0);
  tw_put_varint(out, (uint64_t)span->start * 2);
  tw_put_varint(out, span->ticks);
  if (out->size > out->room) return false;
  out->bytes[0] = VERSION | tw_put_content(device, span, out);
  return out->size <= out->room;
}

/* Writes a span's frame, or else that of as many of its first ticks as fit. */
static bool put_fitting(tw_device *device, tw_span *span, tw_writer *out) {
  for (unsigned fits = 0, fails = span->carried + 1u, ticks = span->carried;;) {
    if (!put_frame(device, span, out)) fails = ticks;
    else if ((fits = ticks) + 1 == fails) return true;
    ticks = (fits + fails) / 2;
    if (fits == fails || !ticks) return false;
    if (!tw_span_at(device, span->first, (uint16_t)ticks, span)) return false;
  }
}

/* Turns the frame that lies after two free bytes into the run's next message. */
TW_APART static size_t shorten(tw_link *link, const tw_span *span, uint8_t *message, size_t size) {
  uint8_t changes[12], *frame = message + RUN_BYTES;
  tw_writer out = {changes, 0, sizeof changes};
  int64_t gap = 2 * (span->start - link->run_stop);
  size_t rest = MARK_BYTES + 1;
  for (int number = 0; number < 2; number += frame[rest++] < 128) continue;
  if (gap || span->ticks != link->run_ticks) tw_put_varint(&out, 2u * span->ticks + (gap != 0));
  if (gap) tw_put_varint(&out, (uint64_t)gap);

  message[0] = WHOLE;
  message[1] = link->place;
  if (link->place && gap >= 0 && out.size <= rest) {
    message[0] = (uint8_t)(frame[MARK_BYTES] - VERSION + SHORT);
    if (out.size) message[1] |= CHANGED;
    move_down(frame + out.size, frame + rest, size - rest);
    memcpy(frame, changes, out.size);
    size -= rest - out.size;
  }
  link->run_stop = span->start + span->ticks;
  link->run_ticks = span->ticks;
  link->place = (link->place + 1) % RUN_FRAMES;
  return RUN_BYTES + size;
}

static void release(tw_device *device, tw_position stop) {
  device->link.first = stop;
  tw_outbox_release(device, stop);
}

TW_APART static int send_next(tw_device *device, uint8_t *message, size_t most_bytes) {
  tw_link *link = &device->link;
  tw_span span;
  bool is_found = tw_span_at(device, link->next, UINT16_MAX, &span);
  if (device->status == TW_STORAGE) return 0;
  if (!is_found) {
    if (!link->count) release(device, span.stop);
    return 0;
  }
  size_t before = link->is_open && link->takes_runs ? RUN_BYTES : 0;
  if (most_bytes <= before + MARK_BYTES + CHECKSUM_BYTES) return TW_TOO_SMALL;
  size_t room = most_bytes - before - MARK_BYTES - CHECKSUM_BYTES;
  tw_writer out = {message + before + MARK_BYTES, 0, room};
  bool is_fit = put_fitting(device, &span, &out);
  if (device->status == TW_STORAGE) return 0;
  if (!is_fit) return TW_TOO_SMALL;

  uint32_t checksum = tw_crc32(out.bytes, out.size, TW_SEED);
  for (int shift = 0; shift < 32; shift += 8) out.bytes[out.size++] = (uint8_t)(checksum >> shift);
  if (out.bytes[0] & (TW_FLAG_LACKING | TW_FLAG_TIMING)) link->extended |= bit(link->count);
#if USES_GENERATION
  out.bytes -= MARK_BYTES, out.size += MARK_BYTES;
  out.bytes[0] = 0x80 | TW_GENERATION >> 8;
  out.bytes[1] = TW_GENERATION & 0xFF;
#endif
  tw_identity(out.bytes, out.size, link->identities[link->count]);
  if (!before) link->plain |= bit(link->count);
  link->slots[link->count++] = (uint16_t)(span.stop - span.first);
  link->next = span.stop;
  link->sent_ms = device->clock.board_ms;
  device->counts.frames_sent++;

  if (before) out.size = shorten(link, &span, message, out.size);
  /* The far end confirms a plain frame, and the last of a run, without being asked. */
  link->has_asked = before && !link->place;
  if (!before || !link->place) await(link, link->sent_ms);
  return (int)out.size;
}

static bool wants_time(const tw_clock *clock) { return !clock->is_known || clock->has_doubt; }

static bool should_ask(const tw_device *device) {
  const tw_link *link = &device->link;
  if (link->has_asked) return false;
  if (!link->count) return wants_time(&device->clock);
  if (!link->is_open) return false;
  /* A loss shows when the next frame arrives, so ask if that frame is overdue. */
  return link->count == TW_WINDOW || link->must_ask || link->is_finishing ||
         tw_outbox_is_crowded(&device->outbox) ||
         device->clock.board_ms - link->sent_ms > TW_OVERDUE_MS;
}

int tw_frame(tw_device *device, uint32_t now_ms, uint8_t *message, size_t most_bytes) {
  if (!message || tw_enter(device, now_ms)) return TW_BAD_ARGUMENT;
  tw_link *link = &device->link;
  const tw_outbox *outbox = &device->outbox;
  tw_ticks_advance(device, (device->clock.unix_ms - TW_LATENESS_MS) * TW_UNITS);
  if (device->status) return tw_leave(device);

  if (link->is_awaiting && (now_ms - link->awaited_ms) >> link->stalls > TW_PATIENCE_MS) {
    link->stalls += link->stalls < MOST_STALLS;
    start_over(link);
  }
  if (link->count && link->first != outbox->first) start_over(link); /* The outbox overflowed. */
  if (!link->count) link->first = link->next = outbox->first;

  int size = 0;
  if (link->count < (link->is_open ? TW_WINDOW : 1) && link->next != outbox->ready) {
    if (most_bytes > TW_MOST_FRAME_BYTES) most_bytes = TW_MOST_FRAME_BYTES;
    size = send_next(device, message, most_bytes);
  }
  if (size || device->status) return size ? size : tw_leave(device);
  if (!link->count) link->is_finishing = false;
  if (!should_ask(device)) return 0;
  if (most_bytes < RUN_BYTES) return TW_TOO_SMALL;
  message[0] = ASK;
  message[1] = link->place;
  link->has_asked = true;
  link->must_ask = false;
  await(link, now_ms);
  return RUN_BYTES;
}

/* Marks the frames that a range names. `digest` is of their identities, if there are several. */
static void confirm(tw_link *link, const uint8_t *first, unsigned frames, const uint8_t *digest) {
  uint8_t ours[ID_BYTES];
  for (unsigned at = 0; at + frames <= link->count; at++) {
    if (memcmp(link->identities[at], first, ID_BYTES)) continue;
    if (frames > 1) {
      tw_identity((const uint8_t *)link->identities + at * ID_BYTES, frames * ID_BYTES, ours);
      if (memcmp(ours, digest, ID_BYTES)) continue;
    }
    for (unsigned frame = at; frame < at + frames; frame++) link->confirmed |= bit(frame);
  }
}

/* Marks the frames that a receipt names, and returns its flags, or -1 if it is malformed. */
static int read_receipt(tw_link *link, const uint8_t *receipt, size_t size) {
  size_t at = 5;
  if (size >= at && receipt[0] == 1 && (size - at) % ID_BYTES == 0) {
    uint32_t confirmed = link->confirmed;
    int flags = 0;
    if (size > at && !memcmp(receipt + size - ID_BYTES, "\xff\xff\xff\xff\xff", ID_BYTES - 1)) {
      flags = receipt[size - 1];
    }
    for (; at < size; at += ID_BYTES) confirm(link, receipt + at, 1, NULL);
    /* Release 0.1.0 confirms extended frames in this way, and then drops them. */
    link->confirmed &= confirmed | ~link->extended;
    return flags;
  }
  if (size <= at || receipt[0] != 2) return -1;
  for (at++; at < size;) {
    unsigned frames = size - at > ID_BYTES ? receipt[at + ID_BYTES] : 0;
    size_t length = ID_BYTES + 1 + (frames > 1 ? ID_BYTES : 0);
    if (!frames || size - at < length) return -1;
    confirm(link, receipt + at, frames, receipt + at + ID_BYTES + 1);
    at += length;
  }
  return receipt[5];
}

/* Lets go of the oldest frames, as far as they are confirmed. */
static void land(tw_device *device, uint32_t now_ms) {
  tw_link *link = &device->link;
  tw_position stop = link->first;
  unsigned landed = 0;
  for (; link->confirmed & 1; link->confirmed >>= 1, link->extended >>= 1, link->plain >>= 1) {
    stop += link->slots[landed++];
  }
  link->count = (uint8_t)(link->count - landed);
  move_down(link->slots, link->slots + landed, link->count * sizeof *link->slots);
  move_down(link->identities, link->identities + landed, link->count * sizeof *link->identities);
  device->counts.frames_confirmed += landed;
  release(device, stop);
  link->is_open = true;
  link->stalls = 0;
  link->has_asked = false;
  link->is_awaiting = link->plain != 0;
  link->awaited_ms = now_ms;
}

int tw_receipt(tw_device *device, uint32_t now_ms, const uint8_t *message, size_t size) {
  if ((!message && size) || tw_enter(device, now_ms)) return TW_BAD_ARGUMENT;
  tw_link *link = &device->link;
  uint32_t confirmed = link->confirmed;
  int flags = read_receipt(link, message, size);
  if (flags < 0) {
    link->confirmed = confirmed;
    device->counts.bad_receipts++;
    return TW_BAD_RECEIPT;
  }
  if (flags & CALL) {
    link->confirmed = confirmed;
    link->has_asked = false;
    link->must_ask = link->count != 0;
    if (!link->is_open || link->plain) start_over(link);
    return TW_OK;
  }

  uint32_t unix_s = 0;
  for (int at = 4; at; at--) unix_s = unix_s << 8 | message[at];
  bool is_answer = link->count ? link->confirmed & 1 : link->has_asked && unix_s;
  if (is_answer && link->is_awaiting) tw_hear_time(device, unix_s, now_ms - link->awaited_ms);
  if (is_answer && !link->count) link->is_awaiting = link->has_asked = false;
  if (link->confirmed & 1) {
    land(device, now_ms);
    link->takes_runs = flags & TAKES_RUNS;
  }
  /* A frame that later ones have passed is sent again, unless its own receipt follows. */
  if (link->confirmed) await(link, now_ms);
  bool is_in_run = link->place || (link->count && !(link->plain & bit(link->count - 1u)));
  if (is_in_run && (flags & OUT_OF_STEP || !(flags & TAKES_RUNS))) start_over(link);
  return tw_leave(device);
}

int tw_connected(tw_device *device) {
  if (!device) return TW_BAD_ARGUMENT;
  device->link.stalls = 0;
  start_over(&device->link);
  return TW_OK;
}

int tw_flush(tw_device *device) {
  if (!device || !device->outbox.page_slots) return TW_BAD_ARGUMENT;
  tw_ticks_flush(device);
  device->link.is_finishing = true;
  return tw_leave(device);
}
