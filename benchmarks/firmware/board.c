/* Firmware that makes the library's calls as boards.py tells it to, over standard input and output.
 * On an emulator it runs on bare metal, and reaches those by semihosting. */
#include <string.h>

#include "thinwire.h"

#if defined(__arm__) || defined(__riscv)
#define BARE_METAL
extern uint32_t bss_start[], bss_end[], stack_limit[], stack_top[];
enum { OPEN = 1, WRITE = 5, READ = 6, SEEK = 10, EXIT = 24 };

static long host(long operation, const void *arguments) {
#ifdef __arm__
  register long result __asm__("r0") = operation;
  register const void *given __asm__("r1") = arguments;
  __asm__ volatile("bkpt 0xAB" : "+r"(result) : "r"(given) : "memory");
#else
  register long result __asm__("a0") = operation;
  register const void *given __asm__("a1") = arguments;
  __asm__ volatile(".balign 16\n.option push\n.option norvc\n"
                   "slli x0, x0, 31\nebreak\nsrai x0, x0, 7\n.option pop"
                   : "+r"(result) : "r"(given) : "memory");
#endif
  return result;
}

static long call(long operation, long one, long two, long three) {
  long arguments[] = {one, two, three};
  return host(operation, arguments);
}

static void stop(void) { host(EXIT, (void *)0x20023); }
#define open_file(name, mode) call(OPEN, (long)name, mode == 2 ? 3 : 4 * mode + 1, sizeof name - 1)
#define read(file, bytes, size) ((long)(size) - call(READ, file, (long)(bytes), (long)(size)))
#define write(file, bytes, size) ((long)(size) - call(WRITE, file, (long)(bytes), (long)(size)))
#define seek(file, address) call(SEEK, file, (long)(address), 0)
#else
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>
#define stop() exit(1)
#define open_file(name, mode) (mode < 2 ? mode : open(name, O_RDWR))
#define seek(file, address) lseek(file, address, SEEK_SET)
#endif

#define MOST_BYTES 32768
static int input, output, flash;
static tw_device device;
static tw_storage storage;
static uint32_t memory[16384], payload[MOST_BYTES / 4];
static int32_t bytes_to_cut = -1, reads_to_fail;

static void take(int file, void *bytes, size_t size) {
  for (long got; size; size -= (size_t)got, bytes = (char *)bytes + got) {
    if ((got = read(file, bytes, size)) <= 0) stop();
  }
}

static void give(int file, const void *bytes, size_t size) {
  if (size && write(file, bytes, size) != (long)size) stop();
}

/* Flash is a file, so it outlasts the process. Breaking one of flash's rules stops the board. */
static int read_flash(void *context, uint32_t address, void *bytes, size_t size) {
  if (context || address + size > storage.page_bytes * storage.pages) stop();
  if (reads_to_fail && !--reads_to_fail) return 1;
  seek(flash, address);
  take(flash, bytes, size);
  return 0;
}

static void program(uint32_t address, const void *bytes, size_t size) {
  bool is_cut = bytes_to_cut >= 0 && (size_t)bytes_to_cut < size;
  seek(flash, address);
  give(flash, bytes, is_cut ? (size_t)bytes_to_cut : size);
  if (is_cut) stop();
  if (bytes_to_cut >= 0) bytes_to_cut -= (int32_t)size;
}

static int write_flash(void *context, uint32_t address, const void *bytes, size_t size) {
  if (context || address % storage.write_bytes || size % storage.write_bytes) stop();
  seek(flash, address);
  take(flash, memory, size);
  for (size_t at = 0; at < size; at++) {
    if (((uint8_t *)memory)[at] != 0xFF) stop();
  }
  program(address, bytes, size);
  return 0;
}

static int erase_flash(void *context, uint32_t address, uint32_t size) {
  if (context || address % storage.page_bytes || size != storage.page_bytes) stop();
  program(address, memset(memory, 0xFF, size), size);
  return 0;
}

static int32_t obey(uint32_t order, uint32_t now_ms, uint32_t number, uint32_t *size) {
  /* A message lies at the very end of the payload, so that a sanitizer sees any overrun. */
  uint8_t *end = (uint8_t *)payload + MOST_BYTES, *given = end - *size;
  uint32_t given_size = *size;
  const uint32_t *words = (const uint32_t *)(const void *)given;
  const float *values = (const float *)(const void *)given;
  int32_t result;
  *size = 0;
  switch (order) {
  case 'M':
    storage = tw_memory(memory, number);
    return tw_begin(&device, &storage);
  case 'B':
    flash = flash ? flash : open_file("flash", 2);
    storage = (tw_storage){read_flash, write_flash, erase_flash, NULL,
                           words[0], (uint16_t)words[1], (uint8_t)words[2]};
    return tw_begin(&device, &storage);
  case 'T': return tw_set_time(&device, now_ms, (int64_t)words[1] << 32 | words[0]);
  case 'R': return tw_read(&device, now_ms, values);
  case 'O': return tw_read_one(&device, now_ms, (int)number, values[0]);
  case 'U': return tw_unavailable(&device, now_ms, (int)number);
  case 'L': return tw_flush(&device);
  case 'D': return tw_is_drained(&device);
  case 'P': return bytes_to_cut = (int32_t)number;
  case 'E': return reads_to_fail = (int32_t)number;
#ifdef TW_RECEIPT_BYTES
  case 'C': return tw_downlink(&device, now_ms, (uint8_t)number, given, given_size);
  case 'F': /* The port comes first. */
    result = tw_uplink(&device, now_ms, end - number - 1, end - number, number);
    *size = result > 0 ? number + 1 : 0;
    return result;
#else
  case 'C': return tw_receipt(&device, now_ms, given, given_size);
  case 'N': return tw_connected(&device);
  case 'F':
    result = tw_frame(&device, now_ms, end - number, number);
    *size = result > 0 ? number : 0;
    return result;
#endif
  case 'K':
    *size = sizeof device.counts;
    memcpy(end - *size, &device.counts, *size);
    return sizeof device;
#ifdef BARE_METAL
  case 'S': /* How deep the stack has been, below this function's. */
    for (words = stack_limit; *words == 0xA5A5A5A5;) words++;
    __asm__ volatile(
#ifdef __arm__
        "mov %0, sp"
#else
        "mv %0, sp"
#endif
        : "=r"(result));
    return result - (int32_t)words;
#endif
  default: return 0;
  }
}

int main(void) {
  input = open_file("/dev/stdin", 0);
  output = open_file("/dev/stdout", 1);
  for (;;) {
    static uint32_t head[4]; /* To clear it would call memset, which counts as the library's. */
    take(input, head, sizeof head);
    take(input, (uint8_t *)payload + MOST_BYTES - head[3], head[3]);
    head[2] = (uint32_t)obey(head[0], head[1], head[2], &head[3]);
    give(output, &head[2], 8);
    give(output, (uint8_t *)payload + MOST_BYTES - head[3], head[3]);
  }
}

#ifdef BARE_METAL
void start(void) {
#ifdef __ARM_FP
  *(volatile uint32_t *)0xE000ED88 |= 15 << 20; /* Turns the FPU on. */
  __asm__ volatile("dsb\nisb");
#endif
  for (volatile uint32_t *word = bss_start; word < bss_end; word++) *word = 0;
  for (int word = 0; word < 4000; word++) ((volatile uint32_t *)stack_limit)[word] = 0xA5A5A5A5;
  main();
}

#ifdef __arm__
__attribute__((section(".boot"), used)) static const struct {
  uint32_t *stack;
  void (*handlers[3])(void);
} vectors = {stack_top, {start, stop, stop}};
#else
__asm__(".section .boot, \"ax\"\nla sp, stack_top\nj start\n.text");
#endif
#endif
