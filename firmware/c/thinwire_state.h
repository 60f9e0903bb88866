/* The state of a device, which is private to the library. Include thinwire.h instead.
 * Small fields come first, where a Cortex-M0 reaches them in one instruction. */

typedef struct {
  bool is_known, is_given, has_doubt;
  uint32_t board_ms;
  int64_t unix_ms;    /* At board_ms. */
  int64_t doubted_ms; /* A step that one receipt has asked for, and a second must confirm. */
} tw_clock;

/* What each channel read in one tick. */
typedef struct {
  bool is_heard;
  bool gone[TW_CHANNELS];
#if USES_JITTER
  tw_offset first[TW_CHANNELS], last[TW_CHANNELS]; /* How far into the tick the readings came. */
#endif
  tw_sample values[TW_CHANNELS];
#if USES_COMBINE_MEAN
  uint32_t counts[TW_CHANNELS];
#endif
} tw_row;

typedef struct {
  uint16_t open_row;
  uint16_t pending;  /* Closed ticks that wait for later ones. */
  uint32_t idle;     /* Ticks since the last reading or value. */
  int64_t open_from; /* When the open tick began, or 0 until there is a reading. */
  tw_row rows[TW_ROWS]; /* A ring: the open tick, and those before it that filters look at. */
#if USES_HOLD
  tw_sample held[TW_CHANNELS];
  uint32_t hold_left[TW_CHANNELS];
#endif
} tw_ticks;

typedef struct {
  int64_t tick; /* Of the next row of features. From here on, ticks count hops. */
#if USES_WINDOWS
  tw_sample history[TW_REACH][TW_USED];
  uint32_t newest, steps_left;
  uint32_t since_value[TW_USED], since_empty[TW_USED];
  bool had_row, had_value;
#endif
} tw_features;

/* One place in the outbox: a tick or a mark. Every model's slots begin alike, up to `kind`. */
typedef struct {
  uint32_t low;
  uint16_t high; /* With `low`, the tick. */
  uint16_t check;
  uint8_t kind;
  uint8_t lacking[(TW_USED + 7) / 8];
  tw_code codes[TW_WIDTH];
} tw_slot;

typedef struct {
  int64_t stop;   /* The tick after the latest. */
  int64_t border; /* The next multiple of TW_FRAME_TICKS. */
  bool is_held;   /* The latest tick is in no frame yet. */
  bool is_present;
#if USES_ON_CHANGE
  bool is_assumed; /* The cloud takes the last tick sent to go on. */
  int64_t due;     /* Where the next frame ends. */
  tw_slot latest;
#endif
#if USES_TRIGGER
  tw_strain strain;
  tw_code sent[TW_WIDTH];
  uint8_t marks[TW_FEATURES];
#endif
} tw_framer;

/* Counts the slots written since tw_begin, and may wrap. */
typedef uint32_t tw_position;

typedef struct {
  bool is_foreign; /* What is being read was written by another model. */
  uint8_t head_bytes;
  uint16_t slot_bytes;
  tw_storage storage;
  tw_position first; /* All before this is confirmed or lost. */
  tw_position ready; /* All before this is in whole frames. */
  tw_position passed; /* All damage before this has been counted. */
  tw_position end;
  uint32_t end_index, serial; /* Where `end` is in the ring, and the newest page's number. */
  uint32_t page_slots;
} tw_outbox;

#if USES_LORAWAN
typedef struct {
  int64_t base;          /* The tick from which the latest receipt counts. */
  int64_t latest_oldest; /* A tick before this one has gone back. */
  tw_position next;      /* All before this has been sent. */
  tw_position again;     /* All the holes before this have been sent again. */
  uint32_t sent_ms;
  uint8_t lengths[TW_RECEIPT_BYTES - 4], told; /* The receipt's varints, and their bytes. */
  uint8_t turn, unanswered;
  bool has_begun, has_greeted, is_tight;
  bool is_known; /* A receipt has shown that the bridge has the seed. */
} tw_link;
#else
/* The frames that are on their way, oldest first. They follow one another in the outbox. */
typedef struct {
  uint8_t count, place, stalls;
  bool is_open, takes_runs, is_awaiting, has_asked, must_ask, is_finishing;
  uint16_t run_ticks; /* Of the run's latest frame, which ended at `run_stop`. */
  tw_position first, next;
  uint32_t awaited_ms, sent_ms;
  uint32_t confirmed, extended, plain; /* A bit for each frame. */
  int64_t run_stop;
  uint16_t slots[TW_WINDOW];
  uint8_t identities[TW_WINDOW][6];
} tw_link;
#endif

typedef struct {
  int8_t status; /* What the present call will return. */
  tw_outbox outbox;
  tw_clock clock;
  tw_counts counts;
  tw_framer framer;
  tw_link link;
  tw_features features;
  tw_ticks ticks;
} tw_device;
