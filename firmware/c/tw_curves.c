/* Coding with curves. A column's positions are intervals on a line. Its next value is guessed from
 * the middles of its last three, and a curve around that guess gives each position its chance. */
#include "tw_private.h"

#define SLOTS UINT32_C(65536)
enum { REACH = 16384, KNOTS = 17, USUAL_ACTIVITY = 256, MOST_ACTIVITY = 4096 };

/* Where each of a column's numbers is. CALM and LIVELY are three weights, and STAY two shares. */
enum {
  CALM = 0, LIVELY = 3, RESTLESS = 6, FIRST_SCALE, FIRST_ERROR, BY_ERROR, BY_ACTIVITY, BY_WIDTH,
  STAY = 12, ZERO = 14, STIR, NUMBERS
};

/* `marks` are the ends of each column's positions, and begin at its origin. */
$data

/* What is remembered of a column. */
typedef struct {
  int16_t middles[3];
  uint16_t error;
  uint16_t last; /* Twice its last position, plus 1 if it had stayed there. */
} memory;

/* Rounds down, which C does not promise of a shift. */
static int32_t shifted_down(int32_t value, int bits) {
  return value < 0 ? ~(~value >> bits) : value >> bits;
}

/* Returns the share of all slots that a curve puts below a distance from its middle. */
static uint32_t share_below(TW_ROM int16_t *curve, int32_t distance, uint32_t scale) {
  uint32_t size = (uint32_t)(distance < 0 ? -distance : distance);
  uint32_t along = (size << 12) / (size + scale);
  curve += along >> 8;
  uint32_t mass = (uint32_t)curve[0] + ((uint32_t)(curve[1] - curve[0]) * (along & 255) >> 8);
  return distance > 0 ? SLOTS / 2 + mass : SLOTS / 2 - mass;
}

/* Puts a column's position, and returns the device's activity after it. */
static uint32_t put_position(tw_coder *coder, unsigned column, memory *past, uint32_t activity,
                             bool opens, uint32_t position) {
  TW_ROM int32_t *own = numbers + column * NUMBERS;
  TW_ROM int16_t *mark = marks + origins[column], *curve = curves + column * KNOTS;
  uint32_t count = origins[column + 1] - origins[column] - 1u;
  uint32_t scale = (uint32_t)own[FIRST_SCALE] + 1, stay = 0, last = 0;
  int32_t guess = 0, x1 = 0, x2 = 0;
  if (!opens) {
    TW_ROM int32_t *weights = own + (past->error > own[RESTLESS] ? LIVELY : CALM);
    x1 = past->middles[0], x2 = past->middles[1], last = past->last / 2;
    int32_t x3 = past->middles[2];
    int32_t change = weights[0] * (x1 - x2) + weights[1] * (x2 - x3) + weights[2] * x1;
    guess = x1 + shifted_down(change, 8);
    guess = guess < -REACH ? -REACH : guess > REACH ? REACH : guess;
    scale = (uint32_t)own[BY_ERROR] * past->error + (uint32_t)own[BY_ACTIVITY] * activity;
    scale = ((scale + (uint32_t)(own[BY_WIDTH] * ((int32_t)mark[last + 1] - mark[last]))) >> 8) + 1;
    stay = (uint32_t)own[STAY + past->last % 2];
  }

  uint32_t ends[2], shared = SLOTS - count - (uint32_t)own[ZERO] - stay;
  for (uint32_t at = position; at < position + 2; at++) {
    uint32_t slots = at + (uint32_t)own[ZERO] + (at > last ? stay : 0);
    if (!at || at == count) slots = at ? SLOTS : 0;
    else if (at > 1) slots += share_below(curve, mark[at] - guess, scale) * shared >> 16;
    ends[at - position] = slots;
  }
  tw_put_slots(coder, ends[0], ends[1] - ends[0]);

  int32_t middle = shifted_down((int32_t)mark[position] + mark[position + 1], 1);
  if (opens) {
    x1 = x2 = middle;
    past->error = (uint16_t)own[FIRST_ERROR];
  } else {
    uint32_t stir = (uint32_t)(middle > x1 ? middle - x1 : x1 - middle) * (uint32_t)own[STIR] >> 8;
    uint32_t miss = (uint32_t)(middle > guess ? middle - guess : guess - middle);
    activity = (7 * activity + (stir < MOST_ACTIVITY ? stir : MOST_ACTIVITY)) / 8;
    past->error = (uint16_t)((3 * (uint32_t)past->error + miss) / 4);
  }
  past->middles[0] = (int16_t)middle;
  past->middles[1] = (int16_t)x1;
  past->middles[2] = (int16_t)x2;
  past->last = (uint16_t)(2 * position + (!opens && position == last));
  return activity;
}

void tw_put_ticks(tw_coder *coder, tw_reader *ticks) {
  memory past[TW_WIDTH];
  uint32_t activity = USUAL_ACTIVITY;
  for (bool opens = true; tw_next_tick(ticks); opens = false) {
    for (unsigned column = 0; column < TW_WIDTH; column++) {
      uint32_t code = ticks->slot.codes[column];
#if USES_SHIFTS
      uint32_t shift = shifts[column], floor = code >> shift << shift;
      uint32_t choices = tw_alphabets[column] - floor;
      activity = put_position(coder, column, &past[column], activity, opens, code >> shift);
      tw_put_uniform(coder, code - floor, choices >> shift ? (uint32_t)1 << shift : choices);
#else
      activity = put_position(coder, column, &past[column], activity, opens, code);
#endif
    }
  }
}
