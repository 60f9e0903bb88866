/* Readings in, one final value for each channel and tick out.
 *
 * The readings of a tick are combined, the median filter replaces them, short gaps are filled, and
 * values are held. A tick's age is how long before the open one it lies.
 */
#include "tw_private.h"

#define FOR_EVER UINT32_MAX
enum { LATEST, MEAN, MAX };

#if USES_CHANNEL_RULES
static TW_ROM struct {
  uint32_t hold;
  uint16_t median_reach, interpolate;
  uint8_t combine;
} rules[TW_CHANNELS] = {
$rules
};

#endif
static tw_row *row_at(tw_ticks *ticks, unsigned age) {
  return &ticks->rows[ticks->open_row + (ticks->open_row < age ? TW_ROWS : 0) - age];
}

static void clear(tw_row *row) {
  row->is_heard = false;
  for (int channel = 0; channel < TW_CHANNELS; channel++) {
    row->values[channel] = NAN;
    row->gone[channel] = false;
#if USES_COMBINE_MEAN
    row->counts[channel] = 0;
#endif
  }
}

static tw_sample combined(tw_ticks *ticks, unsigned age, int channel) {
  const tw_row *row = row_at(ticks, age);
#if USES_COMBINE_MEAN
  if (rules[channel].combine == MEAN) return row->values[channel] / row->counts[channel];
#endif
  return row->values[channel];
}

#if USES_MEDIAN_FILTER
typedef struct {
  tw_ticks *ticks;
  unsigned oldest;
  int channel;
} neighbours;

static double neighbour(const void *context, uint32_t index) {
  const neighbours *near = context;
  return index > near->oldest ? NAN : combined(near->ticks, near->oldest - index, near->channel);
}

#endif
static tw_sample filtered(tw_ticks *ticks, unsigned age, int channel) {
  tw_sample value = combined(ticks, age, channel);
#if USES_MEDIAN_FILTER
  unsigned reach = rules[channel].median_reach;
  neighbours near = {ticks, age + reach, channel};
  if (reach && !TW_MISSING(value)) value = tw_median(neighbour, &near, 2 * reach + 1);
#endif
  return value;
}

#if USES_FILLS
/* Fills an empty cell if a rule allows it. Returns false if a later tick could still decide that.
 * Ticks are known from the age `known` up. */
TW_APART static bool fill(tw_ticks *ticks, unsigned age, unsigned known, int channel,
                          tw_sample *value) {
  unsigned longest = 1, before = age + 1, after = age;
#if USES_CHANNEL_RULES
  if (rules[channel].hold || rules[channel].interpolate) longest = rules[channel].interpolate;
#endif
  while (before - age <= longest && TW_MISSING(combined(ticks, before, channel))) before++;
  do {
    if (before - after > longest) return true;
    if (after == known) return false;
  } while (TW_MISSING(combined(ticks, --after, channel)));

  tw_sample earlier = filtered(ticks, before, channel);
#if USES_INTERPOLATION
  if (rules[channel].interpolate) {
    double rise = filtered(ticks, after, channel) - earlier;
    *value = rise / (before - after) * (before - age) + earlier;
    return true;
  }
#endif
#if USES_JITTER
  /* Jitter leaves one tick empty between two readings that are at most 1.5 steps apart. */
  const tw_row *old = row_at(ticks, before);
  int64_t apart = 2 * TW_STEP + row_at(ticks, after)->first[channel] - old->last[channel];
  if (apart <= TW_STEP * 3 / 2 && !old->gone[channel] && !row_at(ticks, age)->gone[channel]) {
    *value = earlier;
  }
#endif
  return true;
}

#endif
#if USES_HOLD
static tw_sample hold(tw_ticks *ticks, int channel, tw_sample value, bool is_gone) {
  uint32_t *left = &ticks->hold_left[channel];
  if (is_gone || !TW_MISSING(value)) {
    *left = is_gone ? 0 : rules[channel].hold;
    return ticks->held[channel] = value;
  }
  if (!*left) return value;
  if (*left != FOR_EVER) --*left;
  return ticks->held[channel];
}

#endif
/* Passes on the pending ticks that are final, or with `is_last` all. `newest` is an age. */
static void give(tw_device *device, unsigned newest, bool is_last) {
  tw_ticks *ticks = &device->ticks;
  unsigned known = is_last ? newest : newest + TW_AHEAD;
  for (; newest + ticks->pending > known; ticks->pending--) {
    unsigned age = newest + ticks->pending - 1;
    const tw_row *row = row_at(ticks, age);
    tw_sample values[TW_CHANNELS];
    for (int channel = 0; channel < TW_CHANNELS; channel++) {
      tw_sample *value = &values[channel];
#if USES_CHANNEL_RULES
      *value = filtered(ticks, age, channel);
#else
      *value = row->values[channel];
#endif
#if USES_FILLS
      if (TW_MISSING(*value) && !fill(ticks, age, known, channel, value) && !is_last) return;
#endif
    }
    bool has_row = row->is_heard;
#if USES_HOLD
    for (int channel = 0; channel < TW_CHANNELS; channel++) {
      values[channel] = hold(ticks, channel, values[channel], row->gone[channel]);
    }
#endif
    for (int channel = 0; !has_row && channel < TW_CHANNELS; channel++) {
      has_row = !TW_MISSING(values[channel]);
    }
    ticks->idle = has_row ? 0 : ticks->idle + 1;
    tw_features_push(device, values, has_row);
  }
}

static void close_tick(tw_device *device) {
  tw_ticks *ticks = &device->ticks;
  ticks->pending++;
  give(device, 0, false);
  ticks->open_row = ticks->open_row == TW_ROWS - 1 ? 0 : ticks->open_row + 1;
  ticks->open_from += TW_STEP;
  clear(row_at(ticks, 0));
}

void tw_ticks_begin(tw_device *device, int64_t time) {
  tw_ticks *ticks = &device->ticks;
  int64_t step;
  for (unsigned row = 0; row < TW_ROWS; row++) clear(&ticks->rows[row]);
  ticks->open_from = tw_round_down(time + TW_STEP / 2, TW_STEP, &step) - TW_STEP / 2;
  ticks->pending = 0;
  ticks->idle = 0;
  tw_features_begin(device, step);
  tw_framer_settle(device, device->features.tick);
}

/* Closes the ticks that have ended by a time. */
void tw_ticks_advance(tw_device *device, int64_t time) {
  tw_ticks *ticks = &device->ticks;
  while (ticks->open_from && time - ticks->open_from >= TW_STEP) {
    /* Once nothing is remembered, the rest of a gap takes no time. */
    if (ticks->idle > (uint32_t)TW_ROWS + TW_REACH + TW_HOP) tw_ticks_begin(device, time);
    else close_tick(device);
  }
}

static void combine(tw_row *row, int channel, float value, tw_offset offset) {
  tw_sample *cell = &row->values[channel];
  bool is_first = TW_MISSING(*cell);
  tw_sample result = value;
#if USES_COMBINE_MEAN
  if (rules[channel].combine == MEAN && !is_first) result += *cell;
  row->counts[channel]++;
#endif
#if USES_COMBINE_MAX
  if (rules[channel].combine == MAX && *cell > result) result = *cell;
#endif
#if USES_JITTER
  if (is_first) row->first[channel] = offset;
  row->last[channel] = offset;
#else
  (void)is_first, (void)offset;
#endif
  *cell = result;
  row->gone[channel] = false;
}

/* Takes readings of `count` channels from `first` on. Without `values`, they are unavailable. */
void tw_ticks_take(tw_device *device, const float *values, int first, int count) {
  tw_ticks *ticks = &device->ticks;
  int64_t time = device->clock.unix_ms * TW_UNITS;
  tw_row *row = row_at(ticks, 0);
  bool is_late = time < ticks->open_from;
  tw_offset offset = is_late ? 0 : (tw_offset)(time - ticks->open_from);
  if (is_late) {
    device->counts.readings_set_aside++;
    device->status = TW_LATE;
#if !USES_HOLD
    return;
#endif
  }
  for (int channel = first; channel < first + count; channel++) {
#if USES_HOLD
    /* A held channel may not be read again for long, so a late value counts from the open tick. */
    if (is_late && (!rules[channel].hold || !TW_MISSING(row->values[channel]))) continue;
    row->is_heard = true;
#endif
    if (!values) row->gone[channel] = true;
    else if (!tw_is_nan(values[channel - first])) {
      combine(row, channel, values[channel - first], offset);
    }
  }
  row->is_heard |= !is_late;
  ticks->idle = 0;
}

/* Frames all up to the latest reading, as if none came after it. */
void tw_ticks_flush(tw_device *device) {
  if (!device->ticks.open_from) return;
  if (row_at(&device->ticks, 0)->is_heard) close_tick(device);
  give(device, 1, true);
  tw_framer_flush(device);
}

/* Flushes, and goes on at any other time with empty windows and the until-change values. */
void tw_ticks_jump(tw_device *device) {
  tw_ticks_flush(device);
  device->ticks.open_from = 0;
#if USES_HOLD
  for (int channel = 0; channel < TW_CHANNELS; channel++) {
    if (device->ticks.hold_left[channel] != FOR_EVER) device->ticks.hold_left[channel] = 0;
  }
#endif
}
