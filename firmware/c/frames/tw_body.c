/* A frame's body. */
#include "tw_private.h"

#if USES_CODES
/* How many codes each column has. */
$data

/* The range coder. A decoder reads zeros past the end, so none is written there. */
void tw_append(tw_coder *coder, uint8_t byte) {
  if (!byte) {
    coder->zeros++;
    return;
  }
  for (; coder->zeros; coder->zeros--) tw_put(coder->out, 0);
  tw_put(coder->out, byte);
}

/* Adds one to the bytes so far. */
void tw_carry(tw_coder *coder) {
  tw_writer *out = coder->out;
  if (coder->zeros) {
    coder->zeros--;
    tw_append(coder, 1);
  } else if (out->size <= out->room) {
    while (!++out->bytes[out->size - 1]) out->size--, coder->zeros++;
  }
}

/* Puts one of some choices that are all as likely. No choices stands for 2^32. */
void tw_put_uniform(tw_coder *coder, uint32_t value, uint32_t choices) {
  while (choices != 1) {
    int bits = 0;
    while ((choices - 1) >> bits >= 4096) bits++;
    uint32_t digit = value >> bits, digits = ((choices - 1) >> bits) + 1;
    tw_narrow(coder, (coder->span - digits) / digits + 1, digit, 1);
    value -= digit << bits;
    choices -= digit << bits;
    if ((choices - 1) >> bits) choices = (uint32_t)1 << bits;
  }
}

void tw_put_body(tw_reader *ticks, bool is_mixed, tw_writer *out) {
  tw_coder coder = {0, 0, out, 0};
#if USES_CODING_MODEL
  if (!is_mixed) tw_put_ticks(&coder, ticks);
#endif
  while (is_mixed && tw_next_tick(ticks)) {
    for (unsigned column = 0; column < TW_WIDTH; column++) {
      tw_put_uniform(&coder, ticks->slot.codes[column], tw_alphabets[column]);
    }
  }
  /* End on the roundest number in the interval. */
  if (coder.low + (coder.span - 1) < coder.low) tw_carry(&coder);
  else tw_append(&coder, (uint8_t)((coder.low + 0xFFFFFF) >> 24));
}
#else
void tw_put_body(tw_reader *ticks, bool is_mixed, tw_writer *out) {
  (void)is_mixed;
  while (tw_next_tick(ticks)) {
    for (unsigned column = 0; column < TW_WIDTH; column++) {
      for (int shift = 0; shift < 32; shift += 8) {
        tw_put(out, (uint8_t)(ticks->slot.codes[column] >> shift));
      }
    }
  }
}
#endif
