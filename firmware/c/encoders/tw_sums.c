/* The encoder of linear models: the device's terms, or their weighted sums if those are fewer.
 *
 * A term is a feature's distance from its mean, or the code of a category.
 */
#include "tw_private.h"

$data

static double term(const tw_real *features, unsigned index) {
  double value = features[sources[index]];
#if USES_INTERVALS
  if (index + 1 > DISTANCES) return tw_interval_code(index - DISTANCES, (tw_real)value);
#endif
  double distance = value - centres[index];
  return fabs(distance) < LARGEST ? distance : fills[index];
}

#if USES_ADDER
static double share(unsigned index, double value, unsigned output) {
#if USES_LOOKUPS
  if (lookup_starts[index + 1] > lookup_starts[index]) {
    return lookups[lookup_starts[index] + (size_t)value * TW_WIDTH + output];
  }
#endif
  return weights[(size_t)index * TW_WIDTH + output] * value;
}

void tw_encode(const tw_real *features, tw_code *codes) {
  const double most = 0x1.fffffep127;
  for (unsigned output = 0; output < TW_WIDTH; output++) {
    double sum = 0;
    for (unsigned index = 0; index < TERMS; index++) {
      sum += share(index, term(features, index), output);
    }
    codes[output] = tw_bits((float)(sum > most ? most : sum < -most ? -most : sum));
  }
}
#else
void tw_encode(const tw_real *features, tw_code *codes) {
  for (unsigned index = 0; index < TERMS; index++) {
    codes[index] = tw_bits((float)term(features, index));
  }
}
#endif
