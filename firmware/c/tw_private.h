/* How the library's files call one another, in the order that a reading passes through them. */
#ifndef TW_PRIVATE_H
#define TW_PRIVATE_H

#include <math.h>
#include <string.h>

#include "thinwire.h"

/* Every operation must round as it does in Python. */
#if defined(__FAST_MATH__) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__)
#error "Compile thinwire without -ffast-math and -Ofast, which change its results."
#endif
#if USES_ARITHMETIC
#if defined(__SIZEOF_DOUBLE__) && __SIZEOF_DOUBLE__ != 8
#error "This model needs a 64-bit double. Trees on plain readings do not."
#endif
#if defined(__FLT_EVAL_METHOD__) && __FLT_EVAL_METHOD__ != 0 && __FLT_EVAL_METHOD__ != 16
#error "This compiler keeps extra precision. On x86, add -msse2 -mfpmath=sse."
#endif
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("fp-contract=off")
#else
#pragma STDC FP_CONTRACT OFF
#endif
#endif

/* An AVR would otherwise copy constants into its RAM. */
#if defined(__FLASH) && !defined(__STRICT_ANSI__)
#define TW_ROM const __flash
#else
#define TW_ROM const
#endif

/* TW_APART keeps a large stack frame out of its caller's, where it would add to every other call.
 * TW_INLINE is for what is shorter than a call, which a compiler that saves space may not see. */
#ifdef __GNUC__
#define TW_APART __attribute__((noinline))
#define TW_INLINE static inline __attribute__((always_inline))
#else
#define TW_APART
#define TW_INLINE static inline
#endif

/* Numbers are tested and compared as integers, which is far quicker without an FPU. */
TW_INLINE uint32_t tw_bits(float value) {
  union { float value; uint32_t bits; } both = {value};
  return both.bits;
}

TW_INLINE bool tw_is_nan(float value) { return tw_bits(value) << 1 > 0xFF000000; }

/* Returns an integer that sorts as the value does. */
static inline tw_key tw_key_of(tw_real value) {
  union { tw_real value; tw_key bits; } both = {value};
  return both.bits < 0 ? -(both.bits & TW_KEY_MAX) : both.bits;
}

#if USES_DOUBLE
#define TW_MISSING(value) isnan(value)
#else
#define TW_MISSING(value) tw_is_nan(value)
#endif

/* tw_device.c */
int tw_enter(tw_device *device, uint32_t now_ms);
int tw_leave(tw_device *device);
int64_t tw_round_down(int64_t number, int64_t unit, int64_t *quotient);
#if USES_MQTT
void tw_hear_time(tw_device *device, uint32_t unix_s, uint32_t most_age_ms);
#endif

/* tw_ticks.c. Times are in units of which a millisecond has TW_UNITS. */
void tw_ticks_begin(tw_device *device, int64_t time);
void tw_ticks_advance(tw_device *device, int64_t time);
void tw_ticks_take(tw_device *device, const float *values, int first, int count);
void tw_ticks_flush(tw_device *device);
void tw_ticks_jump(tw_device *device);

/* tw_features.c. Every step is pushed in turn, also one for which the device has no row. */
void tw_features_begin(tw_device *device, int64_t step);
void tw_features_push(tw_device *device, const tw_sample *values, bool has_row);

#if USES_RANKS
/* tw_ranks.c. A series gives NAN where it has no value. */
typedef double tw_series(const void *context, uint32_t index);
double tw_ranked(tw_series *series, const void *context, uint32_t length, uint32_t rank);
double tw_median(tw_series *series, const void *context, uint32_t length);

#endif
#if USES_STATISTICS
/* tw_statistics.c */
typedef struct {
  const tw_features *features;
  uint32_t column, lag, length, pane;
  bool is_scaled;
  double centre, spread;
  uint32_t count;
  double min, max;
} tw_window;

void tw_window_open(tw_window *window, bool standardise);
double tw_statistic(const tw_window *window, int kind, double argument);

#endif
#if USES_WINDOWS
enum { $kinds };

static inline tw_sample tw_past(const tw_features *features, uint32_t column, uint32_t age) {
  uint32_t row = features->newest >= age ? features->newest : features->newest + TW_REACH;
  return features->history[row - age][column];
}

#endif
/* The encoder: the part of the model that runs here. Floats are given as their bits. */
void tw_encode(const tw_real *features, tw_code *codes);
#if USES_INTERVALS
uint32_t tw_interval_code(unsigned column, tw_real value);
#endif
#if USES_SCALING
float tw_scaled_input(const tw_real *features, unsigned input);
#endif

#if USES_TRIGGER
/* tw_trigger.c */
bool tw_is_alarming(tw_framer *framer, const tw_real *features, bool has_changed);
bool tw_has_moved(tw_framer *framer, const tw_code *codes);

#endif
/* tw_framer.c. `slot` comes with `lacking`, and with TW_PRESENT in `kind` if the device is. */
void tw_framer_push(tw_device *device, int64_t tick, const tw_real *features, tw_slot *slot);
void tw_framer_settle(tw_device *device, int64_t tick);
void tw_framer_flush(tw_device *device);

/* tw_outbox.c */
enum {
  TW_TICK = 1, /* The slot holds a tick. */
  TW_PRESENT = 2,
  TW_ENDS = 4, /* A frame ends here. */
  TW_HOLDS = 8,
  TW_RELEASE = 16 /* A mark: all was confirmed but the `low` slots before it. */
};

static inline int64_t tw_tick_of(const tw_slot *slot) {
  return (int64_t)slot->high << 32 | slot->low;
}

static inline bool tw_is_before(tw_position one, tw_position other) {
  return (int32_t)(one - other) < 0;
}

void tw_outbox_open(tw_device *device, const tw_storage *storage);
void tw_outbox_append(tw_device *device, tw_slot *slot);
bool tw_outbox_load(tw_device *device, tw_position position, tw_slot *slot);
bool tw_outbox_pass(tw_device *device, tw_position position, tw_slot *slot);
void tw_outbox_release(tw_device *device, tw_position stop);
bool tw_outbox_is_crowded(const tw_outbox *outbox);

/* tw_content.c. A writer's size is one more than its room once a byte has not fitted. */
typedef struct {
  uint8_t *bytes;
  size_t size, room;
} tw_writer;

/* The ticks of one frame. */
typedef struct {
  int64_t start;
  tw_position first, stop;
  uint16_t ticks, carried, repeats;
  uint8_t kind; /* TW_PRESENT and TW_HOLDS. */
  uint8_t ever_lacking[(TW_USED + 7) / 8], always_lacking[(TW_USED + 7) / 8];
} tw_span;

typedef struct {
  tw_device *device;
  tw_position next, stop;
  tw_slot slot;
} tw_reader;

enum {
  TW_FLAG_MIXED = 1, TW_FLAG_HOLDS = 2, TW_FLAG_REPEAT = 4, TW_FLAG_EVIDENCE = 8,
  TW_FLAG_LACKING = 16, TW_FLAG_TIMING = 32
};

void tw_put(tw_writer *out, uint8_t byte);
void tw_put_varint(tw_writer *out, uint64_t number);
bool tw_next_tick(tw_reader *reader);
bool tw_span_at(tw_device *device, tw_position first, uint16_t most_carried, tw_span *span);
uint8_t tw_put_content(tw_device *device, const tw_span *span, tw_writer *out);

/* tw_body.c */
void tw_put_body(tw_reader *ticks, bool is_mixed, tw_writer *out);

#if USES_CODES
typedef struct {
  uint32_t low, span; /* A span of 2^32 is kept as 0. */
  tw_writer *out;
  uint32_t zeros; /* Bytes of zero that are due, and are written only if another byte follows. */
} tw_coder;

void tw_append(tw_coder *coder, uint8_t byte);
void tw_carry(tw_coder *coder);
void tw_put_uniform(tw_coder *coder, uint32_t value, uint32_t choices);
extern TW_ROM tw_alphabet tw_alphabets[TW_WIDTH]; /* Here too, 2^32 is 0. */

/* Keeps `size` units of the interval, from `bottom` on. */
TW_INLINE void tw_narrow(tw_coder *coder, uint32_t unit, uint32_t bottom, uint32_t size) {
  uint32_t rise = unit * bottom, low = coder->low + rise, span = unit * size;
  if (low < rise) tw_carry(coder);
  for (; !(span >> 24) && span; low <<= 8, span <<= 8) tw_append(coder, (uint8_t)(low >> 24));
  coder->low = low;
  coder->span = span;
}

#endif
#if USES_CODING_MODEL
/* Puts a token that takes `size` of 65,536 slots, from `bottom` on. */
TW_INLINE void tw_put_slots(tw_coder *coder, uint32_t bottom, uint32_t size) {
  tw_narrow(coder, ((coder->span - 65536) >> 16) + 1, bottom, size);
}

/* tw_tables.c or tw_curves.c */
void tw_put_ticks(tw_coder *coder, tw_reader *ticks);

#endif
/* tw_hashes.c */
uint32_t tw_crc32(const uint8_t *bytes, size_t size, uint32_t seed);
#if USES_MQTT
void tw_identity(const uint8_t *bytes, size_t size, uint8_t identity[6]);
#endif

#endif
