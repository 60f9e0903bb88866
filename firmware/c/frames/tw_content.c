/* What a frame says after its first tick and its count, whichever link it is for. */
#include "tw_private.h"

enum { EVERY, AS_BEFORE, LENGTHS, BITMAP }; /* The forms of a set of ticks. */
#define SKIPPED (-1) /* In place of a column: the set of ticks that the frame skips. */
#define ABSENT 2

void tw_put(tw_writer *out, uint8_t byte) {
  if (out->size < out->room) out->bytes[out->size] = byte;
  if (out->size <= out->room) out->size++;
}

void tw_put_varint(tw_writer *out, uint64_t number) {
  for (; number > 127; number >>= 7) tw_put(out, (uint8_t)(number | 128));
  tw_put(out, (uint8_t)number);
}

bool tw_next_tick(tw_reader *reader) {
  while (reader->next != reader->stop) {
    bool is_sound = tw_outbox_load(reader->device, reader->next++, &reader->slot);
    if (is_sound && reader->slot.kind & TW_TICK) return true;
  }
  return false;
}

/* Finds the frame that begins at a position, cut to so many carried ticks. If there is none, it
 * returns false, and the span is of the slots that it passed over. */
TW_APART bool tw_span_at(tw_device *device, tw_position first, uint16_t most_carried,
                         tw_span *span) {
  tw_slot slot;
  tw_code opening[TW_WIDTH];
  memset(span, 0, sizeof *span);
  memset(span->always_lacking, 0xFF, sizeof span->always_lacking);
  span->first = span->stop = first;
  for (; span->stop != device->outbox.ready && span->stop - first < UINT16_MAX; span->stop++) {
    if (!tw_outbox_pass(device, span->stop, &slot)) continue;
    if (slot.kind & TW_TICK) {
      if (!span->carried) {
        span->start = tw_tick_of(&slot);
        span->kind = slot.kind & TW_PRESENT;
        memcpy(opening, slot.codes, sizeof opening);
      }
      /* A reset or a damaged slot can leave a frame without its end. */
      uint64_t offset = (uint64_t)(tw_tick_of(&slot) - span->start);
      if (span->carried == most_carried || (slot.kind ^ span->kind) & TW_PRESENT) break;
      if (offset >= TW_QUIET_TICKS || offset - span->ticks > TW_MOST_SKIPPED) break;
      if (span->repeats + 1 == span->carried && !memcmp(opening, slot.codes, sizeof opening)) {
        span->repeats++;
      }
      for (size_t byte = 0; byte < sizeof slot.lacking; byte++) {
        span->ever_lacking[byte] |= slot.lacking[byte];
        span->always_lacking[byte] &= slot.lacking[byte];
      }
      span->ticks = (uint16_t)(offset + 1);
      span->carried++;
    }
    if (slot.kind & TW_ENDS && span->carried) {
      span->kind |= slot.kind & TW_HOLDS;
      span->stop++;
      break;
    }
  }
  return span->carried != 0;
}

static void read_from(tw_reader *reader, tw_device *device, const tw_span *span) {
  reader->device = device;
  reader->next = span->first;
  reader->stop = span->stop;
}

static bool has(const uint8_t *bits, int column) { return bits[column / 8] >> column % 8 & 1; }

/* Writes the ticks that lacked a column, or the skipped ones, as LENGTHS or as a BITMAP. */
static void put_set(tw_device *device, const tw_span *span, int column, int form, tw_writer *out) {
  tw_reader reader;
  unsigned at = 0, turn = 0, turns = 0, length = 0;
  uint8_t bits = 0;
  bool is_in;
  for (read_from(&reader, device, span); tw_next_tick(&reader);) {
    do {
      if (column == SKIPPED) is_in = at < (uint16_t)(reader.slot.low - (uint32_t)span->start);
      else is_in = has(reader.slot.lacking, column);
      bits |= (uint8_t)(is_in << at % 8);
      if (form == BITMAP && at % 8 == 7) tw_put(out, bits), bits = 0;
      if (form == LENGTHS && is_in != turns % 2) {
        if (turns++) tw_put_varint(out, 2 * length + 1);
        length = at - turn;
        turn = at;
      }
      at++;
    } while (column == SKIPPED && is_in);
  }
  if (form == LENGTHS) tw_put_varint(out, 2 * length);
  else if (at % 8) tw_put(out, bits);
}

static int shorter_form(tw_device *device, const tw_span *span, int column, tw_writer *out) {
  size_t begin = out->size, bitmap = ((column == SKIPPED ? span->ticks : span->carried) + 7u) / 8;
  put_set(device, span, column, LENGTHS, out);
  bool is_shorter = out->size <= out->room && out->size - begin < bitmap;
  out->size = begin;
  return is_shorter ? LENGTHS : BITMAP;
}

TW_APART static bool lack_alike(tw_device *device, const tw_span *span, int one, int other) {
  tw_reader reader;
  for (read_from(&reader, device, span); tw_next_tick(&reader);) {
    if (has(reader.slot.lacking, one) != has(reader.slot.lacking, other)) return false;
  }
  return true;
}

static int next_lacking(const tw_span *span, int column) {
  while (column < TW_USED && !has(span->ever_lacking, column)) column++;
  return column;
}

/* Writes the skipped ticks and the lacking channels, and returns their flags. */
TW_APART static uint8_t put_gaps(tw_device *device, const tw_span *span, tw_writer *out) {
  uint8_t flags = 0;
  if (span->carried < span->ticks) {
    int form = shorter_form(device, span, SKIPPED, out);
    tw_put(out, (uint8_t)form);
    put_set(device, span, SKIPPED, form, out);
    flags = TW_FLAG_TIMING;
  }
  for (int before = -1, column = next_lacking(span, 0); column < TW_USED;) {
    int form, next = next_lacking(span, column + 1);
    if (has(span->always_lacking, column)) form = EVERY;
    else if (before >= 0 && lack_alike(device, span, before, column)) form = AS_BEFORE;
    else form = shorter_form(device, span, column, out);
    tw_put_varint(out, 8 * (uint32_t)(column - before - 1) + 2u * form + (next < TW_USED));
    if (form >= LENGTHS) put_set(device, span, column, form, out);
    flags |= TW_FLAG_LACKING;
    before = column;
    column = next;
  }
  return flags;
}

/* Writes what comes before the body, and returns its flags. */
static uint8_t put_opening(tw_device *device, const tw_span *span, unsigned repeats,
                           tw_writer *out) {
  if (repeats) tw_put_varint(out, repeats);
  if (!(span->kind & TW_PRESENT)) tw_put(out, ABSENT);
  return (repeats ? TW_FLAG_REPEAT : 0) | (span->kind & TW_PRESENT ? 0 : TW_FLAG_EVIDENCE) |
         (span->kind & TW_HOLDS ? TW_FLAG_HOLDS : 0) | put_gaps(device, span, out);
}

TW_INLINE void put_body(tw_device *device, const tw_span *span, uint8_t flags, tw_writer *out) {
  tw_reader reader;
  read_from(&reader, device, span);
  for (unsigned left = flags & TW_FLAG_REPEAT ? span->repeats : 0; left; left--) {
    tw_next_tick(&reader);
  }
  if (out->size <= out->room) tw_put_body(&reader, flags & TW_FLAG_MIXED, out);
}

/* Writes the shortest content, from the repeats to the body, and returns the frame's flags. */
uint8_t tw_put_content(tw_device *device, const tw_span *span, tw_writer *out) {
  if (!(span->kind & TW_PRESENT)) return put_opening(device, span, 0, out);
#if USES_CODING_MODEL
  /* Each way is tried, but not one in mixed radix that is sure to be no shorter. A last turn writes
   * the best again, unless it was the latest. */
  enum { MODEL_REPEATED, MODEL, MIXED, MIXED_REPEATED, AGAIN };
  size_t begin = out->size, least = out->room + 1, gap_bytes = 0;
  uint8_t flags = 0, best = MODEL, latest = MODEL;
  for (uint8_t turn = 0; turn < AGAIN + (best != latest); turn++) {
    uint8_t way = turn == AGAIN ? best : turn;
    bool is_repeated = way == MODEL_REPEATED || way == MIXED_REPEATED;
    unsigned repeats = is_repeated ? span->repeats : 0, counted = (repeats > 0) + (repeats > 127);
    uint32_t sent = span->carried - repeats;
    uint32_t mixed = sent * TW_MIXED_BYTES + ((sent * TW_MIXED_FRACTION + 0xFFFF) >> 16);
    if (is_repeated && !repeats) continue;
    if (way >= MIXED && turn < AGAIN && least <= out->room &&
        begin + counted + gap_bytes + mixed >= least) {
      continue;
    }
    out->size = begin;
    flags = put_opening(device, span, repeats, out) | (way >= MIXED ? TW_FLAG_MIXED : 0);
    gap_bytes = out->size - begin - counted;
    put_body(device, span, flags, out);
    if (out->size < least + (way == MODEL)) least = out->size, best = way;
    latest = way;
  }
#else
  uint8_t flags = put_opening(device, span, span->repeats, out);
#if USES_CODES
  flags |= TW_FLAG_MIXED;
#endif
  put_body(device, span, flags, out);
#endif
  return flags;
}
