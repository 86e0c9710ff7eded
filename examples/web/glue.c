/* What index.html calls. Put net.wasm beside that page.
 *
 *     python -m ziglang cc -target wasm32-freestanding -msimd128 -O2 -s -nostdlib -Wl,--no-entry -I. \
 *         examples/web/glue.c net.o -o examples/web/net.wasm
 */
#include "../c/picture.h"

#define EXPORTED(name) __attribute__((export_name(#name))) name

static uint8_t pixels[NET_HEIGHT * NET_WIDTH * NET_CHANNELS];
static float scores[NET_CLASSES];
static uint64_t workspace[(NET_WORKSPACE_BYTES + 7) / 8];

int EXPORTED(classes)(void) { return NET_CLASSES; }

const char *EXPORTED(class_name)(int label) { return net_class_names[label]; }

void EXPORTED(take)(const uint8_t *rgba, int width, int height) {
    Picture picture = {rgba, width, height, 4};
    prepare(&picture, pixels);
}

const float *EXPORTED(classify)(void) {
    net_run(pixels, scores, workspace);
    return scores;
}
