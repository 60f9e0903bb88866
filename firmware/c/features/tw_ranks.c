/* Values by their rank in a series, found without a copy to sort. */
#include "tw_private.h"

/* Returns the value with `rank` others before it. The series must have that many. */
double tw_ranked(tw_series *series, const void *context, uint32_t length, uint32_t rank) {
  double above = NAN, below = NAN; /* The answer lies strictly between those that are known. */
  for (uint32_t chance = 1;; chance = chance * 1664525 + 1013904223) {
    double pivot;
    uint32_t at = (chance >> 8) % length, less = 0, equal = 0;
    do {
      pivot = series(context, at);
      at = at + 1 == length ? 0 : at + 1;
    } while (isnan(pivot) || pivot <= above || pivot >= below);
    for (at = 0; at < length; at++) {
      double value = series(context, at);
      less += value < pivot;
      equal += value == pivot;
    }
    if (rank < less) below = pivot;
    else if (rank >= less + equal) above = pivot;
    else return pivot;
  }
}

double tw_median(tw_series *series, const void *context, uint32_t length) {
  uint32_t count = 0;
  for (uint32_t at = 0; at < length; at++) count += !isnan(series(context, at));
  if (!count) return NAN;
  double low = tw_ranked(series, context, length, (count - 1) / 2);
  double high = count % 2 ? low : tw_ranked(series, context, length, count / 2);
  return (low == high ? low : (low + high) / 2) + 0.0;
}
