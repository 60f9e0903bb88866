/* Which interval between the model's thresholds a value is in. */
#include "tw_private.h"

/* The thresholds of each column in turn, as tw_key_of gives them, and where each column's begin. */
#if USES_SHARED_CODES
/* A column has a code for each interval, so one more than it has thresholds. */
#endif
$data

uint32_t tw_interval_code(unsigned column, tw_real value) {
  if (TW_MISSING(value)) return 0;
  tw_key key = tw_key_of(value);
  TW_ROM tw_key *first = thresholds + starts[column], *above = first;
  size_t left = starts[column + 1] - starts[column];
  if (left) do {
    if (above[left / 2] < key) above += left / 2 + 1, left--;
  } while (left /= 2);
#if USES_SHARED_CODES
  return interval_codes[above - thresholds + column];
#else
  return (uint32_t)(above - first) + 1;
#endif
}
