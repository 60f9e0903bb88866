/* The ticks that have no receipt yet, as a log in a ring of pages.
 *
 * It holds codes instead of frames, so that a resend can be cut to any size. A page has a head and
 * then slots of one size. Nothing is written twice: a receipt adds a mark. Heads and slots each
 * have a check, so one that a power cut has torn is passed over.
 */
#include "tw_private.h"

#define MOST_WRITE_BYTES 32
#define MEMORY_PAGES 8
#define ROUND_UP(size, unit) (((size) + (unit) - 1) / (unit) * (unit))

typedef struct {
  uint32_t serial, seed, slot_bytes, check;
} page_head;

static uint32_t head_check(const page_head *head) {
  const uint32_t format_1 = 0x74770001;
  return tw_crc32((const uint8_t *)head, offsetof(page_head, check), format_1);
}

/* This takes a third of the time of a CRC that has no large table. */
static uint16_t slot_check(const tw_slot *slot) {
  const uint32_t odd = 0x9E3779B1;
  const uint8_t *byte = &slot->kind, *end = (const uint8_t *)(slot + 1);
  uint32_t hash = ((TW_SEED ^ slot->low) * odd ^ slot->high) * odd;
  do hash = (hash ^ *byte) * odd;
  while (++byte != end);
  return (uint16_t)(hash >> 16);
}

static uint32_t capacity(const tw_outbox *box) { return box->page_slots * box->storage.pages; }

static uint32_t address_of(const tw_outbox *box, uint32_t index) {
  uint32_t page = index / box->page_slots;
  return page * box->storage.page_bytes + box->head_bytes +
         (index - page * box->page_slots) * box->slot_bytes;
}

static bool worked(tw_device *device, int error) {
  if (error) device->status = TW_STORAGE;
  return !error;
}

TW_INLINE bool fetch(tw_device *device, uint32_t address, void *bytes, size_t size) {
  const tw_storage *storage = &device->outbox.storage;
  return worked(device, storage->read(storage->context, address, bytes, size));
}

TW_APART static bool store(tw_device *device, uint32_t address, const void *bytes, size_t size,
                           size_t padded_size) {
  const tw_storage *storage = &device->outbox.storage;
  uint64_t padded[ROUND_UP(sizeof(tw_slot), MOST_WRITE_BYTES) / 8];
  if (padded_size > size) bytes = memcpy(memset(padded, 0, padded_size), bytes, size);
  return worked(device, storage->write(storage->context, address, bytes, padded_size));
}

/* Reads a slot, and returns whether it is sound. Of another model's, only the start is read. */
bool tw_outbox_load(tw_device *device, tw_position position, tw_slot *slot) {
  const tw_outbox *box = &device->outbox;
  uint32_t back = box->end - position;
  uint32_t index = box->end_index + (box->end_index < back ? capacity(box) : 0) - back;
  size_t size = box->is_foreign ? offsetof(tw_slot, lacking) : sizeof *slot;
  return fetch(device, address_of(box, index), slot, size) && slot->kind &&
         slot->kind <= TW_RELEASE && (box->is_foreign || slot->check == slot_check(slot));
}

static void lose(tw_device *device, uint32_t ticks) {
  device->counts.ticks_lost += ticks;
  if (ticks && !device->status) device->status = TW_LOST;
}

/* As tw_outbox_load, for a link that is about to send the slot. A damaged one is counted, once. */
bool tw_outbox_pass(tw_device *device, tw_position position, tw_slot *slot) {
  bool is_sound = tw_outbox_load(device, position, slot);
  if (device->status != TW_STORAGE && !tw_is_before(position, device->outbox.passed)) {
    device->outbox.passed = position + 1;
    if (!is_sound) lose(device, 1);
  }
  return is_sound;
}

/* Counts the ticks from the first unconfirmed slot on, up to `most`. */
TW_APART static uint32_t count_ticks(tw_device *device, tw_position stop, uint32_t most) {
  tw_slot slot;
  uint32_t ticks = 0;
  for (tw_position at = device->outbox.first; at != stop && ticks < most; at++) {
    ticks += tw_outbox_load(device, at, &slot) && slot.kind & TW_TICK;
  }
  return ticks;
}

static void move_first(tw_outbox *box, tw_position first) {
  box->first = first;
  if (tw_is_before(box->ready, first)) box->ready = first;
}

/* Whether the next slot begins a page that still holds something unconfirmed. */
static bool is_full(const tw_outbox *box) {
  return box->end - box->first > capacity(box) - box->page_slots &&
         box->end_index % box->page_slots == 0;
}

TW_APART static bool begin_page(tw_device *device) {
  tw_outbox *box = &device->outbox;
  const tw_storage *storage = &box->storage;
  uint32_t address = address_of(box, box->end_index) - box->head_bytes;
  page_head head = {box->serial + 1, TW_SEED, box->slot_bytes, 0};
  head.check = head_check(&head);
  if (!worked(device, storage->erase(storage->context, address, storage->page_bytes)) ||
      !store(device, address, &head, sizeof head, box->head_bytes)) {
    return false;
  }
  box->serial++;
  return true;
}

void tw_outbox_append(tw_device *device, tw_slot *slot) {
  tw_outbox *box = &device->outbox;
  if (is_full(box)) {
    tw_position kept = box->end - (capacity(box) - box->page_slots);
    lose(device, count_ticks(device, kept, UINT32_MAX));
    move_first(box, kept);
  }
  if (box->end_index % box->page_slots || begin_page(device)) {
    /* If this fails, the slot is counted as damaged once the link has passed it. */
    slot->check = slot_check(slot);
    store(device, address_of(box, box->end_index), slot, sizeof *slot, box->slot_bytes);
    box->end_index = box->end_index + 1 == capacity(box) ? 0 : box->end_index + 1;
    box->end++;
  } else {
    lose(device, slot->kind & TW_TICK);
  }
  if (slot->kind & TW_ENDS) box->ready = box->end;
}

/* Lets go of all before a position. */
TW_APART void tw_outbox_release(tw_device *device, tw_position stop) {
  tw_outbox *box = &device->outbox;
  tw_slot slot;
  if (!tw_is_before(box->first, stop)) return;
  move_first(box, stop);
  if (is_full(box)) return; /* Without its mark, a reset costs only a resend. */
  memset(&slot, 0, sizeof slot);
  slot.kind = TW_RELEASE;
  slot.low = box->end - stop;
  tw_outbox_append(device, &slot);
}

/* Frames that have long arrived must not be what fills the outbox. */
bool tw_outbox_is_crowded(const tw_outbox *box) {
  return box->ready - box->first > (capacity(box) - box->page_slots) / 4;
}

bool tw_is_drained(tw_device *device) {
  if (!device || !device->outbox.page_slots) return false;
  return !count_ticks(device, device->outbox.end, 1) && device->status != TW_STORAGE;
}

static bool read_head(tw_device *device, unsigned page, page_head *head) {
  const tw_outbox *box = &device->outbox;
  return fetch(device, page * box->storage.page_bytes, head, sizeof *head) &&
         head->check == head_check(head) && head->slot_bytes &&
         head->slot_bytes <= box->storage.page_bytes - box->head_bytes;
}

/* Most flash is erased to ones, and some to zeros. */
static bool is_blank(tw_device *device, uint32_t index) {
  uint8_t byte = 0, ones = 0xFF, any = 0;
  for (unsigned at = 0; at < device->outbox.slot_bytes; at++) {
    fetch(device, address_of(&device->outbox, index) + at, &byte, 1);
    ones &= byte;
    any |= byte;
  }
  return ones == 0xFF || !any;
}

static void lay_out(tw_outbox *box, uint32_t slot_bytes) {
  box->slot_bytes = (uint16_t)slot_bytes;
  box->page_slots = (box->storage.page_bytes - box->head_bytes) / slot_bytes;
}

/* Finds the end of the log in its newest page, and reads back from there to the latest mark. */
static void recover(tw_device *device, unsigned newest) {
  tw_outbox *box = &device->outbox;
  uint32_t used = box->page_slots, pages = box->storage.pages;
  while (used && is_blank(device, newest * box->page_slots + used - 1)) used--;
  box->end_index = (newest * box->page_slots + used) % capacity(box);

  page_head head;
  uint32_t stored = used;
  for (unsigned back = 1; back < pages; back++, stored += box->page_slots) {
    if (!read_head(device, (newest + pages - back) % pages, &head)) break;
    if (head.serial != box->serial - back) break;
  }
  if (!used) box->serial--; /* That page will be begun again. */

  tw_slot slot;
  uint32_t waiting = stored;
  bool has_mark = false, has_tick = false;
  for (uint32_t back = 1; back <= stored && !(has_mark && has_tick); back++) {
    if (!tw_outbox_load(device, box->end - back, &slot)) continue;
    if (slot.kind == TW_RELEASE && !has_mark) {
      if (slot.low < stored - back) waiting = back + slot.low;
      has_mark = true;
    } else if (slot.kind & TW_TICK && !has_tick) {
      if (!box->is_foreign) device->framer.stop = tw_tick_of(&slot) + 1;
      has_tick = true;
    }
  }
  box->first = box->passed = box->end - waiting;
}

void tw_outbox_open(tw_device *device, const tw_storage *storage) {
  tw_outbox *box = &device->outbox;
  device->status = TW_BAD_ARGUMENT;
  if (!storage || !storage->read || !storage->write || !storage->erase) return;
  uint32_t unit = storage->write_bytes;
  if (!unit || MOST_WRITE_BYTES % unit || storage->page_bytes % unit || storage->pages < 2) return;
  uint32_t slot_bytes = ROUND_UP(sizeof(tw_slot), unit);
  box->storage = *storage;
  box->head_bytes = (uint8_t)ROUND_UP(sizeof(page_head), unit);
  if (storage->page_bytes < box->head_bytes + slot_bytes) return;
  uint32_t page_slots = (storage->page_bytes - box->head_bytes) / slot_bytes;
  if (page_slots * (storage->pages - 1u) < TW_LEAST_SLOTS) return;
  device->status = TW_OK;

  page_head head, latest = {0, TW_SEED, 0, 0};
  unsigned newest = 0;
  for (unsigned page = 0; page < storage->pages; page++) {
    if (read_head(device, page, &head) && head.serial > latest.serial) latest = head, newest = page;
  }
  if (latest.serial) {
    box->serial = latest.serial;
    box->is_foreign = latest.seed != TW_SEED || latest.slot_bytes != slot_bytes;
    lay_out(box, latest.slot_bytes);
    recover(device, newest);
  }
  if (box->is_foreign) {
    lose(device, count_ticks(device, box->end, UINT32_MAX));
    box->is_foreign = false;
    box->first = box->passed = box->end_index = 0;
    box->serial = latest.serial + 1; /* A gap in the numbers cuts off the old pages. */
  }
  lay_out(box, slot_bytes);
  /* To go on after a failed read would be to write over what may be there. */
  if (device->status == TW_STORAGE) box->page_slots = 0;
}

static int read_memory(void *context, uint32_t address, void *bytes, size_t size) {
  memcpy(bytes, (uint8_t *)context + address, size);
  return 0;
}

static int write_memory(void *context, uint32_t address, const void *bytes, size_t size) {
  memcpy((uint8_t *)context + address, bytes, size);
  return 0;
}

static int erase_memory(void *context, uint32_t address, uint32_t size) {
  memset((uint8_t *)context + address, 0xFF, size);
  return 0;
}

tw_storage tw_memory(void *bytes, uint32_t size) {
  tw_storage storage = {read_memory, write_memory, erase_memory, bytes, 0, MEMORY_PAGES, 4};
  if (bytes) storage.page_bytes = size / MEMORY_PAGES / 4 * 4;
  return storage;
}
