/* When a partial has moved far enough to be sent before the heartbeat. */
#include "tw_private.h"

enum { USUAL, MISSING, FAR };

/* A feature beyond `lows` or `highs`, as tw_key_of gives them, is far outside the training data.
 * The rest gives each value of a partial its position on a scale of influence. */
$data

/* A tick must be sent if a feature goes missing, goes far out or comes back. While one is far out
 * the scales are not to be trusted, so any change is sent. */
bool tw_is_alarming(tw_framer *framer, const tw_real *features, bool has_changed) {
  bool is_alarming = false;
  for (unsigned index = 0; index < TW_FEATURES; index++) {
    tw_key key = tw_key_of(features[index]);
    uint8_t mark = key < lows[index] || key > highs[index] ? FAR : USUAL;
    if (TW_MISSING(features[index])) mark = MISSING;
    is_alarming |= mark != framer->marks[index] || (mark == FAR && has_changed);
    framer->marks[index] = mark;
  }
  return is_alarming;
}

#if USES_KNOTS
/* Only the codes in `knots` have a position. Those between them lie on a line. */
static double between_knots(const tw_code *codes, unsigned column) {
  size_t at = starts[column];
  while (at + 1 < starts[column + 1] && knots[at + 1] <= codes[column]) at++;
  if (knots[at] == codes[column]) return positions[at];
  double slope = ((double)positions[at + 1] - positions[at]) / (knots[at + 1] - knots[at]);
  return slope * (codes[column] - knots[at]) + positions[at];
}

#endif
#if USES_SLOPES
static double position(const tw_code *codes, unsigned column) {
  union { uint32_t bits; float value; } both = {codes[column]};
  return both.value * slopes[column - CODED];
}

#endif
/* A small move that lasts is sent before long, since each tick adds its square to the strain. */
bool tw_has_moved(tw_framer *framer, const tw_code *codes) {
  tw_strain distance = 0;
#if USES_KNOTS
  for (unsigned column = 0; column < CODED; column++) {
    distance += fabs(between_knots(codes, column) - between_knots(framer->sent, column));
  }
#endif
#if USES_POSITIONS
  for (unsigned column = 0; column < CODED; column++) {
    uint32_t one = positions[starts[column] + codes[column]];
    uint32_t other = positions[starts[column] + framer->sent[column]];
    uint32_t apart = one > other ? one - other : other - one;
    if (apart > LIMIT || (distance += apart) > LIMIT) return true;
  }
#endif
#if USES_SLOPES
  for (unsigned column = CODED; column < TW_WIDTH; column++) {
    distance += fabs(position(codes, column) - position(framer->sent, column));
  }
#endif
  framer->strain += distance * distance;
  return 3 * (distance * distance) + framer->strain > (tw_strain)4 * LIMIT * LIMIT;
}
