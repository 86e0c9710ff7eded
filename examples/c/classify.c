/* Print the class of a picture in the binary PPM or PGM format, which any image tool can save.
 *
 *     cc -O2 -I. examples/c/classify.c net.o -o classify
 */
#include <stdio.h>
#include <stdlib.h>

#include "picture.h"

static int number_in(FILE *file) {
    int number = 0;
    char comment[2];
    while (fscanf(file, " %1[#]%*[^\n]", comment) == 1) continue;
    return fscanf(file, "%5d", &number) == 1 ? number : 0;
}

static int fail(const char *path, const char *cause) {
    fprintf(stderr, "%s %s\n", path, cause);
    return 1;
}

int main(int count, char **arguments) {
    if (count != 2) return fail(arguments[0], "takes one argument: a PPM or PGM file.");
    FILE *file = fopen(arguments[1], "rb");
    if (!file) return fail(arguments[1], "cannot be opened.");
    int kind = fgetc(file) == 'P' ? fgetc(file) : 0, width = number_in(file), height = number_in(file);
    if ((kind != '5' && kind != '6') || width < 1 || height < 1 || number_in(file) != 255 || fgetc(file) == EOF)
        return fail(arguments[1], "is no binary PPM or PGM file of 8 bits. Save it as one.");
    int step = kind == '5' ? 1 : 3;
    size_t size = (size_t)width * height * step;
    uint8_t *bytes = (uint8_t *)malloc(size), *workspace = (uint8_t *)malloc(NET_WORKSPACE_BYTES);
    if (!bytes || !workspace || fread(bytes, 1, size, file) != size) return fail(arguments[1], "is cut short, or too large.");
    if (fgetc(file) != EOF) return fail(arguments[1], "has more bytes than its pixels. Save it again.");

    static uint8_t pixels[NET_HEIGHT * NET_WIDTH * NET_CHANNELS];
    float scores[NET_CLASSES];
    Picture picture = {bytes, width, height, step};
    prepare(&picture, pixels);
    net_run(pixels, scores, workspace);
    int best = 0;
    for (int label = 1; label < NET_CLASSES; label++)
        if (scores[label] > scores[best]) best = label;
    printf("%s (score %.3f)\n", net_class_names[best], scores[best]);
    return 0;
}
