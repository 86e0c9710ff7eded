/* For a chip such as the STM32F401xC. Change the two lines of memory for yours. */
MEMORY {
    FLASH (rx) : ORIGIN = 0x08000000, LENGTH = 256K
    RAM (rw) : ORIGIN = 0x20000000, LENGTH = 64K
}
ENTRY(reset)
SECTIONS {
    .text : { LONG(ORIGIN(RAM) + LENGTH(RAM)) KEEP(*(.vectors)) *(.text*) *(.rodata*) } > FLASH
    .bss (NOLOAD) : { *(.mailbox) *(.bss*) . += 1K; /* the stack's room */ } > RAM
    /DISCARD/ : { *(.ARM.exidx*) }
}
