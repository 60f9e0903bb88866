/* The encoder of trees: a feature's interval is all that they can tell about it. */
#include "tw_private.h"

void tw_encode(const tw_real *features, tw_code *codes) {
  for (unsigned column = 0; column < TW_WIDTH; column++) {
    codes[column] = (tw_code)tw_interval_code(column, features[column]);
  }
}
