/* A stand-in for libcuda, CUDA's driver library. Its devices are those of cards.h, in this
 * process's own memory, and a kernel only makes its device count as busy.
 *
 * Like CUDA, it leaves out a lost card, and puts the fastest first unless CUDA_DEVICE_ORDER is
 * PCI_BUS_ID. The fastest are those of model B. STAND_IN_CUDA_INIT is a code with which it fails
 * to start, or "hang" or "crash". With STAND_IN_CUDA_IGNORES set, it ignores CUDA_VISIBLE_DEVICES.
 */
#include <ctype.h>

#include "cards.h"

enum { SUCCESS = 0, DEVICE_UNAVAILABLE = 46, NO_DEVICE = 100, CONTEXT_MIB = 400 };

static struct card usable[16], visible[16], *current;
static unsigned usable_count, visible_count;
static unsigned long long mib_held;

static int by_bus(const void *one, const void *other) {
    return ((struct card *)one)->bus - ((struct card *)other)->bus;
}

static int fastest_first(const void *one, const void *other) {
    int speed = (((struct card *)other)->bus >= 100) - (((struct card *)one)->bus >= 100);
    return speed ? speed : by_bus(one, other);
}

static int show_if_named(struct card card, const char *entry) {
    char uuid[64];
    uuid_of(&card, uuid, sizeof uuid);
    if (strncmp(uuid, entry, strlen(entry))) return 0;
    visible[visible_count++] = card;
    return 1;
}

static int show(const char *entry) {
    for (unsigned n = 0; n < usable_count; n++) {
        if (isdigit(*entry) && atoi(entry) == n) return show_if_named(usable[n], "");
        if (show_if_named(usable[n], entry)) return 1;
        struct card slice;
        for (unsigned index = 0; find_slice(&usable[n], index, &slice); index++)
            if (show_if_named(slice, entry)) return 1;
    }
    return 0;
}

static int record(unsigned utilisation) {
    char path[4096], unfinished[4096], uuid[64];
    snprintf(path, sizeof path, "%s/%d", getenv("STAND_IN_USE"), getpid());
    snprintf(unfinished, sizeof unfinished, "%s/new-%d", getenv("STAND_IN_USE"), getpid());
    uuid_of(current, uuid, sizeof uuid);
    FILE *file = fopen(unfinished, "w");
    fprintf(file, "%s %llu %u", uuid, mib_held, utilisation);
    fclose(file);
    return rename(unfinished, path);
}

int cuInit(unsigned flags) {
    const char *failure = getenv("STAND_IN_CUDA_INIT"), *order = getenv("CUDA_DEVICE_ORDER");
    while (failure && !strcmp(failure, "hang")) pause();
    if (failure && !strcmp(failure, "crash")) _exit(139);
    if (failure) return atoi(failure);
    for (unsigned n = 0, count = read_cards(); n < count; n++)
        if (!is(&cards[n], "lost")) usable[usable_count++] = cards[n];
    int in_pci_order = order && !strcmp(order, "PCI_BUS_ID");
    qsort(usable, usable_count, sizeof *usable, in_pci_order ? by_bus : fastest_first);
    char *entries = getenv("STAND_IN_CUDA_IGNORES") ? NULL : getenv("CUDA_VISIBLE_DEVICES");
    entries = strdup(entries ?: "0,1,2,3,4,5,6,7");
    for (char *entry = strtok(entries, ","); entry && show(entry);) entry = strtok(NULL, ",");
    return visible_count ? SUCCESS : NO_DEVICE;
}

int cuGetErrorName(int code, const char **name) {
    *name = code == 2     ? "CUDA_ERROR_OUT_OF_MEMORY"
            : code == 46  ? "CUDA_ERROR_DEVICE_UNAVAILABLE"
            : code == 100 ? "CUDA_ERROR_NO_DEVICE"
            : code == 802 ? "CUDA_ERROR_SYSTEM_NOT_READY"
            : code == 803 ? "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"
            : code == 999 ? "CUDA_ERROR_UNKNOWN"
                          : NULL;
    return !*name;
}

int cuDriverGetVersion(int *version) {
    *version = 12080;
    return SUCCESS;
}

int cuDeviceGetCount(int *count) {
    *count = visible_count;
    return SUCCESS;
}

int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return SUCCESS;
}

int cuDeviceGetUuid_v2(unsigned char *bytes, int device) {
    char uuid[64] = "";
    uuid_of(&visible[device], uuid, sizeof uuid);
    for (char *digits = uuid + strlen("GPU-"); *digits; digits += 2) {
        if (*digits == '-') digits++;
        sscanf(digits, "%2hhx", bytes++);
    }
    return SUCCESS;
}

int cuDevicePrimaryCtxRetain(struct card **context, int device) {
    *context = &visible[device];
    MAY_FAIL(*context);
    return number(*context, "mode", "0") == 2 ? DEVICE_UNAVAILABLE : SUCCESS;
}

int cuCtxSetCurrent(struct card *context) {
    current = context;
    mib_held = CONTEXT_MIB;
    return record(0);
}

int cuMemAlloc_v2(void **address, size_t size) {
    MAY_FAIL(current);
    *address = malloc(size);
    mib_held += size >> 20;
    return record(0);
}

int cuMemsetD8_v2(void *address, unsigned char value, size_t size) {
    memset(address, value, size - number(current, "bad_bytes", "0"));
    return SUCCESS;
}

int cuMemcpyDtoH_v2(void *to, void *address, size_t size) {
    memcpy(to, address, size);
    return SUCCESS;
}

int cuModuleLoadData(void **module, const void *image) { return SUCCESS; }

int cuModuleGetFunction(void **function, void *module, const char *name) { return SUCCESS; }

int cuLaunchKernel(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   void *stream, void **parameters, void **extra) {
    return record(100);
}

int cuCtxSynchronize(void) { return usleep(100000); }
