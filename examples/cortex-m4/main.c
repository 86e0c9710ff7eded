/* A whole program for a Cortex-M4 with an FPU. A camera's DMA or a debugger fills the mailbox at the start of the RAM.
 * It classifies that image, and sleeps until it is woken for the next.
 *
 *     python -m ziglang cc -target thumb-freestanding-eabihf -mcpu=cortex_m4+vfp4d16sp -Os -nostdlib -I. \
 *         -T examples/cortex-m4/link.ld -Wl,--entry=reset examples/cortex-m4/main.c net.o -o net.elf
 */
#include "net.h"

struct {
    int32_t best;
    float scores[NET_CLASSES];
    uint8_t pixels[NET_HEIGHT * NET_WIDTH * NET_CHANNELS];
} mailbox __attribute__((section(".mailbox")));

static uint64_t workspace[(NET_WORKSPACE_BYTES + 7) / 8]; /* which need not be cleared */

__attribute__((noinline)) int main(void) {
    for (;;) {
        net_run(mailbox.pixels, mailbox.scores, workspace);
        int best = 0;
        for (int label = 1; label < NET_CLASSES; label++)
            if (mailbox.scores[label] > mailbox.scores[best]) best = label;
        mailbox.best = best;
        __asm__ volatile("wfi" ::: "memory");
    }
}

void reset(void) {
    *(volatile uint32_t *)0xE000ED88 |= 0xFu << 20; /* CPACR: switch the FPU on */
    __asm__ volatile("dsb\n isb");
    main();
}

/* The linker's script puts the top of the stack before this. */
void (*const vectors[])(void) __attribute__((section(".vectors"), used)) = {reset};
