/* From features to a network's inputs. */
#include "tw_private.h"

/* Each channel has LENGTH inputs. One for a category is whether the feature is that category. */
$data

float tw_scaled_input(const tw_real *features, unsigned input) {
  unsigned channel = input / LENGTH;
  if (TW_MISSING(features[sources[input]])) return 0;
  double value = features[sources[input]];
  if (categories[channel] >= 0) value = value == categories[channel];
  if (value < lows[channel]) value = lows[channel];
  if (value > highs[channel]) value = highs[channel];
  return (float)((value - centres[channel]) / spreads[channel]);
}
