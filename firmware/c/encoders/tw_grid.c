/* The encoder of models that run whole in the cloud: features without loss, as codes.
 *
 * First come the features' places on their grids. Then come escapes, which give as a float32 a value
 * that is off its grid, and last what that rounding lost of the features that need it.
 */
#include "tw_private.h"

#define POSITIVE_FLOATS UINT32_C(0x7F800000)
#define NO_REST (INT32_C(1) << 29)

/* Point k of a grid is rint(origin + k * step) / divisor. */
$data

static int64_t bits_of(double value) {
  union { double value; int64_t bits; } both = {value};
  return both.bits;
}

static double kept(unsigned index, double value) { return doubles[index] ? value : (float)value; }

void tw_encode(const tw_real *features, tw_code *codes) {
  tw_code *escape = codes + PLACES, *rest = escape + ESCAPES;
  for (unsigned index = 0; index < TW_FEATURES; index++) {
    double value = features[index];
    bool is_known = fabs(value) < LARGEST, is_off = is_known;
    if (points[index] && !is_known) *codes++ = 0;
    if (points[index] && is_known) {
      double place = rint((value * divisors[index] - origins[index]) / steps[index]);
      place = place < 0 ? 0 : place < points[index] ? place : points[index] - 1.0;
      double point = rint(origins[index] + place * steps[index]) / divisors[index];
      is_off = kept(index, point) != kept(index, value);
      *codes++ = (tw_code)(place + 1);
    }
    float single = is_off ? (float)value : 0;
    uint32_t size = tw_bits(single) & INT32_MAX;
    uint32_t rank = tw_bits(single) >> 31 ? POSITIVE_FLOATS - 1 - size : POSITIVE_FLOATS + size;
    if (escapes[index]) *escape++ = (tw_code)(is_off ? rank : 2 * POSITIVE_FLOATS);
    int64_t lost = is_off && fabs(value) >= 0x1p-126 ? bits_of(value) - bits_of(single) : 0;
    if (doubles[index]) *rest++ = (tw_code)(lost > 0 ? lost - 1 : lost + NO_REST);
  }
}
