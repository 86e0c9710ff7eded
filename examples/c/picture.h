/* From a picture of any size to the network's pixels, as the DataModules prepare one, by the steps that net.h describes.
 * It serves a network with one channel or three.
 */
#include "net.h"

#if NET_OWN_STEPS
#error "This network's pictures take a step that picture.h lacks. The comment in net.h names it."
#endif

typedef struct {
    const uint8_t *bytes;
    int width, height;
    int step; /* bytes for each pixel: 1 for grey, 3 for red, green and blue, or 4 with an alpha that is passed over */
} Picture;

static int value_at(const Picture *picture, int x, int y, int channel) {
    const uint8_t *pixel = picture->bytes + ((int64_t)y * picture->width + x) * picture->step;
    if (picture->step == 1) return pixel[0];
    return NET_CHANNELS == 3 ? pixel[channel] : (299 * pixel[0] + 587 * pixel[1] + 114 * pixel[2] + 500) / 1000;
}

/* Filter along the height at `place`, or along the width within row `y`. A negative `y` asks for the former. */
static int filtered(const Picture *picture, const double place[2], const double scale[2], int y, int channel) {
    int axis = y < 0, length = axis ? picture->height : picture->width;
    double reach = scale[axis] < 1 ? 1 : scale[axis], centre = (place[axis] + 0.5) * scale[axis], sum = 0, total = 0;
    for (int i = centre > reach ? (int)(centre - reach) : 0; i < length && i < centre + reach; i++) {
        double distance = (i + 0.5 - centre) / reach, weight = 1 - (distance < 0 ? -distance : distance);
        if (weight <= 0) continue;
        sum += weight * (axis ? filtered(picture, place, scale, i, channel) : value_at(picture, i, y, channel));
        total += weight;
    }
    return (int)(sum / total + 0.5);
}

static int64_t margin(int64_t excess) { return excess / 2 + (excess % 4 == 3); } /* a half goes to the even side */

/* Resize the picture to `width` x `height`, and write the centre of that as `rows` of `columns`, with zeros beyond it. */
static void resample(const Picture *picture, int64_t width, int64_t height, int columns, int rows, uint8_t *pixels) {
    double scale[2] = {(double)picture->width / width, (double)picture->height / height};
    for (int y = 0; y < rows; y++)
        for (int x = 0; x < columns; x++) {
            double place[2] = {(double)(x + margin(width - columns)), (double)(y + margin(height - rows))};
            int is_inside = place[0] >= 0 && place[0] < width && place[1] >= 0 && place[1] < height;
            for (int channel = 0; channel < NET_CHANNELS; channel++)
                *pixels++ = is_inside ? (uint8_t)filtered(picture, place, scale, -1, channel) : 0;
        }
}

static void prepare(const Picture *picture, uint8_t *pixels) {
    static uint8_t bytes[NET_COVER_HEIGHT * NET_COVER_WIDTH * NET_CHANNELS];
    Picture centre = {bytes, NET_COVER_WIDTH, NET_COVER_HEIGHT, NET_CHANNELS};
    int64_t width = (int64_t)centre.height * picture->width / picture->height;
    int64_t height = (int64_t)centre.width * picture->height / picture->width;
    if (width < centre.width) width = centre.width;
    if (height < centre.height) height = centre.height;
    resample(picture, width, height, centre.width, centre.height, bytes);
    resample(&centre, NET_RESIZED_WIDTH, NET_RESIZED_HEIGHT, NET_WIDTH, NET_HEIGHT, pixels);
}
