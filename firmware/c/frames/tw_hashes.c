/* CRC-32, which ties a frame to its model, and SHA-256, by which a receipt names it. */
#include "tw_private.h"

/* What CRC-32 makes of four bits, and the constants of SHA-256. */
$data

/* As zlib's crc32(bytes, seed). */
uint32_t tw_crc32(const uint8_t *bytes, size_t size, uint32_t seed) {
  uint32_t crc = ~seed;
  while (size--) {
    crc ^= *bytes++;
    crc = crc >> 4 ^ nibbles[crc & 15];
    crc = crc >> 4 ^ nibbles[crc & 15];
  }
  return ~crc;
}
#if USES_MQTT

#define ROTATED(word, bits) ((word) >> (bits) | (word) << (32 - (bits)))

/* Replaces sixteen words of the schedule with the next sixteen. */
TW_APART static void extend(uint32_t *words) {
  for (unsigned at = 0; at < 16; at++) {
    uint32_t early = words[(at + 1) % 16], late = words[(at + 14) % 16];
    words[at] += words[(at + 9) % 16] + (ROTATED(early ^ ROTATED(early, 11), 7) ^ early >> 3) +
                 (ROTATED(late ^ ROTATED(late, 2), 17) ^ late >> 10);
  }
}

/* Rotations are nested, which takes fewer registers than the standard's three side by side. */
TW_APART static void compress(uint32_t *hash, uint32_t *words) {
  uint32_t a = hash[0], b = hash[1], c = hash[2], d = hash[3];
  uint32_t e = hash[4], f = hash[5], g = hash[6], h = hash[7];
  for (unsigned turn = 0; turn < 64; turn++) {
    if (turn && turn % 16 == 0) extend(words);
    uint32_t first = ROTATED(e, 14) ^ e, second = ROTATED(a, 9) ^ a;
    first = ROTATED(first, 5) ^ e, second = ROTATED(second, 11) ^ a;
    first = h + ROTATED(first, 6) + (g ^ (e & (f ^ g))) + cube_roots[turn] + words[turn % 16];
    second = ROTATED(second, 2) + ((a & b) | (c & (a | b)));
    h = g, g = f, f = e, e = d + first, d = c, c = b, b = a, a = first + second;
  }
  hash[0] += a, hash[1] += b, hash[2] += c, hash[3] += d;
  hash[4] += e, hash[5] += f, hash[6] += g, hash[7] += h;
}

/* Gives the first six bytes of a SHA-256. */
void tw_identity(const uint8_t *bytes, size_t size, uint8_t identity[6]) {
  uint32_t hash[8], words[16], word = 0, padded = ((uint32_t)size + 72) / 64 * 64;
  for (int index = 0; index < 8; index++) hash[index] = square_roots[index];
  for (uint32_t at = 0; at < padded; at++) {
    word = word << 8 | (at < size ? bytes[at] : at == size ? 0x80 : 0);
    if (at % 4 != 3) continue;
    words[at / 4 % 16] = at + 1 == padded ? (uint32_t)size * 8 : word;
    if (at % 64 == 63) compress(hash, words);
  }
  for (int index = 0; index < 6; index++) {
    identity[index] = (uint8_t)(hash[index / 4] >> (24 - index % 4 * 8));
  }
}
#endif
