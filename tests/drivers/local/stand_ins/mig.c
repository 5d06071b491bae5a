/* This part of nvml.c partitions cards. It keeps to what NVIDIA's nvml.h says of each call, and
 * where that leaves room, it is strict: a mode changes only while no other process has a handle of
 * the card, handles die with the mode, and an instance's id, and so its UUID, is soon used again.
 *
 * A call that would change a card is added to the file that ends in .calls-BUS. A card's options:
 *
 *   fail_at=N     the Nth of those calls fails
 *   fail_from=N   it fails, and so do all later ones
 *   hang_at=N     it never returns
 *   no_reset=1    the card cannot be reset, as in a virtual machine, so a new mode stays pending
 *   new_ids=1     no instance's id is used twice
 *   unprivileged=1  root is refused too, as in a container
 */
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

struct placement { unsigned start, size; };
struct profile_info {
    unsigned version, id, p2p, slices, instances, engines[6];
    unsigned long long mib;
    char name[96];
};
struct part_info { unsigned version, id, slices, instances, cores, engines[5]; char name[96]; };
struct instance_info { struct card *card; unsigned id, profile_id; struct placement placement; };
/* The handle of a GPU instance, or of one of its compute instances. */
struct handle { struct card *card; unsigned id, part; };

/* The sizes of compute instances, at their NVML_COMPUTE_INSTANCE_PROFILE_ numbers. */
static const unsigned part_sizes[8] = {1, 2, 3, 4, 7, 0, 0, 1};
/* A compute instance's profile has an id that is not its number, so that a mix-up fails. */
enum { FIRST_PART_ID = 50 };
/* A 1g.20gb has a second such profile, with more cores. The first would waste those, so it fails. */
enum { WIDE_INSTANCE = 9, WIDE_PART = 7, WASTEFUL_ID = 99 };

static int held[16], was_reset[16];

#define NEEDS_ROOT(card) if (geteuid() || number(card, "unprivileged", "0")) return NO_PERMISSION
#define NEEDS_MIG(card) \
    MAY_FAIL(card); \
    if (was_reset[card - cards]) return INVALID_ARGUMENT; \
    struct layout layout = layout_of(card); \
    if (!layout.mode) return NOT_SUPPORTED
#define NEEDS_INSTANCE(handle) \
    NEEDS_MIG(handle->card); \
    struct instance *instance = instance_in(&layout, handle->id); \
    if (!instance) return INVALID_ARGUMENT
#define CHANGES(card) NEEDS_ROOT(card); if (!note_call(card, __func__)) return UNKNOWN

static void hold(struct card *card) {
    was_reset[card - cards] = 0;
    if (held[card - cards]) return;
    held[card - cards] = open(file_of(card, "held"), O_CREAT | O_RDONLY | O_CLOEXEC, 0644);
    flock(held[card - cards], LOCK_SH);
}

static unsigned count_calls(struct card *card) {
    unsigned count = 0;
    FILE *file = fopen(file_of(card, "calls"), "r");
    for (int letter; (letter = fgetc(file)) != EOF;) count += letter == '\n';
    fclose(file);
    return count;
}

/* Record a call, and say whether it may go on. */
static int note_call(struct card *card, const char *name) {
    FILE *file = fopen(file_of(card, "calls"), "a");
    fprintf(file, "%s\n", name);
    fclose(file);
    unsigned count = count_calls(card);
    while (count == number(card, "hang_at", "0")) pause();
    return count != number(card, "fail_at", "0") && count < number(card, "fail_from", "9999");
}

static int keep(struct card *card, struct layout *layout) {
    char *unfinished = strdup(file_of(card, "new"));
    FILE *file = fopen(unfinished, "w");
    fchmod(fileno(file), 0644);
    fprintf(file, "%u %u\n", layout->mode, layout->pending);
    for (struct instance *each = layout->instances; each < layout->instances + layout->count; each++)
        fprintf(file, "%u %u %u %s\n", each->id, each->profile, each->start, each->parts);
    fclose(file);
    return rename(unfinished, file_of(card, "layout")) ? UNKNOWN : SUCCESS;
}

static struct instance *instance_in(struct layout *layout, unsigned id) {
    for (unsigned n = 0; n < layout->count; n++)
        if (layout->instances[n].id == id) return &layout->instances[n];
    return NULL;
}

static const struct profile *profile_with(unsigned id) {
    for (unsigned n = 0; n < 18; n++)
        if (profiles[n].compute && profiles[n].id == id) return &profiles[n];
    return NULL;
}

static struct handle *new_handle(struct card *card, unsigned id, unsigned part) {
    struct handle *handle = malloc(sizeof *handle);
    *handle = (struct handle){card, id, part};
    return handle;
}

static void name_profile(struct card *card, unsigned index, unsigned part, char *text) {
    const struct profile *profile = &profiles[index];
    text += sprintf(text, part < profile->compute ? "MIG %uc." : "MIG ", part);
    sprintf(text, "%ug.%ugb%s", profile->compute, number(card, "gb", "80") * profile->width / 8,
            profile->suffix);
}

int nvmlShutdown(void) {
    for (unsigned n = 0; n < 16; n++)
        if (held[n]) close(held[n]);
    memset(held, 0, sizeof held);
    return SUCCESS;
}

int nvmlDeviceSetMigMode(struct card *card, unsigned mode, unsigned *activation) {
    MAY_FAIL(card);
    if (mode > 1) return INVALID_ARGUMENT;
    CHANGES(card);
    struct layout layout = layout_of(card);
    layout.pending = mode;
    if (mode == layout.mode) *activation = SUCCESS;
    else if (number(card, "no_reset", "0")) *activation = RESET_REQUIRED;
    else if (layout.count || use_of(card, NULL).count) *activation = IN_USE;
    else if (flock(held[card - cards], LOCK_EX | LOCK_NB)) *activation = IN_USE;
    else {
        *activation = SUCCESS;
        layout.mode = mode;
        was_reset[card - cards] = 1;
    }
    flock(held[card - cards], LOCK_SH);
    return keep(card, &layout);
}

int nvmlDeviceGetGpuInstanceProfileInfoV(struct card *card, unsigned index, struct profile_info *info) {
    NEEDS_MIG(card);
    if (info->version != (sizeof *info | 2 << 24)) return ARGUMENT_VERSION_MISMATCH;
    if (index >= 15) return INVALID_ARGUMENT; /* The bindings are newer than the driver. */
    const struct profile *profile = &profiles[index];
    if (!profile->compute) return NOT_SUPPORTED;
    *info = (struct profile_info){info->version, profile->id, 0, profile->compute, profile->most};
    info->mib = profile->mib;
    name_profile(card, index, profile->compute, info->name);
    return SUCCESS;
}

int nvmlDeviceGetGpuInstancePossiblePlacements_v2(struct card *card, unsigned id,
                                                  struct placement *to, unsigned *count) {
    MAY_FAIL(card);
    NEEDS_ROOT(card);
    const struct profile *profile = profile_with(id);
    if (!profile) return NOT_SUPPORTED;
    *count = strlen(profile->starts);
    for (unsigned n = 0; to && n < *count; n++)
        to[n] = (struct placement){profile->starts[n] - '0', profile->width};
    return SUCCESS;
}

int nvmlDeviceGetGpuInstances(struct card *card, unsigned id, struct handle **to, unsigned *count) {
    NEEDS_MIG(card);
    NEEDS_ROOT(card);
    if (!profile_with(id) || !to) return INVALID_ARGUMENT;
    *count = 0;
    for (struct instance *each = layout.instances; each < layout.instances + layout.count; each++)
        if (profiles[each->profile].id == id) to[(*count)++] = new_handle(card, each->id, 0);
    return SUCCESS;
}

int nvmlDeviceGetGpuInstanceById(struct card *card, unsigned id, struct handle **handle) {
    NEEDS_MIG(card);
    NEEDS_ROOT(card);
    *handle = new_handle(card, id, 0);
    return instance_in(&layout, id) ? SUCCESS : NOT_FOUND;
}

int nvmlGpuInstanceGetInfo(struct handle *handle, struct instance_info *info) {
    NEEDS_INSTANCE(handle);
    const struct profile *profile = &profiles[instance->profile];
    *info = (struct instance_info){handle->card, instance->id, profile->id, {instance->start, profile->width}};
    return SUCCESS;
}

int nvmlDeviceCreateGpuInstanceWithPlacement(struct card *card, unsigned id,
                                             const struct placement *at, struct handle **handle) {
    NEEDS_MIG(card);
    CHANGES(card);
    const struct profile *profile = profile_with(id);
    if (!profile || at->size != profile->width || !strchr(profile->starts, '0' + at->start))
        return INVALID_ARGUMENT;
    unsigned alike = 0, new_id = number(card, "new_ids", "0") ? 3 + count_calls(card) : 1;
    for (struct instance *each = layout.instances; each < layout.instances + layout.count; each++) {
        if (each->start < at->start + at->size && at->start < each->start + profiles[each->profile].width)
            return INSUFFICIENT_RESOURCES;
        alike += profiles[each->profile].id == id;
    }
    if (alike == profile->most) return INSUFFICIENT_RESOURCES;
    while (instance_in(&layout, new_id)) new_id++;
    layout.instances[layout.count++] = (struct instance){new_id, profile - profiles, at->start, "0000000"};
    *handle = new_handle(card, new_id, 0);
    return keep(card, &layout);
}

int nvmlGpuInstanceDestroy(struct handle *handle) {
    NEEDS_INSTANCE(handle);
    CHANGES(handle->card);
    if (strcmp(instance->parts, "0000000")) return IN_USE;
    *instance = layout.instances[--layout.count];
    return keep(handle->card, &layout);
}

int nvmlGpuInstanceGetComputeInstanceProfileInfoV(struct handle *handle, unsigned index,
                                                  unsigned engines, struct part_info *info) {
    NEEDS_INSTANCE(handle);
    if (info->version != (sizeof *info | 2 << 24)) return ARGUMENT_VERSION_MISMATCH;
    if (index >= 8 || engines) return INVALID_ARGUMENT;
    unsigned size = part_sizes[index], compute = profiles[instance->profile].compute;
    if (!size || size > compute) return NOT_SUPPORTED;
    if (index == WIDE_PART && instance->profile != WIDE_INSTANCE) return NOT_SUPPORTED;
    *info = (struct part_info){info->version, FIRST_PART_ID + size, size, compute / size, 16 * size};
    if (index == WIDE_PART) info->cores = 26;
    else if (instance->profile == WIDE_INSTANCE) info->id = WASTEFUL_ID;
    return SUCCESS;
}

int nvmlGpuInstanceGetComputeInstances(struct handle *handle, unsigned id, struct handle **to,
                                       unsigned *count) {
    NEEDS_INSTANCE(handle);
    if (id <= FIRST_PART_ID || !to) return INVALID_ARGUMENT;
    *count = 0;
    for (unsigned part = 0; instance->parts[part]; part++)
        if (instance->parts[part] - '0' == id - FIRST_PART_ID)
            to[(*count)++] = new_handle(handle->card, handle->id, part);
    return SUCCESS;
}

int nvmlGpuInstanceCreateComputeInstance(struct handle *handle, unsigned id, struct handle **made) {
    NEEDS_INSTANCE(handle);
    CHANGES(handle->card);
    if (id <= FIRST_PART_ID) return INVALID_ARGUMENT;
    unsigned size = id - FIRST_PART_ID, taken = 0, part = strchr(instance->parts, '0') - instance->parts;
    for (char *each = instance->parts; *each; each++) taken += *each - '0';
    if (taken + size > profiles[instance->profile].compute) return INSUFFICIENT_RESOURCES;
    instance->parts[part] = '0' + size;
    *made = new_handle(handle->card, handle->id, part);
    return keep(handle->card, &layout);
}

int nvmlComputeInstanceDestroy(struct handle *handle) {
    NEEDS_INSTANCE(handle);
    CHANGES(handle->card);
    if (instance->parts[handle->part] == '0') return INVALID_ARGUMENT;
    struct card slice;
    for (unsigned index = 0; find_slice(handle->card, index, &slice); index++)
        if (slice.slice == handle->id + 100 * handle->part && use_of(&slice, NULL).count) return IN_USE;
    instance->parts[handle->part] = '0';
    return keep(handle->card, &layout);
}
