/* Which interval between the model's thresholds a value is in. */
#include "tw_private.h"

/* The thresholds of each column in turn, as tw_key_of gives them, and where each column's begin.
 * A column has a code for each interval, which is one more. */
$data

uint32_t tw_interval_code(unsigned column, tw_real value) {
  if (TW_MISSING(value)) return 0;
  tw_key key = tw_key_of(value);
  size_t low = starts[column], high = starts[column + 1];
  while (low < high) {
    size_t middle = (low + high) / 2;
    if (thresholds[middle] < key) low = middle + 1;
    else high = middle;
  }
  return interval_codes[low + column];
}
