/* Coding with curves. A column's positions are intervals on a line. Its next value is guessed from
 * the middles of its last three, and a curve around that guess gives each position its chance. */
#include "tw_private.h"

#define SLOTS UINT32_C(65536)
enum { REACH = 16384, KNOTS = 17, USUAL_ACTIVITY = 256, MOST_ACTIVITY = 4096 };

/* `marks` are the ends of each column's positions. */
$data

typedef struct {
  TW_ROM int16_t *marks;
  uint16_t positions;
  int16_t weights[2][3]; /* For when the column is calm, and for when it is restless. */
  uint16_t restless, first_scale, first_error, by_error, by_activity, by_width;
  uint16_t stay[2], zero, stir;
  uint16_t curve[KNOTS];
} model;

static TW_ROM model models[TW_WIDTH] = {
$columns
};

/* What is remembered of a column. */
typedef struct {
  int16_t middles[3];
  uint16_t error;
  uint16_t last; /* Twice its last position, plus 1 if it had stayed there. */
} memory;

/* What is expected of a column's next position. */
typedef struct {
  int32_t guess;
  uint32_t scale, stay, last; /* The last position gets `stay` more slots. */
} expectation;

/* Rounds down, which C does not promise of a shift. */
TW_INLINE int32_t shifted_down(int32_t value, int bits) {
  return value < 0 ? ~(~value >> bits) : value >> bits;
}

TW_INLINE uint32_t size_of(int32_t value) { return (uint32_t)(value < 0 ? -value : value); }

TW_INLINE void expect(TW_ROM model *own, const memory *past, uint32_t activity, expectation *next) {
  TW_ROM int16_t *mark = own->marks + (next->last = past->last / 2u);
  next->stay = own->stay[past->last % 2];
  uint32_t spread = own->by_activity * activity + own->by_error * (uint32_t)past->error;
  next->scale = ((spread + own->by_width * (uint32_t)((int32_t)mark[1] - mark[0])) >> 8) + 1;
  TW_ROM int16_t *weights = past->error > own->restless ? own->weights[1] : own->weights[0];
  int32_t x1 = past->middles[0], x2 = past->middles[1];
  int32_t change = weights[0] * (x1 - x2) + weights[1] * (x2 - past->middles[2]) + weights[2] * x1;
  int32_t guess = x1 + shifted_down(change, 8);
  next->guess = guess < -REACH ? -REACH : guess > REACH ? REACH : guess;
}

/* Returns how many slots all the positions before this one take. */
TW_INLINE uint32_t slots_below(TW_ROM model *own, const expectation *next, uint32_t position) {
  if (position == own->positions) return SLOTS;
  uint32_t slots = position + own->zero + (position > next->last ? next->stay : 0);
  if (position < 2) return position ? slots : 0;
  int32_t distance = own->marks[position] - next->guess;
  uint32_t along = (size_of(distance) << 12) / (size_of(distance) + next->scale);
  TW_ROM uint16_t *knot = own->curve + (along >> 8);
  uint32_t mass = knot[0] + ((uint32_t)(knot[1] - knot[0]) * (along & 255) >> 8);
  uint32_t share = SLOTS / 2 + (distance > 0 ? mass : 0 - mass);
  return slots + (share * (SLOTS - own->positions - own->zero - next->stay) >> 16);
}

/* Puts a column's position, and returns the device's activity after it. */
TW_INLINE uint32_t put_position(tw_coder *coder, TW_ROM model *own, memory *past, uint32_t activity,
                                bool opens, uint32_t position) {
  expectation next;
  if (opens) next = (expectation){0, own->first_scale + 1u, 0, 0};
  else expect(own, past, activity, &next);
  uint32_t bottom = slots_below(own, &next, position);
  tw_put_slots(coder, bottom, slots_below(own, &next, position + 1) - bottom);

  int32_t middle = shifted_down((int32_t)own->marks[position] + own->marks[position + 1], 1);
  if (opens) {
    past->middles[2] = past->middles[1] = (int16_t)middle;
    past->error = own->first_error;
    past->last = (uint16_t)(2 * position);
  } else {
    uint32_t stir = size_of(middle - past->middles[0]) * own->stir >> 8;
    activity = (7 * activity + (stir < MOST_ACTIVITY ? stir : MOST_ACTIVITY)) / 8;
    past->middles[2] = past->middles[1];
    past->middles[1] = past->middles[0];
    past->error = (uint16_t)((3 * (uint32_t)past->error + size_of(middle - next.guess)) / 4);
    past->last = (uint16_t)(2 * position + (position == next.last));
  }
  past->middles[0] = (int16_t)middle;
  return activity;
}

/* All of a tick is one function, since on a small core a call costs as much as a step here. */
TW_APART static uint32_t put_tick(tw_coder *coder, const tw_code *code, memory *past,
                                  uint32_t activity, bool opens) {
  for (TW_ROM model *own = models; own != models + TW_WIDTH; own++, past++, code++) {
#if USES_SHIFTS
    uint32_t shift = shifts[own - models], floor = (uint32_t)*code >> shift << shift;
    uint32_t choices = tw_alphabets[own - models] - floor;
    activity = put_position(coder, own, past, activity, opens, floor >> shift);
    tw_put_uniform(coder, *code - floor, (choices - 1) >> shift ? (uint32_t)1 << shift : choices);
#else
    activity = put_position(coder, own, past, activity, opens, *code);
#endif
  }
  return activity;
}

void tw_put_ticks(tw_coder *coder, tw_reader *ticks) {
  memory memories[TW_WIDTH];
  uint32_t activity = USUAL_ACTIVITY;
  for (bool opens = true; tw_next_tick(ticks); opens = false) {
    activity = put_tick(coder, ticks->slot.codes, memories, activity, opens);
  }
}
