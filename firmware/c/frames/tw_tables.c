/* Coding with tables: each code's chances depend on how its column and the others have moved. */
#include "tw_private.h"

enum { NEIGHBOURS = 17, STILL = 3, UNMOVED = 7 };

/* `rows` says for each context where its row of `bounds` begins, and `origins` where each column's
 * contexts do. A row gives the last of 65,536 slots that each token takes. */
$data

static void put_token(tw_coder *coder, uint32_t context, uint32_t token) {
  uint32_t at = rows[context] + token, bottom = token ? (uint32_t)bounds[at - 1] + 1 : 0;
  tw_put_slots(coder, bottom, (uint32_t)bounds[at] + 1 - bottom);
}

static void put_opening(tw_coder *coder, const tw_code *codes) {
  for (unsigned column = 0; column < TW_WIDTH; column++) {
    uint32_t code = codes[column], shift = shifts[column], context = NEIGHBOURS - 1;
    uint32_t floor = code >> shift << shift, choices = tw_alphabets[column] - floor;
    if (column) {
      uint64_t alphabet = (uint64_t)((uint32_t)tw_alphabets[column - 1] - 1) + 1;
      uint64_t sixteenths = (uint64_t)codes[column - 1] << 4;
      for (context = 0; sixteenths >= alphabet; sixteenths -= alphabet) context++;
    }
    put_token(coder, origins[column] + context, code >> shift);
    tw_put_uniform(coder, code - floor, (choices - 1) >> shift ? (uint32_t)1 << shift : choices);
  }
}

void tw_put_ticks(tw_coder *coder, tw_reader *ticks) {
  const tw_code *codes = ticks->slot.codes;
  tw_code last[TW_WIDTH];
  uint8_t motions[TW_WIDTH];
  uint32_t activity = 0, level = 0;
  if (!tw_next_tick(ticks)) return;
  put_opening(coder, codes);
  memset(motions, UNMOVED, sizeof motions);
  while (memcpy(last, codes, sizeof last), tw_next_tick(ticks)) {
    uint32_t paces = 0;
    for (unsigned column = 0; column < TW_WIDTH; column++) {
      /* A step takes the shorter way round the alphabet. */
      uint32_t alphabet = tw_alphabets[column], up = (uint32_t)codes[column] - last[column];
      if (codes[column] < last[column]) up += alphabet;
      bool rises = up && up <= alphabet - up;
      uint32_t size = rises || !up ? up : alphabet - up, bits = 0;
      while (size >> bits >= 16) bits++;
      uint32_t context = 32 * ((uint32_t)last[column] >> shifts[column]) + 4u * motions[column];
      put_token(coder, origins[column] + NEIGHBOURS + context + level,
                2 * (8 * bits + (size >> bits)) - rises);
      if (bits) tw_put_uniform(coder, size & (((uint32_t)1 << bits) - 1), (uint32_t)1 << bits);
      unsigned pace = (size > 0) + (size >= medium[column]) + (size >= large[column]);
      motions[column] = (uint8_t)(rises ? STILL + pace : STILL - pace);
      paces += pace;
    }
    activity = 3 * activity / 4 + 64 * paces / TW_WIDTH;
    level = (activity >= levels[0]) + (activity >= levels[1]) + (activity >= levels[2]);
  }
}
