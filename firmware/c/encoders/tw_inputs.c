/* The encoder of a network that runs wholly in the cloud: its inputs, as floats. */
#include "tw_private.h"

void tw_encode(const tw_real *features, tw_code *codes) {
  for (unsigned input = 0; input < TW_WIDTH; input++) {
    codes[input] = tw_bits(tw_scaled_input(features, input));
  }
}
