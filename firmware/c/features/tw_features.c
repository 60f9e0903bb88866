/* Final values of channels in, the model's features out. */
#include "tw_private.h"

#if USES_SELECTION
/* `used` lists the channels that the model uses. A place in that list is a column. */
$data

#endif
static bool has_value(const tw_sample *values) {
  for (int channel = 0; channel < TW_CHANNELS; channel++) {
    if (!TW_MISSING(values[channel])) return true;
  }
  return false;
}

static void lack(tw_slot *slot, unsigned column) {
  slot->lacking[column / 8] |= (uint8_t)(1 << column % 8);
}

#if USES_WINDOWS
static TW_ROM struct {
  uint8_t kind;
  uint16_t column;
  tw_length lag, length;
#if USES_STATISTICS
  tw_length pane, least_count;
  bool is_standardised;
#endif
#if USES_ARGUMENTS
  double argument;
#endif
#if USES_NORMALISING
  double centre, spread;
#endif
} specs[TW_FEATURES] = {
$specs
};

void tw_features_begin(tw_device *device, int64_t step) {
  tw_features *state = &device->features;
  int64_t end = tw_round_down(step - TW_HOP_OFFSET + TW_HOP - 1, TW_HOP, &state->tick);
  state->steps_left = (uint32_t)(end + TW_HOP_OFFSET - step);
  state->had_row = state->had_value = false;
  for (unsigned column = 0; column < TW_USED; column++) {
    for (uint32_t row = 0; row < TW_REACH; row++) state->history[row][column] = NAN;
    state->since_value[column] = state->since_empty[column] = TW_REACH;
  }
}

TW_APART static void compute(const tw_features *state, tw_real *features) {
#if USES_STATISTICS
  tw_window window = {.features = state};
#endif
  for (unsigned index = 0; index < TW_FEATURES; index++) {
    uint32_t column = specs[index].column, lag = specs[index].lag;
    features[index] = tw_past(state, column, lag);
#if USES_DIFF
    if (specs[index].kind == TW_DIFF) {
      features[index] -= tw_past(state, column, lag + specs[index].length);
    }
#endif
#if USES_STATISTICS
    if (specs[index].kind <= TW_DIFF) continue;
    /* Neighbours often describe the same window. */
    if (window.column != column || window.lag != lag || window.length != specs[index].length ||
        window.is_scaled != specs[index].is_standardised) {
      window.column = column;
      window.lag = lag;
      window.length = specs[index].length;
      window.pane = specs[index].pane;
      tw_window_open(&window, specs[index].is_standardised);
    }
#if USES_ARGUMENTS
    features[index] = tw_statistic(&window, specs[index].kind, specs[index].argument);
#else
    features[index] = tw_statistic(&window, specs[index].kind, 0);
#endif
    if (window.count < specs[index].least_count) features[index] = NAN;
#endif
  }
}

static void end_hop(tw_device *device) {
  const tw_features *state = &device->features;
  tw_real features[TW_FEATURES];
  tw_slot slot;
  memset(&slot, 0, sizeof slot);
  compute(state, features);
  if (state->had_value) slot.kind = TW_PRESENT;
  for (unsigned index = 0; index < TW_FEATURES; index++) {
    /* A channel lacks if it had no value in the hop, or if its empty cells cost a feature. */
    unsigned column = specs[index].column;
    if (state->since_value[column] >= (TW_HOP < TW_REACH ? TW_HOP : TW_REACH)) lack(&slot, column);
    if (!TW_MISSING(features[index])) slot.kind = TW_PRESENT;
    else if (state->since_empty[column] < TW_REACH) lack(&slot, column);
#if USES_NORMALISING
    features[index] = (features[index] - specs[index].centre) / specs[index].spread;
#endif
  }
  tw_framer_push(device, state->tick, features, &slot);
}

static void count_since(uint32_t *since, bool is_now) {
  *since = is_now ? 0 : *since + (*since < TW_REACH);
}

void tw_features_push(tw_device *device, const tw_sample *values, bool has_row) {
  tw_features *state = &device->features;
  state->newest = state->newest == TW_REACH - 1 ? 0 : state->newest + 1;
  for (unsigned column = 0; column < TW_USED; column++) {
    tw_sample value = state->history[state->newest][column] = values[used[column]];
    count_since(&state->since_value[column], !TW_MISSING(value));
    count_since(&state->since_empty[column], has_row && TW_MISSING(value));
  }
  state->had_row |= has_row;
  state->had_value |= has_value(values);
  if (state->steps_left--) return;
  if (state->had_row) end_hop(device);
  tw_framer_settle(device, ++state->tick);
  state->steps_left = TW_HOP - 1;
  state->had_row = state->had_value = false;
}
#else
void tw_features_begin(tw_device *device, int64_t step) { device->features.tick = step; }

void tw_features_push(tw_device *device, const tw_sample *values, bool has_row) {
  if (has_row) {
    tw_slot slot;
    memset(&slot, 0, sizeof slot);
    if (has_value(values)) slot.kind = TW_PRESENT;
#if USES_SELECTION
    tw_real features[TW_FEATURES];
    for (unsigned index = 0; index < TW_FEATURES; index++) {
#if USES_REORDERING
      unsigned column = columns[index];
#else
      unsigned column = index;
#endif
      features[index] = values[used[column]];
      if (TW_MISSING(features[index])) lack(&slot, column);
    }
#else
    const tw_real *features = values;
    for (unsigned column = 0; column < TW_USED; column++) {
      if (TW_MISSING(values[column])) lack(&slot, column);
    }
#endif
    tw_framer_push(device, device->features.tick, features, &slot);
  }
  tw_framer_settle(device, ++device->features.tick);
}
#endif
