/* The emulator loads every section in place, so nothing is copied at the start. */
SECTIONS {
  . = flash_start;
  .text : { KEEP(*(.boot)) *(.text* .rodata* .srodata*) }
  .ARM.exidx : { *(.ARM.exidx*) }
  . = ram_start;
  .data : { *(.data* .sdata*) }
  .bss ALIGN(4) : { bss_start = .; *(.bss* .sbss* COMMON) bss_end = ALIGN(4); }
  stack_top = ram_start + 256K;
  stack_limit = stack_top - 16K;
}
